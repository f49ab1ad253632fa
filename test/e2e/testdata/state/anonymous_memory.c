#include "guest.h"

#define SIZE (64 * PAGE)

enum { WRITTEN, UNTOUCHED, UNMAPPED, HOLED, MOVED, GROWN, SHRUNK, PROTECTED, READ_ONLY, HIDDEN, DROPPED, REPLACED, VACANT, REGIONS };
static const char *names[] = {"written", "untouched", "unmapped", "holed", "moved", "grown", "shrunk",
			      "protected", "read-only", "hidden", "dropped", "replaced", "vacant"};
static char *regions[REGIONS];
static long hidden_sum;

void set_up(void)
{
	for (int i = 0; i < REGIONS; i++) {
		regions[i] = map_slot(i, SIZE, READ_WRITE, MAP_PRIVATE, -1);
		if (i != UNTOUCHED)
			fill(regions[i], SIZE, i);
	}
	hidden_sum = checksum(regions[HIDDEN], SIZE);
	MUST(mprotect(regions[READ_ONLY], SIZE, PROT_READ));
	MUST(mprotect(regions[HIDDEN], SIZE, PROT_NONE));
	MUST(munmap(regions[VACANT], SIZE));
}

void observe(void)
{
	for (int i = 0; i < REGIONS; i++) {
		same(text("the sum of the %s region", names[i]), checksum(regions[i], SIZE));
		for (long offset = 0; offset <= SIZE; offset += SIZE / 2)
			same_text(text("the %s region at %ld", names[i], offset), protection_at(regions[i] + offset));
	}
}

void exercise(void)
{
	MUST(mprotect(regions[HIDDEN], SIZE, PROT_READ));
	EXPECT(checksum(regions[HIDDEN], SIZE), hidden_sum);

	// Memory restored as a file mapping would revert to the file.
	MUST(madvise(regions[WRITTEN], SIZE, MADV_DONTNEED));
	EXPECT(count_nonzero(regions[WRITTEN], SIZE), 0);

	// This fails on a mapping that was restored in pieces.
	MUST(mremap(regions[HOLED], SIZE, 2 * SIZE, 0));
	MUST(mremap(regions[SHRUNK], SIZE, 2 * SIZE, 0));
}

static void overwrite_protected(char *region, int protection)
{
	MUST(mprotect(region, SIZE, READ_WRITE));
	fill(region + PAGE, PAGE, 99);
	MUST(mprotect(region, SIZE, protection));
}

void wreck(void)
{
	for (long offset = 5; offset < SIZE; offset += 3 * PAGE)
		regions[WRITTEN][offset]++;
	fill(regions[UNTOUCHED] + PAGE, 2 * PAGE, 99);
	MUST(munmap(regions[UNMAPPED], SIZE));
	MUST(munmap(regions[HOLED] + SIZE / 2, PAGE));
	MUST(mremap(regions[MOVED], SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, regions[VACANT]));
	MUST(mremap(regions[GROWN], SIZE, 2 * SIZE, 0));
	fill(regions[GROWN] + SIZE, SIZE, 99);
	MUST(mremap(regions[SHRUNK], SIZE, SIZE / 4, 0));
	MUST(mprotect(regions[PROTECTED] + SIZE / 2, PAGE, PROT_READ | PROT_EXEC));
	overwrite_protected(regions[READ_ONLY], PROT_READ);
	overwrite_protected(regions[HIDDEN], PROT_NONE);
	MUST(madvise(regions[DROPPED] + PAGE, SIZE / 2, MADV_DONTNEED));
	map_slot(REPLACED, SIZE, READ_WRITE, MAP_PRIVATE, -1)[PAGE] = 1;
}

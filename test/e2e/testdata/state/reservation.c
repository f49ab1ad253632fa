// Huge, nearly empty mappings, as the runtimes of Node, Go and Java make.
#include "guest.h"

#define GIB (1L << 30)
#define SIZE (64 * GIB)

static char *reserved, *sparse;

static void commit(long offset)
{
	MUST(mprotect(reserved + offset, PAGE, READ_WRITE));
	fill(reserved + offset, PAGE, offset / GIB);
	fill(sparse + offset, PAGE, offset / GIB + 1);
}

void set_up(void)
{
	reserved = map_slot(0, SIZE, PROT_NONE, MAP_PRIVATE | MAP_NORESERVE, -1);
	sparse = map_slot(1, SIZE, READ_WRITE, MAP_PRIVATE | MAP_NORESERVE, -1);
	commit(16 * GIB);
}

void observe(void)
{
	for (long offset = 0; offset <= SIZE; offset += 16 * GIB) {
		same_text(text("the reservation at %ld GiB", offset / GIB), protection_at(reserved + offset));
		same(text("the reservation's sum at %ld GiB", offset / GIB), checksum(reserved + offset, PAGE));
		same(text("the sparse mapping's sum at %ld GiB", offset / GIB), checksum(sparse + offset, PAGE));
	}
	// Write-protecting all of either mapping would take 128 MiB of page tables.
	EXPECT(atol(status_field(getpid(), "VmPTE")) > 32 * 1024, false);
}

void wreck(void)
{
	commit(48 * GIB);
	MUST(madvise(sparse + 16 * GIB, PAGE, MADV_DONTNEED));
	MUST(mprotect(reserved + 16 * GIB, PAGE, PROT_NONE));
}

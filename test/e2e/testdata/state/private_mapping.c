#include "guest.h"

#define PAGES 8

static char *mapping;
static long clean_sum;

void set_up(void)
{
	write_pattern("data", PAGES * PAGE, 1);
	int fd = MUST(open("data", O_RDONLY));
	mapping = map_slot(0, PAGES * PAGE, READ_WRITE, MAP_PRIVATE, fd);
	close(fd);
	clean_sum = checksum(mapping, PAGES * PAGE);
	fill(mapping + PAGE, 3 * PAGE, 100);
}

void observe(void)
{
	for (int i = 0; i < PAGES; i++)
		same(text("the sum of page %d", i), checksum(mapping + i * PAGE, PAGE));
	SAME(checksum(read_file("data"), 4));
}

// Whatever has become of its name, the mapping still reverts to the file that was mapped.
void exercise(void)
{
	MUST(madvise(mapping, PAGES * PAGE, MADV_DONTNEED));
	EXPECT(checksum(mapping, PAGES * PAGE), clean_sum);
}

void wreck(void)
{
	mapping[PAGE]++;
	MUST(madvise(mapping + 2 * PAGE, PAGE, MADV_DONTNEED));
	mapping[6 * PAGE]++;
	if (variant("deleted"))
		MUST(unlink("data"));
	if (variant("replaced")) {
		write_pattern("successor", PAGES * PAGE, 50);
		MUST(rename("successor", "data"));
	}
}

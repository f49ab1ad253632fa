// The wreck cuts short a file whose private mapping has pages of its own beyond the new end.
#include "guest.h"

static char *mapping;

void set_up(void)
{
	write_pattern("mapped", 8 * PAGE, 1);
	int fd = MUST(open("mapped", O_RDWR));
	mapping = map_slot(0, 8 * PAGE, READ_WRITE, MAP_PRIVATE, fd);
	close(fd);
	fill(mapping + PAGE, 5 * PAGE, 2);
}

void observe(void)
{
	for (int page = 0; page < 8; page++)
		same(text("page %d", page), checksum(mapping + page * PAGE, PAGE));
}

void wreck(void)
{
	MUST(truncate("mapped", 3 * PAGE));
}

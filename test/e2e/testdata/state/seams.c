// A mapping that the wreck turns into two, which the kernel cannot join and mremap cannot cross.
#include "guest.h"

static char *memory;
static bool split;

void set_up(void)
{
	memory = map_slot(0, 4 * PAGE, READ_WRITE, MAP_PRIVATE, -1);
	fill(memory, 4 * PAGE, 1);
}

void observe(void)
{
	SAME(checksum(memory, 4 * PAGE));
}

void exercise(void)
{
	if (!split)
		MUST(mremap(memory, 4 * PAGE, 8 * PAGE, 0));
}

void wreck(void)
{
	char *piece = map_slot(1, PAGE, READ_WRITE, MAP_PRIVATE, -1);
	split = true;
	fill(piece, PAGE, 2);
	MUST(mremap(piece, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, memory + PAGE));
}

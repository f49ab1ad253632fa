#include "guest.h"

static char *heap;

static char *kernel_break(void)
{
	return (char *)syscall(SYS_brk, 0);
}

void set_up(void)
{
	heap = (char *)MUST(sbrk(MIB + 100));
	fill(heap, MIB + 100, 1);
}

void observe(void)
{
	SAME(kernel_break());
	SAME(checksum(heap, MIB + 100));
	SAME_TEXT(protection_at(heap + MIB + PAGE));
}

void exercise(void)
{
	char *fresh = (char *)MUST(sbrk(2 * MIB));
	EXPECT(kernel_break() - fresh, 2 * MIB);
	EXPECT(count_nonzero(fresh + PAGE, MIB), 0);
	MUST(brk(heap + PAGE));
	EXPECT_TEXT(protection_at(heap + 4 * PAGE), "unmapped");
}

void wreck(void)
{
	if (variant("shrunk"))
		MUST(sbrk(-MIB / 2));
	else
		fill((char *)MUST(sbrk(MIB)), MIB, 2);
}

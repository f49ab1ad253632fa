#include "guest.h"

// The far end of a dead frame, which shallow calls leave alone.
static uintptr_t deep;

static __attribute__((noinline)) uintptr_t descend(long depth, unsigned seed)
{
	char frame[depth];
	fill(frame, depth, seed);
	volatile uintptr_t address = (uintptr_t)frame;
	return address;
}

void set_up(void)
{
	MUST(setrlimit(RLIMIT_STACK, &(struct rlimit){8 * MIB, 8 * MIB}));
	deep = descend(MIB, 1);
}

void observe(void)
{
	SAME(checksum((char *)deep, MIB / 2));
	EXPECT(count_nonzero((char *)deep - MIB, PAGE) > 0, false);
	// The kernel finds these through pointers into the stack.
	SAME_TEXT(read_file("/proc/self/cmdline"));
	SAME(checksum(read_file("/proc/self/environ"), 16));
	SAME(checksum(read_file("/proc/self/auxv"), 256));
}

// A stack that no longer grows down ends the program here.
void exercise(void)
{
	EXPECT(count_nonzero((char *)descend(5 * MIB, 3), PAGE), PAGE);
}

void wreck(void)
{
	descend(3 * MIB, 2);
}

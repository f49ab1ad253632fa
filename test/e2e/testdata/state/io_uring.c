// A program that wants an io_uring, and falls back on plain reads without one.
#include "guest.h"
#include <linux/io_uring.h>

static int input;

void set_up(void)
{
	int failure = ERRNO(syscall(SYS_io_uring_setup, 8, &(struct io_uring_params){0}));
	write_file("outcome", failure ? strerrorname_np(failure) : "a ring");
	write_file("input", "unread");
	input = MUST(open("input", O_RDONLY));
}

void exercise(void)
{
	EXPECT_TEXT(read_queued(input), "unread");
}

void wreck(void)
{
	read_queued(input);
}

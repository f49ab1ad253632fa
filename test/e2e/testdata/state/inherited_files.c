// Descriptions that a parent and child share, beside ones that only look alike.
#include "guest.h"

static struct helper child = {"child"};
static int shared, own;

static void reopen(int fd)
{
	int fresh = MUST(open("letters", O_RDONLY));
	MUST(lseek(fresh, lseek(fd, 0, SEEK_CUR), SEEK_SET));
	MUST(dup2(fresh, fd));
	close(fresh);
}

static void reopen_own(void)
{
	reopen(own);
}

void set_up(void)
{
	write_file("letters", "abcdef");
	shared = MUST(open("letters", O_RDONLY));
	own = MUST(open("letters", O_RDONLY));
	lseek(shared, 2, SEEK_SET);
	lseek(own, 2, SEEK_SET);
	start_process(&child);
	call(&child, reopen_own);
}

static void read_both(void)
{
	EXPECT_TEXT(read_queued(shared), "cdef");
	EXPECT_TEXT(read_queued(own), "cdef");
}

void exercise(void)
{
	call(&child, read_both);
	EXPECT_TEXT(read_queued(shared), "<end>");
	EXPECT_TEXT(read_queued(own), "cdef");
}

// Nothing changes but the sharing.
void wreck(void)
{
	reopen(shared);
}

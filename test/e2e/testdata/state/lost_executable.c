// A child whose executable is deleted, or may no longer be run, before any checkpoint has met it.
#include "guest.h"

static pid_t child;

void set_up(void)
{
	EXPECT(system("cp /bin/sleep copy"), 0);
	if ((child = MUST(fork())) == 0)
		_exit(execl("./copy", "copy", "10000", NULL));
	AWAIT(strcmp(read_file(text("/proc/%d/cmdline", child)), "copy") == 0 && state_of(child) == 'S');
	MUST(variant("deleted") ? unlink("copy") : chmod("copy", 0644));
}

void observe(void)
{
	SAME(kill(child, 0));
	SAME_TEXT(read_file(text("/proc/%d/cmdline", child)));
}

void wreck(void)
{
	MUST(kill(child, SIGKILL));
	MUST(waitpid(child, NULL, 0));
}

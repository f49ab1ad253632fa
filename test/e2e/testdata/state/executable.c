// A program whose own file is deleted or replaced.
#include "guest.h"
#include <sys/sendfile.h>

static const char constants[16 * PAGE] __attribute__((aligned(PAGE))) = {1, [8 * PAGE] = 2};

void set_up(void)
{
	if (access("copy", F_OK) == 0)
		return;
	int from = MUST(open("/proc/self/exe", O_RDONLY | O_CLOEXEC));
	int to = MUST(open("copy", O_WRONLY | O_CREAT, 0755));
	while (MUST(sendfile(to, from, NULL, MIB)) > 0)
		;
	close(to);
	MUST(execl("./copy", "copy", variant("deleted") ? "deleted" : "replaced", NULL));
}

void observe(void)
{
	// Dropping the pages makes the next read come from the file.
	MUST(madvise((void *)constants, sizeof constants, MADV_DONTNEED));
	SAME(checksum(constants, sizeof constants));
	SAME(checksum(read_file("/proc/self/exe"), PAGE));
	SAME(checksum(read_file("copy"), 4));
	SAME(strcmp(link_target("/proc/self/exe"), text("%s/copy", link_target("/proc/self/cwd"))) == 0);
}

void wreck(void)
{
	if (variant("deleted")) {
		MUST(unlink("copy"));
		return;
	}
	write_pattern("successor", 64 * PAGE, 1);
	MUST(rename("successor", "copy"));
}

// The wreck leaves a process no room under a limit that a rollback in place would have to work within.
#include "guest.h"

enum { FEW = 40, HIGH = 100 };

static char *memory;
static struct helper child = {"child"};

static void lower(int resource, rlim_t value, bool hard)
{
	struct rlimit limit;
	MUST(getrlimit(resource, &limit));
	MUST(setrlimit(resource, &(struct rlimit){value, hard ? value : limit.rlim_max}));
}

static void use_up_descriptors(void)
{
	while (open("kept", O_RDONLY) >= 0)
		;
}

static void prepare_child(void)
{
	memory = map_slot(0, 8 * MIB, READ_WRITE, MAP_PRIVATE, -1);
	fill(memory, PAGE, 1);
	MUST(dup2(open("kept", O_RDONLY), FEW - 1));
	if (variant("soft_descriptors")) {
		lower(RLIMIT_NOFILE, FEW, false);
		use_up_descriptors();
	}
	if (variant("high_descriptor")) {
		MUST(dup2(child.calls[0], HIGH));
		lower(RLIMIT_NOFILE, FEW, true);
	}
}

static void observe_child(void)
{
	struct stat file;
	SAME(checksum(memory, PAGE));
	SAME(fstat(FEW - 1, &file) ?: file.st_size);
	SAME(fcntl(HIGH, F_GETFD));
}

static void wreck_child(void)
{
	MUST(munmap(memory, 8 * MIB));
	close(HIGH);
	if (variant("address_space"))
		lower(RLIMIT_DATA, 6 * MIB, false);
}

void set_up(void)
{
	write_file("kept", "content");
	start_process(&child);
	call(&child, prepare_child);
}

void observe(void)
{
	call(&child, observe_child);
}

void wreck(void)
{
	call(&child, wreck_child);
}

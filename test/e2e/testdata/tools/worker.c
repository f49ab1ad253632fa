// A process of the model test. It changes its memory, forks and execs on request.
#include "guest.h"

static struct {
	char *start;
	long pages;
} slots[8];

// A page starts with the seed that gives the rest of it.
static void stamp(char *page, unsigned seed)
{
	fill(page, PAGE, seed);
	memcpy(page, &seed, sizeof seed);
}

static const char *identify(const char *page)
{
	char expected[PAGE] = {0};
	unsigned seed;
	memcpy(&seed, page, sizeof seed);
	if (seed)
		stamp(expected, seed);
	return text(memcmp(page, expected, PAGE) == 0 ? "%u" : "torn-%u", seed);
}

static void dump(void)
{
	report("pid %d, parent %d", getpid(), getppid());
	for (int slot = 0; slot < COUNT(slots); slot++) {
		char seeds[900] = "";
		for (long page = 0; page < slots[slot].pages; page++)
			strcat(seeds, text("%s%s", page ? " " : "", identify(slots[slot].start + page * PAGE)));
		if (*seeds)
			report("slot %d [%s]", slot, seeds);
	}
}

static void change_memory(const char *request)
{
	long slot, first, count;
	unsigned seed;
	if (sscanf(request, "allocate %ld %ld", &slot, &count) == 2) {
		slots[slot].start = (char *)MUST(mmap(NULL, count * PAGE, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
		slots[slot].pages = count;
	} else if (sscanf(request, "free %ld", &slot) == 1) {
		MUST(munmap(slots[slot].start, slots[slot].pages * PAGE));
		slots[slot].pages = 0;
	} else if (sscanf(request, "write %ld %ld %ld %u", &slot, &first, &count, &seed) == 4) {
		for (long page = first; page < first + count; page++)
			stamp(slots[slot].start + page * PAGE, seed++);
	} else if (sscanf(request, "drop %ld %ld %ld", &slot, &first, &count) == 3) {
		MUST(madvise(slots[slot].start + first * PAGE, count * PAGE, MADV_DONTNEED));
	} else {
		report("unknown request \"%s\"", request);
	}
}

int main(int argc, char **argv)
{
	open_mailbox();
	// Killed children leave no zombies.
	signal(SIGCHLD, SIG_IGN);
	answer();
	for (;;) {
		const char *request = next_request();
		if (strcmp(request, "fork") == 0) {
			if (MUST(fork()) > 0)
				continue;
			report("%d", getpid());
		} else if (strcmp(request, "exec") == 0) {
			MUST(execv(argv[0], argv));
		} else if (strcmp(request, "dump") == 0) {
			dump();
		} else {
			change_memory(request);
		}
		answer();
	}
}

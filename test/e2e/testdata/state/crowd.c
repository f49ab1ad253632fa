// Hundreds of threads or processes, or thousands of descriptors and mappings.
#include "guest.h"

enum { TASKS = 200, MANY = 3000, FIRST_FD = 10 };

static char *memory;
static int rounds;

static void *idle(void *unused)
{
	for (;;)
		pause();
	return NULL;
}

static void add_tasks(int count)
{
	pthread_t thread;
	for (int i = 0; i < count; i++)
		if (variant("threads"))
			EXPECT(pthread_create(&thread, NULL, idle, NULL), 0);
		else if (variant("processes") && MUST(fork()) == 0)
			idle(NULL);
}

static void arrange(void)
{
	rounds++;
	for (int i = 0; i < MANY && variant("objects"); i++) {
		int fd = MUST(open("file", O_RDWR | O_CREAT, 0644));
		MUST(lseek(fd, i * rounds, SEEK_SET));
		MUST(dup2(fd, FIRST_FD + i));
		close(fd);
		MUST(mprotect(memory + 2 * i * PAGE, PAGE, READ_WRITE));
		memory[2 * i * PAGE] = i * rounds;
	}
}

void set_up(void)
{
	struct rlimit limit;
	MUST(getrlimit(RLIMIT_NOFILE, &limit));
	MUST(setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max}));
	memory = map_slot(0, 2 * MANY * PAGE, PROT_NONE, MAP_PRIVATE, -1);
	add_tasks(TASKS);
	arrange();
}

void observe(void)
{
	SAME(rounds);
	SAME(count_threads());
	SAME(strlen(read_file("/proc/thread-self/children")));
	long wrong = 0;
	for (int i = 0; i < MANY && variant("objects"); i++)
		wrong += lseek(FIRST_FD + i, 0, SEEK_CUR) != i * rounds || memory[2 * i * PAGE] != (char)(i * rounds);
	EXPECT(wrong, 0);
}

void wreck(void)
{
	add_tasks(TASKS / 10);
	arrange();
}

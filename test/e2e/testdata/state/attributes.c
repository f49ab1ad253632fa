// Limits, scheduling and the settings of prctl. Each variant makes a change that a program cannot undo.
#include "guest.h"
#include <sched.h>
#include <sys/personality.h>

static struct helper child = {"child"};
static cpu_set_t allowed;

static void limit(int resource, rlim_t soft, rlim_t hard)
{
	MUST(setrlimit(resource, &(struct rlimit){soft, hard}));
}

static void enter(const char *directory)
{
	MUST(mkdir(directory, 0755));
	MUST(chdir(directory));
}

static void set_up_child(void)
{
	MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	MUST(prctl(PR_SET_PDEATHSIG, SIGURG));
	MUST(prctl(PR_SET_DUMPABLE, 0));
}

void set_up(void)
{
	start_process(&child);
	call(&child, set_up_child);
	limit(RLIMIT_NOFILE, 200, 300);
	limit(RLIMIT_FSIZE, 64 * MIB, 128 * MIB);
	umask(027);
	enter("first");
	MUST(setpriority(PRIO_PROCESS, 0, getpriority(PRIO_PROCESS, 0) + 1));
	cpu_set_t one = {0};
	CPU_SET(sched_getcpu(), &one);
	MUST(sched_getaffinity(0, sizeof allowed, &allowed));
	MUST(sched_setaffinity(0, sizeof one, &one));
	MUST(personality(ADDR_NO_RANDOMIZE));
	MUST(prctl(PR_SET_NAME, "a) (b c"));
	MUST(prctl(PR_SET_CHILD_SUBREAPER, 1));
}

static int stored_by_prctl(int option)
{
	int value = -1;
	MUST(prctl(option, &value));
	return value;
}

static void observe_process(void)
{
	for (int resource = 0; resource < RLIMIT_NLIMITS; resource++) {
		struct rlimit limit;
		MUST(getrlimit(resource, &limit));
		same_text(text("limit %d", resource), text("%ld of %ld", limit.rlim_cur, limit.rlim_max));
	}
	SAME_TEXT(status_field(getpid(), "Umask"));
	SAME_TEXT(status_field(getpid(), "Cpus_allowed_list"));
	SAME_TEXT(link_target("/proc/self/cwd"));
	SAME_TEXT(read_file("/proc/self/comm"));
	SAME(getpriority(PRIO_PROCESS, 0));
	SAME(personality(0xffffffff));
	SAME(stored_by_prctl(PR_GET_PDEATHSIG));
	SAME(stored_by_prctl(PR_GET_CHILD_SUBREAPER));
	SAME(prctl(PR_GET_DUMPABLE));
	SAME(prctl(PR_GET_NO_NEW_PRIVS, 0, 0, 0, 0));
	SAME(prctl(PR_GET_SECCOMP));
}

void observe(void)
{
	observe_process();
	call(&child, observe_process);
}

// A working directory left on an old mount has the right name, but is not that directory.
void exercise(void)
{
	write_file("relative", "here");
	EXPECT_TEXT(read_file(text("%s/relative", link_target("/proc/self/cwd"))), "here");
}

static void wreck_child(void)
{
	MUST(prctl(PR_SET_PDEATHSIG, 0));
	MUST(prctl(PR_SET_DUMPABLE, 1));
}

static void wreck_reversibly(void)
{
	limit(RLIMIT_NOFILE, 100, 300);
	umask(077);
	enter("second");
	MUST(sched_setaffinity(0, sizeof allowed, &allowed));
	MUST(personality(PER_LINUX));
	MUST(prctl(PR_SET_NAME, "wrecked"));
	MUST(prctl(PR_SET_CHILD_SUBREAPER, 0));
	MUST(prctl(PR_SET_DUMPABLE, 0));
	call(&child, wreck_child);
}

void wreck(void)
{
	if (variant("hard_limit"))
		limit(RLIMIT_NOFILE, 50, 50);
	else if (variant("nice"))
		MUST(setpriority(PRIO_PROCESS, 0, getpriority(PRIO_PROCESS, 0) + 2));
	else if (variant("no_new_privs"))
		MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	else
		wreck_reversibly();
}

#include "guest.h"

#define QUEUED (SIGRTMIN + 1)
#define FOR_THREAD (SIGRTMIN + 2)

static struct helper thread = {"thread"};

static void queue(int value)
{
	MUST(sigqueue(getpid(), QUEUED, (union sigval){value}));
}

void set_up(void)
{
	int blocked[] = {SIGUSR1, SIGUSR2, SIGHUP, QUEUED, FOR_THREAD};
	for (int i = 0; i < COUNT(blocked); i++)
		sigprocmask(SIG_BLOCK, only(blocked[i]), NULL);
	start_thread(&thread);
	MUST(kill(getpid(), SIGUSR1));
	raise(SIGUSR2);
	for (int value = 1; value <= 40; value++)
		queue(value);
	EXPECT(pthread_sigqueue(thread.thread, FOR_THREAD, (union sigval){77}), 0);
}

void observe(void)
{
	SAME_TEXT(status_field(getpid(), "ShdPnd"));
	SAME_TEXT(status_field(getpid(), "SigPnd"));
	SAME_TEXT(status_field(thread.id, "SigPnd"));
}

static const char *describe(int code, int value)
{
	return text("code %d, sender %d, user %d, value %d", code, getpid(), getuid(), value);
}

// The raw call, since the C library's rewrites SI_TKILL.
static const char *take(int signal)
{
	siginfo_t info;
	if (syscall(SYS_rt_sigtimedwait, only(signal), &info, &(struct timespec){0}, 8) != signal)
		return "none";
	return text("code %d, sender %d, user %d, value %d", info.si_code, info.si_pid, info.si_uid, info.si_int);
}

static void exercise_thread(void)
{
	EXPECT_TEXT(take(SIGUSR2), "none");
	EXPECT_TEXT(take(FOR_THREAD), describe(SI_QUEUE, 77));
}

void exercise(void)
{
	EXPECT_TEXT(take(FOR_THREAD), "none");
	call(&thread, exercise_thread);
	EXPECT_TEXT(take(SIGUSR1), describe(SI_USER, 0));
	EXPECT_TEXT(take(SIGUSR2), describe(SI_TKILL, 0));
	for (int value = 1; value <= 40; value++)
		EXPECT_TEXT(take(QUEUED), describe(SI_QUEUE, value));
	EXPECT_TEXT(take(QUEUED), "none");
}

static void wreck_thread(void)
{
	take(FOR_THREAD);
	raise(SIGUSR2);
}

void wreck(void)
{
	take(SIGUSR1);
	take(QUEUED);
	queue(99);
	raise(SIGHUP);
	call(&thread, wreck_thread);
}

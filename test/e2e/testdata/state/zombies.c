#include "guest.h"

static pid_t exited, killed;

static pid_t make_zombie(int code, int signal)
{
	pid_t pid = MUST(fork());
	if (pid == 0) {
		if (signal)
			raise(signal);
		_exit(code);
	}
	MUST(waitid(P_PID, pid, &(siginfo_t){0}, WEXITED | WNOWAIT));
	return pid;
}

void set_up(void)
{
	sigprocmask(SIG_BLOCK, only(SIGCHLD), NULL);
	exited = make_zombie(42, 0);
	killed = make_zombie(0, SIGTERM);
	// Making the zombies again must not leave a second SIGCHLD.
	MUST(sigwaitinfo(only(SIGCHLD), NULL));
}

void observe(void)
{
	SAME(state_of(exited));
	SAME(state_of(killed));
	observe_family("the exited child", exited);
	observe_family("the killed child", killed);
	SAME_TEXT(status_field(getpid(), "ShdPnd"));
}

static int reap(pid_t pid)
{
	int status = -1;
	waitpid(pid, &status, WNOHANG);
	return status;
}

void exercise(void)
{
	EXPECT(reap(exited), W_EXITCODE(42, 0));
	EXPECT(reap(killed), W_EXITCODE(0, SIGTERM));
	EXPECT(ERRNO(waitpid(-1, NULL, WNOHANG | __WALL)), ECHILD);
}

void wreck(void)
{
	if (variant("reaped"))
		reap(exited);
	else
		make_zombie(7, 0);
}

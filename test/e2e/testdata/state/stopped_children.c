#include "guest.h"

static struct helper unnoticed = {"unnoticed"}, noticed = {"noticed"}, running = {"running"};

static void stop(struct helper *child, int signal)
{
	MUST(kill(child->id, signal));
	MUST(waitid(P_PID, child->id, &(siginfo_t){0}, WSTOPPED | WNOWAIT));
}

static int news_of(struct helper *child)
{
	int status = -1;
	waitpid(child->id, &status, WUNTRACED | WNOHANG);
	return status;
}

void set_up(void)
{
	start_process(&unnoticed);
	start_process(&noticed);
	start_process(&running);
	// SIGTSTP does not stop a member of an orphaned group, as the program's own may be.
	MUST(setpgid(unnoticed.id, 0));
	stop(&unnoticed, SIGTSTP);
	stop(&noticed, SIGSTOP);
	EXPECT(news_of(&noticed), W_STOPCODE(SIGSTOP));
}

// A process that a tracer lets go runs for a moment on its way back into the stop.
static char settled_state(struct helper *child)
{
	char state;
	AWAIT((state = state_of(child->id)) != 'R' && state != 'D');
	return state;
}

static void do_nothing(void) {}

void exercise(void)
{
	EXPECT(settled_state(&unnoticed), 'T');
	EXPECT(settled_state(&noticed), 'T');
	EXPECT(settled_state(&running), 'S');
	EXPECT(news_of(&unnoticed), W_STOPCODE(SIGTSTP));
	EXPECT(news_of(&noticed), -1);
	EXPECT(news_of(&running), -1);
	MUST(kill(noticed.id, SIGCONT));
	call(&noticed, do_nothing);
}

void wreck(void)
{
	MUST(kill(unnoticed.id, SIGCONT));
	call(&unnoticed, do_nothing);
	stop(&running, SIGSTOP);
}

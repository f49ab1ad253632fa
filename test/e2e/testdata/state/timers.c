#include "guest.h"
#include <sys/time.h>

#define HOUR 3600

static struct helper ticker = {"ticker"}, sleeper = {"sleeper"};

static void arm(int which, long seconds, long interval_us)
{
	MUST(setitimer(which, &(struct itimerval){{0, interval_us}, {seconds, interval_us}}, NULL));
}

static void start_ticking(void)
{
	sigprocmask(SIG_BLOCK, only(SIGALRM), NULL);
	arm(ITIMER_REAL, 0, 5000);
}

static void set_alarm(void)
{
	alarm(5 * HOUR + HOUR / 2);
}

void set_up(void)
{
	start_process(&ticker);
	start_process(&sleeper);
	call(&ticker, start_ticking);
	call(&sleeper, set_alarm);
	arm(ITIMER_REAL, 1 * HOUR + HOUR / 2, 100000);
	arm(ITIMER_VIRTUAL, 2 * HOUR + HOUR / 2, 200000);
	arm(ITIMER_PROF, 3 * HOUR + HOUR / 2, 300000);
}

static void observe_timers(void)
{
	for (int which = ITIMER_REAL; which <= ITIMER_PROF; which++) {
		struct itimerval timer;
		MUST(getitimer(which, &timer));
		same(text("the hours left on timer %d", which), timer.it_value.tv_sec / HOUR);
		same(text("the interval of timer %d", which), timer.it_interval.tv_usec);
	}
}

void observe(void)
{
	observe_timers();
	call(&sleeper, observe_timers);
}

// A timer whose signal is pending reads as expired, and restarts only when the signal is taken.
static void count_ticks(void)
{
	for (int tick = 0; tick < 3; tick++)
		EXPECT(sigtimedwait(only(SIGALRM), NULL, &(struct timespec){2}), SIGALRM);
}

void exercise(void)
{
	call(&ticker, count_ticks);
}

static void swap_alarm(void)
{
	alarm(0);
	arm(ITIMER_PROF, 7 * HOUR + HOUR / 2, 0);
}

void wreck(void)
{
	arm(ITIMER_REAL, 9 * HOUR + HOUR / 2, 400000);
	arm(ITIMER_VIRTUAL, 0, 0);
	call(&sleeper, swap_alarm);
}

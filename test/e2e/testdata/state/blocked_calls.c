// Each thread sits in one call, which must end neither early, nor short, nor with EINTR.
#include "guest.h"
#include <linux/futex.h>
#include <sys/select.h>

#define LONG_SECONDS 10000

static int to_read[2], to_write[2], to_poll[2];
static char sent[MIB], received[MIB];
static uint32_t futex_word;
static struct helper child = {"child"};
static __thread volatile bool handled;

static void note_signal(int signal)
{
	handled = true;
}

static void in_read(void)
{
	char byte;
	EXPECT(MUST(read(to_read[0], &byte, 1)), 1);
}

static void in_write(void)
{
	EXPECT(MUST(write(to_write[1], sent, MIB)), MIB);
	close(to_write[1]);
}

static void in_nanosleep(void)
{
	struct timespec left = {0};
	EXPECT(ERRNO(nanosleep(&(struct timespec){LONG_SECONDS}, &left)), EINTR);
	EXPECT(handled, true);
	EXPECT(left.tv_sec > LONG_SECONDS / 2 && left.tv_sec <= LONG_SECONDS, true);
}

static void in_poll(void)
{
	EXPECT(MUST(poll(&(struct pollfd){to_poll[0], POLLIN}, 1, LONG_SECONDS * 1000)), 1);
}

static void in_select(void)
{
	fd_set readable = {0};
	FD_SET(to_poll[0], &readable);
	EXPECT(MUST(select(to_poll[0] + 1, &readable, NULL, NULL, &(struct timeval){LONG_SECONDS})), 1);
}

static void in_sigtimedwait(void)
{
	EXPECT(MUST(sigtimedwait(only(SIGUSR2), NULL, &(struct timespec){LONG_SECONDS})), SIGUSR2);
}

static void in_futex(void)
{
	MUST(syscall(SYS_futex, &futex_word, FUTEX_WAIT_PRIVATE, 0, &(struct timespec){LONG_SECONDS}));
}

static void in_waitpid(void)
{
	int status = 0;
	EXPECT(MUST(waitpid(child.id, &status, WUNTRACED)), child.id);
	EXPECT(status, W_STOPCODE(SIGSTOP));
}

static void in_pause(void)
{
	pause();
	EXPECT(handled, true);
}

enum { READ, WRITE, NANOSLEEP, POLL, SELECT, SIGTIMEDWAIT, FUTEX, WAITPID, PAUSE, CALLS };
static void (*calls[])(void) = {in_read, in_write, in_nanosleep, in_poll, in_select, in_sigtimedwait, in_futex, in_waitpid, in_pause};
static struct helper threads[] = {{"read"}, {"write"}, {"nanosleep"}, {"poll"}, {"select"}, {"sigtimedwait"}, {"futex"}, {"waitpid"}, {"pause"}};

static void await_sleep(struct helper *thread)
{
	AWAIT(queued(thread->calls[0]) == 0 && state_of(thread->id) == 'S');
}

void set_up(void)
{
	start_process(&child);
	MUST(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = note_signal}, NULL));
	sigprocmask(SIG_BLOCK, only(SIGUSR2), NULL);
	MUST(pipe(to_read));
	MUST(pipe(to_write));
	MUST(pipe(to_poll));
	fill(sent, MIB, 1);
	for (int i = 0; i < CALLS; i++) {
		start_thread(&threads[i]);
		send_call(&threads[i], calls[i]);
		await_sleep(&threads[i]);
	}
}

static void drain(void)
{
	long total = 0;
	for (long n; (n = read(to_write[0], received + total % MIB, MIB - total % MIB)) > 0;)
		total += n;
	EXPECT(total, MIB);
	EXPECT(checksum(received, MIB), checksum(sent, MIB));
}

// release gives every call its reason to return, and collects what each saw.
static void release(void)
{
	static bool released;
	for (int i = 0; i < CALLS; i++) {
		await_sleep(&threads[i]);
		if (released || queued(threads[i].replies[0]) > 0)
			report("%s is not blocked", threads[i].name);
	}
	if (released)
		return;
	released = true;
	write_text(to_read[1], "x");
	write_text(to_poll[1], "x");
	drain();
	pthread_kill(threads[NANOSLEEP].thread, SIGUSR1);
	pthread_kill(threads[PAUSE].thread, SIGUSR1);
	pthread_kill(threads[SIGTIMEDWAIT].thread, SIGUSR2);
	EXPECT(syscall(SYS_futex, &futex_word, FUTEX_WAKE_PRIVATE, 1), 1);
	MUST(kill(child.id, SIGSTOP));
	for (int i = 0; i < CALLS; i++)
		await_reply(&threads[i]);
	MUST(kill(child.id, SIGCONT));
}

void exercise(void)
{
	release();
}

void wreck(void)
{
	release();
}

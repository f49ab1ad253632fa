// A terminal of the guest's making, with a session and a foreground job.
#include "guest.h"
#include <termios.h>

static int master, device;
static struct helper leader = {"leader"}, job = {"job"};

static void open_session(void)
{
	MUST(setsid());
	MUST(ioctl(device, TIOCSCTTY, 0));
}

static void go_to_foreground(void)
{
	MUST(setpgid(0, 0));
	MUST(tcsetpgrp(device, getpid()));
}

static void configure(unsigned short rows, cc_t erase, tcflag_t toggled)
{
	struct termios mode;
	MUST(tcgetattr(device, &mode));
	mode.c_lflag ^= toggled;
	mode.c_cc[VERASE] = erase;
	MUST(tcsetattr(device, TCSANOW, &mode));
	MUST(ioctl(master, TIOCSWINSZ, &(struct winsize){rows, 3 * rows}));
}

// A terminal passes data on from a kernel worker, so it arrives a moment later.
static void transmit(int from, int to, const char *data, int arriving)
{
	int before = queued(to);
	write_text(from, data);
	AWAIT(queued(to) >= before + arriving);
}

void set_up(void)
{
	signal(SIGTTOU, SIG_IGN);
	sigprocmask(SIG_BLOCK, only(SIGINT), NULL);
	signal(SIGINT, SIG_DFL);
	// Leaving a gap shows that the terminal's number is restored, and not just the first free one.
	int first = MUST(posix_openpt(O_RDWR | O_NOCTTY));
	master = MUST(posix_openpt(O_RDWR | O_NOCTTY));
	close(first);
	MUST(unlockpt(master));
	device = MUST(open(ptsname(master), O_RDWR | O_NOCTTY));
	configure(33, '#', ECHO);
	prepare(&job);
	start_process(&leader);
	call(&leader, open_session);
	start_child_of(&leader, &job);
	call(&job, go_to_foreground);
	transmit(master, device, "one\ntwo\n", 8);
	transmit(device, master, "shown\n", 7);
}

static void observe_controlling_terminal(void)
{
	observe_ids();
	int fd = open("/dev/tty", O_RDWR);
	SAME(tcgetpgrp(fd));
	SAME(tcgetsid(fd));
	close(fd);
}

void observe(void)
{
	struct termios mode = {0};
	struct winsize size = {0};
	MUST(tcgetattr(device, &mode));
	MUST(ioctl(device, TIOCGWINSZ, &size));
	same_text("the mode", text("%o %o %o %o", mode.c_iflag, mode.c_oflag, mode.c_cflag, mode.c_lflag));
	same_text("the size", text("%d by %d", size.ws_row, size.ws_col));
	SAME(checksum(mode.c_cc, sizeof mode.c_cc));
	SAME_TEXT(ptsname(master) ?: "none");
	SAME_TEXT(link_target(text("/proc/self/fd/%d", device)));
	SAME(queued(master));
	SAME(queued(device));
	observe_controlling_terminal();
	call(&leader, observe_controlling_terminal);
	call(&job, observe_controlling_terminal);
}

static void expect_interrupt(void)
{
	if (tcgetpgrp(device) == getpgrp())
		EXPECT(sigtimedwait(only(SIGINT), NULL, &(struct timespec){5}), SIGINT);
	else
		report("is not in the foreground");
}

void exercise(void)
{
	EXPECT_TEXT(read_queued(master), "shown\r\n");
	EXPECT_TEXT(read_queued(device), "one\n");
	EXPECT_TEXT(read_queued(device), "two\n");
	transmit(master, device, "thx#ree\n", 6);
	EXPECT_TEXT(read_queued(device), "three\n");
	write_text(master, "\003");
	call(&job, expect_interrupt);
}

static void take_foreground(void)
{
	MUST(tcsetpgrp(device, getpgrp()));
}

void wreck(void)
{
	read_queued(device);
	read_queued(master);
	transmit(device, master, "other output", 12);
	configure(50, '@', IEXTEN);
	call(&leader, take_foreground);
}

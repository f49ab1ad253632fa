// A terminal whose output is stopped with some still unread, and whose last line is half typed.
#include "guest.h"
#include <termios.h>

static int master, device;

static bool flows(void)
{
	return poll(&(struct pollfd){device, POLLOUT}, 1, 0) == 1;
}

static void set_flow(bool on)
{
	if (variant("tcflow"))
		MUST(tcflow(device, on ? TCOON : TCOOFF));
	else
		write_text(master, on ? "\021" : "\023");
	AWAIT(flows() == on);
}

void set_up(void)
{
	struct termios mode;
	master = MUST(posix_openpt(O_RDWR | O_NOCTTY));
	MUST(unlockpt(master));
	device = MUST(open(ptsname(master), O_RDWR | O_NOCTTY));
	MUST(tcgetattr(device, &mode));
	mode.c_lflag &= ~ECHO;
	MUST(tcsetattr(device, TCSANOW, &mode));
	write_text(device, "shown");
	write_text(master, "whole\nhalf");
	AWAIT(queued(master) == 5 && queued(device) == 6);
	set_flow(variant("flowing"));
}

void observe(void)
{
	SAME(flows());
	SAME(queued(master));
	SAME(queued(device));
}

void exercise(void)
{
	EXPECT_TEXT(read_queued(master), "shown");
	EXPECT_TEXT(read_queued(device), "whole\n");
	write_text(master, "\177t\n");
	AWAIT(queued(device) > 0);
	EXPECT_TEXT(read_queued(device), "halt\n");
	set_flow(true);
}

void wreck(void)
{
	set_flow(!flows());
}

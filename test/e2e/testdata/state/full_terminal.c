// A terminal that takes no more in either direction.
#include "guest.h"
#include <termios.h>

static int ends[2];
static long held[2];
static char sent[64 << 10], received[sizeof sent];

void set_up(void)
{
	struct termios mode;
	ends[0] = MUST(posix_openpt(O_RDWR | O_NOCTTY | O_NONBLOCK));
	MUST(unlockpt(ends[0]));
	ends[1] = MUST(open(ptsname(ends[0]), O_RDWR | O_NOCTTY | O_NONBLOCK));
	MUST(tcgetattr(ends[1], &mode));
	cfmakeraw(&mode);
	MUST(tcsetattr(ends[1], TCSANOW, &mode));
	fill(sent, sizeof sent, 1);
	for (int i = 0; i < 2; i++) {
		held[i] = MUST(write(ends[i], sent, sizeof sent));
		AWAIT(queued(ends[!i]) >= 4095);
		for (long n; (n = write(ends[i], sent + held[i], sizeof sent - held[i])) > 0;)
			held[i] += n;
	}
}

void exercise(void)
{
	for (int i = 0; i < 2; i++) {
		long total = 0;
		for (long n; (n = read(ends[!i], received + total, sizeof received - total)) > 0;)
			total += n;
		EXPECT(held[i] - total, 0);
		EXPECT(memcmp(received, sent, total) != 0, false);
	}
}

void wreck(void)
{
	MUST(read(ends[0], received, 100));
	MUST(read(ends[1], received, 100));
}

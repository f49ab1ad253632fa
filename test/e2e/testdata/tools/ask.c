// ask PID [REQUEST] prints a program's answer. With no request, that is the one it gives when ready.
#include "guest.h"

int main(int argc, char **argv)
{
	pid_t pid = argc > 1 ? atoi(argv[1]) : 0;
	if (pid <= 1)
		return 2;
	if (argc > 2) {
		write_file("request", argv[2]);
		MUST(kill(pid, REQUEST_SIGNAL));
	}
	for (int waited = 0; access("answer", F_OK) != 0; waited++) {
		char state = state_of(pid);
		if (*reported || state == 0 || state == 'Z' || waited > 8 * PATIENCE_MS) {
			fprintf(stderr, "%spid %d gives no answer; its state is \"%s\" and its call is %s\n", reported, pid,
				state ? status_field(pid, "State") : "gone", text("%s", read_file(text("/proc/%d/syscall", pid))));
			return 1;
		}
		usleep(200);
	}
	fputs(read_file("answer"), stdout);
	return unlink("answer") != 0;
}

#include "guest.h"

static char directory[256];

void open_mailbox(void)
{
	if (!getcwd(directory, sizeof directory))
		abort();
	sigprocmask(SIG_BLOCK, only(REQUEST_SIGNAL), NULL);
}

const char *next_request(void)
{
	static char request[256];
	while (sigwaitinfo(only(REQUEST_SIGNAL), NULL) != REQUEST_SIGNAL)
		;
	snprintf(request, sizeof request, "%s", read_file(text("%s/request", directory)));
	return request;
}

void answer(void)
{
	const char *draft = text("%s/answer.new", directory);
	write_file(draft, *reported ? reported : "ok\n");
	*reported = 0;
	if (rename(draft, text("%s/answer", directory)) != 0)
		abort();
}

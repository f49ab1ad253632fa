// A child that becomes another program.
#include "guest.h"

static struct helper child = {"child"};
static char data[4 * PAGE];

static void fill_data(void)
{
	fill(data, sizeof data, 1);
}

static bool is_sleep(void)
{
	return strcmp(read_file(text("/proc/%d/cmdline", child.id)), "sleep") == 0;
}

static void observe_child(void)
{
	observe_ids();
	SAME(checksum(data, sizeof data));
}

void set_up(void)
{
	start_process(&child);
	call(&child, fill_data);
}

void observe(void)
{
	observe_family("the child", child.id);
	SAME_TEXT(link_target(text("/proc/%d/exe", child.id)));
	SAME_TEXT(read_file(text("/proc/%d/comm", child.id)));
	if (!is_sleep())
		call(&child, observe_child);
}

static void become_sleep(void)
{
	execlp("sleep", "sleep", "10000", NULL);
}

void wreck(void)
{
	send_call(&child, become_sleep);
	AWAIT(is_sleep());
}

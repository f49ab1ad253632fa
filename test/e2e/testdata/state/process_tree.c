// Sessions and groups, some of whose leaders and parents are dead.
#include "guest.h"

static struct helper leader = {"leader"}, early = {"early"}, member = {"member"}, sibling = {"sibling"};
static struct helper dead_session = {"dead session"}, orphan = {"orphan"};
static struct helper dead_group = {"dead group"}, follower = {"follower"}, late = {"late"};
static pid_t group_to_join;

static void lead_session(void)
{
	MUST(setsid());
}

static void lead_group(void)
{
	MUST(setpgid(0, 0));
}

static void join_group(void)
{
	MUST(setpgid(0, group_to_join));
}

static void end_child(struct helper *child)
{
	MUST(kill(child->id, SIGKILL));
	MUST(waitpid(child->id, NULL, 0));
}

void set_up(void)
{
	struct helper *grandchildren[] = {&early, &member, &sibling, &orphan, &late};
	for (int i = 0; i < COUNT(grandchildren); i++)
		prepare(grandchildren[i]);

	// Born before its parent's setsid, early stays in another session than its parent.
	start_process(&leader);
	start_child_of(&leader, &early);
	call(&leader, lead_session);
	start_child_of(&leader, &member);
	start_child_of(&leader, &sibling);
	call(&member, lead_group);

	start_process(&dead_session);
	call(&dead_session, lead_session);
	start_child_of(&dead_session, &orphan);
	end_child(&dead_session);

	start_process(&dead_group);
	call(&dead_group, lead_group);
	group_to_join = dead_group.id;
	start_process(&follower);
	call(&follower, join_group);
	end_child(&dead_group);
}

void observe(void)
{
	struct helper *living[] = {&leader, &early, &member, &sibling, &orphan, &follower};
	for (int i = 0; i < COUNT(living); i++)
		call(living[i], observe_ids);
	SAME(state_of(dead_session.id));
	SAME(state_of(dead_group.id));
}

static void expect_no_grandchild(void)
{
	EXPECT(ERRNO(waitpid(-1, NULL, WNOHANG | __WALL)), ECHILD);
}

void exercise(void)
{
	call(&member, expect_no_grandchild);
	int status = 0;
	if (MUST(kill(-dead_group.id, SIGKILL)) == 0)
		EXPECT(waitpid(-dead_group.id, &status, 0), follower.id);
	EXPECT(WTERMSIG(status), SIGKILL);
}

void wreck(void)
{
	if (variant("forked")) {
		start_child_of(&member, &late);
	} else if (variant("new_session")) {
		call(&early, lead_session);
	} else {
		call(&sibling, lead_group);
		call(&orphan, lead_group);
	}
}

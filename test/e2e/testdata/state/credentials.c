// A root with few capabilities, and a child that is another user.
#include "guest.h"
#include <grp.h>
#include <linux/capability.h>
#include <sys/fsuid.h>

#define BIT(capability) (1u << (capability))
#define KEPT (BIT(CAP_SETUID) | BIT(CAP_SETGID) | BIT(CAP_SETPCAP) | BIT(CAP_CHOWN) | BIT(CAP_KILL))

static struct helper user = {"user"};

static void set_capabilities(uint32_t effective, uint32_t permitted, uint32_t inheritable)
{
	struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3};
	struct __user_cap_data_struct data[2] = {{effective, permitted, inheritable}};
	MUST(syscall(SYS_capset, &header, data));
}

static void become_user(void)
{
	MUST(setgroups(3, (gid_t[]){7, 300, 65000}));
	MUST(setresgid(2000, 2001, 2002));
	MUST(prctl(PR_SET_KEEPCAPS, 1));
	MUST(setresuid(1000, 1001, 1002));
	setfsuid(1002);
	set_capabilities(0, BIT(CAP_KILL), BIT(CAP_KILL));
	MUST(prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_RAISE, CAP_KILL, 0, 0));
}

void set_up(void)
{
	int secret = MUST(open("secret", O_WRONLY | O_CREAT, 0600));
	close(secret);
	start_process(&user);
	call(&user, become_user);
	MUST(prctl(PR_CAPBSET_DROP, CAP_MKNOD));
	set_capabilities(KEPT & ~BIT(CAP_KILL), KEPT, BIT(CAP_CHOWN));
}

static void observe_process(void)
{
	const char *fields[] = {"Uid", "Gid", "Groups", "CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb"};
	for (int i = 0; i < COUNT(fields); i++)
		same_text(fields[i], status_field(getpid(), fields[i]));
	observe_ids();
	SAME(prctl(PR_GET_SECUREBITS));
	SAME(prctl(PR_GET_DUMPABLE));
	SAME(ERRNO(faccessat(AT_FDCWD, "secret", R_OK, AT_EACCESS)));
}

void observe(void)
{
	observe_process();
	call(&user, observe_process);
}

static void swap_ids(void)
{
	MUST(setresuid(1002, 1000, 1001));
	MUST(setresgid(2002, 2000, 2001));
}

void wreck(void)
{
	if (variant("dropped")) {
		MUST(prctl(PR_CAPBSET_DROP, CAP_NET_RAW));
		MUST(setuid(500));
		return;
	}
	MUST(setgroups(1, (gid_t[]){9}));
	set_capabilities(KEPT, KEPT, 0);
	call(&user, swap_ids);
}

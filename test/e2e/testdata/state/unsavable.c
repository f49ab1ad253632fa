// The wreck acquires the object that the variant names, and a check tells whether it is there and works.
#include "guest.h"
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <mqueue.h>
#include <netinet/in.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/file.h>
#include <sys/inotify.h>
#include <sys/msg.h>
#include <sys/ptrace.h>
#include <sys/sem.h>
#include <sys/shm.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/timerfd.h>

#define IN_STUB ((void *)0x100000)

enum { HELD = 30, KEY = 0x5eed };

static struct helper child = {"child"};
static char *slot;
static int timer_id;

static void hold(int fd)
{
	MUST(dup2(fd, HELD));
	close(fd);
}

static int open_object(void)
{
	return MUST(open("object", O_RDWR | O_CREAT, 0644));
}

static bool is_locked(void)
{
	int fd = open_object();
	bool locked = flock(fd, LOCK_EX | LOCK_NB) != 0 || fcntl(fd, F_OFD_SETLK, &(struct flock){.l_type = F_WRLCK}) != 0;
	close(fd);
	return locked;
}

// Closing any descriptor of a file drops the process's own record locks, so another process looks.
static void observe_lock(void)
{
	SAME(is_locked());
}

static void add_filter(void)
{
	struct sock_filter code[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
		BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_sched_yield, 0, 1),
		BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | EDOM),
		BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
	};
	MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	MUST(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){COUNT(code), code}));
}

static void enter_jail(void)
{
	MUST(chroot("."));
}

static void observe_root(void)
{
	SAME(access("/proc", F_OK));
}

static void use_up_descriptors(void)
{
	MUST(setrlimit(RLIMIT_NOFILE, &(struct rlimit){HELD, HELD}));
	while (dup(0) >= 0)
		;
}

static void observe_room(void)
{
	SAME(close(dup(0)));
}

static void take_the_stubs_place(void)
{
	MUST(mmap(IN_STUB, PAGE, PROT_READ, MAP_PRIVATE | MAP_FIXED, open_object(), 0));
}

static void observe_the_stubs_place(void)
{
	SAME(strcmp(protection_at(IN_STUB), "r--p") == 0);
}

static void *idle(void *unused)
{
	pause();
	return NULL;
}

static void end_main_thread(void)
{
	pthread_create(&(pthread_t){0}, NULL, idle, NULL);
	syscall(SYS_exit, 0);
}

static bool wants_lock(void)
{
	return variant("flock") || variant("record_lock") || variant("ofd_lock");
}

void set_up(void)
{
	slot = map_slot(0, PAGE, PROT_NONE, MAP_PRIVATE, -1);
	if (wants_lock() || variant("chroot") || variant("traced") || variant("no_descriptors") || variant("stub") || variant("main_exited"))
		start_process(&child);
}

void observe(void)
{
	SAME_TEXT(link_target(text("/proc/self/fd/%d", HELD)));
	SAME_TEXT(protection_at(slot));
	SAME(checksum(slot, PAGE));
	SAME(shmget(KEY, 0, 0) >= 0);
	SAME(semget(KEY, 0, 0) >= 0);
	SAME(msgget(KEY, 0) >= 0);
	SAME(mq_close(mq_open("/object", O_RDONLY)));
	SAME(strstr(read_file("/proc/self/timers"), "ID:") != NULL);
	SAME(ERRNO(sched_yield()));
	if (wants_lock())
		call(&child, observe_lock);
	if (variant("chroot"))
		call(&child, observe_root);
	if (variant("no_descriptors"))
		call(&child, observe_room);
	if (variant("stub"))
		call(&child, observe_the_stubs_place);
	if (variant("main_exited"))
		SAME(state_of(child.id) == 'Z');
	if (variant("traced"))
		SAME_TEXT(status_field(child.id, "TracerPid"));
}

void wreck(void)
{
	if (variant("unix_socket"))
		hold(socket(AF_UNIX, SOCK_STREAM, 0));
	if (variant("tcp_socket"))
		hold(socket(AF_INET, SOCK_STREAM, 0));
	if (variant("epoll"))
		hold(epoll_create1(0));
	if (variant("eventfd"))
		hold(eventfd(3, 0));
	if (variant("timerfd"))
		hold(timerfd_create(CLOCK_MONOTONIC, 0));
	if (variant("signalfd"))
		hold(signalfd(-1, only(SIGUSR1), 0));
	if (variant("pidfd"))
		hold(syscall(SYS_pidfd_open, getpid(), 0));
	if (variant("inotify"))
		hold(inotify_init());
	if (variant("memfd"))
		hold(memfd_create("object", 0));
	if (variant("fifo"))
		MUST(mkfifo("object", 0644));
	if (variant("fifo") || variant("unlinked") || wants_lock())
		hold(open_object());
	if (variant("unlinked"))
		MUST(unlink("object"));
	if (variant("flock"))
		MUST(flock(HELD, LOCK_EX));
	if (variant("record_lock"))
		MUST(fcntl(HELD, F_SETLK, &(struct flock){.l_type = F_WRLCK}));
	if (variant("ofd_lock"))
		MUST(fcntl(HELD, F_OFD_SETLK, &(struct flock){.l_type = F_WRLCK}));
	if (variant("shared_anonymous"))
		fill(map_slot(0, PAGE, READ_WRITE, MAP_SHARED, -1), PAGE, 1);
	if (variant("sysv_shm"))
		MUST(shmget(KEY, PAGE, IPC_CREAT | 0600));
	if (variant("sysv_sem"))
		MUST(semget(KEY, 1, IPC_CREAT | 0600));
	if (variant("sysv_msg"))
		MUST(msgget(KEY, IPC_CREAT | 0600));
	if (variant("posix_queue"))
		MUST(mq_close(mq_open("/object", O_RDWR | O_CREAT, 0600, NULL)));
	if (variant("posix_timer"))
		MUST(syscall(SYS_timer_create, CLOCK_MONOTONIC, NULL, &timer_id));
	if (variant("seccomp"))
		add_filter();
	if (variant("chroot"))
		call(&child, enter_jail);
	if (variant("no_descriptors"))
		call(&child, use_up_descriptors);
	if (variant("stub"))
		call(&child, take_the_stubs_place);
	if (variant("main_exited")) {
		send_call(&child, end_main_thread);
		AWAIT(state_of(child.id) == 'Z');
	}
	if (variant("traced"))
		MUST(ptrace(PTRACE_SEIZE, child.id, 0, 0));
}

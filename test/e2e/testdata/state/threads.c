#include "guest.h"
#include <sys/rseq.h>

static struct helper owner = {"owner"}, locker = {"locker"}, waiter = {"waiter"}, spare = {"spare"}, late = {"late"};
static __thread long local;
static pthread_mutex_t robust, gate = PTHREAD_MUTEX_INITIALIZER, guard = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static bool released, spare_ended;

static void take_identity(void)
{
	local = 1000 + gettid();
	MUST(prctl(PR_SET_NAME, speaker));
}

static void hold_robust(void)
{
	EXPECT(pthread_mutex_lock(&robust), 0);
}

static void wait_on_mutex(void)
{
	EXPECT(pthread_mutex_lock(&gate), 0);
	EXPECT(released, true);
	EXPECT(local, 1000 + gettid());
}

static void wait_on_condition(void)
{
	pthread_mutex_lock(&guard);
	while (!released)
		pthread_cond_wait(&changed, &guard);
	pthread_mutex_unlock(&guard);
	EXPECT(local, 1000 + gettid());
}

void set_up(void)
{
	pthread_mutexattr_t attributes;
	pthread_mutexattr_init(&attributes);
	pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
	pthread_mutex_init(&robust, &attributes);
	pthread_mutex_lock(&gate);
	struct helper *all[] = {&owner, &locker, &waiter, &spare};
	for (int i = 0; i < COUNT(all); i++) {
		start_thread(all[i]);
		call(all[i], take_identity);
	}
	call(&owner, hold_robust);
	send_call(&locker, wait_on_mutex);
	send_call(&waiter, wait_on_condition);
	AWAIT(state_of(locker.id) == 'S' && state_of(waiter.id) == 'S');
}

static void observe_thread(void)
{
	void *robust_list = NULL, *clear_tid = NULL;
	size_t size;
	MUST(syscall(SYS_get_robust_list, 0, &robust_list, &size));
	MUST(prctl(PR_GET_TID_ADDRESS, &clear_tid));
	observe_ids();
	SAME(local);
	SAME(&local);
	SAME(robust_list);
	SAME(clear_tid);
	SAME_TEXT(read_file("/proc/thread-self/comm"));
	// Registering the same area again is EBUSY only while the kernel still knows it.
	if (__rseq_size)
		SAME(ERRNO(syscall(SYS_rseq, (char *)__builtin_thread_pointer() + __rseq_offset, 32, 0, RSEQ_SIG)));
}

void observe(void)
{
	SAME(count_threads());
	observe_thread();
	call(&owner, observe_thread);
	if (!spare_ended)
		call(&spare, observe_thread);
}

void exercise(void)
{
	pthread_mutex_lock(&guard);
	released = true;
	pthread_cond_signal(&changed);
	pthread_mutex_unlock(&guard);
	pthread_mutex_unlock(&gate);
	await_reply(&locker);
	await_reply(&waiter);
	end_thread(&waiter);
	EXPECT(pthread_mutex_trylock(&robust), EBUSY);
	end_thread(&owner);
	EXPECT(pthread_mutex_trylock(&robust), EOWNERDEAD);
}

static void lose_identity(void)
{
	local = -1;
	MUST(prctl(PR_SET_NAME, "wrecked"));
	pthread_mutex_unlock(&robust);
}

void wreck(void)
{
	if (variant("started")) {
		start_thread(&late);
	} else if (variant("ended")) {
		end_thread(&spare);
		spare_ended = true;
	} else {
		call(&owner, lose_identity);
	}
}

// Handlers, masks and alternate stacks.
#include "guest.h"

static struct helper thread = {"thread"};
static char stacks[3][16 * PAGE];
static volatile long stack_used = -1;

static void note_stack(int signal, siginfo_t *info, void *context)
{
	stack_used = ((char *)__builtin_frame_address(0) - stacks[0]) / (long)sizeof *stacks;
}

static void do_nothing(int signal) {}

static void use_stack(int index)
{
	MUST(sigaltstack(&(stack_t){.ss_sp = stacks[index], .ss_size = sizeof *stacks}, NULL));
}

static void set_up_thread(void)
{
	use_stack(1);
	pthread_sigmask(SIG_BLOCK, only(SIGTERM), NULL);
}

void set_up(void)
{
	struct sigaction action = {.sa_sigaction = note_stack, .sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART, .sa_mask = *only(SIGALRM)};
	MUST(sigaction(SIGUSR1, &action, NULL));
	MUST(sigaction(SIGRTMIN + 3, &(struct sigaction){.sa_handler = do_nothing, .sa_flags = SA_RESETHAND | SA_NODEFER}, NULL));
	signal(SIGPIPE, SIG_IGN);
	start_thread(&thread);
	call(&thread, set_up_thread);
	use_stack(0);
	pthread_sigmask(SIG_BLOCK, only(SIGHUP), NULL);
}

static void observe_thread(void)
{
	stack_t stack;
	MUST(sigaltstack(NULL, &stack));
	same_text("the alternate stack", text("%p %zu %d", stack.ss_sp, stack.ss_size, stack.ss_flags));
	SAME_TEXT(status_field(gettid(), "SigBlk"));
}

void observe(void)
{
	for (int signal = 1; signal <= 64; signal++) {
		unsigned long action[4];
		MUST(syscall(SYS_rt_sigaction, signal, NULL, action, 8));
		same_text(text("the handler, flags, restorer and mask of signal %d", signal),
			  text("%lx %lx %lx %lx", action[0], action[1], action[2], action[3]));
	}
	observe_thread();
	call(&thread, observe_thread);
}

static void take_signal(void)
{
	stack_used = -1;
	raise(SIGUSR1);
	EXPECT(stack_used, gettid() == getpid() ? 0 : 1);
}

void exercise(void)
{
	take_signal();
	call(&thread, take_signal);
}

static void wreck_thread(void)
{
	MUST(sigaltstack(&(stack_t){.ss_flags = SS_DISABLE}, NULL));
	pthread_sigmask(SIG_UNBLOCK, only(SIGTERM), NULL);
}

void wreck(void)
{
	// Delivery resets this handler, with no call by the program.
	raise(SIGRTMIN + 3);
	signal(SIGUSR1, do_nothing);
	signal(SIGUSR2, do_nothing);
	signal(SIGPIPE, SIG_DFL);
	use_stack(2);
	pthread_sigmask(SIG_BLOCK, only(SIGWINCH), NULL);
	call(&thread, wreck_thread);
}

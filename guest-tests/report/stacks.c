/*
 * Leaves and re-enters functions in every way but by a plain return. Each function named after_* or
 * in_* is called from one place only, so a flame graph must have one box for it.
 */
#define _GNU_SOURCE
#include <sched.h>
#include <setjmp.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <ucontext.h>
#include <unistd.h>
#include <unwind.h>

#define CALLED static __attribute__((noipa, optimize("no-optimize-sibling-calls"))) void
#define MARK(name)                                              \
	CALLED name(void)                                       \
	{                                                       \
		for (volatile int turn = 0; turn < 3000; turn++) \
			;                                       \
	}
#define EACH_ROUND for (volatile int round = 0; round < 8; round++)
#define STACK_SIZE (64 << 10)

MARK(in_handler)
MARK(after_signal)
MARK(after_fault)
MARK(after_siglongjmp)
MARK(after_longjmp)
MARK(in_cleanup)
MARK(after_unwinding)
MARK(in_first)
MARK(in_second)
MARK(after_swap)
MARK(in_generator)
MARK(after_jump)
MARK(after_move)
MARK(before_rename)
MARK(after_rename)

static sigjmp_buf escape;
static char *volatile guarded;

CALLED handle(int signal)
{
	if (signal == SIGUSR1)
		in_handler();
	else if (signal == SIGUSR2)
		siglongjmp(escape, 1);
	else
		mprotect(guarded, 1, PROT_WRITE);
}

CALLED signals(void)
{
	signal(SIGUSR1, handle);
	signal(SIGUSR2, handle);
	signal(SIGSEGV, handle);
	EACH_ROUND {
		raise(SIGUSR1);
		after_signal();
		guarded = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
		*(volatile char *)guarded = 1;
		after_fault();
		if (!sigsetjmp(escape, 1))
			raise(SIGUSR2);
		after_siglongjmp();
	}
}

/* The frame that is jumped to is neither the innermost of its function nor the outermost. */
CALLED recurse(int depth)
{
	if (depth == 1 && sigsetjmp(escape, 0))
		after_longjmp();
	else if (depth == 5)
		siglongjmp(escape, 1);
	else if (depth < 5)
		recurse(depth + 1);
}

static _Unwind_Reason_Code stop_at_the_end(int version, _Unwind_Action actions,
					   _Unwind_Exception_Class class,
					   struct _Unwind_Exception *exception,
					   struct _Unwind_Context *context, void *argument)
{
	(void)version, (void)class, (void)exception, (void)context, (void)argument;
	if (actions & _UA_END_OF_STACK)
		siglongjmp(escape, 1);
	return _URC_NO_REASON;
}

static inline void clean_up(int *depth)
{
	if (*depth == 1)
		in_cleanup();
}

/* The unwinder enters each frame at its landing pad, as it does for C++. */
CALLED throw(int depth)
{
	static struct _Unwind_Exception exception;
	__attribute__((cleanup(clean_up))) int own = depth;

	if (own < 4)
		throw(own + 1);
	else
		_Unwind_ForcedUnwind(&exception, stop_at_the_end, NULL);
}

CALLED exceptions(void)
{
	EACH_ROUND {
		if (!sigsetjmp(escape, 0))
			throw(0);
		after_unwinding();
	}
}

static ucontext_t contexts[3];

/* All three switch here, so the return from swapcontext does not show which goes on. */
CALLED yield(int own)
{
	swapcontext(&contexts[own], &contexts[(own + 1) % 3]);
}

CALLED first_inner(void)
{
	yield(1);
	in_first();
}

CALLED first(void)
{
	EACH_ROUND first_inner();
}

CALLED second(void)
{
	EACH_ROUND {
		yield(2);
		in_second();
	}
}

CALLED coroutines(void)
{
	static char stacks[2][STACK_SIZE];

	for (int i = 1; i < 3; i++) {
		getcontext(&contexts[i]);
		contexts[i].uc_stack = (stack_t){ .ss_sp = stacks[i - 1], .ss_size = STACK_SIZE };
		makecontext(&contexts[i], i == 1 ? first : second, 0);
	}
	EACH_ROUND {
		yield(0);
		after_swap();
	}
}

/* Changes stacks and leaves by a jump, as Boost.Context does. */
void jump(void **other);
__asm__(".type jump, @function; jump: .cfi_startproc;"
	"push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15; xchg %rsp, (%rdi);"
	"pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx; pop %rax; jmp *%rax;"
	".cfi_endproc; .size jump, . - jump");

static void *other;

CALLED generate_inner(void)
{
	jump(&other);
	in_generator();
}

CALLED generate(void)
{
	EACH_ROUND generate_inner();
}

CALLED jumps(void)
{
	static _Alignas(16) void *stack[1024];

	stack[1022] = generate;
	other = &stack[1016];
	EACH_ROUND {
		jump(&other);
		after_jump();
	}
}

CALLED moves(void)
{
	EACH_ROUND {
		cpu_set_t cpus;

		CPU_ZERO(&cpus);
		CPU_SET(round % 2, &cpus);
		if (sched_setaffinity(0, sizeof(cpus), &cpus))
			exit(1);
		usleep(100);
		after_move();
	}
}

CALLED renames(void)
{
	before_rename();
	prctl(PR_SET_NAME, "a\xEF\xBF\xBF");
	after_rename();
}

CALLED outer(void)
{
	signals();
	EACH_ROUND recurse(0);
	exceptions();
	coroutines();
	jumps();
	moves();
	renames();
}

int main(void)
{
	outer();
	return 0;
}

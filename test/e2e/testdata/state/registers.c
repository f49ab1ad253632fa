// A thread that spins with values in its general, x87, SSE and AVX registers.
#include "guest.h"
#include <cpuid.h>

enum { SPIN, LOAD, STORE };
enum { X87 = 1, SSE = 2, AVX = 4, OPMASK = 32, ZMM_HIGH = 64, ZMM_MORE = 128 };

static struct {
	uint16_t control, status;
	uint8_t tags, reserved[19];
	uint32_t mxcsr, mxcsr_mask;
	uint8_t st[8][16], xmm[16][16], unused[96];
	uint64_t present;
	uint8_t extended[16384];
} area __attribute__((aligned(64), used));
static uint64_t general[8] __attribute__((used));
static volatile int command;
static uint32_t features;

static void *spin(void *unused)
{
	asm volatile("1: pause; mov %[command], %%ecx; cmp %[load], %%ecx; jb 1b; ja 2f\n"
		     "xrstor64 area(%%rip)\n"
		     ".irp n,8,9,10,11,12,13,14,15; mov general+8*(\\n-8)(%%rip), %%r\\n; .endr\n"
		     "jmp 3f\n"
		     "2: xsave64 area(%%rip)\n"
		     ".irp n,8,9,10,11,12,13,14,15; mov %%r\\n, general+8*(\\n-8)(%%rip); .endr\n"
		     "3: movl $0, %[command]; jmp 1b"
		     : [command] "+m"(command)
		     : [load] "i"(LOAD), "a"(features), "d"(0)
		     : "rcx", "memory");
	return NULL;
}

static void order(int what)
{
	__atomic_store_n(&command, what, __ATOMIC_SEQ_CST);
	AWAIT(__atomic_load_n(&command, __ATOMIC_SEQ_CST) == SPIN);
}

static char *component(int index, unsigned *size)
{
	unsigned offset, ignored;
	__cpuid_count(13, index, *size, offset, ignored, ignored);
	return (char *)&area + offset;
}

static void load(unsigned seed, int rounding)
{
	memset(&area, 0, sizeof area);
	area.control = 0x37f | rounding << 10;
	area.mxcsr = 0x1f80 | rounding << 13;
	area.tags = 0xff;
	area.present = features;
	for (int i = 0; i < 8; i++)
		fill(area.st[i], 10, seed + i);
	fill(area.xmm, sizeof area.xmm, seed);
	fill(general, sizeof general, seed);
	for (unsigned i = 2, size; i < 8; i++) {
		if (features & 1 << i) {
			char *start = component(i, &size);
			fill(start, size, seed + i);
		}
	}
	order(LOAD);
}

void set_up(void)
{
	asm("xgetbv" : "=a"(features) : "c"(0) : "rdx");
	features &= X87 | SSE | AVX | OPMASK | ZMM_HIGH | ZMM_MORE;
	pthread_t thread;
	EXPECT(pthread_create(&thread, NULL, spin, NULL), 0);
	load(1, 1);
}

void observe(void)
{
	memset(&area, 0, sizeof area);
	memset(general, 0, sizeof general);
	order(STORE);
	SAME(area.control);
	SAME(area.mxcsr);
	SAME(checksum(area.st, sizeof area.st));
	SAME(checksum(area.xmm, sizeof area.xmm));
	SAME(checksum(general, sizeof general));
	for (unsigned i = 2, size; i < 8; i++) {
		if (features & 1 << i) {
			char *start = component(i, &size);
			same(text("the sum of XSAVE component %u", i), checksum(start, size));
		}
	}
}

void wreck(void)
{
	load(2, 2);
}

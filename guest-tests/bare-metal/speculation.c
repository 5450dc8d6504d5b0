/* The controls of speculation, on a KVM whose host has them all, while the VM is handed to and fro. */

#include <cpuid.h>
#include <x86intrin.h>

#include "runtime.h"

enum { SPEC_CTRL = 0x48, PRED_CMD = 0x49, ARCH_CAPABILITIES = 0x10a, FLUSH_CMD = 0x10b };

#define MD_CLEAR BIT(10)
#define IBRS_STIBP_SSBD (BIT(26) | BIT(27) | BIT(31))
#define L1D_FLUSH BIT(28)
#define AMD_IBPB_IBRS_STIBP_SSBD (BIT(12) | BIT(14) | BIT(15) | BIT(24))
#define RDCL_NO BIT(0)

/* Long enough for a few hand-overs. */
#define TICKS 30000000

void run_tests(void)
{
	uint32_t eax, ebx, ecx, edx;
	uint64_t value, changed = 0, refused = 0;

	__cpuid_count(0x80000008, 0, eax, ebx, ecx, edx);
	expect("CPUID", "AMD's bits", ebx & AMD_IBPB_IBRS_STIBP_SSBD, AMD_IBPB_IBRS_STIBP_SSBD);
	__cpuid_count(7, 0, eax, ebx, ecx, edx);
	expect("CPUID", "Intel's bits", edx & (MD_CLEAR | IBRS_STIBP_SSBD), MD_CLEAR | IBRS_STIBP_SSBD);
	expect("ARCH_CAPABILITIES", "RDCL_NO", rdmsr(ARCH_CAPABILITIES) & RDCL_NO, RDCL_NO);

	for (unsigned round = 0; round < 100; round++) {
		wrmsr(SPEC_CTRL, round % 8);
		for (uint64_t began = __rdtsc(); __rdtsc() - began < TICKS;)
			changed += rdmsr(SPEC_CTRL) != round % 8;
		refused += !try_wrmsr(PRED_CMD, 1);
		refused += try_wrmsr(FLUSH_CMD, 1) != !!(edx & L1D_FLUSH);
	}
	expect("SPEC_CTRL", "reads of another value", changed, 0);
	expect("commands", "refusals", refused, 0);
	expect("PRED_CMD", "a read", try_rdmsr(PRED_CMD, &value), false);
	expect("SPEC_CTRL", "a reserved bit", try_wrmsr(SPEC_CTRL, BIT(63)), false);
}

//! The switch from Rust into translated code, and back.

use std::mem::offset_of;

use super::frame::{Frame, RSP_BIAS};
use crate::fpu::{Fpu, Xfeatures};

/// Loads the `initial` registers into their [homes](super::frame::HOMES), jumps to `code`, stores
/// them in `gpr` when that jumps to the frame's `exit`, and returns its ECX.
///
/// The vector and x87 registers move only if `xfeatures` names them.
///
/// # Safety
///
/// The pointers are valid and not otherwise in use, and `code` is one that
/// [`Arena::enter`](super::Arena::enter) may run.
#[inline(always)]
pub unsafe fn switch(
    frame: *mut Frame,
    gpr: *mut [u64; 16],
    fpu: *mut Fpu,
    code: u64,
    xfeatures: u64,
    initial: *const [u64; 16],
) -> u32 {
    let site;
    // SAFETY: the caller's promise. The routine keeps the registers that the ABI has it keep.
    unsafe {
        // A call and its return would disturb the prediction of the guest's returns.
        std::arch::asm!(
            "lea rax, [rip + 2f]",
            "jmp {routine}",
            "2:",
            routine = sym routine,
            in("rdi") frame, in("rsi") gpr, in("rdx") fpu, in("rcx") code, in("r8") xfeatures, in("r9") initial,
            out("eax") site,
            clobber_abi("sysv64"),
        );
    }
    site
}

/// # Safety
///
/// Only [`switch`] may jump to it, with the address to come back to in RAX.
#[unsafe(naked)]
unsafe extern "sysv64" fn routine() {
    std::arch::naked_asm!(
        ".irp r, rax, rbx, rbp, r12, r13, r14, r15",
        "push \\r",
        ".endr",
        "sub rdi, {bias}",
        "mov [rdi + {host_rsp}], rsp",
        "mov rsp, rdi",
        "mov [rsp + {host_gpr}], rsi",
        "mov rsi, r9",
        "mov [rsp + {host_fpu}], rdx",
        "mov [rsp + {xfeatures}], r8",
        "lea rax, [rip + 4f]",
        "mov [rsp + {exit}], rax",

        "test r8, r8",
        "jz 3f",
        "stmxcsr [rsp + {host_mxcsr}]",
        "test r8, {x87}",
        "jz 2f",
        "fxrstor64 [rdx + {fxsave}]",
        "2:",
        "ldmxcsr [rdx + {mxcsr}]",
        // Once an upper half has been loaded, even with zeroes, each SSE instruction waits for the
        // old value of the register that it writes. So they are loaded only if one is in use.
        "vmovdqu xmm0, [rdx + {ymm} + 16]",
        ".irp n, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15",
        "vpor xmm0, xmm0, [rdx + {ymm} + 32 * \\n + 16]",
        ".endr",
        "vptest xmm0, xmm0",
        "jnz 7f",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15",
        "vmovdqu xmm\\n, [rdx + {ymm} + 32 * \\n]",
        ".endr",
        "3:",

        ".set .Lspill, 0",
        ".irp n, 9, 10, 11, 14, 15",
        "mov rax, [rsi + 8 * \\n]",
        "mov [rsp + {spills} + 8 * .Lspill], rax",
        ".set .Lspill, .Lspill + 1",
        ".endr",
        "mov al, [rsp + {status}]",
        "mov ah, [rsp + {status} + 1]",
        // Overflows exactly if AL is 1.
        "add al, 0x7F",
        "sahf",
        "mov rax, [rsi]",
        "mov r9, [rsi + 8 * 1]",
        "mov rdx, [rsi + 8 * 2]",
        "mov rbx, [rsi + 8 * 3]",
        "mov r8, [rsi + 8 * 4]",
        "mov rbp, [rsi + 8 * 5]",
        "mov rdi, [rsi + 8 * 7]",
        "mov r10, [rsi + 8 * 8]",
        "mov r11, [rsi + 8 * 12]",
        "mov r12, [rsi + 8 * 13]",
        "mov rsi, [rsi + 8 * 6]",
        "mov r13, [rsp + {log_position}]",
        "mov r14, [rsp + {r14}]",
        "mov r15, [rsp + {r15}]",
        "jmp rcx",

        "7:",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15",
        "vmovdqu ymm\\n, [rdx + {ymm} + 32 * \\n]",
        ".endr",
        "jmp 3b",

        "4:",
        "mov [rsp + {log_position}], r13",
        "mov [rsp + {r14}], r14",
        "mov [rsp + {r15}], r15",
        "mov r15, [rsp + {host_gpr}]",
        "mov [r15], rax",
        "mov [r15 + 8 * 1], r9",
        "mov [r15 + 8 * 2], rdx",
        "mov [r15 + 8 * 3], rbx",
        "mov [r15 + 8 * 4], r8",
        "mov [r15 + 8 * 5], rbp",
        "mov [r15 + 8 * 6], rsi",
        "mov [r15 + 8 * 7], rdi",
        "mov [r15 + 8 * 8], r10",
        "mov [r15 + 8 * 12], r11",
        "mov [r15 + 8 * 13], r12",
        "lahf",
        "seto al",
        "mov [rsp + {status}], ax",
        ".set .Lspill, 0",
        ".irp n, 9, 10, 11, 14, 15",
        "mov rax, [rsp + {spills} + 8 * .Lspill]",
        "mov [r15 + 8 * \\n], rax",
        ".set .Lspill, .Lspill + 1",
        ".endr",

        "mov r8, [rsp + {xfeatures}]",
        "test r8, r8",
        "jz 6f",
        "mov rdx, [rsp + {host_fpu}]",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15",
        "vmovdqu [rdx + {ymm} + 32 * \\n], ymm\\n",
        ".endr",
        "stmxcsr [rdx + {mxcsr}]",
        "test r8, {x87}",
        "jz 5f",
        "fxsave64 [rdx + {fxsave}]",
        "fninit",
        "5:",
        "vzeroupper",
        // LDMXCSR is slow, and the ABI lets a function change the exception flags.
        "mov eax, [rdx + {mxcsr}]",
        "xor eax, [rsp + {host_mxcsr}]",
        "test eax, ~0x3F",
        "jz 6f",
        "ldmxcsr [rsp + {host_mxcsr}]",
        "6:",

        "mov eax, ecx",
        "mov rsp, [rsp + {host_rsp}]",
        ".irp r, r15, r14, r13, r12, rbp, rbx, rcx",
        "pop \\r",
        ".endr",
        "jmp rcx",
        bias = const RSP_BIAS,
        spills = const RSP_BIAS + offset_of!(Frame, spills),
        exit = const RSP_BIAS + offset_of!(Frame, exit),
        status = const RSP_BIAS + offset_of!(Frame, flags.status),
        r14 = const RSP_BIAS + offset_of!(Frame, r14),
        r15 = const RSP_BIAS + offset_of!(Frame, r15),
        log_position = const RSP_BIAS + offset_of!(Frame, log_position),
        host_rsp = const RSP_BIAS + offset_of!(Frame, host.rsp),
        host_gpr = const RSP_BIAS + offset_of!(Frame, host.gpr),
        host_fpu = const RSP_BIAS + offset_of!(Frame, host.fpu),
        host_mxcsr = const RSP_BIAS + offset_of!(Frame, host.mxcsr),
        xfeatures = const RSP_BIAS + offset_of!(Frame, host.loaded_xfeatures),
        x87 = const Xfeatures::X87.bits(),
        fxsave = const offset_of!(Fpu, fxsave),
        mxcsr = const offset_of!(Fpu, fxsave.mxcsr),
        ymm = const offset_of!(Fpu, ymm),
    )
}

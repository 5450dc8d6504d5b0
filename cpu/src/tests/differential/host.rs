//! Runs cases on the host's CPU, unchanged, in a child process under ptrace.

#![allow(unsafe_code, reason = "ptrace has no safe interface")]

use std::ffi::c_void;
use std::fs::File;
use std::mem::zeroed;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::FileExt;
use std::ptr::{from_mut, null_mut};

use libc::{PROT_EXEC, PROT_READ, PROT_WRITE, user_regs_struct};
use x86::Rflags;
use zerocopy::IntoBytes;

use super::case::*;
use crate::tests::machine::{USER_CS, USER_CS_32, USER_SS};

const NT_X86_XSTATE: usize = 0x202;
/// Offsets in an XSAVE area.
const LEGACY_END: usize = 416;
const XSTATE_BV: usize = 512;
const YMM_HIGH: usize = 576;
/// Values of `si_code`.
const FPE_INTDIV: i32 = 1;
const SEGV_ACCERR: i32 = 2;

pub struct Host {
    child: libc::pid_t,
    /// The code pages, then the data pages.
    memory: File,
    xsave_area: Vec<u8>,
}

#[rustfmt::skip]
fn general_registers(r: &mut user_regs_struct) -> [&mut u64; 16] {
    let user_regs_struct { rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15, .. } = r;
    [rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15]
}

impl Host {
    pub fn new() -> Self {
        // SAFETY: the name is a C string, and the descriptor is new and valid.
        let memory = unsafe {
            let descriptor = libc::memfd_create(c"case".as_ptr(), 0);
            assert!(descriptor >= 0, "memfd_create: {}", std::io::Error::last_os_error());
            File::from_raw_fd(descriptor)
        };
        memory.set_len((CODE_SIZE + DATA_SIZE) as u64).unwrap();
        let mappings = [
            (CODE, CODE_SIZE, PROT_READ | PROT_EXEC, 0),
            (DATA, DATA_SIZE, PROT_READ, CODE_SIZE),
            (DATA, WRITABLE_SIZE, PROT_READ | PROT_WRITE, CODE_SIZE),
        ];
        // SAFETY: the child makes only system calls, and never returns.
        let child = unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                for (address, size, access, offset) in mappings {
                    let flags = libc::MAP_SHARED | libc::MAP_FIXED;
                    libc::mmap(
                        address as *mut c_void,
                        size,
                        access,
                        flags,
                        memory.as_raw_fd(),
                        offset as i64,
                    );
                }
                libc::ptrace(libc::PTRACE_TRACEME, 0, 0, 0);
                libc::kill(libc::getpid(), libc::SIGSTOP);
                libc::_exit(1);
            }
            child
        };
        // To `kill`, a child of -1 would mean every process.
        assert!(child > 0, "cannot fork: {}", std::io::Error::last_os_error());
        let mut host = Self { child, memory, xsave_area: vec![0; 16384] };
        assert_eq!(host.wait(), libc::SIGSTOP);
        host.transfer_xsave_area(false);
        host
    }

    pub fn run(&mut self, case: &Case) -> Outcome {
        let mut state = case.start.clone();
        self.memory.write_all_at(&[case.code_pages(), state.data.clone()].concat(), 0).unwrap();

        // SAFETY: these are plain numbers.
        let (mut registers, mut info): (user_regs_struct, libc::siginfo_t) = unsafe { zeroed() };
        general_registers(&mut registers)
            .into_iter()
            .zip(state.gpr)
            .for_each(|(to, from)| *to = from);
        let (data, code) = (USER_SS.into(), if case.bitness == 64 { USER_CS } else { USER_CS_32 });
        (registers.cs, registers.ss, registers.ds, registers.es) = (code.into(), data, data, data);
        (registers.rip, registers.eflags) = (state.rip, state.rflags.into_bits());
        (registers.fs_base, registers.gs_base, registers.orig_rax) =
            (state.fs_base, state.gs_base, !0);
        // SAFETY: the request reads a `user_regs_struct`.
        unsafe { self.ptrace(libc::PTRACE_SETREGS, 0, &mut registers) };
        state.fpu.fxsave.xmm = state.fpu.ymm.map(|[low, _]| low);
        self.xsave_area[..LEGACY_END].copy_from_slice(&state.fpu.fxsave.as_bytes()[..LEGACY_END]);
        self.xsave_area[XSTATE_BV] |= 7;
        self.xsave_area[YMM_HIGH..][..256]
            .copy_from_slice(state.fpu.ymm.map(|[_, high]| high).as_bytes());
        self.transfer_xsave_area(true);

        // SAFETY: the request takes no pointer.
        unsafe { self.ptrace(libc::PTRACE_CONT, 0, null_mut::<()>()) };
        let signal = self.wait();

        // SAFETY: the requests write a `siginfo_t` and a `user_regs_struct`.
        unsafe {
            self.ptrace(libc::PTRACE_GETSIGINFO, 0, &mut info);
            self.ptrace(libc::PTRACE_GETREGS, 0, &mut registers);
        }
        self.transfer_xsave_area(false);
        state.gpr = general_registers(&mut registers).map(|register| *register);
        (state.rip, state.rflags) = (registers.rip, Rflags::from_bits(registers.eflags));
        (state.fs_base, state.gs_base) = (registers.fs_base, registers.gs_base);
        state.fpu.fxsave.as_mut_bytes()[..LEGACY_END]
            .copy_from_slice(&self.xsave_area[..LEGACY_END]);
        let high_halves = self.xsave_area[YMM_HIGH..].as_chunks().0;
        state.fpu.ymm =
            std::array::from_fn(|number| [state.fpu.fxsave.xmm[number], high_halves[number]]);
        self.memory.read_exact_at(&mut state.data, CODE_SIZE as u64).unwrap();

        let ending = match (signal, info.si_code) {
            (libc::SIGTRAP, _) => Ending::Breakpoint,
            (libc::SIGFPE, FPE_INTDIV) => Ending::DivideError,
            (libc::SIGFPE, _) => Ending::FloatingPointError,
            (libc::SIGILL, _) => Ending::InvalidOpcode,
            (libc::SIGSEGV, libc::SI_KERNEL) => Ending::Protection,
            (libc::SIGBUS, libc::SI_KERNEL) => Ending::StackFault,
            (libc::SIGBUS, _) => Ending::Misaligned,
            (libc::SIGSEGV, code) => {
                // SAFETY: a SIGSEGV carries an address.
                let address = unsafe { info.si_addr() } as u64;
                Ending::PageFault { address, present: code == SEGV_ACCERR }
            }
            _ => panic!("signal {signal} from {}", case.describe()),
        };
        Outcome { ending, state }
    }

    fn transfer_xsave_area(&mut self, write: bool) {
        let mut area = libc::iovec {
            iov_base: self.xsave_area.as_mut_ptr().cast(),
            iov_len: self.xsave_area.len(),
        };
        let request = if write { libc::PTRACE_SETREGSET } else { libc::PTRACE_GETREGSET };
        // SAFETY: both requests take an `iovec`, and this one describes our own buffer.
        unsafe { self.ptrace(request, NT_X86_XSTATE, from_mut(&mut area)) };
        self.xsave_area.truncate(area.iov_len);
    }

    /// # Safety
    ///
    /// `data` must be valid for what `request` reads or writes.
    unsafe fn ptrace<T>(&self, request: u32, address: usize, data: *mut T) {
        // SAFETY: the caller's promise.
        let result = unsafe { libc::ptrace(request, self.child, address, data) };
        assert_eq!(result, 0, "ptrace {request:#x}: {}", std::io::Error::last_os_error());
    }

    /// The signal that stops the child.
    fn wait(&self) -> i32 {
        let mut status = 0;
        // SAFETY: `status` is valid to write.
        unsafe { libc::waitpid(self.child, &mut status, 0) };
        assert!(libc::WIFSTOPPED(status), "the child ended with status {status:#x}");
        libc::WSTOPSIG(status)
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        // SAFETY: the child is ours, and not yet reaped.
        unsafe {
            libc::kill(self.child, libc::SIGKILL);
            libc::waitpid(self.child, null_mut(), 0);
        }
    }
}

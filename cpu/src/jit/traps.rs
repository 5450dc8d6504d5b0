//! Turns the host's traps in translated code, such as a division by zero, into exits.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::mem::{offset_of, zeroed};
use std::sync::OnceLock;

use libc::{REG_R14, REG_R15, REG_RCX, REG_RIP, REG_RSP, REG_TRAPNO};
use x86::Vector;

use super::arena::CODE_CAPACITY;
use super::frame::{Frame, RSP_BIAS};

/// The site of the exit that follows a trap. R14 then holds the code offset, and R15 the vector.
pub const TRAP_SITE: u32 = u32::MAX;

const SIGNALS: [c_int; 4] = [libc::SIGFPE, libc::SIGILL, libc::SIGSEGV, libc::SIGBUS];

/// The handlers that ours replaced, which still get every signal that is not ours.
static PREVIOUS: OnceLock<[libc::sigaction; SIGNALS.len()]> = OnceLock::new();

thread_local! {
    /// The start of the code that this thread is running, or 0.
    static CODE: Cell<u64> = const { Cell::new(0) };
}

/// Calls `enter`, during which traps in the code cache that starts at `code` become exits.
///
/// # Safety
///
/// While that code runs, RSP must point at its frame.
#[inline(always)]
pub unsafe fn catch_traps(code: u64, enter: impl FnOnce() -> u32) -> u32 {
    PREVIOUS.get_or_init(|| SIGNALS.map(install));
    // Unlike `set`, this is inlined.
    CODE.replace(code);
    let site = enter();
    CODE.replace(0);
    site
}

type Handler = unsafe extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

fn install(signal: c_int) -> libc::sigaction {
    // SAFETY: zeroes are a valid `sigaction`, and the handler is async-signal-safe.
    unsafe {
        let (mut action, mut previous): (libc::sigaction, libc::sigaction) = (zeroed(), zeroed());
        action.sa_sigaction = on_signal as Handler as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(signal, &action, &mut previous);
        previous
    }
}

/// # Safety
///
/// Only the kernel may call it, or a handler that passes on the kernel's arguments.
unsafe extern "C" fn on_signal(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t` and `ucontext_t` to an SA_SIGINFO handler.
    let (from_cpu, registers) = unsafe {
        ((*info).si_code > 0, &mut (*context.cast::<libc::ucontext_t>()).uc_mcontext.gregs)
    };
    let vector = registers[REG_TRAPNO as usize];
    let (code, rip) = (CODE.get(), registers[REG_RIP as usize] as u64);
    let offset = (code != 0).then(|| rip.wrapping_sub(code));
    let host_lacks_memory = signal == libc::SIGBUS && vector == Vector::PageFault as i64;
    match offset {
        Some(offset) if from_cpu && offset < CODE_CAPACITY as u64 && !host_lacks_memory => {
            let exit = registers[REG_RSP as usize] as usize + RSP_BIAS + offset_of!(Frame, exit);
            // SAFETY: translated code keeps RSP at the frame.
            registers[REG_RIP as usize] = unsafe { *(exit as *const i64) };
            registers[REG_RCX as usize] = TRAP_SITE.into();
            registers[REG_R14 as usize] = offset as i64;
            registers[REG_R15 as usize] = vector;
        }
        // SAFETY: these are the kernel's arguments.
        _ => unsafe { pass_on(signal, info, context) },
    }
}

/// # Safety
///
/// As for [`on_signal`].
unsafe fn pass_on(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    let index = SIGNALS.iter().position(|&ours| ours == signal);
    let previous = PREVIOUS.get().zip(index).map(|(actions, index)| actions[index]);
    // SAFETY: a handler is called as it asked to be, and the rest is async-signal-safe.
    unsafe {
        match previous {
            Some(action) if action.sa_flags & libc::SA_SIGINFO != 0 && action.sa_sigaction > 1 => {
                std::mem::transmute::<usize, Handler>(action.sa_sigaction)(signal, info, context);
            }
            _ => {
                libc::sigaction(signal, &previous.unwrap_or(zeroed()), std::ptr::null_mut());
                libc::raise(signal);
            }
        }
    }
}

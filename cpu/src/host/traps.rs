//! Turns the host's traps in translated code, such as a division by zero, into exits.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::marker::PhantomData;
use std::mem::{offset_of, zeroed};
use std::sync::OnceLock;

use libc::{REG_R14, REG_R15, REG_RCX, REG_RIP, REG_RSP, REG_TRAPNO};
use x86::Vector;

use super::frame::{Frame, RSP_BIAS};
use super::{Arena, CODE_CAPACITY};

/// The site of the exit that follows a trap. R14 then holds the code offset, and R15 the vector.
pub const TRAP_SITE: u32 = u32::MAX;

const SIGNALS: [c_int; 4] = [libc::SIGFPE, libc::SIGILL, libc::SIGSEGV, libc::SIGBUS];

/// The handlers that ours replaced, which still get every signal that is not ours.
static PREVIOUS: OnceLock<[libc::sigaction; SIGNALS.len()]> = OnceLock::new();

thread_local! {
    /// The start of the code that this thread may be running.
    static CODE: Cell<Option<u64>> = const { Cell::new(None) };
}

/// While this lives, traps in one arena's code on this thread become exits.
pub struct TrapScope {
    outer: Option<u64>,
    _this_thread: PhantomData<*const ()>,
}

impl TrapScope {
    pub fn new(arena: &Arena) -> Self {
        PREVIOUS.get_or_init(|| SIGNALS.map(install));
        Self { outer: CODE.replace(Some(arena.code_address())), _this_thread: PhantomData }
    }
}

impl Drop for TrapScope {
    fn drop(&mut self) {
        CODE.set(self.outer);
    }
}

type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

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

extern "C" fn on_signal(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t` and `ucontext_t` to an SA_SIGINFO handler.
    let (from_cpu, registers) = unsafe {
        ((*info).si_code > 0, &mut (*context.cast::<libc::ucontext_t>()).uc_mcontext.gregs)
    };
    let vector = registers[REG_TRAPNO as usize];
    let offset = CODE.get().map(|code| (registers[REG_RIP as usize] as u64).wrapping_sub(code));
    match offset {
        // Every address was checked first, so a page fault is the host's trouble, not the guest's.
        Some(offset)
            if from_cpu && offset < CODE_CAPACITY as u64 && vector != Vector::PageFault as i64 =>
        {
            let exit = registers[REG_RSP as usize] as usize + RSP_BIAS + offset_of!(Frame, exit);
            // SAFETY: translated code keeps RSP at the frame.
            registers[REG_RIP as usize] = unsafe { *(exit as *const i64) };
            registers[REG_RCX as usize] = TRAP_SITE.into();
            registers[REG_R14 as usize] = offset as i64;
            registers[REG_R15 as usize] = vector;
        }
        _ => pass_on(signal, info, context),
    }
}

fn pass_on(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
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

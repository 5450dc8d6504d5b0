//! Ends the process when a thread makes a system call that it may not.

#![allow(unsafe_code, reason = "the call's number is in the signal's context")]

use std::io::{self, Write};

use libc::{c_int, c_void, siginfo_t};
use util::status;

use crate::session;

/// Installs the handler of SIGSYS.
pub fn report_forbidden_calls() -> io::Result<()> {
    // It is local so that only the kernel can call it.
    extern "C" fn on_violation(_: c_int, _: *mut siginfo_t, context: *mut c_void) {
        // SAFETY: the kernel passes the thread's context, with the registers as they were at the call.
        let number = unsafe {
            (*context.cast::<libc::ucontext_t>()).uc_mcontext.gregs[libc::REG_RAX as usize]
        };
        session::restore_terminal();
        let mut line = io::Cursor::new([0; 200]);
        _ = writeln!(
            line,
            "ptvmm: the sandbox forbids system call {number}; this is a bug in ptvmm, or an attack. --sandbox off lifts it"
        );
        _ = rustix::io::write(rustix::stdio::stderr(), &line.get_ref()[..line.position() as usize]);
        signal_hook::low_level::exit(status::FAILURE.into());
    }

    Ok(vmm_sys_util::signal::register_signal_handler(libc::SIGSYS, on_violation)?)
}

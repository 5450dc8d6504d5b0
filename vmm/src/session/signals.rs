//! ptvmm's signal handling: termination requests and fatal faults.
#![allow(unsafe_code, reason = "no crate lets a handler run before a fatal fault")]

use std::sync::OnceLock;
use std::{io, mem, ptr};

use libc::c_int;
use vmm_sys_util::signal::{Error as SignalError, block_signal, create_sigset};

use super::{spawn, terminal};

/// The standard signals that others send to end a process, and that can be caught.
const TERMINATING: [c_int; 13] = {
    use libc::*;
    [
        SIGHUP, SIGINT, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM, SIGTERM, SIGSTKFLT, SIGXCPU, SIGVTALRM,
        SIGPROF, SIGIO, SIGPWR,
    ]
};

/// The signals that mean a fault in ptvmm. The sandbox handles SIGSYS.
const FATAL: [c_int; 6] = {
    use libc::*;
    [SIGILL, SIGTRAP, SIGABRT, SIGBUS, SIGFPE, SIGSEGV]
};

/// What each of [`FATAL`] did before. Rust's runtime has handlers that report a stack overflow.
static OLD_ACTIONS: OnceLock<[libc::sigaction; FATAL.len()]> = OnceLock::new();

/// The [`TERMINATING`] signals, except those that the parent process set to be ignored.
pub fn termination_signals() -> impl Iterator<Item = c_int> {
    TERMINATING.into_iter().filter(|&signal| !is_ignored(&action_of(signal)))
}

/// Ends ptvmm as the signal would have, so that a shell's loop stops too. No core is dumped.
pub fn die_of(signal: c_int) -> ! {
    if [libc::SIGHUP, libc::SIGINT, libc::SIGTERM].contains(&signal) {
        _ = signal_hook::low_level::emulate_default_handler(signal);
    }
    signal_hook::low_level::exit(util::status::killed_by(signal).into())
}

/// Blocked signals, which one thread takes with `sigwait`.
pub struct BlockedSignals(libc::sigset_t);

impl BlockedSignals {
    /// Blocks SIGWINCH and the [`TERMINATING`] signals. Call this before any thread starts, so that
    /// all inherit the mask.
    pub fn block() -> io::Result<Self> {
        let signals: Vec<_> = termination_signals().chain([libc::SIGWINCH]).collect();
        for &signal in &signals {
            block_signal(signal).or_else(|error| match error {
                SignalError::SignalAlreadyBlocked(_) => Ok(()),
                error => Err(io::Error::other(error.to_string())),
            })?;
        }
        Ok(Self(create_sigset(&signals)?))
    }

    pub fn serve(self, mut act: impl FnMut(c_int) + Send + 'static) -> io::Result<()> {
        spawn("requests", move || {
            let mut signal = 0;
            // SAFETY: the set is valid, and the signal's number goes to a local.
            while unsafe { libc::sigwait(&self.0, &mut signal) } == 0 {
                act(signal);
            }
        })
    }
}

pub fn restore_terminal_before_dying() {
    let old_actions = OLD_ACTIONS.get_or_init(|| FATAL.map(action_of));
    for (signal, earlier) in FATAL.into_iter().zip(old_actions) {
        if !is_ignored(earlier) {
            let sa_sigaction = on_fatal_signal as extern "C" fn(c_int) as usize;
            let ours = libc::sigaction { sa_sigaction, sa_flags: libc::SA_ONSTACK, ..*earlier };
            // SAFETY: the handler takes one argument, as these flags say, and is async-signal-safe.
            unsafe { libc::sigaction(signal, &ours, ptr::null_mut()) };
        }
    }
}

extern "C" fn on_fatal_signal(signal: c_int) {
    terminal::restore();
    let mut actions = FATAL.into_iter().zip(OLD_ACTIONS.get().into_iter().flatten());
    if let Some((_, earlier)) = actions.find(|&(fatal, _)| fatal == signal) {
        // SAFETY: this action was in place before ours, and both calls are async-signal-safe.
        unsafe {
            libc::sigaction(signal, earlier, ptr::null_mut());
            libc::raise(signal);
        }
    }
}

fn action_of(signal: c_int) -> libc::sigaction {
    // SAFETY: zero is valid for every field, and without a new action the call only fills `action`.
    unsafe {
        let mut action = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action
    }
}

/// A signal that was inherited as ignored, as under `nohup`, stays ignored.
fn is_ignored(action: &libc::sigaction) -> bool {
    action.sa_sigaction == libc::SIG_IGN
}

//! Signals to ptvmm: those that are news for the command, and those that kill us.
#![allow(unsafe_code, reason = "no crate lets a handler run before a fatal fault")]

use std::sync::{Arc, OnceLock};
use std::{io, mem, ptr};

use libc::c_int;
use protocol::ToGuest;
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

use vmm_sys_util::signal::{Error as SignalError, block_signal, create_sigset};

use super::link::Link;
use super::{spawn, terminal};

/// The standard signals that can be caught and whose default action ends the process. SIGSYS is the sandbox's.
const FATAL: [c_int; 18] = {
    use libc::*;
    [
        SIGHUP, SIGINT, SIGQUIT, SIGILL, SIGTRAP, SIGABRT, SIGBUS, SIGFPE, SIGUSR1, SIGSEGV,
        SIGUSR2, SIGALRM, SIGTERM, SIGSTKFLT, SIGXCPU, SIGVTALRM, SIGPROF, SIGPWR,
    ]
};

/// What each of [`FATAL`] did before. Rust's runtime has handlers that report a stack overflow.
static EARLIER_ACTIONS: OnceLock<[libc::sigaction; FATAL.len()]> = OnceLock::new();

/// Passes on the window's size. Unless the terminal is raw, when Ctrl-C reaches the guest as a key,
/// the first SIGINT goes to the command too, so that perf can finish its file. The second kills us.
pub fn forward(link: Arc<Link>, is_raw: bool) -> io::Result<()> {
    let mut signals = Signals::new([libc::SIGWINCH])?;
    if !is_raw && !is_ignored(&action_of(libc::SIGINT)) {
        signals.add_signal(libc::SIGINT)?;
    }
    spawn("signals", move || {
        let mut was_interrupted = false;
        for signal in &mut signals {
            match (signal, link.has_started()) {
                (libc::SIGWINCH, true) => link.send(&ToGuest::Resize(terminal::size())),
                (libc::SIGWINCH, false) => {}
                (_, true) if !mem::replace(&mut was_interrupted, true) => {
                    link.send(&ToGuest::Interrupt);
                }
                _ => _ = emulate_default_handler(signal),
            }
        }
    })
}

/// Signals, as requests that a thread waits for.
pub struct Requests(libc::sigset_t);

impl Requests {
    /// Keeps the signals from this thread and all that it starts, so it must come before any other.
    pub fn intercept(signals: &[c_int]) -> io::Result<Self> {
        for &signal in signals {
            block_signal(signal).or_else(|error| match error {
                SignalError::SignalAlreadyBlocked(_) => Ok(()),
                error => Err(io::Error::other(error.to_string())),
            })?;
        }
        Ok(Self(create_sigset(signals)?))
    }

    pub fn serve(self, act: impl Fn(c_int) + Send + 'static) -> io::Result<()> {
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
    let earlier_actions = EARLIER_ACTIONS.get_or_init(|| FATAL.map(action_of));
    for (signal, earlier) in FATAL.into_iter().zip(earlier_actions) {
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
    let mut actions = FATAL.into_iter().zip(EARLIER_ACTIONS.get().into_iter().flatten());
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

/// As under `nohup`, whose choice stands.
fn is_ignored(action: &libc::sigaction) -> bool {
    action.sa_sigaction == libc::SIG_IGN
}

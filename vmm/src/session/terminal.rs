//! The host's terminal.

use std::io::{self, IsTerminal};
use std::os::fd::BorrowedFd;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use protocol::{Terminal, WindowSize};
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{self, OptionalActions, SpecialCodeIndex, Termios};

use super::signals;

/// These are statics because signal handlers read them.
static ORIGINAL_MODES: OnceLock<Termios> = OnceLock::new();
static IS_RAW: AtomicBool = AtomicBool::new(false);

/// One of the standard streams that is a terminal, an output if possible.
pub fn descriptor() -> Option<BorrowedFd<'static>> {
    [stdout(), stderr(), stdin()].into_iter().find(IsTerminal::is_terminal)
}

/// Whether this terminal is the one that the command gets, under its own name or as `/dev/tty`.
pub fn is_ours(fd: BorrowedFd) -> bool {
    let device = |fd| rustix::fs::fstat(fd).map(|it| it.st_rdev);
    let controls_us = |fd| termios::tcgetsid(fd).is_ok();
    descriptor().is_some_and(|it| device(it) == device(fd) || controls_us(it) && controls_us(fd))
}

pub fn describe() -> Option<Terminal> {
    let modes = termios::tcgetattr(descriptor()?).ok()?;
    Some(Terminal {
        // In a pipeline or in the background, other programs rely on the terminal's modes.
        raw: stdin().is_terminal() && stdout().is_terminal() && is_foreground(),
        erase: modes.special_codes[SpecialCodeIndex::VERASE],
        size: size(),
    })
}

pub fn size() -> WindowSize {
    let size = descriptor().and_then(|fd| termios::tcgetwinsize(fd).ok());
    let (rows, columns) = size.map_or((0, 0), |size| (size.ws_row, size.ws_col));
    WindowSize { rows, columns }
}

/// Whether job control allows reading stdin. It applies only to the controlling terminal.
pub fn is_foreground() -> bool {
    termios::tcgetpgrp(stdin()).map_or(true, |group| group == rustix::process::getpgrp())
}

/// Keeps the terminal raw until it is dropped, a thread panics or a signal kills the process.
pub struct RawMode(());

impl RawMode {
    pub fn enter() -> io::Result<Self> {
        let mut modes = termios::tcgetattr(stdin())?;
        if ORIGINAL_MODES.set(modes.clone()).is_ok() {
            signals::restore_terminal_before_dying();
            let report = std::panic::take_hook();
            std::panic::set_hook(Box::new(move |panic| {
                restore();
                report(panic);
            }));
        }
        modes.make_raw();
        IS_RAW.store(true, Ordering::SeqCst);
        termios::tcsetattr(stdin(), OptionalActions::Now, &modes)?;
        Ok(Self(()))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        restore();
    }
}

/// Safe to call from a signal handler.
pub fn restore() {
    if let Some(modes) = ORIGINAL_MODES.get().filter(|_| IS_RAW.load(Ordering::SeqCst)) {
        // If the terminal has gone, there is nothing to restore.
        _ = termios::tcsetattr(stdin(), OptionalActions::Now, modes);
        IS_RAW.store(false, Ordering::SeqCst);
    }
}

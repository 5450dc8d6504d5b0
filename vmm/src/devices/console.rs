//! Where the serial port's output goes.
//!
//! Linux writes its messages with the UART's interrupts off, and the output of programs with them
//! on. That keeps the two apart although they share the port.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, LineWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use super::complaint::{self, Severity};
use crate::error::Error;
use crate::machine::{Crash, Outcome, Switch};
use crate::sync::lock;
use crate::text;

/// Enough for an oops and the panic that follows it.
const TAIL_LINES: usize = 100;
/// Longer lines are broken. Linux's own limit is lower.
const LINE_LIMIT: usize = 4096;
/// The last words of a kernel that has panicked and will not reboot.
const END_OF_PANIC: &str = "---[ end Kernel panic";

/// How a byte was sent.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sender {
    /// With the UART's interrupts off.
    Polling,
    /// With them on.
    Driver,
}

/// Which bytes are the guest's terminal, and go to stdout. The rest are its log.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Terminal {
    /// None: the guest has another way to the user.
    Elsewhere,
    /// All but the kernel's messages.
    Programs,
    /// All.
    Everything,
}

pub struct Console {
    terminal: Terminal,
    verbose: bool,
    pub fail_on: Option<Severity>,
    file: Option<(PathBuf, LineWriter<File>)>,
    /// The unfinished line of the log.
    line: Vec<u8>,
    tail: Tail,
    switch: Switch,
}

impl Console {
    /// A console that shows its log on stderr if `verbose`.
    pub fn new(terminal: Terminal, verbose: bool, switch: Switch) -> Self {
        let (fail_on, file, line, tail) = Default::default();
        Self { terminal, verbose, fail_on, file, line, tail, switch }
    }

    /// Copies both the log and the terminal to a file.
    pub fn copy_to(&mut self, path: &Path) -> Result<(), Error> {
        let failed = |source| Error::Console { path: path.into(), source };
        self.file = Some((path.into(), LineWriter::new(File::create(path).map_err(failed)?)));
        Ok(())
    }

    pub fn tail(&self) -> Tail {
        self.tail.clone()
    }

    pub fn put(&mut self, byte: u8, sender: Sender) {
        if byte != b'\r' {
            self.with_file(|file| file.write_all(&[byte]));
        }
        match (self.terminal, sender, byte) {
            (Terminal::Everything, ..) | (Terminal::Programs, Sender::Driver, _) => {
                self.check_stdout(io::stdout().write_all(&[byte]));
            }
            (.., b'\r') => {}
            (.., b'\n') => self.end_line(),
            _ => {
                self.line.push(byte);
                if self.line.len() == LINE_LIMIT {
                    self.end_line();
                }
            }
        }
    }

    pub fn flush_terminal(&mut self) {
        if self.terminal != Terminal::Elsewhere {
            self.check_stdout(io::stdout().flush());
        }
    }

    pub fn flush(&mut self) {
        if !self.line.is_empty() {
            self.end_line();
        }
        self.with_file(Write::flush);
        self.flush_terminal();
    }

    fn end_line(&mut self) {
        let line = text::printable(&std::mem::take(&mut self.line));
        let ends_panic = complaint::message(&line).starts_with(END_OF_PANIC);
        if self.fail_on.is_some() && complaint::severity(&line) >= self.fail_on {
            self.switch.complain(complaint::message(&line).into());
        }
        if self.verbose {
            text::show(&line);
        } else {
            self.tail.push(line);
        }
        if ends_panic {
            self.switch.end(Outcome::Crash(Crash::Panic));
        }
    }

    fn with_file(&mut self, write: impl FnOnce(&mut LineWriter<File>) -> io::Result<()>) {
        if let Some((path, file)) = &mut self.file
            && let Err(source) = write(file)
        {
            self.switch.end(Outcome::Failed(Error::Console { path: path.clone(), source }));
            self.file = None;
        }
    }

    fn check_stdout(&self, result: io::Result<()>) {
        if let Err(error) = result {
            self.switch.end(Outcome::Failed(Error::host("write to stdout")(error)));
        }
    }
}

/// The newest lines of the log that the user has not seen. Clones share them.
#[derive(Clone, Default)]
pub struct Tail(Arc<Mutex<VecDeque<String>>>);

impl Tail {
    pub fn show(&self) {
        lock(&self.0).drain(..).for_each(|line| text::show(&line));
    }

    fn push(&self, line: String) {
        let mut lines = lock(&self.0);
        if lines.len() == TAIL_LINES {
            lines.pop_front();
        }
        lines.push_back(line);
    }
}

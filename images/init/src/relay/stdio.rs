//! Creates the command's stdin, stdout and stderr, and its pseudo-terminal.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use protocol::{Job, OutputKind, StdinKind, Terminal, WindowSize};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{
    self, InputModes, LocalModes, OptionalActions, OutputModes, SpecialCodeIndex, Winsize,
};

use super::input::{self, Input};
use super::output::Output;
use crate::command::CommandFds;
use crate::port::Port;

/// The init's side of the command's stdio.
pub struct Stdio {
    pub input: Option<Arc<Input>>,
    pub pty: Option<Pty>,
}

pub struct Pty {
    pub master: &'static File,
    /// Held open so that reads of the master do not end if the command closes its stdio.
    pub slave: OwnedFd,
}

pub fn connect(port: &'static Port, output: Output, job: &Job) -> io::Result<(Stdio, CommandFds)> {
    let pty = job.terminal.as_ref().map(Pty::open).transpose()?;
    let slave = || pty.as_ref().ok_or(io::ErrorKind::NotFound)?.slave.try_clone();
    let null = || File::options().read(true).write(true).open("/dev/null").map(OwnedFd::from);
    let stream = |command_end: OwnedFd, init_end| {
        Input::start(port, 0, init_end, &command_end).map(|input| (command_end, Some(input)))
    };

    let (stdin, input) = match job.stdin {
        StdinKind::Null => (null()?, None),
        StdinKind::Terminal => {
            pty.iter().try_for_each(|pty| input::feed_terminal(port, pty.master))?;
            (slave()?, None)
        }
        StdinKind::Pipe => io::pipe()
            .and_then(|(command_end, init_end)| stream(command_end.into(), init_end.into()))?,
        StdinKind::Socket => UnixStream::pair()
            .and_then(|(command_end, init_end)| stream(command_end.into(), init_end.into()))?,
    };
    let open = |sink, relayed: fn(Output) -> io::Result<OwnedFd>| match sink {
        OutputKind::Null => null(),
        OutputKind::Terminal => slave(),
        OutputKind::Relayed => relayed(output),
    };
    let (stdout, stderr) = (open(job.stdout, Output::stdout)?, open(job.stderr, Output::stderr)?);
    let terminal = pty.is_some().then(slave).transpose()?;
    let descriptors = [(0, stdin), (1, stdout), (2, stderr)].into();
    Ok((Stdio { input, pty }, CommandFds { descriptors, terminal }))
}

impl Pty {
    fn open(terminal: &Terminal) -> io::Result<Self> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = File::from(pty::openpt(flags)?);
        pty::unlockpt(&master)?;
        let slave = pty::ioctl_tiocgptpeer(&master, flags)?;
        resize(&master, terminal.size)?;

        let mut modes = termios::tcgetattr(&slave)?;
        modes.input_modes |= InputModes::IUTF8;
        modes.special_codes[SpecialCodeIndex::VERASE] = terminal.erase;
        if !terminal.raw {
            // The host's terminal already echoes and translates newlines.
            modes.local_modes -= LocalModes::ECHO;
            modes.output_modes -= OutputModes::OPOST;
        }
        termios::tcsetattr(&slave, OptionalActions::Now, &modes)?;
        Ok(Self { master: Box::leak(Box::new(master)), slave })
    }
}

pub fn resize(master: &File, size: WindowSize) -> io::Result<()> {
    let size = Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 };
    Ok(termios::tcsetwinsize(master, size)?)
}

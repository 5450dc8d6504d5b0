//! The pipes and the pseudo-terminal between the init and the command.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;

use protocol::{Job, Stream, Terminal, WindowSize};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{
    self, InputModes, LocalModes, OptionalActions, OutputModes, SpecialCodeIndex, Winsize,
};

use crate::error::{Doing, Result};

/// The command's ends.
pub struct CommandEnds {
    pub stdin: OwnedFd,
    pub stdout: OwnedFd,
    pub stderr: OwnedFd,
    pub terminal: Option<OwnedFd>,
}

/// The init's ends.
pub struct InitEnds {
    pub input: Input,
    pub outputs: Vec<(Stream, File)>,
    pub pty: Option<Pty>,
}

pub enum Input {
    Pipe(File),
    Terminal(File),
}

pub struct Pty {
    pub master: File,
    /// While this is open, reading the master does not end, even if the command closes its stdio.
    pub slave: OwnedFd,
}

pub fn connect(job: &Job) -> Result<(InitEnds, CommandEnds)> {
    try_connect(job).doing("create the command's stdio")
}

fn try_connect(job: &Job) -> io::Result<(InitEnds, CommandEnds)> {
    let pty = job.terminal.as_ref().map(Pty::open).transpose()?;
    let pty_if = |uses: fn(&Terminal) -> bool| {
        pty.as_ref().filter(|_| job.terminal.as_ref().is_some_and(uses))
    };

    let (input, stdin) = match pty_if(|terminal| terminal.stdin) {
        Some(pty) => (Input::Terminal(pty.master.try_clone()?), pty.slave.try_clone()?),
        None => {
            let (reader, writer) = io::pipe()?;
            (Input::Pipe(OwnedFd::from(writer).into()), reader.into())
        }
    };

    let mut outputs = Vec::new();
    let mut output = |stream, pty: Option<&Pty>| match pty {
        Some(pty) => pty.slave.try_clone(),
        None => {
            let (reader, writer) = io::pipe()?;
            outputs.push((stream, OwnedFd::from(reader).into()));
            Ok(writer.into())
        }
    };
    let stdout = output(Stream::Stdout, pty_if(|terminal| terminal.stdout))?;
    let stderr = match job.joined_output {
        true => stdout.try_clone()?,
        false => output(Stream::Stderr, pty_if(|terminal| terminal.stderr))?,
    };
    if let Some(pty) = &pty {
        outputs.push((Stream::Terminal, pty.master.try_clone()?));
    }
    let terminal = pty.as_ref().map(|pty| pty.slave.try_clone()).transpose()?;
    Ok((InitEnds { input, outputs, pty }, CommandEnds { stdin, stdout, stderr, terminal }))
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
            // The host's terminal does these already.
            modes.local_modes -= LocalModes::ECHO;
            modes.output_modes -= OutputModes::OPOST;
        }
        termios::tcsetattr(&slave, OptionalActions::Now, &modes)?;
        Ok(Self { master, slave })
    }
}

pub fn resize(master: &File, size: WindowSize) -> io::Result<()> {
    let size = Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 };
    Ok(termios::tcsetwinsize(master, size)?)
}

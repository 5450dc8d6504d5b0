//! Moves stdin and the terminal's output, with a thread for each thing that can block.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};

use protocol::{CHUNK, Stream, ToGuest, ToHost};
use rustix::process::{Pid, Signal, kill_process_group};
use rustix::termios::{SpecialCodeIndex, tcgetattr};

use crate::error::Result;
use crate::output::Output;
use crate::port::Port;
use crate::stdio::{self, InitEnds, Input};

/// Bytes for stdin, or `None` for its end.
type Chunk = Option<Vec<u8>>;

pub struct Relay {
    port: &'static Port,
    output: Output,
    listener: JoinHandle<Result<()>>,
    /// The terminal's slave, and the thread that reads the master until the slave is closed.
    terminal: Option<(OwnedFd, JoinHandle<()>)>,
}

impl Relay {
    pub fn start(port: &'static Port, ends: InitEnds, command: Option<Pid>) -> Self {
        let (input, queued) = mpsc::channel();
        if let Some(stdin) = ends.input {
            thread::spawn(move || feed_input(port, stdin, queued));
        }
        let master = ends.pty.as_ref().map(|pty| pty.master);
        let terminal =
            ends.pty.map(|pty| (pty.slave, thread::spawn(|| forward_terminal(port, pty.master))));
        let listener = thread::spawn(move || listen(port, &input, master, command));
        Self { port, output: ends.output, listener, terminal }
    }

    /// Sends the rest of the output and then the status, and waits until the host has both.
    pub fn finish(self, status: u8) -> Result<()> {
        if let Some((slave, reader)) = self.terminal {
            drop(slave);
            reader.join().expect("a panic aborts");
        }
        self.output.flush();
        self.port.send(&ToHost::Exited(status))?;
        self.listener.join().expect("a panic aborts")
    }
}

/// Returns when it is time to power off.
fn listen(
    port: &Port,
    input: &Sender<Chunk>,
    master: Option<&File>,
    command: Option<Pid>,
) -> Result<()> {
    loop {
        // These fail once the command is gone, and then nobody misses them.
        match port.receive()? {
            ToGuest::Input(bytes) => _ = input.send(Some(bytes)),
            ToGuest::InputEnded => _ = input.send(None),
            ToGuest::OutputClosed(stream) => port.close_output(stream),
            ToGuest::Resize(size) => _ = master.map(|master| stdio::resize(master, size)),
            ToGuest::Interrupt => _ = command.map(|group| kill_process_group(group, Signal::INT)),
            ToGuest::PowerOff => return Ok(()),
            ToGuest::Run(_) | ToGuest::Start => return Err("the host sent a second job".into()),
        }
    }
}

fn forward_terminal(port: &Port, mut master: &File) {
    let mut buffer = vec![0; CHUNK];
    while let Ok(length @ 1..) = master.read(&mut buffer) {
        port.send_output(Stream::Terminal, &buffer[..length]);
    }
}

/// Once the command closes its stdin, the host hears no more and so stops reading.
fn feed_input(port: &Port, input: Input, queued: Receiver<Chunk>) {
    let mut file = match input {
        Input::Stream(ref file) => file,
        Input::Terminal(master) => master,
    };
    for bytes in queued.iter().map_while(|chunk| chunk) {
        if file.write_all(&bytes).is_err() || port.send(&ToHost::InputTaken).is_err() {
            return;
        }
    }
    // A stream ends as it is dropped. A terminal has a key for that.
    if let Ok(modes) = tcgetattr(file) {
        _ = file.write_all(&[modes.special_codes[SpecialCodeIndex::VEOF]]);
    }
}

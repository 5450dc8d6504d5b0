//! Moves bytes between the port and the command, with a thread for each thing that can block.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::thread::{self, JoinHandle};

use protocol::{CHUNK, Stream, ToGuest, ToHost};
use rustix::process::{Pid, Signal, kill_process_group};
use rustix::termios::{SpecialCodeIndex, tcgetattr};

use crate::error::Result;
use crate::port::Port;
use crate::stdio::{self, InitEnds, Input};

pub struct Relay {
    port: Arc<Port>,
    outputs: Vec<JoinHandle<()>>,
    listener: JoinHandle<Result<()>>,
    terminal: Option<OwnedFd>,
}

/// The streams that nobody on the host reads any more.
#[derive(Default)]
struct ClosedStreams([AtomicBool; 3]);

impl ClosedStreams {
    fn insert(&self, stream: Stream) {
        self.0[stream as usize].store(true, Ordering::Relaxed);
    }

    fn contains(&self, stream: Stream) -> bool {
        self.0[stream as usize].load(Ordering::Relaxed)
    }
}

impl Relay {
    pub fn start(port: &Arc<Port>, ends: InitEnds, command: Option<Pid>) -> Self {
        let closed = Arc::new(ClosedStreams::default());
        let start_output = |(stream, file)| {
            let (port, closed) = (port.clone(), closed.clone());
            thread::spawn(move || forward_output(&port, stream, file, &closed))
        };
        let outputs = ends.outputs.into_iter().map(start_output).collect();

        let (input, queued) = mpsc::channel();
        let feeder_port = port.clone();
        thread::spawn(move || feed_input(&feeder_port, ends.input, queued));

        let (master, terminal) = ends.pty.map(|pty| (pty.master, pty.slave)).unzip();
        let listener_port = port.clone();
        let listener = thread::spawn(move || {
            loop {
                // The command may be gone, and then nobody misses these.
                match listener_port.receive()? {
                    ToGuest::Input(bytes) => drop(input.send(Some(bytes))),
                    ToGuest::InputEnded => drop(input.send(None)),
                    ToGuest::OutputClosed(stream) => closed.insert(stream),
                    ToGuest::Resize(size) => {
                        drop(master.as_ref().map(|it| stdio::resize(it, size)))
                    }
                    ToGuest::Interrupt => _ = command.map(|it| kill_process_group(it, Signal::INT)),
                    ToGuest::PowerOff => return Ok(()),
                    ToGuest::Run(_) => return Err("the host sent a second job".into()),
                }
            }
        });
        Self { port: port.clone(), outputs, listener, terminal }
    }

    /// Sends the rest of the output and then the status, and waits until the host has both.
    pub fn finish(self, status: u8) -> Result<()> {
        drop(self.terminal);
        for output in self.outputs {
            output.join().expect("a panic aborts");
        }
        self.port.send(&ToHost::Exited(status))?;
        self.listener.join().expect("a panic aborts")
    }
}

/// Returning closes the pipe, so that the command's next write raises SIGPIPE.
fn forward_output(port: &Port, stream: Stream, mut file: File, closed: &ClosedStreams) {
    let mut buffer = vec![0; CHUNK];
    while let Ok(length @ 1..) = file.read(&mut buffer) {
        let message = ToHost::Output(stream, buffer[..length].to_vec());
        if closed.contains(stream) || port.send(&message).is_err() {
            break;
        }
    }
}

/// `None` is the end of file. Once the command closes its stdin, the host hears no more and so
/// stops reading.
fn feed_input(port: &Port, input: Input, queued: Receiver<Option<Vec<u8>>>) {
    for bytes in queued {
        let passed = match (&input, bytes) {
            (Input::Pipe(file) | Input::Terminal(file), Some(bytes)) => {
                (&*file).write_all(&bytes).is_ok() && port.send(&ToHost::InputTaken).is_ok()
            }
            (Input::Pipe(_), None) => false,
            (Input::Terminal(master), None) => tcgetattr(master).is_ok_and(|modes| {
                (&*master).write_all(&[modes.special_codes[SpecialCodeIndex::VEOF]]).is_ok()
            }),
        };
        if !passed {
            break;
        }
    }
}

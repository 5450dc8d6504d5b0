//! Joins the command to the host, with a thread for each thing that can block.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};

use protocol::{CHUNK, Job, Stream, ToGuest};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::command::Ends;
use crate::descriptors::Inherited;
use crate::error::{Doing, Result};
use crate::output::Output;
use crate::port::{Port, Topic};
use crate::stdio::{self, Stdio};
use crate::{mounts, processes};

pub struct Relay {
    output: Output,
    inherited: Inherited,
    /// The terminal's slave, and the thread that reads the master until the slave is closed.
    terminal: Option<(OwnedFd, JoinHandle<()>)>,
    started: Sender<Pid>,
}

impl Relay {
    /// Also gives the command's ends.
    pub fn connect(port: &'static Port, job: &Job) -> Result<(Self, Ends)> {
        Self::try_connect(port, job).doing("create the command's descriptors")
    }

    fn try_connect(port: &'static Port, job: &Job) -> io::Result<(Self, Ends)> {
        let output = Output::start(port)?;
        let (Stdio { input, pty }, mut ends) = stdio::connect(port, output, job)?;
        let mut inherited = Inherited::open(port, output, job, &mut ends)?;
        inherited.inputs.extend(input);

        let master = pty.as_ref().map(|pty| pty.master);
        let terminal =
            pty.map(|pty| (pty.slave, thread::spawn(|| forward_terminal(port, pty.master))));
        let (orders, is_shell) = (port.subscribe(Topic::Command), job.is_shell);
        let (started, command) = mpsc::channel();
        thread::spawn(move || command.recv().map(|it| obey(&orders, it, is_shell, master)));
        Ok((Self { output, inherited, terminal, started }, ends))
    }

    /// From now on, the host's signals reach the command.
    pub fn start(&self, command: Pid) {
        _ = self.started.send(command);
    }

    /// Call this when no process is left. Sends the rest of the output.
    pub fn finish(self) {
        if let Some((slave, reader)) = self.terminal {
            drop(slave);
            reader.join().expect("a panic aborts");
        }
        self.output.flush();
        self.inherited.finish();
    }
}

fn obey(orders: &Receiver<ToGuest>, command: Pid, is_shell: bool, master: Option<&File>) {
    for order in orders {
        // These fail once the command is gone, and then nobody misses them.
        match order {
            ToGuest::Resize(size) => _ = master.map(|master| stdio::resize(master, size)),
            ToGuest::Interrupt => _ = kill_process_group(command, Signal::INT),
            ToGuest::Signal(signal) => {
                _ = Signal::from_named_raw(signal).map(|signal| kill_process(command, signal));
            }
            ToGuest::Terminate => {
                processes::terminate_all();
                if is_shell {
                    _ = thread::Builder::new()
                        .spawn(move || processes::hang_up_when_alone(command));
                }
            }
            ToGuest::Kill => {
                processes::kill_all();
                // The main thread may never get that far, if nobody on the host reads the output.
                mounts::sync();
            }
            _ => {}
        }
    }
}

fn forward_terminal(port: &Port, mut master: &File) {
    let mut buffer = vec![0; CHUNK];
    while let Ok(length @ 1..) = master.read(&mut buffer) {
        port.send_output(Stream::Terminal, &buffer[..length]);
    }
}

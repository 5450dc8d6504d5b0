//! Remote system calls on the regular files that the command inherits, which the host performs.

use std::os::fd::RawFd;
use std::sync::mpsc::Receiver;

use parking_lot::Mutex;
use protocol::{FileReply, FileRequest, ToGuest, ToHost};
use rustix::io::Errno;

use crate::port::{Port, Topic};

pub struct HostFiles {
    port: &'static Port,
    /// Locked from a request until its reply, so that only one call is in flight.
    replies: Mutex<Receiver<ToGuest>>,
}

impl HostFiles {
    pub fn new(port: &'static Port) -> Self {
        Self { port, replies: port.subscribe(Topic::Files).into() }
    }

    pub fn call(&self, number: RawFd, request: FileRequest) -> Result<FileReply, Errno> {
        let replies = self.replies.lock();
        self.port.send(&ToHost::File(number, request)).map_err(|_| Errno::IO)?;
        match replies.recv() {
            Ok(ToGuest::FileReply(reply)) => reply.map_err(Errno::from_raw_os_error),
            _ => Err(Errno::IO),
        }
    }
}

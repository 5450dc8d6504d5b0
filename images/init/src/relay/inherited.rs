//! Reproduces the descriptors that the command inherits besides stdio.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::os::fd::{OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use protocol::{Descriptor, DescriptorKind, FileRequest, Job};
use rustix::fs::{Mode, OFlags, SeekFrom};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};

use super::input::Input;
use super::jobserver;
use super::output::{Forwarder, Output};
use crate::command::CommandFds;
use crate::port::Port;

/// The init's side of the inherited descriptors.
pub struct Inherited {
    port: &'static Port,
    output: Output,
    pub inputs: Vec<Arc<Input>>,
    forwarders: Vec<Forwarder>,
    /// A duplicate of each regular file, to read its final offset from.
    files: BTreeMap<RawFd, OwnedFd>,
    jobserver: Option<[OwnedFd; 2]>,
}

impl Inherited {
    /// Creates the descriptors and adds them to `fds`.
    pub fn open(
        port: &'static Port,
        output: Output,
        job: &Job,
        fds: &mut CommandFds,
    ) -> io::Result<Self> {
        let (inputs, forwarders, files, jobserver) = Default::default();
        let mut inherited = Self { port, output, inputs, forwarders, files, jobserver };
        for descriptor in &job.descriptors {
            let fd = inherited.open_one(descriptor, fds)?;
            fds.descriptors.extend(fd.map(|fd| (descriptor.number, fd)));
        }
        if let Some(path) = &job.jobserver_fifo {
            // If the FIFO is not visible in the guest, make reports that itself.
            _ = jobserver::serve_fifo(port, OsStr::from_bytes(path).as_ref());
        }
        Ok(inherited)
    }

    /// Reports consumed input and file offsets, and waits until the host has all output. Call this
    /// when no process is left.
    pub fn finish(self) {
        self.inputs.iter().for_each(|input| input.report());
        for (number, file) in self.files {
            let offset = rustix::fs::tell(file);
            _ = offset.and_then(|it| self.output.host_files().call(number, FileRequest::Seek(it)));
        }
        self.forwarders.into_iter().for_each(Forwarder::finish);
    }

    /// Returns `None` for a path that does not exist in the guest.
    fn open_one(
        &mut self,
        descriptor: &Descriptor,
        fds: &CommandFds,
    ) -> io::Result<Option<OwnedFd>> {
        let (port, number) = (self.port, descriptor.number);
        let flags = OFlags::from_bits_retain(descriptor.flags);
        let is_write_only = flags.contains(OFlags::WRONLY);
        let command_end = match &descriptor.kind {
            DescriptorKind::SameAs(other) => {
                return fds.descriptors.get(other).map(OwnedFd::try_clone).transpose();
            }
            DescriptorKind::Terminal => {
                return fds.terminal.as_ref().ok_or(ErrorKind::NotFound)?.try_clone().map(Some);
            }
            DescriptorKind::Path(path) => {
                let flags = flags & (OFlags::RWMODE | OFlags::PATH) | OFlags::CLOEXEC;
                return Ok(rustix::fs::open(path.as_slice(), flags, Mode::empty()).ok());
            }
            DescriptorKind::File(offset) => {
                let file = self.output.open_host_file(number, flags)?;
                rustix::fs::seek(&file, SeekFrom::Start(*offset))?;
                self.files.insert(number, file.try_clone()?);
                file
            }
            DescriptorKind::Pipe if is_write_only => {
                let (init_end, command_end) = io::pipe()?;
                self.forwarders.push(Forwarder::start(port, number, init_end.into())?);
                command_end.into()
            }
            DescriptorKind::Pipe => {
                let (command_end, init_end) = io::pipe()?;
                let command_end = command_end.into();
                self.inputs.push(Input::start(port, number, init_end.into(), &command_end)?);
                command_end
            }
            DescriptorKind::Socket(kind) => {
                let kind = SocketType::from_raw(*kind);
                let (init_end, command_end) =
                    socketpair(AddressFamily::UNIX, kind, SocketFlags::CLOEXEC, None)?;
                self.inputs.push(Input::start(port, number, init_end.try_clone()?, &command_end)?);
                self.forwarders.push(Forwarder::start(port, number, init_end)?);
                command_end
            }
            DescriptorKind::Jobserver => {
                let pipe = self.jobserver.take().map_or_else(|| jobserver::serve_pipe(port), Ok)?;
                self.jobserver.insert(pipe)[usize::from(is_write_only)].try_clone()?
            }
        };
        rustix::io::ioctl_fionbio(&command_end, flags.contains(OFlags::NONBLOCK))?;
        Ok(Some(command_end))
    }
}

//! Makes the descriptors that the command inherits besides stdio.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::os::fd::{OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use protocol::{Descriptor, DescriptorKind, FileRequest, Job};
use rustix::fs::{Mode, OFlags, SeekFrom};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};

use crate::command::Ends;
use crate::input::Input;
use crate::jobserver;
use crate::output::{Forwarder, Output};
use crate::port::Port;

/// The init's side of them.
pub struct Inherited {
    port: &'static Port,
    output: Output,
    pub inputs: Vec<Arc<Input>>,
    forwarders: Vec<Forwarder>,
    /// A copy of each file, which shares its offset.
    files: BTreeMap<RawFd, OwnedFd>,
    jobserver: Option<[OwnedFd; 2]>,
}

impl Inherited {
    /// Adds them to `ends`.
    pub fn open(
        port: &'static Port,
        output: Output,
        job: &Job,
        ends: &mut Ends,
    ) -> io::Result<Self> {
        let (inputs, forwarders, files, jobserver) = Default::default();
        let mut inherited = Self { port, output, inputs, forwarders, files, jobserver };
        for descriptor in &job.descriptors {
            let fd = inherited.open_one(descriptor, ends)?;
            ends.descriptors.extend(fd.map(|fd| (descriptor.number, fd)));
        }
        if let Some(path) = &job.jobserver_fifo {
            // If the guest does not see it, its make says so.
            _ = jobserver::serve_fifo(port, OsStr::from_bytes(path).as_ref());
        }
        Ok(inherited)
    }

    /// Call this when no process is left. Returns when the host has all that was written.
    pub fn finish(self) {
        self.inputs.iter().for_each(|input| input.report());
        for (number, file) in self.files {
            let offset = rustix::fs::tell(file);
            _ = offset.and_then(|it| self.output.host_files().call(number, FileRequest::Seek(it)));
        }
        self.forwarders.into_iter().for_each(Forwarder::finish);
    }

    /// `None` for a path that the guest lacks.
    fn open_one(&mut self, descriptor: &Descriptor, ends: &Ends) -> io::Result<Option<OwnedFd>> {
        let (port, number) = (self.port, descriptor.number);
        let flags = OFlags::from_bits_retain(descriptor.flags);
        let is_write_only = flags.contains(OFlags::WRONLY);
        let theirs = match &descriptor.kind {
            DescriptorKind::SameAs(other) => {
                return ends.descriptors.get(other).map(OwnedFd::try_clone).transpose();
            }
            DescriptorKind::Terminal => {
                return ends.terminal.as_ref().ok_or(ErrorKind::NotFound)?.try_clone().map(Some);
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
                let (ours, theirs) = io::pipe()?;
                self.forwarders.push(Forwarder::start(port, number, ours.into())?);
                theirs.into()
            }
            DescriptorKind::Pipe => {
                let (theirs, ours) = io::pipe()?;
                let theirs = theirs.into();
                self.inputs.push(Input::start(port, number, ours.into(), &theirs)?);
                theirs
            }
            DescriptorKind::Socket(kind) => {
                let kind = SocketType::from_raw(*kind);
                let (ours, theirs) =
                    socketpair(AddressFamily::UNIX, kind, SocketFlags::CLOEXEC, None)?;
                self.inputs.push(Input::start(port, number, ours.try_clone()?, &theirs)?);
                self.forwarders.push(Forwarder::start(port, number, ours)?);
                theirs
            }
            DescriptorKind::Jobserver => {
                let pipe = self.jobserver.take().map_or_else(|| jobserver::serve_pipe(port), Ok)?;
                self.jobserver.insert(pipe)[usize::from(is_write_only)].try_clone()?
            }
        };
        rustix::io::ioctl_fionbio(&theirs, flags.contains(OFlags::NONBLOCK))?;
        Ok(Some(theirs))
    }
}

//! Performs the command's I/O on a regular file that it has inherited.

use std::io::IoSlice;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use protocol::{FileReply, FileRequest, Lock, MAX_CHUNK};
use rustix::fs::{self, FlockOperation, SeekFrom};
use rustix::io::{self, ReadWriteFlags};

pub struct HostFile {
    fd: Arc<OwnedFd>,
    /// Where the guest believes that the offset is. A transfer that starts there uses the real
    /// offset, which other processes may share and move.
    offset: u64,
}

impl HostFile {
    pub fn new(fd: Arc<OwnedFd>, offset: u64) -> Self {
        Self { fd, offset }
    }

    pub fn serve(&mut self, request: FileRequest) -> io::Result<FileReply> {
        let fd = &*self.fd;
        let done = |()| FileReply::Done;
        let written = |count: usize| FileReply::Written(count as u32);
        let shared = self.offset;
        let advance = |count: &usize| self.offset = shared.wrapping_add(*count as u64);
        match request {
            FileRequest::Read(offset, size) => {
                let mut bytes = vec![0; MAX_CHUNK.min(size as usize)];
                let count = if offset == shared {
                    io::read(fd, &mut bytes).inspect(advance)?
                } else {
                    io::pread(fd, &mut bytes, offset)?
                };
                bytes.truncate(count);
                Ok(FileReply::Data(bytes))
            }
            FileRequest::Write(offset, bytes) if offset == shared => {
                io::write(fd, &bytes).inspect(advance).map(written)
            }
            FileRequest::Write(offset, bytes) => io::pwrite(fd, &bytes, offset).map(written),
            FileRequest::Append(bytes) => {
                io::pwritev2(fd, &[IoSlice::new(&bytes)], 0, ReadWriteFlags::APPEND).map(written)
            }
            FileRequest::Status => fs::fstat(fd).map(|file| FileReply::Status {
                size: file.st_size as u64,
                mode: file.st_mode & 0o777,
                modified: file.st_mtime,
            }),
            FileRequest::Truncate(size) => fs::ftruncate(fd, size).map(done),
            FileRequest::Sync => fs::fsync(fd).map(done),
            FileRequest::Lock(lock) => {
                let operation = match lock {
                    Lock::Shared => FlockOperation::NonBlockingLockShared,
                    Lock::Exclusive => FlockOperation::NonBlockingLockExclusive,
                    Lock::Release => FlockOperation::Unlock,
                };
                fs::flock(fd, operation).map(done)
            }
            FileRequest::Seek(offset) if offset == shared => Ok(FileReply::Done),
            FileRequest::Seek(offset) => fs::seek(fd, SeekFrom::Start(offset)).map(drop).map(done),
        }
    }
}

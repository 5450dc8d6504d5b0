//! Operations on open files: OPEN, OPENDIR, READ, RELEASE, FALLOCATE, LSEEK and FSYNC.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use fuse::{FallocateIn, LseekIn, OpenFlags, OpenIn, OpenOut};
use rustix::fs::{self, FallocateFlags, FileType, OFlags, SeekFrom};
use rustix::io::{Errno, Result};
use vm_memory::bitmap::BitmapSlice;

use super::{CachePolicy, PassthroughFs};
use crate::fs::host;
use crate::fs::inode::fd_table::{FdAccess, FdPermit, FileHandle, SharedFd, reserve_permits};
use crate::fs::inode::store::NodeId;
use crate::iovec::IoVec;

/// An open in progress: the flags for the host's `open`, and the descriptor quota reserved for it.
pub struct OpenRequest {
    pub flags: OFlags,
    is_write_only: bool,
    fh: FileHandle,
    permits: Vec<FdPermit>,
}

impl OpenRequest {
    pub fn new(guest_flags: u32) -> Result<Self> {
        let guest_flags = OFlags::from_bits_retain(guest_flags);
        let writes = guest_flags & OFlags::ACCMODE != OFlags::RDONLY;
        // With a writeback cache, the guest reads a page before it writes part of it.
        let mode = if writes { OFlags::RDWR } else { OFlags::RDONLY };
        let appends = writes && guest_flags.contains(OFlags::APPEND);
        let fh = FileHandle::new().with_reads(true).with_writes(writes).with_appends(appends);
        Ok(Self {
            flags: mode | guest_flags & OFlags::TRUNC,
            is_write_only: guest_flags & OFlags::ACCMODE == OFlags::WRONLY,
            fh,
            permits: reserve_permits(fh)?,
        })
    }
}

impl PassthroughFs {
    pub fn open(&mut self, nodeid: NodeId, args: OpenIn, pid: u32) -> Result<OpenOut> {
        self.require_open_support()?;
        self.revalidate_open(nodeid, pid)?;
        let request = OpenRequest::new(args.flags)?;
        if args.open_flags & fuse::OPEN_KILL_SUIDGID != 0 {
            self.require_writable(nodeid)?;
            self.kill_suidgid(nodeid)?;
        }
        self.open_existing(nodeid, request)
    }

    pub fn open_existing(&mut self, nodeid: NodeId, mut request: OpenRequest) -> Result<OpenOut> {
        if request.flags != OFlags::RDONLY {
            self.require_writable(nodeid)?;
        }
        let truncates = request.flags.contains(OFlags::TRUNC);
        let mut open = |share: &mut Self| match share.reopen(nodeid, request.flags) {
            Err(Errno::ACCESS) if request.is_write_only => {
                request.fh.set_reads(false);
                share.reopen(nodeid, (request.flags - OFlags::RDWR) | OFlags::WRONLY)
            }
            file => file,
        };
        let file = if truncates { self.modify(nodeid, open) } else { open(self) }?;
        if truncates {
            self.record_truncation(nodeid, 0)?;
        }
        self.register_open(nodeid, file, request)
    }

    pub fn opendir(&mut self, nodeid: NodeId) -> Result<OpenOut> {
        self.require_open_support()?;
        if !self.inodes.get(nodeid)?.is_masked {
            self.directory(nodeid)?;
            self.reader(nodeid)?;
        }
        Ok(OpenOut::default())
    }

    /// Registers an open file, and keeps its descriptor until the guest releases the handle.
    pub fn register_open(
        &mut self,
        nodeid: NodeId,
        file: OwnedFd,
        request: OpenRequest,
    ) -> Result<OpenOut> {
        let is_unchanged =
            self.inodes.get_mut(nodeid)?.cached.revalidate_pages(&host::stat(&file)?);
        if request.fh.writes() && !self.fds.has_writer(nodeid) {
            self.writes.record_open(nodeid, host::display_path(&file));
        }
        let fh = self.fds.add_open(nodeid, request.fh, Arc::new(file), request.permits);
        Ok(OpenOut {
            fh: fh.into(),
            flags: OpenFlags::new().with_keep_cache(is_unchanged).into(),
            unused: 0,
        })
    }

    pub fn release(&mut self, nodeid: NodeId, fh: FileHandle) {
        if fh.writes() {
            // Linux ignores the reply to RELEASE. `flush` has recorded any error.
            _ = self.flush(nodeid);
        }
        self.fds.release(nodeid, fh);
        if fh.writes() && !self.fds.has_writer(nodeid) {
            self.writes.record_close(nodeid);
        }
    }

    /// Reads directly into the guest's pages. The guest takes a short read for end of file.
    pub fn read(
        &mut self,
        nodeid: NodeId,
        offset: u64,
        mut pages: IoVec<'_, impl BitmapSlice>,
    ) -> Result<usize> {
        let file = self.reader(nodeid)?;
        if self.partial_pages.has_any(nodeid) {
            let mut bytes = vec![0; pages.len()];
            let mut done = 0;
            while let count @ 1.. =
                rustix::io::pread(&file, &mut bytes[done..], offset.saturating_add(done as u64))?
            {
                done += count;
            }
            self.partial_pages.record_contents(nodeid, offset, &bytes[..done]);
            return Ok(pages.write(&bytes[..done]));
        }
        let mut done = 0;
        while pages.len() != 0 {
            match pages.read_from_fd(&file, Some(offset.saturating_add(done as u64)))? {
                0 => break,
                count => done += count,
            }
        }
        Ok(done)
    }

    pub fn fallocate(&mut self, nodeid: NodeId, range: FallocateIn) -> Result<()> {
        let mode = FallocateFlags::from_bits_retain(range.mode);
        let file = self.writer(nodeid)?;
        self.partial_pages.discard_contents(nodeid);
        self.modify(nodeid, |_| fs::fallocate(file, mode, range.offset, range.len))?;
        if !mode.contains(FallocateFlags::KEEP_SIZE) {
            self.inodes.get_mut(nodeid)?.cached.extend_to(range.offset.saturating_add(range.len));
        }
        Ok(())
    }

    /// Finds data or a hole. With a writeback cache the host would report the guest's dirty pages
    /// as holes, so this returns ENOSYS. Linux then treats the whole file as data, which is always
    /// safe.
    pub fn lseek(&mut self, nodeid: NodeId, args: LseekIn) -> Result<u64> {
        if self.cache_policy == CachePolicy::CloseToOpen {
            return Err(Errno::NOSYS);
        }
        let target = match args.whence as i32 {
            libc::SEEK_DATA => SeekFrom::Data(args.offset),
            libc::SEEK_HOLE => SeekFrom::Hole(args.offset),
            _ => return Err(Errno::INVAL),
        };
        fs::seek(self.reader(nodeid)?, target)
    }

    pub fn fsync(&mut self, nodeid: NodeId, flags: u32) -> Result<()> {
        match self.inodes.get(nodeid)?.is_writable {
            false => Ok(()),
            _ if flags & fuse::FSYNC_FDATASYNC != 0 => {
                fs::fdatasync(self.reader_or_writer(nodeid)?)
            }
            _ => fs::fsync(self.reader_or_writer(nodeid)?),
        }
    }

    pub fn truncate(&mut self, nodeid: NodeId, size: u64) -> Result<()> {
        match self.writer(nodeid) {
            Ok(file) => fs::ftruncate(file, size),
            Err(_) => fs::ftruncate(self.reopen(nodeid, OFlags::WRONLY)?, size),
        }?;
        self.record_truncation(nodeid, size)
    }

    fn record_truncation(&mut self, nodeid: NodeId, size: u64) -> Result<()> {
        self.partial_pages.discard_contents(nodeid);
        self.inodes.get_mut(nodeid).map(|inode| inode.cached.set_size(size))
    }

    /// A readable descriptor for a file or a directory, whether or not the guest has opened it.
    pub fn reader(&mut self, nodeid: NodeId) -> Result<SharedFd> {
        if let Some(file) = self.fds.find(nodeid, FdAccess::Read) {
            return Ok(file);
        }
        let file = match self.kind(nodeid)? {
            FileType::Directory => host::reopen(self.file(nodeid)?, OFlags::DIRECTORY)?,
            _ => self.reopen(nodeid, OFlags::RDONLY)?,
        };
        Ok(self.fds.cache(nodeid, FdAccess::Read, file))
    }

    pub fn writer(&mut self, nodeid: NodeId) -> Result<SharedFd> {
        self.fds.find(nodeid, FdAccess::Write).ok_or(Errno::BADF)
    }

    pub fn reader_or_writer(&mut self, nodeid: NodeId) -> Result<SharedFd> {
        self.writer(nodeid).or_else(|_| self.reader(nodeid))
    }

    /// Opens regular files only. The guest's kernel implements FIFOs, sockets and devices itself.
    pub fn reopen(&mut self, nodeid: NodeId, flags: OFlags) -> Result<OwnedFd> {
        match self.kind(nodeid)? {
            FileType::RegularFile => host::reopen(self.file(nodeid)?, flags),
            FileType::Directory => Err(Errno::ISDIR),
            _ => Err(Errno::ACCESS),
        }
    }

    /// Fails with ENOSYS on a share that is always cached. Linux then stops sending OPEN and
    /// RELEASE and keeps its caches, so running a program a second time takes no request.
    fn require_open_support(&self) -> Result<()> {
        if self.cache_policy == CachePolicy::Always { Err(Errno::NOSYS) } else { Ok(()) }
    }
}

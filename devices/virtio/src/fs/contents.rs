//! Opening files, and what is in them.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use fuse::{FallocateIn, LseekIn, OpenFlags, OpenIn, OpenOut};
use rustix::fs::{self, FallocateFlags, FileType, OFlags, SeekFrom};
use rustix::io::{Errno, Result};
use vm_memory::bitmap::BitmapSlice;

use super::descriptors::{self, Descriptor, Handle, Use};
use super::host::{self, Permit};
use super::nodes::NodeId;
use super::share::{Caching, Share};
use crate::buffers::Buffers;

/// The part of a guest's open flags that the host acts on.
pub struct Opening {
    pub flags: OFlags,
    is_write_only: bool,
    handle: Handle,
    permits: Vec<Permit>,
}

impl Opening {
    pub fn new(guest_flags: u32) -> Result<Self> {
        let guest_flags = OFlags::from_bits_retain(guest_flags);
        let writes = guest_flags & OFlags::ACCMODE != OFlags::RDONLY;
        // To write part of a page, the guest reads the rest.
        let mode = if writes { OFlags::RDWR } else { OFlags::RDONLY };
        let appends = writes && guest_flags.contains(OFlags::APPEND);
        let handle = Handle::new().with_reads(true).with_writes(writes).with_appends(appends);
        Ok(Self {
            flags: mode | guest_flags & OFlags::TRUNC,
            is_write_only: guest_flags & OFlags::ACCMODE == OFlags::WRONLY,
            handle,
            permits: descriptors::reserve(handle)?,
        })
    }
}

impl Share {
    pub fn open(&mut self, node: NodeId, args: OpenIn, thread: u32) -> Result<OpenOut> {
        self.require_opens()?;
        self.require_current(node, thread)?;
        let opening = Opening::new(args.flags)?;
        if args.open_flags & fuse::OPEN_CLEARS_SET_ID != 0 {
            self.require_writable(node)?;
            self.clear_set_id(node)?;
        }
        self.open_existing(node, opening)
    }

    pub fn open_existing(&mut self, node: NodeId, mut opening: Opening) -> Result<OpenOut> {
        if opening.flags != OFlags::RDONLY {
            self.require_writable(node)?;
        }
        let truncates = opening.flags.contains(OFlags::TRUNC);
        let mut open = |share: &mut Self| match share.reopen(node, opening.flags) {
            Err(Errno::ACCESS) if opening.is_write_only => {
                opening.handle.set_reads(false);
                share.reopen(node, (opening.flags - OFlags::RDWR) | OFlags::WRONLY)
            }
            file => file,
        };
        let file = if truncates { self.modify(node, open) } else { open(self) }?;
        if truncates {
            self.note_truncation(node, 0)?;
        }
        self.hold(node, file, opening)
    }

    pub fn open_directory(&mut self, node: NodeId) -> Result<OpenOut> {
        self.require_opens()?;
        if !self.nodes.get(node)?.is_sealed {
            self.directory(node)?;
            self.reader(node)?;
        }
        Ok(OpenOut::default())
    }

    /// Keeps `file` until the guest releases the handle.
    pub fn hold(&mut self, node: NodeId, file: OwnedFd, opening: Opening) -> Result<OpenOut> {
        let is_unchanged = self.nodes.get_mut(node)?.view.keeps_pages(&host::status(&file)?);
        if opening.handle.writes() && !self.descriptors.has_writer(node) {
            self.writes.note_open(node, host::name_of(&file));
        }
        let handle = self.descriptors.hold(node, opening.handle, Arc::new(file), opening.permits);
        Ok(OpenOut {
            handle: handle.into(),
            flags: OpenFlags::new().with_keep_cache(is_unchanged).into(),
            unused: 0,
        })
    }

    pub fn release(&mut self, node: NodeId, handle: Handle) {
        if handle.writes() {
            // Nobody hears the answer to a RELEASE. The failure is noted.
            _ = self.flush(node);
        }
        self.descriptors.release(node, handle);
        if handle.writes() && !self.descriptors.has_writer(node) {
            self.writes.note_closed(node);
        }
    }

    /// Reads straight into the guest's pages. To the guest, a short read is the end of the file.
    pub fn read(
        &mut self,
        node: NodeId,
        offset: u64,
        mut pages: Buffers<'_, impl BitmapSlice>,
    ) -> Result<usize> {
        let file = self.reader(node)?;
        if self.shared_pages.has_any(node) {
            let mut bytes = vec![0; pages.len()];
            let mut done = 0;
            while let count @ 1.. =
                rustix::io::pread(&file, &mut bytes[done..], offset.saturating_add(done as u64))?
            {
                done += count;
            }
            self.shared_pages.note(node, offset, &bytes[..done]);
            return Ok(pages.write(&bytes[..done]));
        }
        let mut done = 0;
        while pages.len() != 0 {
            match pages.fill_from(&file, Some(offset.saturating_add(done as u64)))? {
                0 => break,
                count => done += count,
            }
        }
        Ok(done)
    }

    pub fn allocate(&mut self, node: NodeId, range: FallocateIn) -> Result<()> {
        let mode = FallocateFlags::from_bits_retain(range.mode);
        let file = self.writer(node)?;
        self.shared_pages.forget_contents(node);
        self.modify(node, |_| fs::fallocate(file, mode, range.offset, range.len))?;
        if !mode.contains(FallocateFlags::KEEP_SIZE) {
            self.nodes.get_mut(node)?.view.extend_to(range.offset.saturating_add(range.len));
        }
        Ok(())
    }

    /// With a write-back cache, the host would take the guest's dirty pages for holes. After ENOSYS,
    /// Linux says that all of a file is data, which is always safe.
    pub fn seek(&mut self, node: NodeId, seek: LseekIn) -> Result<u64> {
        if self.caching == Caching::CloseToOpen {
            return Err(Errno::NOSYS);
        }
        let target = match seek.whence as i32 {
            libc::SEEK_DATA => SeekFrom::Data(seek.offset),
            libc::SEEK_HOLE => SeekFrom::Hole(seek.offset),
            _ => return Err(Errno::INVAL),
        };
        fs::seek(self.reader(node)?, target)
    }

    pub fn sync(&mut self, node: NodeId, flags: u32) -> Result<()> {
        match self.nodes.get(node)?.is_writable {
            false => Ok(()),
            _ if flags & fuse::SYNC_DATA_ONLY != 0 => fs::fdatasync(self.reader_or_writer(node)?),
            _ => fs::fsync(self.reader_or_writer(node)?),
        }
    }

    pub fn truncate(&mut self, node: NodeId, size: u64) -> Result<()> {
        match self.writer(node) {
            Ok(file) => fs::ftruncate(file, size),
            Err(_) => fs::ftruncate(self.reopen(node, OFlags::WRONLY)?, size),
        }?;
        self.note_truncation(node, size)
    }

    fn note_truncation(&mut self, node: NodeId, size: u64) -> Result<()> {
        self.shared_pages.forget_contents(node);
        self.nodes.get_mut(node).map(|node| node.view.set_size(size))
    }

    /// A descriptor to read a file or a directory with, whether or not the guest has opened it.
    pub fn reader(&mut self, node: NodeId) -> Result<Descriptor> {
        if let Some(file) = self.descriptors.find(node, Use::Read) {
            return Ok(file);
        }
        let file = match self.kind(node)? {
            FileType::Directory => host::reopen(self.file(node)?, OFlags::DIRECTORY)?,
            _ => self.reopen(node, OFlags::RDONLY)?,
        };
        Ok(self.descriptors.cache(node, Use::Read, file))
    }

    pub fn writer(&mut self, node: NodeId) -> Result<Descriptor> {
        self.descriptors.find(node, Use::Write).ok_or(Errno::BADF)
    }

    pub fn reader_or_writer(&mut self, node: NodeId) -> Result<Descriptor> {
        self.writer(node).or_else(|_| self.reader(node))
    }

    /// Opens regular files only. The guest's kernel runs FIFOs, sockets and devices by itself.
    pub fn reopen(&mut self, node: NodeId, flags: OFlags) -> Result<OwnedFd> {
        match self.kind(node)? {
            FileType::RegularFile => host::reopen(self.file(node)?, flags),
            FileType::Directory => Err(Errno::ISDIR),
            _ => Err(Errno::ACCESS),
        }
    }

    /// After ENOSYS, Linux opens and closes without asking, and keeps its caches. Running a program
    /// again then takes no request at all.
    fn require_opens(&self) -> Result<()> {
        if self.caching == Caching::Lasting { Err(Errno::NOSYS) } else { Ok(()) }
    }
}

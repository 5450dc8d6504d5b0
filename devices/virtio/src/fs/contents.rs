//! Opening files, and what is in them.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use fuse::{FallocateIn, LseekIn, OpenFlags, OpenOut, WriteOut};
use rustix::fs::{self, FallocateFlags, FileType, OFlags, SeekFrom};
use rustix::io::{Errno, Result};
use vm_memory::bitmap::BitmapSlice;

use super::Access;
use super::descriptors::{self, Descriptor, Use};
use super::host::{self, Permit};
use super::nodes::NodeId;
use super::share::Share;
use crate::buffers::Buffers;

/// The part of a guest's open flags that the host acts on.
pub struct Opening {
    pub flags: OFlags,
    is_write_only: bool,
    permits: Vec<(Use, Permit)>,
}

impl Opening {
    pub fn new(guest_flags: u32) -> Result<Self> {
        let guest_flags = OFlags::from_bits_retain(guest_flags);
        // To write part of a page, the guest reads the rest.
        let (mode, uses): (_, &[_]) = match guest_flags & OFlags::ACCMODE {
            OFlags::RDONLY => (OFlags::RDONLY, &[Use::Read]),
            _ => (OFlags::RDWR, &[Use::Read, Use::Write]),
        };
        Ok(Self {
            flags: mode | guest_flags & OFlags::TRUNC,
            is_write_only: guest_flags & OFlags::ACCMODE == OFlags::WRONLY,
            permits: descriptors::reserve(uses)?,
        })
    }
}

impl Share {
    pub fn open(&mut self, node: NodeId, guest_flags: u32, thread: u32) -> Result<OpenOut> {
        self.require_opens()?;
        self.require_current(node, thread)?;
        self.open_existing(node, Opening::new(guest_flags)?)
    }

    pub fn open_existing(&mut self, node: NodeId, mut opening: Opening) -> Result<OpenOut> {
        let file = self.modify(node, |share| match share.reopen(node, opening.flags) {
            Err(Errno::ACCESS) if opening.is_write_only => {
                opening.permits.retain(|(offered, _)| *offered == Use::Write);
                share.reopen(node, (opening.flags - OFlags::RDWR) | OFlags::WRONLY)
            }
            file => file,
        })?;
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

    /// Keeps `file` until the guest releases the handle, which is just the set of its uses.
    pub fn hold(&mut self, node: NodeId, file: OwnedFd, opening: Opening) -> Result<OpenOut> {
        let is_unchanged = self.nodes.get_mut(node)?.view.keeps_pages(&host::status(&file)?);
        let file = Arc::new(file);
        let mut handle = 0;
        for (offered, permit) in opening.permits {
            self.descriptors.hold(node, offered, &file, permit);
            handle |= offered as u64;
        }
        Ok(OpenOut {
            handle,
            flags: OpenFlags::new().with_keep_cache(is_unchanged).into(),
            unused: 0,
        })
    }

    pub fn release(&mut self, node: NodeId, handle: u64) {
        for offered in [Use::Read, Use::Write] {
            if handle & offered as u64 != 0 {
                self.descriptors.release(node, offered);
            }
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
        let mut done = 0;
        while pages.len() != 0 {
            match pages.fill_from(&file, Some(offset.saturating_add(done as u64)))? {
                0 => break,
                count => done += count,
            }
        }
        Ok(done)
    }

    pub fn write(
        &mut self,
        node: NodeId,
        offset: u64,
        mut data: Buffers<'_, impl BitmapSlice>,
    ) -> Result<WriteOut> {
        let size = self.modify(node, |share| data.empty_into(share.writer(node)?, Some(offset)))?;
        Ok(WriteOut { size: size as u32, unused: 0 })
    }

    pub fn allocate(&mut self, node: NodeId, range: FallocateIn) -> Result<()> {
        let mode = FallocateFlags::from_bits_retain(range.mode);
        self.modify(node, |share| fs::fallocate(share.writer(node)?, mode, range.offset, range.len))
    }

    /// On a writable share the host would take the guest's dirty pages for holes. After ENOSYS,
    /// Linux says that all of a file is data, which is always safe.
    pub fn seek(&mut self, node: NodeId, seek: LseekIn) -> Result<u64> {
        if self.access == Access::ReadWrite {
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
        match self.access {
            Access::ReadOnly => Ok(()),
            _ if flags & fuse::SYNC_DATA_ONLY != 0 => fs::fdatasync(self.reader_or_writer(node)?),
            _ => fs::fsync(self.reader_or_writer(node)?),
        }
    }

    pub fn truncate(&mut self, node: NodeId, size: u64) -> Result<()> {
        match self.writer(node) {
            Ok(file) => fs::ftruncate(file, size),
            Err(_) => fs::ftruncate(self.reopen(node, OFlags::WRONLY)?, size),
        }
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

    fn writer(&mut self, node: NodeId) -> Result<Descriptor> {
        self.descriptors.find(node, Use::Write).ok_or(Errno::BADF)
    }

    fn reader_or_writer(&mut self, node: NodeId) -> Result<Descriptor> {
        self.writer(node).or_else(|_| self.reader(node))
    }

    /// Opens regular files only. The guest's kernel runs FIFOs, sockets and devices by itself.
    fn reopen(&mut self, node: NodeId, flags: OFlags) -> Result<OwnedFd> {
        match self.kind(node)? {
            FileType::RegularFile => host::reopen(self.file(node)?, flags),
            FileType::Directory => Err(Errno::ISDIR),
            _ => Err(Errno::ACCESS),
        }
    }

    /// After ENOSYS, Linux opens and closes without asking, and keeps its caches. Running a program
    /// again from a read-only share then takes no request at all.
    fn require_opens(&self) -> Result<()> {
        if self.access == Access::ReadOnly { Err(Errno::NOSYS) } else { Ok(()) }
    }
}

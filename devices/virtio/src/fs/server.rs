//! Takes FUSE requests apart, and puts the replies together.

use std::ffi::{CStr, CString};

use fuse::opcode::*;
use fuse::*;
use rustix::fs::AtFlags;
use rustix::io::{Errno, Result};
use vm_memory::bitmap::BitmapSlice;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Access;
use super::changes::Maker;
use super::host::Name;
use super::listing::Detail;
use super::nodes::{NodeId, Place};
use super::share::Share;
use crate::buffers::Buffers;

/// The most that Linux will put in one request.
const MAX_PAGES: u16 = 256;
const MAX_TRANSFER: u32 = MAX_PAGES as u32 * 4096;

/// Arguments other than data are at most a name and a path.
const MAX_ARGUMENTS: usize = 8192;

/// Serves one request, and returns the length of the reply.
pub fn serve<B: BitmapSlice>(
    share: &mut Share,
    mut request: Buffers<'_, B>,
    mut reply: Buffers<'_, B>,
) -> usize {
    let Some(header) = request.read_value::<InHeader>() else { return 0 };
    let mut reply_header = reply.split_off_front(size_of::<OutHeader>());
    let outcome = match (header.len as usize).checked_sub(size_of::<InHeader>()) {
        Some(len) if len <= request.len() => {
            Call { header, input: request.split_off_front(len), output: reply }.run(share)
        }
        _ => Err(Errno::INVAL),
    };
    let len = outcome.unwrap_or(0);
    let out = OutHeader {
        len: (size_of::<OutHeader>() + len) as u32,
        error: outcome.map_or_else(|error| -error.raw_os_error(), |_| 0),
        unique: header.unique,
    };
    // Requests that take no reply, such as FORGET, come with no room for one.
    reply_header.write(out.as_bytes()) + len
}

struct Call<'i, 'o, B> {
    header: InHeader,
    input: Buffers<'i, B>,
    output: Buffers<'o, B>,
}

impl<B: BitmapSlice> Call<'_, '_, B> {
    /// Returns the length of the output.
    fn run(mut self, share: &mut Share) -> Result<usize> {
        let InHeader { node, opcode, .. } = self.header;
        match opcode {
            INIT => {
                share.unmount();
                let terms = negotiate(self.argument()?, share.access)?;
                self.reply(&terms)
            }
            DESTROY => {
                share.unmount();
                Ok(0)
            }
            LOOKUP => {
                let Place { parent, name } = self.place()?;
                self.reply(&share.lookup_or_absence(parent, name)?)
            }
            FORGET => {
                share.forget(node, self.argument()?);
                Ok(0)
            }
            BATCH_FORGET => {
                for _ in 0..self.argument::<BatchForgetIn>()?.count.min(MAX_TRANSFER) {
                    let Forget { node, lookups } = self.argument()?;
                    share.forget(node, lookups);
                }
                Ok(0)
            }
            GETATTR => self.reply(&share.attributes(node)?),
            READLINK => self.reply(&share.read_link(node)?[..]),
            STATFS => self.reply(&share.statistics(node)?),
            OPEN => {
                let OpenIn { flags, .. } = self.argument()?;
                self.reply(&share.open(node, flags, self.header.thread)?)
            }
            OPENDIR => self.reply(&share.open_directory(node)?),
            RELEASE => {
                share.release(node, self.argument()?);
                Ok(0)
            }
            READ => {
                let Transfer { offset, size, .. } = self.transfer()?;
                share.read(node, offset, self.output.split_off_front(size as usize))
            }
            READDIR | READDIRPLUS => {
                let Transfer { offset, size, .. } = self.transfer()?;
                let room = self.output.len().min(size as usize);
                let detail = if opcode == READDIR { Detail::Names } else { Detail::Entries };
                self.reply(&share.list(node, offset, room, detail)?[..])
            }
            LSEEK => {
                let seek = self.argument()?;
                self.reply(&share.seek(node, seek)?)
            }
            FSYNC | FSYNCDIR => share.sync(node, self.argument::<FsyncIn>()?.flags).map(|()| 0),
            // Directories have no handles, and no request is ever left to interrupt.
            RELEASEDIR | INTERRUPT => Ok(0),
            IOCTL => Err(Errno::NOTTY),
            SETATTR | CREATE | MKDIR | MKNOD | SYMLINK | LINK | UNLINK | RMDIR | RENAME
            | RENAME2 | WRITE | FALLOCATE => match share.access {
                Access::ReadOnly => Err(Errno::ROFS),
                Access::ReadWrite => self.change(share),
            },
            // Linux does without these, and does not ask again.
            _ => Err(Errno::NOSYS),
        }
    }

    fn change(mut self, share: &mut Share) -> Result<usize> {
        let InHeader { node, opcode, uid, gid, .. } = self.header;
        let maker = Maker { uid, gid };
        match opcode {
            SETATTR => {
                let new = self.argument()?;
                self.reply(&share.set_attributes(node, new)?)
            }
            CREATE => {
                let (args, place) = (self.argument()?, self.place()?);
                self.reply(&share.create(place, args, maker)?)
            }
            MKDIR => {
                let (MkdirIn { mode, .. }, place) = (self.argument()?, self.place()?);
                self.reply(&share.make_directory(place, mode, maker)?)
            }
            MKNOD => {
                let (MknodIn { mode, .. }, place) = (self.argument()?, self.place()?);
                self.reply(&share.make_node(place, mode, maker)?)
            }
            SYMLINK => {
                let [name, target] = self.strings()?;
                self.reply(&share.make_symlink(place(node, &name)?, &target, maker)?)
            }
            LINK => {
                let (file, place) = (self.argument()?, self.place()?);
                self.reply(&share.link(file, place)?)
            }
            UNLINK => share.remove(self.place()?, AtFlags::empty()).map(|()| 0),
            RMDIR => share.remove(self.place()?, AtFlags::REMOVEDIR).map(|()| 0),
            RENAME | RENAME2 => {
                let Rename2In { new_parent, flags, .. } = match opcode {
                    RENAME => Rename2In { new_parent: self.argument()?, ..Rename2In::default() },
                    _ => self.argument()?,
                };
                let [from, to] = self.strings()?;
                share.rename(place(node, &from)?, place(new_parent, &to)?, flags).map(|()| 0)
            }
            WRITE => {
                let Transfer { offset, size, .. } = self.transfer()?;
                let data = self.input.split_off_front(size as usize);
                self.reply(&share.write(node, offset, data)?)
            }
            FALLOCATE => share.allocate(node, self.argument()?).map(|()| 0),
            _ => Err(Errno::NOSYS),
        }
    }

    fn argument<T: FromBytes + IntoBytes>(&mut self) -> Result<T> {
        self.input.read_value().ok_or(Errno::INVAL)
    }

    fn transfer(&mut self) -> Result<Transfer> {
        Some(self.argument::<Transfer>()?).filter(|it| it.size <= MAX_TRANSFER).ok_or(Errno::INVAL)
    }

    /// Takes the strings that end a request.
    fn strings<const N: usize>(&mut self) -> Result<[CString; N]> {
        if self.input.len() > MAX_ARGUMENTS {
            return Err(Errno::NAMETOOLONG);
        }
        let mut bytes = vec![0; self.input.len()];
        self.input.read(&mut bytes);
        let strings = bytes.split_inclusive(|&byte| byte == 0).take(N);
        let strings = strings.flat_map(CStr::from_bytes_with_nul).map(CString::from);
        strings.collect::<Vec<_>>().try_into().map_err(|_| Errno::INVAL)
    }

    /// Takes a name in the directory that the request is addressed to.
    fn place(&mut self) -> Result<Place> {
        let [name] = self.strings()?;
        place(self.header.node, &name)
    }

    fn reply<T: IntoBytes + Immutable + ?Sized>(&mut self, value: &T) -> Result<usize> {
        if size_of_val(value) > self.output.len() {
            return Err(Errno::RANGE);
        }
        Ok(self.output.write(value.as_bytes()))
    }
}

fn place(parent: NodeId, name: &CStr) -> Result<Place> {
    Ok(Place { parent, name: Name::new(name)? })
}

/// Without the write-back cache, every `write` would sleep. `perf record` would then never end: it
/// records its own context switches, and goes on until it finds nothing more to write.
fn negotiate(guest: InitIn, access: Access) -> Result<InitOut> {
    if guest.major != MAJOR || guest.minor < MINOR {
        return Err(Errno::PROTO);
    }
    let wanted = InitFlags::new()
        .with_async_read(true)
        .with_big_writes(true)
        .with_max_pages(true)
        .with_auto_invalidate_data(true)
        .with_readdirplus(true)
        .with_readdirplus_auto(true)
        .with_parallel_directory_operations(true)
        .with_writeback_cache(access == Access::ReadWrite)
        .with_atomic_truncate(access == Access::ReadWrite)
        .with_cache_symlinks(access == Access::ReadOnly);
    Ok(InitOut {
        major: MAJOR,
        minor: MINOR,
        max_readahead: guest.max_readahead,
        flags: guest.flags & wanted.into_bits(),
        max_write: MAX_TRANSFER,
        max_pages: MAX_PAGES,
        time_granularity: 1,
        ..InitOut::default()
    })
}

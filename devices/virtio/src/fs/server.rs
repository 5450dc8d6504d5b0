//! Takes FUSE requests apart, and puts the replies together.

use std::ffi::{CStr, CString};

use fuse::opcode::*;
use fuse::*;
use rustix::fs::AtFlags;
use rustix::io::{Errno, Result};
use vm_memory::bitmap::BitmapSlice;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::agent::Agent;
use super::changes::Maker;
use super::host::Name;
use super::listing::Detail;
use super::locks::Request;
use super::nodes::{NodeId, Place};
use super::share::{Caching, Share};
use super::waiting::{Job, Later, Waiting};
use super::xattr;
use crate::buffers::Buffers;

/// The most that Linux will put in one request.
const MAX_PAGES: u16 = 256;
const MAX_TRANSFER: u32 = MAX_PAGES as u32 * 4096;

/// Arguments other than data are at most a name and a path.
const MAX_ARGUMENTS: usize = 8192;

pub enum Served {
    /// With a reply of this length.
    Now(usize),
    Later(Later),
}

pub fn serve<B: BitmapSlice>(
    share: &mut Share,
    waiting: &mut Waiting,
    mut request: Buffers<'_, B>,
    mut reply: Buffers<'_, B>,
) -> Served {
    let Some(header) = request.read_value::<InHeader>() else { return Served::Now(0) };
    let mut reply_header = reply.split_off_front(size_of::<OutHeader>());
    let served = match (header.len as usize).checked_sub(size_of::<InHeader>()) {
        Some(len) if len <= request.len() => {
            Call { header, input: request.split_off_front(len), output: reply }
                .start(share, waiting)
        }
        _ => Err(Errno::INVAL),
    };
    let outcome = match served {
        Ok(Served::Now(len)) => Ok(len),
        Ok(later) => return later,
        Err(error) => Err(error),
    };
    let len = outcome.unwrap_or(0);
    let out = OutHeader {
        len: (size_of::<OutHeader>() + len) as u32,
        error: outcome.map_or_else(|error| -error.raw_os_error(), |_| 0),
        unique: header.unique,
    };
    // Requests that take no reply, such as FORGET, come with no room for one.
    Served::Now(reply_header.write(out.as_bytes()) + len)
}

struct Call<'i, 'o, B> {
    header: InHeader,
    input: Buffers<'i, B>,
    output: Buffers<'o, B>,
}

impl<B: BitmapSlice> Call<'_, '_, B> {
    /// Takes the requests that may have to wait.
    fn start(mut self, share: &mut Share, waiting: &mut Waiting) -> Result<Served> {
        let InHeader { node, opcode, unique, thread, .. } = self.header;
        let job = match opcode {
            SETLK | SETLKW => Job::Lock {
                request: Request::new(node, self.argument()?)?,
                may_block: opcode == SETLKW,
            },
            FLUSH if share.caching == Caching::CloseToOpen => {
                Job::Flush { node, owner: self.argument::<FlushIn>()?.lock_owner }
            }
            RELEASE => Job::Release { node, handle: self.argument::<u64>()?.into() },
            IOCTL if waiting.agent.is_some() => {
                if self.argument::<IoctlIn>()?.command != agent::NEXT_TASK {
                    return Err(Errno::NOTTY);
                }
                let message: agent::Message = self.argument()?;
                if message.kind != agent::answer::FINISHED {
                    return waiting.hear_agent(message, unique, thread).map(Served::Later);
                }
                share.writes.note_all_written();
                return self.reply(&IoctlOut::default()).map(Served::Now);
            }
            _ => return self.run_with_agent(share, waiting.agent.as_mut()).map(Served::Now),
        };
        Ok(waiting.start(share, job, unique, thread)?.map_or(Served::Now(0), Served::Later))
    }

    /// Takes the requests that come from the agent, or give it work.
    fn run_with_agent(mut self, share: &mut Share, agent: Option<&mut Agent>) -> Result<usize> {
        let InHeader { node, opcode, thread, .. } = self.header;
        let Some(agent) = agent else { return self.run(share) };
        match (opcode, agent.is_updating(node, thread)) {
            // Without `keep_cache`, Linux drops the file's pages.
            (OPEN, true) => self.reply(&OpenOut::default()),
            (SETATTR, true) => {
                let new = self.argument()?;
                self.reply(&share.update_view(node, new)?)
            }
            // A reader, such as `tail -f`, asks once a second.
            (GETATTR, false) => {
                let is_read =
                    share.descriptors.is_open(node) && !share.descriptors.has_writer(node);
                if is_read && share.has_changed(node) {
                    agent.want_update(node);
                }
                self.run(share)
            }
            _ => self.run(share),
        }
    }

    /// Returns the length of the output.
    fn run(mut self, share: &mut Share) -> Result<usize> {
        let InHeader { node, opcode, thread, .. } = self.header;
        match opcode {
            INIT => {
                share.unmount();
                let terms = negotiate(self.argument()?, share.caching)?;
                self.reply(&terms)
            }
            DESTROY => {
                share.unmount();
                Ok(0)
            }
            LOOKUP => {
                let Place { parent, name } = self.place()?;
                let entry = share.lookup_or_absence(parent, name);
                if !entry.is_ok_and(|entry| entry.node != 0) {
                    share.retries.end(thread);
                }
                self.reply(&entry?)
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
                let args = self.argument()?;
                self.reply(&share.open(node, args, thread)?)
            }
            OPENDIR => self.reply(&share.open_directory(node)?),
            GETLK => {
                let request = Request::new(node, self.argument()?)?;
                self.reply(&share.find_lock(request)?)
            }
            GETXATTR => {
                let (XattrSize { size, .. }, [name]) = (self.argument()?, self.strings()?);
                self.reply_or_size(size, &share.attribute(node, &name)?)
            }
            LISTXATTR => {
                let XattrSize { size, .. } = self.argument()?;
                self.reply_or_size(size, &share.attribute_names(node)?)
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
            // After ENOSYS, Linux's `sync` would no longer wait for the writes that it has begun.
            SYNCFS => Ok(0),
            // Directories have no handles, and Linux sends no interrupts over virtio.
            RELEASEDIR | INTERRUPT => Ok(0),
            IOCTL => Err(Errno::NOTTY),
            SETATTR | CREATE | MKDIR | MKNOD | SYMLINK | LINK | UNLINK | RMDIR | RENAME
            | RENAME2 | WRITE | FALLOCATE | TMPFILE | SETXATTR | REMOVEXATTR => {
                share.require_writable(node)?;
                self.change(share)
            }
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
            TMPFILE => {
                let args = self.argument()?;
                self.reply(&share.create_unnamed(node, args, maker)?)
            }
            SETXATTR => {
                let SetxattrIn { size, flags } = self.argument()?;
                let (size, len) = (size as usize, self.input.len());
                let name_len = len.checked_sub(size).filter(|_| size <= xattr::MAX_SIZE);
                let name = self.input.split_off_front(name_len.ok_or(Errno::INVAL)?);
                let mut value = vec![0; size];
                std::mem::replace(&mut self.input, name).read(&mut value);
                let [name] = self.strings()?;
                share.set_attribute(node, &name, &value, flags).map(|()| 0)
            }
            REMOVEXATTR => {
                let [name] = self.strings()?;
                share.remove_attribute(node, &name).map(|()| 0)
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
                let args = self.transfer()?;
                let data = self.input.split_off_front(args.size as usize);
                self.reply(&share.write(node, args, data)?)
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

    /// A guest that offers no room wants to know how much it takes.
    fn reply_or_size(&mut self, room: u32, bytes: &[u8]) -> Result<usize> {
        match room {
            0 => self.reply(&XattrSize { size: bytes.len() as u32, unused: 0 }),
            _ if bytes.len() > room as usize => Err(Errno::RANGE),
            _ => self.reply(bytes),
        }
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
fn negotiate(guest: InitIn, caching: Caching) -> Result<InitOut> {
    if guest.major != MAJOR || guest.minor < MINOR {
        return Err(Errno::PROTO);
    }
    let has_opens = caching == Caching::CloseToOpen;
    let wanted = InitFlags::new()
        .with_async_read(true)
        .with_big_writes(true)
        .with_max_pages(true)
        .with_auto_invalidate_data(true)
        .with_readdirplus(true)
        .with_readdirplus_auto(true)
        .with_parallel_directory_operations(true)
        .with_directory_ioctls(true)
        // Otherwise Linux would ask for `security.capability` at each write.
        .with_server_clears_set_id(true)
        .with_writeback_cache(has_opens)
        .with_atomic_truncate(has_opens)
        .with_posix_locks(has_opens)
        .with_flock_locks(has_opens)
        .with_cache_symlinks(!has_opens);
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

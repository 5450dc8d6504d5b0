//! Decodes FUSE requests, dispatches them, and encodes the replies.

use std::ffi::{CStr, CString};

use fuse::opcode::*;
use fuse::*;
use rustix::fs::AtFlags;
use rustix::io::{Errno, Result};
use vm_memory::bitmap::BitmapSlice;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::cache::agent::Agent;
use super::host::Name;
use super::inode::store::{Dentry, NodeId};
use super::lock::wait_queue::{LockOperation, Pending, WaitQueue};
use super::lock::{LockFamily, LockRequest};
use super::passthrough::namei::Credentials;
use super::passthrough::readdir::ReaddirKind;
use super::passthrough::xattr;
use super::passthrough::{CachePolicy, PassthroughFs};
use crate::iovec::IoVec;

/// The most pages that Linux puts in one request.
const MAX_PAGES: u16 = 256;
const MAX_TRANSFER: u32 = MAX_PAGES as u32 * 4096;

/// The strings in a request are at most a name and a path.
const MAX_ARGUMENTS: usize = 8192;

pub enum Reply {
    /// The request is complete, with a reply of this length.
    Done(usize),
    /// The request goes on the wait queue.
    Pending(Pending),
}

/// Handles one request.
pub fn handle_request<B: BitmapSlice>(
    share: &mut PassthroughFs,
    wait_queue: &mut WaitQueue,
    mut request: IoVec<'_, B>,
    mut reply: IoVec<'_, B>,
) -> Reply {
    let Some(header) = request.read_obj::<InHeader>() else { return Reply::Done(0) };
    let mut reply_header = reply.split_off_front(size_of::<OutHeader>());
    let dispatched =
        FuseRequest::new(header, request, reply).and_then(|it| it.dispatch(share, wait_queue));
    let outcome = match dispatched {
        Ok(Reply::Done(len)) => Ok(len),
        Ok(pending) => return pending,
        Err(error) => Err(error),
    };
    let len = outcome.unwrap_or(0);
    let out = OutHeader::new(header.unique, outcome.err().map_or(0, Errno::raw_os_error), len);
    // Requests without a reply, such as FORGET, have no writable buffer, so this writes nothing.
    Reply::Done(reply_header.write(out.as_bytes()) + len)
}

/// Handles a request if that changes nothing and needs no call to the host, and returns the length of
/// its reply. Linux asks for `security.capability` at each `exec`, and flushes at each `close`.
pub fn handle_without_host<B: BitmapSlice>(
    share: &PassthroughFs,
    mut request: IoVec<'_, B>,
    mut reply: IoVec<'_, B>,
) -> Option<usize> {
    let header = request.read_obj::<InHeader>()?;
    let mut request = FuseRequest::new(header, request, IoVec::new()).ok()?;
    let errno = match header.opcode {
        GETXATTR => {
            let (XattrSize { .. }, [name]) = (request.argument().ok()?, request.strings().ok()?);
            xattr::require_user_xattr(&name).err()?.raw_os_error()
        }
        FLUSH if share.cache_policy == CachePolicy::CloseToOpen => {
            let owner = request.argument::<FlushIn>().ok()?.lock_owner;
            let unlock = LockRequest::unlock(header.nodeid, LockFamily::Fcntl, owner);
            let is_written = share.inodes.get(header.nodeid).ok()?.cached.is_written;
            (!is_written && !share.is_locked(unlock)).then_some(0)?
        }
        _ => return None,
    };
    Some(reply.write(OutHeader::new(header.unique, errno, 0).as_bytes()))
}

/// A request in progress: its header, its remaining arguments, and the buffer for the reply's
/// payload.
struct FuseRequest<'i, 'o, B> {
    header: InHeader,
    input: IoVec<'i, B>,
    output: IoVec<'o, B>,
}

impl<'i, 'o, B: BitmapSlice> FuseRequest<'i, 'o, B> {
    /// `rest` is what follows the header.
    fn new(header: InHeader, mut rest: IoVec<'i, B>, output: IoVec<'o, B>) -> Result<Self> {
        match (header.len as usize).checked_sub(size_of::<InHeader>()) {
            Some(len) if len <= rest.len() => {
                Ok(Self { header, input: rest.split_off_front(len), output })
            }
            _ => Err(Errno::INVAL),
        }
    }

    /// Handles the requests that may have to wait, and passes the others on.
    fn dispatch(mut self, share: &mut PassthroughFs, wait_queue: &mut WaitQueue) -> Result<Reply> {
        let InHeader { nodeid, opcode, unique, pid, .. } = self.header;
        let operation = match opcode {
            SETLK | SETLKW => LockOperation::Lock {
                request: LockRequest::new(nodeid, self.argument()?)?,
                may_block: opcode == SETLKW,
            },
            FLUSH if share.cache_policy == CachePolicy::CloseToOpen => {
                LockOperation::Flush { nodeid, owner: self.argument::<FlushIn>()?.lock_owner }
            }
            RELEASE => LockOperation::Release { nodeid, fh: self.argument::<u64>()?.into() },
            IOCTL if wait_queue.agent.is_some() => {
                if self.argument::<IoctlIn>()?.cmd != agent::NEXT_TASK {
                    return Err(Errno::NOTTY);
                }
                let message: agent::Message = self.argument()?;
                if message.kind != agent::answer::FINISHED {
                    return wait_queue.handle_agent_ioctl(message, unique, pid).map(Reply::Pending);
                }
                share.writes.record_all_written();
                return self.reply(&IoctlOut::default()).map(Reply::Done);
            }
            _ => return self.dispatch_agent(share, wait_queue.agent.as_mut()).map(Reply::Done),
        };
        Ok(wait_queue.submit(share, operation, unique, pid)?.map_or(Reply::Done(0), Reply::Pending))
    }

    /// Handles the requests that come from the agent or create work for it, and passes the others
    /// on.
    fn dispatch_agent(
        mut self,
        share: &mut PassthroughFs,
        agent: Option<&mut Agent>,
    ) -> Result<usize> {
        let InHeader { nodeid, opcode, pid, .. } = self.header;
        let Some(agent) = agent else { return self.dispatch_immediate(share) };
        match (opcode, agent.is_refreshing(nodeid, pid)) {
            // Without `keep_cache`, Linux drops the file's pages.
            (OPEN, true) => self.reply(&OpenOut::default()),
            (SETATTR, true) => {
                let new = self.argument()?;
                self.reply(&share.agent_setattr(nodeid, new)?)
            }
            // A reader such as `tail -f` sends this once a second. Refresh its file if that has
            // changed.
            (GETATTR, false) => {
                let is_read = share.fds.is_open(nodeid) && !share.fds.has_writer(nodeid);
                if is_read && share.has_changed(nodeid) {
                    agent.request_refresh(nodeid);
                }
                self.dispatch_immediate(share)
            }
            _ => self.dispatch_immediate(share),
        }
    }

    /// Handles all other requests. Returns the length of the reply's payload.
    fn dispatch_immediate(mut self, share: &mut PassthroughFs) -> Result<usize> {
        let InHeader { nodeid, opcode, pid, .. } = self.header;
        match opcode {
            INIT => {
                share.unmount();
                let out = negotiate(self.argument()?, share.cache_policy)?;
                self.reply(&out)
            }
            DESTROY => {
                share.unmount();
                Ok(0)
            }
            LOOKUP => {
                let Dentry { parent, name } = self.dentry()?;
                let entry = share.lookup_or_negative(parent, name);
                if !entry.is_ok_and(|entry| entry.nodeid != 0) {
                    share.estale_retries.end(pid);
                }
                self.reply(&entry?)
            }
            FORGET => {
                share.forget(nodeid, self.argument()?);
                Ok(0)
            }
            BATCH_FORGET => {
                for _ in 0..self.argument::<BatchForgetIn>()?.count.min(MAX_TRANSFER) {
                    let ForgetOne { nodeid, nlookup } = self.argument()?;
                    share.forget(nodeid, nlookup);
                }
                Ok(0)
            }
            GETATTR => self.reply(&share.getattr(nodeid)?),
            READLINK => self.reply(&share.readlink(nodeid)?[..]),
            STATFS => self.reply(&share.statfs(nodeid)?),
            OPEN => {
                let args = self.argument()?;
                self.reply(&share.open(nodeid, args, pid)?)
            }
            OPENDIR => self.reply(&share.opendir(nodeid)?),
            GETLK => {
                let request = LockRequest::new(nodeid, self.argument()?)?;
                self.reply(&share.find_lock(request)?)
            }
            GETXATTR => {
                let (XattrSize { size, .. }, [name]) = (self.argument()?, self.strings()?);
                self.reply_or_size(size, &share.getxattr(nodeid, &name)?)
            }
            LISTXATTR => {
                let XattrSize { size, .. } = self.argument()?;
                self.reply_or_size(size, &share.listxattr(nodeid)?)
            }
            READ => {
                let ReadWriteIn { offset, size, .. } = self.read_write_in()?;
                share.read(nodeid, offset, self.output.split_off_front(size as usize))
            }
            READDIR | READDIRPLUS => {
                let ReadWriteIn { offset, size, .. } = self.read_write_in()?;
                let max_size = self.output.len().min(size as usize);
                let readdir_kind =
                    if opcode == READDIR { ReaddirKind::Plain } else { ReaddirKind::Plus };
                self.reply(&share.readdir(nodeid, offset, max_size, readdir_kind)?[..])
            }
            LSEEK => {
                let args = self.argument()?;
                self.reply(&share.lseek(nodeid, args)?)
            }
            FSYNC | FSYNCDIR => share.fsync(nodeid, self.argument::<FsyncIn>()?.flags).map(|()| 0),
            // ENOSYS would make Linux's `sync` stop waiting for the writeback that it has started.
            SYNCFS => Ok(0),
            // Directories have no handles, and Linux sends no interrupts over virtio.
            RELEASEDIR | INTERRUPT => Ok(0),
            IOCTL => Err(Errno::NOTTY),
            SETATTR | CREATE | MKDIR | MKNOD | SYMLINK | LINK | UNLINK | RMDIR | RENAME
            | RENAME2 | WRITE | FALLOCATE | TMPFILE | SETXATTR | REMOVEXATTR => {
                share.require_writable(nodeid)?;
                self.dispatch_mutating(share)
            }
            // Linux falls back to its own handling, and does not send the opcode again.
            _ => Err(Errno::NOSYS),
        }
    }

    /// Handles the requests that modify the file system. The target is known to be writable.
    fn dispatch_mutating(mut self, share: &mut PassthroughFs) -> Result<usize> {
        let InHeader { nodeid, opcode, uid, gid, .. } = self.header;
        let creds = Credentials { uid, gid };
        match opcode {
            SETATTR => {
                let new = self.argument()?;
                self.reply(&share.setattr(nodeid, new)?)
            }
            CREATE => {
                let (args, dentry) = (self.argument()?, self.dentry()?);
                self.reply(&share.create(dentry, args, creds)?)
            }
            TMPFILE => {
                let args = self.argument()?;
                self.reply(&share.tmpfile(nodeid, args, creds)?)
            }
            SETXATTR => {
                let SetxattrIn { size, flags } = self.argument()?;
                let (size, len) = (size as usize, self.input.len());
                let name_len = len.checked_sub(size).filter(|_| size <= xattr::MAX_SIZE);
                let name = self.input.split_off_front(name_len.ok_or(Errno::INVAL)?);
                let mut value = vec![0; size];
                std::mem::replace(&mut self.input, name).read(&mut value);
                let [name] = self.strings()?;
                share.setxattr(nodeid, &name, &value, flags).map(|()| 0)
            }
            REMOVEXATTR => {
                let [name] = self.strings()?;
                share.removexattr(nodeid, &name).map(|()| 0)
            }
            MKDIR => {
                let (MkdirIn { mode, .. }, dentry) = (self.argument()?, self.dentry()?);
                self.reply(&share.mkdir(dentry, mode, creds)?)
            }
            MKNOD => {
                let (MknodIn { mode, .. }, dentry) = (self.argument()?, self.dentry()?);
                self.reply(&share.mknod(dentry, mode, creds)?)
            }
            SYMLINK => {
                let [name, target] = self.strings()?;
                self.reply(&share.symlink(dentry(nodeid, &name)?, &target, creds)?)
            }
            LINK => {
                let (file, dentry) = (self.argument()?, self.dentry()?);
                self.reply(&share.link(file, dentry)?)
            }
            UNLINK => share.remove(self.dentry()?, AtFlags::empty()).map(|()| 0),
            RMDIR => share.remove(self.dentry()?, AtFlags::REMOVEDIR).map(|()| 0),
            RENAME | RENAME2 => {
                let Rename2In { newdir, flags, .. } = match opcode {
                    RENAME => Rename2In { newdir: self.argument()?, ..Rename2In::default() },
                    _ => self.argument()?,
                };
                let [from, to] = self.strings()?;
                share.rename(dentry(nodeid, &from)?, dentry(newdir, &to)?, flags).map(|()| 0)
            }
            WRITE => {
                let args = self.read_write_in()?;
                let data = self.input.split_off_front(args.size as usize);
                self.reply(&share.write(nodeid, args, data)?)
            }
            FALLOCATE => share.fallocate(nodeid, self.argument()?).map(|()| 0),
            _ => Err(Errno::NOSYS),
        }
    }

    fn argument<T: FromBytes + IntoBytes>(&mut self) -> Result<T> {
        self.input.read_obj().ok_or(Errno::INVAL)
    }

    fn read_write_in(&mut self) -> Result<ReadWriteIn> {
        Some(self.argument::<ReadWriteIn>()?)
            .filter(|it| it.size <= MAX_TRANSFER)
            .ok_or(Errno::INVAL)
    }

    /// Reads the null-terminated strings at the end of a request.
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

    /// Reads a name in the request's directory.
    fn dentry(&mut self) -> Result<Dentry> {
        let [name] = self.strings()?;
        dentry(self.header.nodeid, &name)
    }

    /// Replies to GETXATTR or LISTXATTR. A buffer size of 0 asks only for the size needed.
    fn reply_or_size(&mut self, max_size: u32, bytes: &[u8]) -> Result<usize> {
        match max_size {
            0 => self.reply(&XattrSize { size: bytes.len() as u32, unused: 0 }),
            _ if bytes.len() > max_size as usize => Err(Errno::RANGE),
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

fn dentry(parent: NodeId, name: &CStr) -> Result<Dentry> {
    Ok(Dentry { parent, name: Name::new(name)? })
}

/// Replies to INIT.
///
/// Writable shares need the writeback cache. Without it every `write` sleeps, and `perf record`
/// never ends: it records its own context switches, and runs until it has nothing left to write.
fn negotiate(guest: InitIn, cache_policy: CachePolicy) -> Result<InitOut> {
    if guest.major != MAJOR || guest.minor < MINOR {
        return Err(Errno::PROTO);
    }
    let is_close_to_open = cache_policy == CachePolicy::CloseToOpen;
    let wanted = InitFlags::new()
        .with_async_read(true)
        .with_big_writes(true)
        .with_max_pages(true)
        .with_auto_inval_data(true)
        .with_readdirplus(true)
        .with_readdirplus_auto(true)
        .with_parallel_dirops(true)
        .with_has_ioctl_dir(true)
        // Otherwise Linux would ask for `security.capability` at each write, not only after a GETATTR.
        .with_handle_killpriv_v2(true)
        .with_writeback_cache(is_close_to_open)
        .with_atomic_o_trunc(is_close_to_open)
        .with_posix_locks(is_close_to_open)
        .with_flock_locks(is_close_to_open)
        .with_cache_symlinks(true);
    Ok(InitOut {
        major: MAJOR,
        minor: MINOR,
        max_readahead: guest.max_readahead,
        flags: guest.flags & wanted.into_bits(),
        max_write: MAX_TRANSFER,
        max_pages: MAX_PAGES,
        time_gran: 1,
        ..InitOut::default()
    })
}

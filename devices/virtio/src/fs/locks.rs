//! The guest's locks. They are settled among its owners here, and the host holds their union, through
//! one open file description for each file. Nothing here waits.

use std::collections::HashMap;
use std::sync::Arc;

use fuse::{FileLock, LockIn};
use rustix::fs::{self, FileType, FlockOperation, OFlags};
use rustix::io::{Errno, Result};

use super::descriptors::Descriptor;
use super::host::{Identity, Permit};
use super::nodes::NodeId;
use super::ranges::{Kind, Lock, Ranges, Span};
use super::share::Share;
use super::system;

/// Bounds our memory and the host kernel's, and the time that one request takes.
const MAX_RANGES: usize = 4096;

/// How the names end of files that SQLite and LMDB map, to share memory with all who hold a lock on
/// them. Host and guest share no memory, so one side at a time has such a file.
const SHARED_MEMORY: [&str; 3] = ["-shm", "lock.mdb", ".mdb-lock"];

/// Locks of one family do not affect those of the other.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Family {
    Flock,
    /// POSIX and OFD locks.
    Fcntl,
}

/// A request about a lock. One that has no kind unlocks.
#[derive(Clone, Copy)]
pub struct Request {
    pub node: NodeId,
    pub family: Family,
    pub owner: u64,
    pub kind: Option<Kind>,
    pub span: Span,
    handle: u64,
    pid: u32,
}

impl Request {
    pub fn new(node: NodeId, args: LockIn) -> Result<Self> {
        let LockIn { handle, owner, lock, .. } = args;
        let (family, span) = match args.flags & fuse::LOCK_IS_FLOCK {
            0 => (Family::Fcntl, Span::new(lock.start, lock.end)?),
            _ => (Family::Flock, Span::WHOLE),
        };
        let kind = Kind::from_raw(lock.kind)?;
        Ok(Self { node, family, owner, kind, span, handle, pid: lock.pid })
    }

    /// Gives up all that the owner has of a file.
    pub fn unlock(node: NodeId, family: Family, owner: u64) -> Self {
        Self { node, family, owner, kind: None, span: Span::WHOLE, handle: 0, pid: 0 }
    }
}

struct LockedFile {
    descriptor: Descriptor,
    family: Family,
    /// Any lock of the guest's is one on all of the file, and exclusive, to the host.
    is_shared_memory: bool,
    ranges: Ranges,
    _permit: Permit,
}

impl LockedFile {
    /// Says whether the host's side may have had the file until now.
    fn lock(&mut self, new: Lock) -> Result<bool> {
        if self.family == Family::Flock {
            // As in Linux, a conversion that fails has given up the old lock.
            let is_alone = self.ranges.all().iter().all(|held| held.owner == new.owner);
            self.ranges.remove(new.owner, new.span);
            if is_alone {
                fs::flock(&self.descriptor, flock_operation(new.kind))?;
            }
        }
        if self.ranges.conflict(new.owner, new.kind, new.span).is_some() {
            return Err(Errno::AGAIN);
        }
        let is_first = self.ranges.all().is_empty();
        match self.family {
            Family::Flock => {}
            _ if !self.is_shared_memory => {
                system::set_lock(&self.descriptor, Some(new.kind), new.span)?
            }
            _ if is_first => {
                system::set_lock(&self.descriptor, Some(Kind::Exclusive), Span::WHOLE)?
            }
            _ => {}
        }
        self.ranges.insert(new);
        Ok(is_first || !self.is_shared_memory)
    }

    fn unlock(&mut self, owner: u64, span: Span) -> Result<()> {
        self.ranges.remove(owner, span);
        let is_free = self.ranges.all().is_empty();
        let unlock = |span| system::set_lock(&self.descriptor, None, span);
        match self.family {
            Family::Flock if is_free => fs::flock(&self.descriptor, FlockOperation::Unlock),
            Family::Fcntl if is_free => unlock(Span::WHOLE),
            Family::Fcntl if !self.is_shared_memory => {
                self.ranges.gaps(span).into_iter().try_for_each(unlock)
            }
            _ => Ok(()),
        }
    }
}

fn flock_operation(kind: Kind) -> FlockOperation {
    match kind {
        Kind::Shared => FlockOperation::NonBlockingLockShared,
        Kind::Exclusive => FlockOperation::NonBlockingLockExclusive,
    }
}

/// A file is one here, however many nodes it has been.
#[derive(Default)]
pub struct Locks {
    files: HashMap<(Identity, Family), LockedFile>,
    ranges: usize,
}

impl Share {
    /// Fails with EAGAIN if another's lock is in the way. Says whether the host's side may have changed
    /// files under a lock of its own until now.
    pub fn set_lock(&mut self, request: Request) -> Result<bool> {
        let Request { node, family, owner, kind, span, handle, pid } = request;
        let key = (self.nodes.get(node)?.identity, family);
        let mut file = match self.locks.files.remove(&key) {
            Some(file) => file,
            None if kind.is_none() => return Ok(false),
            None => self.open_for_locks(node, family)?,
        };
        let others = self.locks.ranges - file.ranges.all().len();
        // Unlocking the middle of a range makes two.
        let splits = |held: &Lock| {
            held.owner == owner && held.span.start < span.start && span.end < held.span.end
        };
        let is_full = self.locks.ranges >= MAX_RANGES;
        let outcome = match kind {
            _ if is_full && (kind.is_some() || file.ranges.all().iter().any(splits)) => {
                Err(Errno::NOLCK)
            }
            Some(kind) => file.lock(Lock { owner, handle, pid, kind, span }),
            None => file.unlock(owner, span).map(|()| false),
        };
        self.locks.ranges = others + file.ranges.all().len();
        if family == Family::Fcntl && file.ranges.all().iter().all(|it| it.kind == Kind::Shared) {
            self.shared_pages.remove(node);
        }
        if !file.ranges.all().is_empty() {
            self.locks.files.insert(key, file);
        }
        outcome
    }

    /// A lock that is in the way of `request`. The host's have no process that the guest could name.
    pub fn find_lock(&mut self, request: Request) -> Result<FileLock> {
        let kind = request.kind.ok_or(Errno::INVAL)?;
        let found = match self.rival(request) {
            Some(held) => Some((held.kind, held.span, held.pid)),
            None => {
                let (descriptor, is_shared_memory) = match self.locked_file(request) {
                    Some(file) => (file.descriptor.clone(), file.is_shared_memory),
                    None => {
                        (self.reader_or_writer(request.node)?, self.is_shared_memory(request.node))
                    }
                };
                let found = match is_shared_memory {
                    true => system::find_lock(descriptor, Kind::Exclusive, Span::WHOLE)?
                        .map(|_| (Kind::Exclusive, Span::WHOLE)),
                    false => system::find_lock(descriptor, kind, request.span)?,
                };
                found.map(|(kind, span)| (kind, span, 0))
            }
        };
        let (span, pid) = found.map_or((request.span, 0), |(_, span, pid)| (span, pid));
        let kind = Kind::to_raw(found.map(|found| found.0));
        Ok(FileLock { start: span.start, end: span.end - 1, kind, pid })
    }

    /// A lock of the guest's own that is in the way of `request`.
    pub fn rival(&self, request: Request) -> Option<Lock> {
        self.locked_file(request)?.ranges.conflict(request.owner, request.kind?, request.span)
    }

    /// Whether `request` lets the host's side at something that the guest has had to itself.
    pub fn ends_exclusion(&self, request: Request) -> bool {
        let Request { owner, kind, span, .. } = request;
        self.locked_file(request).is_some_and(|file| match file.is_shared_memory {
            true => {
                let goes = |held: &Lock| {
                    held.owner == owner
                        && span.start <= held.span.start
                        && held.span.end <= span.end
                };
                kind.is_none() && file.ranges.all().iter().all(goes)
            }
            false => kind != Some(Kind::Exclusive) && file.ranges.is_exclusive(owner, span),
        })
    }

    /// What it takes to give up the locks that were taken through `handle`.
    pub fn unlocks_of(&self, node: NodeId, handle: u64) -> Vec<Request> {
        let mut requests: Vec<Request> = Vec::new();
        for family in [Family::Flock, Family::Fcntl] {
            let file = self.locked_file(Request::unlock(node, family, 0));
            for held in file.iter().flat_map(|file| file.ranges.all()) {
                let is_listed = |it: &Request| (it.family, it.owner) == (family, held.owner);
                if held.handle == handle && !requests.iter().any(is_listed) {
                    requests.push(Request::unlock(node, family, held.owner));
                }
            }
        }
        requests
    }

    /// Whether the guest has any lock that `request` could affect.
    pub fn is_locked(&self, request: Request) -> bool {
        self.locked_file(request).is_some()
    }

    fn locked_file(&self, request: Request) -> Option<&LockedFile> {
        self.locks.files.get(&(self.nodes.get(request.node).ok()?.identity, request.family))
    }

    fn is_shared_memory(&self, node: NodeId) -> bool {
        let node = self.nodes.get(node).ok().filter(|node| node.is_writable);
        let name = node.and_then(|node| node.place.as_ref()).map(|place| place.name.as_c_str());
        name.is_some_and(|name| {
            SHARED_MEMORY.iter().any(|end| name.to_bytes().ends_with(end.as_bytes()))
        })
    }

    fn open_for_locks(&mut self, node: NodeId, family: Family) -> Result<LockedFile> {
        if self.kind(node)? != FileType::RegularFile || !self.descriptors.is_open(node) {
            return Err(Errno::BADF);
        }
        let _permit = Permit::take().map_err(|_| Errno::NOLCK)?;
        // A writer may come later, and its lock must join those that are there by then.
        let needs_writer = family == Family::Fcntl
            && self.nodes.get(node)?.is_writable
            && !self.descriptors.has_writer(node);
        let writer = needs_writer.then(|| self.reopen(node, OFlags::RDWR).ok()).flatten();
        let descriptor =
            writer.map_or_else(|| self.reader_or_writer(node), |it| Ok(Arc::new(it)))?;
        let is_shared_memory = family == Family::Fcntl && self.is_shared_memory(node);
        Ok(LockedFile { descriptor, family, is_shared_memory, ranges: Ranges::default(), _permit })
    }
}

//! virtio-fs (virtio 1.2, 5.11): a FUSE server for a host directory.
//!
//! | Module | Job |
//! |---|---|
//! | [`server`] | decodes FUSE requests and encodes replies |
//! | [`passthrough`] | carries the operations out on the host's files |
//! | [`inode`] | the files that the guest has looked up, their descriptors and their IDs |
//! | [`cache`] | keeps the guest's caches coherent with the host |
//! | [`lock`] | `flock`, POSIX and OFD locks, shared with the host's processes |
//! | [`saved`] | a share in a snapshot |
//! | [`host`] | system calls that cannot leave the share |

mod cache;
mod host;
mod inode;
pub(crate) mod lock;
mod passthrough;
mod saved;
mod server;

use std::ffi::CString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{MemfdFlags, Mode, OFlags};
use virtio_bindings::virtio_ids::VIRTIO_ID_FS;
use vm_memory::GuestMemory;

use self::cache::agent::Agent;
pub use self::cache::writeback::WritebackStatus;
use self::host::{FileId, Name, PseudoFilesystems};
use self::inode::id_map::IdMap;
use self::inode::mounts::PinnedFile;
use self::lock::wait_queue::WaitQueue;
use self::passthrough::{CachePolicy, PassthroughFs};
pub(crate) use self::saved::SavedShare;
use self::server::Reply;
use crate::device::{DeviceInfo, VirtioDevice};
use crate::pci::class;
use crate::queue::{Queue, QueueError, Request};
use crate::saved::SavedDevice;
use crate::{Access, Error, is_printable};

const TAG_SIZE: usize = 36;

/// The high-priority queue, which carries FORGET, and one request queue. Linux limits a request to
/// fewer pages than the request queue has entries, so 256 pages need more than 256 entries.
const QUEUE_SIZES: [u16; 2] = [128, 512];

/// A host directory that the guest mounts with `mount -t virtiofs TAG DIRECTORY`.
///
/// The guest has this process's permissions, and sees its user and group as 0. Mounts beneath the
/// directory are shared too, except that pseudo file systems such as `/proc` appear empty.
pub struct FileSystem {
    tag: String,
    share: PassthroughFs,
    wait_queue: WaitQueue,
}

impl FileSystem {
    /// Shares `directory` under `tag`.
    pub fn new(tag: &str, directory: &Path, access: Access) -> Result<Self, Error> {
        if access == Access::ReadOnly {
            return Self::with_policy(tag, directory, CachePolicy::Always);
        }
        let mut file_system = Self::with_policy(tag, directory, CachePolicy::CloseToOpen)?;
        file_system.allow_writes(directory)?;
        Ok(file_system)
    }

    /// Shares `directory` with a guest whose init runs [an agent](fuse::agent) for it. Opens and
    /// locks go to the host. Nothing is writable until [`Self::allow_writes`] is called.
    pub fn with_agent(tag: &str, directory: &Path) -> Result<Self, Error> {
        let mut file_system = Self::with_policy(tag, directory, CachePolicy::CloseToOpen)?;
        file_system.wait_queue.agent = Some(Agent::default());
        Ok(file_system)
    }

    /// Makes the subtree at `directory` writable. Files on the same device as the first such
    /// subtree keep their host inode numbers.
    pub fn allow_writes(&mut self, directory: &Path) -> Result<(), Error> {
        assert!(
            self.share.cache_policy == CachePolicy::CloseToOpen,
            "only a close-to-open share can be writable"
        );
        let pinned = self.share.pin_directory(directory).map_err(cannot_share(directory))?;
        if !self.share.mounts.has_writable() {
            self.share.id_map = IdMap::new(pinned.file_id.device);
        }
        self.share.mounts.add_writable(pinned);
        self.share.unmount();
        Ok(())
    }

    /// Shows `directory` at the host path `path`, like a bind mount that only the guest sees. Only
    /// the parent of `path` has to exist.
    pub fn bind_directory(&mut self, path: &Path, directory: &Path) -> Result<(), Error> {
        let pinned = self.share.pin_directory(directory).map_err(cannot_share(directory))?;
        self.bind(path, pinned).map_err(cannot_share(path))
    }

    /// Shows a read-only file that contains `text` at the host path `path`.
    pub fn bind_text_file(&mut self, path: &Path, text: &str) -> Result<(), Error> {
        let make = || {
            let mut file =
                File::from(rustix::fs::memfd_create(c"virtiofs-file", MemfdFlags::CLOEXEC)?);
            file.write_all(text.as_bytes())?;
            rustix::fs::fchmod(&file, Mode::from_raw_mode(0o644))?;
            PinnedFile::new(file.into())
        };
        make().and_then(|pinned| self.bind(path, pinned)).map_err(cannot_share(path))
    }

    /// A handle that reports which of the guest's writes did not reach the host. It outlives the
    /// device.
    pub fn writes(&self) -> WritebackStatus {
        self.share.writes.clone()
    }

    /// A close-to-open share holds a descriptor for each file that the guest has open, so this
    /// raises the soft `RLIMIT_NOFILE` to the hard limit.
    fn with_policy(tag: &str, directory: &Path, cache_policy: CachePolicy) -> Result<Self, Error> {
        if !is_printable(tag, TAG_SIZE) {
            return Err(Error::Tag(tag.into()));
        }
        let pseudo_fs = PseudoFilesystems::detect().map_err(|source| Error::Host {
            action: "read /proc/self/mountinfo; sharing files needs /proc mounted",
            source,
        })?;
        let share = PassthroughFs::new(directory, cache_policy, pseudo_fs)
            .map_err(cannot_share(directory))?;
        let wait_queue =
            WaitQueue::new().map_err(|source| Error::Host { action: "create a timer", source })?;
        if cache_policy == CachePolicy::CloseToOpen {
            host::raise_descriptor_limit();
        }
        Ok(Self { tag: tag.into(), share, wait_queue })
    }

    fn bind(&mut self, path: &Path, file: PinnedFile) -> io::Result<()> {
        let (parent, name) =
            path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let parent = FileId::of(&host::stat(rustix::fs::open(parent, flags, Mode::empty())?)?);
        self.share.mounts.add_bind(parent, Name::new(&CString::new(name.as_bytes())?)?, file);
        Ok(())
    }
}

fn cannot_share(path: &Path) -> impl FnOnce(io::Error) -> Error {
    |source| Error::Share { path: path.into(), source }
}

impl<M: GuestMemory> VirtioDevice<M> for FileSystem {
    fn info(&self) -> DeviceInfo {
        let request_queues = QUEUE_SIZES.len() as u32 - 1;
        let mut config = self.tag.clone().into_bytes();
        config.resize(TAG_SIZE, 0);
        config.extend(request_queues.to_le_bytes());
        DeviceInfo {
            id: VIRTIO_ID_FS,
            class: class::OTHER_STORAGE,
            features: 0,
            queue_sizes: QUEUE_SIZES.into(),
            config,
        }
    }

    fn is_storage(&self) -> bool {
        true
    }

    fn process_queues(&mut self, memory: &M, queues: &mut [Queue]) -> Result<(), QueueError> {
        let Self { share, wait_queue, .. } = self;
        for (index, queue) in queues.iter_mut().enumerate() {
            while let Some(Request { head, readable, writable }) = queue.pop(memory)? {
                match server::handle_request(share, wait_queue, readable, writable) {
                    Reply::Done(written) => queue.complete(memory, head, written)?,
                    Reply::Pending(pending) => wait_queue.add(pending, (index, queue.defer(head))),
                }
            }
        }
        wait_queue.poll(share, memory, queues)
    }

    fn process_without_host(
        &mut self,
        memory: &M,
        queues: &mut [Queue],
    ) -> Result<bool, QueueError> {
        for queue in queues {
            while let Some(Request { head, readable, writable }) = queue.pop(memory)? {
                let Some(written) = server::handle_without_host(&self.share, readable, writable)
                else {
                    queue.undo_pop();
                    return Ok(false);
                };
                queue.complete(memory, head, written)?;
            }
        }
        Ok(true)
    }

    fn reset(&mut self, _: &M, _: &mut [Queue]) {
        self.share.unmount();
        self.wait_queue.reset();
    }

    fn save(&mut self) -> Result<SavedDevice, Error> {
        self.save_share().map(SavedDevice::Share)
    }

    fn restore(&mut self, saved: &SavedDevice) -> Result<(), Error> {
        let SavedDevice::Share(saved) = saved else { return Err(Error::OtherDevices) };
        self.restore_share(saved)
    }

    fn event_fds(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.wait_queue.timer()]
    }

    fn handle_fd_event(&mut self, _: usize) {
        self.wait_queue.handle_timer();
    }
}

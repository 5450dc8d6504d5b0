//! virtio-fs: a host directory, served over FUSE (virtio 1.2, 5.11).

mod agent;
mod anchors;
mod changes;
mod coherence;
mod contents;
mod descriptors;
mod host;
mod listing;
mod locks;
mod nodes;
mod numbering;
mod pages;
pub(crate) mod ranges;
mod server;
mod share;
pub(crate) mod system;
mod waiting;
mod writes;
mod writing;
mod xattr;

use std::ffi::CString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{MemfdFlags, Mode, OFlags};
use virtio_bindings::virtio_ids::VIRTIO_ID_FS;
use vm_memory::GuestMemory;

use self::agent::Agent;
use self::anchors::Anchor;
use self::host::{Identity, KernelFiles, Name};
use self::numbering::Numbering;
use self::server::Served;
use self::share::{Caching, Share};
use self::waiting::Waiting;
pub use self::writes::Writes;
use crate::device::{Description, Device};
use crate::queue::{Fault, Queue, Request};
use crate::{Error, is_printable};

const TAG_SIZE: usize = 36;
const CLASS_OTHER_STORAGE: u32 = 0x01_80_00;

/// The queue for FORGET, and one for all else. Linux keeps a request's pages below the size of the
/// second, which therefore has to exceed 256.
const QUEUE_SIZES: [u16; 2] = [128, 512];

/// What the guest may do to a share or a disk. The host enforces it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// The guest can change nothing, and may take a minute to see a change to a share.
    ReadOnly,
    /// In a share, each side sees the other's writes by the time it opens a file that the other has closed.
    ReadWrite,
}

/// A host directory that the guest mounts with `mount -t virtiofs TAG DIRECTORY`.
///
/// The guest has the rights of this process, whose user and group it sees as 0. It sees the mounts
/// beneath the directory too, but those of the kernel's own file systems, such as `/proc`, are
/// empty.
pub struct FileSystem {
    tag: String,
    share: Share,
    waiting: Waiting,
}

impl FileSystem {
    /// Shares `directory` under `tag`.
    pub fn new(tag: &str, directory: &Path, access: Access) -> Result<Self, Error> {
        if access == Access::ReadOnly {
            return Self::with(tag, directory, Caching::Lasting);
        }
        let mut file_system = Self::with(tag, directory, Caching::CloseToOpen)?;
        file_system.allow_writes(directory)?;
        Ok(file_system)
    }

    /// For a guest whose init runs [an agent](fuse::agent) for this share. Opens and locks reach the
    /// host, though nothing is writable yet.
    pub fn with_agent(tag: &str, directory: &Path) -> Result<Self, Error> {
        let mut file_system = Self::with(tag, directory, Caching::CloseToOpen)?;
        file_system.waiting.agent = Some(Agent::default());
        Ok(file_system)
    }

    /// Lets the guest change what is beneath `directory`, which is within the share. The files on
    /// the first such directory's device keep their inode numbers.
    pub fn allow_writes(&mut self, directory: &Path) -> Result<(), Error> {
        assert!(self.share.caching == Caching::CloseToOpen, "writes need opens");
        let anchor = self.share.anchor(directory).map_err(cannot_share(directory))?;
        if !self.share.anchors.has_writable() {
            self.share.numbering = Numbering::new(anchor.identity.device);
        }
        self.share.anchors.add_writable(anchor);
        self.share.unmount();
        Ok(())
    }

    /// Shows `directory` in the place of the host's `path`, of which only the parent need exist.
    pub fn graft_directory(&mut self, path: &Path, directory: &Path) -> Result<(), Error> {
        let anchor = self.share.anchor(directory).map_err(cannot_share(directory))?;
        self.graft(path, anchor).map_err(cannot_share(path))
    }

    /// Likewise, a file with these contents that the guest cannot change.
    pub fn graft_text(&mut self, path: &Path, text: &str) -> Result<(), Error> {
        let make = || {
            let mut file = File::from(rustix::fs::memfd_create(c"graft", MemfdFlags::CLOEXEC)?);
            file.write_all(text.as_bytes())?;
            rustix::fs::fchmod(&file, Mode::from_raw_mode(0o644))?;
            Anchor::new(file.into())
        };
        make().and_then(|anchor| self.graft(path, anchor)).map_err(cannot_share(path))
    }

    /// Tells, also after the guest has ended, which of its writes did not reach the host.
    pub fn writes(&self) -> Writes {
        self.share.writes.clone()
    }

    /// A share with opens needs a descriptor for each file that the guest has open, so it raises the
    /// process's soft limit on them to the hard one.
    fn with(tag: &str, directory: &Path, caching: Caching) -> Result<Self, Error> {
        if !is_printable(tag, TAG_SIZE) {
            return Err(Error::Tag(tag.into()));
        }
        let kernel_files = KernelFiles::find().map_err(|source| Error::Host {
            action: "read /proc/self/mountinfo; sharing files needs /proc mounted",
            source,
        })?;
        let share =
            Share::new(directory, caching, kernel_files).map_err(cannot_share(directory))?;
        let waiting =
            Waiting::new().map_err(|source| Error::Host { action: "create a timer", source })?;
        if caching == Caching::CloseToOpen {
            host::raise_descriptor_limit();
        }
        Ok(Self { tag: tag.into(), share, waiting })
    }

    fn graft(&mut self, path: &Path, file: Anchor) -> io::Result<()> {
        let (parent, name) =
            path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let parent = Identity::of(&host::status(rustix::fs::open(parent, flags, Mode::empty())?)?);
        self.share.anchors.add_graft(parent, Name::new(&CString::new(name.as_bytes())?)?, file);
        Ok(())
    }
}

fn cannot_share(path: &Path) -> impl FnOnce(io::Error) -> Error {
    |source| Error::Share { path: path.into(), source }
}

impl<M: GuestMemory> Device<M> for FileSystem {
    fn describe(&self) -> Description {
        let request_queues = QUEUE_SIZES.len() as u32 - 1;
        let mut config = self.tag.clone().into_bytes();
        config.resize(TAG_SIZE, 0);
        config.extend(request_queues.to_le_bytes());
        Description {
            id: VIRTIO_ID_FS,
            class: CLASS_OTHER_STORAGE,
            features: 0,
            queue_sizes: QUEUE_SIZES.into(),
            config,
        }
    }

    fn is_storage(&self) -> bool {
        true
    }

    fn serve(&mut self, memory: &M, queues: &mut [Queue]) -> Result<(), Fault> {
        for (index, queue) in queues.iter_mut().enumerate() {
            while let Some(Request { head, readable, writable }) = queue.pop(memory)? {
                match server::serve(&mut self.share, &mut self.waiting, readable, writable) {
                    Served::Now(written) => queue.complete(memory, head, written)?,
                    Served::Later(later) => self.waiting.add(later, (index, queue.defer(head))),
                }
            }
        }
        self.waiting.serve(&mut self.share, memory, queues)
    }

    fn reset(&mut self, _: &M, _: &mut [Queue]) {
        self.share.unmount();
        self.waiting.reset();
    }

    fn sources(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.waiting.timer()]
    }

    fn source_changed(&mut self, _: usize) {
        self.waiting.note_timer();
    }
}

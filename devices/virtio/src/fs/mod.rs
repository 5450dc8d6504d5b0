//! virtio-fs: a host directory, served over FUSE (virtio 1.2, 5.11).

mod changes;
mod coherence;
mod contents;
mod descriptors;
mod host;
mod listing;
mod nodes;
mod numbering;
mod server;
mod share;

use std::path::Path;

use virtio_bindings::virtio_ids::VIRTIO_ID_FS;
use vm_memory::GuestMemory;

use self::host::KernelFiles;
use self::share::Share;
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
}

impl FileSystem {
    /// Shares `directory` under `tag`. A writable share needs a descriptor for each file that the
    /// guest has open, so it raises the process's soft limit on them to the hard one.
    pub fn new(tag: &str, directory: &Path, access: Access) -> Result<Self, Error> {
        if !is_printable(tag, TAG_SIZE) {
            return Err(Error::Tag(tag.into()));
        }
        let kernel_files = KernelFiles::find().map_err(|source| Error::Host {
            action: "read /proc/self/mountinfo; sharing files needs /proc mounted",
            source,
        })?;
        let share = Share::new(directory, access, kernel_files)
            .map_err(|source| Error::Share { path: directory.into(), source })?;
        if access == Access::ReadWrite {
            host::raise_descriptor_limit();
        }
        Ok(Self { tag: tag.into(), share })
    }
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
        for queue in queues {
            while let Some(Request { head, readable, writable }) = queue.pop(memory)? {
                let written = server::serve(&mut self.share, readable, writable);
                queue.complete(memory, head, written)?;
            }
        }
        Ok(())
    }

    fn reset(&mut self, _: &M, _: &mut [Queue]) {
        self.share.unmount();
    }
}

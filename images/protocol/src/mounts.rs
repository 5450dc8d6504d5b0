//! Which of the host's files the command sees, and where.

use borsh::{BorshDeserialize, BorshSerialize};

use crate::OsBytes;

/// The virtio-fs tag of the host's `/`. Only some subtrees of it are writable.
pub const ROOT_TAG: &str = "root";
/// The virtio-fs tag of a second share of the host's `/`, which is read-only and cached for a
/// minute.
pub const CACHED_TAG: &str = "cached";

/// What the init mounts.
#[derive(Clone, Debug, Default, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Mounts {
    /// The working directory. Like all paths here, it has no symbolic links.
    pub directory: OsBytes,
    /// The mount at `/`.
    pub root: MountKind,
    /// The other mounts by path, parents first.
    pub list: Vec<(OsBytes, MountKind)>,
    /// The guest's own mounts, such as `/run`, that are made read-only before the command starts.
    pub read_only: Vec<OsBytes>,
    /// The program with which the kernel loads modules.
    pub modprobe: Option<OsBytes>,
}

/// What is mounted at a path.
#[derive(Clone, Debug, Default, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum MountKind {
    /// A read-only bind mount of the same path in [`ROOT_TAG`].
    #[default]
    ReadOnly,
    /// A writable bind mount of the same path in [`ROOT_TAG`].
    Writable,
    /// A bind mount of the same path in [`CACHED_TAG`].
    Cached,
    /// An overlayfs with that path in [`CACHED_TAG`] as the lower layer, and a tmpfs as the upper.
    Overlay,
    /// An empty tmpfs.
    Empty,
    /// The virtio-fs share with this tag.
    Share(String),
}

impl Mounts {
    /// Whether the kernel must have overlayfs.
    pub fn has_overlay(&self) -> bool {
        self.root == MountKind::Overlay || self.list.iter().any(|it| it.1 == MountKind::Overlay)
    }
}

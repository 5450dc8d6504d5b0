//! Which of the host's files the command sees, and where.

use borsh::{BorshDeserialize, BorshSerialize};

use crate::Text;

/// The virtio-fs tag of the host's `/`, of which the host lets the guest change only some parts.
pub const ROOT_TAG: &str = "root";
/// The virtio-fs tag of the host's `/` again, read-only and cached for long.
pub const CACHED_TAG: &str = "cached";

/// What the init mounts.
#[derive(Clone, Debug, Default, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Mounts {
    /// The working directory. Like all paths here, it has no symbolic links.
    pub directory: Text,
    /// What is at `/`.
    pub root: Contents,
    /// What is elsewhere, each after those above it.
    pub list: Vec<(Text, Contents)>,
    /// Those of the guest's own directories that the command may not change.
    pub read_only: Vec<Text>,
    /// The program with which the kernel loads modules.
    pub modprobe: Option<Text>,
}

/// What a directory shows, and where writes to it go.
#[derive(Clone, Debug, Default, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum Contents {
    /// That part of [`ROOT_TAG`].
    #[default]
    ReadOnly,
    /// Likewise.
    Writable,
    /// That part of [`CACHED_TAG`].
    Cached,
    /// Likewise, under a layer in the guest's memory.
    Overlay,
    /// Only such a layer.
    Empty,
    /// All of the share with this tag.
    Share(String),
}

impl Mounts {
    /// Whether the kernel must have overlayfs.
    pub fn has_overlay(&self) -> bool {
        self.root == Contents::Overlay || self.list.iter().any(|it| it.1 == Contents::Overlay)
    }
}

//! Which of the host's files the command sees, and where.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use borsh::{BorshDeserialize, BorshSerialize};

use crate::Text;

/// The virtio-fs tag of the host's `/`, which is read-only.
pub const ROOT_TAG: &str = "root";
/// The virtio-fs tag of the working directory.
pub const CWD_TAG: &str = "cwd";
/// The virtio-fs tag of perf's build-id cache.
pub const BUILD_ID_TAG: &str = "build-id";

/// What the init mounts.
#[derive(Clone, Debug, Default, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Mounts {
    /// The working directory, without symbolic links.
    pub directory: Text,
    /// Where [`BUILD_ID_TAG`] belongs, if that share exists.
    pub build_id_cache: Option<Text>,
    /// The tag of each further share, and where it belongs.
    pub shares: Vec<(String, Text)>,
    /// The directories whose changes stay in the guest's memory.
    pub overlays: Vec<Text>,
}

impl Mounts {
    /// Whether [`CWD_TAG`] exists. Among the kernel's own files, the guest's must stay in view.
    pub fn shares_directory(&self) -> bool {
        let is_under = |top| Path::new(OsStr::from_bytes(&self.directory)).starts_with(top);
        is_under("/dev/shm") || !["/dev", "/proc", "/sys"].into_iter().any(is_under)
    }
}

//! The host's directories that a command sees.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use protocol::{BUILD_ID_TAG, CWD_TAG, ROOT_TAG, Text};

use crate::error::Error;

/// A host directory that the guest expects as a virtio-fs device.
#[derive(Clone, Debug)]
pub struct Share {
    /// The device's tag.
    pub tag: String,
    /// The directory.
    pub path: PathBuf,
    /// Whether the guest may change it.
    pub writable: bool,
}

/// What the machine must share, and where the guest mounts it.
pub struct Mounts {
    guest: protocol::Mounts,
    shares: Vec<Share>,
}

impl Mounts {
    /// For a command that runs on `kernel`, in this process's working directory.
    pub fn new(_kernel: &images::Kernel, overlays: &[PathBuf]) -> Result<Self, Error> {
        let directory = env::current_dir().map_err(Error::host("find the working directory"))?;
        let guest = protocol::Mounts {
            directory: text(&directory),
            build_id_cache: build_id_cache().as_deref().map(text),
            shares: Vec::new(),
            overlays: overlays.iter().map(|path| text(path)).collect(),
        };
        let share = |tag: &str, path: &[u8], writable| Share {
            tag: tag.into(),
            path: OsStr::from_bytes(path).into(),
            writable,
        };
        let mut shares = vec![share(ROOT_TAG, b"/", false)];
        shares.extend(guest.shares_directory().then(|| share(CWD_TAG, &guest.directory, true)));
        shares.extend(guest.build_id_cache.iter().map(|path| share(BUILD_ID_TAG, path, true)));
        Ok(Self { guest, shares })
    }

    /// Has the guest mount `share` where the host has it.
    pub fn add(&mut self, share: &Share) {
        self.guest.shares.push((share.tag.clone(), text(&share.path)));
    }

    /// The directories that the command needs shared.
    pub fn shares(&self) -> &[Share] {
        &self.shares
    }

    pub(super) fn for_guest(&self) -> protocol::Mounts {
        self.guest.clone()
    }
}

fn text(path: &Path) -> Text {
    path.as_os_str().as_bytes().into()
}

/// Where perf saves the vDSO and other code that it needs for decoding, if that can exist.
fn build_id_cache() -> Option<PathBuf> {
    let home = PathBuf::from(env::var_os("HOME")?);
    let cache = home.is_absolute().then(|| home.join(".debug"))?;
    _ = fs::create_dir(&cache);
    cache.canonicalize().ok().filter(|path| path.is_dir())
}

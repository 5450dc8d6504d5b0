//! The directory of a recording.

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};

use crate::Error;

/// The file by which a directory is known as one that a recording may replace.
const MARKER: &str = "ptvmm-recording";

/// For as long as this lives, nobody else sets the recording aside.
pub struct Directory {
    /// Absolute, since records name the files in it.
    pub path: PathBuf,
    _claim: File,
}

/// `None` if another holds it. A file system without locks protects nobody.
fn claim(marker: File) -> Option<File> {
    (!matches!(marker.try_lock(), Err(TryLockError::WouldBlock))).then_some(marker)
}

impl Directory {
    /// Makes an empty recording at `path`. As with perf, an earlier one becomes `PATH.old`.
    pub fn make(path: &Path) -> Result<Self, Error> {
        let path: PathBuf = path.components().collect();
        let is_recording = |path: &Path| path.join(MARKER).is_file() && !path.is_symlink();
        if is_recording(&path) {
            let marker = File::open(path.join(MARKER)).map_err(Error::file("read", &path))?;
            let _claim = claim(marker).ok_or_else(|| Error::InUse(path.clone()))?;
            let old = path.with_added_extension("old");
            if is_recording(&old) {
                fs::remove_dir_all(&old).map_err(Error::file("remove", &old))?;
            } else if old.symlink_metadata().is_ok() {
                return Err(Error::InTheWay(old));
            }
            fs::rename(&path, &old).map_err(Error::file("set aside", &path))?;
        }
        let is_empty = match path.symlink_metadata() {
            Err(_) => fs::create_dir(&path).map(|()| true).map_err(Error::file("create", &path))?,
            // As mktemp(1) leaves it.
            Ok(file) if file.is_file() && file.len() == 0 => {
                fs::remove_file(&path).and_then(|()| fs::create_dir(&path)).is_ok()
            }
            Ok(_) => path.read_dir().is_ok_and(|mut entries| entries.next().is_none()),
        };
        if !is_empty {
            return Err(Error::InTheWay(path));
        }
        let mut marker = File::create(path.join(MARKER)).map_err(Error::file("write in", &path))?;
        let absolute = marker.write_all(b"format 1\n").and_then(|()| path.canonicalize());
        let path = absolute.map_err(Error::file("write in", &path))?;
        Ok(Self { _claim: claim(marker).ok_or_else(|| Error::InUse(path.clone()))?, path })
    }
}

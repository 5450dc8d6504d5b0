//! A file that ptvmm writes while the guest may delete it.
//!
//! It is written in place. To replace it by a rename, the sandbox would have to leave ptvmm the right
//! to write its whole directory.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Seek, Write};
use std::os::fd::RawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{FallocateFlags, OFlags};
use rustix::io::Errno;
use rustix::stdio;

use crate::error::Error;
use crate::host::file_uses::{is_same, resolve};

pub struct OutputFile {
    /// As in "cannot write the console to".
    action: &'static str,
    name: PathBuf,
    file: File,
    /// Where a regular file is, without symbolic links.
    place: Option<PathBuf>,
    /// It was created for this run, and holds nothing yet.
    is_blank: bool,
}

/// The descriptor that a name such as `/dev/stdout` or `/dev/fd/3` stands for.
pub fn descriptor_named(path: &Path) -> Option<RawFd> {
    match path.to_str()? {
        "/dev/stdout" => Some(1),
        "/dev/stderr" => Some(2),
        path => {
            ["/dev/fd/", "/proc/self/fd/"].iter().find_map(|it| path.strip_prefix(it)?.parse().ok())
        }
    }
}

impl OutputFile {
    /// Leaves what the file holds. Call this before the guest starts, so that a bad path costs no run.
    pub fn open(action: &'static str, path: &Path) -> Result<Self, Error> {
        let existing = path.metadata().ok();
        let is_regular = existing.as_ref().is_none_or(|it| it.is_file());
        let descriptor = descriptor_named(path);
        let file = match descriptor {
            // With an offset of its own, it would write over the command's output.
            Some(1) => stdio::stdout().try_clone_to_owned().map(File::from),
            Some(2) => stdio::stderr().try_clone_to_owned().map(File::from),
            Some(_) => File::options().append(true).open(path),
            None => {
                File::options().read(is_regular).write(true).create(true).truncate(false).open(path)
            }
        };
        let file = file.map_err(Error::file(action, path))?;
        let place = (is_regular && descriptor.is_none()).then(|| resolve(path));
        Ok(Self { action, name: path.into(), file, place, is_blank: existing.is_none() })
    }

    /// Makes `bytes` all that it holds. A full disk leaves it as it was.
    pub fn replace(mut self, bytes: &[u8]) -> Result<(), Error> {
        let mut write = || {
            let Some(place) = &self.place else { return self.file.write_all(bytes) };
            if !place.symlink_metadata().is_ok_and(|it| self.is(&it)) {
                self.file = create_again(place)?;
                self.is_blank = true;
            }
            let length = bytes.len() as u64;
            match rustix::fs::fallocate(&self.file, FallocateFlags::KEEP_SIZE, 0, length) {
                Err(error @ (Errno::NOSPC | Errno::DQUOT)) => Err(error.into()),
                _ => self.file.write_all(bytes).and_then(|()| self.file.set_len(length)),
            }
        };
        write().map_err(self.error())?;
        self.is_blank = false;
        Ok(())
    }

    /// Empties it, and gives a descriptor that appends, so that logrotate can empty it too.
    pub fn start_log(&mut self) -> Result<File, Error> {
        if self.place.is_some() {
            self.file.set_len(0).map_err(self.error())?;
            _ = rustix::fs::fcntl_setfl(&self.file, OFlags::APPEND);
        }
        self.is_blank = false;
        self.file.try_clone().map_err(self.error())
    }

    /// Puts a log back if it has been deleted. One that has been moved stays where it is.
    pub fn restore_log(mut self) -> Result<(), Error> {
        let is_deleted = self.file.metadata().is_ok_and(|it| it.nlink() == 0);
        let Some(place) = self.place.as_ref().filter(|_| is_deleted) else { return Ok(()) };
        let mut copy = || {
            self.file.rewind()?;
            io::copy(&mut self.file, &mut create_again(place)?)
        };
        copy().map(drop).map_err(self.error())
    }

    /// For `map_err`.
    pub fn error(&self) -> impl FnOnce(io::Error) -> Error + use<> {
        Error::file(self.action, &self.name)
    }

    fn is(&self, other: &fs::Metadata) -> bool {
        self.file.metadata().is_ok_and(|it| is_same(&it, other))
    }
}

impl Drop for OutputFile {
    fn drop(&mut self) {
        if let Some(place) = &self.place
            && self.is_blank
            && place.symlink_metadata().is_ok_and(|it| self.is(&it))
        {
            _ = fs::remove_file(place);
        }
    }
}

/// Follows no symbolic link that the guest has put in the way, which could lead out of its shares.
fn create_again(place: &Path) -> io::Result<File> {
    let directory = place.parent().ok_or(ErrorKind::InvalidInput)?;
    let create = || {
        if resolve(directory) != directory {
            return Err(io::Error::other("a symbolic link has replaced its directory"));
        }
        fs::create_dir_all(directory)?;
        _ = fs::remove_file(place);
        File::create_new(place)
    };
    create().map_err(|error| {
        io::Error::other(format!(
            "it was deleted during the run, and cannot be made again: {error}"
        ))
    })
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn only_finished_contents_replace_the_old() {
        let scratch = tempfile::tempdir().unwrap();
        let path = scratch.path().join("file");
        let open = || OutputFile::open("write", &path).unwrap();
        drop(open());
        assert!(!path.exists());
        open().replace(b"the first").unwrap();
        drop(open());
        assert_eq!(fs::read(&path).unwrap(), b"the first");
        open().replace(b"next").unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"next");
    }

    #[test]
    fn a_link_in_the_way_is_not_followed() {
        let scratch = tempfile::tempdir().unwrap();
        let at = |name| scratch.path().join(name);
        ["dir", "other"].into_iter().for_each(|it| fs::create_dir(at(it)).unwrap());
        fs::write(at("other/file"), "precious").unwrap();

        let file = OutputFile::open("write", &at("dir/file")).unwrap();
        fs::remove_file(at("dir/file")).unwrap();
        symlink("../other/file", at("dir/file")).unwrap();
        file.replace(b"ours").unwrap();
        assert_eq!(fs::read(at("dir/file")).unwrap(), b"ours");

        let file = OutputFile::open("write", &at("dir/file")).unwrap();
        fs::remove_dir_all(at("dir")).unwrap();
        symlink("other", at("dir")).unwrap();
        assert!(file.replace(b"ours").unwrap_err().with_causes().contains("was deleted"));
        assert_eq!(fs::read(at("other/file")).unwrap(), b"precious");
    }
}

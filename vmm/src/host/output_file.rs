//! A file that ptvmm writes while the guest may delete it.
//!
//! It is written in place, since a rename would need write access to its whole directory inside the
//! sandbox.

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
    /// The action that errors name, as in "cannot write the console to".
    action: &'static str,
    name: PathBuf,
    file: File,
    /// The path without symbolic links, if it is a regular file.
    real_path: Option<PathBuf>,
    /// It was created for this run and is still empty, so dropping this removes it.
    is_unused: bool,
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
    /// Opens or creates the file, without truncating it. Call this before the guest starts, so that
    /// a bad path fails early.
    pub fn open(action: &'static str, path: &Path) -> Result<Self, Error> {
        let existing = path.metadata().ok();
        let is_regular = existing.as_ref().is_none_or(|it| it.is_file());
        let descriptor = descriptor_named(path);
        let file = match descriptor {
            // Duplicate the descriptor. Reopening would give a separate offset, and overwrite the
            // command's output.
            Some(1) => stdio::stdout().try_clone_to_owned().map(File::from),
            Some(2) => stdio::stderr().try_clone_to_owned().map(File::from),
            Some(_) => File::options().append(true).open(path),
            None => {
                File::options().read(is_regular).write(true).create(true).truncate(false).open(path)
            }
        };
        let file = file.map_err(Error::file(action, path))?;
        let real_path = (is_regular && descriptor.is_none()).then(|| resolve(path));
        Ok(Self { action, name: path.into(), file, real_path, is_unused: existing.is_none() })
    }

    /// Replaces the contents with `bytes`. If the disk is full, the old contents stay.
    pub fn replace(mut self, bytes: &[u8]) -> Result<(), Error> {
        let mut write = || {
            let Some(real_path) = &self.real_path else { return self.file.write_all(bytes) };
            if !real_path.symlink_metadata().is_ok_and(|it| self.is_same_file(&it)) {
                self.file = recreate(real_path)?;
                self.is_unused = true;
            }
            let length = bytes.len() as u64;
            match rustix::fs::fallocate(&self.file, FallocateFlags::KEEP_SIZE, 0, length) {
                Err(error @ (Errno::NOSPC | Errno::DQUOT)) => Err(error.into()),
                _ => self.file.write_all(bytes).and_then(|()| self.file.set_len(length)),
            }
        };
        write().map_err(self.error())?;
        self.is_unused = false;
        Ok(())
    }

    /// Truncates the file, and returns a descriptor in append mode, so that logrotate can truncate
    /// it too.
    pub fn start_log(&mut self) -> Result<File, Error> {
        if self.real_path.is_some() {
            self.file.set_len(0).map_err(self.error())?;
            _ = rustix::fs::fcntl_setfl(&self.file, OFlags::APPEND);
        }
        self.is_unused = false;
        self.file.try_clone().map_err(self.error())
    }

    /// Puts a log back if it has been deleted. One that has been moved stays where it is.
    pub fn restore_log(mut self) -> Result<(), Error> {
        let is_deleted = self.file.metadata().is_ok_and(|it| it.nlink() == 0);
        let Some(real_path) = self.real_path.as_ref().filter(|_| is_deleted) else { return Ok(()) };
        let mut copy = || {
            self.file.rewind()?;
            io::copy(&mut self.file, &mut recreate(real_path)?)
        };
        copy().map(drop).map_err(self.error())
    }

    /// For `map_err`.
    pub fn error(&self) -> impl FnOnce(io::Error) -> Error + use<> {
        Error::file(self.action, &self.name)
    }

    fn is_same_file(&self, other: &fs::Metadata) -> bool {
        self.file.metadata().is_ok_and(|it| is_same(&it, other))
    }
}

impl Drop for OutputFile {
    fn drop(&mut self) {
        if let Some(real_path) = &self.real_path
            && self.is_unused
            && real_path.symlink_metadata().is_ok_and(|it| self.is_same_file(&it))
        {
            _ = fs::remove_file(real_path);
        }
    }
}

/// Creates the file again, without following a symbolic link that the guest has planted to escape
/// its shares.
fn recreate(real_path: &Path) -> io::Result<File> {
    let directory = real_path.parent().ok_or(ErrorKind::InvalidInput)?;
    let create = || {
        if resolve(directory) != directory {
            return Err(io::Error::other("a symbolic link has replaced its directory"));
        }
        fs::create_dir_all(directory)?;
        _ = fs::remove_file(real_path);
        File::create_new(real_path)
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
    fn a_planted_symlink_is_not_followed() {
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
        assert!(
            util::error::with_causes(&file.replace(b"ours").unwrap_err()).contains("was deleted")
        );
        assert_eq!(fs::read(at("other/file")).unwrap(), b"precious");
    }
}

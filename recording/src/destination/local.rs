//! Writes a recording to a path that this process has access to.
//!
//! If an earlier recording is there, the new one is written to `PATH.new`. Only once that is
//! complete does the earlier one become `PATH.old`, as with perf. Unrelated files stay where they
//! are.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use rustix::fs::OFlags;

use super::locked_dir::{COMPLETE, LockedDir};
use super::{Destination, Outcome};
use crate::Error;
use crate::format::DATA;
use crate::output::perf_data::mmap;

/// Writes recordings to a path.
pub struct LocalDestination {
    path: PathBuf,
    in_progress: Mutex<Option<InProgress>>,
}

struct InProgress {
    files: LockedDir,
    previous: Option<LockedDir>,
    made_directory: bool,
}

impl LocalDestination {
    /// Nothing is touched until a recording begins.
    pub fn new(path: &Path) -> Self {
        Self { path: path.components().collect(), in_progress: Mutex::default() }
    }
}

/// Creates and locks the directory for a recording, and says whether it had to be created.
fn claim(path: &Path) -> Result<(LockedDir, bool), Error> {
    let is_new = match path.symlink_metadata() {
        Err(_) => true,
        // As mktemp(1) leaves it.
        Ok(file) if file.is_file() && file.len() == 0 => fs::remove_file(path).is_ok(),
        Ok(_) if path.is_dir() => false,
        Ok(_) => return Err(Error::InTheWay(path.into())),
    };
    if is_new {
        fs::create_dir(path).map_err(Error::file("create", path))?;
    }
    let files = LockedDir::lock(path)?;
    if files.is_recording() || files.is_empty() {
        Ok((files, is_new))
    } else {
        Err(Error::InTheWay(path.into()))
    }
}

impl Destination for LocalDestination {
    fn begin(&self) -> Result<PathBuf, Error> {
        let (mut files, mut made_directory) = claim(&self.path)?;
        files.path = self.path.canonicalize().map_err(Error::file("find", &self.path))?;
        let mut previous = None;
        if files.is_recording() {
            // Report a conflict now, not after the run.
            let old = files.path.with_added_extension("old");
            if old.symlink_metadata().is_ok() {
                claim(&old)?;
            }
            let (new, is_new) = claim(&files.path.with_added_extension("new"))?;
            if new.is_recording() && !new.is_partial() {
                return Err(Error::InTheWay(new.path));
            }
            new.remove().map_err(Error::file("remove", &new.path))?;
            (previous, made_directory) = (Some(std::mem::replace(&mut files, new)), is_new);
        }
        let (started, path) = (files.start(), files.path.clone());
        *self.in_progress.lock() = Some(InProgress { files, previous, made_directory });
        match started {
            Ok(()) => Ok(path),
            Err(error) => self.end(Outcome::Unused).and(Err(Error::file("write in", &path)(error))),
        }
    }

    fn open(&self, name: &Path) -> io::Result<File> {
        self.in_progress.lock().as_mut().ok_or(ErrorKind::NotFound)?.files.create(name)
    }

    fn end(&self, outcome: Outcome) -> Result<(), Error> {
        let Some(InProgress { files, previous, made_directory }) = self.in_progress.lock().take()
        else {
            return Ok(());
        };
        let failed = Error::file("complete", &files.path);
        match (outcome, previous) {
            (Outcome::Unused, None) if !made_directory => files.remove().map_err(failed),
            (Outcome::Unused, _) | (Outcome::Discarded, Some(_)) => {
                files.remove().map(|()| _ = fs::remove_dir(&files.path)).map_err(failed)
            }
            _ if !files.is_intact() => Err(Error::Gone(files.path)),
            (Outcome::Partial(reason), _) => files.write_status(&reason).map_err(failed),
            (_, None) => files.write_status(COMPLETE).map_err(failed),
            (Outcome::Complete, Some(previous)) => {
                files.write_status(COMPLETE).map_err(failed)?;
                let replaced = replace(previous, &files);
                replaced.map_err(|error| Error::NotInPlace(files.path.clone(), error.into()))
            }
        }
    }
}

fn replace(previous: LockedDir, new: &LockedDir) -> Result<(), Error> {
    let path = previous.path.clone();
    let target = if previous.is_recording() {
        let (old, _) = claim(&path.with_added_extension("old"))?;
        old.remove().map_err(Error::file("remove", &old.path))?;
        relocate(&previous, &old)?;
        previous
    } else {
        // It was deleted meanwhile.
        drop(previous);
        claim(&path)?.0
    };
    relocate(new, &target).map(|()| _ = fs::remove_dir(&new.path))
}

/// Moves a recording, and updates the paths in its MMAP2 records.
fn relocate(from: &LockedDir, to: &LockedDir) -> Result<(), Error> {
    from.move_to(to)?;
    let data = to.open(DATA, OFlags::RDWR).ok().filter(|_| to.is_current_format());
    let renamed = data.map_or(Ok(()), |data| mmap::replace_prefix(&data, &from.path, &to.path));
    renamed.map_err(Error::file("write in", &to.path))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn write(destination: &LocalDestination, text: &str, outcome: Outcome) -> Result<(), Error> {
        destination.begin()?;
        destination.open("deep/file".as_ref()).unwrap().write_all(text.as_bytes()).unwrap();
        destination.end(outcome)
    }

    #[test]
    fn recordings_rotate_and_unrelated_files_stay() {
        let directory = tempfile::tempdir().unwrap();
        let path = |name| directory.path().join(name);
        let read = |names: [&'static str; 3]| {
            names.map(|it| fs::read_to_string(path(it)).unwrap_or_default())
        };
        let files = || read(["r.old/deep/file", "r/deep/file", "r.new/deep/file"]);
        let destination = LocalDestination::new(&path("r"));
        write(&destination, "1", Outcome::Complete).unwrap();
        write(&destination, "2", Outcome::Complete).unwrap();
        let unrelated = ["r/deep/notes", "r.old/notes", "r.old/deep/notes"];
        unrelated.iter().for_each(|it| fs::write(path(it), "mine").unwrap());
        for (text, outcome, expected) in [
            ("3", Outcome::Partial("full".into()), ["1", "2", "3"]),
            ("4", Outcome::Discarded, ["1", "2", ""]),
            ("5", Outcome::Unused, ["1", "2", ""]),
            ("6", Outcome::Complete, ["2", "6", ""]),
            ("7", Outcome::Complete, ["6", "7", ""]),
        ] {
            write(&destination, text, outcome).unwrap();
            assert_eq!(
                (files(), read(unrelated)),
                (expected.map(String::from), ["mine"; 3].map(String::from))
            );
        }

        // A finished recording may have that name too.
        write(&LocalDestination::new(&path("r.new")), "8", Outcome::Complete).unwrap();
        assert!(matches!(destination.begin(), Err(Error::InTheWay(_))));
        assert_eq!(files(), ["6", "7", "8"]);
    }

    #[test]
    fn format_1_recording_is_rotated_whole() {
        let directory = tempfile::tempdir().unwrap();
        let [path, old] = ["r", "r.old"].map(|it| directory.path().join(it));
        let own = ["ptvmm-recording", "data", "kcore_dir/kcore", "ptvmm-code/files/bin/ls"];
        for name in own.iter().chain(&["cpu0.txt", "kcore_dir/vmlinux"]).map(|it| path.join(it)) {
            fs::create_dir_all(name.parent().unwrap()).unwrap();
            fs::write(name, "format 1\n").unwrap();
        }
        let destination = LocalDestination::new(&path);
        write(&destination, "1", Outcome::Complete).unwrap();
        assert!(own.iter().all(|it| fs::read(old.join(it)).unwrap() == b"format 1\n"));
        write(&destination, "2", Outcome::Complete).unwrap();
        assert!(!old.join("data").exists() && !old.join("ptvmm-code").exists());
        assert!(path.join("cpu0.txt").exists() && path.join("kcore_dir/vmlinux").exists());
    }

    #[test]
    fn file_names_cannot_escape_the_recording() {
        let directory = tempfile::tempdir().unwrap();
        let (path, outside) = (directory.path().join("r"), directory.path().join("outside"));
        fs::write(&outside, "mine").unwrap();
        let destination = LocalDestination::new(&path);
        destination.begin().unwrap();
        std::os::unix::fs::symlink("..", path.join("link")).unwrap();
        for name in [
            "../new".as_ref(),
            "link/new".as_ref(),
            "link".as_ref(),
            &*outside.with_file_name("new"),
        ] {
            assert!(destination.open(name).is_err(), "{name:?}");
        }
        fs::write(path.join("ptvmm-files"), "../outside\0link/outside\0").unwrap();
        destination.end(Outcome::Unused).unwrap();
        assert!(outside.exists() && !outside.with_file_name("new").exists());
    }
}

//! A recording at a path of this process's own.
//!
//! If an earlier one is there, the new one is written to `PATH.new`. Only once that is complete does the
//! earlier one become `PATH.old`, as with perf. Files that are not a recording's stay where they are.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use rustix::fs::OFlags;

use super::files::{COMPLETE, Files};
use super::{Destination, Ending};
use crate::Error;
use crate::format::DATA;
use crate::perf_data::mappings;

/// Writes recordings to a path.
pub struct LocalDestination {
    path: PathBuf,
    writing: Mutex<Option<Writing>>,
}

struct Writing {
    files: Files,
    earlier: Option<Files>,
    made_directory: bool,
}

impl LocalDestination {
    /// Nothing is touched until a recording begins.
    pub fn new(path: &Path) -> Self {
        Self { path: path.components().collect(), writing: Mutex::default() }
    }
}

/// Locks the directory at `path`, and says whether that had to be made.
fn take(path: &Path) -> Result<(Files, bool), Error> {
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
    let files = Files::lock(path)?;
    if files.is_recording() || files.is_empty() {
        Ok((files, is_new))
    } else {
        Err(Error::InTheWay(path.into()))
    }
}

impl Destination for LocalDestination {
    fn begin(&self) -> Result<PathBuf, Error> {
        let (mut files, mut made_directory) = take(&self.path)?;
        files.path = self.path.canonicalize().map_err(Error::file("find", &self.path))?;
        let mut earlier = None;
        if files.is_recording() {
            // What is in the way is better known before the run.
            let old = files.path.with_added_extension("old");
            if old.symlink_metadata().is_ok() {
                take(&old)?;
            }
            let (new, is_new) = take(&files.path.with_added_extension("new"))?;
            if new.is_recording() && !new.is_partial() {
                return Err(Error::InTheWay(new.path));
            }
            new.remove().map_err(Error::file("remove", &new.path))?;
            (earlier, made_directory) = (Some(std::mem::replace(&mut files, new)), is_new);
        }
        let (started, path) = (files.start(), files.path.clone());
        *self.writing.lock() = Some(Writing { files, earlier, made_directory });
        match started {
            Ok(()) => Ok(path),
            Err(error) => self.end(Ending::Unused).and(Err(Error::file("write in", &path)(error))),
        }
    }

    fn open(&self, name: &Path) -> io::Result<File> {
        self.writing.lock().as_mut().ok_or(ErrorKind::NotFound)?.files.create(name)
    }

    fn end(&self, ending: Ending) -> Result<(), Error> {
        let Some(Writing { files, earlier, made_directory }) = self.writing.lock().take() else {
            return Ok(());
        };
        let failed = Error::file("complete", &files.path);
        match (ending, earlier) {
            (Ending::Unused, None) if !made_directory => files.remove().map_err(failed),
            (Ending::Unused, _) | (Ending::Discarded, Some(_)) => {
                files.remove().map(|()| _ = fs::remove_dir(&files.path)).map_err(failed)
            }
            _ if !files.is_intact() => Err(Error::Gone(files.path)),
            (Ending::Partial(reason), _) => files.mark(&reason).map_err(failed),
            (_, None) => files.mark(COMPLETE).map_err(failed),
            (Ending::Complete, Some(earlier)) => {
                files.mark(COMPLETE).map_err(failed)?;
                let replaced = replace(earlier, &files);
                replaced.map_err(|error| Error::NotInPlace(files.path.clone(), error.into()))
            }
        }
    }
}

fn replace(earlier: Files, new: &Files) -> Result<(), Error> {
    let path = earlier.path.clone();
    let target = if earlier.is_recording() {
        let (old, _) = take(&path.with_added_extension("old"))?;
        old.remove().map_err(Error::file("remove", &old.path))?;
        relocate(&earlier, &old)?;
        earlier
    } else {
        // It was deleted meanwhile.
        drop(earlier);
        take(&path)?.0
    };
    relocate(new, &target).map(|()| _ = fs::remove_dir(&new.path))
}

/// Moves a recording, and has its records name its files where they now are.
fn relocate(from: &Files, to: &Files) -> Result<(), Error> {
    from.move_to(to)?;
    let data = to.open(DATA, OFlags::RDWR).ok().filter(|_| to.is_of_this_format());
    let renamed = data.map_or(Ok(()), |data| mappings::relocate(&data, &from.path, &to.path));
    renamed.map_err(Error::file("write in", &to.path))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn write(destination: &LocalDestination, text: &str, ending: Ending) -> Result<(), Error> {
        destination.begin()?;
        destination.open("deep/file".as_ref()).unwrap().write_all(text.as_bytes()).unwrap();
        destination.end(ending)
    }

    #[test]
    fn recordings_take_turns_and_others_files_stay() {
        let directory = tempfile::tempdir().unwrap();
        let path = |name| directory.path().join(name);
        let read = |names: [&'static str; 3]| {
            names.map(|it| fs::read_to_string(path(it)).unwrap_or_default())
        };
        let files = || read(["r.old/deep/file", "r/deep/file", "r.new/deep/file"]);
        let destination = LocalDestination::new(&path("r"));
        write(&destination, "1", Ending::Complete).unwrap();
        write(&destination, "2", Ending::Complete).unwrap();
        let notes = ["r/deep/notes", "r.old/notes", "r.old/deep/notes"];
        notes.iter().for_each(|it| fs::write(path(it), "mine").unwrap());
        for (text, ending, expected) in [
            ("3", Ending::Partial("full".into()), ["1", "2", "3"]),
            ("4", Ending::Discarded, ["1", "2", ""]),
            ("5", Ending::Unused, ["1", "2", ""]),
            ("6", Ending::Complete, ["2", "6", ""]),
            ("7", Ending::Complete, ["6", "7", ""]),
        ] {
            write(&destination, text, ending).unwrap();
            assert_eq!(
                (files(), read(notes)),
                (expected.map(String::from), ["mine"; 3].map(String::from))
            );
        }

        // A finished recording may have that name too.
        write(&LocalDestination::new(&path("r.new")), "8", Ending::Complete).unwrap();
        assert!(matches!(destination.begin(), Err(Error::InTheWay(_))));
        assert_eq!(files(), ["6", "7", "8"]);
    }

    #[test]
    fn a_recording_of_format_1_is_set_aside_whole() {
        let directory = tempfile::tempdir().unwrap();
        let [path, old] = ["r", "r.old"].map(|it| directory.path().join(it));
        let own = ["ptvmm-recording", "data", "kcore_dir/kcore", "ptvmm-code/files/bin/ls"];
        for name in own.iter().chain(&["cpu0.txt", "kcore_dir/vmlinux"]).map(|it| path.join(it)) {
            fs::create_dir_all(name.parent().unwrap()).unwrap();
            fs::write(name, "format 1\n").unwrap();
        }
        let destination = LocalDestination::new(&path);
        write(&destination, "1", Ending::Complete).unwrap();
        assert!(own.iter().all(|it| fs::read(old.join(it)).unwrap() == b"format 1\n"));
        write(&destination, "2", Ending::Complete).unwrap();
        assert!(!old.join("data").exists() && !old.join("ptvmm-code").exists());
        assert!(path.join("cpu0.txt").exists() && path.join("kcore_dir/vmlinux").exists());
    }

    #[test]
    fn no_name_leads_out_of_a_recording() {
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
        destination.end(Ending::Unused).unwrap();
        assert!(outside.exists() && !outside.with_file_name("new").exists());
    }
}

//! The files of one recording. The directory may hold other files too, so a manifest lists the
//! recording's own.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::io::Errno;

use crate::Error;
use crate::format::{CODE_DIR, DATA, KALLSYMS, KCORE, MARKER, MODULES};

/// The names of the recording's files, each ended by a NUL.
const MANIFEST: &str = "ptvmm-files";

const FORMAT_LINE: &[u8] = b"format 2\n";
pub const COMPLETE: &str = "complete";

/// A directory, locked against other writers for as long as this lives.
pub struct LockedDir {
    pub path: PathBuf,
    directory: File,
    /// The files created through this handle, with their inode numbers.
    created: BTreeMap<PathBuf, u64>,
}

impl LockedDir {
    pub fn lock(path: &Path) -> Result<Self, Error> {
        let directory = File::open(path).map_err(Error::file("read", path))?;
        // A file system without locks protects nobody.
        if let Err(TryLockError::WouldBlock) = directory.try_lock() {
            return Err(Error::InUse(path.into()));
        }
        Ok(Self { path: path.into(), directory, created: BTreeMap::new() })
    }

    pub fn is_recording(&self) -> bool {
        self.path.join(MARKER).is_file() && !self.path.is_symlink()
    }

    /// Whether it is a recording that was cut short.
    pub fn is_partial(&self) -> bool {
        let marker = self.read(MARKER).unwrap_or_default();
        marker
            .strip_prefix(FORMAT_LINE)
            .is_some_and(|rest| rest.trim_ascii() != COMPLETE.as_bytes())
    }

    /// Whether it has the current format, whose MMAP2 records leave room for a longer path.
    pub fn is_current_format(&self) -> bool {
        self.read(MARKER).is_ok_and(|marker| marker.starts_with(FORMAT_LINE))
    }

    pub fn is_empty(&self) -> bool {
        self.path.read_dir().is_ok_and(|mut entries| entries.next().is_none())
    }

    /// Initialises an empty recording.
    pub fn start(&mut self) -> io::Result<()> {
        self.create(MANIFEST.as_ref())?;
        self.create(MARKER.as_ref())?.write_all(FORMAT_LINE)
    }

    /// Writes to the marker file how the recording ended.
    pub fn write_status(&self, line: &str) -> io::Result<()> {
        let line = format!("{}\n", line.replace(char::is_control, " "));
        self.open(MARKER, OFlags::WRONLY)?.write_all_at(line.as_bytes(), FORMAT_LINE.len() as u64)
    }

    /// Opens one of the recording's files, and creates it on first use.
    pub fn create(&mut self, name: &Path) -> io::Result<File> {
        if self.created.contains_key(name) {
            return self.open(name, OFlags::RDWR);
        }
        let file = self.open(name, OFlags::RDWR | OFlags::CREATE | OFlags::EXCL)?;
        self.created.insert(name.into(), rustix::fs::fstat(&file)?.st_ino);
        let entry = [name.as_os_str().as_bytes(), &[0]].concat();
        self.open(MANIFEST, OFlags::WRONLY | OFlags::APPEND)?.write_all(&entry).map(|()| file)
    }

    /// Whether every file created is still at its path.
    pub fn is_intact(&self) -> bool {
        self.created.iter().all(|(name, &inode)| {
            rustix::fs::lstat(self.path.join(name)).is_ok_and(|it| it.st_ino == inode)
        })
    }

    pub fn open(&self, name: impl AsRef<Path>, flags: OFlags) -> io::Result<File> {
        let (parent, name) = self.parent(name.as_ref(), flags.contains(OFlags::CREATE))?;
        let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC | OFlags::NONBLOCK;
        Ok(rustix::fs::openat(parent, name, flags, Mode::from_raw_mode(0o666))?.into())
    }

    fn read(&self, name: &str) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.open(name, OFlags::RDONLY)?.read_to_end(&mut bytes).map(|_| bytes)
    }

    /// Opens the parent directory of `name`, and returns it with the last component. It follows no
    /// symbolic link, because a guest may have planted one.
    fn parent<'a>(&self, name: &'a Path, creates: bool) -> io::Result<(File, &'a OsStr)> {
        let plain = |part| if let Component::Normal(part) = part { Some(part) } else { None };
        let parts: Option<Vec<_>> = name.components().map(plain).collect();
        let (last, parents) =
            parts.as_ref().and_then(|it| it.split_last()).ok_or(ErrorKind::InvalidFilename)?;
        let mut directory = self.directory.try_clone()?;
        for &part in parents {
            if creates {
                match rustix::fs::mkdirat(&directory, part, Mode::from_raw_mode(0o777)) {
                    Err(Errno::EXIST) => {}
                    made => made?,
                }
            }
            let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            directory = rustix::fs::openat(&directory, part, flags, Mode::empty())?.into();
        }
        Ok((directory, last))
    }

    fn contains(&self, name: &Path) -> bool {
        self.open(name, OFlags::PATH).is_ok()
    }

    /// The recording's existing files, with the manifest and the marker last.
    fn own_files(&self) -> Vec<PathBuf> {
        let mut names: Vec<PathBuf> = match self.read(MANIFEST) {
            Ok(list) => list.split(|&it| it == 0).map(|it| OsStr::from_bytes(it).into()).collect(),
            Err(_) => self.own_files_in_format_1(),
        };
        names.retain(|name| self.contains(name));
        names.sort_by_key(|name| [MANIFEST, MARKER].iter().position(|&it| name == Path::new(it)));
        names
    }

    /// Format 1 has no manifest, so its files are known by their names.
    fn own_files_in_format_1(&self) -> Vec<PathBuf> {
        let mut names = vec![PathBuf::from(MARKER)];
        if !self.contains(DATA.as_ref()) {
            let extension = if self.contains("cpu0.pt".as_ref()) { "pt" } else { "txt" };
            let streams = (0..).map(|cpu| PathBuf::from(format!("cpu{cpu}.{extension}")));
            names.extend(streams.take_while(|name| self.contains(name)));
            return names;
        }
        names.extend([DATA, KCORE, KALLSYMS, MODULES].map(PathBuf::from));
        let mut directories = vec![PathBuf::from(CODE_DIR)];
        while let Some(directory) = directories.pop() {
            for entry in fs::read_dir(self.path.join(&directory)).into_iter().flatten().flatten() {
                let is_directory = entry.file_type().is_ok_and(|it| it.is_dir());
                let list = if is_directory { &mut directories } else { &mut names };
                list.push(directory.join(entry.file_name()));
            }
        }
        names
    }

    /// Deletes the recording's files, and no others.
    pub fn remove(&self) -> io::Result<()> {
        let names = self.own_files();
        for name in &names {
            let (parent, name) = self.parent(name, false)?;
            rustix::fs::unlinkat(parent, name, AtFlags::empty())?;
        }
        self.remove_empty_directories(&names);
        Ok(())
    }

    /// Moves the recording into `other`, unless one of its names is taken there.
    pub fn move_to(&self, other: &Self) -> Result<(), Error> {
        let names = self.own_files();
        if let Some(conflict) = names.iter().find(|name| other.contains(name)) {
            return Err(Error::InTheWay(other.path.join(conflict)));
        }
        let move_one = |name: &PathBuf| {
            let ((from, name), (to, _)) = (self.parent(name, false)?, other.parent(name, true)?);
            Ok(rustix::fs::renameat(from, name, to, name)?)
        };
        names.iter().try_for_each(move_one).map_err(Error::file("move", &self.path))?;
        self.remove_empty_directories(&names);
        Ok(())
    }

    fn remove_empty_directories(&self, files: &[PathBuf]) {
        let directories: BTreeSet<_> = files.iter().flat_map(|it| it.ancestors().skip(1)).collect();
        for (parent, name) in directories.iter().rev().flat_map(|it| self.parent(it, false)) {
            _ = rustix::fs::unlinkat(parent, name, AtFlags::REMOVEDIR);
        }
    }
}

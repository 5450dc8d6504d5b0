//! The cache directory. An entry is built aside under a lock and appears by one rename, so whatever
//! a reader finds is whole, and readers take no lock.

use std::fs::{self, File, TryLockError};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use crate::apt::LIST_LIFETIME;
use crate::error::{Doing, Error, Result};
use crate::progress::Progress;

const LOCK: &str = "lock";
const SCRATCH: &str = "scratch";
const APT: &str = "apt";
/// In that directory, a file for each thing that could not be fetched.
const ABSENT: &str = "absent";

/// A directory of kernels and unpacked packages.
#[derive(Clone, Debug)]
pub struct Cache {
    root: PathBuf,
}

/// What an entry holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// A packaged kernel with its modules.
    Kernel,
    /// The vmlinux inside a bzImage or a compressed file that the user named.
    Vmlinux,
    /// The index of a kernel's modules, or the programs that load them.
    Modules,
    /// Debian's perf.
    Perf,
    /// Unpacked packages.
    Packages,
}

/// One finished item in the cache.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Entry {
    /// What it holds.
    pub kind: Kind,
    /// A kernel's release, or the names of packages.
    pub name: String,
    /// Its directory.
    pub path: PathBuf,
}

impl Kind {
    const ALL: [Kind; 5] = [Kind::Kernel, Kind::Vmlinux, Kind::Modules, Kind::Perf, Kind::Packages];

    /// The name of the cache's subdirectory for this kind.
    pub fn name(self) -> &'static str {
        match self {
            Kind::Kernel => "kernel",
            Kind::Vmlinux => "vmlinux",
            Kind::Modules => "modules",
            Kind::Perf => "perf",
            Kind::Packages => "packages",
        }
    }
}

impl Entry {
    /// The total length of its files, in bytes.
    pub fn size(&self) -> Result<u64> {
        fn size_of_tree(path: &Path) -> io::Result<u64> {
            let metadata = path.symlink_metadata()?;
            if !metadata.is_dir() {
                return Ok(metadata.len());
            }
            path.read_dir()?.map(|child| size_of_tree(&child?.path())).sum()
        }
        size_of_tree(&self.path).doing("measure", &self.path)
    }
}

impl Cache {
    /// The user's cache: `$XDG_CACHE_HOME/ptvmm`, or `~/.cache/ptvmm`.
    pub fn for_user() -> Result<Self> {
        let xdg = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
        let home = || Some(std::env::home_dir()?.join(".cache"));
        let base = xdg.filter(|path| path.is_absolute()).or_else(home);
        Self::at(base.ok_or(Error::NoCacheDirectory)?.join("ptvmm"))
    }

    /// The cache in `root`, which is created when something is first stored.
    pub fn at(root: impl AsRef<Path>) -> Result<Self> {
        Ok(Self { root: std::path::absolute(&root).doing("locate", &root)? })
    }

    /// The cache's directory.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Everything in the cache, by kind and name.
    pub fn entries(&self) -> Result<Vec<Entry>> {
        let mut entries = Vec::new();
        for kind in Kind::ALL {
            entries.extend(self.entries_of(kind)?);
        }
        Ok(entries)
    }

    /// Empties the cache, once no build is running. Files that are not ours stay.
    pub fn clean(&self) -> Result<()> {
        if !self.root.exists() {
            return Ok(());
        }
        let builder = self.builder()?;
        let mut directories = Kind::ALL.map(Kind::name).into_iter().chain([APT]);
        directories.try_for_each(|name| builder.discard(&self.root.join(name)))
    }

    /// Has what could not be fetched looked for again.
    pub fn forget_absences(&self) -> Result<()> {
        let notes = self.root.join(APT).join(ABSENT);
        if notes.exists() {
            unless_absent(fs::remove_dir_all(&notes)).doing("remove", &notes)
        } else {
            Ok(())
        }
    }

    /// Whether a search for this has failed within a day, so that a run need not start apt again.
    pub(crate) fn is_known_absent(&self, name: &str) -> bool {
        let noted = self.absence(name).metadata().and_then(|it| it.modified());
        noted.is_ok_and(|time| time.elapsed().is_ok_and(|age| age < LIST_LIFETIME))
    }

    pub(crate) fn note_absent(&self, name: &str) {
        // Without the note, the next run only searches again.
        _ = fs::create_dir_all(self.root.join(APT).join(ABSENT))
            .and_then(|()| fs::write(self.absence(name), "\n"));
    }

    fn absence(&self, name: &str) -> PathBuf {
        self.root.join(APT).join(ABSENT).join(name)
    }

    pub(crate) fn entries_of(&self, kind: Kind) -> Result<Vec<Entry>> {
        let directory = self.root.join(kind.name());
        let children = match directory.read_dir() {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            children => children.doing("read", &directory)?,
        };
        let mut entries = Vec::new();
        for child in children {
            let child = child.doing("read", &directory)?;
            let name = child.file_name().to_string_lossy().into_owned();
            entries.push(Entry { kind, name, path: child.path() });
        }
        entries.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(entries)
    }

    /// The directory of an entry, which `fill` builds unless it exists.
    pub(crate) fn get_or_build(
        &self,
        kind: Kind,
        name: &str,
        fill: impl FnOnce(&Builder, &Path) -> Result<()>,
    ) -> Result<PathBuf> {
        let path = self.path_of(kind, name);
        if path.exists() {
            return Ok(path);
        }
        let builder = self.builder()?;
        builder.build(kind, name, |staging| fill(&builder, staging))
    }

    /// Likewise, for an entry that is made from the file at `source`. It replaces the one for any other `state` of that.
    pub(crate) fn get_or_replace(
        &self,
        kind: Kind,
        source: &Path,
        state: impl Hash,
        fill: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<PathBuf> {
        let place = digest(source);
        self.get_or_build(kind, &format!("{place}-{}", digest(state)), |builder, entry| {
            fill(entry)?;
            let mut stale = self.entries_of(kind)?;
            stale.retain(|it| it.name.starts_with(&place));
            stale.iter().try_for_each(|it| builder.discard(&it.path))
        })
    }

    /// Takes the lock, waiting for whoever holds it.
    pub(crate) fn builder(&self) -> Result<Builder<'_>> {
        fs::create_dir_all(&self.root)
            .map_err(|source| Error::CacheDirectory { path: self.root.clone(), source })?;
        let path = self.root.join(LOCK);
        let lock = File::options().read(true).append(true).create(true).open(&path);
        let lock = lock.doing("create", &path)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => {
                let _progress = Progress::spinner("Waiting for another ptvmm to finish building");
                lock.lock().doing("lock", &path)?;
            }
            result => result.doing("lock", &path)?,
        }
        Ok(Builder { cache: self, lock })
    }

    fn path_of(&self, kind: Kind, name: &str) -> PathBuf {
        self.root.join(kind.name()).join(name)
    }
}

/// The sole right to change the cache.
pub(crate) struct Builder<'a> {
    cache: &'a Cache,
    lock: File,
}

impl Builder<'_> {
    /// Has `fill` fill an empty directory, and publishes that, unless the entry exists by now.
    pub fn build(
        &self,
        kind: Kind,
        name: &str,
        fill: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<PathBuf> {
        let path = self.cache.path_of(kind, name);
        if path.exists() {
            return Ok(path);
        }
        let staging = self.scratch("entry")?;
        fill(&staging)?;
        // Or a power cut could keep the rename and lose the contents.
        rustix::fs::syncfs(&self.lock).doing("flush", &staging)?;
        let parent = self.cache.root.join(kind.name());
        fs::create_dir_all(&parent).doing("create", &parent)?;
        fs::rename(&staging, &path).doing("create", &path)?;
        Ok(path)
    }

    /// Removes a directory so that no reader sees a part of it.
    pub fn discard(&self, path: &Path) -> Result<()> {
        let trash = self.scratch("trash")?;
        unless_absent(fs::rename(path, trash)).doing("remove", path)
    }

    /// An empty directory that lasts as long as the builder.
    pub fn scratch(&self, name: &str) -> Result<PathBuf> {
        let path = self.cache.root.join(SCRATCH).join(name);
        unless_absent(fs::remove_dir_all(&path)).doing("remove", &path)?;
        fs::create_dir_all(&path).doing("create", &path)?;
        Ok(path)
    }

    /// Where apt keeps its lists between builds.
    pub fn apt_directory(&self) -> PathBuf {
        self.cache.root.join(APT)
    }

    /// A handle that keeps the cache locked for as long as it is open.
    pub fn share_lock(&self) -> Result<File> {
        self.lock.try_clone().doing("share the lock on", &self.cache.root)
    }
}

impl Drop for Builder<'_> {
    fn drop(&mut self) {
        // What cannot be removed now only wastes space until the next build.
        let _ = fs::remove_dir_all(self.cache.root.join(SCRATCH));
    }
}

fn unless_absent(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

fn digest(value: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

//! perf's build-id cache, in which it finds a file's bytes after the file has changed.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

/// Whether the cache's file for a build-id is the one that was offered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entry {
    Same,
    Other,
}

#[derive(Clone)]
pub struct BuildIdCache(PathBuf);

pub fn hex(build_id: &[u8]) -> String {
    build_id.iter().map(|byte| format!("{byte:02x}")).collect()
}

impl BuildIdCache {
    /// `~/.debug`, if it exists.
    pub fn of_user() -> Option<Self> {
        let path = PathBuf::from(std::env::var_os("HOME")?).join(".debug");
        (path.is_absolute() && path.is_dir()).then_some(Self(path))
    }

    /// The link to the directory of a build-id.
    fn link(&self, id: &[u8]) -> PathBuf {
        self.0.join(".build-id").join(hex(&id[..1])).join(hex(&id[1..]))
    }

    /// Adds the file at `path`, as `perf record` does, unless a different file has its build-id.
    pub fn add(&self, id: &[u8], path: &Path, mut file: &File) -> io::Result<Entry> {
        let link = self.link(id);
        match File::open(link.join("elf")) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => return Err(error),
            Ok(cached) if !are_equal(&cached, file)? => return Ok(Entry::Other),
            Ok(cached) if cached.metadata()?.nlink() == 1 => return Ok(Entry::Same),
            // perf itself adds a hard link, which changes when the file is written over.
            Ok(_) => {}
        }
        if !link.exists() {
            let directory = path.strip_prefix("/").map_err(io::Error::other)?.join(hex(id));
            fs::create_dir_all(self.0.join(&directory))?;
            link.parent().map_or(Ok(()), fs::create_dir_all)?;
            // Another run may be adding it too.
            _ = rustix::fs::symlinkat(Path::new("../..").join(directory), rustix::fs::CWD, &link);
        }
        let mut copy = NamedTempFile::new_in(&link)?;
        file.rewind().and_then(|()| io::copy(&mut file, copy.as_file_mut()))?;
        copy.persist(link.join("elf"))?;
        Ok(Entry::Same)
    }
}

fn are_equal(mut one: &File, mut other: &File) -> io::Result<bool> {
    if one.metadata()?.len() != other.metadata()?.len() {
        return Ok(false);
    }
    one.rewind().and_then(|()| other.rewind())?;
    let [mut one, mut other] = [one, other].map(|file| BufReader::with_capacity(256 << 10, file));
    loop {
        let (ours, theirs) = (one.fill_buf()?, other.fill_buf()?);
        let len = ours.len().min(theirs.len());
        if len == 0 || ours[..len] != theirs[..len] {
            return Ok(ours.is_empty() && theirs.is_empty());
        }
        one.consume(len);
        other.consume(len);
    }
}

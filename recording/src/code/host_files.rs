//! Finds the host's file for one that a guest runs from a share.
//!
//! The vCPU waits for that, since the guest may replace the file a moment later. It may open no file
//! itself, so a thread does.

use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Duration;

use object::ReadCache;

use super::files::{Contents, build_id};
use super::page_of;
use crate::VmInfo;
use crate::note::PAGE;

/// After this long, as with a server that is down, a file counts as missing.
const TIME_LIMIT: Duration = Duration::from_secs(10);

/// One version of a file of the host's.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HostFile {
    pub path: PathBuf,
    stamp: [u64; 5],
}

fn stamp(file: &Metadata) -> [u64; 5] {
    [file.dev(), file.ino(), file.len(), file.mtime() as u64, file.mtime_nsec() as u64]
}

impl HostFile {
    /// Unless it has changed.
    pub fn open(&self) -> Option<File> {
        self.path.is_file().then(|| File::open(&self.path).ok())?.filter(|it| self.is(it))
    }

    /// Whether an open file is this version.
    pub fn is(&self, file: &File) -> bool {
        file.metadata().is_ok_and(|it| stamp(&it) == self.stamp)
    }
}

/// What the guest knows of a file.
pub struct Wanted {
    /// Within its share.
    pub path: PathBuf,
    pub size: u64,
    /// Some of its pages, by their offsets.
    pub pages: Vec<(u64, [u8; PAGE])>,
    /// Its bytes are wanted, and not an open file.
    pub loads: bool,
}

pub struct Found {
    pub file: HostFile,
    pub build_id: Option<Vec<u8>>,
    pub contents: Contents,
}

pub struct HostFiles(Sender<(Wanted, Sender<Option<Found>>)>);

impl HostFiles {
    /// The thread ends when this is dropped.
    pub fn start(vm: &VmInfo) -> io::Result<Self> {
        let (requests, received) = mpsc::channel::<(Wanted, Sender<_>)>();
        let (shares, confine) = (vm.shares.clone(), vm.confine.clone());
        let (started, is_confined) = mpsc::channel();
        thread::Builder::new().name("recording".into()).spawn(move || {
            _ = started.send(confine(None));
            for (wanted, answer) in received {
                _ = answer.send(shares.iter().find_map(|share| open(share, &wanted)));
            }
        })?;
        is_confined.recv().map_err(io::Error::other)?.map(|()| Self(requests))
    }

    pub fn find(&self, wanted: Wanted) -> Option<Found> {
        let (answer, found) = mpsc::channel();
        self.0.send((wanted, answer)).ok()?;
        found.recv_timeout(TIME_LIMIT).ok()?
    }
}

fn open(share: &Path, wanted: &Wanted) -> Option<Found> {
    let path = share.join(&wanted.path);
    let metadata = path.metadata().ok().filter(|it| it.is_file() && it.len() == wanted.size)?;
    let host = HostFile { path, stamp: stamp(&metadata) };
    let file = host.open()?;
    if wanted.pages.iter().any(|(offset, bytes)| page_of(&file, *offset) != Some(*bytes)) {
        return None;
    }
    let (build_id, contents) = if wanted.loads {
        let mut bytes = Vec::with_capacity(wanted.size as usize);
        (&file).take(wanted.size).read_to_end(&mut bytes).ok().filter(|_| host.is(&file))?;
        (build_id(&bytes[..]), Contents::Bytes(bytes))
    } else {
        (build_id(&ReadCache::new(&file)), Contents::Open(file))
    };
    Some(Found { file: host, build_id, contents })
}

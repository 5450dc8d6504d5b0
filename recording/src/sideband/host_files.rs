//! Finds the host file behind one that the guest runs from a shared directory.
//!
//! The vCPU waits for the look-up, because the guest may replace the file a moment later. Its
//! sandbox forbids opening files, so a helper thread does the work.

use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Duration;

use object::ReadCache;

use super::dso::{Contents, build_id, read_page};
use super::event::PAGE;
use crate::VmInfo;

/// After this long, as with a server that is down, a file counts as missing.
const TIMEOUT: Duration = Duration::from_secs(10);

/// One version of a host file.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HostFile {
    pub path: PathBuf,
    identity: [u64; 5],
}

fn identity(file: &Metadata) -> [u64; 5] {
    [file.dev(), file.ino(), file.len(), file.mtime() as u64, file.mtime_nsec() as u64]
}

impl HostFile {
    /// Opens the file, unless it has changed.
    pub fn open(&self) -> Option<File> {
        self.path
            .is_file()
            .then(|| File::open(&self.path).ok())?
            .filter(|it| self.is_same_version(it))
    }

    /// Whether an open file is this version.
    pub fn is_same_version(&self, file: &File) -> bool {
        file.metadata().is_ok_and(|it| identity(&it) == self.identity)
    }
}

/// What the guest knows of a file. A host file must match all of it.
pub struct Query {
    /// Relative to the shared directory.
    pub path: PathBuf,
    pub size: u64,
    /// Some of its pages, by their offsets.
    pub pages: Vec<(u64, [u8; PAGE])>,
    /// Read the file into memory, instead of keeping it open.
    pub read_now: bool,
}

pub struct Found {
    pub file: HostFile,
    pub build_id: Option<Vec<u8>>,
    pub contents: Contents,
}

pub struct HostFiles(Sender<(Query, Sender<Option<Found>>)>);

impl HostFiles {
    /// The thread ends when this is dropped.
    pub fn start(vm: &VmInfo) -> io::Result<Self> {
        let (requests, received) = mpsc::channel::<(Query, Sender<_>)>();
        let (shares, confine) = (vm.shares.clone(), vm.confine.clone());
        let (started, is_confined) = mpsc::channel();
        thread::Builder::new().name("recording".into()).spawn(move || {
            _ = started.send(confine(None));
            for (query, reply) in received {
                _ = reply.send(shares.iter().find_map(|share| open(share, &query)));
            }
        })?;
        is_confined.recv().map_err(io::Error::other)?.map(|()| Self(requests))
    }

    pub fn find(&self, query: Query) -> Option<Found> {
        let (reply, found) = mpsc::channel();
        self.0.send((query, reply)).ok()?;
        found.recv_timeout(TIMEOUT).ok()?
    }
}

fn open(share: &Path, query: &Query) -> Option<Found> {
    let path = share.join(&query.path);
    let metadata = path.metadata().ok().filter(|it| it.is_file() && it.len() == query.size)?;
    let host = HostFile { path, identity: identity(&metadata) };
    let file = host.open()?;
    if query.pages.iter().any(|(offset, bytes)| read_page(&file, *offset) != Some(*bytes)) {
        return None;
    }
    let (build_id, contents) = if query.read_now {
        let mut bytes = Vec::with_capacity(query.size as usize);
        (&file)
            .take(query.size)
            .read_to_end(&mut bytes)
            .ok()
            .filter(|_| host.is_same_version(&file))?;
        (build_id(&bytes[..]), Contents::Bytes(bytes))
    } else {
        (build_id(&ReadCache::new(&file)), Contents::Open(file))
    };
    Some(Found { file: host, build_id, contents })
}

//! Identifies the programs and libraries (perf's DSOs) whose code runs, and keeps their contents as
//! they were at that time.

use std::fs::File;
use std::hash::BuildHasher;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use foldhash::quality::RandomState;
use introspect::{AddressSpace, Ext4Volume, Inode, Linux, Memory};
use object::{Object, ReadRef};
use x86::PAGE_SIZE;

use super::event::PAGE;
use super::host_files::{HostFile, HostFiles, Query};
use super::partial_elf::{self, Mapped, PartialElf};
use crate::output::perf_data::mmap::MAX_BUILD_ID;

/// Above this many files, those that are no longer mapped are evicted.
const MAX_FILES: usize = 4096;

/// Small host files are read at once, so that overwriting them loses nothing. Larger ones are kept
/// open.
const MAX_LOADED_FILE: u64 = 4 << 20;
const MAX_LOADED: u64 = 16 << 20;
const MAX_OPEN: usize = 128;

/// The total that is read from files that exist only in the guest's memory.
const MAX_LOADED_FROM_GUEST: u64 = 256 << 20;

/// A file on the guest's disk is copied whole up to this size, if the guest has all of it cached. The
/// vCPU waits meanwhile.
const MAX_CACHED_FILE: u64 = 16 << 20;

/// Otherwise it is read from that disk at the end, up to this size.
const MAX_DISK_FILE: u64 = 256 << 20;

/// A file's contents, if they are held apart from its path on the host.
#[derive(Debug, Default)]
pub enum Contents {
    #[default]
    None,
    Bytes(Vec<u8>),
    Open(File),
    /// For a file on the guest's own disk, of which its memory has only a part.
    Partial(PartialElf),
}

/// One version of a program or a library.
#[derive(Debug, Default)]
pub struct Dso {
    /// Unique to this version of the file.
    pub key: u64,
    /// The path in the guest, without the leading slash.
    pub path: PathBuf,
    pub size: u64,
    pub build_id: Option<Vec<u8>>,
    pub on_host: Option<HostFile>,
    /// The file system on the guest's disk that may have the rest of it, and its path there.
    pub on_disk: Option<(Ext4Volume, PathBuf)>,
    pub contents: Contents,
    /// The recording gets the whole file, not only the pages that run.
    pub is_copied_whole: bool,
}

impl Dso {
    pub fn without_contents(&self) -> Self {
        let (path, build_id) = (self.path.clone(), self.build_id.clone());
        let (on_host, on_disk) = (self.on_host.clone(), self.on_disk.clone());
        Self { path, build_id, on_host, on_disk, contents: Contents::None, ..*self }
    }
}

/// The page at `offset`, if the file reaches it. Beyond a file's end, its last page is zero.
pub fn read_page(file: &File, offset: u64) -> Option<[u8; PAGE]> {
    let mut bytes = [0; PAGE];
    matches!(file.read_at(&mut bytes, offset), Ok(1..)).then_some(bytes)
}

pub fn build_id<'a>(data: impl ReadRef<'a>) -> Option<Vec<u8>> {
    let id = object::File::parse(data).ok()?.build_id().ok()??;
    (1..=MAX_BUILD_ID).contains(&id.len()).then(|| id.into())
}

struct CacheEntry {
    /// Tells apart builds whose inodes look the same.
    first_page_hash: Option<u64>,
    with_contents: Weak<Dso>,
    without_contents: Arc<Dso>,
}

/// A page of a file, which a task is about to run.
pub struct RunningPage<'a> {
    pub task: u64,
    pub space: AddressSpace<'a>,
    pub address: u64,
    pub inode: Inode,
    pub offset: u64,
    pub bytes: &'a [u8; PAGE],
}

/// The DSOs that one session has seen.
pub struct DsoCache {
    host: Option<HostFiles>,
    /// Set for a flight recorder, which writes files long after it first sees them.
    keeps_contents: bool,
    entries: HashMap<Inode, CacheEntry>,
    hasher: RandomState,
}

impl DsoCache {
    pub fn new(host: Option<HostFiles>, keeps_contents: bool) -> Self {
        Self { host, keeps_contents, entries: HashMap::default(), hasher: RandomState::default() }
    }

    /// Returns the DSO of a page, and whether it is new. A new one
    /// is copied whole if it fits in `size_left` bytes. Files that are not ELF, or are mapped
    /// writable as by a JIT, give `None`.
    pub fn identify(
        &mut self,
        linux: &Linux,
        page: &RunningPage<'_>,
        size_left: u64,
    ) -> Option<(Arc<Dso>, bool)> {
        let RunningPage { task, inode, offset, bytes, .. } = *page;
        let first = linux.cached_page(&inode, 0);
        if first.is_some_and(|it| !it.starts_with(&object::elf::ELFMAG))
            || linux.is_mapped_writable(&inode)
        {
            return None;
        }
        let first_page_hash = first.map(|it| self.hasher.hash_one(it));
        let is_same = |it: &&CacheEntry| {
            it.first_page_hash.zip(first_page_hash).is_none_or(|(old, new)| old == new)
        };
        if let Some(entry) = self.entries.get(&inode).filter(is_same) {
            let saved = (!self.keeps_contents).then(|| entry.without_contents.clone());
            if let Some(file) = saved.or_else(|| entry.with_contents.upgrade()) {
                return Some((file, false));
            }
        }
        if self.entries.len() >= MAX_FILES {
            self.entries.retain(|_, it| {
                it.with_contents.strong_count() + Arc::strong_count(&it.without_contents) > 1
            });
            if self.entries.len() >= MAX_FILES {
                return None;
            }
        }

        let inner_path = linux.path_in_file_system(&inode)?;
        let path = linux.mapped_path(&inode, task).unwrap_or_else(|| inner_path.clone());
        let mut file = Dso { path, size: inode.size, ..Dso::default() };
        let pages = first.map(|it| (0, it)).into_iter().chain([(offset, *bytes)]).collect();
        let room =
            self.load_contents(&mut file, linux, &inode, inner_path.clone(), pages).min(size_left);
        if file.on_host.is_none() && matches!(file.contents, Contents::None) {
            load_cached(&mut file, linux, page, room);
        }
        let has_contents = file.on_host.is_some() || matches!(file.contents, Contents::Bytes(_));
        file.is_copied_whole = has_contents && file.size <= size_left;
        if !has_contents && file.size <= size_left.min(MAX_DISK_FILE) {
            file.on_disk = linux.ext4_volume(&inode).map(|it| (it, inner_path));
        }
        file.key = match &file.on_host {
            Some(host) => self.hasher.hash_one((&file.path, host)),
            None => self.hasher.hash_one((&file.path, inode, first_page_hash)),
        };
        let file = Arc::new(file);
        let (with_contents, without_contents) =
            (Arc::downgrade(&file), file.without_contents().into());
        self.entries.insert(inode, CacheEntry { first_page_hash, with_contents, without_contents });
        Some((file, true))
    }

    /// Looks for the contents, in the guest's tmpfs or on the host. Returns how much more may be read
    /// from the guest.
    fn load_contents(
        &self,
        file: &mut Dso,
        linux: &Linux,
        inode: &Inode,
        path: PathBuf,
        pages: Vec<(u64, [u8; PAGE])>,
    ) -> u64 {
        let (mut loaded, mut open) = (file.size, 0);
        for other in self.entries.values().filter_map(|it| it.with_contents.upgrade()) {
            match &other.contents {
                Contents::None => {}
                Contents::Bytes(_) => loaded = loaded.saturating_add(other.size),
                Contents::Open(_) => open += 1,
                Contents::Partial(it) => loaded = loaded.saturating_add(it.tail.len() as u64),
            }
        }
        let room = MAX_LOADED_FROM_GUEST.saturating_sub(loaded - file.size);
        if linux.is_in_memory(inode) {
            if loaded <= MAX_LOADED_FROM_GUEST {
                // A page that is not cached is a hole.
                let page = |index| linux.cached_page(inode, index).unwrap_or([0; PAGE]);
                let mut bytes = Vec::with_capacity(file.size as usize + PAGE);
                (0..file.size.div_ceil(PAGE_SIZE)).for_each(|index| bytes.extend(&page(index)));
                bytes.truncate(file.size as usize);
                (file.build_id, file.contents) = (build_id(&bytes[..]), Contents::Bytes(bytes));
            }
            return room;
        }
        let read_now = file.size <= MAX_LOADED_FILE && loaded <= MAX_LOADED;
        let query = Query { path, size: file.size, pages, read_now };
        if let Some(found) = self.host.as_ref().and_then(|host| host.find(query)) {
            (file.on_host, file.build_id) = (Some(found.file), found.build_id);
            if read_now || open < MAX_OPEN {
                file.contents = found.contents;
            }
        }
        room
    }
}

/// Takes what the guest's page cache has of a file, if that fits in `room` bytes.
fn load_cached(file: &mut Dso, linux: &Linux, running: &RunningPage<'_>, room: u64) {
    let page = |index| linux.unlocked_page(&running.inode, index);
    // The end is the part that is most often missing.
    let pages = (file.size <= room.min(MAX_CACHED_FILE))
        .then(|| (0..file.size.div_ceil(PAGE_SIZE)).rev().map(page).collect::<Option<Vec<_>>>());
    if let Some(mut pages) = pages.flatten() {
        pages.reverse();
        let mut bytes = pages.into_flattened();
        bytes.truncate(file.size as usize);
        (file.build_id, file.contents) = (build_id(&bytes[..]), Contents::Bytes(bytes));
        return;
    }
    let RunningPage { space, address, offset, .. } = *running;
    let read = |address, bytes: &mut [u8]| space.read(address, bytes);
    let mapped = Mapped { size: file.size, page: &page, read: &read, address, offset };
    if let Some((elf, id)) =
        partial_elf::rebuild(&mapped).filter(|it| it.0.tail.len() as u64 <= room)
    {
        (file.build_id, file.contents) = (id, Contents::Partial(elf));
    }
}

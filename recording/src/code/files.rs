//! Tells apart the files whose code runs, and holds on to each as it was then.

use std::collections::HashMap;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use introspect::{Inode, Linux};
use object::{Object, ReadRef};
use x86::PAGE_SIZE;

use super::host_files::{HostFile, HostFiles, Wanted};
use crate::note::PAGE;
use crate::perf_data::mappings::MAX_BUILD_ID;

/// Beyond this many, those whose code is not mapped are forgotten.
const MAX_FILES: usize = 4096;

/// Small files of the host's are read at once, so that writing over them loses nothing. Others are kept open.
const MAX_LOADED_FILE: u64 = 4 << 20;
const MAX_LOADED: u64 = 16 << 20;
const MAX_OPEN: usize = 128;

/// The same for files that exist only in the guest's memory.
const MAX_LOADED_FROM_GUEST: u64 = 256 << 20;

/// Where a file's bytes are, besides its place on the host.
#[derive(Debug, Default)]
pub enum Contents {
    #[default]
    None,
    Bytes(Vec<u8>),
    Open(File),
}

/// One version of a program or a library.
#[derive(Debug, Default)]
pub struct CodeFile {
    /// Equal only for the same version.
    pub key: u64,
    /// As the guest has it, without the leading slash.
    pub path: PathBuf,
    pub size: u64,
    pub build_id: Option<Vec<u8>>,
    pub on_host: Option<HostFile>,
    pub contents: Contents,
    /// A recording has room for all of it, and not only for the pages that run.
    pub is_copied: bool,
}

impl CodeFile {
    pub fn without_contents(&self) -> Self {
        let (path, build_id) = (self.path.clone(), self.build_id.clone());
        Self { path, build_id, on_host: self.on_host.clone(), contents: Contents::None, ..*self }
    }
}

pub(super) fn build_id<'a>(data: impl ReadRef<'a>) -> Option<Vec<u8>> {
    let id = object::File::parse(data).ok()?.build_id().ok()??;
    (1..=MAX_BUILD_ID).contains(&id.len()).then(|| id.into())
}

struct Known {
    /// A hash of the first page, which tells builds apart that the inode does not.
    header: Option<u64>,
    with_contents: Weak<CodeFile>,
    without_contents: Arc<CodeFile>,
}

/// The files that one recording has met.
pub struct CodeFiles {
    host: Option<HostFiles>,
    /// The contents are needed later, and not only when a file is first met.
    keeps_contents: bool,
    known: HashMap<Inode, Known>,
    hasher: RandomState,
}

impl CodeFiles {
    pub fn new(host: Option<HostFiles>, keeps_contents: bool) -> Self {
        Self { host, keeps_contents, known: HashMap::new(), hasher: RandomState::new() }
    }

    /// The file of which `task` runs the page at `offset`, and whether it is new. A new one is copied if it has at
    /// most `room` bytes. Files that are not programs, as a JIT's, do not count.
    pub fn identify(
        &mut self,
        linux: &Linux,
        task: u64,
        (inode, offset): (Inode, u64),
        page: &[u8; PAGE],
        room: u64,
    ) -> Option<(Arc<CodeFile>, bool)> {
        let first = linux.cached_page(&inode, 0);
        if first.is_some_and(|it| !it.starts_with(&object::elf::ELFMAG))
            || linux.is_mapped_writable(&inode)
        {
            return None;
        }
        let header = first.map(|it| self.hasher.hash_one(it));
        let is_same = |it: &&Known| it.header.zip(header).is_none_or(|(old, new)| old == new);
        if let Some(known) = self.known.get(&inode).filter(is_same) {
            let saved = (!self.keeps_contents).then(|| known.without_contents.clone());
            if let Some(file) = saved.or_else(|| known.with_contents.upgrade()) {
                return Some((file, false));
            }
        }
        if self.known.len() >= MAX_FILES {
            self.known.retain(|_, it| {
                it.with_contents.strong_count() + Arc::strong_count(&it.without_contents) > 1
            });
            if self.known.len() >= MAX_FILES {
                return None;
            }
        }

        let in_share = linux.path_in_file_system(&inode)?;
        let path = linux.mapped_path(&inode, task).unwrap_or_else(|| in_share.clone());
        let mut file = CodeFile { path, size: inode.size, ..CodeFile::default() };
        let pages = first.map(|it| (0, it)).into_iter().chain([(offset, *page)]).collect();
        self.fill(&mut file, linux, &inode, in_share, pages);
        let has_contents = file.on_host.is_some() || !matches!(file.contents, Contents::None);
        file.is_copied = has_contents && file.size <= room;
        file.key = match &file.on_host {
            Some(host) => self.hasher.hash_one((&file.path, host)),
            None => self.hasher.hash_one((&file.path, inode, header)),
        };
        let file = Arc::new(file);
        let (with_contents, without_contents) =
            (Arc::downgrade(&file), file.without_contents().into());
        self.known.insert(inode, Known { header, with_contents, without_contents });
        Some((file, true))
    }

    /// Looks for the contents, in the guest's memory or on the host.
    fn fill(
        &self,
        file: &mut CodeFile,
        linux: &Linux,
        inode: &Inode,
        path: PathBuf,
        pages: Vec<(u64, [u8; PAGE])>,
    ) {
        let (mut loaded, mut open) = (file.size, 0);
        for other in self.known.values().filter_map(|it| it.with_contents.upgrade()) {
            match other.contents {
                Contents::None => {}
                Contents::Bytes(_) => loaded = loaded.saturating_add(other.size),
                Contents::Open(_) => open += 1,
            }
        }
        if linux.is_in_memory(inode) {
            if loaded <= MAX_LOADED_FROM_GUEST {
                // A page that is not cached is a hole.
                let page = |index| linux.cached_page(inode, index).unwrap_or([0; PAGE]);
                let mut bytes = Vec::with_capacity(file.size as usize + PAGE);
                (0..file.size.div_ceil(PAGE_SIZE)).for_each(|index| bytes.extend(&page(index)));
                bytes.truncate(file.size as usize);
                (file.build_id, file.contents) = (build_id(&bytes[..]), Contents::Bytes(bytes));
            }
            return;
        }
        let loads = file.size <= MAX_LOADED_FILE && loaded <= MAX_LOADED;
        let wanted = Wanted { path, size: file.size, pages, loads };
        if let Some(found) = self.host.as_ref().and_then(|host| host.find(wanted)) {
            (file.on_host, file.build_id) = (Some(found.file), found.build_id);
            if loads || open < MAX_OPEN {
                file.contents = found.contents;
            }
        }
    }
}

//! Tracks the code pages of the kernel and of each process, and records how they change.

use std::collections::HashSet;
use std::hash::BuildHasher;
use std::sync::Arc;

use flow::MappedCode;
use introspect::{AddressSpace, Inode, Memory, is_kernel_address};
use x86::{PAGE_SIZE, VcpuState};

use super::dso::{Contents, Dso, RunningPage};
use super::event::{CodePage, EventKind, PAGE, SidebandEvent};
use super::page_version::PageVersion;
use super::{Process, Sideband};
use crate::format::PAGE_TAIL;
use crate::output::Output;

/// Above this many tracked pages, processes are evicted, idle ones first.
const MAX_PAGES: usize = 1 << 16;

/// A file-backed page that differs in more bytes than this is treated as new code, not as patched.
const MAX_PATCHED_BYTES: usize = 256;

/// Further vCPUs share slots, and at worst have a page compared again.
const VERSION_SLOTS: usize = 4;

/// A code page as it was last recorded.
pub(super) struct TrackedPage {
    version: PageVersion,
    /// The TSC of its last change.
    since: u64,
    /// Its inode and offset in the guest's page cache.
    page_cache: Option<(Inode, u64)>,
    has_tail: bool,
    /// The [versions](MappedCode::version) that it is known to hold, by the vCPU's number.
    holds: [Option<u64>; VERSION_SLOTS],
}

impl Sideband {
    /// Records the page at `address` if it is new or has changed. Returns the TSC of its last
    /// change, or `None` if it is not mapped.
    pub fn record_code(
        &mut self,
        state: &VcpuState,
        process: Process,
        address: u64,
        tsc: u64,
    ) -> Option<u64> {
        let process = Some(process).filter(|_| !is_kernel_address(address));
        let previous = address.wrapping_sub(PAGE_SIZE);
        let is_tail_of_previous = process
            .and_then(|it| self.tracked_page(Some(it.pid), previous))
            .is_some_and(|it| !it.version.is_in_file());
        let since = self.record_page(state, process, address, tsc)?;
        Some(since).max(
            is_tail_of_previous.then(|| self.record_page(state, process, previous, tsc)).flatten(),
        )
    }

    /// Notes that the user page which has just been recorded for `pid` holds this `code`.
    pub fn note_version(&mut self, state: &VcpuState, cpu: u8, pid: u32, code: MappedCode) {
        // The vCPU's TLB may be behind the page tables.
        let frame = AddressSpace { ram: &*self.ram, state }.translate(code.address);
        let tracked = self.pages.get_mut(&Some(pid)).and_then(|it| it.get_mut(&code.address));
        if let Some(tracked) = tracked.filter(|_| frame == Some(code.frame)) {
            tracked.holds[usize::from(cpu) % VERSION_SLOTS] = Some(code.version);
        }
    }

    /// What [`record_code`](Self::record_code) would return, if the version alone shows that there is no change.
    pub fn unchanged_since(&self, cpu: u8, pid: u32, code: MappedCode) -> Option<u64> {
        let pages = self.pages.get(&Some(pid))?;
        let tracked = pages.get(&code.address)?;
        (tracked.holds[usize::from(cpu) % VERSION_SLOTS] == Some(code.version)).then_some(())?;
        match pages.get(&code.address.wrapping_sub(PAGE_SIZE)) {
            Some(previous) if !previous.version.is_in_file() => {
                let has_tail =
                    tracked.version.bytes().starts_with(&previous.version.bytes()[PAGE..]);
                has_tail.then_some(tracked.since.max(previous.since))
            }
            _ => Some(tracked.since),
        }
    }

    fn tracked_page(&self, pid: Option<u32>, address: u64) -> Option<&TrackedPage> {
        self.pages.get(&pid)?.get(&address)
    }

    /// Handles a page that is no longer mapped: assumes that `pid` was forked from the last process
    /// with a page at `address`, and copies the pages that it lacks from there.
    pub fn inherit(&mut self, pid: u32, address: u64, tsc: u64) {
        let is_missing = |address| self.tracked_page(Some(pid), address).is_none();
        let parent = self.last_owners.get(&address).filter(|_| is_missing(address));
        let parent_pages = parent.and_then(|&it| self.pages.get(&Some(it))).into_iter().flatten();
        let inherited: Vec<_> = parent_pages
            .filter(|it| is_missing(*it.0))
            .map(|(&at, it)| (at, it.version.clone()))
            .collect();
        for (address, version) in inherited {
            let tracked = TrackedPage {
                version,
                since: tsc,
                page_cache: None,
                has_tail: false,
                holds: [None; _],
            };
            self.add_page(Some(pid), address, tracked);
        }
    }

    /// Whether this is a tracked page of the kernel image, which can be rescanned later.
    pub fn tracks_kernel_image_page(&self, address: u64) -> bool {
        self.linux
            .iter()
            .flatten()
            .any(|linux| linux.image.contains(&address) && linux.kernel_page_tables().is_some())
            && self.tracked_page(None, address).is_some()
    }

    /// Records the changes in all tracked kernel pages, and says whether there were any.
    pub fn rescan_kernel(&mut self, tsc: u64) -> bool {
        let pages: Vec<_> =
            self.pages.get(&None).iter().flat_map(|it| it.keys()).copied().collect();
        self.rescan_kernel_pages(pages.into_iter(), tsc)
    }

    /// Records the changes in these kernel pages, and says whether there were any.
    pub fn rescan_kernel_pages(&mut self, pages: impl Iterator<Item = u64>, tsc: u64) -> bool {
        let Some(linux) = self.linux.clone().flatten() else { return false };
        let Some(state) = linux.kernel_page_tables() else { return false };
        pages.filter(|&page| self.record_page(state, None, page, tsc) == Some(tsc)).count() > 0
    }

    fn record_page(
        &mut self,
        state: &VcpuState,
        process: Option<Process>,
        address: u64,
        tsc: u64,
    ) -> Option<u64> {
        let (space, pid) = (AddressSpace { ram: &*self.ram, state }, process.map(|it| it.pid));
        let (physical, mut bytes) = (space.translate(address)?, [0; PAGE + PAGE_TAIL]);
        self.ram.read(physical, &mut bytes[..PAGE])?;
        let linux = self.linux.as_ref().and_then(Option::as_ref);
        let page_cache = linux
            .filter(|_| pid.is_some())
            .and_then(|it| it.page_cache_lookup(address, physical, &mut bytes[..PAGE]));
        let tracked = self.tracked_page(pid, address);
        let unchanged = tracked.filter(|it| {
            it.page_cache == page_cache && it.version.bytes()[..PAGE] == bytes[..PAGE]
        });
        // A file-backed page needs no tail, because the file has the next page.
        if let Some(tracked) = unchanged.filter(|it| pid.is_none() || it.version.is_in_file()) {
            return Some(tracked.since);
        }
        let next = address.wrapping_add(PAGE_SIZE);
        let has_tail = pid.is_some()
            && space.is_executable(next)
            && space.read(next, &mut bytes[PAGE..]).is_some();
        if let Some(tracked) = tracked.filter(|_| !has_tail) {
            bytes[PAGE..].copy_from_slice(&tracked.version.bytes()[PAGE..]);
        }
        if let Some(tracked) = unchanged.filter(|it| it.version.bytes()[PAGE..] == bytes[PAGE..]) {
            return Some(tracked.since);
        }

        let linux = linux.cloned();
        if let Some(linux) = linux.as_ref().filter(|it| pid.is_none() && address >= it.image.end) {
            self.record_modules(linux);
        }
        let mut is_new_file = false;
        let file = linux.zip(process).zip(page_cache).and_then(|((linux, process), page_cache)| {
            let size_left = self.recording.as_ref().map_or(u64::MAX, |it| it.size_left() / 2);
            let (space, (inode, offset)) = (AddressSpace { ram: &*self.ram, state }, page_cache);
            let (task, bytes) = (process.task, bytes.first_chunk()?);
            let page = RunningPage { task, space, address, inode, offset, bytes };
            let (file, is_new) = self.dsos.identify(&linux, &page, size_left)?;
            if let (Contents::Partial(elf), Some(recording)) = (&file.contents, &self.recording) {
                recording.charge((PAGE + elf.tail.len()) as u64);
            }
            if let Some(recording) = self.recording.as_ref().filter(|_| is_new) {
                recording.charge(file.on_disk.as_ref().map_or(0, |_| file.size));
            }
            is_new_file = is_new;
            Some((file, page_cache.1))
        });
        if file.is_none()
            && let Some(since) =
                self.record_patches(pid, address, &bytes, has_tail, page_cache, tsc)
        {
            return Some(since);
        }
        let new_file = file.clone().filter(|it| is_new_file && it.0.is_copied_whole).map(|it| it.0);
        let version = PageVersion::new(self.intern(&bytes, file, pid.is_none()));
        self.add_page(
            pid,
            address,
            TrackedPage { version, since: tsc, page_cache, has_tail, holds: [None; _] },
        );
        new_file.inspect(|file| self.wait_for_copy(file));
        Some(tsc)
    }

    /// Records a tracked page's changes as patches. `None` if the page should be recorded whole.
    fn record_patches(
        &mut self,
        pid: Option<u32>,
        address: u64,
        bytes: &[u8],
        has_tail: bool,
        page_cache: Option<(Inode, u64)>,
        tsc: u64,
    ) -> Option<u64> {
        let tracked = self.pages.get_mut(&pid)?.get_mut(&address)?;
        let mut bytes = bytes.to_vec();
        if tracked.version.is_in_file() {
            bytes[PAGE..].copy_from_slice(&tracked.version.bytes()[PAGE..]);
            let differing = tracked.version.bytes().iter().zip(&bytes).filter(|it| it.0 != it.1);
            (differing.count() <= MAX_PATCHED_BYTES).then_some(())?;
        } else if has_tail && !tracked.has_tail {
            // vDSO pages are recognised only when they are recorded whole.
            return None;
        }
        let version = &mut tracked.version;
        let patches = if pid.is_some() { version.remap(&bytes) } else { version.text_poke(&bytes) };
        (tracked.page_cache, tracked.holds) = (page_cache, [None; _]);
        tracked.since = if patches.is_empty() { tracked.since } else { tsc };
        let since = tracked.since;
        patches
            .into_iter()
            .for_each(|patch| self.publish(tsc, EventKind::Patch { pid, address, patch }));
        Some(since)
    }

    /// Charges a file's copy to the recording, and stalls the vCPU so that it cannot overwrite the
    /// file before the copy is made.
    fn wait_for_copy(&self, file: &Dso) {
        self.recording.iter().for_each(|it| it.charge(file.size));
        if !matches!(file.contents, Contents::Bytes(_)) {
            self.outputs.iter().for_each(Output::wait_for_sideband);
        }
    }

    fn add_page(&mut self, pid: Option<u32>, address: u64, tracked: TrackedPage) {
        let tsc = tracked.since;
        if self.page_count >= MAX_PAGES {
            self.evict_idle_processes(tsc);
        }
        self.publish(tsc, EventKind::Code { pid, address, page: tracked.version.page.clone() });
        for patch in tracked.version.mappings() {
            self.publish(tsc, EventKind::Patch { pid, address, patch });
        }
        if self.last_owners.len() >= MAX_PAGES {
            self.last_owners.clear();
        }
        self.last_owners.extend(pid.map(|pid| (address, pid)));
        let old = self.pages.entry(pid).or_default().insert(address, tracked);
        self.page_count += usize::from(old.is_none());
    }

    /// Shares equal pages. Those of different files stay apart, because their symbols differ.
    fn intern(
        &mut self,
        bytes: &[u8],
        file: Option<(Arc<Dso>, u64)>,
        is_kernel: bool,
    ) -> Arc<CodePage> {
        if self.by_hash.len() >= 2 * MAX_PAGES {
            self.by_hash.clear();
        }
        let origin = |file: &Option<(Arc<Dso>, u64)>| file.as_ref().map(|it| (it.0.key, it.1));
        let slot = self.by_hash.entry(self.hasher.hash_one((bytes, origin(&file)))).or_default();
        let existing =
            slot.upgrade().filter(|it| *it.bytes == *bytes && origin(&it.file) == origin(&file));
        existing.unwrap_or_else(|| {
            if !is_kernel && file.as_ref().is_none_or(|it| !it.0.is_copied_whole) {
                self.recording.iter().for_each(|it| it.charge(bytes.len() as u64));
            }
            self.next_id += 1;
            let page = Arc::new(CodePage { id: self.next_id, bytes: bytes.into(), file });
            *slot = Arc::downgrade(&page);
            page
        })
    }

    pub fn evict(&mut self, pid: Option<u32>, tsc: u64) {
        if let Some(pages) = self.pages.remove(&pid) {
            self.page_count -= pages.len();
            self.history
                .iter_mut()
                .for_each(|it| it.push(SidebandEvent { tsc, kind: EventKind::Evict { pid } }));
        }
    }

    /// Whether pages of running code were evicted since the last call. If so, every vCPU must
    /// report its code again.
    pub fn take_evicted_running(&mut self) -> bool {
        std::mem::take(&mut self.has_evicted_running)
    }

    /// Evicts down to half the limit. Evicted pages are recorded again when they next run.
    fn evict_idle_processes(&mut self, tsc: u64) {
        let running: HashSet<_> = self.running.values().copied().collect();
        let mut pids: Vec<_> = self.pages.keys().copied().collect();
        pids.sort_by_key(|pid| {
            (pid.is_none(), pid.is_some_and(|pid| running.contains(&pid)), *pid)
        });
        for pid in pids {
            if self.page_count <= MAX_PAGES / 2 {
                break;
            }
            self.has_evicted_running |= pid.is_none_or(|pid| running.contains(&pid));
            self.evict(pid, tsc);
        }
    }
}

//! Which guest pages hold translated code, and how vCPUs learn that one has changed.
//!
//! Each vCPU has its own translations and its own TLB. Two rules keep them consistent with RAM:
//!
//! - No TLB holds a write entry for a page with code. Before a vCPU reads a page to translate it,
//!   it has every vCPU revoke such entries, and waits for those that are running.
//! - Every write that bypasses a TLB is reported afterwards, and if it touched code, every vCPU
//!   drops its translations of that page.

use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, fence};
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, RwLock};
use x86::PAGE_SIZE;

use crate::bus_lock::BusLock;

/// Code is tracked in lines of this size, so that data can share a page with it.
const LINE_SIZE: u64 = PAGE_SIZE / u64::BITS as u64;

/// A full queue is replaced by one [`Invalidation::DropEverything`].
const MAX_PENDING: usize = 4096;

/// What a vCPU must do before it runs translated code again. Addresses are physical.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Invalidation {
    /// Remove the TLBs' write entries for this page.
    RevokeWrites(u64),
    /// Drop the translations of this page.
    DropCode(u64),
    /// Drop all translations, and flush the TLBs.
    DropEverything,
}

impl Invalidation {
    /// Whether code has been overwritten.
    pub fn drops_code(self) -> bool {
        !matches!(self, Self::RevokeWrites(_))
    }
}

/// The invalidations that wait for one vCPU.
#[derive(Debug, Default)]
pub struct InvalidationQueue {
    pending: Mutex<Vec<Invalidation>>,
    has_pending: AtomicBool,
    /// Set while a `RevokeWrites` is pending.
    has_revocation: AtomicBool,
    running: AtomicBool,
}

impl InvalidationQueue {
    /// Whether [`drain`](Self::drain) would return anything.
    #[inline]
    pub fn has_pending(&self) -> bool {
        self.has_pending.load(SeqCst)
    }

    /// Whether any of that [drops code](Invalidation::drops_code).
    #[inline]
    pub fn has_dropped_code(&self) -> bool {
        self.has_pending() && self.pending.lock().iter().any(|it| it.drops_code())
    }

    /// Empties the queue. The caller applies the invalidations before its next write to guest memory.
    pub fn drain(&self) -> Vec<Invalidation> {
        let mut pending = self.pending.lock();
        self.has_pending.store(false, SeqCst);
        self.has_revocation.store(false, SeqCst);
        std::mem::take(&mut pending)
    }

    /// Nobody waits for a vCPU that is not running, so it must drain its queue before it writes again.
    #[inline]
    pub fn set_running(&self, running: bool) {
        self.running.store(running, SeqCst);
    }

    fn push(&self, invalidation: Invalidation) {
        let mut pending = self.pending.lock();
        if pending.len() == MAX_PENDING {
            *pending = vec![Invalidation::DropEverything];
        }
        pending.push(invalidation);
        self.has_pending.store(true, SeqCst);
        if matches!(invalidation, Invalidation::RevokeWrites(_)) {
            self.has_revocation.store(true, SeqCst);
        }
    }
}

/// The translated lines of every page of a VM.
pub struct CodeWatch {
    lines: Box<[AtomicU64]>,
    queues: Mutex<Vec<Weak<InvalidationQueue>>>,
    /// Held for reading from a store to a page with code until that is reported.
    stores: RwLock<()>,
    pub(crate) bus_lock: BusLock,
}

impl std::fmt::Debug for CodeWatch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("CodeWatch").finish_non_exhaustive()
    }
}

impl CodeWatch {
    /// Covers the physical addresses below `end`.
    pub(crate) fn new(end: u64) -> Self {
        let lines = (0..end / PAGE_SIZE).map(|_| AtomicU64::new(0)).collect();
        Self {
            lines,
            queues: Mutex::default(),
            stores: RwLock::default(),
            bus_lock: BusLock::default(),
        }
    }

    /// The number of pages covered.
    pub fn page_count(&self) -> usize {
        self.lines.len()
    }

    /// Adds a vCPU.
    pub fn subscribe(&self) -> Arc<InvalidationQueue> {
        let queue = Arc::default();
        let mut queues = self.queues.lock();
        queues.retain(|old| old.strong_count() != 0);
        queues.push(Arc::downgrade(&queue));
        queue
    }

    pub(crate) fn has_running_vcpu_besides(&self, own: &InvalidationQueue) -> bool {
        let runs = |it: Arc<InvalidationQueue>| !std::ptr::eq(&*it, own) && it.running.load(SeqCst);
        self.queues.lock().iter().filter_map(Weak::upgrade).any(runs)
    }

    /// Whether the page at the physical `address` has translated code.
    #[inline]
    pub fn has_code(&self, address: u64) -> bool {
        self.page(address).is_some_and(|lines| lines.load(SeqCst) != 0)
    }

    /// Starts to watch `bytes`, which lie in one page. They are safe to read on return, and
    /// `own` must be drained.
    pub fn watch(&self, bytes: Range<u64>, own: &InvalidationQueue) {
        let Some(lines) = self.page(bytes.start) else { return };
        let queues = self.queues.lock();
        let all_queues = || queues.iter().filter_map(Weak::upgrade);
        if lines.fetch_or(line_mask(&bytes), SeqCst) == 0 {
            let page = bytes.start & !(PAGE_SIZE - 1);
            all_queues().for_each(|queue| queue.push(Invalidation::RevokeWrites(page)));
        }
        // An earlier watcher's revocation may still be under way, so wait whoever asked for it.
        let may_write = |queue: &Arc<InvalidationQueue>| {
            !std::ptr::eq(&**queue, own)
                && queue.has_revocation.load(SeqCst)
                && queue.running.load(SeqCst)
        };
        let mut writers: Vec<_> = all_queues().filter(may_write).collect();
        drop(queues);
        if !writers.is_empty() {
            own.set_running(false);
            while !writers.is_empty() {
                std::thread::yield_now();
                writers.retain(may_write);
            }
            own.set_running(true);
            self.yield_to_bus_lock(own);
        }
    }

    /// To be held while a vCPU stores to a page with code, and reports that.
    pub fn begin_store(&self) -> impl Sized {
        self.stores.read()
    }

    /// While this is held, no vCPU changes a page with code, and every vCPU has been told of all
    /// earlier changes. So none will start a translation of other bytes than can now be read.
    pub fn exclude_stores(&self) -> impl Sized {
        self.stores.write()
    }

    /// Returns once every vCPU has been told of the stores to code that could be read so far.
    #[inline]
    pub fn wait_for_stores(&self) {
        if self.stores.is_locked() {
            drop(self.exclude_stores());
        }
    }

    /// Stops watching every page. Each vCPU must drop its translations before it runs again.
    pub fn clear(&self) {
        self.lines.iter().for_each(|lines| lines.store(0, Relaxed));
    }

    /// Reports that `len` bytes at `address` have been written.
    pub(crate) fn written(&self, mut address: u64, len: u64) {
        // Either a watcher reads the new bytes, or the loads below see its lines.
        fence(SeqCst);
        let end = address + len;
        while address < end {
            let page = address & !(PAGE_SIZE - 1);
            let bytes = address..end.min(page + PAGE_SIZE);
            if let Some(lines) = self.page(page)
                && lines.load(SeqCst) & line_mask(&bytes) != 0
            {
                let queues = self.queues.lock();
                for queue in queues.iter().filter_map(Weak::upgrade) {
                    queue.push(Invalidation::DropCode(page));
                }
                lines.store(0, SeqCst);
            }
            address = bytes.end;
        }
    }

    #[inline]
    fn page(&self, address: u64) -> Option<&AtomicU64> {
        self.lines.get((address / PAGE_SIZE) as usize)
    }
}

/// A bit for each 64-byte line that `bytes`, which lie in one page, touch.
#[inline]
pub fn line_mask(bytes: &Range<u64>) -> u64 {
    let line = |address: u64| address % PAGE_SIZE / LINE_SIZE;
    u64::MAX << line(bytes.start) & u64::MAX >> (63 - line(bytes.end - 1))
}

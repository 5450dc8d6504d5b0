//! Which guest pages hold translated code, and how vCPUs hear that one has changed.
//!
//! Each vCPU has its own translations and its own TLB. Two rules keep them true to RAM:
//!
//! - No TLB holds a write entry for a page with code. Before a vCPU reads a page to translate it,
//!   it has every vCPU revoke such entries, and waits for those that are running.
//! - Every write that bypasses a TLB is reported afterwards, and if it touched code, every vCPU
//!   drops its translations of that page.

use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, fence};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use x86::PAGE_SIZE;

use crate::bus_lock::BusLock;

/// Code is tracked in lines of this size, so that data can share a page with it.
const LINE_SIZE: u64 = PAGE_SIZE / u64::BITS as u64;

/// A vCPU that sleeps through more notices than this starts afresh instead.
const MAX_NOTICES: usize = 4096;

/// What a vCPU must do before it runs translated code again. Pages go by physical address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    RevokeWrites(u64),
    DropCode(u64),
    DropEverything,
}

/// The notices for one vCPU.
#[derive(Debug, Default)]
pub struct Mailbox {
    notices: Mutex<Vec<Notice>>,
    has_notices: AtomicBool,
    /// Set while a `RevokeWrites` waits to be collected.
    owes_revocation: AtomicBool,
    running: AtomicBool,
}

impl Mailbox {
    #[inline]
    pub fn has_notices(&self) -> bool {
        self.has_notices.load(SeqCst)
    }

    /// Takes the notices. The caller acts on them before its next write to guest memory.
    pub fn collect(&self) -> Vec<Notice> {
        let mut notices = self.notices.lock();
        self.has_notices.store(false, SeqCst);
        self.owes_revocation.store(false, SeqCst);
        std::mem::take(&mut notices)
    }

    /// Nobody waits for a vCPU that is not running, so it must collect before it writes again.
    pub fn set_running(&self, running: bool) {
        self.running.store(running, SeqCst);
    }

    fn post(&self, notice: Notice) {
        let mut notices = self.notices.lock();
        if notices.len() == MAX_NOTICES {
            *notices = vec![Notice::DropEverything];
        }
        notices.push(notice);
        self.has_notices.store(true, SeqCst);
        if matches!(notice, Notice::RevokeWrites(_)) {
            self.owes_revocation.store(true, SeqCst);
        }
    }
}

/// The translated lines of every page of a VM.
pub struct CodePages {
    lines: Box<[AtomicU64]>,
    mailboxes: Mutex<Vec<Weak<Mailbox>>>,
    pub bus_lock: BusLock,
}

impl std::fmt::Debug for CodePages {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("CodePages").finish_non_exhaustive()
    }
}

impl CodePages {
    /// Covers the physical addresses below `end`.
    pub fn new(end: u64) -> Self {
        let lines = (0..end / PAGE_SIZE).map(|_| AtomicU64::new(0)).collect();
        Self { lines, mailboxes: Mutex::default(), bus_lock: BusLock::default() }
    }

    /// The number of pages covered.
    pub fn len(&self) -> usize {
        self.lines.len()
    }

    /// Adds a vCPU.
    pub fn subscribe(&self) -> Arc<Mailbox> {
        let mailbox = Arc::default();
        let mut mailboxes = self.mailboxes.lock();
        mailboxes.retain(|old| old.strong_count() != 0);
        mailboxes.push(Arc::downgrade(&mailbox));
        mailbox
    }

    pub fn has_running_vcpu_besides(&self, own: &Mailbox) -> bool {
        let runs = |it: Arc<Mailbox>| !std::ptr::eq(&*it, own) && it.running.load(SeqCst);
        self.mailboxes.lock().iter().filter_map(Weak::upgrade).any(runs)
    }

    pub fn holds_code(&self, address: u64) -> bool {
        self.page(address).is_some_and(|lines| lines.load(SeqCst) != 0)
    }

    /// Starts to watch `bytes`, which lie in one page. They are safe to read on return, and
    /// `own` has notices to collect.
    pub fn watch(&self, bytes: Range<u64>, own: &Mailbox) {
        let Some(lines) = self.page(bytes.start) else { return };
        let mailboxes = self.mailboxes.lock();
        let everyone = || mailboxes.iter().filter_map(Weak::upgrade);
        if lines.fetch_or(line_mask(&bytes), SeqCst) == 0 {
            let page = bytes.start & !(PAGE_SIZE - 1);
            everyone().for_each(|mailbox| mailbox.post(Notice::RevokeWrites(page)));
        }
        // An earlier watcher's revocation may still be under way, so wait whoever asked for it.
        let may_write = |mailbox: &Arc<Mailbox>| {
            !std::ptr::eq(&**mailbox, own)
                && mailbox.owes_revocation.load(SeqCst)
                && mailbox.running.load(SeqCst)
        };
        let mut laggards: Vec<_> = everyone().filter(may_write).collect();
        drop(mailboxes);
        if !laggards.is_empty() {
            own.set_running(false);
            while !laggards.is_empty() {
                std::thread::yield_now();
                laggards.retain(may_write);
            }
            own.set_running(true);
            self.bus_lock.give_way(own);
        }
    }

    pub fn forget(&self) {
        self.lines.iter().for_each(|lines| lines.store(0, Relaxed));
    }

    /// Reports that `len` bytes at `address` have been written.
    pub fn written(&self, mut address: u64, len: u64) {
        // Either a watcher reads the new bytes, or the loads below see its lines.
        fence(SeqCst);
        let end = address + len;
        while address < end {
            let page = address & !(PAGE_SIZE - 1);
            let bytes = address..end.min(page + PAGE_SIZE);
            if let Some(lines) = self.page(page)
                && lines.load(SeqCst) & line_mask(&bytes) != 0
            {
                let mailboxes = self.mailboxes.lock();
                for mailbox in mailboxes.iter().filter_map(Weak::upgrade) {
                    mailbox.post(Notice::DropCode(page));
                }
                lines.store(0, SeqCst);
            }
            address = bytes.end;
        }
    }

    fn page(&self, address: u64) -> Option<&AtomicU64> {
        self.lines.get((address / PAGE_SIZE) as usize)
    }
}

pub fn line_mask(bytes: &Range<u64>) -> u64 {
    let line = |address: u64| address % PAGE_SIZE / LINE_SIZE;
    u64::MAX << line(bytes.start) & u64::MAX >> (63 - line(bytes.end - 1))
}

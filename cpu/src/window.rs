//! Decides when user code runs in a window, and fills the window as that code faults.
//!
//! Each mapping costs the host microseconds, so a window is left alone while it has cost more than it
//! has saved. The guest cannot tell, since a window holds only what the shadow page tables do.

use std::time::{Duration, Instant};

use memory::HUGE_PAGE;
use x86::PAGE_SIZE;

use crate::jit::{REGION_PAGES, WINDOWS, WindowPage};
use crate::shadow::{Region, page_index, region_start};
use crate::vcpu::{Core, Fallible};

/// In nanoseconds: what a window saves in the instructions of one record and for each miss in the TLB,
/// and what a signal costs.
const RECORD_GAIN: i64 = 2;
const MISS_GAIN: i64 = 50;
const SIGNAL_COST: i64 = 5_000;

/// A window is suspended at this loss, until it would have made that good at half its gain.
const MAX_LOSS: i64 = 20_000_000;
/// A new window starts suspended, at this loss. Linux gives one short process after another the same
/// CR3, and none of them would repay its mappings or the sharing of its RAM.
const FIRST_LOSS: i64 = 3_000_000;
/// Earlier gains make up for no more than this.
const MAX_BALANCE: i64 = 200_000_000;

/// Which address spaces get windows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WindowUse {
    /// None, as on a host that [cannot have any](crate::check_window_support).
    Never,
    /// Those that run for long, while that pays.
    #[default]
    WhereFaster,
    /// Each from its first instruction on, whatever that costs. That is for tests, and a replay
    /// must do the same.
    Always,
}

/// One window's gains less its costs.
#[derive(Clone, Copy)]
struct Account {
    balance: i64,
    is_suspended: bool,
}

impl Account {
    #[inline]
    fn credit(&mut self, nanoseconds: i64) {
        let gain = nanoseconds >> u32::from(self.is_suspended);
        self.balance = (self.balance + gain).min(MAX_BALANCE);
        self.is_suspended &= self.balance < 0;
    }
}

impl Default for Account {
    fn default() -> Self {
        Self { balance: -FIRST_LOSS, is_suspended: true }
    }
}

#[derive(Default)]
pub struct WindowPolicy {
    accounts: [Account; WINDOWS],
    pub usage: WindowUse,
    /// While an instruction that has faulted in the window is stepped: the pages that it accesses,
    /// and whether it writes them.
    accesses: Option<Vec<(u64, bool)>>,
}

impl WindowPolicy {
    #[inline]
    pub fn note_access(&mut self, address: u64, len: usize, write: bool) {
        if let Some(accesses) = &mut self.accesses {
            accesses.extend(
                [0, len.saturating_sub(1)].map(|it| (address.wrapping_add(it as u64), write)),
            );
        }
    }

    fn charge(&mut self, index: usize, nanoseconds: i64) {
        let account = &mut self.accounts[index];
        account.balance = (account.balance - nanoseconds).max(-2 * MAX_BALANCE);
        account.is_suspended |= account.balance < -MAX_LOSS;
    }

    fn is_suspended(&self, index: usize) -> bool {
        self.accounts[index].is_suspended && self.usage != WindowUse::Always
    }

    fn charge_time(&mut self, index: usize, time: Duration) {
        self.charge(index, time.as_nanos() as i64);
    }
}

impl Core<'_> {
    /// Must be called before user code is looked up.
    #[inline]
    pub fn choose_window(&mut self) {
        if self.windows.usage == WindowUse::Always && self.shadow.current().is_none() {
            self.force_shadow_tables();
        }
        // A page with a watchpoint must not be accessed unseen.
        let is_watched = self.has_breakpoints() || !self.watchpoints.is_empty();
        let is_allowed = self.windows.usage != WindowUse::Never && !is_watched;
        let wanted =
            self.shadow.current().filter(|&it| is_allowed && !self.windows.is_suspended(it));
        if wanted != self.jit.selected_window() && self.jit.select_window(wanted).is_err() {
            self.windows.usage = WindowUse::Never;
        }
    }

    /// Counts `records` of user code for the current address space's window, in use or not.
    #[inline]
    pub fn credit_window(&mut self, records: usize) {
        let Some(index) = self.shadow.current() else { return };
        self.windows.accounts[index].credit(records as i64 * RECORD_GAIN);
    }

    /// Counts a miss in the user's TLB that a window would have spared. Code that roams over much
    /// memory spends its time on those, and makes few records.
    #[inline]
    pub fn credit_tlb_miss(&mut self) {
        if let Some(index) = self.shadow.current().filter(|_| self.jit.selected_window().is_none())
        {
            self.windows.accounts[index].credit(MISS_GAIN);
        }
    }

    /// Readies a window for another address space.
    pub fn reset_window(&mut self, index: usize) {
        self.jit.clear_window(index);
        self.windows.accounts[index] = Account::default();
    }

    /// Must follow a change to the shadow of the `region` at `start`.
    pub fn restrict_window(&mut self, index: usize, start: u64, region: &Region) {
        if self.jit.window_region(index, start).is_some() {
            let began = Instant::now();
            self.jit.restrict_window(index, start, |page| region.allows(page));
            self.windows.charge_time(index, began.elapsed());
        }
    }

    /// Steps the instruction at RIP, which has faulted in the window, and maps what it has needed.
    #[cold]
    pub fn handle_window_fault(&mut self) -> Fallible {
        let index = self.jit.selected_window().expect("the block has run in one");
        let rip = self.state.rip;
        self.windows.charge(index, SIGNAL_COST);
        self.windows.accesses = Some(Vec::new());
        let outcome = self.step();
        let accesses = self.windows.accesses.take().filter(|_| outcome.is_ok());
        let mut is_useful = false;
        for (address, write) in accesses.into_iter().flatten() {
            is_useful |= self.fill_window(index, address, write);
        }
        if !is_useful {
            self.jit.count_useless_fault(rip);
        }
        outcome
    }

    /// Maps the page at `address`, with as many neighbours as one call can. Says whether the access
    /// lacked it, and may have it.
    fn fill_window(&mut self, index: usize, address: u64, write: bool) -> bool {
        let (start, own) = (region_start(address), page_index(address));
        let Some(region) =
            self.shadow.region(address).filter(|_| self.shadow.current() == Some(index))
        else {
            return false;
        };
        let mapped = self.jit.window_region(index, start);
        let missing = |page: usize| {
            let allowed = region.allows(page);
            let has_code = self.ram.code_watch().has_code(allowed.frame());
            let wanted = allowed.with_writable(allowed.writable() && !has_code);
            (!mapped.map_or(WindowPage::new(), |it| it[page]).covers(wanted)).then_some(wanted)
        };
        let Some(page) = missing(own).filter(|it| it.writable() || !write) else { return false };
        if !self.ram.can_share(page.frame()) {
            return false;
        }
        let in_huge_page = page.frame() as usize % HUGE_PAGE / PAGE_SIZE as usize;
        let precedes = |&by: &usize| missing(own - by).is_some_and(|it| it.after(by) == page);
        let follows = |&by: &usize| missing(own + by) == Some(page.after(by));
        let before = (1..=own.min(in_huge_page)).take_while(precedes).count();
        let after = (1..REGION_PAGES - own.max(in_huge_page)).take_while(follows).count();
        let first = WindowPage::of(page.frame() - before as u64 * PAGE_SIZE, page.writable());
        let pages = own - before..own + after + 1;

        if !self.ram.is_shared(page.frame()) {
            // Other vCPUs may begin to watch pages meanwhile, so this starts over.
            return !self.share_ram(index, page.frame()) || self.fill_window(index, address, write);
        }
        let began = Instant::now();
        for frame in (0..pages.len()).map(|it| first.after(it).frame()) {
            self.bus.on_tlb_fill(frame, first.writable());
        }
        if self.jit.map_in_window(start, pages, first).is_err() {
            self.windows.charge(index, 2 * MAX_BALANCE);
        }
        self.windows.charge_time(index, began.elapsed());
        true
    }

    /// Says whether it has. It is done once for all windows, so no window is charged for it.
    fn share_ram(&mut self, index: usize, frame: u64) -> bool {
        let (ram, own, mut outcome) = (self.ram, self.invalidations, None);
        self.bus.without_devices(&mut || {
            let _other_vcpus_wait = ram.code_watch().lock_bus(own);
            outcome = Some(ram.share(frame));
        });
        self.apply_invalidations();
        match outcome {
            Some(Ok(())) => return true,
            Some(Err(_)) => self.windows.usage = WindowUse::Never,
            None => self.windows.charge(index, MAX_LOSS / 4),
        }
        false
    }
}

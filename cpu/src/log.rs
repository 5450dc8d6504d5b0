//! The branch log, which is also the budget: a slice ends when its part of the log is full.

use flow::{Batch, Branch, Detail, Event, Kind, Outcomes, TraceContext};

use crate::host::frame::LOG_RECORDS;
use crate::vcpu::Core;

const RECORD_SIZE: i64 = size_of::<Branch>() as i64;

/// Slices do not shrink below this, however little room a sink has.
const MIN_RECORDS: u64 = 8;

/// For so many slices after their last use, blocks go on logging targets. That spans the gaps of a
/// per-thread event, at each of which everything would otherwise be translated again.
const TARGETS_PATIENCE: u32 = 1 << 18;

/// The stretch of execution between two chances for a signal.
#[derive(Default)]
pub struct Slice {
    first_record: usize,
    traced: bool,
    /// A whole block might hold more instructions than the sinks allow.
    pub steps: bool,
    /// The bus may have a new signal.
    pub poll_due: bool,
    /// An interrupt may be waiting for RFLAGS.IF.
    pub awaits_window: bool,
    /// The PAUSE instructions since the thread last offered its core to others.
    pub pauses: u32,
}

impl Core<'_> {
    /// Empties the log, and sizes the next slice by what the sinks want now.
    pub fn start_slice(&mut self) {
        let demand = self.bus.demand();
        // A record seldom makes more trace than its own size.
        let fitting = (demand.room / RECORD_SIZE as u64).clamp(MIN_RECORDS, LOG_RECORDS as u64);
        let allowed = demand.instructions / u64::from(Branch::MAX_INSTRUCTIONS);
        let records = fitting.min(allowed).max(1) as usize;
        self.choose_translation(demand.detail == Detail::Targets);
        self.slice.first_record = LOG_RECORDS - records;
        self.slice.traced = !demand.is_off();
        self.slice.steps = allowed == 0;
        self.slice.poll_due = true;
        self.arena.log_position = -(records as i64) * RECORD_SIZE;
    }

    #[inline]
    fn choose_translation(&mut self, wants_targets: bool) {
        let before = self.cache.targets_patience;
        let after = if wants_targets { TARGETS_PATIENCE } else { before.saturating_sub(1) };
        self.cache.targets_patience = after;
        if (before == 0) != (after == 0) {
            self.cache.drop_everything(self.arena);
        }
    }

    pub fn end_slice(&mut self) {
        if self.slice.traced {
            self.report(Event::At(self.linear_ip()));
        } else {
            self.start_slice();
        }
    }

    /// Delivers the log and then `end`, if anyone traces.
    #[inline]
    pub fn report(&mut self, end: Event) {
        if self.slice.traced {
            if !self.bus.demand().is_off() {
                let branches = &self.arena.log[self.slice.first_record..self.next_record()];
                self.bus.flow(Batch { branches, end, tsc: self.bus.tsc() });
            }
            self.start_slice();
        }
    }

    /// Tells the bus of the pages that are new to it, and says whether there were any.
    #[inline]
    pub fn report_code_pages(&mut self) -> bool {
        let has_news = !self.cache.unannounced.is_empty();
        if has_news {
            self.report(Event::At(self.linear_ip()));
            self.cache
                .unannounced
                .drain(..)
                .for_each(|page| self.bus.on_code_page(self.state, page));
        }
        has_news
    }

    #[inline]
    pub fn log_is_full(&self) -> bool {
        self.arena.log_position >= 0
    }

    #[inline]
    pub fn log(&mut self, outcomes: Outcomes, kind: Kind, address: u64, instructions: u8) {
        let index = self.next_record();
        self.arena.log[index] =
            Branch::new(outcomes, kind, address).with_instructions(instructions);
        self.arena.log_position += RECORD_SIZE;
    }

    fn next_record(&self) -> usize {
        (LOG_RECORDS as i64 + self.arena.log_position / RECORD_SIZE) as usize
    }

    #[inline]
    pub fn linear_ip(&self) -> u64 {
        self.state.code_address(self.state.rip)
    }

    #[inline]
    pub fn place(&self) -> TraceContext {
        TraceContext::of(self.state)
    }
}

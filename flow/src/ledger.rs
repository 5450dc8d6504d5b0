//! The ledger: every gap in a trace, by vCPU, sink and cause.
//!
//! Times are the guest's TSC. The size of a gap is given only where it is known.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

/// How many gaps an account lists. The totals count all.
pub const LISTED_GAPS: usize = 1024;

/// Why trace was lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    /// The host's processor dropped packets, and said so with an OVF.
    HardwareOverflow,
    /// The host's AUX buffer filled before it was read.
    HostBufferFull,
    /// The guest's output reached a region with STOP.
    GuestBufferFull,
    /// The guest's output registers or tables were malformed.
    GuestOutputError,
    /// A sink on the host could not keep up, and was told to drop rather than to stall.
    SinkTooSlow,
    /// The user asked for the fault.
    Injected,
}

impl Cause {
    /// Every cause.
    pub const ALL: [Self; 6] = [
        Self::HardwareOverflow,
        Self::HostBufferFull,
        Self::GuestBufferFull,
        Self::GuestOutputError,
        Self::SinkTooSlow,
        Self::Injected,
    ];

    /// The name under which it is reported.
    pub const fn name(self) -> &'static str {
        match self {
            Self::HardwareOverflow => "hardware_overflow",
            Self::HostBufferFull => "host_buffer_full",
            Self::GuestBufferFull => "guest_buffer_full",
            Self::GuestOutputError => "guest_output_error",
            Self::SinkTooSlow => "sink_too_slow",
            Self::Injected => "injected",
        }
    }
}

/// A stretch of execution that a sink did not get.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gap {
    /// Why it was lost.
    pub cause: Cause,
    /// How many bytes the sink had been given before it.
    pub position: u64,
    /// When it began.
    pub began: u64,
    /// When tracing resumed, if it has.
    pub ended: Option<u64>,
    /// How many bytes were dropped, if they were ever made.
    pub bytes: Option<u64>,
}

/// The sum of some gaps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Total {
    /// Their number.
    pub gaps: u64,
    /// The length of those that have ended.
    pub ticks: u64,
    /// The size of those that have one.
    pub bytes: Option<u64>,
}

impl std::ops::Add for Total {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            gaps: self.gaps + other.gaps,
            ticks: self.ticks.saturating_add(other.ticks),
            bytes: self.bytes.into_iter().chain(other.bytes).reduce(u64::saturating_add),
        }
    }
}

/// Where the bytes of a sink on the host have gone. The first figure is the sum of the next four.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ByteCounts {
    /// All that the encoder made.
    pub produced: u64,
    /// Written out.
    pub delivered: u64,
    /// Waiting to be.
    pub buffered: u64,
    /// Replaced by newer trace, in a ring that is meant to.
    pub overwritten: u64,
    /// Dropped.
    pub lost: u64,
    /// How long the vCPU waited for the sink, in nanoseconds.
    pub stalled_ns: u64,
}

/// The contents of an [`LossRecorder`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SinkStats {
    /// The causes that have lost anything.
    pub totals: BTreeMap<Cause, Total>,
    /// The newest [`LISTED_GAPS`], oldest first.
    pub gaps: VecDeque<Gap>,
    /// The byte counts.
    pub balance: ByteCounts,
}

/// The gaps and the byte counts of one vCPU's trace to one sink. Clones share it.
#[derive(Clone, Debug, Default)]
pub struct LossRecorder(Arc<Mutex<SinkStats>>);

impl LossRecorder {
    /// Notes a gap that begins at time `tsc`, after `position` bytes. It ends any that is open.
    pub fn open_gap(&self, cause: Cause, position: u64, tsc: u64) {
        self.close_gap(tsc);
        let mut statement = self.0.lock();
        statement.totals.entry(cause).or_default().gaps += 1;
        if statement.gaps.len() == LISTED_GAPS {
            statement.gaps.pop_front();
        }
        statement.gaps.push_back(Gap { cause, position, began: tsc, ended: None, bytes: None });
    }

    /// Notes a gap that is over already, and lasted for `time`.
    pub fn note_gap(&self, cause: Cause, position: u64, time: Range<u64>) {
        self.open_gap(cause, position, time.start);
        self.close_gap(time.end);
    }

    /// Adds `bytes` to the size of the open gap.
    pub fn widen_gap(&self, bytes: u64) {
        self.amend_open_gap(|gap| {
            *gap.bytes.get_or_insert(0) += bytes;
            Total { bytes: Some(bytes), ..Total::default() }
        });
    }

    /// Ends the open gap, if there is one.
    pub fn close_gap(&self, tsc: u64) {
        self.amend_open_gap(|gap| {
            gap.ended = Some(tsc);
            Total { ticks: tsc.saturating_sub(gap.began), ..Total::default() }
        });
    }

    fn amend_open_gap(&self, amend: impl FnOnce(&mut Gap) -> Total) {
        let SinkStats { totals, gaps, .. } = &mut *self.0.lock();
        if let Some(gap) = gaps.back_mut().filter(|gap| gap.ended.is_none()) {
            let total = totals.entry(gap.cause).or_default();
            *total = *total + amend(gap);
        }
    }

    /// Changes the balance in one step, so that no reader sees it half changed.
    pub fn update_bytes(&self, change: impl FnOnce(&mut ByteCounts)) {
        change(&mut self.0.lock().balance);
    }

    /// A copy of its contents.
    pub fn stats(&self) -> SinkStats {
        self.0.lock().clone()
    }
}

/// The accounts of a machine. Clones share them.
#[derive(Clone, Debug, Default)]
pub struct Ledger(Arc<Mutex<BTreeMap<(u8, &'static str), LossRecorder>>>);

impl Ledger {
    /// The account of a vCPU with a kind of sink. Sinks of one kind that follow each other share it.
    pub fn account(&self, vcpu: u8, sink: &'static str) -> LossRecorder {
        self.0.lock().entry((vcpu, sink)).or_default().clone()
    }

    /// How many gaps a vCPU has had, with all its sinks.
    pub fn gaps(&self, vcpu: u8) -> u64 {
        let gaps = |account: &LossRecorder| {
            account.0.lock().totals.values().map(|it| it.gaps).sum::<u64>()
        };
        self.0.lock().iter().filter(|((own, _), _)| *own == vcpu).map(|(_, it)| gaps(it)).sum()
    }

    /// Each account's vCPU, sink and statement, in that order.
    pub fn statements(&self) -> Vec<(u8, &'static str, SinkStats)> {
        let accounts = self.0.lock();
        accounts.iter().map(|(&(vcpu, sink), account)| (vcpu, sink, account.stats())).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn totals_count_the_gaps_that_are_no_longer_listed() {
        let account = LossRecorder::default();
        for n in 0..2 * LISTED_GAPS as u64 {
            account.open_gap(Cause::SinkTooSlow, n, 10 * n);
            account.widen_gap(3);
            account.close_gap(10 * n + 4);
            account.close_gap(10 * n + 9);
        }
        let SinkStats { totals, gaps, .. } = account.stats();
        let total = Total { gaps: 2048, ticks: 4 * 2048, bytes: Some(3 * 2048) };
        assert_eq!(totals, [(Cause::SinkTooSlow, total)].into());
        assert_eq!((gaps.len(), gaps[0].position), (LISTED_GAPS, 1024));
    }

    #[test]
    fn a_gap_of_unknown_size_is_given_none() {
        let ledger = Ledger::default();
        ledger.account(1, "guest").open_gap(Cause::GuestBufferFull, 4096, 7);
        let [(1, "guest", statement)] = &ledger.statements()[..] else { panic!() };
        assert_eq!(
            statement.totals[&Cause::GuestBufferFull],
            Total { gaps: 1, ticks: 0, bytes: None }
        );
        assert_eq!(statement.gaps[0].ended, None);
    }
}

//! What each event means on a processor that has no pipeline, caches or predictor.

use flow::{Batch, Branch, Demand, Detail, Event as BatchEnd, Kind};

use crate::spec::{EventSelect, FIXED_COUNTERS};

/// The shortest batch to ask for before a counter of time overflows. Shorter ones would spend the
/// counted time on their own overhead.
const LEAST_TIMED_INSTRUCTIONS: u64 = 256;

/// The events that occur. The cache's references and misses never do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// Ticks of the TSC while the processor is not halted: both core and reference cycles.
    Cycles,
    /// Ticks of the crystal clock, likewise.
    BusCycles,
    Instructions,
    /// Branch instructions, near and far, but not INT.
    Branches,
    /// Indirect jumps and calls: the branches whose target neither the code nor a return stack gives.
    BranchMisses,
}

impl Event {
    pub const FIXED: [Self; FIXED_COUNTERS] = [Self::Instructions, Self::Cycles, Self::Cycles];

    /// The codes are the architectural ones. Thresholds and edges need a pipeline, and count nothing.
    pub fn selected(select: EventSelect) -> Option<Self> {
        match (select.event(), select.unit_mask()) {
            _ if select.counter_mask() != 0 || select.edge() => None,
            (0x3C, 0) => Some(Self::Cycles),
            (0x3C, 1) => Some(Self::BusCycles),
            (0xC0, 0) => Some(Self::Instructions),
            (0xC4, 0) => Some(Self::Branches),
            (0xC5, 0) => Some(Self::BranchMisses),
            _ => None,
        }
    }

    pub fn is_timed(self) -> bool {
        matches!(self, Self::Cycles | Self::BusCycles)
    }

    pub fn detail(self) -> Detail {
        if self == Self::Branches { Detail::Targets } else { Detail::Branches }
    }

    /// The demand that ends a batch at the last of `left` more events. An instruction makes at most one.
    pub fn demand_until(self, left: u64) -> Demand {
        let least = if self.is_timed() { LEAST_TIMED_INSTRUCTIONS } else { 1 };
        Demand { instructions: left.max(least), ..Demand::new(self.detail()) }
    }

    /// How often it occurred in a batch that began at time `since`.
    pub fn count(self, batch: &Batch<'_>, since: u64, crystal_ratio: u64) -> u64 {
        let records = batch.branches.iter().copied();
        match self {
            Self::Cycles => batch.tsc.saturating_sub(since),
            Self::BusCycles => (batch.tsc / crystal_ratio).saturating_sub(since / crystal_ratio),
            Self::Instructions => batch.instructions(),
            Self::Branches => {
                let far = matches!(batch.end, BatchEnd::FarJump(_) | BatchEnd::FarCallOrReturn(_));
                records.map(branches).sum::<u64>() + u64::from(far)
            }
            Self::BranchMisses => records.filter(|it| it.kind() == Kind::Jump).count() as u64,
        }
    }
}

/// The record that gives a call's target holds no instruction of its own.
fn branches(record: Branch) -> u64 {
    let jumps = record.kind() != Kind::Conditional || record.ends_with_direct_jump();
    u64::from(record.outcomes().count()) + u64::from(jumps && record.instructions() != 0)
}

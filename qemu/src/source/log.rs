//! The records of the batch that is under way.

use flow::{Branch, Demand, Detail, Kind, Outcomes};

use crate::block::Ending;

/// A batch ends once it has so many records: a few microseconds' worth.
const MAX_RECORDS: u64 = 512;
/// Batches do not shrink below this, however little room the unit has.
const MIN_RECORDS: u64 = 8;
/// Leaves room for two records of each block, and for those of the longest.
const CAPACITY: usize = 2 * MAX_RECORDS as usize + 64;

/// A block that has run to its end.
#[derive(Clone, Copy)]
pub struct Retired {
    pub ending: Ending,
    /// The address after its last instruction.
    pub end: u64,
    /// Where it has led.
    pub to: u64,
}

pub struct BranchLog {
    records: [Branch; CAPACITY],
    len: usize,
    limit: usize,
    /// The demand is for [`Detail::Targets`].
    pub has_targets: bool,
}

impl BranchLog {
    pub fn new() -> Self {
        Self { records: [Branch::default(); CAPACITY], len: 0, limit: 0, has_targets: false }
    }

    pub fn records(&self) -> &[Branch] {
        &self.records[..self.len]
    }

    /// With this many records, the batch is to end with the next block.
    pub fn limit(&self) -> usize {
        self.limit
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Empties the log, and sizes the next batch by `demand`.
    pub fn restart(&mut self, demand: Demand) {
        // A record seldom makes more trace than its own size.
        let fitting = (demand.room / size_of::<Branch>() as u64).clamp(MIN_RECORDS, MAX_RECORDS);
        let allowed = demand.instructions / u64::from(Branch::MAX_INSTRUCTIONS);
        (self.len, self.limit) = (0, fitting.min(allowed).saturating_sub(1) as usize);
        self.has_targets = demand.detail == Detail::Targets;
    }

    /// Logs `instructions` among which is no branch.
    pub fn push_count(&mut self, mut instructions: u16) {
        while instructions > 0 {
            let part = instructions.min(Branch::MAX_INSTRUCTIONS.into());
            self.push(Outcomes::NONE, Kind::Conditional, 0, part as u8);
            instructions -= part;
        }
    }

    pub fn push_block(&mut self, Retired { ending, end, to }: Retired, all: u16) {
        let instructions = all.min(Branch::MAX_INSTRUCTIONS.into()) as u8;
        self.push_count(all - u16::from(instructions));
        let address = match ending {
            Ending::Call | Ending::IndirectCall => end,
            Ending::IndirectJump | Ending::Return => to,
            Ending::Conditional if self.has_targets && to != end => to,
            Ending::Jump if self.has_targets => to,
            _ => 0,
        };
        self.push(ending.outcomes(to != end), ending.kind(), address, instructions);
        match ending {
            Ending::Call if self.has_targets => self.push(Outcomes::NONE, Kind::Conditional, to, 0),
            Ending::IndirectCall => self.push(Outcomes::NONE, Kind::Jump, to, 0),
            _ => {}
        }
    }

    /// The places after the last record.
    pub fn unused(&mut self) -> &mut [Branch] {
        &mut self.records[self.len..]
    }

    /// Logs what is in the first `count` of those.
    pub fn extend_by(&mut self, count: usize) {
        self.len += count;
    }

    #[inline]
    fn push(&mut self, outcomes: Outcomes, kind: Kind, address: u64, instructions: u8) {
        self.records[self.len] = Branch::tagged(Branch::tag(outcomes, kind, instructions), address);
        self.len += 1;
    }
}

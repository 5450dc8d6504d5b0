//! The places where translated code leaves, and why.

use flow::Outcomes;
use iced_x86::Instruction;

use crate::fpu::Xfeatures;
use crate::jit::TableId;

/// The site at which the lookup routine gives up. R14 holds the address to go on from.
pub const UNTRANSLATED_SITE: u32 = u32::MAX - 1;

/// The site at which a stub ends.
pub const STUB_SITE: u32 = u32::MAX - 2;

/// A guest instruction that has not run yet, and what its block has run but not logged.
#[derive(Clone, Copy, Debug)]
pub struct Position {
    /// The instruction's offset in its page.
    pub offset: u16,
    pub outcomes: Outcomes,
    pub retired: u8,
    /// What its pushes and pops have yet to add to RSP.
    pub stack: i16,
}

impl Position {
    /// The start of a block.
    pub fn start(offset: u16) -> Self {
        Self { offset, outcomes: Outcomes::NONE, retired: 0, stack: 0 }
    }
}

/// One exit of a block.
#[derive(Clone, Copy, Debug)]
pub struct Site {
    pub table: TableId,
    pub position: Position,
    /// The code offset of the exit, which a jump may replace.
    pub exit: u32,
    /// For a guard's exit, the code offset after the guard. For a link, that after the conditional
    /// branch or call which leads to the exit, or 0.
    pub resume: u32,
    pub reason: ExitReason,
}

impl Site {
    pub fn is_shared_check(&self, table: TableId) -> bool {
        self.table == table
            && matches!(self.reason, ExitReason::TlbMiss { check, .. } if check.shared)
    }
}

/// The TLB check of one access, or of the bytes that a group of them covers.
#[derive(Clone, Copy, Debug)]
pub struct Check {
    pub size: u16,
    pub write: bool,
    pub shared: bool,
    /// The write belongs to a later instruction, which may never run.
    pub speculative: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum ExitReason {
    /// The log is full.
    LogFull,
    /// Commit the record, go on at the position, and have the branch lead there from now on.
    Link,
    /// Commit the record, go on at R14, and have the branch lead to that block's entry from now on.
    LinkEntry,
    /// The TLB has no entry for the address in the guest register `gpr`, or else in R14. Resume
    /// with its addend in R15.
    TlbMiss { check: Check, gpr: Option<u8> },
    /// Resume with these components loaded.
    LoadFpu(Xfeatures),
    /// The instruction continues in a page that is not the one it was translated from.
    NextPage { generation: u32 },
    /// Step the instruction, which has this index if it need not be decoded again.
    Step(Option<u32>),
    /// The branch has led to a non-canonical address. Take back what it has done, and step it.
    BadTarget { records: u8, stack_change: i32 },
}

/// All that is known about the code in one segment of the cache.
#[derive(Default)]
pub struct Sites {
    /// The number of the first exit, which is the segment's code offset.
    pub base: u32,
    pub exits: Vec<Site>,
    /// The code offset from which each guest instruction can trap on the host, in ascending order.
    pub traps: Vec<(u32, TableId, Position)>,
    pub stepped: Vec<Instruction>,
}

impl Sites {
    /// The guest instruction that has trapped at this code offset.
    pub fn trapped_at(&self, offset: u32) -> (TableId, Position) {
        let (_, table, position) = self.traps[self.traps.partition_point(|it| it.0 <= offset) - 1];
        (table, position)
    }

    pub fn next_exit(&self) -> u32 {
        self.base + self.exits.len() as u32
    }
}

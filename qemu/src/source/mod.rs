//! The source of flow: works out from the start of each block how the one before it ended.

mod log;
mod queue;
#[cfg(test)]
mod tests;
mod wide;

use std::ops::Range;

pub use self::log::BranchLog;
use self::log::Retired;
pub use self::queue::BlockQueue;
use crate::block::{Block, Ending, Mode};

/// How a block was left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// By its last instruction.
    Ended(Ending),
    /// Before that instruction was complete.
    Early,
    /// For a place to which it cannot lead, as at an INIT. Nothing of it is logged.
    Diverted,
}

/// Where a vCPU has turned up, and what else is known of the block that it was in.
#[derive(Clone, Copy)]
pub struct Arrival {
    pub ip: u64,
    /// As [`Slot::last_length`](crate::api::Slot::last_length).
    pub last_length: u64,
    /// An exception was raised at `ip`.
    pub has_faulted: bool,
}

pub struct Source {
    /// The block that is running, less any instructions that have been logged, and the address after it.
    block: Block,
    end: u64,
    pub log: BranchLog,
    /// Simple blocks that have begun after that one. All else here is behind until they are taken.
    pub queue: BlockQueue,
}

impl Source {
    pub fn new() -> Self {
        Self { block: Block::new(), end: 0, log: BranchLog::new(), queue: BlockQueue::new() }
    }

    /// The mode of the block that is running.
    pub fn mode(&self) -> Mode {
        self.block.mode()
    }

    /// Whether that block may lead to another mode.
    pub fn is_far(&self) -> bool {
        matches!(self.block.ending(), Ending::FarJump | Ending::FarCallOrReturn | Ending::Rsm)
    }

    /// Says that `block` is running at `start`.
    #[inline]
    pub fn enter(&mut self, block: Block, start: u64) {
        (self.block, self.end) = (block, start.wrapping_add(block.size()));
    }

    /// Empties the queue. If it `is_allowed`, blocks may wait there up to the log's present limit.
    pub fn restart_queue(&mut self, is_allowed: bool) {
        let room = self.log.limit().saturating_sub(self.log.len() + self.block.extra_records());
        self.queue.restart(if is_allowed && self.block.is_simple() { room } else { 0 });
    }

    /// Does the work of [`leave`](Self::leave) and [`enter`](Self::enter) for the queued blocks from
    /// `next` on. Gives the index of the first to which the running block cannot have led by its end.
    pub fn advance(&mut self, mut next: usize) -> Option<usize> {
        while next < self.queue.len() {
            let (block, to) = (self.block, self.queue.get(next).1);
            if !self.can_lead_to(to) {
                return Some(next);
            }
            let retired = Retired { ending: block.ending(), end: self.end, to };
            self.log.push_block(retired, block.instructions());
            if !self.log.has_targets {
                next = wide::log_plain_blocks(&self.queue, next, &mut self.log);
            }
            let (block, start) = self.queue.get(next);
            self.enter(block, start);
            next += 1;
        }
        None
    }

    #[inline]
    fn can_lead_to(&self, to: u64) -> bool {
        let distance = to.wrapping_sub(self.end);
        match self.block.ending() {
            Ending::FallThrough | Ending::MovToCr3 => distance == 0,
            Ending::Conditional if distance == 0 => true,
            ending => !ending.is_direct() || self.block.can_branch_by(distance),
        }
    }

    /// Logs what has run of the block. `count` gives the number of instructions between two addresses.
    pub fn leave(&mut self, arrival: Arrival, count: impl FnOnce(Range<u64>) -> u16) -> Exit {
        let (block, to) = (self.block, arrival.ip);
        let (ending, end) = (block.ending(), self.end);
        let last_length = if block.marks_last() { arrival.last_length } else { block.size() };
        let is_exception_at_last = arrival.has_faulted && to == end.wrapping_sub(last_length);
        let can_lead_there =
            if ending == Ending::Int { is_exception_at_last } else { self.can_lead_to(to) };
        // A branch that only moves RIP cannot fault, so an exception at it is the trap after it.
        let last_has_faulted = is_exception_at_last
            && !matches!(ending, Ending::Conditional | Ending::Jump | Ending::Int);
        let has_ended = can_lead_there && arrival.last_length != 0 && !last_has_faulted;

        if !has_ended && to.wrapping_sub(self.logged_until()) < block.size() {
            self.run_until(to, count);
            Exit::Early
        } else if can_lead_there {
            if block.instructions() > 0 {
                self.log.push_block(Retired { ending, end, to }, block.instructions());
            }
            Exit::Ended(ending)
        } else {
            Exit::Diverted
        }
    }

    /// Logs the instructions before the one at `address`, which is within the block.
    pub fn run_until(&mut self, address: u64, count: impl FnOnce(Range<u64>) -> u16) {
        let (block, distance) = (self.block, address.wrapping_sub(self.logged_until()));
        if (1..block.size()).contains(&distance) {
            let done = count(self.logged_until()..address).min(block.instructions() - 1);
            self.log.push_count(done);
            let rest = block.with_size(block.size() - distance);
            self.enter(rest.with_instructions(block.instructions() - done), address);
        }
    }

    /// The address up to which the flow has been logged.
    pub fn logged_until(&self) -> u64 {
        self.end.wrapping_sub(self.block.size())
    }
}

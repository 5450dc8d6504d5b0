//! The last blocks and calls of a thread, and the addresses that its stack stands for.

use std::collections::VecDeque;
use std::ops::Range;

use pt::decode::BranchKind;

use super::{Frame, Thread};
use crate::decode::collector::{Event, Step};

const MAX_BLOCKS: usize = 4096;
const MAX_CALLS: usize = 256;

/// Deeper levels share a history with shallower ones.
const LEVELS: u32 = 8;

/// A frame, and an address within the instruction at which it stands.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Position {
    pub label: Option<u32>,
    pub address: Option<u64>,
}

/// The positions of `frames`, innermost first. The innermost stands at `address`.
pub fn positions(frames: &[Frame], mut address: Option<u64>) -> impl Iterator<Item = Position> {
    frames.iter().rev().filter_map(move |frame| {
        let caller = frame.returns_to.map(|it| it.wrapping_sub((!frame.is_interrupt).into()));
        let (label, address) = (frame.label(), std::mem::replace(&mut address, caller));
        label.map(|_| Position { label, address })
    })
}

/// What ran within one system call, interrupt or signal handler, or outside all.
#[derive(Clone, Default)]
pub struct Level {
    /// Newest last. A block that repeats is kept once.
    pub blocks: VecDeque<Range<u64>>,
    /// Each call's return address, and the function that it led to.
    pub calls: VecDeque<(u64, Option<u32>)>,
    ends_in_call: bool,
}

/// Keeps a level for each kernel entry under way, so that the handler of a fault does not push out
/// what led to it.
#[derive(Default)]
pub struct History {
    levels: [Level; LEVELS as usize],
    entries: u32,
}

fn push_bounded<T>(items: &mut VecDeque<T>, item: T, limit: usize) {
    if items.len() == limit {
        items.pop_front();
    }
    items.push_back(item);
}

impl History {
    pub fn add(&mut self, thread: &Thread, step: &Step) {
        let Event::Block { ip, ending, next, .. } = step.event else { return };
        let entries = thread.stack.entries();
        let level = &mut self.levels[(entries % LEVELS) as usize];
        if std::mem::replace(&mut self.entries, entries) < entries {
            level.blocks.clear();
            level.calls.clear();
        }
        if let Some((_, callee)) = level.calls.back_mut().filter(|_| level.ends_in_call) {
            *callee = thread.stack.frames().last().and_then(Frame::label);
        }
        if level.blocks.back() != Some(&(ip..next)) {
            push_bounded(&mut level.blocks, ip..next, MAX_BLOCKS);
        }
        level.ends_in_call = matches!(ending, BranchKind::Call | BranchKind::IndirectCall);
        if level.ends_in_call {
            push_bounded(&mut level.calls, (next, None), MAX_CALLS);
        }
    }

    /// The level in which a stack has so many kernel entries.
    pub fn level(&self, entries: u32) -> &Level {
        &self.levels[(entries % LEVELS) as usize]
    }
}

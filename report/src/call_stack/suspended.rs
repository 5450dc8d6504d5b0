//! Stacks that no thread is running on, such as those of coroutines, indexed by where they may
//! resume.

use std::collections::{BTreeMap, BTreeSet};

use super::thread_stack::Frame;

/// How many top frames are indexed. Coroutines share their switch functions, so a switch shows only
/// some returns later.
const KEYED_FRAMES: usize = 8;

/// Above this many frames in all, the oldest stacks are dropped. Most of those have ended.
const MAX_FRAMES: usize = 1 << 18;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    Address(u64),
    Function(u32),
}

#[derive(Default)]
pub struct SuspendedStacks {
    /// Each stack and its pid, by sequence number.
    stacks: BTreeMap<u64, (u32, Vec<Frame>)>,
    /// The pid, a key, how far below the top that is, and the stack's number.
    index: BTreeSet<(u32, Key, usize, u64)>,
    frames: usize,
    count: u64,
}

fn keys(frames: &[Frame]) -> impl Iterator<Item = (Key, usize)> {
    frames.iter().rev().take(KEYED_FRAMES).enumerate().flat_map(|(depth, frame)| {
        let addresses = [frame.returns_to, frame.longjmp_target].map(|it| it.map(Key::Address));
        let keys = addresses.into_iter().chain([frame.function().map(Key::Function)]);
        keys.flatten().map(move |key| (key, depth))
    })
}

impl SuspendedStacks {
    pub fn add(&mut self, pid: u32, frames: Vec<Frame>) {
        if frames.len() < 2 {
            return;
        }
        self.count += 1;
        self.frames += frames.len();
        self.index.extend(keys(&frames).map(|(key, depth)| (pid, key, depth, self.count)));
        self.stacks.insert(self.count, (pid, frames));
        while self.frames > MAX_FRAMES
            && let Some((&oldest, _)) = self.stacks.first_key_value()
        {
            self.remove(oldest);
        }
    }

    /// Removes the stack that has `key` nearest to its top. Of several, it takes the oldest.
    pub fn take(&mut self, pid: u32, key: Key) -> Option<Vec<Frame>> {
        let candidates = (pid, key, 0, 0)..(pid, key, KEYED_FRAMES, 0);
        self.remove(self.index.range(candidates).next()?.3)
    }

    fn remove(&mut self, number: u64) -> Option<Vec<Frame>> {
        let (pid, frames) = self.stacks.remove(&number)?;
        self.frames -= frames.len();
        keys(&frames).for_each(|(key, depth)| _ = self.index.remove(&(pid, key, depth, number)));
        Some(frames)
    }
}

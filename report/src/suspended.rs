//! The stacks that no thread is on, such as those of coroutines, by where they would go on.

use std::collections::{BTreeMap, BTreeSet};

use super::stack::Frame;

/// Coroutines share the functions in which they switch, so a switch shows only some returns later.
const KEYED_FRAMES: usize = 8;

/// Beyond so many in all, the oldest stacks are forgotten. Most of those have ended.
const MAX_FRAMES: usize = 1 << 18;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    Address(u64),
    Function(u32),
}

#[derive(Default)]
pub struct Suspended {
    /// By their numbers, which rise. Each has its pid.
    stacks: BTreeMap<u64, (u32, Vec<Frame>)>,
    /// The pid, a key, how far below the top that is, and the stack's number.
    index: BTreeSet<(u32, Key, usize, u64)>,
    frames: usize,
    count: u64,
}

fn keys(frames: &[Frame]) -> impl Iterator<Item = (Key, usize)> {
    frames.iter().rev().take(KEYED_FRAMES).enumerate().flat_map(|(depth, frame)| {
        let addresses = [frame.returns_to, frame.saved].map(|it| it.map(Key::Address));
        let keys = addresses.into_iter().chain([frame.function().map(Key::Function)]);
        keys.flatten().map(move |key| (key, depth))
    })
}

impl Suspended {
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

    /// Of those with the key nearest to their tops, the one that has waited longest.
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

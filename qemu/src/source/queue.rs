//! The blocks that have begun since the source last looked.
//!
//! The callback at each block only appends here. Making the records of many blocks at once is far cheaper.

use super::wide::LANES;
use crate::block::Block;

/// A power of two.
const CAPACITY: usize = 512;

pub struct BlockQueue {
    /// Both are longer than the queue, so that its last blocks fill a vector too.
    pub starts: [u64; CAPACITY + LANES],
    pub blocks: [u64; CAPACITY + LANES],
    len: usize,
    limit: usize,
}

impl BlockQueue {
    pub fn new() -> Self {
        Self { starts: [0; _], blocks: [0; _], len: 0, limit: 0 }
    }

    /// Says whether there was room.
    #[inline]
    pub fn push(&mut self, block: Block, start: u64) -> bool {
        let (has_room, at) = (self.len < self.limit, self.len % CAPACITY);
        if has_room {
            (self.starts[at], self.blocks[at], self.len) = (start, block.into(), self.len + 1);
        }
        has_room
    }

    /// Takes `count` blocks fewer from now on.
    #[inline]
    pub fn reserve(&mut self, count: usize) {
        self.limit = self.limit.saturating_sub(count);
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// A block, and its address.
    pub fn get(&self, index: usize) -> (Block, u64) {
        (self.blocks[index].into(), self.starts[index])
    }

    /// Empties it, and lets it take up to `limit` blocks.
    pub fn restart(&mut self, limit: usize) {
        (self.len, self.limit) = (0, limit.min(CAPACITY));
    }
}

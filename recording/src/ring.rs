//! The newest trace of one vCPU.

use std::collections::VecDeque;

use flow::ledger::Account;
use flow::{Batch, Event, TraceContext};
use pt::encoder::{Config, Encoder};
use pt::packet::find_psb;

/// How many bytes the account may lag behind.
const POSTING_PERIOD: u64 = 64 << 10;

pub struct Ring {
    encoder: Encoder,
    bytes: VecDeque<u8>,
    size: usize,
    account: Account,
    /// The bytes since the start, and those of them that the account has heard of.
    produced: u64,
    posted: (u64, u64),
    pub tsc: u64,
}

impl Ring {
    pub fn new(
        config: Config,
        size: usize,
        account: Account,
        place: TraceContext,
        tsc: u64,
    ) -> Self {
        let mut encoder = Encoder::new(config, place, tsc);
        let mut bytes = VecDeque::new();
        let produced = append(&mut bytes, size, encoder.begin());
        Self { encoder, bytes, size, account, produced, posted: (0, 0), tsc }
    }

    pub fn config(&self) -> &Config {
        self.encoder.config()
    }

    #[inline]
    pub fn flow(&mut self, batch: Batch<'_>) {
        if let Event::Gap { cause, .. } = batch.end {
            self.account.note_gap(cause, self.produced, self.tsc..batch.tsc);
        }
        self.tsc = batch.tsc;
        self.produced += append(&mut self.bytes, self.size, self.encoder.encode(batch));
        if self.produced - self.posted.0 >= POSTING_PERIOD {
            self.post();
        }
    }

    /// Makes decoders catch up, here, with whatever has been noted until `tsc`.
    pub fn synchronise(&mut self, tsc: u64) {
        if self.encoder.in_context() {
            self.produced += append(&mut self.bytes, self.size, self.encoder.synchronise(tsc));
        }
    }

    pub fn change_source(&mut self) {
        self.encoder.change_source();
    }

    /// At most `size` bytes that begin with a PSB, and end where the last batch did. As for Linux's
    /// own samples, the stream stops for this, and starts again at `tsc`.
    pub fn newest(&mut self, size: usize, tsc: u64) -> Vec<u8> {
        self.produced += append(&mut self.bytes, self.size, self.encoder.end());
        let mut newest: Vec<_> =
            self.bytes.range(self.bytes.len().saturating_sub(size)..).copied().collect();
        newest.drain(..find_psb(&newest).unwrap_or(newest.len()));
        self.produced += append(&mut self.bytes, self.size, self.encoder.begin_again(tsc));
        self.post();
        newest
    }

    /// Other rings may share the account.
    pub fn post(&mut self) {
        let now = (self.produced, self.bytes.len() as u64);
        let before = std::mem::replace(&mut self.posted, now);
        self.account.post(|balance| {
            balance.produced += now.0 - before.0;
            balance.buffered = balance.buffered + now.1 - before.1;
            balance.overwritten += (now.0 - now.1) - (before.0 - before.1);
        });
    }
}

/// What it still held counts as overwritten.
impl Drop for Ring {
    fn drop(&mut self) {
        self.bytes.clear();
        self.post();
    }
}

#[inline]
fn append(bytes: &mut VecDeque<u8>, size: usize, new: &[u8]) -> u64 {
    let kept = &new[new.len().saturating_sub(size)..];
    bytes.drain(..(bytes.len() + kept.len()).saturating_sub(size));
    // A ring comes to use all of its capacity, so that must not grow past its size.
    if bytes.len() + kept.len() > bytes.capacity() {
        bytes.reserve_exact((2 * (bytes.len() + kept.len())).min(size) - bytes.len());
    }
    bytes.extend(kept);
    new.len() as u64
}

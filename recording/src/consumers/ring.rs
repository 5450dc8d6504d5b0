//! A ring buffer with one vCPU's newest trace, like perf's AUX buffer in snapshot mode.

use std::collections::VecDeque;

use flow::ledger::LossRecorder;
use flow::{Batch, Event, TraceContext};
use pt::encoder::{Config, Encoder};
use pt::packet::find_psb;

/// The ledger is updated at least once in this many bytes.
const POSTING_PERIOD: u64 = 64 << 10;

pub struct TraceRing {
    encoder: Encoder,
    bytes: VecDeque<u8>,
    size: usize,
    account: LossRecorder,
    /// The bytes produced since the start.
    produced: u64,
    /// The bytes produced and held at the last update of the ledger.
    posted: (u64, u64),
    pub tsc: u64,
}

impl TraceRing {
    pub fn new(
        config: Config,
        size: usize,
        account: LossRecorder,
        context: TraceContext,
        tsc: u64,
    ) -> Self {
        let mut encoder = Encoder::new(config, context, tsc);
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
            self.update_ledger();
        }
    }

    /// Emits a timestamp at which decoders apply the sideband up to `tsc`.
    pub fn write_psb(&mut self, tsc: u64) {
        if self.encoder.in_context() {
            self.produced += append(&mut self.bytes, self.size, self.encoder.write_psb(tsc));
        }
    }

    pub fn expect_stale_code(&mut self) {
        self.encoder.expect_stale_code();
    }

    pub fn change_source(&mut self) {
        self.encoder.change_source();
    }

    /// Returns up to `size` of the newest bytes, starting at a PSB. As for Linux's AUX samples,
    /// tracing stops for the copy, and restarts at `tsc`.
    pub fn snapshot(&mut self, size: usize, tsc: u64) -> Vec<u8> {
        self.produced += append(&mut self.bytes, self.size, self.encoder.end());
        let mut snapshot: Vec<_> =
            self.bytes.range(self.bytes.len().saturating_sub(size)..).copied().collect();
        snapshot.drain(..find_psb(&snapshot).unwrap_or(snapshot.len()));
        self.produced += append(&mut self.bytes, self.size, self.encoder.begin_again(tsc));
        self.update_ledger();
        snapshot
    }

    /// Updates the ledger by differences, because other rings may share the account.
    pub fn update_ledger(&mut self) {
        let now = (self.produced, self.bytes.len() as u64);
        let before = std::mem::replace(&mut self.posted, now);
        self.account.update_bytes(|balance| {
            balance.produced += now.0 - before.0;
            balance.buffered = balance.buffered + now.1 - before.1;
            balance.overwritten += (now.0 - now.1) - (before.0 - before.1);
        });
    }
}

/// The remaining trace counts as overwritten.
impl Drop for TraceRing {
    fn drop(&mut self) {
        self.bytes.clear();
        self.update_ledger();
    }
}

#[inline]
fn append(bytes: &mut VecDeque<u8>, size: usize, new: &[u8]) -> u64 {
    let kept = &new[new.len().saturating_sub(size)..];
    bytes.drain(..(bytes.len() + kept.len()).saturating_sub(size));
    // A ring touches all of its capacity, so never allocate more than `size`.
    if bytes.len() + kept.len() > bytes.capacity() {
        bytes.reserve_exact((2 * (bytes.len() + kept.len())).min(size) - bytes.len());
    }
    bytes.extend(kept);
    new.len() as u64
}

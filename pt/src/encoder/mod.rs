//! Turns flow into packets: filtering, compression, PSB+ and time.

mod backlog;
mod config;
mod effective_ip;
mod near;
mod records;
mod stream;
mod time;

pub use backlog::{Backlog, EncoderThreads};
pub use config::{Config, Range, Ranges};
use effective_ip::EffectiveIps;
use stream::Stream;
pub use time::Clock;

use crate::packet::Writer;
use flow::{Batch, Nesting, TraceContext};

/// One vCPU's packet stream. Each call returns the next bytes of it, in whole packets.
#[derive(Clone, Debug)]
pub struct Encoder {
    staging: Staging,
    stream: Stream,
    /// Present unless addresses are linear.
    effective_ips: Option<EffectiveIps>,
}

impl Encoder {
    /// An encoder for a vCPU that is at `context` at time `tsc`. [`Encoder::begin`] comes next.
    pub fn new(config: Config, mut context: TraceContext, tsc: u64) -> Self {
        let effective_ips = (!config.linear_addresses).then(|| EffectiveIps::new(&mut context));
        let staging = Staging { bytes: Vec::new(), last_ip: Writer::NO_LAST_IP };
        Self { staging, stream: Stream::new(config, context, tsc), effective_ips }
    }

    /// For a vCPU that is in VMX operation already.
    #[must_use]
    pub fn with_nesting(mut self, nesting: Nesting) -> Self {
        self.stream.set_nesting(nesting);
        self
    }

    /// Says that the next batch ends with a change to `nesting`.
    pub fn expect_nesting(&mut self, nesting: Nesting) {
        self.stream.next_nesting = Some(nesting);
    }

    /// Says that the next batch may have run code that has been overwritten since. Decoders pick the
    /// code by time, so its branches get the time at which it began, and no interpolated one.
    pub fn expect_stale_code(&mut self) {
        self.stream.holds_time = self.stream.in_context;
    }

    /// Opens the stream with a PSB+.
    pub fn begin(&mut self) -> &[u8] {
        self.staging.write(&mut self.stream, 0, Stream::begin)
    }

    /// Goes on with a stream in which another encoder has just [written a PSB+](Self::write_psb),
    /// instead of opening one. That encoder was [`in_range`](Self::in_range) or not.
    pub fn take_over(&mut self, in_range: bool) -> &[u8] {
        self.stream.in_range = in_range || !self.stream.per_record;
        self.write_psb(self.stream.tsc)
    }

    /// Opens it again at time `tsc`, where it [ended](Self::end).
    pub fn begin_again(&mut self, tsc: u64) -> &[u8] {
        self.stream.tsc = tsc;
        self.begin()
    }

    /// Encodes the next batch. Its last few conditional branches may be held back.
    #[inline]
    pub fn encode(&mut self, batch: Batch<'_>) -> &[u8] {
        let batch =
            self.effective_ips.as_mut().map_or(batch, |effective_ips| effective_ips.convert(batch));
        if self.stream.skips(&batch) {
            return &[];
        }
        let records = batch.branches.len();
        self.staging.write(&mut self.stream, records, |stream, out| stream.batch(batch, out))
    }

    /// Closes the stream where the last batch ended, holding nothing back.
    pub fn end(&mut self) -> &[u8] {
        self.staging.write(&mut self.stream, 0, Stream::end)
    }

    /// Writes a PSB+ with time `tsc` where the last batch ended, which must be a known address.
    pub fn write_psb(&mut self, tsc: u64) -> &[u8] {
        self.staging.write(&mut self.stream, 0, |stream, out| {
            stream.tsc = tsc;
            stream.psb(stream.traces_branches().then_some(stream.context.ip), tsc, out);
        })
    }

    /// Writes an OVF and a PSB+, likewise at a known address, for a reader that has missed some bytes.
    pub fn restart(&mut self) -> &[u8] {
        self.stream.near.discard();
        self.staging.write(&mut self.stream, 0, |stream, out| {
            out.overflow();
            stream.begin(out);
        })
    }

    /// Must be called when flow starts to come from another source, which may not report calls.
    pub fn change_source(&mut self) {
        self.stream.near.forget_calls();
    }

    /// Its settings.
    pub fn config(&self) -> &Config {
        &self.stream.config
    }

    /// Whether the last batch ended at a traced privilege level, in a traced address space.
    pub fn in_context(&self) -> bool {
        self.stream.in_context
    }

    /// Whether the last taken branch passed the address filters.
    pub fn in_range(&self) -> bool {
        self.stream.in_range
    }

    /// Whether a stop range has ended the stream.
    #[inline]
    pub fn has_stopped(&self) -> bool {
        self.stream.stopped
    }

    /// How much of the PSB period has passed.
    pub fn bytes_since_psb(&self) -> usize {
        self.stream.config.psb_period - self.stream.psb_due_at
    }
}

/// The buffer for the bytes that one call returns.
#[derive(Clone, Debug)]
struct Staging {
    bytes: Vec<u8>,
    last_ip: u64,
}

impl Staging {
    fn write(
        &mut self,
        stream: &mut Stream,
        records: usize,
        write: impl FnOnce(&mut Stream, &mut Writer<'_>),
    ) -> &[u8] {
        let worst = stream.most_bytes(records) + Writer::SLACK;
        if self.bytes.len() < worst {
            self.bytes.resize(worst, 0);
        }
        let mut out = Writer::new(&mut self.bytes, self.last_ip);
        write(stream, &mut out);
        let len = out.len();
        self.last_ip = out.last_ip();
        stream.psb_due_at = stream.psb_due_at.saturating_sub(len);
        &self.bytes[..len]
    }
}

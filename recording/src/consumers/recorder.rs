//! A full recording: the limits that its vCPUs share, and the recorder that encodes each vCPU's
//! flow.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Instant;

use flow::ledger::{Cause, LossRecorder};
use flow::{Batch, Event, TraceContext};
use pt::encoder::{Backlog, Config, Encoder, EncoderThreads};

use super::branch_printer::BranchPrinter;
use super::time_limit::{Progress, TimeLimit, TscOffset};
use crate::options::{Format, OnFull, RecordOptions};
use crate::output::perf_data::PerfDirectory;
use crate::output::{Item, Output};
use crate::sideband::event::SidebandEvent;
use crate::{Notify, VmInfo};

/// The state of a recording that all vCPUs share.
pub struct Recording {
    pub options: RecordOptions,
    pub config: Config,
    pub output: Output,
    notify: Notify,
    /// Present unless `max-size` needs each vCPU to know how much it has written.
    encoder_threads: Option<EncoderThreads>,
    /// A chunk is flushed at this age, however small it is. In TSC ticks.
    flush_interval: u64,
    time_limit: Option<TimeLimit>,
    /// The bytes of trace alone, and of the whole recording.
    trace_size: AtomicU64,
    size: AtomicU64,
    is_over: AtomicBool,
    /// A vCPU has begun to trace.
    pub has_traced: AtomicBool,
}

impl Recording {
    /// The last sixteenth of `max-size` is reserved for chunks that the vCPUs have yet to flush.
    const RESERVE: u64 = 16;

    pub fn new(mut options: RecordOptions, config: Config, output: Output, vm: &VmInfo) -> Self {
        let reserve = options.max_size.map(|size| size / Self::RESERVE / u64::from(vm.cpus));
        options.watermark = options.watermark.min(reserve.map_or(usize::MAX, |it| it as usize));
        Self {
            time_limit: options
                .duration
                .map(|it| TimeLimit::new(it, vm.tsc_hz, vm.has_instruction_clock)),
            encoder_threads: vm.encoder_threads.clone().filter(|_| options.max_size.is_none()),
            options,
            config,
            output,
            notify: vm.notify.clone(),
            flush_interval: vm.tsc_hz / 10,
            trace_size: 0.into(),
            size: 0.into(),
            is_over: false.into(),
            has_traced: false.into(),
        }
    }

    /// Whether it has reached its size or its duration.
    #[inline]
    pub fn is_over(&self) -> bool {
        self.is_over.load(Relaxed)
    }

    fn end(&self) {
        if !self.is_over.swap(true, Relaxed) {
            (self.notify)();
        }
    }

    /// When it is to end if the guest gives no more flow.
    pub fn deadline(&self) -> Option<Instant> {
        self.time_limit.as_ref()?.deadline()
    }

    #[inline]
    fn advance_to(&self, tsc: u64, offset: &mut TscOffset) {
        let Some(limit) = &self.time_limit else { return };
        match limit.advance_to(limit.monotonic(tsc, offset), Instant::now) {
            Progress::Started => (self.notify)(),
            Progress::Over => self.end(),
            Progress::Running => {}
        }
    }

    /// How many more bytes fit under `max-size`.
    pub fn size_left(&self) -> u64 {
        let limit = self.options.max_size.map_or(u64::MAX, |size| size - size / Self::RESERVE);
        limit.saturating_sub(self.size.load(Relaxed))
    }

    /// Counts `bytes` against `max-size`, and ends the recording if that is reached.
    pub fn charge(&self, bytes: u64) {
        self.size.fetch_add(bytes, Relaxed);
        if self.size_left() == 0 {
            self.end();
        }
    }

    pub fn charge_event(&self, event: &SidebandEvent) {
        self.charge(PerfDirectory::size_of(event, self.output.path().as_os_str().len()) as u64);
    }
}

enum Encoding {
    /// The running task is outside the cgroup.
    Disabled,
    Packets(Box<Encoder>),
    Text(Box<BranchPrinter>),
}

pub struct Recorder {
    recording: Arc<Recording>,
    cpu: u8,
    account: LossRecorder,
    encoding: Encoding,
    backlog: Backlog,
    /// Trace that has not been flushed yet.
    chunk: Vec<u8>,
    chunk_start_tsc: u64,
    tsc: u64,
    tsc_offset: TscOffset,
    /// The bytes flushed so far, and the bytes dropped in the open gap, if there is one.
    position: u64,
    dropped: Option<u64>,
}

impl Recorder {
    pub fn start(
        recording: Arc<Recording>,
        cpu: u8,
        account: LossRecorder,
        context: TraceContext,
        tsc: u64,
    ) -> Self {
        let is_enabled = recording.options.cgroup.is_none();
        let mut recorder = Self {
            backlog: Backlog::new(recording.encoder_threads.clone()),
            recording,
            cpu,
            account,
            encoding: Encoding::Disabled,
            chunk: Vec::new(),
            chunk_start_tsc: tsc,
            tsc,
            tsc_offset: TscOffset::default(),
            position: 0,
            dropped: None,
        };
        recorder.set_enabled(is_enabled, context, tsc);
        recorder
    }

    /// Starts or ends the trace in `context`, as perf does for an event of one cgroup.
    #[inline]
    pub fn set_enabled(&mut self, is_enabled: bool, context: TraceContext, tsc: u64) {
        let Recording { options, config, has_traced, .. } = &*self.recording;
        match (&mut self.encoding, is_enabled) {
            (Encoding::Disabled, true) if options.format == Format::Branches => {
                let mut text = BranchPrinter::new(*config, context);
                self.chunk.extend_from_slice(text.print_state("start", tsc));
                self.encoding = Encoding::Text(text.into());
            }
            (Encoding::Disabled, true) => {
                let mut encoder = Encoder::new(*config, context, tsc);
                self.chunk.extend_from_slice(encoder.begin());
                self.encoding = Encoding::Packets(encoder.into());
            }
            (_, true) | (Encoding::Disabled, false) => return,
            (encoding, false) => {
                if let Encoding::Packets(encoder) = encoding {
                    self.chunk.extend_from_slice(self.backlog.finish(encoder));
                    self.chunk.extend_from_slice(encoder.end());
                }
                self.encoding = Encoding::Disabled;
            }
        }
        has_traced.store(true, Relaxed);
    }

    #[inline]
    pub fn is_over(&self) -> bool {
        self.recording.is_over()
    }

    #[inline]
    pub fn flow(&mut self, batch: Batch<'_>) {
        let RecordOptions { watermark, buffer, .. } = self.recording.options;
        // A job then makes about one chunk.
        let room = watermark.saturating_mul(32).min(buffer / 4) as u64;
        let is_deferred =
            matches!(&self.encoding, Encoding::Packets(it) if self.backlog.takes(it, &batch, room));
        if !is_deferred {
            self.finish_backlog();
        }
        if let Event::Gap { cause, .. } = batch.end
            && self.dropped.is_none()
        {
            self.account.note_gap(
                cause,
                self.position + self.chunk.len() as u64,
                self.tsc..batch.tsc,
            );
            self.recording.output.push(Item::Gap {
                cpu: self.cpu,
                tsc: batch.tsc,
                cause,
                bytes: 0,
            });
        }
        self.tsc = batch.tsc;
        match &mut self.encoding {
            Encoding::Packets(encoder) if is_deferred => {
                match self.backlog.push(encoder, batch, room) {
                    bytes if bytes.is_empty() => {}
                    bytes if self.chunk.is_empty() => std::mem::swap(&mut self.chunk, bytes),
                    bytes => self.chunk.append(bytes),
                }
            }
            Encoding::Packets(encoder) => self.chunk.extend_from_slice(encoder.encode(batch)),
            Encoding::Text(text) => self.chunk.extend_from_slice(text.print(batch)),
            Encoding::Disabled => {}
        }
        self.recording.advance_to(self.tsc, &mut self.tsc_offset);
        let is_old = self.tsc.wrapping_sub(self.chunk_start_tsc) >= self.recording.flush_interval;
        if is_old {
            self.finish_backlog();
        }
        let is_due = is_old || self.chunk.len() >= watermark;
        // A dropped chunk restarts the stream, which needs a known IP. This event has none.
        if is_due && !matches!(batch.end, Event::Cr3Somewhere(_)) {
            self.flush(self.recording.options.on_full);
        }
    }

    /// Must come before any use of the encoder.
    #[inline]
    fn finish_backlog(&mut self) {
        if let Encoding::Packets(encoder) = &mut self.encoding {
            self.chunk.extend_from_slice(self.backlog.finish(encoder));
        }
    }

    /// Emits a timestamp at which decoders apply the sideband up to `tsc`.
    pub fn write_psb(&mut self, tsc: u64) {
        self.finish_backlog();
        if let Encoding::Packets(encoder) = &mut self.encoding
            && encoder.in_context()
        {
            self.chunk.extend_from_slice(encoder.write_psb(tsc));
        }
    }

    pub fn expect_stale_code(&mut self) {
        self.finish_backlog();
        if let Encoding::Packets(encoder) = &mut self.encoding {
            encoder.expect_stale_code();
        }
    }

    pub fn change_source(&mut self) {
        self.finish_backlog();
        if let Encoding::Packets(encoder) = &mut self.encoding {
            encoder.change_source();
        }
    }

    pub fn finish(mut self) {
        self.finish_backlog();
        if let Encoding::Packets(encoder) = &mut self.encoding {
            self.chunk.extend_from_slice(encoder.end());
        }
        let may_wait = self.recording.output.may_block();
        self.flush(if may_wait { OnFull::Stall } else { OnFull::Drop });
        self.account.close_gap(self.tsc);
    }

    fn flush(&mut self, on_full: OnFull) {
        let Recording { options, output, trace_size, .. } = &*self.recording;
        let end_tsc = self.backlog.encoded_until().unwrap_or(self.tsc);
        let start_tsc = std::mem::replace(&mut self.chunk_start_tsc, end_tsc);
        if self.chunk.is_empty() {
            return;
        }
        let next = Vec::with_capacity(self.chunk.capacity().min(2 * options.watermark));
        let (bytes, cpu) = (std::mem::replace(&mut self.chunk, next), self.cpu);
        let len = bytes.len() as u64;
        let item = Item::Trace { cpu, tsc: start_tsc, bytes, account: Some(self.account.clone()) };
        if on_full == OnFull::Drop && !output.has_room_for(&item) {
            return self.drop_chunk(len, start_tsc);
        }
        if trace_size.fetch_add(len, Relaxed) + len > options.max_size.unwrap_or(u64::MAX) {
            return self.recording.end();
        }
        self.recording.charge(len);
        if let Some(bytes) = self.dropped.take() {
            self.account.close_gap(start_tsc);
            output.push(Item::Gap { cpu, tsc: start_tsc, cause: Cause::SinkTooSlow, bytes });
        }
        self.position += len;
        self.account
            .update_bytes(|it| (it.produced, it.buffered) = (it.produced + len, it.buffered + len));
        let waited = output.push(item).as_nanos() as u64;
        self.account.update_bytes(|balance| balance.stalled_ns += waited);
    }

    fn drop_chunk(&mut self, len: u64, start_tsc: u64) {
        // What follows the chunk cannot be decoded without it.
        self.finish_backlog();
        let len = len + self.chunk.len() as u64;
        self.chunk.clear();
        self.chunk_start_tsc = self.tsc;
        if self.dropped.is_none() {
            self.account.open_gap(Cause::SinkTooSlow, self.position, start_tsc);
        }
        *self.dropped.get_or_insert(0) += len;
        self.account.widen_gap(len);
        self.account.update_bytes(|it| (it.produced, it.lost) = (it.produced + len, it.lost + len));
        self.chunk.extend_from_slice(match &mut self.encoding {
            Encoding::Packets(encoder) => encoder.restart(),
            Encoding::Text(text) => text.print_state("gap", self.tsc),
            Encoding::Disabled => &[],
        });
    }
}

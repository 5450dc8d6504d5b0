//! One vCPU's part of a whole trace.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use flow::ledger::{Account, Cause};
use flow::{Batch, Event, TraceContext};
use pt::encoder::{Config, Encoder};

use crate::branches::Branches;
use crate::note::Note;
use crate::options::{Format, OnFull, RecordOptions};
use crate::output::{Item, Output};
use crate::perf_data::PerfDirectory;
use crate::{Notify, VmInfo};

/// How long after its duration a recording ends although the guest is idle, and so gives no flow.
const IDLE_GRACE: Duration = Duration::from_secs(1);

/// What the vCPUs share of a recording.
pub struct Recording {
    pub options: RecordOptions,
    pub config: Config,
    pub output: Output,
    notify: Notify,
    /// Trace that is this old is passed on, however little there is. In ticks of the TSC, as is
    /// the duration.
    flush_interval: u64,
    duration: u64,
    /// The time of the first batch, by the guest's TSC and by the host's clock. Finding the kernel's
    /// symbols comes before that, and takes a while.
    began: AtomicU64,
    began_on_host: OnceLock<Instant>,
    /// That of its trace, and that of all of it.
    trace_size: AtomicU64,
    size: AtomicU64,
    is_over: AtomicBool,
}

impl Recording {
    /// One part in so many of `max-size` is left for the trace that the vCPUs have yet to pass on.
    const RESERVE: u64 = 16;

    pub fn new(mut options: RecordOptions, config: Config, output: Output, vm: &VmInfo) -> Self {
        let reserve = options.max_size.map(|size| size / Self::RESERVE / u64::from(vm.cpus));
        options.watermark = options.watermark.min(reserve.map_or(usize::MAX, |it| it as usize));
        let ticks = |it: Duration| (it.as_secs_f64() * vm.tsc_hz as f64) as u64;
        Self {
            duration: options.duration.map_or(u64::MAX, ticks),
            options,
            config,
            output,
            notify: vm.notify.clone(),
            flush_interval: vm.tsc_hz / 10,
            began: u64::MAX.into(),
            began_on_host: OnceLock::new(),
            trace_size: 0.into(),
            size: 0.into(),
            is_over: false.into(),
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

    /// When it is to end at the latest.
    pub fn deadline(&self) -> Option<Instant> {
        self.began_on_host.get()?.checked_add(self.options.duration?.checked_add(IDLE_GRACE)?)
    }

    /// Starts its duration with the first batch, and ends it after that.
    #[inline]
    fn advance_to(&self, tsc: u64) {
        if self.began.load(Relaxed) > tsc {
            self.began.fetch_min(tsc, Relaxed);
            _ = self.began_on_host.set(Instant::now());
            (self.notify)();
        }
        if tsc.saturating_sub(self.began.load(Relaxed)) >= self.duration {
            self.end();
        }
    }

    /// How much more it may grow.
    pub fn room(&self) -> u64 {
        let limit = self.options.max_size.map_or(u64::MAX, |size| size - size / Self::RESERVE);
        limit.saturating_sub(self.size.load(Relaxed))
    }

    pub fn grow(&self, bytes: u64) {
        self.size.fetch_add(bytes, Relaxed);
        if self.room() == 0 {
            self.end();
        }
    }

    pub fn grow_by_note(&self, note: &Note) {
        self.grow(PerfDirectory::size_of(note, self.output.path().as_os_str().len()) as u64);
    }
}

enum Writer {
    Packets(Box<Encoder>),
    Text(Box<Branches>),
}

pub struct Recorder {
    recording: Arc<Recording>,
    cpu: u8,
    account: Account,
    writer: Writer,
    /// What has not been passed on, and when that began.
    piece: Vec<u8>,
    piece_began: u64,
    tsc: u64,
    /// How many bytes have been passed on, and how many dropped since the last.
    position: u64,
    dropped: Option<u64>,
}

impl Recorder {
    pub fn start(
        recording: Arc<Recording>,
        cpu: u8,
        account: Account,
        place: TraceContext,
        tsc: u64,
    ) -> Self {
        let (piece, writer) = if recording.options.format == Format::Branches {
            let mut text = Branches::new(recording.config, place);
            (text.state("start", tsc).to_vec(), Writer::Text(text.into()))
        } else {
            let mut encoder = Encoder::new(recording.config, place, tsc);
            (encoder.begin().to_vec(), Writer::Packets(encoder.into()))
        };
        Self {
            recording,
            cpu,
            account,
            writer,
            piece,
            piece_began: tsc,
            tsc,
            position: 0,
            dropped: None,
        }
    }

    #[inline]
    pub fn is_over(&self) -> bool {
        self.recording.is_over()
    }

    #[inline]
    pub fn flow(&mut self, batch: Batch<'_>) {
        if let Event::Gap { cause, .. } = batch.end
            && self.dropped.is_none()
        {
            self.account.note_gap(
                cause,
                self.position + self.piece.len() as u64,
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
        self.piece.extend_from_slice(match &mut self.writer {
            Writer::Packets(encoder) => encoder.encode(batch),
            Writer::Text(text) => text.describe(batch),
        });
        let recording = &*self.recording;
        recording.advance_to(self.tsc);
        let is_due = self.piece.len() >= recording.options.watermark
            || self.tsc.wrapping_sub(self.piece_began) >= recording.flush_interval;
        // If the piece is dropped, the stream must start again from a known address.
        if is_due && !matches!(batch.end, Event::Cr3Somewhere(_)) {
            self.pass_on(recording.options.on_full);
        }
    }

    /// Makes decoders catch up, here, with whatever has been noted until `tsc`.
    pub fn synchronise(&mut self, tsc: u64) {
        if let Writer::Packets(encoder) = &mut self.writer
            && encoder.in_context()
        {
            self.piece.extend_from_slice(encoder.synchronise(tsc));
        }
    }

    pub fn change_source(&mut self) {
        if let Writer::Packets(encoder) = &mut self.writer {
            encoder.change_source();
        }
    }

    pub fn finish(mut self) {
        if let Writer::Packets(encoder) = &mut self.writer {
            self.piece.extend_from_slice(encoder.end());
        }
        let may_wait = self.recording.output.may_be_waited_for();
        self.pass_on(if may_wait { OnFull::Stall } else { OnFull::Drop });
        self.account.close_gap(self.tsc);
    }

    fn pass_on(&mut self, on_full: OnFull) {
        let Recording { options, output, trace_size, .. } = &*self.recording;
        let began = std::mem::replace(&mut self.piece_began, self.tsc);
        if self.piece.is_empty() {
            return;
        }
        let next = Vec::with_capacity(self.piece.capacity().min(2 * options.watermark));
        let (bytes, cpu) = (std::mem::replace(&mut self.piece, next), self.cpu);
        let len = bytes.len() as u64;
        let item = Item::Trace { cpu, tsc: began, bytes, account: Some(self.account.clone()) };
        if on_full == OnFull::Drop && !output.takes(&item) {
            return self.drop_piece(len, began);
        }
        if trace_size.fetch_add(len, Relaxed) + len > options.max_size.unwrap_or(u64::MAX) {
            return self.recording.end();
        }
        self.recording.grow(len);
        if let Some(bytes) = self.dropped.take() {
            self.account.close_gap(began);
            output.push(Item::Gap { cpu, tsc: began, cause: Cause::SinkTooSlow, bytes });
        }
        self.position += len;
        self.account.post(|it| (it.produced, it.buffered) = (it.produced + len, it.buffered + len));
        let waited = output.push(item).as_nanos() as u64;
        self.account.post(|balance| balance.stalled_ns += waited);
    }

    fn drop_piece(&mut self, len: u64, began: u64) {
        if self.dropped.is_none() {
            self.account.open_gap(Cause::SinkTooSlow, self.position, began);
        }
        *self.dropped.get_or_insert(0) += len;
        self.account.widen_gap(len);
        self.account.post(|it| (it.produced, it.lost) = (it.produced + len, it.lost + len));
        self.piece.extend_from_slice(match &mut self.writer {
            Writer::Packets(encoder) => encoder.restart(),
            Writer::Text(text) => text.state("gap", self.tsc),
        });
    }
}

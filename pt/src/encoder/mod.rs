//! Turns flow into packets: filtering, compression, PSB+ and time.

mod near;
mod time;

use near::NearBranches;
pub use time::Clock;
use time::Timing;
use x86::CodeSize;

use crate::flow::{Batch, Branch, Event, Kind, Place};
use crate::packet::Writer;

/// How many records share one interpolated time. They last about as long as the MTC period that
/// perf asks for.
const CHUNK_RECORDS: usize = 32;

/// More than the packets between two chunks, or those of one event, take with a PSB+.
const MAX_EDGE_BYTES: usize = 160;

/// What to trace, and with which packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config {
    /// Trace privilege level 0.
    pub kernel: bool,
    /// Trace the other privilege levels.
    pub user: bool,
    /// Trace only the address space with this CR3. Bits 4:0 are not compared.
    pub cr3: Option<u64>,
    /// Write TNT, TIP, FUP and MODE packets.
    pub branches: bool,
    /// Write a return to the newest call as one taken bit.
    pub compress_returns: bool,
    /// Write TSC packets.
    pub tsc: bool,
    /// Write MTC packets, with a period of two to this power, at most 15, in crystal ticks.
    pub mtc_frequency: Option<u8>,
    /// The bytes after which a PSB+ is due.
    pub psb_period: usize,
    /// The clocks.
    pub clock: Clock,
}

impl Config {
    /// Whether `place` passes the filters: the SDM's ContextEn.
    #[inline]
    fn traces(&self, place: &Place) -> bool {
        (if place.cpl == 0 { self.kernel } else { self.user })
            && self.cr3.is_none_or(|cr3| (cr3 ^ place.cr3) >> 5 == 0)
    }
}

/// One vCPU's packet stream. Each call returns the next bytes of it, in whole packets.
#[derive(Debug)]
pub struct Encoder {
    staging: Vec<u8>,
    last_ip: u64,
    stream: Stream,
}

impl Encoder {
    /// An encoder for a vCPU that is at `place` at time `tsc`. [`Encoder::begin`] comes next.
    pub fn new(config: Config, place: Place, tsc: u64) -> Self {
        let stream = Stream {
            config,
            place,
            tsc,
            in_context: config.traces(&place),
            reported_size: None,
            psb_due_at: 0,
            near: NearBranches::new(),
            timing: Timing::new(&config),
        };
        Self { staging: Vec::new(), last_ip: Writer::NO_LAST_IP, stream }
    }

    /// Opens the stream with a PSB+.
    pub fn begin(&mut self) -> &[u8] {
        self.write(0, Stream::begin)
    }

    /// Encodes the next batch. Its last few conditional branches may be held back.
    #[inline]
    pub fn encode(&mut self, batch: Batch<'_>) -> &[u8] {
        if self.stream.skips(&batch) {
            return &[];
        }
        self.write(batch.branches.len(), |stream, out| stream.batch(batch, out))
    }

    /// Closes the stream where the last batch ended, holding nothing back.
    pub fn end(&mut self) -> &[u8] {
        self.write(0, Stream::end)
    }

    /// Whether the last batch ended in a place that passes the filters.
    pub fn in_context(&self) -> bool {
        self.stream.in_context
    }

    fn write(&mut self, records: usize, write: impl FnOnce(&mut Stream, &mut Writer<'_>)) -> &[u8] {
        let edges = records.div_ceil(CHUNK_RECORDS) + 1;
        let worst = records * near::MAX_RECORD_BYTES + edges * MAX_EDGE_BYTES + Writer::SLACK;
        if self.staging.len() < worst {
            self.staging.resize(worst, 0);
        }
        let mut out = Writer::new(&mut self.staging, self.last_ip);
        write(&mut self.stream, &mut out);
        let len = out.len();
        self.last_ip = out.last_ip();
        self.stream.psb_due_at = self.stream.psb_due_at.saturating_sub(len);
        &self.staging[..len]
    }
}

#[derive(Debug)]
struct Stream {
    config: Config,
    /// Where the last batch ended, and when.
    place: Place,
    tsc: u64,
    /// Whether `place` passes the filters.
    in_context: bool,
    /// The last MODE.Exec since the last PSB.
    reported_size: Option<CodeSize>,
    /// The position in the staging buffer from which a PSB+ is due.
    psb_due_at: usize,
    near: NearBranches,
    timing: Timing,
}

impl Stream {
    /// The SDM's PacketEn.
    fn traces_branches(&self) -> bool {
        self.in_context && self.config.branches
    }

    fn begin(&mut self, out: &mut Writer<'_>) {
        self.psb(None, self.tsc, out);
        if self.traces_branches() {
            self.report_size(out);
            out.tip_pge(self.place.ip);
        }
    }

    fn end(&mut self, out: &mut Writer<'_>) {
        if self.traces_branches() {
            self.near.flush(out);
            out.fup(self.place.ip);
            out.tip_pgd();
        }
    }

    /// Whether the batch begins and ends outside the traced context, and so leaves no packet.
    /// Entering the context renews the place and the time.
    #[inline]
    fn skips(&self, batch: &Batch<'_>) -> bool {
        !self.in_context
            && match &batch.end {
                Event::At(_) | Event::PtWrite { .. } => true,
                Event::Cr3Somewhere(_) | Event::Gap { .. } => false,
                Event::FarJump(to)
                | Event::FarCallOrReturn(to)
                | Event::Interrupt { to, .. }
                | Event::Cr3(to) => !self.config.traces(to),
            }
    }

    fn batch(&mut self, batch: Batch<'_>, out: &mut Writer<'_>) {
        if self.traces_branches() && !batch.branches.is_empty() {
            self.branches(batch.branches, batch.tsc, out);
        }
        self.tsc = batch.tsc;
        match batch.end {
            Event::At(ip) => {
                self.place.ip = ip;
                self.tick(self.tsc, out);
            }
            Event::FarJump(to) => self.transfer(None, to, out),
            Event::FarCallOrReturn(to) => {
                // perf keeps these on its return stack and libipt does not.
                self.near.forget_calls();
                self.transfer(None, to, out);
            }
            Event::Interrupt { from, to } => self.transfer(Some(from), to, out),
            Event::Cr3(to) => self.switch_address_space(to, out),
            // No PSB+ can follow, since it would have to state the address.
            Event::Cr3Somewhere(cr3) => {
                return self.switch_address_space(Place { cr3, ..self.place }, out);
            }
            Event::PtWrite { ip, len, .. } => self.place.ip = ip.wrapping_add(len.into()),
            Event::Gap { to, .. } => self.resume_after_gap(to, out),
        }
        if out.len() >= self.psb_due_at {
            self.psb(self.traces_branches().then_some(self.place.ip), self.tsc, out);
        }
    }

    /// Encodes `records`, spreading them evenly over the time up to `end_tsc`.
    fn branches(&mut self, records: &[Branch], end_tsc: u64, out: &mut Writer<'_>) {
        if records.len() <= CHUNK_RECORDS {
            return self.near_branches(records, out);
        }
        let chunks = records.len().div_ceil(CHUNK_RECORDS);
        let step = end_tsc.saturating_sub(self.tsc) / chunks as u64;
        let mut tsc = self.tsc;
        for mut chunk in records.chunks(CHUNK_RECORDS) {
            self.tick(tsc, out);
            // A PSB+ states the IP, which flow gives only after a return or an indirect jump.
            if out.len() >= self.psb_due_at
                && let Some(last) =
                    chunk.iter().position(|r| matches!(r.kind(), Kind::Return | Kind::Jump))
            {
                self.near_branches(&chunk[..=last], out);
                self.psb(Some(chunk[last].address()), tsc, out);
                chunk = &chunk[last + 1..];
            }
            self.near_branches(chunk, out);
            tsc += step;
        }
    }

    #[inline]
    fn near_branches(&mut self, records: &[Branch], out: &mut Writer<'_>) {
        if self.config.compress_returns {
            self.near.encode::<true>(records, out);
        } else {
            self.near.encode::<false>(records, out);
        }
    }

    #[inline]
    fn tick(&mut self, tsc: u64, out: &mut Writer<'_>) {
        if self.timing.is_stale(tsc) {
            self.near.flush(out);
            self.timing.catch_up(tsc, out);
        }
    }

    /// Moves to `to` and reports the time. Returns whether the old place was in context.
    fn move_to(&mut self, to: Place, out: &mut Writer<'_>) -> bool {
        let was_in_context = std::mem::replace(&mut self.in_context, self.config.traces(&to));
        let from = std::mem::replace(&mut self.place, to);
        self.near.flush(out);
        // perf picks the task and its mappings by time, so these two moments need the exact one.
        if self.in_context && (!was_in_context || from.cpl == 0 && to.cpl != 0) {
            self.timing.stamp(self.tsc, out);
        }
        self.tick(self.tsc, out);
        was_in_context
    }

    /// A far transfer. `from` is where it happened, unless a branch instruction tells that.
    fn transfer(&mut self, from: Option<u64>, to: Place, out: &mut Writer<'_>) {
        let was_in_context = self.move_to(to, out);
        if !self.config.branches {
            return;
        }
        if was_in_context && let Some(from) = from {
            out.fup(from);
        }
        if was_in_context && self.in_context {
            self.report_size(out);
            out.tip(to.ip);
        } else {
            self.cross_filter(out);
        }
    }

    fn switch_address_space(&mut self, to: Place, out: &mut Writer<'_>) {
        let was_in_context = self.move_to(to, out);
        if self.in_context {
            out.pip(to.cr3);
        }
        if self.config.branches && was_in_context != self.in_context {
            self.cross_filter(out);
        }
    }

    /// An OVF, after which decoders assume nothing, and the status that they need.
    fn resume_after_gap(&mut self, to: Place, out: &mut Writer<'_>) {
        self.near.flush(out);
        out.overflow();
        (self.place, self.in_context) = (to, self.config.traces(&to));
        self.timing.stamp(self.tsc, out);
        self.reported_size = None;
        if self.traces_branches() {
            self.report_size(out);
            out.fup(to.ip);
        }
        self.psb(self.traces_branches().then_some(to.ip), self.tsc, out);
    }

    /// Marks that the vCPU has just entered or left the traced context.
    fn cross_filter(&mut self, out: &mut Writer<'_>) {
        if self.in_context {
            self.report_size(out);
            out.tip_pge(self.place.ip);
        } else {
            self.near.forget_calls();
            out.tip_pgd();
        }
    }

    fn report_size(&mut self, out: &mut Writer<'_>) {
        if self.reported_size.replace(self.place.code_size) != Some(self.place.code_size) {
            out.mode_exec(self.place.code_size);
        }
    }

    /// A PSB+. It has an `ip` exactly when branch tracing is under way.
    fn psb(&mut self, ip: Option<u64>, tsc: u64, out: &mut Writer<'_>) {
        self.near.flush(out);
        self.near.forget_calls();
        self.reported_size = None;
        self.psb_due_at = out.len() + self.config.psb_period;
        out.psb();
        self.timing.stamp(tsc, out);
        if self.config.kernel && self.in_context {
            out.pip(self.place.cr3);
        }
        out.cbr(self.config.clock.core_bus_ratio);
        if let Some(ip) = ip {
            self.report_size(out);
            out.fup(ip);
        }
        out.psb_end();
    }
}

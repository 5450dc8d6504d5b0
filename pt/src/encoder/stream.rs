//! The state of a stream, and the packets for the events that end batches.

use flow::{Batch, Detail, Event, Nesting, TraceContext};
use x86::CodeSize;

use super::Config;
use super::near::NearBranches;
use super::time::Timing;
use crate::packet::Writer;

#[derive(Clone, Debug)]
pub(super) struct Stream {
    pub config: Config,
    /// Records are encoded one by one, as address filters, CYC packets and omitted TNTs require.
    pub per_record: bool,
    /// Where the last batch ended, and when.
    pub context: TraceContext,
    pub tsc: u64,
    /// The SDM's ContextEn and FilterEn.
    pub in_context: bool,
    pub in_range: bool,
    pub stopped: bool,
    /// Batches have ended out of range since the last TSC packet, so the task may be another.
    pub tsc_packet_due: bool,
    /// The last MODE.Exec since the last PSB.
    reported_size: Option<CodeSize>,
    /// The position in the staging buffer from which a PSB+ is due.
    pub psb_due_at: usize,
    pub near: NearBranches,
    pub timing: Timing,
    nesting: Nesting,
    /// What that becomes at the end of the next batch.
    pub next_nesting: Option<Nesting>,
    /// The next batch's records all get the time at which it began.
    pub holds_time: bool,
}

impl Stream {
    pub fn new(config: Config, context: TraceContext, tsc: u64) -> Self {
        let filters = config.detail() == Detail::Targets;
        Self {
            config,
            per_record: filters || config.cyc_threshold.is_some() || config.omit_tnt,
            context,
            tsc,
            in_context: config.traces(&context),
            in_range: config.ranges.pass_filter(context.ip),
            stopped: false,
            tsc_packet_due: false,
            reported_size: None,
            psb_due_at: 0,
            near: NearBranches::new(config.compress_returns),
            timing: Timing::new(&config, tsc),
            nesting: Nesting::default(),
            next_nesting: None,
            holds_time: false,
        }
    }

    pub fn set_nesting(&mut self, nesting: Nesting) {
        (self.nesting, self.timing.offset) = (nesting, nesting.tsc_offset);
    }

    /// The SDM's PacketEn.
    #[inline]
    pub fn traces_branches(&self) -> bool {
        self.in_context && self.in_range && self.config.branches
    }

    pub fn begin(&mut self, out: &mut Writer<'_>) {
        self.psb(None, self.tsc, out);
        self.write_target(false, None, out);
    }

    pub fn end(&mut self, out: &mut Writer<'_>) {
        if self.traces_branches() {
            self.near.flush(out);
            self.timing.count_cycles(self.tsc, out);
            out.fup(self.context.ip);
            out.tip_pgd(None);
        }
    }

    /// Whether the batch begins and ends outside the traced context, and so leaves no packet.
    /// Entering the context sets the address and the time anew.
    #[inline]
    pub fn skips(&self, batch: &Batch<'_>) -> bool {
        !self.in_context
            && self.next_nesting.is_none()
            && (self.stopped
                || match &batch.end {
                    Event::Cr3Somewhere(_) | Event::Gap { .. } => false,
                    end => end.destination().is_none_or(|to| !self.config.traces(to)),
                })
    }

    pub fn batch(&mut self, batch: Batch<'_>, out: &mut Writer<'_>) {
        let tsc = if std::mem::take(&mut self.holds_time) { self.tsc } else { batch.tsc };
        if self.in_context && !batch.branches.is_empty() {
            self.records(&Batch { tsc, ..batch }, out);
            if self.stopped {
                return;
            }
        }
        self.tsc = batch.tsc;
        match batch.end {
            end if self.next_nesting.is_some() => self.change_nesting(end, out),
            Event::At(ip) => {
                self.context.ip = ip;
                self.update_time(self.tsc, out);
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
                return self.switch_address_space(TraceContext { cr3, ..self.context }, out);
            }
            Event::PtWrite { ip, len, value, wide } => {
                self.ptwrite(ip, value, wide, out);
                self.context.ip = ip.wrapping_add(len.into());
            }
            Event::Gap { to, .. } => self.resume_after_gap(to, out),
        }
        self.tsc_packet_due = !self.in_range;
        if out.len() >= self.psb_due_at && !self.stopped {
            self.psb(self.traces_branches().then_some(self.context.ip), self.tsc, out);
        }
    }

    /// Writes an MTC, if one is due.
    #[inline]
    pub fn update_time(&mut self, tsc: u64, out: &mut Writer<'_>) {
        if self.timing.is_mtc_due(tsc) {
            self.near.flush(out);
            self.timing.write_mtc(tsc, out);
        }
    }

    /// Moves to `to` and reports the time. Returns whether branches were traced before.
    fn move_to(&mut self, to: TraceContext, branched: bool, out: &mut Writer<'_>) -> bool {
        let (was_tracing, was_in_context) = (self.traces_branches(), self.in_context);
        let was_in_range = self.in_range;
        let from = std::mem::replace(&mut self.context, to);
        self.in_context = self.config.traces(&to);
        if self.per_record && (branched || !was_in_context) {
            self.in_range = self.config.ranges.pass_filter(to.ip);
        }
        self.near.flush(out);
        // perf picks the task and its mappings by time, so these moments need the exact one.
        let enters = !was_in_context || self.in_range && !was_in_range;
        if self.in_context && (enters || from.cpl == 0 && to.cpl != 0 && !self.nesting.is_nested) {
            self.timing.write_tsc(self.tsc, out);
        }
        self.update_time(self.tsc, out);
        if was_tracing || self.traces_branches() {
            self.timing.count_cycles(self.tsc, out);
        }
        was_tracing
    }

    /// A far transfer. `from` is where it happened, unless a branch instruction tells that.
    fn transfer(&mut self, from: Option<u64>, to: TraceContext, out: &mut Writer<'_>) {
        let was_tracing = self.move_to(to, true, out);
        if was_tracing && let Some(from) = from {
            out.fup(from);
        }
        self.write_target(was_tracing, self.in_context.then_some(to.ip), out);
    }

    /// A VM entry, a VM exit or a VMPTRLD.
    #[cold]
    fn change_nesting(&mut self, end: Event, out: &mut Writer<'_>) {
        let new = self.next_nesting.take().unwrap_or(self.nesting);
        let (from, to) = match end {
            _ if self.stopped => return,
            Event::Interrupt { from, to } => (Some(from), to),
            Event::FarJump(to) => (None, to),
            Event::Gap { to, .. } => {
                self.set_nesting(new);
                return self.resume_after_gap(to, out);
            }
            end => {
                if let Some(address) =
                    new.vmcs.filter(|_| self.in_context && new.vmcs != self.nesting.vmcs)
                {
                    self.near.flush(out);
                    out.vmcs(address);
                }
                if let Event::At(ip) = end {
                    self.context.ip = ip;
                }
                return self.set_nesting(new);
            }
        };
        // Readers tell by the last PIP whose time a TSC packet has.
        let has_pip = self.config.kernel && (self.in_context || self.config.traces(&to));
        if !has_pip {
            self.set_nesting(new);
        }
        let was_tracing = self.move_to(to, true, out);
        from.filter(|_| was_tracing).into_iter().for_each(|from| out.fup(from));
        self.set_nesting(new);
        if has_pip {
            out.pip(to.cr3, new.is_nested);
        }
        self.write_target(was_tracing, self.in_context.then_some(to.ip), out);
    }

    /// Reports a branch that has led to the present address. If it leaves what is traced, the
    /// TIP.PGD has the address `shown`.
    pub fn write_target(&mut self, was_tracing: bool, shown: Option<u64>, out: &mut Writer<'_>) {
        let ip = self.context.ip;
        if self.per_record && self.in_context && self.config.ranges.stop_at(ip) {
            if was_tracing {
                out.tip_pgd(Some(ip));
            }
            out.trace_stop();
            (self.stopped, self.in_context) = (true, false);
        } else if self.traces_branches() {
            self.report_size(out);
            if was_tracing { out.tip(ip) } else { out.tip_pge(ip) }
        } else if was_tracing {
            self.near.forget_calls();
            out.tip_pgd(shown);
        }
    }

    fn switch_address_space(&mut self, to: TraceContext, out: &mut Writer<'_>) {
        let was_tracing = self.move_to(to, false, out);
        if self.in_context {
            out.pip(to.cr3, self.nesting.is_nested);
        }
        if was_tracing != self.traces_branches() {
            self.write_target(was_tracing, None, out);
        }
    }

    fn ptwrite(&mut self, ip: u64, value: u64, wide: bool, out: &mut Writer<'_>) {
        if self.config.ptwrite && self.in_range {
            self.near.flush(out);
            self.update_time(self.tsc, out);
            self.timing.count_cycles(self.tsc, out);
            out.ptw(value, wide, self.config.fup_on_ptwrite.then_some(ip));
        }
    }

    /// An OVF, after which decoders assume nothing, so that the stream begins again.
    fn resume_after_gap(&mut self, to: TraceContext, out: &mut Writer<'_>) {
        self.near.flush(out);
        out.overflow();
        self.context = to;
        (self.in_context, self.in_range) =
            (self.config.traces(&to), self.config.ranges.pass_filter(to.ip));
        self.begin(out);
    }

    fn report_size(&mut self, out: &mut Writer<'_>) {
        if self.reported_size.replace(self.context.code_size) != Some(self.context.code_size) {
            out.mode_exec(self.context.code_size);
        }
    }

    /// A PSB+. It has an `ip` exactly when branch tracing is under way.
    pub fn psb(&mut self, ip: Option<u64>, tsc: u64, out: &mut Writer<'_>) {
        self.near.flush(out);
        self.near.forget_calls();
        self.reported_size = None;
        self.psb_due_at = out.len() + self.config.psb_period;
        out.psb();
        self.timing.write_tsc(tsc, out);
        if self.config.kernel && self.in_context {
            out.pip(self.context.cr3, self.nesting.is_nested);
        }
        self.nesting.vmcs.into_iter().for_each(|address| out.vmcs(address));
        out.cbr(self.config.clock.core_bus_ratio);
        if let Some(ip) = ip {
            self.report_size(out);
            out.fup(ip);
        }
        out.psb_end();
    }
}

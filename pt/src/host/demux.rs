//! Separates the guest's packets from the host's by the NR bit of PIP packets, and turns them into flow.

use flow::ledger::Cause;
use flow::{Batch, Branch, Event, Kind, Outcomes, TraceContext};
use x86::CodeSize;

use super::time::GuestTime;
use super::{ClockSample, HostFormat, TipOrder, Transitions};
use crate::deferred;
use crate::packet::{Packet, ReadError, Reader, TscTracker};

/// The most records that wait for a known address to end their batch. The host's next PSB+ gives one long before.
const MAX_RECORDS: usize = 8 << 10;

/// An entry at most this far after the exit only skips an instruction that KVM has emulated, such as
/// CPUID or WRMSR. VMCALL, which libipt takes for a branch, is longer.
const SKIPPED_INSTRUCTION: u64 = 2;

/// Whose code the packets describe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Domain {
    /// Not known until the next PIP.
    Unknown,
    Host,
    /// The guest's, from an address that is yet to come.
    Entering,
    Guest,
}

/// What a PSB+ has said so far.
#[derive(Clone, Copy, Debug, Default)]
struct PsbPlus {
    ip: Option<u64>,
    /// CR3, and whether it is the guest's.
    space: Option<(u64, bool)>,
}

#[derive(Debug)]
pub(super) struct Demux {
    format: HostFormat,
    defers_tips: bool,
    domain: Domain,
    /// The guest's context. The address is right only as to its half of the address space.
    context: TraceContext,
    /// The first instruction that the guest had not run when it was last left.
    left_at: Option<u64>,
    /// A FUP that waits for the rest of its event.
    fup: Option<u64>,
    /// The next FUP belongs to a MODE.TSX, a PTW or the like, and so is no interrupt.
    next_fup_is_bound: bool,
    psb_plus: Option<PsbPlus>,
    /// The last MODE.Exec, which holds for host and guest alike.
    size: CodeSize,
    /// Why the guest may have run unseen since the last batch.
    lost: Option<Cause>,
    /// The first `len` wait for the end of their batch. With deferred TIPs, the first is the marker.
    records: Vec<Branch>,
    len: usize,
    pub time: GuestTime,
    pub transitions: Transitions,
}

impl Demux {
    pub fn new(format: HostFormat, context: TraceContext) -> Self {
        Self {
            format,
            defers_tips: false,
            domain: Domain::Unknown,
            context,
            left_at: None,
            fup: None,
            next_fup_is_bound: false,
            psb_plus: None,
            size: CodeSize::Bits64,
            lost: None,
            records: vec![Branch::default(); MAX_RECORDS],
            len: 0,
            time: GuestTime::default(),
            transitions: Transitions::default(),
        }
    }

    pub fn set_tip_order(&mut self, order: TipOrder) {
        self.defers_tips = order == TipOrder::Deferred;
        (self.records[0], self.len) = (deferred::MARKER, self.defers_tips.into());
    }

    pub fn flush(
        &mut self,
        context: TraceContext,
        now: ClockSample,
        sink: &mut impl FnMut(Batch<'_>),
    ) {
        if matches!(self.domain, Domain::Guest | Domain::Entering) {
            self.lose(Cause::HostBufferFull);
        }
        self.time.catch_up(now);
        self.join_flow(self.as_traced(context), sink);
        self.resume_at(context, now);
    }

    pub fn resume_at(&mut self, context: TraceContext, now: ClockSample) {
        self.context = self.as_traced(context);
        self.left_at = Some(self.context.ip);
        self.time.catch_up(now);
    }

    /// Reads packets until there is no next one, and says why.
    pub fn parse(
        &mut self,
        reader: &mut Reader<'_>,
        sink: &mut impl FnMut(Batch<'_>),
    ) -> ReadError {
        loop {
            match self.domain {
                _ if self.psb_plus.is_some() || self.fup.is_some() || self.next_fup_is_bound => {}
                // The next TIP changes the mode, and so is no near branch.
                Domain::Guest if self.size != self.context.code_size => {}
                Domain::Guest => {
                    self.len += reader.read_branches(self.context.ip, &mut self.records[self.len..])
                }
                Domain::Host | Domain::Unknown => reader.skip_branches(),
                Domain::Entering => {}
            }
            match reader.read() {
                Ok(Packet::TipWithoutIp { .. }) => return ReadError::Malformed,
                Ok(packet) => self.packet(packet, sink),
                Err(error) => return error,
            }
        }
    }

    #[inline]
    fn packet(&mut self, packet: Packet, sink: &mut impl FnMut(Batch<'_>)) {
        match (packet, &mut self.psb_plus) {
            (Packet::Psb, psb_plus) => *psb_plus = Some(PsbPlus::default()),
            (Packet::Fup(ip), Some(psb_plus)) => psb_plus.ip = Some(ip),
            (Packet::Pip { cr3, non_root }, Some(psb_plus)) => {
                psb_plus.space = Some((cr3, non_root))
            }
            (Packet::PsbEnd, psb_plus) => {
                psb_plus.take().into_iter().for_each(|it| self.end_psb_plus(it, sink))
            }
            (Packet::ModeExec(size), _) => self.size = size,
            (Packet::Tsc(tsc), psb_plus) => {
                let is_known = psb_plus.is_none() && self.domain != Domain::Unknown;
                self.time.tracker.tsc(tsc);
                self.time.tsc_is_guests = is_known.then_some(self.domain != Domain::Host);
            }
            (Packet::Tma { crystal, fast_counter }, _) => {
                self.time.tracker.tma(crystal, fast_counter)
            }
            (Packet::Mtc(count), _) => {
                self.time.tracker.mtc(count, &self.format.rates);
                self.deliver_to_last_jump(sink);
            }
            (Packet::Overflow, _) => self.lose(Cause::HardwareOverflow),
            // Its PSBEND has been lost, as behind a TMA with a byte too many.
            (
                Packet::Tnt(_)
                | Packet::LongTnt(_)
                | Packet::Tip(_)
                | Packet::TipPge(_)
                | Packet::TipPgd(_),
                Some(_),
            ) => self.lose(Cause::HardwareOverflow),
            (_, Some(_)) => {}
            (Packet::Pip { cr3, non_root }, None) => self.pip(cr3, non_root, sink),
            (packet, None) if self.domain == Domain::Guest => self.in_guest(packet, sink),
            (Packet::Tip(ip) | Packet::TipPge(ip), None) if self.domain == Domain::Entering => {
                self.enter(ip, sink);
            }
            _ => {}
        }
    }

    fn in_guest(&mut self, packet: Packet, sink: &mut impl FnMut(Batch<'_>)) {
        match packet {
            Packet::Tnt(bits) => self.outcomes(bits.into(), sink),
            Packet::LongTnt(bits) => self.outcomes(bits, sink),
            Packet::Tip(ip) => match (self.fup.take(), self.context_at(ip)) {
                (Some(from), to) => self.deliver(Event::Interrupt { from, to }, sink),
                // A MODE.Exec forces out deferred TIPs, but a change of privilege level does not.
                (None, to)
                    if to.code_size != self.context.code_size
                        || to.cpl != self.context.cpl && !self.defers_tips =>
                {
                    self.deliver(Event::FarJump(to), sink);
                }
                (None, to) => {
                    self.context = to;
                    self.push(Branch::new(Outcomes::NONE, Kind::Jump, ip), sink);
                }
            },
            Packet::Fup(_) | Packet::FupWithoutIp
                if std::mem::take(&mut self.next_fup_is_bound) => {}
            Packet::Fup(ip) => self.fup = Some(ip),
            // System management mode, say, which returns to where it came from.
            Packet::TipPgd(_) => self.leave(Domain::Entering, sink),
            Packet::ModeTsx { aborted, .. } => self.next_fup_is_bound = !aborted,
            Packet::PtWrite { fup, .. } | Packet::Other { fup, .. } => self.next_fup_is_bound = fup,
            _ => {}
        }
        if !matches!(packet, Packet::Pad | Packet::Cyc(_) | Packet::Cbr(_) | Packet::Vmcs(_)) {
            self.fup = self.fup.filter(|_| matches!(packet, Packet::Fup(_)));
        }
    }

    /// A PIP outside a PSB+.
    fn pip(&mut self, cr3: u64, non_root: bool, sink: &mut impl FnMut(Batch<'_>)) {
        match (self.domain, non_root) {
            (Domain::Guest, true) => {
                self.context.cr3 = cr3;
                self.deliver(Event::Cr3Somewhere(cr3), sink);
            }
            (Domain::Guest | Domain::Entering, false) => {
                self.transitions.exits += 1;
                self.leave(Domain::Host, sink);
            }
            (domain, true) => {
                self.transitions.entries += u64::from(domain == Domain::Host);
                (self.domain, self.context.cr3) = (Domain::Entering, cr3);
            }
            (_, false) => self.domain = Domain::Host,
        }
    }

    /// The end of a PSB+. Its address is the guest's only if nothing suggests that it is the host's.
    fn end_psb_plus(&mut self, psb_plus: PsbPlus, sink: &mut impl FnMut(Batch<'_>)) {
        let Some((cr3, non_root)) = psb_plus.space else { return };
        self.time.tsc_is_guests = Some(non_root);
        if self.domain == if non_root { Domain::Host } else { Domain::Guest } {
            self.lose(Cause::HardwareOverflow);
        }
        match (self.domain, non_root, psb_plus.ip) {
            (_, false, _) => self.domain = Domain::Host,
            (Domain::Guest, true, Some(ip)) => self.deliver(Event::At(ip), sink),
            (Domain::Unknown, true, ip) => {
                (self.domain, self.context.cr3) = (Domain::Entering, cr3);
                self.lost.get_or_insert(Cause::HostBufferFull);
                ip.into_iter().for_each(|ip| self.enter(ip, sink));
            }
            _ => {}
        }
    }

    fn leave(&mut self, to: Domain, sink: &mut impl FnMut(Batch<'_>)) {
        if std::mem::replace(&mut self.domain, to) == Domain::Guest {
            (self.left_at, self.next_fup_is_bound) = (self.fup.take(), false);
            self.left_at.into_iter().for_each(|ip| self.deliver(Event::At(ip), sink));
        }
    }

    fn enter(&mut self, ip: u64, sink: &mut impl FnMut(Batch<'_>)) {
        self.domain = Domain::Guest;
        self.join_flow(self.context_at(ip), sink);
    }

    /// Joins the flow from where the guest was left to where it goes on.
    fn join_flow(&mut self, to: TraceContext, sink: &mut impl FnMut(Batch<'_>)) {
        let same_mode = (to.cpl, to.code_size) == (self.context.cpl, self.context.code_size);
        let end = match (self.lost.take(), self.left_at) {
            (Some(cause), _) => Event::Gap { cause, to },
            (None, Some(from)) if same_mode && to.ip.wrapping_sub(from) <= SKIPPED_INSTRUCTION => {
                Event::At(to.ip)
            }
            (None, Some(from)) => Event::Interrupt { from, to },
            (None, None) => Event::FarJump(to),
        };
        self.deliver(end, sink);
    }

    /// Discards all that is known of the stream. The next entry to the guest reports a gap.
    pub fn lose(&mut self, cause: Cause) {
        self.lost.get_or_insert(cause);
        if self.defers_tips && self.domain == Domain::Guest {
            self.len = 1 + deferred::complete_prefix(&self.records[1..self.len]);
        }
        (self.domain, self.fup, self.next_fup_is_bound, self.psb_plus) =
            (Domain::Unknown, None, false, None);
        self.time.tracker = TscTracker::default();
    }

    /// The stream does not give the privilege level, so that goes by the address.
    fn context_at(&self, ip: u64) -> TraceContext {
        TraceContext { code_size: self.size, ..TraceContext::flat(ip, self.context.cr3) }
    }

    /// `context`, with its address as packets have it.
    fn as_traced(&self, context: TraceContext) -> TraceContext {
        let base = if self.format.linear_addresses { 0 } else { context.code_base };
        TraceContext { ip: context.ip.wrapping_sub(base.into()), code_base: 0, ..context }
    }

    /// `bits` are a 1, then a bit for each branch. A record that is not full ends the packet.
    fn outcomes(&mut self, bits: u64, sink: &mut impl FnMut(Batch<'_>)) {
        let mut left = bits.ilog2();
        loop {
            let count = left.min(Outcomes::CAPACITY);
            left -= count;
            let outcomes =
                Outcomes::from_tnt(1 << count | (bits >> left) as u8 & ((1 << count) - 1));
            self.push(Branch::new(outcomes, Kind::Conditional, 0), sink);
            if count < Outcomes::CAPACITY {
                break;
            }
        }
    }

    fn push(&mut self, record: Branch, sink: &mut impl FnMut(Batch<'_>)) {
        if self.len == MAX_RECORDS {
            self.deliver_to_last_jump(sink);
        }
        match self.records.get_mut(self.len) {
            Some(slot) if self.domain == Domain::Guest => {
                (*slot, self.len) = (record, self.len + 1)
            }
            _ => self.lose(Cause::HardwareOverflow),
        }
    }

    fn deliver(&mut self, end: Event, sink: &mut impl FnMut(Batch<'_>)) {
        let empty = usize::from(self.defers_tips);
        let len = std::mem::replace(&mut self.len, empty);
        let len = if len == empty { 0 } else { len };
        self.context = *end.destination().unwrap_or(&self.context);
        sink(Batch { branches: &self.records[..len], end, tsc: self.time.now() });
    }

    /// Delivers the records up to the last TIP. A batch must end at a known address, so later ones stay.
    /// The target of a TIP that may have been deferred is no such address.
    pub fn deliver_to_last_jump(&mut self, sink: &mut impl FnMut(Batch<'_>)) {
        if self.defers_tips {
            return;
        }
        let (len, records) = (self.len, &self.records);
        let Some(last) = records[..len].iter().rposition(|it| it.kind() == Kind::Jump) else {
            return;
        };
        self.len = last + 1;
        self.deliver(Event::At(records[last].address()), sink);
        self.records.copy_within(last + 1..len, 0);
        self.len = len - last - 1;
    }
}

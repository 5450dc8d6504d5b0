//! Follows the processor in and out of the guest, packet by packet.

use flow::ledger::Cause;
use flow::{Batch, Branch, Event, Kind, Outcomes, TraceContext};
use x86::CodeSize;

use super::time::Time;
use super::{HostFormat, Now, TipOrder, Transitions};
use crate::deferred;
use crate::packet::{Packet, Reader, Stopwatch, Unreadable};

/// The most records that wait for an address. A PSB+ gives one long before.
const MAX_RECORDS: usize = 8 << 10;

/// Every instruction that KVM completes for the guest and that is no branch is at most this long.
/// VMCALL, which libipt takes for a branch, is longer.
const SKIPPED_INSTRUCTION: u64 = 2;

/// Whose code the packets describe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Side {
    /// Not known until the next PIP.
    Unknown,
    Host,
    /// The guest's, from an address that is yet to come.
    Entering,
    Guest,
}

/// What a PSB+ has said so far.
#[derive(Clone, Copy, Debug, Default)]
struct Status {
    ip: Option<u64>,
    /// CR3, and whether it is the guest's.
    space: Option<(u64, bool)>,
}

#[derive(Debug)]
pub(super) struct Follower {
    format: HostFormat,
    defers_tips: bool,
    side: Side,
    /// The guest's context. The address is right only as to its half of the address space.
    place: TraceContext,
    /// The first instruction that the guest had not run when it was last left.
    left_at: Option<u64>,
    /// A FUP that waits for the rest of its event.
    fup: Option<u64>,
    /// The next FUP belongs to a packet of no interest.
    claims_fup: bool,
    status: Option<Status>,
    /// The last MODE.Exec, which holds for host and guest alike.
    size: CodeSize,
    /// Why the guest may have run unseen since the last batch.
    lost: Option<Cause>,
    /// The first `len` wait for the end of their batch. With deferred TIPs, the first is the marker.
    records: Vec<Branch>,
    len: usize,
    pub time: Time,
    pub transitions: Transitions,
}

impl Follower {
    pub fn new(format: HostFormat, place: TraceContext) -> Self {
        Self {
            format,
            defers_tips: false,
            side: Side::Unknown,
            place,
            left_at: None,
            fup: None,
            claims_fup: false,
            status: None,
            size: CodeSize::Bits64,
            lost: None,
            records: vec![Branch::default(); MAX_RECORDS],
            len: 0,
            time: Time::default(),
            transitions: Transitions::default(),
        }
    }

    pub fn set_tip_order(&mut self, order: TipOrder) {
        self.defers_tips = order == TipOrder::Deferred;
        (self.records[0], self.len) = (deferred::MARKER, self.defers_tips.into());
    }

    pub fn settle(&mut self, place: TraceContext, now: Now, sink: &mut impl FnMut(Batch<'_>)) {
        if matches!(self.side, Side::Guest | Side::Entering) {
            self.lose(Cause::HostBufferFull);
        }
        self.time.catch_up(now);
        self.arrive(self.as_traced(place), sink);
        self.resume_at(place, now);
    }

    pub fn resume_at(&mut self, place: TraceContext, now: Now) {
        self.place = self.as_traced(place);
        self.left_at = Some(self.place.ip);
        self.time.catch_up(now);
    }

    pub fn follow(
        &mut self,
        reader: &mut Reader<'_>,
        sink: &mut impl FnMut(Batch<'_>),
    ) -> Unreadable {
        loop {
            match self.side {
                _ if self.status.is_some() || self.fup.is_some() || self.claims_fup => {}
                // The next TIP changes the mode, and so is no near branch.
                Side::Guest if self.size != self.place.code_size => {}
                Side::Guest => {
                    self.len += reader.read_branches(self.place.ip, &mut self.records[self.len..])
                }
                Side::Host | Side::Unknown => reader.skip_branches(),
                Side::Entering => {}
            }
            match reader.read() {
                Ok(Packet::TipWithoutIp { .. }) => return Unreadable::Malformed,
                Ok(packet) => self.packet(packet, sink),
                Err(unreadable) => return unreadable,
            }
        }
    }

    #[inline]
    fn packet(&mut self, packet: Packet, sink: &mut impl FnMut(Batch<'_>)) {
        match (packet, &mut self.status) {
            (Packet::Psb, status) => *status = Some(Status::default()),
            (Packet::Fup(ip), Some(status)) => status.ip = Some(ip),
            (Packet::Pip { cr3, non_root }, Some(status)) => status.space = Some((cr3, non_root)),
            (Packet::PsbEnd, status) => {
                status.take().into_iter().for_each(|it| self.synchronise(it, sink))
            }
            (Packet::ModeExec(size), _) => self.size = size,
            (Packet::Tsc(tsc), status) => {
                let is_known = status.is_none() && self.side != Side::Unknown;
                self.time.stopwatch.tsc(tsc);
                self.time.stamped_in_guest = is_known.then_some(self.side != Side::Host);
            }
            (Packet::Tma { crystal, fast_counter }, _) => {
                self.time.stopwatch.tma(crystal, fast_counter)
            }
            (Packet::Mtc(count), _) => {
                self.time.stopwatch.mtc(count, &self.format.rates);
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
            (Packet::Pip { cr3, non_root }, None) => self.switch(cr3, non_root, sink),
            (packet, None) if self.side == Side::Guest => self.in_guest(packet, sink),
            (Packet::Tip(ip) | Packet::TipPge(ip), None) if self.side == Side::Entering => {
                self.enter(ip, sink);
            }
            _ => {}
        }
    }

    fn in_guest(&mut self, packet: Packet, sink: &mut impl FnMut(Batch<'_>)) {
        match packet {
            Packet::Tnt(bits) => self.outcomes(bits.into(), sink),
            Packet::LongTnt(bits) => self.outcomes(bits, sink),
            Packet::Tip(ip) => match (self.fup.take(), self.place_at(ip)) {
                (Some(from), to) => self.deliver(Event::Interrupt { from, to }, sink),
                // A MODE.Exec forces out deferred TIPs, but a change of privilege level does not.
                (None, to)
                    if to.code_size != self.place.code_size
                        || to.cpl != self.place.cpl && !self.defers_tips =>
                {
                    self.deliver(Event::FarJump(to), sink);
                }
                (None, to) => {
                    self.place = to;
                    self.push(Branch::new(Outcomes::NONE, Kind::Jump, ip), sink);
                }
            },
            Packet::Fup(_) | Packet::FupWithoutIp if std::mem::take(&mut self.claims_fup) => {}
            Packet::Fup(ip) => self.fup = Some(ip),
            // System management mode, say, which returns to where it came from.
            Packet::TipPgd(_) => self.leave(Side::Entering, sink),
            Packet::ModeTsx { aborted, .. } => self.claims_fup = !aborted,
            Packet::PtWrite { fup, .. } | Packet::Aside { fup, .. } => self.claims_fup = fup,
            _ => {}
        }
        if !matches!(packet, Packet::Pad | Packet::Cyc(_) | Packet::Cbr(_) | Packet::Vmcs(_)) {
            self.fup = self.fup.filter(|_| matches!(packet, Packet::Fup(_)));
        }
    }

    /// A PIP outside a PSB+.
    fn switch(&mut self, cr3: u64, non_root: bool, sink: &mut impl FnMut(Batch<'_>)) {
        match (self.side, non_root) {
            (Side::Guest, true) => {
                self.place.cr3 = cr3;
                self.deliver(Event::Cr3Somewhere(cr3), sink);
            }
            (Side::Guest | Side::Entering, false) => {
                self.transitions.exits += 1;
                self.leave(Side::Host, sink);
            }
            (side, true) => {
                self.transitions.entries += u64::from(side == Side::Host);
                (self.side, self.place.cr3) = (Side::Entering, cr3);
            }
            (_, false) => self.side = Side::Host,
        }
    }

    /// The end of a PSB+. Its address is the guest's only if nothing suggests that it is the host's.
    fn synchronise(&mut self, status: Status, sink: &mut impl FnMut(Batch<'_>)) {
        let Some((cr3, non_root)) = status.space else { return };
        self.time.stamped_in_guest = Some(non_root);
        if self.side == if non_root { Side::Host } else { Side::Guest } {
            self.lose(Cause::HardwareOverflow);
        }
        match (self.side, non_root, status.ip) {
            (_, false, _) => self.side = Side::Host,
            (Side::Guest, true, Some(ip)) => self.deliver(Event::At(ip), sink),
            (Side::Unknown, true, ip) => {
                (self.side, self.place.cr3) = (Side::Entering, cr3);
                self.lost.get_or_insert(Cause::HostBufferFull);
                ip.into_iter().for_each(|ip| self.enter(ip, sink));
            }
            _ => {}
        }
    }

    fn leave(&mut self, to: Side, sink: &mut impl FnMut(Batch<'_>)) {
        if std::mem::replace(&mut self.side, to) == Side::Guest {
            (self.left_at, self.claims_fup) = (self.fup.take(), false);
            self.left_at.into_iter().for_each(|ip| self.deliver(Event::At(ip), sink));
        }
    }

    fn enter(&mut self, ip: u64, sink: &mut impl FnMut(Batch<'_>)) {
        self.side = Side::Guest;
        self.arrive(self.place_at(ip), sink);
    }

    /// Joins the flow from where the guest was left to where it goes on.
    fn arrive(&mut self, to: TraceContext, sink: &mut impl FnMut(Batch<'_>)) {
        let same_mode = (to.cpl, to.code_size) == (self.place.cpl, self.place.code_size);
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

    pub fn lose(&mut self, cause: Cause) {
        self.lost.get_or_insert(cause);
        if self.defers_tips && self.side == Side::Guest {
            self.len = 1 + deferred::complete_prefix(&self.records[1..self.len]);
        }
        (self.side, self.fup, self.claims_fup, self.status) = (Side::Unknown, None, false, None);
        self.time.stopwatch = Stopwatch::default();
    }

    /// The stream does not give the privilege level, so that goes by the address.
    fn place_at(&self, ip: u64) -> TraceContext {
        TraceContext { code_size: self.size, ..TraceContext::flat(ip, self.place.cr3) }
    }

    /// `place`, with its address as packets have it.
    fn as_traced(&self, place: TraceContext) -> TraceContext {
        let base = if self.format.linear_addresses { 0 } else { place.code_base };
        TraceContext { ip: place.ip.wrapping_sub(base.into()), code_base: 0, ..place }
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
            Some(slot) if self.side == Side::Guest => (*slot, self.len) = (record, self.len + 1),
            _ => self.lose(Cause::HardwareOverflow),
        }
    }

    fn deliver(&mut self, end: Event, sink: &mut impl FnMut(Batch<'_>)) {
        let empty = usize::from(self.defers_tips);
        let len = std::mem::replace(&mut self.len, empty);
        let len = if len == empty { 0 } else { len };
        self.place = *end.destination().unwrap_or(&self.place);
        sink(Batch { branches: &self.records[..len], end, tsc: self.time.now() });
    }

    /// A batch must end at a known address, so the conditional branches after the jump stay.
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

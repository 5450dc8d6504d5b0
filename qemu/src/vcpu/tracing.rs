//! Ends batches: at far transfers, interrupts and changes of CR3, and when the log is full.

use std::ops::Range;
use std::time::{Duration, Instant};

use flow::{Batch, Event, TraceContext};
use iced_x86::{Decoder, DecoderOptions};
use x86::CodeSize;

use super::Vcpu;
use crate::api::{self, Register, Slot};
use crate::block::{Block, Ending, Instruction, Mode};
use crate::source::{Arrival, Exit};

/// A vCPU under backpressure sleeps no longer at a time, since it takes no interrupt meanwhile.
const LONGEST_SLEEP: Duration = Duration::from_micros(500);

/// Where in its segment the handler of an SMI begins.
const SMM_ENTRY: u64 = 0x8000;

/// A stay in system management mode. QEMU enters it unannounced, and as on hardware it is not traced.
pub struct Smm {
    /// That of the block before it.
    last_length: u64,
    is_over: bool,
}

/// Must be called as a block begins. One that does not mark its last instruction counts as having reached it.
#[inline]
pub fn expect_last(block: Block, slot: &Slot) {
    slot.last_length.set((!block.marks_last()).into());
}

impl Vcpu {
    /// Whether `block` is a part of system management mode.
    pub(super) fn skips_smm(&mut self, block: Block, slot: &Slot) -> bool {
        if let Some(smm) = self.smm.take_if(|it| it.is_over) {
            slot.last_length.set(smm.last_length);
        }
        let is_16_bit = |mode: Mode| mode.code_size() == CodeSize::Bits16;
        let last_mode = self.pending.as_ref().map_or(self.source.mode(), |it| it.0.mode());
        if self.smm.is_none()
            && is_16_bit(block.mode())
            && !is_16_bit(last_mode)
            && self.registers.get(Register::Rip) == SMM_ENTRY
            && self.registers.mode() == (0, CodeSize::Bits16)
        {
            self.smm = Some(Smm { last_length: slot.last_length.get(), is_over: false });
        }
        self.smm.as_mut().map(|it| it.is_over = block.ending() == Ending::Rsm).is_some()
    }

    /// Each has reached its last instruction or cannot tell, and none has changed the context.
    pub(super) fn trace_queued_blocks(&mut self) {
        let mut next = 0;
        while let Some(index) = self.source.advance(next) {
            let (block, ip) = self.source.queue.get(index);
            let to = TraceContext { ip, ..self.contexts[usize::from(block.mode().cpl())] };
            if let Some(event) = self.leave(to, false, 1) {
                self.deliver(event);
            }
            self.source.enter(block, ip);
            next = index + 1;
        }
    }

    pub(super) fn trace_block(&mut self, block: Block, slot: &Slot) {
        let to = self.context(block.mode(), slot);
        let is_due = self.source.log.len() >= self.source.log.limit();
        let event = self.leave(to, false, slot.last_length.get());
        if let Some(event) = event.or(is_due.then_some(Event::At(to.ip))) {
            self.deliver(event);
            self.stall_for_backpressure();
        }
        self.enter(block, to, slot);
    }

    /// `fault_cpl` is present for an exception.
    pub(super) fn trace_interrupt(
        &mut self,
        from: u64,
        to: u64,
        fault_cpl: Option<u8>,
        slot: &Slot,
    ) {
        let (cpl, code_size) = self.registers.mode();
        let code_base = to.wrapping_sub(self.registers.get(Register::Rip)) as u32;
        let cr3 = self.registers.get(Register::Cr3);
        let to = TraceContext { ip: to, cpl, code_size, cr3, code_base };

        // A far transfer may have led to `from` with no block there yet. The width of that code is a
        // guess, but none of it runs.
        let from = self.rdpmcs.interrupted(from).unwrap_or_else(|| {
            let cpl = match self.source.is_far() {
                true => fault_cpl.or_else(|| self.interrupted_cpl(code_size)).unwrap_or(cpl),
                false => self.source.mode().cpl(),
            };
            TraceContext { ip: from, cpl, cr3, ..self.contexts[usize::from(cpl)] }
        });
        if let Some(event) = self.leave(from, fault_cpl.is_some(), slot.last_length.get()) {
            self.deliver(event);
        }
        self.deliver(Event::Interrupt { from: from.ip, to });
        self.enter(Block::new(), to, slot);
    }

    /// From the CS on the stack of a handler with this `code_size`, which has no error code.
    fn interrupted_cpl(&mut self, code_size: CodeSize) -> Option<u8> {
        let word = (code_size != CodeSize::Bits16).then_some(code_size as u64 / 8)?;
        let cs = api::read_virtual(self.registers.get(Register::Rsp).wrapping_add(word), 1)?;
        Some(cs.first()? & 3)
    }

    /// Delivers all flow up to `instruction`.
    pub(super) fn flush_before(&mut self, instruction: Instruction, slot: &Slot) {
        if self.is_tracing {
            let ip = self.context_of(instruction, slot).ip;
            self.source.run_until(ip, self.instruction_counter());
            self.deliver(Event::At(ip));
        }
    }

    /// The context at RIP, in a block of this `mode`.
    pub(super) fn context(&mut self, mode: Mode, slot: &Slot) -> TraceContext {
        let (rip, cr3) = (self.registers.get(Register::Rip), self.registers.get(Register::Cr3));
        let code_base = if mode.is_64_bit() { 0 } else { slot.code_base.get() as u32 };
        let ip = if mode.is_64_bit() { rip } else { code_base.wrapping_add(rip as u32).into() };
        TraceContext { ip, cpl: mode.cpl(), code_size: mode.code_size(), cr3, code_base }
    }

    pub(super) fn enter(&mut self, block: Block, at: TraceContext, slot: &Slot) {
        self.contexts[usize::from(at.cpl)] = at;
        self.source.enter(block.with_mode(Mode::of((at.cpl, at.code_size))), at.ip);
        expect_last(block, slot);
    }

    /// Logs the block from which the vCPU has come `to` here, and gives the event that ended it.
    fn leave(&mut self, to: TraceContext, has_faulted: bool, last_length: u64) -> Option<Event> {
        if std::mem::take(&mut self.is_halted) {
            self.perfmon.wake(self.tsc.now());
        }
        let (mode, from) = (self.source.mode(), self.source.logged_until());
        let keeps_mode =
            (mode.cpl(), mode.is_64_bit()) == (to.cpl, to.code_size == CodeSize::Bits64);
        if !keeps_mode && !self.source.is_far() {
            return Some(Event::Interrupt { from, to });
        }
        let arrival = Arrival { ip: to.ip, last_length, has_faulted };
        match self.source.leave(arrival, self.instruction_counter()) {
            Exit::Ended(Ending::MovToCr3) => Some(Event::Cr3(to)),
            Exit::Ended(Ending::FarJump | Ending::Rsm) => Some(Event::FarJump(to)),
            Exit::Ended(Ending::FarCallOrReturn) => Some(Event::FarCallOrReturn(to)),
            Exit::Ended(_) | Exit::Early => None,
            Exit::Diverted => Some(Event::Interrupt { from, to }),
        }
    }

    /// Counts the instructions in a part of a block, by decoding them, if a counter needs that.
    fn instruction_counter(&self) -> impl FnOnce(Range<u64>) -> u16 + use<> {
        let (is_counting, size) = (self.perfmon.is_counting(), self.source.mode().code_size());
        move |Range { start, end }| {
            let code =
                is_counting.then(|| api::read_virtual(start, end.wrapping_sub(start) as usize));
            let count = |code: Vec<u8>| {
                Decoder::new(size as u32, &code, DecoderOptions::NONE).iter().count()
            };
            code.flatten().map_or(0, count) as u16
        }
    }

    fn deliver(&mut self, end: Event) {
        self.perfmon.flow(Batch { branches: self.source.log.records(), end, tsc: self.tsc.now() });
        self.follow_perfmon();
    }

    /// Slows the vCPU while its trace buffer is nearly full. It runs a few blocks between two sleeps,
    /// and so takes the interrupts by which the guest schedules its reader.
    fn stall_for_backpressure(&mut self) {
        let Some(until) = self.perfmon.stall_deadline(Instant::now) else { return };
        if self.registers.rflags().interrupt() {
            let began = Instant::now();
            std::thread::sleep(until.saturating_duration_since(began).min(LONGEST_SLEEP));
            self.perfmon.note_stall(began.elapsed(), Instant::now());
            self.follow_perfmon();
        }
    }
}

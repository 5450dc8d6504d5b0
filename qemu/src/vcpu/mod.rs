//! The plugin's part of a vCPU: its PT unit and PMU, and what QEMU's callbacks do to them.

mod instructions;
mod rdpmc;
mod tracing;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use flow::TraceContext;
use flow::ledger::Ledger;
use intel_pt::{IntelPt, Perfmon};
use util::text;
use x86::cpuid::Clock;

use self::instructions::Pending;
use self::rdpmc::Rdpmcs;
use self::tracing::Smm;
use crate::api::{PhysicalMemory, Register, Registers, RipField, Slot};
use crate::block::{Block, Instruction};
use crate::config::Config;
use crate::cpuid::Cpuid;
use crate::lvtpc::Lvtpc;
use crate::source::Source;
use crate::tsc::GuestTsc;

/// A limit, since the guest controls how many violations there are.
const MAX_REPORTS: usize = 100;

/// What the vCPUs share.
pub struct Machine {
    config: Config,
    pub clock: Clock,
    pub ledger: Ledger,
    /// How often the machine has been reset, for which QEMU has no callback.
    resets: AtomicU64,
    reports: AtomicUsize,
}

impl Machine {
    pub fn new(config: Config, clock: Clock) -> Self {
        let (ledger, resets, reports) = Default::default();
        Self { config, clock, ledger, resets, reports }
    }

    pub fn note_reset(&self) {
        self.resets.fetch_add(1, Relaxed);
    }
}

pub struct Vcpu {
    machine: &'static Machine,
    index: u8,
    pub registers: Registers,
    pub rip: RipField,
    cpuid: Cpuid,
    tsc: GuestTsc,
    lvtpc: Lvtpc,
    perfmon: Perfmon<PhysicalMemory>,
    /// The resets that it has acted on.
    resets: u64,
    /// The instruction that QEMU is running, if there is something left to do after it.
    pending: Option<(Instruction, Pending)>,
    rdpmcs: Rdpmcs,
    /// The unit or a counter wants flow. The fields below matter only then.
    is_tracing: bool,
    source: Source,
    /// The last context at each privilege level.
    contexts: [TraceContext; 4],
    /// The privilege level at which an exception has been raised, until that is delivered.
    fault_cpl: Option<u8>,
    is_halted: bool,
    smm: Option<Smm>,
}

impl Vcpu {
    /// Only on the vCPU's own thread.
    pub fn new(index: u8, machine: &'static Machine) -> Self {
        let Machine { config, clock, .. } = machine;
        let counters = config.has_counters.then_some(clock.crystal_ratio());
        Self {
            machine,
            index,
            registers: Registers::new(),
            rip: RipField::new(),
            cpuid: Cpuid::new(config, *clock),
            tsc: GuestTsc::default(),
            lvtpc: Lvtpc::new(),
            perfmon: Perfmon::new(Some(pt_unit(index, machine)), counters),
            resets: machine.resets.load(Relaxed),
            pending: None,
            rdpmcs: Rdpmcs::default(),
            is_tracing: false,
            source: Source::new(),
            contexts: [TraceContext::flat(0, 0); 4],
            fault_cpl: None,
            is_halted: false,
            smm: None,
        }
    }

    /// At the start of a simple block: queues it, if nothing else is to be done. Most blocks are
    /// `ORDINARY`, which spares them the rest.
    #[inline]
    pub fn queue_block<const ORDINARY: bool>(&mut self, block: Block, slot: &Slot) -> bool {
        let is_queued = slot.last_length.get() != 0
            && self.rip.read().is_some_and(|rip| self.source.queue.push(block, rip));
        if is_queued && !ORDINARY {
            tracing::expect_last(block, slot);
            if !block.is_plain() {
                self.source.queue.reserve(block.extra_records());
            }
        }
        is_queued
    }

    /// At the start of any block. Returns the RIP at which to go on, if that block is not to run.
    pub fn on_block(&mut self, block: Block, slot: &Slot) -> Option<u64> {
        self.handle(slot, |vcpu| {
            if vcpu.skips_smm(block, slot) {
                return None;
            }
            vcpu.complete_instruction();
            let rip = vcpu.rdpmcs.complete(&mut vcpu.registers);
            if rip.is_none() && vcpu.is_tracing {
                vcpu.trace_block(block, slot);
            }
            rip
        })
    }

    pub fn before_instruction(&mut self, instruction: Instruction, slot: &Slot) {
        self.handle(slot, |vcpu| {
            if let Some(pending) = vcpu.begin_instruction(instruction, slot) {
                vcpu.pending = Some((instruction, pending));
            }
        });
    }

    pub fn after_instruction(&mut self, slot: &Slot) {
        if self.smm.is_none() {
            self.handle(slot, Self::complete_instruction);
        }
    }

    pub fn on_exception(&mut self) {
        self.fault_cpl = self.is_tracing.then(|| self.registers.mode().0);
    }

    /// `from` and `to` are linear addresses. The registers are the handler's already.
    pub fn on_interrupt(&mut self, from: u64, to: u64, slot: &Slot) {
        self.handle(slot, |vcpu| {
            let fault_cpl = vcpu.fault_cpl.take();
            if vcpu.smm.is_none() && !vcpu.absorbs_interrupt(from) && vcpu.is_tracing {
                vcpu.trace_interrupt(from, to, fault_cpl, slot);
            }
        });
    }

    /// Does a callback's `work`, with what must come before and after any.
    fn handle<T>(&mut self, slot: &Slot, work: impl FnOnce(&mut Self) -> T) -> T {
        let resets = self.machine.resets.load(Relaxed);
        if std::mem::replace(&mut self.resets, resets) != resets {
            self.reset();
        }
        if self.is_tracing {
            self.trace_queued_blocks();
        }
        let result = work(self);
        let is_busy = self.pending.is_some() || !self.rdpmcs.is_empty() || self.smm.is_some();
        self.source.restart_queue(self.is_tracing && !is_busy && !self.is_halted);
        slot.wants_blocks.set((self.is_tracing || is_busy).into());
        result
    }

    fn reset(&mut self) {
        self.perfmon.reset();
        (self.lvtpc, self.tsc.adjust) = (Lvtpc::new(), 0);
        (self.pending, self.rdpmcs, self.is_tracing, self.is_halted, self.smm) = Default::default();
    }

    /// Must be called after anything that may have changed the unit or the PMU. The log must have
    /// been delivered.
    fn follow_perfmon(&mut self) {
        if self.perfmon.take_pmi() {
            self.lvtpc.raise(self.cpuid.apic_id);
        }
        if self.machine.config.is_strict {
            self.report_violations();
        }
        let demand = self.perfmon.demand();
        self.is_tracing = !demand.is_off();
        self.source.log.restart(demand);
    }

    fn report_violations(&mut self) {
        for entry in self.perfmon.take_log().into_iter().filter(|it| it.is_violation()) {
            if self.machine.reports.fetch_add(1, Relaxed) < MAX_REPORTS {
                let (index, rip) = (self.index, self.registers.get(Register::Rip));
                text::report(&format!("strict: {entry}, on vCPU {index} near {rip:#x}"));
            }
        }
    }
}

fn pt_unit(index: u8, Machine { config, clock, ledger, .. }: &Machine) -> IntelPt<PhysicalMemory> {
    let clock = intel_pt::Clock {
        tsc_per_crystal_tick: clock.crystal_ratio() as u16,
        core_bus_ratio: clock.bus_ratio(),
    };
    let account = ledger.account(index, "guest");
    let mut unit = IntelPt::new(PhysicalMemory::new(), config.pt, clock, account);
    let faults: Vec<_> = config.faults.iter().map(|it| (it.fault, it.schedule)).collect();
    unit.inject(&faults, config.seed ^ u64::from(index) << 56);
    // The early PMIs of backpressure would hide a fault that was asked for.
    if config.has_backpressure && faults.is_empty() {
        unit.use_backpressure();
    }
    if config.is_strict {
        unit.enable_log();
    }
    unit
}

//! One vCPU's thread: it runs the guest on the accelerator of the moment, moves it between them, and resets it.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use apic::Phase;
use cpu::{Cpu, Snapshot};
use flow::TraceContext;

use super::board::Board;
use super::kvm::KvmVcpu;
use super::on_kvm::OnKvm;
use super::triggers::Tracepoint;
use super::vcpu::Vcpu;
use crate::error::Error;

/// A vCPU and the engines that can run it.
pub struct Driver {
    board: Board,
    vcpu: Vcpu,
    soft: Cpu,
    at_power_on: Box<Snapshot>,
    on_kvm: Option<OnKvm>,
}

impl Driver {
    /// Must be called on the vCPU's own thread.
    pub fn new(id: u8, board: Board, soft: Cpu, kvm: Option<KvmVcpu>) -> Self {
        board.placement.enrol(id);
        let on_kvm = kvm.map(|kvm| OnKvm::new(kvm, board.clone()));
        let mut vcpu = Vcpu::new(id, board.clone());
        vcpu.power_on(TraceContext::of(soft.state()));
        Self { vcpu, board, at_power_on: soft.save().into(), soft, on_kvm }
    }

    /// Runs the guest until the machine is switched off.
    pub fn run(&mut self) -> Result<(), Error> {
        let mut has_run = false;
        while !self.board.switch.is_off() {
            match &mut self.on_kvm {
                _ if self.board.placement.is_called() => self.answer_call(has_run)?,
                _ if self.board.pause.is_wanted() => self.rest()?,
                Some(on_kvm) if self.board.placement.on_kvm() => on_kvm.run(&mut self.vcpu)?,
                _ => self.vcpu.run(&mut self.soft)?,
            }
            has_run = true;
        }
        self.on_kvm.iter_mut().try_for_each(|on_kvm| on_kvm.deliver_flow(&mut self.vcpu))?;
        self.vcpu.observing.finish();
        Ok(())
    }

    /// Sits a pause out, or up to a hand-over. Observations still start and stop.
    fn rest(&mut self) -> Result<(), Error> {
        let Self { board, vcpu, soft, on_kvm, .. } = self;
        let state = match on_kvm.as_mut().filter(|_| board.placement.on_kvm()) {
            Some(on_kvm) => {
                on_kvm.kvm.settle(vcpu)?;
                on_kvm.deliver_flow(vcpu)?;
                on_kvm.kvm.registers()?
            }
            None => soft.state().clone(),
        };
        board.pause.during(|| {
            while board.pause.is_wanted() && !board.switch.is_off() && !board.placement.is_called()
            {
                vcpu.attend(&state)?;
                std::thread::park();
            }
            Ok(())
        })
    }

    /// Meets the other vCPUs. A hand-over before the first instruction does not count.
    fn answer_call(&mut self, counts: bool) -> Result<(), Error> {
        let (placement, began) = (self.board.placement.clone(), Instant::now());
        if let Some(on_kvm) = self.on_kvm.as_mut().filter(|_| placement.on_kvm()) {
            on_kvm.kvm.settle(&mut self.vcpu)?;
            on_kvm.deliver_flow(&mut self.vcpu)?;
        }
        self.vcpu.change_source();
        let Some(resets) = placement.convene() else { return Ok(()) };
        // A reset happens on the software CPU.
        let moves =
            self.on_kvm.is_some() && (placement.on_kvm() || !resets && placement.may_move());
        self.hand_over(moves, counts)?;
        if resets {
            self.reset()?;
        }
        placement.meet(|| placement.dismiss(moves));
        if self.vcpu.id == 0 && moves && counts {
            self.vcpu.observing.hit(Tracepoint::Handover);
            placement.handovers.fetch_add(1, Relaxed);
            placement.handover_ns.fetch_add(began.elapsed().as_nanos() as u64, Relaxed);
        }
        if self.vcpu.id == 0 && resets && self.on_kvm.is_some() {
            placement.call();
        }
        Ok(())
    }

    fn reset(&mut self) -> Result<(), Error> {
        if self.vcpu.id == 0 {
            self.board.devices.reset();
            if let Some(boot) = &self.board.reload {
                // With KASLR, the entry point is another each time.
                self.at_power_on.state = boot.load(self.board.ram.memory())?;
            }
        }
        // By then no device can interrupt.
        self.board.placement.meet(|| ());
        self.vcpu.jump(&mut self.soft, |cpu| cpu.restore((*self.at_power_on).clone()));
        // Not at the first start, when another vCPU may already have sent this one its INIT.
        self.vcpu.apic.power_cycle();
        self.vcpu.power_on(TraceContext::of(self.soft.state()));
        Ok(())
    }

    /// Takes the VM to the other accelerator if it `moves`. Every vCPU has stopped, so none can send an IPI.
    fn hand_over(&mut self, moves: bool, counts: bool) -> Result<(), Error> {
        let Self { board, vcpu, soft, on_kvm, .. } = self;
        let (Some(OnKvm { kvm, postponed, .. }), Some(vm)) = (on_kvm, &board.kvm) else {
            return Ok(());
        };
        let (placement, to_kvm) = (&board.placement, !board.placement.on_kvm());
        // No device can send an interrupt between the two meetings.
        let mut route = (vcpu.id == 0).then(|| board.interrupts.hold());
        if route.is_some() {
            vm.flush_msis();
        }
        let Some(()) = placement.meet(|| ()) else { return Ok(()) };

        if moves && to_kvm {
            match vcpu.apic.phase() {
                Phase::Running => {}
                // KVM resets the registers at an INIT, which it has missed, and not at a start-up.
                Phase::Waiting => soft.set_state(soft.state().started_at(0)),
                Phase::StartingAt(page) => vcpu.start(soft, page),
            }
            kvm.set_tsc_offset(vcpu.tsc.offset())?;
            kvm.restore(soft.save(), vcpu.apic.save(vcpu.tsc.now()))?;
            kvm.restore_msrs(vcpu.msrs.shared_with_kvm())?;
        } else if moves {
            kvm.follow_tsc(&mut vcpu.tsc)?;
            let (mut cpu, apic) = kvm.save()?;
            cpu.state.rip = postponed.take().unwrap_or(cpu.state.rip);
            soft.restore(cpu);
            kvm.save_msrs(vcpu.msrs.shared_with_kvm())?;
            vcpu.apic.restore(&apic, vcpu.tsc.now());
        }
        if let Some(route) = route.as_mut().filter(|_| moves) {
            if to_kvm && counts {
                vm.distrust_memory()?;
                board.ram.code_watch().clear();
            }
            **route = to_kvm.then(|| vm.clone());
        }
        placement.meet(|| ());
        Ok(())
    }
}

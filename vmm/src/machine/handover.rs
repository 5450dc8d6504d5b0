//! One vCPU's thread: it runs the guest on the accelerator of the moment, and moves it between them.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use apic::Phase;
use cpu::Cpu;
use recording::Observer;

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
    on_kvm: Option<OnKvm>,
}

impl Driver {
    /// Must be called on the vCPU's own thread.
    pub fn new(id: u8, board: Board, soft: Cpu, kvm: Option<KvmVcpu>) -> Self {
        board.placement.enrol(id);
        let on_kvm = kvm.map(|kvm| OnKvm::new(kvm, board.clone()));
        Self { vcpu: Vcpu::new(id, board.clone()), board, soft, on_kvm }
    }

    /// Runs the guest until the machine is switched off.
    pub fn run(&mut self) -> Result<(), Error> {
        let mut has_run = false;
        while !self.board.switch.is_off() {
            match &mut self.on_kvm {
                _ if self.board.placement.is_called() => self.hand_over(has_run)?,
                Some(on_kvm) if self.board.placement.on_kvm() => on_kvm.run(&mut self.vcpu)?,
                _ => self.vcpu.run(&mut self.soft)?,
            }
            has_run = true;
        }
        self.on_kvm.iter_mut().try_for_each(|on_kvm| on_kvm.deliver_flow(&mut self.vcpu))?;
        self.vcpu.observing.observer.iter_mut().for_each(Observer::finish);
        Ok(())
    }

    /// Moves the VM to the other accelerator. The move before its first instruction does not count.
    fn hand_over(&mut self, counts: bool) -> Result<(), Error> {
        let Self { board, vcpu, soft, on_kvm } = self;
        let (Some(on_kvm), Some(vm), placement) = (on_kvm, &board.kvm, &board.placement) else {
            return Ok(());
        };
        let (to_kvm, began) = (!placement.on_kvm(), Instant::now());
        if !to_kvm {
            on_kvm.kvm.settle(vcpu)?;
            on_kvm.deliver_flow(vcpu)?;
        }
        vcpu.change_source();
        let OnKvm { kvm, postponed, .. } = on_kvm;
        // No vCPU can send an IPI after the first meeting, and no device an interrupt after the second.
        let Some(()) = placement.meet(|| ()) else { return Ok(()) };
        let moves = !to_kvm || placement.may_move();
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
        } else if moves {
            let (mut cpu, apic) = kvm.save()?;
            cpu.state.rip = postponed.take().unwrap_or(cpu.state.rip);
            soft.restore(cpu);
            vcpu.apic.restore(&apic, vcpu.tsc.now());
        }
        if let Some(route) = route.as_mut().filter(|_| moves) {
            if to_kvm && counts {
                vm.distrust_memory()?;
                board.ram.forget_code();
            }
            **route = to_kvm.then(|| vm.clone());
        }
        placement.meet(|| placement.dismiss(moves));
        if route.is_some() && moves && counts {
            vcpu.observing.triggers.hit(Tracepoint::Handover);
            placement.handovers.fetch_add(1, Relaxed);
            placement.handover_ns.fetch_add(began.elapsed().as_nanos() as u64, Relaxed);
        }
        Ok(())
    }
}

//! Runs a vCPU under KVM, with the host source going for as long as any sink wants flow.

use std::sync::atomic::Ordering::Relaxed;

use cpu::{Bus, FlowSink, Probes};
use flow::TraceContext;
use recording::guest::{Memory, Space};
use x86::{DeviceBus, MAX_INSTRUCTION_LENGTH, VcpuState};

use super::board::Board;
use super::host_source::HostSource;
use super::kvm::{KvmVcpu, Next};
use super::vcpu::Vcpu;
use crate::error::Error;
use crate::switch::Crash;
use crate::text;

/// The first byte of WRMSR, after any prefixes.
const WRMSR_ESCAPE: u8 = 0x0F;

pub struct OnKvm {
    pub kvm: KvmVcpu,
    board: Board,
    /// Opened when it is first needed, since it keeps others on the host from tracing whole CPUs.
    source: Option<HostSource>,
    /// The address of a WRMSR that KVM has stepped over, and that the software CPU is to run.
    pub postponed: Option<u64>,
}

impl OnKvm {
    pub fn new(kvm: KvmVcpu, board: Board) -> Self {
        Self { kvm, board, source: None, postponed: None }
    }

    /// Runs to the next exit or kick.
    pub fn run(&mut self, vcpu: &mut Vcpu) -> Result<(), Error> {
        if vcpu.observing.needs_attention() {
            self.kvm.settle(vcpu)?;
            self.deliver_flow(vcpu)?;
            vcpu.attend(&self.kvm.registers()?)?;
        }
        if vcpu.holds() {
            self.board.placement.call();
            return Ok(());
        }
        self.kvm.await_kicks();
        self.tend_source(vcpu)?;
        if self.board.recalls() || vcpu.observing.needs_attention() {
            return Ok(());
        }
        self.kvm.update_tsc(&mut vcpu.tsc)?;
        let Some(next) = self.kvm.run(vcpu)? else { return Ok(()) };
        self.board.placement.kvm_exits.fetch_add(1, Relaxed);
        match next {
            Next::Resume => {}
            Next::TraceMsr { index, value: None } => {
                self.deliver_flow(vcpu)?;
                self.kvm.answer_msr(vcpu.read_msr(index));
                if vcpu.tracing.clerk.is_some() {
                    vcpu.after_msr(&self.kvm.registers()?);
                }
            }
            Next::TraceMsr { index, value: Some(value) } => self.write_msr(vcpu, index, value)?,
            Next::TripleFault => {
                self.deliver_flow(vcpu)?;
                vcpu.crash(Crash::TripleFault(self.kvm.rip()?));
            }
            Next::Failed(exit) => return Err(Error::KvmExit(exit)),
        }
        Ok(())
    }

    /// Delivers all flow, and leaves the source stopped until the next run.
    pub fn deliver_flow(&mut self, vcpu: &mut Vcpu) -> Result<(), Error> {
        match self.source.as_mut().filter(|source| source.is_running()) {
            Some(source) => source.stop(TraceContext::of(&self.kvm.registers()?), vcpu),
            None => Ok(()),
        }
    }

    fn tend_source(&mut self, vcpu: &mut Vcpu) -> Result<(), Error> {
        if let Some(source) = &mut self.source {
            source.catch_up(vcpu)?;
        }
        let is_running = self.source.as_ref().is_some_and(HostSource::is_running);
        if vcpu.demand().is_off() {
            self.deliver_flow(vcpu)?;
        } else if !is_running {
            // The source starts after the instruction of the last exit, as the sinks do.
            self.kvm.settle(vcpu)?;
            self.kvm.await_kicks();
            self.kvm.follow_tsc(&mut vcpu.tsc)?;
            let state = self.kvm.registers()?;
            match self.open_source(vcpu) {
                Some(source) => source.start(&state, vcpu)?,
                None => self.board.placement.call(),
            }
        }
        if vcpu.take_pmi() {
            self.kvm.raise_pmi()?;
        }
        Ok(())
    }

    /// If the host refuses the event, the software CPU takes its place for the rest of the run.
    fn open_source(&mut self, vcpu: &mut Vcpu) -> Option<&mut HostSource> {
        if self.source.is_none() && vcpu.tracing.has_host_source {
            let opened = HostSource::open(self.board.host_pt.as_ref()?, &self.board, vcpu);
            let complain = |error: &Error| {
                text::report(&format!(
                    "vCPU {} is traced on the software CPU: {}",
                    vcpu.id,
                    error.with_causes()
                ));
            };
            self.source = opened.inspect_err(complain).ok();
            vcpu.tracing.has_host_source = self.source.is_some();
            vcpu.review_hold();
        }
        self.source.as_mut()
    }

    fn write_msr(&mut self, vcpu: &mut Vcpu, index: u32, value: u64) -> Result<(), Error> {
        self.deliver_flow(vcpu)?;
        let state = self.kvm.registers()?;
        let at = TraceContext::of(&state);
        let needs_software_cpu = match vcpu.tracing.host_can_serve(index, value, at) {
            Some(can_serve) => !can_serve || self.open_source(vcpu).is_none(),
            None => pmu::starts_counting(index, value),
        };
        if needs_software_cpu {
            self.kvm.answer_msr(Ok(value));
            self.postponed = Some(state.rip);
            self.board.placement.call();
        } else {
            let next = TraceContext { ip: self.after_wrmsr(&state), ..at };
            let answer = vcpu.write_msr_at(index, value, next);
            self.kvm.answer_msr(answer.map(|()| value));
            vcpu.after_msr(&state);
        }
        Ok(())
    }

    fn after_wrmsr(&self, state: &VcpuState) -> u64 {
        let ip = state.code_address(state.rip);
        let space = Space { ram: self.board.ram.memory(), state };
        let byte = |offset: usize| space.bytes(ip.wrapping_add(offset as u64));
        let prefixes =
            (0..MAX_INSTRUCTION_LENGTH).find(|&offset| byte(offset) == Some([WRMSR_ESCAPE]));
        ip.wrapping_add(prefixes.unwrap_or(0) as u64 + 2)
    }
}

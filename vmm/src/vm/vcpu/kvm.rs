//! Runs a vCPU on KVM, with the host's PT going for as long as any sink wants flow.

use std::sync::atomic::Ordering::Relaxed;

use cpu::{Bus, FlowSink, Probes};
use flow::TraceContext;
use introspect::{AddressSpace, Memory};
use util::error::with_causes;
use util::text;
use x86::{DeviceBus, MAX_INSTRUCTION_LENGTH, VcpuState};

use super::Vcpu;
use super::host_source::HostSource;
use crate::error::Error;
use crate::shutdown::Crash;
use crate::vm::kvm::{KvmVcpu, Next};

/// The first byte of WRMSR, after any prefixes.
const WRMSR_ESCAPE: u8 = 0x0F;

pub struct KvmRunner {
    pub fd: KvmVcpu,
    /// Opened when it is first needed, since it keeps others on the host from tracing whole CPUs.
    source: Option<HostSource>,
    /// The address of a WRMSR that KVM has stepped over, and that the software CPU is to run.
    pub postponed_wrmsr: Option<u64>,
}

impl KvmRunner {
    pub fn new(fd: KvmVcpu) -> Self {
        Self { fd, source: None, postponed_wrmsr: None }
    }

    /// Runs to the next exit or kick.
    pub fn run(&mut self, vcpu: &mut Vcpu) -> Result<(), Error> {
        if vcpu.tracing.has_requests() {
            self.stop(vcpu)?;
            vcpu.handle_trace_requests(&self.fd.registers()?)?;
        }
        if !vcpu.blockers.is_empty() {
            vcpu.vm.control.accel_switch.request();
            return Ok(());
        }
        self.fd.clear_kicks();
        self.update_source(vcpu)?;
        if vcpu.vm.control.is_exit_requested() || vcpu.tracing.has_requests() {
            return Ok(());
        }
        self.fd.update_tsc(&mut vcpu.tsc)?;
        let Some(next) = self.fd.run(vcpu)? else { return Ok(()) };
        vcpu.vm.control.accel_switch.kvm_exits.fetch_add(1, Relaxed);
        match next {
            Next::Resume => {}
            Next::TraceMsr { index, value: None } => {
                self.deliver_flow(vcpu)?;
                self.fd.answer_msr(vcpu.read_msr(index));
                if vcpu.logger.is_some() {
                    vcpu.after_msr(&self.fd.registers()?);
                }
            }
            Next::TraceMsr { index, value: Some(value) } => self.write_msr(vcpu, index, value)?,
            Next::TripleFault => {
                self.deliver_flow(vcpu)?;
                vcpu.crash(Crash::TripleFault(self.fd.rip()?));
            }
            Next::Failed(exit) => return Err(Error::KvmExit(exit)),
        }
        Ok(())
    }

    /// Leaves the vCPU between two instructions, with all flow delivered.
    pub fn stop(&mut self, vcpu: &mut Vcpu) -> Result<(), Error> {
        self.fd.complete_exit(vcpu)?;
        self.deliver_flow(vcpu)
    }

    /// Delivers all flow, and leaves the source stopped until the next run.
    pub fn deliver_flow(&mut self, vcpu: &mut Vcpu) -> Result<(), Error> {
        match self.source.as_mut().filter(|source| source.is_running()) {
            Some(source) => source.stop(TraceContext::of(&self.fd.registers()?), vcpu),
            None => Ok(()),
        }
    }

    /// Drains the source, starts or stops it as the sinks demand, and raises their PMI.
    fn update_source(&mut self, vcpu: &mut Vcpu) -> Result<(), Error> {
        if let Some(source) = &mut self.source {
            source.drain_if_ready(vcpu)?;
        }
        let is_running = self.source.as_ref().is_some_and(HostSource::is_running);
        if vcpu.demand().is_off() {
            self.deliver_flow(vcpu)?;
        } else if !is_running {
            // The source starts after the instruction of the last exit, as the sinks do.
            self.fd.complete_exit(vcpu)?;
            self.fd.clear_kicks();
            self.fd.follow_tsc(&mut vcpu.tsc)?;
            let state = self.fd.registers()?;
            match self.open_source(vcpu) {
                Some(source) => source.start(&state, vcpu)?,
                None => vcpu.vm.control.accel_switch.request(),
            }
        }
        if vcpu.take_pmi() {
            self.fd.raise_pmi()?;
        }
        Ok(())
    }

    /// If the host refuses the event, the software CPU takes its place for the rest of the run.
    fn open_source(&mut self, vcpu: &mut Vcpu) -> Option<&mut HostSource> {
        if self.source.is_none() && vcpu.perfmon.host_source().is_some() {
            match HostSource::open(vcpu.vm.accel.host_pt.as_ref()?, vcpu) {
                Ok(source) => self.source = Some(source),
                Err(error) => {
                    let (id, cause) = (vcpu.id, with_causes(&error));
                    text::report(&format!("vCPU {id} is traced on the software CPU: {cause}"));
                    vcpu.perfmon.set_host_source(None);
                    vcpu.update_blockers();
                }
            }
        }
        self.source.as_mut()
    }

    fn write_msr(&mut self, vcpu: &mut Vcpu, index: u32, value: u64) -> Result<(), Error> {
        self.deliver_flow(vcpu)?;
        let state = self.fd.registers()?;
        let at = TraceContext::of(&state);
        let needs_software_cpu = match vcpu.perfmon.host_can_serve(index, value, at) {
            Some(can_serve) => !can_serve || self.open_source(vcpu).is_none(),
            None => pmu::starts_counting(index, value),
        };
        if needs_software_cpu {
            self.fd.answer_msr(Ok(value));
            self.postponed_wrmsr = Some(state.rip);
            vcpu.vm.control.accel_switch.request();
        } else {
            let next = TraceContext { ip: address_after_wrmsr(vcpu, &state), ..at };
            self.fd.answer_msr(vcpu.write_msr_at(index, value, next).map(|()| value));
            vcpu.after_msr(&state);
        }
        Ok(())
    }
}

fn address_after_wrmsr(vcpu: &Vcpu, state: &VcpuState) -> u64 {
    let ip = state.code_address(state.rip);
    let space = AddressSpace { ram: vcpu.vm.platform.ram.memory(), state };
    let byte = |offset: usize| space.bytes(ip.wrapping_add(offset as u64));
    let prefixes = (0..MAX_INSTRUCTION_LENGTH).find(|&offset| byte(offset) == Some([WRMSR_ESCAPE]));
    ip.wrapping_add(prefixes.unwrap_or(0) as u64 + 2)
}

//! Serves a vCPU's accesses to ports, MMIO and MSRs, and passes its flow to every sink.

use apic::LocalApic;
use cpu::{Bus, FlowSink};
use flow::{Batch, Demand, Nesting, TraceContext};
use x86::{DeviceBus, GeneralProtection};

use super::Vcpu;
use crate::trace::Tracepoint;

impl Vcpu {
    fn hit_msr_tracepoints(&mut self) {
        self.tracing.hit(Tracepoint::Exit);
        self.tracing.hit(Tracepoint::Msr);
    }
}

impl DeviceBus for Vcpu {
    fn read_port(&mut self, port: u16, data: &mut [u8]) {
        self.tracing.hit(Tracepoint::Exit);
        self.vm.platform.devices.read_port(port, data);
    }

    fn write_port(&mut self, port: u16, data: &[u8]) {
        self.tracing.hit(Tracepoint::Exit);
        self.vm.platform.devices.write_port(port, data);
    }

    fn read_mmio(&mut self, address: u64, data: &mut [u8]) {
        self.tracing.hit(Tracepoint::Exit);
        if self.apic.has_address(address) && data.len() == 4 {
            data.copy_from_slice(&self.apic.read_mmio(address, self.tsc.now()).to_le_bytes());
        } else {
            self.vm.platform.devices.read_mmio(address, data);
        }
    }

    fn write_mmio(&mut self, address: u64, data: &[u8]) {
        self.tracing.hit(Tracepoint::Exit);
        match data.try_into() {
            Ok(value) if self.apic.has_address(address) => {
                self.apic.write_mmio(address, u32::from_le_bytes(value), self.tsc.now());
            }
            _ => self.vm.platform.devices.write_mmio(address, data),
        }
    }

    fn read_msr(&mut self, index: u32) -> Result<u64, GeneralProtection> {
        self.hit_msr_tracepoints();
        match index {
            x86::msr::TSC => Ok(self.tsc.now()),
            x86::msr::TSC_ADJUST => Ok(self.tsc.adjust()),
            _ if LocalApic::owns_msr(index) => self.apic.read_msr(index, self.tsc.now()),
            _ if self.perfmon.owns_msr(index) => {
                let value = self.perfmon.read_msr(index)?;
                self.logger.iter_mut().for_each(|it| it.note_access(index, false, value));
                Ok(value)
            }
            _ => self.msrs.read(index),
        }
    }

    fn write_msr(&mut self, index: u32, value: u64) -> Result<(), GeneralProtection> {
        // Only the PT unit needs the context, and its MSRs are never written this way.
        self.write_msr_at(index, value, TraceContext::flat(0, 0))
    }
}

impl Bus for Vcpu {
    fn write_msr_at(
        &mut self,
        index: u32,
        value: u64,
        next: TraceContext,
    ) -> Result<(), GeneralProtection> {
        self.hit_msr_tracepoints();
        match index {
            x86::msr::TSC => self.tsc.set(value),
            x86::msr::TSC_ADJUST => self.tsc.set_adjust(value),
            _ if LocalApic::owns_msr(index) => self.apic.write_msr(index, value, self.tsc.now())?,
            _ if self.perfmon.owns_msr(index) => {
                self.logger.iter_mut().for_each(|it| it.note_access(index, true, value));
                self.perfmon.write_msr(index, value, next, self.tsc.now())?;
                self.update_blockers();
            }
            _ => self.msrs.write(index, value)?,
        }
        self.nmi_trigger.iter_mut().for_each(|it| it.note_write(index, value));
        Ok(())
    }
}

impl FlowSink for Vcpu {
    fn demand(&self) -> Demand {
        self.perfmon.demand().and(self.tsc.demand()).and(self.tracing.demand())
    }

    fn flow(&mut self, mut batch: Batch<'_>) {
        self.tsc.follow(&mut batch);
        self.perfmon.flow(batch);
        self.log_unit_events();
        self.tracing.flow(batch);
    }

    fn set_nesting(&mut self, nesting: Option<Nesting>) {
        self.perfmon.set_nesting(nesting);
        self.tracing.set_nested(nesting.is_some_and(|it| it.is_nested));
    }
}

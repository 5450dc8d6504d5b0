//! Serves one exit from KVM. Nothing here needs KVM itself.

use kvm_ioctls::VcpuExit;
use x86::DeviceBus;

/// What follows an exit.
#[derive(Debug, PartialEq, Eq)]
pub enum Next {
    Resume,
    /// An access to the trace unit or the PMU, which needs the flow before it. It has not been made
    /// or answered. A write has its value.
    TraceMsr {
        index: u32,
        value: Option<u64>,
    },
    TripleFault,
    /// KVM cannot go on, for this reason.
    Failed(String),
}

pub fn serve(exit: VcpuExit<'_>, bus: &mut impl DeviceBus) -> Next {
    let is_trace_msr = |index| intel_pt::owns_msr(index) || pmu::owns_msr(index);
    match exit {
        // A longer access is a string instruction's, which Linux makes only of bytes.
        VcpuExit::IoIn(port, data @ ([_] | [_, _] | [_, _, _, _])) => bus.read_port(port, data),
        VcpuExit::IoIn(port, data) => data.chunks_mut(1).for_each(|byte| bus.read_port(port, byte)),
        VcpuExit::IoOut(port, data) => bus.write_port(port, data),
        VcpuExit::MmioRead(address, data) => bus.read_mmio(address, data),
        VcpuExit::MmioWrite(address, data) => bus.write_mmio(address, data),
        VcpuExit::X86Rdmsr(msr) if is_trace_msr(msr.index) => {
            return Next::TraceMsr { index: msr.index, value: None };
        }
        VcpuExit::X86Rdmsr(msr) => match bus.read_msr(msr.index) {
            Ok(value) => (*msr.data, *msr.error) = (value, 0),
            Err(_) => *msr.error = 1,
        },
        VcpuExit::X86Wrmsr(msr) if is_trace_msr(msr.index) => {
            return Next::TraceMsr { index: msr.index, value: Some(msr.data) };
        }
        VcpuExit::X86Wrmsr(msr) => {
            *msr.error = bus.write_msr(msr.index, msr.data).is_err().into();
        }
        VcpuExit::Shutdown => return Next::TripleFault,
        // Every interrupt is edge-triggered, so an EOI needs no action.
        VcpuExit::IoapicEoi(_) | VcpuExit::Intr => {}
        other => return Next::Failed(format!("{other:x?}")),
    }
    Next::Resume
}

#[cfg(test)]
mod tests {
    use kvm_ioctls::{MsrExitReason, ReadMsrExit, WriteMsrExit};
    use x86::GeneralProtection;

    use super::*;

    /// Lists the accesses. Reads give sevens, and only even MSRs exist.
    #[derive(Default)]
    struct Recorder(Vec<String>);

    #[rustfmt::skip]
    impl DeviceBus for Recorder {
        fn read_port(&mut self, port: u16, data: &mut [u8]) { self.read_mmio(port.into(), data) }
        fn write_port(&mut self, port: u16, data: &[u8]) { self.write_mmio(port.into(), data) }
        fn read_mmio(&mut self, address: u64, data: &mut [u8]) {
            data.fill(7);
            self.0.push(format!("{address} > {}", data.len()));
        }
        fn write_mmio(&mut self, address: u64, data: &[u8]) { self.0.push(format!("{address} < {data:?}")) }
        fn read_msr(&mut self, index: u32) -> Result<u64, GeneralProtection> {
            index.is_multiple_of(2).then_some(7).ok_or(GeneralProtection)
        }
        fn write_msr(&mut self, index: u32, value: u64) -> Result<(), GeneralProtection> {
            self.read_msr(index).map(|_| self.0.push(format!("{index:#x} = {value:#x}")))
        }
    }

    const FILTERED: MsrExitReason = MsrExitReason::Filter;

    #[test]
    fn accesses_reach_the_bus() {
        let (mut bus, mut word, mut string) = (Recorder::default(), [0; 2], [0; 3]);
        for exit in [
            VcpuExit::IoIn(1, &mut word),
            VcpuExit::IoIn(2, &mut string),
            VcpuExit::MmioWrite(3, &[4, 5]),
        ] {
            assert_eq!(serve(exit, &mut bus), Next::Resume);
        }
        assert_eq!(bus.0, ["1 > 2", "2 > 1", "2 > 1", "2 > 1", "3 < [4, 5]"]);
        assert_eq!((word, string), ([7; 2], [7; 3]));
        for (index, expected) in [(2, (0, 7)), (3, (1, 0))] {
            let (mut error, mut data) = (9, 0);
            let exit = ReadMsrExit { error: &mut error, reason: FILTERED, index, data: &mut data };
            serve(VcpuExit::X86Rdmsr(exit), &mut bus);
            assert_eq!((error, data), expected);
        }
    }

    #[test]
    fn a_write_to_the_trace_unit_or_the_pmu_is_left_to_the_caller() {
        for (index, data, next, error, writes) in [
            (0x570, 0x2109, Next::TraceMsr { index: 0x570, value: Some(0x2109) }, 9, 0),
            (0x186, 0xC0, Next::TraceMsr { index: 0x186, value: Some(0xC0) }, 9, 0),
            (0x10, 1, Next::Resume, 0, 1),
            (0x11, 1, Next::Resume, 1, 0),
        ] {
            let (mut bus, mut answer) = (Recorder::default(), 9);
            let exit = WriteMsrExit { error: &mut answer, reason: FILTERED, index, data };
            assert_eq!(serve(VcpuExit::X86Wrmsr(exit), &mut bus), next);
            assert_eq!((answer, bus.0.len()), (error, writes));
        }
    }

    #[test]
    fn other_exits_end_the_run() {
        assert_eq!(serve(VcpuExit::Shutdown, &mut Recorder::default()), Next::TripleFault);
        let failure = serve(VcpuExit::FailEntry(0x21, 0), &mut Recorder::default());
        assert_eq!(failure, Next::Failed("FailEntry(21, 0)".into()));
    }
}

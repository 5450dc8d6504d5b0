//! Proves, with a guest of a few instructions, that KVM runs guests and that the host's PT traces them.

use std::sync::Arc;

use flow::{Kind, TraceContext};
use kvm_bindings::kvm_regs;
use kvm_ioctls::{Kvm, VcpuExit};
use memory::Ram;
use perf_host::Chunk;
use pt::host::{ClockSample, HostFormat, Rewriter, TipOrder};
use util::error::with_causes;
use vm_memory::{Bytes, GuestAddress};
use x86::cpuid::{Clock, Table};

use super::{KvmVcpu, KvmVm, kvm_error};
use crate::error::{Error, Unavailable};
use crate::host::HostPt;

/// In real mode at address 0: `mov bx, TARGET; mov cx, ROUNDS; 1: jmp bx; TARGET: loop 1b; out 0, al`.
const CODE: [u8; 12] = [0xBB, TARGET, 0, 0xB9, ROUNDS, 0, 0xFF, 0xE3, 0xE2, 0xFC, 0xE6, 0];
const TARGET: u8 = 8;
const ROUNDS: u8 = 100;

/// Fails where `/dev/kvm` opens, but no guest would run.
pub fn probe_kvm(kvm: &Kvm) -> Result<(), Error> {
    run(&mut vcpu(kvm)?)
}

/// The host's unit, if it can be the source of a guest's trace.
pub fn probe_host_pt(kvm: &Kvm) -> Result<HostPt, Unavailable> {
    let mut host = HostPt::find()?;
    match trace(kvm, &host) {
        Ok(trace) => {
            host.tip_order = tip_order(host.format, &trace)?;
            Ok(host)
        }
        Err(Error::NoHostPt(unavailable)) => Err(unavailable),
        Err(error) => {
            Err(Unavailable { reason: with_causes(&error), cure: "see the host's kernel log" })
        }
    }
}

fn vcpu(kvm: &Kvm) -> Result<KvmVcpu, Error> {
    let ram = Ram::new(&[(GuestAddress(0), x86::PAGE_SIZE as usize)])?;
    ram.memory().write_slice(&CODE, GuestAddress(0)).expect("a page holds the code");
    let vm = Arc::new(KvmVm::new(kvm, &ram)?);
    let mut vcpu = KvmVcpu::new(&vm, 0, &Table::new(0, 1, Clock::from_tsc_hz(1_000_000_000)))?;
    vcpu.set_tsc_offset(0)?;
    let mut sregs = vcpu.fd.get_sregs().map_err(kvm_error("give the registers"))?;
    (sregs.cs.base, sregs.cs.selector) = (0, 0);
    let regs = kvm_regs { rflags: x86::Rflags::new().into(), ..Default::default() };
    let set = vcpu.fd.set_sregs(&sregs).and(vcpu.fd.set_regs(&regs));
    set.map_err(kvm_error("take the registers")).map(|()| vcpu)
}

fn run(vcpu: &mut KvmVcpu) -> Result<(), Error> {
    loop {
        match vcpu.fd.run() {
            Err(error) if error.errno() == libc::EINTR => {}
            Ok(VcpuExit::IoOut(..)) => return Ok(()),
            Ok(exit) => return Err(Error::KvmExit(format!("{exit:?}"))),
            Err(error) => return Err(kvm_error("run a guest")(error)),
        }
    }
}

fn trace(kvm: &Kvm, host: &HostPt) -> Result<Vec<u8>, Error> {
    let mut vcpu = vcpu(kvm)?;
    if vcpu.vm.shadows_page_tables {
        let reason = "without EPT, the trace would hold the host's shadow page tables".into();
        return Err(Error::NoHostPt(Unavailable { reason, cure: "load kvm_intel with ept=1" }));
    }
    let mut tracer = host.open().map_err(Error::NoHostPt)?;
    tracer.enable()?;
    let ran = run(&mut vcpu);
    tracer.disable()?;
    let mut trace = Vec::new();
    tracer.drain(|piece| {
        if let Chunk::Trace(bytes) = piece {
            trace.extend_from_slice(bytes);
        }
    })?;
    ran.map(|()| trace)
}

/// In the probe's code, each jump comes before one more conditional branch.
fn tip_order(format: HostFormat, trace: &[u8]) -> Result<TipOrder, Unavailable> {
    let mut rewriter = Rewriter::new(format, TraceContext::flat(0, 0), ClockSample::default());
    let (mut jumps, mut conditionals, mut is_in_order) = (0, 0, true);
    rewriter.feed(trace, ClockSample::default(), &mut |batch| {
        for branch in batch.branches {
            conditionals += branch.outcomes().count();
            if branch.kind() == Kind::Jump && branch.address() == u64::from(TARGET) {
                is_in_order &= conditionals == jumps;
                jumps += 1;
            }
        }
    });
    match (jumps, is_in_order) {
        (0, _) => Err(Unavailable {
            reason: "the host's PT does not trace under VMX".into(),
            cure: "use a processor newer than Broadwell, with kvm_intel's pt_mode at 0",
        }),
        (_, false) => Ok(TipOrder::Deferred),
        (_, true) => Ok(TipOrder::InOrder),
    }
}

#[cfg(test)]
mod tests {
    use pt::packet::{PSB, Rates};

    use super::*;

    const FORMAT: HostFormat =
        HostFormat { rates: Rates { tsc_ratio: (1, 1), mtc_frequency: 0 }, linear_addresses: true };

    fn order_of(in_guest: &[u8]) -> Result<TipOrder, String> {
        let pip = |non_root| [0x02, 0x43, non_root, 0, 0, 0, 0, 0];
        let start = [&PSB[..], &pip(0), &[0x02, 0x23]].concat();
        let entry = [&pip(1)[..], &[0x2D, 0, 0]].concat();
        let trace = [&start[..], if in_guest.is_empty() { &[] } else { &entry }, in_guest];
        tip_order(FORMAT, &trace.concat()).map_err(|it| it.reason)
    }

    #[test]
    fn the_stream_shows_whether_the_guest_is_traced_and_tips_are_deferred() {
        let (tip, one_taken, six_taken) = ([0x2D, TARGET, 0], [0b110], [0xFE]);
        assert_eq!(order_of(&[&tip[..], &one_taken].concat().repeat(12)), Ok(TipOrder::InOrder));
        let deferred = [&tip[..], &[&six_taken[..], &tip.repeat(6)].concat().repeat(2)].concat();
        assert_eq!(order_of(&deferred), Ok(TipOrder::Deferred));
        assert!(order_of(&[]).unwrap_err().contains("does not trace under VMX"));
    }
}

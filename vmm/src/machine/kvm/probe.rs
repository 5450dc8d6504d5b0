//! Proves, with a guest of three instructions, that the host's PT traces under VMX.

use std::sync::Arc;

use cpu::Ram;
use kvm_bindings::kvm_regs;
use kvm_ioctls::{Kvm, VcpuExit};
use perf_host::Piece;
use pt::flow::{Event, Place};
use pt::host::{Now, Rewriter};
use vm_memory::{Bytes, GuestAddress};
use x86::cpuid::{Clock, Table};

use super::{KvmVcpu, KvmVm, refused};
use crate::error::Error;
use crate::host::{HostPt, Lack};

/// `mov bx, TARGET; jmp bx; out 0, al`, in real mode at address 0.
const CODE: [u8; 7] = [0xBB, TARGET, 0, 0xFF, 0xE3, 0xE6, 0];
const TARGET: u8 = 5;

/// The host's unit, if it can be the source of a guest's trace.
pub fn probe_host_pt(kvm: &Kvm) -> Result<HostPt, Lack> {
    let host = HostPt::find()?;
    match sees_guest(kvm, &host) {
        Ok(true) => Ok(host),
        Ok(false) => Err(Lack {
            reason: "the host's PT does not trace under VMX".into(),
            cure: "use a processor newer than Broadwell, with kvm_intel's pt_mode at 0",
        }),
        Err(Error::NoHostPt(lack)) => Err(lack),
        Err(error) => Err(Lack { reason: error.with_causes(), cure: "see the host's kernel log" }),
    }
}

fn sees_guest(kvm: &Kvm, host: &HostPt) -> Result<bool, Error> {
    let ram = Ram::new(&[(GuestAddress(0), x86::PAGE_SIZE as usize)])?;
    ram.memory().write_slice(&CODE, GuestAddress(0)).expect("a page holds the code");
    let vm = Arc::new(KvmVm::new(kvm, ram.memory())?);
    if vm.shadows_page_tables {
        let reason = "without EPT, the trace would hold the host's shadow page tables".into();
        return Err(Error::NoHostPt(Lack { reason, cure: "load kvm_intel with ept=1" }));
    }
    let mut vcpu = KvmVcpu::new(&vm, 0, &Table::new(0, 1, Clock::from_tsc_hz(1_000_000_000)))?;
    let mut sregs = vcpu.fd.get_sregs().map_err(refused("give the registers"))?;
    (sregs.cs.base, sregs.cs.selector) = (0, 0);
    let regs = kvm_regs { rflags: x86::Rflags::new().into(), ..Default::default() };
    vcpu.fd
        .set_sregs(&sregs)
        .and(vcpu.fd.set_regs(&regs))
        .map_err(refused("take the registers"))?;

    let mut tracer = host.open().map_err(Error::NoHostPt)?;
    tracer.enable()?;
    let exit =
        std::iter::repeat_with(|| vcpu.fd.run().map(|exit| matches!(exit, VcpuExit::IoOut(..))))
            .find(|result| !result.is_err_and(|error| error.errno() == libc::EINTR));
    tracer.disable()?;
    let ran = exit.transpose().map_err(refused("run a guest"))? == Some(true);

    let mut rewriter = Rewriter::new(host.format, Place::flat(0, 0), Now::default());
    let mut jumped = false;
    tracer.drain(|piece| {
        let Piece::Trace(bytes) = piece else { return };
        rewriter.feed(bytes, Now::default(), &mut |batch| {
            jumped |= batch.end == Event::At(TARGET.into()) && !batch.branches.is_empty();
        });
    })?;
    Ok(ran && jumped)
}

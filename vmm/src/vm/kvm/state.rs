//! Moves a vCPU's state out of KVM and into it. The order of the calls matters in both directions.

use apic::MpState;
use kvm_bindings::*;
use x86::msr::*;
use x86::{DescriptorTable, Segment, SegmentAttributes, VcpuState};

use super::{KvmVcpu, kvm_error};
use crate::error::Error;

/// KVM looks at these two itself, whatever the guest is told of them: MISC_ENABLE with fast
/// strings, and MTRRs that make all memory write-back.
const PRESET_MSRS: [(u32, u64); 2] = [(MISC_ENABLE, 1), (MTRR_DEFAULT_TYPE, 0x806)];

/// The MSRs that move, and where the software CPU keeps them.
fn msrs_of<'a>(msrs: &'a mut x86::Msrs, deadline: &'a mut u64) -> [(u32, &'a mut u64); 11] {
    [
        (SYSENTER_CS, &mut msrs.sysenter_cs),
        (SYSENTER_ESP, &mut msrs.sysenter_esp),
        (SYSENTER_EIP, &mut msrs.sysenter_eip),
        (PAT, &mut msrs.pat),
        (STAR, &mut msrs.star),
        (LSTAR, &mut msrs.lstar),
        (CSTAR, &mut msrs.cstar),
        (SYSCALL_MASK, &mut msrs.syscall_mask),
        (KERNEL_GS_BASE, &mut msrs.kernel_gs_base),
        (TSC_AUX, &mut msrs.tsc_aux),
        (TSC_DEADLINE, deadline),
    ]
}

pub(super) fn msr_list(msrs: impl IntoIterator<Item = (u32, u64)>) -> Msrs {
    let entry = |(index, data)| kvm_msr_entry { index, data, reserved: 0 };
    Msrs::from_entries(&msrs.into_iter().map(entry).collect::<Vec<_>>()).expect("a short list")
}

/// KVM reports success even if it stops partway through a list.
fn check_all_done(done: usize, list: &Msrs) -> Result<(), kvm_ioctls::Error> {
    if done == list.as_slice().len() { Ok(()) } else { Err(kvm_ioctls::Error::new(libc::EINVAL)) }
}

fn general_registers(r: &mut kvm_regs) -> [&mut u64; 16] {
    let kvm_regs {
        rax,
        rcx,
        rdx,
        rbx,
        rsp,
        rbp,
        rsi,
        rdi,
        r8,
        r9,
        r10,
        r11,
        r12,
        r13,
        r14,
        r15,
        ..
    } = r;
    [rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15]
}

fn from_kvm(segment: kvm_segment) -> Segment {
    let attributes = SegmentAttributes::new()
        .with_kind(segment.type_ & 0xF)
        .with_code_or_data(segment.s != 0)
        .with_dpl(segment.dpl & 3)
        .with_present(segment.present != 0 && segment.unusable == 0)
        .with_available(segment.avl != 0)
        .with_long(segment.l != 0)
        .with_big(segment.db != 0)
        .with_granularity(segment.g != 0);
    Segment { base: segment.base, limit: segment.limit, selector: segment.selector, attributes }
}

fn to_kvm(Segment { base, limit, selector, attributes }: Segment) -> kvm_segment {
    kvm_segment {
        base,
        limit,
        selector,
        type_: attributes.kind(),
        s: attributes.code_or_data().into(),
        dpl: attributes.dpl(),
        present: attributes.present().into(),
        unusable: (!attributes.present()).into(),
        avl: attributes.available().into(),
        l: attributes.long().into(),
        db: attributes.big().into(),
        g: attributes.granularity().into(),
        padding: 0,
    }
}

fn special_registers(state: &VcpuState, apic: &apic::Snapshot) -> kvm_sregs {
    let table = |DescriptorTable { base, limit }| kvm_dtable { base, limit, padding: [0; 3] };
    // VMX requires a busy TSS. SVM does not care, but QEMU's refuses its I/O bitmap then.
    let on_intel = x86::cpuid::host_is_intel();
    let tss = if on_intel { SegmentAttributes::BUSY_TSS } else { SegmentAttributes::TSS };
    kvm_sregs {
        cs: to_kvm(state.cs),
        ds: to_kvm(state.ds),
        es: to_kvm(state.es),
        fs: to_kvm(state.fs),
        gs: to_kvm(state.gs),
        ss: to_kvm(state.ss),
        tr: kvm_segment { type_: tss, ..to_kvm(state.tr) },
        ldt: to_kvm(state.ldtr),
        gdt: table(state.gdt),
        idt: table(state.idt),
        cr0: state.cr0.into(),
        cr2: state.cr2,
        cr3: state.cr3,
        cr4: state.cr4.into(),
        cr8: (apic.task_priority() >> 4).into(),
        efer: state.efer.into(),
        apic_base: apic.base,
        interrupt_bitmap: [0; 4],
    }
}

fn events(cpu: &cpu::Snapshot, apic: &apic::Snapshot) -> kvm_vcpu_events {
    let mut events = kvm_vcpu_events {
        flags: KVM_VCPUEVENT_VALID_NMI_PENDING | KVM_VCPUEVENT_VALID_SHADOW,
        ..Default::default()
    };
    (events.nmi.pending, events.nmi.masked) = (apic.nmi.into(), cpu.nmi_blocked.into());
    events.interrupt.shadow = if cpu.shadow { KVM_X86_SHADOW_INT_MOV_SS as u8 } else { 0 };
    match cpu.undelivered {
        None => {}
        Some((2, _)) => (events.nmi.injected, events.nmi.masked) = (1, 0),
        Some((vector @ ..32, error_code)) => {
            let exception = &mut events.exception;
            (exception.injected, exception.nr) = (1, vector);
            (exception.has_error_code, exception.error_code) =
                (error_code.is_some().into(), error_code.unwrap_or(0));
        }
        Some((vector, _)) => (events.interrupt.injected, events.interrupt.nr) = (1, vector),
    }
    events
}

/// A software interrupt is left out, since its instruction runs again.
fn undelivered(events: &kvm_vcpu_events) -> Option<(u8, Option<u32>)> {
    let kvm_vcpu_events { exception, interrupt, nmi, .. } = events;
    if exception.injected != 0 {
        Some((exception.nr, (exception.has_error_code != 0).then_some(exception.error_code)))
    } else if nmi.injected != 0 {
        Some((x86::Vector::Nmi as u8, None))
    } else {
        (interrupt.injected != 0 && interrupt.soft == 0).then_some((interrupt.nr, None))
    }
}

fn core_state(mut regs: kvm_regs, sregs: &kvm_sregs) -> VcpuState {
    let table = |table: kvm_dtable| DescriptorTable { base: table.base, limit: table.limit };
    VcpuState {
        gpr: general_registers(&mut regs).map(|register| *register),
        rip: regs.rip,
        rflags: regs.rflags.into(),
        es: from_kvm(sregs.es),
        cs: from_kvm(sregs.cs),
        ss: from_kvm(sregs.ss),
        ds: from_kvm(sregs.ds),
        fs: from_kvm(sregs.fs),
        gs: from_kvm(sregs.gs),
        tr: from_kvm(sregs.tr),
        ldtr: from_kvm(sregs.ldt),
        gdt: table(sregs.gdt),
        idt: table(sregs.idt),
        cr0: sregs.cr0.into(),
        cr2: sregs.cr2,
        cr3: sregs.cr3,
        cr4: sregs.cr4.into(),
        efer: sregs.efer.into(),
        ..VcpuState::reset()
    }
}

fn apic_registers<const N: usize>(lapic: &kvm_lapic_state) -> [u32; N] {
    let byte = |index: usize, byte: usize| lapic.regs[16 * index + byte] as u8;
    std::array::from_fn(|index| u32::from_le_bytes(std::array::from_fn(|n| byte(index, n))))
}

impl KvmVcpu {
    /// The general, segment and control registers.
    pub fn registers(&self) -> Result<VcpuState, Error> {
        let both = self.fd.get_regs().and_then(|regs| Ok(core_state(regs, &self.fd.get_sregs()?)));
        both.map_err(kvm_error("give the registers"))
    }

    /// Sends a PMI as the guest's LVTPC says. KVM has no way to set its mask bit, as hardware
    /// would.
    pub fn raise_pmi(&self) -> Result<(), Error> {
        let registers = apic_registers(&self.fd.get_lapic().map_err(kvm_error("give the APIC"))?);
        let apic = apic::Snapshot {
            base: 0,
            registers,
            deadline: 0,
            nmi: false,
            mp_state: MpState::Running,
        };
        apic.pmi_message(self.id).into_iter().for_each(|message| self.vm.send_msi(message));
        Ok(())
    }

    /// The vCPU's last exit must have been [completed](Self::complete_exit), and every other vCPU
    /// stopped.
    pub fn save(&self) -> Result<(cpu::Snapshot, apic::Snapshot), Error> {
        self.get().map_err(kvm_error("give up a vCPU"))
    }

    /// Every other vCPU must be stopped, and the APIC's mp_state must not be `StartingAt`.
    pub fn restore(&self, cpu: cpu::Snapshot, apic: apic::Snapshot) -> Result<(), Error> {
        self.set(cpu, apic).map_err(kvm_error("take over a vCPU"))
    }

    /// Reads the listed MSRs from KVM.
    pub fn save_msrs(&self, msrs: Vec<(u32, &mut u64)>) -> Result<(), Error> {
        self.get_msrs(msrs).map_err(kvm_error("give up a vCPU's MSRs"))
    }

    /// Writes the listed MSRs to KVM.
    pub fn restore_msrs(&self, msrs: Vec<(u32, &mut u64)>) -> Result<(), Error> {
        let list = msr_list(msrs.into_iter().map(|(index, value)| (index, *value)));
        let done = self.fd.set_msrs(&list).and_then(|done| check_all_done(done, &list));
        done.map_err(kvm_error("take over a vCPU's MSRs"))
    }

    fn get_msrs(&self, msrs: Vec<(u32, &mut u64)>) -> Result<(), kvm_ioctls::Error> {
        let mut list = msr_list(msrs.iter().map(|&(index, _)| (index, 0)));
        check_all_done(self.fd.get_msrs(&mut list)?, &list)?;
        msrs.into_iter().zip(list.as_slice()).for_each(|((_, value), entry)| *value = entry.data);
        Ok(())
    }

    fn get(&self) -> Result<(cpu::Snapshot, apic::Snapshot), kvm_ioctls::Error> {
        // This comes first because it acts on a pending INIT or start-up IPI.
        let run_state = self.fd.get_mp_state()?.mp_state;
        let (regs, sregs, debug) =
            (self.fd.get_regs()?, self.fd.get_sregs()?, self.fd.get_debug_regs()?);
        let (xsave, xcrs, lapic) =
            (self.fd.get_xsave()?, self.fd.get_xcrs()?, self.fd.get_lapic()?);
        let (mut msrs, mut deadline) = Default::default();
        self.get_msrs(msrs_of(&mut msrs, &mut deadline).into())?;
        let events = self.fd.get_vcpu_events()?;

        let state = VcpuState {
            xcr0: xcrs.xcrs[0].value,
            breakpoints: debug.db,
            dr6: debug.dr6,
            dr7: debug.dr7,
            msrs,
            ..core_state(regs, &sregs)
        };
        let cpu = cpu::Snapshot {
            state,
            xsave: std::array::from_fn(|byte| xsave.region[byte / 4].to_le_bytes()[byte % 4]),
            halted: run_state == KVM_MP_STATE_HALTED,
            shadow: events.interrupt.shadow != 0,
            nmi_blocked: events.nmi.masked != 0 || events.nmi.injected != 0,
            undelivered: undelivered(&events),
        };
        let waits = matches!(run_state, KVM_MP_STATE_UNINITIALIZED | KVM_MP_STATE_INIT_RECEIVED);
        let apic = apic::Snapshot {
            base: sregs.apic_base,
            registers: apic_registers(&lapic),
            deadline,
            nmi: events.nmi.pending != 0,
            mp_state: if waits { MpState::Waiting } else { MpState::Running },
        };
        Ok((cpu, apic))
    }

    #[allow(unsafe_code, reason = "KVM_SET_XSAVE may read beyond its structure")]
    fn set(
        &self,
        mut cpu: cpu::Snapshot,
        mut apic: apic::Snapshot,
    ) -> Result<(), kvm_ioctls::Error> {
        let (state, sregs) = (&cpu.state, special_registers(&cpu.state, &apic));
        // KVM flushes the TLB only if the registers differ from those that it had.
        let flipped = state.cr4.with_global_pages(!state.cr4.global_pages());
        self.fd.set_sregs(&kvm_sregs { cr4: flipped.into(), ..sregs })?;
        self.fd.set_sregs(&sregs)?;

        let mut regs =
            kvm_regs { rip: state.rip, rflags: state.rflags.into(), ..Default::default() };
        general_registers(&mut regs).into_iter().zip(state.gpr).for_each(|(to, from)| *to = from);
        self.fd.set_regs(&regs)?;
        let mut xcrs = kvm_xcrs { nr_xcrs: 1, ..Default::default() };
        xcrs.xcrs[0].value = state.xcr0;
        self.fd.set_xcrs(&xcrs)?;
        let mut xsave = kvm_xsave::default();
        xsave
            .region
            .iter_mut()
            .zip(cpu.xsave.as_chunks().0)
            .for_each(|(to, from)| *to = u32::from_le_bytes(*from));
        // SAFETY: KVM reads beyond the 4 KiB structure only for components that a process has
        // enabled with `arch_prctl`, such as AMX, and ptvmm enables none.
        unsafe { self.fd.set_xsave(&xsave) }?;
        let (db, dr6, dr7) = (state.breakpoints, state.dr6, state.dr7);
        self.fd.set_debug_regs(&kvm_debugregs { db, dr6, dr7, ..Default::default() })?;

        let regs = std::array::from_fn(|byte| {
            apic.registers[byte / 16].to_le_bytes().get(byte % 16).map_or(0, |&it| it as _)
        });
        // The APIC comes before the MSRs: in any other timer mode, a deadline is dropped.
        self.fd.set_lapic(&kvm_lapic_state { regs })?;
        let moved =
            msrs_of(&mut cpu.state.msrs, &mut apic.deadline).map(|(index, value)| (index, *value));
        let list = msr_list(PRESET_MSRS.into_iter().chain(moved));
        check_all_done(self.fd.set_msrs(&list)?, &list)?;
        self.fd.set_vcpu_events(&events(&cpu, &apic))?;
        let mp_state = match apic.mp_state {
            MpState::Running if cpu.halted => KVM_MP_STATE_HALTED,
            MpState::Running => KVM_MP_STATE_RUNNABLE,
            _ => KVM_MP_STATE_INIT_RECEIVED,
        };
        self.fd.set_mp_state(kvm_mp_state { mp_state })
    }
}

//! The KVM accelerator. It uses a split irqchip: KVM has the local APICs, and ptvmm every other
//! device.

mod eventfds;
mod exit;
mod probe;
mod state;
mod vcpu;

use std::collections::BTreeMap;
use std::{fs, io};

use apic::Msi;
use kvm_bindings::{
    KVM_CAP_PMU_CAPABILITY, KVM_CAP_SPLIT_IRQCHIP, KVM_CAP_X86_USER_SPACE_MSR,
    KVM_MAX_CPUID_ENTRIES, KVM_MSR_EXIT_REASON_FILTER, KVM_PMU_CAP_DISABLE, kvm_enable_cap,
    kvm_userspace_memory_region,
};
use kvm_ioctls::{Kvm, MsrFilterDefaultAction, MsrFilterRange, MsrFilterRangeFlags, VmFd};
use memory::Ram;
use parking_lot::Mutex;
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};
use vmm_sys_util::eventfd::EventFd;
use x86::cpuid::{FeatureMask, Leaf};
use x86::{Speculation, msr};

pub use self::exit::Next;
pub use self::probe::{probe_host_pt, probe_kvm};
pub use self::vcpu::KvmVcpu;
use crate::error::Error;

/// The I/O APIC's pins, for which KVM sets routes aside.
const PINS: u64 = apic::IoApic::PINS as u64;

/// Three pages below 4 GiB that Intel's KVM may want for real mode.
const TSS_ADDRESS: usize = 0xFFFB_D000;

/// The MSRs that KVM handles in the kernel, as a first index and a count, besides x2APIC's. All
/// others exit to ptvmm, so the guest sees the same ones on both accelerators.
const IN_KERNEL_MSRS: [(u32, u32); 9] = [
    (msr::APIC_BASE, 1),
    (msr::SPEC_CTRL, 2),
    (msr::FLUSH_CMD, 1),
    (msr::SYSENTER_CS, 3),
    (msr::PAT, 1),
    (msr::TSC_DEADLINE, 1),
    (msr::EFER, 5),
    (msr::FS_BASE, 4),
    (msr::VIRT_SPEC_CTRL, 1),
];

/// For `map_err`: KVM refused to do `action`.
fn kvm_error(action: &'static str) -> impl FnOnce(kvm_ioctls::Error) -> Error {
    move |error| Error::Kvm { action, source: io::Error::from_raw_os_error(error.errno()) }
}

/// Returns the features that KVM cannot run on this host, and the speculation controls and
/// immunities that it passes on.
pub fn supported(kvm: &Kvm) -> Result<(FeatureMask, Speculation), Error> {
    let supported =
        kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).map_err(kvm_error("list its features"))?;
    let cpuid = |leaf, subleaf| {
        let entry =
            supported.as_slice().iter().find(|it| (it.function, it.index) == (leaf, subleaf));
        entry.map_or_else(Leaf::default, |it| Leaf {
            eax: it.eax,
            ebx: it.ebx,
            ecx: it.ecx,
            edx: it.edx,
        })
    };
    // If KVM lacks the MSR it stays zero, which claims no immunity.
    let mut list = state::msr_list([(msr::ARCH_CAPABILITIES, 0)]);
    kvm.get_msrs(&mut list).map_err(kvm_error("name the processor's flaws"))?;
    Ok((FeatureMask::of(cpuid), Speculation::of(cpuid, list.as_slice()[0].data)))
}

pub struct KvmVm {
    fd: VmFd,
    /// Keeps the memory slots mapped. Declared after `fd`, so that it is dropped after the VM is
    /// closed.
    ram: Ram,
    /// KVM uses shadow paging, because EPT or NPT is off.
    shadows_page_tables: bool,
    /// For each device, the addresses at which its ioeventfd is registered.
    ioeventfds: Mutex<BTreeMap<usize, Vec<u64>>>,
    /// The messages that have an irqfd, in the order of their routes.
    routes: Mutex<Vec<(Msi, EventFd)>>,
}

impl KvmVm {
    pub fn new(kvm: &Kvm, ram: &Ram) -> Result<Self, Error> {
        let fd = kvm.create_vm().map_err(kvm_error("create a VM"))?;
        let enable = |cap, argument: u64| {
            fd.enable_cap(&kvm_enable_cap { cap, args: [argument, 0, 0, 0], ..Default::default() })
        };
        enable(KVM_CAP_SPLIT_IRQCHIP, PINS).map_err(kvm_error("keep only the local APICs"))?;
        enable(KVM_CAP_X86_USER_SPACE_MSR, KVM_MSR_EXIT_REASON_FILTER.into())
            .map_err(kvm_error("pass MSRs on"))?;
        // This fails where KVM has no PMU to turn off.
        _ = enable(KVM_CAP_PMU_CAPABILITY, KVM_PMU_CAP_DISABLE.into());
        let flags = MsrFilterRangeFlags::READ | MsrFilterRangeFlags::WRITE;
        // KVM reads a bitmap in whole words.
        let ranges = IN_KERNEL_MSRS.map(|(base, msr_count)| MsrFilterRange {
            flags,
            base,
            msr_count,
            bitmap: &[0xFF; 8],
        });
        fd.set_msr_filter(MsrFilterDefaultAction::DENY, &ranges)
            .map_err(kvm_error("filter MSRs"))?;
        fd.set_tss_address(TSS_ADDRESS).map_err(kvm_error("place its TSS"))?;

        let is_on =
            |path| fs::read(path).is_ok_and(|value| matches!(value.first(), Some(b'Y' | b'1')));
        let nested_paging =
            ["/sys/module/kvm_amd/parameters/npt", "/sys/module/kvm_intel/parameters/ept"];
        let vm = Self {
            fd,
            ram: ram.clone(),
            ioeventfds: Mutex::default(),
            routes: Mutex::default(),
            shadows_page_tables: !nested_paging.into_iter().any(is_on),
        };
        vm.map_memory(true)?;
        Ok(vm)
    }

    /// Drops KVM's shadow page tables, which are stale after the software CPU has written to RAM.
    pub fn flush_shadow_page_tables(&self) -> Result<(), Error> {
        if self.shadows_page_tables {
            self.map_memory(false)?;
            self.map_memory(true)?;
        }
        Ok(())
    }

    #[allow(unsafe_code, reason = "KVM takes host addresses")]
    fn map_memory(&self, mapped: bool) -> Result<(), Error> {
        for (slot, region) in (0..).zip(self.ram.memory().iter()) {
            let slot = kvm_userspace_memory_region {
                slot,
                flags: 0,
                guest_phys_addr: region.start_addr().0,
                memory_size: if mapped { region.len() } else { 0 },
                userspace_addr: region.as_ptr() as u64,
            };
            // SAFETY: `self.ram` keeps the region mapped, and outlives every descriptor of the VM,
            // since each vCPU holds an `Arc` of `self`. No Rust reference to plain data points into
            // it.
            unsafe { self.fd.set_user_memory_region(slot) }
                .map_err(kvm_error("map the guest's RAM"))?;
        }
        Ok(())
    }
}

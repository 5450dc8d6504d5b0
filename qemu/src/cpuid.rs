//! The guest's CPUID: QEMU's processor, with ptvmm's identity, PMU and trace unit.

use x86::cpuid::{Clock, Leaf, Table};

use crate::config::Config;

/// The leaf with the ratio of the TSC to the crystal, which is the last that PT needs.
const TSC_RATIO: u32 = 0x15;

pub struct Cpuid {
    /// What ptvmm would answer.
    own: Table,
    config: &'static Config,
    clock: Clock,
    /// These are learnt from QEMU's answers, as the guest asks for them.
    last_basic_leaf: u32,
    package_size: u8,
    thread_bits: u32,
    pub apic_id: u8,
}

impl Cpuid {
    pub fn new(config: &'static Config, clock: Clock) -> Self {
        let own = own_table(config, clock, 1);
        let last_basic_leaf = TSC_RATIO;
        Self { own, config, clock, last_basic_leaf, package_size: 1, thread_bits: 0, apic_id: 0 }
    }

    /// The guest's answer, given that of `qemu`.
    pub fn answer(&mut self, leaf: u32, subleaf: u32, qemu: Leaf) -> Leaf {
        const TSC_ADJUST: u32 = 1 << 1;
        const PROCESSOR_TRACE: u32 = 1 << 25;
        const FIVE_LEVEL_PAGING: u32 = 1 << 16;
        const ARCH_CAPABILITIES: u32 = 1 << 29;
        const LINEAR_BITS: u32 = 0xFF << 8;
        const SVM: u32 = 1 << 2;
        const CACHE_SHARERS_SHIFT: u32 = 14;

        let own = self.own.get(leaf, subleaf);
        // QEMU answers a leaf beyond its last with that last one.
        let is_new = leaf > self.last_basic_leaf && leaf <= TSC_RATIO;
        let qemu = if is_new { Leaf::default() } else { qemu };
        match (leaf, subleaf) {
            (0, _) => {
                self.last_basic_leaf = qemu.eax;
                Leaf { eax: qemu.eax.max(TSC_RATIO), ..own }
            }
            (1, _) => {
                self.apic_id = (qemu.ebx >> 24) as u8;
                self.set_package_size((qemu.ebx >> 16) as u8);
                Leaf { eax: own.eax, ..qemu }
            }
            // QEMU describes the caches only in the leaves of its own vendor.
            (4, _) if own.eax != 0 => {
                Leaf { eax: own.eax | ((1 << self.thread_bits) - 1) << CACHE_SHARERS_SHIFT, ..own }
            }
            // Flow has 48 bits for an address. Without ARCH_CAPABILITIES, Linux would defend itself
            // against Meltdown, at a high price under TCG.
            (7, 0) => Leaf {
                ebx: qemu.ebx | TSC_ADJUST | PROCESSOR_TRACE,
                ecx: qemu.ecx & !FIVE_LEVEL_PAGING,
                edx: qemu.edx | ARCH_CAPABILITIES,
                ..qemu
            },
            (0xB, 0) => {
                self.thread_bits = qemu.eax & 7;
                qemu
            }
            // Given the crystal's rate, Linux would take it for that of QEMU's APIC timer.
            (TSC_RATIO, _) => Leaf { ecx: 0, ..own },
            (0x8000_0000, _) => Leaf { eax: qemu.eax, ..own },
            // Linux takes the width of a filter's address from here.
            (0x8000_0008, _) => {
                Leaf { eax: qemu.eax & !LINEAR_BITS | own.eax & LINEAR_BITS, ..qemu }
            }
            (0x8000_0001, _) => Leaf { eax: own.eax, ecx: qemu.ecx & !SVM, ..qemu },
            // Under ptvmm's hypervisor signature, Linux starts no watchdog on a counter, which would
            // need a callback at every block for good.
            (2 | 4 | 0xA | 0x14 | 0x4000_0000 | 0x4000_0001 | 0x8000_0007, _) => own,
            _ => qemu,
        }
    }

    fn set_package_size(&mut self, size: u8) {
        let size = size.clamp(1, 64);
        if std::mem::replace(&mut self.package_size, size) != size {
            self.own = own_table(self.config, self.clock, size);
        }
    }
}

fn own_table(config: &Config, clock: Clock, package_size: u8) -> Table {
    let table = Table::new(0, package_size, clock)
        .with_pmu(pmu::cpuid(config.has_counters))
        .with_pt(&config.pt.cpuid());
    config.profile.model.into_iter().fold(table, |it, (model, step)| it.with_model(model, step))
}

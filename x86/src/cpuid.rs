//! The CPUID leaves of a vCPU.

mod clock;
mod features;
mod vendor;

pub use clock::Clock;
pub use features::FeatureMask;
use features::Word;
pub use vendor::{host_amd_signature, is_amd};

use crate::{PHYSICAL_ADDRESS_BITS, Speculation};

/// The four registers that CPUID writes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[expect(missing_docs, reason = "the fields are the registers")]
pub struct Leaf {
    pub eax: u32,
    pub ebx: u32,
    pub ecx: u32,
    pub edx: u32,
}

/// One row of a [`Table`].
#[derive(Clone, Copy, Debug)]
struct Entry {
    leaf: u32,
    /// `None` if the leaf ignores ECX.
    subleaf: Option<u32>,
    value: Leaf,
}

/// All the leaves of one vCPU, whichever accelerator runs it.
#[derive(Clone, Debug)]
pub struct Table {
    entries: Vec<Entry>,
}

const LAST_BASIC: u32 = 0x16;
const HYPERVISOR: u32 = 0x4000_0000;
const LAST_HYPERVISOR: u32 = 0x4000_0001;
const EXTENDED: u32 = 0x8000_0000;
const LAST_EXTENDED: u32 = 0x8000_0008;

/// Family 6, model 0x66. Linux and perf have no quirks for it and look for no model-specific
/// counters, so what the guest finds is what CPUID lists.
const SIGNATURE: u32 = 0x0006_0663;
const BRAND: &str = "ptvmm virtual CPU";
const CACHE_LINE: u32 = 64;
const LINEAR_ADDRESS_BITS: u32 = 48;

/// XSAVE's standard format: x87, SSE and the header, then the upper halves of the YMM registers.
const XSAVE_COMPONENTS: u32 = 0b111;
const XSAVE_LEGACY_SIZE: u32 = 576;
const XSAVE_AVX_SIZE: u32 = 256;

impl Table {
    /// One of the `cores` of a package, with one thread, and with neither a PMU nor PT. There are at
    /// most 64.
    pub fn new(apic_id: u8, cores: u8, clock: Clock) -> Self {
        let mut table = Self { entries: Vec::new() };
        table.describe_identity(apic_id.into(), cores.into());
        table.describe_caches(cores.into());
        table.describe_xsave();
        table.set(0x15, None, [1, clock.crystal_ratio(), clock.crystal_hz(), 0]);
        table.set(0x16, None, [clock.tsc_mhz(), clock.tsc_mhz(), Clock::BUS_MHZ, 0]);
        for (word, bits) in features::offered() {
            table.add_features(word, bits);
        }
        table
    }

    /// Takes away the features that `mask` lacks. What is added later stays.
    pub fn restricted_to(mut self, mask: FeatureMask) -> Self {
        for (word, hidden) in mask.hidden() {
            *word.register.of(self.entry(word.leaf, word.subleaf)) &= !hidden;
        }
        self
    }

    /// Claims to be another model of family 6.
    pub fn with_model(mut self, model: u8, stepping: u8) -> Self {
        let model = u32::from(model);
        self.entry(1, None).eax =
            (model >> 4) << 16 | 6 << 8 | (model & 0xF) << 4 | u32::from(stepping);
        self
    }

    /// Adds the architectural PMU that `leaf` 0xA describes.
    pub fn with_pmu(mut self, leaf: Leaf) -> Self {
        *self.entry(0xA, None) = leaf;
        self
    }

    /// Adds the PT unit that the `subleaves` of leaf 0x14 describe.
    pub fn with_pt(mut self, subleaves: &[Leaf]) -> Self {
        for (subleaf, &value) in (0..).zip(subleaves) {
            *self.entry(0x14, Some(subleaf)) = value;
        }
        self.add_features(features::LEAF_7_EBX, 1 << features::PROCESSOR_TRACE);
        self
    }

    /// Adds controls of speculation.
    pub fn with_speculation(mut self, speculation: Speculation) -> Self {
        let [basic, further, amd] = speculation.cpuid();
        self.entry(7, Some(0)).edx |= basic;
        self.entry(EXTENDED + 8, None).ebx |= amd;
        if further != 0 {
            self.entry(7, Some(0)).eax = 2;
            self.entry(7, Some(2)).edx = further;
        }
        self
    }

    /// Adds VMX.
    pub fn with_vmx(mut self) -> Self {
        const VMX: u32 = 1 << 5;
        self.entry(1, None).ecx |= VMX;
        self
    }

    /// The answer for EAX = `leaf` and ECX = `subleaf`.
    pub fn get(&self, leaf: u32, subleaf: u32) -> Leaf {
        // Intel's processors answer a leaf that is out of range with their last basic one.
        let leaf = match leaf {
            ..=LAST_BASIC | HYPERVISOR..=LAST_HYPERVISOR | EXTENDED..=LAST_EXTENDED => leaf,
            _ => LAST_BASIC,
        };
        self.entries
            .iter()
            .find(|entry| entry.leaf == leaf && entry.subleaf.is_none_or(|own| own == subleaf))
            .map_or_else(Leaf::default, |entry| entry.value)
    }

    /// Each leaf, its subleaf unless it ignores ECX, and the answer.
    pub fn entries(&self) -> impl Iterator<Item = (u32, Option<u32>, Leaf)> {
        self.entries.iter().map(|entry| (entry.leaf, entry.subleaf, entry.value))
    }

    fn describe_identity(&mut self, apic_id: u32, cores: u32) {
        const COUNTS_IDS: u32 = 1 << 28;

        let ids = cores.next_power_of_two();
        // perf records PT for no other vendor.
        let [genu, inei, ntel] = words("GenuineIntel");
        self.set(0, None, [LAST_BASIC, genu, ntel, inei]);
        self.set(
            1,
            None,
            [SIGNATURE, apic_id << 24 | ids << 16 | (CACHE_LINE / 8) << 8, 0, COUNTS_IDS],
        );

        // The thread in the core, the cores in the package, and the end of the list.
        for (level, (kind, id_bits, count)) in
            (0..).zip([(1, 0, 1), (2, ids.ilog2(), cores), (0, 0, 0)])
        {
            self.set(0xB, Some(level), [id_bits, count, kind << 8 | level, apic_id]);
        }

        // Under this signature Linux uses x2APIC without interrupt remapping, and leaves the PMU's
        // counters alone instead of starting its NMI watchdog.
        let [ebx, ecx, edx] = words("KVMKVMKVM");
        self.set(HYPERVISOR, None, [LAST_HYPERVISOR, ebx, ecx, edx]);

        self.set(EXTENDED, None, [LAST_EXTENDED, 0, 0, 0]);
        for (leaf, &text) in (EXTENDED + 2..).zip(words::<12>(BRAND).as_chunks().0) {
            self.set(leaf, None, text);
        }
        self.set(EXTENDED + 8, None, [LINEAR_ADDRESS_BITS << 8 | PHYSICAL_ADDRESS_BITS, 0, 0, 0]);
    }

    /// The sizes are nominal. C libraries tune their string functions by them.
    fn describe_caches(&mut self, cores: u32) {
        const DATA: u32 = 1;
        const CODE: u32 = 2;
        const UNIFIED: u32 = 3;
        const SELF_INITIALISING: u32 = 1 << 8;
        const SEE_LEAF_4: u32 = 0xFF01;
        const WAYS: u32 = 8;
        const EIGHT_WAYS: u32 = 6;
        const L2_KIB: u32 = 512;

        self.set(2, None, [SEE_LEAF_4, 0, 0, 0]);
        let caches = [(1, DATA, 32), (1, CODE, 32), (2, UNIFIED, L2_KIB), (3, UNIFIED, 16 << 10)];
        for (subleaf, (level, kind, kib)) in (0..).zip(caches) {
            let geometry = (WAYS - 1) << 22 | (CACHE_LINE - 1);
            let sets = kib * 1024 / WAYS / CACHE_LINE;
            let other_ids = cores.next_power_of_two() - 1;
            let sharers = if level == 3 { other_ids } else { 0 };
            let kind = other_ids << 26 | sharers << 14 | SELF_INITIALISING | level << 5 | kind;
            self.set(4, Some(subleaf), [kind, geometry, sets - 1, 0]);
        }
        self.set(EXTENDED + 6, None, [0, 0, L2_KIB << 16 | EIGHT_WAYS << 12 | CACHE_LINE, 0]);
    }

    fn describe_xsave(&mut self) {
        let size = XSAVE_LEGACY_SIZE + XSAVE_AVX_SIZE;
        self.set(0xD, Some(0), [XSAVE_COMPONENTS, XSAVE_LEGACY_SIZE, size, 0]);
        self.set(0xD, Some(2), [XSAVE_AVX_SIZE, XSAVE_LEGACY_SIZE, 0, 0]);
    }

    fn add_features(&mut self, word: Word, bits: u32) {
        *word.register.of(self.entry(word.leaf, word.subleaf)) |= bits;
    }

    fn set(&mut self, leaf: u32, subleaf: Option<u32>, [eax, ebx, ecx, edx]: [u32; 4]) {
        *self.entry(leaf, subleaf) = Leaf { eax, ebx, ecx, edx };
    }

    fn entry(&mut self, leaf: u32, subleaf: Option<u32>) -> &mut Leaf {
        let found = self.entries.iter().position(|it| (it.leaf, it.subleaf) == (leaf, subleaf));
        let index = found.unwrap_or_else(|| {
            self.entries.push(Entry { leaf, subleaf, value: Leaf::default() });
            self.entries.len() - 1
        });
        &mut self.entries[index].value
    }
}

/// `text` in registers, padded with zeros.
fn words<const N: usize>(text: &str) -> [u32; N] {
    let byte = |index| text.as_bytes().get(index).copied().unwrap_or(0);
    std::array::from_fn(|word| u32::from_le_bytes(std::array::from_fn(|i| byte(4 * word + i))))
}

/// Whether the processor that runs this code is Intel's.
pub fn host_is_intel() -> bool {
    static IS_INTEL: std::sync::LazyLock<bool> =
        std::sync::LazyLock::new(|| std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Genu");
    *IS_INTEL
}

/// Whether its PEXT and PDEP, if it has them, take a few cycles. Before Zen 3, AMD's take hundreds.
pub fn host_has_fast_pext() -> bool {
    const ZEN_3_EXTENDED_FAMILY: u32 = 0xA;
    static IS_FAST: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
        host_is_intel() || std::arch::x86_64::__cpuid(1).eax >> 20 & 0xFF >= ZEN_3_EXTENDED_FAMILY
    });
    *IS_FAST
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table() -> Table {
        Table::new(3, 4, Clock::from_tsc_hz(2_400_000_000))
    }

    #[test]
    fn the_vendor_is_intel_and_the_model_is_0x66() {
        let Leaf { ebx, ecx, edx, .. } = table().get(0, 0);
        assert_eq!([ebx, edx, ecx].map(u32::to_le_bytes).as_flattened(), b"GenuineIntel");
        let Leaf { eax, ebx, .. } = table().get(1, 0);
        assert_eq!((eax >> 8 & 0xF, eax >> 12 & 0xF0 | eax >> 4 & 0xF, ebx >> 24), (6, 0x66, 3));
    }

    #[test]
    fn only_some_leaves_look_at_the_subleaf() {
        assert_eq!(table().get(1, 77), table().get(1, 0));
        assert_ne!(table().get(7, 0), Leaf::default());
        assert_eq!((table().get(7, 0).eax, table().get(7, 1).eax), (1, 1 << 11));
        assert_eq!(table().get(7, 77), Leaf::default());
    }

    #[test]
    fn a_leaf_out_of_range_gives_the_last_basic_one() {
        for leaf in [0x17, 0x4000_0100, 0x8000_0009, u32::MAX] {
            assert_eq!(table().get(leaf, 0), Leaf { eax: 2400, ebx: 2400, ecx: 100, edx: 0 });
        }
    }

    #[test]
    fn a_mask_hides_what_kvm_lacks_but_not_what_the_machine_itself_provides() {
        const SMAP: u32 = 1 << 20;
        let all = Leaf { eax: !0, ebx: !0, ecx: !0, edx: !0 };
        let without_smap =
            FeatureMask::of(|leaf, _| Leaf { ebx: if leaf == 7 { !SMAP } else { !0 }, ..all });
        let restricted = table().restricted_to(without_smap);
        let changes = table().entries().zip(restricted.entries()).filter(|it| it.0 != it.1).count();
        assert_eq!((changes, restricted.get(7, 0).ebx ^ table().get(7, 0).ebx), (1, SMAP));

        let bare = table().restricted_to(FeatureMask::of(|_, _| Leaf::default()));
        assert_eq!((bare.get(1, 0).ecx, bare.get(7, 0).ebx), (1 << 31 | 1 << 24, 1 << 1));
        assert_eq!(bare.get(0x8000_0007, 0), table().get(0x8000_0007, 0));
    }

    #[test]
    fn pt_is_advertised_only_with_its_leaf() {
        let subleaves = [1, 2].map(|eax| Leaf { eax, ..Leaf::default() });
        let with_pt = table().with_pt(&subleaves);
        assert_eq!(with_pt.get(7, 0).ebx ^ table().get(7, 0).ebx, 1 << 25);
        assert_eq!([0, 1].map(|subleaf| with_pt.get(0x14, subleaf)), subleaves);
    }
}

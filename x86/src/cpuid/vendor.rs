//! The host's vendor, and a table that claims it (AMD's APM vol. 3, appendix E).

use std::arch::x86_64::__cpuid;

use super::{EXTENDED, LAST_BASIC, Leaf, Table, words};

const AMD: &str = "AuthenticAMD";

/// Whether `leaf` 0 is that of one of AMD's processors.
pub fn is_amd(leaf: Leaf) -> bool {
    [leaf.ebx, leaf.edx, leaf.ecx] == words(AMD)
}

/// The family, model and stepping of the processor that runs this code, if it is AMD's.
pub fn host_amd_signature() -> Option<u32> {
    let vendor = __cpuid(0);
    is_amd(Leaf { eax: 0, ebx: vendor.ebx, ecx: vendor.ecx, edx: vendor.edx })
        .then(|| __cpuid(1).eax)
}

impl Table {
    /// Claims to be AMD's processor with this `signature`, from which Linux infers its vulnerabilities.
    pub fn with_amd_vendor(mut self, signature: u32) -> Self {
        /// The features that AMD lists in both leaves.
        const REPEATED: u32 = 0x0183_F3FF;
        const APIC_ID_SIZE_SHIFT: u32 = 12;
        const L1_32K_8_WAYS: u32 = 0x2008_0140;
        const L3_16M_8_WAYS: u32 = 0x0080_6140;
        const ONE_LINE_TO_A_TAG: u32 = 1 << 8;

        let [auth, enti, camd] = words(AMD);
        self.set(0, None, [LAST_BASIC, auth, camd, enti]);
        self.set(EXTENDED, None, [self.get(EXTENDED, 0).eax, auth, camd, enti]);
        let basic = self.entry(1, None);
        basic.eax = signature;
        let repeated = basic.edx & REPEATED;
        let extended = self.entry(EXTENDED + 1, None);
        (extended.eax, extended.edx) = (signature, extended.edx | repeated);

        // Its caches and cores are in leaves of its own.
        self.entries.retain(|it| !matches!(it.leaf, 2 | 4));
        self.set(EXTENDED + 5, None, [0, 0, L1_32K_8_WAYS, L1_32K_8_WAYS]);
        let outer = self.entry(EXTENDED + 6, None);
        (outer.ecx, outer.edx) = (outer.ecx | ONE_LINE_TO_A_TAG, L3_16M_8_WAYS);
        let cores = self.get(0xB, 1);
        self.entry(EXTENDED + 8, None).ecx = cores.eax << APIC_ID_SIZE_SHIFT | (cores.ebx - 1);
        self
    }
}

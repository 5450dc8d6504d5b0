//! The fields of a VMCS (SDM vol. 3, "Field Encoding in VMCS"), by the names that KVM uses, and
//! the format of its region.

use std::ops::{Index, IndexMut, RangeInclusive};

use bitfield_struct::bitfield;
use memory::Ram;
use x86::{Segment, VcpuState};

#[bitfield(u16)]
pub struct Field {
    /// The upper half of a field of 64 bits.
    high: bool,
    #[bits(9)]
    index: usize,
    /// Controls, facts about an exit, the nested guest's state, or the host's.
    #[bits(2)]
    area: usize,
    __: bool,
    /// 16, 64 or 32 bits, or as wide as a register.
    #[bits(2)]
    width: usize,
    __: bool,
}

macro_rules! fields {
    ($($name:ident = $encoding:literal),* $(,)?) => { $(pub const $name: Field = Field($encoding);)* };
}

fields! {
    MSR_BITMAP = 0x2004, VM_EXIT_MSR_STORE_ADDR = 0x2006, VM_EXIT_MSR_LOAD_ADDR = 0x2008,
    VM_ENTRY_MSR_LOAD_ADDR = 0x200A, TSC_OFFSET = 0x2010, EPT_POINTER = 0x201A,
    PIN_BASED_VM_EXEC_CONTROL = 0x4000, CPU_BASED_VM_EXEC_CONTROL = 0x4002,
    SECONDARY_VM_EXEC_CONTROL = 0x401E, EXCEPTION_BITMAP = 0x4004,
    PAGE_FAULT_ERROR_CODE_MASK = 0x4006, PAGE_FAULT_ERROR_CODE_MATCH = 0x4008,
    CR3_TARGET_COUNT = 0x400A, VM_EXIT_CONTROLS = 0x400C, VM_EXIT_MSR_STORE_COUNT = 0x400E,
    VM_EXIT_MSR_LOAD_COUNT = 0x4010, VM_ENTRY_CONTROLS = 0x4012, VM_ENTRY_MSR_LOAD_COUNT = 0x4014,
    VM_ENTRY_INTR_INFO = 0x4016, VM_ENTRY_EXCEPTION_ERROR_CODE = 0x4018,
    VM_ENTRY_INSTRUCTION_LEN = 0x401A, CR0_GUEST_HOST_MASK = 0x6000, CR4_GUEST_HOST_MASK = 0x6002,
    CR0_READ_SHADOW = 0x6004, CR4_READ_SHADOW = 0x6006,

    VM_INSTRUCTION_ERROR = 0x4400, VM_EXIT_REASON = 0x4402, VM_EXIT_INTR_INFO = 0x4404,
    VM_EXIT_INTR_ERROR_CODE = 0x4406, IDT_VECTORING_INFO = 0x4408,
    IDT_VECTORING_ERROR_CODE = 0x440A, VM_EXIT_INSTRUCTION_LEN = 0x440C,
    EXIT_QUALIFICATION = 0x6400, GUEST_LINEAR_ADDRESS = 0x640A, GUEST_PHYSICAL_ADDRESS = 0x2400,

    GUEST_SELECTORS = 0x0800, GUEST_LIMITS = 0x4800, GUEST_AR_BYTES = 0x4814, GUEST_BASES = 0x6806,
    GUEST_GDT_LIMIT = 0x4810, GUEST_IDT_LIMIT = 0x4812, GUEST_GDT_BASE = 0x6816,
    GUEST_IDT_BASE = 0x6818, VMCS_LINK_POINTER = 0x2800, GUEST_PAT = 0x2804, GUEST_EFER = 0x2806,
    GUEST_PDPTES = 0x280A, GUEST_INTERRUPTIBILITY_INFO = 0x4824, GUEST_ACTIVITY_STATE = 0x4826,
    GUEST_PENDING_DBG_EXCEPTIONS = 0x6822, GUEST_CR0 = 0x6800, GUEST_CR3 = 0x6802,
    GUEST_CR4 = 0x6804, GUEST_DR7 = 0x681A, GUEST_RSP = 0x681C, GUEST_RIP = 0x681E,
    GUEST_RFLAGS = 0x6820, GUEST_SYSENTER_CS = 0x482A, GUEST_SYSENTER_ESP = 0x6824,
    GUEST_SYSENTER_EIP = 0x6826,

    HOST_SELECTORS = 0x0C00, HOST_PAT = 0x2C00, HOST_EFER = 0x2C02, HOST_CR0 = 0x6C00,
    HOST_CR3 = 0x6C02, HOST_CR4 = 0x6C04, HOST_FS_BASE = 0x6C06, HOST_GS_BASE = 0x6C08,
    HOST_TR_BASE = 0x6C0A, HOST_GDT_BASE = 0x6C0C, HOST_IDT_BASE = 0x6C0E,
    HOST_SYSENTER_CS = 0x4C00, HOST_SYSENTER_ESP = 0x6C10, HOST_SYSENTER_EIP = 0x6C12,
    HOST_RSP = 0x6C14, HOST_RIP = 0x6C16,
}

/// The fields that every processor has, and those of the controls that this one offers.
#[rustfmt::skip]
const EXISTING: [RangeInclusive<u16>; 17] = [
    0x0800..=0x080E, 0x0C00..=0x0C0C,
    0x2000..=0x200C, 0x2010..=0x2010, 0x201A..=0x201A, 0x2400..=0x2400, 0x2800..=0x2806, 0x280A..=0x2810, 0x2C00..=0x2C02,
    0x4000..=0x401E, 0x4400..=0x440E, 0x4800..=0x482A, 0x4C00..=0x4C00,
    0x6000..=0x600E, 0x6400..=0x640A, 0x6800..=0x6826, 0x6C00..=0x6C16,
];

const INDICES: usize = 24;
const SLOTS: usize = 16 * INDICES;
const WIDTH_64: usize = 1;

/// The region begins with the revision and the abort indicator.
const CONTENTS: u64 = 8;

/// In the access rights of a segment.
const UNUSABLE: u64 = 1 << 16;

/// The nested guest's state between two instructions.
#[bitfield(u64)]
pub struct Interruptibility {
    pub after_sti: bool,
    pub after_mov_ss: bool,
    __: bool,
    pub nmi_blocked: bool,
    #[bits(60)]
    pub reserved: u64,
}

/// An interrupt or an exception, as the VMCS describes it.
#[bitfield(u64)]
pub struct EventInfo {
    pub vector: u8,
    #[bits(3)]
    pub kind: u8,
    pub has_error_code: bool,
    #[bits(19)]
    pub reserved: u32,
    pub valid: bool,
    __: u32,
}

impl EventInfo {
    pub const INTERRUPT: u8 = 0;
    pub const NMI: u8 = 2;
    pub const EXCEPTION: u8 = 3;
    pub const INT_N: u8 = 4;
    pub const INT1: u8 = 5;
    pub const INT3_OR_INTO: u8 = 6;

    pub fn of(kind: u8, vector: u8) -> Self {
        Self::new().with_valid(true).with_kind(kind).with_vector(vector)
    }
}

impl Field {
    /// The field that an operand of VMREAD or VMWRITE names.
    pub fn from_encoding(encoding: u64) -> Option<Self> {
        let field = Self(encoding.try_into().ok()?);
        let exists = EXISTING.iter().any(|range| range.contains(&field.with_high(false).0));
        (exists && (!field.high() || field.width() == WIDTH_64)).then_some(field)
    }

    /// The field `n` places after this one, as for the segment registers.
    pub const fn nth(self, n: usize) -> Self {
        self.with_index(self.index() + n)
    }

    pub fn is_read_only(self) -> bool {
        self.area() == VM_EXIT_REASON.area()
    }

    #[inline]
    fn slot(self) -> usize {
        (self.width() * 4 + self.area()) * INDICES + self.index()
    }

    fn mask(self) -> u64 {
        [0xFFFF, u64::MAX, 0xFFFF_FFFF, u64::MAX][self.width()]
    }
}

pub struct Vmcs {
    slots: [u64; SLOTS],
    pub is_launched: bool,
}

impl Default for Vmcs {
    fn default() -> Self {
        Self { slots: [0; SLOTS], is_launched: false }
    }
}

impl Index<Field> for Vmcs {
    type Output = u64;

    #[inline]
    fn index(&self, field: Field) -> &u64 {
        &self.slots[field.slot()]
    }
}

impl IndexMut<Field> for Vmcs {
    #[inline]
    fn index_mut(&mut self, field: Field) -> &mut u64 {
        &mut self.slots[field.slot()]
    }
}

/// The segment registers, in the order of their fields.
pub fn segments(state: &mut VcpuState) -> [&mut Segment; 8] {
    let VcpuState { es, cs, ss, ds, fs, gs, ldtr, tr, .. } = state;
    [es, cs, ss, ds, fs, gs, ldtr, tr]
}

impl Vmcs {
    pub fn read(&self, field: Field) -> u64 {
        if field.high() { self[field] >> 32 } else { self[field] }
    }

    pub fn write(&mut self, field: Field, value: u64) {
        self[field] = if field.high() {
            self[field] & 0xFFFF_FFFF | value << 32
        } else {
            value & field.mask()
        };
    }

    pub fn controls<T: From<u32>>(&self, field: Field) -> T {
        T::from(self[field] as u32)
    }

    /// Reads the VMCS from its region, where the guest may have written anything.
    pub fn load(&mut self, ram: &Ram, region: u64) {
        let mut words = [[0; 8]; 1 + SLOTS];
        ram.read_page(region + CONTENTS, words.as_flattened_mut());
        self.is_launched = words[0] != [0; 8];
        for (index, (slot, word)) in self.slots.iter_mut().zip(&words[1..]).enumerate() {
            *slot = u64::from_le_bytes(*word) & Field::new().with_width(index / INDICES / 4).mask();
        }
    }

    pub fn store(&self, ram: &Ram, region: u64) {
        let words = [self.is_launched.into()].into_iter().chain(self.slots);
        let bytes: Vec<_> = words.flat_map(u64::to_le_bytes).collect();
        ram.write_page(region + CONTENTS, &bytes);
    }

    /// Marks a VMCS that is not current as not launched.
    pub fn clear(ram: &Ram, region: u64) {
        ram.write_page(region + CONTENTS, &[0; 8]);
    }

    pub fn segment(&self, n: usize) -> Segment {
        let rights = self[GUEST_AR_BYTES.nth(n)];
        let attributes = x86::SegmentAttributes::from_bits(rights as u16 & 0xF0FF);
        Segment {
            base: self[GUEST_BASES.nth(n)],
            limit: self[GUEST_LIMITS.nth(n)] as u32,
            selector: self[GUEST_SELECTORS.nth(n)] as u16,
            attributes: attributes.with_present(attributes.present() && rights & UNUSABLE == 0),
        }
    }

    pub fn set_segment(
        &mut self,
        n: usize,
        Segment { base, limit, selector, attributes }: Segment,
    ) {
        self[GUEST_BASES.nth(n)] = base;
        self[GUEST_LIMITS.nth(n)] = limit.into();
        self[GUEST_SELECTORS.nth(n)] = selector.into();
        self[GUEST_AR_BYTES.nth(n)] =
            u64::from(attributes.into_bits()) | if attributes.present() { 0 } else { UNUSABLE };
    }
}

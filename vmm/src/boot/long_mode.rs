//! The state in which a kernel starts: 64-bit mode, with the first 4 GiB identity-mapped.

use memory::GuestRam;
use vm_memory::{Bytes, GuestAddress, GuestMemoryError};
use x86::{Cr0, Cr4, DescriptorTable, Efer, Gpr, PAGE_SIZE, Segment, VcpuState};

use crate::layout::{self, MIB};

/// Flat code and data, at the selectors that Linux's boot protocol names.
const GDT: [u64; 4] = [0, 0, 0x00AF_9B00_0000_FFFF, 0x00CF_9300_0000_FFFF];
const CODE_SELECTOR: u16 = 0x10;
const DATA_SELECTOR: u16 = 0x18;

const PRESENT_WRITABLE: u64 = 0b11;
const LARGE_PAGE: u64 = 1 << 7;
const ENTRIES_PER_TABLE: u64 = 512;
const MAPPED_GIB: u64 = 4;

pub fn enter(memory: &GuestRam) -> Result<VcpuState, GuestMemoryError> {
    write_table(memory, layout::GDT.0, GDT)?;
    let segment = |selector| Segment::from_descriptor(selector, GDT[usize::from(selector / 8)]);
    let data = segment(DATA_SELECTOR);
    let mut state = VcpuState {
        cs: segment(CODE_SELECTOR),
        ds: data,
        es: data,
        fs: data,
        gs: data,
        ss: data,
        gdt: DescriptorTable { base: layout::GDT.0, limit: size_of_val(&GDT) as u16 - 1 },
        idt: DescriptorTable::default(),
        cr0: Cr0::new().with_protection(true).with_numeric_error(true).with_paging(true),
        cr3: identity_map(memory)?,
        cr4: Cr4::new().with_pae(true),
        efer: Efer::new().with_long_mode_enable(true).with_long_mode_active(true),
        // x87, SSE and AVX. Under QEMU's SVM, the XSAVE size in CPUID misses later changes.
        xcr0: 0b111,
        ..VcpuState::reset()
    };
    state[Gpr::Rsp] = layout::BOOT_STACK_TOP;
    Ok(state)
}

/// Writes the page tables, and returns the value for CR3.
fn identity_map(memory: &GuestRam) -> Result<u64, GuestMemoryError> {
    let [root, gigabytes, directories] = [0, 1, 2].map(|n| layout::PAGE_TABLES.0 + n * PAGE_SIZE);
    let directory = |n| (directories + n * PAGE_SIZE) | PRESENT_WRITABLE;
    let page = |n| (n * 2 * MIB) | LARGE_PAGE | PRESENT_WRITABLE;
    write_table(memory, root, [gigabytes | PRESENT_WRITABLE])?;
    write_table(memory, gigabytes, (0..MAPPED_GIB).map(directory))?;
    write_table(memory, directories, (0..MAPPED_GIB * ENTRIES_PER_TABLE).map(page))?;
    Ok(root)
}

fn write_table(
    memory: &GuestRam,
    address: u64,
    entries: impl IntoIterator<Item = u64>,
) -> Result<(), GuestMemoryError> {
    let bytes: Vec<u8> = entries.into_iter().flat_map(u64::to_le_bytes).collect();
    memory.write_slice(&bytes, GuestAddress(address))
}

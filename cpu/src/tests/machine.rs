//! A machine in long mode, whose every interrupt handler halts.

use std::collections::{HashMap, VecDeque};

use flow::{Batch, Branch, Demand, Detail, Event};
use iced_x86::IcedError;
use iced_x86::code_asm::CodeAssembler;
use memory::Ram;
use vm_memory::{Bytes, GuestAddress};
use x86::cpuid::Leaf;
use x86::{
    DescriptorTable, DeviceBus, GeneralProtection, Gpr, PAGE_SIZE, Rflags, Segment, VcpuState,
};
use zerocopy::IntoBytes;

use crate::{Accepts, Bus, Cpu, Exit, FlowSink, Probes, Signal, System};

/// The first 2 MiB of RAM appear here, for the kernel only. Nothing maps to itself.
pub const KERNEL: u64 = 0xFFFF_FFFF_8000_0000;
pub const GDT: u64 = KERNEL + 0x1000;
pub const IDT: u64 = KERNEL + 0x2000;
pub const TSS: u64 = KERNEL + 0x3000;
/// The handler of each vector has 16 bytes.
pub const HANDLERS: u64 = KERNEL + 0x4000;
pub const KERNEL_STACK: u64 = KERNEL + 0x8000;
pub const INTERRUPT_STACK: u64 = KERNEL + 0xA000;
pub const KERNEL_CODE: u64 = KERNEL + 0x1_0000;
pub const KERNEL_DATA: u64 = KERNEL + 0x2_0000;
const ROOT_TABLE: u64 = 0x10_0000;
/// RAM from here on is free for tests to map.
pub const FRAMES: u64 = 0x20_0000;

pub const KERNEL_CS: u16 = 0x10;
pub const KERNEL_SS: u16 = 0x18;
/// The user's selectors are those of Linux.
pub const USER_CS_32: u16 = 0x23;
pub const USER_SS: u16 = 0x2B;
pub const USER_CS: u16 = 0x33;

pub const PRESENT: u64 = 1;
pub const WRITABLE: u64 = 2;
pub const USER: u64 = 4;
pub const ACCESSED: u64 = 0x20;
pub const DIRTY: u64 = 0x40;
pub const LARGE: u64 = 0x80;
pub const GLOBAL: u64 = 0x100;
pub const NO_EXECUTE: u64 = 1 << 63;

const HLT: u8 = 0xF4;

pub type Asm = CodeAssembler;
pub type Assembled = Result<(), IcedError>;

pub fn assemble(bitness: u32, address: u64, write: impl FnOnce(&mut Asm) -> Assembled) -> Vec<u8> {
    let mut asm = Asm::new(bitness).unwrap();
    write(&mut asm).unwrap();
    asm.assemble(address).unwrap()
}

pub fn branches(room: u64) -> Demand {
    Demand { room, ..Demand::new(Detail::Branches) }
}

/// Records what the vCPU does, and stops it after a number of polls.
pub struct TestBus {
    pub polls_left: u64,
    /// Each becomes pending after this many more polls.
    pub signals: VecDeque<(u64, Signal)>,
    pub demand: Demand,
    pub batches: Vec<(Vec<Branch>, Event)>,
    pub msrs: HashMap<u32, u64>,
    /// The bytes of device memory, and of ports.
    pub device: HashMap<u64, u8>,
    pub device_reads: usize,
    /// RAX at each probe.
    pub probed: Vec<u64>,
    /// The indices of the batches that may have run stale code.
    pub stale_batches: Vec<usize>,
}

impl Default for TestBus {
    fn default() -> Self {
        Self {
            polls_left: 100_000,
            signals: VecDeque::new(),
            demand: Demand::OFF,
            batches: Vec::new(),
            msrs: HashMap::new(),
            device: HashMap::new(),
            device_reads: 0,
            probed: Vec::new(),
            stale_batches: Vec::new(),
        }
    }
}

impl DeviceBus for TestBus {
    fn read_port(&mut self, port: u16, data: &mut [u8]) {
        self.read_mmio(port.into(), data);
    }

    fn write_port(&mut self, port: u16, data: &[u8]) {
        self.write_mmio(port.into(), data);
    }

    fn read_mmio(&mut self, address: u64, data: &mut [u8]) {
        assert!(data.len() <= 8);
        self.device_reads += 1;
        for (byte, address) in data.iter_mut().zip(address..) {
            *byte = self.device.get(&address).copied().unwrap_or(0xFF);
        }
    }

    fn write_mmio(&mut self, address: u64, data: &[u8]) {
        assert!(data.len() <= 8);
        self.device.extend((address..).zip(data.iter().copied()));
    }

    fn read_msr(&mut self, index: u32) -> Result<u64, GeneralProtection> {
        self.msrs.get(&index).copied().ok_or(GeneralProtection)
    }

    fn write_msr(&mut self, index: u32, value: u64) -> Result<(), GeneralProtection> {
        *self.msrs.get_mut(&index).ok_or(GeneralProtection)? = value;
        Ok(())
    }
}

impl Bus for TestBus {}

impl System for TestBus {
    fn take_signal(&mut self, accepts: Accepts) -> Option<Signal> {
        let Some(polls_left) = self.polls_left.checked_sub(1) else { return Some(Signal::Stop) };
        self.polls_left = polls_left;
        let (delay, signal) = self.signals.front_mut()?;
        let accepted = if *signal == Signal::Nmi { accepts.nmi } else { accepts.interrupts };
        let due = *delay == 0;
        *delay = delay.saturating_sub(1);
        self.signals.pop_front_if(|_| due && accepted).map(|(_, signal)| signal)
    }

    fn cr8(&self) -> u8 {
        0
    }

    fn set_cr8(&mut self, _: u8) {}

    fn tsc(&self) -> u64 {
        0
    }

    fn read_pmc(&mut self, _: u32) -> Result<u64, GeneralProtection> {
        Err(GeneralProtection)
    }

    fn cpuid(&mut self, _: u32, _: u32) -> Leaf {
        Leaf::default()
    }

    fn without_devices(&mut self, work: &mut dyn FnMut()) {
        work();
    }
}

impl FlowSink for TestBus {
    fn demand(&self) -> Demand {
        self.demand
    }

    fn flow(&mut self, batch: Batch<'_>) {
        self.batches.push((batch.branches.to_vec(), batch.end));
    }
}

impl Probes for TestBus {
    fn on_probe(&mut self, state: &VcpuState) {
        self.probed.push(state[Gpr::Rax]);
    }

    fn on_stale_code(&mut self) {
        self.stale_batches.push(self.batches.len());
    }
}

/// What a handler found on its stack.
#[derive(Debug)]
pub struct Trap {
    pub vector: u8,
    pub error_code: Option<u64>,
    pub rip: u64,
    pub cs: u16,
    pub rflags: Rflags,
    pub rsp: u64,
}

pub struct Machine {
    pub ram: Ram,
    pub cpu: Cpu,
    pub bus: TestBus,
    next_table: u64,
}

impl Machine {
    /// In the kernel, at `KERNEL_CODE`.
    pub fn new() -> Self {
        Self::with_ram(2 * FRAMES)
    }

    pub fn with_ram(size: u64) -> Self {
        let ram = Ram::new(&[(GuestAddress(0), size as usize)]).unwrap();
        let cpu = Cpu::new(&ram, kernel_state()).unwrap();
        let mut machine =
            Self { ram, cpu, bus: TestBus::default(), next_table: ROOT_TABLE + PAGE_SIZE };
        let directory_entry = machine.entry(KERNEL, 1);
        machine.set_word(directory_entry, PRESENT | WRITABLE | LARGE | GLOBAL);
        let descriptors: [u64; 7] = [
            0,
            0x00CF_9B00_0000_FFFF,
            0x00AF_9B00_0000_FFFF,
            0x00CF_9300_0000_FFFF,
            0x00CF_FB00_0000_FFFF,
            0x00CF_F300_0000_FFFF,
            0x00AF_FB00_0000_FFFF,
        ];
        machine.write(GDT, descriptors.as_bytes());
        machine.write(TSS + 4, &KERNEL_STACK.to_le_bytes());
        machine.write(TSS + 0x24, &INTERRUPT_STACK.to_le_bytes());
        machine.write(TSS + 0x66, &[0xFF, 0xFF]);
        machine.write(HANDLERS, &[HLT; PAGE_SIZE as usize]);
        for vector in 0..=255 {
            // Only a double fault and an NMI switch to the interrupt stack, and only INT3 is open to all.
            machine.set_gate(
                vector,
                HANDLERS + 16 * u64::from(vector),
                matches!(vector, 2 | 8),
                vector == 3,
            );
        }
        machine
    }

    /// A machine that is about to run this kernel code, with a HLT after it.
    pub fn with_kernel(write: impl FnOnce(&mut Asm) -> Assembled) -> Self {
        let machine = Self::new();
        machine.load(KERNEL_CODE, |a| write(a).and_then(|()| a.hlt()));
        machine
    }

    pub fn set_gate(&self, vector: u8, handler: u64, own_stack: bool, for_users: bool) {
        let attributes = 0x8E00 | u128::from(own_stack) | if for_users { 0x6000 } else { 0 };
        let offset = u128::from(handler & 0xFFFF) | u128::from(handler >> 16) << 48;
        let gate = offset | u128::from(KERNEL_CS) << 16 | attributes << 32;
        self.write(IDT + 16 * u64::from(vector), &gate.to_le_bytes());
    }

    /// The physical address of the entry for `address` at `level`, with 0 for a 4 KiB page.
    pub fn entry(&mut self, address: u64, level: u32) -> u64 {
        let slot = |table: u64, level: u32| table + (address >> (12 + 9 * level) & 511) * 8;
        let mut table = ROOT_TABLE;
        for upper in (level + 1..4).rev() {
            if self.word(slot(table, upper)) == 0 {
                self.set_word(slot(table, upper), self.next_table | PRESENT | WRITABLE | USER);
                self.next_table += PAGE_SIZE;
            }
            table = self.word(slot(table, upper)) & !0xFFF & !NO_EXECUTE;
        }
        slot(table, level)
    }

    /// Maps a page, without flushing any TLB, and returns its entry's physical address.
    pub fn map(&mut self, address: u64, frame: u64, flags: u64) -> u64 {
        let entry = self.entry(address, 0);
        self.set_word(entry, frame | flags | PRESENT);
        entry
    }

    /// Writes as a device would. The address is physical, or in the kernel's mapping.
    pub fn write(&self, address: u64, bytes: &[u8]) {
        self.ram.memory().write_slice(bytes, GuestAddress(address & !KERNEL)).unwrap();
    }

    pub fn read(&self, address: u64, bytes: &mut [u8]) {
        self.ram.memory().read_slice(bytes, GuestAddress(address & !KERNEL)).unwrap();
    }

    pub fn word(&self, address: u64) -> u64 {
        self.ram.memory().read_obj(GuestAddress(address & !KERNEL)).unwrap()
    }

    pub fn set_word(&self, address: u64, value: u64) {
        self.write(address, &value.to_le_bytes());
    }

    /// Writes 64-bit code, and returns the address after it.
    pub fn load(&self, address: u64, write: impl FnOnce(&mut Asm) -> Assembled) -> u64 {
        let code = assemble(64, address, write);
        self.write(address, &code);
        address + code.len() as u64
    }

    /// Every handler moves the return address on by a byte, so that the guest gets past any fault.
    pub fn skip_faults(&self) {
        use iced_x86::code_asm::*;
        for vector in 0..=255 {
            self.set_gate(vector, HANDLERS + 16 * u64::from(vector), true, true);
            self.load(HANDLERS + 16 * u64::from(vector), |a| {
                if matches!(vector, 8 | 10..=14 | 17) {
                    a.add(rsp, 8)?;
                }
                a.inc(qword_ptr(rsp))?;
                a.iretq()
            });
        }
    }

    /// Runs until a HLT, and returns the trap if that is a handler's.
    pub fn run(&mut self) -> Option<Trap> {
        let exit = self.cpu.run(&mut self.bus);
        assert!(matches!(exit, Exit::Halted(_)), "{exit:?} in {:#x?}", self.cpu.state());
        let vector = u8::try_from(self.cpu.state().rip.wrapping_sub(HANDLERS) / 16).ok()?;
        let mut words = (self.cpu.state()[Gpr::Rsp]..).step_by(8).map(|address| self.word(address));
        let mut pop = || words.next().unwrap();
        Some(Trap {
            vector,
            error_code: matches!(vector, 8 | 10..=14 | 17).then(&mut pop),
            rip: pop(),
            cs: pop() as u16,
            rflags: Rflags::from_bits(pop()),
            rsp: pop(),
        })
    }

    pub fn run_to_halt(&mut self) {
        let trap = self.run();
        assert!(trap.is_none(), "{trap:#x?}");
    }

    pub fn run_to_trap(&mut self) -> Trap {
        self.run().expect("a trap")
    }

    pub fn register(&self, register: Gpr) -> u64 {
        self.cpu.state()[register]
    }
}

pub fn kernel_state() -> VcpuState {
    let mut state = VcpuState::reset();
    state.cr0 = state.cr0.with_protection(true).with_paging(true).with_write_protect(true);
    state.cr0 =
        state.cr0.with_numeric_error(true).with_monitor_coprocessor(true).with_alignment_mask(true);
    state.cr4 = state.cr4.with_pae(true).with_global_pages(true).with_fsgsbase(true);
    state.cr4 = state.cr4.with_osfxsr(true).with_osxmmexcpt(true).with_osxsave(true);
    state.efer = state.efer.with_long_mode_enable(true).with_long_mode_active(true);
    state.efer = state.efer.with_no_execute(true).with_syscall(true);
    (state.cr3, state.xcr0) = (ROOT_TABLE, 7);
    state.cs = Segment::flat_code(KERNEL_CS, 0, true);
    state.ss = Segment::flat_data(KERNEL_SS, 0);
    (state.ds, state.es) = (Segment::flat_data(USER_SS, 3), Segment::flat_data(USER_SS, 3));
    state.gdt = DescriptorTable { base: GDT, limit: 0xFF };
    state.idt = DescriptorTable { base: IDT, limit: 0xFFF };
    (state.tr.base, state.tr.limit) = (TSS, 0x67);
    (state.rip, state[Gpr::Rsp]) = (KERNEL_CODE, KERNEL_STACK);
    state
}

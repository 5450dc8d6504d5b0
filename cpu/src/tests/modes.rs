//! The way from real mode to long mode, and segments.

use iced_x86::code_asm::*;
use iced_x86::{Code, Instruction};
use x86::{CodeSize, Gpr, Segment, VcpuState};
use zerocopy::IntoBytes;

use super::machine::*;

const KERNEL_CS_32: u16 = 0x08;

/// In real mode at the start of the segment with this physical address, as after a SIPI.
fn in_real_mode(start: u64) -> Machine {
    let mut machine = Machine::new();
    let mut state = VcpuState::reset();
    (state.cs, state.rip) = (state.cs.reloaded((start >> 4) as u16), 0);
    machine.cpu.set_state(state);
    machine
}

#[test]
fn a_cpu_goes_from_real_mode_to_long_mode() {
    const REAL: u64 = 0x3_0000;
    const PROTECTED: u64 = 0x3_0100;
    const LONG: u64 = 0x3_0200;
    let mut machine = in_real_mode(REAL);
    machine.map(REAL, REAL, 0);
    machine.map(GDT - KERNEL, GDT - KERNEL, 0);
    machine.set_word(REAL + 0x80, (GDT - KERNEL) << 16 | 0xFF);
    let real = assemble(16, 0, |a| {
        a.mov(ax, cs)?;
        a.mov(ds, ax)?;
        a.lgdt(ptr(0x80))?;
        a.mov(eax, cr0)?;
        a.inc(ax)?;
        a.mov(cr0, eax)?;
        a.add_instruction(Instruction::with_far_branch(
            Code::Jmp_ptr1632,
            KERNEL_CS_32,
            PROTECTED as u32,
        )?)
    });
    machine.write(REAL, &real);
    let protected = assemble(32, PROTECTED, |a| {
        a.mov(eax, u32::from(KERNEL_SS))?;
        a.mov(ss, eax)?;
        a.mov(eax, 0x20)?;
        a.mov(cr4, eax)?;
        a.mov(eax, kernel_state().cr3 as u32)?;
        a.mov(cr3, eax)?;
        a.mov(ecx, 0xC000_0080u32)?;
        a.rdmsr()?;
        a.bts(eax, 8)?;
        a.wrmsr()?;
        a.mov(eax, 0x8000_0001u32)?;
        a.mov(cr0, eax)?;
        a.jmp_far(KERNEL_CS, LONG as u32)
    });
    machine.write(PROTECTED, &protected);
    machine.load(LONG, |a| a.mov(rax, KERNEL_CODE).and_then(|()| a.jmp(rax)));
    machine.load(KERNEL_CODE, |a| a.hlt());
    machine.run_to_halt();
    assert_eq!(
        (machine.cpu.state.code_size(), machine.cpu.state.rip),
        (CodeSize::Bits64, KERNEL_CODE + 1)
    );
}

#[test]
fn real_mode_has_interrupts_and_a_wrapping_stack() {
    let mut machine = in_real_mode(0x3_0000);
    machine.write(0x3_0000, &assemble(16, 0, |a| a.int(0x21).and_then(|()| a.hlt())));
    machine.write(0x21 * 4, &[0x10, 0x00, 0x00, 0x40]);
    machine.write(0x4_0010, &assemble(16, 0x10, |a| a.mov(bx, sp).and_then(|()| a.iret())));
    machine.run_to_halt();
    assert_eq!((machine.register(Gpr::Rbx), machine.register(Gpr::Rsp)), (0xFFFA, 0));
    assert_eq!((machine.cpu.state.cs.base, machine.cpu.state.rip), (0x3_0000, 3));
}

#[test]
fn protected_mode_pages_and_returns_to_the_kernels_stack() {
    const DIRECTORY: u64 = 0x5_0000;
    const TABLE: u64 = 0x5_1000;
    const HANDLER: u64 = 0x5_2000;
    const ALIAS: u64 = 0x40_0000;
    let mut machine = Machine::new();
    // One 4 MiB page maps the kernel to itself, and one small page holds the user's code.
    machine.set_word(DIRECTORY, (TABLE | USER | PRESENT) << 32 | LARGE | WRITABLE | PRESENT);
    machine.set_word(TABLE, FRAMES | USER | PRESENT);
    machine.write(FRAMES, &assemble(32, ALIAS, |a| a.mov(ptr(ALIAS + 0x10), eax)));
    machine.write(HANDLER, &assemble(32, HANDLER, |a| a.hlt()));
    machine.set_word(
        IDT + 14 * 8,
        HANDLER >> 16 << 48 | 0x8E00 << 32 | u64::from(KERNEL_CS_32) << 16 | HANDLER & 0xFFFF,
    );
    machine.set_word(TSS + 4, u64::from(KERNEL_SS) << 32 | 0x8000);
    let mut state = kernel_state();
    (state.efer, state.cr3, state.cr4) =
        (Default::default(), DIRECTORY, x86::Cr4::new().with_pse(true));
    (state.gdt.base, state.idt.base, state.tr.base) = (GDT - KERNEL, IDT - KERNEL, TSS - KERNEL);
    (state.cs, state.ss) =
        (Segment::flat_code(USER_CS_32, 3, false), Segment::flat_data(USER_SS, 3));
    (state.rip, state[Gpr::Rsp]) = (ALIAS, 0x1234);
    machine.cpu.set_state(state);
    machine.run_to_halt();
    assert_eq!((machine.cpu.state.cr2, machine.register(Gpr::Rsp)), (ALIAS + 0x10, 0x8000 - 24));
    let mut frame = [0u32; 6];
    machine.read(0x8000 - 24, frame.as_mut_bytes());
    assert_eq!(frame, [7, ALIAS as u32, USER_CS_32.into(), 0x1_0002, 0x1234, USER_SS.into()]);
}

#[test]
fn a_segment_has_a_base_and_a_limit_in_32_bit_code() {
    const USER_CODE: u64 = 0x80_0000;
    const SELECTOR: u16 = 0x3B;
    let mut machine = Machine::new();
    machine.map(USER_CODE, FRAMES, USER);
    // Read-only data: 0x10 bytes, 0x800 bytes into the code's page.
    machine.set_word(GDT + 0x38, 0x0040_F080_0800_000F);
    machine.set_word(FRAMES + 0x808, 42 << 32);
    let code = assemble(32, USER_CODE, |a| {
        a.mov(ebx, u32::from(SELECTOR))?;
        a.mov(fs, ebx)?;
        a.lsl(edx, ebx)?;
        a.lar(esi, ebx)?;
        a.verw(bx)?;
        a.mov(eax, dword_ptr(0xC).fs())?;
        a.mov(eax, dword_ptr(0xD).fs())
    });
    machine.write(FRAMES, &code);
    machine.enter(3, USER_CODE);
    machine.cpu.state.cs = Segment::flat_code(USER_CS_32, 3, false);
    let trap = machine.run_to_trap();
    assert_eq!(
        (trap.vector, trap.rip, trap.rflags.zero()),
        (13, USER_CODE + code.len() as u64 - 6, false)
    );
    assert_eq!(
        [Gpr::Rax, Gpr::Rdx, Gpr::Rsi].map(|register| machine.register(register)),
        [42, 0xF, 0x40_F100]
    );
}

#[test]
fn an_alignment_check_that_raises_itself_does_not_hang() {
    let mut machine = Machine::new();
    machine.write(FRAMES, &assemble(32, 0, |a| a.push(eax)));
    // A protected-mode gate to user code, which therefore keeps the misaligned stack.
    machine.set_word(IDT + 17 * 8, 0x8E00 << 32 | u64::from(USER_CS_32) << 16);
    let mut state = kernel_state();
    (state.efer, state.cr0) = (Default::default(), state.cr0.with_paging(false));
    (state.gdt.base, state.idt.base) = (GDT - KERNEL, IDT - KERNEL);
    (state.cs, state.ss) =
        (Segment::flat_code(USER_CS_32, 3, false), Segment::flat_data(USER_SS, 3));
    (state.rip, state[Gpr::Rsp]) = (FRAMES, 0x7001);
    state.rflags.set_alignment_check(true);
    machine.cpu.set_state(state);
    assert_eq!(machine.cpu.run(&mut machine.bus), crate::Exit::Shutdown);
    assert_eq!(machine.cpu.state.rip, FRAMES);
}

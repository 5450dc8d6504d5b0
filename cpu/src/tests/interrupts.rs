//! Interrupts, exceptions and system calls in long mode.

use iced_x86::code_asm::*;
use x86::{Gpr, Rflags};

use super::machine::*;
use crate::{Accepts, Exit, Signal};

const USER_CODE: u64 = 0x80_0000;
const USER_STACK: u64 = 0x7000_0000;
const HANDLER: u64 = KERNEL_CODE + 0x1000;
const TIMER: Signal = Signal::Interrupt(0xEC);

fn with_user(write: impl FnOnce(&mut Asm) -> Assembled) -> Machine {
    let mut machine = Machine::new();
    machine.map(USER_CODE, FRAMES, USER);
    machine.write(FRAMES, &assemble(64, USER_CODE, write));
    machine.enter(3, USER_CODE);
    machine.cpu.state[Gpr::Rsp] = USER_STACK;
    machine
}

fn spin(a: &mut Asm) -> Assembled {
    let mut again = a.create_label();
    a.set_label(&mut again)?;
    a.jmp(again)
}

#[test]
fn an_interrupt_stops_an_endless_user_loop_and_switches_stacks() {
    let mut machine = with_user(spin);
    machine.cpu.state.rflags.set_interrupt(true);
    machine.bus.signals.push_back((5, TIMER));
    let trap = machine.run_to_trap();
    assert_eq!((trap.vector, trap.rip, trap.cs, trap.rsp), (0xEC, USER_CODE, USER_CS, USER_STACK));
    assert_eq!(machine.register(Gpr::Rsp), KERNEL_STACK - 40);
    assert!(trap.rflags.interrupt() && !machine.cpu.state.rflags.interrupt());
}

#[test]
fn an_interrupt_waits_for_the_instruction_after_sti() {
    let mut machine = Machine::with_kernel(|a| {
        a.sti()?;
        a.cli()?;
        a.sti()?;
        a.inc(eax)?;
        a.cli()
    });
    machine.bus.signals.push_back((0, TIMER));
    let trap = machine.run_to_trap();
    assert_eq!((trap.rip, machine.register(Gpr::Rax)), (KERNEL_CODE + 5, 1));
}

#[test]
fn sti_and_hlt_lose_no_wake_up() {
    let mut machine = Machine::with_kernel(|a| a.sti());
    assert_eq!(
        machine.cpu.run(&mut machine.bus),
        Exit::Halted(Accepts { interrupts: true, nmi: true })
    );
    machine.bus.signals.push_back((0, TIMER));
    assert_eq!(machine.run_to_trap().rip, KERNEL_CODE + 2);
}

#[test]
fn a_long_string_instruction_is_interrupted_and_goes_on() {
    let mut machine = Machine::with_kernel(|a| {
        a.mov(rdi, KERNEL_DATA + 0xFFFF)?;
        a.mov(ecx, 0x10000)?;
        a.mov(al, 7)?;
        a.std()?;
        a.rep().stosb()
    });
    machine.set_gate(0xEC, HANDLER, false, false);
    machine.load(HANDLER, |a| a.mov(rbx, rcx).and_then(|()| a.iretq()));
    machine.cpu.state.rflags.set_interrupt(true);
    machine.bus.signals.push_back((3, TIMER));
    machine.run_to_halt();
    assert!((1..0x10000).contains(&machine.register(Gpr::Rbx)));
    assert_eq!(
        (machine.word(KERNEL_DATA), machine.word(KERNEL_DATA - 8)),
        (0x0707_0707_0707_0707, 0)
    );
}

#[test]
fn an_nmi_uses_its_own_stack_and_blocks_the_next_until_iret() {
    let mut machine = Machine::with_kernel(|a| a.nop());
    machine.set_gate(2, HANDLER, true, false);
    machine.load(HANDLER, |a| {
        let mut again = a.create_label();
        // Counts entries in RAX, and in RDX those that came while the handler was running.
        a.inc(eax)?;
        a.add(edx, esi)?;
        a.mov(esi, 1)?;
        a.mov(rbx, rsp)?;
        a.mov(ecx, 100_000)?;
        a.set_label(&mut again)?;
        a.dec(ecx)?;
        a.jnz(again)?;
        a.xor(esi, esi)?;
        a.iretq()
    });
    machine.bus.signals.extend([(0, Signal::Nmi), (0, Signal::Nmi)]);
    machine.run_to_halt();
    assert_eq!((machine.register(Gpr::Rax), machine.register(Gpr::Rdx)), (2, 0));
    assert_eq!(
        (machine.register(Gpr::Rbx), machine.register(Gpr::Rsp)),
        (INTERRUPT_STACK - 40, KERNEL_STACK)
    );
}

#[test]
fn a_bad_stack_raises_a_double_fault_and_then_a_triple_fault() {
    let overflow = || Machine::with_kernel(|a| a.mov(esp, 0x1000).and_then(|()| a.push(rax)));
    let trap = overflow().run_to_trap();
    assert_eq!((trap.vector, trap.error_code), (8, Some(0)));

    let mut machine = overflow();
    machine.set_gate(8, HANDLER, false, false);
    assert_eq!(machine.cpu.run(&mut machine.bus), Exit::Shutdown);
}

#[test]
fn privileged_instructions_fault_in_user_mode() {
    type Write = fn(&mut Asm) -> Assembled;
    let table: [(Write, u8, Option<u64>); 14] = [
        (|a| a.hlt(), 13, Some(0)),
        (|a| a.cli(), 13, Some(0)),
        (|a| a.sti(), 13, Some(0)),
        (|a| a.wrmsr(), 13, Some(0)),
        (|a| a.swapgs(), 13, Some(0)),
        (|a| a.sysretq(), 13, Some(0)),
        (|a| a.rdpmc(), 13, Some(0)),
        (|a| a.mov(cr3, rax), 13, Some(0)),
        (|a| a.mov(rax, dr7), 13, Some(0)),
        (|a| a.out(0x80, al), 13, Some(0)),
        (|a| a.int(0x20), 13, Some(0x20 * 8 + 2)),
        (|a| a.mov(ds, ebx), 13, Some(KERNEL_SS.into())),
        (|a| a.stac(), 6, None),
        (|a| a.vmcall(), 6, None),
    ];
    for (row, (write, vector, error_code)) in table.into_iter().enumerate() {
        let mut machine = with_user(write);
        machine.cpu.state[Gpr::Rbx] = KERNEL_SS.into();
        let trap = machine.run_to_trap();
        assert_eq!(
            (trap.vector, trap.error_code, trap.rip),
            (vector, error_code, USER_CODE),
            "row {row}"
        );
    }
}

#[test]
fn the_io_bitmap_opens_single_ports() {
    let mut machine = with_user(|a| a.out(0x81, al).and_then(|()| a.out(0x81, ax)));
    machine.write(TSS + 0x66, &[0x68, 0]);
    machine.write(TSS + 0x68 + 0x80 / 8, &[!2, 0xFF]);
    (machine.cpu.state.tr.limit, machine.cpu.state[Gpr::Rax]) = (0xFF, 9);
    assert_eq!(machine.run_to_trap().rip, USER_CODE + 2);
    assert_eq!(machine.bus.device, [(0x81, 9)].into());
}

#[test]
fn syscall_masks_the_flags_and_sysret_restores_them() {
    let mut machine = with_user(|a| {
        a.stc()?;
        a.std()?;
        a.syscall()?;
        a.int3()
    });
    machine.load(HANDLER, |a| {
        a.mov(rsi, KERNEL_STACK)?;
        a.xchg(rsi, rsp)?;
        a.pushfq()?;
        a.pop(rbx)?;
        a.mov(edx, cs)?;
        a.xchg(rsi, rsp)?;
        a.sysretq()
    });
    let flags = Rflags::new().with_carry(true).with_direction(true).with_interrupt(true);
    let state = &mut machine.cpu.state;
    state.rflags.set_interrupt(true);
    (state.msrs.lstar, state.msrs.syscall_mask) = (HANDLER, 0x600);
    state.msrs.star = u64::from(USER_CS_32) << 48 | u64::from(KERNEL_CS) << 32;
    let trap = machine.run_to_trap();
    assert_eq!((trap.vector, trap.rip, trap.cs, trap.rflags), (3, USER_CODE + 5, USER_CS, flags));
    assert_eq!((machine.register(Gpr::Rbx), machine.register(Gpr::Rdx)), (3, KERNEL_CS.into()));
}

#[test]
fn the_trap_flag_steps_one_instruction() {
    let mut machine = with_user(|a| a.inc(eax).and_then(|()| a.inc(eax)));
    machine.cpu.state.rflags.set_trap(true);
    let trap = machine.run_to_trap();
    assert_eq!((trap.vector, trap.rip, machine.register(Gpr::Rax)), (1, USER_CODE + 2, 1));
    assert_eq!(machine.cpu.state.dr6, 0xFFFF_4FF0);
}

#[test]
fn cr0_cr4_and_xcr0_disable_the_fpu() {
    type Change = fn(&mut x86::VcpuState);
    type Write = fn(&mut Asm) -> Assembled;
    let instructions: [Write; 4] =
        [|a| a.fld1(), |a| a.pxor(mm0, mm0), |a| a.pxor(xmm0, xmm0), |a| a.vpxor(ymm0, ymm0, ymm0)];
    let table: [(Change, [u8; 4]); 5] = [
        (|_| (), [3, 3, 3, 3]),
        (|state| state.cr0.set_task_switched(true), [7, 7, 7, 7]),
        (|state| state.cr0.set_emulation(true), [7, 6, 6, 3]),
        (|state| state.cr4.set_osfxsr(false), [3, 3, 6, 3]),
        (|state| state.xcr0 = 3, [3, 3, 3, 6]),
    ];
    for (row, (change, vectors)) in table.into_iter().enumerate() {
        let seen = instructions.map(|write| {
            // The first run leaves a translation from when the unit was there.
            let mut machine = with_user(|a| write(a).and_then(|()| a.int3()));
            machine.run_to_trap();
            change(&mut machine.cpu.state);
            machine.enter(3, USER_CODE);
            machine.run_to_trap().vector
        });
        assert_eq!(seen, vectors, "row {row}");
    }
}

#[test]
fn the_x87_pointers_hold_guest_addresses() {
    for cpl in [0, 1] {
        let mut machine = Machine::with_kernel(|a| {
            a.fld(qword_ptr(rbx + 0x408))?;
            a.fnstcw(ptr(rbx + 0x400))?;
            a.fxsave64(ptr(rbx))?;
            a.int3()
        });
        machine.cpu.state[Gpr::Rbx] = KERNEL_DATA;
        machine.enter(cpl, KERNEL_CODE);
        machine.run_to_trap();
        assert_eq!(
            [8, 16].map(|offset| machine.word(KERNEL_DATA + offset)),
            [KERNEL_CODE, KERNEL_DATA + 0x408]
        );
    }
}

//! The debug registers, and the host's probes.

use iced_x86::code_asm::*;
use x86::Gpr;

use super::machine::*;

const HANDLER: u64 = KERNEL_CODE + 0x1000;
const ARM: u64 = KERNEL_CODE + 0x2000;
const WRITE: u64 = 1;
const PORT: u64 = 2;
const ACCESS: u64 = 3;
const FOUR_BYTES: u64 = 3 << 2;

/// Sets DR1 and goes on at `KERNEL_CODE`, which has run before and so is translated.
fn arm(machine: &mut Machine, address: u64, kind: u64) {
    machine.run_to_halt();
    machine.load(ARM, |a| {
        a.mov(rax, address)?;
        a.mov(dr1, rax)?;
        a.mov(rax, kind << 20 | 1 << 3)?;
        a.mov(dr7, rax)?;
        a.jmp(KERNEL_CODE)
    });
    machine.enter(0, ARM);
}

fn count_to_ten(a: &mut Asm) -> Assembled {
    let mut again = a.create_label();
    a.xor(eax, eax)?;
    a.set_label(&mut again)?;
    a.inc(eax)?;
    a.cmp(eax, 10)?;
    a.jne(again)
}

#[test]
fn a_breakpoint_faults_inside_a_block_and_rf_passes_it_once() {
    let mut machine = Machine::with_kernel(count_to_ten);
    arm(&mut machine, KERNEL_CODE + 4, 0);
    let trap = machine.run_to_trap();
    assert_eq!((trap.vector, trap.rip, trap.rflags.resume()), (1, KERNEL_CODE + 4, false));
    assert_eq!((machine.register(Gpr::Rax), machine.cpu.state.dr6), (1, 0xFFFF_0FF2));

    machine.load(HANDLER, |a| {
        a.add(ebx, eax)?;
        a.bts(qword_ptr(rsp + 16), 16)?;
        a.iretq()
    });
    machine.set_gate(1, HANDLER, false, false);
    machine.enter(0, KERNEL_CODE);
    machine.run_to_halt();
    assert_eq!(machine.register(Gpr::Rbx), 55);
}

#[test]
fn a_watchpoint_traps_after_the_first_access_that_overlaps_it() {
    for (kind, accesses) in [(ACCESS, 3), (WRITE, 4)] {
        let mut machine = Machine::with_kernel(|a| {
            a.mov(rdi, KERNEL_DATA)?;
            a.mov(dword_ptr(rdi + 4), eax)?;
            a.mov(dword_ptr(rdi + 12), eax)?;
            a.mov(eax, dword_ptr(rdi + 11))?;
            a.mov(dword_ptr(rdi + 5), eax)?;
            a.nop()
        });
        // The low bits of the address do not count.
        arm(&mut machine, KERNEL_DATA + 9, kind | FOUR_BYTES);
        let trap = machine.run_to_trap();
        assert_eq!((trap.vector, trap.rip), (1, KERNEL_CODE + 10 + 3 * accesses));
        assert_eq!(machine.cpu.state.dr6, 0xFFFF_0FF2);
    }
}

#[test]
fn a_repeated_store_stops_at_the_watched_element() {
    let mut machine = Machine::with_kernel(|a| {
        a.mov(rdi, KERNEL_DATA)?;
        a.mov(ecx, 100)?;
        a.rep().stosb()
    });
    arm(&mut machine, KERNEL_DATA + 40, WRITE);
    let trap = machine.run_to_trap();
    assert_eq!((trap.rip, trap.rflags.resume()), (KERNEL_CODE + 15, true));
    assert_eq!(machine.register(Gpr::Rcx), 59);
}

#[test]
fn ports_and_the_debug_registers_can_be_watched() {
    let mut machine = Machine::with_kernel(|a| a.out(0x7F, al).and_then(|()| a.out(0x80, al)));
    machine.cpu.state.cr4.set_debug_extensions(true);
    arm(&mut machine, 0x80, PORT);
    assert_eq!(machine.run_to_trap().rip, KERNEL_CODE + 4);

    let mut machine = Machine::with_kernel(|a| a.mov(rax, dr0));
    machine.cpu.state.dr7 |= 1 << 13;
    assert_eq!(machine.run_to_trap().rip, KERNEL_CODE);
    assert_eq!((machine.cpu.state.dr6, machine.cpu.state.dr7), (0xFFFF_2FF0, 0x400));
}

#[test]
fn breakpoints_fire_after_a_move_between_accelerators() {
    let mut machine = Machine::with_kernel(count_to_ten);
    let mut snapshot = machine.cpu.save();
    machine.run_to_halt();
    (snapshot.state.breakpoints[3], snapshot.state.dr7) = (KERNEL_CODE + 2, 0x440);
    machine.cpu.restore(snapshot);
    assert_eq!((machine.run_to_trap().rip, machine.cpu.state.dr6), (KERNEL_CODE + 2, 0xFFFF_0FF8));
}

#[test]
fn a_probe_fires_on_each_pass_without_disturbing_the_guest() {
    let mut machine = Machine::with_kernel(count_to_ten);
    machine.run_to_halt();
    machine.cpu.set_probes(vec![KERNEL_CODE + 4]);
    machine.enter(0, KERNEL_CODE);
    machine.run_to_halt();
    assert_eq!(machine.bus.probed, (1..=10).collect::<Vec<_>>());
}

//! Page protection, accessed and dirty bits, the TLB, and device memory.

use iced_x86::code_asm::*;
use x86::{Gpr, PAGE_SIZE};

use super::machine::*;

const PAGE: u64 = 0x40_0000;
const USER_CODE: u64 = 0x80_0000;
const INT3: u8 = 0xCC;

/// Bits of a page fault's error code.
const PROTECTED: u64 = 1;
const WRITE: u64 = 2;
const BY_USER: u64 = 4;
const RESERVED: u64 = 8;
const FETCH: u64 = 16;

#[derive(Clone, Copy, Debug)]
enum Access {
    Read,
    Write,
    Fetch,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Control {
    Nothing,
    NoWriteProtect,
    Smep,
    Smap,
    SmapAndStac,
    SmapAfterClac,
}

#[test]
fn page_faults_follow_the_page_bits_and_the_control_registers() {
    use {Access::*, Control::*};
    #[rustfmt::skip]
    let table = [
        (3, Read, USER, Nothing, None),
        (3, Read, 0, Nothing, Some(PROTECTED | BY_USER)),
        (3, Write, USER | WRITABLE, Nothing, None),
        (3, Write, USER, NoWriteProtect, Some(PROTECTED | WRITE | BY_USER)),
        (3, Fetch, USER, Smep, None),
        (3, Fetch, 0, Nothing, Some(PROTECTED | BY_USER | FETCH)),
        (3, Fetch, USER | NO_EXECUTE, Nothing, Some(PROTECTED | BY_USER | FETCH)),
        (0, Write, 0, Nothing, Some(PROTECTED | WRITE)),
        (0, Write, 0, NoWriteProtect, None),
        (0, Fetch, NO_EXECUTE, Nothing, Some(PROTECTED | FETCH)),
        (0, Fetch, USER, Smap, None),
        (0, Fetch, USER, Smep, Some(PROTECTED | FETCH)),
        (0, Read, USER, Smep, None),
        (0, Read, USER, Smap, Some(PROTECTED)),
        (0, Write, USER | WRITABLE, Smap, Some(PROTECTED | WRITE)),
        (0, Write, USER | WRITABLE, SmapAndStac, None),
        (0, Write, USER, SmapAndStac, Some(PROTECTED | WRITE)),
        (0, Read, USER, SmapAfterClac, Some(PROTECTED)),
        (0, Read, 1 << 45, Nothing, Some(PROTECTED | RESERVED)),
    ];
    for row @ (cpl, access, flags, control, fault) in table {
        let mut machine = Machine::new();
        machine.map(PAGE, FRAMES, flags);
        machine.write(FRAMES, &[INT3]);
        machine.map(USER_CODE, KERNEL_CODE - KERNEL, USER);
        machine.load(KERNEL_CODE, |a| {
            a.mov(ebx, PAGE as u32)?;
            if matches!(control, SmapAndStac | SmapAfterClac) {
                a.stac()?;
                a.mov(eax, ptr(rbx))?;
            }
            if control == SmapAfterClac {
                a.clac()?;
            }
            match access {
                Read => a.mov(eax, ptr(rbx))?,
                Write => a.mov(ptr(rbx), eax)?,
                Fetch => a.jmp(rbx)?,
            }
            a.int3()
        });
        let state = &mut machine.cpu.state;
        state.cr0.set_write_protect(control != NoWriteProtect);
        state.cr4.set_smep(control == Smep);
        state.cr4.set_smap(matches!(control, Smap | SmapAndStac | SmapAfterClac));
        // The second round meets whatever the first left in the TLB.
        for _ in 0..2 {
            machine.enter(cpl, if cpl == 3 { USER_CODE } else { KERNEL_CODE });
            let trap = machine.run_to_trap();
            assert_eq!(
                (trap.vector, trap.error_code),
                (fault.map_or(3, |_| 14), fault),
                "{row:x?}"
            );
            assert_eq!(machine.cpu.state.cr2, fault.map_or(0, |_| PAGE), "{row:x?}");
        }
    }
}

#[test]
fn a_page_becomes_dirty_only_when_it_is_written() {
    let mut machine = Machine::with_kernel(|a| {
        let mut skip = a.create_label();
        a.mov(ebx, PAGE as u32)?;
        // These two share a TLB check.
        a.mov(eax, ptr(rbx))?;
        a.test(edi, edi)?;
        a.jz(skip)?;
        a.mov(ptr(rbx + 4), eax)?;
        a.set_label(&mut skip)?;
        a.nop()
    });
    let entry = machine.map(PAGE, FRAMES, WRITABLE);
    let directory_entry = machine.entry(PAGE, 1);
    for (writes, bits) in [(0, ACCESSED), (0, ACCESSED), (1, ACCESSED | DIRTY)] {
        machine.cpu.state[Gpr::Rdi] = writes;
        machine.enter(0, KERNEL_CODE);
        machine.run_to_halt();
        assert_eq!(machine.word(entry) & (ACCESSED | DIRTY), bits);
        assert_eq!(machine.word(directory_entry) & (ACCESSED | DIRTY), ACCESSED);
    }
}

/// Reads and calls a page, points its entry elsewhere, flushes, and does both again. Returns
/// whether the read and the call each reached the new page.
fn sees_new_page(flags: u64, flush: fn(&mut Asm) -> Assembled) -> (bool, bool) {
    // The pages of a large mapping must all go, whichever of them is named.
    let (level, offset, frames) = if flags & LARGE != 0 {
        (1, 0x5_0000, [0, FRAMES])
    } else {
        (0, 0, [FRAMES, FRAMES + PAGE_SIZE])
    };
    let mut machine = Machine::new();
    let entry = machine.entry(PAGE, level);
    machine.set_word(entry, frames[0] | flags | PRESENT);
    for (number, frame) in (1u32..).zip(frames) {
        machine.load(frame + offset, |a| a.mov(eax, number).and_then(|()| a.ret()));
    }
    machine.load(KERNEL_CODE, |a| {
        a.mov(rbx, PAGE + offset)?;
        a.mov(edx, ptr(rbx + 1))?;
        a.call(rbx)?;
        a.mov(rsi, KERNEL + entry)?;
        a.mov(qword_ptr(rsi), (frames[1] | flags | PRESENT) as i32)?;
        flush(a)?;
        a.mov(edx, ptr(rbx + 1))?;
        a.call(rbx)?;
        a.hlt()
    });
    machine.run_to_halt();
    (machine.register(Gpr::Rdx) == 2, machine.register(Gpr::Rax) == 2)
}

#[test]
fn each_flush_drops_the_mappings_that_it_must() {
    let invalidate = |a: &mut Asm| a.invlpg(ptr(PAGE));
    let reload_cr3 = |a: &mut Asm| a.mov(rax, cr3).and_then(|()| a.mov(cr3, rax));
    let toggle_global_pages = |a: &mut Asm| {
        a.mov(rax, cr4)?;
        a.xor(eax, 0x80)?;
        a.mov(cr4, rax)
    };
    for flags in [0, GLOBAL, LARGE, LARGE | GLOBAL] {
        assert_eq!(sees_new_page(flags, invalidate), (true, true), "{flags:x}");
        assert_eq!(sees_new_page(flags, toggle_global_pages), (true, true), "{flags:x}");
        let local = flags & GLOBAL == 0;
        assert_eq!(sees_new_page(flags, reload_cr3), (local, local), "{flags:x}");
    }
}

#[test]
fn device_memory_gets_each_access_once() {
    const DEVICE: u64 = 0xFEE0_0000;
    let mut machine = Machine::with_kernel(|a| {
        a.mov(ebx, PAGE as u32)?;
        a.mov(dword_ptr(rbx), 40)?;
        a.add(dword_ptr(rbx), 2)?;
        a.mov(eax, ptr(rbx))?;
        // Half in the device, and half in the RAM after it.
        a.mov(rdx, 0x1122_3344_5566_7788u64)?;
        a.mov(ptr(rbx + 4092), rdx)
    });
    machine.map(PAGE, DEVICE, WRITABLE);
    machine.map(PAGE + PAGE_SIZE, FRAMES, WRITABLE);
    machine.run_to_halt();
    assert_eq!((machine.register(Gpr::Rax), machine.bus.device_reads), (42, 2));
    assert_eq!((machine.bus.device[&(DEVICE + 4092)], machine.word(FRAMES)), (0x88, 0x1122_3344));
}

#[test]
fn the_ends_of_the_address_space_do_not_hit_an_empty_tlb() {
    for address in [0, u64::MAX - 3] {
        let mut machine =
            Machine::with_kernel(|a| a.mov(rbx, address).and_then(|()| a.mov(rax, ptr(rbx))));
        assert_eq!((machine.run_to_trap().vector, machine.cpu.state.cr2), (14, address));
    }
}

#[test]
fn a_loop_instruction_moves_rcx_out_of_a_checked_page() {
    const UPPER: u64 = 0x1_1000;
    let mut machine = Machine::with_kernel(|a| {
        a.mov(ecx, 1)?;
        a.mov(al, byte_ptr(rcx + UPPER - 1))?;
        // A LOOP that falls through.
        a.db(&[0xE2, 0])?;
        a.mov(ah, byte_ptr(rcx + UPPER - 1))
    });
    // The pages lie in RAM in the other order.
    machine.map(UPPER, FRAMES + PAGE_SIZE, 0);
    machine.map(UPPER - PAGE_SIZE, FRAMES + 2 * PAGE_SIZE, 0);
    machine.write(FRAMES + PAGE_SIZE, &[1]);
    machine.write(FRAMES + 3 * PAGE_SIZE - 1, &[2]);
    machine.run_to_halt();
    assert_eq!(machine.register(Gpr::Rax), 0x201);
}

/// Each runs twice, the second time with both ends in the TLB, and must do as it does when stepped.
#[test]
fn translated_rep_movs_and_stos_agree_with_stepped_ones() {
    const START: u64 = 0x1_0000;
    const PAGES: u64 = 4;
    let mut rng = super::seeded();
    let mut machines = [0, 0, 1].map(|cpl| (cpl, Machine::new()));
    machines[1].1.cpu.jit().switch_guards();
    for (_, machine) in &mut machines {
        (0..PAGES).for_each(|page| {
            _ = machine.map(
                START + page * PAGE_SIZE,
                FRAMES + (PAGES - 1 - page) * PAGE_SIZE,
                WRITABLE,
            )
        });
    }
    for _ in 0..2000 {
        let (width, size) = [(&[][..], 1), (&[0x66], 2), (&[], 4), (&[0x48], 8)][rng.usize(..4)];
        let opcode = [0xA4, 0xAA][rng.usize(..2)] + u8::from(size > 1);
        let code =
            [&[if rng.u8(..8) == 0 { 0xFD } else { 0xFC }, 0xF3], width, &[opcode, 0x0F, 0x0B]]
                .concat();
        let count =
            [0, rng.u64(..20), 4096 / size + rng.u64(..2), 8200 / size, (1 << 61) + 1, u64::MAX]
                [rng.usize(..6)];
        let mut pointer = || {
            START + rng.u64(1..PAGES) * PAGE_SIZE
                - [0, rng.u64(..64), rng.u64(..4096)][rng.usize(..3)]
        };
        let (from, to, value) = (pointer(), pointer(), rng.u64(..));
        let mut bytes = vec![0; (PAGES * PAGE_SIZE) as usize];
        rng.fill(&mut bytes);
        let results = machines.each_mut().map(|(cpl, machine)| {
            machine.write(KERNEL_CODE, &code);
            machine.write(FRAMES, &bytes);
            let ends = [(); 2].map(|()| {
                machine.enter(*cpl, KERNEL_CODE);
                let state = &mut machine.cpu.state;
                [state[Gpr::Rcx], state[Gpr::Rsi], state[Gpr::Rdi], state[Gpr::Rax]] =
                    [count, from, to, value];
                (state[Gpr::Rsp], machine.bus) = (KERNEL_STACK, TestBus::default());
                (
                    machine.run_to_trap().rip,
                    [Gpr::Rcx, Gpr::Rsi, Gpr::Rdi].map(|it| machine.register(it)),
                )
            });
            let mut after = bytes.clone();
            machine.read(FRAMES, &mut after);
            (ends, after)
        });
        assert!(
            results[0] == results[2] && results[1] == results[2],
            "{code:x?} {count:#x} {from:#x} {to:#x}"
        );
    }
}

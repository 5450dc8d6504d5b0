//! User code in a window sees what the page tables say, and nothing else.

use fastrand::Rng;
use iced_x86::code_asm::*;
use x86::{Gpr, PAGE_SIZE};

use super::machine::*;
use super::repeat;
use crate::{Signal, Watchpoint, WindowUse};

const CODE: u64 = 0x80_0000;
/// The first and the last page of a chunk, from which displacements lead furthest into its guards.
const DATA: [u64; 2] = [0x7F00_0000_0000, 0x7F00_FFFF_F000];
/// Mapped only in the other address space.
const FOREIGN: u64 = 0x7F00_8000_0000 + (1 << 39);
const OTHER_ROOT: u64 = FRAMES - PAGE_SIZE;

fn machine(windows: WindowUse) -> Machine {
    let mut machine = Machine::with_ram(3 * FRAMES);
    machine.cpu.use_windows(windows);
    machine.map(CODE, KERNEL_CODE - KERNEL, USER);
    for (address, frame) in DATA.into_iter().zip([FRAMES, FRAMES + PAGE_SIZE]) {
        machine.map(address, frame, USER | WRITABLE);
    }
    machine.map(FOREIGN, FRAMES + 2 * PAGE_SIZE, USER | WRITABLE);
    let mut root = [0; PAGE_SIZE as usize];
    machine.read(kernel_state().cr3, &mut root);
    machine.write(OTHER_ROOT, &root);
    let own = machine.entry(FOREIGN, 3);
    machine.set_word(own, 0);
    machine
}

impl Machine {
    /// Runs user code, with an INT3 after it.
    fn run_user(&mut self, write: impl FnOnce(&mut Asm) -> Assembled) -> Trap {
        self.load(KERNEL_CODE, |a| write(a).and_then(|()| a.int3()));
        self.run_user_again()
    }

    fn run_user_again(&mut self) -> Trap {
        self.enter(3, CODE);
        self.run_to_trap()
    }

    /// Runs kernel code with `value` in RAX.
    fn run_kernel(&mut self, value: u64, write: impl FnOnce(&mut Asm) -> Assembled) {
        self.load(KERNEL_DATA, |a| write(a).and_then(|()| a.hlt()));
        self.cpu.state[Gpr::Rax] = value;
        self.enter(0, KERNEL_DATA);
        self.run_to_halt();
    }

    /// What user code reads at `address`, or else the error code of its page fault.
    fn user_read(&mut self, address: u64) -> Result<u64, u64> {
        let trap = self.run_user(|a| a.mov(rbx, address).and_then(|()| a.mov(rax, ptr(rbx))));
        trap.error_code.map_or(Ok(self.register(Gpr::Rax)), Err)
    }

    fn user_write(&mut self, address: u64, value: u64) -> Result<(), u64> {
        let trap = self.run_user(|a| {
            a.mov(rbx, address)?;
            a.mov(rax, value)?;
            a.mov(ptr(rbx), rax)
        });
        trap.error_code.map_or(Ok(()), Err)
    }
}

/// The first byte of each of this process's mappings: the frame, the code, guest RAM and the windows among them.
fn host_addresses() -> Vec<u64> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let accessible = maps.lines().filter(|line| !line.contains(" ---"));
    accessible
        .map(|line| u64::from_str_radix(line.split('-').next().unwrap(), 16).unwrap())
        .collect()
}

/// Accesses `valid`, which may leave its addend in a register, and then `target` in some way.
fn wild_access(a: &mut Asm, rng: &mut Rng, valid: u64, target: u64) -> Assembled {
    // Some live in the host's registers, and some in the frame.
    let mut registers = [rbx, rcx, rbp, rsi, r9, r13, r14, r15];
    rng.shuffle(&mut registers);
    let [base, other, value, ..] = registers;
    let displacement = [0, 8, -8, 1 << 30, -1 << 30, i32::MAX, i32::MIN][rng.usize(..7)];
    let start = target.wrapping_sub(displacement as u64);
    a.mov(base, valid)?;
    a.mov(value, ptr(base))?;
    let operand = match rng.u8(..9) {
        0 => a.mov(base, start).map(|()| base + displacement)?,
        1 => {
            a.mov(other, start.wrapping_sub(valid))?;
            a.add(base, other).map(|()| base + displacement)?
        }
        2 => {
            a.mov(other, start)?;
            a.xchg(base, other).map(|()| base + displacement)?
        }
        3 => {
            a.mov(other, start.wrapping_sub(valid) / 8)?;
            base + other * 8 + displacement
        }
        // An index that is small for a moment.
        4 => {
            a.and(other, 0xFF)?;
            a.mov(other, start.wrapping_sub(valid)).map(|()| base + other + displacement)?
        }
        5 => {
            a.mov(base, start)?;
            a.and(other, 0).map(|()| base + other * 8 + displacement)?
        }
        6 => {
            a.mov(rax, start.wrapping_sub(valid))?;
            a.wrgsbase(rax).map(|()| (base + displacement).gs())?
        }
        7 => {
            a.mov(other, target.wrapping_sub(valid).wrapping_mul(8))?;
            return a.bts(qword_ptr(base), other);
        }
        _ => {
            a.mov(rsp, valid + 8)?;
            a.push(value)?;
            a.mov(rbp, target)?;
            return match rng.u8(..5) {
                0 => a.leave(),
                how => {
                    a.lea(rsp, ptr(rbp + if how < 3 { 8 } else { 0 }))?;
                    match how {
                        1 => a.push(value),
                        2 => a.call(CODE),
                        3 => a.pop(value),
                        _ => a.ret(),
                    }
                }
            };
        }
    };
    match rng.u8(..7) {
        0 => a.mov(value, operand),
        1 => a.mov(operand, value),
        2 => a.lock().xadd(operand, value),
        3 => a.vmovdqu(operand, ymm0),
        4 => a.shld(operand, value, cl),
        5 => a.fld(dword_ptr(operand)),
        _ => a.jmp(qword_ptr(operand)),
    }
}

#[test]
fn wild_accesses_in_every_form_fault_as_they_do_with_the_tlb() {
    let mut rng = super::seeded();
    let mut machines = [WindowUse::Always, WindowUse::Never].map(machine);
    for machine in &mut machines {
        machine.run_kernel(OTHER_ROOT, |a| a.mov(cr3, rax));
        assert_eq!(machine.user_write(FOREIGN, 0x5A), Ok(()));
    }
    assert!(machines[0].is_in_window(FOREIGN));
    for machine in &mut machines {
        machine.run_kernel(kernel_state().cr3, |a| a.mov(cr3, rax));
        assert_eq!(DATA.map(|it| machine.user_write(it, 0)), [Ok(()); 2]);
    }
    let (addend, mut hosts) = (machines[0].cpu.jit().window_addend(DATA[0]), host_addresses());
    hosts.retain(|host| !DATA.contains(&host.wrapping_sub(addend)));
    for case in 0..4000 {
        let host = hosts[rng.usize(..hosts.len())];
        // The last would reach the host's memory, if it were given the addend of the valid address.
        let targets = [
            FOREIGN,
            KERNEL_STACK,
            DATA[0] - 32,
            DATA[1] + PAGE_SIZE,
            host,
            host.wrapping_sub(addend),
        ];
        let upper_bits =
            if rng.u8(..4) == 0 { rng.u64(1..8) << [47, 59, 61][rng.usize(..3)] } else { 0 };
        let (target, valid) =
            (targets[rng.usize(..targets.len())] ^ upper_bits, DATA[rng.usize(..2)]);
        let seed = rng.u64(..);
        let [in_window, with_tlb] = machines.each_mut().map(|machine| {
            let trap =
                machine.run_user(|a| wild_access(a, &mut Rng::with_seed(seed), valid, target));
            (
                trap.vector,
                trap.error_code,
                trap.rip,
                trap.rsp,
                machine.cpu.state.cr2,
                machine.cpu.state.gpr,
            )
        });
        assert_eq!(in_window, with_tlb, "case {case}, at {target:#x}");
        // A bit's offset cannot reach every address, and what it reaches instead may be valid.
        assert!(
            matches!(in_window.0, 12..=14) || upper_bits >> 59 != 0,
            "case {case}: {in_window:x?}"
        );
    }
    assert!(DATA.iter().all(|&it| machines[0].is_in_window(it)));
    assert_eq!(machines[0].word(FRAMES + 2 * PAGE_SIZE), 0x5A);
}

#[test]
fn a_window_follows_the_page_tables_after_each_kind_of_flush() {
    const PAGES: u64 = 8;
    const AREA: u64 = 0x5500_0000_0000;
    const LARGE_PAGE: u64 = AREA + FRAMES;
    let (mut rng, mut machine) = (super::seeded(), machine(WindowUse::Always));
    let directory_entry = machine.entry(LARGE_PAGE, 1);
    let mut entries = [0; PAGES as usize + 1];
    let mut in_window = 0;
    for round in 0..3000 {
        let page = rng.u64(..=PAGES);
        let (is_large, entry) = (page == PAGES, &mut entries[page as usize]);
        let address = if is_large {
            LARGE_PAGE + rng.u64(..512) * PAGE_SIZE
        } else {
            AREA + page * PAGE_SIZE
        };
        if rng.u8(..3) == 0 {
            let flags =
                [PRESENT | USER, PRESENT | USER | WRITABLE, PRESENT | WRITABLE, 0][rng.usize(..4)];
            let (place, frame) = match is_large {
                true => (directory_entry, (FRAMES * rng.u64(1..3)) | LARGE),
                // Often next to its neighbour's, so that they are mapped together.
                false => {
                    (machine.entry(address, 0), FRAMES + (8 + page + rng.u64(..2)) * PAGE_SIZE)
                }
            };
            *entry = frame | flags | [0, ACCESSED, ACCESSED | DIRTY][rng.usize(..3)];
            match rng.u8(..3) {
                0 => {
                    machine.set_word(place, *entry);
                    machine.run_kernel(address, |a| a.invlpg(ptr(rax)));
                }
                how => {
                    (how == 1).then(|| machine.run_kernel(OTHER_ROOT, |a| a.mov(cr3, rax)));
                    machine.set_word(place, *entry);
                    machine.run_kernel(kernel_state().cr3, |a| a.mov(cr3, rax));
                }
            }
        }
        let physical = (*entry & !0xFFF) + if is_large { address - LARGE_PAGE } else { 0 } + 64;
        let allows = |flags| *entry & flags == flags;
        if rng.bool() {
            let expected = allows(PRESENT | USER).then(|| machine.word(physical));
            assert_eq!(machine.user_read(address + 64).ok(), expected, "round {round}");
        } else if machine.user_write(address + 64, round).is_ok() {
            assert!(
                allows(PRESENT | USER | WRITABLE) && machine.word(physical) == round,
                "round {round}"
            );
            let place = if is_large { directory_entry } else { machine.entry(address, 0) };
            assert_ne!(machine.word(place) & DIRTY, 0, "round {round}");
        } else {
            assert!(!allows(PRESENT | USER | WRITABLE), "round {round}");
        }
        in_window += usize::from(machine.is_in_window(address));
    }
    assert!(in_window > 500, "{in_window}");
}

#[test]
fn code_that_is_written_through_a_window_runs_as_written() {
    let mut machine = machine(WindowUse::Always);
    let trap = machine.run_user(|a| {
        a.mov(rbx, DATA[0])?;
        a.mov(rsp, DATA[1] + 8)?;
        a.xor(edx, edx)?;
        // mov eax, ...; ret
        a.mov(rax, 0xC300_0000_00B8_u64)?;
        a.mov(ptr(rbx), rax)?;
        super::repeat(a, 100, |a| {
            a.mov(ptr(rbx + 1), ebp)?;
            a.call(rbx)?;
            a.add(edx, eax)
        })
    });
    assert_eq!((trap.vector, machine.register(Gpr::Rdx)), (3, 5050));
    assert!(machine.is_in_window(DATA[1]));
}

#[test]
fn a_watchpoint_is_hit_in_a_page_that_a_window_has() {
    let mut machine = machine(WindowUse::Always);
    assert!(machine.user_write(DATA[0], 1).is_ok() && machine.is_in_window(DATA[0]));
    let bytes = DATA[0]..DATA[0] + 8;
    machine.cpu.set_watchpoints(&[Watchpoint { bytes, reads: false, writes: true, cr3: None }]);
    machine.enter(3, CODE);
    assert_eq!(machine.cpu.run(&mut machine.bus), crate::Exit::Stopped);
}

#[test]
fn an_address_space_gets_a_window_after_two_interrupts_and_much_work() {
    let has_window = |machine: &mut Machine| {
        assert_eq!(machine.user_write(DATA[0], 1), Ok(()));
        machine.is_in_window(DATA[0])
    };
    // The TLB cannot hold both this and `DATA[0]`.
    const SAME_SLOT: u64 = DATA[0] + (1 << 28);
    for (interrupts, rounds, other_page, gets_window) in [
        (1, 4_000_000, DATA[1], false),
        (2, 100_000, DATA[1], false),
        (2, 100_000, SAME_SLOT, true),
        (2, 4_000_000, DATA[1], true),
    ] {
        let mut machine = machine(WindowUse::WhereFaster);
        machine.map(SAME_SLOT, FRAMES + 3 * PAGE_SIZE, USER | WRITABLE);
        for _ in 0..interrupts {
            assert!(!has_window(&mut machine));
            machine.cpu.state.rflags.set_interrupt(true);
            machine.bus.signals.push_back((0, Signal::Interrupt(32)));
            assert_eq!(machine.run_user_again().vector, 32);
        }
        machine.run_user(|a| {
            a.mov(rbx, DATA[0])?;
            a.mov(rsi, other_page)?;
            repeat(a, rounds, |a| a.mov(ptr(rbx), rax).and_then(|()| a.mov(ptr(rsi), rax)))
        });
        assert_eq!(
            has_window(&mut machine),
            gets_window,
            "{interrupts}, {rounds}, {other_page:#x}"
        );
    }
}

/// The first fault in each huge page moves it, while the other vCPU counts in all of them.
#[test]
fn no_write_of_another_vcpu_is_lost_while_ram_is_shared() {
    const HUGE_PAGES: u64 = 32;
    const AREA: u64 = 1 << 32;
    let mut machine = Machine::with_ram((1 + HUGE_PAGES) * FRAMES);
    machine.cpu.use_windows(WindowUse::Always);
    machine.map(CODE, KERNEL_CODE - KERNEL, USER);
    for page in 0..HUGE_PAGES {
        machine.map(AREA + page * PAGE_SIZE, (1 + page) * FRAMES, USER | WRITABLE);
    }
    let each_page = |a: &mut Asm, body: fn(&mut Asm) -> Assembled| {
        a.mov(rbx, AREA)?;
        super::repeat(a, HUGE_PAGES as u32, |a| body(a).and_then(|()| a.add(rbx, PAGE_SIZE as i32)))
    };
    machine.load(KERNEL_CODE, |a| {
        each_page(a, |a| {
            // Wait until the other has counted here again.
            let mut again = a.create_label();
            a.mov(rax, ptr(rbx))?;
            a.set_label(&mut again)?;
            a.cmp(rax, ptr(rbx))?;
            a.je(again)
        })?;
        a.mov(byte_ptr(rbx - 1), 1)?;
        a.int3()
    });
    machine.load(KERNEL_DATA, |a| {
        let mut again = a.create_label();
        a.set_label(&mut again)?;
        a.inc(rdx)?;
        each_page(a, |a| a.inc(qword_ptr(rbx)))?;
        a.cmp(byte_ptr(rbx - 1), 0)?;
        a.je(again)?;
        a.hlt()
    });
    machine.enter(3, CODE);
    let (trap, second) = super::run_beside_second(&mut machine, KERNEL_DATA, Machine::run_to_trap);
    assert!(trap.vector == 3 && machine.ram.is_shared(HUGE_PAGES * FRAMES));
    let counts = Vec::from_iter((1..=HUGE_PAGES).map(|page| machine.word(page * FRAMES)));
    assert_eq!(counts, [second.state()[Gpr::Rdx]; HUGE_PAGES as usize]);
}

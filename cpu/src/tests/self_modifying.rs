//! Code that is changed by itself, by a device or by another vCPU.

use flow::{Branch, Kind};
use iced_x86::code_asm::*;
use x86::{Gpr, PAGE_SIZE};

use super::machine::*;
use super::{repeat, run_two};
use crate::jit::{BLOCK_TABLES, CODE_CAPACITY};

const FUNCTION: u64 = KERNEL_CODE + 0x1000;

fn returning(value: u32) -> Vec<u8> {
    assemble(64, 0, |a| a.mov(eax, value).and_then(|()| a.ret()))
}

fn call_again(machine: &mut Machine) -> u64 {
    machine.enter(0, KERNEL_CODE);
    machine.run_to_halt();
    machine.register(Gpr::Rax)
}

#[test]
fn a_store_changes_the_very_next_instruction() {
    let mut machine = Machine::with_kernel(|a| {
        repeat(a, 100, |a| {
            // mov [rip + 1], ebp: the immediate below.
            a.db(&[0x89, 0x2D, 1, 0, 0, 0])?;
            a.mov(eax, 0)?;
            a.add(ebx, eax)
        })
    });
    machine.run_to_halt();
    assert_eq!(machine.register(Gpr::Rbx), 5050);
}

#[test]
fn the_bus_is_told_of_the_batch_in_which_code_that_ran_was_overwritten() {
    let mut machine = Machine::with_kernel(|a| {
        a.call(FUNCTION)?;
        a.mov(dword_ptr(rdi), 7)
    });
    machine.write(FUNCTION, &returning(0));
    machine.bus.demand = branches(1 << 20);
    machine.cpu.report_code_pages(true, false);
    machine.cpu.state[Gpr::Rdi] = KERNEL_DATA;
    call_again(&mut machine);
    assert!(machine.bus.stale_batches.is_empty());

    // The second time, the store is no new code, so it is in one batch with the return.
    machine.cpu.state[Gpr::Rdi] = FUNCTION + 1;
    for _ in 0..2 {
        machine.bus = TestBus { demand: machine.bus.demand, ..TestBus::default() };
        call_again(&mut machine);
    }
    let returns = |it: &(Vec<Branch>, _)| it.0.iter().any(|it| it.kind() == Kind::Return);
    let with_return = machine.bus.batches.iter().position(returns).unwrap();
    assert_eq!(machine.bus.stale_batches.first(), Some(&with_return));
}

#[test]
fn code_changes_through_any_mapping_and_any_kind_of_store() {
    const ALIAS: u64 = 0x40_0000;
    let stores: [fn(&mut Asm) -> Assembled; 4] = [
        |a| a.mov(ptr(rdi), ebp),
        |a| a.mov(eax, ebp).and_then(|()| a.lock().xchg(ptr(rdi), eax)),
        |a| {
            a.mov(eax, ebp)?;
            a.mov(ecx, 1)?;
            a.rep().stosd()
        },
        |a| {
            a.mov(rsi, KERNEL_DATA)?;
            a.mov(ptr(rsi), ebp)?;
            a.mov(ecx, 4)?;
            a.rep().movsb()
        },
    ];
    for store in stores {
        let mut machine = Machine::with_kernel(|a| {
            repeat(a, 100, |a| {
                // Both mappings hold a write entry by the time that the page is translated.
                for (mapping, offset) in [(FUNCTION, 1), (ALIAS, 1), (FUNCTION, 0x800)] {
                    a.mov(rdi, mapping + offset)?;
                    store(a)?;
                }
                a.call(FUNCTION)?;
                a.add(ebx, eax)
            })
        });
        machine.map(ALIAS, FUNCTION - KERNEL, WRITABLE);
        machine.write(FUNCTION, &returning(0));
        machine.run_to_halt();
        assert_eq!(machine.register(Gpr::Rbx), 5050);
    }
}

#[test]
fn a_device_changes_either_half_of_an_instruction_that_crosses_pages() {
    let start = FUNCTION + PAGE_SIZE - 3;
    let mut machine = Machine::with_kernel(|a| a.call(start));
    machine.write(start, &returning(0x0101_0101));
    assert_eq!([call_again(&mut machine), call_again(&mut machine)], [0x0101_0101; 2]);
    machine.write(start + 4, &[2]);
    assert_eq!([call_again(&mut machine), call_again(&mut machine)], [0x0201_0101; 2]);
    machine.write(start + 1, &[3]);
    assert_eq!([call_again(&mut machine), call_again(&mut machine)], [0x0201_0103; 2]);
}

#[test]
fn one_page_of_code_runs_at_any_address_and_before_any_page() {
    let mut machine = Machine::with_kernel(|a| a.call(rbx));
    let code = assemble(64, 0, |a| {
        // lea rdx, [rip]
        a.db(&[0x48, 0x8D, 0x15, 0, 0, 0, 0])?;
        a.mov(eax, 0)
    });
    machine.write(FRAMES + PAGE_SIZE - 11, &code[..11]);
    for number in 1..=2 {
        let frame = FRAMES + 2 * number * PAGE_SIZE;
        machine.write(frame, &[number as u8, 0xC3]);
        machine.map(number << 24, FRAMES, 0);
        machine.map((number << 24) + PAGE_SIZE, frame, 0);
    }
    for number in [1, 1, 2, 2, 1] {
        machine.cpu.state[Gpr::Rbx] = (number << 24) + PAGE_SIZE - 11;
        assert_eq!(call_again(&mut machine), number << 24);
        assert_eq!(machine.register(Gpr::Rdx), (number << 24) + PAGE_SIZE - 4);
    }
}

#[test]
fn code_in_more_pages_than_the_cache_has_tables_still_runs() {
    const START: u64 = 1 << 30;
    let pages = BLOCK_TABLES as u64 + 100;
    let mut machine = Machine::with_ram(FRAMES + pages * PAGE_SIZE);
    machine.load(KERNEL_CODE, |a| {
        repeat(a, pages as u32, |a| {
            a.lea(eax, ptr(rbp - 1))?;
            a.shl(rax, 12)?;
            a.add(rax, START as i32)?;
            a.call(rax)?;
            a.add(rbx, rax)
        })?;
        a.hlt()
    });
    for page in 0..pages {
        machine.map(START + page * PAGE_SIZE, FRAMES + page * PAGE_SIZE, 0);
        machine.write(FRAMES + page * PAGE_SIZE, &returning(page as u32));
    }
    machine.run_to_halt();
    assert_eq!(machine.register(Gpr::Rbx), pages * (pages - 1) / 2);
}

#[test]
#[ignore = "translates most of a gigabyte: make test-all"]
fn more_code_than_the_cache_has_space_for_still_runs_round_after_round() {
    const START: u64 = 1 << 30;
    const ROUNDS: u32 = 3;
    // add rbx, [rsi]; xchg rsi, rdi. Each needs a TLB check of its own, which takes over 40 bytes.
    let page = [0x48, 0x03, 0x1E, 0x48, 0x87, 0xFE, 0x66, 0x90].repeat(PAGE_SIZE as usize / 8);
    let pages = CODE_CAPACITY as u64 / 40 / (PAGE_SIZE / 8);
    let mut machine = Machine::with_ram(FRAMES + (pages + 1) * PAGE_SIZE);
    machine.bus.polls_left = 1 << 20;
    machine.load(KERNEL_CODE, |a| {
        a.push(1)?;
        a.mov(rsi, rsp)?;
        a.mov(rdi, rsp)?;
        a.mov(eax, START as u32)?;
        repeat(a, ROUNDS, |a| a.call(rax))?;
        a.hlt()
    });
    for index in 0..=pages {
        machine.map(START + index * PAGE_SIZE, FRAMES + index * PAGE_SIZE, 0);
        machine.write(FRAMES + index * PAGE_SIZE, if index < pages { &page } else { &[0xC3] });
    }
    machine.run_to_halt();
    assert_eq!(machine.register(Gpr::Rbx), u64::from(ROUNDS) * pages * (PAGE_SIZE / 8));
}

#[test]
fn code_that_is_rewritten_again_and_again_does_not_fill_the_cache() {
    const ROUNDS: u32 = 25_000;
    let mut machine = Machine::with_kernel(|a| {
        a.push(1)?;
        a.mov(rsi, rsp)?;
        a.mov(rdi, rsp)?;
        a.mov(rcx, FUNCTION)?;
        repeat(a, ROUNDS, |a| a.mov(dword_ptr(rcx + 1), ebp).and_then(|()| a.call(rcx)))?;
        a.hlt()
    });
    machine.bus.polls_left = 1 << 24;
    // Each version is over 2 KiB of code, so that all would take three sixteenths of the cache.
    machine.load(FUNCTION, |a| {
        a.mov(eax, 0)?;
        (0..60).try_for_each(|_| a.add(rbx, ptr(rsi)).and_then(|()| a.xchg(rsi, rdi)))?;
        a.ret()
    });
    machine.run_to_halt();
    assert_eq!(machine.register(Gpr::Rbx), 60 * u64::from(ROUNDS));
    assert!(machine.cpu.jit().code_bytes_in_use() <= CODE_CAPACITY / 16);
}

#[test]
fn one_vcpu_runs_what_another_has_just_written() {
    const ROUNDS: u32 = 300;
    const RUNNER: u64 = KERNEL_CODE + 0x2000;
    let wait_for = |a: &mut Asm, offset: i32| {
        let mut again = a.create_label();
        a.set_label(&mut again)?;
        a.cmp(ptr(rsi + offset), ebp)?;
        a.jne(again)
    };
    let mut machine = Machine::with_kernel(|a| {
        a.mov(rsi, KERNEL_DATA)?;
        a.mov(rdi, FUNCTION + 1)?;
        repeat(a, ROUNDS, |a| {
            // The first store drops the page's translations, so the second makes a write entry.
            a.mov(dword_ptr(rdi), 0)?;
            a.mov(ptr(rdi), ebp)?;
            a.mov(ptr(rsi), ebp)?;
            wait_for(a, 64)
        })
    });
    machine.load(RUNNER, |a| {
        repeat(a, ROUNDS, |a| {
            a.mov(rsi, KERNEL_DATA)?;
            wait_for(a, 0)?;
            a.cpuid()?;
            a.call(FUNCTION)?;
            a.add(edi, eax)?;
            a.mov(ptr(rsi + 64), ebp)
        })?;
        a.hlt()
    });
    machine.write(FUNCTION, &returning(0));
    assert_eq!(run_two(&mut machine, RUNNER).state[Gpr::Rdi], u64::from(ROUNDS * (ROUNDS + 1) / 2));
}

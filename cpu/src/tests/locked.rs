//! Locked instructions on two vCPUs at once.

use iced_x86::code_asm::*;
use x86::{Gpr, PAGE_SIZE};

use super::machine::*;
use super::{repeat, run_two};

const ROUNDS: u32 = 5000;
const SECOND: u64 = KERNEL_CODE + PAGE_SIZE;
/// The start of the second of two pages whose frames lie apart.
const EDGE: u64 = 0x40_0000 + PAGE_SIZE;
const LOW_FRAME: u64 = FRAMES + 8 * PAGE_SIZE;
const HIGH_FRAME: u64 = FRAMES;

type Code = fn(&mut Asm) -> Assembled;

/// Runs `first` and `second` again and again, each on a vCPU, with RSI one byte before `EDGE`. The
/// first does so `ROUNDS` times, and the second until then. Gives the eight bytes at RSI, and both RDIs.
fn race(first: Code, second: Code) -> (u64, [u64; 2]) {
    let mut machine = Machine::with_kernel(|a| {
        let mut wait = a.create_label();
        a.mov(rsi, EDGE - 1)?;
        a.mov(r8, KERNEL_DATA)?;
        a.set_label(&mut wait)?;
        a.cmp(dword_ptr(r8), 0)?;
        a.je(wait)?;
        repeat(a, ROUNDS, first)?;
        a.mov(dword_ptr(r8), 0)
    });
    machine.load(SECOND, |a| {
        let mut again = a.create_label();
        a.mov(rsi, EDGE - 1)?;
        a.mov(r8, KERNEL_DATA)?;
        a.mov(dword_ptr(r8), 1)?;
        a.set_label(&mut again)?;
        second(a)?;
        a.cmp(dword_ptr(r8), 0)?;
        a.jne(again)?;
        a.hlt()
    });
    machine.map(EDGE - PAGE_SIZE, LOW_FRAME, WRITABLE);
    machine.map(EDGE, HIGH_FRAME, WRITABLE);
    let other = run_two(&mut machine, SECOND);
    let value = machine.word(HIGH_FRAME) << 8 | machine.word(LOW_FRAME + PAGE_SIZE - 8) >> 56;
    (value, [machine.register(Gpr::Rdi), other.state[Gpr::Rdi]])
}

/// Each adds to the operand what it adds to RDI.
const ADDERS: [Code; 7] = [
    |a| a.lock().inc(qword_ptr(rsi)).and_then(|()| a.inc(rdi)),
    |a| a.lock().sub(dword_ptr(rsi), -1).and_then(|()| a.inc(rdi)),
    |a| a.stc().and_then(|()| a.lock().adc(qword_ptr(rsi), 0)).and_then(|()| a.inc(rdi)),
    |a| a.mov(eax, 1).and_then(|()| a.lock().xadd(ptr(rsi), eax)).and_then(|()| a.inc(rdi)),
    |a| {
        a.mov(rax, ptr(rsi))?;
        a.lea(rbx, rax + 1)?;
        a.lock().cmpxchg(ptr(rsi), rbx)?;
        count_success(a)
    },
    |a| {
        a.mov(eax, ptr(rsi))?;
        a.lea(ebx, rax + 1)?;
        a.mov(edx, 0)?;
        a.mov(ecx, 0)?;
        a.lock().cmpxchg8b(qword_ptr(rsi))?;
        count_success(a)
    },
    |a| {
        a.mov(eax, 1)?;
        a.xchg(ptr(rsi), rax)?;
        a.sub(rdi, rax)?;
        a.inc(rdi)
    },
];

fn count_success(a: &mut Asm) -> Assembled {
    a.sete(al)?;
    a.movzx(eax, al)?;
    a.add(rdi, rax)
}

#[test]
fn no_locked_access_across_two_pages_is_lost() {
    for (index, adder) in ADDERS.into_iter().enumerate() {
        let (value, [first, second]) = race(adder, ADDERS[0]);
        assert_eq!(value, first.wrapping_add(second), "adder {index}");
    }
}

#[test]
fn a_locked_access_across_two_pages_loses_no_plain_store() {
    // Each leaves the second byte as it was.
    let updates: [Code; 4] = [
        |a| a.lock().xor(word_ptr(rsi), 1),
        |a| a.lock().or(dword_ptr(rsi), 1),
        |a| a.lock().and(qword_ptr(rsi), -2),
        |a| a.mov(eax, 3).and_then(|()| a.lock().btc(dword_ptr(rsi), eax)),
    ];
    for (index, update) in updates.into_iter().enumerate() {
        let (_, [_, lost]) = race(update, |a| {
            a.cmp(ptr(rsi + 1), bl)?;
            a.setne(al)?;
            a.add(edi, eax)?;
            a.inc(bl)?;
            a.mov(ptr(rsi + 1), bl)
        });
        assert_eq!(lost, 0, "update {index}");
    }
}

#[test]
fn a_vcpu_that_spins_on_a_lock_across_two_pages_lets_its_owner_run() {
    let take_and_count: Code = |a| {
        let mut spin = a.create_label();
        a.nop()?;
        a.set_label(&mut spin)?;
        a.lock().bts(word_ptr(rsi), 0)?;
        a.jc(spin)?;
        a.inc(dword_ptr(rsi + 2))?;
        a.inc(rdi)?;
        a.mov(byte_ptr(rsi), 0)
    };
    let (value, [first, second]) = race(take_and_count, take_and_count);
    assert_eq!(value >> 16, first + second);
}

#[test]
fn locked_instructions_are_atomic_between_vcpus() {
    let mut machine = Machine::with_kernel(|a| {
        a.mov(rsi, KERNEL_DATA)?;
        repeat(a, 3_000_000, |a| a.lock().inc(qword_ptr(rsi)))
    });
    run_two(&mut machine, KERNEL_CODE);
    assert_eq!(machine.word(KERNEL_DATA), 6_000_000);
}

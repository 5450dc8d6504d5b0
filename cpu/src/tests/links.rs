//! Calls, jumps and returns between pages, which skip the search for their block once they have run.

use iced_x86::code_asm::*;
use x86::{Gpr, PAGE_SIZE};

use super::machine::*;
use super::{repeat, seeded};

const START: u64 = 0x40_0000;
const PAGES: u64 = 8;

fn page(number: u64) -> u64 {
    START + number * PAGE_SIZE
}

/// Mixes its constant into RAX, before and after its branch to a later page.
#[derive(Clone, Copy)]
struct Function {
    frame: u64,
    constant: u32,
    branch: PageBranch,
    target: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum PageBranch {
    None,
    Call,
    IndirectCall,
    Jump,
    ConditionalJump,
}

impl Function {
    fn random(rng: &mut fastrand::Rng, number: u64, frame: u64) -> Self {
        use PageBranch::*;
        let target = number + rng.u64(1..=2);
        let branch = rng.choice([Call, Call, IndirectCall, Jump, ConditionalJump]);
        let branch = branch.filter(|_| target < PAGES).unwrap_or(None);
        Self { frame, constant: rng.u32(..1 << 31), branch, target }
    }

    fn write(self, machine: &mut Machine, number: u64) {
        let mix = |a: &mut Asm| a.lea(rax, ptr(rax + rax * 2 + self.constant));
        let target = page(self.target);
        let code = assemble(64, page(number), |a| {
            mix(a)?;
            match self.branch {
                PageBranch::None => {}
                PageBranch::Call => a.call(target)?,
                PageBranch::IndirectCall => a.mov(rdx, target).and_then(|()| a.call(rdx))?,
                PageBranch::Jump => a.jmp(target)?,
                PageBranch::ConditionalJump => a.cmp(eax, eax).and_then(|()| a.je(target))?,
            }
            mix(a)?;
            a.ret()
        });
        machine.write(self.frame, &code);
        machine.map(page(number), self.frame, 0);
    }

    fn result(self, all: &[Self], input: u64) -> u64 {
        let mix = |value: u64| value.wrapping_mul(3).wrapping_add(self.constant.into());
        let rest = || all[self.target as usize].result(all, mix(input));
        match self.branch {
            PageBranch::None => mix(mix(input)),
            PageBranch::Call | PageBranch::IndirectCall => mix(rest()),
            PageBranch::Jump | PageBranch::ConditionalJump => rest(),
        }
    }
}

#[test]
fn branches_follow_pages_that_are_rewritten_remapped_and_evicted() {
    // A branch is linked in the second round, and takes the link in the third.
    const ROUNDS: u32 = 3;
    let mut rng = seeded();
    let mut machine = Machine::with_kernel(|a| {
        a.mov(rbx, START)?;
        repeat(a, ROUNDS, |a| a.call(rbx))
    });
    // Each function has two frames to choose from.
    let frame = |number: u64| FRAMES + 2 * number * PAGE_SIZE;
    let mut random = |number, frame| Function::random(&mut rng, number, frame);
    let mut mapped = Vec::from_iter((0..PAGES).map(|it| random(it, frame(it))));
    let mut spare = Vec::from_iter((0..PAGES).map(|it| random(it, frame(it) + PAGE_SIZE)));
    for number in 0..PAGES {
        spare[number as usize].write(&mut machine, number);
        mapped[number as usize].write(&mut machine, number);
    }
    for step in 0..2000 {
        let number = rng.u64(..PAGES);
        let function = &mut mapped[number as usize];
        match rng.u8(..8) {
            0 => machine.cpu.jit().reopen_segment(rng.usize(..4)),
            1..4 => {
                std::mem::swap(function, &mut spare[number as usize]);
                machine.map(page(number), function.frame, 0);
                machine.cpu.jit().flush_tlb_page(page(number));
            }
            _ => {
                *function = Function::random(&mut rng, number, function.frame);
                function.write(&mut machine, number);
            }
        }
        machine.cpu.state[Gpr::Rax] = 0;
        machine.enter(0, KERNEL_CODE);
        machine.run_to_halt();
        let expected = (0..ROUNDS).fold(0, |value, _| mapped[0].result(&mapped, value));
        assert_eq!(machine.register(Gpr::Rax), expected, "step {step}");
    }
}

#[test]
fn a_return_finds_the_code_that_its_function_has_written_there() {
    let mut machine = Machine::with_kernel(|a| {
        repeat(a, 100, |a| {
            a.call(KERNEL_CODE + PAGE_SIZE)?;
            a.mov(eax, 0)?;
            a.add(ebx, eax)
        })
    });
    // Every fourth call changes the immediate, so the caller is linked and warm in between.
    machine.load(KERNEL_CODE + PAGE_SIZE, |a| {
        let mut done = a.create_label();
        a.test(ebp, 3)?;
        a.jnz(done)?;
        a.mov(rdi, ptr(rsp))?;
        a.mov(ptr(rdi + 1), ebp)?;
        a.set_label(&mut done)?;
        a.ret()
    });
    machine.run_to_halt();
    assert_eq!(
        machine.register(Gpr::Rbx),
        (1..=100).map(|it: u64| it.next_multiple_of(4)).sum::<u64>()
    );
}

#[test]
fn a_return_goes_where_the_stack_says_and_not_to_its_call() {
    let mut machine = Machine::with_kernel(|a| {
        repeat(a, 100, |a| {
            a.call(KERNEL_CODE + PAGE_SIZE)?;
            a.inc(ebx)?;
            a.inc(edx)
        })
    });
    // Every other call skips the first INC.
    machine.load(KERNEL_CODE + PAGE_SIZE, |a| {
        a.lea(eax, ptr(rbp + rbp))?;
        a.and(eax, 2)?;
        a.add(ptr(rsp), rax)?;
        a.ret()
    });
    machine.cpu.state[Gpr::Rdx] = 0;
    machine.run_to_halt();
    assert_eq!([Gpr::Rbx, Gpr::Rdx].map(|it| machine.register(it)), [50, 100]);
}

#[test]
fn a_return_finds_its_block_after_the_code_of_its_call_was_evicted() {
    let mut machine = Machine::with_kernel(|a| {
        repeat(a, 4, |a| a.call(KERNEL_CODE + PAGE_SIZE).and_then(|()| a.add(ebx, ebp)))
    });
    // It halts in each call, and then runs code enough to overwrite that of the caller.
    machine.load(KERNEL_CODE + PAGE_SIZE, |a| {
        a.hlt()?;
        (0..40).try_for_each(|_| a.mov(rax, ptr(rsp)).and_then(|()| a.add(esi, 1)))?;
        a.ret()
    });
    for _ in 0..=4 {
        machine.run_to_halt();
        machine.cpu.jit().reopen_segment(0);
        machine.enter(0, machine.cpu.state.rip);
    }
    assert_eq!([Gpr::Rbx, Gpr::Rsi].map(|it| machine.register(it)), [10, 160]);
}

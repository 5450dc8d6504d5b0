//! The JIT refuses each use that would let guest code out of guest RAM.

use flow::Branch;
use iced_x86::code_asm::*;
use iced_x86::{Decoder, DecoderOptions};
use vm_memory::GuestAddress;
use x86::{Gpr, VcpuState};

use super::*;
use crate::fpu::Fpu;
use crate::tests::machine::{Asm, Assembled, assemble, kernel_state};

const NOT_RAM: u64 = 2 * PAGE_SIZE;

fn mapping(frame: u64) -> Mapping {
    let (writable, executable, dirty, user, global, large) =
        (true, true, true, false, false, false);
    Mapping { frame, writable, user, executable, dirty, global, large }
}

fn with_jit(test: impl FnOnce(&mut Jit<'_>, &mut VcpuState, &mut Fpu)) {
    let ram = Ram::new(&[(GuestAddress(0), NOT_RAM as usize)]).unwrap();
    let mut state = VcpuState { rip: 0, ..kernel_state() };
    test(&mut JitState::new(&ram).unwrap().jit(), &mut state, &mut Fpu::new());
}

/// Calls `test` once a block that stores RAX at RBX has missed the TLB.
fn after_tlb_miss(test: impl FnOnce(&mut Jit<'_>, &mut VcpuState, &mut Fpu)) {
    with_jit(|jit, state, fpu| {
        let table = jit.insert_code(Privilege::Kernel, 0, &mapping(0));
        let code = assemble(64, 0, |a| a.mov(ptr(rbx), rax).and_then(|()| a.hlt()));
        jit.decode(table, &code, Position::start(0), Variant::Normal);
        jit.install();
        jit.reset_log(1);
        (state[Gpr::Rax], state[Gpr::Rbx]) = (7, 0x5000);
        let BlockExit::Site(site) = jit.run(table, state, fpu, false) else { panic!() };
        assert_eq!(jit.missed_address(&jit.site(site)), 0x5000);
        test(jit, state, fpu);
    });
}

fn resume_with(len: usize, jit: &mut Jit<'_>, state: &mut VcpuState, fpu: &mut Fpu) {
    jit.resume(Resume::Ram(jit.ram().slice(PAGE_SIZE, len).unwrap()), state, fpu);
}

fn instruction(write: fn(&mut Asm) -> Assembled) -> Instruction {
    Decoder::new(64, &assemble(64, 0, write), DecoderOptions::NONE).decode()
}

#[test]
fn the_tlb_gives_only_bytes_of_one_page_of_ram() {
    with_jit(|jit, _, _| {
        jit.insert_data(Privilege::Kernel, 0x5000, 1, &mapping(NOT_RAM), true);
        assert!(jit.lookup_data(Privilege::Kernel, 0x5000, 1, false).is_none());
        jit.insert_data(Privilege::Kernel, 0x5000, 1, &mapping(PAGE_SIZE), true);
        assert_eq!(jit.lookup_data(Privilege::Kernel, 0x5FFE, 8, true).unwrap().len(), 2);
    });
}

#[test]
#[should_panic(expected = "crosses a page")]
fn a_misaligned_frame_is_refused() {
    with_jit(|jit, _, _| _ = jit.insert_data(Privilege::Kernel, 0, 1, &mapping(NOT_RAM - 8), true));
}

#[test]
fn a_block_resumes_with_the_registers_that_it_checked() {
    after_tlb_miss(|jit, state, fpu| {
        state[Gpr::Rbx] = 1 << 40;
        resume_with(8, jit, state, fpu);
        let mut stored = [0; 8];
        jit.ram().read_page(PAGE_SIZE, &mut stored);
        assert_eq!((u64::from_le_bytes(stored), state[Gpr::Rbx]), (7, 0x5000));
    });
}

#[test]
#[should_panic(expected = "asked for something else")]
fn a_block_does_not_resume_with_too_few_bytes() {
    after_tlb_miss(|jit, state, fpu| resume_with(7, jit, state, fpu));
}

#[test]
#[should_panic(expected = "asked for something else")]
fn a_block_does_not_resume_past_a_check_without_bytes() {
    after_tlb_miss(|jit, state, fpu| _ = jit.resume(Resume::Fpu(Xfeatures::NONE), state, fpu));
}

#[test]
#[should_panic(expected = "a block that can resume")]
fn an_evicted_block_does_not_resume() {
    after_tlb_miss(|jit, state, fpu| {
        jit.drop_everything();
        resume_with(8, jit, state, fpu);
    });
}

#[test]
#[should_panic(expected = "a block that can resume")]
fn a_block_does_not_resume_after_other_code_has_run() {
    after_tlb_miss(|jit, state, fpu| {
        jit.run_stub(&instruction(|a| a.inc(rbx)), StubOperand::None, state, fpu).unwrap();
        resume_with(8, jit, state, fpu);
    });
}

#[test]
#[should_panic(expected = "room in the log")]
fn a_block_does_not_resume_with_a_full_log() {
    after_tlb_miss(|jit, state, fpu| {
        jit.log(Branch::default());
        resume_with(8, jit, state, fpu);
    });
}

#[test]
#[should_panic(expected = "a block has been decoded")]
fn a_block_without_instructions_is_refused() {
    with_jit(|jit, _, _| {
        let table = jit.insert_code(Privilege::Kernel, 0, &mapping(0));
        jit.decode(table, &[0x48], Position::start(0), Variant::Normal);
        jit.install();
    });
}

#[test]
#[should_panic(expected = "not on the allowlist")]
fn a_stub_runs_only_allowed_instructions() {
    with_jit(|jit, state, fpu| {
        _ = jit.run_stub(&instruction(|a| a.syscall()), StubOperand::None, state, fpu);
    });
}

#[test]
#[should_panic(expected = "the operand is too short")]
fn a_stub_does_not_run_on_too_few_bytes() {
    with_jit(|jit, state, fpu| {
        let operand = StubOperand::Ram(jit.ram().slice(NOT_RAM - 4, 4).unwrap());
        _ = jit.run_stub(&instruction(|a| a.inc(qword_ptr(rax))), operand, state, fpu);
    });
}

#[test]
fn reserved_bits_of_mxcsr_do_not_reach_the_host() {
    with_jit(|jit, state, fpu| {
        fpu.fxsave.mxcsr = u32::MAX;
        let clear = instruction(|a| a.pxor(xmm0, xmm0));
        assert_eq!(jit.run_stub(&clear, StubOperand::None, state, fpu), Ok(()));
    });
}

//! Describes each block that QEMU translates, and attaches the callbacks to it.

use iced_x86::{Decoder, DecoderOptions, FlowControl, Mnemonic};
use x86::{CodeSize, MAX_INSTRUCTION_LENGTH, PAGE_SIZE};

use crate::api::{Field, Insn, Register, Registers, Tb, VcpuCallback};
use crate::block::{Block, Ending, Instruction, Mode, Opcode};

/// The base of CS and the address of the first instruction after a reset.
const RESET_VECTOR: (u64, u64) = (0xFFFF_0000, 0xFFFF_FFF0);

/// What translated code calls.
pub struct Hooks {
    /// At the reset vector.
    pub reset: VcpuCallback,
    /// At the start of a block, while the vCPU wants that. It takes a [`Block`].
    pub block: VcpuCallback,
    /// Instead of that, for a simple block.
    pub simple_block: VcpuCallback,
    /// Instead of that, for a plain one that does not mark its last instruction.
    pub ordinary_block: VcpuCallback,
    /// Before an instruction with an [`Opcode`]. It takes an [`Instruction`].
    pub before: VcpuCallback,
    /// After one, unless the block ends there.
    pub after: VcpuCallback,
}

/// `registers` are those with which the block is about to run.
pub fn instrument(tb: &Tb, registers: &mut Registers, hooks: &Hooks) {
    let (Some(first), Some(last)) = (tb.instructions().next(), tb.instructions().next_back())
    else {
        return;
    };
    let (start, (cpl, mut code_size)) = (first.address(), registers.mode());
    if code_size != CodeSize::Bits64 {
        let code_base = (start.wrapping_sub(registers.get(Register::Rip)) as u32).into();
        tb.store(Field::CodeBase, code_base);
        if (code_base, start) == RESET_VECTOR {
            first.call(hooks.reset, 0);
        }
        if !tb.instructions().all(|it| is_32_bit(&it)) {
            code_size = CodeSize::Bits16;
        }
    }
    let (mode, mut buffer) = (Mode::of((cpl, code_size)), Default::default());
    let size = last.address().wrapping_sub(start) + last.len() as u64;
    let block = describe(size, tb.instructions().len(), mode, last.bytes(&mut buffer));
    let hook = match block.is_simple() {
        true if block.is_plain() && !block.marks_last() => hooks.ordinary_block,
        true => hooks.simple_block,
        false => hooks.block,
    };
    tb.call_if(Field::WantsBlocks, hook, block.into());
    if block.marks_last() {
        last.store(Field::LastLength, last.len() as u64);
    }

    let mut follows_hook = false;
    for insn in tb.instructions() {
        if follows_hook {
            insn.call(hooks.after, 0);
        }
        let opcode = opcode(insn.bytes(&mut buffer), code_size);
        if let Some(opcode) = opcode {
            let place = Instruction::new().with_offset(insn.address() % PAGE_SIZE);
            let instruction = place.with_length(insn.len() as u64).with_mode(mode);
            insn.call(hooks.before, instruction.with_opcode(opcode).into());
        }
        follows_hook = opcode.is_some();
    }
}

/// Whether it could be 32-bit code. With its immediate or its address, 16-bit code has other lengths.
fn is_32_bit(insn: &Insn<'_>) -> bool {
    let mut buffer = [0; MAX_INSTRUCTION_LENGTH];
    let bytes = insn.bytes(&mut buffer);
    let fits = |size| {
        let decoded = decode(bytes, size);
        !decoded.is_invalid() && decoded.len() == bytes.len()
    };
    fits(CodeSize::Bits32) || !fits(CodeSize::Bits16)
}

fn decode(bytes: &[u8], size: CodeSize) -> iced_x86::Instruction {
    // QEMU lets a prefix shorten a near branch, as AMD's processors do.
    Decoder::new(size as u32, bytes, DecoderOptions::AMD).decode()
}

/// This sees every instruction that QEMU translates, for which a decoder would be too slow.
fn opcode(bytes: &[u8], size: CodeSize) -> Option<Opcode> {
    let is_prefix = |byte: &&u8| match byte {
        0x26 | 0x2E | 0x36 | 0x3E | 0x64..=0x67 | 0xF2 | 0xF3 => true,
        0x40..=0x4F => size == CodeSize::Bits64,
        _ => false,
    };
    match bytes[bytes.iter().take_while(is_prefix).count()..] {
        [0x0F, 0xA2] => Some(Opcode::Cpuid),
        [0x0F, 0x32] => Some(Opcode::Rdmsr),
        [0x0F, 0x30] => Some(Opcode::Wrmsr),
        [0x0F, 0x33] => Some(Opcode::Rdpmc),
        [0x0F, 0x31] | [0x0F, 0x01, 0xF9] => Some(Opcode::Rdtsc),
        [0xF4] => Some(Opcode::Hlt),
        _ => None,
    }
}

/// A block of `size` bytes, whose `last` instruction has these bytes.
pub fn describe(size: u64, instructions: usize, mode: Mode, last: &[u8]) -> Block {
    let last = decode(last, mode.code_size());
    let displacement = last.near_branch_target().wrapping_sub(last.next_ip());
    let ending = ending(&last, displacement);
    let has_displacement = ending.is_direct() && ending != Ending::FallThrough;
    Block::new()
        .with_mode(mode)
        .with_size(size)
        .with_instructions(instructions as u16)
        .with_ending(ending)
        .with_branch(if has_displacement { displacement } else { 0 })
}

fn ending(last: &iced_x86::Instruction, displacement: u64) -> Ending {
    match last.flow_control() {
        FlowControl::Next if last.op0_register() == iced_x86::Register::CR3 => Ending::MovToCr3,
        // QEMU has no transactions.
        FlowControl::Next | FlowControl::Exception | FlowControl::XbeginXabortXend => {
            Ending::FallThrough
        }
        FlowControl::Interrupt if last.mnemonic() == Mnemonic::Into => Ending::FallThrough,
        FlowControl::Interrupt => Ending::Int,
        FlowControl::ConditionalBranch => Ending::Conditional,
        _ if last.is_jmp_short_or_near() => Ending::Jump,
        _ if last.is_call_near() && displacement == 0 => Ending::Jump,
        _ if last.is_call_near() => Ending::Call,
        _ if last.is_jmp_near_indirect() => Ending::IndirectJump,
        _ if last.is_call_near_indirect() => Ending::IndirectCall,
        _ => match last.mnemonic() {
            Mnemonic::Ret => Ending::Return,
            Mnemonic::Call | Mnemonic::Retf => Ending::FarCallOrReturn,
            Mnemonic::Rsm => Ending::Rsm,
            _ => Ending::FarJump,
        },
    }
}

//! Makes cases from sampled instructions: alone with any operands, or in programs that run on.

use fastrand::Rng;
use iced_x86::code_asm::{get_gpr64, qword_ptr, rcx};
use iced_x86::{
    Decoder, DecoderOptions, Encoder, FlowControl, InstructionInfoFactory, Mnemonic, OpKind,
    Register,
};
use x86::{Gpr, PAGE_SIZE, Rflags};
use zerocopy::{IntoBytes, transmute};

use super::case::*;
use crate::fpu::Fpu;
use crate::jit::allowlist::{bit_offset, memory_operand};
use crate::jit::writes;
use crate::tests::machine::assemble;

/// Mostly well inside the writable pages, but often at the edge of a page.
fn pointer(rng: &mut Rng) -> u64 {
    let anywhere = DATA + rng.u64(..WRITABLE_SIZE as u64);
    match rng.u8(..8) {
        0..=3 => anywhere & !63,
        4 => anywhere,
        5 => DATA + rng.u64(0..=4) * PAGE_SIZE + 16 * rng.u64(..3) - 16,
        _ => DATA + rng.u64(0..=4) * PAGE_SIZE - rng.u64(..12),
    }
}

fn value(rng: &mut Rng) -> u64 {
    match rng.u8(..10) {
        0 => 0,
        1 => rng.u64(..70),
        2 => rng.u64(..70).wrapping_neg(),
        3 => (1u64 << rng.u32(..64)).wrapping_sub(rng.u64(..2)),
        4 => (rng.i32(..) as f64 / 1024.0).to_bits(),
        5 => {
            u64::from((rng.i16(..) as f32).to_bits()) << 32
                | u64::from(rng.f32_inclusive().to_bits())
        }
        _ => rng.u64(..),
    }
}

fn fill(rng: &mut Rng, bytes: &mut [u8]) {
    bytes.as_chunks_mut().0.iter_mut().for_each(|word| *word = value(rng).to_le_bytes());
}

fn random_fpu(rng: &mut Rng, unmasked: bool) -> Fpu {
    let mut fpu = Fpu::new();
    fill(rng, fpu.ymm.as_mut_bytes());
    let fxsave = &mut fpu.fxsave;
    for register in &mut fxsave.registers {
        let exponent = if rng.u8(..8) == 0 { rng.u16(..) } else { 0x3FF0 + rng.u16(..32) };
        *register = (u128::from(exponent) << 64 | u128::from(value(rng) | 1 << 63)).to_le_bytes();
    }
    fxsave.tags = if rng.bool() { 0xFF } else { rng.u16(..0x100) };
    fxsave.status = rng.u16(..) & if unmasked && rng.bool() { 0x7F3F } else { 0x7F00 };
    fxsave.control = Fpu::valid_control(rng.u16(..) | 0x200 | if unmasked { 0 } else { 0x3F });
    fxsave.mxcsr = rng.u32(..) & Fpu::MXCSR_MASK | if unmasked { 0 } else { 0x1F80 };
    fpu.update_error_summary();
    fpu
}

fn random_state(rng: &mut Rng, code_size: usize) -> State {
    let mut data = vec![0; DATA_SIZE];
    fill(rng, &mut data);
    // Every fourth case meets the end of the first code page.
    let offset = if rng.u8(..4) == 0 {
        PAGE_SIZE - rng.u64(..=code_size as u64)
    } else {
        rng.u64(256..1024)
    };
    let unmasked = rng.u8(..8) == 0;
    State {
        gpr: std::array::from_fn(|_| value(rng)),
        rip: CODE + offset,
        rflags: Rflags::new()
            .with_interrupt(true)
            .with_direction(rng.u8(..4) == 0)
            .merge(rng.u64(..), Rflags::STATUS),
        fs_base: 64 * rng.u64(..4),
        gs_base: 64 * rng.u64(..4),
        fpu: random_fpu(rng, unmasked),
        data,
    }
}

/// One instruction, whose memory operands are mostly aimed at the data pages.
pub fn alone(rng: &mut Rng, bitness: u32, encoding: &[u8]) -> Case {
    let target = pointer(rng);
    aimed_at(rng, bitness, encoding, target)
}

/// One instruction, whose explicit memory operand is mostly at `target`.
pub fn aimed_at(rng: &mut Rng, bitness: u32, encoding: &[u8], mut target: u64) -> Case {
    let (mut code, mut start) = (encoding.to_vec(), random_state(rng, encoding.len()));
    let mut decoder = Decoder::with_ip(bitness, encoding, start.rip, DecoderOptions::NONE);
    let instruction = decoder.decode();
    let constants = decoder.get_constant_offsets(&instruction);
    let mut patch =
        |offset: usize, value: u64| code[offset..][..4].copy_from_slice(&value.to_le_bytes()[..4]);
    let flow = instruction.flow_control();
    let elsewhere = CODE + PAGE_SIZE * rng.u64(..2) + rng.u64(2048..2100);

    let gpr = &mut start.gpr;
    gpr[Gpr::Rsp as usize] = pointer(rng);
    let implicit = |kind| (OpKind::MemorySegSI..OpKind::Memory).contains(&kind);
    if instruction.op_kinds().any(implicit)
        || matches!(instruction.mnemonic(), Mnemonic::Enter | Mnemonic::Leave)
    {
        for register in [Gpr::Rsi, Gpr::Rdi, Gpr::Rbp] {
            gpr[register as usize] = pointer(rng);
        }
        gpr[Gpr::Rcx as usize] = rng.u64(..2000) >> rng.u32(..11);
    }
    if let Some(offset) = bit_offset(&instruction) {
        gpr[offset.number()] = rng.i64(-9000..9000) as u64;
    }
    if matches!(
        instruction.mnemonic(),
        Mnemonic::Xsave | Mnemonic::Xsave64 | Mnemonic::Xrstor | Mnemonic::Xrstor64
    ) {
        (gpr[Gpr::Rax as usize], gpr[Gpr::Rdx as usize]) = (rng.u64(..8), 0);
    }
    let (base, index) = (instruction.memory_base(), instruction.memory_index());
    if instruction.is_vsib() {
        let indices: [i64; 4] = std::array::from_fn(|_| rng.i64(-4..20));
        start.fpu.ymm[index.number()] = transmute!(indices);
    } else if index.is_gpr64() || index.is_gpr32() {
        gpr[index.number()] = rng.i64(-4..60) as u64;
    }
    if let Some(operand) = memory_operand(&instruction).filter(|_| rng.u8(..16) != 0) {
        let registers = |register: Register, _, _| {
            Some(if register.is_gpr() {
                gpr[register.full_register().number()] & (!0 >> (64 - 8 * register.size()))
            } else {
                0
            })
        };
        let error =
            target.wrapping_sub(instruction.virtual_address(operand, 0, registers).unwrap());
        if base.is_gpr() && base != index {
            gpr[base.number()] = gpr[base.number()].wrapping_add(error);
        } else if constants.displacement_size() >= 4 {
            let offset = constants.displacement_offset();
            let old = u32::from_le_bytes(encoding[offset..][..4].try_into().unwrap());
            patch(offset, error.wrapping_add(old.into()));
            if constants.displacement_size() == 8 {
                patch(offset + 4, 0);
            }
        }
    }

    if flow == FlowControl::Return {
        target = gpr[Gpr::Rsp as usize];
    }
    let destination = if rng.u8(..4) == 0 { rng.u64(..) >> (rng.u32(..2) * 24) } else { elsewhere };
    let indirect = matches!(
        flow,
        FlowControl::IndirectBranch | FlowControl::IndirectCall | FlowControl::Return
    );
    if indirect && instruction.op0_register().is_gpr() {
        gpr[instruction.op0_register().number()] = destination;
    } else if constants.has_immediate() && flow != FlowControl::Next && !indirect {
        match constants.immediate_size() {
            4 => patch(constants.immediate_offset(), elsewhere.wrapping_sub(instruction.next_ip())),
            // Never backwards into the instruction itself.
            _ => code[constants.immediate_offset()] &= 0x7F,
        }
    }
    if instruction.mnemonic() == Mnemonic::Enter && rng.u8(..4) != 0 {
        // Most sizes of a frame are larger than the data pages.
        code[constants.immediate_offset() + 1] = 0;
    }
    let operand = start.data.get_mut(target.wrapping_sub(DATA) as usize..).unwrap_or_default();
    let mut plant = |offset: usize, bytes: &[u8]| {
        operand.iter_mut().skip(offset).zip(bytes).for_each(|(to, from)| *to = *from)
    };
    let valid_mxcsr = u32::from(rng.u16(..)).to_le_bytes();
    match instruction.mnemonic() {
        _ if indirect => plant(0, &destination.to_le_bytes()),
        Mnemonic::Ldmxcsr | Mnemonic::Vldmxcsr => plant(0, &valid_mxcsr),
        Mnemonic::Fxrstor | Mnemonic::Fxrstor64 | Mnemonic::Xrstor | Mnemonic::Xrstor64 => {
            plant(24, &valid_mxcsr);
            plant(512, &[0; 64]);
            plant(512, &[rng.u8(..8)]);
        }
        _ => {}
    }
    if bitness == 32 {
        start.gpr =
            std::array::from_fn(
                |number| if number < 8 { start.gpr[number] & 0xFFFF_FFFF } else { 0 },
            );
        (start.fs_base, start.gs_base) = (0, 0);
    }
    Case { bitness, code, start }
}

/// A 64-bit program whose accesses go through a few pointers, so that their TLB checks are shared.
pub fn program(rng: &mut Rng, samples: &[&[u8]]) -> Case {
    let mut pointers = [Register::RSP; 3];
    pointers[1..].fill_with(|| Register::RDX + rng.u32(..14));
    let mut factory = InstructionInfoFactory::new();
    let mut computation = |rng: &mut Rng| loop {
        let mut instruction =
            Decoder::new(64, samples[rng.usize(..samples.len())], DecoderOptions::NONE).decode();
        if memory_operand(&instruction).is_some() {
            let alignment =
                if rng.u8(..32) == 0 { 1 } else { instruction.memory_size().size().max(1) as i64 };
            instruction.set_memory_base(pointers[rng.usize(..3)]);
            instruction.set_memory_index(Register::None);
            instruction.set_memory_index_scale(1);
            instruction.set_memory_displ_size(1);
            instruction
                .set_memory_displacement64((rng.i64(-150..150) / alignment * alignment) as u64);
        }
        let clobbers_pointer = factory.info(&instruction).used_registers().iter().any(|used| {
            let register = used.register().full_register();
            writes(used.access()) && (register == Register::RCX || pointers.contains(&register))
        });
        let mut encoder = Encoder::new(64);
        if !clobbers_pointer && encoder.encode(&instruction, 0).is_ok() {
            break encoder.take_buffer();
        }
    };

    let code = assemble(64, 0, |a| {
        let (mut again, mut function) = (a.create_label(), a.create_label());
        a.set_label(&mut again)?;
        for _ in 0..rng.u8(1..40) {
            let any = get_gpr64(Register::RAX + rng.u32(..16)).unwrap();
            let [pointer, other] = [0; 2].map(|_| get_gpr64(pointers[rng.usize(..3)]).unwrap());
            let free = any != rcx && !pointers.contains(&any.into());
            match rng.u8(..24) {
                0 => a.push(any)?,
                1 if free => a.pop(any)?,
                2 => a.push(qword_ptr(pointer + 8))?,
                3 => a.add(pointer, 16 * rng.i32(-4..5))?,
                4 => a.sub(pointer, 16 * rng.i32(-40..40))?,
                5 => a.mov(pointer, other)?,
                6 => a.call(function)?,
                7 => a.pushfq()?,
                8..=12 => {
                    let skipped = computation(rng);
                    let opcode = if rng.u8(..8) == 0 { 0xEB } else { rng.u8(0x70..0x80) };
                    a.db(&[&[opcode, skipped.len() as u8], &skipped[..]].concat())?;
                }
                _ => a.db(&computation(rng))?,
            }
        }
        let mut done = a.create_label();
        match rng.u8(..4) {
            0 => a.loop_(again)?,
            1 => a.dec(rcx).and_then(|()| a.jrcxz(done)).and_then(|()| a.jmp(again))?,
            _ => a.dec(rcx).and_then(|()| a.jnz(again))?,
        }
        a.set_label(&mut done)?;
        a.int3()?;
        a.set_label(&mut function)?;
        a.add(qword_ptr(get_gpr64(Register::RSP).unwrap() - 16), rcx)?;
        a.ret()
    });
    let mut start = random_state(rng, code.len());
    start.gpr[Gpr::Rcx as usize] = rng.u64(1..5);
    for register in pointers {
        start.gpr[register.number()] = DATA + rng.u64(1..=3) * PAGE_SIZE + 32 * rng.u64(..22) - 512;
    }
    Case { bitness: 64, code, start }
}

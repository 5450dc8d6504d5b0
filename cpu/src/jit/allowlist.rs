//! The instructions that may run on the host's CPU.
//!
//! Each of them only computes, and touches no memory but its one explicit operand, which is checked
//! first. The exceptions are the bit tests, whose register operand the translator bounds.

use iced_x86::{CpuidFeature as Feature, EncodingKind, Instruction, Mnemonic, OpKind, Register};

use crate::fpu::Xfeatures;

/// The state components that `instruction` needs, if it may run on the host's CPU.
pub fn native_xfeatures(instruction: &Instruction) -> Option<Xfeatures> {
    let mut xfeatures = Xfeatures::NONE;
    for operand in 0..instruction.op_count() {
        match instruction.op_kind(operand) {
            OpKind::Register => {
                xfeatures = xfeatures | register_xfeatures(instruction.op_register(operand))?
            }
            OpKind::Memory if !instruction.is_vsib() => {}
            kind if is_immediate(kind) => {}
            _ => return None,
        }
    }
    if needs_helper(instruction.mnemonic()) {
        return None;
    }
    let vex = instruction.encoding() == EncodingKind::VEX;
    let vectors = if vex { Xfeatures::AVX } else { Xfeatures::SSE };
    for feature in instruction.cpuid_features() {
        use Feature::*;
        xfeatures = match feature {
            INTEL8086 if instruction.mnemonic() == Mnemonic::Wait => Xfeatures::X87,
            INTEL8086 | INTEL186 | INTEL386 | INTEL486 | X64
                if is_integer_computation(instruction.mnemonic()) =>
            {
                xfeatures
            }
            CMOV | CX8 | CMPXCHG16B | MOVBE | POPCNT | LZCNT | BMI1 | BMI2 | ADX | RDRAND
            | RDSEED => xfeatures,
            FPU | FPU287 | FPU387 | MMX => xfeatures | Xfeatures::X87,
            // Those that use no vector register, like SFENCE and CRC32, work with SSE disabled.
            SSE | SSE2 | SSE3 | SSSE3 | SSE4_1 | SSE4_2 | AES | PCLMULQDQ | SHA => {
                xfeatures | vectors.only_if(uses_mxcsr_alone(instruction.mnemonic()))
            }
            AVX | AVX2 | FMA | F16C => Xfeatures::AVX,
            _ => return None,
        };
    }
    Some(if vex && xfeatures != Xfeatures::NONE { Xfeatures::AVX } else { xfeatures })
}

/// The conversions from memory to an integer or MMX register name no XMM register.
fn uses_mxcsr_alone(mnemonic: Mnemonic) -> bool {
    use Mnemonic::*;
    matches!(mnemonic, Stmxcsr | Cvtss2si | Cvtsd2si | Cvttss2si | Cvttsd2si)
        || matches!(mnemonic, Cvtps2pi | Cvtpd2pi | Cvttps2pi | Cvttpd2pi)
}

fn register_xfeatures(register: Register) -> Option<Xfeatures> {
    if register.is_gpr() {
        Some(Xfeatures::NONE)
    } else if register.is_xmm() || register.is_ymm() {
        Some(Xfeatures::SSE)
    } else {
        (register.is_mm() || register.is_st()).then_some(Xfeatures::X87)
    }
}

pub fn is_immediate(kind: OpKind) -> bool {
    (OpKind::Immediate8..=OpKind::Immediate32to64).contains(&kind)
}

/// The members of allowed extensions that access more than their operand, or would expose host state.
fn needs_helper(mnemonic: Mnemonic) -> bool {
    use Mnemonic::*;
    matches!(mnemonic, Ldmxcsr | Vldmxcsr | Fninit | Fldenv | Fnstenv | Fnsave | Frstor)
        || is_sse_prefetch(mnemonic)
}

fn is_sse_prefetch(mnemonic: Mnemonic) -> bool {
    use Mnemonic::*;
    matches!(mnemonic, Prefetchnta | Prefetcht0 | Prefetcht1 | Prefetcht2)
}

#[rustfmt::skip]
fn is_integer_computation(mnemonic: Mnemonic) -> bool {
    use Mnemonic::*;
    matches!(
        mnemonic,
        Mov | Movzx | Movsx | Movsxd | Lea | Xchg | Bswap | Xadd | Cmpxchg
            | Add | Adc | Sub | Sbb | Cmp | Inc | Dec | Neg | Mul | Imul | Div | Idiv
            | And | Or | Xor | Not | Test
            | Shl | Sal | Shr | Sar | Rol | Ror | Rcl | Rcr | Shld | Shrd
            | Bt | Bts | Btr | Btc | Bsf | Bsr
            | Cbw | Cwde | Cdqe | Cwd | Cdq | Cqo | Clc | Stc | Cmc | Lahf | Sahf
            | Seto | Setno | Setb | Setae | Sete | Setne | Setbe | Seta
            | Sets | Setns | Setp | Setnp | Setl | Setge | Setle | Setg
    )
}

/// Whether the instruction does nothing that a guest can see.
pub fn is_no_op(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    matches!(instruction.mnemonic(), Nop | Reservednop | Endbr32 | Endbr64)
        // Hints, and the instructions of absent features that live among the reserved NOPs.
        || instruction.cpuid_features().iter().any(|feature| {
            matches!(feature, Feature::PREFETCHW | Feature::PREFETCHWT1)
                || matches!(feature, Feature::PREFETCHITI | Feature::CLDEMOTE)
        })
        || is_sse_prefetch(instruction.mnemonic())
        || matches!(instruction.mnemonic(), Rdsspd | Rdsspq)
}

/// The index of the explicit memory operand.
pub fn memory_operand(instruction: &Instruction) -> Option<u32> {
    (0..instruction.op_count()).find(|&operand| instruction.op_kind(operand) == OpKind::Memory)
}

/// The register that moves a bit test's memory operand, by its value in bits.
pub fn bit_offset(instruction: &Instruction) -> Option<Register> {
    use Mnemonic::*;
    (matches!(instruction.mnemonic(), Bt | Bts | Btr | Btc)
        && instruction.op0_kind() == OpKind::Memory
        && instruction.op1_kind() == OpKind::Register)
        .then(|| instruction.op1_register())
}

pub fn is_x87(feature: &Feature) -> bool {
    matches!(feature, Feature::FPU | Feature::FPU287 | Feature::FPU387)
}

/// Whether a native x87 instruction runs even while an exception is pending.
pub fn is_no_wait(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    matches!(instruction.mnemonic(), Fnclex | Fnstcw | Fnstsw | Fneni | Fndisi | Fnsetpm)
}

/// Whether a native instruction sets the x87 instruction and operand pointers.
pub fn sets_x87_pointers(instruction: &Instruction) -> bool {
    instruction.cpuid_features().iter().any(is_x87)
        && !is_no_wait(instruction)
        && instruction.mnemonic() != Mnemonic::Fldcw
}

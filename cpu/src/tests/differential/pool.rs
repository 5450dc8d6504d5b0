//! Samples of every user instruction that the guest is offered, found by decoding random bytes.

use std::collections::BTreeMap;

use fastrand::Rng;
use iced_x86::{
    Code, CpuidFeature, Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, Register,
};

use crate::jit::allowlist::native_xfeatures;

/// The encodings of each instruction form.
pub type Pool = BTreeMap<Code, Vec<Vec<u8>>>;

/// Whether `code` can be compared with the host: it is offered to guests, and acts alike for any user
/// process on any vendor's CPU.
fn is_comparable(code: Code) -> bool {
    use {CpuidFeature::*, Mnemonic::*};
    #[rustfmt::skip]
    let offered = |feature: &CpuidFeature| matches!(
        feature,
        INTEL8086 | INTEL186 | INTEL386 | INTEL486 | X64 | CMOV | CX8 | CMPXCHG16B | MOVBE | POPCNT
            | LZCNT | BMI1 | BMI2 | ADX | RDRAND | RDSEED | FPU | FPU287 | FPU387 | MMX | SSE | SSE2
            | SSE3 | SSSE3 | SSE4_1 | SSE4_2 | AES | PCLMULQDQ | SHA | AVX | AVX2 | FMA | F16C
            | MULTIBYTENOP | PAUSE | PREFETCHW | CLFSH | FSGSBASE | FXSR | XSAVE
    );
    #[rustfmt::skip]
    let reads_system_state = matches!(
        code.mnemonic(),
        Syscall | Int | Int1 | Int3 | Iret | Iretd | Iretq | Retf | Lds | Les | Lfs | Lgs | Lss
            | Xgetbv | Popf | Popfd | Popfq | Sgdt | Sidt | Sldt | Str | Smsw | Lar | Lsl | Verr | Verw
    );
    let form = code.op_code();
    code.cpuid_features().iter().all(offered)
        && !format!("{code:?}").ends_with("_0F0D")
        && form.is_instruction()
        && form.decoder_option() == DecoderOptions::NONE
        && !(form.fwait() || form.is_privileged() || reads_system_state)
        && !(code.is_jmp_far()
            || code.is_jmp_far_indirect()
            || code.is_call_far()
            || code.is_call_far_indirect())
}

/// Whether this encoding of a comparable form acts alike on every vendor's CPU, and in both processes.
fn is_comparable_sample(instruction: &Instruction, encoding: &[u8], bitness: u32) -> bool {
    let repeats = instruction.has_rep_prefix() || instruction.has_repne_prefix();
    let vendors_differ = match instruction.mnemonic() {
        // Intel ignores VEX.W on these two outside 64-bit mode, and AMD does not.
        Mnemonic::Vpextrd | Mnemonic::Vpinsrd => {
            bitness == 32 && encoding.windows(3).any(|vex| vex[0] == 0xC4 && vex[2] >= 0x80)
        }
        // AMD takes PAUSE with REX.B for an exchange.
        Mnemonic::Pause => encoding.iter().any(|byte| byte & 0xF1 == 0x41),
        // These registers select the components, of which the host has more.
        Mnemonic::Xsave | Mnemonic::Xsave64 | Mnemonic::Xrstor | Mnemonic::Xrstor64 => {
            let parts = [instruction.memory_base(), instruction.memory_index()];
            parts.iter().any(|part| matches!(part.full_register(), Register::RAX | Register::RDX))
        }
        _ if instruction.is_string_instruction() => false,
        // A stray repeat prefix may have a meaning on newer processors.
        _ if repeats && (encoding.contains(&0x0F) || instruction.is_loopcc()) => true,
        // Vendors disagree on the operand-size prefix of a branch in 64-bit mode.
        _ if instruction.flow_control() != FlowControl::Next => {
            let amd = Decoder::new(bitness, encoding, DecoderOptions::AMD).decode();
            amd.code() != instruction.code() && instruction.mnemonic() != Mnemonic::Ud0
        }
        _ => false,
    };
    let names_segment =
        (0..5).any(|operand| instruction.op_register(operand).is_segment_register());
    let uses_null_segment =
        bitness == 32 && matches!(instruction.segment_prefix(), Register::FS | Register::GS);
    !(vendors_differ || names_segment || uses_null_segment)
}

/// Bytes with the shape of an instruction.
fn candidate(rng: &mut Rng, bitness: u32) -> [u8; 24] {
    let mut bytes = [0; 24];
    rng.fill(&mut bytes);
    let mut len = 0;
    let mut add = |new: &[u8]| {
        bytes[len..][..new.len()].copy_from_slice(new);
        len += new.len();
    };
    let choice = rng.u64(..);
    let pick = |shift: u32, count: usize| (choice >> shift) as usize % count;
    if let Some(&prefix) = [0x67, 0x64, 0x65, 0xF0, 0x67].get(pick(0, 16)) {
        add(&[prefix]);
    }
    if pick(4, 4) == 0 {
        let unused_register = if pick(6, 2) == 0 { 0x78 } else { 0 };
        add(&[0xC4, rng.u8(..) & 0xE0 | rng.u8(1..4), rng.u8(..) | unused_register]);
    } else {
        add([&[][..], &[], &[], &[0x66], &[0x66], &[0xF2], &[0xF3], &[0x66, 0xF2], &[0x66, 0xF3]]
            [pick(24, 9)]);
        if bitness == 64 && pick(12, 2) == 0 {
            add(&[rng.u8(0x40..0x50)]);
        }
        add([&[][..], &[], &[], &[], &[0x0F], &[0x0F], &[0x0F, 0x38], &[0x0F, 0x3A]][pick(16, 8)]);
    }
    bytes
}

/// Up to `each` encodings of every form.
pub fn sample(rng: &mut Rng, bitness: u32, each: usize) -> Pool {
    const MIN_CANDIDATES: u32 = 12_000_000;
    const MAX_CANDIDATES: u32 = 100_000_000;
    let mut samples = vec![Vec::new(); Code::values().len()];
    let mut comparable = vec![None; samples.len()];
    for round in 0..MAX_CANDIDATES {
        // The rarest forms turn up about once in a million, so chance may need more than the minimum.
        if round >= MIN_CANDIDATES
            && round % 1_000_000 == 0
            && (bitness != 64
                || !Code::values().any(|code| is_wanted(code) && samples[code as usize].is_empty()))
        {
            break;
        }
        let bytes = candidate(rng, bitness);
        let instruction = Decoder::new(bitness, &bytes, DecoderOptions::NONE).decode();
        let (code, encoding) = (instruction.code(), &bytes[..instruction.len()]);
        if samples[code as usize].len() == each || comparable[code as usize] == Some(false) {
            continue;
        }
        if !*comparable[code as usize].get_or_insert_with(|| is_comparable(code)) {
            assert!(
                native_xfeatures(&instruction).is_none(),
                "{instruction} runs natively, but is not compared"
            );
        } else if is_comparable_sample(&instruction, encoding, bitness) {
            samples[code as usize].push(encoding.to_vec());
        }
    }
    Code::values().zip(samples).filter(|(_, samples)| !samples.is_empty()).collect()
}

/// Whether 64-bit code can use the form, and it can be compared with the host.
fn is_wanted(code: Code) -> bool {
    let (form, name) = (code.op_code(), format!("{code:?}"));
    let names_segment = ["Sreg", "_FS", "_GS"].iter().any(|part| name.contains(part));
    let narrow_branch = code.flow_control() != FlowControl::Next && form.operand_size() == 16;
    is_comparable(code) && form.intel_decoder64() && !(names_segment || narrow_branch)
}

/// The wanted forms that a `pool` of 64-bit code lacks.
pub fn missed(pool: &Pool) -> Vec<Code> {
    Code::values().filter(|code| is_wanted(*code) && !pool.contains_key(code)).collect()
}

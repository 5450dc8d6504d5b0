//! Steps an allowed instruction: every check in Rust, then the computation in a stub.

use iced_x86::{CpuidFeature, EncodingKind, Instruction, Mnemonic, OpAccess};
use x86::{Exception, Vector, rest_of_page};

use super::operand::{address_size, mask, sign_extend};
use crate::fpu::{Xfeatures, avx_enabled};
use crate::jit::allowlist::{bit_offset, is_no_wait, is_x87, memory_operand, sets_x87_pointers};
use crate::jit::{MAX_OPERAND, StubOperand, writes};
use crate::mmu::Span;
use crate::vcpu::{Core, Fallible};

pub const NOT_AVAILABLE: Exception = Exception::new(Vector::DeviceNotAvailable, 0);

/// A checked memory operand.
struct Operand<'a> {
    address: u64,
    span: Span<'a>,
    reads: bool,
    writes: bool,
}

impl Core<'_> {
    /// Raises the #UD or #NM if the control registers disable `xfeatures`.
    pub(super) fn require_xfeatures(
        &self,
        instruction: &Instruction,
        xfeatures: Xfeatures,
    ) -> Fallible {
        let (cr0, state) = (self.state.cr0, &*self.state);
        let is_x87 = || instruction.cpuid_features().iter().any(is_x87);
        let (undefined, not_available) = match xfeatures {
            Xfeatures::NONE => (false, false),
            Xfeatures::AVX => (!avx_enabled(state) || !cr0.protection(), cr0.task_switched()),
            _ if instruction.mnemonic() == Mnemonic::Wait => {
                (false, cr0.task_switched() && cr0.monitor_coprocessor())
            }
            Xfeatures::X87 if is_x87() => (false, cr0.task_switched() || cr0.emulation()),
            _ => (
                cr0.emulation() || xfeatures.contains(Xfeatures::SSE) && !state.cr4.osfxsr(),
                cr0.task_switched(),
            ),
        };
        match (undefined, not_available) {
            (true, _) => Err(Exception::UD),
            (_, true) => Err(NOT_AVAILABLE),
            _ => Ok(()),
        }
    }

    /// Raises the #MF of an earlier x87 instruction.
    pub(super) fn wait_for_x87(&self) -> Fallible {
        match self.fpu.has_pending_exception() {
            true => Err(Exception::new(Vector::X87Error, 0)),
            false => Ok(()),
        }
    }

    pub(super) fn native(&mut self, instruction: &Instruction, xfeatures: Xfeatures) -> Fallible {
        self.require_xfeatures(instruction, xfeatures)?;
        if xfeatures.contains(Xfeatures::X87) && !is_no_wait(instruction) {
            self.wait_for_x87()?;
        }
        let (mut operand, mut _bus_lock) = (None, None);
        let mut offset = self.fpu.fxsave.operand;
        if let Some(index) = memory_operand(instruction) {
            let size = instruction.memory_size().size();
            offset = self.offset(instruction, index);
            if let Some(register) = bit_offset(instruction) {
                let words = sign_extend(self.register(register), size) >> (8 * size).ilog2();
                offset = offset.wrapping_add_signed(words * size as i64)
                    & mask(address_size(instruction));
            }
            let access = self.jit.operand_access(instruction, index);
            let (segment, writes) = (instruction.memory_segment(), writes(access));
            let address = offset.wrapping_add(self.segment_base(segment));
            if needs_alignment(instruction) && !address.is_multiple_of(size as u64) {
                return Err(Exception::GP);
            }
            let is_locked =
                instruction.has_lock_prefix() || instruction.mnemonic() == Mnemonic::Xchg;
            if is_locked && size > rest_of_page(address) {
                _bus_lock = Some(self.ram.code_watch().lock_bus(self.invalidations));
                self.apply_invalidations();
            }
            let span = self.check_access(segment, offset, size, writes)?;
            // An x87 store that raises an unmasked exception leaves its operand as it was.
            let reads = access != OpAccess::Write || xfeatures == Xfeatures::X87;
            operand = Some(Operand { address, span, reads, writes });
        }
        // The stub runs in 64-bit mode, where VZEROUPPER and VZEROALL reach eight more registers.
        let unreachable =
            (xfeatures == Xfeatures::AVX && !self.in_64_bit_mode()).then_some(self.fpu.ymm);
        self.run_stub(instruction, operand).map_err(|vector| self.exception_for_trap(vector))?;
        if let Some(before) = unreachable {
            self.fpu.ymm[8..].copy_from_slice(&before[8..]);
        }
        if sets_x87_pointers(instruction) {
            (self.fpu.fxsave.instruction, self.fpu.fxsave.operand) = (self.state.rip, offset);
        }
        Ok(())
    }

    /// Runs the instruction on its operand in RAM, or on a copy if that is not contiguous RAM.
    fn run_stub(
        &mut self,
        instruction: &Instruction,
        operand: Option<Operand<'_>>,
    ) -> Result<(), u8> {
        let Some(Operand { address, span, reads, writes }) = operand else {
            return self.jit.run_stub(instruction, StubOperand::None, self.state, self.fpu);
        };
        if let (Some(bytes), None) = (span.first.ram(), span.second) {
            let _store = self.begin_store(span.first);
            self.jit.run_stub(instruction, StubOperand::Ram(bytes), self.state, self.fpu)?;
            if writes {
                self.mark_written(span.first);
            }
            return Ok(());
        }
        let (mut bytes, size) = ([0; MAX_OPERAND], instruction.memory_size().size());
        if reads {
            self.read_span(span, &mut bytes[..size]);
        }
        let copy = StubOperand::Copy { address, bytes: &mut bytes };
        self.jit.run_stub(instruction, copy, self.state, self.fpu)?;
        if writes {
            self.write_span(span, &bytes[..size]);
        }
        Ok(())
    }
}

/// The host would find the misalignment too, but it must come before a page fault.
fn needs_alignment(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    let mnemonic = instruction.mnemonic();
    if instruction.encoding() == EncodingKind::VEX {
        return matches!(
            mnemonic,
            Vmovaps | Vmovapd | Vmovdqa | Vmovntps | Vmovntpd | Vmovntdq | Vmovntdqa
        );
    }
    // Vendors differ on the SHA instructions, so there the host decides.
    instruction.memory_size().size() == 16
        && instruction.cpuid_features() != [CpuidFeature::SHA]
        && !matches!(mnemonic, Movups | Movupd | Movdqu | Lddqu)
        && !matches!(
            mnemonic,
            Pcmpistri | Pcmpistrm | Pcmpestri | Pcmpestri64 | Pcmpestrm | Pcmpestrm64
        )
}

//! Reads and writes a stepped instruction's operands, through segmentation.

use iced_x86::{Instruction, OpKind, Register};
use x86::paging::AccessMode;
use x86::{CodeSize, Exception, Segment, Vector};

use crate::jit::allowlist::is_immediate;
use crate::jit::is_high_byte;
use crate::mmu::Span;
use crate::vcpu::{Core, Fallible};

/// The bits of a value of `size` bytes.
pub fn mask(size: usize) -> u64 {
    u64::MAX >> (64 - 8 * size)
}

pub fn sign_extend(value: u64, size: usize) -> i64 {
    (value << (64 - 8 * size)) as i64 >> (64 - 8 * size)
}

/// The size in bytes of the addresses that the explicit memory operand computes.
pub fn address_size(instruction: &Instruction) -> usize {
    match (instruction.memory_base(), instruction.memory_index()) {
        (Register::None, index) if index.is_gpr() => index.size(),
        (Register::None, _) => instruction.memory_displ_size() as usize,
        (base, _) => base.size(),
    }
}

/// The linear address of `size` bytes at `offset` in a segment outside 64-bit mode, if it has them.
pub fn within(segment: &Segment, offset: u64, size: usize) -> Option<u64> {
    let (last, limit) = (offset + size as u64 - 1, u64::from(segment.limit));
    let inside = if segment.attributes.expands_down() {
        offset > limit && last <= mask(if segment.attributes.big() { 4 } else { 2 })
    } else {
        last <= limit
    };
    (inside && segment.attributes.present()).then(|| segment.base.wrapping_add(offset) & mask(4))
}

/// `address`, if all `size` bytes there are canonical.
pub fn canonical_range(address: u64, size: usize) -> Option<u64> {
    let last = address.wrapping_add(size as u64 - 1);
    (x86::is_canonical(address) && x86::is_canonical(last)).then_some(address)
}

impl<'a> Core<'a> {
    pub fn in_64_bit_mode(&self) -> bool {
        self.state.code_size() == CodeSize::Bits64
    }

    pub(super) fn segment(&self, register: Register) -> &Segment {
        match register {
            Register::ES => &self.state.es,
            Register::CS => &self.state.cs,
            Register::SS => &self.state.ss,
            Register::FS => &self.state.fs,
            Register::GS => &self.state.gs,
            _ => &self.state.ds,
        }
    }

    pub fn segment_base(&self, register: Register) -> u64 {
        let flat = self.in_64_bit_mode() && !matches!(register, Register::FS | Register::GS);
        if flat { 0 } else { self.segment(register).base }
    }

    /// A general register, or a segment register's selector.
    pub fn register(&self, register: Register) -> u64 {
        if register.is_segment_register() {
            return self.segment(register).selector.into();
        }
        let whole = self.state.gpr[register.full_register().number()];
        (if is_high_byte(register) { whole >> 8 } else { whole }) & mask(register.size())
    }

    /// Writes a general register, which for a 32-bit one clears the upper half.
    pub(super) fn set_register(&mut self, register: Register, value: u64) {
        let whole = &mut self.state.gpr[register.full_register().number()];
        let (bits, shift) = (mask(register.size()), if is_high_byte(register) { 8 } else { 0 });
        let kept = if register.size() < 4 { *whole & !(bits << shift) } else { 0 };
        *whole = kept | (value & bits) << shift;
    }

    /// The offset of a memory operand in its segment.
    pub fn offset(&self, instruction: &Instruction, operand: u32) -> u64 {
        let value = |register: Register, _, _| {
            Some(if register.is_gpr() { self.register(register) } else { 0 })
        };
        instruction.virtual_address(operand, 0, value).unwrap_or_default()
    }

    pub(super) fn linear(
        &self,
        register: Register,
        offset: u64,
        size: usize,
        write: bool,
    ) -> Fallible<u64> {
        let segment = self.segment(register);
        let address = if self.in_64_bit_mode() {
            canonical_range(offset.wrapping_add(self.segment_base(register)), size)
        } else {
            let attributes = segment.attributes;
            let allowed = if write { attributes.is_writable() } else { attributes.is_readable() };
            within(segment, offset, size).filter(|_| allowed || !self.state.cr0.protection())
        };
        let vector =
            if register == Register::SS { Vector::StackFault } else { Vector::GeneralProtection };
        address.ok_or(Exception::new(vector, 0))
    }

    /// Raises #AC if user code has asked for that and `address` is misaligned for `size` bytes.
    pub(super) fn check_alignment(&self, address: u64, size: usize) -> Fallible {
        let state = &self.state;
        let checks =
            state.rflags.alignment_check() && state.cr0.alignment_mask() && state.cpl() == 3;
        let alignment = match size {
            2 | 4 | 8 => size as u64,
            10 => 8,
            _ => 1,
        };
        if checks && !address.is_multiple_of(alignment) {
            return Err(Exception::new(Vector::AlignmentCheck, 0));
        }
        Ok(())
    }

    /// Checks an access to `size` bytes at `offset` in a segment.
    pub(super) fn check_access(
        &mut self,
        segment: Register,
        offset: u64,
        size: usize,
        write: bool,
    ) -> Fallible<Span<'a>> {
        let address = self.linear(segment, offset, size, write)?;
        self.check_alignment(address, size)?;
        self.span(address, size, write, self.accessor())
    }

    /// Checks an access to the first `size` bytes of a memory operand.
    pub fn check_operand(
        &mut self,
        instruction: &Instruction,
        operand: u32,
        size: usize,
        write: bool,
    ) -> Fallible<Span<'a>> {
        self.check_access(
            instruction.memory_segment(),
            self.offset(instruction, operand),
            size,
            write,
        )
    }

    /// Reads the little-endian value of a span of `size` bytes.
    #[inline]
    pub(super) fn load(&mut self, span: Span<'_>, size: usize) -> u64 {
        let mut bytes = [0; 8];
        // The constant length makes the usual case a single move.
        if size == 8 {
            self.read_span(span, &mut bytes)
        } else {
            self.read_span(span, &mut bytes[..size])
        }
        u64::from_le_bytes(bytes)
    }

    #[inline]
    pub(super) fn store(&mut self, span: Span<'_>, size: usize, value: u64) {
        let bytes = value.to_le_bytes();
        if size == 8 {
            self.write_span(span, &bytes)
        } else {
            self.write_span(span, &bytes[..size])
        }
    }

    /// Reads from a descriptor table or a task-state segment.
    pub fn read_system(&mut self, address: u64, size: usize) -> Fallible<u64> {
        let span = self.span(address, size, false, AccessMode::Supervisor)?;
        Ok(self.load(span, size))
    }

    /// Reads all the bytes of a memory operand into the start of `bytes`, and says how many.
    pub(super) fn read_memory(
        &mut self,
        instruction: &Instruction,
        operand: u32,
        bytes: &mut [u8],
    ) -> Fallible<usize> {
        let size = instruction.memory_size().size();
        let span = self.check_operand(instruction, operand, size, false)?;
        self.read_span(span, &mut bytes[..size]);
        Ok(size)
    }

    /// Reads an operand of at most 64 bits.
    pub fn read_operand(&mut self, instruction: &Instruction, operand: u32) -> Fallible<u64> {
        Ok(match instruction.op_kind(operand) {
            OpKind::Register => self.register(instruction.op_register(operand)),
            kind if is_immediate(kind) => instruction.immediate(operand),
            _ => {
                let mut bytes = [0; 8];
                self.read_memory(instruction, operand, &mut bytes)?;
                u64::from_le_bytes(bytes)
            }
        })
    }

    /// Writes a general register or memory.
    pub fn write_operand(
        &mut self,
        instruction: &Instruction,
        operand: u32,
        value: u64,
    ) -> Fallible {
        if instruction.op_kind(operand) == OpKind::Register {
            self.set_register(instruction.op_register(operand), value);
        } else {
            let size = instruction.memory_size().size();
            let span = self.check_operand(instruction, operand, size, true)?;
            self.store(span, size, value);
        }
        Ok(())
    }

    /// Reads a selector and an offset, and gives the offset's size too.
    pub(super) fn read_far_pointer(
        &mut self,
        instruction: &Instruction,
        operand: u32,
    ) -> Fallible<(u16, u64, usize)> {
        let mut bytes = [0; 16];
        let size = self.read_memory(instruction, operand, &mut bytes)? - 2;
        let pointer = u128::from_le_bytes(bytes);
        Ok(((pointer >> (8 * size)) as u16, pointer as u64 & mask(size), size))
    }

    /// EDX:EAX.
    pub(super) fn edx_eax(&self) -> u64 {
        self.register(Register::EDX) << 32 | self.register(Register::EAX)
    }

    pub(super) fn set_edx_eax(&mut self, value: u64) {
        self.set_register(Register::EAX, value);
        self.set_register(Register::EDX, value >> 32);
    }

    pub(super) fn xlat(&mut self, instruction: &Instruction) -> Fallible {
        let byte = self.read_operand(instruction, 0)?;
        self.set_register(Register::AL, byte);
        Ok(())
    }
}

//! Descriptors, and the instructions that load and inspect segments (SDM vol. 3, "Protection").

use iced_x86::{Code, Instruction, Mnemonic, Register};
use x86::paging::AccessMode;
use x86::{DescriptorTable, Exception, Segment, SegmentAttributes, Vector};

use super::Outcome;
use super::operand::mask;
use crate::vcpu::{Core, Fallible};

/// The selector's bit that chooses the LDT.
const LOCAL: u16 = 4;

/// The descriptor's byte that holds the type.
const TYPE_BYTE: u64 = 5;

pub fn is_null(selector: u16) -> bool {
    selector & !3 == 0
}

/// The requested privilege level.
pub fn rpl(selector: u16) -> u8 {
    (selector & 3) as u8
}

pub fn selector_fault(vector: Vector, selector: u16) -> Exception {
    Exception::new(vector, u32::from(selector & !3))
}

impl Core<'_> {
    /// The linear address of the `size` bytes that `selector` names, if its table has them.
    fn descriptor_address(&self, selector: u16, size: u64) -> Option<u64> {
        let (gdt, ldt) = (self.state.gdt, self.state.ldtr);
        let (base, limit, present) = match selector & LOCAL {
            0 => (gdt.base, gdt.limit.into(), !is_null(selector)),
            _ => (ldt.base, u64::from(ldt.limit), ldt.attributes.present()),
        };
        let offset = u64::from(selector & !7);
        (present && offset + size - 1 <= limit).then(|| base.wrapping_add(offset))
    }

    fn read_descriptor(
        &mut self,
        selector: u16,
        size: u64,
        is_allowed: impl Fn(SegmentAttributes) -> bool,
    ) -> Fallible<(u64, Segment)> {
        let gp = selector_fault(Vector::GeneralProtection, selector);
        let address = self.descriptor_address(selector, size).ok_or(gp)?;
        let segment = Segment::from_descriptor(selector, self.read_system(address, 8)?);
        match segment.attributes {
            attributes if !is_allowed(attributes) => Err(gp),
            attributes if !attributes.present() => {
                Err(selector_fault(Vector::SegmentNotPresent, selector))
            }
            _ => Ok((address, segment)),
        }
    }

    /// Sets `bits` in the type of the descriptor at `address`, and in `segment`.
    fn mark_descriptor(&mut self, address: u64, segment: &mut Segment, bits: u8) -> Fallible {
        if segment.attributes.kind() & bits != bits {
            segment.attributes.set_kind(segment.attributes.kind() | bits);
            let byte = [segment.attributes.into_bits() as u8];
            self.write_linear(address.wrapping_add(TYPE_BYTE), &byte, AccessMode::Supervisor)?;
        }
        Ok(())
    }

    /// The present code or data segment that `selector` names, if `is_allowed` accepts it. Marks it accessed.
    pub fn load_descriptor(
        &mut self,
        selector: u16,
        is_allowed: impl Fn(SegmentAttributes) -> bool,
    ) -> Fallible<Segment> {
        let (address, mut segment) = self.read_descriptor(selector, 8, is_allowed)?;
        self.mark_descriptor(address, &mut segment, 1)?;
        Ok(segment)
    }

    /// The stack segment for code at `cpl`, which is 64-bit code if `long`.
    pub fn load_stack_segment(&mut self, selector: u16, cpl: u8, long: bool) -> Fallible<Segment> {
        if is_null(selector) && long && cpl != 3 && rpl(selector) == cpl {
            let attributes = SegmentAttributes::new().with_dpl(cpl);
            return Ok(Segment { selector, attributes, ..Segment::default() });
        }
        let is_allowed = |found: SegmentAttributes| {
            found.is_writable() && found.dpl() == cpl && rpl(selector) == cpl
        };
        self.load_descriptor(selector, is_allowed).map_err(|fault| match fault.vector {
            Vector::SegmentNotPresent => selector_fault(Vector::StackFault, selector),
            _ => fault,
        })
    }

    /// Whether the current code may use a descriptor with `attributes` through `selector`.
    fn visibility(&self, selector: u16) -> impl Fn(SegmentAttributes) -> bool + use<> {
        let privilege = self.state.cpl().max(rpl(selector));
        move |attributes| attributes.is_conforming() || attributes.dpl() >= privilege
    }

    pub(super) fn load_segment(&mut self, register: Register, selector: u16) -> Fallible<Outcome> {
        let segment = if !self.state.cr0.protection() {
            let mut segment = self.segment(register).reloaded(selector);
            segment.attributes.set_present(true);
            segment
        } else if register == Register::SS {
            self.load_stack_segment(selector, self.state.cpl(), self.in_64_bit_mode())?
        } else if is_null(selector) {
            Segment { selector, ..Segment::default() }
        } else {
            let visible = self.visibility(selector);
            self.load_descriptor(selector, |found| found.is_readable() && visible(found))?
        };
        *match register {
            Register::ES => &mut self.state.es,
            Register::SS => &mut self.state.ss,
            Register::DS => &mut self.state.ds,
            Register::FS => &mut self.state.fs,
            Register::GS => &mut self.state.gs,
            _ => return Err(Exception::UD),
        } = segment;
        Ok(if register == Register::SS { Outcome::Shadow } else { Outcome::Next })
    }

    pub(super) fn load_far_pointer(&mut self, instruction: &Instruction) -> Fallible {
        let (selector, offset, _) = self.read_far_pointer(instruction, 1)?;
        let register = match instruction.mnemonic() {
            Mnemonic::Lds => Register::DS,
            Mnemonic::Les => Register::ES,
            Mnemonic::Lfs => Register::FS,
            Mnemonic::Lgs => Register::GS,
            _ => Register::SS,
        };
        self.load_segment(register, selector)?;
        self.write_operand(instruction, 0, offset)
    }

    /// LGDT, LIDT, SGDT and SIDT.
    pub(super) fn move_table_register(&mut self, instruction: &Instruction) -> Fallible {
        let mnemonic = instruction.mnemonic();
        if matches!(mnemonic, Mnemonic::Sgdt | Mnemonic::Sidt) {
            let table = if mnemonic == Mnemonic::Sgdt { self.state.gdt } else { self.state.idt };
            let bytes = (u128::from(table.base) << 16 | u128::from(table.limit)).to_le_bytes();
            let size = instruction.memory_size().size();
            let span = self.check_operand(instruction, 0, size, true)?;
            self.write_span(span, &bytes[..size]);
            return Ok(());
        }
        self.require_cpl0()?;
        let mut bytes = [0; 16];
        self.read_memory(instruction, 0, &mut bytes)?;
        let image = u128::from_le_bytes(bytes);
        let narrow = matches!(instruction.code(), Code::Lgdt_m1632_16 | Code::Lidt_m1632_16);
        let base = (image >> 16) as u64 & mask(if narrow { 3 } else { 8 });
        if !x86::is_canonical(base) {
            return Err(Exception::GP);
        }
        let table =
            if mnemonic == Mnemonic::Lgdt { &mut self.state.gdt } else { &mut self.state.idt };
        *table = DescriptorTable { base, limit: image as u16 };
        Ok(())
    }

    /// LLDT, LTR, SLDT and STR.
    pub(super) fn move_system_segment(&mut self, instruction: &Instruction) -> Fallible {
        self.require_protected_mode()?;
        let kind = match instruction.mnemonic() {
            Mnemonic::Sldt => {
                return self.write_operand(instruction, 0, self.state.ldtr.selector.into());
            }
            Mnemonic::Str => {
                return self.write_operand(instruction, 0, self.state.tr.selector.into());
            }
            Mnemonic::Lldt => SegmentAttributes::LDT,
            _ => SegmentAttributes::TSS,
        };
        self.require_cpl0()?;
        let selector = self.read_operand(instruction, 0)? as u16;
        if kind == SegmentAttributes::LDT && is_null(selector) {
            self.state.ldtr = Segment { selector, ..Segment::default() };
            return Ok(());
        }
        let long = self.state.efer.long_mode_active();
        let is_allowed = |found: SegmentAttributes| {
            selector & LOCAL == 0 && !found.code_or_data() && found.kind() == kind
        };
        let (address, mut segment) =
            self.read_descriptor(selector, if long { 16 } else { 8 }, is_allowed)?;
        if long {
            segment.base |= self.read_system(address.wrapping_add(8), 4)? << 32;
        }
        if !x86::is_canonical(segment.base) {
            return Err(selector_fault(Vector::GeneralProtection, selector));
        }
        if kind == SegmentAttributes::LDT {
            self.state.ldtr = segment;
        } else {
            self.mark_descriptor(address, &mut segment, SegmentAttributes::BUSY_TSS)?;
            self.state.tr = segment;
        }
        Ok(())
    }

    /// LAR, LSL, VERR, VERW and ARPL, which all report in ZF.
    pub(super) fn inspect_selector(&mut self, instruction: &Instruction) -> Fallible {
        self.require_protected_mode()?;
        let mnemonic = instruction.mnemonic();
        let selector = self.read_operand(instruction, instruction.op_count() - 1)? as u16;
        let mut answer = None;
        let mut valid = false;
        if mnemonic == Mnemonic::Arpl {
            let target = self.read_operand(instruction, 0)?;
            valid = rpl(target as u16) < rpl(selector);
            answer = Some(target & !3 | u64::from(rpl(selector)));
        } else if let Some(address) = self.descriptor_address(selector, 8) {
            let descriptor = self.read_system(address, 8)?;
            let Segment { attributes, limit, .. } = Segment::from_descriptor(selector, descriptor);
            // A bit for each type of system descriptor that has a limit, and for each call or task gate.
            let (limited, gates) = if self.state.efer.long_mode_active() {
                (0x0A04, 0x1000)
            } else {
                (0x0A0E, 0x1030)
            };
            let among =
                |kinds: u16| attributes.code_or_data() || kinds >> attributes.kind() & 1 != 0;
            (valid, answer) = match mnemonic {
                Mnemonic::Lar => (among(limited | gates), Some(descriptor >> 32 & 0x00FF_FF00)),
                Mnemonic::Lsl => (among(limited), Some(limit.into())),
                Mnemonic::Verr => (attributes.is_readable(), None),
                _ => (attributes.is_writable(), None),
            };
            valid &= self.visibility(selector)(attributes);
        }
        if let Some(value) = answer.filter(|_| valid) {
            self.write_operand(instruction, 0, value)?;
        }
        self.state.rflags.set_zero(valid);
        Ok(())
    }

    fn require_protected_mode(&self) -> Fallible {
        if self.state.cr0.protection() { Ok(()) } else { Err(Exception::UD) }
    }
}

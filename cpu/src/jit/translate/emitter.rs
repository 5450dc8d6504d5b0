//! Emits the body of a block: TLB checks, computation and the stack.

use std::mem::offset_of;

use iced_x86::Register::{CX, ECX, R14, R15, RCX};
use iced_x86::{Code, Instruction, MemoryOperand, OpKind, Register};
use x86::{Gpr, Rflags};

use super::BlockOptions;
use super::address::{Access, home_of};
use super::assembler::{Assembler, at, field, indexed};
use super::branches::SideExit;
use super::decode::{Class, Decoded};
use super::native::emit_native;
use super::shared_checks::Sharing;
use super::site::{Check, ExitReason, Position, Site, Sites};
use super::window::{Addend, Addends, small_result};
use crate::fpu::Xfeatures;
use crate::jit::allowlist::{bit_offset, sets_x87_pointers};
use crate::jit::code_cache::{BlockTable, TableKind};
use crate::jit::frame::{Frame, HOMES, Home};
use crate::jit::tlb::{Privilege, Tlb};

/// The home of the guest's RSP.
pub const STACK: Register = pinned(Gpr::Rsp);

/// The home of a register that must not be spilled.
pub const fn pinned(register: Gpr) -> Register {
    match HOMES[register as usize] {
        Home::Host(register) => register,
        Home::Frame(_) => panic!("this register must stay in a host register"),
    }
}

pub const TEMPORARY: Home = Home::Frame(offset_of!(Frame, temporary));

pub struct Emitter<'a> {
    pub asm: &'a mut Assembler,
    pub sites: &'a mut Sites,
    pub table: &'a BlockTable,
    pub options: &'a BlockOptions,
    /// This block's offset in its page, and its code offset, until the table has them.
    pub own_entry: Option<(u16, u32)>,
    pub position: Position,
    /// The components that are sure to be loaded here.
    pub xfeatures: Xfeatures,
    pub addends: Addends,
    /// A bit for each general register whose value is known to be small.
    pub small: u16,
    /// The record of the next instruction, a conditional branch, has been written.
    pub has_logged_ahead: bool,
    pub side_exits: Vec<SideExit>,
    pub waiting_calls: &'a mut Vec<(u16, u32)>,
}

impl Emitter<'_> {
    /// Emits an instruction, and returns the page offset of the next if the block continues. `following`
    /// is that one, if the block has it.
    pub fn instruction(
        &mut self,
        decoded: &Decoded,
        sharing: &Sharing,
        following: Option<&Decoded>,
    ) -> Option<i64> {
        let instruction = &decoded.instruction;
        self.position.offset = instruction.ip() as u16;
        let mut next = instruction.next_ip() as i64;
        let is_native = matches!(decoded.class, Class::Native(_));
        if self.position.stack != 0 && decoded.needs_rsp() {
            self.settle_stack();
        }
        following.filter(|_| is_native).inspect(|next| self.log_ahead(next));
        if is_native || decoded.uses_window && decoded.access.is_some() {
            self.sites.traps.push((self.asm.here(), self.options.table, self.position));
        }
        match decoded.class {
            Class::NoOp => {}
            Class::Native(xfeatures) => self.native(decoded, sharing, xfeatures),
            Class::String => self.string(instruction),
            Class::Push => self.push(decoded, sharing),
            Class::PushFlags => self.pushf(decoded, sharing),
            Class::Pop => {
                self.pop_into(home_of(instruction.op0_register()), decoded, sharing);
                self.position.stack += 8;
            }
            Class::Leave => {
                let frame_pointer = HOMES[Gpr::Rbp as usize];
                self.pop_into(Home::Host(R14), decoded, sharing);
                self.asm.fetch(STACK, frame_pointer);
                self.asm.put(frame_pointer, R14);
                self.position.stack = 8;
            }
            Class::SetFlag { field: part, value } => {
                if instruction.code() == Code::Sti {
                    self.asm.load(ECX, field(offset_of!(Frame, interrupt_window)));
                    self.exit_unless(0, ExitReason::Step(None));
                }
                self.asm.emit(Instruction::with2(Code::Mov_rm32_imm32, field(part), value));
            }
            Class::Step => {
                self.step(instruction);
                return None;
            }
            _ => next = self.branch(decoded, sharing, following.is_none())?,
        }
        if self.options.kind == TableKind::Window {
            self.addends.follow(decoded);
            self.small = self.small & !decoded.written | small_result(instruction);
        }
        self.position.retired += 1;
        Some(next)
    }

    pub fn privilege(&self) -> Privilege {
        self.options.kind.privilege()
    }

    pub fn add_site(&mut self, reason: ExitReason, exit: u32, resume: u32) {
        let (table, position) = (self.options.table, self.position);
        self.sites.exits.push(Site { table, position, exit, resume, reason });
    }

    pub fn exit(&mut self, reason: ExitReason) {
        let exit = self.asm.exit(self.sites.next_exit());
        self.add_site(reason, exit, 0);
    }

    /// Emits a guard. Its site gets the exit's offset when the block is finished.
    pub fn guard(&mut self, reason: ExitReason) {
        self.asm.guard(self.sites.next_exit());
        self.add_site(reason, 0, self.asm.here());
        self.addends.forget_those_of_window();
    }

    /// Leaves with `reason` unless ECX is `expected`.
    pub fn exit_unless(&mut self, expected: u32, reason: ExitReason) {
        let offset = (self.asm.pass_value() as u32).wrapping_sub(expected) as i32;
        self.asm.lea(ECX, at(RCX, offset.into()));
        self.guard(reason);
    }

    /// Leaves with `reason` unless `size` bytes at `address` hit the TLB, and else loads R15 with
    /// their addend. `columns` are the offsets of the tags and the addends in a [`Tlb`].
    pub fn probe(&mut self, address: Register, size: u16, columns: [usize; 2], reason: ExitReason) {
        self.asm.look_up(self.privilege(), address, columns);
        self.compare(address, size, reason);
    }

    /// The second half of a probe.
    pub fn compare(&mut self, address: Register, size: u16, reason: ExitReason) {
        self.asm.compare(address, size);
        self.guard(reason);
        self.addends.forget(R15);
    }

    /// Leaves the addend for the bytes at `address` in R15.
    fn check(&mut self, address: Register, check: Check) {
        let reason = ExitReason::TlbMiss { check, gpr: Home::Host(address).gpr() };
        self.probe(address, check.size, if check.write { Tlb::WRITE } else { Tlb::READ }, reason);
    }

    fn check_alone(
        &mut self,
        decoded: &Decoded,
        address: Register,
        access: &Access,
    ) -> MemoryOperand {
        let Access { size, write, .. } = *access;
        if decoded.uses_window {
            self.addends.forget(R15);
            self.asm.window_addend(R15, address);
        } else {
            self.check(address, Check { size, write, shared: false, speculative: false });
        }
        indexed(address, R15, 1, 0)
    }

    /// Checks an `access` of `decoded`, and returns an operand for its bytes in the host. Unless the
    /// instruction is native, RCX is free afterwards.
    pub fn host_operand(
        &mut self,
        decoded: &Decoded,
        access: Option<Access>,
        sharing: &Sharing,
    ) -> MemoryOperand {
        let mut access = access.expect("the instruction's class has an access");
        if access.address.base == Some(Home::Host(STACK)) {
            access.address.displacement += i32::from(self.position.stack);
        }
        if decoded.uses_window && !decoded.needs_own_check() {
            return self.window_operand(decoded, &access.address);
        }
        let addend = |slot: usize| field(offset_of!(Frame, shared_addends) + 8 * slot);
        let slot = match *sharing {
            Sharing::Alone => {
                let address = access.address.register(self.asm);
                return self.check_alone(decoded, address, &access);
            }
            Sharing::Leader { slot, ref bytes, write } => {
                let mut first = access.address;
                first.displacement += bytes.start as i32;
                let address = first.register(self.asm);
                let (size, speculative) =
                    ((bytes.end - bytes.start) as u16, write && !access.write);
                self.check(address, Check { size, write, shared: true, speculative });
                self.asm.store(addend(slot), R15);
                self.addends.set(R15, Addend::Shared(slot));
                return indexed(address, R15, 1, -bytes.start);
            }
            Sharing::Follower { slot } => slot,
        };
        if self.addends.find(Addend::Shared(slot)).is_none() {
            self.addends.set(R15, Addend::Shared(slot));
            self.asm.load(R15, addend(slot));
        }
        let base = access.address.operand(self.asm);
        indexed(base.base, R15, 1, base.displacement)
    }

    fn native(&mut self, decoded: &Decoded, sharing: &Sharing, xfeatures: Xfeatures) {
        let instruction = &decoded.instruction;
        if !self.xfeatures.contains(xfeatures) {
            let missing =
                field(offset_of!(Frame, missing_xfeatures) + usize::from(xfeatures.bits()));
            self.asm.emit(Instruction::with2(Code::Movzx_r32_rm8, ECX, missing));
            self.exit_unless(0, ExitReason::LoadFpu(xfeatures));
            self.xfeatures = self.xfeatures | xfeatures;
        }
        let memory = match (decoded.access, decoded.address) {
            (Some(access), _) => Some(match bit_offset(instruction) {
                Some(offset) => self.host_bit_operand(decoded, &access, offset),
                None => self.host_operand(decoded, decoded.access, sharing),
            }),
            (None, Some(address)) => {
                if address.may_use_r15() {
                    self.addends.forget(R15);
                }
                Some(address.operand(self.asm))
            }
            (None, None) => None,
        };
        let clobbered = emit_native(self.asm, instruction, &decoded.operands, memory);
        clobbered.into_iter().flatten().for_each(|register| self.addends.forget(register));
        if xfeatures == Xfeatures::X87 && sets_x87_pointers(instruction) {
            if let Some(operand) = memory {
                self.asm.store(field(offset_of!(Frame, x87_operand)), operand.base);
            }
            self.linear_address(R14, instruction.ip() as i64);
            self.asm.store(field(offset_of!(Frame, x87_instruction)), R14);
        }
    }

    /// Checks the word that holds the bit which the signed `offset` selects.
    fn host_bit_operand(
        &mut self,
        decoded: &Decoded,
        access: &Access,
        offset: Register,
    ) -> MemoryOperand {
        let base = access.address.register(self.asm);
        self.addends.forget(RCX);
        self.asm.fetch(RCX, home_of(offset));
        match offset.size() {
            2 => _ = self.asm.emit(Instruction::with2(Code::Movsx_r64_rm16, RCX, CX)),
            4 => _ = self.asm.emit(Instruction::with2(Code::Movsxd_r64_rm32, RCX, ECX)),
            _ => {}
        }
        self.asm.set(R15, (offset.size() * 8).ilog2());
        self.asm.emit(Instruction::with3(Code::VEX_Sarx_r64_rm64_r64, RCX, RCX, R15));
        self.asm.lea(R14, indexed(base, RCX, offset.size() as u32, 0));
        self.check_alone(decoded, R14, access)
    }

    /// Sets `to` to the linear address of `offset` in this block's page.
    pub fn linear_address(&mut self, to: Register, offset: i64) {
        self.asm.fetch(to, self.options.page());
        self.asm.lea(to, at(to, offset));
    }

    pub fn move_stack(&mut self, distance: i32) {
        if distance != 0 {
            self.asm.lea(STACK, at(STACK, distance.into()));
        }
    }

    /// Gives RSP its true value. A run of pushes or pops thus moves it only once.
    pub fn settle_stack(&mut self) {
        let distance = std::mem::take(&mut self.position.stack);
        self.move_stack(distance.into());
    }

    /// The home of a 64-bit register operand, or of a copy of a memory operand that a check of the
    /// stack does not disturb.
    pub fn source(&mut self, decoded: &Decoded) -> Home {
        let Some(address) = decoded.address else {
            return home_of(decoded.instruction.op0_register());
        };
        let access = Some(Access { address, size: 8, write: false });
        let operand = self.host_operand(decoded, access, &Sharing::Alone);
        self.asm.load(R14, operand);
        self.asm.put(TEMPORARY, R14);
        TEMPORARY
    }

    fn push(&mut self, decoded: &Decoded, sharing: &Sharing) {
        if matches!(decoded.instruction.op0_kind(), OpKind::Register | OpKind::Memory) {
            let source = self.source(decoded);
            return self.push_from(source, decoded, sharing);
        }
        let top = self.host_operand(decoded, decoded.access, sharing);
        let value = decoded.instruction.immediate(0) as i32;
        self.asm.emit(Instruction::with2(Code::Mov_rm64_imm32, top, value));
        self.position.stack -= 8;
    }

    fn push_from(&mut self, source: Home, decoded: &Decoded, sharing: &Sharing) {
        let top = self.host_operand(decoded, decoded.access, sharing);
        let value = self.asm.borrow(source, RCX);
        self.addends.forget(value);
        self.asm.store(top, value);
        self.position.stack -= 8;
    }

    fn pushf(&mut self, decoded: &Decoded, sharing: &Sharing) {
        self.asm.emit(Ok(Instruction::with(Code::Pushfq)));
        self.asm.emit(Instruction::with1(Code::Pop_r64, R14));
        self.addends.forget(RCX);
        self.asm.set(RCX, Rflags::STATUS as u32);
        self.asm.emit(Instruction::with3(Code::VEX_Pext_r64_r64_rm64, R14, R14, RCX));
        self.asm.emit(Instruction::with3(Code::VEX_Pdep_r64_r64_rm64, R14, R14, RCX));
        for part in [
            offset_of!(Frame, flags.interrupt),
            offset_of!(Frame, flags.direction),
            offset_of!(Frame, flags.alignment_check),
            offset_of!(Frame, flags.others),
        ] {
            self.asm.load(ECX, field(part));
            self.asm.lea(R14, indexed(R14, RCX, 1, 0));
        }
        self.asm.put(TEMPORARY, R14);
        self.push_from(TEMPORARY, decoded, sharing);
    }

    /// Loads the instruction's 64-bit access into `home`.
    pub fn pop_into(&mut self, home: Home, decoded: &Decoded, sharing: &Sharing) {
        let top = self.host_operand(decoded, decoded.access, sharing);
        let value = if let Home::Host(register) = home { register } else { R14 };
        self.asm.load(value, top);
        self.asm.put(home, value);
    }

    fn step(&mut self, instruction: &Instruction) {
        let depends_on_rip = instruction.is_ip_rel_memory_operand()
            || instruction.op_kinds().any(|kind| kind == OpKind::NearBranch64);
        let index = (!depends_on_rip && !instruction.is_invalid()).then(|| {
            self.sites.stepped.push(*instruction);
            self.sites.stepped.len() as u32 - 1
        });
        self.exit(ExitReason::Step(index));
    }
}

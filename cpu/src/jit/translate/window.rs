//! Emits accesses through the [window](crate::jit::window), and tracks the addends in scratch registers.

use iced_x86::Register::{R14, R15, RCX};
use iced_x86::{Instruction, MemoryOperand, Mnemonic, OpKind, Register};

use super::address::Address;
use super::assembler::indexed;
use super::decode::{Class, Decoded};
use super::emitter::{Emitter, STACK};
use super::shared_checks::constant_step;
use crate::jit::frame::Home;
use crate::jit::window::GUARD_SIZE;

/// An addend serves a base that has moved by steps of up to this size, and displacements up to this.
const MAX_STEP: i64 = 1 << 20;
const MAX_DISPLACEMENT: u32 = 1 << 30;

/// It also serves an index below this.
const SMALL: u64 = 1 << 26;

// A block's steps, a displacement, an index and an operand never lead past the guard.
const _: () = assert!(
    (flow::Branch::MAX_INSTRUCTIONS as u64 + 1) * MAX_STEP as u64
        + (MAX_DISPLACEMENT as u64)
        + 8 * SMALL
        < GUARD_SIZE as u64
);

/// What turns a linear address into a host's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Addend {
    /// That of the shared check with this slot.
    Shared(usize),
    /// The window's, for addresses near the value at this home.
    Window(Home),
}

/// What R15 and RCX hold. Whatever overwrites one of them must say so, or a guest could choose the addend.
#[derive(Default)]
pub struct Addends {
    held: [Option<Addend>; 2],
    /// The index of the one that was used last.
    last: usize,
}

impl Addends {
    const REGISTERS: [Register; 2] = [R15, RCX];

    pub fn find(&mut self, addend: Addend) -> Option<Register> {
        self.last = self.held.iter().position(|&it| it == Some(addend))?;
        Some(Self::REGISTERS[self.last])
    }

    pub fn set(&mut self, register: Register, addend: Addend) {
        self.last = usize::from(register == RCX);
        self.held[self.last] = Some(addend);
    }

    pub fn forget(&mut self, register: Register) {
        if let Some(index) = Self::REGISTERS.iter().position(|&it| it == register) {
            self.held[index] = None;
        }
    }

    /// For a place at which the block may resume after the window has changed. RCX holds no others.
    pub fn forget_those_of_window(&mut self) {
        self.held = self.held.map(|held| held.filter(|it| matches!(it, Addend::Shared(_))));
    }

    /// The one to replace.
    fn victim(&self) -> Register {
        let free = self.held.iter().rposition(Option::is_none);
        Self::REGISTERS[free.unwrap_or(1 - self.last)]
    }

    /// Forgets the addends of the bases that an instruction has changed.
    pub fn follow(&mut self, decoded: &Decoded) {
        if decoded.written == 0 {
            return;
        }
        let stepped = constant_step(decoded).filter(|it| it.1.abs() <= MAX_STEP).map(|it| it.0);
        let has_changed = |base: Home| stepped != Some(base) && decoded.written & base.bit() != 0;
        for held in &mut self.held {
            held.take_if(|it| matches!(*it, Addend::Window(base) if has_changed(base)));
        }
    }
}

/// The bit of the register in which `instruction` leaves a small value, if there is one.
pub fn small_result(instruction: &Instruction) -> u16 {
    let to = instruction.op0_register();
    if instruction.op0_kind() != OpKind::Register || !(to.is_gpr32() || to.is_gpr64()) {
        return 0;
    }
    let constant = || instruction.try_immediate(1).ok();
    let is_small = match instruction.mnemonic() {
        Mnemonic::Movzx => true,
        Mnemonic::And => constant().is_some_and(|mask| mask < SMALL),
        Mnemonic::Shr => {
            let bits = 8 * to.size() as u64;
            constant().is_some_and(|count| bits - count % bits <= SMALL.ilog2().into())
        }
        _ => false,
    };
    u16::from(is_small) << to.full_register().number()
}

impl Emitter<'_> {
    /// An operand for the host's bytes at `address`, which faults unless the window has them.
    pub fn window_operand(&mut self, decoded: &Decoded, address: &Address) -> MemoryOperand {
        let may_use_rcx = matches!(decoded.class, Class::Native(_));
        let is_near = address.displacement.unsigned_abs() <= MAX_DISPLACEMENT;
        let is_small = |home: Home| self.small & home.bit() != 0;
        match (address.base, address.index) {
            _ if !is_near || !address.is_plain() => {}
            (Some(base), None) => {
                let (register, addend) = self.base_and_addend(base, may_use_rcx);
                return indexed(register, addend, 1, address.displacement.into());
            }
            // The addend need not wait for the index, which is often the result of a load.
            (Some(base), Some((index, scale))) if may_use_rcx && is_small(index) => {
                let (register, addend) = self.base_and_addend(base, true);
                self.asm.lea(R14, indexed(register, addend, 1, 0));
                let scratch = if addend == R15 { RCX } else { R15 };
                let index = self.asm.borrow(index, scratch);
                self.addends.forget(index);
                return indexed(R14, index, scale, address.displacement.into());
            }
            _ => {}
        }
        if address.may_use_r15() {
            self.addends.forget(R15);
        }
        let whole = address.register(self.asm);
        let addend = if may_use_rcx { self.addends.victim() } else { R15 };
        self.addends.forget(addend);
        self.asm.window_addend(addend, whole);
        indexed(whole, addend, 1, 0)
    }

    /// A register with the value at `base`, and one with its addend.
    fn base_and_addend(&mut self, base: Home, may_use_rcx: bool) -> (Register, Register) {
        let register = self.asm.borrow(base, R14);
        let held = self.addends.find(Addend::Window(base)).filter(|&it| may_use_rcx || it == R15);
        let addend = held.unwrap_or_else(|| {
            // Pushes and pops find the stack's there.
            let addend = if may_use_rcx && register != STACK { self.addends.victim() } else { R15 };
            self.addends.set(addend, Addend::Window(base));
            self.asm.window_addend(addend, register);
            addend
        });
        (register, addend)
    }
}

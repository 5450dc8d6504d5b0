//! The host instructions that surround the guest's. None of them changes a flag.

use std::mem::offset_of;
use std::ops::Range;

use iced_x86::{ConditionCode, Encoder, IcedError, Instruction, MemoryOperand, Register};
use x86::{MAX_INSTRUCTION_LENGTH, PAGE_SIZE};

use super::encode::{self, Encoding, Transfer};
use crate::jit::arena::CODE_OFFSET;
use crate::jit::frame::{Frame, Home, RSP_BIAS};
use crate::jit::tlb::{Privilege, Tlb};

const CALL_REL32: u8 = 0xE8;
const JMP_REL8: u8 = 0xEB;
const JMP_REL32: u8 = 0xE9;
const JRCXZ: u8 = 0xE3;
const LOOP: u8 = 0xE2;
const UD2: [u8; 2] = [0x0F, 0x0B];

const SLOT_MASK: i8 = (RSP_BIAS + offset_of!(Frame, masks)) as i8;
const SIGN_MASK: i8 = SLOT_MASK + 8;

const EXIT_SIZE: usize = 9;

/// How many exits an island sets aside for the guards that follow it.
const SPARE_EXITS: usize = 2;

/// `[base + displacement]`.
pub fn at(base: Register, displacement: i64) -> MemoryOperand {
    indexed(base, Register::None, 1, displacement)
}

/// `[base + index * scale + displacement]`, in its shortest encoding.
pub fn indexed(base: Register, index: Register, scale: u32, displacement: i64) -> MemoryOperand {
    let size = if base == Register::None { 8 } else { u32::from(displacement != 0) };
    MemoryOperand::with_base_index_scale_displ_size(base, index, scale, displacement, size)
}

/// The field at `offset` in the frame.
pub fn field(offset: usize) -> MemoryOperand {
    element(offset, Register::None, 1)
}

/// The element `index * scale` bytes after the field at `offset` in the frame.
pub fn element(offset: usize, index: Register, scale: u32) -> MemoryOperand {
    indexed(Register::RSP, index, scale, (RSP_BIAS + offset) as i64)
}

/// The part of the 64-bit `register` that has `size` bytes.
pub fn resized(register: Register, size: usize) -> Register {
    let number = register.number() as u32;
    match size {
        1 if number < 4 => Register::AL + number,
        1 => Register::SPL + (number - 4),
        2 => Register::AX + number,
        4 => Register::EAX + number,
        _ => register,
    }
}

/// The bytes of a jump from the code offset `from` to `to`.
pub fn jump(from: u32, to: u32) -> [u8; 5] {
    let [a, b, c, d] = to.wrapping_sub(from + 5).to_le_bytes();
    [JMP_REL32, a, b, c, d]
}

/// `mov ecx, site; jmp [exit]`.
pub fn exit(site: u32) -> [u8; EXIT_SIZE] {
    const DISPLACEMENT: u8 = (RSP_BIAS + offset_of!(Frame, exit)) as u8;
    let [a, b, c, d] = site.to_le_bytes();
    [0xB9, a, b, c, d, 0xFF, 0x64, 0x24, DISPLACEMENT]
}

/// A forward branch whose target is not known yet. This is the index of the byte after it.
#[must_use]
pub struct ForwardBranch(usize);

/// Builds one piece of code at a time.
///
/// A *guard* leaves for an exit when a check fails. It must not be taken when the check passes:
/// a predictor assumes that of every branch that it has no room to remember, and there is a guard
/// for most memory accesses. The branches that leave the flags alone reach only 127 bytes, so
/// exits lie in *islands*: before the code, after it, and if need be in the middle.
pub struct Assembler {
    encoder: Encoder,
    code: Vec<u8>,
    origin: u32,
    /// Whether guards use LOOP, which is slow on Intel's processors, or PEXT, which is on some others.
    pub guards_with_loop: bool,
    /// The bytes of the last island that no guard has taken yet.
    spare: Range<usize>,
    /// The guards whose exits go into the next island, and their sites.
    unplaced: Vec<(ForwardBranch, u32)>,
    /// The site and the code offset of each guard's exit.
    pub guard_exits: Vec<(u32, u32)>,
    /// The offset of the field of the frame that R14 has a copy of. That spares a load which would wait for a store.
    pub in_r14: Option<usize>,
}

impl Assembler {
    pub fn new() -> Self {
        Self {
            encoder: Encoder::new(64),
            code: Vec::new(),
            origin: 0,
            guards_with_loop: !x86::cpuid::host_is_intel(),
            spare: 0..0,
            unplaced: Vec::new(),
            guard_exits: Vec::new(),
            in_r14: None,
        }
    }

    /// Starts on code for the offset `origin`.
    pub fn start(&mut self, origin: u32) {
        self.code.clear();
        self.guard_exits.clear();
        (self.origin, self.spare, self.in_r14) = (origin, 0..0, None);
    }

    pub fn code(&self) -> &[u8] {
        assert!(self.unplaced.is_empty());
        &self.code
    }

    /// The code offset of the next byte.
    pub fn here(&self) -> u32 {
        self.origin + self.code.len() as u32
    }

    /// Emits any instruction, and returns its code offset. One that cannot be encoded becomes UD2,
    /// and so the guest's #UD.
    pub fn emit(&mut self, instruction: Result<Instruction, IcedError>) -> u32 {
        self.in_r14 = None;
        self.make_room(MAX_INSTRUCTION_LENGTH);
        let start = self.code.len();
        self.encoder.set_buffer(std::mem::take(&mut self.code));
        let encoded = instruction.and_then(|instruction| self.encoder.encode(&instruction, 0));
        self.code = self.encoder.take_buffer();
        if let Err(error) = encoded {
            debug_assert!(false, "{error}");
            self.code.truncate(start);
            self.code.extend(UD2);
        }
        self.origin + start as u32
    }

    #[inline(always)]
    pub fn append(&mut self, instruction: impl Into<Encoding>) {
        let instruction = instruction.into();
        self.make_room(instruction.len);
        instruction.append_to(&mut self.code);
    }

    /// Appends an instruction that writes `to`.
    #[inline(always)]
    fn write(&mut self, to: Register, instruction: impl Into<Encoding>) {
        self.in_r14.take_if(|_| matches!(to, Register::R14 | Register::R14D));
        self.append(instruction);
    }

    pub fn lea(&mut self, to: Register, address: MemoryOperand) {
        self.write(to, encode::lea(to, address));
    }

    pub fn load(&mut self, to: Register, from: MemoryOperand) {
        self.write(to, encode::load(to, from));
    }

    pub fn store(&mut self, to: MemoryOperand, from: Register) {
        self.append(encode::store(to, from));
    }

    pub fn store_word(&mut self, to: MemoryOperand, value: u16) {
        self.append(encode::store_word(to, value));
    }

    pub fn copy(&mut self, to: Register, from: Register) {
        if to != from {
            self.write(to, encode::copy(to, from));
        }
    }

    pub fn set(&mut self, to: Register, value: u32) {
        self.write(to, encode::set(to, value));
    }

    /// A register with the value at `home`: `scratch`, if that is in the frame.
    pub fn borrow(&mut self, home: Home, scratch: Register) -> Register {
        match home {
            Home::Host(register) => register,
            Home::Frame(offset) => {
                if self.in_r14 == Some(offset) {
                    self.copy(scratch, Register::R14);
                } else {
                    self.load(scratch, field(offset));
                }
                if scratch == Register::R14 {
                    self.in_r14 = Some(offset);
                }
                scratch
            }
        }
    }

    /// Copies the value at `home` into `to`.
    pub fn fetch(&mut self, to: Register, home: Home) {
        let from = self.borrow(home, to);
        self.copy(to, from);
    }

    /// Copies `from` to `home`.
    pub fn put(&mut self, home: Home, from: Register) {
        match home {
            Home::Host(register) => self.copy(register, from),
            Home::Frame(offset) => {
                self.store(field(offset), from);
                let other = self.in_r14.filter(|&it| it != offset);
                self.in_r14 = if from == Register::R14 { Some(offset) } else { other };
            }
        }
    }

    pub fn rotate_right(&mut self, to: Register, from: Register, bits: u8) {
        self.write(to, encode::rotate_right(to, from, bits));
    }

    /// Sets RCX to the low 16 bits of `from`.
    pub fn low_word(&mut self, from: Register) {
        self.append(encode::low_word(from));
    }

    /// Sets `to` to the selected window's addend for the address in `from`. That may fault.
    pub fn window_addend(&mut self, to: Register, from: Register) {
        self.rotate_right(to, from, 32);
        self.append(encode::load_window_entry(to));
    }

    /// Emits a transfer to the address at `target`.
    pub fn transfer(&mut self, how: Transfer, target: MemoryOperand) {
        self.append(encode::transfer(how, target));
    }

    /// Points RSP at the frame again, after a call.
    pub fn reset_stack(&mut self) {
        let set_rsp = |distance| encode::lea_from_rip(Register::RSP, distance);
        let end = self.here() + set_rsp(0).len() as u32;
        self.code.extend(set_rsp(-((CODE_OFFSET + RSP_BIAS) as i32) - end as i32));
    }

    /// Sets `to` to the host address at which the result will be bound.
    pub fn set_to_code_address(&mut self, to: Register) -> ForwardBranch {
        self.write(to, encode::lea_from_rip(to, 0));
        ForwardBranch(self.code.len())
    }

    pub fn call(&mut self) -> ForwardBranch {
        self.append([CALL_REL32, 0, 0, 0, 0]);
        ForwardBranch(self.code.len())
    }

    /// Fills up to the code offset `end`.
    pub fn pad_to(&mut self, end: u32) {
        assert!(self.here() <= end);
        self.code.resize((end - self.origin) as usize, 0xCC);
    }

    /// The first half of a TLB probe: loads RCX with the tag for `address`, and R15 with the addend.
    /// `columns` are the offsets of the tags and the addends in a [`Tlb`].
    pub fn look_up(&mut self, privilege: Privilege, address: Register, columns: [usize; 2]) {
        let [tags, addends] =
            columns.map(|column| element(Tlb::offset(privilege) + column, Register::RCX, 8));
        self.slot_number(address);
        self.load(Register::R15, addends);
        self.load(Register::RCX, tags);
    }

    /// The second half: RCX passes a guard if `size` bytes hit. Whatever has been added to it
    /// meanwhile counts towards `size`.
    pub fn compare(&mut self, address: Register, size: u16) {
        let last_byte = i64::from(size) - 1 + self.pass_value() * PAGE_SIZE as i64;
        self.lea(Register::RCX, indexed(Register::RCX, address, 1, last_byte));
        self.page_number(Register::RCX);
    }

    /// Sets RCX to `from` divided by the page size.
    pub fn page_number(&mut self, from: Register) {
        self.append(encode::page_number(from));
    }

    /// Sets RCX to the TLB slot of the address in `from`.
    fn slot_number(&mut self, from: Register) {
        if self.guards_with_loop {
            self.page_number(from);
            self.low_word(Register::RCX);
        } else {
            self.append(encode::extract(from, SLOT_MASK));
        }
    }

    /// Leaves translated code through `site`, and returns the exit's code offset.
    pub fn exit(&mut self, site: u32) -> u32 {
        self.append(exit(site));
        self.here() - EXIT_SIZE as u32
    }

    /// The value of RCX that passes a guard.
    pub fn pass_value(&self) -> i64 {
        self.guards_with_loop.into()
    }

    /// Leaves through `site` unless RCX, which must be below 2^63, [passes](Self::pass_value).
    pub fn guard(&mut self, site: u32) {
        if !self.guards_with_loop {
            self.append(encode::DECREMENT_RCX);
            self.append(encode::extract(Register::RCX, SIGN_MASK));
        }
        self.make_room(2 + EXIT_SIZE);
        self.code.extend([if self.guards_with_loop { LOOP } else { JRCXZ }, 0]);
        let guard = ForwardBranch(self.code.len());
        if !self.spare.is_empty() && guard.0 - self.spare.start <= 128 {
            let place = self.spare.start;
            self.spare.start += EXIT_SIZE;
            self.code[place..][..EXIT_SIZE].copy_from_slice(&exit(site));
            self.connect(guard, site, place);
        } else {
            self.unplaced.push((guard, site));
        }
    }

    /// Places the waiting exits here, where execution must not fall through. With `more_follows`,
    /// sets aside some more.
    pub fn island(&mut self, more_follows: bool) {
        let mut unplaced = std::mem::take(&mut self.unplaced);
        for (guard, site) in unplaced.drain(..) {
            self.connect(guard, site, self.code.len());
            self.code.extend(exit(site));
        }
        self.unplaced = unplaced;
        let start = self.code.len();
        self.spare = start..start + if more_follows { SPARE_EXITS * EXIT_SIZE } else { 0 };
        self.code.resize(self.spare.end, 0xCC);
    }

    fn connect(&mut self, guard: ForwardBranch, site: u32, place: usize) {
        let distance = i8::try_from(place as isize - guard.0 as isize).expect("an exit in reach");
        self.code[guard.0 - 1] = distance as u8;
        self.guard_exits.push((site, self.origin + place as u32));
    }

    /// Jumps over an island now, if after `size` more bytes that would be too late. Guards lie
    /// further apart than their exits, so only the oldest needs checking.
    #[inline]
    fn make_room(&mut self, size: usize) {
        if self
            .unplaced
            .first()
            .is_some_and(|(guard, _)| self.code.len() + size + 2 - guard.0 > 127)
        {
            let island = (self.unplaced.len() + SPARE_EXITS) * EXIT_SIZE;
            self.code.extend([JMP_REL8, i8::try_from(island).expect("a small island") as u8]);
            self.island(true);
        }
    }

    /// Returns the jump's code offset.
    pub fn jump(&mut self, target: u32) -> u32 {
        self.make_room(5);
        let start = self.here();
        self.code.extend(jump(start, target));
        start
    }

    /// Branches back, by less than 128 bytes, if RCX is zero.
    pub fn loop_if_rcx_zero(&mut self, target: u32) {
        self.code.extend([JRCXZ, target.wrapping_sub(self.here() + 2) as u8]);
    }

    /// Branches back, by less than 128 bytes, unless RCX [passes](Self::pass_value). It may have any value.
    pub fn loop_unless_rcx_passes(&mut self, target: u32) {
        // Both forms have four bytes. The prefixes mean nothing.
        let with_loop = [0x2E, 0x48, LOOP];
        self.code.extend(if self.guards_with_loop { with_loop } else { [JRCXZ, 2, JMP_REL8] });
        self.code.push(target.wrapping_sub(self.here() + 1) as u8);
    }

    /// Branches forward if `condition` holds.
    pub fn branch_if(&mut self, condition: ConditionCode) -> ForwardBranch {
        self.append([0x0F, 0x80 | (condition as u8 - ConditionCode::o as u8), 0, 0, 0, 0]);
        ForwardBranch(self.code.len())
    }

    /// Branches forward if it is `wanted` that RCX is zero.
    pub fn branch_if_rcx_zero(&mut self, wanted: bool) -> ForwardBranch {
        match wanted {
            true => self.append([JRCXZ, 2, JMP_REL8, 5, JMP_REL32, 0, 0, 0, 0]),
            false => self.append([JRCXZ, 5, JMP_REL32, 0, 0, 0, 0]),
        }
        ForwardBranch(self.code.len())
    }

    /// Makes `branch` land here, and returns the code offset of its end.
    pub fn bind(&mut self, branch: ForwardBranch) -> u32 {
        let end = self.origin + branch.0 as u32;
        self.bind_to(branch, self.here());
        self.in_r14 = None;
        end
    }

    /// Makes `branch` land at the code offset `target`, which may lie before it after all.
    pub fn bind_to(&mut self, ForwardBranch(end): ForwardBranch, target: u32) {
        let distance = target.wrapping_sub(self.origin + end as u32);
        self.code[end - 4..end].copy_from_slice(&distance.to_le_bytes());
    }
}

//! Emits a block's branches, with their log records.
//!
//! A branch writes its records beyond the log's end, and the block that it leads to commits the last.
//! So a conditional branch can write its record beforehand, and jump straight to that block.

use std::mem::offset_of;

use flow::{Branch, Kind, Outcomes};
use iced_x86::Register::{R14, R15, RCX};
use iced_x86::{Instruction, MemoryOperand, Register};
use x86::PAGE_SIZE;

use super::address::home_of;
use super::assembler::{ForwardBranch, at, element, indexed};
use super::decode::{Class, Decoded};
use super::emitter::{Emitter, STACK};
use super::encode::{POP_RCX, RET, Transfer};
use super::entry::{PAGE_CHECK_SIZE, jump_cache_slot, lookup_routine, return_cache_slot};
use super::shared_checks::Sharing;
use super::site::{ExitReason, Position};
use crate::jit::frame::{Frame, Home, LOG_POSITION, LOG_RECORDS};

const RECORD_SIZE: usize = size_of::<Branch>();

/// The taken side of a conditional branch, unless that leads straight to a block.
pub struct SideExit {
    branch: ForwardBranch,
    from: Position,
    target: i64,
    /// Its record has been written, so it only waits to be linked.
    is_logged: bool,
}

/// What a branch out of a block logs, after the conditional branches on the way.
#[derive(Clone, Copy)]
enum LastBranch {
    /// Nothing: the instruction at the position is the next block's.
    Nothing,
    /// One more conditional branch, which is taken.
    Taken,
    Branch(Kind),
}

/// What is known of the address to which a branch leaves its block.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Target {
    /// It is canonical, and lies at a fixed distance from the block.
    Direct,
    Canonical,
    Any,
}

impl Emitter<'_> {
    /// Emits a branch, and returns the page offset of the next instruction if the block continues.
    pub fn branch(&mut self, decoded: &Decoded, sharing: &Sharing, last: bool) -> Option<i64> {
        let instruction = &decoded.instruction;
        let (next, target) =
            (instruction.next_ip() as i64, instruction.near_branch_target() as i64);
        match decoded.class {
            Class::Conditional => {
                self.conditional(decoded);
                self.position.outcomes = self.position.outcomes.then(false);
                return Some(next);
            }
            Class::Jump if !last => return Some(target),
            Class::Jump => self.go_to(target, LastBranch::Branch(Kind::Conditional)),
            Class::Call => {
                self.push_return_address(decoded, sharing);
                // A call to the next instruction only reads its own address, and never returns.
                if target == next {
                    if self.options.logs_targets {
                        let records =
                            self.log_direct(target, LastBranch::Branch(Kind::Conditional));
                        self.linear_address(R14, target);
                        self.jump_to_r14(records, -8, self.direct_target());
                        return None;
                    }
                    self.position.stack -= 8;
                    return Some(next);
                }
                self.log_address(0, RCX);
                let records = self.log_direct(target, LastBranch::Branch(Kind::Call));
                if self.options.logs_targets {
                    self.asm.copy(R14, RCX);
                } else {
                    self.asm.lea(R14, at(RCX, target - next));
                }
                self.call_r14(records, next, self.direct_target());
            }
            Class::IndirectCall => {
                // The target comes first: if it faults, nothing may have been pushed.
                let source = self.source(decoded);
                self.require_canonical(source);
                self.push_return_address(decoded, sharing);
                self.log_address(0, RCX);
                self.log_tag(0, self.tag(LastBranch::Branch(Kind::Call)));
                self.asm.fetch(R14, source);
                self.log_address(1, R14);
                self.log_tag(1, Branch::tag(Outcomes::NONE, Kind::Jump, 0));
                self.call_r14(2, next, Target::Canonical);
            }
            Class::IndirectJump => {
                match decoded.access {
                    Some(_) => self.pop_into(Home::Host(R14), decoded, sharing),
                    None => self.asm.fetch(R14, home_of(instruction.op0_register())),
                }
                self.log_r14(Kind::Jump);
                self.jump_to_r14(1, 0, Target::Any);
            }
            _ => {
                self.pop_into(Home::Host(R14), decoded, sharing);
                self.log_r14(Kind::Return);
                self.leave_block(1, instruction.stack_pointer_increment(), Target::Any);
                self.asm.low_word(STACK);
                self.asm.transfer(Transfer::Push, return_cache_slot(self.privilege()));
                self.asm.append(RET);
            }
        }
        None
    }

    /// Whether `decoded` is a conditional branch that can jump straight to its target's block.
    fn jumps_straight(&self, decoded: &Decoded) -> bool {
        decoded.class == Class::Conditional
            && decoded.instruction.is_jcc_short_or_near()
            && decoded.instruction.near_branch_target() < PAGE_SIZE
            && !self.options.logs_targets
    }

    /// Called before a native instruction. If `next` is such a branch, its record is written now, so
    /// that the host can fuse the two instructions.
    pub fn log_ahead(&mut self, next: &Decoded) {
        if self.jumps_straight(next) {
            self.settle_stack();
            let Position { outcomes, retired, .. } = self.position;
            self.log_tag(0, Branch::tag(outcomes.then(true), Kind::Conditional, retired + 2));
            self.has_logged_ahead = true;
        }
    }

    /// Emits the taken side.
    fn conditional(&mut self, decoded: &Decoded) {
        let (instruction, is_logged) = (&decoded.instruction, self.jumps_straight(decoded));
        let target = instruction.near_branch_target() as i64;
        if is_logged && !std::mem::take(&mut self.has_logged_ahead) {
            self.log_tag(0, self.tag(LastBranch::Taken));
        }
        let branch = self.branch_if_taken(instruction);
        match is_logged.then(|| self.entry_at(target)).flatten() {
            Some(entry) => self.asm.bind_to(branch, entry + PAGE_CHECK_SIZE),
            None => {
                self.side_exits.push(SideExit { branch, from: self.position, target, is_logged })
            }
        }
    }

    fn branch_if_taken(&mut self, instruction: &Instruction) -> ForwardBranch {
        if instruction.is_jcc_short_or_near() {
            return self.asm.branch_if(instruction.condition_code());
        }
        self.addends.forget(RCX);
        self.asm.fetch(RCX, home_of(RCX));
        if instruction.is_loop() {
            self.asm.lea(RCX, at(RCX, -1));
            self.asm.put(home_of(RCX), RCX);
        }
        self.asm.branch_if_rcx_zero(!instruction.is_loop())
    }

    /// Ends a block whose last instruction is followed by the one at `next`.
    pub fn fall_through(&mut self, next: i64) {
        self.position.offset = next as u16;
        self.go_to(next, LastBranch::Nothing);
    }

    pub fn finish(&mut self) {
        for SideExit { branch, from, target, is_logged } in std::mem::take(&mut self.side_exits) {
            self.asm.island(false);
            let branch_end = self.asm.bind(branch);
            self.position = from;
            if is_logged {
                self.link(target, Some(branch_end));
            } else {
                self.go_to(target, LastBranch::Taken);
            }
        }
        self.asm.island(false);
        for &(site, exit) in &self.asm.guard_exits {
            self.sites.exits[(site - self.sites.base) as usize].exit = exit;
        }
    }

    /// Stores the return address below the stack, and leaves it in RCX.
    fn push_return_address(&mut self, decoded: &Decoded, sharing: &Sharing) {
        let top = self.host_operand(decoded, decoded.access, sharing);
        self.addends.forget(RCX);
        self.linear_address(RCX, decoded.instruction.next_ip() as i64);
        self.asm.store(top, RCX);
    }

    /// Leaves to step the instruction unless the address at `home` is canonical.
    fn require_canonical(&mut self, home: Home) {
        let address = self.asm.borrow(home, R14);
        let bias = (self.asm.pass_value() as u32) << 1 | 1;
        self.addends.forget(RCX);
        self.asm.set(RCX, bias);
        self.asm.rotate_right(RCX, RCX, 64 - 47);
        self.asm.lea(RCX, indexed(RCX, address, 1, 0));
        self.asm.rotate_right(RCX, RCX, 48);
        self.asm.low_word(RCX);
        self.guard(ExitReason::Step(None));
    }

    /// Logs a record and jumps to `target`, an offset from this block's page.
    fn go_to(&mut self, target: i64, last: LastBranch) {
        let records = self.log_direct(target, last);
        if !(0..PAGE_SIZE as i64).contains(&target) {
            self.linear_address(R14, target);
            return self.jump_to_r14(records, 0, self.direct_target());
        }
        self.settle_stack();
        match self.entry_at(target) {
            Some(entry) => _ = self.asm.jump(entry + PAGE_CHECK_SIZE),
            None => self.link(target, None),
        }
    }

    /// Leaves to have the block at `target` linked: to the branch that ends at `branch_end`, or else here.
    fn link(&mut self, target: i64, branch_end: Option<u32>) {
        self.position = Position::start(target as u16);
        let exit = self.asm.exit(self.sites.next_exit());
        self.add_site(ExitReason::Link, exit, branch_end.unwrap_or(0));
    }

    /// The entry of the block at an `offset` within this page, if there is one yet.
    fn entry_at(&self, offset: i64) -> Option<u32> {
        match self.own_entry {
            Some((own, entry)) if i64::from(own) == offset => Some(entry),
            _ => self.table.entry(offset as u16),
        }
    }

    /// Writes the records of a branch whose target is known, and returns their number.
    fn log_direct(&mut self, target: i64, last: LastBranch) -> usize {
        // A call's record holds its return address, so its target needs another.
        let record = usize::from(
            self.options.logs_targets && matches!(last, LastBranch::Branch(Kind::Call)),
        );
        if self.options.logs_targets {
            match last {
                LastBranch::Nothing => self.asm.set(RCX, 0),
                _ => self.linear_address(RCX, target),
            }
            self.log_address(record, RCX);
        }
        if record == 1 {
            self.log_tag(1, Branch::tag(Outcomes::NONE, Kind::Conditional, 0));
        }
        self.log_tag(0, self.tag(last));
        record + 1
    }

    fn log_r14(&mut self, kind: Kind) {
        self.log_address(0, R14);
        self.log_tag(0, self.tag(LastBranch::Branch(kind)));
    }

    fn direct_target(&self) -> Target {
        if self.options.is_near_hole { Target::Any } else { Target::Direct }
    }

    fn jump_to_r14(&mut self, records: usize, stack_change: i32, target: Target) {
        self.leave_block(records, stack_change, target);
        if target == Target::Direct {
            let exit = self.asm.exit(self.sites.next_exit());
            self.add_site(ExitReason::LinkEntry, exit, 0);
        } else {
            self.through_jump_cache(Transfer::Jump);
        }
    }

    /// `next` is the offset of the return address.
    fn call_r14(&mut self, records: usize, next: i64, target: Target) {
        self.settle_stack();
        let after_call = self.asm.set_to_code_address(R15);
        self.asm.low_word(STACK);
        self.asm.store(return_cache_slot(self.privilege()), R15);
        self.leave_block(records, -8, target);
        let unlinked = (target == Target::Direct).then(|| self.asm.call());
        if unlinked.is_none() {
            self.through_jump_cache(Transfer::Call);
        }
        self.asm.bind(after_call);
        let in_page = next < PAGE_SIZE as i64;
        let entry = in_page.then(|| self.entry_at(next)).flatten();
        let jump = self.asm.jump(entry.unwrap_or(lookup_routine(self.privilege())));
        if in_page && entry.is_none() {
            self.waiting_calls.push((next as u16, jump));
        }
        if let Some(call) = unlinked {
            self.asm.island(false);
            let (exit, call_end) = (self.asm.here(), self.asm.bind(call));
            self.asm.append(POP_RCX);
            self.asm.exit(self.sites.next_exit());
            self.add_site(ExitReason::LinkEntry, exit, call_end);
        }
    }

    fn through_jump_cache(&mut self, how: Transfer) {
        self.asm.low_word(R14);
        self.asm.transfer(how, jump_cache_slot(self.privilege()));
    }

    /// Completes a branch to R14, but for the jump. If that address may not be canonical, R15 names a
    /// site that says how to take the branch back.
    fn leave_block(&mut self, records: usize, stack_change: i32, target: Target) {
        let stack_change = stack_change + i32::from(self.position.stack);
        self.move_stack(stack_change);
        if records > 1 {
            self.commit_record();
        }
        if target == Target::Any {
            self.asm.set(R15, self.sites.next_exit());
            let reason = ExitReason::BadTarget { records: records as u8, stack_change };
            self.add_site(reason, self.asm.here(), 0);
        }
    }

    fn tag(&self, last: LastBranch) -> u16 {
        let Position { outcomes, retired, .. } = self.position;
        match last {
            LastBranch::Nothing => Branch::tag(outcomes, Kind::Conditional, retired),
            LastBranch::Taken => Branch::tag(outcomes.then(true), Kind::Conditional, retired + 1),
            LastBranch::Branch(kind) => Branch::tag(outcomes, kind, retired + 1),
        }
    }

    /// Must come before the record's tag, which replaces the address's upper bytes.
    fn log_address(&mut self, record: usize, address: Register) {
        self.asm.store(log_byte(record * RECORD_SIZE), address);
    }

    fn log_tag(&mut self, record: usize, tag: u16) {
        let place = log_byte(record * RECORD_SIZE + Branch::TAG_OFFSET);
        self.asm.store_word(place, tag);
    }

    pub fn commit_record(&mut self) {
        self.asm.lea(LOG_POSITION, at(LOG_POSITION, RECORD_SIZE as i64));
    }
}

fn log_byte(offset: usize) -> MemoryOperand {
    element(offset_of!(Frame, log) + LOG_RECORDS * RECORD_SIZE + offset, LOG_POSITION, 1)
}

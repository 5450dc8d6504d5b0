//! Emits a block's entry and its branches, with their log records.

use std::mem::offset_of;

use flow::{Branch, Kind, Outcomes};
use iced_x86::Register::{ECX, R14, R15, RCX};
use iced_x86::{Code, Instruction, MemoryOperand, Register};
use x86::PAGE_SIZE;

use super::address::{PAGE, home_of};
use super::assembler::{ForwardBranch, at, element, field, indexed};
use super::decode::{Class, Decoded};
use super::emitter::Emitter;
use super::shared_checks::Sharing;
use super::site::{ExitReason, Position};
use crate::jit::arena::CODE_OFFSET;
use crate::jit::code_cache::BlockTable;
use crate::jit::frame::{Frame, Home, LOG_POSITION, LOG_RECORDS};
use crate::jit::tlb::Tlb;

/// A block's entry sets the page from R14. Jumps from the same page skip these bytes.
pub const PAGE_SETUP_SIZE: u32 = 12;

const RECORD_SIZE: usize = size_of::<Branch>();

/// The side of a conditional branch that leaves the block.
pub struct SideExit {
    branch: ForwardBranch,
    from: Position,
    taken: bool,
    target: i64,
}

/// What a branch out of a block logs, after the conditional branches on the way.
#[derive(Clone, Copy)]
enum LastBranch {
    /// Nothing: the instruction at the position is the next block's.
    Nothing,
    Conditional {
        taken: bool,
    },
    Branch(Kind),
}

impl Emitter<'_> {
    /// Emits the start of a block, and returns the code offset of its entry.
    pub fn entry(&mut self) -> u32 {
        self.asm.island(true);
        let log_full = self.asm.here();
        self.exit(ExitReason::LogFull);
        let entry = self.asm.here();
        let page = MemoryOperand::with_base_displ_size(R14, -i64::from(self.position.offset), 8);
        self.asm.lea(RCX, page);
        self.asm.put(PAGE, RCX);
        debug_assert_eq!(self.asm.here(), entry + PAGE_SETUP_SIZE);
        self.asm.page_number(LOG_POSITION);
        self.asm.loop_if_rcx_zero(log_full);
        self.own_entry = Some((self.position.offset, entry));
        entry
    }

    /// Makes sure that the next page is still the one whose table had `generation`.
    pub fn check_next_page(&mut self, generation: u32) {
        let reason = ExitReason::NextPage { generation };
        self.linear_address(R14, PAGE_SIZE as i64);
        self.probe_code(reason);
        self.asm.load(ECX, indexed(R15, R14, 4, offset_of!(BlockTable, generation) as i64));
        self.exit_unless(generation, reason);
    }

    /// Emits a branch, and returns the page offset of the next instruction if the block continues.
    pub fn branch(&mut self, decoded: &Decoded, sharing: &Sharing, last: bool) -> Option<i64> {
        let instruction = &decoded.instruction;
        let (next, target) =
            (instruction.next_ip() as i64, instruction.near_branch_target() as i64);
        match decoded.class {
            Class::Conditional => {
                // The straight path is the taken side of a backward branch, and else the other side.
                let stays = last && target < next;
                let (stay, leave) = if stays { (target, next) } else { (next, target) };
                let branch = self.branch_if(instruction, !stays);
                let from = self.position;
                self.side_exits.push(SideExit { branch, from, taken: !stays, target: leave });
                if !last {
                    self.position.outcomes = from.outcomes.then(false);
                    return Some(next);
                }
                self.go_to(stay, LastBranch::Conditional { taken: stays }, 0);
            }
            Class::Jump if !last => return Some(target),
            Class::Jump => self.go_to(target, LastBranch::Branch(Kind::Conditional), 0),
            Class::Call => {
                self.push_return_address(decoded, sharing);
                // A call to the next instruction only reads its own address, and never returns.
                if target == next {
                    if self.logs_targets {
                        self.go_to(target, LastBranch::Branch(Kind::Conditional), -8);
                        return None;
                    }
                    self.move_stack(-8);
                    return Some(next);
                }
                self.log_address(0, RCX);
                self.go_to(target, LastBranch::Branch(Kind::Call), -8);
            }
            Class::IndirectCall => {
                // The target comes first: if it faults, nothing may have been pushed.
                let (source, entry) = (self.source(decoded), field(offset_of!(Frame, callee)));
                self.asm.fetch(R14, source);
                self.find_block();
                self.asm.store(entry, RCX);
                self.push_return_address(decoded, sharing);
                self.log_address(0, RCX);
                self.log_tag(0, self.tag(LastBranch::Branch(Kind::Call)));
                self.asm.fetch(R14, source);
                self.log_address(1, R14);
                self.log_tag(1, Branch::tag(Outcomes::NONE, Kind::Jump, 0));
                self.commit(2, -8);
                self.asm.emit(Instruction::with1(Code::Jmp_rm64, entry));
            }
            Class::IndirectJump => {
                match decoded.access {
                    Some(_) => self.pop_into(Home::Host(R14), decoded, sharing),
                    None => self.asm.fetch(R14, home_of(instruction.op0_register())),
                }
                self.log_and_go_to_r14(Kind::Jump, 0);
            }
            _ => {
                self.pop_into(Home::Host(R14), decoded, sharing);
                self.log_and_go_to_r14(Kind::Return, instruction.stack_pointer_increment());
            }
        }
        None
    }

    /// Branches forward if the conditional `instruction` is `taken`.
    fn branch_if(&mut self, instruction: &Instruction, taken: bool) -> ForwardBranch {
        if instruction.is_jcc_short_or_near() {
            return self.asm.branch_if(instruction.condition_code(), taken);
        }
        self.asm.fetch(RCX, home_of(RCX));
        if instruction.is_loop() {
            self.asm.lea(RCX, at(RCX, -1));
            self.asm.put(home_of(RCX), RCX);
        }
        self.asm.branch_if_rcx_zero(taken != instruction.is_loop())
    }

    /// Ends a block whose last instruction is followed by the one at `next`.
    pub fn fall_through(&mut self, next: i64) {
        self.position.offset = next as u16;
        self.go_to(next, LastBranch::Nothing, 0);
    }

    pub fn finish(&mut self) {
        for SideExit { branch, from, taken, target } in std::mem::take(&mut self.side_exits) {
            self.asm.island(false);
            self.asm.bind(branch);
            self.position = from;
            self.go_to(target, LastBranch::Conditional { taken }, 0);
        }
        self.asm.island(false);
        for &(site, exit) in &self.asm.guard_exits {
            self.sites.exits[(site - self.sites.base) as usize].exit = exit;
        }
    }

    /// Stores the return address below the stack, and leaves it in RCX.
    fn push_return_address(&mut self, decoded: &Decoded, sharing: &Sharing) {
        let top = self.host_operand(decoded.access, sharing);
        self.linear_address(RCX, decoded.instruction.next_ip() as i64);
        self.asm.store(top, RCX);
    }

    /// Logs a record and jumps to `target`, an offset from this block's page.
    fn go_to(&mut self, target: i64, last: LastBranch, stack_change: i32) {
        let records = self.log_direct(target, last);
        if !(0..PAGE_SIZE as i64).contains(&target) {
            self.linear_address(R14, target);
            return self.go_to_r14(records, stack_change);
        }
        self.commit(records, stack_change);
        let entry = match self.own_entry {
            Some((offset, entry)) if i64::from(offset) == target => Some(entry),
            _ => self.table.entry(target as u16),
        };
        if let Some(entry) = entry {
            self.asm.jump(entry + PAGE_SETUP_SIZE);
        } else {
            self.position = Position::start(target as u16);
            self.exit(ExitReason::Link);
        }
    }

    /// Writes the records of a branch whose target is known, and returns their number.
    fn log_direct(&mut self, target: i64, last: LastBranch) -> usize {
        // A call's record holds its return address, so its target needs another.
        let record =
            usize::from(self.logs_targets && matches!(last, LastBranch::Branch(Kind::Call)));
        if self.logs_targets {
            match last {
                LastBranch::Nothing | LastBranch::Conditional { taken: false } => {
                    self.asm.set(RCX, 0)
                }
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

    fn log_and_go_to_r14(&mut self, kind: Kind, stack_change: i32) {
        self.log_address(0, R14);
        self.log_tag(0, self.tag(LastBranch::Branch(kind)));
        self.go_to_r14(1, stack_change);
    }

    fn go_to_r14(&mut self, records: usize, stack_change: i32) {
        self.find_block();
        self.commit(records, stack_change);
        self.asm.emit(Instruction::with1(Code::Jmp_rm64, RCX));
    }

    /// Sets RCX to the code for the address in R14. A branch that misses the TLB is stepped.
    fn find_block(&mut self) {
        self.probe_code(ExitReason::Step(None));
        self.asm.load(ECX, indexed(R15, R14, 4, 0));
        self.asm.lea(RCX, element(CODE_OFFSET, RCX, 1));
    }

    fn probe_code(&mut self, reason: ExitReason) {
        self.probe(R14, 1, Tlb::CODE, reason);
    }

    fn tag(&self, last: LastBranch) -> u16 {
        let Position { outcomes, retired, .. } = self.position;
        match last {
            LastBranch::Nothing => Branch::tag(outcomes, Kind::Conditional, retired),
            LastBranch::Conditional { taken } => {
                Branch::tag(outcomes.then(taken), Kind::Conditional, retired + 1)
            }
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

    /// Commits a branch. Until now, its records lay beyond the log's end.
    fn commit(&mut self, records: usize, stack_change: i32) {
        self.asm.lea(LOG_POSITION, at(LOG_POSITION, (records * RECORD_SIZE) as i64));
        if stack_change != 0 {
            self.move_stack(stack_change);
        }
    }
}

fn log_byte(offset: usize) -> MemoryOperand {
    element(offset_of!(Frame, log) + LOG_RECORDS * RECORD_SIZE + offset, LOG_POSITION, 1)
}

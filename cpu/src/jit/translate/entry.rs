//! How a call, a return or a branch from another page finds its block.
//!
//! It puts its target in R14, and jumps to the entry of some block. That may be the wrong one, so
//! each entry checks R14, and goes to the lookup routine if it is not meant.
//!
//! | Branch | Goes to |
//! |---|---|
//! | Direct | the block that it has been linked to |
//! | Indirect | the jump cache's block for the low 16 bits of R14 |
//! | Return | the return cache's address for the low 16 bits of the guest's RSP, where a jump to a block follows the host's call |

use std::mem::offset_of;

use iced_x86::Register::{ECX, R14, R15, RCX};
use iced_x86::{Code, Instruction, MemoryOperand};
use x86::PAGE_SIZE;

use super::assembler::{Assembler, element, field, indexed};
use super::emitter::Emitter;
use super::site::{ExitReason, UNTRANSLATED_SITE};
use crate::jit::arena::CODE_OFFSET;
use crate::jit::code_cache::{BlockTable, TableKind};
use crate::jit::frame::{Frame, LOG_POSITION};
use crate::jit::tlb::{CodePage, Privilege, Tlb};

/// The size of an entry's check of R14, which jumps from the same page skip.
pub const PAGE_CHECK_SIZE: u32 = 27;

const ROUTINE_SIZE: u32 = 128;

/// The code offset of the routine that finds the block at R14 by the TLB.
pub fn lookup_routine(privilege: Privilege) -> u32 {
    privilege as u32 * ROUTINE_SIZE
}

/// The slot of the jump cache whose number is in RCX.
pub fn jump_cache_slot(privilege: Privilege) -> MemoryOperand {
    element(Tlb::offset(privilege) + offset_of!(Tlb, jump_cache), RCX, 8)
}

/// The slot of the return cache whose number is in RCX.
pub fn return_cache_slot(privilege: Privilege) -> MemoryOperand {
    element(Tlb::offset(privilege) + offset_of!(Tlb, return_cache), RCX, 8)
}

pub fn emit_lookup_routine(asm: &mut Assembler, privilege: Privilege) {
    asm.pad_to(lookup_routine(privilege));
    asm.reset_stack();
    asm.store(field(offset_of!(Frame, branch_site)), R15);
    asm.look_up(privilege, R14, Tlb::CODE);
    asm.compare(R14, 1);
    asm.guard(UNTRANSLATED_SITE);
    asm.load(ECX, indexed(R15, R14, 4, 0));
    let has_no_block = asm.branch_if_rcx_zero(true);
    asm.lea(R15, element(CODE_OFFSET, RCX, 1));
    asm.low_word(R14);
    asm.store(jump_cache_slot(privilege), R15);
    asm.emit(Instruction::with1(Code::Jmp_rm64, R15));
    asm.bind(has_no_block);
    asm.exit(UNTRANSLATED_SITE);
    asm.island(false);
}

impl Emitter<'_> {
    /// Emits the start of a block, and returns the code offset of its entry.
    pub fn entry(&mut self) -> u32 {
        let privilege = self.privilege();
        let other_page = self.asm.here();
        self.asm.jump(lookup_routine(privilege));
        let log_full = self.asm.here();
        self.exit(ExitReason::LogFull);
        self.asm.island(self.options.kind != TableKind::Window);

        let entry = self.asm.here();
        self.asm.reset_stack();
        self.asm.load(RCX, field(self.options.code_page() + offset_of!(CodePage, tag)));
        let distance = self.asm.pass_value() - i64::from(self.position.offset);
        self.asm
            .lea(RCX, MemoryOperand::with_base_index_scale_displ_size(RCX, R14, 1, distance, 8));
        self.asm.loop_unless_rcx_passes(other_page);
        assert_eq!(self.asm.here(), entry + PAGE_CHECK_SIZE);

        self.commit_record();
        self.asm.page_number(LOG_POSITION);
        self.asm.loop_if_rcx_zero(log_full);
        self.own_entry = Some((self.position.offset, entry));
        entry
    }

    /// Makes sure that the next page is still the one whose table had `generation`.
    pub fn check_next_page(&mut self, generation: u32) {
        let reason = ExitReason::NextPage { generation };
        self.linear_address(R14, PAGE_SIZE as i64);
        self.probe(R14, 1, Tlb::CODE, reason);
        self.asm.load(ECX, indexed(R15, R14, 4, offset_of!(BlockTable, generation) as i64));
        self.exit_unless(generation, reason);
    }
}

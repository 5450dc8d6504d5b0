//! Turns 64-bit guest code into host code, a block at a time.
//!
//! A block lies in one physical page and knows nothing of its linear address. The guest's status
//! flags stay in the host's, and a guest instruction changes nothing until all its checks have
//! passed, so every exit finds the precise state before one guest instruction.

mod address;
mod assembler;
mod branches;
mod decode;
mod emitter;
mod encode;
mod entry;
mod exceptions;
mod native;
mod shared_checks;
pub mod site;
mod spilled;
mod strings;
mod window;

use std::mem::offset_of;

use iced_x86::{Instruction, InstructionInfoFactory, InstructionInfoOptions, OpAccess, Register};

use self::assembler::{Assembler, at};
pub use self::assembler::{exit, jump};
pub use self::decode::writes;
use self::decode::{Block, effects};
use self::emitter::Emitter;
pub use self::entry::{PAGE_CHECK_SIZE, lookup_routine};
pub use self::exceptions::Exceptions;
pub use self::native::is_high_byte;
use self::native::{emit_native, set_memory_operand};
use self::shared_checks::CheckPlanner;
use self::site::{Position, STUB_SITE, Sites};
use crate::fpu::Xfeatures;
use crate::jit::allowlist::memory_operand;
use crate::jit::code_cache::{BlockTable, TableId, TableKind};
use crate::jit::frame::Home;
use crate::jit::tlb::{CodePage, Privilege, Tlb};

/// How a block is entered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Variant {
    /// Through its page's table.
    Normal,
    /// Through its page's table, and its one instruction ends in the page with this generation.
    Straddling { next_generation: u32 },
    /// From the middle of a block whose shared check failed. It checks each access by itself.
    Unshared,
}

/// Where a block starts, and what it may assume.
#[derive(Clone, Copy)]
pub struct BlockOptions {
    pub table: TableId,
    pub start: Position,
    pub variant: Variant,
    pub kind: TableKind,
    pub loaded_xfeatures: Xfeatures,
    /// The log must have the target of every taken branch.
    pub logs_targets: bool,
    /// A direct branch from its page may lead to a non-canonical address.
    pub is_near_hole: bool,
}

impl BlockOptions {
    /// The offset in the frame of the block's [`CodePage`].
    fn code_page(&self) -> usize {
        let pages = Tlb::offset(self.kind.privilege()) + offset_of!(Tlb, code_pages);
        pages + self.table.index() * size_of::<CodePage>()
    }

    /// The home of its page's address, which is the base of RIP-relative ones.
    fn page(&self) -> Home {
        Home::Frame(self.code_page() + offset_of!(CodePage, address))
    }
}

/// Each method that generates code takes the code offset for it, and leaves it in `code`.
pub struct Translator {
    asm: Assembler,
    factory: InstructionInfoFactory,
    block: Block,
    planner: CheckPlanner,
    /// For each call of the last block whose return address has none: that offset, and the code
    /// offset of the jump to which the host's call returns.
    pub waiting_calls: Vec<(u16, u32)>,
}

impl Translator {
    pub fn new() -> Self {
        Self {
            asm: Assembler::new(),
            factory: InstructionInfoFactory::new(),
            block: Block::default(),
            planner: CheckPlanner::default(),
            waiting_calls: Vec::new(),
        }
    }

    #[cfg(test)]
    pub fn switch_guards(&mut self) {
        self.asm.guards_with_loop ^= true;
    }

    pub fn code(&self) -> &[u8] {
        self.asm.code()
    }

    /// Decodes a block from the start of `bytes`, and returns how many of them it depends on:
    /// none, if they do not hold a whole instruction.
    pub fn decode(
        &mut self,
        bytes: &[u8],
        options: &BlockOptions,
        exceptions: &Exceptions,
    ) -> usize {
        self.block.decode(&mut self.factory, bytes, options, exceptions);
        self.block.end - usize::from(options.start.offset)
    }

    /// Generates the block that was decoded last, and returns the code offset of its entry.
    pub fn block(
        &mut self,
        origin: u32,
        options: &BlockOptions,
        table: &BlockTable,
        sites: &mut Sites,
    ) -> u32 {
        let instructions = &self.block.instructions;
        self.asm.start(origin);
        let mut emitter = Emitter {
            asm: &mut self.asm,
            sites,
            table,
            options,
            own_entry: None,
            position: options.start,
            xfeatures: options.loaded_xfeatures,
            addends: Default::default(),
            small: 0,
            has_logged_ahead: false,
            side_exits: Vec::new(),
            waiting_calls: &mut self.waiting_calls,
        };
        if options.variant == Variant::Unshared || options.kind == TableKind::Window {
            self.planner.plan_unshared(instructions);
        } else {
            self.planner.plan_shared(instructions, options.page());
        }
        let entry = if options.variant == Variant::Unshared { origin } else { emitter.entry() };
        if let Variant::Straddling { next_generation } = options.variant {
            emitter.check_next_page(next_generation);
        }
        let mut next = None;
        for (index, (decoded, sharing)) in instructions.iter().zip(&self.planner.plan).enumerate() {
            next = emitter.instruction(decoded, sharing, instructions.get(index + 1));
        }
        if let Some(next) = next {
            emitter.fall_through(next);
        }
        emitter.finish();
        entry
    }

    /// Generates the code for offset 0.
    pub fn lookup_routines(&mut self) {
        self.asm.start(0);
        entry::emit_lookup_routine(&mut self.asm, Privilege::Kernel);
        entry::emit_lookup_routine(&mut self.asm, Privilege::User);
    }

    /// Generates a stub, which runs one native instruction on the bytes that R15 points to.
    pub fn stub(&mut self, origin: u32, instruction: &Instruction) {
        let (accesses, _) = effects(&mut self.factory, instruction);
        let memory = memory_operand(instruction).map(|_| at(Register::R15, 0));
        self.asm.start(origin);
        emit_native(&mut self.asm, instruction, &accesses, memory);
        self.asm.exit(STUB_SITE);
    }

    /// How `instruction` accesses its `operand`.
    pub fn access(&mut self, instruction: &Instruction, operand: u32) -> OpAccess {
        let options =
            InstructionInfoOptions::NO_MEMORY_USAGE | InstructionInfoOptions::NO_REGISTER_USAGE;
        self.factory.info_options(instruction, options).op_access(operand)
    }
}

/// What all the instructions that one stub can run have in common.
pub fn stub_key(instruction: &Instruction) -> Instruction {
    let mut key = *instruction;
    if memory_operand(instruction).is_some() {
        set_memory_operand(&mut key, at(Register::RAX, 0));
    }
    key
}

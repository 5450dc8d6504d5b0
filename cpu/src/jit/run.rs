//! Enters translated code: at the start of a block, after an exit, or in a stub.

use iced_x86::Instruction;
use memory::RamSlice;
use x86::{Gpr, PAGE_SIZE, VcpuState, Vector};

use super::code_cache::TableKind;
use super::frame::SplitFlags;
use super::translate::site::UNTRANSLATED_SITE;
use super::traps::TRAP_SITE;
use super::{ExitReason, Jit, Position, Privilege, Site, TableId};
use crate::fpu::{Fpu, Xfeatures};

/// The widest operand of a native instruction.
pub const MAX_OPERAND: usize = 32;

/// How translated code came back.
pub enum BlockExit {
    /// RIP is at code whose block has to be looked up or translated.
    Untranslated,
    /// The instruction at `position` raised the exception with this `vector` on the host.
    Trap { table: TableId, position: Position, vector: u8 },
    /// The window may lack a page that the instruction at `position` needs.
    WindowFault { table: TableId, position: Position },
    /// The block left by itself, at the [site](Jit::site) with this number.
    Site(u32),
}

/// How a block goes on after an exit.
pub enum Resume<'a> {
    /// After an [`ExitReason::TlbMiss`], with the bytes of the access.
    Ram(RamSlice<'a>),
    /// Likewise, with a copy of them.
    Copy([u8; MAX_OPERAND]),
    /// After an [`ExitReason::LoadFpu`], with these loaded as well as what it asked for.
    Fpu(Xfeatures),
    /// At the exit itself, which has been replaced by a jump.
    Redirected,
}

/// The memory operand of a stub.
pub enum StubOperand<'a> {
    None,
    Ram(RamSlice<'a>),
    /// A copy of the bytes at `address`, which the stub may change.
    Copy {
        address: u64,
        bytes: &'a mut [u8; MAX_OPERAND],
    },
}

/// The last exit of a block, as long as nothing else has run since.
#[derive(Clone, Copy)]
pub(super) struct LastExit {
    site: u32,
    /// The code cache's count of evictions at that time.
    evictions: u64,
    xfeatures: Xfeatures,
}

impl<'a> Jit<'a> {
    /// Runs blocks from RIP, which lies in the page of `table`. With `awaits_window`, STI exits.
    #[inline(always)]
    pub fn run(
        &mut self,
        table: TableId,
        state: &mut VcpuState,
        fpu: &mut Fpu,
        awaits_window: bool,
    ) -> BlockExit {
        let frame = &mut **self.arena;
        let Some(entry) = frame.tables[table.index()].entry((state.rip % PAGE_SIZE) as u16) else {
            return BlockExit::Untranslated;
        };
        (frame.r14, frame.fs_base, frame.gs_base) = (state.rip, state.fs.base, state.gs.base);
        frame.interrupt_window = awaits_window.into();
        let xfeatures = self.preloaded_xfeatures(Privilege::of(state));
        self.windows.load_base();
        self.move_log_end(-1);
        // SAFETY: a table's entry is live, and checks its page, the log's position and all that it
        // accesses. Only while a window is selected does the TLB have tables whose blocks use it.
        let site = unsafe { self.enter(entry, false, state, fpu, xfeatures) };
        self.exit_at(site, state, xfeatures)
    }

    /// Goes on with the block that left last, and with the general registers that it had then.
    ///
    /// Panics unless the block is still there, the log has room, and `how` gives what it asked for.
    #[inline(always)]
    pub fn resume(&mut self, how: Resume<'a>, state: &mut VcpuState, fpu: &mut Fpu) -> BlockExit {
        let last = self.live_exit().expect("a block that can resume");
        let (site, mut xfeatures) = (self.site(last.site), last.xfeatures);
        assert!(!self.log_is_full(), "the block has counted on room in the log");
        let code = match (site.reason, how) {
            (ExitReason::TlbMiss { check, .. }, Resume::Ram(bytes))
                if bytes.len() >= check.size.into() =>
            {
                self.arena.r15 = bytes.host_address().wrapping_sub(self.missed_address(&site));
                site.resume
            }
            (ExitReason::TlbMiss { check, .. }, Resume::Copy(bytes))
                if bytes.len() >= check.size.into() =>
            {
                let address = self.missed_address(&site);
                let copy = self.bounce_buffer(address);
                *copy = bytes;
                self.arena.r15 = (copy.as_ptr() as u64).wrapping_sub(address);
                site.resume
            }
            (ExitReason::TlbMiss { .. }, Resume::Redirected) => site.exit,
            (ExitReason::LoadFpu(needed), Resume::Fpu(more)) => {
                xfeatures = xfeatures | needed | more;
                site.resume
            }
            _ => panic!("the block has asked for something else"),
        };
        self.windows.load_base();
        // SAFETY: the block is live and has room to log. Its registers and the frame are as it left
        // them, since no other code has run, so its earlier checks hold. R15 leads to all the bytes
        // that the missed check covers, and they stay mapped for as long as this `Jit` lives.
        let site = unsafe { self.enter(code, true, state, fpu, xfeatures) };
        self.exit_at(site, state, xfeatures)
    }

    #[inline]
    pub fn site(&self, number: u32) -> Site {
        self.cache.site(number)
    }

    /// The linear address for which `site`, the last exit, missed the TLB.
    #[inline]
    pub fn missed_address(&self, site: &Site) -> u64 {
        match site.reason {
            ExitReason::TlbMiss { gpr: Some(number), .. } => self.exit_gpr[usize::from(number)],
            _ => self.arena.r14,
        }
    }

    /// The linear address of a `position` in the block that ran last, which is of this `table`. That may
    /// have been dropped since.
    #[inline]
    pub fn address_of(&self, privilege: Privilege, table: TableId, position: Position) -> u64 {
        let tlb = &self.arena.tlbs[privilege as usize];
        tlb.code_pages[table.index()].address.wrapping_add(position.offset.into())
    }

    /// The instruction that an [`ExitReason::Step`] at `site` names.
    #[inline]
    pub fn stepped_instruction(&self, site: &Site, index: u32) -> Instruction {
        self.cache.sites(site.exit).stepped[index as usize]
    }

    /// Runs one instruction on the host's CPU, or returns the vector of the exception that it raised
    /// there. That may drop any blocks.
    ///
    /// Panics if the allowlist refuses the instruction, or if `operand` is too short for it.
    pub fn run_stub(
        &mut self,
        instruction: &Instruction,
        mut operand: StubOperand<'_>,
        state: &mut VcpuState,
        fpu: &mut Fpu,
    ) -> Result<(), u8> {
        self.last_exit = None;
        let stub = self.cache.stub(self.arena, instruction);
        let (host_address, len) = match &operand {
            StubOperand::None => (0, 0),
            StubOperand::Ram(bytes) => (bytes.host_address(), bytes.len()),
            StubOperand::Copy { address, bytes } => {
                let copy = self.bounce_buffer(*address);
                *copy = **bytes;
                (copy.as_ptr() as u64, MAX_OPERAND)
            }
        };
        assert!(len >= stub.operand_size.into(), "the operand is too short");
        self.arena.r15 = host_address;
        // SAFETY: the stub is live, and R15 points to all the bytes that it accesses.
        if unsafe { self.enter(stub.entry, false, state, fpu, stub.xfeatures) } == TRAP_SITE {
            assert!(self.arena.r15 != Vector::PageFault as u64, "a stub has left its operand");
            return Err(self.arena.r15 as u8);
        }
        if let StubOperand::Copy { address, bytes } = &mut operand {
            **bytes = *self.bounce_buffer(*address);
        }
        Ok(())
    }

    /// The site of the last exit, unless its code may have been overwritten since.
    pub(super) fn last_site(&self) -> Option<Site> {
        self.live_exit().map(|exit| self.site(exit.site))
    }

    #[inline]
    fn live_exit(&self) -> Option<LastExit> {
        self.last_exit.filter(|exit| exit.evictions == self.cache.evictions())
    }

    /// The part of the bounce buffer that is aligned as `address` is.
    fn bounce_buffer(&mut self, address: u64) -> &mut [u8; MAX_OPERAND] {
        let buffer = &mut self.arena.bounce;
        let offset = address.wrapping_sub(buffer.as_ptr() as u64) as usize % MAX_OPERAND;
        buffer[offset..].first_chunk_mut().expect("room for two operands")
    }

    #[inline(always)]
    fn exit_at(&mut self, number: u32, state: &mut VcpuState, xfeatures: Xfeatures) -> BlockExit {
        self.last_exit = None;
        match number {
            UNTRANSLATED_SITE if x86::is_canonical(self.arena.r14) => self.go_to_r14(state),
            UNTRANSLATED_SITE => self.undo_branch(state),
            TRAP_SITE => self.trap(),
            _ => {
                match self.site(number).reason {
                    ExitReason::TlbMiss { .. } | ExitReason::LoadFpu(_) => {
                        self.exit_gpr = state.gpr
                    }
                    ExitReason::Link => self.move_log_end(1),
                    ExitReason::LinkEntry => {
                        self.link_entry(number);
                        return self.go_to_r14(state);
                    }
                    _ => {}
                }
                self.last_exit =
                    Some(LastExit { site: number, evictions: self.cache.evictions(), xfeatures });
                BlockExit::Site(number)
            }
        }
    }

    #[inline]
    fn go_to_r14(&mut self, state: &mut VcpuState) -> BlockExit {
        state.rip = self.arena.r14;
        self.move_log_end(1);
        BlockExit::Untranslated
    }

    /// Links the branch that has just left at `site`, if the TLB has its block. So one that runs only
    /// once is seldom linked.
    #[cold]
    fn link_entry(&mut self, site: u32) {
        let (privilege, target) =
            (self.cache.kind(self.site(site).table).privilege(), self.arena.r14);
        if let Some(table) = self.lookup_code(privilege, target) {
            // SAFETY: the site's block has only just run.
            unsafe { self.cache.link_entry(self.arena, site, table, (target % PAGE_SIZE) as u16) };
        }
    }

    /// A branch to a non-canonical address must fault before it has done anything.
    #[cold]
    fn undo_branch(&mut self, state: &mut VcpuState) -> BlockExit {
        let number = self.arena.branch_site as u32;
        let ExitReason::BadTarget { records, stack_change } = self.site(number).reason else {
            panic!("only a branch leads to a non-canonical address")
        };
        assert!(self.logged().len() + 1 >= records.into(), "the branch has logged");
        self.move_log_end(1 - i64::from(records));
        state[Gpr::Rsp] = state[Gpr::Rsp].wrapping_sub(stack_change as u64);
        BlockExit::Site(number)
    }

    #[cold]
    fn trap(&self) -> BlockExit {
        let (offset, vector) = (self.arena.r14 as u32, self.arena.r15 as u8);
        let (table, position) = self.cache.sites(offset).trapped_at(offset);
        let of_addresses = [Vector::StackFault, Vector::GeneralProtection, Vector::PageFault];
        if self.cache.kind(table) == TableKind::Window
            && of_addresses.iter().any(|&it| it as u8 == vector)
        {
            return BlockExit::WindowFault { table, position };
        }
        assert!(
            vector != Vector::PageFault as u8,
            "an access has left the bytes that were checked"
        );
        BlockExit::Trap { table, position, vector }
    }

    /// If it `resumes`, the general registers start as they were at the last exit.
    ///
    /// # Safety
    ///
    /// As for [`Arena::enter`](super::Arena::enter).
    #[inline(always)]
    unsafe fn enter(
        &mut self,
        code: u32,
        resumes: bool,
        state: &mut VcpuState,
        fpu: &mut Fpu,
        xfeatures: Xfeatures,
    ) -> u32 {
        let x87 = xfeatures.contains(Xfeatures::X87);
        let frame = &mut **self.arena;
        frame.flags = SplitFlags::split(state.rflags);
        frame.missing_xfeatures = xfeatures.missing();
        if x87 {
            frame.x87_instruction = fpu.fxsave.instruction;
            frame.x87_operand = fpu.fxsave.operand;
        }
        let initial = resumes.then_some(&self.exit_gpr);
        // SAFETY: the caller's promise.
        let site = unsafe { self.arena.enter(code, initial, &mut state.gpr, fpu, xfeatures) };
        state.rflags = self.arena.flags.join();
        if x87 {
            // The host's CPU has stored host addresses there.
            fpu.fxsave.instruction = self.arena.x87_instruction;
            fpu.fxsave.operand = self.arena.x87_operand;
        }
        site
    }
}

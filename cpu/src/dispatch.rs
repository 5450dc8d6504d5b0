//! Finds or translates the block at RIP, runs it, and handles the exit at which it ends.

use flow::Kind;
use x86::{CodeSize, Exception, Gpr, MAX_INSTRUCTION_LENGTH, PAGE_SIZE, Vector, rest_of_page};

use crate::fpu::Xfeatures;
use crate::jit::{
    BlockExit, Check, ExitReason, MAX_OPERAND, Position, Privilege, Resume, Site, TableId, Variant,
};
use crate::vcpu::{Core, Fallible};

/// The most guest bytes that one block spans.
const BLOCK_WINDOW: usize = 1024;

impl<'a> Core<'a> {
    /// Runs translated code until it exits, and steps one instruction if that was the reason.
    #[inline(always)]
    pub fn advance(&mut self) -> Fallible {
        if self.state.cpl() == 3 {
            self.choose_window();
        }
        if !self.can_translate() {
            return self.step();
        }
        let preloaded = self.jit.preloaded_xfeatures(Privilege::of(self.state));
        if preloaded != Xfeatures::NONE && !Xfeatures::enabled(self.state).contains(preloaded) {
            self.jit.stop_preloading();
        }
        match self.find_block()? {
            // The block is looked up again, since delivering flow may drop it.
            Some(_) if self.report_code_pages() => Ok(()),
            Some(table) => self.run_blocks(table),
            None => self.step(),
        }
    }

    fn can_translate(&self) -> bool {
        let (state, flags) = (&self.state, self.state.rflags);
        let plain = match state.cpl() {
            0 => true,
            3 => !(flags.alignment_check() && state.cr0.alignment_mask()),
            _ => false,
        };
        // A block would clear RF before it came to step an instruction with a breakpoint.
        let resumes = flags.resume() && self.has_breakpoints();
        let steps = flags.trap() || resumes || self.events.shadow || self.slice.steps;
        plain && state.code_size() == CodeSize::Bits64 && !steps
    }

    /// The table that has the block at RIP, unless that instruction has to be stepped this time.
    #[inline]
    fn find_block(&mut self) -> Fallible<Option<TableId>> {
        let Some(table) = self.code_page(self.state.rip)? else { return Ok(None) };
        let offset = (self.state.rip % PAGE_SIZE) as u16;
        let exists = self.jit.has_block(table, offset)
            || self.translate(table, Position::start(offset), Variant::Normal);
        Ok(exists.then_some(table))
    }

    /// Translates the block at RIP. Says whether it has, and has dropped none of the page's others.
    #[cold]
    fn translate(&mut self, table: TableId, start: Position, variant: Variant) -> bool {
        if !self.jit.reserve() {
            return false;
        }
        let generation = self.jit.generation(table);
        let physical = self.jit.physical(table) + u64::from(start.offset);
        let head = rest_of_page(physical).min(BLOCK_WINDOW);
        let mut bytes = [0; BLOCK_WINDOW];
        self.ram.read_page(physical, &mut bytes[..head]);
        let used = self.jit.decode(table, &bytes[..head], start, variant);
        if variant == Variant::Normal {
            self.note_new_code(table, self.state.rip);
        }
        let unchanged = if used > 0 {
            self.watch(physical, &bytes[..used])
        } else if variant == Variant::Normal {
            let next_page = self.state.rip.wrapping_add(head as u64);
            let Ok(Some(next)) = self.code_page(next_page) else { return false };
            self.note_new_code(next, next_page);
            let variant = Variant::Straddling { next_generation: self.jit.generation(next) };
            let next_physical = self.jit.physical(next);
            self.ram.read_page(next_physical, &mut bytes[head..MAX_INSTRUCTION_LENGTH]);
            let used = self.jit.decode(table, &bytes[..MAX_INSTRUCTION_LENGTH], start, variant);
            used > head
                && self.watch(physical, &bytes[..head])
                && self.watch(next_physical, &bytes[head..used])
        } else {
            false
        };
        if unchanged && self.jit.generation(table) == generation {
            self.jit.install();
        }
        // This variant is not reported, so it must be of the same bytes as its block.
        if variant == Variant::Unshared && self.trace.reports_code_pages {
            self.ram.code_watch().wait_for_stores();
        }
        self.apply_invalidations();
        unchanged && self.jit.generation(table) == generation
    }

    /// Has writes to the bytes at `physical` reported, and says whether they still are `expected`.
    fn watch(&self, physical: u64, expected: &[u8]) -> bool {
        self.ram.code_watch().watch(physical..physical + expected.len() as u64, self.invalidations);
        let current = &mut [0; BLOCK_WINDOW][..expected.len()];
        self.ram.read_page(physical, current);
        current == expected
    }

    #[inline(always)]
    fn run_blocks(&mut self, table: TableId) -> Fallible {
        let (resumes, logged) = (self.state.rflags.resume(), self.jit.logged().len());
        self.state.rflags.set_resume(false);
        let mut exit = self.jit.run(table, self.state, self.fpu, self.slice.awaits_window);
        let last = loop {
            let site = match exit {
                BlockExit::Site(number) => self.jit.site(number),
                _ => break None,
            };
            let Some(how) = self.prepare_resume(&site) else {
                self.stop_at(site.table, site.position);
                break Some(site);
            };
            exit = self.jit.resume(how, self.state, self.fpu);
        };
        if let BlockExit::Trap { table, position, .. }
        | BlockExit::WindowFault { table, position } = exit
        {
            self.stop_at(table, position);
        }
        let records = self.jit.logged().len() - logged;
        if self.state.cpl() == 3 {
            self.credit_window(records);
        }
        // RF lasts until an instruction has retired, and the log has each that has.
        if resumes && records == 0 {
            self.state.rflags.set_resume(true);
        }
        match exit {
            BlockExit::Trap { vector, .. } => Err(self.exception_for_trap(vector)),
            BlockExit::WindowFault { .. } => self.handle_window_fault(),
            _ => last.map_or(Ok(()), |site| self.handle_exit(&site)),
        }
    }

    /// What the block needs to go on after the exit at `site`, if it can.
    #[inline]
    fn prepare_resume(&mut self, site: &Site) -> Option<Resume<'a>> {
        match site.reason {
            ExitReason::TlbMiss { check, .. } => {
                let resume = self.resolve_miss(self.jit.missed_address(site), check);
                // The check may cover more than is accessed. A true hit is found again by stepping.
                self.slice.watchpoint_hit = None;
                resume.or_else(|| {
                    (check.shared && self.unshare_checks(site)).then_some(Resume::Redirected)
                })
            }
            ExitReason::LoadFpu(needed) => {
                let enabled = Xfeatures::enabled(self.state);
                enabled.contains(needed).then_some(Resume::Fpu(enabled.within(Xfeatures::VECTORS)))
            }
            _ => None,
        }
    }

    /// Handles an exit after which the block does not resume.
    fn handle_exit(&mut self, site: &Site) -> Fallible {
        match site.reason {
            ExitReason::LogFull => Ok(()),
            ExitReason::Link => self.find_block().map(|_| self.jit.link()),
            ExitReason::NextPage { generation } => {
                let next = self.code_page((self.state.rip | (PAGE_SIZE - 1)).wrapping_add(1))?;
                if next.is_none_or(|next| self.jit.generation(next) != generation) {
                    self.jit.drop_table(site.table);
                }
                // The block may never get further: if both pages are one frame, the TLB holds only either.
                self.step()
            }
            ExitReason::Step(Some(index)) => {
                let mut instruction = self.jit.stepped_instruction(site, index);
                instruction.set_ip(self.state.rip);
                self.step_decoded(instruction)
            }
            _ => self.step(),
        }
    }

    /// Moves RIP to `position`, and logs what its block has run.
    #[inline]
    fn stop_at(&mut self, table: TableId, position: Position) {
        self.state.rip = self.jit.address_of(Privilege::of(self.state), table, position);
        self.state[Gpr::Rsp] = self.state[Gpr::Rsp].wrapping_add_signed(position.stack.into());
        if position.retired > 0 {
            self.log(position.outcomes, Kind::Conditional, 0, position.retired);
        }
    }

    /// Finds the bytes for a check that missed the TLB, unless the access has to be stepped.
    #[inline]
    fn resolve_miss(&mut self, address: u64, check: Check) -> Option<Resume<'a>> {
        let (size, accessor) = (usize::from(check.size), self.accessor());
        if check.shared && size > rest_of_page(address) {
            return None;
        }
        // A write that may never happen must not make its page dirty.
        let span = self.span(address, size, check.write && !check.speculative, accessor).ok()?;
        let first = span.first.unwatched_ram()?;
        if check.speculative {
            self.lookup(address, size, true, accessor)?;
        }
        let Some(second) = span.second else { return Some(Resume::Ram(first)) };
        if let Some(both) = first.join(second.unwatched_ram()?) {
            return Some(Resume::Ram(both));
        } else if check.write {
            return None;
        }
        let mut bytes = [0; MAX_OPERAND];
        self.read_span(span, &mut bytes[..size]);
        Some(Resume::Copy(bytes))
    }

    /// Redirects a failed shared check to a version of its block that checks each access. Says whether it has.
    #[cold]
    fn unshare_checks(&mut self, site: &Site) -> bool {
        self.translate(site.table, site.position, Variant::Unshared)
    }

    /// The guest's form of the exception that one of its instructions raised on the host.
    pub fn exception_for_trap(&self, vector: u8) -> Exception {
        let passed_on =
            [Vector::DivideError, Vector::InvalidOpcode, Vector::X87Error, Vector::SimdError];
        match passed_on.into_iter().find(|&it| it as u8 == vector) {
            Some(Vector::SimdError) if !self.state.cr4.osxmmexcpt() => Exception::UD,
            Some(vector) => Exception::new(vector, 0),
            None => Exception::GP,
        }
    }
}

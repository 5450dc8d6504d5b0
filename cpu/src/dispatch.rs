//! Finds or makes the block at RIP, runs it, and serves the exit at which it ends.

#![allow(unsafe_code, reason = "translated code is entered from here")]

use flow::Kind;
use iced_x86::Instruction;
use x86::{CodeSize, Exception, MAX_INSTRUCTION_LENGTH, PAGE_SIZE, Vector};

use crate::code_cache::TableId;
use crate::fpu::Units;
use crate::host::TRAP_SITE;
use crate::host::frame::SplitFlags;
use crate::mmu::{Span, rest_of_page};
use crate::tlb::Privilege;
use crate::translate::site::{Check, Position, Request, Site, UNTRANSLATED_SITE};
use crate::translate::{PAGE_SETUP_SIZE, Setting, Variant, jump};
use crate::vcpu::{Core, Fallible};

/// The most guest bytes that one block spans.
const BLOCK_WINDOW: usize = 1024;

/// The widest operand of a native instruction.
const MAX_OPERAND: usize = 32;

impl Core<'_> {
    /// Runs the guest until Rust is needed, and for one more instruction if that was the reason.
    pub fn advance(&mut self) -> Fallible {
        if !self.can_translate() {
            return self.step();
        }
        let mut units = self.preloaded_units();
        if units != Units::NONE && !Units::enabled(self.state).contains(units) {
            self.cache.preloads_user_vectors = false;
            self.cache.drop_everything(self.arena);
            units = Units::NONE;
        }
        match self.block()? {
            // The block is looked up again, since delivering flow may drop it.
            Some(_) if self.report_code_pages() => Ok(()),
            Some(entry) => self.run_blocks(entry, units),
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
        // A block would forget RF before it came to step an instruction with a breakpoint.
        let resumes = flags.resume() && self.has_breakpoints();
        let steps = flags.trap() || resumes || self.latches.shadow || self.slice.steps;
        plain && state.code_size() == CodeSize::Bits64 && !steps
    }

    fn preloaded_units(&self) -> Units {
        Units::VECTORS
            .only_if(self.cache.preloads_user_vectors && self.privilege() == Privilege::User)
    }

    /// The entry of the block at RIP, unless that instruction has to be stepped this time.
    #[inline]
    fn block(&mut self) -> Fallible<Option<u32>> {
        let Some(table) = self.code_page(self.state.rip)? else { return Ok(None) };
        let offset = (self.state.rip % PAGE_SIZE) as u16;
        Ok(match self.arena.tables[table.0].blocks[usize::from(offset)] {
            0 => self.translate(table, Position::start(offset), Variant::Normal),
            entry => Some(entry),
        })
    }

    /// Translates the block at RIP. If that gives an entry, the page's older blocks still stand.
    #[cold]
    fn translate(&mut self, table: TableId, start: Position, variant: Variant) -> Option<u32> {
        if !self.cache.reserve(self.arena) {
            return None;
        }
        let generation = self.arena.tables[table.0].generation;
        let stands = |core: &Self| core.arena.tables[table.0].generation == generation;
        let (privilege, loaded_units) = (self.privilege(), self.preloaded_units());
        let logs_targets = self.cache.logs_targets();
        let mut setting = Setting { start, variant, privilege, loaded_units, logs_targets };
        let physical = self.cache.physical(table) + u64::from(start.offset);
        let head = rest_of_page(physical).min(BLOCK_WINDOW);
        let mut bytes = [0; BLOCK_WINDOW];
        self.ram.read_page(physical, &mut bytes[..head]);
        let used = self.cache.decode(table, &bytes[..head], &setting);
        if variant == Variant::Normal {
            self.cache.note_code(self.state.rip);
        }
        let unchanged = if used > 0 {
            self.watch(physical, &bytes[..used])
        } else if variant == Variant::Normal {
            let next = self.code_page(self.state.rip.wrapping_add(head as u64)).ok()??;
            self.cache.note_code(self.state.rip.wrapping_add(head as u64));
            let next_generation = self.arena.tables[next.0].generation;
            let next_physical = self.cache.physical(next);
            setting.variant = Variant::Straddling { next_generation };
            self.ram.read_page(next_physical, &mut bytes[head..MAX_INSTRUCTION_LENGTH]);
            let used = self.cache.decode(table, &bytes[..MAX_INSTRUCTION_LENGTH], &setting);
            used > head
                && self.watch(physical, &bytes[..head])
                && self.watch(next_physical, &bytes[head..used])
        } else {
            false
        };
        let entry =
            (unchanged && stands(self)).then(|| self.cache.install(self.arena, table, &setting));
        self.apply_invalidations();
        entry.filter(|_| stands(self))
    }

    /// Has writes to the bytes at `physical` reported, and says whether they still are `expected`.
    fn watch(&self, physical: u64, expected: &[u8]) -> bool {
        self.ram.code_watch().watch(physical..physical + expected.len() as u64, self.invalidations);
        let current = &mut [0; BLOCK_WINDOW][..expected.len()];
        self.ram.read_page(physical, current);
        current == expected
    }

    fn run_blocks(&mut self, entry: u32, mut units: Units) -> Fallible {
        self.state.rflags.set_resume(false);
        self.arena.r14 = self.state.rip;
        self.arena.fs_base = self.state.fs.base;
        self.arena.gs_base = self.state.gs.base;
        self.arena.interrupt_window = self.slice.awaits_window.into();
        let mut code = entry;
        loop {
            // SAFETY: `code` is a table's entry with RIP in R14, or follows the exit that was just
            // served, with nothing dropped since. The TLBs hold only what `mmu` found.
            let site = match unsafe { self.enter(code, units) } {
                UNTRANSLATED_SITE => {
                    self.state.rip = self.arena.r14;
                    return Ok(());
                }
                TRAP_SITE => return Err(self.trap_in_block()),
                number => self.cache.site(number),
            };
            code = match site.request {
                Request::Data { check, holder } if self.serve(check, holder).is_some() => {
                    site.resume
                }
                Request::Data { check: Check { shared: true, .. }, .. } => {
                    match self.careful_block(&site) {
                        Some(entry) => entry,
                        None => return self.leave(&site),
                    }
                }
                Request::Load(needed) if Units::enabled(self.state).contains(needed) => {
                    units = units | needed | Units::enabled(self.state).within(Units::VECTORS);
                    site.resume
                }
                _ => return self.leave(&site),
            };
        }
    }

    /// Finishes with an exit after which the block does not resume.
    fn leave(&mut self, site: &Site) -> Fallible {
        self.stop_at(site.position);
        match site.request {
            Request::EndSlice => Ok(()),
            Request::Link => {
                // The TLB still leads to the table of the block that left, so it cannot be dropped
                // before `block` looks into it.
                if let Some(entry) = self.block()? {
                    self.arena.write_code(site.exit, &jump(site.exit, entry + PAGE_SETUP_SIZE));
                }
                Ok(())
            }
            Request::NextPage { generation } => {
                let next = self.code_page(self.arena.page.wrapping_add(PAGE_SIZE))?;
                if next.is_some_and(|next| self.arena.tables[next.0].generation == generation) {
                    return Ok(());
                }
                if let Some(table) = self.code_page(self.state.rip)? {
                    self.cache.drop_table(self.arena, table);
                }
                self.step()
            }
            Request::Step(Some(index)) => {
                let mut instruction = self.cache.sites(site.exit).stepped[index as usize];
                instruction.set_ip(self.state.rip);
                self.step_decoded(instruction)
            }
            _ => self.step(),
        }
    }

    /// Makes `position` the architectural one, and logs what its block has run.
    #[inline]
    fn stop_at(&mut self, position: Position) {
        self.state.rip = self.arena.page.wrapping_add(position.offset.into());
        if position.retired > 0 {
            self.log(position.outcomes, Kind::Conditional, 0, position.retired);
        }
    }

    /// Finds the addend for a missed check, unless the access needs more than one.
    #[inline]
    fn serve(&mut self, check: Check, holder: Option<u8>) -> Option<()> {
        let address = holder.map_or(self.arena.r14, |number| self.state.gpr[usize::from(number)]);
        let (size, accessor) = (usize::from(check.size), self.accessor());
        if check.shared && size > rest_of_page(address) {
            return None;
        }
        // A write that may never happen must not make its page dirty.
        let span = self.span(address, size, check.write && !check.speculative, accessor).ok()?;
        let mut host = span.first.plain_ram()?;
        if check.speculative {
            self.cached(address, true, accessor)?;
        }
        if let Some(second) = span.second
            && second.plain_ram()? != host + rest_of_page(address) as u64
        {
            if check.write {
                return None;
            }
            let mut bytes = [0; MAX_OPERAND];
            self.read_span(span, &mut bytes[..size]);
            host = self.bounce(address, &bytes);
        }
        self.arena.r15 = host.wrapping_sub(address);
        Some(())
    }

    /// Puts `bytes` in the bounce buffer, aligned as `address` is, and returns their host address.
    fn bounce(&mut self, address: u64, bytes: &[u8; MAX_OPERAND]) -> u64 {
        let offset = self.bounce_offset(address);
        let place = &mut self.arena.bounce[offset..][..MAX_OPERAND];
        place.copy_from_slice(bytes);
        place.as_ptr() as u64
    }

    /// Sends a failed shared check, now and in future, to a version that checks each access.
    #[cold]
    fn careful_block(&mut self, site: &Site) -> Option<u32> {
        self.state.rip = self.arena.page.wrapping_add(site.position.offset.into());
        let table = self.code_page(self.state.rip).ok()??;
        let entry = self.translate(table, site.position, Variant::Careful)?;
        self.arena.write_code(site.exit, &jump(site.exit, entry));
        Some(entry)
    }

    fn trap_in_block(&mut self) -> Exception {
        let natives = &self.cache.sites(self.arena.r14 as u32).natives;
        let index = natives.binary_search_by_key(&self.arena.r14, |native| native.0.into());
        self.stop_at(natives[index.expect("only the guest's own instructions trap")].1);
        self.trapped()
    }

    /// The guest's form of the host's last trap.
    fn trapped(&self) -> Exception {
        let passed_on =
            [Vector::DivideError, Vector::InvalidOpcode, Vector::X87Error, Vector::SimdError];
        match passed_on.into_iter().find(|&vector| vector as u64 == self.arena.r15) {
            Some(Vector::SimdError) if !self.state.cr4.osxmmexcpt() => Exception::UD,
            Some(vector) => Exception::new(vector, 0),
            None => Exception::GP,
        }
    }

    /// Runs one native instruction on the bytes of its memory operand, if it has one.
    pub fn run_stub(
        &mut self,
        instruction: &Instruction,
        units: Units,
        operand: Option<Operand>,
    ) -> Fallible {
        let entry = self.cache.stub(self.arena, instruction);
        let size = instruction.memory_size().size();
        let direct = operand
            .and_then(|Operand { span, .. }| span.first.host().filter(|_| span.second.is_none()));
        let mut bytes = [0; MAX_OPERAND];
        if let Some(Operand { address, span, reads, .. }) = operand {
            self.arena.r15 = direct.unwrap_or_else(|| {
                if reads {
                    self.read_span(span, &mut bytes[..size]);
                }
                self.bounce(address, &bytes)
            });
        }
        // SAFETY: the stub was just found, and R15 points to as many bytes as its operand has.
        if unsafe { self.enter(entry, units) } == TRAP_SITE {
            return Err(self.trapped());
        }
        match operand {
            Some(Operand { span, writes: true, .. }) if direct.is_some() => self.wrote(span.first),
            Some(Operand { address, span, writes: true, .. }) => {
                bytes.copy_from_slice(
                    &self.arena.bounce[self.bounce_offset(address)..][..MAX_OPERAND],
                );
                self.write_span(span, &bytes[..size]);
            }
            _ => {}
        }
        Ok(())
    }

    /// # Safety
    ///
    /// As for [`Arena::enter`](crate::host::Arena::enter).
    #[inline]
    unsafe fn enter(&mut self, code: u32, units: Units) -> u32 {
        let x87 = units.contains(Units::X87);
        let frame = &mut **self.arena;
        frame.flags = SplitFlags::split(self.state.rflags);
        frame.missing_units = units.missing();
        if x87 {
            frame.x87_instruction = self.fpu.legacy.instruction;
            frame.x87_operand = self.fpu.legacy.operand;
        }
        // SAFETY: the caller's promise.
        let site =
            unsafe { self.arena.enter(code, &mut self.state.gpr, self.fpu, units, &self.traps) };
        self.state.rflags = self.arena.flags.join();
        if x87 {
            // The host's CPU has stored host addresses there.
            self.fpu.legacy.instruction = self.arena.x87_instruction;
            self.fpu.legacy.operand = self.arena.x87_operand;
        }
        site
    }
}

/// The checked memory operand of a stepped native instruction.
#[derive(Clone, Copy)]
pub struct Operand {
    pub address: u64,
    pub span: Span,
    pub reads: bool,
    pub writes: bool,
}

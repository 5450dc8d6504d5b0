//! From linear addresses to RAM and devices. Every host address that the guest reaches starts here.

#![allow(unsafe_code, reason = "guest RAM is reached through the TLB's host addresses")]

use std::ptr;

use x86::paging::{self, Accessor, Intent, Mapping};
use x86::{Exception, PAGE_SIZE};

use crate::code_cache::{CodeCache, TableId};
use crate::tlb::Privilege;
use crate::vcpu::{Core, Fallible};

/// The widest access that the bus takes.
const BUS_WIDTH: usize = 8;

#[derive(Clone, Copy)]
enum Target {
    Ram(u64),
    /// RAM, but translations must hear of a write, or a watchpoint of any access.
    Code {
        host: u64,
        physical: u64,
    },
    Device(u64),
}

/// Bytes within one page that the guest may access. Good until the instruction ends.
#[derive(Clone, Copy)]
pub struct Run {
    target: Target,
    len: usize,
}

impl Run {
    /// Where the bytes lie in the host, if they are RAM.
    pub fn host(&self) -> Option<u64> {
        match self.target {
            Target::Ram(host) | Target::Code { host, .. } => Some(host),
            Target::Device(_) => None,
        }
    }

    /// The same, if nobody needs to hear of a write.
    pub fn plain_ram(&self) -> Option<u64> {
        if let Target::Ram(host) = self.target { Some(host) } else { None }
    }
}

/// The bytes of one access, in at most two pages.
#[derive(Clone, Copy)]
pub struct Span {
    pub first: Run,
    pub second: Option<Run>,
}

/// The number of bytes from `address` to the end of its page.
pub fn rest_of_page(address: u64) -> usize {
    (PAGE_SIZE - address % PAGE_SIZE) as usize
}

impl Core<'_> {
    /// Who makes the running instruction's own accesses.
    #[inline]
    pub fn accessor(&self) -> Accessor {
        match (self.state.cpl(), self.state.rflags.alignment_check()) {
            (3, _) => Accessor::User,
            (_, true) => Accessor::SupervisorWithAc,
            (_, false) => Accessor::Supervisor,
        }
    }

    #[inline]
    pub fn privilege(&self) -> Privilege {
        if self.state.cpl() == 3 { Privilege::User } else { Privilege::Kernel }
    }

    /// Checks an access of `len` bytes, at most a page, and finds them.
    #[inline]
    pub fn span(
        &mut self,
        address: u64,
        len: usize,
        write: bool,
        accessor: Accessor,
    ) -> Fallible<Span> {
        assert!(len <= PAGE_SIZE as usize);
        let head = len.min(rest_of_page(address));
        let first = Run { target: self.locate(address, head, write, accessor)?, len: head };
        let mut second = None;
        if head < len {
            let mut next = address.wrapping_add(head as u64);
            if !self.state.efer.long_mode_active() {
                next &= 0xFFFF_FFFF;
            }
            let len = len - head;
            second = Some(Run { target: self.locate(next, len, write, accessor)?, len });
        }
        Ok(Span { first, second })
    }

    /// The host address that the TLBs give for an access.
    #[inline]
    pub fn cached(&self, address: u64, write: bool, accessor: Accessor) -> Option<u64> {
        let [kernel, user] = &self.arena.tlbs;
        match accessor {
            Accessor::User => user.data(address, write),
            Accessor::Supervisor => kernel.data(address, write),
            Accessor::SupervisorWithAc => kernel.data(address, write).or(user.data(address, write)),
        }
    }

    #[inline]
    fn locate(
        &mut self,
        address: u64,
        len: usize,
        write: bool,
        accessor: Accessor,
    ) -> Fallible<Target> {
        match self.cached(address, write, accessor) {
            Some(host) => Ok(Target::Ram(host)),
            None => self.fill(address, len, write, accessor),
        }
    }

    fn fill(
        &mut self,
        address: u64,
        len: usize,
        write: bool,
        accessor: Accessor,
    ) -> Fallible<Target> {
        let mapping =
            self.walk(address, if write { Intent::Write } else { Intent::Read }, accessor)?;
        let offset = address % PAGE_SIZE;
        let physical = mapping.frame + offset;
        let is_watched = self.has_breakpoints() && self.watch_access(address, len, write);
        let Some(host_page) = self.ram.host_address(mapping.frame).map(|host| host as u64) else {
            return Ok(Target::Device(physical));
        };
        self.bus.on_tlb_fill(mapping.frame);
        let host = host_page + offset;
        if is_watched {
            return Ok(Target::Code { host, physical });
        }
        // The kernel's TLB holds nothing that SMAP guards, so RFLAGS.AC can change freely.
        let (privilege, owner) = if accessor != Accessor::User
            && mapping.permits(self.state, Intent::Read, Accessor::Supervisor)
        {
            (Privilege::Kernel, Accessor::Supervisor)
        } else {
            (Privilege::User, Accessor::User)
        };
        let holds_code = self.ram.code_watch().has_code(physical);
        let writable =
            mapping.dirty && !holds_code && mapping.permits(self.state, Intent::Write, owner);
        let tlb = &mut self.arena.tlbs[privilege as usize];
        if writable {
            self.writers[(physical / PAGE_SIZE) as usize].add(tlb, privilege, address, host_page);
        }
        tlb.insert_data(address, &mapping, host_page, writable);
        Ok(if write && holds_code { Target::Code { host, physical } } else { Target::Ram(host) })
    }

    #[inline]
    fn walk(&mut self, address: u64, intent: Intent, accessor: Accessor) -> Fallible<Mapping> {
        if !x86::is_canonical(address) {
            return Err(Exception::GP);
        }
        if self.vmx.is_nested() {
            return self.walk_nested(address, intent, accessor);
        }
        paging::walk(self.ram, self.state, address, intent, accessor)
    }

    /// Checks an instruction fetch, and finds the page's table, if it is RAM.
    #[inline]
    pub fn code_page(&mut self, address: u64) -> Fallible<Option<TableId>> {
        let privilege = self.privilege();
        if let Some(table) = self.arena.tlbs[privilege as usize].code(address) {
            return Ok(Some(CodeCache::table_at(self.arena, table)));
        }
        let mapping = self.walk(address, Intent::Execute, self.accessor())?;
        if self.ram.host_address(mapping.frame).is_none() {
            return Ok(None);
        }
        let table = self.cache.table(self.arena, mapping.frame, privilege);
        if self.has_breakpoints() || !self.probes.is_empty() {
            self.mark_breakpoints(address, table);
        }
        self.cache.note_code(address);
        let host = ptr::from_ref(&self.arena.tables[table.0]) as u64;
        self.arena.tlbs[privilege as usize].insert_code(address, &mapping, host);
        Ok(Some(table))
    }

    pub fn revoke_writes(&mut self, page: u64) {
        if let Some(host) = self.ram.host_address(page) {
            self.writers[(page / PAGE_SIZE) as usize].revoke(&mut self.arena.tlbs, host as u64);
        }
    }

    pub fn flush_tlbs(&mut self) {
        self.arena.tlbs.iter_mut().for_each(|tlb| tlb.flush_all());
    }

    #[inline]
    pub fn read_span(&mut self, span: Span, bytes: &mut [u8]) {
        match span.second {
            None => self.read_run(span.first, bytes),
            Some(second) => {
                let (head, tail) = bytes.split_at_mut(span.first.len);
                self.read_run(span.first, head);
                self.read_run(second, tail);
            }
        }
    }

    /// The span must have been checked for writing.
    #[inline]
    pub fn write_span(&mut self, span: Span, bytes: &[u8]) {
        match span.second {
            None => self.write_run(span.first, bytes),
            Some(second) => {
                let (head, tail) = bytes.split_at(span.first.len);
                self.write_run(span.first, head);
                self.write_run(second, tail);
            }
        }
    }

    #[inline]
    pub fn read_linear(&mut self, address: u64, bytes: &mut [u8], accessor: Accessor) -> Fallible {
        let span = self.span(address, bytes.len(), false, accessor)?;
        self.read_span(span, bytes);
        Ok(())
    }

    #[inline]
    pub fn write_linear(&mut self, address: u64, bytes: &[u8], accessor: Accessor) -> Fallible {
        let span = self.span(address, bytes.len(), true, accessor)?;
        self.write_span(span, bytes);
        Ok(())
    }

    #[inline]
    fn read_run(&mut self, run: Run, bytes: &mut [u8]) {
        assert_eq!(bytes.len(), run.len);
        match run.target {
            // SAFETY: a run lies within one page of RAM.
            Target::Ram(host) | Target::Code { host, .. } => unsafe {
                ptr::copy(host as *const u8, bytes.as_mut_ptr(), bytes.len());
            },
            Target::Device(address) => {
                self.slice.poll_due = true;
                for (part, at) in bytes.chunks_mut(BUS_WIDTH).zip((address..).step_by(BUS_WIDTH)) {
                    self.bus.read_mmio(at, part);
                }
            }
        }
    }

    #[inline]
    fn write_run(&mut self, run: Run, bytes: &[u8]) {
        assert_eq!(bytes.len(), run.len);
        match run.target {
            // SAFETY: a run lies within one page of RAM.
            Target::Ram(host) | Target::Code { host, .. } => unsafe {
                ptr::copy(bytes.as_ptr(), host as *mut u8, bytes.len());
            },
            Target::Device(address) => {
                self.slice.poll_due = true;
                for (part, at) in bytes.chunks(BUS_WIDTH).zip((address..).step_by(BUS_WIDTH)) {
                    self.bus.write_mmio(at, part);
                }
            }
        }
        self.wrote(run);
    }

    /// Must follow a write through [`Run::host`].
    #[inline]
    pub fn wrote(&self, run: Run) {
        if let Target::Code { physical, .. } = run.target {
            self.ram.mark_written(physical, run.len as u64);
        }
    }

    /// Copies one run of RAM to another of its length, unless copying upwards a piece at a time
    /// would give another result. Says whether it did.
    pub fn copy_run(&mut self, from: Run, to: Run) -> bool {
        let (Some(source), Some(target)) = (from.host(), to.host()) else { return false };
        if from.len != to.len || target.wrapping_sub(source) < to.len as u64 {
            return false;
        }
        // SAFETY: each run lies within one page of RAM, and `copy` allows them to overlap.
        unsafe { ptr::copy(source as *const u8, target as *mut u8, to.len) };
        self.wrote(to);
        true
    }

    /// Fills a run with copies of `pattern` if it is RAM, and says whether it is.
    pub fn fill_run(&mut self, run: Run, pattern: &[u8]) -> bool {
        let Some(host) = run.host().map(|host| host as *mut u8) else { return false };
        if pattern.iter().all(|&byte| byte == pattern[0]) {
            // SAFETY: a run lies within one page of RAM.
            unsafe { host.write_bytes(pattern[0], run.len) };
        } else {
            for (offset, &byte) in (0..run.len).zip(pattern.iter().cycle()) {
                // SAFETY: as above.
                unsafe { host.add(offset).write(byte) };
            }
        }
        self.wrote(run);
        true
    }

    /// The place in the frame's bounce buffer that is aligned as `address` is.
    pub fn bounce_offset(&self, address: u64) -> usize {
        const WIDEST_OPERAND: u64 = 32;
        (address.wrapping_sub(self.arena.bounce.as_ptr() as u64) % WIDEST_OPERAND) as usize
    }
}

//! Translates linear addresses, and accesses the RAM or the devices that they lead to.

use memory::RamSlice;
use x86::paging::{AccessMode, AccessType, Mapping};
use x86::{Exception, PAGE_SIZE, rest_of_page};

use crate::jit::{Privilege, TableId};
use crate::vcpu::{Core, Fallible};

/// The widest access that the bus takes.
const BUS_WIDTH: usize = 8;

/// The part of a checked access that lies in one page. It is valid until the instruction ends.
#[derive(Clone, Copy)]
pub enum Fragment<'a> {
    Ram(RamSlice<'a>),
    /// RAM in a page that has a watchpoint, or code that a write may change.
    WatchedRam {
        bytes: RamSlice<'a>,
        physical: u64,
    },
    Mmio {
        physical: u64,
        len: usize,
    },
}

impl<'a> Fragment<'a> {
    /// The bytes, if they are RAM. A write to them must be followed by [`Core::mark_written`].
    #[inline]
    pub fn ram(self) -> Option<RamSlice<'a>> {
        match self {
            Self::Ram(bytes) | Self::WatchedRam { bytes, .. } => Some(bytes),
            Self::Mmio { .. } => None,
        }
    }

    #[inline]
    pub fn unwatched_ram(self) -> Option<RamSlice<'a>> {
        if let Self::Ram(bytes) = self { Some(bytes) } else { None }
    }

    #[inline]
    fn len(self) -> usize {
        match self {
            Self::Ram(bytes) | Self::WatchedRam { bytes, .. } => bytes.len(),
            Self::Mmio { len, .. } => len,
        }
    }
}

/// The bytes of one checked access, in at most two pages.
#[derive(Clone, Copy)]
pub struct Span<'a> {
    pub first: Fragment<'a>,
    pub second: Option<Fragment<'a>>,
}

impl<'a> Core<'a> {
    /// Who makes the running instruction's own accesses.
    #[inline]
    pub fn accessor(&self) -> AccessMode {
        match (self.state.cpl(), self.state.rflags.alignment_check()) {
            (3, _) => AccessMode::User,
            (_, true) => AccessMode::SupervisorWithAc,
            (_, false) => AccessMode::Supervisor,
        }
    }

    /// Checks an access of `len` bytes, at most a page, and finds them.
    #[inline]
    pub fn span(
        &mut self,
        address: u64,
        len: usize,
        write: bool,
        accessor: AccessMode,
    ) -> Fallible<Span<'a>> {
        self.windows.note_access(address, len, write);
        match self.lookup(address, len, write, accessor) {
            Some(bytes) if bytes.len() == len => {
                Ok(Span { first: Fragment::Ram(bytes), second: None })
            }
            _ => self.span_slow(address, len, write, accessor),
        }
    }

    /// For an access that misses the TLB or crosses a page boundary.
    #[inline(never)]
    fn span_slow(
        &mut self,
        address: u64,
        len: usize,
        write: bool,
        accessor: AccessMode,
    ) -> Fallible<Span<'a>> {
        assert!(len <= PAGE_SIZE as usize);
        let head = len.min(rest_of_page(address));
        let first = self.fragment(address, head, write, accessor)?;
        let mut second = None;
        if head < len {
            let mut next = address.wrapping_add(head as u64);
            if !self.state.efer.long_mode_active() {
                next &= 0xFFFF_FFFF;
            }
            second = Some(self.fragment(next, len - head, write, accessor)?);
        }
        Ok(Span { first, second })
    }

    /// The bytes of an access within one page, if a TLB allows it.
    #[inline]
    pub fn lookup(
        &self,
        address: u64,
        len: usize,
        write: bool,
        accessor: AccessMode,
    ) -> Option<RamSlice<'a>> {
        let lookup = |privilege| self.jit.lookup_data(privilege, address, len, write);
        match accessor {
            AccessMode::User => lookup(Privilege::User),
            AccessMode::Supervisor => lookup(Privilege::Kernel),
            AccessMode::SupervisorWithAc => lookup(Privilege::Kernel).or(lookup(Privilege::User)),
        }
    }

    #[inline(always)]
    fn fragment(
        &mut self,
        address: u64,
        len: usize,
        write: bool,
        accessor: AccessMode,
    ) -> Fallible<Fragment<'a>> {
        match self.lookup(address, len, write, accessor) {
            Some(bytes) => Ok(Fragment::Ram(bytes)),
            None => self.tlb_fill(address, len, write, accessor),
        }
    }

    #[inline(always)]
    fn tlb_fill(
        &mut self,
        address: u64,
        len: usize,
        write: bool,
        accessor: AccessMode,
    ) -> Fallible<Fragment<'a>> {
        let mapping =
            self.walk(address, if write { AccessType::Write } else { AccessType::Read }, accessor)?;
        let physical = mapping.frame + address % PAGE_SIZE;
        let mmio = Fragment::Mmio { physical, len };
        if (self.has_breakpoints() || !self.watchpoints.is_empty())
            && self.watch_access(address, len, write)
        {
            let bytes = self.ram.slice(physical, len);
            return Ok(bytes.map_or(mmio, |bytes| Fragment::WatchedRam { bytes, physical }));
        }
        // The kernel's TLB holds nothing that SMAP guards, so RFLAGS.AC can change freely.
        let (privilege, owner) = if accessor != AccessMode::User
            && mapping.permits(self.state, AccessType::Read, AccessMode::Supervisor)
        {
            (Privilege::Kernel, AccessMode::Supervisor)
        } else {
            (Privilege::User, AccessMode::User)
        };
        let has_code = self.ram.code_watch().has_code(physical);
        let writable =
            mapping.dirty && !has_code && mapping.permits(self.state, AccessType::Write, owner);
        let Some(bytes) = self.jit.insert_data(privilege, address, len, &mapping, writable) else {
            return Ok(mmio);
        };
        self.bus.on_tlb_fill(mapping.frame, writable || write);
        if accessor == AccessMode::User {
            self.credit_tlb_miss();
        }
        Ok(if write && has_code {
            Fragment::WatchedRam { bytes, physical }
        } else {
            Fragment::Ram(bytes)
        })
    }

    #[inline]
    fn walk(
        &mut self,
        address: u64,
        intent: AccessType,
        accessor: AccessMode,
    ) -> Fallible<Mapping> {
        if !x86::is_canonical(address) {
            return Err(Exception::GP);
        }
        if self.vmx.is_nested() {
            return self.walk_nested(address, intent, accessor);
        }
        self.walk_or_look_up(address, intent, accessor)
    }

    /// Checks an instruction fetch, and finds the page's table, if it is RAM.
    #[inline]
    pub fn code_page(&mut self, address: u64) -> Fallible<Option<TableId>> {
        let privilege = Privilege::of(self.state);
        if let Some(table) = self.jit.lookup_code(privilege, address) {
            return Ok(Some(table));
        }
        let mapping = self.walk(address, AccessType::Execute, self.accessor())?;
        if self.ram.slice(mapping.frame, 1).is_none() {
            return Ok(None);
        }
        let table = self.jit.insert_code(privilege, address, &mapping);
        if self.has_breakpoints() || !self.probes.is_empty() {
            self.mark_breakpoints(address, table);
        }
        self.note_mapped_code(table, address);
        Ok(Some(table))
    }

    #[inline]
    pub fn read_span(&mut self, span: Span<'_>, bytes: &mut [u8]) {
        match span.second {
            None => self.read_fragment(span.first, bytes),
            Some(second) => {
                let (head, tail) = bytes.split_at_mut(span.first.len());
                self.read_fragment(span.first, head);
                self.read_fragment(second, tail);
            }
        }
    }

    /// The span must have been checked for writing.
    #[inline]
    pub fn write_span(&mut self, span: Span<'_>, bytes: &[u8]) {
        match span.second {
            None => self.write_fragment(span.first, bytes),
            Some(second) => {
                let (head, tail) = bytes.split_at(span.first.len());
                self.write_fragment(span.first, head);
                self.write_fragment(second, tail);
            }
        }
    }

    #[inline]
    pub fn read_linear(
        &mut self,
        address: u64,
        bytes: &mut [u8],
        accessor: AccessMode,
    ) -> Fallible {
        let span = self.span(address, bytes.len(), false, accessor)?;
        self.read_span(span, bytes);
        Ok(())
    }

    #[inline]
    pub fn write_linear(&mut self, address: u64, bytes: &[u8], accessor: AccessMode) -> Fallible {
        let span = self.span(address, bytes.len(), true, accessor)?;
        self.write_span(span, bytes);
        Ok(())
    }

    #[inline]
    fn read_fragment(&mut self, fragment: Fragment<'_>, data: &mut [u8]) {
        match fragment {
            Fragment::Ram(bytes) | Fragment::WatchedRam { bytes, .. } => bytes.read(data),
            Fragment::Mmio { physical, .. } => self.access_device(|bus| {
                for (part, at) in data.chunks_mut(BUS_WIDTH).zip((physical..).step_by(BUS_WIDTH)) {
                    bus.read_mmio(at, part);
                }
            }),
        }
    }

    #[inline]
    fn write_fragment(&mut self, fragment: Fragment<'_>, data: &[u8]) {
        let _store = self.begin_store(fragment);
        match fragment {
            Fragment::Ram(bytes) | Fragment::WatchedRam { bytes, .. } => bytes.write(data),
            Fragment::Mmio { physical, .. } => self.access_device(|bus| {
                for (part, at) in data.chunks(BUS_WIDTH).zip((physical..).step_by(BUS_WIDTH)) {
                    bus.write_mmio(at, part);
                }
            }),
        }
        self.mark_written(fragment);
    }

    /// To be held from before a store until after [`Self::mark_written`].
    #[inline]
    pub fn begin_store(&self, fragment: Fragment<'_>) -> Option<impl Sized + use<'a>> {
        let ram = self.ram;
        matches!(fragment, Fragment::WatchedRam { .. }).then(|| ram.code_watch().begin_store())
    }

    #[inline]
    pub fn mark_written(&self, fragment: Fragment<'_>) {
        if let Fragment::WatchedRam { bytes, physical } = fragment {
            self.ram.mark_written(physical, bytes.len() as u64);
        }
    }
}

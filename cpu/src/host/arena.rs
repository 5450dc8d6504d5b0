//! One vCPU's host memory: a stack for signal handlers, the frame, and the code.
//!
//! They share one reservation, so that RSP reaches them all. The code is mapped a second time for
//! writing: no address is both writable and executable.

use std::io;
use std::ops::{Deref, DerefMut};

use memory::{HUGE_PAGE, MapError, Reservation};

use super::frame::Frame;
use super::switch::switch;
use super::traps::TrapScope;
use crate::fpu::{Fpu, Units};
use crate::tlb::SLOT_BITS;

/// The size of the code cache.
pub const CODE_CAPACITY: usize = 256 << 20;

/// Leaves room for a guard, and for the stack of any handler that interrupts translated code.
const FRAME_START: usize = HUGE_PAGE + (256 << 10) + 16;
const CODE_START: usize = (FRAME_START + size_of::<Frame>()).next_multiple_of(HUGE_PAGE);

/// How far above the frame the code starts.
pub const CODE_OFFSET: usize = CODE_START - FRAME_START;

/// Dereferences to the frame.
pub struct Arena {
    frame: *mut Frame,
    writable_code: *mut u8,
    /// The code below this offset has been offered huge pages.
    collapsed: usize,
    _reservation: Reservation,
}

// SAFETY: the arena owns all that it points to, and is tied to no thread.
unsafe impl Send for Arena {}

impl Arena {
    pub fn new() -> Result<Self, MapError> {
        let bytes = HUGE_PAGE + CODE_START + 2 * CODE_CAPACITY;
        Self::map(bytes).map_err(|source| MapError { purpose: "translated code", bytes, source })
    }

    fn map(bytes: usize) -> io::Result<Self> {
        let mut reservation = Reservation::new(bytes)?;
        let base = reservation.start().align_offset(HUGE_PAGE);
        let writable_code = base + CODE_START + CODE_CAPACITY;
        reservation.map(base + HUGE_PAGE, CODE_START - HUGE_PAGE)?;
        reservation.map_code(base + CODE_START, writable_code, CODE_CAPACITY)?;
        let mut arena = Self {
            frame: reservation.start().wrapping_add(base + FRAME_START).cast(),
            writable_code: reservation.start().wrapping_add(writable_code),
            collapsed: 0,
            _reservation: reservation,
        };
        arena.tlbs.iter_mut().for_each(|tlb| tlb.initialise());
        arena.masks = [SLOT_BITS, 1 << 63];
        Ok(arena)
    }

    /// The host address at which the code at offset 0 runs.
    pub fn code_address(&self) -> u64 {
        self.frame as u64 + CODE_OFFSET as u64
    }

    pub fn write_code(&mut self, offset: u32, code: &[u8]) {
        assert!(offset as usize + code.len() <= CODE_CAPACITY);
        // SAFETY: the range was just checked, and none of the code runs while we hold `&mut self`.
        unsafe { self.writable_code.add(offset as usize).copy_from(code.as_ptr(), code.len()) };
        if offset as usize >= self.collapsed {
            self.collapse_next_page();
        }
    }

    /// Hosts seldom give shared memory huge pages by themselves, and large programs miss the iTLB without them.
    #[cold]
    fn collapse_next_page(&mut self) {
        for view in [self.writable_code, self.code_address() as *mut u8] {
            // SAFETY: this advice changes no contents. Kernels before 6.1 refuse it, which does no harm.
            unsafe {
                libc::madvise(
                    view.wrapping_add(self.collapsed).cast(),
                    HUGE_PAGE,
                    libc::MADV_COLLAPSE,
                )
            };
        }
        self.collapsed += HUGE_PAGE;
    }

    /// Runs the code at `offset` until it exits, with `units` loaded, and returns the exit's site.
    ///
    /// # Safety
    ///
    /// `offset` must be an entry or a resume point of a live translation. The frame's scratch
    /// registers must hold what the code there expects, and every TLB entry must lead to live RAM.
    #[inline]
    pub unsafe fn enter(
        &mut self,
        offset: u32,
        gpr: &mut [u64; 16],
        fpu: &mut Fpu,
        units: Units,
        _traps: &TrapScope,
    ) -> u32 {
        let code = self.code_address() + u64::from(offset);
        // SAFETY: the caller vouches for the code, and the pointers are valid and exclusive.
        unsafe { switch(self.frame, gpr, fpu, code, units.bits().into()) }
    }
}

impl Deref for Arena {
    type Target = Frame;

    #[inline]
    fn deref(&self) -> &Frame {
        // SAFETY: the frame is mapped and aligned for as long as we live, and starts as zeroes.
        unsafe { &*self.frame }
    }
}

impl DerefMut for Arena {
    #[inline]
    fn deref_mut(&mut self) -> &mut Frame {
        // SAFETY: as for `deref`, and `&mut self` makes this the only reference.
        unsafe { &mut *self.frame }
    }
}

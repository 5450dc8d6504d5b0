//! One vCPU's host memory: a stack for signal handlers, the frame, and the code.
//!
//! They share one reservation, so that RSP reaches them all. No address is both writable and
//! executable: the code is mapped a second time for writing, at a random address that neither the
//! frame nor the code holds.

use std::io;
use std::ops::{Deref, DerefMut};

use memory::{HUGE_PAGE, MapError, Reservation};

use super::frame::{Frame, RSP_BIAS};
use super::switch::switch;
use super::tlb::SLOT_BITS;
use super::traps::catch_traps;
use crate::fpu::{Fpu, Xfeatures};

/// The size of the code cache.
pub const CODE_CAPACITY: usize = 256 << 20;

/// Leaves room for the stack of any handler that interrupts translated code.
const FRAME_START: usize = (256 << 10) + 16;
const CODE_START: usize = (FRAME_START + size_of::<Frame>()).next_multiple_of(HUGE_PAGE);

/// How far above the frame the code starts.
pub const CODE_OFFSET: usize = CODE_START - FRAME_START;

/// Dereferences to the frame.
pub struct Arena {
    frame: *mut Frame,
    writable_code: *mut u8,
    /// The code below this offset has been offered huge pages.
    collapsed: usize,
    _reservations: [Reservation; 2],
}

// SAFETY: the arena owns all that it points to, and is tied to no thread.
unsafe impl Send for Arena {}

impl Arena {
    pub fn new() -> Result<Self, MapError> {
        let bytes = CODE_START + 2 * CODE_CAPACITY;
        Self::map().map_err(|source| MapError { purpose: "translated code", bytes, source })
    }

    fn map() -> io::Result<Self> {
        let mut main = Reservation::new(CODE_START + CODE_CAPACITY)?;
        let mut alias = Reservation::at_random_address(CODE_CAPACITY)?;
        let mut arena = Self {
            frame: main.map(0, CODE_START)?.wrapping_add(FRAME_START).cast(),
            writable_code: main.map_code(CODE_START, &mut alias)?,
            collapsed: 0,
            _reservations: [main, alias],
        };
        arena.tlbs.iter_mut().for_each(|tlb| tlb.initialise());
        arena.masks = [SLOT_BITS, 1 << 63];
        Ok(arena)
    }

    /// RSP in translated code.
    pub fn rsp(&self) -> u64 {
        self.frame as u64 - RSP_BIAS as u64
    }

    /// The host address at which the code at offset 0 runs.
    pub fn code_address(&self) -> u64 {
        self.frame as u64 + CODE_OFFSET as u64
    }

    /// # Safety
    ///
    /// `code` must be the translator's for this `offset`, and replace nothing that can still run. Or
    /// it must replace one jump, exit or entry by another that can run in its place.
    pub unsafe fn write_code(&mut self, offset: u32, code: &[u8]) {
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

    /// Runs the code at `offset` until it exits, with `xfeatures` loaded, and returns the exit's site.
    /// The general registers start as `initial`, or else as `gpr`, and end in `gpr`.
    ///
    /// # Safety
    ///
    /// `offset` must be an entry or a resume point of a live translation. The registers and the frame
    /// must hold what the code there expects.
    #[inline(always)]
    pub unsafe fn enter(
        &mut self,
        offset: u32,
        initial: Option<&[u64; 16]>,
        gpr: &mut [u64; 16],
        fpu: &mut Fpu,
        xfeatures: Xfeatures,
    ) -> u32 {
        let code = self.code_address() + u64::from(offset);
        let gpr = std::ptr::from_mut(gpr);
        let initial = initial.map_or(gpr.cast_const(), std::ptr::from_ref);
        // With a reserved bit, the switch's own LDMXCSR would fault.
        fpu.fxsave.mxcsr &= Fpu::MXCSR_MASK;
        // SAFETY: the caller vouches for the code, and the pointers are valid and exclusive. The
        // switch points RSP at the frame, and translated code keeps it there.
        unsafe {
            catch_traps(
                self.code_address(),
                #[inline(always)]
                || switch(self.frame, gpr, fpu, code, xfeatures.bits().into(), initial),
            )
        }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_writable_alias_lies_at_no_fixed_distance_from_the_code() {
        let distances = [(); 4].map(|()| {
            let arena = Arena::new().unwrap();
            (arena.writable_code as u64).wrapping_sub(arena.code_address())
        });
        assert!(distances.iter().any(|&distance| distance != distances[0]), "{distances:x?}");
    }
}

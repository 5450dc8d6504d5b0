//! Prefaults guest RAM shortly before the software CPU first uses it.
//!
//! Clearing a huge page takes milliseconds on a host that is itself a VM, and a guest that boots or
//! writes a long trace takes hundreds in a row. Another thread can do that waiting.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::sync::mpsc::{self, Receiver, Sender};

use memory::{GuestRam, HUGE_PAGE};
use vm_memory::{GuestAddress, GuestMemoryBackend, VolatileMemory};
use x86::PAGE_SIZE;

/// The size of the host's huge pages.
const STRIDE: u64 = HUGE_PAGE as u64;

/// Linux hands out memory in blocks of two strides, so a run in one direction can skip that far.
const LOOK_BEHIND: isize = 2;

/// How many strides ahead of a sequential run are prefaulted.
const LOOK_AHEAD: isize = 8;

/// Collects the vCPUs' first uses of RAM. Clones share it.
#[derive(Clone)]
pub struct Prefault {
    used: Arc<[AtomicBool]>,
    first_uses: Sender<usize>,
}

/// Touches RAM ahead of those uses, on a thread of its own.
pub struct Prefaulter {
    memory: GuestRam,
    used: Arc<[AtomicBool]>,
    touched: Vec<bool>,
    first_uses: Receiver<usize>,
}

impl Prefault {
    pub fn new(memory: &GuestRam) -> (Self, Prefaulter) {
        let strides = (memory.last_addr().0 / STRIDE + 1) as usize;
        let used: Arc<[_]> = (0..strides).map(|_| AtomicBool::new(false)).collect();
        let (sender, first_uses) = mpsc::channel();
        let (memory, touched) = (memory.clone(), vec![false; strides]);
        (
            Self { used: used.clone(), first_uses: sender },
            Prefaulter { memory, used, touched, first_uses },
        )
    }

    #[inline]
    pub fn note_use(&self, address: u64) {
        let stride = (address / STRIDE) as usize;
        if self
            .used
            .get(stride)
            .is_some_and(|used| !used.load(Relaxed) && !used.swap(true, Relaxed))
        {
            _ = self.first_uses.send(stride);
        }
    }
}

impl Prefaulter {
    /// Returns when no [`Prefault`] is left.
    pub fn run(&mut self) {
        while let Ok(stride) = self.first_uses.recv() {
            for direction in [1, -1] {
                let along = |distance: isize| stride.checked_add_signed(direction * distance);
                if (-LOOK_BEHIND..0).filter_map(along).any(|behind| self.is_used(behind)) {
                    (1..=LOOK_AHEAD).filter_map(along).for_each(|ahead| self.touch(ahead));
                }
            }
        }
    }

    fn is_used(&self, stride: usize) -> bool {
        self.used.get(stride).is_some_and(|used| used.load(Relaxed))
    }

    fn touch(&mut self, stride: usize) {
        if self.is_used(stride) || self.touched.get(stride) != Some(&false) {
            return;
        }
        self.touched[stride] = true;
        let start = stride as u64 * STRIDE;
        for address in (start..start + STRIDE).step_by(PAGE_SIZE as usize) {
            if let Ok(page) = self.memory.get_slice(GuestAddress(address), 1)
                && let Ok(byte) = page.get_atomic_ref::<AtomicU8>(0)
            {
                // To the host this is a write, yet it changes nothing, whatever the guest does meanwhile.
                _ = byte.compare_exchange(0, 0, Relaxed, Relaxed);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use memory::Ram;
    use vm_memory::Bytes;

    use super::*;

    /// The strides that are touched after first uses of these, in 64 strides with a hole from 40 to 44.
    fn touched_after(uses: &[u64]) -> Vec<usize> {
        let range = |start: u64, end: u64| {
            (GuestAddress(start * STRIDE), ((end - start) * STRIDE) as usize)
        };
        let ram = Ram::new(&[range(0, 40), range(44, 64)]).unwrap();
        let marked = GuestAddress(13 * STRIDE);
        ram.memory().write_obj(7u8, marked).unwrap();
        let (prefault, mut prefaulter) = Prefault::new(ram.memory());
        uses.iter().for_each(|stride| prefault.note_use(stride * STRIDE + 5));
        drop(prefault);
        prefaulter.run();
        assert_eq!(ram.memory().read_obj::<u8>(marked).unwrap(), 7);
        (0..64).filter(|&stride| prefaulter.touched[stride]).collect()
    }

    #[test]
    fn scattered_use_is_not_prefaulted() {
        assert_eq!(touched_after(&[0, 10, 10, 20, 63, 1000]), [0usize; 0]);
    }

    #[test]
    fn sequential_use_is_prefaulted_up_to_the_ends_of_ram() {
        assert_eq!(touched_after(&[10, 11]), Vec::from_iter((2..10).chain(12..20)));
        assert_eq!(touched_after(&[1, 2]), Vec::from_iter((0..1).chain(3..11)));
        assert_eq!(touched_after(&[38, 39]), Vec::from_iter((30..38).chain(40..48)));
        assert_eq!(touched_after(&[62, 60]), Vec::from_iter((52..60).chain(63..64)));
    }
}

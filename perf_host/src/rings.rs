//! The memory that an event shares with the kernel: a page of positions, the data ring, the AUX ring.
//!
//! The kernel publishes a head after the bytes before it, and reuses bytes only behind our tail. So
//! heads are loaded with `Acquire`, tails stored with `Release`, and the bytes between are ours.

#![allow(unsafe_code, reason = "the rings are mapped memory")]

use std::mem::offset_of;
use std::os::fd::AsFd;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::{io, slice};

use perf_event_open_sys::bindings::perf_event_mmap_page as Page;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use crate::Error;
use crate::event::Event;
use crate::record::Record;

#[derive(Debug)]
struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: the mapping belongs to no thread, and `Rings` changes it only through `&mut`.
unsafe impl Send for Mapping {}

impl Mapping {
    fn new(event: &Event, offset: usize, len: usize, writable: bool) -> io::Result<Self> {
        let access = if writable { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe {
            mmap(ptr::null_mut(), len, access, MapFlags::SHARED, event.as_fd(), offset as u64)
        }?;
        Ok(Self { start: NonNull::new(start.cast()).expect("mmap does not choose address 0"), len })
    }

    fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8) && offset < self.len);
        // SAFETY: the word is aligned and mapped, and the kernel changes it with single stores.
        unsafe { AtomicU64::from_ptr(self.start.add(offset).as_ptr().cast()) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: every reference into the mapping borrows from `self`.
        _ = unsafe { munmap(self.start.as_ptr().cast(), self.len) };
    }
}

#[derive(Debug)]
pub(crate) struct Rings {
    /// Comes first because it must be unmapped first.
    aux: Option<Mapping>,
    base: Mapping,
    page_size: usize,
    /// How far the AUX ring has been read. The kernel's tail trails this.
    aux_read: u64,
}

impl Rings {
    /// `data_pages` must be a power of two.
    pub fn map(event: &Event, data_pages: usize) -> Result<Self, Error> {
        // SAFETY: asking for a setting touches no memory.
        let page_size = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let len = (1 + data_pages) * page_size;
        let base = Mapping::new(event, 0, len, true).map_err(|error| Error::mapping(error, len))?;
        Ok(Self { aux: None, base, page_size, aux_read: 0 })
    }

    /// Maps the largest AUX ring of `least` to `most` bytes that the host allows. The kernel
    /// overwrites one that is not `writable`.
    pub fn map_aux(
        &mut self,
        event: &Event,
        least: usize,
        most: usize,
        writable: bool,
    ) -> Result<(), Error> {
        let mut len = 1 << most.max(self.page_size).ilog2();
        while self.aux.is_none() {
            self.base.word(offset_of!(Page, aux_offset)).store(self.base.len as u64, Relaxed);
            self.base.word(offset_of!(Page, aux_size)).store(len as u64, Relaxed);
            match Mapping::new(event, self.base.len, len, writable) {
                Ok(aux) => self.aux = Some(aux),
                Err(error)
                    if matches!(error.raw_os_error(), Some(libc::EPERM | libc::ENOMEM))
                        && len / 2 >= least.max(self.page_size) =>
                {
                    len /= 2
                }
                Err(error) => return Err(Error::mapping(error, len)),
            }
        }
        Ok(())
    }

    /// The head and the tail of the data ring.
    fn data_positions(&self) -> (u64, u64) {
        let head = self.base.word(offset_of!(Page, data_head)).load(Acquire);
        (head, self.base.word(offset_of!(Page, data_tail)).load(Relaxed))
    }

    #[inline]
    pub fn has_records(&self) -> bool {
        let (head, tail) = self.data_positions();
        head != tail
    }

    pub fn take_record(&mut self) -> Option<Record> {
        let (head, tail) = self.data_positions();
        // Records are whole words, so no word is split by the wrap.
        let word = |index: u64| {
            let offset = tail.wrapping_add(8 * index) as usize % (self.base.len - self.page_size);
            self.base.word(self.page_size + offset).load(Relaxed)
        };
        let header = (head != tail).then(|| word(0))?;
        let record = Record::parse(header as u32, [1, 2, 3].map(word));
        let size = (header >> 48).max(8).min(head.wrapping_sub(tail));
        self.base.word(offset_of!(Page, data_tail)).store(tail.wrapping_add(size), Release);
        Some(record)
    }

    pub fn aux_size(&self) -> usize {
        self.aux.as_ref().map_or(0, |aux| aux.len)
    }

    pub fn aux_head(&self) -> u64 {
        self.base.word(offset_of!(Page, aux_head)).load(Acquire)
    }

    /// Whether trace up to `end` leaves no room, as the kernel counts: it keeps one byte spare.
    pub fn is_aux_full_at(&self, end: u64) -> bool {
        let tail = self.base.word(offset_of!(Page, aux_tail)).load(Relaxed);
        (self.aux_size() as u64).wrapping_sub(end.wrapping_sub(tail)) <= 1
    }

    /// Lends the unread AUX bytes up to `end`, in one piece or two.
    pub fn take_aux(&mut self, end: u64, read: impl FnMut(&[u8])) {
        let len = end.wrapping_sub(self.aux_read);
        if len <= self.aux_head().wrapping_sub(self.aux_read).min(self.aux_size() as u64) {
            // SAFETY: the bytes lie between the tail and the head of a ring that is not overwritten.
            unsafe { self.aux_bytes(self.aux_read, len as usize) }
                .filter(|it| !it.is_empty())
                .for_each(read);
            self.aux_read = end;
        }
    }

    /// Gives back the whole pages that have been read. With a tail inside a page, Linux's PT driver
    /// can put its STOP behind the head, and overwrite unread trace without a word.
    pub fn free_aux(&mut self) {
        let tail = self.aux_read - self.aux_read % self.page_size as u64;
        self.base.word(offset_of!(Page, aux_tail)).store(tail, Release);
    }

    /// A copy of the whole ring, oldest byte first, with the event disabled for the purpose.
    pub fn copy_aux(&self, event: &Event) -> Result<Vec<u8>, Error> {
        event.set_enabled(false)?;
        // SAFETY: a disabled event writes nothing.
        Ok(unsafe { self.aux_bytes(self.aux_head(), self.aux_size()) }.flatten().copied().collect())
    }

    /// # Safety
    ///
    /// Nothing may write these `len` bytes, at most the ring's size, while the result lives.
    unsafe fn aux_bytes(&self, position: u64, len: usize) -> impl Iterator<Item = &[u8]> {
        self.aux.iter().flat_map(move |aux| {
            let offset = position as usize % aux.len;
            let first = len.min(aux.len - offset);
            // SAFETY: both pieces lie in the mapping, and the caller promises that they do not change.
            [(offset, first), (0, len - first)]
                .map(|(at, len)| unsafe { slice::from_raw_parts(aux.start.add(at).as_ptr(), len) })
        })
    }
}

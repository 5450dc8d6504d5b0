//! An event's page of positions, its data ring and its AUX ring.
//!
//! The kernel publishes a head after the bytes before it, and reuses bytes only behind the tail. So
//! heads are loaded with `Acquire`, and tails stored with `Release`. Positions count bytes, and never wrap.

use std::io;
use std::mem::offset_of;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use perf_event_open_sys::bindings::perf_event_mmap_page as Page;

use crate::{Event, Mapping, PAGE_SIZE, Record};

const WORD: usize = size_of::<u64>();

/// The rings of one event. Whatever is read from them is a copy.
#[derive(Debug)]
pub struct Rings {
    /// Comes first because it must be unmapped first.
    aux: Option<Mapping>,
    base: Mapping,
}

impl Rings {
    /// Maps a data ring of so many pages, a power of two.
    pub fn map(event: &Event, data_pages: usize) -> io::Result<Self> {
        Ok(Self { aux: None, base: Mapping::new(event, 0, data_pages.saturating_add(1), true)? })
    }

    /// Maps an AUX ring likewise. The kernel stops at its tail, unless it is to `overwrite` old trace.
    pub fn map_aux(&mut self, event: &Event, pages: usize, overwrite: bool) -> io::Result<()> {
        let offset = size_of_val(self.base.words());
        self.field(offset_of!(Page, aux_offset)).store(offset as u64, Relaxed);
        self.field(offset_of!(Page, aux_size))
            .store(pages.saturating_mul(PAGE_SIZE) as u64, Relaxed);
        self.aux = Some(Mapping::new(event, offset / PAGE_SIZE, pages, !overwrite)?);
        Ok(())
    }

    /// Unmaps the AUX ring, which ends the trace.
    pub fn unmap_aux(&mut self) {
        self.aux = None;
    }

    /// Whether the data ring has a record. It takes no system call.
    #[inline]
    pub fn has_records(&self) -> bool {
        let (head, tail) = self.data_positions();
        head != tail
    }

    /// Takes the oldest record out of the data ring.
    pub fn take_record(&mut self) -> Option<Record> {
        let ((head, tail), ring) = (self.data_positions(), &self.base.words()[PAGE_SIZE / WORD..]);
        let header = ring.get((tail as usize / WORD).checked_rem(ring.len())?)?;
        let size = (head != tail).then(|| (header.load(Relaxed) >> 48).max(WORD as u64))?;
        let record = Record::new(copy_from_ring(ring, tail, size as usize));
        let end = tail.wrapping_add(size.min(head.wrapping_sub(tail)));
        self.field(offset_of!(Page, data_tail)).store(end, Release);
        Some(record)
    }

    /// The size of the AUX ring in bytes, or 0 without one.
    pub fn aux_size(&self) -> usize {
        size_of_val(self.aux_words())
    }

    /// The position up to which the kernel has published trace.
    pub fn aux_head(&self) -> u64 {
        self.field(offset_of!(Page, aux_head)).load(Acquire)
    }

    /// The position up to which trace has been given back to it.
    pub fn aux_tail(&self) -> u64 {
        self.field(offset_of!(Page, aux_tail)).load(Relaxed)
    }

    /// Gives back the trace before `position`.
    pub fn set_aux_tail(&mut self, position: u64) {
        self.field(offset_of!(Page, aux_tail)).store(position, Release);
    }

    /// Whether trace up to `end` leaves no room, as the kernel counts: it keeps one byte spare. A full
    /// ring disables its event, whether or not the driver marks the record TRUNCATED.
    pub fn is_aux_full_at(&self, end: u64) -> bool {
        (self.aux_size() as u64).wrapping_sub(end.wrapping_sub(self.aux_tail())) <= 1
    }

    /// Copies `len` bytes of the AUX ring from `position` on, or the whole ring if that is less.
    pub fn read_aux(&self, position: u64, len: usize) -> Vec<u8> {
        copy_from_ring(self.aux_words(), position, len)
    }

    /// The time in the event's records that a TSC stands for, if the kernel says how they relate.
    pub fn tsc_to_perf_time(&self, tsc: u64) -> Option<u64> {
        const CAP_USER_TIME_ZERO: u64 = 1 << 4;
        let read = |offset| self.field(offset).load(Acquire);
        // One word holds pmc_width, time_shift and time_mult.
        let factors = read(offset_of!(Page, pmc_width));
        let (shift, multiplier) = ((factors >> 16) as u16, factors >> 32);
        let scaled = (u128::from(tsc) * u128::from(multiplier)).checked_shr(shift.into())?;
        (read(offset_of!(Page, __bindgen_anon_1)) & CAP_USER_TIME_ZERO != 0)
            .then(|| read(offset_of!(Page, time_zero)).wrapping_add(scaled as u64))
    }

    #[inline]
    fn field(&self, offset: usize) -> &AtomicU64 {
        &self.base.words()[offset / WORD]
    }

    /// The head and the tail of the data ring.
    #[inline]
    fn data_positions(&self) -> (u64, u64) {
        let head = self.field(offset_of!(Page, data_head)).load(Acquire);
        (head, self.field(offset_of!(Page, data_tail)).load(Relaxed))
    }

    fn aux_words(&self) -> &[AtomicU64] {
        self.aux.as_ref().map_or(&[], Mapping::words)
    }
}

/// Copies `len` bytes from `position` on, round the end of the ring, and at most once round.
fn copy_from_ring(ring: &[AtomicU64], position: u64, len: usize) -> Vec<u8> {
    let Some(start) = (position as usize).checked_rem(size_of_val(ring)) else { return Vec::new() };
    let (skip, len) = (start % WORD, len.min(size_of_val(ring)));
    let (count, to_end) = ((skip + len).div_ceil(WORD), &ring[start / WORD..]);
    let before_wrap = count.min(to_end.len());
    let mut words = Vec::with_capacity(count);
    for part in [&to_end[..before_wrap], &ring[..count - before_wrap]] {
        words.extend(part.iter().map(|word| word.load(Relaxed).to_ne_bytes()));
    }
    let mut bytes = words.into_flattened();
    bytes.truncate(skip + len);
    bytes.drain(..skip);
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_may_start_anywhere_and_wraps_at_most_once() {
        let bytes: Vec<u8> = (0..32).collect();
        let words = bytes.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word).into());
        let ring: Vec<AtomicU64> = words.collect();
        for (position, len) in (0..70).flat_map(|position| (0..40).map(move |len| (position, len)))
        {
            let expected = bytes.iter().copied().cycle().skip(position).take(len.min(32));
            assert!(copy_from_ring(&ring, position as u64, len).into_iter().eq(expected));
        }
        assert_eq!(copy_from_ring(&[], u64::MAX, usize::MAX), []);
    }
}

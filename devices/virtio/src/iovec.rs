//! Scatter-gather lists of guest memory.
//!
//! vCPUs may write this memory at any time, so a device never holds a reference to it or copies it
//! with `memcpy`. It is accessed only by vectored system calls and by [`copy_racy`].

#![allow(unsafe_code, reason = "copies and vectored I/O on guest memory")]

use std::collections::VecDeque;
use std::os::fd::{AsFd, AsRawFd};

use rustix::io::Errno;
use vm_memory::VolatileSlice;
use vm_memory::bitmap::BitmapSlice;
use zerocopy::{FromBytes, IntoBytes};

use crate::error::last_errno;

/// The most segments that one `preadv2` or `pwritev2` accepts.
pub const MAX_SEGMENTS: usize = libc::UIO_MAXIOV as usize;

/// Segments of guest memory that act as one byte stream. Every read or write consumes the bytes
/// that it covers.
pub struct IoVec<'m, B> {
    slices: VecDeque<VolatileSlice<'m, B>>,
    len: usize,
}

impl<'m, B: BitmapSlice> IoVec<'m, B> {
    pub fn new() -> Self {
        Self { slices: VecDeque::new(), len: 0 }
    }

    pub fn push(&mut self, slice: VolatileSlice<'m, B>) {
        self.len += slice.len();
        self.slices.push_back(slice);
    }

    /// The number of bytes not yet consumed.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Splits off the first `len` bytes, or all if there are fewer.
    pub fn split_off_front(&mut self, len: usize) -> Self {
        let mut front = Self::new();
        self.consume(len, |slice, _| front.push(slice));
        front
    }

    /// Copies from the guest into `bytes`. Returns the number of bytes copied.
    pub fn read(&mut self, bytes: &mut [u8]) -> usize {
        self.consume(bytes.len(), |slice, at| {
            let (guest, host) = (slice.ptr_guard(), &mut bytes[at..][..slice.len()]);
            // SAFETY: both ranges are `host.len()` bytes long, and `host` is borrowed exclusively,
            // so it does not overlap guest memory.
            unsafe { copy_racy(guest.as_ptr(), host.as_mut_ptr(), host.len()) };
        })
    }

    /// Copies a `T` from the guest, or returns `None` if too few bytes remain.
    pub fn read_obj<T: FromBytes + IntoBytes>(&mut self) -> Option<T> {
        let mut value = T::new_zeroed();
        (self.read(value.as_mut_bytes()) == size_of::<T>()).then_some(value)
    }

    /// Copies as much of `bytes` to the guest as fits. Returns the number of bytes copied.
    pub fn write(&mut self, bytes: &[u8]) -> usize {
        self.consume(bytes.len(), |slice, at| {
            let (guest, host) = (slice.ptr_guard_mut(), &bytes[at..][..slice.len()]);
            // SAFETY: both ranges are `host.len()` bytes long. They do not overlap, because
            // `VolatileSlice` guarantees that no reference points into it.
            unsafe { copy_racy(host.as_ptr(), guest.as_ptr(), host.len()) };
            slice.bitmap().mark_dirty(0, slice.len());
        })
    }

    /// Does one `preadv2` into guest memory. `offset` is `None` for a socket or a tap.
    pub fn read_from_fd(&mut self, file: impl AsFd, offset: Option<u64>) -> Result<usize, Errno> {
        let offset = offset.map_or(Ok(-1), file_offset)?;
        let count = self.with_iovecs(|iovecs, count| {
            // SAFETY: each iovec covers a live `VolatileSlice`, so it is mapped and no Rust
            // reference aliases it.
            unsafe { libc::preadv2(file.as_fd().as_raw_fd(), iovecs, count, offset, 0) }
        })?;
        Ok(self.consume(count, |slice, _| slice.bitmap().mark_dirty(0, slice.len())))
    }

    /// Does one `pwritev2` from guest memory. `offset` is `None` for a socket or a tap.
    pub fn write_to_fd(&mut self, file: impl AsFd, offset: Option<u64>) -> Result<usize, Errno> {
        self.pwritev2(file, offset.map_or(Ok(-1), file_offset)?, 0)
    }

    /// Does one `pwritev2` at the current end of `file`, atomically with respect to other
    /// appenders.
    pub fn append_to_fd(&mut self, file: impl AsFd) -> Result<usize, Errno> {
        self.pwritev2(file, 0, libc::RWF_APPEND)
    }

    fn pwritev2(&mut self, file: impl AsFd, offset: i64, flags: i32) -> Result<usize, Errno> {
        let count = self.with_iovecs(|iovecs, count| {
            // SAFETY: each iovec covers a live `VolatileSlice`, which the kernel only reads.
            unsafe { libc::pwritev2(file.as_fd().as_raw_fd(), iovecs, count, offset, flags) }
        })?;
        Ok(self.consume(count, |_, _| ()))
    }

    /// Runs a system call on the first [`MAX_SEGMENTS`] segments, and retries it after `EINTR`.
    fn with_iovecs(&self, call: impl Fn(*const libc::iovec, i32) -> isize) -> Result<usize, Errno> {
        let guards: Vec<_> =
            self.slices.iter().take(MAX_SEGMENTS).map(VolatileSlice::ptr_guard_mut).collect();
        let iovecs: Vec<_> = guards
            .iter()
            .map(|guard| libc::iovec { iov_base: guard.as_ptr().cast(), iov_len: guard.len() })
            .collect();
        rustix::io::retry_on_intr(|| {
            usize::try_from(call(iovecs.as_ptr(), iovecs.len() as i32)).map_err(|_| last_errno())
        })
    }

    /// Consumes up to `len` bytes, calling `visit` with each segment and its offset among those
    /// bytes. No segment reaches beyond `len`.
    fn consume(&mut self, len: usize, mut visit: impl FnMut(VolatileSlice<'m, B>, usize)) -> usize {
        let mut done = 0;
        while done < len
            && let Some(mut slice) = self.slices.pop_front()
        {
            if slice.len() > len - done {
                let (front, back) = slice.split_at(len - done).expect("the slice is longer");
                self.slices.push_front(back);
                slice = front;
            }
            let at = done;
            done += slice.len();
            visit(slice, at);
        }
        self.len -= done;
        done
    }
}

/// Copies bytes that other threads may be accessing. It acts as a relaxed atomic load and store of
/// each byte. vm-memory's own copies use `memcpy` above 8 bytes, which would be a data race.
///
/// # Safety
///
/// `from` must be readable and `to` writable for `len` bytes, and the ranges must not overlap.
unsafe fn copy_racy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the instruction touches only those ranges. Rust keeps the direction flag clear.
    unsafe {
        std::arch::asm!(
            "rep movsb",
            inout("rsi") from => _,
            inout("rdi") to => _,
            inout("rcx") len => _,
            options(nostack, preserves_flags),
        );
    }
}

fn file_offset(offset: u64) -> Result<i64, Errno> {
    offset.try_into().map_err(|_| Errno::INVAL)
}

//! Scattered guest memory, consumed from the front as one run of bytes.

#![allow(unsafe_code, reason = "vectored I/O straight to and from guest memory")]

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, AsRawFd};

use rustix::io::Errno;
use vm_memory::VolatileSlice;
use vm_memory::bitmap::BitmapSlice;
use zerocopy::{FromBytes, IntoBytes};

/// The most that one vectored system call takes.
pub const MAX_SEGMENTS: usize = libc::UIO_MAXIOV as usize;

pub struct Buffers<'m, B> {
    slices: VecDeque<VolatileSlice<'m, B>>,
    len: usize,
}

impl<'m, B: BitmapSlice> Buffers<'m, B> {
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

    /// Consumes up to `len` bytes, to be read or written later.
    pub fn split_off_front(&mut self, len: usize) -> Self {
        let mut front = Self::new();
        self.consume(len, |slice, _| front.push(slice));
        front
    }

    /// Fills as much of `bytes` as there is data for.
    pub fn read(&mut self, bytes: &mut [u8]) -> usize {
        self.consume(bytes.len(), |slice, at| _ = slice.copy_to(&mut bytes[at..]))
    }

    pub fn read_value<T: FromBytes + IntoBytes>(&mut self) -> Option<T> {
        let mut value = T::new_zeroed();
        (self.read(value.as_mut_bytes()) == size_of::<T>()).then_some(value)
    }

    /// Writes as much of `bytes` as there is room for.
    pub fn write(&mut self, bytes: &[u8]) -> usize {
        self.consume(bytes.len(), |slice, at| slice.copy_from(&bytes[at..]))
    }

    /// Reads once from `file`, at `offset` or, if it is a stream, at none.
    pub fn fill_from(&mut self, file: impl AsFd, offset: Option<u64>) -> Result<usize, Errno> {
        let offset = offset.map_or(Ok(-1), file_offset)?;
        let count = self.with_iovecs(|iovecs, count| {
            // SAFETY: The iovecs describe guest memory, which is mapped and only ever accessed as
            // volatile. The bytes written are reported below.
            unsafe { libc::preadv2(file.as_fd().as_raw_fd(), iovecs, count, offset, 0) }
        })?;
        Ok(self.consume(count, |slice, _| slice.bitmap().mark_dirty(0, slice.len())))
    }

    /// Writes once to `file`, likewise.
    pub fn empty_into(&mut self, file: impl AsFd, offset: Option<u64>) -> Result<usize, Errno> {
        self.write_to(file, offset.map_or(Ok(-1), file_offset)?, 0)
    }

    /// Writes once to the end of `file`, wherever other writers have moved that.
    pub fn append_to(&mut self, file: impl AsFd) -> Result<usize, Errno> {
        self.write_to(file, 0, libc::RWF_APPEND)
    }

    fn write_to(&mut self, file: impl AsFd, offset: i64, flags: i32) -> Result<usize, Errno> {
        let count = self.with_iovecs(|iovecs, count| {
            // SAFETY: The iovecs describe guest memory, which is mapped, and is only read.
            unsafe { libc::pwritev2(file.as_fd().as_raw_fd(), iovecs, count, offset, flags) }
        })?;
        Ok(self.consume(count, |_, _| ()))
    }

    fn with_iovecs(&self, call: impl Fn(*const libc::iovec, i32) -> isize) -> Result<usize, Errno> {
        let guards: Vec<_> =
            self.slices.iter().take(MAX_SEGMENTS).map(VolatileSlice::ptr_guard_mut).collect();
        let iovecs: Vec<_> = guards
            .iter()
            .map(|guard| libc::iovec { iov_base: guard.as_ptr().cast(), iov_len: guard.len() })
            .collect();
        rustix::io::retry_on_intr(|| {
            usize::try_from(call(iovecs.as_ptr(), iovecs.len() as i32))
                .map_err(|_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO))
        })
    }

    /// Passes the first `len` bytes to `visit` piece by piece, each with its offset among them.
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

fn file_offset(offset: u64) -> Result<i64, Errno> {
    offset.try_into().map_err(|_| Errno::INVAL)
}

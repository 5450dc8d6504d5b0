//! Access to bytes of guest RAM, which other vCPUs and devices may write at any time.
//!
//! A reference or a `ptr::copy` would be a data race. Every access here is inline assembly, of which
//! the compiler assumes nothing, and which is as atomic as the same instruction is in the guest.

#![allow(unsafe_code, reason = "accesses guest RAM by its host address")]

use std::arch::asm;
use std::marker::PhantomData;

use crate::Ram;

/// Up to this many bytes are copied sooner than REP MOVS starts.
const SHORT_STRING: usize = 128;

/// Copies a value with one load and one store.
macro_rules! copy_one {
    ($from:expr, $to:expr, $mov:literal, $class:ident, $value:literal, $type:ty) => {{
        let _value: $type;
        asm!(
            concat!($mov, " ", $value, ", [{from}]"),
            concat!($mov, " [{to}], ", $value),
            from = in(reg) $from,
            to = in(reg) $to,
            value = out($class) _value,
            options(nostack, preserves_flags),
        )
    }};
}

/// Runs a REP MOVS or a REP STOS over `$len` bytes, in elements of `$size`.
macro_rules! rep {
    ($mnemonic:literal, $size:expr, $len:expr, $($operands:tt)*) => {
        match $size {
            1 => rep!(@ $mnemonic, "b", $len, $($operands)*),
            2 => rep!(@ $mnemonic, "w", $len / 2, $($operands)*),
            4 => rep!(@ $mnemonic, "d", $len / 4, $($operands)*),
            8 => rep!(@ $mnemonic, "q", $len / 8, $($operands)*),
            size => panic!("no string instruction has elements of {size} bytes"),
        }
    };
    (@ $mnemonic:literal, $suffix:literal, $count:expr, $($operands:tt)*) => {
        asm!(
            concat!("rep ", $mnemonic, $suffix),
            inout("rcx") $count => _,
            $($operands)*,
            options(nostack, preserves_flags),
        )
    };
}

/// Bytes of guest RAM that are contiguous in the host, and stay mapped for `'a`.
///
/// A write is not tracked: follow it with [`Ram::mark_written`] if the page may hold code.
#[derive(Clone, Copy, Debug)]
pub struct RamSlice<'a> {
    start: *mut u8,
    len: usize,
    ram: PhantomData<&'a Ram>,
}

#[expect(clippy::len_without_is_empty, reason = "no caller treats an empty slice specially")]
impl RamSlice<'_> {
    /// The `len` bytes at `host_address`.
    ///
    /// # Safety
    ///
    /// They must lie in one region of a [`Ram`] that outlives the slice.
    #[inline]
    pub unsafe fn from_raw(host_address: u64, len: usize) -> Self {
        Self { start: host_address as *mut u8, len, ram: PhantomData }
    }

    /// Where it starts in the host.
    #[inline]
    pub fn host_address(self) -> u64 {
        self.start as u64
    }

    /// The number of bytes.
    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    /// Both slices as one, if `next` starts where this ends.
    #[inline]
    pub fn join(self, next: Self) -> Option<Self> {
        // Guard pages lie between regions, so both are in the same one.
        (self.start.wrapping_add(self.len) == next.start)
            .then_some(Self { len: self.len + next.len, ..self })
    }

    /// Fills `bytes`, which must have its length. An aligned read of 1, 2, 4 or 8 bytes is atomic.
    #[inline]
    pub fn read(self, bytes: &mut [u8]) {
        assert_eq!(bytes.len(), self.len);
        // SAFETY: both have this many bytes.
        unsafe { copy(self.start, bytes.as_mut_ptr(), bytes.len()) }
    }

    /// Writes `bytes`, which must have its length. An aligned write of 1, 2, 4 or 8 bytes is atomic.
    #[inline]
    pub fn write(self, bytes: &[u8]) {
        assert_eq!(bytes.len(), self.len);
        // SAFETY: both have this many bytes.
        unsafe { copy(bytes.as_ptr(), self.start, bytes.len()) }
    }

    /// Copies a slice of its length as REP MOVS does: upwards, in elements of `size` bytes.
    #[inline]
    pub fn rep_movs(self, source: Self, size: usize) {
        assert_eq!(source.len, self.len);
        let rereads = self.start.addr().wrapping_sub(source.start.addr()) < self.len;
        if self.len <= SHORT_STRING && !rereads {
            // SAFETY: both have this many bytes.
            return unsafe { copy(source.start, self.start, self.len) };
        }
        // SAFETY: the elements lie within both slices, and Rust keeps RFLAGS.DF clear.
        unsafe {
            rep!("movs", size, self.len, inout("rdi") self.start => _, inout("rsi") source.start => _)
        }
    }

    /// Fills it as REP STOS does, with the low `size` bytes of `value`.
    #[inline]
    pub fn rep_stos(self, value: u64, size: usize) {
        // SAFETY: the elements lie within the slice, and Rust keeps RFLAGS.DF clear.
        unsafe { rep!("stos", size, self.len, inout("rdi") self.start => _, in("rax") value) }
    }
}

/// Moves each byte once, upwards, with the widest moves that fit.
///
/// # Safety
///
/// `from` must be readable and `to` writable, for `len` bytes.
#[inline]
unsafe fn copy(mut from: *const u8, mut to: *mut u8, len: usize) {
    macro_rules! advance {
        ($width:literal, $($how:tt)*) => {{
            copy_one!(from, to, $($how)*);
            (from, to) = (from.add($width), to.add($width));
        }};
    }
    // SAFETY: the moves add up to `len` bytes.
    unsafe {
        for _ in 0..len / 64 {
            for _ in 0..4 {
                advance!(16, "movups", xmm_reg, "{value}", f64);
            }
        }
        for _ in 0..len % 64 / 16 {
            advance!(16, "movups", xmm_reg, "{value}", f64);
        }
        if len & 8 != 0 {
            advance!(8, "mov", reg, "{value:r}", u64);
        }
        if len & 4 != 0 {
            advance!(4, "mov", reg, "{value:e}", u32);
        }
        if len & 2 != 0 {
            advance!(2, "mov", reg, "{value:x}", u32);
        }
        if len & 1 != 0 {
            copy_one!(from, to, "mov", reg, "{value:l}", u32);
        }
    }
}

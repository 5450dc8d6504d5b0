//! Encodes a whole chunk of records at once, with AVX2 and BMI2.
//!
//! Most records only add TNT bits, so none is visited for that: PEXT joins the bits of eight at a
//! time into one string, which the TIPs then cut up. Only calls, returns and TIPs take a loop.

#![allow(unsafe_code, reason = "the host's instruction set is only known at run time")]

use std::arch::x86_64::*;
use std::hint::{black_box, cold_path, select_unpredictable};

use flow::{Branch, Kind};
use zerocopy::transmute;

use super::{BARRIER, MAX_RECORDS, NearBranches, RETURN_DEPTH, WINDOW, stack_entry};
use crate::packet::{Tnt, Writer};

/// The most results that may stay pending: one more record must not overfill them.
const MAX_PENDING: u32 = Tnt::CAPACITY - 8;

/// A word has a byte for each of so many records.
const GROUP: usize = 8;
const GROUPS: usize = MAX_RECORDS / GROUP;

type Chunk = [Branch; MAX_RECORDS];

/// Proof that the host has the instructions.
#[derive(Clone, Copy, Debug)]
pub struct Wide(());

impl Wide {
    pub fn where_faster() -> Option<Self> {
        Self::detect().filter(|_| x86::cpuid::host_has_fast_pext())
    }

    pub fn detect() -> Option<Self> {
        let has_all = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("bmi1")
            && is_x86_feature_detected!("bmi2")
            && is_x86_feature_detected!("lzcnt")
            && is_x86_feature_detected!("popcnt");
        has_all.then_some(Self(()))
    }

    #[inline]
    pub fn encode(self, near: &mut NearBranches, chunk: &Chunk, out: &mut Writer<'_>) {
        // SAFETY: only `detect` makes a `Wide`, and it has found every feature that this enables.
        unsafe { encode(near, chunk, out) }
    }
}

#[target_feature(enable = "avx2,bmi1,bmi2,lzcnt,popcnt")]
fn encode(near: &mut NearBranches, chunk: &Chunk, out: &mut Writer<'_>) {
    let columns = Columns::of(chunk);
    let mut results = BitString::default();
    let mut newer_than_group = [0; GROUPS];
    for group in (0..GROUPS).rev() {
        let mask = columns.masks[group].swap_bytes();
        newer_than_group[group] = results.len;
        results.prepend(_pext_u64(columns.results[group].swap_bytes(), mask), mask.count_ones());
    }
    results.prepend(near.tnt.bits(), near.tnt.len());

    let uncompressed = match near.compresses_returns {
        true => match_returns(near, chunk, columns.calls_and_returns),
        false => columns.returns,
    };
    let mut unwritten = results.len;
    out.in_window::<WINDOW>(|out| {
        for index in ones(columns.jumps | uncompressed) {
            let (group, byte) = (index / GROUP, index % GROUP);
            let newer =
                newer_than_group[group] + (columns.masks[group] >> 8 >> (8 * byte)).count_ones();
            // An uncompressed return does without the bit that was set aside for it.
            let end = newer + (uncompressed >> index & 1) as u32;
            while unwritten - end > Tnt::CAPACITY {
                unwritten -= Tnt::CAPACITY;
                out.spread_tnt(results.spread(unwritten, Tnt::CAPACITY), Tnt::CAPACITY);
            }
            out.spread_tnt(results.spread(end, unwritten - end), unwritten - end);
            out.tip(chunk[index].address());
            unwritten = newer;
        }
        while unwritten > MAX_PENDING {
            let count = unwritten.min(Tnt::CAPACITY);
            unwritten -= count;
            out.spread_tnt(results.spread(unwritten, count), count);
        }
    });
    near.tnt = Tnt::new(results.get(0, unwritten), unwritten);
}

/// Follows the calls and returns, and gives the returns that cannot be compressed.
#[inline]
#[target_feature(enable = "bmi1,bmi2")]
fn match_returns(near: &mut NearBranches, chunk: &Chunk, calls_and_returns: u64) -> u64 {
    let (mut top, returns, mut unmatched) = (usize::from(near.top), &mut near.returns, 0);
    for index in ones(calls_and_returns) {
        let (entry, if_return) = (stack_entry(chunk[index]), chunk[index].indirect_mask());
        let difference = (returns[RETURN_DEPTH + top] ^ entry) & if_return;
        returns[RETURN_DEPTH + top + 1] = entry;
        top = (top as u8).wrapping_add(if_return as u8 | 1).into();
        returns[top] = BARRIER;
        if difference != 0 {
            cold_path();
            returns[RETURN_DEPTH + top] = BARRIER;
            unmatched |= 1 << index;
        }
    }
    near.top = top as u8;
    unmatched
}

/// The numbers of the set bits, lowest first.
#[inline(always)]
fn ones(mut bits: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (bits != 0).then(|| bits.trailing_zeros() as usize);
        bits &= bits.wrapping_sub(1);
        lowest
    })
}

/// A chunk's records, taken apart.
#[derive(Default)]
struct Columns {
    /// A byte for each record: its results as if every return were compressed, and which bits they are.
    results: [u64; GROUPS],
    masks: [u64; GROUPS],
    /// A bit for each record.
    calls_and_returns: u64,
    returns: u64,
    jumps: u64,
}

impl Columns {
    #[inline]
    #[target_feature(enable = "avx2")]
    fn of(chunk: &Chunk) -> Self {
        let mut columns = Self::default();
        for (half, records) in chunk.as_chunks().0.iter().enumerate() {
            let [outcomes, kinds] = tag_bytes(records);
            let kinds = _mm256_and_si256(kinds, _mm256_set1_epi8(3));
            let is = |kind: Kind| _mm256_cmpeq_epi8(kinds, _mm256_set1_epi8(kind as i8));
            // Left to itself, the compiler joins the halves as vectors, a byte at a time.
            let bits =
                |bytes| u64::from(black_box(_mm256_movemask_epi8(bytes) as u32)) << (32 * half);
            let returns = is(Kind::Return);
            columns.calls_and_returns |= bits(_mm256_or_si256(is(Kind::Call), returns));
            columns.returns |= bits(returns);
            columns.jumps |= bits(is(Kind::Jump));

            let with_return = |bytes| -> [u64; 4] {
                let shifted = _mm256_add_epi8(bytes, _mm256_and_si256(bytes, returns));
                transmute!(_mm256_sub_epi8(shifted, returns))
            };
            columns.results.as_chunks_mut().0[half] = with_return(outcomes);
            columns.masks.as_chunks_mut().0[half] = with_return(below_highest_bit(outcomes));
        }
        columns
    }
}

/// The lower and the upper byte of each record's tag.
#[inline]
#[target_feature(enable = "avx2")]
fn tag_bytes(records: &[Branch; 32]) -> [__m256i; 2] {
    let vectors: [__m256; 8] = transmute!(*records);
    let eight = |first: usize| {
        let upper_halves = _mm256_shuffle_ps::<0b11_01_11_01>(vectors[first], vectors[first + 1]);
        _mm256_srli_epi32::<16>(_mm256_castps_si256(upper_halves))
    };
    let (early, late) =
        (_mm256_packus_epi32(eight(0), eight(2)), _mm256_packus_epi32(eight(4), eight(6)));
    // Packing stays within 128-bit lanes, which therefore take turns by pairs of records.
    let pack = |early, late| {
        let pairs: [u8; 16] = [0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15];
        let packed = _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packus_epi16(early, late));
        _mm256_shuffle_epi8(packed, transmute!([pairs; 2]))
    };
    let lower = |tags| _mm256_and_si256(tags, _mm256_set1_epi16(0xFF));
    let upper = |tags| _mm256_srli_epi16::<8>(tags);
    [pack(lower(early), lower(late)), pack(upper(early), upper(late))]
}

/// For each byte, the bits below its highest set one.
#[inline]
#[target_feature(enable = "avx2")]
fn below_highest_bit(bytes: __m256i) -> __m256i {
    const BY_LOWER_HALF: [u8; 16] = [0, 0, 1, 1, 3, 3, 3, 3, 7, 7, 7, 7, 7, 7, 7, 7];
    const BY_UPPER_HALF: [u8; 16] =
        [0, 15, 31, 31, 63, 63, 63, 63, 127, 127, 127, 127, 127, 127, 127, 127];
    let look_up = |table: [u8; 16], halves| {
        _mm256_shuffle_epi8(transmute!([table; 2]), _mm256_and_si256(halves, _mm256_set1_epi8(0xF)))
    };
    let upper_halves = _mm256_srli_epi16::<4>(bytes);
    _mm256_or_si256(look_up(BY_LOWER_HALF, bytes), look_up(BY_UPPER_HALF, upper_halves))
}

/// The results of a chunk and those pending before it, with the newest in bit 0.
#[derive(Default)]
struct BitString {
    words: [u64; Self::WORDS],
    len: u32,
    /// A copy of the word that is being filled, which need not wait for memory.
    open_word: u64,
}

impl BitString {
    /// More than enough, and a power of two so that no index needs a check.
    const WORDS: usize = 2 * GROUPS;

    /// The two words that hold 64 bits from `position` on, and where in the first they start.
    #[inline(always)]
    fn locate(position: u32) -> (usize, usize, u32) {
        let word = (position / u64::BITS) as usize;
        (word % Self::WORDS, (word + 1) % Self::WORDS, position % u64::BITS)
    }

    #[inline(always)]
    fn prepend(&mut self, older: u64, count: u32) {
        let (first, second, shift) = Self::locate(self.len);
        let (lower, upper) = (self.open_word | older << shift, older >> 1 >> (63 - shift));
        (self.words[first], self.words[second]) = (lower, upper);
        self.open_word = select_unpredictable(shift + count < u64::BITS, lower, upper);
        self.len += count;
    }

    #[inline]
    #[target_feature(enable = "bmi2")]
    fn get(&self, position: u32, count: u32) -> u64 {
        let (first, second, shift) = Self::locate(position);
        _bzhi_u64(self.words[first] >> shift | self.words[second] << 1 << (63 - shift), count)
    }

    #[inline]
    #[target_feature(enable = "bmi2")]
    fn spread(&self, position: u32, count: u32) -> u64 {
        _pdep_u64(self.get(position, count), Tnt::SPREAD)
    }
}

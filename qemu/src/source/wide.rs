//! Makes the records of four plain blocks at once, with AVX2.

#![allow(unsafe_code, reason = "not every host has AVX2")]

use std::arch::x86_64::*;

use flow::{Branch, Kind};
use zerocopy::transmute;

use super::{BlockQueue, BranchLog};
use crate::block::Block;

pub const LANES: usize = 4;

/// Logs the queued blocks from `first` on, up to one that is not plain, is the last, or cannot have led to
/// the next. Gives the index of that one.
pub fn log_plain_blocks(queue: &BlockQueue, first: usize, log: &mut BranchLog) -> usize {
    if !is_x86_feature_detected!("avx2") {
        return first;
    }
    // SAFETY: the host has AVX2.
    unsafe { log_with_avx2(queue, first, log) }
}

#[target_feature(enable = "avx2")]
fn log_with_avx2(queue: &BlockQueue, first: usize, log: &mut BranchLog) -> usize {
    let load = |words: &[u64]| transmute!(*words.first_chunk::<LANES>().expect("it is padded"));
    let (room, last, mut at) = (log.unused(), queue.len() - 1, first);
    while at < last {
        let (blocks, starts) = (load(&queue.blocks[at..]), &queue.starts[at..]);
        let (records, right) = records(blocks, load(starts), load(&starts[1..]));
        let records: [u64; LANES] = transmute!(records);
        room[at - first..][..LANES]
            .copy_from_slice(&records.map(|it| Branch::tagged((it >> 48) as u16, it)));
        if right != (1 << LANES) - 1 {
            at += right.trailing_ones() as usize;
            break;
        }
        at += LANES;
    }
    log.extend_by(at.min(last) - first);
    at.min(last)
}

/// The records of `blocks` at `starts` that have led `to` there, and a bit for each that is plain and can have.
#[inline]
#[target_feature(enable = "avx2")]
fn records(blocks: __m256i, starts: __m256i, to: __m256i) -> (__m256i, u32) {
    let all = |block: Block| _mm256_set1_epi64x(u64::from(block) as i64);
    let field = |mask: Block| _mm256_and_si256(blocks, all(mask));
    let is_zero = |values| _mm256_cmpeq_epi64(values, _mm256_setzero_si256());
    let (none, tag) = (Block::new(), Block::new().with_tag(u16::MAX));

    let sizes = _mm256_srli_epi64::<{ Block::SIZE_SHIFT }>(field(none.with_size(Block::MAX_SIZE)));
    let ends = _mm256_add_epi64(starts, sizes);
    let distances = _mm256_sub_epi64(to, ends);
    let falls_through = is_zero(distances);
    // A jump's kind has the bit of a return's too.
    let is_direct = is_zero(field(none.with_tag((Kind::Return as u16) << 8)));

    let displacement = all(Block::from(Block::DISPLACEMENTS - 1));
    let misses = _mm256_and_si256(_mm256_xor_si256(distances, blocks), displacement);
    let can_lead_there =
        _mm256_or_si256(falls_through, is_zero(_mm256_and_si256(misses, is_direct)));
    let right = _mm256_andnot_si256(is_zero(field(none.with_is_plain(true))), can_lead_there);

    // The lowest bit of the outcomes is set already if there are none.
    let taken = _mm256_andnot_si256(falls_through, all(none.with_tag(1)));
    let addresses = _mm256_andnot_si256(all(tag), _mm256_blendv_epi8(to, ends, is_direct));
    let records = _mm256_or_si256(_mm256_or_si256(field(tag), taken), addresses);
    (records, _mm256_movemask_pd(_mm256_castsi256_pd(right)) as u32)
}

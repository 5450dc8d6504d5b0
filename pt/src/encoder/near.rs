//! Near branches. This loop sees every record of every traced batch.
//!
//! The kind of the next record is as hard to predict as the guest's own branches, so the loop does
//! not branch on it: calls, compressed returns and conditionals all take the same path.

use crate::flow::{Branch, Kind, Outcomes};
use crate::packet::{Tnt, Writer};

/// The most bytes that one record adds: a full set of TNT packets and a TIP.
pub(super) const MAX_RECORD_BYTES: usize = 8 + 7;

/// How many calls a decoder is sure to remember.
const RETURN_DEPTH: u8 = 64;

/// An entry of the return stack that equals no record.
const BARRIER: u64 = u64::MAX;

/// The count and the bits that a record's outcomes add to the TNT, by their raw value. The upper
/// half has one more taken bit, for a compressed return.
static RESULTS: [[u8; 2]; 512] = {
    let mut results = [[0; 2]; 512];
    let mut raw = 0;
    while raw < 256 {
        let outcomes = Outcomes::from_raw(raw as u8);
        let (count, bits) = (outcomes.count() as u8, outcomes.bits());
        results[raw] = [count, bits];
        results[raw + 256] = [count + 1, bits << 1 | 1];
        raw += 1;
    }
    results
};

/// How the top of the return stack moves, by [`Kind`].
static STACK_MOVES: [i8; 4] = [0, 1, -1, 0];

/// The pending TNT bits and the return stack.
#[derive(Debug)]
pub(super) struct NearBranches {
    tnt: Tnt,
    /// A ring of the [`Branch::transfer`]s of the returns that would match recent calls. It has no
    /// depth: a [`BARRIER`] lies under the oldest usable entry.
    returns: [u64; 256],
    top: u8,
}

impl NearBranches {
    pub fn new() -> Self {
        Self { tnt: Tnt::EMPTY, returns: [BARRIER; 256], top: 0 }
    }

    /// Writes the pending TNT bits, as must happen before any other packet.
    pub fn flush(&mut self, out: &mut Writer<'_>) {
        out.tnt(&mut self.tnt);
    }

    /// Compresses no return to any call so far.
    pub fn forget_calls(&mut self) {
        self.returns[usize::from(self.top)] = BARRIER;
    }

    #[inline(never)]
    pub fn encode<const COMPRESS_RETURNS: bool>(
        &mut self,
        records: &[Branch],
        out: &mut Writer<'_>,
    ) {
        let (mut tnt, mut top, returns) = (self.tnt, self.top, &mut self.returns);
        out.in_registers(|out| {
            for &record in records {
                let kind = record.kind() as u8;
                let compressed = COMPRESS_RETURNS && returns[usize::from(top)] == record.transfer();
                if COMPRESS_RETURNS {
                    // Written whatever the kind: only a call makes this slot the top.
                    returns[usize::from(top.wrapping_add(1))] = record.matching_return();
                    top = top.wrapping_add_signed(STACK_MOVES[usize::from(kind)]);
                    returns[usize::from(top.wrapping_sub(RETURN_DEPTH))] = BARRIER;
                }

                let results = usize::from(compressed) << 8 | usize::from(record.outcomes().raw());
                let [count, bits] = RESULTS[results];
                tnt.push(count, bits);

                let has_target = kind >> 1;
                if has_target > u8::from(compressed) {
                    out.tnt(&mut tnt);
                    out.tip(record.address());
                    // perf pops its stack at an uncompressed return and libipt does not, so from
                    // here on neither's older entries can be relied on.
                    let slot = top.wrapping_add(u8::from(kind != Kind::Return as u8));
                    returns[usize::from(slot)] = BARRIER;
                } else if tnt.is_full() {
                    out.tnt(&mut tnt);
                }
            }
        });
        (self.tnt, self.top) = (tnt, top);
    }
}

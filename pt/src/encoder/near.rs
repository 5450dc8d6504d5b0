//! Near branches. This loop sees every record of every traced batch.
//!
//! The kind of the next record is as hard to predict as the guest's own branches, so the loop does
//! not branch on it: calls, compressed returns and conditionals all take the same path.

use crate::flow::{Branch, Kind};
use crate::packet::{Tnt, Writer};

/// The most bytes that one record adds: a full set of TNT packets and a TIP.
pub(super) const MAX_RECORD_BYTES: usize = 8 + 7;

/// How many calls a decoder is sure to remember.
const RETURN_DEPTH: u8 = 64;

/// An entry of the return stack that matches no address.
const BARRIER: u64 = 1;

/// An address as the return stack holds it, which takes a single shift of the record.
#[inline(always)]
fn stack_entry(record: Branch) -> u64 {
    record.address() << 16
}

/// What a record does to the encoder.
#[derive(Clone, Copy)]
struct Effect {
    tnt_count: u8,
    tnt_bits: u8,
    stack_move: i8,
    needs_tip: bool,
}

impl Effect {
    const fn of(record: Branch, matches_call: bool) -> Self {
        let (count, bits) = (record.outcomes().count() as u8, record.outcomes().bits());
        let plain = Self { tnt_count: count, tnt_bits: bits, stack_move: 0, needs_tip: false };
        match record.kind() {
            Kind::Conditional => plain,
            Kind::Call => Self { stack_move: 1, ..plain },
            Kind::Return if matches_call => {
                Self { tnt_count: count + 1, tnt_bits: bits << 1 | 1, stack_move: -1, ..plain }
            }
            Kind::Return => Self { needs_tip: true, stack_move: -1, ..plain },
            Kind::Jump => Self { needs_tip: true, ..plain },
        }
    }
}

/// By the record's shape, then by whether its address is on top of the return stack.
static EFFECTS: [[Effect; 2]; Branch::SHAPES] = {
    let mut effects = [[Effect::of(Branch::with_shape(0), false); 2]; Branch::SHAPES];
    let mut shape = 0;
    while shape < Branch::SHAPES {
        let record = Branch::with_shape(shape);
        effects[shape] = [Effect::of(record, false), Effect::of(record, true)];
        shape += 1;
    }
    effects
};

/// The pending TNT bits and the return stack.
#[derive(Debug)]
pub(super) struct NearBranches {
    tnt: Tnt,
    /// A ring of return addresses. It has no depth: a [`BARRIER`] lies under the oldest usable one.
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

    /// How many TNT bits are pending.
    pub fn pending(&self) -> u32 {
        self.tnt.len()
    }

    /// Drops them.
    pub fn discard(&mut self) {
        self.tnt = Tnt::EMPTY;
    }

    /// Whether a return goes to the newest call.
    pub fn expects(&self, record: Branch) -> bool {
        self.returns[usize::from(self.top)] == stack_entry(record)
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
                let entry = stack_entry(record);
                let matches_call = COMPRESS_RETURNS && returns[usize::from(top)] == entry;
                let effects = &EFFECTS[record.shape()];
                let effect = &effects[usize::from(matches_call)];
                if COMPRESS_RETURNS {
                    // Written whatever the kind: only a call makes this slot the top.
                    returns[usize::from(top.wrapping_add(1))] = entry;
                    // Both effects move it alike, so the next record need not wait for the match.
                    top = top.wrapping_add_signed(effects[0].stack_move);
                    returns[usize::from(top.wrapping_sub(RETURN_DEPTH))] = BARRIER;
                }
                tnt.push(effect.tnt_count, effect.tnt_bits);

                if effect.needs_tip {
                    out.tnt(&mut tnt);
                    out.tip(record.address());
                    // perf pops its stack at an uncompressed return and libipt does not, so after
                    // one, no older call can be relied on. A jump's barrier goes in the spare slot.
                    let slot = top.wrapping_add(u8::from(record.kind() == Kind::Jump));
                    returns[usize::from(slot)] = BARRIER;
                } else if tnt.is_full() {
                    out.tnt(&mut tnt);
                }
            }
        });
        (self.tnt, self.top) = (tnt, top);
    }
}

//! Flow from a processor that defers TIPs (SDM vol. 3, "Deferred TIPs").
//!
//! Such a processor holds TIPs back until the TNT packet under way is full, or another packet forces
//! it out. A TIP's branch may then come before any bit of the TNT packet in front of it, and only the
//! code can tell before which. So the order is not restored, but passed on to the decoder:
//!
//! - A batch ends only where the processor has forced everything out: at a FUP, a PIP or a MODE.Exec.
//!   A TIP's target is no place for a PSB+, since later branches may have been written already.
//! - The batch begins with [`MARKER`], and its records are the processor's packets, in their order.
//! - The encoder writes one TNT packet for each of the processor's, and nothing between that and
//!   the TIPs after it. Decoders look for a deferred TIP nowhere else.
//!
//! The TIP of a system call can be deferred too, so one TNT packet can have the branches of two
//! privilege levels. Such flow can be traced only at both.

use flow::{Branch, Kind, Outcomes};

/// The first record of a batch in packet order. It has no branch, and no other record equals it,
/// since its outcomes lack the leading 1.
pub const MARKER: Branch = Branch::new(Outcomes::from_tnt(0), Kind::Conditional, 0);

/// Whether the next record goes on with the same TNT packet. A short packet never fills a record,
/// and a long one ends with a record that is not full.
#[inline]
pub fn continues_packet(record: Branch) -> bool {
    record.outcomes().count() == Outcomes::CAPACITY
}

/// How many of `records` come before the last TNT packet, whose TIPs may not all have arrived.
pub fn complete_prefix(records: &[Branch]) -> usize {
    let Some(last) = records.iter().rposition(|it| it.kind() == Kind::Conditional) else {
        return records.len();
    };
    records[..last].iter().rposition(|&it| !continues_packet(it)).map_or(0, |index| index + 1)
}

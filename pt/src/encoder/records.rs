//! Encodes the records of a batch, with times interpolated: in chunks, or one by one where that is needed.

use flow::{Batch, Branch, Detail, Kind, Outcomes};

use super::near;
use super::stream::Stream;
use crate::deferred;
use crate::packet::{Results, Tnt, Writer};

/// How many records share one interpolated time. They last about as long as the MTC period that
/// perf asks for.
const CHUNK_RECORDS: usize = near::MAX_RECORDS;

/// More than the packets between two chunks, or those of one event, take with a PSB+.
const MAX_EDGE_BYTES: usize = 256;

/// The results that fill a short TNT packet.
const TNT_BITS: u32 = 6;

impl Stream {
    /// A bound on the bytes for a batch of so many records.
    pub(super) fn most_bytes(&self, records: usize) -> usize {
        let edges = if self.per_record { records } else { records.div_ceil(CHUNK_RECORDS) };
        records * near::MAX_RECORD_BYTES + (edges + 1) * MAX_EDGE_BYTES + near::WINDOW
    }

    #[inline]
    pub(super) fn records(&mut self, batch: &Batch<'_>, out: &mut Writer<'_>) {
        if let [deferred::MARKER, records @ ..] = batch.branches {
            self.encode_in_packet_order(records, batch.tsc, out);
        } else if self.per_record {
            self.encode_per_record(batch, out);
        } else if self.config.branches {
            self.encode_in_chunks(batch.branches, batch.tsc, out);
        }
    }

    fn encode_in_chunks(&mut self, records: &[Branch], end_tsc: u64, out: &mut Writer<'_>) {
        if records.len() <= CHUNK_RECORDS {
            return self.near.encode(records, out);
        }
        let chunks = records.len().div_ceil(CHUNK_RECORDS);
        let step = end_tsc.saturating_sub(self.tsc) / chunks as u64;
        let mut tsc = self.tsc;
        for mut chunk in records.chunks(CHUNK_RECORDS) {
            self.update_time(tsc, out);
            // A PSB+ states the IP, which flow gives only after a return or an indirect jump.
            if out.len() >= self.psb_due_at
                && let Some(last) = chunk.iter().position(|&record| is_indirect(record))
            {
                self.near.encode(&chunk[..=last], out);
                self.psb(Some(chunk[last].address()), tsc, out);
                chunk = &chunk[last + 1..];
            }
            self.near.encode(chunk, out);
            tsc += step;
        }
    }

    /// Writes the packets of a processor that [defers TIPs](deferred), one for one. Timing packets
    /// go only in front of a TNT packet, and a PSB+ waits for the end of the batch.
    #[inline(never)]
    fn encode_in_packet_order(&mut self, records: &[Branch], end_tsc: u64, out: &mut Writer<'_>) {
        if !self.traces_branches() {
            return;
        }
        self.near.flush(out);
        self.near.forget_calls();
        // Any TIP may return to user mode, and decoders pick the task by the time there.
        self.timing.write_tsc(self.tsc, out);
        let chunks = records.len().div_ceil(CHUNK_RECORDS).max(1);
        let step = end_tsc.saturating_sub(self.tsc) / chunks as u64;
        let (start, mut tnt) = (self.tsc, Tnt::EMPTY);
        for (index, &record) in records.iter().enumerate() {
            if is_indirect(record) {
                out.tip(record.address());
            } else if !self.config.omit_tnt {
                let outcomes = record.outcomes();
                if tnt.len() + outcomes.count() > Tnt::LONG_CAPACITY {
                    out.long_tnt(&mut tnt);
                }
                tnt.push(Results::new(outcomes.count() as u8, outcomes.bits()));
                if !deferred::continues_packet(record) {
                    self.update_time(start + step * (index / CHUNK_RECORDS) as u64, out);
                    if tnt.len() > TNT_BITS { out.long_tnt(&mut tnt) } else { out.tnt(&mut tnt) }
                }
            }
        }
    }

    /// Each record gets the time of its last instruction, as if all took equally long.
    #[inline(never)]
    fn encode_per_record(&mut self, batch: &Batch<'_>, out: &mut Writer<'_>) {
        const FRACTION_BITS: u32 = 32;
        let filters = self.config.detail() == Detail::Targets;
        let (start, instructions) = (self.tsc, batch.instructions());
        let steps = if instructions == 0 { batch.branches.len() as u64 } else { instructions };
        let span = u128::from(batch.tsc.saturating_sub(start)) << FRACTION_BITS;
        let (step, mut elapsed) = (span / u128::from(steps), 0);
        for &record in batch.branches {
            elapsed += step * if instructions == 0 { 1 } else { record.instructions().into() };
            let tsc = start + (elapsed >> FRACTION_BITS) as u64;
            let is_direct = filters && record.kind() == Kind::Conditional && record.address() != 0;
            let target = (is_direct || is_indirect(record)).then_some(record.address());
            let ranges = &self.config.ranges;
            match target {
                Some(ip)
                    if filters
                        && (ranges.pass_filter(ip) != self.in_range || ranges.stop_at(ip)) =>
                {
                    self.cross_range(record, tsc, out);
                    if self.stopped {
                        return;
                    }
                }
                _ if self.traces_branches() => self.timed_record(record, tsc, out),
                _ => {}
            }
            if target.is_some() && out.len() >= self.psb_due_at {
                self.psb(target.filter(|_| self.traces_branches()), tsc, out);
            }
        }
    }

    /// A CYC times the packet after it, and a TNT packet by its first branch.
    #[inline]
    fn timed_record(&mut self, record: Branch, tsc: u64, out: &mut Writer<'_>) {
        let needs_tip = self.needs_tip(record);
        let is_compressed = record.kind() == Kind::Return && !needs_tip;
        let bits = record.outcomes().count() + u32::from(is_compressed);
        let writes = needs_tip || bits > 0 && !self.config.omit_tnt;
        if writes {
            self.update_time(tsc, out);
            if needs_tip || self.near.pending() + bits > TNT_BITS {
                self.near.flush(out);
            }
            if self.near.pending() == 0 {
                self.timing.count_cycles(tsc, out);
            }
        }
        if self.config.omit_tnt {
            self.near.encode(&[Branch::new(Outcomes::NONE, record.kind(), record.address())], out);
            self.near.discard();
        } else {
            self.near.encode(&[record], out);
        }
    }

    #[inline]
    fn needs_tip(&self, record: Branch) -> bool {
        match record.kind() {
            Kind::Return => !(self.config.compress_returns && self.near.expects(record)),
            kind => kind == Kind::Jump,
        }
    }

    /// The record's last branch enters or leaves a range, and so has a TIP.PGE or a TIP.PGD in
    /// place of its own packet. One that would have been a TNT bit does not show its target.
    fn cross_range(&mut self, record: Branch, tsc: u64, out: &mut Writer<'_>) {
        let (was_tracing, outcomes) = (self.traces_branches(), record.outcomes());
        let is_conditional = record.kind() == Kind::Conditional && !record.ends_with_direct_jump();
        let is_spelled_out = was_tracing && self.config.explicit_range_exits;
        if is_spelled_out {
            self.timed_record(record, tsc, out);
            self.near.flush(out);
        } else if was_tracing {
            let earlier = if is_conditional { outcomes.without_last() } else { outcomes };
            self.timed_record(Branch::new(earlier, Kind::Conditional, 0), tsc, out);
            self.near.flush(out);
        }
        let shows_target =
            !is_spelled_out && (record.ends_with_direct_jump() || self.needs_tip(record));
        self.context.ip = record.address();
        self.in_range = self.config.ranges.pass_filter(self.context.ip);
        if self.in_range && std::mem::take(&mut self.tsc_packet_due) {
            self.timing.write_tsc(tsc, out);
        }
        self.update_time(tsc, out);
        self.timing.count_cycles(tsc, out);
        if is_spelled_out {
            out.fup(self.context.ip);
        }
        self.write_target(was_tracing, shows_target.then_some(self.context.ip), out);
    }
}

#[inline]
fn is_indirect(record: Branch) -> bool {
    matches!(record.kind(), Kind::Return | Kind::Jump)
}

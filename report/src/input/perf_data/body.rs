//! Parses the body of one record into a [`Record`].

use std::io::{self, Seek, Write};

use flow::ledger::Cause;
use introspect::bytes::{c_string, read_le};
use perf_event_open_sys::bindings::*;
use pt::packet::Rates;
use recording::format::{CAUSE_SHIFT, TscConversion, user_record};

use super::{
    BUILD_ID, BuildId, Extent, FEATURE, FileId, Header, Parser, Record, SampleId, TraceInfo,
    features, field_readers, is_guest_record,
};

impl Parser {
    pub(super) fn parse_record(
        &mut self,
        Header { kind, misc, .. }: Header,
        body: &[u8],
        is_decompressed: bool,
        visit: &mut impl FnMut(Record<'_>, SampleId),
    ) -> Option<()> {
        let (u64_at, u32_at) = field_readers(body);
        let mut origin = self.parse_sample_id(body).unwrap_or_default();
        let text = |offset| body.get(offset..).map(c_string);
        let record = match kind {
            user_record::ATTR => return self.add_attr(body, body.get(u32_at(1)? as usize..)?),
            user_record::AUXTRACE_INFO if u64::from(u32_at(0)?) == user_record::INTEL_PT => {
                return self.parse_auxtrace_info(body);
            }
            BUILD_ID => features::build_id(misc, body)?,
            FEATURE => {
                features::parse(u64_at(0)?, &body[8..], visit);
                return Some(());
            }
            PERF_RECORD_SAMPLE => {
                let (trace, sample_id) = self.parse_sample(body).unwrap_or_default();
                origin = sample_id;
                let len = trace.len() as u64;
                let offset = if is_decompressed { self.spill(trace)? } else { self.position - len };
                Record::Sample((len > 0).then_some(Extent { offset, len, is_decompressed }))
            }
            PERF_RECORD_MMAP | PERF_RECORD_MMAP2 if is_guest_record(misc) => return Some(()),
            PERF_RECORD_MMAP | PERF_RECORD_MMAP2 => {
                (origin.pid, origin.tid) = (u32_at(0)?, u32_at(1)?);
                let (path, id) = match kind {
                    PERF_RECORD_MMAP => (text(32)?, FileId::None),
                    _ if misc & PERF_RECORD_MISC_MMAP_BUILD_ID == 0 => {
                        (text(64)?, FileId::Inode([u64_at(4)?, u64_at(5)?, u64_at(6)?]))
                    }
                    _ => (text(64)?, FileId::Build(BuildId::new(body.get(36..56)?, body[32]))),
                };
                Record::Mmap { address: u64_at(1)?, len: u64_at(2)?, offset: u64_at(3)?, path, id }
            }
            PERF_RECORD_COMM => {
                (origin.pid, origin.tid) = (u32_at(0)?, u32_at(1)?);
                Record::Comm { name: text(8)?, is_exec: misc & PERF_RECORD_MISC_COMM_EXEC != 0 }
            }
            PERF_RECORD_ITRACE_START => {
                (origin.pid, origin.tid) = (u32_at(0)?, u32_at(1)?);
                Record::Switch
            }
            PERF_RECORD_FORK => {
                (origin.pid, origin.tid) = (u32_at(0)?, u32_at(2)?);
                let inherits = misc & PERF_RECORD_MISC_FORK_EXEC == 0;
                Record::Fork { parent: inherits.then_some((u32_at(1)?, u32_at(3)?)) }
            }
            PERF_RECORD_SWITCH | PERF_RECORD_SWITCH_CPU_WIDE
                if misc & PERF_RECORD_MISC_SWITCH_OUT == 0 =>
            {
                Record::Switch
            }
            PERF_RECORD_SWITCH_CPU_WIDE => {
                (origin.pid, origin.tid) = (u32_at(0)?, u32_at(1)?);
                self.trace_info.has_cpu_wide_switches = true;
                Record::Switch
            }
            PERF_RECORD_TEXT_POKE => {
                let (old, new) =
                    (read_le::<2>(body, 8)? as usize, read_le::<2>(body, 10)? as usize);
                Record::TextPoke { address: u64_at(0)?, bytes: body.get(12 + old..)?.get(..new)? }
            }
            PERF_RECORD_KSYMBOL
                if read_le::<2>(body, 14)? as u32 & PERF_RECORD_KSYMBOL_FLAGS_UNREGISTER == 0 =>
            {
                let is_out_of_line = read_le::<2>(body, 12)? as u32 == PERF_RECORD_KSYMBOL_TYPE_OOL;
                let (address, len) = (u64_at(0)?, u32_at(2)?.into());
                Record::KernelSymbol { address, len, name: text(16)?, is_out_of_line }
            }
            PERF_RECORD_BPF_EVENT if read_le::<2>(body, 0)? as u32 == PERF_BPF_EVENT_PROG_LOAD => {
                Record::BpfLoad { id: u32_at(1)? }
            }
            PERF_RECORD_AUX => {
                let (size, flags) = (u64_at(1)?, u64_at(2)?);
                let has = |flag| flags & u64::from(flag) != 0;
                if let Some(&cause) =
                    Cause::ALL.get(usize::from((flags >> CAUSE_SHIFT) as u8).wrapping_sub(1))
                {
                    Record::Gap { cause, bytes: (size > 0).then_some(size), has_overflow: true }
                } else {
                    if !has(PERF_AUX_FLAG_OVERWRITE) {
                        visit(Record::AuxWritten(size), origin);
                    }
                    if has(PERF_AUX_FLAG_PARTIAL) {
                        visit(Record::AuxPartial, origin);
                    }
                    if !has(PERF_AUX_FLAG_TRUNCATED) {
                        return Some(());
                    }
                    Record::Gap { cause: Cause::GuestBufferFull, bytes: None, has_overflow: false }
                }
            }
            PERF_RECORD_LOST => Record::LostRecords(u64_at(1)?),
            PERF_RECORD_LOST_SAMPLES => Record::LostSamples(u64_at(0)?),
            0 | 128.. => return None,
            _ => return Some(()),
        };
        visit(record, origin);
        Some(())
    }

    /// Writes decompressed trace to a temporary file, and returns its offset there.
    fn spill(&mut self, trace: &[u8]) -> Option<u64> {
        if trace.is_empty() {
            return Some(0);
        }
        let mut spill = || -> io::Result<u64> {
            let file = match &mut self.decompressed {
                Some(file) => file,
                none => none.insert(tempfile::tempfile()?),
            };
            let offset = file.stream_position()?;
            file.write_all(trace).map(|()| offset)
        };
        let no_room = "its compressed samples do not fit in TMPDIR, and the rest is left out";
        spill().inspect_err(|_| self.problem = Some(no_room)).ok()
    }

    fn parse_auxtrace_info(&mut self, body: &[u8]) -> Option<()> {
        let field = |index: usize| read_le::<8>(body, 8 + 8 * index).unwrap_or(0);
        let config =
            self.attrs.iter().find(|attr| attr.kind == field(0)).map_or(0, |attr| attr.config);
        let mtc_frequency =
            (config & field(11)).checked_shr(field(11).trailing_zeros()).unwrap_or(0) as u8;
        self.trace_info = TraceInfo {
            has_trace: true,
            rates: Rates { tsc_ratio: (field(12) as u32, field(13) as u32), mtc_frequency },
            conversion: (field(4) != 0).then(|| TscConversion {
                shift: field(1) as u32,
                multiplier: field(2),
                zero: field(3),
            }),
            snapshots: field(8) != 0,
            ..self.trace_info
        };
        Some(())
    }
}

//! Adds the results of all chunks up into a [`Report`].

use std::collections::{BTreeMap, BTreeSet};

use flow::ledger::Cause;
use introspect::bytes::sanitize_name;
use pt::decode::DecodeError;

use super::summary::{Function, Loss, Missing, Report, Undecodable};
use crate::decode::collector::ChunkResult;
use crate::decode::functions::Functions;
use crate::input::Input;

const LISTED_FUNCTIONS: usize = 100;
const LISTED_SPANS: usize = 1000;
const LISTED_FILES: usize = 1000;

#[derive(Default)]
pub struct Totals {
    report: Report,
    decoded_bytes: u64,
    truncated_streams: BTreeSet<usize>,
    /// By the site.
    instructions: Vec<u64>,
    /// By the DSO.
    missing: BTreeMap<Option<u32>, u64>,
}

impl Totals {
    pub fn add(&mut self, stream: usize, result: ChunkResult) {
        let (report, counts) = (&mut self.report, &mut self.instructions);
        self.decoded_bytes += result.bytes;
        self.truncated_streams.extend(result.ends_inside_a_packet.then_some(stream));
        for (name, count) in result.packets {
            *report.packets.entry(name).or_default() += count;
        }
        for (dso, bytes) in result.missing {
            *self.missing.entry(dso).or_default() += bytes;
        }
        counts.resize(counts.len().max(result.instructions.len()), 0);
        counts.iter_mut().zip(result.instructions).for_each(|(sum, count)| *sum += count);
        for span in result.spans {
            report.decode_errors += 1;
            report.undecodable_bytes += span.bytes;
            let reason = match span.fault {
                DecodeError::NoCode => "the code is not at hand",
                DecodeError::BadInstruction => "the code holds no instruction",
                DecodeError::Mismatch => "the packets do not fit the code",
                DecodeError::BadPacket => "the bytes are no packet",
                DecodeError::UnknownCall => "a return leads to a call that was not decoded",
                DecodeError::NoAddress => "a TIP has no address",
            };
            if report.undecodable.len() < LISTED_SPANS {
                let (offset, bytes) = (span.offset, span.bytes);
                let address = span.address.map(|it| format!("{it:#x}"));
                report.undecodable.push(Undecodable { reason, stream, offset, bytes, address });
            }
        }
    }

    /// `problems` are the warnings of the flame graph and the timeline.
    pub fn complete(self, input: &Input, functions: &Functions, problems: Vec<String>) -> Report {
        let (mut report, machine) = (self.report, &input.machine);
        report.trace_bytes = input.streams.iter().map(|it| it.len()).sum();
        report.repeated_bytes = input.repeated_bytes;
        report.unknown.clone_from(&input.unknown);
        report.skipped_bytes = report.trace_bytes.saturating_sub(self.decoded_bytes);
        report.instructions = self.instructions.iter().sum();

        let (mut sites, mut by_label) = (Vec::new(), BTreeMap::<_, u64>::new());
        functions.sync_sites(&mut sites);
        let mut ran = BTreeSet::new();
        for (site, count) in sites.iter().zip(self.instructions).filter(|it| it.1 > 0) {
            *by_label.entry(site.label).or_default() += count;
            ran.insert(site.dso);
        }
        let function = |(label, instructions)| {
            let (name, file) = functions.names(label);
            Function { name: name.to_string(), file: file.to_string(), instructions }
        };
        report.functions = by_label.into_iter().map(function).collect();
        report.functions.sort_by(|a, b| {
            (b.instructions, &a.name, &a.file).cmp(&(a.instructions, &b.name, &b.file))
        });
        report.functions.truncate(LISTED_FUNCTIONS);

        let path = |dso: u32| {
            sanitize_name(machine.dsos[dso as usize].path.as_os_str().as_encoded_bytes())
        };
        let is_unverified = |&dso: &u32| machine.dsos[dso as usize].is_unverified(&machine.finder);
        report.unverified = ran.into_iter().filter(is_unverified).map(path).collect();
        let missing = |(number, bytes): (Option<u32>, u64)| {
            let dso = number.map(|it| &machine.dsos[it as usize]);
            let reason = match dso.map(|it| it.found(&machine.finder)) {
                Some(Err(reason)) => reason,
                Some(Ok(_)) => "the file is shorter than its mapping",
                None => "no mapping is recorded",
            };
            let build_id = dso.and_then(|it| it.build_id).map(|id| id.to_string());
            Missing { file: number.map(path), build_id, reason, bytes }
        };
        report.missing = self.missing.into_iter().map(missing).collect();
        report.missing.sort_by_key(|it| std::cmp::Reverse(it.bytes));
        report.missing.truncate(LISTED_FILES);

        let overflows =
            report.packets.get("ovf").unwrap_or(&0).saturating_sub(input.explained_overflows);
        let loss = |cause: Cause| {
            let total = input.loss.get(&cause).copied().unwrap_or_default();
            let unexplained = if cause == Cause::HardwareOverflow { overflows } else { 0 };
            (cause.name(), Loss { gaps: total.gaps + unexplained, bytes: total.bytes })
        };
        report.loss = Cause::ALL.map(loss).into();
        (report.samples, report.lost_samples, report.lost_records) =
            (input.samples, input.lost_samples, input.lost_records);

        // Recorded loss already explains a stream that ends inside a packet.
        let truncated = self
            .truncated_streams
            .first()
            .filter(|_| input.problems.is_empty() && input.loss.is_empty());
        let truncated = truncated.map(|stream| format!("stream {stream} ends inside a packet"));
        let problems: Vec<_> =
            input.problems.iter().cloned().chain(truncated).chain(problems).collect();
        report.partial = (!problems.is_empty()).then(|| problems.join("; "));
        report
    }
}

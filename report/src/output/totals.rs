//! Adds the results of all chunks up into a [`Report`].

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use flow::ledger::Cause;
use introspect::bytes::sanitize_name;
use pt::decode::DecodeError;

use super::summary::{Function, Loss, Missing, Report, Task, Undecodable};
use crate::decode::collector::ChunkResult;
use crate::decode::functions::{Functions, Site};
use crate::decode::image;
use crate::decode::profile::Profile;
use crate::input::Input;
use crate::source::Symbolizer;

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
    tasks: BTreeMap<image::Task, u64>,
    time: Option<Range<u64>>,
    pub profile: Profile,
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
        result
            .tasks
            .into_iter()
            .for_each(|(task, count)| *self.tasks.entry(task).or_default() += count);
        let times = [self.time.take(), result.time].into_iter().flatten();
        self.time = times.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
        self.profile.merge(result.profile);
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

    /// Why some of what ran is not among the instructions, if it is not.
    pub fn incompleteness(&self, input: &Input) -> Option<String> {
        let overflows = self.report.packets.get("ovf").copied().unwrap_or(0);
        let gaps = input.loss.values().map(|it| it.gaps).sum::<u64>().max(overflows);
        let counts = [(gaps, "gaps"), (self.report.decode_errors, "spans that cannot be decoded")];
        let counted =
            counts.iter().find(|it| it.0 > 0).map(|(count, what)| format!("it has {count} {what}"));
        input.problems.first().cloned().or(counted)
    }

    /// The selected instructions, by some property of their sites.
    pub fn sum_by(&self, functions: &Functions, key: impl Fn(&Site) -> u32) -> BTreeMap<u32, u64> {
        let mut sums = BTreeMap::new();
        for (site, count) in functions.sites().iter().zip(&self.instructions).filter(|it| *it.1 > 0)
        {
            *sums.entry(key(site)).or_default() += count;
        }
        sums
    }

    /// `problems` are the warnings of the other outputs.
    pub fn complete(
        mut self,
        input: &Input,
        functions: &Functions,
        symbolizer: &mut Symbolizer<'_>,
        problems: Vec<String>,
    ) -> Report {
        let (mut report, machine) = (std::mem::take(&mut self.report), &input.machine);
        report.trace_bytes = input.trace_bytes();
        report.repeated_bytes = input.repeated_bytes;
        report.unknown.clone_from(&input.unknown);
        report.skipped_bytes = report.trace_bytes.saturating_sub(self.decoded_bytes);
        report.instructions = self.instructions.iter().sum();

        report.time = self
            .time
            .as_ref()
            .filter(|_| input.trace_info.conversion.is_some())
            .map(|it| [it.start, it.end].map(|it| it as f64 / 1e9));
        for (&image::Task { pid, name, is_selected }, &instructions) in &self.tasks {
            if is_selected {
                report.tasks.push(Task {
                    comm: machine.threads.name(name).into(),
                    pid,
                    instructions,
                });
            } else {
                report.filtered_instructions += instructions;
            }
        }
        report.tasks.sort_by_key(|it| Reverse(it.instructions));
        report.tasks.truncate(LISTED_FUNCTIONS);

        let mut by_label = Vec::from_iter(self.sum_by(functions, |site| site.label));
        by_label.sort_by_cached_key(|&(label, count)| (Reverse(count), functions.names(label)));
        let function = |&(label, instructions): &(u32, u64)| {
            let (name, file) = functions.names(label);
            let (source, line) = function_source(label, functions, symbolizer).unzip();
            Function { name: name.to_string(), file: file.to_string(), instructions, source, line }
        };
        report.functions = by_label.iter().take(LISTED_FUNCTIONS).map(function).collect();
        report.no_lines = symbolizer.problems();
        let ran = self.sum_by(functions, |site| site.dso).into_keys();

        let path = |dso: u32| {
            sanitize_name(machine.dsos[dso as usize].path.as_os_str().as_encoded_bytes())
        };
        let is_unverified = |&dso: &u32| machine.dsos[dso as usize].is_unverified(&machine.finder);
        report.unverified = ran.filter(is_unverified).map(path).collect();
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
        report.missing.sort_by_key(|it| Reverse(it.bytes));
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

/// The source file and the line at which a function begins.
pub fn function_source(
    label: u32,
    functions: &Functions,
    symbolizer: &mut Symbolizer<'_>,
) -> Option<(String, u32)> {
    let (dso, offset) = functions.start(label)?;
    let info = symbolizer.debug_info(dso)?;
    let outermost = info.dwarf.frames(info.address_of(offset)?).pop()?;
    outermost.source.zip(outermost.line)
}

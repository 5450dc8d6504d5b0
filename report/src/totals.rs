//! Adds up the findings of all parts.

use std::collections::{BTreeMap, BTreeSet};

use flow::ledger::Cause;
use introspect::bytes::plain_name;
use pt::decode::Fault;

use super::functions::Functions;
use super::input::Input;
use super::summary::{Function, Loss, Missing, Report, Undecodable};
use super::worker::Findings;

const LISTED_FUNCTIONS: usize = 100;
const LISTED_SPANS: usize = 1000;
const LISTED_FILES: usize = 1000;

#[derive(Default)]
pub struct Totals {
    report: Report,
    decoded_bytes: u64,
    cut_streams: BTreeSet<usize>,
    /// By the site.
    instructions: Vec<u64>,
    /// By the object.
    missing: BTreeMap<Option<u32>, u64>,
}

impl Totals {
    pub fn add(&mut self, stream: usize, findings: Findings) {
        let (report, counts) = (&mut self.report, &mut self.instructions);
        self.decoded_bytes += findings.bytes;
        self.cut_streams.extend(findings.ends_inside_a_packet.then_some(stream));
        for (name, count) in findings.packets {
            *report.packets.entry(name).or_default() += count;
        }
        for (object, bytes) in findings.missing {
            *self.missing.entry(object).or_default() += bytes;
        }
        counts.resize(counts.len().max(findings.instructions.len()), 0);
        counts.iter_mut().zip(findings.instructions).for_each(|(sum, count)| *sum += count);
        for span in findings.spans {
            report.decode_errors += 1;
            report.undecodable_bytes += span.bytes;
            let reason = match span.fault {
                Fault::NoCode => "the code is not at hand",
                Fault::BadInstruction => "the code holds no instruction",
                Fault::Mismatch => "the packets do not fit the code",
                Fault::BadPacket => "the bytes are no packet",
                Fault::UnknownCall => "a return leads to a call that was not decoded",
                Fault::NoAddress => "a TIP has no address",
            };
            if report.undecodable.len() < LISTED_SPANS {
                let (offset, bytes) = (span.offset, span.bytes);
                let address = span.address.map(|it| format!("{it:#x}"));
                report.undecodable.push(Undecodable { reason, stream, offset, bytes, address });
            }
        }
    }

    /// `problems` are why the pictures are not whole.
    pub fn complete(self, input: &Input, functions: &Functions, problems: Vec<String>) -> Report {
        let (mut report, machine) = (self.report, &input.machine);
        report.trace_bytes = input.streams.iter().map(|it| it.len()).sum();
        report.repeated_bytes = input.repeated_bytes;
        report.unknown.clone_from(&input.unknown);
        report.skipped_bytes = report.trace_bytes.saturating_sub(self.decoded_bytes);
        report.instructions = self.instructions.iter().sum();

        let (mut sites, mut by_label) = (Vec::new(), BTreeMap::<_, u64>::new());
        functions.update(&mut sites);
        let mut ran = BTreeSet::new();
        for (site, count) in sites.iter().zip(self.instructions).filter(|it| it.1 > 0) {
            *by_label.entry(site.label).or_default() += count;
            ran.insert(site.object);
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

        let path = |object: u32| {
            plain_name(machine.objects[object as usize].path.as_os_str().as_encoded_bytes())
        };
        let is_doubtful =
            |&object: &u32| machine.objects[object as usize].is_doubtful(&machine.search);
        report.unverified = ran.into_iter().filter(is_doubtful).map(path).collect();
        let missing = |(number, bytes): (Option<u32>, u64)| {
            let object = number.map(|it| &machine.objects[it as usize]);
            let reason = match object.map(|it| it.found(&machine.search)) {
                Some(Err(reason)) => reason,
                Some(Ok(_)) => "the file is shorter than its mapping",
                None => "no mapping is recorded",
            };
            let build_id = object.and_then(|it| it.build_id).map(|id| id.to_string());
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

        // The loss of what followed explains a stream that ends so.
        let cut =
            self.cut_streams.first().filter(|_| input.problems.is_empty() && input.loss.is_empty());
        let cut = cut.map(|stream| format!("stream {stream} ends inside a packet"));
        let problems: Vec<_> = input.problems.iter().cloned().chain(cut).chain(problems).collect();
        report.partial = (!problems.is_empty()).then(|| problems.join("; "));
        report
    }
}

//! The figures of a report, as JSON and as text. `docs/reference/report.md` explains them.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

use super::crashes::Crash;
use crate::source::{NoLines, shorten};

/// How many functions and undecodable spans the text lists.
const MAX_LISTED: usize = 15;
const MAX_LISTED_TASKS: usize = 6;
const MAX_LISTED_CRASHES: usize = 5;

/// What a trace holds.
#[derive(Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The size of its streams.
    pub trace_bytes: u64,
    /// The further bytes that only repeat them, where snapshots or samples overlap.
    pub repeated_bytes: u64,
    /// How much of them comes before a stream's first PSB, where no decoder can begin.
    pub skipped_bytes: u64,
    /// The number of each kind of packet, from each stream's first PSB on.
    pub packets: BTreeMap<&'static str, u64>,
    /// The number of instructions that were decoded, and that the filter selects.
    pub instructions: u64,
    /// The number of the others.
    pub filtered_instructions: u64,
    /// The times at which the trace begins and ends, in seconds.
    pub time: Option<[f64; 2]>,
    /// The processes with the most instructions under each of their names, up to a hundred.
    pub tasks: Vec<Task>,
    /// Up to a hundred, faults first.
    pub crashes: Vec<Crash>,
    /// The files for which source lines were looked for in vain.
    pub no_lines: Vec<NoLines>,
    /// The binary that the profiles for BOLT and LLVM are of.
    pub profiled: Option<String>,
    /// The functions with the most instructions, up to a hundred.
    pub functions: Vec<Function>,
    /// The number of spans that could not be decoded.
    pub decode_errors: u64,
    /// Their size.
    pub undecodable_bytes: u64,
    /// The first thousand of them.
    pub undecodable: Vec<Undecodable>,
    /// The files whose code is unavailable, up to a thousand.
    pub missing: Vec<Missing>,
    /// The files that match their trace, but may have changed and have no build-id to check.
    pub unverified: Vec<String>,
    /// The recorder's warnings about the guest's kernel.
    pub unknown: Vec<String>,
    /// The gaps, by every cause.
    pub loss: BTreeMap<&'static str, Loss>,
    /// The number of samples.
    pub samples: u64,
    /// The number of samples that were lost.
    pub lost_samples: u64,
    /// How many of its own records perf lost.
    pub lost_records: u64,
    /// Why the report is not of the whole file, if it is not.
    pub partial: Option<String>,
}

/// A function, or the nameless code of a file.
#[derive(Debug, Serialize)]
pub struct Function {
    /// Its name, or its file's in brackets.
    pub name: String,
    /// The name of its file.
    pub file: String,
    /// How many instructions ran in it, without its callees.
    pub instructions: u64,
    /// The source file in which it begins.
    pub source: Option<String>,
    /// The line there.
    pub line: Option<u32>,
}

/// A process under one name.
#[derive(Debug, Serialize)]
pub struct Task {
    /// That name.
    pub comm: String,
    /// Its number.
    pub pid: u32,
    /// How many of its instructions the filter selects.
    pub instructions: u64,
}

/// A span of trace that could not be decoded.
#[derive(Debug, Serialize)]
pub struct Undecodable {
    /// The kind of decode error.
    pub reason: &'static str,
    /// The number of its stream.
    pub stream: usize,
    /// Its offset in the stream.
    pub offset: u64,
    /// Its size.
    pub bytes: u64,
    /// The instruction pointer, in hexadecimal.
    pub address: Option<String>,
}

/// Code that ran, but is unavailable.
#[derive(Debug, Serialize)]
pub struct Missing {
    /// Its path in the recording, unless nothing is known to have been mapped.
    pub file: Option<String>,
    /// Its build-id, in hexadecimal.
    pub build_id: Option<String>,
    /// Why it is unavailable.
    pub reason: &'static str,
    /// How much of the undecodable trace is in it.
    pub bytes: u64,
}

/// The gaps with one cause.
#[derive(Debug, Default, Serialize)]
pub struct Loss {
    /// Their number.
    pub gaps: u64,
    /// The size of those whose size is known.
    pub bytes: Option<u64>,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(problem) = &self.partial {
            writeln!(f, "This report is partial: {problem}.\n")?;
        }
        self.crashes.iter().take(MAX_LISTED_CRASHES).try_for_each(|it| writeln!(f, "{it}"))?;
        if self.crashes.len() > MAX_LISTED_CRASHES {
            writeln!(f, "There are more crashes, which --json, --pid or --comm shows.\n")?;
        }
        let mut packets: Vec<_> = self.packets.iter().collect();
        packets.sort_by_key(|packet| std::cmp::Reverse(packet.1));
        let packets: Vec<_> =
            packets.iter().map(|(name, count)| format!("{name} {count}")).collect();
        match self.trace_bytes {
            0 => writeln!(f, "trace         0 bytes: it holds no Intel PT trace")?,
            bytes => writeln!(f, "trace         {bytes} bytes")?,
        }
        if self.repeated_bytes > 0 {
            writeln!(f, "repeated      {} more bytes, which count once", self.repeated_bytes)?;
        }
        if self.skipped_bytes > 0 {
            writeln!(f, "skipped       {} bytes, which no PSB comes before", self.skipped_bytes)?;
        }
        for (label, line) in
            std::iter::chain(["packets"], std::iter::repeat("")).zip(packets.chunks(5))
        {
            writeln!(f, "{label:14}{}", line.join(", "))?;
        }
        self.time
            .iter()
            .try_for_each(|[start, end]| writeln!(f, "time          {start:.6} to {end:.6} s"))?;
        writeln!(f, "instructions  {}", self.instructions)?;
        if self.filtered_instructions > 0 {
            writeln!(
                f,
                "left out      {} more, of ptvmm's init or by a filter",
                self.filtered_instructions
            )?;
        }
        let share = |count: u64| 100.0 * count as f64 / self.instructions as f64;
        let task = |it: &Task| format!("{} {} ({:.0}%)", it.comm, it.pid, share(it.instructions));
        let tasks: Vec<_> = self.tasks.iter().take(MAX_LISTED_TASKS).map(task).collect();
        if !tasks.is_empty() {
            writeln!(f, "tasks         {}", tasks.join(", "))?;
        }
        if self.samples > 0 || self.lost_samples > 0 {
            writeln!(f, "samples       {}, and {} lost", self.samples, self.lost_samples)?;
        }
        let describe = |(cause, loss): (&&str, &Loss)| {
            let size = loss.bytes.map(|bytes| format!(" ({bytes} bytes)")).unwrap_or_default();
            format!("{cause} {}{size}", loss.gaps)
        };
        let gaps: Vec<_> = self.loss.iter().filter(|it| it.1.gaps > 0).map(describe).collect();
        writeln!(
            f,
            "gaps          {}",
            if gaps.is_empty() { "none".into() } else { gaps.join(", ") }
        )?;
        if self.lost_records > 0 {
            writeln!(f, "lost records  {}", self.lost_records)?;
        }
        match self.decode_errors {
            0 => writeln!(f, "undecodable   none")?,
            spans => {
                writeln!(f, "undecodable   {} bytes in {spans} spans", self.undecodable_bytes)?
            }
        }
        for Undecodable { reason, stream, offset, address, .. } in
            self.undecodable.iter().take(MAX_LISTED)
        {
            let address = address.as_ref().map(|it| format!(" at {it}")).unwrap_or_default();
            writeln!(f, "              stream {stream}, byte {offset}: {reason}{address}")?;
        }
        for Missing { file, reason, bytes, .. } in self.missing.iter().take(MAX_LISTED) {
            let file = file.as_ref().map(|it| format!(" in {it}")).unwrap_or_default();
            writeln!(f, "missing code  {bytes} bytes of trace{file}: {reason}")?;
        }
        for file in self.unverified.iter().take(MAX_LISTED) {
            writeln!(f, "unverified    {file} fits its trace, but may have changed since it ran")?;
        }
        self.unknown.iter().try_for_each(|warning| writeln!(f, "unknown       {warning}"))?;
        for group in self.no_lines.chunk_by(|a, b| a.reason == b.reason).take(MAX_LISTED) {
            let files: Vec<_> = group.iter().take(MAX_LISTED_TASKS).map(|it| &*it.file).collect();
            let more = if group.len() > files.len() { " and others" } else { "" };
            writeln!(f, "no lines      {}{more}: {}", files.join(", "), group[0].reason)?;
        }
        self.profiled.iter().try_for_each(|it| writeln!(f, "profile       of {it}"))?;
        for (index, Function { name, file, instructions, source, line }) in
            self.functions.iter().take(MAX_LISTED).enumerate()
        {
            let gap = if index == 0 { "\n" } else { "" };
            write!(f, "{gap}{:6.2}% {instructions:>14}  {name} ({file})", share(*instructions))?;
            source
                .iter()
                .zip(line)
                .try_for_each(|(source, line)| write!(f, " at {}:{line}", shorten(source)))?;
            writeln!(f)?;
        }
        Ok(())
    }
}

//! The figures of a report, as JSON and as text. `docs/reference/report.md` explains them.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

/// How many functions and undecodable spans the text lists.
const MAX_LISTED: usize = 15;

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
    /// The number of instructions that were decoded.
    pub instructions: u64,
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
        writeln!(f, "instructions  {}", self.instructions)?;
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
        for (index, Function { name, file, instructions }) in
            self.functions.iter().take(MAX_LISTED).enumerate()
        {
            let share = 100.0 * *instructions as f64 / self.instructions as f64;
            writeln!(
                f,
                "{}{share:6.2}% {instructions:>14}  {name} ({file})",
                if index == 0 { "\n" } else { "" }
            )?;
        }
        Ok(())
    }
}

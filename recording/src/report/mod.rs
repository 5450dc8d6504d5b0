//! Decodes a recording, any other perf.data with Intel PT, or bare packets, and says what it holds.

mod calls;
mod input;
mod objects;
mod summary;
mod worker;
mod world;

use std::fs::File;
use std::io::{self, Write};
use std::num::NonZero;
use std::path::Path;
use std::sync::mpsc;

use pt::decode::Fault;
use pt::ledger::Cause;

use self::calls::{Calls, Timeline};
use self::input::Input;
pub use self::summary::{Function, Loss, Report, Undecodable};
use self::worker::{Detail, Findings, Functions, Worker};
use crate::Error;

/// How much trace a thread takes at a time. Less where every step or address of it is kept.
const PART: u64 = 512 << 10;
const DETAILED_PART: u64 = 32 << 10;

const LISTED_FUNCTIONS: usize = 100;
const LISTED_SPANS: usize = 1000;

/// What to make besides the [`Report`].
#[derive(Default)]
pub struct Options<'a> {
    /// An SVG of the instructions in each call stack.
    pub flame_graph: Option<&'a Path>,
    /// A timeline of the calls, for Perfetto.
    pub timeline: Option<&'a Path>,
    /// Takes the address of every instruction, stream by stream.
    pub listing: Option<&'a mut dyn Write>,
    /// How many threads decode, if not one for each core.
    pub threads: Option<NonZero<usize>>,
    /// Hears how many bytes are done, and of how many.
    pub progress: Option<&'a dyn Fn(u64, u64)>,
}

/// Reports on the file or directory at `path`, or on the standard input for `-`.
pub fn report(path: &Path, mut options: Options<'_>) -> Result<Report, Error> {
    let (input, functions) = (Input::open(path)?, Functions::default());
    let create = |path: &Path| File::create(path).map_err(Error::file("create", path));
    let failed_timeline = || Error::file("write", options.timeline.unwrap_or(path));
    let timeline = options
        .timeline
        .map(|path| Timeline::new(create(path)?).map_err(failed_timeline()))
        .transpose()?;
    let flame_graph = options.flame_graph.map(|path| Ok((path, create(path)?))).transpose()?;
    let detail = Detail {
        steps: timeline.is_some() || flame_graph.is_some(),
        listing: options.listing.is_some(),
    };
    let mut calls = Calls::new(&input.world, &functions, timeline);

    let mut report =
        Report { trace_bytes: input.streams.iter().map(|it| it.len()).sum(), ..Report::default() };
    let (mut counts, mut done, total) = (Vec::new(), 0, report.trace_bytes);
    decode(path, &input, &functions, detail, options.threads, |part, findings| {
        let stream = &input.streams[part.stream];
        calls.follow(stream.origin.cpu.unwrap_or(0), &findings.steps).map_err(failed_timeline())?;
        if part.start + part.len == stream.len() {
            calls.end_stream().map_err(failed_timeline())?;
        }
        let listed = options.listing.iter_mut().try_for_each(|it| it.write_all(&findings.listing));
        listed.map_err(Error::file("list the instructions of", path))?;
        report.add(part.stream, findings, &mut counts);
        done += part.len;
        options.progress.inspect(|progress| progress(done, total));
        Ok(())
    })?;
    if report.packets.is_empty() && !input.format.has_trace && input.samples == 0 {
        let problem = "is neither a perf.data nor Intel PT packets: it has no PSB";
        return Err(Error::Unreadable { path: path.into(), problem });
    }
    report.complete(&input, &functions, counts);

    if !calls.timeline.take().map_or(Ok(true), Timeline::finish).map_err(failed_timeline())? {
        report.partial.get_or_insert("the timeline has only the first two million calls");
    }
    if let Some((target, file)) = flame_graph {
        let title = crate::plain_name(path.file_name().unwrap_or_default().as_encoded_bytes());
        calls.write_flame_graph(file, &title).map_err(Error::file("draw", target))?;
    }
    Ok(report)
}

/// The call stack at the end of the stream of `cpu`, innermost last.
pub(crate) fn last_functions(path: &Path, cpu: u8) -> Result<Vec<String>, Error> {
    let (mut input, functions) = (Input::open(path)?, Functions::default());
    input.streams.retain(|stream| stream.origin.cpu == Some(cpu.into()));
    let mut calls = Calls::new(&input.world, &functions, None);
    decode(
        path,
        &input,
        &functions,
        Detail { steps: true, listing: false },
        None,
        |_, findings| calls.follow(cpu.into(), &findings.steps).map_err(Error::file("read", path)),
    )?;
    Ok(calls.last_stack())
}

#[derive(Clone, Copy)]
struct Part {
    stream: usize,
    start: u64,
    len: u64,
}

/// Decodes every part, and gives `take` their findings in order. Threads take turns at the parts,
/// and none gets more than two ahead.
fn decode(
    path: &Path,
    input: &Input,
    functions: &Functions,
    detail: Detail,
    threads: Option<NonZero<usize>>,
    mut take: impl FnMut(Part, Findings) -> Result<(), Error>,
) -> Result<(), Error> {
    let size = if detail.steps || detail.listing { DETAILED_PART } else { PART };
    let parts = input.streams.iter().enumerate().flat_map(|(stream, it)| {
        (0..it.len()).step_by(size as usize).map(move |start| Part {
            stream,
            start,
            len: size.min(it.len() - start),
        })
    });
    let threads =
        threads.or_else(|| std::thread::available_parallelism().ok()).map_or(1, NonZero::get);
    let threads = threads.min(parts.clone().take(threads).count());
    std::thread::scope(|scope| {
        let start = |turn| {
            let ((sender, receiver), parts) =
                (mpsc::sync_channel::<io::Result<_>>(1), parts.clone());
            scope.spawn(move || {
                let mut worker = Worker::new(input, functions, detail);
                let mut own = parts.skip(turn).step_by(threads);
                own.try_for_each(|it| {
                    sender.send(worker.decode(&input.streams[it.stream], it.start, it.len)).ok()
                })
            });
            receiver
        };
        let receivers: Vec<_> = (0..threads).map(start).collect();
        parts.clone().zip(receivers.iter().cycle()).try_for_each(|(part, receiver)| {
            let findings = receiver.recv().unwrap_or_else(|gone| Err(io::Error::other(gone)));
            take(part, findings.map_err(Error::file("read", path))?)
        })
    })
}

impl Report {
    fn add(&mut self, stream: usize, findings: Findings, counts: &mut Vec<u64>) {
        findings
            .packets
            .into_iter()
            .for_each(|(name, count)| *self.packets.entry(name).or_default() += count);
        counts.resize(counts.len().max(findings.instructions.len()), 0);
        counts.iter_mut().zip(findings.instructions).for_each(|(sum, count)| *sum += count);
        for span in findings.spans {
            self.decode_errors += 1;
            self.undecodable_bytes += span.bytes;
            let reason = match span.fault {
                Fault::NoCode => "the code is not at hand",
                Fault::BadInstruction => "the code holds no instruction",
                Fault::Mismatch => "the packets do not fit the code",
                Fault::BadPacket => "the bytes are no packet",
            };
            if self.undecodable.len() < LISTED_SPANS {
                let address = span.address.map(|it| format!("{it:#x}"));
                self.undecodable.push(Undecodable {
                    reason,
                    stream,
                    offset: span.offset,
                    bytes: span.bytes,
                    address,
                });
            }
        }
    }

    fn complete(&mut self, input: &Input, functions: &Functions, counts: Vec<u64>) {
        self.instructions = counts.iter().sum();
        let function = |(number, instructions)| {
            let (name, file) = functions.names(number);
            Function { name, file, instructions }
        };
        self.functions = (0..).zip(counts).filter(|it| it.1 > 0).map(function).collect();
        self.functions.sort_by(|a, b| (b.instructions, &a.name).cmp(&(a.instructions, &b.name)));
        self.functions.truncate(LISTED_FUNCTIONS);

        let overflows =
            self.packets.get("ovf").unwrap_or(&0).saturating_sub(input.explained_overflows);
        let loss = |cause: Cause| {
            let total = input.loss.get(&cause).copied().unwrap_or_default();
            let unexplained = if cause == Cause::HardwareOverflow { overflows } else { 0 };
            (cause.name(), Loss { gaps: total.gaps + unexplained, bytes: total.bytes })
        };
        self.loss = Cause::ALL.map(loss).into();
        (self.samples, self.lost_samples, self.lost_records) =
            (input.samples, input.lost_samples, input.lost_records);
        self.partial = input.problem;
    }
}

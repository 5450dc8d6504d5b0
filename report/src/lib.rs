//! Decodes a recording, any other perf.data with Intel PT, or raw packets, and reports what ran.
//!
//! [`report`] passes the trace through the modules in this order:
//!
//! - `input`: parses the file into streams of packets, and sideband records.
//! - `machine`: rebuilds from the sideband which task and which code was where, at any time.
//! - `decode`: cuts the streams into chunks, and decodes those on several threads.
//! - `call_stack`: replays the decoded branches in time order, to get each thread's stack.
//! - `output`: the summary, the flame graph and the timeline.

#![forbid(unsafe_code)]

mod call_stack;
mod decode;
mod error;
mod input;
mod machine;
mod output;

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::num::NonZero;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use pt::decode::DecodeError;

use self::call_stack::CallTracker;
use self::decode::ParallelDecoder;
use self::decode::collector::Detail;
use self::decode::functions::Functions;
pub use self::error::Error;
use self::input::Input;
pub use self::input::directory;
pub use self::output::summary::{Function, Loss, Missing, Report, Undecodable};
use self::output::timeline::Timeline;
use self::output::totals::Totals;

/// What to produce besides the [`Report`].
#[derive(Default)]
pub struct Options<'a> {
    /// An SVG of the instructions in each call stack.
    pub flame_graph: Option<&'a Path>,
    /// A timeline of the calls, for Perfetto.
    pub timeline: Option<&'a Path>,
    /// Receives the address of every instruction, stream by stream.
    pub listing: Option<&'a mut dyn Write>,
    /// How many threads decode, if not one for each core.
    pub threads: Option<NonZero<usize>>,
    /// Called with the bytes decoded so far, and the total.
    pub progress: Option<&'a dyn Fn(u64, u64)>,
}

/// Reports on the file or directory at `path`, or on the standard input for `-`.
pub fn report(path: &Path, options: Options<'_>) -> Result<Report, Error> {
    let Options { flame_graph, timeline: timeline_path, mut listing, threads, progress } = options;
    let (mut input, functions) = (Input::open(path)?, &Functions::default());
    flame_graph
        .iter()
        .chain(&timeline_path)
        .try_for_each(|it| check_not_traced_file(it, &input))?;
    reject_changed_files(path, &mut input, threads)?;
    flame_graph.map_or(Ok(()), check_writable)?;
    let create = |path: &Path| File::create(path).map_err(Error::file("create", path));
    let failed_timeline = || Error::file("write", timeline_path.unwrap_or(path));
    let timeline = timeline_path
        .map(|it| Timeline::new(create(it)?).map_err(failed_timeline()))
        .transpose()?;
    // One pass for each kind of detail, since steps and the listing need the chunks in different
    // orders.
    let details = [
        (timeline.is_some() || flame_graph.is_some()).then_some(Detail::Steps),
        listing.is_some().then_some(Detail::Listing),
    ];
    let mut details: Vec<_> = details.into_iter().flatten().collect();
    details.resize(details.len().max(1), Detail::None);

    let (mut calls, mut totals) =
        (CallTracker::new(&input, functions, timeline), Totals::default());
    let decoder = ParallelDecoder { path, input: &input, functions, threads };
    let mut done = 0;
    let total = details.len() as u64 * input.streams.iter().map(|it| it.len()).sum::<u64>();
    for detail in details {
        totals = Totals::default();
        decoder.run(detail, |chunk, mut result| {
            let steps = std::mem::take(&mut result.steps);
            calls.add(chunk.stream, chunk.start_time, steps).map_err(failed_timeline())?;
            let listed = listing.iter_mut().try_for_each(|it| it.write_all(&result.listing));
            listed.map_err(Error::file("list the instructions of", path))?;
            totals.add(chunk.stream, result);
            done += chunk.len;
            progress.inspect(|progress| progress(done, total));
            Ok(())
        })?;
    }
    calls.finish().map_err(failed_timeline())?;
    let timeline_warning =
        calls.timeline.map_or(Ok(None), Timeline::finish).map_err(failed_timeline())?;
    let warnings = timeline_warning.into_iter().chain(calls.flame_graph.warning());
    let report = totals.complete(&input, functions, warnings.collect());
    if report.packets.is_empty() && !input.trace_info.has_trace && input.samples == 0 {
        let problem = "is neither a perf.data nor Intel PT packets: it has no PSB";
        return Err(Error::Unreadable { path: path.into(), problem });
    }
    if let Some(target) = flame_graph {
        let title = introspect::bytes::sanitize_name(
            path.file_name().unwrap_or_default().as_encoded_bytes(),
        );
        let svg = calls.flame_graph.draw(&title, functions);
        svg.and_then(|svg| fs::write(target, svg)).map_err(Error::file("draw", target))?;
    }
    Ok(report)
}

/// Fails early if `path` cannot be written, but keeps its contents until the new ones are ready.
fn check_writable(path: &Path) -> Result<(), Error> {
    if path.is_file() || !path.exists() {
        File::options()
            .create(true)
            .append(true)
            .open(path)
            .map_err(Error::file("create", path))?;
    }
    Ok(())
}

/// Refuses an output path that would overwrite a file that the trace is decoded with.
fn check_not_traced_file(output: &Path, Input { machine, .. }: &Input) -> Result<(), Error> {
    let file_id =
        |path: &Path| path.metadata().ok().filter(|it| it.is_file()).map(|it| (it.dev(), it.ino()));
    let mut files = machine.dsos.iter().flat_map(|dso| dso.files(&machine.finder));
    if file_id(output).is_some_and(|output_id| files.any(|file| file_id(file) == Some(output_id))) {
        let problem =
            "is a file that the traced programs had mapped; choose another name for the output";
        return Err(Error::Unreadable { path: output.into(), problem });
    }
    Ok(())
}

/// A file that may have changed, and has no build-id to check, is used only if all of its trace
/// decodes without errors.
fn reject_changed_files(
    path: &Path,
    input: &mut Input,
    threads: Option<NonZero<usize>>,
) -> Result<(), Error> {
    let machine = &input.machine;
    let is_unverified = |&dso: &u32| machine.dsos[dso as usize].is_unverified(&machine.finder);
    let unverified: BTreeSet<_> = (0..machine.dsos.len() as u32).filter(is_unverified).collect();
    let mut changed = BTreeSet::new();
    if !unverified.is_empty() {
        let decoder = ParallelDecoder { path, input, functions: &Functions::default(), threads };
        decoder.run(Detail::None, |_, result| {
            let mismatches = result.spans.iter().filter(|it| {
                matches!(
                    it.fault,
                    DecodeError::Mismatch | DecodeError::BadInstruction | DecodeError::NoCode
                )
            });
            changed.extend(mismatches.filter_map(|it| it.dso).filter(|it| unverified.contains(it)));
            Ok(())
        })?;
    }
    changed.into_iter().for_each(|dso| input.machine.dsos[dso as usize].reject());
    Ok(())
}

/// The call stack at the end of the stream of `cpu`, innermost last.
pub fn last_functions(path: &Path, cpu: u8) -> Result<Vec<String>, Error> {
    let (mut input, functions) = (Input::open(path)?, &Functions::default());
    input.streams.retain(|stream| stream.origin.cpu == Some(cpu.into()));
    let mut calls = CallTracker::new(&input, functions, None);
    let decoder = ParallelDecoder { path, input: &input, functions, threads: None };
    decoder.run(Detail::Steps, |chunk, result| {
        calls.add(chunk.stream, chunk.start_time, result.steps).map_err(Error::file("read", path))
    })?;
    calls.finish().map_err(Error::file("read", path))
}

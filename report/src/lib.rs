//! Decodes a recording, any other perf.data with Intel PT, or bare packets, and says what it holds.

#![forbid(unsafe_code)]

mod calls;
mod error;
mod flame_graph;
mod functions;
mod input;
mod kernel;
mod machine;
mod objects;
mod parts;
mod perf_data;
mod search;
mod space;
mod stack;
mod stream;
mod summary;
mod suspended;
mod symbols;
mod tasks;
mod timeline;
mod totals;
mod worker;

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::num::NonZero;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use pt::decode::Fault;

use self::calls::Calls;
pub use self::error::Error;
use self::functions::Functions;
use self::input::Input;
pub use self::input::directory;
use self::parts::Decoding;
pub use self::summary::{Function, Loss, Missing, Report, Undecodable};
use self::timeline::Timeline;
use self::totals::Totals;
use self::worker::Detail;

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
pub fn report(path: &Path, options: Options<'_>) -> Result<Report, Error> {
    let Options { flame_graph, timeline: timeline_path, mut listing, threads, progress } = options;
    let (mut input, functions) = (Input::open(path)?, &Functions::default());
    flame_graph.iter().chain(&timeline_path).try_for_each(|it| refuse_code(it, &input))?;
    reject_changed_files(path, &mut input, threads)?;
    // An earlier picture stays until the new one is whole.
    if let Some(target) = flame_graph.filter(|it| it.is_file() || !it.exists()) {
        File::options()
            .create(true)
            .append(true)
            .open(target)
            .map_err(Error::file("create", target))?;
    }
    let create = |path: &Path| File::create(path).map_err(Error::file("create", path));
    let failed_timeline = || Error::file("write", timeline_path.unwrap_or(path));
    let timeline = timeline_path
        .map(|it| Timeline::new(create(it)?).map_err(failed_timeline()))
        .transpose()?;
    let details = [
        (timeline.is_some() || flame_graph.is_some()).then_some(Detail::Steps),
        listing.is_some().then_some(Detail::Listing),
    ];
    let mut details: Vec<_> = details.into_iter().flatten().collect();
    details.resize(details.len().max(1), Detail::None);

    let (mut calls, mut totals) = (Calls::new(&input, functions, timeline), Totals::default());
    let mut done = 0;
    let total = details.len() as u64 * input.streams.iter().map(|it| it.len()).sum::<u64>();
    for detail in details {
        totals = Totals::default();
        Decoding { path, input: &input, functions, threads }.run(
            detail,
            |part, mut findings| {
                let steps = std::mem::take(&mut findings.steps);
                calls.add(part.stream, part.began, steps).map_err(failed_timeline())?;
                let listed = listing.iter_mut().try_for_each(|it| it.write_all(&findings.listing));
                listed.map_err(Error::file("list the instructions of", path))?;
                totals.add(part.stream, findings);
                done += part.len;
                progress.inspect(|progress| progress(done, total));
                Ok(())
            },
        )?;
    }
    calls.finish().map_err(failed_timeline())?;
    let lack = calls.timeline.map_or(Ok(None), Timeline::finish).map_err(failed_timeline())?;
    let cut = Some(calls.flame_graph.cut).filter(|&it| it > 0).map(|count| {
        format!("{count} instructions are drawn as their callers', in stacks too deep or too many")
    });
    let report = totals.complete(&input, functions, lack.into_iter().chain(cut).collect());
    if report.packets.is_empty() && !input.format.has_trace && input.samples == 0 {
        let problem = "is neither a perf.data nor Intel PT packets: it has no PSB";
        return Err(Error::Unreadable { path: path.into(), problem });
    }
    if let Some(target) = flame_graph {
        let title =
            introspect::bytes::plain_name(path.file_name().unwrap_or_default().as_encoded_bytes());
        let picture = calls.flame_graph.draw(&title, functions);
        picture.and_then(|svg| fs::write(target, svg)).map_err(Error::file("draw", target))?;
    }
    Ok(report)
}

/// The files of code are inputs too.
fn refuse_code(output: &Path, Input { machine, .. }: &Input) -> Result<(), Error> {
    let identity =
        |path: &Path| path.metadata().ok().filter(|it| it.is_file()).map(|it| (it.dev(), it.ino()));
    let mut files = machine.objects.iter().flat_map(|object| object.files(&machine.search));
    if identity(output).is_some_and(|own| files.any(|file| identity(file) == Some(own))) {
        let problem =
            "is a file that the traced programs had mapped; choose another name for the output";
        return Err(Error::Unreadable { path: output.into(), problem });
    }
    Ok(())
}

/// A file that may have changed, with no build-id to tell, is used only if all its trace fits it.
fn reject_changed_files(
    path: &Path,
    input: &mut Input,
    threads: Option<NonZero<usize>>,
) -> Result<(), Error> {
    let machine = &input.machine;
    let is_doubtful = |&object: &u32| machine.objects[object as usize].is_doubtful(&machine.search);
    let doubtful: BTreeSet<_> = (0..machine.objects.len() as u32).filter(is_doubtful).collect();
    let mut changed = BTreeSet::new();
    if !doubtful.is_empty() {
        let trial = Decoding { path, input, functions: &Functions::default(), threads };
        trial.run(Detail::None, |_, findings| {
            let misfits = findings.spans.iter().filter(|it| {
                matches!(it.fault, Fault::Mismatch | Fault::BadInstruction | Fault::NoCode)
            });
            changed.extend(misfits.filter_map(|it| it.object).filter(|it| doubtful.contains(it)));
            Ok(())
        })?;
    }
    changed.into_iter().for_each(|object| input.machine.objects[object as usize].reject());
    Ok(())
}

/// The call stack at the end of the stream of `cpu`, innermost last.
pub fn last_functions(path: &Path, cpu: u8) -> Result<Vec<String>, Error> {
    let (mut input, functions) = (Input::open(path)?, &Functions::default());
    input.streams.retain(|stream| stream.origin.cpu == Some(cpu.into()));
    let mut calls = Calls::new(&input, functions, None);
    Decoding { path, input: &input, functions, threads: None }.run(
        Detail::Steps,
        |part, findings| {
            calls.add(part.stream, part.began, findings.steps).map_err(Error::file("read", path))
        },
    )?;
    calls.finish().map_err(Error::file("read", path))
}

//! Finds the first branch at which two runs of a program part.
//!
//! One pass through each trace hashes the `paths` of its threads, in segments. If any differ, a
//! second pass collects the branches of those segments. So memory hardly grows with the traces.

mod paths;
mod result;

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use self::paths::{Branch, Path, PathId, Paths, SEGMENT_LEN};
pub use self::result::Diff;
use self::result::{Divergence, FunctionCounts};
use crate::decode::collector::{Detail, Steps};
use crate::decode::functions::Functions;
use crate::decode::image::NO_TIME;
use crate::output::totals::Totals;
use crate::progress::Progress;
use crate::source::Symbolizer;
use crate::trace::Trace;
use crate::{Error, InputOptions};

/// Of the paths that differ, so many are looked at for the earliest difference.
const MAX_CANDIDATES: usize = 32;
const LISTED_FUNCTIONS: usize = 100;

/// Two paths that should be equal, and their first segment that is not.
struct Candidate {
    ids: [Option<PathId>; 2],
    segment: u64,
    is_of_handlers: bool,
}

/// Compares two traces. `files` are the names of the files whose code counts; if there are none, all
/// user code does but the C library's.
pub fn diff(
    paths: [&std::path::Path; 2],
    options: &InputOptions<'_>,
    files: &[String],
) -> Result<Diff, Error> {
    let progress = Progress::new(options.progress);
    let traces = both(|run| Trace::open(paths[run], options, Functions::by_block(), &progress))?;
    let pass = |wanted: &dyn Fn(usize) -> HashMap<PathId, u64>| {
        traces.iter().for_each(|it| it.expect_passes(1));
        let detail = Detail { steps: Steps::Blocks, ..Detail::default() };
        both(|run| {
            traces[run].replay(
                detail,
                Paths::new(&traces[run], files, wanted(run)),
                paths[run],
                |_| {},
            )
        })
    };
    let [(a, a_totals), (b, b_totals)] = pass(&|_| HashMap::new())?;
    let (hashed, totals) = ([a, b], [a_totals, b_totals]);
    let branches = hashed.each_ref().map(|it| it.paths.values().map(|it| it.len).sum());

    let (candidates, mut divergence, mut functions) = (candidates(&hashed), None, Vec::new());
    if !candidates.is_empty() {
        let collected = pass(&|run| {
            candidates.iter().filter_map(|it| Some((it.ids[run]?, it.segment))).collect()
        })?;
        divergence = first_divergence(&traces, &candidates, [&collected[0].0, &collected[1].0]);
    }
    if divergence.is_some() {
        functions = differing_functions(&traces, &hashed, &totals);
    }

    let mut warnings = Vec::new();
    for (trace, totals) in traces.iter().zip(totals) {
        if let Some(problem) = totals.incompleteness(&trace.input) {
            if divergence.is_none() {
                return Err(Error::Incomplete { path: trace.path.into(), problem });
            }
            warnings.push(format!(
                "{:?} is incomplete, which may be why the runs differ: {problem}",
                trace.path
            ));
        }
    }
    // Only now, since loss is the likelier cause.
    if branches == [0, 0] {
        let problem = "has no branch to compare, and nor has the other; check the filters, and that user code was traced";
        return Err(Error::Unreadable { path: paths[0].into(), problem });
    }
    Ok(Diff { branches, divergence, functions, warnings })
}

fn both<T>(mut make: impl FnMut(usize) -> Result<T, Error>) -> Result<[T; 2], Error> {
    Ok([make(0)?, make(1)?])
}

/// Pairs the threads of each program in the order of their tids, which is that of their creation.
fn candidates(hashed: &[Paths<'_>; 2]) -> Vec<Candidate> {
    let mut pairs = BTreeMap::<_, [Option<(PathId, &Path)>; 2]>::new();
    // Two copies of one program may have different names.
    let programs = hashed
        .each_ref()
        .map(|it| HashSet::<_>::from_iter(it.paths.values().map(|it| &it.program)));
    let is_shared = |name: &String| programs.iter().all(|it| it.contains(name));
    for (run, paths) in hashed.iter().enumerate() {
        let (mut counts, mut threads) = (HashMap::<_, usize>::new(), HashMap::new());
        for (&id, path) in BTreeMap::from_iter(&paths.paths) {
            let thread = *threads.entry(id.main()).or_insert_with(|| {
                let program = Some(&path.program).filter(|it| is_shared(it));
                (program, *counts.entry(program).and_modify(|it| *it += 1).or_default())
            });
            pairs.entry((thread, id.handlers)).or_default()[run] = Some((id, path));
        }
    }
    let differing = pairs.into_iter().filter_map(|((_, handlers), pair)| {
        let [a, b] = pair.map(|it| it.map_or(&[][..], |it| &it.1.segments));
        let hash =
            |segments: &[paths::Segment], index: usize| segments.get(index).map(|it| it.hash);
        let segment = (0..a.len().max(b.len())).find(|&it| hash(a, it) != hash(b, it))?;
        let time = a.get(segment).or(a.last()).map_or(u64::MAX, |it| it.start_time);
        let (ids, is_of_handlers) = (pair.map(|it| Some(it?.0)), handlers > 0);
        Some((time, Candidate { ids, segment: segment as u64, is_of_handlers }))
    });
    let mut differing: Vec<_> = differing.collect();
    differing.sort_by_key(|it| (it.1.is_of_handlers, it.0));
    differing.into_iter().take(MAX_CANDIDATES).map(|it| it.1).collect()
}

/// The earliest in the first run. A thread that only one run has is the result of some branch, so it
/// comes last.
fn first_divergence(
    traces: &[Trace<'_>; 2],
    candidates: &[Candidate],
    collected: [&Paths<'_>; 2],
) -> Option<Divergence> {
    let parting = |candidate: &Candidate| {
        let branches = [0, 1].map(|run| {
            candidate.ids[run]
                .and_then(|id| collected[run].paths.get(&id))
                .map_or(&[][..], |it| &it.branches[..])
        });
        let same =
            branches[0].iter().zip(branches[1]).take_while(|(a, b)| a.hash == b.hash).count();
        let last = branches.map(|it| it[..same].last());
        let skipped = (candidate.segment * SEGMENT_LEN).saturating_sub(1);
        let next = branches.map(|it| it.get(same));
        // How many signals come, as from a timer, is no choice of the program's.
        let is_by_chance = candidate.is_of_handlers && next.iter().any(Option::is_none);
        (!is_by_chance).then_some((last, next, skipped + same as u64))
    };
    let (last, next, common_branches) =
        candidates.iter().filter_map(parting).min_by_key(|(last, next, _)| {
            (last[0].is_none(), last[0].or(next[0]).map_or(u64::MAX, |it| it.time))
        })?;
    let mut symbolizers = traces.each_ref().map(|it| Symbolizer::new(&it.input.machine));
    let at: [Option<&Branch>; 2] = [0, 1].map(|run| last[run].or(next[run]));
    let stack =
        last[0].map(|it| symbolizers[0].stack(&it.stack, it.pid, it.time, &traces[0].functions));
    Some(Divergence {
        comm: at[0].or(at[1])?.comm.clone(),
        pid: at.map(|it| Some(it?.pid)),
        time: at.map(|it| Some(it?.time).filter(|&it| it != NO_TIME).map(|it| it as f64 / 1e9)),
        common_branches,
        stack: stack.unwrap_or_default(),
        next: [0, 1]
            .map(|run| next[run].map(|it| symbolizers[run].next_line(it.pid, it.arrival, it.time))),
    })
}

fn differing_functions(
    traces: &[Trace<'_>; 2],
    hashed: &[Paths<'_>; 2],
    totals: &[Totals; 2],
) -> Vec<FunctionCounts> {
    let mut by_name = BTreeMap::<_, (_, [u64; 2])>::new();
    for run in [0, 1] {
        for (label, count) in totals[run].sum_by(&traces[run].functions, |site| site.label) {
            let (name, file) = traces[run].functions.names(label);
            if hashed[run].compares(label) {
                by_name.entry(name).or_insert((file, [0; 2])).1[run] += count;
            }
        }
    }
    let function = |(name, (file, instructions)): (Arc<str>, (Arc<str>, [u64; 2]))| {
        FunctionCounts { name: name.to_string(), file: file.to_string(), instructions }
    };
    let mut functions: Vec<_> = by_name
        .into_iter()
        .map(function)
        .filter(|it| it.instructions[0] != it.instructions[1])
        .collect();
    functions.sort_by_key(|it| Reverse(it.instructions[0].abs_diff(it.instructions[1])));
    functions.truncate(LISTED_FUNCTIONS);
    functions
}

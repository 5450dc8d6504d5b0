//! Reduces a trace to the paths of its threads: the branch instructions that each ran, in order.
//!
//! A branch is known by its function and its place there, so addresses do not matter. A path leaves
//! out what differs between two runs by itself: the kernel, and the C library's reactions to
//! alignment and to time.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash};
use std::io;

use introspect::is_kernel_address;
use pt::decode::BranchKind;
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::call_stack::history::{Position, positions};
use crate::call_stack::{Observer, Thread};
use crate::decode::collector::{Event, Step};
use crate::decode::functions::Site;
use crate::machine::dso::is_c_library;
use crate::machine::symbols::PLT;
use crate::trace::Trace;

/// A path is first compared by a hash for each so many branches.
pub const SEGMENT_LEN: u64 = 1 << 12;
const MAX_FRAMES: usize = 64;

/// Those of the C library's functions that show in a static program, and that branch on alignment or addresses.
const SYSTEM_FUNCTIONS: [&str; 13] = [
    "__mem",
    "__str",
    "__stp",
    "__wcs",
    "__wmem",
    "__rawmem",
    "_dl_",
    "_int_",
    "__tunable",
    "__libc_",
    "sysmalloc",
    "tcache",
    "_IO_",
];

/// Tells apart the paths of one trace. A thread starts a new one at an exec, and each depth of signal
/// handlers has its own, since a signal may come anywhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PathId {
    pub tid: u32,
    generation: u32,
    execs: u32,
    pub handlers: u32,
}

impl PathId {
    /// The path outside all signal handlers.
    pub fn main(self) -> Self {
        Self { handlers: 0, ..self }
    }
}

/// One branch of a path, with all that is needed to show it.
#[derive(Clone)]
pub struct Branch {
    pub hash: u64,
    pub time: u64,
    pub pid: u32,
    pub comm: String,
    /// The first is the branch itself.
    pub stack: Vec<Position>,
    /// Where the path came to, after the branch before.
    pub arrival: u64,
}

pub struct Segment {
    pub hash: u64,
    pub start_time: u64,
}

#[derive(Default)]
pub struct Path {
    /// The name of the file of its first branch.
    pub program: String,
    pub len: u64,
    pub segments: Vec<Segment>,
    /// The branches that were asked for.
    pub branches: Vec<Branch>,
    wanted: Option<u64>,
    arrival: Option<u64>,
}

pub struct Paths<'a> {
    trace: &'a Trace<'a>,
    /// The names of the files to compare, if not all but the C library's.
    files: &'a [String],
    sites: Vec<Site>,
    /// By the site: its function's hash plus its offset in that, if it is compared.
    keys: Vec<Option<u64>>,
    wanted: HashMap<PathId, u64>,
    pub paths: FxHashMap<PathId, Path>,
}

fn hash(value: impl Hash) -> u64 {
    FxBuildHasher.hash_one(value)
}

impl<'a> Paths<'a> {
    /// For each path in `wanted`, it keeps the branches of one segment, and the one before those.
    pub fn new(trace: &'a Trace<'a>, files: &'a [String], wanted: HashMap<PathId, u64>) -> Self {
        Self {
            trace,
            files,
            sites: Vec::new(),
            keys: Vec::new(),
            wanted,
            paths: FxHashMap::default(),
        }
    }

    /// Whether a function's branches are a part of the paths.
    pub fn compares(&self, label: u32) -> bool {
        let (name, file) = self.trace.functions.names(label);
        if !self.files.is_empty() {
            return self.files.iter().any(|it| **it == *file);
        }
        &*file != "kernel"
            && !is_c_library(&file)
            && !SYSTEM_FUNCTIONS.iter().any(|it| name.starts_with(it))
            // Whichever thread calls a function first has it bound.
            && !name.ends_with("@plt")
            && &*name != PLT
    }

    fn key(&self, site: &Site) -> Option<u64> {
        let functions = &self.trace.functions;
        let offset = site.offset.filter(|_| self.compares(site.label))?;
        // Code without a name is labelled by its file, whose name does not matter.
        let function = functions
            .start(site.label)
            .map(|it| hash(functions.names(site.label).0).wrapping_sub(it.1));
        Some(offset.wrapping_add(function.unwrap_or(0)))
    }
}

impl Observer for Paths<'_> {
    fn step(&mut self, thread: &Thread, step: &Step, _: usize) -> io::Result<()> {
        let Event::Block { ip, site, ending, next, .. } = step.event else { return Ok(()) };
        if is_kernel_address(ip)
            || !thread.is_selected
            || !self.trace.input.filter.selects_time(step.lookup_time)
        {
            return Ok(());
        }
        if site as usize >= self.keys.len() {
            self.trace.functions.sync_sites(&mut self.sites);
            let new: Vec<_> = self.sites[self.keys.len()..].iter().map(|it| self.key(it)).collect();
            self.keys.extend(new);
        }
        let Some(key) = self.keys[site as usize] else { return Ok(()) };
        let (state, handlers) = (thread.comm_state, thread.stack.entries());
        let id =
            PathId { tid: thread.tid, generation: state.generation, execs: state.execs, handlers };
        let path = self.paths.entry(id).or_insert_with(|| Path {
            program: self.trace.functions.names(self.sites[site as usize].label).1.to_string(),
            wanted: self.wanted.get(&id).copied(),
            ..Path::default()
        });
        path.arrival.get_or_insert(ip);
        // An interrupt cuts a block in two, and a system call is made again if one interrupts it.
        if matches!(ending, BranchKind::None | BranchKind::FarCall) {
            return Ok(());
        }
        let (branch, arrival) =
            (key.wrapping_add(next.wrapping_sub(ip)), path.arrival.take().unwrap_or(ip));
        if path.len.is_multiple_of(SEGMENT_LEN) {
            path.segments.push(Segment { hash: 0, start_time: step.lookup_time });
        }
        path.segments.last_mut().into_iter().for_each(|it| it.hash = hash((it.hash, branch)));
        if path
            .wanted
            .is_some_and(|it| path.len / SEGMENT_LEN == it || path.len + 1 == it * SEGMENT_LEN)
        {
            let stack = positions(thread.stack.frames(), Some(next.wrapping_sub(1)))
                .take(MAX_FRAMES)
                .collect();
            let (time, pid, comm) = (step.lookup_time, thread.pid, thread.name.to_string());
            path.branches.push(Branch { hash: branch, time, pid, comm, stack, arrival });
        }
        path.len += 1;
        Ok(())
    }

    fn end(&mut self, _: &Thread, _: u64) -> io::Result<()> {
        Ok(())
    }
}

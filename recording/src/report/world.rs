//! What a recording says of the traced machine at each time: its tasks, their mappings, its kernel.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use x86::PAGE_SIZE;

use super::objects::Object;
use crate::guest::is_kernel_address;
use crate::note::{PAGE, TAIL};
use crate::perf_data::read::{Origin, Record};
use crate::perf_data::{CODE, KALLSYMS, KCORE};
use crate::plain_name;

/// How many generations back a process's mappings are looked for.
const MAX_ANCESTORS: usize = 256;

/// Things in the order of their times.
struct Timeline<T>(Vec<(u64, T)>);

impl<T> Default for Timeline<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Timeline<T> {
    fn sort(&mut self) {
        self.0.sort_by_key(|entry| entry.0);
    }

    fn until(&self, time: u64) -> &[(u64, T)] {
        &self.0[..self.0.partition_point(|entry| entry.0 <= time)]
    }

    /// What holds at `time`; before the first, that one.
    fn near(&self, time: u64) -> Option<&T> {
        self.until(time).last().or(self.0.first()).map(|entry| &entry.1)
    }
}

#[derive(Clone, Copy)]
struct Mapping {
    address: u64,
    len: u64,
    object: u32,
    offset: u64,
}

#[derive(Default)]
struct Process {
    /// Our own recordings map each page by itself.
    pages: HashMap<u64, Timeline<Mapping>>,
    ranges: Timeline<Mapping>,
    changes: Timeline<()>,
    parents: Timeline<u32>,
}

/// One version of a page of code.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct PageKey {
    object: u32,
    offset: u64,
    /// For the kernel: its address, and how many patches it has had.
    patched: Option<(u64, usize)>,
}

#[derive(Default)]
pub struct World {
    directory: Option<PathBuf>,
    objects: Vec<Object>,
    by_path: HashMap<Vec<u8>, u32>,
    kernel: Option<u32>,
    /// By page, with their addresses.
    patches: HashMap<u64, Timeline<(u64, Vec<u8>)>>,
    patch_times: Timeline<()>,
    processes: HashMap<u32, Process>,
    pids: HashMap<u32, u32>,
    names: HashMap<u32, Timeline<String>>,
    /// By CPU: the pid and the tid.
    running: HashMap<u32, Timeline<(u32, u32)>>,
}

impl World {
    pub fn new(directory: Option<&Path>) -> Self {
        let mut world = Self { directory: directory.map(Path::to_owned), ..Self::default() };
        if let Some(directory) = directory {
            world.objects.push(Object::new(directory.join(KCORE), Some(directory.join(KALLSYMS))));
            world.kernel = Some(0);
        }
        world
    }

    pub fn add(&mut self, record: Record<'_>, Origin { pid, tid, time, cpu }: Origin) {
        self.pids.insert(tid, pid);
        match record {
            Record::Map { address, len, offset, path } if !is_kernel_address(address) => {
                let mapping = Mapping { address, len, object: self.object(path), offset };
                let process = self.processes.entry(pid).or_default();
                process.changes.0.push((time, ()));
                let timeline = if len == PAGE_SIZE {
                    process.pages.entry(address).or_default()
                } else {
                    &mut process.ranges
                };
                timeline.0.push((time, mapping));
            }
            Record::Fork { parent } if parent != pid => {
                let process = self.processes.entry(pid).or_default();
                process.changes.0.push((time, ()));
                process.parents.0.push((time, parent));
            }
            Record::Name(name) => {
                self.names.entry(tid).or_default().0.push((time, plain_name(name)))
            }
            Record::Runs => cpu
                .into_iter()
                .for_each(|cpu| self.running.entry(cpu).or_default().0.push((time, (pid, tid)))),
            Record::Poke { address, bytes } => {
                self.patch_times.0.push((time, ()));
                // A page is read with the start of the next.
                let pages = address.saturating_sub(TAIL as u64) / PAGE_SIZE
                    ..=address.saturating_add(bytes.len() as u64) / PAGE_SIZE;
                pages.for_each(|page| {
                    self.patches
                        .entry(page * PAGE_SIZE)
                        .or_default()
                        .0
                        .push((time, (address, bytes.into())))
                });
            }
            _ => {}
        }
    }

    /// A recording's own files are found wherever it has been moved to.
    fn object(&mut self, path: &[u8]) -> u32 {
        *self.by_path.entry(path.into()).or_insert_with(|| {
            let path = Path::new(OsStr::from_bytes(path));
            let inside: PathBuf = path.iter().skip_while(|&part| part != CODE).collect();
            let moved = self.directory.as_ref().map(|it| it.join(inside)).filter(|it| it.is_file());
            self.objects.push(Object::new(moved.unwrap_or(path.into()), None));
            self.objects.len() as u32 - 1
        })
    }

    /// Must follow the last record.
    pub fn complete(&mut self) {
        for process in self.processes.values_mut() {
            process.pages.values_mut().chain([&mut process.ranges]).for_each(Timeline::sort);
            process.changes.sort();
            process.parents.sort();
        }
        self.patch_times.sort();
        self.patches.values_mut().for_each(Timeline::sort);
        self.names.values_mut().for_each(Timeline::sort);
        self.running.values_mut().for_each(Timeline::sort);
    }

    /// The pid and the tid that a stream from `origin` is of at `time`.
    pub fn task(&self, origin: Origin, time: u64) -> (u32, u32) {
        let on_cpu = origin.cpu.and_then(|cpu| self.running.get(&cpu)?.near(time)).copied();
        on_cpu.unwrap_or_else(|| {
            (self.pids.get(&origin.tid).copied().unwrap_or(origin.pid), origin.tid)
        })
    }

    pub fn name(&self, (pid, tid): (u32, u32), time: u64) -> &str {
        [tid, pid]
            .iter()
            .find_map(|id| self.names.get(id)?.near(time))
            .map_or("[unknown]", |name| name)
    }

    /// Equal for two times only if a process has the same code at both.
    pub fn epoch(&self, pid: u32, time: u64) -> (u32, usize, usize) {
        let changes = self.processes.get(&pid).map_or(0, |it| it.changes.until(time).len());
        (pid, changes, self.patch_times.until(time).len())
    }

    pub fn locate(&self, mut pid: u32, page: u64, mut time: u64) -> Option<PageKey> {
        if is_kernel_address(page) {
            let object = self.kernel?;
            let patched = self.patches.get(&page).map(|it| (page, it.until(time).len()));
            return Some(PageKey {
                object,
                offset: self.objects[object as usize].offset_of(page)?,
                patched,
            });
        }
        for _ in 0..MAX_ANCESTORS {
            let process = self.processes.get(&pid)?;
            let single = process.pages.get(&page).and_then(|it| it.until(time).last());
            let range = process
                .ranges
                .until(time)
                .iter()
                .rfind(|(_, it)| page.wrapping_sub(it.address) < it.len);
            let fork = process.parents.until(time).last();
            match single
                .into_iter()
                .chain(range)
                .max_by_key(|it| it.0)
                .filter(|it| fork.is_none_or(|fork| fork.0 <= it.0))
            {
                Some((_, it)) => {
                    return Some(PageKey {
                        object: it.object,
                        offset: it.offset.checked_add(page - it.address)?,
                        patched: None,
                    });
                }
                None => (time, pid) = *fork?,
            }
        }
        None
    }

    pub fn read(&self, key: PageKey) -> Vec<u8> {
        let mut bytes = self.objects[key.object as usize].read(key.offset, PAGE + TAIL);
        let Some((page, count)) = key.patched else { return bytes };
        for (_, (address, patch)) in &self.patches[&page].0[..count] {
            for (at, &new) in (0..).zip(patch) {
                bytes
                    .get_mut(address.wrapping_add(at).wrapping_sub(page) as usize)
                    .into_iter()
                    .for_each(|byte| *byte = new);
            }
        }
        bytes
    }

    /// The names of the function at `offset` in a page, if it has one, and of its file.
    pub fn function(&self, key: PageKey, offset: usize) -> (Option<&str>, &str) {
        let object = &self.objects[key.object as usize];
        (object.function_at(key.offset.saturating_add(offset as u64)), &object.name)
    }
}

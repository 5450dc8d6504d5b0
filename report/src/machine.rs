//! What a recording says of the traced machine at each time: its tasks, their mappings, its kernel.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use introspect::bytes::plain_name;
use introspect::is_kernel_address;
use recording::format::TAIL;
use x86::PAGE_SIZE;

use super::kernel::{self, Kernel};
use super::objects::Object;
use super::search::{self, Search};
use super::space::{Backing, Mapping, Space};
use super::tasks::{Change, Tasks, count_until};
use crate::perf_data::{FileId, Origin, Record};

/// How many generations back a process's mappings are looked for.
const MAX_ANCESTORS: usize = 4096;

/// One version of a page of code, or of the part of a page that one mapping gives.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Stretch {
    pub object: u32,
    pub offset: u64,
    pub len: usize,
    /// For the kernel: its address, and how many patches it has had.
    patched: Option<(u64, usize)>,
}

#[derive(Default)]
pub struct Machine {
    pub search: Search,
    pub objects: Vec<Object>,
    pub tasks: Tasks,
    /// That of a ptvmm recording.
    pub format: Option<u32>,
    /// By path: the object for each file that has had it, and when that was last mapped.
    files: HashMap<Vec<u8>, HashMap<FileId, (u32, u64)>>,
    processes: HashMap<u32, Space>,
    kernel: Kernel,
}

fn path(bytes: &[u8]) -> PathBuf {
    OsStr::from_bytes(bytes).into()
}

impl Machine {
    pub fn add(&mut self, record: Record<'_>, origin: Origin) {
        let Origin { pid, tid, time, .. } = origin;
        match record {
            Record::Map { address, len, offset, path: name, .. } if is_kernel_address(address) => {
                self.kernel.maps.push(kernel::Map { address, len, offset, path: path(name) });
            }
            Record::Map { address, len, offset, path, id } => {
                let is_32_bit = path == search::VDSO.as_bytes() && address < 1 << 32;
                let path = if is_32_bit { search::VDSO_32.as_bytes() } else { path };
                if let Some(mapping) =
                    Mapping::of_object(address, len, self.object(path, id, time), offset)
                {
                    self.processes.entry(pid).or_default().add(time, mapping);
                }
            }
            Record::BuildId { path: name, id } => _ = self.search.build_ids.insert(path(name), id),
            Record::KernelRelease(release) => self.search.kernel_release = plain_name(release),
            Record::Fork { parent } => {
                self.tasks.add(origin, Change::Fork(parent.map(|it| it.1)));
                match parent {
                    Some((parent, _)) if parent != pid => {
                        let copy = Mapping::of_everything(Backing::Parent(parent), time);
                        self.processes.entry(pid).or_default().add(time, copy);
                    }
                    None if pid == tid => self.unmap_all(pid, time),
                    _ => {}
                }
            }
            // Format 1 tells of an exec only by the new name.
            Record::Name { name, is_exec } if is_exec || self.format == Some(1) => {
                self.tasks.add(origin, Change::Exec(plain_name(name)));
                self.unmap_all(pid, time);
            }
            Record::Name { name, .. } => self.tasks.add(origin, Change::Rename(plain_name(name))),
            Record::Runs => self.tasks.add_switch(origin),
            Record::Poke { address, bytes } => self.kernel.add_patch(time, address, bytes),
            Record::KernelSymbol { address, len, name, is_poked } => {
                let name = plain_name(name);
                self.kernel.symbols.push(kernel::Symbol { time, address, len, name, is_poked });
            }
            Record::BpfLoad { id } => self.kernel.bpf_loads.push((time, id)),
            Record::BpfFunction { id, address, code } => {
                self.kernel.bpf_functions.entry(id).or_default().push((address, code.into()));
            }
            _ => {}
        }
    }

    /// perf keeps the old mappings, by which it decodes a trace without time from before an exec.
    fn unmap_all(&mut self, pid: u32, time: u64) {
        if self.format > Some(1) {
            self.processes
                .entry(pid)
                .or_default()
                .add(time, Mapping::of_everything(Backing::Nothing, 0));
        }
    }

    fn object(&mut self, name: &[u8], id: FileId, time: u64) -> u32 {
        let files = match self.files.get_mut(name) {
            Some(files) => files,
            None => self.files.entry(name.into()).or_default(),
        };
        let (object, mapped) = files.entry(id).or_insert_with(|| {
            let build_id = if let FileId::Build(id) = id { Some(id) } else { None };
            self.objects.push(Object::new(path(name), build_id));
            (self.objects.len() as u32 - 1, time)
        });
        *mapped = time.max(*mapped);
        *object
    }

    /// Must follow the last record.
    pub fn complete(&mut self) {
        for files in std::mem::take(&mut self.files).into_values() {
            let newest = files.values().map(|it| it.1).max();
            for (id, (object, mapped)) in files {
                let object = &mut self.objects[object as usize];
                object.build_id =
                    object.build_id.or(self.search.build_ids.get(&object.path).copied());
                // What perf finds in /proc has no time, and no generation in its inode.
                object.was_replaced = matches!(id, FileId::Inode([_, (1..), _]))
                    && Some(mapped) < newest
                    && mapped > 0
                    && self.format.is_none();
            }
        }
        self.processes.values_mut().for_each(Space::complete);
        self.kernel.complete(&self.search, &mut self.objects);
        self.tasks.complete();
    }

    /// Equal for two times only if a process has the same code at both. Narrows `steady` to such times.
    pub fn epoch(&self, pid: u32, time: u64, steady: &mut Range<u64>) -> (u32, [usize; 3]) {
        let own = self.processes.get(&pid).map_or(&[][..], Space::times);
        let changes = [own, self.kernel.space.times(), &self.kernel.patch_times];
        (pid, changes.map(|times| count_until(times, time, steady)))
    }

    /// The stretch that holds `address`, and where that starts.
    pub fn locate(&self, pid: u32, address: u64, time: u64) -> Option<(u64, Stretch)> {
        let in_kernel = is_kernel_address(address);
        let mut space = if in_kernel { &self.kernel.space } else { self.processes.get(&pid)? };
        let (mut first, mut last, mut then) =
            (address & !(PAGE_SIZE - 1), address | (PAGE_SIZE - 1), time);
        for _ in 0..MAX_ANCESTORS {
            let mapping = space.find(address, then)?;
            (first, last) = (first.max(mapping.first), last.min(mapping.last));
            match mapping.backing {
                Backing::Nothing => break,
                Backing::Parent(parent) => {
                    (space, then) = (self.processes.get(&parent)?, mapping.bias)
                }
                Backing::Object(object) => {
                    let (offset, len) =
                        (first.wrapping_add(mapping.bias), (last - first) as usize + 1);
                    let patched = in_kernel.then(|| (first, self.kernel.patches(first, time)));
                    return Some((first, Stretch { object, offset, len, patched }));
                }
            }
        }
        None
    }

    /// Its bytes and a few more. `file` is for its object to keep open.
    pub fn read(&self, stretch: Stretch, file: &mut Option<File>) -> Vec<u8> {
        let object = &self.objects[stretch.object as usize];
        let mut bytes = object.read(&self.search, file, stretch.offset, stretch.len + TAIL);
        if let Some((start, count)) = stretch.patched {
            self.kernel.patch(start, &mut bytes, count, object.loaded);
        }
        bytes
    }
}

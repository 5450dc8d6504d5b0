//! A recording that perf reads with no further arguments: turns items into records and files.

use std::collections::HashMap;
use std::io::{self, Write};
use std::ops::Range;

use flow::ledger::Cause;
use introspect::Task;
use perf_event_open_sys::bindings::*;
use x86::PAGE_SIZE;

use super::Description;
use super::code::CodeStore;
use super::file::DataFile;
use super::kcore::Kcore;
use super::mappings::Name;
use super::record::Fields;
use crate::Error;
use crate::destination::{Directory, Ending};
use crate::format::{CAUSE_SHIFT, CODE, DATA, UNKNOWN};
use crate::note::{Fact, Note, PAGE};
use crate::output::{Item, Sample, Sink};

/// What is taken for the image of a kernel that has no symbols, around its first page.
const UNKNOWN_IMAGE: u64 = 64 << 20;

const MAX_TASKS: usize = 1 << 18;
const NO_TASK: [u32; 2] = [u32::MAX, 0];

pub struct PerfDirectory {
    directory: Directory,
    data: DataFile,
    code: CodeStore,
    kcore: Option<Kcore>,
    /// How much trace each vCPU has given.
    positions: Vec<u64>,
    /// What perf has been told of each thread.
    tasks: HashMap<u32, Task>,
}

/// What every record but a sample ends with.
#[derive(Clone, Copy)]
struct Stamp {
    pid_and_tid: [u32; 2],
    tsc: u64,
    event: usize,
    cpu: u8,
}

impl Stamp {
    fn new(pid_and_tid: [u32; 2], tsc: u64) -> Self {
        Self { pid_and_tid, tsc, event: 0, cpu: 0 }
    }
}

impl PerfDirectory {
    pub fn create(directory: Directory, description: Description) -> io::Result<Self> {
        let (code, positions) = (CodeStore::default(), vec![0; description.cpus.into()]);
        let data = DataFile::create(directory.open(DATA)?, description)?;
        Ok(Self { directory, data, code, kcore: None, positions, tasks: HashMap::new() })
    }

    /// About how many bytes a note adds to a recording whose path is so long, but for pages of user code and copies
    /// of files, which notes share.
    pub fn size_of(note: &Note, path_len: usize) -> usize {
        const SMALL_RECORD: usize = 56;
        const SYMBOLS_OF_A_PAGE: usize = 1024;
        const BUILD_ID: usize = 41;
        let mapping = |name: usize| Name::record_size(path_len + CODE.len() + name + 2);
        match &note.fact {
            Fact::Kernel { vdso, .. } => vdso.as_ref().map_or(0, |it| it.len()),
            Fact::ModuleSymbols(text) | Fact::Unknown(text) => text.len(),
            Fact::Code { pid: None, .. } => PAGE + SYMBOLS_OF_A_PAGE,
            Fact::Code { page, .. } => {
                mapping(page.file.as_ref().map_or(8, |it| BUILD_ID + it.0.path.as_os_str().len()))
            }
            Fact::Patch { pid: None, patch, .. } => SMALL_RECORD + patch.bytes.len(),
            Fact::Patch { patch, .. } => mapping("pages".len()) + patch.bytes.len(),
            Fact::Forget { .. } => 0,
            Fact::Runs { .. } | Fact::Comm { .. } => SMALL_RECORD,
        }
    }

    fn add(&mut self, record: Fields, Stamp { pid_and_tid, tsc, event, cpu }: Stamp) {
        let time = self.data.description.conversion.nanoseconds(tsc);
        let id = self.data.id(event, cpu);
        self.data.add(record.halves(pid_and_tid).words([time, cpu.into(), id]));
    }

    fn note(&mut self, &Note { tsc, ref fact }: &Note) -> io::Result<()> {
        match *fact {
            Fact::Kernel { ref image, ref kallsyms, ref vdso } => {
                vdso.clone().map_or(Ok(()), |vdso| self.code.add_vdso(&self.directory, vdso))?;
                self.add_kernel(image.clone(), kallsyms)?;
            }
            Fact::ModuleSymbols(ref listing) => {
                self.kcore.iter_mut().try_for_each(|it| it.add_symbols(listing))?;
            }
            Fact::Unknown(ref lines) => {
                self.directory.open(UNKNOWN)?.write_all(lines.as_bytes())?
            }
            Fact::Code { pid: None, address, ref page } => {
                self.add_kernel_page(address, &page.bytes[..PAGE], tsc)?;
            }
            Fact::Code { pid: Some(pid), address, ref page } => {
                let (name, offset) = self.code.add_page(&self.directory, page)?;
                self.add(name.map(pid, address, PAGE_SIZE, offset), Stamp::new([pid, pid], tsc));
            }
            Fact::Patch { pid: None, address, ref patch } => {
                self.add_poke(address, patch.range.start, &patch.bytes, tsc);
            }
            Fact::Patch { pid: Some(pid), address, ref patch } => {
                let (name, offset) = self.code.append(&self.directory, &patch.bytes)?;
                let (start, len) = (address + patch.range.start as u64, patch.range.len() as u64);
                self.add(name.map(pid, start, len, offset), Stamp::new([pid, pid], tsc));
            }
            Fact::Forget { .. } => {}
            Fact::Runs { cpu, ref task } => {
                // perf's own switch records would make it wait for one at every `__switch_to`.
                let stamp = Stamp { cpu, ..Stamp::new([task.pid, task.tid], tsc) };
                self.add_task(task, false, stamp);
                self.add(
                    Fields::record(PERF_RECORD_ITRACE_START, 0).halves(stamp.pid_and_tid),
                    stamp,
                );
            }
            Fact::Comm { ref task, is_exec } => {
                self.add_task(task, is_exec, Stamp::new([task.pid, task.tid], tsc));
            }
        }
        Ok(())
    }

    fn add_kernel(&mut self, image: Range<u64>, kallsyms: &str) -> io::Result<()> {
        if self.kcore.is_some() {
            return Ok(());
        }
        let record = Fields::record(PERF_RECORD_MMAP, PERF_RECORD_MISC_KERNEL).halves(NO_TASK);
        let record = record.words([image.start, image.end - image.start, image.start]);
        let kcore = self.kcore.insert(Kcore::create(&self.directory, image)?);
        if self.data.description.omits_unused_symbols {
            kcore.defer_symbols(kallsyms);
        } else {
            kcore.add_symbols(kallsyms)?;
        }
        self.add(record.text(b"[kernel.kallsyms]_text"), Stamp::new(NO_TASK, 0));
        Ok(())
    }

    fn add_kernel_page(&mut self, address: u64, bytes: &[u8], tsc: u64) -> io::Result<()> {
        let start = address & !(UNKNOWN_IMAGE - 1);
        self.add_kernel(start..start.saturating_add(UNKNOWN_IMAGE) & !(PAGE_SIZE - 1), "")?;
        self.add_poke(address, 0, bytes, tsc);
        let kcore = self.kcore.as_mut().filter(|it| !it.has_page(address));
        kcore.map_or(Ok(()), |it| it.add_page(address, bytes))
    }

    /// Only for a page that has been saved.
    fn add_poke(&mut self, page: u64, offset: usize, bytes: &[u8], tsc: u64) {
        if self.kcore.as_ref().is_some_and(|it| it.has_page(page)) {
            // It has the lengths of the old bytes, which are left out, and of the new.
            let record = Fields::record(PERF_RECORD_TEXT_POKE, PERF_RECORD_MISC_KERNEL)
                .words([page + offset as u64])
                .halves([(bytes.len() as u32) << 16]);
            self.add(record.padded(bytes), Stamp::new(NO_TASK, tsc));
        }
    }

    /// Tells perf what is new of a thread.
    fn add_task(&mut self, task: &Task, is_exec: bool, stamp: Stamp) {
        if self.tasks.len() == MAX_TASKS {
            self.tasks.clear();
        }
        let before = self.tasks.insert(task.tid, task.clone());
        if before.as_ref().is_some_and(|before| before.pid != task.pid) {
            // The number now names a thread of another process.
            let parent = if task.tid == task.pid { 0 } else { task.pid };
            let time = self.data.description.conversion.nanoseconds(stamp.tsc);
            let record = Fields::record(PERF_RECORD_FORK, PERF_RECORD_MISC_FORK_EXEC);
            self.add(record.halves([task.pid, parent, task.tid, parent]).words([time]), stamp);
        }
        if is_exec || before.as_ref() != Some(task) {
            let misc = if is_exec { PERF_RECORD_MISC_COMM_EXEC } else { 0 };
            let record = Fields::record(PERF_RECORD_COMM, misc).halves(stamp.pid_and_tid);
            self.add(record.text(task.name.as_bytes()), stamp);
        }
    }

    fn add_sample(&mut self, sample: &Sample) {
        let Description { conversion, samplers, .. } = &self.data.description;
        let (options, id) = (
            &samplers[sample.sampler],
            self.data.id(self.data.sampler_event(sample.sampler), sample.cpu),
        );
        let (mode, context) = match sample.in_kernel {
            true => (PERF_RECORD_MISC_KERNEL, PERF_CONTEXT_KERNEL),
            false => (PERF_RECORD_MISC_USER, PERF_CONTEXT_USER),
        };
        let callers = sample.call_chain.get(1..).unwrap_or_default();
        let mut record = Fields::record(PERF_RECORD_SAMPLE, mode)
            .words([id, sample.ip])
            .halves([sample.task.pid, sample.task.tid])
            .words([
                conversion.nanoseconds(sample.tsc),
                sample.cr3,
                sample.cpu.into(),
                options.period,
            ])
            .words([2 + callers.len() as u64, context, sample.ip])
            .words(callers.iter().copied());
        if options.size > 0 {
            record =
                record.words([sample.trace.len().next_multiple_of(8) as u64]).padded(&sample.trace);
        }
        self.data.add(record);
    }
}

impl Sink for PerfDirectory {
    fn write(&mut self, item: &Item) -> io::Result<()> {
        match *item {
            Item::Trace { cpu, tsc, ref bytes, .. } => {
                let position = self.positions[usize::from(cpu)];
                self.positions[usize::from(cpu)] += bytes.len().next_multiple_of(8) as u64;
                self.code.flush()?;
                self.data.add_trace(cpu, position, tsc, bytes)?;
            }
            Item::Gap { cpu, tsc, cause, bytes } => {
                let flags = (1 + Cause::ALL.iter().take_while(|&&it| it != cause).count() as u64)
                    << CAUSE_SHIFT;
                let record = Fields::record(PERF_RECORD_AUX, 0).words([
                    self.positions[usize::from(cpu)],
                    bytes,
                    flags,
                ]);
                self.add(record, Stamp { cpu, ..Stamp::new(NO_TASK, tsc) })
            }
            Item::Note(ref note) => self.note(note)?,
            Item::Sample(ref sample) => self.add_sample(sample),
            Item::LostSamples { sampler, cpu, tsc, count } => {
                let stamp = Stamp {
                    cpu,
                    event: self.data.sampler_event(sampler),
                    ..Stamp::new(NO_TASK, tsc)
                };
                self.add(Fields::record(PERF_RECORD_LOST_SAMPLES, 0).words([count]), stamp);
            }
        }
        if self.data.is_due() {
            self.code.flush().and_then(|()| self.data.flush())?;
        }
        Ok(())
    }

    fn finish(&mut self) -> io::Result<()> {
        self.code.flush().and_then(|()| self.data.finish())
    }

    fn close(&mut self, ending: Ending) -> Result<(), Error> {
        let cache = self.data.description.build_id_cache.as_ref();
        let renamed = cache
            .filter(|_| ending == Ending::Complete)
            .map_or(Ok(()), |cache| self.code.use_real_paths(&self.directory, cache));
        let ending = renamed.as_ref().map_or_else(Ending::failed, |()| ending);
        self.directory.end(ending)?;
        renamed.map_err(Error::file("write in", &self.directory.path))
    }
}

//! A recording that perf reads with no further arguments: turns items into records and files.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use perf_event_open_sys::bindings::*;
use pt::ledger::Cause;
use x86::PAGE_SIZE;

use super::code::CodeStore;
use super::file::DataFile;
use super::kcore::Kcore;
use super::record::Fields;
use super::{CAUSE_SHIFT, DATA, Description};
use crate::guest::Task;
use crate::note::{Fact, Note, Page};
use crate::output::{Directory, Item, Sample, Sink};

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
        let path = &directory.path;
        let (code, positions) =
            (CodeStore::new(path, description.shares.clone()), vec![0; description.cpus.into()]);
        let data = DataFile::create(&path.join(DATA), description)?;
        Ok(Self { directory, data, code, kcore: None, positions, tasks: HashMap::new() })
    }

    fn add(
        &mut self,
        record: Fields,
        Stamp { pid_and_tid, tsc, event, cpu }: Stamp,
    ) -> io::Result<()> {
        let time = self.data.description.conversion.nanoseconds(tsc);
        self.data.add(record.halves(pid_and_tid).words([
            time,
            cpu.into(),
            self.data.id(event, cpu),
        ]))
    }

    fn note(&mut self, Note { tsc, fact }: &Note) -> io::Result<()> {
        match fact {
            Fact::Kernel { image, kallsyms, vdso } => {
                vdso.clone().map_or(Ok(()), |vdso| self.code.add_vdso(vdso))?;
                self.add_kernel(image.clone(), kallsyms)
            }
            Fact::ModuleSymbols(listing) => {
                self.kcore.iter_mut().try_for_each(|it| it.add_symbols(listing))
            }
            Fact::Code { pid: None, address, page } => self.add_kernel_page(*address, page, *tsc),
            &Fact::Code { pid: Some(pid), address, ref page } => {
                let (path, offset) = self.code.place(page)?;
                let record =
                    Fields::record(PERF_RECORD_MMAP, PERF_RECORD_MISC_USER).halves([pid, pid]);
                let record =
                    record.words([address, PAGE_SIZE, offset]).text(path.as_os_str().as_bytes());
                self.add(record, Stamp::new([pid, pid], *tsc))
            }
            Fact::Runs { cpu, task } => self.add_switch(*cpu, task, *tsc),
        }
    }

    fn add_kernel(&mut self, image: Range<u64>, kallsyms: &str) -> io::Result<()> {
        if self.kcore.is_some() {
            return Ok(());
        }
        let record = Fields::record(PERF_RECORD_MMAP, PERF_RECORD_MISC_KERNEL).halves(NO_TASK);
        let record = record.words([image.start, image.end - image.start, image.start]);
        self.kcore = Some(Kcore::create(&self.directory.path, image, kallsyms)?);
        self.add(record.text(b"[kernel.kallsyms]_text"), Stamp::new(NO_TASK, 0))
    }

    fn add_kernel_page(&mut self, address: u64, page: &Arc<Page>, tsc: u64) -> io::Result<()> {
        let start = address & !(UNKNOWN_IMAGE - 1);
        self.add_kernel(start..start.saturating_add(UNKNOWN_IMAGE) & !(PAGE_SIZE - 1), "")?;
        let Some(kcore) = &mut self.kcore else { return Ok(()) };
        let Some(changed) = kcore.add_page(address, page)? else { return Ok(()) };
        let record = Fields::record(PERF_RECORD_TEXT_POKE, PERF_RECORD_MISC_KERNEL);
        // It has the lengths of the old bytes, which are left out, and of the new.
        let record =
            record.words([address + changed.start as u64]).halves([(changed.len() as u32) << 16]);
        self.add(record.padded(&page.bytes[changed]), Stamp::new(NO_TASK, tsc))
    }

    /// perf's own switch records would make it wait for one at every `__switch_to`.
    fn add_switch(&mut self, cpu: u8, task: &Task, tsc: u64) -> io::Result<()> {
        let (ids, stamp) =
            ([task.pid, task.tid], Stamp { cpu, ..Stamp::new([task.pid, task.tid], tsc) });
        if self.tasks.len() == MAX_TASKS {
            self.tasks.clear();
        }
        let before = self.tasks.insert(task.tid, task.clone());
        if before.as_ref().is_some_and(|before| before.pid != task.pid) {
            // The number now names a thread of another process.
            let record = Fields::record(PERF_RECORD_FORK, PERF_RECORD_MISC_FORK_EXEC);
            let time = self.data.description.conversion.nanoseconds(tsc);
            self.add(record.halves([task.pid, 0, task.tid, 0]).words([time]), stamp)?;
        }
        if before.as_ref() != Some(task) {
            self.add(
                Fields::record(PERF_RECORD_COMM, 0).halves(ids).text(task.name.as_bytes()),
                stamp,
            )?;
        }
        self.add(Fields::record(PERF_RECORD_ITRACE_START, 0).halves(ids), stamp)
    }

    fn add_sample(&mut self, sample: &Sample) -> io::Result<()> {
        let Description { conversion, samplers, .. } = &self.data.description;
        let (plan, id) = (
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
            .words([conversion.nanoseconds(sample.tsc), sample.cr3, sample.cpu.into(), plan.period])
            .words([2 + callers.len() as u64, context, sample.ip])
            .words(callers.iter().copied());
        if plan.size > 0 {
            record =
                record.words([sample.trace.len().next_multiple_of(8) as u64]).padded(&sample.trace);
        }
        self.data.add(record)
    }
}

impl Sink for PerfDirectory {
    fn write(&mut self, item: &Item) -> io::Result<()> {
        match *item {
            Item::Trace { cpu, tsc, ref bytes, .. } => {
                let position = self.positions[usize::from(cpu)];
                self.positions[usize::from(cpu)] += bytes.len().next_multiple_of(8) as u64;
                self.data.add_trace(cpu, position, tsc, bytes)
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
            Item::Note(ref note) => self.note(note),
            Item::Sample(ref sample) => self.add_sample(sample),
            Item::LostSamples { sampler, cpu, tsc, count } => {
                let stamp = Stamp {
                    cpu,
                    event: self.data.sampler_event(sampler),
                    ..Stamp::new(NO_TASK, tsc)
                };
                self.add(Fields::record(PERF_RECORD_LOST_SAMPLES, 0).words([count]), stamp)
            }
        }
    }

    fn finish(&mut self) -> io::Result<()> {
        self.data.finish()
    }
}

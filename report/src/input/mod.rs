//! Opens the input: a recording, a perf.data, or raw packets.

pub mod perf_data;
pub mod stream;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use flow::ledger::{Cause, Total};
use recording::format::{CRASHES, Crash, DATA, MAGIC, MARKER, WARNINGS};

use self::perf_data::{Extent, Parser, Record, SampleId, TraceInfo, UNFINISHED};
use self::stream::{NO_REFERENCE, Snapshot, Source, Stream};
use crate::machine::Machine;
use crate::{Error, Filter, InputOptions};

const NEWEST_FORMAT: u32 = 2;
const MAX_TEXT_SIZE: u64 = 1 << 20;

#[derive(Default)]
pub struct Input {
    pub streams: Vec<Stream>,
    pub trace_info: TraceInfo,
    pub machine: Machine,
    pub filter: Filter,
    /// Those that the filter selects, in time order.
    pub crashes: Vec<Crash>,
    pub loss: BTreeMap<Cause, Total>,
    /// How many OVF packets those gaps explain.
    pub explained_overflows: u64,
    /// How much trace snapshots and samples have in common.
    pub repeated_bytes: u64,
    pub samples: u64,
    pub lost_samples: u64,
    pub lost_records: u64,
    /// The recorder's warnings about the guest's kernel.
    pub unknown: Vec<String>,
    /// Why the input is incomplete, if it is.
    pub problems: Vec<String>,
}

/// The perf.data directory that `path` is, or whose `data` file it is.
pub fn directory(path: &Path) -> Option<PathBuf> {
    if path.is_dir() {
        return Some(path.into());
    }
    let file = path.canonicalize().ok()?;
    let parent = file.parent().filter(|_| file.ends_with(DATA))?;
    ["kcore_dir", MARKER].iter().any(|it| parent.join(it).exists()).then(|| parent.into())
}

impl Input {
    /// `-` is the standard input.
    pub fn open(path: &Path, options: &InputOptions<'_>) -> Result<Self, Error> {
        if let Some(missing) = options.symfs.iter().find(|it| !it.is_dir()) {
            return Err(Error::Unreadable {
                path: missing.clone(),
                problem: "is no directory, as --symfs needs",
            });
        }
        let mut input = Self::read(path, &options.symfs)?;
        let Self { machine: Machine { threads, .. }, crashes, .. } = &mut input;
        let filter = options.filter.clone();
        crashes.retain(|it| {
            filter.selects_time(it.time)
                && filter.matches_task(it.pid, threads.name_at((it.pid, it.tid), it.time))
        });
        crashes.sort_by_key(|it| it.time);
        if filter.time.is_some() && input.trace_info.conversion.is_none() {
            return Err(Error::Unreadable {
                path: path.into(),
                problem: "has no times; leave out --time",
            });
        }
        Ok(Self { filter, ..input })
    }

    /// The size of all its streams.
    pub fn trace_bytes(&self) -> u64 {
        self.streams.iter().map(Stream::len).sum()
    }

    fn read(path: &Path, symfs: &[PathBuf]) -> Result<Self, Error> {
        let unreadable = |problem| Error::Unreadable { path: path.into(), problem };
        let failed = || Error::file("read", path);
        let (mut input, directory) = (Self::default(), directory(path));
        input.machine.finder.symfs = symfs.into();
        let [marker, unknown, crashes] = [MARKER, WARNINGS, CRASHES].map(|name| {
            directory
                .as_ref()
                .and_then(|it| crate::machine::dso_finder::open(&it.join(name)))
                .map(read_text)
        });
        marker.transpose().map_err(failed())?.inspect(|text| input.read_marker(text));
        let unknown = unknown.transpose().map_err(failed())?.unwrap_or_default();
        input.unknown = unknown.lines().map(|it| it.replace(char::is_control, " ")).collect();
        let crashes = crashes.transpose().map_err(failed())?.unwrap_or_default();
        input.crashes = crashes.lines().filter_map(Crash::parse).collect();
        if input.machine.format_version > Some(NEWEST_FORMAT) {
            return Err(unreadable("is a recording of a later format; read it with a newer ptvmm"));
        }
        if path.is_dir() && !path.join(DATA).exists() {
            for cpu in 0.. {
                let Ok(file) = File::open(path.join(format!("cpu{cpu}.pt"))) else { break };
                input.add_raw(file, Some(cpu)).map_err(failed())?;
            }
            return if input.streams.is_empty() {
                Err(unreadable("holds neither perf's data nor cpu0.pt"))
            } else {
                Ok(input)
            };
        }
        let file = open_seekable(path).map_err(failed())?;
        let mut magic = [0; MAGIC.len()];
        if file.read_exact_at(&mut magic, 0).is_err() || magic != MAGIC {
            return input.add_raw(file, None).map(|()| input).map_err(failed());
        }
        let parser = Parser::new(file.try_clone().map_err(failed())?).map_err(unreadable)?;
        let original = if path == "-" { fs::metadata("/dev/stdin") } else { file.metadata() };
        let finished = original.ok().filter(|it| it.is_file()).and_then(|it| it.modified().ok());
        (input.machine.finder.directory, input.machine.finder.finished) = (directory, finished);
        input.add_records(parser, file).map_err(failed())?;
        // A recording of ptvmm's may be of samples without trace, or of a guest that ran nothing.
        if input.streams.is_empty() && input.machine.format_version.is_none()
            || !input.trace_info.has_trace && input.samples == 0
        {
            return Err(unreadable(match input.trace_info.has_trace {
                _ if !input.problems.is_empty() => "is cut short or damaged before its first trace",
                true => "holds no Intel PT trace: nothing was traced, or no snapshot was taken",
                false => "holds no Intel PT trace; record with -e intel_pt//",
            }));
        }
        input.machine.complete();
        Ok(input)
    }

    fn read_marker(&mut self, text: &str) {
        let mut lines = text.lines();
        let format = lines.next().and_then(|it| it.strip_prefix("format ")?.parse().ok());
        self.machine.format_version = format;
        self.problems.extend(match (format, lines.next()) {
            (None, _) => Some(format!("its {MARKER} is damaged")),
            (Some(1), _) | (_, Some("complete")) => None,
            (_, None | Some("")) => Some("the recording was never finished: it is still being written, or ptvmm was killed, or the disk filled".into()),
            (_, Some(reason)) => Some(reason.replace(char::is_control, " ")),
        });
    }

    fn add_raw(&mut self, file: File, cpu: Option<u32>) -> io::Result<()> {
        let extent = Extent { offset: 0, len: file.metadata()?.len(), is_decompressed: false };
        let (source, origin) =
            (Source { file, decompressed: None }, SampleId { cpu, ..SampleId::default() });
        let mut stream = Stream::new(&source.into(), origin, NO_REFERENCE);
        stream.extend(extent);
        self.streams.push(stream);
        Ok(())
    }

    fn add_records(&mut self, mut parser: Parser, file: File) -> io::Result<()> {
        // By the buffer that they come from.
        let (mut aux_records, mut samples) =
            (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new());
        let (mut written, mut partial) = (0u64, 0u64);
        parser.parse(|record, origin| match record {
            Record::Trace { stream, extent } => {
                aux_records.entry(stream).or_default().push(Snapshot {
                    origin,
                    reference: origin.time,
                    extent,
                });
            }
            Record::AuxWritten(bytes) => written = written.saturating_add(bytes),
            Record::AuxPartial => partial += 1,
            Record::Sample(extent) => {
                self.samples += 1;
                let buffer = samples.entry(origin.cpu.ok_or(origin.tid)).or_default();
                buffer.extend(extent.map(|extent| Snapshot {
                    origin,
                    reference: NO_REFERENCE,
                    extent,
                }));
            }
            Record::Gap { cause, bytes, has_overflow } => {
                let total = self.loss.entry(cause).or_default();
                *total = *total + Total { gaps: 1, ticks: 0, bytes };
                self.explained_overflows += u64::from(has_overflow);
            }
            Record::LostSamples(count) => {
                self.lost_samples = self.lost_samples.saturating_add(count)
            }
            Record::LostRecords(count) => {
                self.lost_records = self.lost_records.saturating_add(count)
            }
            record => self.machine.add(record, origin),
        });
        let is_unfinished = self.machine.format_version == Some(1) && !parser.has_features();
        self.problems
            .extend(parser.problem.or(is_unfinished.then_some(UNFINISHED)).map(String::from));
        self.trace_info = parser.trace_info;

        let saved: u64 =
            aux_records.values().chain(samples.values()).flatten().map(|it| it.extent.len).sum();
        if written > saved && !self.trace_info.snapshots && !aux_records.is_empty() {
            self.problems
                .push(format!("it lacks {} bytes of trace that the kernel wrote", written - saved));
        }
        if partial > 0 {
            self.problems
                .push(format!("{partial} pieces of trace have holes, as where KVM was running"));
        }
        let source = Arc::new(Source { file, decompressed: parser.decompressed });
        for aux_records in aux_records.into_values() {
            if self.trace_info.snapshots {
                self.streams.extend(stream::merge_snapshots(&source, &aux_records)?);
            } else {
                let mut stream =
                    Stream::new(&source, aux_records[0].origin, aux_records[0].reference);
                aux_records.iter().for_each(|record| stream.extend(record.extent));
                self.streams.push(stream);
            }
        }
        for samples in samples.into_values() {
            self.streams.extend(stream::merge_snapshots(&source, &samples)?);
        }
        self.repeated_bytes = saved - self.trace_bytes();
        Ok(())
    }
}

fn read_text(file: File) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.take(MAX_TEXT_SIZE).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into())
}

/// A pipe is first copied to a file, since its trace is read out of order.
fn open_seekable(path: &Path) -> io::Result<File> {
    let mut source: Box<dyn Read> = match path.to_str() {
        Some("-") => Box::new(io::stdin()),
        _ if path.is_dir() => return File::open(path.join(DATA)),
        _ if path.is_file() => return File::open(path),
        _ => Box::new(File::open(path)?),
    };
    let mut copy = tempfile::tempfile()?;
    io::copy(&mut source, &mut copy).map(|_| copy)
}

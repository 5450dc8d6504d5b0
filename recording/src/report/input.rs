//! Opens whatever holds trace: a recording, a perf.data, or bare packets.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use pt::ledger::{Cause, Total};

use super::world::World;
use crate::Error;
use crate::perf_data::read::{Extent, Format, Origin, Parser, Record};
use crate::perf_data::{DATA, MAGIC};

/// Every TSC that a packet can hold lies within reach of this one.
const NO_REFERENCE: u64 = 1 << 55;

/// One unbroken run of packets.
pub struct Stream {
    file: Arc<File>,
    /// Each with the position in the stream at which it ends.
    extents: Vec<(u64, Extent)>,
    /// Its CPU or its thread.
    pub origin: Origin,
    /// A TSC near its own.
    pub reference: u64,
}

impl Stream {
    fn new(file: &Arc<File>, origin: Origin, reference: u64) -> Self {
        Self { file: file.clone(), extents: Vec::new(), origin, reference }
    }

    fn with(mut self, extent: Extent) -> Self {
        self.extend(extent);
        self
    }

    fn extend(&mut self, extent: Extent) {
        self.extents.push((self.len() + extent.len, extent));
    }

    pub fn len(&self) -> u64 {
        self.extents.last().map_or(0, |extent| extent.0)
    }

    /// Appends up to `len` bytes from `position` on.
    pub fn read(&self, mut position: u64, len: u64, bytes: &mut Vec<u8>) -> io::Result<()> {
        let end = self.len().min(position + len);
        while position < end {
            let (extent_end, extent) =
                self.extents[self.extents.partition_point(|it| it.0 <= position)];
            let (start, count) = (bytes.len(), extent_end.min(end) - position);
            bytes.resize(start + count as usize, 0);
            self.file.read_exact_at(
                &mut bytes[start..],
                extent.offset + extent.len - (extent_end - position),
            )?;
            position += count;
        }
        Ok(())
    }
}

#[derive(Default)]
pub struct Input {
    pub streams: Vec<Stream>,
    pub format: Format,
    pub world: World,
    pub loss: BTreeMap<Cause, Total>,
    /// How many OVF packets those gaps explain.
    pub explained_overflows: u64,
    pub samples: u64,
    pub lost_samples: u64,
    pub lost_records: u64,
    /// Why this is not the whole.
    pub problem: Option<&'static str>,
}

impl Input {
    /// `-` is the standard input.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let unreadable = |problem| Error::Unreadable { path: path.into(), problem };
        let mut input = Self::default();
        if path.is_dir() && !path.join(DATA).exists() {
            for cpu in 0.. {
                let Ok(file) = File::open(path.join(format!("cpu{cpu}.pt"))) else { break };
                input.add_raw(file, Some(cpu)).map_err(Error::file("read", path))?;
            }
            return if input.streams.is_empty() {
                Err(unreadable("holds neither perf's data nor cpu0.pt"))
            } else {
                Ok(input)
            };
        }
        let file = open_seekable(path).map_err(Error::file("read", path))?;
        let mut magic = [0; MAGIC.len()];
        if file.read_exact_at(&mut magic, 0).is_err() || magic != MAGIC {
            return input.add_raw(file, None).map(|()| input).map_err(Error::file("read", path));
        }
        let mut parser = Parser::new(file.try_clone().map_err(Error::file("read", path))?)
            .map_err(unreadable)?;
        input.world = World::new(path.is_dir().then_some(path));
        input.add_records(&mut parser, &Arc::new(file));
        (input.format, input.problem) = (parser.format, parser.problem);
        if !input.format.has_trace && input.samples == 0 {
            return Err(unreadable(if input.problem.is_some() {
                "is damaged before its first trace"
            } else {
                "holds no Intel PT trace; record with -e intel_pt//"
            }));
        }
        input.world.complete();
        Ok(input)
    }

    fn add_raw(&mut self, file: File, cpu: Option<u32>) -> io::Result<()> {
        let extent = Extent { offset: 0, len: file.metadata()?.len() };
        self.streams.push(
            Stream::new(&file.into(), Origin { cpu, ..Origin::default() }, NO_REFERENCE)
                .with(extent),
        );
        Ok(())
    }

    fn add_records(&mut self, parser: &mut Parser, file: &Arc<File>) {
        let (mut pieces, mut samples) = (Vec::new(), Vec::new());
        parser.parse(|record, origin| match record {
            Record::Trace { stream, extent } => pieces.push((stream, origin, extent)),
            Record::Sample(extent) => {
                self.samples += 1;
                samples.extend(extent.map(|extent| (origin, extent)));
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
            record => self.world.add(record, origin),
        });
        let mut by_index = BTreeMap::new();
        for (number, (index, origin, extent)) in pieces.into_iter().enumerate() {
            let key = (index, if parser.format.snapshots { number } else { 0 });
            by_index
                .entry(key)
                .or_insert_with(|| Stream::new(file, origin, origin.time))
                .extend(extent);
        }
        self.streams.extend(by_index.into_values());
        self.streams.extend(
            samples
                .into_iter()
                .map(|(origin, extent)| Stream::new(file, origin, NO_REFERENCE).with(extent)),
        );
    }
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

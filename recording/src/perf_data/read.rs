//! Reads any perf.data with Intel PT, in the file format or the pipe format, as far as it is sound.
//!
//! Trace stays in the file, and only its places are noted.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom};

use perf_event_open_sys::bindings::*;
use pt::ledger::Cause;
use pt::packet::Rates;

use super::{CAUSE_SHIFT, Conversion, HEADER_SIZE, tool};
use crate::{c_string, number};

const PIPE_HEADER_SIZE: u64 = 16;
const MAX_ATTRS_SIZE: u64 = 16 << 20;

/// Who and when a record is about.
#[derive(Clone, Copy, Debug, Default)]
pub struct Origin {
    pub pid: u32,
    pub tid: u32,
    pub time: u64,
    pub cpu: Option<u32>,
}

/// The bytes of the file that hold some trace.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    pub offset: u64,
    pub len: u64,
}

pub enum Record<'a> {
    /// More of the stream with this index. The origin's time is a TSC.
    Trace {
        stream: u32,
        extent: Extent,
    },
    /// A sample, with the trace that it carries.
    Sample(Option<Extent>),
    Map {
        address: u64,
        len: u64,
        offset: u64,
        path: &'a [u8],
    },
    Name(&'a [u8]),
    Fork {
        parent: u32,
    },
    Runs,
    Poke {
        address: u64,
        bytes: &'a [u8],
    },
    Gap {
        cause: Cause,
        bytes: Option<u64>,
        has_overflow: bool,
    },
    LostSamples(u64),
    LostRecords(u64),
}

/// How the trace was made.
#[derive(Clone, Copy, Debug, Default)]
pub struct Format {
    pub has_trace: bool,
    pub rates: Rates,
    pub conversion: Option<Conversion>,
    /// Each piece of trace stands alone.
    pub snapshots: bool,
}

struct Attr {
    kind: u64,
    config: u64,
    fields: u64,
    has_ids: bool,
}

pub struct Parser {
    input: BufReader<File>,
    position: u64,
    end: u64,
    attrs: Vec<Attr>,
    by_id: HashMap<u64, usize>,
    pub format: Format,
    /// Why not all of the file could be read.
    pub problem: Option<&'static str>,
}

impl Parser {
    /// The file must begin with the format's magic.
    pub fn new(file: File) -> Result<Self, &'static str> {
        let len = file.metadata().map_or(0, |it| it.len());
        let (attrs, by_id, format) = Default::default();
        let mut parser = Self {
            input: BufReader::new(file),
            position: 0,
            end: len,
            attrs,
            by_id,
            format,
            problem: None,
        };
        parser.read_header().ok_or("has a header that is cut short or damaged")?;
        Ok(parser)
    }

    fn read_at(&mut self, offset: u64, len: u64) -> Option<Vec<u8>> {
        let mut bytes = vec![0; Some(len).filter(|&len| len <= MAX_ATTRS_SIZE)? as usize];
        self.input
            .seek(SeekFrom::Start(offset))
            .and_then(|_| self.input.read_exact(&mut bytes))
            .ok()?;
        Some(bytes)
    }

    fn read_header(&mut self) -> Option<()> {
        self.position = PIPE_HEADER_SIZE;
        if number::<8>(&self.read_at(0, PIPE_HEADER_SIZE)?, 8)? != PIPE_HEADER_SIZE {
            let header = self.read_at(0, HEADER_SIZE)?;
            let word = |index: usize| number::<8>(&header, 8 * index);
            let entry_size = word(2).filter(|size| (64..4096).contains(size))? as usize;
            for entry in self.read_at(word(3)?, word(4)?)?.chunks_exact(entry_size).take(1024) {
                let ids = self.read_at(
                    number::<8>(entry, entry_size - 16)?,
                    number::<8>(entry, entry_size - 8)?.min(1 << 16),
                )?;
                self.add_attr(entry, &ids)?;
            }
            self.position = word(5)?;
            // A perf that is killed leaves the size at 0.
            match self
                .position
                .checked_add(word(6)?)
                .filter(|&end| end > self.position && end <= self.end)
            {
                Some(end) => self.end = end,
                None => self.problem = Some("it was cut short, or never finished"),
            }
        }
        self.input.seek(SeekFrom::Start(self.position)).ok().map(drop)
    }

    fn add_attr(&mut self, attr: &[u8], ids: &[u8]) -> Option<()> {
        let word = |index: usize| number::<8>(attr, 8 * index);
        self.by_id
            .extend(ids.as_chunks().0.iter().map(|&id| (u64::from_le_bytes(id), self.attrs.len())));
        let (kind, has_ids) = (number::<4>(attr, 0)?, word(5)? >> 18 & 1 != 0);
        self.attrs.push(Attr { kind, config: word(1)?, fields: word(3)?, has_ids });
        Some(())
    }

    /// Gives `visit` every record that a decoder needs.
    pub fn parse(&mut self, mut visit: impl FnMut(Record<'_>, Origin)) {
        let mut body = Vec::new();
        while self.position < self.end {
            if self.next_record(&mut body, &mut visit).is_none() {
                self.problem.get_or_insert(
                    "a record is cut short or damaged, and all after it is left out",
                );
                break;
            }
        }
    }

    fn next_record(
        &mut self,
        body: &mut Vec<u8>,
        visit: &mut impl FnMut(Record<'_>, Origin),
    ) -> Option<()> {
        let mut header = [0; 8];
        self.input.read_exact(&mut header).ok()?;
        let (kind, misc, size) = (
            number::<4>(&header, 0)? as u32,
            number::<2>(&header, 4)? as u32,
            number::<2>(&header, 6)?,
        );
        body.resize(size.checked_sub(8)? as usize, 0);
        self.input.read_exact(body).ok()?;
        self.position += size;
        let (word, half) = (
            |index: usize| number::<8>(body, 8 * index),
            |index: usize| Some(number::<4>(body, 4 * index)? as u32),
        );
        let mut origin = self.origin(body).unwrap_or_default();
        let text = |offset| body.get(offset..).map(c_string);
        let record = match kind {
            tool::ATTR => return self.add_attr(body, body.get(half(1)? as usize..)?),
            tool::AUXTRACE_INFO if u64::from(half(0)?) == tool::INTEL_PT => {
                return self.describe_trace(body);
            }
            tool::TRACING_DATA => return self.skip(u64::from(half(0)?).next_multiple_of(8)),
            tool::COMPRESSED => {
                self.problem = Some("its records are compressed; undo that with perf inject");
                return Some(());
            }
            tool::AUXTRACE => {
                let extent = Extent {
                    offset: self.position,
                    len: word(0)?.min(self.end.saturating_sub(self.position)),
                };
                let origin = Origin {
                    pid: half(7)?,
                    tid: half(7)?,
                    time: word(2)?,
                    cpu: half(8).filter(|&it| it != u32::MAX),
                };
                visit(Record::Trace { stream: half(6)?, extent }, origin);
                return self.skip(word(0)?);
            }
            PERF_RECORD_SAMPLE => {
                let (extent, origin) = self.sample(body).unwrap_or_default();
                visit(Record::Sample(extent), origin);
                return Some(());
            }
            PERF_RECORD_MMAP | PERF_RECORD_MMAP2 | PERF_RECORD_COMM | PERF_RECORD_ITRACE_START => {
                (origin.pid, origin.tid) = (half(0)?, half(1)?);
                match kind {
                    PERF_RECORD_COMM => Record::Name(text(8)?),
                    PERF_RECORD_ITRACE_START => Record::Runs,
                    _ => {
                        let path = text(if kind == PERF_RECORD_MMAP { 32 } else { 64 })?;
                        Record::Map { address: word(1)?, len: word(2)?, offset: word(3)?, path }
                    }
                }
            }
            PERF_RECORD_FORK if misc & PERF_RECORD_MISC_FORK_EXEC == 0 => {
                (origin.pid, origin.tid) = (half(0)?, half(2)?);
                Record::Fork { parent: half(1)? }
            }
            PERF_RECORD_SWITCH | PERF_RECORD_SWITCH_CPU_WIDE
                if misc & PERF_RECORD_MISC_SWITCH_OUT == 0 =>
            {
                Record::Runs
            }
            PERF_RECORD_SWITCH_CPU_WIDE => {
                (origin.pid, origin.tid) = (half(0)?, half(1)?);
                Record::Runs
            }
            PERF_RECORD_TEXT_POKE => {
                let (old, new) = (number::<2>(body, 8)? as usize, number::<2>(body, 10)? as usize);
                Record::Poke { address: word(0)?, bytes: body.get(12 + old..)?.get(..new)? }
            }
            PERF_RECORD_AUX if word(2)? & u64::from(PERF_AUX_FLAG_TRUNCATED) != 0 => {
                Record::Gap { cause: Cause::GuestBufferFull, bytes: None, has_overflow: false }
            }
            PERF_RECORD_AUX => match Cause::ALL
                .get(((word(2)? >> CAUSE_SHIFT) as usize).wrapping_sub(1))
            {
                Some(&cause) => {
                    Record::Gap { cause, bytes: word(1).filter(|&it| it != 0), has_overflow: true }
                }
                None => return Some(()),
            },
            PERF_RECORD_LOST => Record::LostRecords(word(1)?),
            PERF_RECORD_LOST_SAMPLES => Record::LostSamples(word(0)?),
            0 | 128.. => return None,
            _ => return Some(()),
        };
        visit(record, origin);
        Some(())
    }

    fn skip(&mut self, len: u64) -> Option<()> {
        self.position = self.position.checked_add(len).filter(|&it| it <= self.end)?;
        self.input.seek_relative(len as i64).ok()
    }

    fn describe_trace(&mut self, body: &[u8]) -> Option<()> {
        let field = |index: usize| number::<8>(body, 8 + 8 * index).unwrap_or(0);
        let config =
            self.attrs.iter().find(|attr| attr.kind == field(0)).map_or(0, |attr| attr.config);
        let mtc_frequency =
            (config & field(11)).checked_shr(field(11).trailing_zeros()).unwrap_or(0) as u8;
        self.format = Format {
            has_trace: true,
            rates: Rates { tsc_ratio: (field(12) as u32, field(13) as u32), mtc_frequency },
            conversion: (field(4) != 0).then(|| Conversion {
                shift: field(1) as u32,
                multiplier: field(2),
                zero: field(3),
            }),
            snapshots: field(8) != 0,
        };
        Some(())
    }

    /// Events differ in their fields only if each record has its event's ID in a fixed place.
    fn attr(&self, id: Option<u64>) -> Option<&Attr> {
        let first = self.attrs.first()?;
        let own = id.filter(|_| first.has(PERF_SAMPLE_IDENTIFIER));
        Some(own.and_then(|id| self.by_id.get(&id)).map_or(first, |&index| &self.attrs[index]))
    }

    fn origin(&self, body: &[u8]) -> Option<Origin> {
        let attr =
            self.attr(number::<8>(body, body.len().checked_sub(8)?)).filter(|attr| attr.has_ids)?;
        let mut words = body.as_rchunks().1.iter().rev().map(|&word| u64::from_le_bytes(word));
        let order = [
            PERF_SAMPLE_IDENTIFIER,
            PERF_SAMPLE_CPU,
            PERF_SAMPLE_STREAM_ID,
            PERF_SAMPLE_ID,
            PERF_SAMPLE_TIME,
            PERF_SAMPLE_TID,
        ];
        let [_, cpu, _, _, time, ids] =
            order.map(|field| attr.has(field).then(|| words.next()).flatten());
        Some(Origin::new(ids, time, cpu))
    }

    /// The trace comes last.
    fn sample(&self, body: &[u8]) -> Option<(Option<Extent>, Origin)> {
        let attr = self.attr(number::<8>(body, 0))?;
        let mut words = body.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word));
        let order = [
            PERF_SAMPLE_IDENTIFIER,
            PERF_SAMPLE_IP,
            PERF_SAMPLE_TID,
            PERF_SAMPLE_TIME,
            PERF_SAMPLE_ADDR,
            PERF_SAMPLE_ID,
            PERF_SAMPLE_STREAM_ID,
            PERF_SAMPLE_CPU,
            PERF_SAMPLE_PERIOD,
        ];
        let [_, _, ids, time, _, _, _, cpu, _] =
            order.map(|field| attr.has(field).then(|| words.next()).flatten());
        // Of all the words that could be its size, the first is the one before it.
        let size = attr.has(PERF_SAMPLE_AUX).then(|| {
            loop {
                let word = words.next()?;
                if word == 8 * words.len() as u64 {
                    break Some(word);
                }
            }
        });
        let extent = size
            .flatten()
            .filter(|&len| len > 0)
            .map(|len| Extent { offset: self.position - len, len });
        Some((extent, Origin::new(ids, time, cpu)))
    }
}

impl Attr {
    fn has(&self, field: u32) -> bool {
        self.fields & u64::from(field) != 0
    }
}

impl Origin {
    fn new(ids: Option<u64>, time: Option<u64>, cpu: Option<u64>) -> Self {
        let ids = ids.unwrap_or(u64::MAX);
        Self {
            pid: ids as u32,
            tid: (ids >> 32) as u32,
            time: time.unwrap_or(0),
            cpu: cpu.map(|it| it as u32),
        }
    }
}

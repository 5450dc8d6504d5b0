//! Parses any perf.data with Intel PT, in the file or the pipe format, up to the first damage.
//!
//! The trace stays in the file, and only its extents are recorded.

mod attr;
mod body;
mod decompress;
mod features;
mod records;

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom};

use introspect::bytes::read_le;
use perf_event_open_sys::bindings::*;
use pt::packet::Rates;
use recording::format::{HEADER_SIZE, TscConversion, user_record};

use self::attr::Attr;
use self::decompress::Decompressor;
pub use self::records::{BuildId, Extent, FileId, Record, SampleId};

const PIPE_HEADER_SIZE: u64 = 16;

// Record types of the perf tool that ptvmm never writes.
const BUILD_ID: u32 = 67;
const FEATURE: u32 = 80;
const COMPRESSED2: u32 = 83;

pub const UNFINISHED: &str = "it was cut short, or never finished";
const DAMAGED: &str = "a record is cut short or damaged, and all after it is left out";

/// How the trace was made.
#[derive(Clone, Copy, Debug, Default)]
pub struct TraceInfo {
    pub has_trace: bool,
    pub rates: Rates,
    pub conversion: Option<TscConversion>,
    /// Snapshot mode: each AUXTRACE record stands alone.
    pub snapshots: bool,
    /// There are SWITCH_CPU_WIDE records, each a little before or after its switch.
    pub has_cpu_wide_switches: bool,
}

#[derive(Clone, Copy)]
struct Header {
    kind: u32,
    misc: u32,
    body_len: usize,
}

pub struct Parser {
    input: BufReader<File>,
    position: u64,
    /// Where the records end, and where the file does.
    end: u64,
    len: u64,
    /// The bitmap of the features that follow the records, if the records are complete.
    features: Option<u64>,
    /// Holds the trace of samples that were compressed.
    pub decompressed: Option<File>,
    attrs: Vec<Attr>,
    by_id: HashMap<u64, usize>,
    pub trace_info: TraceInfo,
    /// Why not all of the file could be read.
    pub problem: Option<&'static str>,
}

impl Parser {
    /// The file must begin with the format's magic.
    pub fn new(file: File) -> Result<Self, &'static str> {
        let len = file.metadata().map_or(0, |it| it.len());
        let (attrs, by_id, trace_info) = Default::default();
        let mut parser = Self {
            input: BufReader::new(file),
            position: 0,
            end: len,
            len,
            features: None,
            decompressed: None,
            attrs,
            by_id,
            trace_info,
            problem: None,
        };
        parser.read_header().ok_or("has a header that is cut short or damaged")?;
        Ok(parser)
    }

    /// Features are written last, so a file that has them was finished.
    pub fn has_features(&self) -> bool {
        self.features.is_some_and(|bits| bits != 0)
    }

    fn read_at(&mut self, offset: u64, len: u64) -> Option<Vec<u8>> {
        let mut bytes = vec![0; Some(len).filter(|&len| len <= self.len)? as usize];
        self.input
            .seek(SeekFrom::Start(offset))
            .and_then(|_| self.input.read_exact(&mut bytes))
            .ok()?;
        Some(bytes)
    }

    fn read_header(&mut self) -> Option<()> {
        self.position = PIPE_HEADER_SIZE;
        if read_le::<8>(&self.read_at(0, PIPE_HEADER_SIZE)?, 8)? != PIPE_HEADER_SIZE {
            let header = self.read_at(0, HEADER_SIZE)?;
            let u64_at = |index: usize| read_le::<8>(&header, 8 * index);
            let entry_size = u64_at(2).filter(|size| (64..4096).contains(size))? as usize;
            for entry in self.read_at(u64_at(3)?, u64_at(4)?)?.chunks_exact(entry_size).take(1024) {
                let ids = self.read_at(
                    read_le::<8>(entry, entry_size - 16)?,
                    read_le::<8>(entry, entry_size - 8)?.min(1 << 16),
                )?;
                self.add_attr(entry, &ids)?;
            }
            self.position = u64_at(5)?;
            // A perf that is killed leaves the size at 0.
            match self
                .position
                .checked_add(u64_at(6)?)
                .filter(|&end| end > self.position && end <= self.end)
            {
                Some(end) => (self.end, self.features) = (end, Some(u64_at(9)?)),
                None => self.problem = Some(UNFINISHED),
            }
        }
        self.input.seek(SeekFrom::Start(self.position)).ok().map(drop)
    }

    /// Gives `visit` every record that a decoder needs.
    pub fn parse(&mut self, mut visit: impl FnMut(Record<'_>, SampleId)) {
        let (mut body, mut decompressor) = (Vec::new(), Decompressor::default());
        while self.position < self.end {
            if self.next_record(&mut body, &mut decompressor, &mut visit).is_none() {
                self.problem.get_or_insert(DAMAGED);
                break;
            }
        }
        if decompressor.ends_inside_a_record() {
            self.problem.get_or_insert(DAMAGED);
        }
        if self.features.is_some_and(|bits| self.read_features(bits, &mut visit).is_none()) {
            self.problem.get_or_insert("it was cut short after its records, and lacks build-ids");
        }
    }

    /// Reads the features, whose table follows the records.
    fn read_features(
        &mut self,
        bits: u64,
        visit: &mut impl FnMut(Record<'_>, SampleId),
    ) -> Option<()> {
        let table = self.read_at(self.end, 16 * u64::from(bits.count_ones()))?;
        let present = (0..u64::from(u64::BITS)).filter(|feature| bits >> feature & 1 != 0);
        for (feature, entry) in present.zip(table.chunks(16)) {
            let (offset, len) = (read_le::<8>(entry, 0)?, read_le::<8>(entry, 8)?);
            if features::is_needed(feature) {
                features::parse(feature, &self.read_at(offset, len)?, visit);
            } else if offset.checked_add(len)? > self.len {
                return None;
            }
        }
        Some(())
    }

    fn next_record(
        &mut self,
        body: &mut Vec<u8>,
        decompressor: &mut Decompressor,
        visit: &mut impl FnMut(Record<'_>, SampleId),
    ) -> Option<()> {
        let mut header = [0; Header::SIZE];
        self.input.read_exact(&mut header).ok()?;
        let header = Header::parse(&header)?;
        body.resize(header.body_len, 0);
        self.input.read_exact(body).ok()?;
        self.position += (Header::SIZE + body.len()) as u64;
        let (u64_at, u32_at) = field_readers(body);
        let payload = match header.kind {
            user_record::TRACING_DATA => {
                return self.skip(u64::from(u32_at(0)?).next_multiple_of(8));
            }
            user_record::AUXTRACE => {
                let len = u64_at(0)?.min(self.end.saturating_sub(self.position));
                let extent = Extent { offset: self.position, len, is_decompressed: false };
                let origin = SampleId {
                    pid: u32_at(7)?,
                    tid: u32_at(7)?,
                    time: u64_at(2)?,
                    cpu: u32_at(8).filter(|&it| it != u32::MAX),
                };
                visit(Record::Trace { stream: u32_at(6)?, extent }, origin);
                return self.skip(u64_at(0)?);
            }
            user_record::COMPRESSED => body,
            COMPRESSED2 => body.get(8..)?.get(..u64_at(0)? as usize)?,
            _ => return self.parse_record(header, body, false, visit),
        };
        decompressor
            .decompress(payload, |header, body| self.parse_record(header, body, true, visit))
    }

    fn skip(&mut self, len: u64) -> Option<()> {
        self.position = self.position.checked_add(len).filter(|&it| it <= self.end)?;
        self.input.seek_relative(len as i64).ok()
    }
}

/// Readers for a record's body as an array of `u64`, and as one of `u32`.
fn field_readers(body: &[u8]) -> (impl Fn(usize) -> Option<u64>, impl Fn(usize) -> Option<u32>) {
    (|index| read_le::<8>(body, 8 * index), |index| Some(read_le::<4>(body, 4 * index)? as u32))
}

/// `perf kvm` describes its guests too, whose addresses are not the traced machine's.
fn is_guest_record(misc: u32) -> bool {
    [PERF_RECORD_MISC_GUEST_KERNEL, PERF_RECORD_MISC_GUEST_USER]
        .contains(&(misc & PERF_RECORD_MISC_CPUMODE_MASK))
}

impl Header {
    const SIZE: usize = 8;

    fn parse(bytes: &[u8]) -> Option<Self> {
        Some(Self {
            kind: read_le::<4>(bytes, 0)? as u32,
            misc: read_le::<2>(bytes, 4)? as u32,
            body_len: (read_le::<2>(bytes, 6)? as usize).checked_sub(Self::SIZE)?,
        })
    }
}

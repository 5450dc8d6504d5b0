//! Reads any perf.data with Intel PT, in the file format or the pipe format, as far as it is sound.
//!
//! Trace stays in the file, and only its places are noted.

mod compressed;
mod features;
mod records;

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};

use flow::ledger::Cause;
use perf_event_open_sys::bindings::*;
use pt::packet::Rates;

use self::compressed::Compressed;
pub use self::records::{BuildId, Extent, FileId, Origin, Record};
use introspect::bytes::{c_string, number};
use recording::format::{CAUSE_SHIFT, Conversion, HEADER_SIZE, tool};

const PIPE_HEADER_SIZE: u64 = 16;

// Records of perf's tool that no recording has.
const BUILD_ID: u32 = 67;
const FEATURE: u32 = 80;
const COMPRESSED2: u32 = 83;

pub const UNFINISHED: &str = "it was cut short, or never finished";
const DAMAGED: &str = "a record is cut short or damaged, and all after it is left out";

/// How the trace was made.
#[derive(Clone, Copy, Debug, Default)]
pub struct Format {
    pub has_trace: bool,
    pub rates: Rates,
    pub conversion: Option<Conversion>,
    /// Each piece of trace stands alone.
    pub snapshots: bool,
    /// There are records of all tasks' switches, each written a little before it or after.
    pub has_every_switch: bool,
}

#[derive(Clone, Copy)]
struct Header {
    kind: u32,
    misc: u32,
    body_len: usize,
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
    /// Where the records end, and where the file does.
    end: u64,
    len: u64,
    /// The bits of the features that follow the records, if these are whole.
    features: Option<u64>,
    /// Holds the trace of samples that were compressed.
    pub unpacked: Option<File>,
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
            len,
            features: None,
            unpacked: None,
            attrs,
            by_id,
            format,
            problem: None,
        };
        parser.read_header().ok_or("has a header that is cut short or damaged")?;
        Ok(parser)
    }

    /// A recording gets its features last of all.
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
                Some(end) => (self.end, self.features) = (end, Some(word(9)?)),
                None => self.problem = Some(UNFINISHED),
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
        let (mut body, mut compressed) = (Vec::new(), Compressed::default());
        while self.position < self.end {
            if self.next_record(&mut body, &mut compressed, &mut visit).is_none() {
                self.problem.get_or_insert(DAMAGED);
                break;
            }
        }
        if compressed.ends_inside_a_record() {
            self.problem.get_or_insert(DAMAGED);
        }
        if self.features.is_some_and(|bits| self.read_features(bits, &mut visit).is_none()) {
            self.problem.get_or_insert("it was cut short after its records, and lacks build-ids");
        }
    }

    /// Their table follows the records.
    fn read_features(
        &mut self,
        bits: u64,
        visit: &mut impl FnMut(Record<'_>, Origin),
    ) -> Option<()> {
        let table = self.read_at(self.end, 16 * u64::from(bits.count_ones()))?;
        let present = (0..u64::from(u64::BITS)).filter(|feature| bits >> feature & 1 != 0);
        for (feature, entry) in present.zip(table.chunks(16)) {
            let (offset, len) = (number::<8>(entry, 0)?, number::<8>(entry, 8)?);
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
        compressed: &mut Compressed,
        visit: &mut impl FnMut(Record<'_>, Origin),
    ) -> Option<()> {
        let mut header = [0; Header::SIZE];
        self.input.read_exact(&mut header).ok()?;
        let header = Header::parse(&header)?;
        body.resize(header.body_len, 0);
        self.input.read_exact(body).ok()?;
        self.position += (Header::SIZE + body.len()) as u64;
        let (word, half) = fields(body);
        let packed = match header.kind {
            tool::TRACING_DATA => return self.skip(u64::from(half(0)?).next_multiple_of(8)),
            tool::AUXTRACE => {
                let len = word(0)?.min(self.end.saturating_sub(self.position));
                let extent = Extent { offset: self.position, len, is_unpacked: false };
                let origin = Origin {
                    pid: half(7)?,
                    tid: half(7)?,
                    time: word(2)?,
                    cpu: half(8).filter(|&it| it != u32::MAX),
                };
                visit(Record::Trace { stream: half(6)?, extent }, origin);
                return self.skip(word(0)?);
            }
            tool::COMPRESSED => body,
            COMPRESSED2 => body.get(8..)?.get(..word(0)? as usize)?,
            _ => return self.record(header, body, false, visit),
        };
        compressed.unpack(packed, |header, body| self.record(header, body, true, visit))
    }

    fn record(
        &mut self,
        Header { kind, misc, .. }: Header,
        body: &[u8],
        is_unpacked: bool,
        visit: &mut impl FnMut(Record<'_>, Origin),
    ) -> Option<()> {
        let (word, half) = fields(body);
        let mut origin = self.origin(body).unwrap_or_default();
        let text = |offset| body.get(offset..).map(c_string);
        let record = match kind {
            tool::ATTR => return self.add_attr(body, body.get(half(1)? as usize..)?),
            tool::AUXTRACE_INFO if u64::from(half(0)?) == tool::INTEL_PT => {
                return self.describe_trace(body);
            }
            BUILD_ID => features::build_id(misc, body)?,
            FEATURE => {
                features::parse(word(0)?, &body[8..], visit);
                return Some(());
            }
            PERF_RECORD_SAMPLE => {
                let (trace, own) = self.sample(body).unwrap_or_default();
                origin = own;
                let len = trace.len() as u64;
                let offset = if is_unpacked { self.keep(trace)? } else { self.position - len };
                Record::Sample((len > 0).then_some(Extent { offset, len, is_unpacked }))
            }
            PERF_RECORD_MMAP | PERF_RECORD_MMAP2 if is_of_a_guest(misc) => return Some(()),
            PERF_RECORD_MMAP | PERF_RECORD_MMAP2 => {
                (origin.pid, origin.tid) = (half(0)?, half(1)?);
                let (path, id) = match kind {
                    PERF_RECORD_MMAP => (text(32)?, FileId::None),
                    _ if misc & PERF_RECORD_MISC_MMAP_BUILD_ID == 0 => {
                        (text(64)?, FileId::Inode([word(4)?, word(5)?, word(6)?]))
                    }
                    _ => (text(64)?, FileId::Build(BuildId::new(body.get(36..56)?, body[32]))),
                };
                Record::Map { address: word(1)?, len: word(2)?, offset: word(3)?, path, id }
            }
            PERF_RECORD_COMM => {
                (origin.pid, origin.tid) = (half(0)?, half(1)?);
                Record::Name { name: text(8)?, is_exec: misc & PERF_RECORD_MISC_COMM_EXEC != 0 }
            }
            PERF_RECORD_ITRACE_START => {
                (origin.pid, origin.tid) = (half(0)?, half(1)?);
                Record::Runs
            }
            PERF_RECORD_FORK => {
                (origin.pid, origin.tid) = (half(0)?, half(2)?);
                let inherits = misc & PERF_RECORD_MISC_FORK_EXEC == 0;
                Record::Fork { parent: inherits.then_some((half(1)?, half(3)?)) }
            }
            PERF_RECORD_SWITCH | PERF_RECORD_SWITCH_CPU_WIDE
                if misc & PERF_RECORD_MISC_SWITCH_OUT == 0 =>
            {
                Record::Runs
            }
            PERF_RECORD_SWITCH_CPU_WIDE => {
                (origin.pid, origin.tid) = (half(0)?, half(1)?);
                self.format.has_every_switch = true;
                Record::Runs
            }
            PERF_RECORD_TEXT_POKE => {
                let (old, new) = (number::<2>(body, 8)? as usize, number::<2>(body, 10)? as usize);
                Record::Poke { address: word(0)?, bytes: body.get(12 + old..)?.get(..new)? }
            }
            PERF_RECORD_KSYMBOL
                if number::<2>(body, 14)? as u32 & PERF_RECORD_KSYMBOL_FLAGS_UNREGISTER == 0 =>
            {
                let is_poked = number::<2>(body, 12)? as u32 == PERF_RECORD_KSYMBOL_TYPE_OOL;
                let (address, len) = (word(0)?, half(2)?.into());
                Record::KernelSymbol { address, len, name: text(16)?, is_poked }
            }
            PERF_RECORD_BPF_EVENT if number::<2>(body, 0)? as u32 == PERF_BPF_EVENT_PROG_LOAD => {
                Record::BpfLoad { id: half(1)? }
            }
            PERF_RECORD_AUX => {
                let (size, flags) = (word(1)?, word(2)?);
                let has = |flag| flags & u64::from(flag) != 0;
                if let Some(&cause) =
                    Cause::ALL.get(usize::from((flags >> CAUSE_SHIFT) as u8).wrapping_sub(1))
                {
                    Record::Gap { cause, bytes: (size > 0).then_some(size), has_overflow: true }
                } else {
                    if !has(PERF_AUX_FLAG_OVERWRITE) {
                        visit(Record::Announced(size), origin);
                    }
                    if has(PERF_AUX_FLAG_PARTIAL) {
                        visit(Record::Holes, origin);
                    }
                    if !has(PERF_AUX_FLAG_TRUNCATED) {
                        return Some(());
                    }
                    Record::Gap { cause: Cause::GuestBufferFull, bytes: None, has_overflow: false }
                }
            }
            PERF_RECORD_LOST => Record::LostRecords(word(1)?),
            PERF_RECORD_LOST_SAMPLES => Record::LostSamples(word(0)?),
            0 | 128.. => return None,
            _ => return Some(()),
        };
        visit(record, origin);
        Some(())
    }

    /// Puts trace that was compressed into a file, and gives its offset there.
    fn keep(&mut self, trace: &[u8]) -> Option<u64> {
        if trace.is_empty() {
            return Some(0);
        }
        let mut keep = || -> io::Result<u64> {
            let file = match &mut self.unpacked {
                Some(file) => file,
                none => none.insert(tempfile::tempfile()?),
            };
            let offset = file.stream_position()?;
            file.write_all(trace).map(|()| offset)
        };
        let no_room = "its compressed samples do not fit in TMPDIR, and the rest is left out";
        keep().inspect_err(|_| self.problem = Some(no_room)).ok()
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
            ..self.format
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
    fn sample<'a>(&self, body: &'a [u8]) -> Option<(&'a [u8], Origin)> {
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
        while let Some(word) = words.next().filter(|_| attr.has(PERF_SAMPLE_AUX)) {
            if word == 8 * words.len() as u64 {
                break;
            }
        }
        let len = if attr.has(PERF_SAMPLE_AUX) { 8 * words.len() } else { 0 };
        Some((&body[body.len() - len..], Origin::new(ids, time, cpu)))
    }
}

/// A body's words and its half-words, by their index.
fn fields(body: &[u8]) -> (impl Fn(usize) -> Option<u64>, impl Fn(usize) -> Option<u32>) {
    (|index| number::<8>(body, 8 * index), |index| Some(number::<4>(body, 4 * index)? as u32))
}

/// `perf kvm` describes its guests too, whose addresses are not the traced machine's.
fn is_of_a_guest(misc: u32) -> bool {
    [PERF_RECORD_MISC_GUEST_KERNEL, PERF_RECORD_MISC_GUEST_USER]
        .contains(&(misc & PERF_RECORD_MISC_CPUMODE_MASK))
}

impl Header {
    const SIZE: usize = 8;

    fn parse(bytes: &[u8]) -> Option<Self> {
        Some(Self {
            kind: number::<4>(bytes, 0)? as u32,
            misc: number::<2>(bytes, 4)? as u32,
            body_len: (number::<2>(bytes, 6)? as usize).checked_sub(Self::SIZE)?,
        })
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

//! The `data` file. Its header counts only complete records, so it is readable at any moment.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use perf_event_open_sys::bindings::*;
use pt::encoder::Config;

use super::builder::ByteBuilder;
use super::{DATA_OFFSET, FEATURES_OFFSET, HeaderInfo};
use crate::format::{HEADER_SIZE, MAGIC, user_record};

/// The largest attribute that perf 6.1 takes.
const ATTR_SIZE: u64 = 128;
const DATA_SIZE_OFFSET: u64 = DATA_OFFSET + 8;

/// Any number above the kernel's fixed ones will do for the PMU.
const PT_TYPE: u32 = 8;

// The bits of an intel_pt event's config.
const PASS_THROUGH: u64 = 1;
const CYC: u64 = 1 << 1;
const MTC: u64 = 1 << 9;
const TSC: u64 = 1 << 10;
const NO_RETURN_COMPRESSION: u64 = 1 << 11;
const BRANCHES: u64 = 1 << 13;
const MTC_FREQUENCY: u64 = 0xF << 14;

// An attribute's flags.
const EXCLUDE_USER: u64 = 1 << 4;
const EXCLUDE_KERNEL: u64 = 1 << 5;
const SAMPLE_ID_ALL: u64 = 1 << 18;

// perf's feature bits.
const HEADER_ARCH: u8 = 6;
const HEADER_NRCPUS: u8 = 7;
const HEADER_EVENT_DESC: u8 = 12;
const HEADER_AUXTRACE: u8 = 18;

/// Small records are buffered up to this size, or until the next trace.
const FLUSH_THRESHOLD: usize = 64 << 10;

pub struct DataFile {
    file: File,
    pub header_info: HeaderInfo,
    /// Each event's attribute and name. The trace comes first, if there is one.
    events: Vec<(Vec<u8>, String)>,
    start: u64,
    size: u64,
    pending: Vec<u8>,
}

impl DataFile {
    pub fn create(file: File, header_info: HeaderInfo) -> io::Result<Self> {
        let events = events(&header_info);
        let mut new = Self { file, header_info, events, start: 0, size: 0, pending: Vec::new() };
        let (count, ids_size) = (new.events.len() as u64, 8 * u64::from(new.header_info.cpus));
        let attrs = HEADER_SIZE + count * ids_size;
        new.start = attrs + count * (ATTR_SIZE + 16);
        let sections = [attrs, new.start - attrs, new.start, 0, 0, 0];
        let mut header = ByteBuilder(MAGIC.into())
            .u64s([HEADER_SIZE, ATTR_SIZE + 16])
            .u64s(sections)
            .u64s([0; 4]);
        header = header.u64s((0..new.events.len()).flat_map(|event| new.ids(event)));
        for (event, (attr, _)) in (0..).zip(&new.events) {
            header = header.padded(attr).u64s([HEADER_SIZE + event * ids_size, ids_size]);
        }
        new.file.write_all_at(&header.0, 0)?;
        new.add_auxtrace_info();
        new.flush().map(|()| new)
    }

    /// The ID of an event on a CPU.
    pub fn id(&self, event: usize, cpu: u8) -> u64 {
        1 + event as u64 * u64::from(self.header_info.cpus) + u64::from(cpu)
    }

    fn ids(&self, event: usize) -> impl Iterator<Item = u64> {
        (0..self.header_info.cpus).map(move |cpu| self.id(event, cpu))
    }

    pub fn sampler_event(&self, sampler: usize) -> usize {
        sampler + usize::from(self.header_info.config.is_some())
    }

    fn add_auxtrace_info(&mut self) {
        const NO_THREAD: u64 = u64::MAX;
        let HeaderInfo { cpus, conversion, config: Some(config), .. } = self.header_info else {
            return;
        };
        // One record for each event, because a record's size is limited.
        for event in 0..self.events.len() {
            let entries =
                (0..).zip(self.ids(event)).flat_map(|(cpu, id)| [id, cpu, cpu, NO_THREAD]);
            let index =
                ByteBuilder::record(user_record::ID_INDEX, 0).u64s([cpus.into()]).u64s(entries);
            self.pending.extend(index.finish_record());
        }
        let (has_time, switches, snapshots, per_cpu, filter_length) = (1, 0, 0, 1, 0);
        let info = ByteBuilder::record(user_record::AUXTRACE_INFO, 0)
            .u64s([
                user_record::INTEL_PT,
                PT_TYPE.into(),
                conversion.shift.into(),
                conversion.multiplier,
                conversion.zero,
            ])
            .u64s([
                has_time,
                TSC,
                NO_RETURN_COMPRESSION,
                switches,
                snapshots,
                per_cpu,
                MTC,
                MTC_FREQUENCY,
            ])
            .u64s([
                config.clock.tsc_per_crystal_tick.into(),
                1,
                CYC,
                config.clock.core_bus_ratio.into(),
            ])
            .u64s([filter_length, 0]);
        self.pending.extend(info.finish_record());
    }

    pub fn add(&mut self, record: ByteBuilder) {
        self.pending.extend(record.finish_record());
    }

    /// Whether it is time to [`flush`](Self::flush).
    pub fn is_due(&self) -> bool {
        self.pending.len() >= FLUSH_THRESHOLD
    }

    /// Writes an AUXTRACE record. `position` is its offset in the CPU's stream, and `tsc` is its
    /// reference time.
    pub fn add_trace(&mut self, cpu: u8, position: u64, tsc: u64, bytes: &[u8]) -> io::Result<()> {
        let size = bytes.len().next_multiple_of(8) as u64;
        let header = ByteBuilder::record(user_record::AUXTRACE, 0).u64s([size, position, tsc]);
        self.pending.extend(header.u32s([cpu.into(), u32::MAX, cpu.into(), 0]).finish_record());
        self.pending = ByteBuilder(std::mem::take(&mut self.pending)).padded(bytes).0;
        self.flush()
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.file.write_all_at(&self.pending, self.start + self.size)?;
        self.size += self.pending.len() as u64;
        self.pending.clear();
        self.file.write_all_at(&self.size.to_le_bytes(), DATA_SIZE_OFFSET)
    }

    /// Adds the features, which must follow the last record.
    pub fn finish(&mut self) -> io::Result<()> {
        self.flush()?;
        let cpus = u32::from(self.header_info.cpus);
        let mut names = ByteBuilder::default().u32s([self.events.len() as u32, ATTR_SIZE as u32]);
        for (event, (attr, name)) in self.events.iter().enumerate() {
            names.0.extend(attr);
            names = names.u32s([cpus]).header_string(name).u64s(self.ids(event));
        }
        let mut features = vec![
            (HEADER_ARCH, ByteBuilder::default().header_string("x86_64")),
            (HEADER_NRCPUS, ByteBuilder::default().u32s([cpus, cpus])),
            (HEADER_EVENT_DESC, names),
        ];
        features.extend(
            self.header_info.config.map(|_| (HEADER_AUXTRACE, ByteBuilder::default().u64s([0]))),
        );
        let end = self.start + self.size;
        let (mut table, mut bodies) = (ByteBuilder::default(), Vec::new());
        for (_, body) in &features {
            table = table
                .u64s([end + (16 * features.len() + bodies.len()) as u64, body.0.len() as u64]);
            bodies.extend(&body.0);
        }
        self.file.write_all_at(&[table.0, bodies].concat(), end)?;
        let bits = features.iter().fold(0u64, |bits, feature| bits | 1 << feature.0);
        self.file.write_all_at(&bits.to_le_bytes(), FEATURES_OFFSET)
    }
}

fn events(header_info: &HeaderInfo) -> Vec<(Vec<u8>, String)> {
    let common = PERF_SAMPLE_IDENTIFIER
        | PERF_SAMPLE_IP
        | PERF_SAMPLE_TID
        | PERF_SAMPLE_TIME
        | PERF_SAMPLE_CPU;
    let attr = |kind: u32, config, period, fields, flags, aux_size| {
        let start = ByteBuilder::default().u32s([kind, ATTR_SIZE as u32]);
        let attr =
            start.u64s([config, period, u64::from(common | fields), 0, SAMPLE_ID_ALL | flags]);
        attr.u64s([0; 8]).u32s([aux_size, 0]).u64s([0]).0
    };
    let trace = header_info.config.map(|config| {
        let flags = if config.user { 0 } else { EXCLUDE_USER }
            | if config.kernel { 0 } else { EXCLUDE_KERNEL };
        (attr(PT_TYPE, pt_config(&config), 1, 0, flags, 0), "intel_pt//".into())
    });
    let samplers = header_info.samplers.iter().map(|options| {
        let aux = if options.size > 0 { PERF_SAMPLE_AUX } else { 0 };
        let fields = PERF_SAMPLE_ADDR | PERF_SAMPLE_PERIOD | PERF_SAMPLE_CALLCHAIN | aux;
        let clock = PERF_COUNT_SW_CPU_CLOCK.into();
        (
            attr(PERF_TYPE_SOFTWARE, clock, options.period, fields, 0, options.size as u32),
            options.name.clone(),
        )
    });
    trace.into_iter().chain(samplers).collect()
}

fn pt_config(config: &Config) -> u64 {
    let mtc =
        config.mtc_frequency.map_or(0, |it| MTC | u64::from(it) << MTC_FREQUENCY.trailing_zeros());
    let flags = [
        (config.tsc, TSC),
        (config.cyc_threshold.is_some(), CYC),
        (!config.compress_returns, NO_RETURN_COMPRESSION),
    ];
    flags
        .into_iter()
        .filter(|flag| flag.0)
        .fold(PASS_THROUGH | BRANCHES | mtc, |bits, flag| bits | flag.1)
}

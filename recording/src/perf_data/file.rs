//! The `data` file. Its header counts only what has been written whole, so it is readable throughout.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use perf_event_open_sys::bindings::*;
use pt::encoder::Config;

use super::record::Fields;
use super::{DATA_OFFSET, Description};
use crate::format::{HEADER_SIZE, MAGIC, tool};

/// The largest attribute that perf 6.1 takes.
const ATTR_SIZE: u64 = 128;
const DATA_SIZE_OFFSET: u64 = DATA_OFFSET + 8;
const FEATURES_OFFSET: u64 = 72;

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

// The numbers of features.
const ARCH: u8 = 6;
const CPU_COUNT: u8 = 7;
const EVENT_NAMES: u8 = 12;
const AUXTRACE_INDEX: u8 = 18;

/// Small records wait until there are this many bytes of them, or some trace.
const BATCH: usize = 64 << 10;

pub struct DataFile {
    file: File,
    pub description: Description,
    /// Each event's attribute and name. The trace comes first, if there is one.
    events: Vec<(Vec<u8>, String)>,
    start: u64,
    size: u64,
    pending: Vec<u8>,
}

impl DataFile {
    pub fn create(file: File, description: Description) -> io::Result<Self> {
        let events = events(&description);
        let mut new = Self { file, description, events, start: 0, size: 0, pending: Vec::new() };
        let (count, ids_size) = (new.events.len() as u64, 8 * u64::from(new.description.cpus));
        let attrs = HEADER_SIZE + count * ids_size;
        new.start = attrs + count * (ATTR_SIZE + 16);
        let sections = [attrs, new.start - attrs, new.start, 0, 0, 0];
        let mut header =
            Fields(MAGIC.into()).words([HEADER_SIZE, ATTR_SIZE + 16]).words(sections).words([0; 4]);
        header = header.words((0..new.events.len()).flat_map(|event| new.ids(event)));
        for (event, (attr, _)) in (0..).zip(&new.events) {
            header = header.padded(attr).words([HEADER_SIZE + event * ids_size, ids_size]);
        }
        new.file.write_all_at(&header.0, 0)?;
        new.describe_trace();
        new.flush().map(|()| new)
    }

    /// The ID of an event on a CPU.
    pub fn id(&self, event: usize, cpu: u8) -> u64 {
        1 + event as u64 * u64::from(self.description.cpus) + u64::from(cpu)
    }

    fn ids(&self, event: usize) -> impl Iterator<Item = u64> {
        (0..self.description.cpus).map(move |cpu| self.id(event, cpu))
    }

    pub fn sampler_event(&self, sampler: usize) -> usize {
        sampler + usize::from(self.description.config.is_some())
    }

    fn describe_trace(&mut self) {
        const NO_THREAD: u64 = u64::MAX;
        let Description { cpus, conversion, config: Some(config), .. } = self.description else {
            return;
        };
        // One record can hold only so many.
        for event in 0..self.events.len() {
            let entries =
                (0..).zip(self.ids(event)).flat_map(|(cpu, id)| [id, cpu, cpu, NO_THREAD]);
            let index = Fields::record(tool::ID_INDEX, 0).words([cpus.into()]).words(entries);
            self.pending.extend(index.sealed());
        }
        let (has_time, switches, snapshots, per_cpu, filter_length) = (1, 0, 0, 1, 0);
        let info = Fields::record(tool::AUXTRACE_INFO, 0)
            .words([
                tool::INTEL_PT,
                PT_TYPE.into(),
                conversion.shift.into(),
                conversion.multiplier,
                conversion.zero,
            ])
            .words([
                has_time,
                TSC,
                NO_RETURN_COMPRESSION,
                switches,
                snapshots,
                per_cpu,
                MTC,
                MTC_FREQUENCY,
            ])
            .words([
                config.clock.tsc_per_crystal_tick.into(),
                1,
                CYC,
                config.clock.core_bus_ratio.into(),
            ])
            .words([filter_length, 0]);
        self.pending.extend(info.sealed());
    }

    pub fn add(&mut self, record: Fields) {
        self.pending.extend(record.sealed());
    }

    /// Whether it is time to [`flush`](Self::flush).
    pub fn is_due(&self) -> bool {
        self.pending.len() >= BATCH
    }

    /// `position` is how much of the CPU's trace came before, and `tsc` a time near this part's.
    pub fn add_trace(&mut self, cpu: u8, position: u64, tsc: u64, bytes: &[u8]) -> io::Result<()> {
        let size = bytes.len().next_multiple_of(8) as u64;
        let header = Fields::record(tool::AUXTRACE, 0).words([size, position, tsc]);
        self.pending.extend(header.halves([cpu.into(), u32::MAX, cpu.into(), 0]).sealed());
        self.pending = Fields(std::mem::take(&mut self.pending)).padded(bytes).0;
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
        let cpus = u32::from(self.description.cpus);
        let mut names = Fields::default().halves([self.events.len() as u32, ATTR_SIZE as u32]);
        for (event, (attr, name)) in self.events.iter().enumerate() {
            names.0.extend(attr);
            names = names.halves([cpus]).counted_text(name).words(self.ids(event));
        }
        let mut features = vec![
            (ARCH, Fields::default().counted_text("x86_64")),
            (CPU_COUNT, Fields::default().halves([cpus, cpus])),
            (EVENT_NAMES, names),
        ];
        features.extend(
            self.description.config.map(|_| (AUXTRACE_INDEX, Fields::default().words([0]))),
        );
        let end = self.start + self.size;
        let (mut table, mut bodies) = (Fields::default(), Vec::new());
        for (_, body) in &features {
            table = table
                .words([end + (16 * features.len() + bodies.len()) as u64, body.0.len() as u64]);
            bodies.extend(&body.0);
        }
        self.file.write_all_at(&[table.0, bodies].concat(), end)?;
        let bits = features.iter().fold(0u64, |bits, feature| bits | 1 << feature.0);
        self.file.write_all_at(&bits.to_le_bytes(), FEATURES_OFFSET)
    }
}

fn events(description: &Description) -> Vec<(Vec<u8>, String)> {
    let common = PERF_SAMPLE_IDENTIFIER
        | PERF_SAMPLE_IP
        | PERF_SAMPLE_TID
        | PERF_SAMPLE_TIME
        | PERF_SAMPLE_CPU;
    let attr = |kind: u32, config, period, fields, flags, aux_size| {
        let start = Fields::default().halves([kind, ATTR_SIZE as u32]);
        let attr =
            start.words([config, period, u64::from(common | fields), 0, SAMPLE_ID_ALL | flags]);
        attr.words([0; 8]).halves([aux_size, 0]).words([0]).0
    };
    let trace = description.config.map(|config| {
        let flags = if config.user { 0 } else { EXCLUDE_USER }
            | if config.kernel { 0 } else { EXCLUDE_KERNEL };
        (attr(PT_TYPE, pt_config(&config), 1, 0, flags, 0), "intel_pt//".into())
    });
    let samplers = description.samplers.iter().map(|options| {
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

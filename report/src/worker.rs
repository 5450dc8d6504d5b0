//! Decodes one part of a stream, on whichever thread is free.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;

use pt::decode::{Code, Decoder, Ending, Fault, Happening, Run, Visitor};
use pt::packet::{self, Packet};
use recording::format::Conversion;

use super::functions::Functions;
use super::input::Input;
use super::machine::{Machine, Stretch};
use super::stream::Stream;
use crate::perf_data::Origin;

/// How much more is read at a time in search of the PSB+ that ends a part, and how far at most.
const LOOK_AHEAD: u64 = 32 << 10;
const MAX_LOOK_AHEAD: usize = 128 << 20;
pub const STATUS_SIZE: usize = 256;

/// Beyond so many stretches of code, a worker starts afresh with the next part.
const MAX_STRETCHES: usize = 1 << 16;
const MAX_OPEN_FILES: usize = 8;

/// What call stacks are made from.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub event: Event,
    /// When it began, in nanoseconds.
    pub time: u64,
    /// The time by which its task and its code were looked up.
    pub sought: u64,
}

#[derive(Clone, Copy, Debug)]
pub enum Event {
    /// Instructions of one function, from `ip` on. `next` is the address after the last.
    Stay {
        ip: u64,
        site: u32,
        instructions: u32,
        ending: Ending,
        next: u64,
    },
    /// An interrupt or exception, before the instruction at this address.
    Interrupt(u64),
    Paused,
    Resumed,
    /// The trace goes on where it cannot be followed.
    Lost,
    Gap,
}

/// A stretch of a part that could not be followed.
pub struct Span {
    pub fault: Fault,
    pub address: Option<u64>,
    /// What was mapped there.
    pub object: Option<u32>,
    pub offset: u64,
    pub bytes: u64,
}

/// What is wanted beyond the counts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    None,
    Steps,
    Listing,
}

/// What a part holds.
#[derive(Default)]
pub struct Findings {
    /// The bytes from its first PSB to the next part's.
    pub bytes: u64,
    pub ends_inside_a_packet: bool,
    pub packets: BTreeMap<&'static str, u64>,
    /// By the site's number.
    pub instructions: Vec<u64>,
    pub spans: Vec<Span>,
    /// The bytes of trace in code that is not at hand, by the object that was mapped there.
    pub missing: BTreeMap<Option<u32>, u64>,
    pub steps: Vec<Step>,
    /// The address of each instruction.
    pub listing: Vec<u8>,
}

pub struct Worker<'a> {
    input: &'a Input,
    functions: &'a Functions,
    detail: Detail,
    decoder: Decoder,
    known: Known,
}

/// The stretches that a decoder knows by their places here.
#[derive(Default)]
struct Known {
    ids: HashMap<Stretch, u64>,
    stretches: Vec<Stretch>,
    /// By their objects.
    files: HashMap<u32, Option<File>>,
}

impl<'a> Worker<'a> {
    pub fn new(input: &'a Input, functions: &'a Functions, detail: Detail) -> Self {
        let decoder = Decoder::new(input.format.rates);
        Self { input, functions, detail, decoder, known: Known::default() }
    }

    /// Decodes from each PSB in `len` bytes at `start`.
    pub fn decode(&mut self, stream: &Stream, start: u64, len: u64) -> io::Result<Findings> {
        if self.known.stretches.len() > MAX_STRETCHES {
            *self = Self::new(self.input, self.functions, self.detail);
        }
        let (mut bytes, limit) = (Vec::new(), len as usize);
        stream.read(start, len + LOOK_AHEAD, &mut bytes)?;
        let has_psb = packet::find_psb(&bytes).is_some_and(|at| at < limit);
        let mut searched = limit;
        while has_psb && start + (bytes.len() as u64) < stream.len() && bytes.len() < MAX_LOOK_AHEAD
        {
            if packet::find_psb(&bytes[searched..bytes.len() - STATUS_SIZE]).is_some() {
                break;
            }
            searched = bytes.len() - STATUS_SIZE - packet::PSB.len();
            stream.read(start + bytes.len() as u64, LOOK_AHEAD, &mut bytes)?;
        }
        let (context, conversion) = (&Cell::default(), self.input.format.conversion);
        let Self { input: Input { machine, .. }, functions, known, .. } = self;
        let mut code = Lookup {
            machine,
            functions,
            known,
            origin: stream.origin,
            conversion,
            context,
            steady: 0..0,
            epoch: None,
            located: None,
        };
        let mut tally = Tally {
            findings: Findings::default(),
            common: Default::default(),
            detail: self.detail,
            start,
            conversion,
            machine,
            context,
            time: 0,
            missing: None,
        };
        let decoded = self.decoder.decode(&bytes, limit, stream.reference, &mut code, &mut tally);
        let common = COMMON.map(Packet::name).into_iter().zip(tally.common).filter(|it| it.1 > 0);
        common.for_each(|(name, count)| *tally.findings.packets.entry(name).or_default() += count);
        Ok(Findings { bytes: decoded.len() as u64, ..tally.findings })
    }
}

/// The process and the time that code is looked up for.
#[derive(Clone, Copy, Default)]
struct Context {
    pid: u32,
    time: u64,
}

struct Lookup<'a> {
    machine: &'a Machine,
    functions: &'a Functions,
    known: &'a mut Known,
    origin: Origin,
    conversion: Option<Conversion>,
    context: &'a Cell<Context>,
    /// The times that have the same process and the same code.
    steady: Range<u64>,
    epoch: Option<(u32, [usize; 3])>,
    located: Option<Stretch>,
}

impl Code for Lookup<'_> {
    /// A trace without time is decoded against the machine as it was left.
    fn seek(&mut self, tsc: Option<u64>) -> bool {
        let time = tsc.zip(self.conversion).map_or(u64::MAX - 1, |(tsc, it)| it.nanoseconds(tsc));
        if self.steady.contains(&time) {
            self.context.update(|it| Context { time, ..it });
            return false;
        }
        self.steady = 0..u64::MAX;
        let (pid, _) = self.machine.tasks.running(self.origin, time, &mut self.steady);
        self.context.set(Context { pid, time });
        let epoch = self.machine.epoch(pid, time, &mut self.steady);
        self.epoch.replace(epoch) != Some(epoch)
    }

    fn extent(&mut self, ip: u64) -> (u64, usize) {
        let Context { pid, time } = self.context.get();
        let located = self.machine.locate(pid, ip, time);
        self.located = located.map(|it| it.1);
        located.map_or((ip, 1), |(start, stretch)| (start, stretch.len))
    }

    fn locate(&mut self, _: u64) -> Option<u64> {
        let (stretch, Known { ids, stretches, .. }) = (self.located?, &mut *self.known);
        self.machine.objects[stretch.object as usize].found(&self.machine.search).ok()?;
        Some(*ids.entry(stretch).or_insert_with(|| {
            stretches.push(stretch);
            stretches.len() as u64 - 1
        }))
    }

    fn read(&mut self, id: u64) -> Vec<u8> {
        let (stretch, files) = (self.known.stretches[id as usize], &mut self.known.files);
        if files.len() > MAX_OPEN_FILES {
            files.clear();
        }
        self.machine.read(stretch, files.entry(stretch.object).or_default())
    }

    fn function(&mut self, id: u64, offset: usize) -> u32 {
        let stretch = self.known.stretches[id as usize];
        let object = &self.machine.objects[stretch.object as usize];
        let offset = stretch.offset.saturating_add(offset as u64);
        let function = object.function_at(&self.machine.search, offset);
        self.functions.number(stretch.object, &object.name, function, offset)
    }
}

/// The packets that are too many to count by name.
const COMMON: [Packet; 5] =
    [Packet::Tnt(0), Packet::Tip(0), Packet::Mtc(0), Packet::Cyc(0), Packet::Pad];

struct Tally<'a> {
    findings: Findings,
    common: [u64; COMMON.len()],
    detail: Detail,
    start: u64,
    conversion: Option<Conversion>,
    machine: &'a Machine,
    context: &'a Cell<Context>,
    time: u64,
    /// The object whose code the trace is in without its being at hand, and since which offset.
    missing: Option<(Option<u32>, usize)>,
}

impl Tally<'_> {
    fn step(&mut self, event: Event) {
        if self.detail == Detail::Steps {
            self.findings.steps.push(Step {
                event,
                time: self.time,
                sought: self.context.get().time,
            });
        }
    }

    #[inline(never)]
    fn describe(&mut self, run: Run<'_>) {
        let mut end = run.ip;
        for &len in run.lengths {
            if self.detail == Detail::Listing {
                _ = writeln!(self.findings.listing, "{end:x}");
            }
            end = end.wrapping_add(len.into());
        }
        let count = run.lengths.len() as u32;
        if let Some(Step { event, sought, .. }) = self.findings.steps.last_mut()
            && let Event::Stay { site, instructions, ending, next, .. } = event
            && let Ending::None | Ending::Conditional | Ending::Jump | Ending::IndirectJump = ending
            && (*site, *sought) == (run.function, self.context.get().time)
            && *instructions < 1 << 31
        {
            (*instructions, *ending, *next) = (*instructions + count, run.ending, end);
        } else {
            let Run { ip, function: site, ending, .. } = run;
            self.step(Event::Stay { ip, site, instructions: count, ending, next: end });
        }
    }

    fn object_at(&self, address: u64) -> Option<u32> {
        let Context { pid, time } = self.context.get();
        Some(self.machine.locate(pid, address, time)?.1.object)
    }

    fn count_missing(&mut self, until: usize) -> bool {
        let Some((object, since)) = self.missing.take() else { return false };
        *self.findings.missing.entry(object).or_default() += until.saturating_sub(since) as u64;
        true
    }
}

impl Visitor for Tally<'_> {
    #[inline(always)]
    fn packet(&mut self, packet: &Packet) {
        match COMMON
            .iter()
            .position(|it| std::mem::discriminant(it) == std::mem::discriminant(packet))
        {
            Some(index) => self.common[index] += 1,
            None => *self.findings.packets.entry(packet.name()).or_default() += 1,
        }
    }

    #[inline(always)]
    fn run(&mut self, run: Run<'_>) {
        let (counts, site) = (&mut self.findings.instructions, run.function as usize);
        if site >= counts.len() {
            counts.resize(site + 1, 0);
        }
        counts[site] += run.lengths.len() as u64;
        if self.detail != Detail::None {
            self.describe(run);
        }
    }

    fn happening(&mut self, happening: Happening) {
        match happening {
            Happening::Time(tsc) if self.detail == Detail::Steps => {
                self.time = self.time.max(self.conversion.map_or(tsc, |it| it.nanoseconds(tsc)));
            }
            Happening::Time(_) => {}
            Happening::Interrupt(address) => self.step(Event::Interrupt(address)),
            Happening::Paused => self.step(Event::Paused),
            Happening::Resumed => self.step(Event::Resumed),
            Happening::Gap => self.step(Event::Gap),
            Happening::Lost(fault, address, offset) => {
                self.step(if fault == Fault::BadPacket { Event::Gap } else { Event::Lost });
                let object = address.and_then(|it| self.object_at(it));
                self.missing = (fault == Fault::NoCode).then_some((object, offset));
                let offset = self.start + offset as u64;
                self.findings.spans.push(Span { fault, address, object, offset, bytes: 0 });
            }
            Happening::StillLost(address, offset) => {
                if self.count_missing(offset) {
                    self.missing = Some((self.object_at(address), offset));
                }
            }
            Happening::Found(offset) => {
                self.count_missing(offset);
                if let Some(span) = self.findings.spans.last_mut() {
                    span.bytes = (self.start + offset as u64).saturating_sub(span.offset);
                }
            }
            Happening::Cut(_) => self.findings.ends_inside_a_packet = true,
        }
    }
}

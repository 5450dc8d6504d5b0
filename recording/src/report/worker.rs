//! Decodes one part of a stream, on whichever thread is free.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};
use std::io::{self, Write};
use std::sync::Mutex;

use pt::decode::{Code, Decoder, Ending, Fault, Happening, Run, Visitor};
use pt::packet::{self, Packet};
use sync::lock;

use super::input::{Input, Stream};
use super::world::{PageKey, World};
use crate::perf_data::Conversion;
use crate::perf_data::read::Origin;

/// How much more is read at a time in search of the PSB+ that ends a part, and how far at most.
const LOOK_AHEAD: u64 = 32 << 10;
const MAX_LOOK_AHEAD: usize = 128 << 20;
const STATUS_SIZE: usize = 256;

/// Gives each function a number that all threads share.
#[derive(Default)]
pub struct Functions(Mutex<(HashMap<Names, u32>, Vec<Names>)>);

/// Of a function, and of its file.
type Names = (String, String);

impl Functions {
    fn number(&self, (name, file): (Option<&str>, &str)) -> u32 {
        let key = (name.map_or_else(|| format!("[{file}]"), str::to_owned), file.to_owned());
        let (numbers, names) = &mut *lock(&self.0);
        *numbers.entry(key).or_insert_with_key(|key| {
            names.push(key.clone());
            names.len() as u32 - 1
        })
    }

    pub fn names(&self, number: u32) -> Names {
        lock(&self.0).1[number as usize].clone()
    }
}

/// How a function was come to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entry {
    Called,
    ReturnedTo,
    JumpedTo,
}

/// Stands for the target of a call or a return, until it runs an instruction.
pub const UNBEGUN: u32 = u32::MAX;

/// A stay in one function.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub entry: Entry,
    pub function: u32,
    pub in_kernel: bool,
    pub task: (u32, u32),
    pub instructions: u32,
    /// When it began, in nanoseconds.
    pub time: u64,
}

/// A stretch of a part that could not be followed.
pub struct Span {
    pub fault: Fault,
    pub address: Option<u64>,
    pub offset: u64,
    pub bytes: u64,
}

/// What is wanted beyond the counts.
#[derive(Clone, Copy, Default)]
pub struct Detail {
    pub steps: bool,
    pub listing: bool,
}

/// What a part holds.
#[derive(Default)]
pub struct Findings {
    pub packets: BTreeMap<&'static str, u64>,
    /// By the function's number.
    pub instructions: Vec<u64>,
    pub spans: Vec<Span>,
    pub steps: Vec<Step>,
    /// The address of each instruction.
    pub listing: Vec<u8>,
}

pub struct Worker<'a> {
    input: &'a Input,
    functions: &'a Functions,
    detail: Detail,
    decoder: Decoder,
    /// The pages that the decoder knows by their places here.
    pages: (HashMap<PageKey, u64>, Vec<PageKey>),
}

impl<'a> Worker<'a> {
    pub fn new(input: &'a Input, functions: &'a Functions, detail: Detail) -> Self {
        Self {
            input,
            functions,
            detail,
            decoder: Decoder::new(input.format.rates),
            pages: Default::default(),
        }
    }

    /// Decodes from each PSB in `len` bytes at `start`.
    pub fn decode(&mut self, stream: &Stream, start: u64, len: u64) -> io::Result<Findings> {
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
        let (task, conversion) = (Cell::default(), self.input.format.conversion);
        let Self { input: Input { world, .. }, functions, pages, .. } = self;
        let mut code = Lookup {
            world,
            functions,
            pages,
            origin: stream.origin,
            conversion,
            task: &task,
            time: 0,
            epoch: None,
        };
        let (findings, common) = Default::default();
        let mut tally = Tally {
            findings,
            common,
            detail: self.detail,
            start,
            conversion,
            task: &task,
            time: 0,
            entry: None,
        };
        self.decoder.decode(&bytes, limit, stream.reference, &mut code, &mut tally);
        tally.note_unbegun_entry();
        let common = COMMON.map(Packet::name).into_iter().zip(tally.common).filter(|it| it.1 > 0);
        tally.findings.packets.extend(common);
        Ok(tally.findings)
    }
}

struct Lookup<'a> {
    world: &'a World,
    functions: &'a Functions,
    pages: &'a mut (HashMap<PageKey, u64>, Vec<PageKey>),
    origin: Origin,
    conversion: Option<Conversion>,
    task: &'a Cell<(u32, u32)>,
    time: u64,
    epoch: Option<(u32, usize, usize)>,
}

impl Code for Lookup<'_> {
    /// A trace without time is decoded against the world as it was left.
    fn seek(&mut self, tsc: Option<u64>) -> bool {
        self.time = tsc.zip(self.conversion).map_or(u64::MAX, |(tsc, it)| it.nanoseconds(tsc));
        self.task.set(self.world.task(self.origin, self.time));
        let epoch = self.world.epoch(self.task.get().0, self.time);
        self.epoch.replace(epoch) != Some(epoch)
    }

    fn locate(&mut self, page: u64) -> Option<u64> {
        let (key, (ids, keys)) =
            (self.world.locate(self.task.get().0, page, self.time)?, &mut *self.pages);
        Some(*ids.entry(key).or_insert_with(|| {
            keys.push(key);
            keys.len() as u64 - 1
        }))
    }

    fn read(&mut self, id: u64) -> Vec<u8> {
        self.world.read(self.pages.1[id as usize])
    }

    fn function(&mut self, id: u64, offset: usize) -> u32 {
        self.functions.number(self.world.function(self.pages.1[id as usize], offset))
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
    task: &'a Cell<(u32, u32)>,
    time: u64,
    /// How the next run is come to, if not from within its function.
    entry: Option<Entry>,
}

impl Tally<'_> {
    /// Keeps the stack right where something comes between a call or a return and its target.
    fn note_unbegun_entry(&mut self) {
        if let (Some(&last), Some(entry)) = (self.findings.steps.last(), self.entry) {
            let step = Step { entry, function: UNBEGUN, instructions: 0, time: self.time, ..last };
            self.findings.steps.push(step);
        }
    }

    #[inline(never)]
    fn describe(&mut self, run: Run<'_>) {
        if self.detail.listing {
            let mut ip = run.ip;
            for &len in run.lengths {
                _ = writeln!(self.findings.listing, "{ip:x}");
                ip = ip.wrapping_add(len.into());
            }
        }
        let (instructions, task) = (run.lengths.len() as u32, self.task.get());
        match (self.findings.steps.last_mut(), self.entry) {
            _ if !self.detail.steps => {}
            (Some(last), None)
                if (last.function, last.task) == (run.function, task)
                    && last.instructions < 1 << 31 =>
            {
                last.instructions += instructions;
            }
            (_, entry) => {
                let entry = entry.unwrap_or(Entry::JumpedTo);
                self.findings.steps.push(Step {
                    entry,
                    function: run.function,
                    in_kernel: crate::guest::is_kernel_address(run.ip),
                    task,
                    instructions,
                    time: self.time,
                });
            }
        }
        self.entry = match run.ending {
            Ending::Call | Ending::IndirectCall | Ending::FarCall => Some(Entry::Called),
            Ending::Return | Ending::FarReturn => Some(Entry::ReturnedTo),
            _ => None,
        };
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
        let (counts, function) = (&mut self.findings.instructions, run.function as usize);
        if function >= counts.len() {
            counts.resize(function + 1, 0);
        }
        counts[function] += run.lengths.len() as u64;
        if self.detail.steps | self.detail.listing {
            self.describe(run);
        }
    }

    fn happening(&mut self, happening: Happening) {
        match happening {
            Happening::Time(tsc) if self.detail.steps => {
                self.time = self.time.max(self.conversion.map_or(tsc, |it| it.nanoseconds(tsc)));
            }
            Happening::Time(_) => {}
            Happening::Interrupt => {
                self.note_unbegun_entry();
                self.entry = Some(Entry::Called);
            }
            Happening::Resumed => self.entry = None,
            Happening::Lost(fault, address, offset) => {
                self.findings.spans.push(Span {
                    fault,
                    address,
                    offset: self.start + offset as u64,
                    bytes: 0,
                });
            }
            Happening::Found(offset) => {
                let end = self.start + offset as u64;
                self.findings
                    .spans
                    .last_mut()
                    .into_iter()
                    .for_each(|it| it.bytes = end.saturating_sub(it.offset));
            }
        }
    }
}

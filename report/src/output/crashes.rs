//! Shows where each crash came, and what led to it.

use std::collections::{HashMap, VecDeque};
use std::{fmt, io};

use iced_x86::{Decoder, DecoderOptions, Formatter, GasFormatter};
use introspect::is_kernel_address;
use recording::CRASH_FUNCTIONS;
use recording::format::{self, CrashKind};
use serde::Serialize;
use util::text::signal_name;

use crate::call_stack::history::{History, Level, Position, positions};
use crate::call_stack::thread_stack::SYSCALL_LEN;
use crate::call_stack::{Observer, Thread};
use crate::decode::collector::Step;
use crate::decode::functions::Functions;
use crate::source::{Frame, Symbolizer};

/// How many crashes are shown, faults first.
pub const MAX_CRASHES: usize = 100;
const MAX_HISTORY: usize = 12;

/// A process that has died of a signal, an oops or a panic.
#[derive(Debug, Serialize)]
pub struct Crash {
    /// `signal`, `oops` or `panic`.
    pub kind: &'static str,
    /// The name of the task.
    pub comm: String,
    /// Its process.
    pub pid: u32,
    /// The thread that took the signal, or on which the kernel crashed.
    pub tid: u32,
    /// The signal's number.
    pub signal: Option<u8>,
    /// Its name.
    pub signal_name: Option<String>,
    /// In seconds.
    pub time: f64,
    /// The instruction that faulted, or that the signal came at.
    pub instruction: Option<Instruction>,
    /// Innermost first.
    pub stack: Vec<Frame>,
    /// The calls before it, newest last.
    pub last_calls: Vec<Call>,
    /// Likewise the source lines.
    pub last_lines: Vec<Frame>,
}

/// One instruction.
#[derive(Debug, Serialize)]
pub struct Instruction {
    /// In hexadecimal.
    pub address: String,
    /// In AT&T's syntax, unless no code is known there.
    pub text: Option<String>,
}

/// One call.
#[derive(Debug, PartialEq, Serialize)]
pub struct Call {
    /// The function that was called.
    pub callee: Option<String>,
    /// From where.
    pub caller: Frame,
}

/// A thread as it crashed.
#[derive(Default)]
pub struct Snapshot {
    /// That of the instruction at which the kernel was entered.
    address: Option<u64>,
    stack: Vec<Position>,
    history: Level,
}

/// Follows the threads that will crash.
pub struct CrashFinder<'a> {
    functions: &'a Functions,
    /// By the tid: its crashes to come, and its history.
    pending: HashMap<u32, (VecDeque<format::Crash>, History)>,
    found: Vec<(format::Crash, Snapshot)>,
}

impl<'a> CrashFinder<'a> {
    /// `crashes` are in time order.
    pub fn new(crashes: &[format::Crash], functions: &'a Functions) -> Self {
        let mut pending = HashMap::<_, (VecDeque<_>, History)>::new();
        crashes.iter().for_each(|&it| pending.entry(it.tid).or_default().0.push_back(it));
        Self { functions, pending, found: Vec::new() }
    }

    /// Takes the snapshots that are due by `time`, and returns the history if more are to come.
    fn advance(&mut self, thread: &Thread, time: u64) -> Option<&mut History> {
        let (crashes, history) = self.pending.get_mut(&thread.tid)?;
        while let Some(crash) = crashes.pop_front_if(|it| it.time <= time) {
            self.found.push((crash, snapshot(thread, history, crash.kind, self.functions)));
        }
        (!crashes.is_empty()).then_some(history)
    }

    /// Also lists the crashes of threads that the trace does not show.
    pub fn finish(mut self, symbolizer: &mut Symbolizer<'_>) -> Vec<Crash> {
        let untraced = self.pending.into_values().flat_map(|it| it.0);
        self.found.extend(untraced.map(|it| (it, Snapshot::default())));
        self.found.sort_by_key(|(it, _)| (!it.kind.is_fault(), it.time));
        self.found
            .iter()
            .map(|(crash, snapshot)| describe(crash, snapshot, self.functions, symbolizer))
            .collect()
    }
}

impl Observer for CrashFinder<'_> {
    fn step(&mut self, thread: &Thread, step: &Step, _: usize) -> io::Result<()> {
        self.advance(thread, step.lookup_time).into_iter().for_each(|it| it.add(thread, step));
        Ok(())
    }

    fn end(&mut self, thread: &Thread, time: u64) -> io::Result<()> {
        self.advance(thread, time).into_iter().for_each(|it| *it = History::default());
        Ok(())
    }
}

/// The frames from the first of the kernel's crash functions on only report the crash.
pub fn is_crash_function(name: &str) -> bool {
    CRASH_FUNCTIONS.iter().any(|it| it.0 == name)
}

fn snapshot(
    thread: &Thread,
    history: &History,
    kind: CrashKind,
    functions: &Functions,
) -> Snapshot {
    let frames = thread.stack.frames();
    let reports = |label| is_crash_function(&functions.names(label).0);
    let reporting = frames.iter().position(|it| it.in_kernel && it.label().is_some_and(reports));
    let (frames, reporting) = frames.split_at(reporting.unwrap_or(frames.len()));
    // All above the kernel entry of a fault is its handler.
    let entry = frames.iter().rposition(|it| match kind {
        CrashKind::Signal(_) => it.is_kernel_entry() && !it.in_kernel,
        CrashKind::Oops => it.is_interrupt && it.in_kernel,
        CrashKind::Panic => false,
    });
    let (frames, entry) = (&frames[..entry.unwrap_or(frames.len())], entry.map(|it| frames[it]));
    let mut history = history.level(frames.last().map_or(0, |it| it.entries)).clone();
    if let (Some((_, callee @ None)), Some(first)) = (history.calls.back_mut(), reporting.first()) {
        *callee = first.label();
    }
    let in_kernel = frames.last().is_some_and(|it| it.in_kernel);
    history.blocks.retain(|it| is_kernel_address(it.start) == in_kernel);
    history.calls.retain(|it| is_kernel_address(it.0) == in_kernel);
    let address = entry.and_then(|it| {
        Some(it.returns_to?.wrapping_sub(if it.is_interrupt { 0 } else { SYSCALL_LEN }))
    });
    let innermost = address.or(history.blocks.back().map(|it| it.end.wrapping_sub(1)));
    Snapshot { address, stack: positions(frames, innermost).collect(), history }
}

fn describe(
    &format::Crash { time, pid, tid, kind }: &format::Crash,
    snapshot: &Snapshot,
    functions: &Functions,
    symbolizer: &mut Symbolizer<'_>,
) -> Crash {
    // A process may map other code as it dies.
    let (machine, before) = (symbolizer.machine, time.saturating_sub(1));
    let Snapshot { address, stack, history } = snapshot;
    let instruction = address.map(|it| Instruction {
        address: format!("{it:#x}"),
        text: disassemble(symbolizer, pid, it, before),
    });

    let mut stack = stack.clone();
    // A wild jump or return has left its function, and has entered none.
    if let Some(wild) = address.filter(|_| instruction.as_ref().is_some_and(|it| it.text.is_none()))
    {
        if let Some(top) = stack.first_mut().filter(|it| it.address == Some(wild)) {
            top.address = history.blocks.back().map(|it| it.end.wrapping_sub(1));
        }
        stack.insert(0, Position { label: None, address: Some(wild) });
    }
    let stack = symbolizer.stack(&stack, pid, before, functions);

    let (name, signal) = match kind {
        CrashKind::Signal(number) => ("signal", Some(number)),
        CrashKind::Oops => ("oops", None),
        CrashKind::Panic => ("panic", None),
    };
    Crash {
        kind: name,
        comm: machine.threads.name_at((pid, tid), time).into(),
        pid,
        tid,
        signal,
        signal_name: signal.map(|it| signal_name(it.into())),
        time: time as f64 / 1e9,
        instruction,
        stack,
        last_calls: last_calls(history, pid, before, functions, symbolizer),
        last_lines: last_lines(snapshot, pid, before, symbolizer),
    }
}

fn last_calls(
    history: &Level,
    pid: u32,
    time: u64,
    functions: &Functions,
    symbolizer: &mut Symbolizer<'_>,
) -> Vec<Call> {
    let call = |&(next, callee): &(u64, Option<u32>)| Call {
        callee: callee.map(|it| functions.names(it).0.trim_end_matches("@plt").into()),
        caller: symbolizer.frames(pid, next.wrapping_sub(1), time).swap_remove(0),
    };
    let mut calls: Vec<_> = history.calls.iter().map(call).collect();
    // What libraries do within themselves would hide the program's own calls.
    if calls.iter().any(|it| it.caller.is_own()) {
        calls.retain(|it| it.caller.is_own());
    }
    calls.dedup();
    calls.split_off(calls.len().saturating_sub(MAX_HISTORY))
}

fn last_lines(
    snapshot: &Snapshot,
    pid: u32,
    time: u64,
    symbolizer: &mut Symbolizer<'_>,
) -> Vec<Frame> {
    let mut blocks = snapshot.history.blocks.clone();
    blocks.retain(|it| symbolizer.has_own_lines(pid, it.start, time));
    let addresses = blocks.into_iter().flatten().chain(snapshot.address).rev();
    let frames = addresses.map(|it| symbolizer.frames(pid, it, time).swap_remove(0));
    let mut last = None;
    let is_new = |it: &Frame| {
        last.replace((it.source.clone(), it.line)) != Some((it.source.clone(), it.line))
    };
    let lines = frames.filter(Frame::is_own).filter(is_new).take(MAX_HISTORY);
    let mut lines: Vec<_> = lines.map(|it| Frame { inlined: false, ..it }).collect();
    lines.reverse();
    lines
}

fn disassemble(symbolizer: &Symbolizer<'_>, pid: u32, address: u64, time: u64) -> Option<String> {
    let machine = symbolizer.machine;
    let (start, range) = machine.locate(pid, address, time)?;
    let header = machine.dsos[range.dso as usize].read(&machine.finder, &mut None, 0, 5);
    let (bitness, bytes) =
        (if header == b"\x7FELF\x01" { 32 } else { 64 }, machine.read(range, &mut None));
    let bytes = bytes.get((address - start) as usize..).filter(|it| !it.is_empty())?;
    let (mut formatter, mut text) = (GasFormatter::new(), String::new());
    formatter.options_mut().set_uppercase_hex(false);
    formatter.format(
        &Decoder::with_ip(bitness, bytes, address, DecoderOptions::NONE).decode(),
        &mut text,
    );
    Some(text)
}

impl Crash {
    /// Its first line.
    fn heading(&self) -> String {
        let Self { kind, comm, pid, tid, time, .. } = self;
        let thread = if pid == tid { String::new() } else { format!(", thread {tid}") };
        let task = format!("{comm} (pid {pid}{thread})");
        match &self.signal_name {
            Some(signal) => format!("{task} died of {signal} at {time:.6} s"),
            None => format!("Kernel {kind} in {task} at {time:.6} s"),
        }
    }
}

impl fmt::Display for Crash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.heading())?;
        if let Some(Instruction { address, text }) = &self.instruction {
            writeln!(
                f,
                "  instruction  {address}: {}",
                text.as_deref().unwrap_or("no code is known there")
            )?;
        }
        if self.stack.is_empty() {
            writeln!(f, "  The trace does not show it.")?;
        }
        write_list(f, "stack", &self.stack)?;
        write_list(f, "last calls", &self.last_calls)?;
        write_list(f, "last lines", &self.last_lines)
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, from {}", self.callee.as_deref().unwrap_or("unknown code"), self.caller)
    }
}

/// One item on each line, with the title before the first.
pub fn write_list(
    f: &mut fmt::Formatter<'_>,
    title: &str,
    items: &[impl fmt::Display],
) -> fmt::Result {
    let titles = std::iter::once(title).chain(std::iter::repeat(""));
    titles.zip(items).try_for_each(|(title, item)| writeln!(f, "  {title:13}{item}"))
}

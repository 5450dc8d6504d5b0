//! Follows every thread's stack through the steps of all streams, in the order of their times.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::io;
use std::ops::Range;

use introspect::is_kernel_address;
use pt::decode::Ending;

use super::flame_graph::{FlameGraph, MAX_DEPTH};
use super::functions::{Functions, Role, Site};
use super::input::Input;
use super::stack::{Arrival, Stack, Transfer};
use super::suspended::Suspended;
use super::tasks::{Identity, Ids};
use super::timeline::{Timeline, Track};
use super::worker::{Event, Step};

/// Linux's tids are lower. Any other stands for the tasks of an address space, or for all.
const MAX_TID: u32 = 1 << 22;

/// A frame as the pictures have it.
struct Shown {
    /// Its label, if the timeline has room for it.
    timed: Option<u32>,
    began: u64,
    node: u32,
}

#[derive(Default)]
struct Thread {
    stack: Stack,
    shown: Vec<Shown>,
    pid: u32,
    identity: Identity,
    /// Where and when it ran last, and under which name.
    track: Track,
    time: u64,
    /// The node of that name.
    root: Option<u32>,
    blind_spots: u32,
}

/// How far a stream has been followed.
struct Cursor {
    steps: std::vec::IntoIter<Step>,
    time: u64,
    transfer: Transfer,
    has_begun: bool,
    thread: Option<usize>,
    /// The times at which that thread runs, under one name.
    steady: Range<u64>,
    /// How many task switches its CPU has made.
    switches: usize,
}

pub struct Calls<'a> {
    input: &'a Input,
    functions: &'a Functions,
    sites: Vec<Site>,
    cursors: Vec<Cursor>,
    /// The time of each stream's next step.
    queue: BinaryHeap<Reverse<(u64, usize)>>,
    threads: Vec<Thread>,
    /// By the tid, and the CPU for a tid that several may run at once.
    by_tid: HashMap<(u32, Option<u32>), usize>,
    last_thread: Option<usize>,
    suspended: Suspended,
    /// How many streams have begun in mid-run. Any thread may have run in what came before one.
    blind_spots: u32,
    pub flame_graph: FlameGraph,
    pub timeline: Option<Timeline>,
}

impl<'a> Calls<'a> {
    pub fn new(input: &'a Input, functions: &'a Functions, timeline: Option<Timeline>) -> Self {
        let cursor = |_| Cursor {
            steps: Default::default(),
            time: 0,
            transfer: Transfer::Unknown,
            has_begun: false,
            thread: None,
            steady: 0..0,
            switches: 0,
        };
        let (sites, queue, threads, by_tid, suspended, flame_graph) = Default::default();
        Self {
            input,
            functions,
            sites,
            cursors: input.streams.iter().map(cursor).collect(),
            queue,
            threads,
            by_tid,
            last_thread: None,
            suspended,
            blind_spots: 0,
            flame_graph,
            timeline,
        }
    }

    /// Takes the next steps of a stream. None that come later are from before `began`.
    pub fn add(&mut self, stream: usize, began: u64, steps: Vec<Step>) -> io::Result<()> {
        let Some(first) = steps.first().map(|step| step.time) else { return Ok(()) };
        self.follow_while(|calls, next| next < began || calls.cursors[stream].steps.len() > 0)?;
        self.functions.update(&mut self.sites);
        self.queue.push(Reverse((first, stream)));
        self.cursors[stream].steps = steps.into_iter();
        Ok(())
    }

    /// Follows the last steps, and gives the stack of the thread that ran last, innermost last.
    pub fn finish(&mut self) -> io::Result<Vec<String>> {
        self.follow_while(|_, _| true)?;
        for thread in &mut self.threads {
            thread.hide(0, thread.time, self.functions, &mut self.timeline)?;
        }
        let frames = self.last_thread.iter().flat_map(|&it| self.threads[it].stack.frames());
        Ok(frames.filter_map(|it| Some(self.functions.names(it.label()?).0.to_string())).collect())
    }

    fn follow_while(&mut self, goes_on: impl Fn(&Self, u64) -> bool) -> io::Result<()> {
        while let Some(&Reverse((time, stream))) = self.queue.peek()
            && goes_on(self, time)
        {
            self.queue.pop();
            let until = self.queue.peek().map_or(u64::MAX, |next| next.0.0);
            while let Some(step) = self.cursors[stream].steps.next() {
                self.follow(stream, step)?;
                match self.cursors[stream].steps.as_slice().first() {
                    Some(&Step { time, .. }) if time > until || !goes_on(self, time) => {
                        self.queue.push(Reverse((time, stream)));
                        break;
                    }
                    Some(_) => {}
                    None => self.cursors[stream].steps = Default::default(),
                }
            }
        }
        Ok(())
    }

    fn follow(&mut self, stream: usize, step: Step) -> io::Result<()> {
        let cursor = &mut self.cursors[stream];
        cursor.time = cursor.time.max(step.time);
        let has_begun = std::mem::replace(&mut cursor.has_begun, true);
        let (ip, site) = match step.event {
            Event::Stay { ip, site, .. } => (ip, Some(self.sites[site as usize])),
            Event::Interrupt(ip) => (ip, None),
            Event::Resumed if has_begun => return Ok(()),
            event => {
                let transfer = match event {
                    Event::Gap => Transfer::Unknown,
                    Event::Lost => Transfer::Recovery,
                    _ => Transfer::Resumption,
                };
                let last = std::mem::replace(&mut cursor.transfer, transfer);
                let Some(thread) = cursor.thread.take() else { return Ok(()) };
                self.threads[thread].stack.leave(last);
                return self.show(stream, thread, 0);
            }
        };
        self.blind_spots += u32::from(!has_begun);
        let index = self.thread(stream, step, ip, site)?;
        let (cursor, Thread { stack, pid, .. }) =
            (&mut self.cursors[stream], &mut self.threads[index]);
        stack.arrive(
            cursor.transfer,
            &mut Arrival { ip, site, pid: *pid, suspended: &mut self.suspended },
        );
        let (instructions, ending, next) = match step.event {
            Event::Stay { instructions, ending, next, .. } => (instructions, ending, next),
            _ => (0, Ending::FarCall, ip),
        };
        cursor.transfer = match ending {
            Ending::None | Ending::Conditional | Ending::Jump => Transfer::Jump,
            Ending::IndirectJump | Ending::FarJump => Transfer::IndirectJump,
            Ending::Call | Ending::IndirectCall => Transfer::Call(next),
            Ending::Return => Transfer::Return,
            Ending::FarReturn => Transfer::FarReturn,
            Ending::FarCall => {
                stack.open_gate(next);
                Transfer::Entry
            }
        };
        self.show(stream, index, instructions)
    }

    /// The thread whose step this is.
    fn thread(
        &mut self,
        stream: usize,
        step: Step,
        ip: u64,
        site: Option<Site>,
    ) -> io::Result<usize> {
        let (cursor, tasks) = (&mut self.cursors[stream], &self.input.machine.tasks);
        let origin = self.input.streams[stream].origin;
        // perf's records are some way off the switch, which the kernel's trace shows exactly.
        let followed = origin.cpu.filter(|_| {
            self.input.format.has_every_switch && cursor.thread.is_some() && is_kernel_address(ip)
        });
        if let Some(cpu) = followed
            && site.is_some_and(|it| it.is_start && it.role == Role::SwitchesTasks)
        {
            cursor.switches = tasks.switches(cpu, step.time).max(cursor.switches + 1);
            cursor.steady = 0..0;
        }
        if let Some(thread) = cursor.thread.filter(|_| cursor.steady.contains(&step.sought)) {
            self.threads[thread].blind_spots = self.blind_spots;
            return Ok(thread);
        }
        cursor.steady = 0..u64::MAX;
        let by_time = tasks.running(origin, step.sought, &mut cursor.steady);
        let (ids, time) = match followed.and_then(|cpu| tasks.after_switches(cpu, cursor.switches))
        {
            Some((ids, since)) => {
                if ids != by_time {
                    cursor.steady = 0..0;
                }
                (ids, since.max(step.sought))
            }
            None => {
                cursor.switches = origin.cpu.map_or(0, |cpu| tasks.switches(cpu, step.sought));
                (by_time, step.sought)
            }
        };
        let identity = tasks.identity(ids, time, &mut cursor.steady);
        self.run(stream, ids, identity)
    }

    /// Makes a thread the one that a stream runs.
    fn run(&mut self, stream: usize, (pid, tid): Ids, identity: Identity) -> io::Result<usize> {
        let (cursor, cpu) = (&mut self.cursors[stream], self.input.streams[stream].origin.cpu);
        let key = (tid, cpu.filter(|_| !(1..MAX_TID).contains(&tid)));
        let index = *self.by_tid.entry(key).or_insert_with(|| {
            self.threads.push(Thread::default());
            self.threads.len() - 1
        });
        let (thread, was_running) =
            (&mut self.threads[index], cursor.thread.replace(index) == Some(index));
        let old = std::mem::replace(&mut thread.identity, identity);
        let is_stale = std::mem::replace(&mut thread.blind_spots, self.blind_spots)
            != self.blind_spots
            && !was_running;
        if is_stale || old.birth != identity.birth {
            thread.stack.clear();
            thread.hide(0, thread.time, self.functions, &mut self.timeline)?;
        } else if old.execs != identity.execs {
            thread.stack.drop_user_frames();
        }
        let cpu = cpu.unwrap_or(0);
        if thread.root.is_none() || (old.name, thread.track.cpu) != (identity.name, cpu) {
            let time = if was_running { cursor.time } else { thread.time };
            thread.hide(0, time, self.functions, &mut self.timeline)?;
            let name = self.input.machine.tasks.name(identity.name);
            thread.track = Track { cpu, tid, name: name.into() };
            thread.root = Some(self.flame_graph.root(name));
            self.timeline.iter_mut().try_for_each(|timeline| timeline.name(&thread.track))?;
        }
        thread.pid = pid;
        Ok(index)
    }

    /// Brings the pictures up to a thread's stack, which has run so many `instructions`.
    fn show(&mut self, stream: usize, index: usize, instructions: u32) -> io::Result<()> {
        let thread = &mut self.threads[index];
        thread.time = thread.time.max(self.cursors[stream].time);
        let unchanged = thread.stack.changes();
        thread.hide(unchanged, thread.time, self.functions, &mut self.timeline)?;
        let (frames, root) = (thread.stack.frames(), thread.root.unwrap_or(0));
        let mut node = thread.shown.last().map_or(root, |it| it.node);
        for label in frames.iter().take(MAX_DEPTH).skip(thread.shown.len()).map(|it| it.label()) {
            node = label.map_or(node, |label| self.flame_graph.callee(node, label));
            let timed = label.filter(|_| self.timeline.as_mut().is_some_and(Timeline::admit));
            thread.shown.push(Shown { timed, began: thread.time, node });
        }
        let is_cut = frames.iter().skip(MAX_DEPTH).take(2).any(|it| it.label().is_some());
        self.flame_graph.count(node, instructions, is_cut);
        self.last_thread = Some(index);
        Ok(())
    }
}

impl Thread {
    /// Ends all but the first `kept` frames in the pictures.
    fn hide(
        &mut self,
        kept: usize,
        time: u64,
        functions: &Functions,
        timeline: &mut Option<Timeline>,
    ) -> io::Result<()> {
        for Shown { timed, began, .. } in self.shown.drain(kept.min(self.shown.len())..).rev() {
            if let (Some(label), Some(timeline)) = (timed, timeline.as_mut()) {
                timeline.add(&self.track, &functions.names(label).0, began..time)?;
            }
        }
        Ok(())
    }
}

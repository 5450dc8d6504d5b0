//! Rebuilds every thread's call stack from the steps of all streams, merged in time order, and shows
//! it to an [`Observer`] at each step.

pub mod history;
mod suspended;
pub mod thread_stack;

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::io;
use std::ops::Range;
use std::sync::Arc;

use introspect::is_kernel_address;
use pt::decode::BranchKind;

use self::suspended::SuspendedStacks;
pub use self::thread_stack::Frame;
use self::thread_stack::{Target, ThreadStack, Transfer};
use crate::decode::collector::{Event, Step};
use crate::decode::functions::{Functions, Site, StackRole};
use crate::input::Input;
use crate::machine::threads::{CommState, PidTid};

/// Linux's `PID_MAX_LIMIT`. A higher tid is synthetic, and may run on several CPUs at once.
pub const MAX_TID: u32 = 1 << 22;

#[derive(Default)]
pub struct Thread {
    /// Its number among the tracker's threads, which count from 0.
    pub index: usize,
    pub stack: ThreadStack,
    pub pid: u32,
    pub tid: u32,
    pub comm_state: CommState,
    pub name: Arc<str>,
    /// Whether the filter selects it, at the times that it selects.
    pub is_selected: bool,
    /// Where and when it ran last.
    pub cpu: u32,
    pub time: u64,
    late_starts: u32,
}

/// Makes an output of the threads' stacks.
pub trait Observer {
    /// `thread` has taken a step, which has left its outermost `unchanged` frames as they were.
    fn step(&mut self, thread: &Thread, step: &Step, unchanged: usize) -> io::Result<()>;

    /// The stack of `thread` is about to be forgotten, at `time`.
    fn end(&mut self, thread: &Thread, time: u64) -> io::Result<()>;
}

/// The replay position in one stream.
struct Cursor {
    steps: std::vec::IntoIter<Step>,
    time: u64,
    transfer: Transfer,
    has_started: bool,
    thread: Option<usize>,
    /// The interval in which that thread runs under the same name.
    valid_during: Range<u64>,
    /// How many task switches its CPU has made.
    switches: usize,
}

pub struct CallTracker<'a, O> {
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
    suspended: SuspendedStacks,
    /// How many streams have started. Any thread may have run untraced before one starts, so its
    /// stack is stale when this changes.
    late_starts: u32,
    pub observer: O,
}

impl<'a, O: Observer> CallTracker<'a, O> {
    pub fn new(input: &'a Input, functions: &'a Functions, observer: O) -> Self {
        let cursor = |_| Cursor {
            steps: Default::default(),
            time: 0,
            transfer: Transfer::Unknown,
            has_started: false,
            thread: None,
            valid_during: 0..0,
            switches: 0,
        };
        let (sites, queue, threads, by_tid, suspended) = Default::default();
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
            late_starts: 0,
            observer,
        }
    }

    /// Queues a stream's next steps. No later call may bring steps from before `start_time`.
    pub fn add(&mut self, stream: usize, start_time: u64, steps: Vec<Step>) -> io::Result<()> {
        let Some(first) = steps.first().map(|step| step.time) else { return Ok(()) };
        self.replay_while(|calls, next| {
            next < start_time || calls.cursors[stream].steps.len() > 0
        })?;
        self.functions.sync_sites(&mut self.sites);
        self.queue.push(Reverse((first, stream)));
        self.cursors[stream].steps = steps.into_iter();
        Ok(())
    }

    /// Replays the remaining steps, and returns the thread that ran last.
    pub fn finish(&mut self) -> io::Result<Option<&Thread>> {
        self.replay_while(|_, _| true)?;
        self.threads.iter().try_for_each(|it| self.observer.end(it, u64::MAX))?;
        Ok(self.last_thread.map(|it| &self.threads[it]))
    }

    fn replay_while(&mut self, condition: impl Fn(&Self, u64) -> bool) -> io::Result<()> {
        while let Some(&Reverse((time, stream))) = self.queue.peek()
            && condition(self, time)
        {
            self.queue.pop();
            let until = self.queue.peek().map_or(u64::MAX, |next| next.0.0);
            while let Some(step) = self.cursors[stream].steps.next() {
                self.replay(stream, step)?;
                match self.cursors[stream].steps.as_slice().first() {
                    Some(&Step { time, .. }) if time > until || !condition(self, time) => {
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

    fn replay(&mut self, stream: usize, step: Step) -> io::Result<()> {
        let cursor = &mut self.cursors[stream];
        cursor.time = cursor.time.max(step.time);
        let has_started = std::mem::replace(&mut cursor.has_started, true);
        let (ip, site) = match step.event {
            Event::Block { ip, site, .. } => (ip, Some(self.sites[site as usize])),
            Event::Interrupt(ip) => (ip, None),
            Event::Resumed if has_started => return Ok(()),
            event => {
                let transfer = match event {
                    Event::Gap => Transfer::Unknown,
                    Event::Lost => Transfer::Recovery,
                    _ => Transfer::Resumption,
                };
                let last = std::mem::replace(&mut cursor.transfer, transfer);
                let Some(thread) = cursor.thread.take() else { return Ok(()) };
                self.threads[thread].stack.leave(last);
                return self.notify(stream, thread, &step);
            }
        };
        self.late_starts += u32::from(!has_started);
        let index = self.thread_for(stream, step, ip, site)?;
        let Thread { stack, pid, .. } = &mut self.threads[index];
        stack.arrive(
            self.cursors[stream].transfer,
            &mut Target { ip, site, pid: *pid, suspended: &mut self.suspended },
        );
        self.notify(stream, index, &step)?;
        let (ending, next) = match step.event {
            Event::Block { ending, next, .. } => (ending, next),
            _ => (BranchKind::FarCall, ip),
        };
        self.cursors[stream].transfer = match ending {
            BranchKind::None | BranchKind::Conditional | BranchKind::Jump => Transfer::Jump,
            BranchKind::IndirectJump | BranchKind::FarJump => Transfer::IndirectJump,
            BranchKind::Call | BranchKind::IndirectCall => Transfer::Call(next),
            BranchKind::Return => Transfer::Return,
            BranchKind::FarReturn => Transfer::FarReturn,
            BranchKind::FarCall => {
                self.threads[index].stack.push_kernel_entry(next, site.is_none());
                Transfer::Entry
            }
        };
        Ok(())
    }

    /// Finds the thread that ran a step.
    fn thread_for(
        &mut self,
        stream: usize,
        step: Step,
        ip: u64,
        site: Option<Site>,
    ) -> io::Result<usize> {
        let (cursor, tasks) = (&mut self.cursors[stream], &self.input.machine.threads);
        let origin = self.input.streams[stream].origin;
        // perf's switch records are slightly early or late, but a kernel trace shows the exact
        // point.
        let traced_switch_cpu = origin.cpu.filter(|_| {
            self.input.trace_info.has_cpu_wide_switches
                && cursor.thread.is_some()
                && is_kernel_address(ip)
        });
        if let Some(cpu) = traced_switch_cpu
            && site.is_some_and(|it| it.is_start && it.role == StackRole::SwitchesTasks)
        {
            cursor.switches = tasks.switches(cpu, step.time).max(cursor.switches + 1);
            cursor.valid_during = 0..0;
        }
        if let Some(thread) =
            cursor.thread.filter(|_| cursor.valid_during.contains(&step.lookup_time))
        {
            self.threads[thread].late_starts = self.late_starts;
            return Ok(thread);
        }
        cursor.valid_during = 0..u64::MAX;
        let by_time = tasks.running(origin, step.lookup_time, &mut cursor.valid_during);
        let (ids, time) = match traced_switch_cpu
            .and_then(|cpu| tasks.after_switches(cpu, cursor.switches))
        {
            Some((ids, since)) => {
                if ids != by_time {
                    cursor.valid_during = 0..0;
                }
                (ids, since.max(step.lookup_time))
            }
            None => {
                cursor.switches = origin.cpu.map_or(0, |cpu| tasks.switches(cpu, step.lookup_time));
                (by_time, step.lookup_time)
            }
        };
        let comm_state = tasks.comm_state(ids, time, &mut cursor.valid_during);
        self.switch_to(stream, ids, comm_state)
    }

    /// Makes a thread the current one of a stream.
    fn switch_to(
        &mut self,
        stream: usize,
        (pid, tid): PidTid,
        comm_state: CommState,
    ) -> io::Result<usize> {
        let (cursor, cpu) = (&mut self.cursors[stream], self.input.streams[stream].origin.cpu);
        let key = (tid, cpu.filter(|_| !(1..MAX_TID).contains(&tid)));
        let index = *self.by_tid.entry(key).or_insert_with(|| {
            self.threads.push(Thread { index: self.threads.len(), tid, ..Thread::default() });
            self.threads.len() - 1
        });
        let (thread, was_running) =
            (&mut self.threads[index], cursor.thread.replace(index) == Some(index));
        let old = std::mem::replace(&mut thread.comm_state, comm_state);
        let is_stale = std::mem::replace(&mut thread.late_starts, self.late_starts)
            != self.late_starts
            && !was_running;
        if is_stale || old.generation != comm_state.generation {
            self.observer.end(thread, cursor.time)?;
            thread.stack.clear();
        } else if old.execs != comm_state.execs {
            thread.stack.drop_user_frames();
        }
        if thread.name.is_empty() || (old.name, thread.pid) != (comm_state.name, pid) {
            thread.name = self.input.machine.threads.name(comm_state.name).into();
            thread.is_selected = self.input.filter.selects_task(pid, &thread.name);
        }
        (thread.pid, thread.cpu) = (pid, cpu.unwrap_or(0));
        Ok(index)
    }

    fn notify(&mut self, stream: usize, index: usize, step: &Step) -> io::Result<()> {
        let thread = &mut self.threads[index];
        thread.time = thread.time.max(self.cursors[stream].time);
        let unchanged = thread.stack.take_unchanged();
        self.last_thread = Some(index);
        self.observer.step(thread, step, unchanged)
    }
}

//! Rebuilds call stacks from the steps between functions, for flame graphs and timelines.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufWriter, Write};

use serde_json::json;

use super::worker::{Entry, Functions, Step, UNBEGUN};
use super::world::World;

const MAX_DEPTH: usize = 128;
/// Beyond this many distinct stacks, a callee is counted as its caller.
const MAX_NODES: usize = 1 << 20;
/// A viewer cannot load many more calls than this.
const MAX_TIMELINE_CALLS: u64 = 2_000_000;

#[derive(Clone, Copy)]
struct Frame {
    function: u32,
    in_kernel: bool,
    node: usize,
    began: u64,
}

/// One distinct stack: a function under its caller's stack, or else the name of a task.
struct Node {
    parent: Option<usize>,
    label: Result<u32, String>,
    instructions: u64,
}

/// Chrome's trace format, which Perfetto reads.
pub struct Timeline {
    file: BufWriter<File>,
    calls: u64,
}

impl Timeline {
    pub fn new(file: File) -> io::Result<Self> {
        let mut file = BufWriter::new(file);
        write!(file, r#"{{"displayTimeUnit":"ns","traceEvents":[{{"ph":"M","name":"ptvmm"}}"#)?;
        Ok(Self { file, calls: 0 })
    }

    fn add(&mut self, event: serde_json::Value) -> io::Result<()> {
        write!(self.file, ",\n{event}")
    }

    /// Says whether every call found room.
    pub fn finish(mut self) -> io::Result<bool> {
        writeln!(self.file, "]}}")
            .and_then(|()| self.file.flush())
            .map(|()| self.calls <= MAX_TIMELINE_CALLS)
    }
}

pub struct Calls<'a> {
    world: &'a World,
    functions: &'a Functions,
    nodes: Vec<Node>,
    roots: HashMap<String, usize>,
    children: HashMap<(usize, u32), usize>,
    /// Of the stream at hand: each thread's stack and the time of its last step, and the thread that ran last.
    stacks: HashMap<u32, (Vec<Frame>, u64)>,
    last_thread: u32,
    cpu: u32,
    pub timeline: Option<Timeline>,
}

impl<'a> Calls<'a> {
    pub fn new(world: &'a World, functions: &'a Functions, timeline: Option<Timeline>) -> Self {
        let (nodes, roots, children, stacks) = Default::default();
        Self { world, functions, nodes, roots, children, stacks, last_thread: 0, cpu: 0, timeline }
    }

    /// Takes the next steps of the stream of `cpu`.
    pub fn follow(&mut self, cpu: u32, steps: &[Step]) -> io::Result<()> {
        self.cpu = cpu;
        for steps in steps.chunk_by(|a, b| a.task == b.task) {
            let (task, time) = (steps[0].task, steps[0].time);
            let name = self.world.name(task, steps[steps.len() - 1].time.max(time));
            let root = *self.roots.entry(name.into()).or_insert_with(|| {
                self.nodes.push(Node { parent: None, label: Err(name.into()), instructions: 0 });
                self.nodes.len() - 1
            });
            let (mut stack, _) = self.stacks.remove(&task.1).unwrap_or_default();
            // A new name, as after an exec, starts a new stack.
            if stack.first().is_none_or(|frame| self.nodes[frame.node].parent != Some(root)) {
                self.unwind(task.1, &mut stack, 0, time)?;
                let event = json!({"ph": "M", "name": "thread_name", "pid": cpu, "tid": task.1, "args": {"name": name}});
                self.timeline.iter_mut().try_for_each(|timeline| timeline.add(event.clone()))?;
            }
            steps.iter().try_for_each(|step| self.step(root, &mut stack, step))?;
            self.stacks.insert(task.1, (stack, steps[steps.len() - 1].time));
            self.last_thread = task.1;
        }
        Ok(())
    }

    fn step(&mut self, root: usize, stack: &mut Vec<Frame>, step: &Step) -> io::Result<()> {
        // Whatever the kernel does with its own stacks, it leaves the user's alone.
        let users = stack.partition_point(|frame| !frame.in_kernel);
        let (floor, top) = if step.in_kernel { (users, stack.len()) } else { (0, users) };
        // A return may skip frames, as after a longjmp, and tracing may resume in a caller.
        let find = |end: usize| stack[..end].iter().rposition(|it| it.function == step.function);
        let found_or =
            |end, kept: usize| find(end).map_or((kept.max(floor), true), |at| (at + 1, false));
        let callers = top.saturating_sub(1);
        let (kept, is_new) = match step.entry {
            Entry::Called => (top.min(MAX_DEPTH - 1), true),
            Entry::ReturnedTo if step.function == UNBEGUN => (callers, false),
            Entry::ReturnedTo if top == stack.len() => found_or(callers, callers.saturating_sub(1)),
            Entry::ReturnedTo | Entry::JumpedTo => found_or(top, callers),
        };
        self.unwind(step.task.1, stack, kept, step.time)?;
        if is_new {
            let node = self.child(stack.last().map_or(root, |frame| frame.node), step.function);
            stack.push(Frame {
                function: step.function,
                in_kernel: step.in_kernel,
                node,
                began: step.time,
            });
        }
        self.nodes[stack.last().map_or(root, |frame| frame.node)].instructions +=
            u64::from(step.instructions);
        Ok(())
    }

    fn child(&mut self, parent: usize, function: u32) -> usize {
        if self.nodes.len() >= MAX_NODES || function == UNBEGUN {
            return self.children.get(&(parent, function)).copied().unwrap_or(parent);
        }
        *self.children.entry((parent, function)).or_insert_with(|| {
            self.nodes.push(Node { parent: Some(parent), label: Ok(function), instructions: 0 });
            self.nodes.len() - 1
        })
    }

    fn unwind(
        &mut self,
        tid: u32,
        stack: &mut Vec<Frame>,
        kept: usize,
        time: u64,
    ) -> io::Result<()> {
        for Frame { function, began, .. } in
            stack.drain(kept..).rev().filter(|it| it.function != UNBEGUN)
        {
            let Some(timeline) = &mut self.timeline else { break };
            timeline.calls += 1;
            if timeline.calls <= MAX_TIMELINE_CALLS {
                let (name, microseconds) =
                    (self.functions.names(function).0, |ns: u64| ns as f64 / 1e3);
                let (start, length) =
                    (microseconds(began), microseconds(time.saturating_sub(began)));
                timeline.add(json!({"ph": "X", "name": name, "pid": self.cpu, "tid": tid, "ts": start, "dur": length}))?;
            }
        }
        Ok(())
    }

    /// The stack of the thread that ran last, innermost last.
    pub fn last_stack(&self) -> Vec<String> {
        let frames = self.stacks.get(&self.last_thread).into_iter().flat_map(|stack| &stack.0);
        let begun = frames.filter(|frame| frame.function != UNBEGUN);
        begun.map(|frame| self.functions.names(frame.function).0).collect()
    }

    pub fn end_stream(&mut self) -> io::Result<()> {
        let event = json!({"ph": "M", "name": "process_name", "pid": self.cpu, "args": {"name": format!("CPU {}", self.cpu)}});
        self.timeline.iter_mut().try_for_each(|timeline| timeline.add(event.clone()))?;
        let mut stacks = std::mem::take(&mut self.stacks).into_iter();
        stacks.try_for_each(|(tid, (mut stack, time))| self.unwind(tid, &mut stack, 0, time))
    }

    pub fn write_flame_graph(&self, file: File, title: &str) -> io::Result<()> {
        let label = |node: &Node| {
            node.label.clone().map_or_else(|name| name, |function| self.functions.names(function).0)
        };
        let line = |leaf: &Node| {
            let stack =
                std::iter::successors(Some(leaf), |node| node.parent.map(|it| &self.nodes[it]));
            let mut labels: Vec<_> = stack.map(label).collect();
            labels.reverse();
            format!("{} {}", labels.join(";"), leaf.instructions)
        };
        let lines: Vec<_> =
            self.nodes.iter().filter(|node| node.instructions > 0).map(line).collect();
        if lines.is_empty() {
            return Err(io::Error::other("no instruction was decoded"));
        }
        let mut options = inferno::flamegraph::Options::default();
        (options.title, options.count_name) = (title.into(), "instructions".into());
        (options.deterministic, options.min_width, options.image_width) = (true, 0.1, Some(1200));
        let mut file = BufWriter::new(file);
        inferno::flamegraph::from_lines(&mut options, lines.iter().map(String::as_str), &mut file)?;
        file.flush()
    }
}

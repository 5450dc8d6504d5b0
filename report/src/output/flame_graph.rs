//! Counts the instructions in each distinct call stack, and draws them as a flame graph.

use std::collections::HashMap;
use std::io;

use crate::decode::functions::Functions;

/// Beyond this depth, or this many distinct stacks, a callee is counted as its caller.
pub const MAX_DEPTH: usize = 512;
const MAX_NODES: usize = 1 << 22;

/// The width of the graph, and of the narrowest box that is drawn, in pixels.
const WIDTH: usize = 1200;
const MIN_WIDTH: f64 = 0.1;

/// One distinct stack: a function under its caller's stack, or else the name of a task.
struct Node {
    parent: Option<u32>,
    /// A function's label, or for a root an index into `tasks`.
    label: u32,
    instructions: u64,
}

/// Set in a node's index when it stands in for a callee that did not fit.
const TRUNCATED: u32 = 1 << 31;

#[derive(Default)]
pub struct FlameGraph {
    /// Each comes after its parent.
    nodes: Vec<Node>,
    tasks: Vec<String>,
    roots: HashMap<String, u32>,
    callees: HashMap<(u32, u32), u32>,
    /// The instructions that were counted for a caller, because of those limits.
    truncated_instructions: u64,
}

impl FlameGraph {
    pub fn root(&mut self, task: &str) -> u32 {
        *self.roots.entry(task.into()).or_insert_with(|| {
            self.nodes.push(Node { parent: None, label: self.tasks.len() as u32, instructions: 0 });
            self.tasks.push(task.into());
            self.nodes.len() as u32 - 1
        })
    }

    pub fn callee(&mut self, parent: u32, label: u32) -> u32 {
        if self.nodes.len() >= MAX_NODES {
            return self.callees.get(&(parent, label)).copied().unwrap_or(parent | TRUNCATED);
        }
        *self.callees.entry((parent, label)).or_insert_with(|| {
            self.nodes.push(Node { parent: Some(parent), label, instructions: 0 });
            self.nodes.len() as u32 - 1
        })
    }

    /// Adds instructions to a node. `is_truncated` says that the real stack is deeper.
    pub fn count(&mut self, node: u32, instructions: u32, is_truncated: bool) {
        self.nodes[(node & !TRUNCATED) as usize].instructions += u64::from(instructions);
        if is_truncated || node & TRUNCATED != 0 {
            self.truncated_instructions += u64::from(instructions);
        }
    }

    /// A warning for the user, if any stacks were truncated.
    pub fn warning(&self) -> Option<String> {
        let count = self.truncated_instructions;
        (count > 0).then(|| {
            format!(
                "{count} instructions are drawn as their callers', in stacks too deep or too many"
            )
        })
    }

    /// Renders the graph as SVG.
    pub fn draw(mut self, title: &str, functions: &Functions) -> io::Result<Vec<u8>> {
        self.fold_narrow_boxes();
        let label = |node: &Node| match node.parent {
            Some(_) => xml_text(&functions.names(node.label).0),
            None => xml_text(&self.tasks[node.label as usize]),
        };
        let line = |leaf: &Node| {
            let parent = |node: &&Node| Some(&self.nodes[node.parent? as usize]);
            let mut labels: Vec<_> = std::iter::successors(Some(leaf), parent).map(label).collect();
            labels.reverse();
            format!("{} {}", labels.join(";"), leaf.instructions)
        };
        let lines: Vec<_> =
            self.nodes.iter().filter(|node| node.instructions > 0).map(line).collect();
        if lines.is_empty() {
            return Err(io::Error::other("no instruction was decoded"));
        }
        let mut options = inferno::flamegraph::Options::default();
        (options.title, options.count_name) = (xml_text(title), "instructions".into());
        (options.deterministic, options.min_width, options.image_width) =
            (true, MIN_WIDTH, Some(WIDTH));
        let mut svg = Vec::new();
        inferno::flamegraph::from_lines(&mut options, lines.iter().map(String::as_str), &mut svg)?;
        Ok(svg)
    }

    /// Merges the nodes that are too narrow to be drawn into their parents.
    fn fold_narrow_boxes(&mut self) {
        let mut sums: Vec<_> = self.nodes.iter().map(|node| node.instructions).collect();
        let threshold = (sums.iter().sum::<u64>() as f64 * MIN_WIDTH / WIDTH as f64) as u64;
        for index in (0..self.nodes.len()).rev() {
            let Some(parent) = self.nodes[index].parent.map(|it| it as usize) else { continue };
            sums[parent] += sums[index];
            if sums[index] < threshold {
                self.nodes[parent].instructions +=
                    std::mem::take(&mut self.nodes[index].instructions);
            }
        }
    }
}

/// Replaces the two characters that XML forbids and a sanitized name may still contain.
fn xml_text(name: &str) -> String {
    name.replace(['\u{FFFE}', '\u{FFFF}'], "\u{FFFD}")
}

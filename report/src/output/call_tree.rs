//! Counts the instructions in each distinct call stack.

use std::collections::HashMap;
use std::io::{self, Write};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::decode::functions::Functions;

/// Beyond this depth, or this many distinct stacks, a callee is counted as its caller.
pub const MAX_DEPTH: usize = 512;
const MAX_NODES: usize = 1 << 22;

/// One distinct stack: a function under its caller's stack, or else the name of a task.
pub struct Node {
    pub parent: Option<u32>,
    /// A function's label, or for a root an index into `tasks`.
    pub label: u32,
    pub instructions: u64,
}

/// Set in a node's index when it stands in for a callee that did not fit.
const TRUNCATED: u32 = 1 << 31;

#[derive(Default)]
pub struct CallTree {
    /// Each comes after its parent.
    nodes: Vec<Node>,
    tasks: Vec<String>,
    roots: HashMap<String, u32>,
    callees: FxHashMap<(u32, u32), u32>,
    /// The instructions that were counted for a caller, because of those limits.
    truncated_instructions: u64,
}

impl CallTree {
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
                "{count} instructions are counted as their callers', in stacks too deep or too many"
            )
        })
    }

    /// The stacks in which instructions ran.
    pub fn leaves(&self) -> impl Iterator<Item = &Node> {
        self.nodes.iter().filter(|node| node.instructions > 0)
    }

    /// A node and its callers. The last is the task.
    pub fn stack<'a>(&'a self, leaf: &'a Node) -> impl Iterator<Item = &'a Node> {
        std::iter::successors(Some(leaf), |node| Some(&self.nodes[node.parent? as usize]))
    }

    pub fn name(&self, node: &Node, functions: &Functions) -> Arc<str> {
        match node.parent {
            Some(_) => functions.names(node.label).0,
            None => self.tasks[node.label as usize].as_str().into(),
        }
    }

    /// Writes a line for each stack, as FlameGraph's `stackcollapse` scripts do.
    pub fn write_folded(&self, functions: &Functions, out: &mut dyn Write) -> io::Result<()> {
        self.leaves().try_for_each(|leaf| {
            // Rust's array types hold the separator.
            let mut names: Vec<_> =
                self.stack(leaf).map(|it| self.name(it, functions).replace(';', ",")).collect();
            names.reverse();
            writeln!(out, "{} {}", names.join(";"), leaf.instructions)
        })
    }

    /// Merges the nodes with less than this share of all instructions into their parents.
    pub fn prune(&mut self, share: f64) {
        let mut sums: Vec<_> = self.nodes.iter().map(|node| node.instructions).collect();
        let threshold = (sums.iter().sum::<u64>() as f64 * share) as u64;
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

//! The outcome of a comparison, as JSON and as text. `docs/reference/diff.md` explains it.

use std::fmt;

use serde::Serialize;

use crate::output::crashes::write_list;
use crate::source::Frame;

const MAX_LISTED: usize = 10;
const RUNS: [&str; 2] = ["A", "B"];

/// How two runs differ. Each pair has the first run's value, and then the second's.
#[derive(Debug, Serialize)]
pub struct Diff {
    /// How many branches were compared.
    pub branches: [u64; 2],
    /// Where the runs part, unless they take the same path.
    pub divergence: Option<Divergence>,
    /// The compared functions whose counts differ most, up to a hundred.
    pub functions: Vec<FunctionCounts>,
    /// Why the outcome may be wrong.
    pub warnings: Vec<String>,
}

/// The first place at which two runs differ.
#[derive(Debug, Serialize)]
pub struct Divergence {
    /// The task, in the first run that has it.
    pub comm: String,
    /// Its process in each run.
    pub pid: [Option<u32>; 2],
    /// When the runs part, in seconds.
    pub time: [Option<f64>; 2],
    /// How many branches the thread had run alike.
    pub common_branches: u64,
    /// The last of those, and then its callers. Empty if there was none.
    pub stack: Vec<Frame>,
    /// Where each run went from there, unless its thread ran no more.
    pub next: [Option<Frame>; 2],
}

/// A function's instructions in each run.
#[derive(Debug, Serialize)]
pub struct FunctionCounts {
    /// Its name.
    pub name: String,
    /// That of its file.
    pub file: String,
    /// Without its callees.
    pub instructions: [u64; 2],
}

impl fmt::Display for Diff {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.warnings.iter().try_for_each(|it| writeln!(f, "warning: {it}"))?;
        let Some(Divergence { comm, common_branches, stack, next, .. }) = &self.divergence else {
            return writeln!(f, "Both runs take the same path, of {} branches.", self.branches[0]);
        };
        writeln!(f, "The runs part in {comm}, after {common_branches} branches of one thread.")?;
        let (branch, callers) = stack.split_at(stack.len().min(1));
        write_list(f, "branch", branch)?;
        write_list(f, "called from", callers)?;
        for (run, next) in RUNS.iter().zip(next) {
            match next {
                Some(frame) => writeln!(f, "  {run} goes to    {frame}")?,
                None if stack.is_empty() => writeln!(f, "  {run} has no such thread")?,
                None => writeln!(f, "  {run} ends there")?,
            }
        }
        if !self.functions.is_empty() {
            writeln!(f, "\n{:>14} {:>14} {:>14}  instructions in", RUNS[0], RUNS[1], "difference")?;
        }
        self.functions.iter().take(MAX_LISTED).try_for_each(
            |FunctionCounts { name, file, instructions: [a, b] }| {
                writeln!(
                    f,
                    "{a:>14} {b:>14} {:>+14}  {name} ({file})",
                    i128::from(*b) - i128::from(*a)
                )
            },
        )
    }
}

//! Copies the files in which JITs name their code into a recording.
//!
//! They are named by pid, and a guest has the same pids in every run, so the next overwrites them.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use crate::destination::OpenRecording;
use crate::format::{JIT_DIR, jit_file_names};

const MAX_PROCESSES: usize = 4096;
const MAX_COPIED: u64 = 1 << 30;

#[derive(Clone)]
pub struct JitFiles {
    /// A file from before this is an earlier run's.
    since: SystemTime,
    /// The processes that have run code without a file.
    pids: BTreeSet<u32>,
}

impl JitFiles {
    pub fn from_now() -> Self {
        // The guest's clock is set a little late, and file times are coarse.
        Self { since: SystemTime::now() - Duration::from_millis(100), pids: BTreeSet::new() }
    }

    pub fn add_process(&mut self, pid: u32) {
        if self.pids.len() < MAX_PROCESSES {
            self.pids.insert(pid);
        }
    }

    pub fn copy_to(&self, recording: &OpenRecording) -> io::Result<()> {
        let (directories, mut left) = (directories(), MAX_COPIED);
        for name in self.pids.iter().flat_map(|&pid| jit_file_names(pid)) {
            let mut paths = directories.iter().map(|it| it.join(&name));
            if let Some(Ok(file)) = paths.find(|it| self.is_of_this_run(it)).map(File::open) {
                let mut copy = recording.open(Path::new(JIT_DIR).join(name))?;
                left -= io::copy(&mut file.take(left), &mut copy)?;
            }
        }
        Ok(())
    }

    fn is_of_this_run(&self, path: &Path) -> bool {
        let file = path.symlink_metadata().ok().filter(|it| it.is_file());
        file.and_then(|it| it.modified().ok()).is_some_and(|time| time >= self.since)
    }
}

/// Maps go to /tmp. node dumps into its working directory, and LLVM and perf's agent for the JVM
/// into a new directory under `.debug/jit`.
fn directories() -> Vec<PathBuf> {
    let parents = [std::env::var_os("JITDUMPDIR").map(PathBuf::from), std::env::home_dir()];
    let listings = parents.into_iter().flatten().flat_map(|it| it.join(".debug/jit").read_dir());
    let made = listings.flatten().flatten().map(|it| it.path());
    ["/tmp", "."].map(PathBuf::from).into_iter().chain(made).collect()
}

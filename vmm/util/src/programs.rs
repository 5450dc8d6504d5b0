//! Finds programs on the host.

use std::env;
use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use rustix::fs::Access;

/// What `execvp` searches when PATH is not set.
const DEFAULT_PATH: &str = "/bin:/usr/bin";

/// The absolute path of `file`, if it can be executed.
fn executable(file: &Path) -> Option<PathBuf> {
    file.canonicalize()
        .ok()
        .filter(|it| it.is_file() && rustix::fs::access(it, Access::EXEC_OK).is_ok())
}

/// The value of PATH, or its default.
pub fn search_path() -> OsString {
    env::var_os("PATH").unwrap_or_else(|| DEFAULT_PATH.into())
}

/// The absolute path of the first program called `name` on the PATH.
pub fn on_path(name: &str) -> Option<PathBuf> {
    env::split_paths(&search_path()).find_map(|directory| executable(&directory.join(name)))
}

/// The perf on the PATH, if it can work in a guest.
pub fn perf() -> Option<PathBuf> {
    // Some distributions install a script that picks a perf by `uname -r`, and has none for the
    // guest's kernel.
    on_path("perf").filter(|perf| is_elf(perf))
}

/// `--perf` names a file that cannot be executed.
#[derive(Debug, thiserror::Error)]
#[error("cannot use {0:?} as perf; give --perf the program, such as tools/perf/perf")]
pub struct BadPerf(PathBuf);

/// The absolute path of a perf that the user or the kernel's tree has supplied.
pub fn named_perf(file: &Path) -> Result<PathBuf, BadPerf> {
    executable(file).ok_or_else(|| BadPerf(file.into()))
}

fn is_elf(path: &Path) -> bool {
    let mut magic = [0; 4];
    File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok()
        && &magic == b"\x7fELF"
}

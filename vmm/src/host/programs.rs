//! The programs that are installed here.

use std::env;
use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use rustix::fs::Access;

/// What `execvp` searches when PATH is not set.
const DEFAULT_PATH: &str = "/bin:/usr/bin";

/// The absolute path of `file`, if it can be executed.
pub fn program(file: &Path) -> Option<PathBuf> {
    file.canonicalize()
        .ok()
        .filter(|it| it.is_file() && rustix::fs::access(it, Access::EXEC_OK).is_ok())
}

pub fn search_path() -> OsString {
    env::var_os("PATH").unwrap_or_else(|| DEFAULT_PATH.into())
}

pub fn on_path(name: &str) -> Option<PathBuf> {
    env::split_paths(&search_path()).find_map(|directory| program(&directory.join(name)))
}

/// The perf on the PATH, if it can work in a guest.
pub fn perf() -> Option<PathBuf> {
    // A script in its place picks a perf by `uname -r`, and has none for the guest's kernel.
    on_path("perf").filter(|perf| is_elf(perf))
}

fn is_elf(path: &Path) -> bool {
    let mut magic = [0; 4];
    File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok()
        && &magic == b"\x7fELF"
}

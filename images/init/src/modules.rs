//! Loads the modules that the host put in the initramfs.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use crate::error::{Doing, Result};

pub fn load_all() -> Result<()> {
    let mut paths: Vec<_> = fs::read_dir(protocol::MODULE_DIRECTORY)
        .and_then(|files| files.map(|file| Ok(file?.path())).collect())
        .doing("list the modules")?;
    paths.sort();
    paths.iter().try_for_each(|path| load(path).doing(format_args!("load {}", path.display())))
}

fn load(path: &Path) -> io::Result<()> {
    match rustix::system::finit_module(File::open(path)?, c"", 0) {
        // Two drivers may each have brought what they depend on.
        Ok(()) | Err(rustix::io::Errno::EXIST) => {}
        Err(error) => return Err(error.into()),
    }
    // The initramfs stays in memory.
    fs::remove_file(path)
}

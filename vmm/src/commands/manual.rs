//! `ptvmm manual` and `ptvmm completions`, which are made from the command line's definition.

use std::io::{self, Write};
use std::path::Path;

use clap::CommandFactory;
use clap_complete::Shell;

use crate::cli::Cli;
use crate::error::Error;

pub fn write_pages(directory: &Path) -> Result<(), Error> {
    std::fs::create_dir_all(directory)
        .and_then(|()| clap_mangen::generate_to(Cli::command(), directory))
        .map_err(Error::file("write the manual in", directory))
}

pub fn print_completions(shell: Shell) -> Result<(), Error> {
    // The generator panics if a write fails.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "ptvmm", &mut script);
    io::stdout().write_all(&script).map_err(Error::host("write the script"))
}

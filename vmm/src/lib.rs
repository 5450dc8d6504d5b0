//! Runs Linux guests with a working Intel PT unit on any x86-64 host.

mod boot;
mod cli;
mod devices;
mod error;
mod layout;
mod machine;
mod run;
mod status;
mod text;

use std::process::ExitCode;

use clap::Parser;

use cli::{Cli, Command};

/// Does what the process's arguments say, and gives its exit status.
pub fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Run(options) => run::run(&options),
    };
    ExitCode::from(result.unwrap_or_else(|error| {
        text::report(&error.with_causes());
        error.status()
    }))
}

//! Runs Linux guests with a working Intel PT unit on any x86-64 host.

mod api;
mod boot;
mod cli;
mod devices;
mod doctor;
#[doc(hidden)]
pub mod dry_run;
mod error;
mod file_uses;
mod host;
mod image_command;
mod layout;
mod machine;
mod manual;
mod output_file;
mod report;
mod run;
mod sandbox;
mod session;
mod shutdown;
mod stats;
mod status;
mod steward;
mod switch;
mod test;
mod text;
mod wait;

use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

#[doc(hidden)]
pub use boot::kernel_command_line;
use cli::{Cli, Command};
use error::Error;
use file_uses::FileUses;

/// Does what the process's arguments say, and gives its exit status.
pub fn main() -> ExitCode {
    // A write beyond `ulimit -f` then fails as one to a full disk does, and need not end the guest.
    _ = signal_hook::flag::register(libc::SIGXFSZ, Arc::new(AtomicBool::new(false)));
    let result = match Cli::read().command {
        Command::Run(options) => run::run(&options),
        Command::Test(options) => test::run(&options),
        Command::Ctl(options) => api::client::run(&options),
        Command::Receive { file } => receive(&file).map(|()| 0),
        Command::Report(options) => report::run(&options).map(|()| 0),
        Command::Doctor(options) => doctor::run(&options),
        Command::Image(command) => image_command::run(command).map(|()| 0).map_err(Error::from),
        Command::Completions { shell } => manual::print_completions(shell).map(|()| 0),
        Command::Manual { directory } => manual::write_pages(&directory).map(|()| 0),
    };
    ExitCode::from(result.unwrap_or_else(|error| {
        text::report(&error.with_causes());
        if matches!(error, Error::Usage(_) | Error::SameFile(_)) {
            status::USAGE
        } else {
            status::FAILURE
        }
    }))
}

fn receive(file: &Path) -> Result<(), Error> {
    let mut uses = FileUses::default();
    uses.inherited(0, false);
    uses.standard_outputs();
    uses.recording("FILE", file);
    uses.check()?;
    Ok(recording::receive(std::io::stdin(), file)?)
}

//! The command's exit status and message, as a shell would give them.

use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use indicatif::HumanBytes;
use protocol::Exit;
use util::{status, text};

/// How the command ended.
#[derive(Debug)]
pub enum CommandExit {
    /// It could not be executed.
    NotStarted(io::Error),
    /// It has run.
    Ran(Exit),
}

impl CommandExit {
    /// The status to exit with.
    pub fn status(&self) -> u8 {
        match self {
            Self::NotStarted(error) if error.kind() == ErrorKind::NotFound => status::NOT_FOUND,
            Self::NotStarted(_) => status::CANNOT_EXECUTE,
            Self::Ran(exit) => {
                let status = ExitStatus::from_raw(exit.wait_status);
                let code = status.code().map_or(status::FAILURE, |code| code as u8);
                status.signal().map_or(code, status::killed_by)
            }
        }
    }

    /// The message about how `program` ended, if it needs one. `memory` is the guest's, in bytes.
    pub fn diagnostic(&self, program: &OsStr, memory: u64) -> Option<String> {
        let program = text::printable(program.as_encoded_bytes());
        let exit = match self {
            Self::NotStarted(error) if error.kind() == ErrorKind::NotFound => {
                return Some(format!("{program}: command not found"));
            }
            Self::NotStarted(error) => return Some(format!("{program}: cannot execute: {error}")),
            Self::Ran(exit) => exit,
        };
        if let Some(victim) = &exit.oom_victim {
            let (victim, memory) = (text::printable(victim.as_bytes()), HumanBytes(memory));
            return Some(format!(
                "{victim}: killed by the OOM killer, as the guest's {memory} ran out; raise --memory"
            ));
        }
        let status = ExitStatus::from_raw(exit.wait_status);
        // Shells print nothing for SIGINT and SIGPIPE either.
        let signal = status.signal().filter(|it| ![libc::SIGINT, libc::SIGPIPE].contains(it))?;
        let core = if status.core_dumped() { " (core dumped)" } else { "" };
        Some(format!("{program}: killed by {}{core}", text::signal_name(signal)))
    }
}

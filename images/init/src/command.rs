//! Starts the command and waits for it.
#![allow(unsafe_code, reason = "a session is entered between fork and exec")]

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use protocol::{Job, PERF_DIRECTORY};
use rustix::io::Errno;
use rustix::process::{self, Pid, WaitOptions};

use crate::error::{self, Doing};
use crate::stdio::CommandEnds;

const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;
const KILLED_BY_SIGNAL: i32 = 128;

/// Makes `perf` the name of this program, on the command's PATH.
pub fn link_perf(perf: &[u8]) -> error::Result<()> {
    fs::create_dir_all(PERF_DIRECTORY)
        .and_then(|()| symlink(OsStr::from_bytes(perf), Path::new(PERF_DIRECTORY).join("perf")))
        .doing("link to perf")
}

/// Starts the command as the leader of a session. If that fails, says why on its stderr and gives the
/// status that a shell would.
pub fn spawn(job: &Job, ends: CommandEnds) -> Result<Pid, u8> {
    let stderr = ends.stderr.try_clone().map(File::from);
    let program = OsStr::from_bytes(job.command.first().map_or(&[], Vec::as_slice));
    try_spawn(program, job, ends).map_err(|error| {
        let (status, reason) = match error.kind() {
            ErrorKind::NotFound => (NOT_FOUND, "command not found".into()),
            _ => (CANNOT_EXECUTE, format!("cannot execute: {error}")),
        };
        // Nothing reads the terminal yet, so the name must not fill it.
        let message = format!("ptvmm: {:.1024}: {reason}\n", program.to_string_lossy());
        let _ = stderr.and_then(|mut stderr| stderr.write_all(message.as_bytes()));
        status
    })
}

fn try_spawn(program: &OsStr, job: &Job, ends: CommandEnds) -> io::Result<Pid> {
    let text = OsStr::from_bytes;
    let mut command = Command::new(program);
    command.args(job.command.iter().skip(1).map(|argument| text(argument)));
    command.env_clear().envs(job.environment.iter().map(|(name, value)| (text(name), text(value))));
    command.stdin(ends.stdin).stdout(ends.stdout).stderr(ends.stderr);
    let enter_session = move || {
        process::setsid()?;
        Ok(ends.terminal.as_ref().map_or(Ok(()), process::ioctl_tiocsctty)?)
    };
    // SAFETY: the closure only makes system calls, which is allowed between fork and exec.
    unsafe { command.pre_exec(enter_session) };
    Ok(Pid::from_child(&command.spawn()?))
}

/// Reaps orphans until the command ends, and gives its status as a shell would.
pub fn wait(command: Pid) -> u8 {
    loop {
        match process::wait(WaitOptions::empty()) {
            Ok(Some((pid, status))) if pid == command => {
                let signal = status.terminating_signal().map(|signal| KILLED_BY_SIGNAL + signal);
                if let Some(status) = status.exit_status().or(signal) {
                    return status as u8;
                }
            }
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => unreachable!("the command is our child: {error}"),
        }
    }
}

/// Kills what the command left behind, and waits until its files and its terminal are closed.
pub fn end_all_processes() {
    // SAFETY: `kill` touches no memory. Pid -1 is every process of the guest but this one.
    unsafe { libc::kill(-1, libc::SIGKILL) };
    while !matches!(process::wait(WaitOptions::empty()), Err(Errno::CHILD)) {}
}

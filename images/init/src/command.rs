//! Starts the command.
#![allow(unsafe_code, reason = "its session, descriptors and limits are set between fork and exec")]

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::{fs, io};

use protocol::{Job, Limit, PERF_DIRECTORY};
use rustix::io::fcntl_dupfd_cloexec;
use rustix::process::{self, Pid};

use crate::error::{self, Doing};

/// What the command starts with.
pub struct Ends {
    /// By the number that each is to have.
    pub descriptors: BTreeMap<RawFd, OwnedFd>,
    /// The controlling terminal.
    pub terminal: Option<OwnedFd>,
}

/// Makes `perf` the name of this program, on the command's PATH.
pub fn link_perf(perf: &[u8]) -> error::Result<()> {
    fs::create_dir_all(PERF_DIRECTORY)
        .and_then(|()| symlink(OsStr::from_bytes(perf), Path::new(PERF_DIRECTORY).join("perf")))
        .doing("link to perf")
}

/// Lets the init, and so the command, have as many descriptors as the host allows.
pub fn make_room_for_descriptors(job: &Job) {
    const DEFAULT_NR_OPEN: u64 = 1 << 20;
    let files = job.limits.iter().find(|it| it.resource == libc::RLIMIT_NOFILE);
    let most = files.map_or(0, |it| it.hard);
    // Where these fail, the command's own limit will fail too.
    if most > DEFAULT_NR_OPEN {
        _ = fs::write("/proc/sys/fs/nr_open", most.to_string());
    }
    _ = set_limit(&Limit {
        resource: libc::RLIMIT_NOFILE,
        soft: DEFAULT_NR_OPEN,
        hard: DEFAULT_NR_OPEN.max(most),
    });
}

/// Starts the command as the leader of a session.
pub fn spawn(job: &Job, ends: Ends) -> io::Result<Pid> {
    let text = OsStr::from_bytes;
    let mut command = Command::new(text(job.command.first().map_or(&[], Vec::as_slice)));
    command.args(job.command.iter().skip(1).map(|argument| text(argument)));
    command.env_clear().envs(job.environment.iter().map(|(name, value)| (text(name), text(value))));

    // With every wanted number in use, neither the copies nor the pipe of `spawn` can get one.
    let Ends { descriptors, terminal } = ends;
    let occupy = |(&number, fd): (&RawFd, &OwnedFd)| fcntl_dupfd_cloexec(fd, number);
    let _occupied = descriptors.iter().map(occupy).collect::<Result<Vec<_>, _>>()?;
    let copy = |(&number, fd): (&RawFd, &OwnedFd)| Ok((number, fd.try_clone()?));
    let copies = descriptors.iter().map(copy).collect::<io::Result<Vec<_>>>()?;
    let limits = job.limits.clone();
    let set_up = move || {
        process::setsid()?;
        terminal.as_ref().map_or(Ok(()), process::ioctl_tiocsctty)?;
        for (number, copy) in &copies {
            // SAFETY: this process does nothing but exec afterwards, so it misses no descriptor.
            if unsafe { libc::dup2(copy.as_raw_fd(), *number) } < 0 {
                return Err(io::Error::last_os_error());
            }
        }
        limits.iter().try_for_each(set_limit)
    };
    // SAFETY: the closure only makes system calls, which is allowed between fork and exec.
    unsafe { command.pre_exec(set_up) };
    Ok(Pid::from_child(&command.spawn()?))
}

fn set_limit(limit: &Limit) -> io::Result<()> {
    let values = libc::rlimit { rlim_cur: limit.soft, rlim_max: limit.hard };
    // SAFETY: the call only reads `values`.
    let result = unsafe { libc::setrlimit(limit.resource, &values) };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

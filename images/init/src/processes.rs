//! Waits for the guest's processes, and ends them.
#![allow(unsafe_code, reason = "rustix cannot signal every process")]

use std::sync::Once;
use std::time::Duration;
use std::{fs, thread};

use protocol::GRACE;
use rustix::io::Errno;
use rustix::process::{self, Pid, Signal, WaitOptions};

/// Reaps orphans until the command ends, and gives its wait status.
pub fn wait_for(command: Pid) -> i32 {
    loop {
        match process::wait(WaitOptions::empty()) {
            Ok(Some((pid, status))) if pid == command => return status.as_raw(),
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => unreachable!("the command is our child: {error}"),
        }
    }
}

/// Ends what the command has left behind, and waits until its files and its terminal are closed.
pub fn end_all() {
    if !matches!(process::wait(WaitOptions::NOHANG), Err(Errno::CHILD)) {
        terminate_all();
        while !matches!(process::wait(WaitOptions::empty()), Err(Errno::CHILD)) {}
    }
}

/// Sends SIGTERM now, and SIGKILL after [`GRACE`].
pub fn terminate_all() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        signal_all(libc::SIGTERM);
        signal_all(libc::SIGCONT);
        // A guest that is out of memory may have no room for a thread.
        let timer = thread::Builder::new().spawn(|| {
            thread::sleep(GRACE);
            kill_all();
        });
        if timer.is_err() {
            kill_all();
        }
    });
}

pub fn kill_all() {
    signal_all(libc::SIGKILL);
}

/// An interactive shell ignores SIGTERM. It passes SIGHUP on to its jobs, so those finish first.
pub fn hang_up_when_alone(shell: Pid) {
    let own = ["1", "self", "thread-self", &shell.as_raw_nonzero().to_string()].map(String::from);
    // The kernel's threads and zombies have no program.
    let is_job = |entry: fs::DirEntry| {
        !own.iter().any(|it| entry.file_name() == **it)
            && entry.path().join("exe").read_link().is_ok()
    };
    while fs::read_dir("/proc").into_iter().flatten().flatten().any(is_job) {
        thread::sleep(Duration::from_millis(50));
    }
    _ = process::kill_process(shell, Signal::HUP);
}

fn signal_all(signal: libc::c_int) {
    // SAFETY: `kill` touches no memory. Pid -1 is every process of the guest but this one.
    unsafe { libc::kill(-1, signal) };
}

//! Reaps and signals the guest's processes.

use std::sync::Once;
use std::time::Duration;
use std::{fs, thread};

use protocol::KILL_GRACE_PERIOD;
use rustix::io::Errno;
use rustix::process::{self, Pid, Signal, WaitOptions};

/// Reaps orphans until the command exits, and returns its wait status.
pub fn wait_for(command: Pid) -> i32 {
    loop {
        match process::wait(WaitOptions::empty()) {
            Ok(Some((pid, status))) if pid == command => return status.as_raw(),
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => unreachable!("the command is our child: {error}"),
        }
    }
}

/// Terminates and reaps the processes that the command left behind, which closes their files.
pub fn reap_all() {
    if !matches!(process::wait(WaitOptions::NOHANG), Err(Errno::CHILD)) {
        terminate_all();
        while !matches!(process::wait(WaitOptions::empty()), Err(Errno::CHILD)) {}
    }
}

/// Sends SIGTERM now, and SIGKILL after [`KILL_GRACE_PERIOD`].
pub fn terminate_all() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        signal_all(Signal::TERM);
        signal_all(Signal::CONT);
        // A guest that is out of memory may have no room for a thread.
        let timer = thread::Builder::new().spawn(|| {
            thread::sleep(KILL_GRACE_PERIOD);
            kill_all();
        });
        if timer.is_err() {
            kill_all();
        }
    });
}

pub fn kill_all() {
    signal_all(Signal::KILL);
}

/// Sends SIGHUP to an interactive shell, which ignores SIGTERM. Waits for all other processes to
/// exit first, since the shell would forward SIGHUP to its jobs.
pub fn hang_up_when_alone(shell: Pid) {
    let excluded =
        ["1", "self", "thread-self", &shell.as_raw_nonzero().to_string()].map(String::from);
    // Kernel threads and zombies have no `exe`.
    let is_job = |entry: fs::DirEntry| {
        !excluded.iter().any(|it| entry.file_name() == **it)
            && entry.path().join("exe").read_link().is_ok()
    };
    while fs::read_dir("/proc").into_iter().flatten().flatten().any(is_job) {
        thread::sleep(Duration::from_millis(50));
    }
    _ = process::kill_process(shell, Signal::HUP);
}

/// Signals every process except the init.
fn signal_all(signal: Signal) {
    // Process group 1 makes this `kill(-1, signal)`. It fails only if there is no other process.
    _ = process::kill_process_group(Pid::INIT, signal);
}

//! ptvmm on a terminal, as a person would use it.
#![allow(unsafe_code, reason = "a controlling terminal is taken between fork and exec")]

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{self, Pid, Signal};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, LocalModes, Winsize};

use crate::common::Vm;

/// A terminal of 24 rows by 80 columns with ptvmm in its foreground. ptvmm's own time limit ends
/// every wait.
struct Terminal {
    master: File,
    child: Child,
    original_modes: String,
}

impl Terminal {
    fn run(command: Command) -> Self {
        Self::run_with(command, |_| {})
    }

    /// `redirect` can take streams away from the terminal, but not stdin.
    fn run_with(mut command: Command, redirect: impl FnOnce(&mut Command)) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = File::from(pty::openpt(flags).unwrap());
        pty::unlockpt(&master).unwrap();
        resize(&master, 24, 80);
        let slave = || pty::ioctl_tiocgptpeer(&master, flags).unwrap();
        command.stdin(slave()).stdout(slave()).stderr(slave());
        command.env("SHELL", "/bin/sh").env("PS1", "guest> ").env("TERM", "dumb").env_remove("ENV");
        redirect(&mut command);
        let take_terminal = || {
            process::setsid()?;
            Ok(process::ioctl_tiocsctty(rustix::stdio::stdin())?)
        };
        // SAFETY: the closure only makes system calls.
        unsafe { command.pre_exec(take_terminal) };
        let original_modes = modes(&master);
        Self { child: command.spawn().unwrap(), master, original_modes }
    }

    fn type_keys(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    /// Everything that appears, up to and with `text`.
    #[track_caller]
    fn expect(&mut self, text: &str) -> String {
        let mut screen = Vec::new();
        while !screen.ends_with(text.as_bytes()) {
            let mut byte = [0];
            if self.master.read_exact(&mut byte).is_err() {
                panic!("{text:?} never appeared after {:?}", String::from_utf8_lossy(&screen));
            }
            screen.extend(byte);
        }
        String::from_utf8_lossy(&screen).into()
    }

    fn is_raw(&self) -> bool {
        !termios::tcgetattr(&self.master).unwrap().local_modes.contains(LocalModes::ICANON)
    }

    /// Waits for ptvmm, and checks that it left the terminal as it found it.
    #[track_caller]
    fn wait(&mut self) -> ExitStatus {
        let status = self.child.wait().unwrap();
        assert_eq!(modes(&self.master), self.original_modes, "after {status}");
        status
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

fn modes(master: &File) -> String {
    format!("{:?}", termios::tcgetattr(master).unwrap())
}

fn resize(master: &File, ws_row: u16, ws_col: u16) {
    termios::tcsetwinsize(master, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
}

#[test]
fn the_shell_has_job_control_and_follows_the_window() {
    let vm = Vm::new();
    let mut terminal = Terminal::run(vm.command(&[]));
    terminal.expect("guest> ");
    assert!(terminal.is_raw());
    terminal.type_keys("stty size\r");
    assert_eq!(terminal.expect("guest> "), "stty size\r\n24 80\r\nguest> ");

    terminal.type_keys(
        "sh -c 'trap \"stty size\" WINCH; echo $((6 * 7)); while :; do sleep 0.1; done'\r",
    );
    terminal.expect("42\r\n");
    resize(&terminal.master, 50, 132);
    terminal.expect("50 132\r\n");
    terminal.type_keys("\x03");
    terminal.expect("guest> ");
    terminal.type_keys("echo $?\r");
    terminal.expect("130\r\nguest> ");

    terminal.type_keys("exit 5\r");
    assert_eq!(terminal.wait().code(), Some(5));
}

#[test]
fn ctrl_a_x_leaves_and_ctrl_a_twice_types_it() {
    let vm = Vm::new();
    let script = "stty raw -echo; echo ready; head -c 2 | od -An -tx1; exec sleep 1000";
    let mut terminal = Terminal::run(vm.command(&["sh", "-c", script]));
    terminal.expect("ready\n");
    terminal.type_keys("\x01\x01x");
    assert_eq!(terminal.expect("\n"), " 01 78\n");
    // Far more than the guest will take.
    terminal.type_keys(&"y".repeat(500_000));
    terminal.type_keys("\x01x");
    assert_eq!(terminal.wait().code(), Some(130));
}

#[test]
fn a_signal_restores_the_terminal() {
    let vm = Vm::new();
    for signal in [Signal::TERM, Signal::HUP, Signal::INT, Signal::ABORT] {
        let mut terminal = Terminal::run(vm.command(&[]));
        terminal.expect("guest> ");
        assert!(terminal.is_raw());
        process::kill_process(Pid::from_child(&terminal.child), signal).unwrap();
        assert_eq!(terminal.wait().signal(), Some(signal.as_raw()));
    }
}

#[test]
fn a_crash_or_a_timeout_restores_the_terminal() {
    let vm = Vm::new();
    let mut terminal = Terminal::run(vm.command(&["sh", "-c", "echo c > /proc/sysrq-trigger"]));
    terminal.expect("crashed");
    assert_eq!(terminal.wait().code(), Some(123));

    let vm = vm.time_limit(1);
    let mut terminal = Terminal::run(vm.command(&["sleep", "1000"]));
    assert_eq!(terminal.wait().code(), Some(124));
}

#[test]
fn in_a_pipeline_only_the_streams_on_the_terminal_get_one() {
    let vm = Vm::new();
    let script = "for fd in 0 1 2; do test -t $fd && echo $fd; done; echo ready >&2; cat";
    let mut terminal =
        Terminal::run_with(vm.command(&["sh", "-c", script]), |it| _ = it.stdout(Stdio::piped()));
    terminal.expect("ready\r\n");
    assert!(!terminal.is_raw());
    terminal.type_keys("typed\r\x04");
    let mut piped = String::new();
    terminal.child.stdout.take().unwrap().read_to_string(&mut piped).unwrap();
    assert_eq!(piped, "0\n2\ntyped\n");
    assert_eq!(terminal.wait().code(), Some(0));
}

#[test]
fn ctrl_a_x_also_leaves_a_guest_with_its_own_initramfs() {
    let vm = Vm::new().arg("-v").arg("--initramfs=initramfs");
    vm.write("initramfs", images::minimal_initramfs(b""));
    let vm = vm.arg("--cmdline=rdinit=/absent root=/dev/vda rootwait");
    let mut terminal = Terminal::run(vm.command(&[]));
    terminal.expect("Waiting for root device");
    assert!(terminal.is_raw());
    terminal.type_keys("\x01x");
    assert_eq!(terminal.wait().code(), Some(130));
}

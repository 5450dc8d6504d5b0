//! `ptvmm run -- COMMAND` feels like running COMMAND here.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::thread;
use std::time::UNIX_EPOCH;

use rustix::process::{Pid, Signal, kill_process};

use crate::common::{Output, Vm, on_both_kernels};

const FUSE_MAGIC: u32 = 0x6573_5546;
const TRACEFS_MAGIC: u32 = 0x7472_6163;

fn output_of(command: &mut Command) -> Output {
    command.output().unwrap().into()
}

fn spawn_reading(command: &mut Command) -> (Child, BufReader<ChildStdout>) {
    let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
    let stdout = BufReader::new(child.stdout.take().unwrap());
    (child, stdout)
}

fn line(reader: &mut impl BufRead) -> String {
    let mut line = String::new();
    reader.read_line(&mut line).unwrap();
    line
}

fn stdio_passes_byte_for_byte_and_separately(kernel: &str) {
    // Every byte value, in a pattern that does not repeat with the size of any buffer.
    let input: Vec<u8> = (0..3_000_001u32).map(|n| (n.wrapping_mul(n) >> 7 ^ n) as u8).collect();
    let vm = Vm::new().kernel(kernel);
    let mut command = vm.command(&["sh", "-c", "tee copy; tail -c 100000 copy >&2"]);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let (mut stdin, input) = (child.stdin.take().unwrap(), &input);
    let output = thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(input).unwrap());
        child.wait_with_output().unwrap()
    });
    assert_eq!(output.status.code(), Some(0), "{kernel}");
    assert!(output.stdout == *input, "{kernel}: stdout differs");
    assert!(output.stderr == input[input.len() - 100_000..], "{kernel}: stderr differs");
    assert!(fs::read(vm.dir().join("copy")).unwrap() == *input, "{kernel}: the file differs");
}

#[test]
fn input_and_output_flow_while_the_command_runs() {
    let vm = Vm::new();
    let (mut child, mut stdout) = spawn_reading(vm.command(&["cat"]).stdin(Stdio::piped()));
    for text in ["one\n", "two\n"] {
        child.stdin.as_ref().unwrap().write_all(text.as_bytes()).unwrap();
        assert_eq!(line(&mut stdout), text);
    }
    drop(child.stdin.take());
    assert_eq!(child.wait().unwrap().code(), Some(0));
}

#[test]
fn output_to_one_file_keeps_its_order() {
    let vm = Vm::new();
    let log = File::create(vm.dir().join("log")).unwrap();
    let script = "for n in $(seq 200); do echo out $n; echo err $n >/dev/stderr; done";
    let mut command = vm.command(&["sh", "-c", script]);
    output_of(command.stdout(log.try_clone().unwrap()).stderr(log)).success();
    let expected: String = (1..=200).map(|n| format!("out {n}\nerr {n}\n")).collect();
    assert_eq!(vm.read("log"), expected);
}

/// perf takes a pipe on stdout or stdin for its data file.
fn only_a_piped_stdin_is_a_pipe_and_every_stream_opens_by_name(kernel: &str) {
    let script = "for fd in 0 1 2; do test ! -p /proc/$$/fd/$fd || echo $fd is a pipe; done
                  cat /dev/stdin > /dev/stdout; echo plain; echo appended >> /dev/fd/1
                  sh -c 'echo redirected > /dev/stdout' | tr a-z A-Z
                  sh -c 'echo error > /dev/stdout' >&2";
    let vm = Vm::new().kernel(kernel);
    let (reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(b"piped\n").unwrap();
    drop(writer);
    for (stdin, start) in [(Stdio::null(), ""), (reader.into(), "0 is a pipe\npiped\n")] {
        let output = output_of(vm.command(&["sh", "-ec", script]).stdin(stdin));
        assert_eq!(output.stderr, "error\n");
        assert_eq!(output.success(), format!("{start}plain\nappended\nREDIRECTED\n"));
    }
}

/// It ends only after a pass in which its own writes have caused no context switch.
#[test]
fn perf_can_stream_a_recording_to_stdout() {
    let vm = Vm::new();
    let mut record = vm.command(&["perf", "record", "-e", "intel_pt//u", "-o", "-", "true"]);
    output_of(record.stdout(File::create(vm.dir().join("stream")).unwrap())).success();
    // Newer versions of perf crash unless they are told that the stream is on stdin.
    let mut decode = vm.command(&["sh", "-c", "cat | perf script -i - --itrace=b -F comm"]);
    let decoded = output_of(decode.stdin(File::open(vm.dir().join("stream")).unwrap())).success();
    assert!(decoded.lines().filter(|line| line.trim() == "true").count() > 1000, "{decoded}");
}

#[test]
fn a_closed_stdout_raises_sigpipe_in_the_command() {
    let vm = Vm::new();
    let script = "yes; echo yes ended with $? >&2; yes > /dev/stdout; echo and with $? >&2";
    let mut command = vm.command(&["sh", "-c", script]);
    let (child, mut stdout) = spawn_reading(command.stderr(Stdio::piped()));
    assert_eq!(line(&mut stdout), "y\n");
    drop(stdout);
    let output = Output::from(child.wait_with_output().unwrap()).expect_status(0);
    assert_eq!(output.stderr, "yes ended with 141\nand with 141\n");
}

#[test]
fn output_that_cannot_be_written_fails_the_run() {
    let vm = Vm::new();
    let full = File::options().write(true).open("/dev/full").unwrap();
    let output = output_of(vm.command(&["echo", "lost"]).stdout(full)).expect_status(125);
    assert!(output.stderr.contains("No space left on device"), "{output:?}");
}

#[test]
fn endless_input_and_leftover_processes_do_not_delay_the_end() {
    let vm = Vm::new();
    let mut command = vm.command(&["sh", "-c", "sleep 1000 & echo done"]);
    assert_eq!(output_of(command.stdin(File::open("/dev/zero").unwrap())).success(), "done\n");
}

#[test]
fn statuses_are_those_of_a_shell() {
    let vm = Vm::new();
    vm.write("data", "not a program");
    for (command, status, stderr) in [
        (&["sh", "-c", "exit 42"][..], 42, ""),
        (&["sh", "-c", "ulimit -c 0; kill -SEGV $$"], 128 + 11, "ptvmm: sh: killed by SIGSEGV\n"),
        (&["no\x1b[2J\nsuch"], 127, "ptvmm: no\\u{1b}[2J\\nsuch: command not found\n"),
        (&["./data"], 126, "ptvmm: ./data: cannot execute: Permission denied (os error 13)\n"),
    ] {
        let output = vm.run(command).expect_status(status);
        assert_eq!((output.stdout.as_str(), output.stderr.as_str()), ("", stderr));
    }
}

#[test]
fn a_victim_of_the_oom_killer_is_named_with_the_cure() {
    let output = Vm::new().arg("--memory=160M").run(&["tail", "/dev/zero"]).expect_status(128 + 9);
    assert_eq!(
        output.stderr,
        "ptvmm: tail: killed by the OOM killer, as the guest's 160.00 MiB ran out; raise --memory\n"
    );
}

#[test]
fn every_resource_limit_is_the_callers() {
    let script = "ulimit -S -c 77 -s 5000 -n 333 -t 900 -m 5555 -l 32 -x 99 -i 444 -q 8888 -R 7000000
                  ulimit -S -d 30000000 -v 40000000 -f 100000 -u $(($(ulimit -u | sed s/unlimited/99999/) - 1))
                  ulimit -H -n 777; cat /proc/self/limits > native; \"$@\"";
    let vm = Vm::new();
    let guest = output_of(&mut vm.under_bash(script, &["cat", "/proc/self/limits"])).success();
    assert!(guest.contains(" 333 ") && guest.contains(" 777 "), "{guest}");
    assert_eq!(guest, vm.read("native"));
}

#[test]
fn the_first_sigint_goes_to_the_command_and_the_second_ends_ptvmm() {
    let vm = Vm::new();
    let script = "trap 'echo caught' INT; echo ready; while :; do sleep 0.1; done";
    let (mut child, mut stdout) = spawn_reading(&mut vm.command(&["sh", "-c", script]));
    for expected in ["ready\n", "caught\n"] {
        assert_eq!(line(&mut stdout), expected);
        kill_process(Pid::from_child(&child), Signal::INT).unwrap();
    }
    assert_eq!(child.wait().unwrap().signal(), Some(Signal::INT.as_raw()));
}

#[test]
fn arguments_and_the_environment_are_unchanged() {
    let vm = Vm::new();
    let odd = OsStr::from_bytes(b"a 'b'\n\"c\" $d \xff=");
    let large = "x".repeat(100_000);
    let mut command = vm.command(&["env", "-0"]);
    command.arg(OsStr::from_bytes(&[b"ARGUMENT=", odd.as_bytes()].concat()));
    command.env("ODD", odd).env("EMPTY", "").envs((0..5).map(|n| (format!("LARGE{n}"), &large)));
    let mut native = Command::new("env");
    native.args(command.get_args().skip_while(|&word| word != "-0"));
    native.envs(command.get_envs().map(|(name, value)| (name, value.unwrap())));

    // PATH gains a directory on a host without perf.
    let [guest, native] = [command, native].map(|mut command| {
        let output = command.output().unwrap();
        assert!(output.status.success());
        let variables = output.stdout.split(|&byte| byte == 0).map(<[u8]>::to_vec);
        let mut variables: Vec<_> = variables.filter(|it| !it.starts_with(b"PATH=")).collect();
        variables.sort();
        variables
    });
    assert!(guest == native, "the environments differ");
}

fn the_guest_has_the_callers_umask_and_host_name_and_its_own_kernels_files(kernel: &str) {
    let script =
        "umask; uname -n; stat -f -c %t /usr/bin /sys/kernel/tracing; cat /sys/class/net/lo/flags";
    let here = output_of(Command::new("sh").args(["-c", "umask; uname -n"])).success();
    assert_eq!(
        Vm::new().kernel(kernel).shell(script).success(),
        format!("{here}{FUSE_MAGIC:x}\n{TRACEFS_MAGIC:x}\n0x9\n")
    );
}

/// Otherwise `make` would take a file that the guest has just written for old, or for one from the future.
#[test]
fn the_clock_is_never_ahead_of_the_host_nor_behind_the_launch() {
    let now = || UNIX_EPOCH.elapsed().unwrap().as_nanos();
    let (vm, launch) = (Vm::new(), now());
    let (mut child, mut stdout) = spawn_reading(&mut vm.command(&["date", "+%s%N"]));
    let guest: u128 = line(&mut stdout).trim_end().parse().unwrap();
    assert!((launch..now()).contains(&guest), "{guest} after a launch at {launch}");
    assert!(child.wait().unwrap().success());
}

#[test]
fn any_working_directory_is_the_same_in_the_guest() {
    let vm = Vm::new();
    let odd = vm.dir().canonicalize().unwrap().join(OsStr::from_bytes(b"a b,c\xff"));
    fs::create_dir(&odd).unwrap();
    for directory in [odd.as_path(), "/".as_ref(), "/tmp".as_ref(), "/sys/kernel".as_ref()] {
        let mut command = vm.command(&["readlink", "-n", "/proc/self/cwd"]);
        let output = command.current_dir(directory).output().unwrap();
        assert_eq!(OsStr::from_bytes(&output.stdout), directory, "{output:?}");
    }
}

#[test]
fn closed_stdio_and_a_linked_working_directory_do_no_harm() {
    let vm = Vm::new();
    let (run, mut shell) =
        (vm.command(&["sh", "-c", "cat; echo lost; echo kept >file"]), Command::new("sh"));
    shell.args(["-c", r#"mkdir real; ln -s real link; cd link; exec "$0" "$@" <&- >&- 2>&-"#]);
    output_of(shell.arg(run.get_program()).args(run.get_args()).current_dir(vm.dir())).success();
    assert_eq!(vm.read("real/file"), "kept\n");
}

#[test]
fn without_a_command_a_shell_reads_stdin() {
    let vm = Vm::new();
    let script = File::open(vm.write("script", "echo $((6 * 7))\nexit 3\n")).unwrap();
    let (mut child, mut stdout) =
        spawn_reading(vm.command(&[]).env("SHELL", "/bin/sh").stdin(script));
    let mut text = String::new();
    stdout.read_to_string(&mut text).unwrap();
    assert_eq!((text.as_str(), child.wait().unwrap().code()), ("42\n", Some(3)));
}

on_both_kernels! {
    new: stdio_passes_byte_for_byte_and_separately,
    old: only_a_piped_stdin_is_a_pipe_and_every_stream_opens_by_name,
    new: the_guest_has_the_callers_umask_and_host_name_and_its_own_kernels_files,
}

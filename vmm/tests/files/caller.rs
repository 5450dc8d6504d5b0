//! A process, on the host or in a guest, that makes the system calls that a test names: `calls.c`.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use super::natively;
use crate::common::{Output, Vm};

pub struct Caller {
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl Caller {
    /// One on the host and one in a guest, in the same directory.
    pub fn pair(vm: &Vm) -> (Self, Self) {
        vm.write("calls.c", include_str!("calls.c"));
        natively(vm.dir(), "cc -O2 -Wall -Wextra -Werror -o calls calls.c");
        let mut host = Command::new(vm.dir().join("calls"));
        (Self::start(host.current_dir(vm.dir())), Self::start(&mut vm.command(&["./calls"])))
    }

    fn start(command: &mut Command) -> Self {
        command.env("LC_ALL", "C").stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        Self { answers: BufReader::new(child.stdout.take().unwrap()), child }
    }

    /// Does not wait for the call to return.
    pub fn begin(&mut self, call: &str) {
        writeln!(self.child.stdin.as_ref().unwrap(), "{call}").unwrap();
    }

    pub fn answer(&mut self) -> String {
        let mut line = String::new();
        assert!(self.answers.read_line(&mut line).unwrap() != 0, "the caller has ended");
        line.trim_end().into()
    }

    pub fn call(&mut self, call: &str) -> String {
        self.begin(call);
        self.answer()
    }

    /// Makes calls that must succeed.
    #[track_caller]
    pub fn all(&mut self, calls: &[&str]) {
        for call in calls {
            assert_eq!(self.call(call), "0", "{call}");
        }
    }

    /// Gives a script's output as one line, which ends with `failed` if the script did.
    pub fn shell(&mut self, script: &str) -> String {
        let script = script.replace('\n', " ");
        self.call(&format!(
            "$ out=$( ( set -e; {script} ) 2>&1 </dev/null ); s=$?; printf '%s ' $out; exit $s"
        ))
    }

    pub fn finish(self) -> Output {
        self.child.wait_with_output().unwrap().into()
    }
}

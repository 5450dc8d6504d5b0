//! Somebody who is not root, and has neither perf nor a cache.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use tempfile::TempDir;

use crate::common::Output;

const NOBODY: u32 = 65534;

pub struct NewUser(TempDir);

impl NewUser {
    pub fn new() -> Self {
        let home = tempfile::tempdir().unwrap();
        let bin = home.path().join("bin");
        fs::set_permissions(&home, fs::Permissions::from_mode(0o777)).unwrap();
        fs::create_dir(&bin).unwrap();
        for program in fs::read_dir("/usr/bin").unwrap().map(Result::unwrap) {
            if program.file_name() != "perf" {
                symlink(program.path(), bin.join(program.file_name())).unwrap();
            }
        }
        Self(home)
    }

    pub fn home(&self) -> &Path {
        self.0.path()
    }

    /// Runs a program that lies in the home, and gives its stdout.
    pub fn run(&self, program: &str, arguments: &[&str]) -> String {
        let mut command = Command::new(self.home().join(program));
        command.args(arguments).current_dir(self.home()).stdin(Stdio::null());
        command
            .env("HOME", self.home())
            .env("PATH", self.home().join("bin"))
            .env_remove("XDG_CACHE_HOME");
        if rustix::process::getuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        Output::from(command.output().unwrap()).success()
    }

    #[track_caller]
    pub fn assert_traces(&self, ptvmm: &str) {
        let script = "perf record -e intel_pt//u -- ls / && perf script --call-trace | head";
        let stdout = self.run(ptvmm, &["run", "--timeout", "300", "--", "sh", "-c", script]);
        assert!(stdout.lines().any(|line| line == "usr"), "{stdout}");
        assert!(stdout.lines().any(|line| line.contains("ld-linux-x86-64.so")), "{stdout}");
        for made in [".cache/ptvmm/perf", "perf.data", ".debug/[vdso]"] {
            assert!(self.home().join(made).exists(), "{made}");
        }
    }
}

//! Runs the commands that the README and the pages of docs/ show.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use images::Cache;
use rustix::process::{Pid, Signal, kill_process_group};
use tempfile::TempDir;

use super::kernels::build_tree;
use crate::common::{Output, PTVMM, packaged};
use crate::tenant::disks;

/// A line that starts with one of these is a command.
const PROGRAMS: [&str; 4] = ["ptvmm ", "perf ", "curl ", "ssh "];

/// The first lines of the examples that are left out.
const NOT_RUN: [&str; 7] = [
    // These build, test or install the project, or a kernel.
    "make ",
    "cargo ",
    "sudo apt ",
    "cd ~/linux",
    "git bisect ",
    // This changes the host.
    "useradd ",
    // A synopsis.
    "ptvmm report FILE",
];

/// What stands for another machine, or for a place that is not the test's.
const STAND_INS: [(&str, &str); 4] = [
    ("ssh host ", ""),
    ("/run/ptvmm/web/api", "vm.sock"),
    ("/var/tmp", "'\"$PWD\"'"),
    ("| less", "| wc"),
];

const TENANT: &str = "ptvmm run --disk path=root.raw --api-socket vm.sock &";

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// The commands of each indented block.
fn examples(page: &Path) -> Vec<Vec<String>> {
    let text = fs::read_to_string(page).unwrap().replace("\\\n", "");
    let blocks = text.split("\n\n").filter_map(|block| block.strip_prefix("    "));
    let commands = |block: &str| {
        let lines = block.lines().map(|line| line.trim_start_matches([' ', '$']));
        let lines = lines.filter(|line| {
            PROGRAMS.iter().any(|it| line.starts_with(it)) && !line.contains("[OPTIONS]")
        });
        lines
            .map(|line| STAND_INS.iter().fold(line.to_owned(), |line, it| line.replace(it.0, it.1)))
            .collect()
    };
    let is_run = |block: &&str| !NOT_RUN.iter().any(|it| block.starts_with(it));
    blocks.filter(is_run).map(commands).collect()
}

/// A home with all that the examples mention.
struct Desk(TempDir);

struct Background(Child);

impl Drop for Background {
    fn drop(&mut self) {
        _ = kill_process_group(Pid::from_child(&self.0), Signal::KILL);
        _ = self.0.wait();
    }
}

impl Desk {
    fn new() -> Self {
        let desk = Self(tempfile::tempdir().unwrap());
        build_tree(&packaged("6.12"), &desk.path("linux"));
        disks::busybox(&desk.path("root.raw"));
        symlink("/bin/true", desk.path("my-program")).unwrap();
        fs::write(desk.path("Makefile"), "all:\n\tls /\n").unwrap();
        fs::write(
            desk.path("ptvmm"),
            format!("#!/bin/sh\nexec timeout --foreground 900 {PTVMM} \"$@\"\n"),
        )
        .unwrap();
        fs::set_permissions(desk.path("ptvmm"), fs::Permissions::from_mode(0o755)).unwrap();
        desk
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn shell(&self, line: &str) -> Command {
        let (cache, mut shell) = (Cache::for_user().unwrap(), Command::new("bash"));
        let curl = cache.packages(&["curl"]).unwrap();
        let own =
            [self.0.path().into(), cache.perf_directory().unwrap(), curl.root().join("usr/bin")];
        let path = std::env::join_paths(
            own.into_iter().chain(std::env::split_paths(&std::env::var_os("PATH").unwrap())),
        );
        // A reader such as `head` ends its writer with SIGPIPE, which is no failure.
        let script = format!(
            "{line}\nfor s in ${{PIPESTATUS[@]}}; do [ $s = 0 -o $s = 141 ] || exit $s; done; wait"
        );
        shell
            .args(["-c", &script.replace("curl ", "curl --fail ")])
            .current_dir(self.0.path())
            .stdin(Stdio::null());
        shell.env("HOME", self.0.path()).env("XDG_CACHE_HOME", cache.root().parent().unwrap());
        shell.env("PATH", path.unwrap()).env("LD_LIBRARY_PATH", curl.library_path());
        shell
    }

    fn start(&self, line: &str) -> Background {
        // The last tenant was killed with its shell, and may hold the disk a moment longer.
        fs::File::open(self.path("root.raw")).unwrap().lock().unwrap();
        _ = fs::remove_file(self.path("vm.sock"));
        let mut tenant =
            Background(self.shell(line).process_group(0).stdout(Stdio::null()).spawn().unwrap());
        while !self.path("vm.sock").exists() {
            assert!(tenant.0.try_wait().unwrap().is_none(), "{line}");
            std::thread::sleep(Duration::from_millis(20));
        }
        tenant
    }

    fn run_example(&self, lines: &[String]) {
        let mut tenant = None;
        for line in lines {
            if line.ends_with('&') {
                tenant = Some(self.start(line));
                continue;
            } else if line.contains("vm.sock") {
                tenant.get_or_insert_with(|| self.start(TENANT));
            }
            let (output, crashes) =
                (Output::from(self.shell(line).output().unwrap()), line.contains("sysrq-trigger"));
            assert_eq!(output.status, if crashes { 123 } else { 0 }, "{line}: {output:?}");
        }
    }
}

/// Gives the number of commands.
fn run_page(page: &Path) -> usize {
    let examples = examples(page);
    let count = examples.iter().map(Vec::len).sum();
    if count > 0 {
        let desk = Desk::new();
        examples.iter().for_each(|lines| desk.run_example(lines));
    }
    count
}

#[test]
fn the_readmes_commands_work() {
    assert!(run_page(&root().join("README.md")) >= 9);
}

#[test]
#[ignore = "slow: make test-all"]
fn the_manuals_commands_work() {
    let pages = fs::read_dir(root().join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let count: usize =
        pages.filter(|it| it.extension() == Some("md".as_ref())).map(|it| run_page(&it)).sum();
    assert!(count >= 24, "{count}");
}

//! The examples that use the program.

use std::fs;
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};

use super::home::Home;
use super::pages::{Example, Place, distinct, examples};
use crate::common::{Output, packaged, release_of};
use crate::install::kernels::build_tree;
use crate::tenant::disks;

/// For placeholders, for other machines, and for places that are not the test's.
const STAND_INS: [(&str, &str); 8] = [
    ("--kernel K", "--kernel ~/linux"),
    ("--package NAME", "--package curl"),
    ("SOCKET", "vm.sock"),
    ("ssh host ", ""),
    ("/run/ptvmm/web/api", "vm.sock"),
    ("ptvmm image clean", "XDG_CACHE_HOME=$PWD/spare ptvmm image clean"),
    ("curl --", "curl --fail --"),
    ("| less", "| wc"),
];

/// It needs a host with PT, which `nested::host_source::the_suite_passes` gives it.
const NEEDS_PT: &str = "ptvmm test --trace-source host";

const TENANT: &str = "ptvmm run --disk path=root.raw --api-socket vm.sock &";

/// A home with all that the examples mention.
struct Desk(Home);

struct Background(Child);

impl Drop for Background {
    fn drop(&mut self) {
        _ = kill_process_group(Pid::from_child(&self.0), Signal::KILL);
        _ = self.0.wait();
    }
}

fn with_stand_ins(line: &str) -> String {
    let line = line.replace("RELEASE", &release_of(&packaged("6.12")).replace("-cloud-amd64", ""));
    STAND_INS.iter().fold(line, |line, it| line.replace(it.0, it.1))
}

impl Desk {
    fn new() -> Self {
        let home = Home::new(std::env::temp_dir(), &["curl"]);
        build_tree(&packaged("6.12"), &home.path("linux"));
        disks::busybox(&home.path("root.raw"));
        symlink("/bin/true", home.path("my-program")).unwrap();
        fs::write(home.path("Makefile"), "all:\n\tls /\n").unwrap();
        Self(home)
    }

    fn start(&self, line: &str) -> Background {
        let home = &self.0;
        // The last tenant was killed with its shell, and may hold the disk a moment longer.
        fs::File::open(home.path("root.raw")).unwrap().lock().unwrap();
        _ = fs::remove_file(home.path("vm.sock"));
        let mut tenant =
            Background(home.shell(line).process_group(0).stdout(Stdio::null()).spawn().unwrap());
        while !home.path("vm.sock").exists() {
            assert!(tenant.0.try_wait().unwrap().is_none(), "{line}");
            std::thread::sleep(Duration::from_millis(20));
        }
        tenant
    }

    fn run(&self, commands: &[String]) {
        let mut tenant = None;
        for line in commands.iter().map(|line| with_stand_ins(line)) {
            if line.ends_with('&') {
                tenant = Some(self.start(&line));
                continue;
            } else if line.contains("vm.sock") {
                tenant.get_or_insert_with(|| self.start(TENANT));
            }
            let output = Output::from(self.0.shell(&line).output().unwrap());
            let status = if line.contains("sysrq-trigger") { 123 } else { 0 };
            assert_eq!(output.status, status, "{line}: {output:?}");
        }
    }
}

/// Runs the blocks of each page on a desk of its own, and gives the number of commands.
fn run_blocks(is_wanted: impl Fn(&Example) -> bool) -> usize {
    let mut blocks = examples(Place::Desk);
    blocks.retain(|it| it.is_block && is_wanted(it));
    for page in blocks.chunk_by(|one, next| one.page == next.page) {
        let desk = Desk::new();
        page.iter().for_each(|block| desk.run(&block.commands()));
    }
    blocks.iter().map(|it| it.commands().len()).sum()
}

#[test]
fn the_readmes_commands_work() {
    assert!(run_blocks(|it| it.page.ends_with("README.md")) >= 9);
}

#[test]
#[ignore = "slow: make test-all"]
fn the_manuals_commands_work() {
    assert!(run_blocks(|it| !it.page.ends_with("README.md")) >= 24);
}

#[test]
#[ignore = "slow: make test-all"]
fn commands_in_sentences_and_tables_work() {
    let examples = examples(Place::Desk).into_iter();
    let commands = distinct(examples.filter(|it| !it.is_block && it.text != NEEDS_PT));
    assert!(commands.len() >= 12, "{commands:?}");
    Desk::new().run(&commands);
}

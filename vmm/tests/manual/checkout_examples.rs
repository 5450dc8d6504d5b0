//! The examples that build, measure, fuzz and pack the project. They run in a clone of the last commit.

use std::path::Path;
use std::process::{Command, Stdio};

use tempfile::TempDir;

use super::pages::{Environment, distinct, examples, root};
use crate::common::{Output, PTVMM};
use crate::tracing::on_host;

/// The first two run this module, and `install::packages` runs the third.
const RUN_ELSEWHERE: [&str; 3] =
    ["make test", "make test-all", "cargo install --locked --git URL ptvmm"];

/// Part of what the commands that begin so must print.
const RESULTS: [(&str, &str); 7] = [
    ("make run", "ld-linux-x86-64.so"),
    ("make bench", "|"),
    ("make fuzz", "DONE"),
    ("make lab CMD", "usr"),
    ("cargo test", "... ok"),
    ("cargo doc", "Opening"),
    ("apt install", "Setting up ptvmm"),
];

/// Lets a guest install packages, whether or not the host's user may read apt's locks.
const AS_ROOT: &str = "mkdir /run/upper /run/work
    mount -t overlay -o lowerdir=/usr,upperdir=/run/upper,workdir=/run/work overlay /usr
    for it in /var/cache /var/log /var/lib/apt; do mount -t tmpfs tmpfs $it; done
    rm -f /var/lib/dpkg/lock* /var/lib/dpkg/triggers/Lock";

fn shell(line: &str, checkout: &Path) -> Command {
    if line.starts_with("apt ") {
        let mut guest = Command::new(PTVMM);
        guest.args(["run", "--accel=soft", "--timeout=300"]);
        guest.args(["--overlay=/etc", "--overlay=/run", "--overlay=/var", "--", "sh", "-ec"]);
        guest.arg(format!("{AS_ROOT}\n{line}\n/usr/bin/ptvmm doctor"));
        return guest;
    }
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("PATH=$CARGO_INSTALL_ROOT/bin:$PATH; {line} 2>&1")]);
    shell.env("CARGO_INSTALL_ROOT", checkout.join("target/installed")).env("BROWSER", "true");
    // Unless a command says otherwise: one round of the benchmarks, and five seconds of each fuzzer.
    shell.envs([("ROUNDS", "1"), ("EACH", "5")]);
    shell.env_remove("CARGO_TARGET_DIR");
    shell
}

fn works(line: &str, checkout: &Path) -> bool {
    let mut shell = shell(line, checkout);
    let output = Output::from(shell.current_dir(checkout).stdin(Stdio::null()).output().unwrap());
    eprintln!("$ {line}\n{output:?}");
    let mut results = RESULTS.iter().filter(|it| line.starts_with(it.0));
    output.status == 0 && results.all(|it| output.stdout.contains(it.1))
}

#[test]
#[ignore = "slow: make test-all"]
fn the_commands_for_a_checkout_work() {
    let checkout = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    on_host(Command::new("git").args(["clone", "--quiet"]).arg(root()).arg(checkout.path()));
    let mut commands = distinct(examples(Environment::Checkout));
    commands.retain(|it| !RUN_ELSEWHERE.contains(&it.as_str()));
    // The manual names `make fuzz` before the tool that it needs.
    commands.sort_by_key(|it| !it.starts_with("cargo install"));
    assert!(commands.len() >= 19, "{commands:?}");

    // They take long, so a failure does not stop the rest.
    commands.retain(|line| !works(line, checkout.path()));
    assert_eq!(commands, [""; 0]);
}

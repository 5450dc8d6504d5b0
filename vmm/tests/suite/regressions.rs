//! The suite passes a small kernel from Debian's source, and fails it once a past fix is undone.

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use images::{Cache, KERNEL_CONFIG, Packages};
use tempfile::TempDir;

use super::Report;
use crate::common::Vm;
use crate::tracing::on_host;

const SOURCE: &str = "linux-source-6.1";
const DRIVER: &str = "arch/x86/events/intel/pt.c";

struct Tree {
    tools: Packages,
    root: PathBuf,
    scratch: TempDir,
}

impl Tree {
    fn configured() -> Self {
        let cache = Cache::for_user().unwrap();
        let archive = cache.packages(&[SOURCE]).unwrap().path(format!("usr/src/{SOURCE}.tar.xz"));
        let tools = cache.packages(&["bc", "bison", "flex", "libelf-dev", "m4"]).unwrap();
        let scratch = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        on_host(Command::new("tar").arg("xf").arg(archive).current_dir(&scratch));
        // The package's own link dangles if the host has the library.
        let libelf = tools.path("usr/lib/x86_64-linux-gnu/libelf.so.1");
        symlink(libelf, scratch.path().join("libelf.so")).unwrap();

        let tree = Self { tools, root: scratch.path().join(SOURCE), scratch };
        fs::write(tree.root.join("kernel/configs/ptvmm.config"), KERNEL_CONFIG).unwrap();
        ["tinyconfig", "ptvmm.config"].into_iter().for_each(|target| tree.make(target));
        tree
    }

    fn make(&self, target: &str) {
        let mut path = OsString::from(self.tools.root().join("usr/bin:"));
        path.extend(std::env::var_os("PATH"));
        let jobs = std::thread::available_parallelism().map_or(1, usize::from);
        let mut make = Command::new("make");
        make.arg(format!("-sj{jobs}")).arg(target).current_dir(&self.root).envs([
            ("PATH", path),
            ("M4", self.tools.path("usr/bin/m4").into()),
            ("BISON_PKGDATADIR", self.tools.path("usr/share/bison").into()),
            ("C_INCLUDE_PATH", self.tools.root().join("usr/include").into()),
            ("LIBRARY_PATH", self.scratch.path().into()),
            ("LD_LIBRARY_PATH", self.tools.library_path()),
        ]);
        on_host(make.env_remove("MAKEFLAGS"));
    }

    fn test(&self) -> Report {
        self.make("bzImage");
        Report::of(&["--kernel", self.root.to_str().unwrap()])
    }

    /// The failures of a kernel whose driver lacks these words.
    fn failures_without(&self, fix: &str) -> Vec<String> {
        let (path, source) =
            (self.root.join(DRIVER), fs::read_to_string(self.root.join(DRIVER)).unwrap());
        assert_eq!(source.matches(fix).count(), 1, "{fix}");
        fs::write(&path, source.replace(fix, "")).unwrap();
        let failures = self.test().with("failed");
        fs::write(&path, source).unwrap();
        failures
    }
}

#[test]
#[ignore = "builds a kernel; make test-all runs it"]
fn undone_fixes_are_found() {
    let tree = Tree::configured();
    let report = tree.test();
    report.assert_success();
    assert_eq!(report.names("skipped"), ["aux::pause_and_resume"]);
    assert_eq!(Vm::new().kernel(&tree.root).shell("echo hello").success(), "hello\n");

    // Commit 5b590160d2cf.
    let failures = tree.failures_without(" || (base == old && wrapped)");
    let is_named = |it: &String| it.contains("full_buffer") && it.contains("reported as 0 bytes");
    assert!(failures.iter().any(is_named), "{failures:?}");

    // Commit 1d9093457b24.
    let failures = tree.failures_without("!buf->single &&");
    let is_named = |it: &String| it.starts_with("filters::stop_in_snapshot: the kernel says");
    assert!(failures.iter().any(is_named), "{failures:?}");
}

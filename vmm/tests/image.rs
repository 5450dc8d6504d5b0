//! Each way to name a kernel, and the first run of a new user.

mod common;

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use common::{KERNELS, Output, PTVMM, Vm};
use images::{Cache, Kernel, KernelChoice, Kind};

const NOBODY: u32 = 65534;

fn packaged(version: &str) -> Kernel {
    Cache::for_user().unwrap().kernel(&KernelChoice::Version(version.into())).unwrap()
}

fn release_of(kernel: &Kernel) -> &str {
    kernel.original().to_str().unwrap().rsplit_once("vmlinuz-").unwrap().1
}

/// The layout that `make` leaves, from a packaged kernel's files.
fn build_tree(kernel: &Kernel, tree: &Path) -> PathBuf {
    let root = kernel.original().ancestors().nth(2).unwrap();
    let modules =
        ["lib/modules", "usr/lib/modules"].map(|it| root.join(it).join(release_of(kernel)));
    let modules = modules.iter().find(|path| path.exists()).unwrap();
    fs::create_dir_all(tree.join("arch/x86/boot")).unwrap();
    fs::copy(kernel.original(), tree.join("arch/x86/boot/bzImage")).unwrap();
    for directory in ["drivers", "fs"] {
        symlink(modules.join("kernel").join(directory), tree.join(directory)).unwrap();
    }
    for (list, suffix) in [("modules.builtin", ".ko"), ("modules.order", ".o")] {
        let text = fs::read_to_string(modules.join(list)).unwrap();
        let lines = text.lines().map(|line| line["kernel/".len()..].replace(".ko", suffix) + "\n");
        fs::write(tree.join(list), lines.collect::<String>()).unwrap();
    }
    tree.into()
}

#[test]
fn a_version_boots_that_series_and_the_default_is_6_12() {
    for version in KERNELS {
        let release = Vm::new().kernel(version).run(&["uname", "-r"]).success();
        assert!(release.starts_with(&format!("{version}.")), "{release}");
    }
    assert!(Vm::new().run(&["uname", "-r"]).success().starts_with("6.12."));
}

/// On 6.1 nothing works unless the modules are found.
#[test]
fn a_bzimage_a_vmlinux_and_a_build_tree_boot_with_their_modules() {
    let (kernel, scratch) = (packaged("6.1"), tempfile::tempdir().unwrap());
    let tree = build_tree(&kernel, scratch.path());
    for path in [kernel.original(), kernel.path(), &tree] {
        let release = Vm::new().kernel(path).run(&["uname", "-r"]).success();
        assert_eq!(release.trim_end(), release_of(&kernel), "{}", path.display());
    }
}

#[test]
fn a_tree_without_a_driver_names_the_option() {
    let scratch = tempfile::tempdir().unwrap();
    let tree = build_tree(&packaged("6.1"), scratch.path());
    let list = fs::read_to_string(tree.join("modules.order")).unwrap();
    fs::write(tree.join("modules.order"), list.replace("fs/fuse/virtiofs.o\n", "")).unwrap();
    let output = Vm::new().kernel(tree).run(&["true"]).expect_status(125);
    assert!(output.stderr.contains("CONFIG_VIRTIO_FS"), "{output:?}");
}

#[test]
fn a_rebuilt_bzimage_replaces_its_cached_vmlinux() {
    let scratch = tempfile::tempdir().unwrap();
    let (cache, file) = (Cache::at(scratch.path()).unwrap(), scratch.path().join("bzImage"));
    for kernel in KERNELS.map(packaged) {
        fs::copy(kernel.original(), &file).unwrap();
        let unpacked = cache.kernel(&KernelChoice::Path(file.clone())).unwrap();
        assert!(fs::read(unpacked.path()).unwrap() == fs::read(kernel.path()).unwrap());
        let kinds: Vec<_> = cache.entries().unwrap().iter().map(|entry| entry.kind).collect();
        assert_eq!(kinds, [Kind::Vmlinux]);
    }
}

#[test]
fn a_user_without_root_perf_or_a_cache_gets_a_decoded_trace() {
    let home = tempfile::tempdir().unwrap();
    let (home, bin) = (home.path(), home.path().join("bin"));
    fs::set_permissions(home, fs::Permissions::from_mode(0o777)).unwrap();
    fs::create_dir(&bin).unwrap();
    for program in fs::read_dir("/usr/bin").unwrap().map(Result::unwrap) {
        if program.file_name() != "perf" {
            symlink(program.path(), bin.join(program.file_name())).unwrap();
        }
    }
    // The build directory may be closed to other users. A child makes the copy, so that no other
    // test's fork can hold it open for writing when it runs.
    assert!(Command::new("cp").arg(PTVMM).arg(home.join("ptvmm")).status().unwrap().success());

    let script = "perf record -e intel_pt//u -- ls / && perf script --call-trace | head";
    let mut command = Command::new(home.join("ptvmm"));
    command.args(["run", "--timeout", "300", "--", "sh", "-c", script]).current_dir(home);
    command.env("HOME", home).env("PATH", &bin);
    command.env_remove("XDG_CACHE_HOME");
    if rustix::process::getuid().is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    let stdout = Output::from(command.output().unwrap()).success();
    assert!(stdout.lines().any(|line| line == "usr"), "{stdout}");
    assert!(stdout.lines().any(|line| line.contains("ld-linux-x86-64.so")), "{stdout}");
    assert!(home.join(".cache/ptvmm/perf").exists());
    assert!(home.join("perf.data").exists());
    assert!(home.join(".debug/[vdso]").exists());
}

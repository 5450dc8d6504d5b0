//! Each way to name a kernel.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use images::{Cache, Kernel, KernelChoice, Kind};

use crate::common::{KERNELS, Vm, generic_kernel, modules_of, packaged, release_of, tools};
use crate::tracing::decode::record_in;
use crate::tracing::on_host;

/// The layout that `make` leaves, from a packaged kernel's files.
pub fn build_tree(kernel: &Kernel, tree: &Path) -> PathBuf {
    let modules = modules_of(kernel);
    fs::create_dir_all(tree.join("arch/x86/boot")).unwrap();
    fs::copy(kernel.original(), tree.join("arch/x86/boot/bzImage")).unwrap();
    for directory in ["arch/x86/kvm", "drivers", "fs", "virt"] {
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
        let release = Vm::shared(version).shell("uname -r").success();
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

/// `program` is one of Debian's compressors, with its options.
fn compress(program: &str, from: &Path, to: &Path) {
    let tools = tools(&["gzip", "lz4", "xz-utils", "zstd"]);
    let mut tool = Command::new("sh");
    tool.args(["-c", r#"PATH=$3/usr/bin:$3/bin:$PATH; $0 -c <"$1" >"$2""#, program]);
    on_host(tool.args([from, to, tools.root()]).env("LD_LIBRARY_PATH", tools.library_path()));
}

/// The payloads have the form that Linux's build gives them. No decompressor of the kernel's is left to fall back on.
#[test]
fn a_kernel_may_be_compressed_in_any_of_four_ways() {
    const SETUP_SECTS: usize = 0x1F1;
    const PAYLOAD_OFFSET: usize = 0x248;
    let (kernel, vm) = (packaged("6.1"), Vm::new());
    let (cache, file) = (Cache::at(vm.dir().join("cache")).unwrap(), vm.dir().join("bzImage"));
    let start = &fs::read(kernel.path()).unwrap()[..3 << 20];
    let size = start.len() as u32;
    let mut setup = fs::read(kernel.original()).unwrap();
    setup.truncate((usize::from(setup[SETUP_SECTS]) + 1) * 512);
    for program in ["gzip -1", "xz --check=crc32 --x86 --lzma2=preset=0", "lz4 -l", "zstd -1"] {
        compress(program, &vm.write("start", start), &file);
        let mut payload = fs::read(&file).unwrap();
        if !program.starts_with("gzip") {
            payload.extend(size.to_le_bytes());
        }
        let place = [0, payload.len() as u32].map(u32::to_le_bytes).concat();
        setup[PAYLOAD_OFFSET..][..place.len()].copy_from_slice(&place);
        fs::write(&file, [&setup[..], &payload].concat()).unwrap();
        let unpacked = cache.kernel(&KernelChoice::Path(file.clone())).unwrap();
        assert!(fs::read(unpacked.path()).unwrap() == start, "{program}");
    }
}

#[test]
fn so_may_its_whole_file() {
    let (kernel, vm) = (packaged("6.1"), Vm::new().kernel("vmlinux.z"));
    let (cache, file) = (Cache::at(vm.dir().join("cache")).unwrap(), vm.dir().join("vmlinux.z"));
    let unpack = || cache.kernel(&KernelChoice::Path(file.clone()));
    let refusal = || unpack().unwrap_err().to_string();
    let start = &fs::read(kernel.path()).unwrap()[..200_000];
    for program in ["gzip", "xz", "lz4", "lz4 -l", "zstd"] {
        compress(program, &vm.write("start", start), &file);
        assert!(fs::read(unpack().unwrap().path()).unwrap() == start, "{program}");
        let whole = fs::read(&file).unwrap();
        fs::write(&file, &whole[..whole.len() / 2]).unwrap();
        assert!(refusal().contains("cannot unpack"), "{program}: {}", refusal());
        compress(program, &vm.write("zeros", [0; 9000]), &file);
        assert!(refusal().contains("neither a bzImage nor"), "{program}: {}", refusal());
    }
    compress("gzip -1", kernel.original(), &file);
    assert!(fs::read(unpack().unwrap().path()).unwrap() == fs::read(kernel.path()).unwrap());
    // 6.1 runs no command unless its modules are found, by the release in the file.
    compress("zstd -1", kernel.path(), &file);
    assert_eq!(vm.run(&["uname", "-r"]).success().trim_end(), release_of(&kernel));
}

#[test]
fn modules_may_be_compressed_in_any_of_four_ways() {
    let (kernel, vm) = (packaged("6.1"), Vm::new().kernel("tree"));
    let tree = build_tree(&kernel, &vm.dir().join("tree"));
    let packaged = tree.join("fs").read_link().unwrap();
    fs::remove_file(tree.join("fs")).unwrap();
    for directory in ["fuse", "overlayfs"] {
        fs::create_dir_all(tree.join("fs").join(directory)).unwrap();
    }
    let compress = |module: &str, program: &str, suffix: &str| {
        compress(program, &packaged.join(module), &tree.join(format!("fs/{module}.{suffix}")));
    };
    compress("fuse/fuse.ko", "gzip", "gz");
    compress("fuse/virtiofs.ko", "zstd", "zst");
    for (program, suffix) in [("xz --check=crc32", "xz"), ("lz4", "lz4"), ("lz4 -l", "lz4")] {
        compress("overlayfs/overlay.ko", program, suffix);
        assert_eq!(
            vm.shell("grep -cE '^(fuse|virtiofs|overlay) ' /proc/modules").success(),
            "3\n",
            "{program}"
        );
        fs::remove_file(tree.join(format!("fs/overlayfs/overlay.ko.{suffix}"))).unwrap();
    }
}

#[test]
#[ignore = "slow: make test-all"]
fn debians_generic_kernels_trace_too() {
    // Packages come from the host's own sources, which have no later one.
    for version in ["6.1", "6.12"] {
        let [run] = record_in(
            &Vm::new().kernel(generic_kernel(version)),
            ["--kcore -m,32M -e intel_pt// -- ls /"],
        );
        run.assert_whole();
        assert!(run.instructions_in("kernel") > 100_000);
    }
}

//! Where a command's writes go, and what it sees of the host's changes and of its kernel's modules.

use std::fs;
use std::path::Path;

use rustix::fs::XattrFlags;
use tempfile::{TempDir, tempdir, tempdir_in};

use super::caller::Caller;
use crate::common::{Output, Vm, modules_of, on_both_kernels, packaged, release_of, tools};

on_both_kernels! {
    both: a_write_reaches_the_host_or_is_refused,
    old: host_and_guest_see_each_others_changes,
    new: the_kernels_modules_load,
}

/// A directory that is none of those that a command may change.
fn elsewhere() -> TempDir {
    tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

fn a_write_reaches_the_host_or_is_refused(kernel: &str) {
    const SCRIPT: &str = r#"
        id -u; stat -c %u:%g . "$HOME/.debug"
        for directory in "$@" "$TMPDIR" "$HOME/.debug"; do echo kept >f; mv f "$directory"; done
        for directory in /etc /var /var/lib /usr /run /dev "$HOME" /; do
            touch "$directory/ptvmm-test" 2>&1 | grep -q Read-only && [ ! -w "$directory" ] || echo "$directory"
        done
        cat /etc/resolv.conf; ls /etc | grep -c '^resolv.conf$'"#;
    let (home, own) = (elsewhere(), elsewhere());
    let temporary = ["/tmp", "/var/tmp", "/dev/shm"].map(|it| tempdir_in(it).unwrap());
    let vm = Vm::new().kernel(kernel).with_default_mounts().arg("--net=user");
    let mut command = vm.command(&["sh", "-ec", SCRIPT, "sh"]);
    command.args(temporary.iter().map(TempDir::path)).env("LC_ALL", "C");
    command.env("XDG_CACHE_HOME", images::Cache::for_user().unwrap().root().parent().unwrap());
    command.env("HOME", home.path()).env("TMPDIR", own.path());
    // A checkout may itself lie in a temporary directory.
    let real_home = home.path().canonicalize().unwrap();
    let is_temporary =
        temporary.iter().any(|it| real_home.starts_with(it.path().parent().unwrap()));
    let writable =
        if is_temporary { format!("{}\n", home.path().display()) } else { String::new() };
    assert_eq!(
        Output::from(command.output().unwrap()).success(),
        format!("0\n0:0\n0:0\n{writable}nameserver 10.0.2.3\n1\n")
    );
    let debug = home.path().join(".debug");
    for directory in temporary.iter().map(TempDir::path).chain([own.path(), &debug]) {
        assert_eq!(fs::read(directory.join("f")).unwrap(), b"kept\n", "{directory:?}");
    }
}

#[test]
fn an_overlay_keeps_writes_in_the_guest() {
    const SCRIPT: &str = r#"
        for directory in "$@" inner; do echo guest >>"$directory/f"; cat "$directory/f"; done
        touch /etc/ptvmm-test /run/ptvmm-test /run/new/f /dev/shm/ptvmm-test; echo kept >f"#;
    let (outside, temporary) = (elsewhere(), tempdir().unwrap());
    let odd = outside.path().join("a,b:c\\ d");
    for (kernel, overlays) in [
        (
            "6.1",
            vec![&*odd, temporary.path(), "/etc".as_ref(), "/run".as_ref(), "/dev/shm".as_ref()],
        ),
        ("6.12", vec![Path::new("/")]),
    ] {
        let vm = Vm::new().kernel(kernel).with_default_mounts();
        let vm = overlays.iter().fold(vm, |vm, path| vm.arg("--overlay").arg(path));
        let vm = vm.arg("--overlay=inner").arg("--overlay=/run/new");
        let directories = [&*odd, temporary.path(), &vm.dir().join("inner")].map(Path::to_owned);
        for directory in &directories {
            fs::create_dir_all(directory)
                .and_then(|()| fs::write(directory.join("f"), "host "))
                .unwrap();
        }
        let output = vm.command(&["sh", "-ec", SCRIPT, "sh"]).args(&directories[..2]).output();
        assert_eq!(Output::from(output.unwrap()).success(), "host guest\n".repeat(3));
        assert!(directories.iter().all(|it| fs::read(it.join("f")).unwrap() == b"host "));
        assert!(!["/etc", "/dev/shm"].iter().any(|it| Path::new(it).join("ptvmm-test").exists()));
        assert_eq!(vm.read("f"), "kept\n");
    }
    for (path, cause) in
        [("absent", "No such file"), ("/bin/sh", "a directory"), ("/proc", "kernel")]
    {
        let output = Vm::new().arg("--overlay").arg(path).run(&["true"]).expect_status(125);
        assert!(output.stderr.contains(path) && output.stderr.contains(cause), "{output:?}");
    }
}

fn host_and_guest_see_each_others_changes(kernel: &str) {
    let vm = Vm::new().kernel(kernel).with_default_mounts();
    let (mut host, mut guest) = Caller::pair(&vm);

    // The second is served as /etc is.
    for directory in [tempdir_in("/tmp").unwrap(), elsewhere()] {
        let run = |side: &mut Caller, script: &str| {
            side.shell(&format!("cd {:?}; {script}", directory.path()))
        };
        run(&mut host, "echo one >old");
        assert_eq!(run(&mut guest, "cat old; [ ! -e new ]"), "one");
        run(&mut host, "echo two >next; mv next old; echo three >new");
        assert_eq!(run(&mut guest, "cat old; sleep 1.1; cat new"), "two three");
    }

    // A file that the guest remembers is gone, so its next write makes a new one.
    assert_eq!(guest.shell("echo first >removed; cat removed"), "first");
    host.shell("rm removed");
    guest.shell("echo second >>removed");
    assert_eq!(vm.read("removed"), "second\n");

    guest.all(&["open-to-append 10 log"]);
    host.all(&["open-to-append 10 log"]);
    for _ in 0..3 {
        guest.all(&["write 10 g"]);
        host.all(&["write 10 h"]);
        guest.shell("sync");
    }
    assert_eq!(vm.read("log").replace('h', ""), "ggg");
    assert_eq!(vm.read("log").replace('g', ""), "hhh");

    vm.write("growing", "one\n");
    guest.begin(
        "$ exec <growing; read a; : >reading; until read b; do sleep 0.1; done; printf %s $a$b",
    );
    host.shell("until [ -e reading ]; do sleep 0.05; done; echo two >>growing");
    assert_eq!(guest.answer(), "onetwo");

    let value = [0, 255, b'x'];
    rustix::fs::setxattr(vm.write("marked", "a"), "user.mark", &value, XattrFlags::CREATE).unwrap();
    assert_eq!(guest.shell("cp -a marked copy; cp --preserve=xattr marked other"), "");
    for name in ["copy", "other"] {
        let mut found = [1; 3];
        rustix::fs::getxattr(vm.dir().join(name), "user.mark", &mut found).unwrap();
        assert_eq!((found, vm.read(name)), (value, "a".into()));
    }
    guest.finish().success();
}

fn the_kernels_modules_load(kernel: &str) {
    const SCRIPT: &str = "ls /lib/modules | grep -x $(uname -r)
        modprobe veth; grep -o ^veth /proc/modules
        exec 3</dev/loop-control; grep -o '^loop' /proc/modules
        mount -t binfmt_misc none /proc/sys/fs/binfmt_misc; cat /proc/sys/fs/binfmt_misc/status
        mkdir /sys/fs/cgroup/own; echo $$ >/sys/fs/cgroup/own/cgroup.procs; cat /proc/self/cgroup";
    let output = Vm::new().kernel(kernel).with_default_mounts().shell(SCRIPT);
    let release = release_of(&packaged(kernel)).to_owned();
    assert_eq!(output.success(), format!("{release}\nveth\nloop\nenabled\n0::/own\n"));
}

#[test]
fn a_build_trees_modules_load() {
    let (kernel, vm) = (packaged("6.12"), Vm::new().kernel("tree").with_default_mounts());
    // As a tree has them: not compressed, and listed by their objects.
    let script = format!(
        "PATH={:?}:$PATH; mkdir -p tree/arch/x86/boot; cd tree; from={:?}
        cp {:?} vmlinux; cp $from/modules.builtin .
        for it in drivers/block/loop fs/overlayfs/overlay; do
            mkdir -p ${{it%/*}}; xz -dc $from/kernel/$it.ko.xz >$it.ko; echo $it.o >>modules.order
        done",
        tools(&["xz-utils"]).path("usr/bin"),
        modules_of(&kernel),
        kernel.path()
    );
    super::natively(vm.dir(), &script);
    assert_eq!(vm.shell("modprobe loop; grep -o ^loop /proc/modules").success(), "loop\n");
}

//! Commands that start from a snapshot of an earlier boot.

use std::fs;
use std::os::unix::fs::{FileExt, symlink};
use std::time::UNIX_EPOCH;

use images::Cache;

use super::mode;
use crate::common::{Vm, packaged};
use crate::tracing::on_host;

/// The kernel's log has the times of the boot, so it tells boots apart.
const SCRIPT: &str =
    "dmesg | grep -m1 'Run /init'; cat file; echo $WORD; date +%s%N; od -An -N16 -x /dev/urandom
    cat /proc/sys/kernel/random/boot_id";

#[test]
fn a_repeated_run_skips_the_boot_and_has_nothing_stale() {
    packaged("6.1");
    let (vm, users) = (Vm::new().kernel("6.1"), Cache::for_user().unwrap());
    let cache = vm.dir().join("cache/ptvmm");
    fs::create_dir_all(&cache).unwrap();
    users.perf_directory().unwrap();
    for kind in ["kernel", "modules", "packages", "perf", "vmlinux"] {
        fs::create_dir_all(users.root().join(kind)).unwrap();
        symlink(users.root().join(kind), cache.join(kind)).unwrap();
    }
    vm.run(&["true"]).success();
    let mut randoms = Vec::new();
    let mut boot = |word: &str, option: &str| {
        vm.write("file", format!("{word}\n"));
        let now = || UNIX_EPOCH.elapsed().unwrap().as_nanos();
        let (before, mut run) = (
            now(),
            vm.under_bash(&format!(r#""$1" run {option} "${{@:3}}""#), &["sh", "-ec", SCRIPT]),
        );
        let output = on_host(run.env("XDG_CACHE_HOME", vm.dir().join("cache")).env("WORD", word));
        let lines: Vec<_> = output.lines().map(str::to_owned).collect();
        assert_eq!(lines[1..3], [word, word]);
        assert!((before..now()).contains(&lines[3].parse().unwrap()), "{output}");
        assert!(lines[4..].iter().all(|it| !randoms.contains(it)), "{output}");
        randoms.extend(lines[4..].iter().cloned());
        lines[0].clone()
    };
    let first = boot("one", "");
    assert_eq!([boot("two", ""), boot("three", "")], [first.clone(), first.clone()]);
    assert_ne!(boot("four", "--boot-cache off"), first);

    let entries: Vec<_> =
        cache.join("boot").read_dir().unwrap().map(|it| it.unwrap().path()).collect();
    assert_eq!(entries.iter().map(|it| mode(it)).collect::<Vec<_>>(), [0o600]);
    fs::File::options()
        .write(true)
        .open(&entries[0])
        .unwrap()
        .write_all_at(b"damage", 30 << 20)
        .unwrap();
    let repaired = boot("five", "");
    assert_ne!(repaired, first);
    assert_eq!(boot("six", ""), repaired);
}

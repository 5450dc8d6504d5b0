//! Locks between host and guest, and the data that they guard.

use std::process::Command;

use super::caller::Caller;
use super::natively;
use crate::common::{Vm, on_both_kernels, tools};

on_both_kernels! {
    old: locks_cross_and_guard_their_data,
    new: sqlite_keeps_every_acknowledged_row,
}

fn locks_cross_and_guard_their_data(kernel: &str) {
    let vm = Vm::new().kernel(kernel).with_default_mounts();
    let (mut host, mut guest) = Caller::pair(&vm);
    for family in ["flock", "posix", "ofd"] {
        exclude_each_other(&mut host, &mut guest, family);
        exclude_each_other(&mut guest, &mut host, family);
        carry_data(&mut host, &mut guest, family);
    }
    have_ranges(&mut host, &mut guest);
    have_ranges(&mut guest, &mut host);
    guard_records_in_one_page(&mut host, &mut guest);
    reach_read_only_files(&mut host, &mut guest);

    // A signal ends a wait, and a wait holds up neither other requests nor the end of the run.
    host.all(&["open 10 held", "flock 10 exclusive", "posix 10 exclusive"]);
    guest.all(&["open 10 held", "alarms 0 - 200"]);
    assert_eq!(
        ["flock-wait", "posix-wait"].map(|it| guest.call(&format!("{it} 10 shared"))),
        ["EINTR"; 2]
    );
    guest.all(&["alarms 0 - 0"]);
    let script =
        "flock -w 0.2 held true || echo $?; timeout -s KILL 0.2 flock held true 2>&- || echo $?";
    assert_eq!(guest.shell(script), "1 137");
    let script =
        "for n in 1 2 3; do flock held true >/dev/null 2>&1 & done; sleep 0.5; echo on >f; cat f";
    assert_eq!(guest.shell(script), "on");
    guest.all(&["open 11 left", "flock 11 exclusive"]);
    assert_eq!(guest.finish().expect_status(0).stderr, "");
    host.all(&["open 11 left", "flock 11 exclusive"]);
}

fn exclude_each_other(one: &mut Caller, other: &mut Caller, family: &str) {
    let [shared, exclusive, unlock] =
        ["shared", "exclusive", "unlock"].map(|it| format!("{family} 10 {it}"));
    one.all(&["open 10 lock", &exclusive]);
    other.all(&["open 10 lock"]);
    assert_eq!(other.call(&shared), "EAGAIN", "{family}");
    one.all(&[&shared]);
    other.all(&[&shared]);
    assert_eq!(other.call(&exclusive), "EAGAIN", "{family}");
    other.all(&[&unlock]);

    other.begin(&format!("{family}-wait 10 exclusive"));
    one.all(&["open 11 order", "write 11 first", "close 11", &unlock]);
    assert_eq!(other.answer(), "0");
    assert_eq!(one.call(&shared), "EAGAIN", "{family}");

    // Closing another descriptor of the file ends only a POSIX lock.
    other.all(&["open 11 lock"]);
    assert_eq!(one.call(&shared), if family == "posix" { "0" } else { "EAGAIN" });
    other.all(&["close 11", "close 10"]);
    // Only a POSIX lock ends with FUSE's FLUSH. The others end with RELEASE, which some kernels
    // send in the background.
    let wait = if family == "posix" { "" } else { "-wait" };
    one.all(&[&format!("{family}{wait} 10 exclusive"), "close 10"]);
}

/// Both keep the locked file and another open, and neither syncs.
fn carry_data(host: &mut Caller, guest: &mut Caller, family: &str) {
    let mut sides = [host, guest];
    for side in &mut sides {
        side.all(&[&format!("open 10 {family}-locked"), &format!("open 11 {family}-other")]);
    }
    let mut text = String::new();
    for (turn, word) in ["a", "b", "c", "d", "e", "f"].into_iter().enumerate() {
        let side = &mut sides[turn % 2];
        side.all(&[&format!("{family}-wait 10 exclusive")]);
        for file in [10, 11] {
            assert_eq!(side.call(&format!("size {file}")), turn.to_string(), "{family}");
            assert!(turn == 0 || side.call(&format!("read {file}")) == text, "{family} {text}");
            side.all(&[&format!("write {file} {word} {turn}")]);
        }
        text += word;
        side.all(&[&format!("{family} 10 unlock")]);
    }
    sides.iter_mut().for_each(|side| side.all(&["close 10", "close 11"]));
}

fn have_ranges(one: &mut Caller, other: &mut Caller) {
    one.all(&["open 10 ranges", "posix 10 exclusive 10 30", "posix 10 unlock 20 10"]);
    other.all(&["open 10 ranges", "posix 10 exclusive 20 10", "posix 10 shared 40 0"]);
    assert_eq!(other.call("posix 10 shared 19 1"), "EAGAIN");
    assert_eq!(other.call("test 10 shared 25 10"), "exclusive 30 10");
    assert_eq!(one.call("test 10 exclusive 1000 1"), "shared 40 0");
    assert_eq!(one.call("test 10 shared 1000 1"), "0");
    one.all(&["close 10"]);
    other.all(&["close 10"]);
}

fn guard_records_in_one_page(host: &mut Caller, guest: &mut Caller) {
    host.all(&["open 10 records", "write 10 ........", "posix 10 exclusive 0 4"]);
    guest.all(&["open 10 records", "posix 10 exclusive 4 4", "write 10 gggg 4"]);
    host.all(&["write 10 hhhh 0"]);
    guest.all(&["close 10"]);
    assert_eq!(host.call("read 10"), "hhhhgggg");
    host.all(&["close 10"]);
}

fn reach_read_only_files(host: &mut Caller, guest: &mut Caller) {
    let file = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let script = format!("flock -n {:?} echo got || echo held", file.path());
    host.all(&[&format!("open 10 {}", file.path().display()), "flock 10 shared"]);
    assert_eq!(guest.shell(&script), "held");
    host.all(&["close 10"]);
    assert_eq!(guest.shell(&script), "got");
}

/// Each side inserts rows through short connections and then through a lasting one, until the guest
/// has had its share of successes.
fn sqlite_keeps_every_acknowledged_row(kernel: &str) {
    const INSERT: &str = r#"
        export LD_LIBRARY_PATH="$2"; sqlite=$1 side=$3 n=0
        insert() {
            n=$((n + 1))
            echo "insert into t values ('$side$n', randomblob(900)) returning id;"
        }
        for mode in delete wal; do
            more() { if [ $side = guest ]; then [ $(wc -l <$mode.guest) -lt $1 ]; else [ ! -e $mode.$1 ]; fi; }
            run() { "$sqlite" -cmd '.timeout 100' -cmd 'pragma synchronous = off' $mode.db 2>>errors; }
            while more 15; do
                insert >$side.sql; if id=$(run <$side.sql); then echo $id >>$mode.$side; fi
                [ $side = guest ] || sleep 0.02
            done
            [ $side = host ] || : >$mode.15
            while more 60; do
                for _ in $(seq 15); do insert; done >$side.sql
                if ids=$(run <$side.sql); then echo "$ids" >>$mode.$side; fi
                [ $side = guest ] || sleep 0.02
            done
            [ $side = host ] || : >$mode.60
        done"#;
    let package = tools(&["sqlite3"]);
    let vm = Vm::new().kernel(kernel).with_default_mounts().time_limit(300);
    let sql = |mode: &str, sql: &str| {
        let mut command = package.command("sqlite3");
        let output = command.args([&format!("{mode}.db"), sql]).current_dir(vm.dir()).output();
        crate::common::Output::from(output.unwrap()).success()
    };
    for mode in ["delete", "wal"] {
        sql(mode, &format!("pragma journal_mode = {mode}; create table t (id, filling)"));
    }
    natively(vm.dir(), "touch delete.host delete.guest wal.host wal.guest");
    let (program, libraries) = (package.path("usr/bin/sqlite3"), package.library_path());
    let script = ["sh", "-c", INSERT, "sh", program.to_str().unwrap(), libraries.to_str().unwrap()];
    let mut host = Command::new("sh");
    let mut host = host.args(&script[1..]).arg("host").current_dir(vm.dir()).spawn().unwrap();
    let guest = vm.run(&[&script[..], &["guest"]].concat());
    natively(vm.dir(), "touch delete.15 delete.60 wal.15 wal.60");
    host.wait().unwrap();
    guest.success();

    for mode in ["delete", "wal"] {
        assert_eq!(sql(mode, "pragma integrity_check"), "ok\n");
        let rows = sql(mode, "select id from t");
        for side in ["host", "guest"] {
            let acknowledged = vm.read(&format!("{mode}.{side}"));
            let lost: Vec<_> =
                acknowledged.lines().filter(|id| !rows.lines().any(|it| it == *id)).collect();
            assert!(!acknowledged.is_empty() && lost.is_empty(), "{mode}, {side}: lost {lost:?}");
        }
    }
    let errors = vm.read("errors");
    assert!(errors.lines().all(|line| line.contains("database is locked")), "{errors}");
}

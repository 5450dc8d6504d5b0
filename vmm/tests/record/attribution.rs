//! Each instruction belongs to the file and to the task that ran it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::Write;
use std::process::Stdio;

use images::Cache;

use super::{number, report, script};
use crate::background::BackgroundVm;
use crate::common::{Vm, on_both_kernels};
use crate::tracing::{cc, on_host, perf};

const STATIC: &[&str] = &["-static", "-Wl,--build-id=none"];
const LIBRARY: &[&str] = &["-shared", "-fPIC"];
const SAME_ID: &[&str] = &["-Wl,--build-id=0x0123456789abcdef0123456789abcdef01234567"];

/// Each build has the name of its function, and runs from a file with the second name.
const TWINS: [(&str, &str, &[&str]); 14] = [
    ("twin_a", "twin_a", &[]),
    ("twin_b", "twin_b", &[]),
    // The first becomes the second, at the same addresses.
    ("twin_c", "twin_c", STATIC),
    ("twin_d", "twin_d", STATIC),
    ("twin_e", "twin_e", LIBRARY),
    ("twin_f", "twin_f", LIBRARY),
    ("twin_g", "replaced", &[]),
    ("twin_h", "replaced", &[]),
    ("twin_i", "overwritten", STATIC),
    ("twin_j", "overwritten", STATIC),
    ("twin_k", "in_memory", &[]),
    ("twin_l", "in_memory", &[]),
    ("twin_m", "twin_m", SAME_ID),
    ("twin_n", "twin_n", SAME_ID),
];

const RUN_TWINS: &str = "./twin_a; ./twin_b; ./twin_c ./twin_d; ./load ./twin_e twin_e ./twin_f twin_f
    cp twin_g replaced; ./replaced; rm replaced; cp twin_h replaced; ./replaced
    for twin in twin_i twin_j; do cp $twin overwritten; ./overwritten; done
    mount -t tmpfs none memory; for twin in twin_k twin_l; do cp $twin memory/in_memory; memory/in_memory; done
    ./twin_m; ./twin_n; ./rename; ./remap; ./breakpoint || [ $? = 5 ]";

/// The task's name, the function and the file of each return, as perf with this home has them.
fn returns(vm: &Vm, file: &str, home: &str) -> Vec<[String; 3]> {
    let mut script = perf();
    script.args(["script", "--itrace=re", "-F", "comm,ip,sym,dso", "-i", file]);
    let decoded = on_host(script.env("HOME", vm.dir().join(home)).current_dir(vm.dir()));
    assert!(
        !decoded.contains("trace error"),
        "{:?}",
        decoded.lines().find(|it| it.contains("trace error"))
    );
    let parse = |line: &str| {
        let (rest, file) = line.strip_suffix(')')?.rsplit_once(" (")?;
        let (rest, function) = rest.rsplit_once(' ')?;
        Some([rest.rsplit_once(' ')?.0.trim(), function, file].map(String::from))
    };
    decoded.lines().map(|line| parse(line).expect(line)).collect()
}

fn twins_replaced_files_and_renamed_threads_keep_their_names(kernel: &str) {
    let vm = Vm::new().kernel(kernel).arg("--record=trace,user").arg("--cpus=2");
    let vm = vm.arg("--flight-recorder=flight,user,size=64M");
    for (name, _, flags) in TWINS {
        on_host(
            cc("record/twin.c", &vm.dir().join(name)).arg(format!("-DNAME={name}")).args(flags),
        );
    }
    on_host(cc("record/breakpoint.c", &vm.dir().join("breakpoint")).arg("-fno-toplevel-reorder"));
    on_host(&mut cc("record/load.c", &vm.dir().join("load")));
    on_host(&mut cc("record/remap.c", &vm.dir().join("remap")));
    on_host(cc("record/rename.c", &vm.dir().join("rename")).arg("-pthread"));
    ["memory", "home", "other_home"]
        .iter()
        .for_each(|it| fs::create_dir(vm.dir().join(it)).unwrap());
    let (cache, mut run) = (Cache::for_user().unwrap(), vm.command(&["sh", "-ec", RUN_TWINS]));
    run.env("HOME", vm.dir().join("home")).env("XDG_CACHE_HOME", cache.root().parent().unwrap());
    on_host(&mut run);

    let check = |recording, home| {
        let returns = returns(&vm, recording, home);
        let twins: Vec<_> = returns.iter().filter(|it| it[1].starts_with("twin_")).collect();
        let named: Vec<_> =
            twins.iter().map(|it| (&*it[1], it[2].rsplit('/').next().unwrap())).collect();
        assert_eq!(named, TWINS.map(|it| (it.0, it.1)), "{recording}");
        for ([comm, _, _], (_, file, flags)) in twins.iter().zip(TWINS) {
            assert_eq!(comm, if flags == LIBRARY { "load" } else { file });
        }
        let real = vm.dir().canonicalize().unwrap();
        assert_eq!(twins[0][2], real.join("twin_a").to_str().unwrap());
        assert!(
            twins[10][2].ends_with(real.join("memory/in_memory").to_str().unwrap()),
            "{twins:?}"
        );
        let threads =
            returns.iter().filter(|it| it[1].starts_with("as_")).map(|it| (&*it[0], &*it[1]));
        assert_eq!(
            threads.collect::<Vec<_>>(),
            [
                ("rename", "as_first"),
                ("worker", "as_worker"),
                ("by another", "as_named"),
                ("rename", "as_first"),
                ("remap", "as_straight"),
                ("remap", "as_loop"),
                ("remap", "as_straight"),
                ("remap", "as_loop"),
                ("remap", "as_loop"),
                ("remap", "as_loop"),
                ("breakpoint", "as_debugged")
            ]
        );
    };
    check("trace", "other_home");
    // Once the files are built again, perf has only its cache.
    TWINS.iter().for_each(|it| _ = vm.write(it.0, "another program"));
    for recording in ["trace", "flight"] {
        check(recording, "home");
        let report = report(&vm, recording);
        let functions = report["functions"].as_array().unwrap().iter();
        let twins: BTreeMap<_, _> = functions
            .filter(|it| it["name"].as_str().unwrap().starts_with("twin_"))
            .map(|it| {
                (
                    it["name"].as_str().unwrap(),
                    (it["file"].as_str().unwrap(), number(&it["instructions"])),
                )
            })
            .collect();
        let each = twins["twin_a"].1;
        assert!(each > 2000 && report["decode_errors"] == 0, "{report}");
        assert_eq!(twins, TWINS.map(|it| (it.0, (it.1, each))).into());
    }
}

/// The guest's perf and the host trace the same work, between two system calls that nothing else makes.
fn every_call_has_the_task_that_the_guests_perf_gives_it(kernel: &str) {
    const MARK: &str = "nice true";
    let work = format!(
        "echo ready; read _; {MARK}; ls /usr | cat >/dev/null; sleep 0.01; {MARK}; echo done; read _"
    );
    let vm = Vm::new().kernel(kernel).arg("--api-socket=api").time_limit(300);
    let record = "perf record -a --kcore -e intel_pt//k -m,64M -o guest -- sh -c \"$0\"";
    let mut command = vm.command(&["sh", "-c", record, &work]);
    let (stdin, mut typed) = std::io::pipe().unwrap();
    command.stdin(Stdio::from(stdin));
    let mut guest = BackgroundVm::of(command, vm, 0);
    for (output, request) in
        [("ready\n", &["record", "start", "host,kernel"][..]), ("done\n", &["record", "stop"])]
    {
        guest.until(output, |it| it.vm.read("stdout").ends_with(output));
        guest.ctl(request);
        writeln!(typed).unwrap();
    }
    guest.wait().success();

    let [guest, host] = ["guest", "host"].map(|file| {
        let shown = "--itrace=c --show-switch-events --show-task-events -F comm,tid,ip,sym";
        let decoded = script(&guest.vm, file, shown);
        let is_mark = |line: &&str| line.ends_with("sys_setpriority");
        let lines: Vec<_> = decoded.lines().collect();
        let marked =
            lines.iter().position(is_mark).unwrap()..lines.iter().rposition(is_mark).unwrap();
        let (mut is_named, mut renaming) = (true, BTreeSet::new());
        let call = |line: &&str| {
            // A record cannot name a task that has given up its pid. perf then goes on with the
            // last one until the next record, or has the tid -1.
            if line.contains("PERF_RECORD_SWITCH") {
                is_named = !line.contains(" next ") || !line.contains("-1/-1");
            } else if line.contains("PERF_RECORD_COMM") {
                renaming.remove(line.rsplit_once('/').unwrap().1.trim());
            }
            if line.contains("PERF_RECORD_") {
                return None;
            }
            let [comm @ .., tid, ip, function] = &line.split_whitespace().collect::<Vec<_>>()[..]
            else {
                panic!("{line}")
            };
            // The guest's perf knows the time of a new name, and not its instruction. It has its
            // first names from /proc, where a kworker's ends in its last work.
            let is_compared = *function == "__switch_to";
            let comm = if is_compared { comm.join(" ") } else { String::new() };
            let task = format!("{tid} {}", comm.split('-').next().unwrap());
            // A task can be preempted after it has its new name, and before the kernel records that.
            if file == "guest" && *function == "__set_task_comm" {
                renaming.insert(tid.to_string());
            }
            // A new kernel thread gets its name in the fork, with no record, so perf gives it its parent's.
            let is_new_kthread = file == "guest" && comm == "kthreadd" && *tid != "2";
            let is_stale = is_compared && renaming.contains(*tid) || is_new_kthread;
            Some((ip.to_string(), (is_named && !is_stale && *tid != "-1").then_some(task)))
        };
        lines[marked].iter().filter_map(call).collect::<Vec<_>>()
    });
    let first_difference = guest
        .iter()
        .zip(&host)
        .enumerate()
        .find(|(_, (guest, host))| guest.0 != host.0 || guest.1.is_some() && guest.1 != host.1);
    assert!(guest.iter().filter(|it| it.1.is_none()).count() < guest.len() / 100);
    assert_eq!((first_difference, host.len()), (None, guest.len()));
    let tids = host.iter().map(|it| it.1.as_ref().unwrap().split(' ').next()).collect::<Vec<_>>();
    assert!(tids.chunk_by(PartialEq::eq).count() > 10);
}

on_both_kernels! {
    old: twins_replaced_files_and_renamed_threads_keep_their_names,
    slow: every_call_has_the_task_that_the_guests_perf_gives_it,
}

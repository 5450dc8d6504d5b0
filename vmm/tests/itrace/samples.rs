//! Samples that carry trace.

use super::guest::Guest;
use crate::common::on_both_kernels;
use crate::tracing::Branch;

/// Each event, and how far its sample's address lies after the last instruction of its trace.
const EVENTS: [(&str, u64); 3] = [
    ("cycles/period=500000/u", 0),
    ("page-faults/period=7/u", 0),
    // The trace ends with the SYSCALL, and the sample has the address to which that returns.
    ("syscalls:sys_enter_getppid", 2),
];

/// Decodes samples and branches in the order of their times, and marks each line with its event.
const DECODE: &str = "--ns --itrace=be -F event,tid,time,flags,ip,sym,addr";

enum Line {
    Branch(Branch),
    Sample { event: String, ip: u64 },
}

fn parse(line: &str) -> Line {
    let parse = |line: &str| {
        let mut words: Vec<_> = line.split_whitespace().collect();
        let event = words.remove(2).trim_end_matches(':');
        if event.starts_with("branches") {
            return Some(Line::Branch(Branch::parse(&words.join(" "))?));
        }
        let ip = u64::from_str_radix(words[words.len() - 2], 16).ok()?;
        Some(Line::Sample { event: event.into(), ip })
    };
    parse(line).unwrap_or_else(|| panic!("{line}"))
}

/// Gives how many samples there are of each of [`EVENTS`].
fn assert_traces_end_at_samples(decoded: &str) -> [usize; 3] {
    let mut counts = [0; 3];
    // Any line that is not a branch is parsed, so an error fails the test.
    let pairs = std::iter::once("").chain(decoded.lines()).zip(decoded.lines());
    for (previous, line) in pairs.filter(|it| !it.1.contains(" branches")) {
        let Line::Sample { event, ip } = parse(line) else { panic!("{line}") };
        let kind = EVENTS.iter().position(|it| it.0 == event).unwrap();
        counts[kind] += 1;
        let Line::Branch(last) = parse(previous) else { panic!("{event} at {ip:x} has no trace") };
        assert!(last.kind.starts_with("tr end"), "{last:x?}");
        assert_eq!(last.from.address + EVENTS[kind].1, ip, "{event} {last:x?}");
    }
    counts
}

fn user_traces_end_at_the_sampled_instruction(kernel: &str) {
    // One page is a single range, and more are a table. The workload wraps both many times.
    // The ring of samples holds them all, since the guest may not run perf until the end.
    let (sizes, group) = (["4K", "16K"], EVENTS.map(|event| event.0).join(","));
    let scripts = sizes.map(|size| {
        format!("record {size} -m8M,{size} --aux-sample -e '{{intel_pt//u,{group}}}' ./workload events 40")
    });
    let guest = Guest::new(kernel);
    guest.run(scripts.each_ref().map(String::as_str));
    for file in sizes {
        let counts = assert_traces_end_at_samples(&guest.script(file, DECODE));
        assert!(counts[0] >= 5 && counts[1] >= 5 && counts[2] == 40, "{counts:?}");
    }
}

fn kernel_traces_pass_the_sample_and_end_in_the_driver(kernel: &str) {
    let scripts = EVENTS.map(|(event, _)| {
        let file = &event[..4];
        let event = event.replace("=500000", "=3000000").replace("=7", "=31");
        format!("record {file} --kcore --aux-sample=8192 -m,8K -e '{{intel_pt//,{event}}}' ./workload events 12")
    });
    let guest = Guest::new(kernel);
    guest.run(scripts.each_ref().map(String::as_str));
    for (event, distance) in EVENTS {
        let (mut entry, mut sampled, mut stops) = (None, None, 0);
        for line in guest.script(&event[..4], DECODE).lines().map(parse) {
            match line {
                Line::Sample { ip, .. } => {
                    assert_eq!(entry.map(|from: u64| from + distance), Some(ip));
                    sampled = Some(ip);
                }
                Line::Branch(Branch { kind, from, to, .. }) => {
                    if from.address < 1 << 63 && to.address >= 1 << 63 && kind != "tr strt" {
                        entry = Some(from.address);
                    }
                    if kind.starts_with("tr end") && sampled.take().is_some() {
                        let stop = ["pt_config_stop", "pt_event_snapshot_aux", "native_write_msr"];
                        assert!(stop.contains(&&*from.symbol), "{from:x?}");
                        stops += 1;
                    }
                }
            }
        }
        assert!(stops >= 2 && sampled.is_none(), "{stops}");
    }
}

fn branch_stacks_and_call_chains_are_built_from_them(kernel: &str) {
    let guest = Guest::new(kernel);
    guest.run(["record data --aux-sample -e '{intel_pt//u,branches/period=100003/u}' ./workload calls 20000"]);
    let stacks = guest.script("data", "--itrace=L32 -F ip,sym,brstacksym");
    let chains = guest.script("data", "--itrace=G3 -F event,ip,sym");
    let stacks: Vec<_> = stacks.lines().filter(|it| it.contains(" leafleaf+")).collect();
    assert!(stacks.len() >= 10, "{stacks:?}");
    for stack in stacks {
        let branches: Vec<_> = stack.split_whitespace().skip(1).collect();
        assert_eq!(branches.len(), 32);
        assert!(branches.iter().all(|it| {
            ["leaf", "middle", "outer", "[unknown]/"].iter().any(|name| it.starts_with(name))
        }));
    }
    // The chain holds the callers of `leaf` whose calls lie in the sample's trace.
    let symbols: Vec<_> =
        chains.split_whitespace().filter(|it| it.chars().all(char::is_alphabetic)).collect();
    let whole = symbols.windows(2).filter(|it| *it == ["middle", "outer"]).count();
    assert!(whole >= 10, "{chains}");
}

on_both_kernels! {
    old: user_traces_end_at_the_sampled_instruction,
    slow: kernel_traces_pass_the_sample_and_end_in_the_driver,
    old: branch_stacks_and_call_chains_are_built_from_them,
}

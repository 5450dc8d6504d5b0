//! A host's stream with a known guest flow woven into it comes out as that flow, and as nothing else.

use std::process::Command;

use flow::ledger::Cause;
use iced_x86::{FlowControl, Instruction};
use pt::packet::{Packet, Reader};

use crate::common::{Output, PTVMM, Vm};
use crate::tracing::exactness::{build_and_step, build_libipt_judge};
use crate::tracing::host_stream::{GUEST_CR3, GUEST_KERNEL, HostStream, Pipeline, instructions};
use crate::tracing::on_host;

const PROGRAMS: [&str; 4] = ["recursion", "jump_table", "retpoline", "system_call"];

/// Calls `judge` with each program's name, its instructions and a weaving of them, for many seeds.
fn for_each_weaving(vm: &Vm, mut judge: impl FnMut(&str, &[Instruction], &HostStream, u64)) {
    for (name, native) in PROGRAMS.into_iter().zip(build_and_step(vm, &PROGRAMS)) {
        let program = instructions(&vm.dir().join(name), &native);
        for seed in 0..24 {
            let mut stream = HostStream::new(
                seed,
                [8, 100, 3000][seed as usize % 3],
                [u32::MAX, 6][seed as usize % 2],
            );
            stream.run(&program);
            judge(name, &program, &stream, seed);
        }
    }
}

fn rewrite(stream: &HostStream, traces_kernel: bool, seed: u64) -> (Vec<u8>, Pipeline) {
    let (mut pipeline, mut rng) = (Pipeline::new(traces_kernel), fastrand::Rng::with_seed(seed));
    let mut rest = &stream.bytes[..];
    while !rest.is_empty() {
        let len = (rng.usize(1..1 << 15) >> rng.u8(..15)).clamp(1, rest.len());
        pipeline.feed(rest.split_off(..len).unwrap(), stream.now());
    }
    (pipeline.finish(stream.now()), pipeline)
}

#[test]
fn libipt_decodes_the_guests_flow_apart_from_the_ledgers_gaps() {
    let vm = Vm::new();
    let libipt = build_libipt_judge(&vm);
    let mut all_gaps = 0;
    for_each_weaving(&vm, |name, program, stream, seed| {
        let (trace, pipeline) = rewrite(stream, false, seed);
        let listed = pipeline.account.stats().gaps;
        assert_eq!(listed.len(), stream.gaps.len(), "{name} {seed}");
        for gap in listed {
            assert_eq!(gap.cause, Cause::HardwareOverflow);
            assert!(
                pt::packet::Reader::new(&trace[gap.position as usize..])
                    .take(10)
                    .any(|it| it == Packet::Overflow)
            );
        }
        all_gaps += stream.gaps.len();

        let decoded =
            on_host(Command::new(&libipt).arg(vm.dir().join(name)).arg(vm.write("raw", trace)));
        let stretches: Vec<_> = decoded.split("overflow\n").collect();
        assert_eq!(stretches.len(), stream.gaps.len() + 1, "{name} {seed}");
        let starts = [0].into_iter().chain(stream.gaps.iter().map(|gap| gap.to));
        let ends = stream.gaps.iter().map(|gap| gap.from).chain([program.len()]);
        for (stretch, (start, end)) in stretches.into_iter().zip(starts.zip(ends)) {
            let found: Vec<_> =
                stretch.lines().map(|it| u64::from_str_radix(it, 16).unwrap()).collect();
            let expected = program[start..].iter().map(Instruction::ip).take(found.len());
            assert!(found.iter().copied().eq(expected), "{name} {seed} from {start}");
            // Up to a gap, a decoder cannot know how far the code ran without a branch.
            let stop = start + found.len();
            let doubtful =
                &program[stop.min(end)..stop.max(end).saturating_sub(1).max(stop.min(end))];
            let needs_trace = |it: &Instruction| {
                !matches!(
                    it.flow_control(),
                    FlowControl::Next | FlowControl::Call | FlowControl::UnconditionalBranch
                )
            };
            assert!(!doubtful.iter().any(needs_trace), "{name} {seed} ends at {stop}, not {end}");
            assert!(end < program.len() || stop == end);
        }
    });
    assert!(all_gaps > 100, "{all_gaps}");
}

#[test]
fn nothing_of_the_host_reaches_the_guest() {
    for_each_weaving(&Vm::new(), |name, _, stream, seed| {
        let (trace, _) = rewrite(stream, true, seed);
        let (mut reader, mut time) = (Reader::new(&trace), 0);
        for packet in &mut reader {
            let is_guests = match packet {
                Packet::Tip(ip)
                | Packet::TipPge(ip)
                | Packet::Fup(ip)
                | Packet::TipPgd(Some(ip)) => ip < 1 << 24 || GUEST_KERNEL.contains(&ip),
                Packet::Pip { cr3, non_root } => cr3 == GUEST_CR3 && !non_root,
                Packet::Tsc(tsc) => {
                    (std::mem::replace(&mut time, tsc)..=stream.now().tsc).contains(&tsc)
                }
                Packet::Vmcs(_) => false,
                _ => true,
            };
            assert!(is_guests, "{name} {seed}: {packet:x?}");
        }
        assert!(reader.rest().is_empty());
    });
}

#[test]
fn a_source_that_cannot_work_is_refused_with_the_doctors_reason() {
    let run = |options: &[&str]| {
        let mut command = Command::new(PTVMM);
        command.args(["run", "--timeout=120", "--trace-source=host"]).args(options).arg("true");
        Output::from(command.output().unwrap())
    };
    assert!(run(&["--accel=soft"]).expect_status(2).stderr.contains("--accel kvm"));
    let doctor: serde_json::Value =
        serde_json::from_str(&on_host(Command::new(PTVMM).args(["doctor", "--json"]))).unwrap();
    match doctor["lacks"][0]["reason"].as_str() {
        Some(reason) => assert!(run(&[]).expect_status(125).stderr.contains(reason)),
        None => _ = run(&[]).success(),
    }
}

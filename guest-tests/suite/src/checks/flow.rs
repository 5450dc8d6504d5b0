//! The trace shows what ran, with the packets that were asked for.

use std::iter;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use libc::EINVAL;
use perf_event_open_sys::bindings as sys;
use perf_host::{Event, Scope};
use pt::packet::{Packet, Reader};

use crate::decode::{Decoded, KCORE, Memory, is_kernel_address};
use crate::intel_pt::*;
use crate::records::attribute;
use crate::result::{Context, ExpectError, TestResult, case, needs, require};
use crate::system;
use crate::tracer::EventSpec;
use crate::workload::{self, count, mark, mixed_code};

/// The part of `path` from mark 0 to mark 1.
fn between_marks(path: &[u64]) -> &[u64] {
    let [start, end] =
        [0, 1].map(|number| path.iter().position(|&ip| ip == mark(number)).unwrap_or(0));
    path.get(start..end).unwrap_or_default()
}

/// Checks single-stepping, with which [`exact`] compares the trace.
pub fn single_step() -> TestResult {
    pmu()?;
    mixed_code();
    let [first, second] = [workload::single_step(mixed_code)?, workload::single_step(mixed_code)?];
    let [first, second] = [&first, &second].map(|path| between_marks(path));
    require!(first.len() > 1000, "single-stepping shows only {} instructions", first.len());
    require!(first == second, "single-stepping shows another path each time");
    Ok(())
}

pub fn exact() -> TestResult {
    mixed_code();
    let stepped = workload::single_step(mixed_code)?;
    let stepped = between_marks(&stepped);
    require!(stepped.len() > 1000, "single-stepping shows only {} instructions", stepped.len());
    for config in [0, NO_RETURN_COMPRESSION, TSC] {
        case(format_args!("config {config:#x}"), || {
            let decoded = EventSpec::with_config(config).trace(mixed_code)?.decode()?;
            let traced = between_marks(&decoded.path);
            let same = traced.iter().zip(stepped).take_while(|(a, b)| a == b).count();
            require!(
                traced == stepped,
                "the trace and single-stepping part at instruction {same} of {}",
                stepped.len()
            );
            require!(
                !decoded.path.iter().any(|&ip| is_kernel_address(ip)),
                "a trace of user code shows the kernel"
            );
            Ok(())
        })?;
    }
    Ok(())
}

pub fn kernel() -> TestResult {
    pmu()?;
    system::needs_file(KCORE, "CONFIG_PROC_KCORE")?;
    let work = || {
        for round in 0..20 {
            count(round * 5..(round + 1) * 5);
            workload::getppid();
        }
    };
    let path =
        EventSpec { kernel: true, ..EventSpec::USER }.trace(work)?.expect_numbers(0..100)?.path;
    let is_entry =
        |pair: &&[u64]| pair[0] == workload::system_call_address() && is_kernel_address(pair[1]);
    let entries = path.windows(2).filter(is_entry).count();
    require!(entries == 20, "the trace follows {entries} of 20 system calls into the kernel");

    let decoded =
        EventSpec { kernel: true, user: false, ..EventSpec::USER }.trace(work)?.decode()?;
    let is_kernels =
        decoded.spans.is_empty() && decoded.path.iter().all(|&ip| is_kernel_address(ip));
    require!(
        is_kernels && decoded.enables.len() > 20,
        "a trace of the kernel alone shows user code, or misses entries"
    );
    Ok(())
}

pub fn compat() -> TestResult {
    let mut second_instruction = 0;
    let decoded =
        EventSpec::USER.trace(|| second_instruction = workload::in_32_bit_mode())?.decode()?;
    let rounds = decoded.visits(second_instruction);
    require!(rounds == workload::ROUNDS_32, "the trace shows {rounds} rounds of the 32-bit loop");
    Ok(())
}

pub fn signals() -> TestResult {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    fn count_one() {
        let number = NEXT.fetch_add(1, Relaxed);
        count(number..number + 1);
    }
    extern "C" fn handler(_: i32, _: *mut libc::siginfo_t, _: *mut libc::ucontext_t) {
        count_one();
    }
    system::on_signal(libc::SIGUSR1, handler)?;
    let work = || {
        for _ in 0..25 {
            _ = rustix::process::kill_process(
                rustix::process::getpid(),
                rustix::process::Signal::USR1,
            );
            count_one();
        }
    };
    EventSpec::USER.trace(work)?.expect_numbers(0..50).map(drop)
}

/// The most bytes from one PSB to the next. Their number says little, as each task switch adds one.
fn psb_distance(config: u64) -> TestResult<usize> {
    let tracer = EventSpec::with_config(config).trace(|| count(0..8000))?;
    let mut reader = Reader::new(&tracer.pieces[0]);
    let rests: Vec<_> =
        iter::from_fn(|| reader.any(|it| it == Packet::Psb).then(|| reader.rest().len())).collect();
    let longest = rests.windows(2).map(|pair| pair[0] - pair[1]).max().unwrap_or(0);
    require!(longest > 0, "config {config:#x} gives {} PSBs", rests.len());
    Ok(longest)
}

pub fn packets() -> TestResult {
    let packets = |config| -> TestResult<Decoded> {
        let tracer = EventSpec::with_config(config).trace(|| count(0..2000))?;
        Ok(Decoded::new(&tracer.pieces, config, workload::count_address()))
    };
    let plain = packets(0)?;
    let unasked: Vec<_> =
        ["tsc", "mtc", "cyc", "pip"].into_iter().filter(|it| plain.packets(it) > 0).collect();
    require!(unasked.is_empty(), "a plain trace has {unasked:?} packets");
    require!(
        packets(NO_RETURN_COMPRESSION)?.packets("tip") > 40_000,
        "noretcomp leaves returns compressed"
    );
    require!(packets(TSC)?.packets("tsc") > 0, "tsc gives no TSC packet");
    if has("tnt_disable") {
        let decoded = packets(NO_TNT)?;
        require!(
            decoded.packets("tnt.8") == 0 && decoded.packets("tip") > 0,
            "notnt leaves TNT packets, or no TIP"
        );
    }
    if capability("psb_periods") & 1 << 2 != 0 {
        let (short, long) = (psb_distance(0)?, psb_distance(2 << PSB_PERIOD_SHIFT)?);
        require!(
            long > 2 * short,
            "psb_period=2 puts PSBs up to {long} bytes apart, and the shortest period {short}"
        );
    }
    // Broadwell cannot trace without branches, and is the only one with no MTC.
    if has("mtc") {
        let decoded = packets(PASS_THROUGH | TSC)?;
        require!(
            decoded.packets("tnt.8") + decoded.packets("tip") == 0,
            "branch=0 leaves branch packets"
        );
        Ok(())
    } else {
        EventSpec::with_config(PASS_THROUGH).try_event()?.must_fail_with(&[EINVAL], "branch=0")
    }
}

pub fn ptwrite() -> TestResult {
    if !has("ptwrite") {
        return EventSpec::with_config(PTW).try_event()?.must_fail_with(&[EINVAL], "ptw");
    }
    let values = [0, 0x1122_3344_5566_7788, u64::MAX];
    for (config, expected) in [(PTW, &values[..]), (PTW | FUP_ON_PTW, &values), (0, &[])] {
        let payloads = EventSpec::with_config(config)
            .trace(|| values.into_iter().for_each(workload::ptwrite))?
            .decode()?
            .ptwrites;
        require!(payloads == expected, "with config {config:#x} the payloads are {payloads:x?}");
    }
    Ok(())
}

pub fn text_pokes() -> TestResult {
    pmu()?;
    system::needs_file(KCORE, "CONFIG_PROC_KCORE")?;
    let mut tracer = EventSpec {
        kernel: true,
        pages: 1024,
        customize: |attr| attr.set_text_poke(1),
        ..EventSpec::USER
    }
    .open()?;
    // The first user of a software event has its hooks patched in, and the last has them patched out.
    let hooks = attribute(sys::PERF_TYPE_SOFTWARE, sys::PERF_COUNT_SW_PAGE_FAULTS_MAJ.into(), 0);
    tracer.during(|_| {
        count(0..50);
        drop(Event::open(hooks, Scope::THIS_THREAD, None).context("open a software event")?);
        count(50..100);
        Ok(())
    })?;
    // The patched code cannot be followed with today's bytes.
    Decoded::new(&tracer.pieces, 0, workload::count_address()).expect_numbers(0..100)?;

    let pokes: Vec<_> = tracer.records_of(sys::PERF_RECORD_TEXT_POKE).collect();
    if pokes.is_empty() {
        needs(
            system::kernel_function("arch_jump_label_transform")?.is_some(),
            "CONFIG_JUMP_LABEL",
        )?;
    }
    require!(
        pokes.len() >= 2,
        "patching a static key in and out gives {} TEXT_POKE records",
        pokes.len()
    );
    let mut text = std::collections::BTreeMap::new();
    for poke in pokes {
        let (address, lengths) = (poke.word(0), poke.word(1));
        let (old, rest) = poke.bytes()[20..].split_at((lengths as u16).into());
        let before = text.insert(address, rest[..((lengths >> 16) as u16).into()].to_vec());
        require!(
            before.is_none_or(|it| it == old),
            "two TEXT_POKE records at {address:#x} do not join"
        );
    }
    let mut memory = Memory::new();
    for (address, bytes) in text {
        require!(
            memory.bytes(address, bytes.len()) == Some(bytes),
            "the last TEXT_POKE record at {address:#x} is wrong"
        );
    }
    Ok(())
}

//! Address filters. On a processor without them, each must be refused.

use std::fs;
use std::process::Command;

use libc::{EINVAL, EOPNOTSUPP};
use perf_event_open_sys::bindings::perf_event_attr;
use perf_host::Scope;
use rustix::mount::{MountFlags, mount};

use super::tasks::side_by_side;
use crate::PROGRAM;
use crate::decode::Decoded;
use crate::outcome::{Doing, Outcome, Refusal, Stop, case, needs, require};
use crate::system;
use crate::tracer::{Shape, Tracer};
use crate::unit::{capability, has};
use crate::workload::{self, COUNTING_SIZE, call_mark, count, counting, mark};

fn in_program(action: &str, address: u64, size: u64) -> Outcome<String> {
    Ok(format!("{action} {:#x}/{size:#x}@{PROGRAM}", system::offset_in_program(address)?))
}

/// Runs `check` on a tracer with the filter, or requires that to be refused.
fn with_filter(shape: Shape, filter: &str, check: impl FnOnce(&mut Tracer) -> Outcome) -> Outcome {
    let mut tracer = shape.open()?;
    let taken = tracer.event.set_filter(filter);
    if !has("num_address_ranges") {
        return taken
            .must_fail_with(&[EINVAL, EOPNOTSUPP], "a filter on a processor without ranges");
    }
    taken.doing(format_args!("set the filter {filter:?}"))?;
    check(&mut tracer)
}

fn shows_only(decoded: Decoded, numbers: std::ops::Range<u32>) -> Outcome {
    let outside = decoded.without_faults()?.holding(numbers)?.path;
    require!(outside.is_empty(), "the trace shows code outside the filter, at {:#x}", outside[0]);
    Ok(())
}

pub fn executable() -> Outcome {
    with_filter(Shape::USER, &in_program("filter", counting(), COUNTING_SIZE)?, |tracer| {
        tracer.during(|_| {
            count(0..100);
            workload::medley();
            count(100..200);
            Ok(())
        })?;
        shows_only(tracer.decode()?, 0..200)
    })
}

/// The file is mapped only once the trace is under way.
fn in_library(file: &str) -> Outcome {
    // The kernel looks at new mappings only while some event wants records of them.
    let shape = Shape { tune: |attr| attr.set_mmap(1), ..Shape::USER };
    with_filter(shape, &format!("filter 0/{COUNTING_SIZE:#x}@{file}"), |tracer| {
        let address = tracer.during(|_| {
            count(1000..1100);
            workload::count_in_library(file, 0..100)
        })?;
        let decoded = Decoded::new(&tracer.pieces, 0, address);
        require!(!decoded.enables.is_empty(), "the filter matches nothing in the mapped file");
        shows_only(decoded, 0..100)
    })
}

pub fn library() -> Outcome {
    fs::write("/tmp/library", workload::counting_code()).doing("write the library")?;
    in_library("/tmp/library")
}

pub fn overlay() -> Outcome {
    let modules = fs::read_dir(protocol::MODULE_DIRECTORY).into_iter().flatten().flatten();
    let mut modules: Vec<_> = modules.map(|module| module.path()).collect();
    modules.sort();
    for module in modules {
        _ = fs::File::open(module).map(|file| rustix::system::finit_module(file, c"", 0));
    }
    for directory in ["/tmp/lower", "/tmp/empty", "/tmp/overlay"] {
        fs::create_dir_all(directory).doing("make a directory")?;
    }
    fs::write("/tmp/lower/library", workload::counting_code()).doing("write the library")?;
    let mounted = mount(
        "overlay",
        "/tmp/overlay",
        "overlay",
        MountFlags::RDONLY,
        c"lowerdir=/tmp/lower:/tmp/empty",
    );
    needs(
        mounted != Err(rustix::io::Errno::NODEV),
        "CONFIG_OVERLAY_FS, built in or with its module at hand",
    )?;
    mounted.doing("mount an overlay")?;
    in_library("/tmp/overlay/library")
}

pub fn kernel() -> Outcome {
    let function = system::kernel_function("__x64_sys_getppid")?;
    let function = function.ok_or(Stop::Skip("needs a function __x64_sys_getppid".into()))?;
    let filter = format!("filter {:#x}/{:#x}", function.start, function.end - function.start);
    with_filter(Shape { kernel: true, ..Shape::USER }, &filter, |tracer| {
        tracer.during(|_| {
            (0..20).for_each(|_| workload::getppid());
            Ok(())
        })?;
        let enables = Decoded::new(&tracer.pieces, 0, counting()).enables;
        let calls = enables.iter().filter(|&&ip| ip == function.start).count();
        require!(calls >= 20, "the trace shows {calls} of 20 calls of the function");
        require!(
            enables.iter().all(|ip| function.contains(ip)),
            "the trace shows code outside the function"
        );
        Ok(())
    })
}

pub fn exec() -> Outcome {
    let tune = |attr: &mut perf_event_attr| {
        attr.set_inherit(1);
        attr.set_mmap(1);
    };
    let shape = Shape { scope: Scope::this_thread_on(0), tune, ..Shape::USER };
    with_filter(shape, &in_program("filter", counting(), COUNTING_SIZE)?, |tracer| {
        tracer.during(|_| {
            count(0..100);
            system::in_child(|| count(100..200))?;
            Command::new(PROGRAM).args(["count", "200", "300"]).status().doing("exec")
        })?;
        shows_only(tracer.decode()?, 0..300)
    })
}

pub fn every_range() -> Outcome {
    let ranges = capability("num_address_ranges") as usize;
    let filter = |count| {
        Ok((0..count)
            .map(|n| in_program("filter", mark(n), 1))
            .collect::<Outcome<Vec<_>>>()?
            .join(","))
    };
    with_filter(Shape::USER, &filter(ranges.max(1))?, |tracer| {
        tracer.during(|_| {
            (0..8).for_each(call_mark);
            Ok(())
        })?;
        let (path, expected) = (tracer.decode()?.path, (0..ranges).map(mark).collect::<Vec<_>>());
        require!(path == expected, "the filters name {expected:x?}, and the trace shows {path:x?}");
        tracer
            .event
            .set_filter(&filter(ranges + 1)?)
            .must_fail_with(&[EOPNOTSUPP], "a filter too many")?;
        tracer
            .event
            .set_filter(&in_program("start", mark(0), 1)?)
            .must_fail_with(&[EOPNOTSUPP], "a start filter")
    })
}

pub fn switches() -> Outcome {
    side_by_side(|side, barrier| {
        let own = side as usize;
        with_filter(Shape::USER, &in_program("filter", mark(own), 1)?, |tracer| {
            tracer.during(|_| {
                for _ in 0..20 {
                    (0..2).for_each(call_mark);
                    barrier.wait();
                }
                Ok(())
            })?;
            let path = tracer.decode()?.path;
            require!(
                path == [mark(own); 20],
                "a thread's filter names {:#x}, and its trace shows {path:x?}",
                mark(own)
            );
            Ok(())
        })
    })
}

/// A stop ends the trace until the event is next started, and is no loss.
fn stops(shape: Shape) -> Outcome {
    system::hog_the_cpu()?;
    with_filter(shape, &in_program("stop", mark(0), 1)?, |tracer| {
        for first in [0, 50] {
            tracer.during(|_| {
                count(first..first + 50);
                call_mark(0);
                count(1000..1010);
                Ok(())
            })?;
        }
        let stops = tracer.holds(0..100)?.packets("stop");
        require!(stops == 2, "the trace has {stops} TraceStop packets, not 2");
        Ok(())
    })
}

pub fn stop() -> Outcome {
    stops(Shape::USER)
}

pub fn stop_in_snapshot() -> Outcome {
    // One page is a single range, and more are a table.
    [1, 4]
        .into_iter()
        .try_for_each(|pages| case(format_args!("{pages} pages"), || stops(Shape::snapshot(pages))))
}

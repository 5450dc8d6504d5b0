//! Leaks, allocations that fail, and memory that is fragmented, short or high.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use libc::{EINVAL, ENOMEM};
use perf_host::{Event, Rings, Scope};
use rustix::mm::MapFlags;
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

use super::samples::{page_faults, with_trace};
use super::{aux, samples};
use crate::intel_pt;
use crate::pages::Pages;
use crate::result::{Context, ExpectError, TestResult, case, needs, require, require_eq};
use crate::system::{self, PAGE, Setting};
use crate::tracer::EventSpec;
use crate::workload::{count, pad};

const ZONES: &str = "/proc/zoneinfo";
const INHERITED: EventSpec = EventSpec {
    scope: Scope::this_thread_on(0),
    customize: |attr| attr.set_inherit(1),
    ..EventSpec::USER
};

/// With those on each CPU's own list.
fn free_pages() -> TestResult<i64> {
    _ = system::write("/proc/sys/vm/stat_refresh", "1");
    Ok((system::figure(ZONES, "pages free")? + system::figure(ZONES, "count:")?) as i64)
}

/// Once RCU has freed what it is going to.
fn settled_free_pages() -> TestResult<i64> {
    let mut most = 0;
    loop {
        std::thread::sleep(std::time::Duration::from_millis(25));
        match free_pages()? {
            free if free > most => most = free,
            _ => return Ok(most),
        }
    }
}

/// Caches grow at first, and a leak goes on. So some batch of so many `rounds` must take fewer than `pages`.
fn expect_no_leak(rounds: usize, pages: i64, mut round: impl FnMut() -> TestResult) -> TestResult {
    let (mut free, mut losses) = (0, Vec::new());
    for batch in 0..8 {
        (0..rounds).try_for_each(|_| round())?;
        let lost = std::mem::replace(&mut free, settled_free_pages()?) - free;
        if batch > 0 && lost.abs() < pages {
            return Ok(());
        }
        losses.extend(Some(lost).filter(|_| batch > 0));
    }
    require!(
        losses.iter().any(|&it| it < 0),
        "each {rounds} rounds should give all memory back, and keep {losses:?} pages"
    );
    Ok(())
}

/// Keeps the kernel from patching its code at each round.
fn first_event() -> TestResult<Event> {
    Event::open(page_faults(), Scope::THIS_THREAD, None).context("open a software event")
}

pub fn leaks() -> TestResult {
    const MOUNT: &str = "/tmp/mount";
    let _first = first_event()?;
    _ = fs::create_dir(MOUNT);
    mount("ramfs", MOUNT, "ramfs", MountFlags::empty(), None).context("mount ramfs")?;
    let file = format!("{MOUNT}/{}", "long-name-".repeat(6));
    fs::write(&file, "code").context("write a file")?;
    let filters = [
        "filter 1/1@FILE",
        "filter 2/1@FILE",
        "start 1/1@FILE",
        "filter 1/1@FILE wrong",
        "filter 1/1@FILE.absent",
    ];
    let filters = filters.map(|it| it.replace("FILE", &file));
    // The smallest object that could leak has 32 bytes, and so takes 8 pages in each batch.
    expect_no_leak(1024, 5, || {
        let event = EventSpec::USER.event()?;
        filters.iter().for_each(|it| _ = event.set_filter(it));
        let _member = Event::open(with_trace(page_faults(), 8), Scope::THIS_THREAD, Some(&event));
        EventSpec::USER.try_event()?.must_fail_with(&[libc::EBUSY], "a second event")?;
        for (pages, overwrite) in [(4, false), (1, true)] {
            let _rings = EventSpec { pages, overwrite, data_pages: 1, ..EventSpec::USER }
                .map(&event)
                .context("map the rings")?;
            // A sample of a stream is another test's.
            [true, false]
                .into_iter()
                .filter(|_| overwrite)
                .try_for_each(|it| event.set_enabled(it))
                .context("enable the event")?;
        }
        Ok(())
    })?;
    case("with several tables, and samples", || {
        let spec = EventSpec { pages: 512, watermark: Some(PAGE as u32), ..EventSpec::USER };
        expect_no_leak(24, 12, || {
            let mut tracer = spec.trace(|| pad(100))?;
            tracer.held_tail = Some(tracer.position + 1);
            tracer.collect().and_then(|()| tracer.count(0..0))?;
            drop(tracer);
            let mut tracer = samples::leader(4).open()?;
            let _member = samples::join(&tracer, Scope::THIS_THREAD, page_faults(), 8)?;
            // After the fork, this process has page faults too.
            tracer.during(|_| system::in_child(|| ())).map(drop)
        })
    })?;
    unmount(MOUNT, UnmountFlags::empty())
        .context("unmount a file system whose file only closed events had filters on")
}

/// The kernel's fault injection, for one allocation of this thread's at a time.
struct FailNth(File);

impl FailNth {
    fn open() -> TestResult<Self> {
        const DEBUGFS: &str = "/sys/kernel/debug";
        _ = mount("debugfs", DEBUGFS, "debugfs", MountFlags::empty(), None);
        for (name, value) in [
            ("failslab/ignore-gfp-wait", "N"),
            ("failslab/verbose", "0"),
            ("fail_page_alloc/ignore-gfp-wait", "N"),
            ("fail_page_alloc/ignore-gfp-highmem", "N"),
            ("fail_page_alloc/min-order", "0"),
            ("fail_page_alloc/verbose", "0"),
        ] {
            let path = format!("{DEBUGFS}/{name}");
            system::needs_file(
                &path,
                "CONFIG_FAILSLAB, CONFIG_FAIL_PAGE_ALLOC and CONFIG_FAULT_INJECTION_DEBUG_FS",
            )?;
            system::write(&path, value)?;
        }
        File::options()
            .read(true)
            .write(true)
            .open("/proc/thread-self/fail-nth")
            .map(Self)
            .context("open fail-nth")
    }

    /// Fails the `nth` allocation of `call`. Also gives how many more it would have taken to reach that.
    fn run<T>(&self, nth: u32, call: impl FnOnce() -> T) -> TestResult<(T, u32)> {
        let mut left = [0; 16];
        (&self.0).write_all(nth.to_string().as_bytes()).context("set fail-nth")?;
        let (result, read) = (call(), self.0.read_at(&mut left, 0));
        (&self.0).write_all(b"0").context("clear fail-nth")?;
        Ok((
            result,
            String::from_utf8_lossy(&left[..read.context("read fail-nth")?])
                .trim()
                .parse()
                .context("read fail-nth")?,
        ))
    }

    /// Fails each allocation of `call`. If that succeeds anyway, `check` gets its result.
    fn each<T>(
        &self,
        call: impl Fn() -> io::Result<T>,
        check: impl Fn(T) -> TestResult,
    ) -> TestResult {
        const MANY: u32 = 1 << 20;
        // A page fault that fails would end the process.
        drop(call());
        // Each result is dropped afterwards, since an munmap that fails would keep the event.
        let count = MANY - self.run(MANY, &call)?.1;
        require!(count > 0, "the call allocates nothing");
        // A large ring is there for its tables, and would meet the leak of `first_page`.
        let chosen: Vec<_> = (1..=count).filter(|&nth| count < 100 || nth + 8 > count).collect();
        for &nth in &chosen {
            case(format_args!("allocation {nth} of {count}"), || match self.run(nth, &call)?.0 {
                Ok(result) => check(result),
                // The parser of filters has only one error for all that goes wrong with a new one.
                failed => failed.must_fail_with(&[ENOMEM, EINVAL], "the call"),
            })?;
        }
        expect_no_leak(16, 12, || {
            chosen.iter().try_for_each(|&nth| self.run(nth, &call).map(drop))
        })?;
        check(call().context("make the call again")?)
    }
}

pub fn failed_allocations() -> TestResult {
    let (attr, _first) = (INHERITED.attribute(intel_pt::pmu()?), first_event()?);
    let fail = FailNth::open()?;
    let traces = |spec: EventSpec, event, rings| {
        let mut tracer = spec.attach(event, rings)?;
        tracer.count(0..20)?;
        tracer.expect_numbers(0..20).map(drop)
    };
    case("opening", || fail.each(|| Event::open(attr, INHERITED.scope, None), |_| Ok(())))?;
    EventSpec { scope: Scope::whole_cpu(0), ..EventSpec::USER }.event()?;
    for spec in [
        EventSpec::page_aligned_tail(16),
        EventSpec::snapshot(8),
        EventSpec { watermark: Some(PAGE as u32), ..EventSpec::page_aligned_tail(512) },
    ] {
        let (spec, event) = (EventSpec { data_pages: 1, ..spec }, spec.event()?);
        let copy =
            || event.as_fd().try_clone_to_owned().map(Event::from).context("copy a descriptor");
        case(format_args!("mapping {} pages", spec.pages), || {
            fail.each(|| spec.map(&event), |rings| traces(spec, copy()?, rings))
        })?;
    }
    let (event, filter) = (INHERITED.event()?, format!("filter 1/1@{}", crate::PROGRAM));
    if intel_pt::has("num_address_ranges") {
        case("setting a filter", || fail.each(|| event.set_filter(&filter), Ok))?;
    }
    Ok(())
}

pub fn first_page() -> TestResult {
    // The kernel's list of so many pages takes eight.
    const PAGES: usize = 4096;
    let (fail, event) =
        (FailNth::open()?, EventSpec { watermark: Some(PAGE as u32), ..EventSpec::USER }.event()?);
    let mut rings = Rings::map(&event, 1).context("map the data ring")?;
    expect_no_leak(8, 32, || {
        (1..10).try_for_each(|nth| {
            fail.run(nth, || rings.map_aux(&event, PAGES, false)).map(|_| rings.unmap_aux())
        })
    })
}

pub fn uneven() -> TestResult {
    let spec = EventSpec { data_pages: 1, ..EventSpec::page_aligned_tail(16) };
    let (fail, numbers) = (FailNth::open()?, 0..aux::numbers_to_fill(2 * spec.pages));
    // After one large allocation has failed, the kernel takes half as much, and then tries a large one again.
    for nth in 1..10 {
        let event = spec.event()?;
        let mut rings = Rings::map(&event, spec.data_pages).context("map the data ring")?;
        if fail.run(nth, || rings.map_aux(&event, spec.pages, false))?.0.is_ok() {
            let mut tracer = spec.attach(event, rings)?;
            case(format_args!("after allocation {nth} has failed"), || {
                tracer.stream(numbers.clone(), 50)?;
                tracer.expect_numbers(numbers.clone())
            })?;
        }
    }
    Ok(())
}

/// The free pages in blocks of so many or more.
fn free_in_blocks_of(pages: usize) -> TestResult<usize> {
    let text = system::read("/proc/buddyinfo")?;
    let blocks = text.lines().flat_map(|line| line.split_whitespace().skip(4).enumerate());
    Ok(blocks
        .filter(|it| 1 << it.0 >= pages)
        .map(|(order, count)| count.parse().unwrap_or(0usize) << order)
        .sum())
}

pub fn fragmented() -> TestResult {
    const PAGES: usize = 2048;
    const REGION: usize = 64;
    intel_pt::pmu()?;
    // Else the kernel would move the locked pages away.
    let _pinned = Setting::new("/proc/sys/vm/compact_unevictable_allowed", "0");
    let (mut random, mut blocks) = (system::random(), Vec::new());
    while free_in_blocks_of(REGION)? > PAGES / 2
        && system::figure("/proc/meminfo", "MemFree:")? > 6 << 10
    {
        for _ in 0..32 {
            let pages = Pages::anonymous(random.usize(1..24), MapFlags::PRIVATE | MapFlags::LOCKED);
            blocks.push(pages.context("take memory")?);
        }
    }
    let _every_other: Vec<_> = blocks.into_iter().step_by(2).collect();
    let spec = EventSpec {
        watermark: Some((REGION * PAGE) as u32),
        ..EventSpec::page_aligned_tail(PAGES)
    };
    // Memory that is freed meanwhile can make a ring uneven, which is another test's.
    pass_round(spec).or_else(|_| pass_round(spec)).or_else(|_| pass_round(spec))
}

/// Traces once round a large ring.
fn pass_round(spec: EventSpec) -> TestResult {
    let (mut tracer, mut random) = (spec.open()?, system::random());
    // Each start looks its region up, and each number shows that the trace has gone there.
    let (mut decoder, mut number) = (crate::decode::TraceDecoder::new(0), 0);
    while tracer.position < (spec.pages * PAGE * 9 / 8) as u64 {
        let (start, padding) = (tracer.position, random.usize(..4 * PAGE));
        tracer.count(number..number + 1)?;
        case(format_args!("at offset {start}"), || {
            decoder.decode(&tracer.pieces.concat())?.expect_numbers(number..number + 1)
        })?;
        tracer.trace(|| pad(padding))?;
        let traced = tracer.position - start;
        require!(
            (padding..padding + PAGE).contains(&(traced as usize)),
            "about {padding} bytes from offset {start} are reported as {traced}"
        );
        (tracer.pieces, tracer.records, number) = (vec![Vec::new()], Vec::new(), number + 1);
    }
    require_eq!(tracer.truncations, 0, "the number of TRUNCATED records");
    Ok(())
}

pub fn exhausted() -> TestResult {
    let (spec, before) = (EventSpec { pages: 1 << 16, ..EventSpec::USER }, settled_free_pages()?);
    needs(before < spec.pages as i64, "a guest with less than 256 MiB")?;
    spec.map(&spec.event()?).must_fail_with(&[ENOMEM], "a ring of 256 MiB")?;
    let lost = before - settled_free_pages()?;
    require!(lost < 256, "the attempt should give all memory back, and keeps {lost} pages");
    EventSpec::USER.trace(|| count(0..100))?.expect_numbers(0..100).map(drop)
}

pub fn needs_high_memory() -> TestResult {
    needs(
        system::read(ZONES)?.contains("DMA32"),
        "CONFIG_ZONE_DMA32, with which rings come from the highest RAM",
    )?;
    needs(
        system::figure("/proc/meminfo", "MemTotal:")? > 3 << 20,
        "a kernel that can use RAM above 64 GiB",
    )
}

pub fn high() -> TestResult {
    needs_high_memory()?;
    aux::sizes().and_then(|()| aux::wrapped_snapshot()).and_then(|()| samples::software())
}

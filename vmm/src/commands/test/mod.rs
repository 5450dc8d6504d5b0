//! `ptvmm test`: runs the kernel suite in guests, each a `ptvmm run` of its own.

mod formats;
mod guest;
mod initramfs;
mod runner;
mod table;
mod verdict;

use std::sync::mpsc;
use std::thread;

use images::{Cache, Kernel, KernelChoice, Purpose};
use parking_lot::Mutex;
use suite::{TESTS, Test};

use self::runner::{Batch, Runner};
use self::table::Table;
use self::verdict::Report;
pub use self::verdict::{Status, Tested};
use crate::cli::{Format, TestOptions};
use crate::error::Error;
use crate::host::file_uses::FileUses;
use crate::session;

/// Gives the status to exit with.
pub fn run(options: &TestOptions) -> Result<u8, Error> {
    let tests = wanted(options)?;
    if options.list {
        return print(
            &tests.iter().map(|it| format!("{:30}{}\n", it.name, it.about)).collect::<String>(),
        )
        .map(|()| 0);
    }
    let (kernel, cpus) = (kernel(options)?, options.cpus().len());
    let mut table = Table::new(options.format == Format::Text, tests.len() * cpus, cpus > 1);
    let (results, signal) = run_tests(options, &tests, &kernel, |tested| table.add(tested))?;
    let mut report = Report::new(results);
    report.success &= signal.is_none();
    table.finish();
    print(&match options.format {
        Format::Text => table::conclusion(&report),
        Format::Tap => formats::tap(&report),
        Format::Junit => formats::junit(&report),
        Format::Json => {
            serde_json::to_string_pretty(&report).expect("it has only text and numbers") + "\n"
        }
    })?;
    signal.map_or(Ok((!report.success).into()), |signal| session::die_of(signal))
}

/// Runs the tests and prints nothing.
pub fn collect(options: &TestOptions) -> Result<Vec<Tested>, Error> {
    let (results, signal) = run_tests(options, &wanted(options)?, &kernel(options)?, |_| {})?;
    signal.map_or(Ok(results), |signal| session::die_of(signal))
}

fn wanted(options: &TestOptions) -> Result<Vec<&'static Test>, Error> {
    let is_wanted = |test: &&Test| {
        options.filter.is_empty() || options.filter.iter().any(|it| test.name.contains(it))
    };
    let tests: Vec<_> = TESTS.iter().filter(is_wanted).collect();
    if tests.is_empty() {
        return Err(Error::Usage("no test has such a name; `ptvmm test --list` shows them"));
    }
    Ok(tests)
}

fn kernel(options: &TestOptions) -> Result<Kernel, Error> {
    let choice = options.kernel.clone().map_or(KernelChoice::Default, KernelChoice::from);
    let kernel = Cache::for_user()?.kernel(&choice)?;
    kernel.check_config(Purpose::Boot)?;
    Ok(kernel)
}

/// The results in the order of the list, and the signal that has cut the run short, if one has.
fn run_tests(
    options: &TestOptions,
    tests: &[&'static Test],
    kernel: &Kernel,
    on_result: impl FnMut(&Tested),
) -> Result<(Vec<Tested>, Option<libc::c_int>), Error> {
    let cpus = options.cpus();
    check_artifacts(options, tests, &cpus, kernel)?;
    let runner = Runner::new(options, tests, kernel, &Cache::for_user()?)?;
    let mut results = run_batches(&runner, batches(tests, &cpus), options, on_result)?;
    results.sort_by_key(|it| {
        (
            cpus.iter().position(|cpu| *cpu == it.cpu),
            tests.iter().position(|test| test.name == it.name),
        )
    });
    Ok((results, runner.signal()))
}

/// Refuses a run in which the files of a failure would replace an input or the results.
fn check_artifacts(
    options: &TestOptions,
    tests: &[&Test],
    cpus: &[&str],
    kernel: &Kernel,
) -> Result<(), Error> {
    cpus.iter().flat_map(|cpu| tests.iter().map(move |test| (cpu, test))).try_for_each(
        |(cpu, test)| {
            let mut uses = FileUses::default();
            uses.standard_outputs();
            uses.input("the kernel", kernel.original());
            options.perf.iter().for_each(|path| uses.input("--perf", path));
            uses.output("--artifacts", &runner::artifacts(options, test, cpu));
            uses.check()
        },
    )
}

/// Tests share a boot if they can.
fn batches<'a>(tests: &[&'static Test], cpus: &[&'a str]) -> Vec<Batch<'a>> {
    let mut batches: Vec<Batch> = Vec::new();
    for (&cpu, &test) in cpus.iter().flat_map(|cpu| tests.iter().map(move |test| (cpu, test))) {
        let shares = |it: &&mut Batch| {
            it.cpu == cpu && it.tests[0].setup == test.setup && !test.setup.restarts
        };
        match batches.iter_mut().find(shares) {
            Some(batch) => batch.tests.push(test),
            None => batches.push(Batch { cpu, tests: vec![test] }),
        }
    }
    batches
}

fn run_batches(
    runner: &Runner,
    batches: Vec<Batch>,
    options: &TestOptions,
    mut on_result: impl FnMut(&Tested),
) -> Result<Vec<Tested>, Error> {
    let jobs = options.jobs.or_else(|| thread::available_parallelism().ok()).map_or(1, usize::from);
    let (jobs, queue) = (jobs.min(batches.len()), Mutex::new(batches.into_iter()));
    let (sender, results) = mpsc::channel();
    thread::scope(|scope| {
        let work = |sender: mpsc::Sender<_>| {
            let queue = &queue;
            scope.spawn(move || {
                let mut next = std::iter::from_fn(|| queue.lock().next());
                let result =
                    next.try_for_each(|batch| runner.run(&batch, |tested| _ = sender.send(tested)));
                // The others need not meet the same error.
                result.inspect_err(|_| next.for_each(drop))
            })
        };
        let workers: Vec<_> = std::iter::repeat_n(sender, jobs).map(work).collect();
        let results = results.into_iter().inspect(&mut on_result).collect();
        workers.into_iter().try_for_each(|it| it.join().unwrap_or(Err(Error::Panic("test"))))?;
        Ok(results)
    })
}

fn print(text: &str) -> Result<(), Error> {
    super::print("write the results", text)
}

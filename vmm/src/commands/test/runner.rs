//! Takes a guest through its tests, and judges them by its answers and its log.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use clap::ValueEnum;
use images::{Cache, Kernel};
use suite::{AFTER_RESTART, Cargo, Message, Test};
use tempfile::TempDir;

use super::guest::{Guest, Silence};
use super::initramfs;
use super::verdict::{Status, Tested};
use crate::cli::{Accel, TestOptions};
use crate::config::TraceSource;
use crate::devices::oops_detector;
use crate::error::Error;
use crate::{session, status, text};

const MAX_PERF_DATA: usize = 64 << 20;

/// How long a kernel gets to finish a complaint.
const LAST_WORDS: Duration = Duration::from_secs(2);

/// Tests that can share a boot.
pub struct Batch<'a> {
    pub cpu: &'a str,
    pub tests: Vec<&'static Test>,
}

pub struct Runner<'a> {
    options: &'a TestOptions,
    initramfs: Vec<(Cargo, PathBuf)>,
    _scratch: TempDir,
    /// The signal that has asked us to stop, or 0.
    signal: Arc<AtomicUsize>,
}

/// How one test has gone.
#[derive(Default)]
struct Run {
    release: String,
    skipped: Option<String>,
    failure: Option<String>,
    perf_data: Vec<u8>,
    /// The guest is in no state for another test.
    is_spent: bool,
}

impl<'a> Runner<'a> {
    pub fn new(
        options: &'a TestOptions,
        tests: &[&Test],
        kernel: &Kernel,
        cache: &Cache,
    ) -> Result<Self, Error> {
        let scratch =
            TempDir::with_prefix("ptvmm-").map_err(Error::host("make a temporary directory"))?;
        let mut initramfs: Vec<(Cargo, PathBuf)> = Vec::new();
        for cargo in tests.iter().map(|test| test.setup.cargo) {
            if initramfs.iter().all(|it| it.0 != cargo) {
                let path = scratch.path().join(initramfs.len().to_string());
                let bytes = initramfs::pack(cargo, kernel, options.perf.as_deref(), cache)?;
                fs::write(&path, bytes).map_err(Error::file("write", &path))?;
                initramfs.push((cargo, path));
            }
        }
        let signal = Arc::<AtomicUsize>::default();
        for number in session::ending_signals() {
            signal_hook::flag::register_usize(number, signal.clone(), number as usize)
                .map_err(Error::host("watch for signals"))?;
        }
        Ok(Self { options, initramfs, _scratch: scratch, signal })
    }

    /// Once a signal has come, the tests that are not over count as skipped.
    pub fn signal(&self) -> Option<libc::c_int> {
        Some(self.signal.load(Ordering::SeqCst) as libc::c_int).filter(|&it| it != 0)
    }

    fn interruption(&self) -> Option<Run> {
        let skipped = Some(format!("{} has ended the run", text::signal_name(self.signal()?)));
        Some(Run { skipped, ..Run::default() })
    }

    /// Boots again after a test that leaves the kernel dead or complaining.
    pub fn run(&self, batch: &Batch, mut report: impl FnMut(Tested)) -> Result<(), Error> {
        let mut tests = batch.tests.iter().peekable();
        while let Some(first) = tests.peek() {
            if let Some(run) = self.interruption() {
                return tests.try_for_each(|test| {
                    self.conclude(test, batch.cpu, &run, None, Instant::now()).map(&mut report)
                });
            }
            let mut guest = Guest::start(&mut self.command(batch.cpu, first)?)
                .map_err(Error::host("start a guest"))?;
            let boot = self.follow(&mut guest, first, None)?;
            for &test in tests.by_ref() {
                let began = Instant::now();
                let mut run = match &boot {
                    Run { skipped: None, failure: None, .. } => {
                        self.follow(&mut guest, test, Some(test.name))?
                    }
                    Run { skipped, failure, .. } => {
                        let failure = failure.as_ref().map(|it| format!("while booting, {it}"));
                        Run { skipped: skipped.clone(), failure, ..Run::default() }
                    }
                };
                run.release = boot.release.clone();
                report(self.conclude(test, batch.cpu, &run, Some(&guest), began)?);
                if run.is_spent || self.signal().is_some() {
                    break;
                }
            }
            if self.options.stats.is_some() {
                guest.stop();
            }
        }
        Ok(())
    }

    /// Follows the guest to the end of the test `name`, or else of its boot.
    fn follow(&self, guest: &mut Guest, test: &Test, name: Option<&str>) -> Result<Run, Error> {
        let (mut run, mut deadline) = (Run::default(), Instant::now() + self.options.timeout);
        let mut news = String::new();
        let mut restarts = test.setup.restarts;
        name.inspect(|name| guest.ask(name));
        let silence = loop {
            let message = guest.receive(deadline.min(Instant::now() + LAST_WORDS));
            if let Some(run) = self.interruption() {
                return Ok(run);
            }
            match message {
                Ok(Message::Ready(release)) if name.is_none() => run.release = release,
                Ok(Message::Ready(_)) if std::mem::take(&mut restarts) => {
                    guest.ask(AFTER_RESTART);
                    continue;
                }
                Ok(Message::Ready(_)) => run.failure = Some("the kernel restarted".into()),
                Ok(Message::Failing(why)) => {
                    run.failure = Some(why);
                    continue;
                }
                Ok(Message::Data(bytes)) => {
                    run.perf_data.extend(bytes.iter().take(MAX_PERF_DATA - run.perf_data.len()));
                    continue;
                }
                Ok(Message::Pass) => {}
                Ok(Message::Skip(why)) => run.skipped = Some(why),
                Ok(Message::Fail(why)) => run.failure = Some(why),
                // A kernel that has oopsed may never answer.
                Err(Silence::Late) if Instant::now() < deadline => {
                    news += &guest.news();
                    if first_complaint(&news, test).is_some() {
                        deadline = deadline.min(Instant::now() + LAST_WORDS);
                    }
                    continue;
                }
                Err(silence) => break Some(silence),
            }
            break None;
        };
        news += &guest.news();
        let last_words = || {
            news.lines()
                .rev()
                .find_map(|line| line.strip_prefix("ptvmm: "))
                .unwrap_or("ptvmm ended")
        };
        let trouble = match silence {
            Some(Silence::Ended(Some(code)))
                if [status::FAILURE, status::USAGE].map(i32::from).contains(&code) =>
            {
                // A test that aims at a function cannot run on a kernel without that name.
                let lacks_function = !test.setup.options.is_empty()
                    && ["has no function", "has no symbols"]
                        .iter()
                        .any(|it| last_words().contains(it));
                if !lacks_function {
                    return Err(Error::Guest(last_words().into()));
                }
                run.skipped = Some(last_words().into());
                None
            }
            Some(Silence::Ended(Some(0))) => Some("the guest powered off".into()),
            Some(Silence::Ended(_)) => Some(last_words().into()),
            Some(Silence::Late) if run.failure.is_some() => {
                run.perf_data.clear();
                run.failure.take()
            }
            Some(Silence::Late) => Some(format!(
                "no answer came in {}",
                humantime::format_duration(self.options.timeout)
            )),
            None => None,
        };
        if let Some(trouble) = first_complaint(&news, test).or(trouble) {
            let lack = news.lines().find_map(|line| line.split_once(suite::LACKS));
            if let Some((_, option)) = lack.filter(|_| name.is_none()) {
                let option = text::printable(option.as_bytes());
                return Err(Error::Guest(format!(
                    "the kernel lacks {option}; `ptvmm image config` prints what to merge"
                )));
            }
            (run.failure, run.is_spent) = (Some(trouble), true);
        }
        Ok(run)
    }

    fn conclude(
        &self,
        test: &'static Test,
        cpu: &str,
        run: &Run,
        guest: Option<&Guest>,
        began: Instant,
    ) -> Result<Tested, Error> {
        let known = run.failure.as_ref().and_then(|why| test.known_bug(&run.release, why));
        let status = match (&run.failure, &run.skipped) {
            (Some(_), _) if known.is_some() && !self.options.fail_known => Status::KnownFailure,
            (Some(_), _) => Status::Failed,
            (None, Some(_)) => Status::Skipped,
            (None, None) => Status::Passed,
        };
        let mut tested = Tested {
            name: test.name,
            about: test.about,
            cpu: cpu.into(),
            status,
            reason: run
                .failure
                .as_ref()
                .or(run.skipped.as_ref())
                .map(|it| text::printable(it.as_bytes())),
            known_bug: known.map(|bug| bug.evidence),
            seconds: began.elapsed().as_secs_f64(),
            release: run.release.clone(),
            repeat: run.failure.as_ref().map(|_| self.repeat(test, cpu, known.is_some())),
            console: None,
            perf_data: None,
        };
        if let Some(guest) = guest.filter(|_| status == Status::Failed) {
            let directory = artifacts(self.options, test, cpu);
            _ = fs::remove_file(directory.join("perf.data"));
            tested.console = Some(save(&directory, "console.log", &guest.whole_log())?);
            if !run.perf_data.is_empty() {
                // perf finds the code with --symfs.
                save(&directory, "init", images::SUITE)?;
                tested.perf_data = Some(save(&directory, "perf.data", &run.perf_data)?);
            }
        }
        Ok(tested)
    }

    /// The options that `ptvmm run` and `ptvmm test` share, less those that are as usual.
    fn shared_options(&self, cpu: &str) -> Vec<(&'static str, OsString)> {
        fn word(value: impl ValueEnum) -> Option<OsString> {
            value.to_possible_value().map(|it| it.get_name().into())
        }
        let options = self.options;
        let shared = [
            ("--kernel", options.kernel.clone()),
            ("--cpu", (cpu != "default").then(|| cpu.into())),
            ("--accel", word(options.accel).filter(|_| options.accel != Accel::Auto)),
            (
                "--trace-source",
                word(options.trace_source).filter(|_| options.trace_source != TraceSource::Auto),
            ),
            ("--seed", (options.seed != 0).then(|| options.seed.to_string().into())),
        ];
        let injections = options.inject.iter().map(|it| ("--inject", it.into()));
        shared
            .into_iter()
            .filter_map(|(name, value)| Some((name, value?)))
            .chain(injections)
            .collect()
    }

    fn command(&self, cpu: &str, test: &Test) -> Result<Command, Error> {
        let mut command =
            Command::new(std::env::current_exe().map_err(Error::host("find ptvmm's own file"))?);
        command.args(["run", "--verbose", "--strict", "--memory=768M"]).args(test.setup.options);
        // The driver is to meet full rings as it does on hardware.
        for (name, value) in self.shared_options(&format!("{cpu},backpressure=off")) {
            command.arg(name).arg(value);
        }
        command.args(self.options.stats.iter().flat_map(|it| ["--stats".as_ref(), it.as_os_str()]));
        let initramfs = self.initramfs.iter().filter(|it| it.0 == test.setup.cargo);
        command.arg("--initramfs").args(initramfs.map(|it| &it.1));
        // The kernel and every process then have their code at the same addresses, and without thunks.
        let plain = "nokaslr norandmaps mitigations=off init_on_alloc=0";
        let words = [plain, test.setup.command_line, self.options.cmdline.as_deref().unwrap_or("")];
        // The guest ends by itself even if this process is killed.
        let limit = self
            .options
            .timeout
            .as_secs()
            .saturating_add(1)
            .saturating_mul(suite::TESTS.len() as u64);
        command.arg("--cmdline").arg(words.join(" ")).arg(format!("--timeout={limit}"));
        Ok(command)
    }

    fn repeat(&self, test: &Test, cpu: &str, is_known: bool) -> String {
        let own = [
            ("--perf", self.options.perf.clone().map(OsString::from)),
            ("--cmdline", self.options.cmdline.clone().map(OsString::from)),
        ];
        let options = self
            .shared_options(cpu)
            .into_iter()
            .chain(own.into_iter().filter_map(|(name, value)| Some((name, value?))));
        let options: String =
            options.map(|(name, value)| format!("{name} {} ", quoted(&value))).collect();
        format!("ptvmm test {options}{}{}", if is_known { "--fail-known " } else { "" }, test.name)
    }
}

/// The first line of `log` in which the kernel or `--strict` complains, unless the test asks for that.
fn first_complaint(log: &str, test: &Test) -> Option<String> {
    let is_expected = |line: &str| test.setup.complaint.is_some_and(|words| line.contains(words));
    log.lines().filter(|line| !is_expected(line)).find_map(|line| {
        match line.strip_prefix("ptvmm: strict: ") {
            Some(violation) => Some(format!("the driver breaks a rule: {violation}")),
            None => oops_detector::severity(line)
                .map(|_| format!("the kernel says: {}", oops_detector::message(line))),
        }
    })
}

/// Where the files of a failure go.
pub fn artifacts(options: &TestOptions, test: &Test, cpu: &str) -> PathBuf {
    options.artifacts.join(cpu).join(test.name.replace("::", "-"))
}

fn save(directory: &Path, name: &str, bytes: &[u8]) -> Result<String, Error> {
    let path = directory.join(name);
    fs::create_dir_all(directory)
        .and_then(|()| fs::write(&path, bytes))
        .map_err(Error::file("save", &path))?;
    Ok(text::printable(path.as_os_str().as_encoded_bytes()))
}

/// As one word for a shell.
fn quoted(word: &OsStr) -> String {
    let word = text::printable(word.as_encoded_bytes());
    let is_plain =
        !word.is_empty() && word.chars().all(|it| it.is_alphanumeric() || "+,-./:=@_".contains(it));
    if is_plain { word } else { format!("'{}'", word.replace('\'', r"'\''")) }
}

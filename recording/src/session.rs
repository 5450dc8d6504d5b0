//! One recording, flight recorder or set of samplers: how it starts and ends, and what its vCPUs share.

use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::time::Instant;

use parking_lot::Mutex;

use crate::code::HostFiles;
use crate::destination::{Destination, Directory, Ending};
use crate::flight_recorder::FlightRecorder;
use crate::options::{FlightRecorderOptions, Format, OnFull, RecordOptions, SampleOptions};
use crate::output::{Buffering, Output, Streams};
use crate::perf_data::{Description, PerfDirectory};
use crate::recorder::Recording;
use crate::sampler::{SamplerStats, Samplers};
use crate::sideband::Sideband;
use crate::wire::Client;
use crate::{Error, VmInfo};

/// Each PSB lets another thread decode, and costs some fifty bytes.
const PSB_PERIOD: usize = 16 << 10;

/// Samples never hold a vCPU up.
const SAMPLE_BUFFERING: Buffering =
    Buffering { capacity: 32 << 20, rate: None, on_full: OnFull::Drop };

/// How far the guest has come with its command. One without a command is always at it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names say it all")]
pub enum Phase {
    Before,
    During,
    After,
}

/// What [`TraceSession::poll`] has found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SessionState {
    /// It goes on.
    Running {
        /// When to poll again, even if nothing has asked for that.
        deadline: Option<Instant>,
    },
    /// It has reached its limit or failed, and is to be [finished](TraceSession::finish).
    Over,
}

/// Where a session's trace goes. Each constructor sets one kind.
#[derive(Default)]
pub(crate) struct Sinks {
    pub recording: Option<Arc<Recording>>,
    pub flight: Option<FlightRecorder>,
    pub samplers: Samplers,
    pub sample_output: Option<Output>,
}

/// What one flag or one request traces. Its files are created at once, so that a bad path costs no run.
pub struct TraceSession {
    pub(crate) vm: VmInfo,
    pub(crate) sinks: Sinks,
    pub(crate) sideband: Mutex<Sideband>,
    /// Changes whenever the vCPUs must refresh their tracers.
    pub(crate) generation: AtomicU64,
    /// How many times the guest has started another kernel.
    pub(crate) reboots: AtomicU64,
    /// Its recording and its samples end there.
    pub(crate) has_outlived_kernel: AtomicBool,
    phase: AtomicU8,
    is_discarded: AtomicBool,
    failure: Mutex<Option<Error>>,
}

impl TraceSession {
    /// Records the whole trace.
    pub fn record(
        destination: Arc<dyn Destination>,
        options: RecordOptions,
        vm: VmInfo,
    ) -> Result<Self, Error> {
        let directory = Directory::begin(destination)?;
        let (path, config) =
            (directory.path.clone(), options.settings.config(vm.clock, PSB_PERIOD));
        let failed = Error::file("write in", &path);
        let output = if options.format == Format::Perf {
            let mut description = Description::new(&vm, Some(config), Vec::new());
            description.omits_unused_symbols |= options.max_size.is_some();
            let sink = PerfDirectory::create(directory, description).map_err(failed)?;
            Output::start(sink, &path, options.buffering(), &vm)?
        } else {
            let extension = if options.format == Format::Raw { "pt" } else { "txt" };
            let sink = Streams::create(directory, vm.cpus, extension).map_err(failed)?;
            Output::start(sink, &path, options.buffering(), &vm)?
        };
        let recording = Some(Recording::new(options, config, output, &vm).into());
        Self::new(Sinks { recording, ..Sinks::default() }, vm)
    }

    /// Sends `preamble` and then a recording to `socket`, for [`receive`](crate::receive). No vCPU ever
    /// waits for it.
    pub fn stream(
        socket: UnixStream,
        preamble: &[u8],
        options: RecordOptions,
        vm: VmInfo,
    ) -> Result<Self, Error> {
        let options = RecordOptions { on_full: OnFull::Drop, format: Format::Perf, ..options };
        let config = options.settings.config(vm.clock, PSB_PERIOD);
        let sink = Client::new(socket, preamble, &vm, &options.settings)
            .map_err(Error::file("write the recording", &options.path))?;
        let output = Output::start(sink, &options.path, options.buffering(), &vm)?;
        let recording = Some(Recording::new(options, config, output, &vm).into());
        Self::new(Sinks { recording, ..Sinks::default() }, vm)
    }

    /// Keeps the newest trace, and writes it at a crash, at a [`dump`](Self::dump) and at the end.
    pub fn flight_recorder(
        destination: Arc<dyn Destination>,
        options: FlightRecorderOptions,
        vm: VmInfo,
    ) -> Result<Self, Error> {
        let config = options.settings.config(vm.clock, (options.size / 16).min(PSB_PERIOD));
        let description = Description::new(&vm, Some(config), Vec::new());
        let flight = Some(FlightRecorder::new(options, config, destination, description)?);
        Self::new(Sinks { flight, ..Sinks::default() }, vm)
    }

    /// Takes the samples of all `samplers` into one recording.
    pub fn sample(
        destination: Arc<dyn Destination>,
        samplers: Vec<SampleOptions>,
        vm: VmInfo,
    ) -> Result<Self, Error> {
        let directory = Directory::begin(destination)?;
        let (path, options) = (directory.path.clone(), samplers);
        let samplers = Samplers::new(&options, vm.clock);
        let description = Description::new(&vm, samplers.rings.first().map(|it| it.0), options);
        let sink = PerfDirectory::create(directory, description)
            .map_err(Error::file("write in", &path))?;
        let sample_output = Some(Output::start(sink, &path, SAMPLE_BUFFERING, &vm)?);
        Self::new(Sinks { samplers, sample_output, ..Sinks::default() }, vm)
    }

    /// Adds the sideband: the code and the tasks that a decoder needs besides the trace.
    fn new(sinks: Sinks, vm: VmInfo) -> Result<Self, Error> {
        let with_code = sinks.recording.clone().filter(|it| it.options.format == Format::Perf);
        let copies_files = sinks.recording.is_none()
            || with_code.as_ref().is_some_and(|it| it.output.may_be_waited_for());
        let share = vm.shares.first().filter(|_| copies_files);
        let host_files =
            share.map(|it| HostFiles::start(&vm).map_err(Error::file("start a thread for", it)));
        let history = sinks.flight.as_ref().map(FlightRecorder::history);
        let samples = sinks.sample_output.clone();
        Ok(Self {
            sideband: Sideband::new(&vm, host_files.transpose()?, history, with_code, samples)
                .into(),
            vm,
            sinks,
            generation: 1.into(),
            reboots: 0.into(),
            has_outlived_kernel: false.into(),
            phase: (Phase::During as u8).into(),
            is_discarded: false.into(),
            failure: Mutex::default(),
        })
    }

    /// It starts in [`Phase::During`]. Every vCPU must then [refresh](crate::VcpuTracer::refresh) its tracer.
    pub fn set_phase(&self, phase: Phase) {
        self.phase.store(phase as u8, SeqCst);
        self.generation.fetch_add(1, SeqCst);
    }

    /// Whether something that starts with the boot, or else with the command, is to run now.
    pub(crate) fn covers(&self, from_boot: bool) -> bool {
        (from_boot || self.phase.load(SeqCst) == Phase::During as u8)
            && !self.has_outlived_kernel.load(SeqCst)
    }

    /// The guest has started another kernel, or the same at another address.
    pub(crate) fn note_reboot(&self) {
        let Sinks { recording, sample_output, .. } = &self.sinks;
        let has_kernel =
            |it: &Arc<Recording>| it.options.format == Format::Perf && it.config.kernel;
        if sample_output.is_some() || recording.as_ref().is_some_and(has_kernel) {
            self.fail(Error::Rebooted);
            self.has_outlived_kernel.store(true, SeqCst);
            (self.vm.notify)();
        }
        self.reboots.fetch_add(1, SeqCst);
        self.generation.fetch_add(1, SeqCst);
    }

    /// Has the flight recorder keep what led up to a vCPU's crash. The next poll writes that out.
    pub(crate) fn note_crash(&self, cpu: u8) {
        if let Some(flight) = &self.sinks.flight {
            flight.freeze(&self.sideband, cpu);
            (self.vm.notify)();
        }
    }

    /// Says that the command could not be started, so that its recordings replace no earlier ones.
    pub fn discard(&self) {
        self.is_discarded.store(true, SeqCst);
    }

    /// That of a recording that began with the boot, or with the command.
    fn ending(&self, from_boot: bool) -> Ending {
        let has_begun = from_boot || self.phase.load(SeqCst) != Phase::Before as u8;
        if has_begun && !self.is_discarded.load(SeqCst) {
            Ending::Complete
        } else {
            Ending::Discarded
        }
    }

    /// Writes the flight recorder's rings out, unless it has written those of a crash.
    pub fn dump(&self) -> Result<(), Error> {
        self.sinks.flight.iter().try_for_each(|it| it.dump(&self.sideband, self.ending(true)))
    }

    /// Does what a [`Notify`](crate::Notify) has asked for. It may write files, so no vCPU may call it.
    pub fn poll(&self) -> SessionState {
        if self.sinks.flight.as_ref().is_some_and(FlightRecorder::is_due) {
            self.dump().unwrap_or_else(|error| self.fail(error));
        }
        let recording = self.sinks.recording.as_deref();
        let deadline = recording.and_then(Recording::deadline);
        let is_over = self.has_outlived_kernel.load(SeqCst)
            || self.outputs().any(Output::has_failed)
            || recording.is_some_and(Recording::is_over)
            || deadline.is_some_and(|it| it <= Instant::now());
        if is_over { SessionState::Over } else { SessionState::Running { deadline } }
    }

    fn fail(&self, error: Error) {
        self.failure.lock().get_or_insert(error);
    }

    /// If the flight recorder has caught a crash: its recording, and the vCPU that crashed.
    pub fn crash(&self) -> Option<(&Path, u8)> {
        let flight = self.sinks.flight.as_ref()?;
        Some((&flight.options.path, flight.crashed()?))
    }

    fn outputs(&self) -> impl Iterator<Item = &Output> {
        self.sinks.recording.iter().map(|it| &it.output).chain(&self.sinks.sample_output)
    }

    /// Says that the session is ending, so that no vCPU waits for a limit on the rate.
    pub fn lift_rate_limit(&self) {
        self.outputs().for_each(Output::hurry);
    }

    /// Completes every file. The vCPUs' tracers should have [finished](crate::VcpuTracer::finish).
    pub fn finish(&self) -> Result<(), Error> {
        self.dump().unwrap_or_else(|error| self.fail(error));
        let Sinks { recording, samplers, .. } = &self.sinks;
        let from_boot = recording.iter().any(|it| it.options.from_boot)
            || samplers.list.iter().any(|it| it.options.from_boot);
        for output in self.outputs() {
            output.close(self.ending(from_boot)).unwrap_or_else(|error| self.fail(error));
        }
        self.failure.lock().take().map_or(Ok(()), Err)
    }

    /// The figures so far.
    pub fn sampler_stats(&self) -> Vec<SamplerStats> {
        self.sinks.samplers.stats()
    }
}

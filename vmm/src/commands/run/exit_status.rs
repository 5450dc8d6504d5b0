//! The last messages of a run, and its status.

use std::ffi::OsString;

use libc::{SIGINT, SIGTERM, c_int};
use recording::FrozenAt;
use util::error::with_causes;
use util::{status, text};

use crate::config::VmConfig;
use crate::devices::console::Tail;
use crate::error::Error;
use crate::session::CommandExit;
use crate::shutdown::{Cause, Crash, Outcome};
use crate::vm::VmHandle;

/// How many functions the message about a crash names.
const LAST_FUNCTIONS: usize = 16;

/// How ptvmm is to exit.
#[derive(Clone, Copy)]
pub enum Status {
    Code(u8),
    /// By this signal, whose default action was deferred.
    Signal(c_int),
}

/// A run whose guest is off, and whose outputs are written.
pub struct FinishedRun {
    pub outcome: Outcome,
    /// Why the guest was stopped, if it was.
    pub cause: Option<Cause>,
    /// The command's name, and its exit if the guest reported one.
    pub command: Option<(OsString, Result<Option<CommandExit>, Error>)>,
    pub is_service: bool,
}

impl FinishedRun {
    /// Prints the final messages. Any error in `finished` fails the run: the last error is
    /// returned, and the others are printed.
    pub fn into_status(
        mut self,
        config: &VmConfig,
        vm: &VmHandle,
        tail: &Tail,
        finished: impl IntoIterator<Item = Result<(), Error>>,
    ) -> Result<Status, Error> {
        let mut errors: Vec<_> = finished.into_iter().filter_map(Result::err).collect();
        let has_command = self.command.is_some();
        let mut command_status = None;
        match self.command.take() {
            Some((program, Ok(Some(command_exit)))) => {
                // If ptvmm stopped the command, its death by a signal needs no message.
                let is_unexpected =
                    self.cause.is_none() || matches!(command_exit, CommandExit::NotStarted(_));
                let diagnostic = command_exit
                    .diagnostic(&program, config.machine.memory)
                    .filter(|_| is_unexpected);
                diagnostic.inspect(|diagnostic| text::report(diagnostic));
                command_status = Some(command_exit.status());
            }
            Some((_, Err(error))) => errors.push(error),
            Some((_, Ok(None))) | None => {}
        }
        let status = self.status(has_command, command_status, tail, config);
        report_last_functions(vm);
        let status = status.map_err(|error| errors.push(error));
        let last = errors.pop();
        errors.iter().for_each(|error| text::report(&with_causes(&error)));
        let code = match status {
            Ok(Status::Code(code)) if last.is_none() => code,
            Ok(Status::Signal(signal)) if last.is_none() => status::killed_by(signal),
            _ => status::FAILURE,
        };
        tracing::info!(status = code, "guest ended");
        last.map_or(Ok(status.unwrap_or(Status::Code(code))), Err)
    }

    fn status(
        self,
        has_command: bool,
        command_status: Option<u8>,
        tail: &Tail,
        config: &VmConfig,
    ) -> Result<Status, Error> {
        let crashed = |message: String| {
            tail.show();
            text::report(&message);
            Status::Code(status::CRASH)
        };
        let crashed_with = |crash: Crash| crashed(format!("the guest crashed: {crash}"));
        let killed_by = |signal| Status::Code(status::killed_by(signal));
        if matches!(self.outcome, Outcome::Stopped { is_synced: false }) {
            text::report("the guest was switched off before it had synced its files");
        }
        // For a service, a requested shutdown is normal, and the guest's outcome decides the
        // status.
        let is_service_shutdown = |cause: &Cause| {
            self.is_service && !has_command && matches!(cause, Cause::Signal(_) | Cause::Request)
        };
        Ok(match (self.outcome, self.cause.filter(|it| !is_service_shutdown(it)), command_status) {
            (Outcome::Failed(error), ..) => return Err(error),
            (Outcome::Crash(crash), ..) => crashed_with(crash),
            (Outcome::FailOn(message), ..) => crashed(format!("--fail-on fired: {message}")),
            (Outcome::Timeout, ..) | (_, Some(Cause::Timeout), _) => {
                let limit = humantime::format_duration(config.timeout.unwrap_or_default());
                text::report(&format!("the guest timed out after {limit}"));
                Status::Code(status::TIMEOUT)
            }
            (_, Some(Cause::Signal(signal)), _) if self.is_service => killed_by(signal),
            (_, Some(Cause::Signal(signal)), _) => Status::Signal(signal),
            (_, Some(Cause::EscapeKey), _) => killed_by(SIGINT),
            (_, Some(Cause::Request), _) => killed_by(SIGTERM),
            (_, Some(Cause::Failure), _) | (Outcome::Stopped { .. }, None, None) => {
                Status::Code(status::FAILURE)
            }
            (_, None, Some(status)) | (Outcome::Exit(status), None, None) => Status::Code(status),
            (Outcome::PowerOff, None, None) if has_command => crashed_with(Crash::EarlyPowerOff),
            (Outcome::Reset, None, None) if has_command => crashed_with(Crash::EarlyReset),
            (Outcome::PowerOff | Outcome::Reset, None, None) => Status::Code(0),
            (Outcome::ForcedOff, None, None) => {
                let limit = humantime::format_duration(config.service.shutdown_timeout);
                text::report(&format!(
                    "the guest did not obey its power button in {limit}, and was switched off"
                ));
                Status::Code(status::TIMEOUT)
            }
        })
    }
}

fn report_last_functions(vm: &VmHandle) {
    let traces = vm.traces().active();
    let (recording, cpu) = match traces.iter().find_map(|it| it.session.crash()) {
        Some((recording, FrozenAt::Kernel { cpu })) => (recording, cpu),
        Some((recording, FrozenAt::Process(pid))) => {
            let file = text::printable(recording.as_os_str().as_encoded_bytes());
            return text::report(&format!(
                "the flight recording ends at the crash of process {pid}; see `ptvmm report {file}`"
            ));
        }
        None => return,
    };
    let Ok(stack) = report::last_functions(recording, cpu) else { return };
    let last = &stack[stack.len().saturating_sub(LAST_FUNCTIONS)..];
    let path = if last.is_empty() { "an unknown place".into() } else { last.join(" > ") };
    text::report(&format!("the flight recording ends in {path}"));
}

//! What each signal does to a run.

use std::mem;

use libc::{SIGINT, SIGUSR1, SIGUSR2, SIGWINCH, c_int};
use util::error::with_causes;
use util::text;

use crate::session::Control;
use crate::shutdown::{Cause, PowerdownRequest};
use crate::vm::VmHandle;

/// `dump_target` is present if SIGUSR1 is to dump that VM's flight recorder.
pub fn handler(
    powerdown: PowerdownRequest,
    command: Option<Control>,
    dump_target: Option<VmHandle>,
) -> impl FnMut(c_int) {
    let mut was_interrupted = false;
    move |signal| match (signal, command.as_ref().filter(|it| it.has_started()), &dump_target) {
        (SIGWINCH, command, _) => command.into_iter().for_each(Control::resize),
        (SIGUSR1, _, Some(vm)) => {
            _ = vm.traces().dump().map_err(|error| text::report(&with_causes(&error)));
        }
        (SIGUSR1 | SIGUSR2, Some(command), _) => command.signal(signal),
        // Pass the first SIGINT on as Ctrl-C. A raw terminal sends the key itself instead.
        (SIGINT, Some(command), _)
            if !command.is_raw && !mem::replace(&mut was_interrupted, true) =>
        {
            command.interrupt();
        }
        _ => powerdown.request(Cause::Signal(signal)),
    }
}

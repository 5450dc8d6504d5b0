//! What each signal does to a run.

use std::mem;

use libc::{SIGINT, SIGUSR1, SIGUSR2, SIGWINCH, c_int};

use crate::session::Control;
use crate::shutdown::{Cause, PowerdownRequest};
use crate::text;
use crate::vm::VmHandle;

/// `dumper` is the VM, if SIGUSR1 is to write its flight recorder out.
pub fn handler(
    powerdown: PowerdownRequest,
    command: Option<Control>,
    dumper: Option<VmHandle>,
) -> impl FnMut(c_int) {
    let mut was_interrupted = false;
    move |signal| match (signal, command.as_ref().filter(|it| it.has_started()), &dumper) {
        (SIGWINCH, command, _) => command.into_iter().for_each(Control::resize),
        (SIGUSR1, _, Some(vm)) => {
            _ = vm.traces().dump().map_err(|error| text::report(&error.with_causes()));
        }
        (SIGUSR1 | SIGUSR2, Some(command), _) => command.signal(signal),
        // The first stands for Ctrl-C, unless that reaches the guest as a key.
        (SIGINT, Some(command), _)
            if !command.is_raw && !mem::replace(&mut was_interrupted, true) =>
        {
            command.interrupt();
        }
        _ => powerdown.request(Cause::Signal(signal)),
    }
}

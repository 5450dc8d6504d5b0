//! What each signal does to a run.

use std::mem;

use libc::{SIGINT, SIGUSR1, SIGUSR2, SIGWINCH, c_int};

use crate::machine::Remote;
use crate::session::Control;
use crate::shutdown::{Cause, Stopper};
use crate::text;

/// `dumper` is the machine, if SIGUSR1 is to write its flight recorder out.
pub fn handler(
    stopper: Stopper,
    command: Option<Control>,
    dumper: Option<Remote>,
) -> impl FnMut(c_int) {
    let mut was_interrupted = false;
    move |signal| match (signal, command.as_ref().filter(|it| it.has_started()), &dumper) {
        (SIGWINCH, command, _) => command.into_iter().for_each(Control::resize),
        (SIGUSR1, _, Some(machine)) => {
            _ = machine.observations().dump().map_err(|error| text::report(&error.with_causes()));
        }
        (SIGUSR1 | SIGUSR2, Some(command), _) => command.signal(signal),
        // The first stands for Ctrl-C, unless that reaches the guest as a key.
        (SIGINT, Some(command), _)
            if !command.is_raw && !mem::replace(&mut was_interrupted, true) =>
        {
            command.interrupt();
        }
        _ => stopper.request(Cause::Signal(signal)),
    }
}

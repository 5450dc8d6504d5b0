//! Picks what runs the guest, and where its traces come from.

use std::io::{self, IsTerminal};

use crate::cli::{Accel, GuestClock, RunOptions, TraceSource};
use crate::error::Error;
use crate::machine::Machine;
use crate::text;

pub fn choose(machine: &mut Machine, options: &RunOptions) -> Result<(), Error> {
    let needs_kvm = options.accel == Accel::Kvm || options.trace_source == TraceSource::Host;
    match (options.clock, options.accel) {
        (GuestClock::Instructions, _) if needs_kvm => {
            return Err(Error::Usage(
                "KVM cannot count instructions; use --accel soft or --clock host",
            ));
        }
        (_, Accel::Soft) if needs_kvm => {
            return Err(Error::Usage(
                "the host's PT traces only KVM; use --accel kvm or another source",
            ));
        }
        _ if needs_kvm && machine.has_vmx() => {
            return Err(Error::Usage("only the software CPU offers vmx=on; use --accel soft"));
        }
        (GuestClock::Instructions, _) => {
            machine.use_instruction_clock();
            return Ok(());
        }
        (_, Accel::Soft) => return Ok(()),
        _ if machine.has_vmx() => return Ok(()),
        _ => {}
    }
    match machine.use_kvm() {
        Err(error) if !needs_kvm => {
            // A stderr that is not a terminal is the command's alone.
            if options.verbose || io::stderr().is_terminal() {
                text::report(&format!("using the software CPU: {}", error.with_causes()));
            }
            return Ok(());
        }
        result => result?,
    }
    match options.trace_source {
        TraceSource::Emulated => {}
        TraceSource::Host => {
            machine.use_host_pt()?;
            machine.records_with_host_pt = true;
        }
        TraceSource::Auto => {
            if let Some(error) = machine.use_host_pt().err().filter(|_| options.verbose) {
                text::report(&format!(
                    "traces will come from the software CPU: {}",
                    error.with_causes()
                ));
            }
        }
    }
    Ok(())
}

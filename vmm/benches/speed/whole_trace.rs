//! Sees that a perf.data lost no trace.

use std::fs::File;

use crate::Result;
use crate::tracing::perf_data::{Record, records};

/// Gives the bytes of trace, unless a record reports a loss or perf saved fewer than were written.
pub fn size(file: &File) -> Result<u64> {
    let (mut written, mut saved) = (0, 0);
    for record in records(file) {
        match record {
            Record::Lost => return Err("perf lost records".into()),
            Record::Aux { size, flags: 0, .. } => written += size,
            Record::Aux { .. } => return Err("the guest's trace buffer overflowed".into()),
            Record::Trace { size, .. } => saved += size,
            Record::Other => {}
        }
    }
    if written == 0 || saved < written {
        return Err(format!("perf saved {saved} of {written} bytes of trace").into());
    }
    Ok(written as u64)
}

/// A recording of the host's has an AUX record only for a gap.
pub fn check_recording(file: &File) -> Result<()> {
    let mut has_trace = false;
    for record in records(file) {
        match record {
            Record::Lost | Record::Aux { .. } => return Err("the recording has a gap".into()),
            Record::Trace { .. } => has_trace = true,
            Record::Other => {}
        }
    }
    if has_trace { Ok(()) } else { Err("the recording has no trace".into()) }
}

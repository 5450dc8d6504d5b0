//! The client's end of a stream, which writes the recording.

use std::io::{BufReader, Read};
use std::path::Path;
use std::sync::Arc;

use borsh::BorshDeserialize;
use pt::encoder::Clock;

use super::{Header, MAGIC, Message};
use crate::destination::{LocalDestination, OpenRecording, Outcome};
use crate::options::{Timing, TraceSettings};
use crate::output::Sink;
use crate::output::perf_data::{HeaderInfo, PerfDirectory};
use crate::sideband::event::PAGE;
use crate::{Error, output};

const TIMINGS: [Timing; 4] = [Timing::None, Timing::Tsc, Timing::Mtc, Timing::Cyc];

/// Writes a stream to a recording at `path`. If the stream breaks off, the recording keeps all that
/// came before.
pub fn receive(stream: impl Read, path: &Path) -> Result<(), Error> {
    let (mut stream, mut magic) = (BufReader::new(stream), [0; MAGIC.len()]);
    let has_magic = stream.read_exact(&mut magic).is_ok() && magic == MAGIC;
    let header_info = has_magic.then(|| parse_header(&read_frame(&mut stream)?)).flatten();
    let header_info = header_info.ok_or(Error::NoStream)?;
    let directory = OpenRecording::begin(Arc::new(LocalDestination::new(path)))?;
    let (path, cpus) = (directory.path.clone(), header_info.cpus);
    let mut sink =
        PerfDirectory::create(directory, header_info).map_err(Error::file("write in", &path))?;
    let (mut written, mut is_complete) = (Ok(()), false);
    while written.is_ok()
        && let Some(message) = read_frame::<Message>(&mut stream)
    {
        is_complete = matches!(message, Message::End);
        let Some(item) = message.into_item(cpus) else { break };
        written = sink.write(&item);
    }
    let written = written.and_then(|()| sink.finish());
    let outcome = if is_complete {
        Outcome::Complete
    } else {
        Outcome::Partial("its stream broke off".into())
    };
    output::close(&mut sink, &path, written, outcome)?;
    is_complete.then_some(()).ok_or(Error::StreamBrokeOff(path))
}

fn read_frame<T: BorshDeserialize>(stream: &mut impl Read) -> Option<T> {
    let (length, mut frame) = (u32::deserialize_reader(stream).ok()?, Vec::new());
    stream.take(length.into()).read_to_end(&mut frame).ok()?;
    borsh::from_slice(&frame).ok()
}

fn parse_header(header: &Header) -> Option<HeaderInfo> {
    let settings = TraceSettings {
        kernel: header.kernel,
        user: header.user,
        compress_returns: header.compress_returns,
        timing: *TIMINGS.get(usize::from(header.timing))?,
        ..TraceSettings::default()
    };
    let clock = Clock {
        tsc_per_crystal_tick: header.tsc_per_crystal_tick,
        core_bus_ratio: header.core_bus_ratio,
    };
    Some(HeaderInfo::of_trace(header.cpus, header.tsc_hz, Some(settings.config(clock, PAGE))))
}

//! The sink that sends a recording to a client.

use std::io::{self, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use borsh::BorshSerialize;
use parking_lot::Mutex;
use pt::encoder::Clock;

use super::{Header, MAGIC, Message};
use crate::VmInfo;
use crate::options::TraceSettings;
use crate::output::{AbortHandle, Item, Sink};

/// The stream fails if the client takes longer to read one frame.
const FRAME_TIMEOUT: Duration = Duration::from_secs(30);

/// How often a blocked write checks the deadlines.
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Sends items to the client.
pub struct StreamSink {
    socket: UnixStream,
    unsent: Vec<u8>,
    deadline: Arc<Mutex<Option<Instant>>>,
}

impl StreamSink {
    /// Sends `preamble`, and then the stream's header.
    pub fn new(
        socket: UnixStream,
        preamble: &[u8],
        vm: &VmInfo,
        settings: &TraceSettings,
    ) -> io::Result<Self> {
        socket.set_write_timeout(Some(POLL_INTERVAL))?;
        let mut sink =
            Self { socket, unsent: [preamble, MAGIC].concat(), deadline: Arc::default() };
        let &TraceSettings { kernel, user, compress_returns, timing, .. } = settings;
        let &VmInfo { cpus, tsc_hz, clock: Clock { tsc_per_crystal_tick, core_bus_ratio }, .. } =
            vm;
        let timing = timing as u8;
        sink.send(&Header {
            cpus,
            tsc_hz,
            tsc_per_crystal_tick,
            core_bus_ratio,
            kernel,
            user,
            compress_returns,
            timing,
        })?;
        Ok(sink)
    }

    fn send(&mut self, frame: &impl BorshSerialize) -> io::Result<()> {
        (borsh::object_length(frame)? as u32, frame).serialize(&mut self.unsent)?;
        let (mut rest, start) = (&self.unsent[..], Instant::now());
        while !rest.is_empty() {
            if start.elapsed() > FRAME_TIMEOUT
                || self.deadline.lock().is_some_and(|it| it <= Instant::now())
            {
                return Err(io::Error::new(ErrorKind::TimedOut, "it does not read"));
            }
            match self.socket.write(rest) {
                Ok(count) => rest = &rest[count..],
                Err(error)
                    if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                Err(error) => return Err(error),
            }
        }
        self.unsent.clear();
        Ok(())
    }
}

impl Sink for StreamSink {
    fn write(&mut self, item: &Item) -> io::Result<()> {
        Message::from_item(item).map_or(Ok(()), |message| self.send(&message))
    }

    fn finish(&mut self) -> io::Result<()> {
        self.send(&Message::End)
    }

    fn abort_handle(&self) -> Option<AbortHandle> {
        let deadline = self.deadline.clone();
        Some(Box::new(move |delay| {
            let mut time = deadline.lock();
            *time = time.into_iter().chain([Instant::now() + delay]).min();
        }))
    }
}

//! What one flag or one API request asks to be traced.

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use recording::{FlightRecorderOptions, RecordOptions, SampleOptions};
use serde::Serialize;

use super::Trigger;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum TraceKind {
    Record,
    Sample,
    FlightRecorder,
}

impl TraceKind {
    pub const ALL: [Self; 3] = [Self::Record, Self::Sample, Self::FlightRecorder];

    /// As in its flag and its routes.
    pub fn name(self) -> &'static str {
        ["record", "sample", "flight-recorder"][self as usize]
    }
}

pub enum TraceRequest {
    Record(RecordOptions),
    /// A recording that is sent to a client, after these bytes.
    Stream(RecordOptions, UnixStream, &'static [u8]),
    Sample(PathBuf, Vec<(SampleOptions, Trigger)>),
    FlightRecorder(FlightRecorderOptions),
}

impl TraceRequest {
    pub fn kind(&self) -> TraceKind {
        match self {
            Self::Record(_) | Self::Stream(..) => TraceKind::Record,
            Self::Sample(..) => TraceKind::Sample,
            Self::FlightRecorder(_) => TraceKind::FlightRecorder,
        }
    }

    /// The absolute path of its recording, unless that is streamed.
    pub fn file(&self) -> Option<PathBuf> {
        let path: &Path = match self {
            Self::Record(options) => &options.path,
            Self::Sample(path, _) => path,
            Self::FlightRecorder(options) => &options.path,
            Self::Stream(..) => return None,
        };
        std::path::absolute(path).ok().map(|path| path.components().collect())
    }
}

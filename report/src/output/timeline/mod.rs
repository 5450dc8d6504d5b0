//! Writes each call with its times, in one of the two formats that Perfetto reads.

mod json;
mod protobuf;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use self::json::JsonWriter;
use self::protobuf::ProtobufWriter;
use crate::call_stack::Thread;
use crate::decode::functions::Functions;

/// A thread under one name, and the CPU on which it came by that track.
pub struct Track {
    pub index: usize,
    pub cpu: u32,
    pub pid: u32,
    pub tid: u32,
    pub name: Arc<str>,
}

impl Track {
    pub fn of(&Thread { index, cpu, pid, tid, ref name, .. }: &Thread) -> Self {
        Self { index, cpu, pid, tid, name: name.clone() }
    }
}

enum Writer {
    Json(JsonWriter),
    Protobuf(ProtobufWriter),
}

pub struct Timeline<'a> {
    writer: Writer,
    functions: &'a Functions,
    calls: u64,
}

impl<'a> Timeline<'a> {
    /// A name that ends in `.json` gets Chrome's format.
    pub fn create(path: &Path, functions: &'a Functions) -> io::Result<Self> {
        let file = File::create(path)?;
        let writer = match path.extension() {
            Some(it) if it.eq_ignore_ascii_case("json") => Writer::Json(JsonWriter::new(file)?),
            _ => Writer::Protobuf(ProtobufWriter::new(file)),
        };
        Ok(Self { writer, functions, calls: 0 })
    }

    /// Perfetto's UI cannot load many more calls than this.
    fn max_calls(&self) -> u64 {
        match self.writer {
            Writer::Json(_) => 2_000_000,
            Writer::Protobuf(_) => 12_000_000,
        }
    }

    pub fn has_a_track_for_each_cpu(&self) -> bool {
        matches!(self.writer, Writer::Json(_))
    }

    pub fn name_track(&mut self, track: &Track) -> io::Result<()> {
        match &mut self.writer {
            Writer::Json(json) => json.name_track(track),
            Writer::Protobuf(protobuf) => protobuf.name_track(track),
        }
    }

    /// Says whether there is room for the call. If so, it must be ended.
    pub fn begin(&mut self, track: &Track, label: u32, time: u64) -> io::Result<bool> {
        self.calls += 1;
        let has_room = self.calls <= self.max_calls();
        if let (Writer::Protobuf(protobuf), true) = (&mut self.writer, has_room) {
            protobuf.begin(track, label, self.functions, time)?;
        }
        Ok(has_room)
    }

    /// `time` is in nanoseconds.
    pub fn end(&mut self, track: &Track, label: u32, time: Range<u64>) -> io::Result<()> {
        match &mut self.writer {
            Writer::Json(json) => json.add(track, &self.functions.names(label).0, time),
            Writer::Protobuf(protobuf) => protobuf.end(track, time.end),
        }
    }

    /// Ends the file, and returns a warning if calls were left out.
    pub fn finish(self) -> io::Result<Option<String>> {
        let (calls, limit) = (self.calls, self.max_calls());
        match self.writer {
            Writer::Json(json) => json.finish()?,
            Writer::Protobuf(protobuf) => protobuf.finish()?,
        }
        let warning = || {
            let millions = limit / 1_000_000;
            format!(
                "the timeline has only the first {millions} million calls, of {calls}; --time selects others"
            )
        };
        Ok((calls > limit).then(warning))
    }
}

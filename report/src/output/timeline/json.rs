//! Writes calls in Chrome's trace format, which Perfetto reads. Each CPU appears there as a
//! process.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::sync::Arc;

use serde::Serialize;
use serde_json::json;

use super::Track;

#[derive(Serialize)]
struct Call<'a> {
    ph: char,
    name: &'a str,
    pid: u32,
    tid: u32,
    ts: f64,
    dur: f64,
    args: Arguments<'a>,
}

/// A viewer shows only a track's last name, so each call carries its own.
#[derive(Serialize)]
struct Arguments<'a> {
    comm: &'a str,
}

pub struct JsonWriter {
    file: BufWriter<File>,
    /// By the CPU and the tid.
    names: HashMap<u32, HashMap<u32, Arc<str>>>,
}

impl JsonWriter {
    pub fn new(file: File) -> io::Result<Self> {
        let mut file = BufWriter::new(file);
        write!(file, r#"{{"displayTimeUnit":"ns","traceEvents":[{{"ph":"M","name":"ptvmm"}}"#)?;
        Ok(Self { file, names: HashMap::new() })
    }

    fn write(&mut self, event: &impl Serialize) -> io::Result<()> {
        self.file.write_all(b",\n")?;
        Ok(serde_json::to_writer(&mut self.file, event)?)
    }

    pub fn name_track(&mut self, &Track { cpu, tid, ref name, .. }: &Track) -> io::Result<()> {
        if !self.names.contains_key(&cpu) {
            self.write(&json!({"ph": "M", "name": "process_name", "pid": cpu, "args": {"name": format!("CPU {cpu}")}}))?;
        }
        if self.names.entry(cpu).or_default().insert(tid, name.clone()).as_ref() == Some(name) {
            return Ok(());
        }
        self.write(&json!({"ph": "M", "name": "thread_name", "pid": cpu, "tid": tid, "args": {"name": &**name}}))
    }

    /// `time` is in nanoseconds.
    pub fn add(&mut self, track: &Track, name: &str, time: Range<u64>) -> io::Result<()> {
        let [ts, dur] = [time.start, time.end.saturating_sub(time.start)].map(|ns| ns as f64 / 1e3);
        let args = Arguments { comm: &track.name };
        self.write(&Call { ph: 'X', name, pid: track.cpu, tid: track.tid, ts, dur, args })
    }

    pub fn finish(mut self) -> io::Result<()> {
        writeln!(self.file, "]}}").and_then(|()| self.file.flush())
    }
}

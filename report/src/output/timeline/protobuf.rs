//! Writes calls in Perfetto's own format, as track events. Each thread has a track in its process.
//!
//! The messages are the parts of `perfetto_trace.proto` that this needs.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Write};

use flate2::Compression;
use flate2::write::ZlibEncoder;
use prost::Message;

use super::Track;
use crate::call_stack::MAX_TID;
use crate::decode::functions::Functions;

/// Packets are compressed in batches. Perfetto takes none larger than 512 KiB.
const BATCH_SIZE: usize = 256 << 10;

const SEQUENCE: u32 = 1;
const SEQ_INCREMENTAL_STATE_CLEARED: u32 = 1;
const TYPE_SLICE_BEGIN: u32 = 1;
const TYPE_SLICE_END: u32 = 2;

/// `Trace` with one packet. Messages that follow each other merge.
#[derive(Message)]
struct Trace {
    #[prost(message, required, tag = 1)]
    packet: TracePacket,
}

#[derive(Message)]
struct TracePacket {
    #[prost(uint64, optional, tag = 8)]
    timestamp: Option<u64>,
    #[prost(uint32, tag = 10)]
    trusted_packet_sequence_id: u32,
    #[prost(message, tag = 11)]
    track_event: Option<TrackEvent>,
    #[prost(message, tag = 12)]
    interned_data: Option<InternedData>,
    #[prost(uint32, tag = 13)]
    sequence_flags: u32,
    #[prost(bytes, tag = 50)]
    compressed_packets: Vec<u8>,
    #[prost(message, tag = 60)]
    track_descriptor: Option<Box<TrackDescriptor>>,
}

#[derive(Message)]
struct TrackEvent {
    #[prost(uint32, tag = 9)]
    kind: u32,
    #[prost(uint64, tag = 10)]
    name_iid: u64,
    #[prost(uint64, tag = 11)]
    track_uuid: u64,
}

#[derive(Message)]
struct InternedData {
    #[prost(message, required, tag = 2)]
    event_name: EventName,
}

#[derive(Message)]
struct EventName {
    #[prost(uint64, tag = 1)]
    iid: u64,
    #[prost(string, tag = 2)]
    name: String,
}

#[derive(Message)]
struct TrackDescriptor {
    #[prost(uint64, tag = 1)]
    uuid: u64,
    #[prost(string, tag = 2)]
    name: String,
    #[prost(message, tag = 3)]
    process: Option<ProcessDescriptor>,
    #[prost(message, tag = 4)]
    thread: Option<ThreadDescriptor>,
}

#[derive(Message)]
struct ProcessDescriptor {
    #[prost(uint32, tag = 1)]
    pid: u32,
    #[prost(string, tag = 6)]
    process_name: String,
}

#[derive(Message)]
struct ThreadDescriptor {
    #[prost(uint32, tag = 1)]
    pid: u32,
    #[prost(uint32, tag = 2)]
    tid: u32,
    #[prost(string, tag = 5)]
    thread_name: String,
}

pub struct ProtobufWriter {
    file: File,
    batch: Vec<u8>,
    /// By the label: whether its name has been written.
    is_interned: Vec<bool>,
    pids: HashSet<u32>,
    /// By the thread's index. Perfetto keeps the first name of a descriptor, so each has its own.
    uuids: Vec<u64>,
    descriptors: u64,
}

impl ProtobufWriter {
    pub fn new(file: File) -> Self {
        let first = TracePacket {
            trusted_packet_sequence_id: SEQUENCE,
            sequence_flags: SEQ_INCREMENTAL_STATE_CLEARED,
            ..TracePacket::default()
        };
        let (batch, (is_interned, pids, uuids)) =
            (Trace { packet: first }.encode_to_vec(), Default::default());
        Self { file, batch, is_interned, pids, uuids, descriptors: 0 }
    }

    fn write(&mut self, packet: TracePacket) -> io::Result<()> {
        Trace { packet: TracePacket { trusted_packet_sequence_id: SEQUENCE, ..packet } }
            .encode(&mut self.batch)?;
        if self.batch.len() < BATCH_SIZE { Ok(()) } else { self.flush() }
    }

    fn flush(&mut self) -> io::Result<()> {
        let mut encoder = ZlibEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(&self.batch).map(|()| self.batch.clear())?;
        let packet =
            TracePacket { compressed_packets: encoder.finish()?, ..TracePacket::default() };
        self.file.write_all(&Trace { packet }.encode_to_vec())
    }

    fn describe(&mut self, descriptor: TrackDescriptor) -> io::Result<u64> {
        self.descriptors += 1;
        let track_descriptor =
            Some(TrackDescriptor { uuid: self.descriptors, ..descriptor }.into());
        self.write(TracePacket { track_descriptor, ..TracePacket::default() })
            .map(|()| self.descriptors)
    }

    pub fn name_track(
        &mut self,
        &Track { index, cpu, pid, tid, ref name }: &Track,
    ) -> io::Result<()> {
        let mut descriptor = TrackDescriptor::default();
        if (1..MAX_TID).contains(&tid) {
            if self.pids.insert(pid) || pid == tid {
                let process = Some(ProcessDescriptor { pid, process_name: name.to_string() });
                self.describe(TrackDescriptor { process, ..TrackDescriptor::default() })?;
            }
            descriptor.thread = Some(ThreadDescriptor { pid, tid, thread_name: name.to_string() });
        } else {
            descriptor.name = format!("{name} on CPU {cpu}");
        }
        self.uuids.resize(self.uuids.len().max(index + 1), 0);
        self.describe(descriptor).map(|uuid| self.uuids[index] = uuid)
    }

    pub fn begin(
        &mut self,
        track: &Track,
        label: u32,
        functions: &Functions,
        time: u64,
    ) -> io::Result<()> {
        let name_iid = u64::from(label) + 1;
        self.is_interned.resize(self.is_interned.len().max(name_iid as usize), false);
        let is_new = !std::mem::replace(&mut self.is_interned[label as usize], true);
        let name = || EventName { iid: name_iid, name: functions.names(label).0.to_string() };
        let interned_data = is_new.then(|| InternedData { event_name: name() });
        self.write(TracePacket {
            interned_data,
            ..self.event(TYPE_SLICE_BEGIN, name_iid, track, time)
        })
    }

    pub fn end(&mut self, track: &Track, time: u64) -> io::Result<()> {
        self.write(self.event(TYPE_SLICE_END, 0, track, time))
    }

    fn event(&self, kind: u32, name_iid: u64, track: &Track, time: u64) -> TracePacket {
        let track_event = Some(TrackEvent { kind, name_iid, track_uuid: self.uuids[track.index] });
        TracePacket { timestamp: Some(time), track_event, ..TracePacket::default() }
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.flush()
    }
}

//! Cuts streams into chunks, and decodes them on several threads.

pub mod collector;
pub mod functions;
pub mod image;
pub mod profile;
mod worker;

use std::io;
use std::num::NonZero;
use std::path::Path;
use std::sync::mpsc;

use pt::packet::find_psb;
use recording::format::psb_tsc;

use self::collector::{ChunkResult, Detail, Steps};
use self::functions::Functions;
use self::worker::{MAX_PSB_PLUS_SIZE, Worker};
use crate::Error;
use crate::input::Input;
use crate::input::stream::Stream;
use crate::progress::Progress;

/// How much trace a thread decodes at a time. It is less when every step or address is kept.
const CHUNK_SIZE: u64 = 512 << 10;
const DETAILED_CHUNK_SIZE: u64 = 32 << 10;

#[derive(Clone, Copy)]
pub struct Chunk {
    pub stream: usize,
    start: u64,
    pub len: u64,
    /// In nanoseconds. Set only when the steps of several streams must be merged.
    pub start_time: u64,
}

pub struct ParallelDecoder<'a> {
    pub path: &'a Path,
    pub input: &'a Input,
    pub functions: &'a Functions,
    pub threads: Option<NonZero<usize>>,
    pub progress: &'a Progress<'a>,
}

impl ParallelDecoder<'_> {
    /// Decodes every chunk and passes the results to `consume`: in time order for steps, and
    /// otherwise stream by stream. Chunks go to threads round-robin, and no thread gets more than
    /// two ahead.
    pub fn run(
        &self,
        detail: Detail<'_>,
        mut consume: impl FnMut(Chunk, ChunkResult) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let Self { path, input, functions, threads, progress } = *self;
        let chunks = &chunks(input, detail).map_err(Error::file("read", path))?;
        let threads = threads.or_else(|| std::thread::available_parallelism().ok());
        let threads = threads.map_or(1, NonZero::get).min(chunks.len());
        std::thread::scope(|scope| {
            let start = |index| {
                let (sender, receiver) = mpsc::sync_channel::<io::Result<_>>(1);
                scope.spawn(move || {
                    let mut worker = Worker::new(input, functions, detail);
                    chunks.iter().skip(index).step_by(threads).try_for_each(|it| {
                        sender.send(worker.decode(&input.streams[it.stream], it.start, it.len)).ok()
                    })
                });
                receiver
            };
            let receivers: Vec<_> = (0..threads).map(start).collect();
            chunks.iter().zip(receivers.iter().cycle()).try_for_each(|(&chunk, receiver)| {
                let result = receiver.recv().unwrap_or_else(|error| Err(io::Error::other(error)));
                progress.advance(chunk.len);
                consume(chunk, result.map_err(Error::file("read", path))?)
            })
        })
    }
}

fn chunks(input: &Input, detail: Detail<'_>) -> io::Result<Vec<Chunk>> {
    let size = if detail.is_large() { DETAILED_CHUNK_SIZE } else { CHUNK_SIZE };
    let mut chunks = Vec::new();
    for (index, stream) in input.streams.iter().enumerate() {
        let mut start_time = 0;
        for start in (0..stream.len()).step_by(size as usize) {
            let len = size.min(stream.len() - start);
            if detail.steps != Steps::None
                && input.streams.len() > 1
                && let Some(tsc) = first_tsc(stream, start, len)?
            {
                start_time = input
                    .trace_info
                    .conversion
                    .map_or(tsc, |it| it.nanoseconds(tsc))
                    .max(start_time);
            }
            chunks.push(Chunk { stream: index, start, len, start_time });
        }
    }
    chunks.sort_by_key(|chunk| chunk.start_time);
    Ok(chunks)
}

/// The TSC in a chunk's first PSB+.
fn first_tsc(stream: &Stream, start: u64, len: u64) -> io::Result<Option<u64>> {
    let mut bytes = Vec::new();
    stream.read(start, len + MAX_PSB_PLUS_SIZE as u64, &mut bytes)?;
    Ok(find_psb(&bytes).and_then(|at| psb_tsc(&bytes[at..], stream.reference)))
}

//! Cuts streams into parts, and has threads decode them.

use std::io;
use std::num::NonZero;
use std::path::Path;
use std::sync::mpsc;

use pt::packet::{Packet, Reader, find_psb};

use super::functions::Functions;
use super::input::Input;
use super::stream::Stream;
use super::worker::{Detail, Findings, STATUS_SIZE, Worker};
use crate::Error;

/// How much trace a thread takes at a time. Less where every step or address of it is kept.
const PART: u64 = 512 << 10;
const DETAILED_PART: u64 = 32 << 10;

/// The bits of the TSC that a packet holds.
const TSC_MASK: u64 = (1 << 56) - 1;

#[derive(Clone, Copy)]
pub struct Part {
    pub stream: usize,
    start: u64,
    pub len: u64,
    /// In nanoseconds, where steps are wanted of several streams.
    pub began: u64,
}

pub struct Decoding<'a> {
    pub path: &'a Path,
    pub input: &'a Input,
    pub functions: &'a Functions,
    pub threads: Option<NonZero<usize>>,
}

impl Decoding<'_> {
    /// Decodes every part, and gives `take` their findings: for steps in the order of their times,
    /// and else stream by stream. Threads take turns at the parts, and none gets more than two ahead.
    pub fn run(
        &self,
        detail: Detail,
        mut take: impl FnMut(Part, Findings) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let Self { path, input, functions, threads } = *self;
        let parts = &parts(input, detail).map_err(Error::file("read", path))?;
        let threads = threads.or_else(|| std::thread::available_parallelism().ok());
        let threads = threads.map_or(1, NonZero::get).min(parts.len());
        std::thread::scope(|scope| {
            let start = |turn| {
                let (sender, receiver) = mpsc::sync_channel::<io::Result<_>>(1);
                scope.spawn(move || {
                    let mut worker = Worker::new(input, functions, detail);
                    parts.iter().skip(turn).step_by(threads).try_for_each(|it| {
                        sender.send(worker.decode(&input.streams[it.stream], it.start, it.len)).ok()
                    })
                });
                receiver
            };
            let receivers: Vec<_> = (0..threads).map(start).collect();
            parts.iter().zip(receivers.iter().cycle()).try_for_each(|(&part, receiver)| {
                let findings = receiver.recv().unwrap_or_else(|gone| Err(io::Error::other(gone)));
                take(part, findings.map_err(Error::file("read", path))?)
            })
        })
    }
}

fn parts(input: &Input, detail: Detail) -> io::Result<Vec<Part>> {
    let size = if detail == Detail::None { PART } else { DETAILED_PART };
    let mut parts = Vec::new();
    for (index, stream) in input.streams.iter().enumerate() {
        let mut began = 0;
        for start in (0..stream.len()).step_by(size as usize) {
            let len = size.min(stream.len() - start);
            if detail == Detail::Steps
                && input.streams.len() > 1
                && let Some(tsc) = first_tsc(stream, start, len)?
            {
                began = input.format.conversion.map_or(tsc, |it| it.nanoseconds(tsc)).max(began);
            }
            parts.push(Part { stream: index, start, len, began });
        }
    }
    parts.sort_by_key(|part| part.began);
    Ok(parts)
}

/// That of a part's first PSB+.
fn first_tsc(stream: &Stream, start: u64, len: u64) -> io::Result<Option<u64>> {
    let mut bytes = Vec::new();
    stream.read(start, len + STATUS_SIZE as u64, &mut bytes)?;
    let mut status = Reader::new(&bytes[find_psb(&bytes).unwrap_or(bytes.len())..])
        .take_while(|&it| it != Packet::PsbEnd);
    Ok(status.find_map(|packet| match packet {
        Packet::Tsc(tsc) => Some(stream.reference & !TSC_MASK | tsc),
        _ => None,
    }))
}

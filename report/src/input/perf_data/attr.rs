//! Event attributes, and the fields of samples and `sample_id`s whose layout they define.

use introspect::bytes::read_le;
use perf_event_open_sys::bindings::*;

use super::{Parser, SampleId};

pub(super) struct Attr {
    pub kind: u64,
    pub config: u64,
    sample_type: u64,
    sample_id_all: bool,
}

impl Attr {
    fn has(&self, field: u32) -> bool {
        self.sample_type & u64::from(field) != 0
    }
}

impl Parser {
    pub(super) fn add_attr(&mut self, attr: &[u8], ids: &[u8]) -> Option<()> {
        let u64_at = |index: usize| read_le::<8>(attr, 8 * index);
        self.by_id
            .extend(ids.as_chunks().0.iter().map(|&id| (u64::from_le_bytes(id), self.attrs.len())));
        let (kind, sample_id_all) = (read_le::<4>(attr, 0)?, u64_at(5)? >> 18 & 1 != 0);
        self.attrs.push(Attr { kind, config: u64_at(1)?, sample_type: u64_at(3)?, sample_id_all });
        Some(())
    }

    /// The attribute of a record's event. Events can have different sample types only with
    /// `PERF_SAMPLE_IDENTIFIER`.
    fn attr(&self, id: Option<u64>) -> Option<&Attr> {
        let first = self.attrs.first()?;
        let id = id.filter(|_| first.has(PERF_SAMPLE_IDENTIFIER));
        Some(id.and_then(|id| self.by_id.get(&id)).map_or(first, |&index| &self.attrs[index]))
    }

    pub(super) fn parse_sample_id(&self, body: &[u8]) -> Option<SampleId> {
        let attr = self
            .attr(read_le::<8>(body, body.len().checked_sub(8)?))
            .filter(|attr| attr.sample_id_all)?;
        let mut words = body.as_rchunks().1.iter().rev().map(|&u64_at| u64::from_le_bytes(u64_at));
        let order = [
            PERF_SAMPLE_IDENTIFIER,
            PERF_SAMPLE_CPU,
            PERF_SAMPLE_STREAM_ID,
            PERF_SAMPLE_ID,
            PERF_SAMPLE_TIME,
            PERF_SAMPLE_TID,
        ];
        let [_, cpu, _, _, time, ids] =
            order.map(|field| attr.has(field).then(|| words.next()).flatten());
        Some(SampleId::new(ids, time, cpu))
    }

    /// Returns a sample's AUX data, which is its last field, and its IDs.
    pub(super) fn parse_sample<'a>(&self, body: &'a [u8]) -> Option<(&'a [u8], SampleId)> {
        let attr = self.attr(read_le::<8>(body, 0))?;
        let mut words = body.as_chunks().0.iter().map(|&u64_at| u64::from_le_bytes(u64_at));
        let order = [
            PERF_SAMPLE_IDENTIFIER,
            PERF_SAMPLE_IP,
            PERF_SAMPLE_TID,
            PERF_SAMPLE_TIME,
            PERF_SAMPLE_ADDR,
            PERF_SAMPLE_ID,
            PERF_SAMPLE_STREAM_ID,
            PERF_SAMPLE_CPU,
            PERF_SAMPLE_PERIOD,
        ];
        let [_, _, ids, time, _, _, _, cpu, _] =
            order.map(|field| attr.has(field).then(|| words.next()).flatten());
        // Skip the fields of variable length: the AUX size is the first word that equals the number
        // of bytes after it.
        while let Some(u64_at) = words.next().filter(|_| attr.has(PERF_SAMPLE_AUX)) {
            if u64_at == 8 * words.len() as u64 {
                break;
            }
        }
        let len = if attr.has(PERF_SAMPLE_AUX) { 8 * words.len() } else { 0 };
        Some((&body[body.len() - len..], SampleId::new(ids, time, cpu)))
    }
}

impl SampleId {
    fn new(ids: Option<u64>, time: Option<u64>, cpu: Option<u64>) -> Self {
        let ids = ids.unwrap_or(u64::MAX);
        Self {
            pid: ids as u32,
            tid: (ids >> 32) as u32,
            time: time.unwrap_or(0),
            cpu: cpu.map(|it| it as u32),
        }
    }
}

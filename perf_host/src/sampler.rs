//! An event that reports every so many occurrences.

use std::os::fd::{AsFd, BorrowedFd};

use perf_event_open_sys::bindings::PERF_RECORD_SAMPLE;

use crate::{Error, Event, PAGE_SIZE, Rings, Target};

/// How often to sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rate {
    /// After so many events, which for the clocks are nanoseconds.
    Period(u64),
    /// About so many times a second.
    Frequency(u64),
}

/// What has happened since a sampler was last asked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Samples {
    /// How often the period ran out.
    pub taken: u64,
    /// How many more samples found no room in the ring.
    pub lost: u64,
}

/// Tells when a sample is due; what it holds is up to the caller. As a file, it becomes readable then.
#[derive(Debug)]
pub struct Sampler {
    rings: Rings,
    event: Event,
}

impl Sampler {
    /// A sampler that runs until it is dropped.
    pub fn start(target: Target, rate: Rate) -> Result<Self, Error> {
        let opened = target.open(|attr| {
            let (Rate::Period(number) | Rate::Frequency(number)) = rate;
            attr.__bindgen_anon_1.sample_period = number;
            attr.set_freq(matches!(rate, Rate::Frequency(_)).into());
            attr.__bindgen_anon_2.wakeup_events = 1;
        });
        let event = opened.map_err(|error| match (error.errno, rate) {
            (Some(libc::EINVAL), Rate::Frequency(hertz)) => Error {
                reason: format!("the host refuses to sample {hertz} times a second"),
                cure: "stay below kernel.perf_event_max_sample_rate",
                ..error
            },
            _ => error,
        })?;
        let rings = Rings::map(&event, 1).map_err(|error| Error::mapping(error, 2 * PAGE_SIZE))?;
        event.set_enabled(true).map_err(Error::switching)?;
        Ok(Self { rings, event })
    }

    /// Whether [`take`](Self::take) may have anything. It takes no system call.
    #[inline]
    pub fn has_records(&self) -> bool {
        self.rings.has_records()
    }

    /// The samples since the last call.
    pub fn take(&mut self) -> Samples {
        let mut samples = Samples::default();
        while let Some(record) = self.rings.take_record() {
            samples.taken += u64::from(record.kind() == PERF_RECORD_SAMPLE);
            samples.lost += record.lost().unwrap_or(0);
        }
        samples
    }
}

impl AsFd for Sampler {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}

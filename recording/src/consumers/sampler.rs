//! The samplers of a session, and the trace buffers that they share.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use pt::encoder::{Clock, Config};
use serde::Serialize;

use crate::SampleOptions;

const PSB_PERIOD: usize = SampleOptions::MIN_SIZE / 2;

/// The statistics of one sampler.
#[derive(Clone, Debug, Serialize)]
pub struct SamplerStats {
    /// Its event.
    pub event: String,
    /// How many samples it took.
    pub samples: u64,
    /// How many samples were lost.
    pub lost: u64,
    /// The index of the ring that its trace comes from, which other samplers may share.
    pub tracer: Option<usize>,
}

pub struct Sampler {
    pub options: SampleOptions,
    /// Its index in [`Samplers::rings`], unless its samples carry no trace.
    pub ring: Option<usize>,
    pub samples: AtomicU64,
    pub lost: AtomicU64,
}

#[derive(Default)]
pub struct Samplers {
    pub list: Vec<Sampler>,
    /// The settings and the size of each ring that a vCPU keeps for them.
    pub rings: Vec<(Config, usize)>,
}

impl Samplers {
    /// Samplers with equal settings share a ring, which is as large as the largest needs.
    pub fn new(samplers: &[SampleOptions], clock: Clock) -> Self {
        let mut rings: Vec<(Config, usize)> = Vec::new();
        let mut sampler = |options: &SampleOptions| {
            let ring = (options.size > 0).then(|| {
                let config = options.settings.config(clock, PSB_PERIOD);
                let ring = rings.iter().position(|it| it.0 == config).unwrap_or(rings.len());
                rings.resize(rings.len().max(ring + 1), (config, 0));
                rings[ring].1 = rings[ring].1.max(options.size);
                ring
            });
            Sampler { options: options.clone(), ring, samples: 0.into(), lost: 0.into() }
        };
        Self { list: samplers.iter().map(&mut sampler).collect(), rings }
    }

    /// The samplers whose entry in `mask` is set.
    pub fn selected(&self, mask: &[bool]) -> impl Iterator<Item = &Sampler> {
        self.list.iter().zip(mask).filter(|it| *it.1).map(|it| it.0)
    }

    pub fn stats(&self) -> Vec<SamplerStats> {
        let stats = |it: &Sampler| SamplerStats {
            event: it.options.name.clone(),
            samples: it.samples.load(Relaxed),
            lost: it.lost.load(Relaxed),
            tracer: it.ring,
        };
        self.list.iter().map(stats).collect()
    }
}

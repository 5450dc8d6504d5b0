//! The devices as a driver meets them: through ports, BARs and rings in guest memory.

mod block;
mod confinement;
mod console;
mod driver;
mod entropy;
mod files;
mod fuse;
mod locks;
mod net;
mod pci;
mod transport;

fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..<_>::default() }
}

//! Linux's `perf_event_open`, for tracing and sampling.
//!
//! A [`Pmu`] says what the kernel offers. A [`Tracer`] is an event with an AUX ring, and a
//! [`Sampler`] one that reports every so many occurrences. Each can be polled as a file. Both
//! are built on [`Event`] and [`Rings`], which leave every choice to the caller, as a test of the kernel needs.
//!
//! Any host can sample a thread's time:
//!
//! ```
//! use ptvmm_perf_host::{Rate, Sampler, Target};
//!
//! let target = Target::named("cpu-clock")?.user_only();
//! let mut sampler = Sampler::start(target, Rate::Frequency(1000))?;
//! while !sampler.has_records() {}
//! assert!(sampler.take().taken > 0);
//! # Ok::<(), ptvmm_perf_host::Error>(())
//! ```
//!
//! A trace takes a host with PT, such as a guest of ptvmm:
//!
//! ```no_run
//! use ptvmm_perf_host::{Chunk, Pmu, Target, TraceOptions, Tracer};
//!
//! let pmu = Pmu::find("intel_pt")?;
//! let target = Target::this_thread(pmu.kind(), pmu.config(&[("tsc", 1)])?).user_only();
//! let mut tracer = Tracer::open(target, TraceOptions::default())?;
//! tracer.enable()?;
//! println!("this is traced");
//! tracer.disable()?;
//! tracer.drain(|piece| match piece {
//!     Chunk::Trace(bytes) => println!("{} bytes", bytes.len()),
//!     Chunk::Loss(loss) => println!("a gap: {loss:?}"),
//! })?;
//! # Ok::<(), ptvmm_perf_host::Error>(())
//! ```

mod error;
mod event;
mod mapping;
mod pmu;
mod record;
mod rings;
mod sampler;
mod target;
mod tracer;

pub use error::Error;
pub use event::{Event, Scope};
pub use mapping::{Mapping, PAGE_SIZE};
pub use pmu::Pmu;
pub use record::{Aux, Record};
pub use rings::Rings;
pub use sampler::{Rate, Sampler, Samples};
pub use target::Target;
pub use tracer::{Chunk, Loss, Mode, TraceOptions, Tracer};

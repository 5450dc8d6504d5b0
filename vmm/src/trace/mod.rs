//! Tracing from the host: `--record`, `--flight-recorder`, `--sample` and their API requests.
//!
//! Each becomes a [`TraceRequest`]. [`TraceManager::start`] makes a session of it and kicks the vCPUs,
//! and each vCPU's [`VcpuTracing`] then passes its flow to that session.

mod manager;
mod request;
mod triggers;
mod vcpu;

pub use self::manager::{ActiveTrace, TraceManager};
pub use self::request::{TraceKind, TraceRequest};
pub use self::triggers::{Tracepoint, Trigger};
pub use self::vcpu::VcpuTracing;

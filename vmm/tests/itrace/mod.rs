//! What perf-intel-pt(1) and gdb let a person do works in a guest, on both kernels.

mod aux_area;
mod backpressure;
mod counters;
mod debugger;
mod filters;
mod guest;
mod inject;
mod perfs_own;
mod profiles;
mod samples;
mod tasks;
mod timing;

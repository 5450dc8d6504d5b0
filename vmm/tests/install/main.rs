//! What a new user meets: the packages, the host, its kernels and the manual.

#[path = "../common/mod.rs"]
mod common;
#[allow(dead_code, reason = "only the small disk is needed here")]
#[path = "../tenant/disks.rs"]
mod disks;
mod hosts;
mod kernels;
mod manual;
mod packages;
#[path = "../tracing/mod.rs"]
mod tracing;
mod user;

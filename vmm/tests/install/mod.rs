//! What a new user meets: the packages, the host and its kernels.

mod distributions;
mod hosts;
pub mod kernels;
mod packages;
mod user;

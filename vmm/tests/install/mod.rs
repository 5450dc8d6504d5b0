//! What a new user meets: the packages, the host and its kernels.

mod distributions;
mod hosts;
pub mod kernels;
mod packages;
mod user;

use std::env;
use std::path::PathBuf;

fn cargo_home() -> PathBuf {
    env::var_os("CARGO_HOME").map_or_else(|| env::home_dir().unwrap().join(".cargo"), PathBuf::from)
}

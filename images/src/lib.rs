//! Kernels, the initramfs and Debian packages, kept in the user's cache directory.
//!
//! Nothing here needs root or installs anything. Packages come through the machine's own apt,
//! which runs only when the cache lacks something.
//!
//! ```no_run
//! use ptvmm_images::{Cache, KernelChoice};
//!
//! let cache = Cache::for_user()?;
//! let kernel = cache.kernel(&KernelChoice::Default)?;
//! let initramfs = kernel.initramfs()?;
//! let shellcheck = cache.packages(&["shellcheck"])?.command("shellcheck");
//! # Ok::<(), ptvmm_images::Error>(())
//! ```

mod apt;
mod archive;
mod bzimage;
mod cache;
mod compression;
mod config;
mod distribution;
mod error;
mod initramfs;
mod kernel;
mod kmod;
mod modules;
mod packages;
mod perf;
mod progress;
mod release;
mod sources;

pub use cache::{Cache, Entry, Kind};
pub use config::{KERNEL_CONFIG, Purpose};
pub use error::Error;
pub use initramfs::{Initramfs, SUITE, minimal_initramfs};
pub use kernel::{Kernel, KernelChoice};
pub use kmod::ModuleDirectory;
pub use packages::{LOADER, Packages};

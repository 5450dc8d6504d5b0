//! Creates a recording's files, either directly or through an API client.

mod client;
mod local;
mod locked_dir;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use borsh::{BorshDeserialize, BorshSerialize};

pub use self::client::{
    ClientDestination, receive_with_descriptor, send_with_descriptor, serve_destination,
};
pub use self::local::LocalDestination;
pub(crate) use self::locked_dir::LockedDir;
use crate::Error;

/// How the writing of a recording ended.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum Outcome {
    /// It is complete, and replaces an earlier recording.
    Complete,
    /// It is complete, but the command never ran. It is kept only if there is no earlier recording.
    Discarded,
    /// It was cut short, for this reason. It is kept, and replaces nothing.
    Partial(String),
    /// Nothing was recorded.
    Unused,
}

impl Outcome {
    pub(crate) fn failed(error: &io::Error) -> Self {
        Self::Partial(format!("writing it failed: {error}"))
    }
}

/// A place for recordings. It takes one at a time.
pub trait Destination: Send + Sync {
    /// Starts an empty recording, and gives the absolute path at which that is written.
    fn begin(&self) -> Result<PathBuf, Error>;

    /// Opens one of its files to read and write, and creates that if need be.
    fn open(&self, name: &Path) -> io::Result<File>;

    /// Ends the recording. A sandboxed caller needs access to the recording's parent directory.
    fn end(&self, outcome: Outcome) -> Result<(), Error>;
}

/// A recording that is being written. If dropped before it ends, it ends as unused.
pub struct OpenRecording {
    /// Absolute, since records name the files in it.
    pub path: PathBuf,
    destination: Arc<dyn Destination>,
    has_ended: bool,
}

impl OpenRecording {
    pub fn begin(destination: Arc<dyn Destination>) -> Result<Self, Error> {
        Ok(Self { path: destination.begin()?, destination, has_ended: false })
    }

    pub fn open(&self, name: impl AsRef<Path>) -> io::Result<File> {
        self.destination.open(name.as_ref())
    }

    pub fn end(&mut self, outcome: Outcome) -> Result<(), Error> {
        self.has_ended = true;
        self.destination.end(outcome)
    }
}

impl Drop for OpenRecording {
    fn drop(&mut self) {
        if !self.has_ended {
            _ = self.destination.end(Outcome::Unused);
        }
    }
}

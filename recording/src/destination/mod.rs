//! Where a recording's files go: to a path that this process writes, or to a client that writes it for us.

mod client;
mod files;
mod local;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use borsh::{BorshDeserialize, BorshSerialize};

pub use self::client::{
    ClientDestination, receive_with_descriptor, send_with_descriptor, serve_destination,
};
pub use self::local::LocalDestination;
use crate::Error;

/// How the writing of a recording ended.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum Ending {
    /// It is whole, and replaces an earlier one.
    Complete,
    /// It is whole, but lacks what it was meant to show. It is kept unless there is an earlier one.
    Discarded,
    /// It was cut short, for this reason. It is kept, and replaces nothing.
    Partial(String),
    /// Nothing was recorded.
    Unused,
}

impl Ending {
    pub(crate) fn failed(error: &io::Error) -> Self {
        Self::Partial(format!("writing it failed: {error}"))
    }
}

/// Takes recordings, one after the other.
pub trait Destination: Send + Sync {
    /// Starts an empty recording, and gives the absolute path at which that is written.
    fn begin(&self) -> Result<PathBuf, Error>;

    /// Opens one of its files to read and write, and creates that if need be.
    fn open(&self, name: &Path) -> io::Result<File>;

    /// Ends it. A sandbox must leave this thread the recording's parent directory.
    fn end(&self, ending: Ending) -> Result<(), Error>;
}

/// A recording that is being written.
pub struct Directory {
    /// Absolute, since records name the files in it.
    pub path: PathBuf,
    destination: Arc<dyn Destination>,
    has_ended: bool,
}

impl Directory {
    pub fn begin(destination: Arc<dyn Destination>) -> Result<Self, Error> {
        Ok(Self { path: destination.begin()?, destination, has_ended: false })
    }

    pub fn open(&self, name: impl AsRef<Path>) -> io::Result<File> {
        self.destination.open(name.as_ref())
    }

    pub fn end(&mut self, ending: Ending) -> Result<(), Error> {
        self.has_ended = true;
        self.destination.end(ending)
    }
}

impl Drop for Directory {
    fn drop(&mut self) {
        if !self.has_ended {
            _ = self.destination.end(Ending::Unused);
        }
    }
}

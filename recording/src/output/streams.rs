//! A file for each vCPU, with its bytes and nothing else.

use std::fs::File;
use std::io::{self, Write};

use super::{Item, Sink};
use crate::Error;
use crate::destination::{Directory, Ending};

pub struct Streams {
    files: Vec<File>,
    directory: Directory,
}

impl Streams {
    pub fn create(directory: Directory, cpus: u8, extension: &str) -> io::Result<Self> {
        let create = |cpu| directory.open(format!("cpu{cpu}.{extension}"));
        Ok(Self { files: (0..cpus).map(create).collect::<Result<_, _>>()?, directory })
    }
}

impl Sink for Streams {
    fn write(&mut self, item: &Item) -> io::Result<()> {
        let Item::Trace { cpu, bytes, .. } = item else { return Ok(()) };
        self.files[usize::from(*cpu)].write_all(bytes)
    }

    fn finish(&mut self) -> io::Result<()> {
        Ok(())
    }

    fn close(&mut self, ending: Ending) -> Result<(), Error> {
        self.directory.end(ending)
    }
}

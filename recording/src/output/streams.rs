//! A file for each vCPU, with its bytes and nothing else.

use std::fs::File;
use std::io::{self, Write};

use super::{Directory, Item, Sink};

pub struct Streams {
    files: Vec<File>,
    _directory: Directory,
}

impl Streams {
    pub fn create(directory: Directory, cpus: u8, extension: &str) -> io::Result<Self> {
        let create = |cpu| File::create(directory.path.join(format!("cpu{cpu}.{extension}")));
        Ok(Self { files: (0..cpus).map(create).collect::<Result<_, _>>()?, _directory: directory })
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
}

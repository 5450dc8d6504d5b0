//! A file for each vCPU, with its bytes and nothing else.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use super::{Item, Sink};

pub struct Streams(Vec<File>);

impl Streams {
    pub fn create(directory: &Path, cpus: u8, extension: &str) -> io::Result<Self> {
        let create = |cpu| File::create(directory.join(format!("cpu{cpu}.{extension}")));
        (0..cpus).map(create).collect::<Result<_, _>>().map(Self)
    }
}

impl Sink for Streams {
    fn write(&mut self, item: &Item) -> io::Result<()> {
        let Item::Trace { cpu, bytes, .. } = item else { return Ok(()) };
        self.0[usize::from(*cpu)].write_all(bytes)
    }

    fn finish(&mut self) -> io::Result<()> {
        Ok(())
    }
}

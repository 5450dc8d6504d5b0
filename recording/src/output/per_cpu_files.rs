//! The sink of the raw and branches formats: one file for each vCPU, with no sideband.

use std::fs::File;
use std::io::{self, Write};

use super::{Item, Sink};
use crate::Error;
use crate::destination::{OpenRecording, Outcome};

pub struct PerCpuFiles {
    files: Vec<File>,
    directory: OpenRecording,
}

impl PerCpuFiles {
    pub fn create(directory: OpenRecording, cpus: u8, extension: &str) -> io::Result<Self> {
        let create = |cpu| directory.open(format!("cpu{cpu}.{extension}"));
        Ok(Self { files: (0..cpus).map(create).collect::<Result<_, _>>()?, directory })
    }
}

impl Sink for PerCpuFiles {
    fn write(&mut self, item: &Item) -> io::Result<()> {
        let Item::Trace { cpu, bytes, .. } = item else { return Ok(()) };
        self.files[usize::from(*cpu)].write_all(bytes)
    }

    fn finish(&mut self) -> io::Result<()> {
        Ok(())
    }

    fn close(&mut self, outcome: Outcome) -> Result<(), Error> {
        self.directory.end(outcome)
    }
}

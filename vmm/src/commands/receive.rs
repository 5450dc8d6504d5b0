//! `ptvmm receive`.

use std::path::Path;

use crate::error::Error;
use crate::host::file_uses::FileUses;

pub fn run(file: &Path) -> Result<(), Error> {
    let mut uses = FileUses::default();
    uses.inherited(0, false);
    uses.standard_outputs();
    uses.recording("FILE", file);
    uses.check()?;
    Ok(recording::receive(std::io::stdin(), file)?)
}

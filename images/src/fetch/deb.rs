//! Extracts the files of `.deb` packages. See deb(5).

use std::path::{Path, PathBuf};
use std::{fs, io};

use object::read::archive::ArchiveFile;

use crate::compression::Compression;
use crate::error::{Context, Result};
use crate::progress::Progress;

/// Extracts each package under `root`, and removes it.
pub(super) fn extract_all(debs: &[PathBuf], root: &Path) -> Result<()> {
    let progress = Progress::bar("Unpacking");
    for (index, deb) in debs.iter().enumerate() {
        fs::read(deb).and_then(|bytes| extract(&bytes, root)).context("unpack", deb)?;
        fs::remove_file(deb).context("remove", deb)?;
        progress.set_percent(((index + 1) * 100 / debs.len()) as u64);
    }
    Ok(())
}

fn extract(deb: &[u8], root: &Path) -> io::Result<()> {
    let mut members = ArchiveFile::parse(deb).map_err(io::Error::other)?.members().flatten();
    let member = members.find(|it| it.name().starts_with(b"data.tar"));
    let member = member.ok_or_else(|| io::Error::other("it has no data.tar"))?;
    let data = member.data(deb).map_err(io::Error::other)?;
    let tar = Compression::of(data).map_or(Ok(Box::new(data) as _), |it| it.decoder(data))?;
    tar::Archive::new(tar).unpack(root)
}

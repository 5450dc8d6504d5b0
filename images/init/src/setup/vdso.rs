//! Saves the guest's vDSO in perf's build-id cache, so that the host can decode the guest's traces.
//!
//! perf does that itself unless it records build-ids in its mappings, as newer versions do by
//! default.

use std::ffi::OsStr;
use std::fs::{self};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use protocol::Job;

/// The start of an ELF note with a build-id of 20 bytes.
const BUILD_ID_NOTE: &[u8] = b"\x04\0\0\0\x14\0\0\0\x03\0\0\0GNU\0";
const BUILD_ID_SIZE: usize = 20;

/// Does nothing if there is no cache, or it has this vDSO.
pub fn save(job: &Job) -> Option<()> {
    let home = &job.environment.iter().find(|it| it.0 == b"HOME")?.1;
    let cache = Some(Path::new(OsStr::from_bytes(home)).join(".debug")).filter(|it| it.is_dir())?;
    let vdso = protocol::own_vdso()?;
    let note = vdso
        .windows(BUILD_ID_NOTE.len() + BUILD_ID_SIZE)
        .find_map(|it| it.strip_prefix(BUILD_ID_NOTE))?;
    let id: String = note.iter().map(|byte| format!("{byte:02x}")).collect();
    let path = cache.join("[vdso]").join(id).join("vdso");
    if !path.exists() {
        // Another guest may be saving it too.
        let partial = path.with_extension(job.time_ns.to_string());
        fs::create_dir_all(path.parent()?).and_then(|()| fs::write(&partial, &vdso)).ok()?;
        fs::rename(partial, path).ok()?;
    }
    Some(())
}

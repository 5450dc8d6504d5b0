//! The paths that ptvmm still needs inside its sandbox.

use std::path::PathBuf;

use super::devices::Backends;
use crate::api::TraceDirs;
use crate::config::VmConfig;
use crate::error::Error;
use crate::sandbox::AllowedPaths;
use crate::trace::TraceRequest;

pub fn allowed_paths(config: &VmConfig, backends: &Backends) -> Result<AllowedPaths, Error> {
    // A recording needs its parent, for `.new` and `.old`, and its own path, which may be a
    // symlink.
    let files = config.traces.iter().filter_map(TraceRequest::file);
    let mut outputs: Vec<_> =
        files.flat_map(|file| [file.parent().map(PathBuf::from), Some(file)]).flatten().collect();
    outputs.extend(TraceDirs::new(&config.service)?.directories);
    let socket = config.service.api_socket.as_ref().and_then(|path| std::path::absolute(path).ok());
    let shares = backends.shares.iter().map(|share| (share.path.clone(), share.writable)).collect();
    Ok(AllowedPaths { shares, outputs, socket })
}

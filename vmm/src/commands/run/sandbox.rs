//! The files that ptvmm still needs once it is confined.

use std::path::PathBuf;

use super::devices::Backends;
use crate::api::TraceDirs;
use crate::config::VmConfig;
use crate::error::Error;
use crate::sandbox::Reach;
use crate::trace::TraceRequest;

pub fn allowed_paths(config: &VmConfig, backends: &Backends) -> Result<Reach, Error> {
    // A recording needs directories beside its own, which may also be a link to one.
    let files = config.traces.iter().filter_map(TraceRequest::file);
    let mut outputs: Vec<_> =
        files.flat_map(|file| [file.parent().map(PathBuf::from), Some(file)]).flatten().collect();
    outputs.extend(TraceDirs::new(&config.service)?.directories);
    let socket = config.service.api_socket.as_ref().and_then(|path| std::path::absolute(path).ok());
    let shares = backends.shares.iter().map(|share| (share.path.clone(), share.writable)).collect();
    Ok(Reach { shares, outputs, socket })
}

//! The files that ptvmm still needs once it is confined.

use std::path::PathBuf;

use super::equipment::Equipment;
use crate::api::TraceDirs;
use crate::cli::RunOptions;
use crate::error::Error;
use crate::machine::Order;
use crate::sandbox::Reach;

pub fn reach(
    options: &RunOptions,
    orders: &[Order],
    equipment: &Equipment,
) -> Result<Reach, Error> {
    // A recording needs directories beside its own, which may also be a link to one.
    let files = orders.iter().filter_map(Order::file);
    let mut outputs: Vec<_> =
        files.flat_map(|file| [file.parent().map(PathBuf::from), Some(file)]).flatten().collect();
    outputs.extend(TraceDirs::new(&options.service)?.directories);
    let socket =
        options.service.api_socket.as_ref().and_then(|path| std::path::absolute(path).ok());
    let shares =
        equipment.shares.iter().map(|share| (share.path.clone(), share.writable)).collect();
    Ok(Reach { shares, outputs, socket })
}

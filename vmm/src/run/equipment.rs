//! Gives a machine its disks, shares and network.

use images::Cache;
use virtio::{Access, Block, FileSystem, Network};

use crate::cli::EquipmentOptions;
use crate::devices::passt::{self, Passt};
use crate::error::Error;
use crate::machine::Machine;
use crate::session::{Session, Share};

/// What must last as long as the run.
pub struct Equipment {
    pub shares: Vec<Share>,
    _passt: Option<Passt>,
}

fn access(is_writable: bool) -> Access {
    if is_writable { Access::ReadWrite } else { Access::ReadOnly }
}

impl Equipment {
    pub fn install(
        options: &EquipmentOptions,
        mut session: Option<&mut Session>,
        machine: &mut Machine,
        cache: &Cache,
    ) -> Result<Self, Error> {
        for (index, disk) in options.disk.iter().enumerate() {
            let serial = disk.name.clone().unwrap_or_else(|| format!("disk{index}"));
            machine.pci().add_disk(Block::open(
                &disk.path,
                access(!disk.is_read_only),
                &serial,
            )?)?;
        }

        let mut shares = session.as_ref().map_or(Vec::new(), |it| it.mounts.shares().to_vec());
        for (index, volume) in options.share.iter().enumerate() {
            let tag = volume.name.clone().unwrap_or_else(|| format!("share{index}"));
            if shares.iter().any(|share| share.tag == tag) {
                return Err(Error::Usage("that tag is taken; give each share one of its own"));
            }
            let path = volume.path.canonicalize().map_err(Error::file("share", &volume.path))?;
            let share = Share { tag, path, writable: !volume.is_read_only };
            session.iter_mut().for_each(|session| session.mounts.add(&share));
            shares.push(share);
        }
        for share in &shares {
            machine.pci().add_file_system(FileSystem::new(
                &share.tag,
                &share.path,
                access(share.writable),
            )?)?;
            machine.shares.push(share.path.clone());
        }

        let mut _passt = None;
        if let Some(net) = &options.net {
            let mac = net.mac.unwrap_or_else(|| mac_for(net.tap.as_deref()));
            machine.pci().add_network(match &net.tap {
                Some(_) if !options.publish.is_empty() => {
                    return Err(Error::Usage("--publish needs --net user"));
                }
                Some(name) => Network::on_tap(name, mac)?,
                None => {
                    session.iter_mut().for_each(|session| session.join_user_network());
                    let (passt, socket) = Passt::start(&options.publish, cache)?;
                    _passt = Some(passt);
                    Network::on_stream(socket, mac)?.with_filter(passt::filter(net.link_local))
                }
            })?;
        }
        // A command's kernel has RDRAND, and is in a hurry.
        if session.is_none() {
            machine.pci().add_entropy()?;
        }
        Ok(Self { shares, _passt })
    }

    /// Call this once the guest has ended. An error fails the run.
    pub fn finish(self) -> Result<(), Error> {
        Ok(())
    }
}

/// A locally administered address that is the same in each run, and differs between taps and hosts.
fn mac_for(tap: Option<&str>) -> [u8; 6] {
    // Guests remember it, so the hash is one that no release of Rust can change: FNV-1a.
    let host = rustix::system::uname();
    let names =
        tap.into_iter().flat_map(|name| [host.nodename().to_bytes(), b"/", name.as_bytes()]);
    let hash = names.flatten().fold(0xCBF2_9CE4_8422_2325u64, |hash, &byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01B3)
    });
    let [a, b, c, d, e, ..] = hash.to_le_bytes();
    [2, a, b, c, d, e]
}

//! `--disk`, `--share`, `--net` and `--publish`.

use clap::Args;
use clap::builder::{OsStringValueParser, TypedValueParser};

use crate::config::DeviceConfig;
use crate::config::devices::{Net, Volume, net, port_forward, volume};
use crate::devices::passt::PortForward;
use crate::error::Error;

#[derive(Debug, Args)]
pub struct DeviceOptions {
    /// Add a raw disk, and boot from the first; the guest sees no host file. May be repeated
    #[arg(long, value_name = "path=FILE[,readonly=on][,serial=TEXT]", conflicts_with_all = ["command", "perf"])]
    #[arg(value_parser = OsStringValueParser::new().try_map(|it| volume(&it, "serial")))]
    disk: Vec<Volume>,

    /// Share a directory, with the tag share0, share1 and so on; may be repeated
    #[arg(long, value_name = "path=DIR[,readonly=on][,tag=TAG]")]
    #[arg(value_parser = OsStringValueParser::new().try_map(|it| volume(&it, "tag")))]
    share: Vec<Volume>,

    /// Add a network card: behind the host's own address, or on a tap
    ///
    /// user reaches link-local addresses, where clouds keep credentials, only with link-local=on
    #[arg(long, value_name = "user|tap=NAME[,mac=ADDRESS][,link-local=on]", value_parser = net)]
    net: Option<Net>,

    /// With --net user, pass a port of the host's on to the guest; may be repeated
    ///
    /// The address is 127.0.0.1 unless one is given
    #[arg(long, value_name = "[ADDRESS:]HOST:GUEST[/udp]", value_parser = port_forward, requires = "net")]
    publish: Vec<PortForward>,
}

impl DeviceOptions {
    pub fn into_config(self) -> Result<DeviceConfig, Error> {
        if self.net.as_ref().is_some_and(|net| net.tap.is_some()) && !self.publish.is_empty() {
            return Err(Error::Usage("--publish needs --net user"));
        }
        Ok(DeviceConfig {
            disks: self.disk,
            shares: self.share,
            net: self.net,
            port_forwards: self.publish,
        })
    }
}

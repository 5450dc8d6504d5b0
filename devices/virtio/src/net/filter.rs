//! Which frames may go to a back end that opens sockets on the host for them.

use std::net::Ipv4Addr;

use zerocopy::network_endian::U16;
use zerocopy::{FromBytes, Immutable, KnownLayout};

const ETHERTYPE_IPV4: u16 = 0x0800;
const ETHERTYPE_ARP: u16 = 0x0806;
const PROTOCOL_TCP: u8 = 6;
const PROTOCOL_UDP: u8 = 17;
const DNS_PORT: u16 = 53;
/// Version 4, and a header of five words.
const WITHOUT_OPTIONS: u8 = 0x45;
const MORE_FRAGMENTS_AND_OFFSET: u16 = 0x3FFF;

/// The clouds whose services for an instance are not link-local: Alibaba's, and Azure's WireServer.
const OTHER_METADATA_SERVICES: [Ipv4Addr; 2] =
    [Ipv4Addr::new(100, 100, 100, 200), Ipv4Addr::new(168, 63, 129, 16)];

#[derive(FromBytes, Immutable, KnownLayout)]
#[repr(C)]
struct EthernetHeader {
    _addresses: [u8; 12],
    ethertype: U16,
}

/// RFC 791, up to the options.
#[derive(FromBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Ipv4Header {
    version_and_length: u8,
    _service_size_and_id: [u8; 5],
    fragment: U16,
    _time_to_live: u8,
    protocol: u8,
    _checksum_and_source: [u8; 6],
    destination: [u8; 4],
}

/// What a guest may reach. Only ARP and IPv4 pass, untagged, so no other protocol can carry a packet round it.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// Link-local addresses are open, and with them a cloud's credentials.
    pub link_local: bool,
    /// The host's own, which DHCP offers to the guest. DNS reaches them even if they are link-local.
    pub name_servers: Vec<Ipv4Addr>,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Pass,
    Drop,
    /// Dropped for want of [`Filter::link_local`].
    LinkLocal(Ipv4Addr),
}

impl Filter {
    /// The frame must be a copy that the guest cannot change.
    pub(super) fn judge(&self, frame: &[u8]) -> Verdict {
        let Ok((ethernet, packet)) = EthernetHeader::ref_from_prefix(frame) else {
            return Verdict::Drop;
        };
        match (ethernet.ethertype.get(), Ipv4Header::ref_from_prefix(packet)) {
            (ETHERTYPE_ARP, _) => Verdict::Pass,
            (ETHERTYPE_IPV4, Ok((header, rest))) => self.judge_packet(header, rest),
            _ => Verdict::Drop,
        }
    }

    fn judge_packet(&self, header: &Ipv4Header, rest: &[u8]) -> Verdict {
        let to = Ipv4Addr::from(header.destination);
        let is_guarded = to.is_link_local() || OTHER_METADATA_SERVICES.contains(&to);
        // A socket takes 0.0.0.0 for the host itself.
        if to.is_loopback() || to.is_unspecified() {
            Verdict::Drop
        } else if !is_guarded
            || self.link_local
            || self.name_servers.contains(&to) && is_dns(header, rest)
        {
            Verdict::Pass
        } else {
            Verdict::LinkLocal(to)
        }
    }
}

/// With options or in fragments, the back end could find another port than this does.
fn is_dns(header: &Ipv4Header, rest: &[u8]) -> bool {
    header.version_and_length == WITHOUT_OPTIONS
        && header.fragment.get() & MORE_FRAGMENTS_AND_OFFSET == 0
        && matches!(header.protocol, PROTOCOL_TCP | PROTOCOL_UDP)
        && <[U16; 2]>::read_from_prefix(rest).is_ok_and(|([_, port], _)| port.get() == DNS_PORT)
}

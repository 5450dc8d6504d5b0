//! Configures the loopback interface, and `eth0` for `--net user`.
#![allow(unsafe_code, reason = "no safe wrapper sets up an interface")]

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;

use libc::__c_anonymous_ifr_ifru as IfreqValue;
use protocol::user_network::*;
use rustix::net::{AddressFamily, SocketType, socket};

enum Setting {
    Up,
    Address(Ipv4Addr),
    Netmask(Ipv4Addr),
}

pub fn bring_up_loopback() -> io::Result<()> {
    configure("lo", Setting::Up)
}

pub fn join_user_network() -> io::Result<()> {
    configure("eth0", Setting::Address(GUEST))?;
    configure("eth0", Setting::Netmask(MASK))?;
    configure("eth0", Setting::Up)?;
    let anywhere = sockaddr(Ipv4Addr::UNSPECIFIED);
    // SAFETY: zero is valid for every field, and SIOCADDRT reads one `rtentry`.
    unsafe {
        let route = libc::rtentry {
            rt_dst: anywhere,
            rt_genmask: anywhere,
            rt_gateway: sockaddr(GATEWAY),
            rt_flags: libc::RTF_UP | libc::RTF_GATEWAY,
            ..std::mem::zeroed()
        };
        socket_ioctl(libc::SIOCADDRT, &route)
    }
}

fn sockaddr(ip: Ipv4Addr) -> libc::sockaddr {
    let mut sa_data = [0; 14];
    sa_data[2..6].copy_from_slice(&ip.octets().map(u8::cast_signed));
    libc::sockaddr { sa_family: libc::AF_INET as u16, sa_data }
}

fn configure(name: &str, setting: Setting) -> io::Result<()> {
    let (number, ifr_ifru) = match setting {
        Setting::Up => (libc::SIOCSIFFLAGS, IfreqValue { ifru_flags: libc::IFF_UP as i16 }),
        Setting::Address(ip) => (libc::SIOCSIFADDR, IfreqValue { ifru_addr: sockaddr(ip) }),
        Setting::Netmask(mask) => (libc::SIOCSIFNETMASK, IfreqValue { ifru_addr: sockaddr(mask) }),
    };
    let ifr_name =
        std::array::from_fn(|at| name.as_bytes().get(at).map_or(0, |it| it.cast_signed()));
    // SAFETY: each of those three ioctls only reads one `ifreq`.
    unsafe { socket_ioctl(number, &libc::ifreq { ifr_name, ifr_ifru }) }
}

/// # Safety
///
/// The ioctl `number` must access no memory except to read one `T`.
unsafe fn socket_ioctl<T>(number: libc::Ioctl, argument: &T) -> io::Result<()> {
    let socket = socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    // SAFETY: the caller guarantees that the ioctl only reads `argument`.
    match unsafe { libc::ioctl(socket.as_raw_fd(), number, argument) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

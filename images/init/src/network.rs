//! The guest's interfaces. Without loopback, programs cannot reach `localhost`.
#![allow(unsafe_code, reason = "no safe wrapper sets up an interface")]

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;

use libc::__c_anonymous_ifr_ifru as Setting;
use protocol::user_network::*;
use rustix::net::{AddressFamily, SocketType, socket};

const UP: Setting = Setting { ifru_flags: libc::IFF_UP as i16 };

pub fn raise_loopback() -> io::Result<()> {
    set("lo", libc::SIOCSIFFLAGS, UP)
}

pub fn join_user_network() -> io::Result<()> {
    set("eth0", libc::SIOCSIFADDR, Setting { ifru_addr: address(GUEST) })?;
    set("eth0", libc::SIOCSIFNETMASK, Setting { ifru_addr: address(MASK) })?;
    set("eth0", libc::SIOCSIFFLAGS, UP)?;
    let anywhere = address(Ipv4Addr::UNSPECIFIED);
    // SAFETY: zero is valid for every field, and SIOCADDRT reads one `rtentry`.
    unsafe {
        let route = libc::rtentry {
            rt_dst: anywhere,
            rt_genmask: anywhere,
            rt_gateway: address(GATEWAY),
            rt_flags: libc::RTF_UP | libc::RTF_GATEWAY,
            ..std::mem::zeroed()
        };
        request(libc::SIOCADDRT, &route)
    }
}

fn address(ip: Ipv4Addr) -> libc::sockaddr {
    let mut sa_data = [0; 14];
    sa_data[2..6].copy_from_slice(&ip.octets().map(u8::cast_signed));
    libc::sockaddr { sa_family: libc::AF_INET as u16, sa_data }
}

fn set(name: &str, number: libc::Ioctl, ifr_ifru: Setting) -> io::Result<()> {
    let ifr_name =
        std::array::from_fn(|at| name.as_bytes().get(at).map_or(0, |it| it.cast_signed()));
    // SAFETY: each of the SIOCSIF calls reads one `ifreq`.
    unsafe { request(number, &libc::ifreq { ifr_name, ifr_ifru }) }
}

/// # Safety
///
/// The call with this `number` must only read a `T`.
unsafe fn request<T>(number: libc::Ioctl, argument: &T) -> io::Result<()> {
    let socket = socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    // SAFETY: the caller has promised that.
    match unsafe { libc::ioctl(socket.as_raw_fd(), number, argument) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

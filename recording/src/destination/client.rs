//! Writes a recording to a path that only an API client has access to.
//!
//! The client creates each file and passes its descriptor, so a sandboxed ptvmm gains access to
//! that recording and nothing else. Each request and each reply is one Borsh datagram.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use borsh::{BorshDeserialize, BorshSerialize};
use parking_lot::Mutex;
use rustix::io::retry_on_intr;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use util::error::with_causes;

use super::{Destination, LocalDestination, Outcome};
use crate::Error;

const MAX_MESSAGE: usize = 16 << 10;

/// The client is disconnected if one request takes longer.
const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(BorshSerialize, BorshDeserialize)]
enum Request {
    Begin,
    Open(Vec<u8>),
    End(Outcome),
}

/// The path for `Begin`, or why the request failed.
type Reply = Result<Vec<u8>, String>;

/// The end of a `SOCK_SEQPACKET` pair at whose other end [`serve_destination`] runs.
#[derive(Debug)]
pub struct ClientDestination(Mutex<Option<OwnedFd>>);

impl ClientDestination {
    /// Wraps the socket, and sets its timeout.
    pub fn new(socket: OwnedFd) -> io::Result<Self> {
        set_socket_timeout(&socket, Timeout::Recv, Some(TIMEOUT))?;
        Ok(Self(Some(socket).into()))
    }

    fn call(&self, request: &Request) -> io::Result<(Vec<u8>, Option<OwnedFd>)> {
        let mut socket = self.0.lock();
        let exchange = |socket: &OwnedFd| {
            rustix::net::send(socket, &borsh::to_vec(request)?, SendFlags::NOSIGNAL)?;
            receive::<Reply>(socket)
        };
        match socket.as_ref().map(exchange) {
            Some(Ok((reply, file))) => Ok((reply.map_err(io::Error::other)?, file)),
            _ => {
                // Close the socket, or a late reply would be matched to the next request.
                *socket = None;
                Err(io::Error::other("the process that `ptvmm ctl` left to make its files is gone"))
            }
        }
    }
}

impl Destination for ClientDestination {
    fn begin(&self) -> Result<PathBuf, Error> {
        Ok(OsString::from_vec(self.call(&Request::Begin).map_err(Error::Client)?.0).into())
    }

    fn open(&self, name: &Path) -> io::Result<File> {
        let (_, file) = self.call(&Request::Open(name.as_os_str().as_bytes().into()))?;
        Ok(file.ok_or(ErrorKind::InvalidData)?.into())
    }

    fn end(&self, outcome: Outcome) -> Result<(), Error> {
        self.call(&Request::End(outcome)).map(drop).map_err(Error::Client)
    }
}

/// Serves the [`ClientDestination`] at the other end of `socket` until that closes, and writes its
/// recordings to `path`.
pub fn serve_destination(socket: impl AsFd, path: &Path) {
    let destination = LocalDestination::new(path);
    while let Ok((request, _)) = receive(&socket) {
        let result = match request {
            Request::Begin => destination.begin().map(|path| (path.into_os_string(), None)),
            Request::Open(name) => {
                let file = destination.open(OsStr::from_bytes(&name).as_ref());
                file.map(|file| (OsString::new(), Some(file))).map_err(Error::Client)
            }
            Request::End(outcome) => destination.end(outcome).map(|()| (OsString::new(), None)),
        };
        let (reply, file) = match result {
            Ok((path, file)) => (Ok(path.into_vec()), file),
            Err(error) => (Err(with_causes(&error)), None),
        };
        if send(&socket, &reply, file).is_err() {
            return;
        }
    }
}

fn send(socket: impl AsFd, reply: &Reply, file: Option<File>) -> io::Result<usize> {
    send_with_descriptor(socket, &borsh::to_vec(reply)?, file.as_ref().map(File::as_fd))
}

fn receive<T: BorshDeserialize>(socket: impl AsFd) -> io::Result<(T, Option<OwnedFd>)> {
    let mut bytes = [0; MAX_MESSAGE];
    let (len, descriptor) = receive_with_descriptor(socket, &mut bytes)?;
    Ok((borsh::from_slice(&bytes[..len])?, descriptor))
}

/// Reads from a socket, and takes the descriptor that came with the bytes, if any.
pub fn receive_with_descriptor(
    socket: impl AsFd,
    bytes: &mut [u8],
) -> io::Result<(usize, Option<OwnedFd>)> {
    let mut buffer = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut control, mut bytes) =
        (RecvAncillaryBuffer::new(&mut buffer), [IoSliceMut::new(bytes)]);
    let flags = RecvFlags::CMSG_CLOEXEC;
    let received =
        retry_on_intr(|| rustix::net::recvmsg(&socket, &mut bytes, &mut control, flags))?;
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    Ok((received.bytes, descriptor))
}

/// Writes to a socket, and passes `descriptor` with the bytes.
pub fn send_with_descriptor(
    socket: impl AsFd,
    bytes: &[u8],
    descriptor: Option<BorrowedFd<'_>>,
) -> io::Result<usize> {
    let mut buffer = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut buffer);
    if descriptor.is_some() {
        control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
    }
    Ok(rustix::net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL)?)
}

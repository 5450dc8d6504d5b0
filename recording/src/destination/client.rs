//! A recording at a path that only a client may write.
//!
//! The client makes each file and passes its descriptor, so a confined ptvmm gains that recording and nothing
//! else. Each request and each answer is one datagram, in Borsh.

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

use super::{Destination, Ending, LocalDestination};
use crate::Error;

const MAX_MESSAGE: usize = 16 << 10;

/// A client that takes longer over one request is given up.
const TIME_LIMIT: Duration = Duration::from_secs(60);

#[derive(BorshSerialize, BorshDeserialize)]
enum Request {
    Begin,
    Open(Vec<u8>),
    End(Ending),
}

/// The path for `Begin`, or why the request failed.
type Answer = Result<Vec<u8>, String>;

/// The end of a `SOCK_SEQPACKET` pair at whose other end [`serve_destination`] runs.
#[derive(Debug)]
pub struct ClientDestination(Mutex<Option<OwnedFd>>);

impl ClientDestination {
    /// Takes that socket.
    pub fn new(socket: OwnedFd) -> io::Result<Self> {
        set_socket_timeout(&socket, Timeout::Recv, Some(TIME_LIMIT))?;
        Ok(Self(Some(socket).into()))
    }

    fn ask(&self, request: &Request) -> io::Result<(Vec<u8>, Option<OwnedFd>)> {
        let mut socket = self.0.lock();
        let exchange = |socket: &OwnedFd| {
            rustix::net::send(socket, &borsh::to_vec(request)?, SendFlags::NOSIGNAL)?;
            receive::<Answer>(socket)
        };
        match socket.as_ref().map(exchange) {
            Some(Ok((answer, file))) => Ok((answer.map_err(io::Error::other)?, file)),
            _ => {
                // A late answer would be taken for that to the next request.
                *socket = None;
                Err(io::Error::other("the process that `ptvmm ctl` left to make its files is gone"))
            }
        }
    }
}

impl Destination for ClientDestination {
    fn begin(&self) -> Result<PathBuf, Error> {
        Ok(OsString::from_vec(self.ask(&Request::Begin).map_err(Error::Client)?.0).into())
    }

    fn open(&self, name: &Path) -> io::Result<File> {
        let (_, file) = self.ask(&Request::Open(name.as_os_str().as_bytes().into()))?;
        Ok(file.ok_or(ErrorKind::InvalidData)?.into())
    }

    fn end(&self, ending: Ending) -> Result<(), Error> {
        self.ask(&Request::End(ending)).map(drop).map_err(Error::Client)
    }
}

/// Makes the recordings at `path` for the [`ClientDestination`] at the other end of `socket`, until that is closed.
pub fn serve_destination(socket: impl AsFd, path: &Path) {
    let destination = LocalDestination::new(path);
    while let Ok((request, _)) = receive(&socket) {
        let done = match request {
            Request::Begin => destination.begin().map(|path| (path.into_os_string(), None)),
            Request::Open(name) => {
                let file = destination.open(OsStr::from_bytes(&name).as_ref());
                file.map(|file| (OsString::new(), Some(file))).map_err(Error::Client)
            }
            Request::End(ending) => destination.end(ending).map(|()| (OsString::new(), None)),
        };
        let (answer, file) = match done {
            Ok((path, file)) => (Ok(path.into_vec()), file),
            Err(error) => (Err(error.with_causes()), None),
        };
        if send(&socket, &answer, file).is_err() {
            return;
        }
    }
}

fn send(socket: impl AsFd, answer: &Answer, file: Option<File>) -> io::Result<usize> {
    send_with_descriptor(socket, &borsh::to_vec(answer)?, file.as_ref().map(File::as_fd))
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
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut control, mut bytes) = (RecvAncillaryBuffer::new(&mut space), [IoSliceMut::new(bytes)]);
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
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if descriptor.is_some() {
        control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
    }
    Ok(rustix::net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL)?)
}

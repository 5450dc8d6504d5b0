//! A FUSE file system of three names: a write-only file for each stream, and the link that
//! `/dev/stdout` leads to.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;

use fuse::opcode::*;
use fuse::*;
use libc::{S_IFDIR, S_IFLNK, S_IFREG};
use protocol::Stream;
use rustix::io::Errno;
use rustix::mount::{MountFlags, mount};
use rustix::process::{Pid, Signal, kill_process};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::socket::Socket;
use crate::port::Port;

const MOUNT_POINT: &str = "/dev/ptvmm";
pub const STDERR: &str = "/dev/ptvmm/stderr";

const STDOUT_NODE: u64 = 2;
const STDERR_NODE: u64 = 3;
const LINK_NODE: u64 = 4;

/// The most that Linux passes in one request by default.
const MAX_WRITE: u32 = 128 * 1024;
/// How long Linux may keep a name or attributes, in seconds.
const FOR_EVER: u64 = u32::MAX as u64;
/// A file with neither a cache nor a position.
const STREAM: OpenFlags =
    OpenFlags::new().with_direct_io(true).with_nonseekable(true).with_stream(true);

pub struct Server {
    device: File,
    port: &'static Port,
    socket: &'static Socket,
}

impl Server {
    pub fn mount(port: &'static Port, socket: &'static Socket) -> io::Result<Self> {
        let device = File::options().read(true).write(true).open("/dev/fuse")?;
        let fd = device.as_raw_fd();
        let options = format!("fd={fd},rootmode={S_IFDIR:o},user_id=0,group_id=0,allow_other");
        fs::create_dir(MOUNT_POINT)?;
        mount("ptvmm", MOUNT_POINT, "fuse", MountFlags::empty(), &*CString::new(options)?)?;
        symlink("ptvmm/fd1", "/dev/stdout")?;
        Ok(Self { device, port, socket })
    }

    pub fn serve(&self) -> io::Result<()> {
        let mut buffer = vec![0; MAX_WRITE as usize + 4096];
        loop {
            let length = match (&self.device).read(&mut buffer) {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                length => length?,
            };
            let (request, body) = InHeader::read_from_prefix(&buffer[..length])
                .map_err(|_| ErrorKind::UnexpectedEof)?;
            if matches!(request.opcode, FORGET | BATCH_FORGET | INTERRUPT) {
                continue;
            }
            let (error, reply) = match self.answer(&request, body) {
                Ok(reply) => (0, reply),
                Err(error) => (-error.raw_os_error(), Vec::new()),
            };
            let len = (size_of::<OutHeader>() + reply.len()) as u32;
            let header = encode(OutHeader { len, error, unique: request.unique });
            // This fails if nobody waits for the reply any more.
            _ = (&self.device).write_all(&[header, reply].concat());
        }
    }

    fn answer(&self, request: &InHeader, body: &[u8]) -> Result<Vec<u8>, Errno> {
        let (node, pid) = (request.node, request.thread.cast_signed());
        Ok(match request.opcode {
            INIT => encode(InitOut {
                major: MAJOR,
                minor: MINOR,
                max_write: MAX_WRITE,
                ..<_>::default()
            }),
            LOOKUP => encode(entry(find(body)?)),
            GETATTR | SETATTR => encode(AttrOut {
                valid_seconds: FOR_EVER,
                attr: attributes(node),
                ..<_>::default()
            }),
            READLINK if self.socket.is_stdout_of(pid) => b"stdout".into(),
            READLINK => b"/proc/self/fd/1".into(),
            OPEN | OPENDIR => encode(OpenOut { flags: STREAM.into(), ..<_>::default() }),
            WRITE => encode(self.write(node, pid, &body[size_of::<Transfer>()..])?),
            READDIR => Vec::new(),
            STATFS => encode(StatfsOut::default()),
            IOCTL => return Err(Errno::NOTTY),
            _ => return Err(Errno::NOSYS),
        })
    }

    /// Fails as a pipe does once the host's reader has gone.
    fn write(&self, node: u64, writer: i32, bytes: &[u8]) -> Result<WriteOut, Errno> {
        self.socket.flush();
        let stream = if node == STDOUT_NODE { Stream::Stdout } else { Stream::Stderr };
        if self.port.send_output(stream, bytes) {
            return Ok(WriteOut { size: bytes.len() as u32, unused: 0 });
        }
        _ = Pid::from_raw(writer).map(|writer| kill_process(writer, Signal::PIPE));
        Err(Errno::PIPE)
    }
}

fn find(name: &[u8]) -> Result<u64, Errno> {
    match name {
        b"stdout\0" => Ok(STDOUT_NODE),
        b"stderr\0" => Ok(STDERR_NODE),
        b"fd1\0" => Ok(LINK_NODE),
        _ => Err(Errno::NOENT),
    }
}

fn entry(node: u64) -> EntryOut {
    EntryOut {
        node,
        name_valid_seconds: FOR_EVER,
        attr_valid_seconds: FOR_EVER,
        attr: attributes(node),
        ..<_>::default()
    }
}

fn attributes(node: u64) -> Attr {
    let mode = match node {
        STDOUT_NODE | STDERR_NODE => S_IFREG | 0o222,
        LINK_NODE => S_IFLNK | 0o777,
        _ => S_IFDIR | 0o555,
    };
    Attr { ino: node, mode, links: 1, ..<_>::default() }
}

fn encode(reply: impl IntoBytes + Immutable) -> Vec<u8> {
    reply.as_bytes().into()
}

//! A FUSE file system of three names: a write-only file for each stream, and the link that
//! `/dev/stdout` leads to.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;

use borsh::{BorshDeserialize, BorshSerialize};
use libc::{S_IFDIR, S_IFLNK, S_IFREG};
use protocol::Stream;
use rustix::io::Errno;
use rustix::mount::{MountFlags, mount};
use rustix::process::{Pid, Signal, kill_process};

use super::fuse::{self, AttrOut, EntryOut, InHeader, InitOut, OpenOut, OutHeader, WriteOut};
use super::socket::Socket;
use crate::port::Port;

const MOUNT_POINT: &str = "/dev/ptvmm";
pub const STDERR: &str = "/dev/ptvmm/stderr";

const STDOUT_NODE: u64 = 2;
const STDERR_NODE: u64 = 3;
const LINK_NODE: u64 = 4;

/// The most that Linux passes in one request by default.
const MAX_WRITE: u32 = 128 * 1024;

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
            let mut body = &buffer[..length];
            let request = InHeader::deserialize(&mut body)?;
            if matches!(request.opcode, fuse::FORGET | fuse::BATCH_FORGET | fuse::INTERRUPT) {
                continue;
            }
            let (error, reply) = match self.answer(&request, body) {
                Ok(reply) => (0, reply),
                Err(error) => (-error.raw_os_error(), Vec::new()),
            };
            let header = encode(OutHeader::new(request.unique, error, reply.len()));
            // This fails if nobody waits for the reply any more.
            _ = (&self.device).write_all(&[header, reply].concat());
        }
    }

    fn answer(&self, request: &InHeader, body: &[u8]) -> Result<Vec<u8>, Errno> {
        let InHeader { node, pid, .. } = *request;
        Ok(match request.opcode {
            fuse::INIT => encode(InitOut::new(MAX_WRITE)),
            fuse::LOOKUP => find(body).map(|node| encode(EntryOut::new(node, mode_of(node))))?,
            fuse::GETATTR | fuse::SETATTR => encode(AttrOut::new(node, mode_of(node))),
            fuse::READLINK if self.socket.is_stdout_of(pid) => b"stdout".into(),
            fuse::READLINK => b"/proc/self/fd/1".into(),
            fuse::OPEN | fuse::OPENDIR => encode(OpenOut::STREAM),
            fuse::WRITE => encode(self.write(node, pid, &body[fuse::WRITE_IN_SIZE..])?),
            fuse::READDIR => Vec::new(),
            fuse::STATFS => vec![0; fuse::STATFS_OUT_SIZE],
            fuse::IOCTL => return Err(Errno::NOTTY),
            _ => return Err(Errno::NOSYS),
        })
    }

    /// Fails as a pipe does once the host's reader has gone.
    fn write(&self, node: u64, writer: i32, bytes: &[u8]) -> Result<WriteOut, Errno> {
        self.socket.flush();
        let stream = if node == STDOUT_NODE { Stream::Stdout } else { Stream::Stderr };
        if self.port.send_output(stream, bytes) {
            return Ok(WriteOut::new(bytes.len() as u32));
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

fn mode_of(node: u64) -> u32 {
    match node {
        STDOUT_NODE | STDERR_NODE => S_IFREG | 0o222,
        LINK_NODE => S_IFLNK | 0o777,
        _ => S_IFDIR | 0o555,
    }
}

fn encode(reply: impl BorshSerialize) -> Vec<u8> {
    borsh::to_vec(&reply).expect("a vector takes any value")
}

//! Whatever a driver can do to a virtio device: registers, descriptors and requests.

#[allow(dead_code, reason = "the devices' own tests use the rest")]
#[path = "../../../devices/virtio/src/tests/driver.rs"]
mod driver;

use std::fs;
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::Path;

use arbitrary::{Arbitrary, Unstructured};
use fuse::InHeader;
use virtio::{Access, Block, Console, FileSystem, Network};
use zerocopy::IntoBytes;

use self::driver::{Descriptor, Driver, WINDOW};
use crate::scratch;

const MAX_ACTIONS: usize = 64;
const OUTSIDE: &[u8] = b"what lies beside the share";

#[derive(Arbitrary)]
enum Device {
    FileSystem,
    Disk,
    Network,
    Console,
    Entropy,
}

#[derive(Arbitrary)]
enum Action<'a> {
    Config { register: u8, size: u8, value: u32 },
    Register { offset: u16, size: u8, value: u64 },
    Chain { queue: u8, head: u8, address: u64, shift: u8, len: u32, flags: u8, next: u8 },
    Request { queue: u8, room: u16, bytes: &'a [u8] },
    Fuse { opcode: u8, node: u8, room: u16, arguments: &'a [u8] },
    FromHost(&'a [u8]),
}

fn start(device: Device, directory: &Path, socket: UnixStream) -> Driver {
    let (share, disk) = (directory.join("share"), directory.join("disk"));
    let mut driver = Driver::new(|bus| match device {
        Device::FileSystem => {
            fs::create_dir_all(share.join("d"))
                .and_then(|()| fs::write(share.join("f"), "a file"))
                .unwrap();
            std::os::unix::fs::symlink("../outside", share.join("l")).unwrap();
            bus.add_file_system(FileSystem::new("share", &share, Access::ReadWrite)?)
        }
        Device::Disk => {
            fs::write(&disk, [0; 8192]).unwrap();
            bus.add_disk(Block::open(&disk, Access::ReadWrite, "serial")?)
        }
        Device::Network => bus.add_network(Network::on_stream(socket, [2; 6])?),
        Device::Console => {
            let mut console = Console::new();
            console.add_port("port", socket).and_then(|()| bus.add_console(console))
        }
        Device::Entropy => bus.add_entropy(),
    });
    driver.start();
    driver
}

pub fn run(bytes: &[u8]) -> bool {
    let (mut input, directory, (mut ours, theirs)) =
        (Unstructured::new(bytes), scratch(), UnixStream::pair().unwrap());
    let (Ok(device), outside) = (input.arbitrary(), directory.path().join("outside")) else {
        return false;
    };
    fs::write(&outside, OUTSIDE).and_then(|()| ours.set_nonblocking(true)).unwrap();
    let mut driver = start(device, directory.path(), theirs);
    // Abuse may move the registers, so the doorbells are looked up once.
    let (queues, doorbells) = (driver.rings.len(), driver.structure(2));
    for _ in 0..MAX_ACTIONS {
        let Some(action) = (!input.is_empty()).then(|| input.arbitrary().ok()).flatten() else {
            break;
        };
        match action {
            Action::Config { register, size, value } => {
                driver.set_config(register.into(), 1 << (size % 3), value);
                driver.config(register.into(), 1 << (size % 3));
            }
            Action::Register { offset, size, value } => {
                driver.store(WINDOW.start + u64::from(offset), 1 << (size % 4), value);
                driver.load(WINDOW.start + u64::from(offset), 1 << (size % 4));
            }
            Action::Chain { queue, head, address, shift, len, flags, next } => {
                let (queue, address, len) =
                    (usize::from(queue) % queues, address >> (shift % 64), len >> (shift % 32));
                let descriptor =
                    Descriptor { address, len, flags: flags.into(), next: next.into() };
                driver
                    .poke(driver.rings[queue].table + 16 * u64::from(head), descriptor.as_bytes());
                driver.offer_head(queue, head.into());
            }
            Action::Request { queue, room, bytes } => {
                driver.offer(
                    usize::from(queue) % queues,
                    bytes,
                    usize::from(room) + usize::from(bytes.is_empty()),
                );
            }
            Action::Fuse { opcode, node, room, arguments } => {
                let header = InHeader {
                    len: (size_of::<InHeader>() + arguments.len()) as u32,
                    opcode: (opcode % 64).into(),
                    unique: 1,
                    node: (node % 8).into(),
                    ..<_>::default()
                };
                driver.offer(queues - 1, &[header.as_bytes(), arguments].concat(), room.into());
            }
            Action::FromHost(bytes) => _ = ours.write(bytes),
        }
        (0..queues as u64).for_each(|queue| driver.store(doorbells + 4 * queue, 2, queue));
        driver.settle();
    }
    assert_eq!(fs::read(outside).unwrap(), OUTSIDE);
    !driver.interrupts().is_empty()
}

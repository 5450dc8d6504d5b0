//! The "newc" archives that Linux unpacks (`Documentation/driver-api/early-userspace/buffer-format.rst`).
//! They need no trailer, so appending one to another gives a third.

const DIRECTORY: usize = 0o040000;
const FILE: usize = 0o100000;
const CHARACTER_DEVICE: usize = 0o020000;

#[derive(Default)]
pub(crate) struct Archive(Vec<u8>);

impl Archive {
    pub fn directory(&mut self, name: &str) {
        self.add(name, DIRECTORY | 0o755, (0, 0), &[]);
    }

    pub fn file(&mut self, name: &str, permissions: usize, contents: &[u8]) {
        self.add(name, FILE | permissions, (0, 0), contents);
    }

    pub fn character_device(&mut self, name: &str, major: usize, minor: usize) {
        self.add(name, CHARACTER_DEVICE | 0o600, (major, minor), &[]);
    }

    pub fn into_bytes(self) -> Vec<u8> {
        self.0
    }

    fn add(&mut self, name: &str, mode: usize, (major, minor): (usize, usize), contents: &[u8]) {
        let name = [name.trim_start_matches('/').as_bytes(), b"\0"].concat();
        let (inode, uid, gid, links, time, checksum) = (0, 0, 0, 1, 0, 0);
        let size = contents.len();
        self.0.extend(b"070701");
        for field in
            [inode, mode, uid, gid, links, time, size, 0, 0, major, minor, name.len(), checksum]
        {
            self.0.extend(format!("{field:08x}").bytes());
        }
        for part in [&name, contents] {
            self.0.extend(part);
            self.0.resize(self.0.len().next_multiple_of(4), 0);
        }
    }
}

//! The files behind a guest's pages, from its page cache.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use x86::PAGE_SIZE;

use crate::{Linux, Memory};

const PAGE: usize = PAGE_SIZE as usize;

const MAX_PATH_DEPTH: usize = 64;

/// How many of a file's mappings are searched for that of one task.
const MAX_MAPPINGS: usize = 256;

/// An XArray's node has so many slots, and a pointer to one ends in these bits.
const XA_SLOTS: u64 = 64;
const XA_INTERNAL: u64 = 0b10;
const MAX_XA_DEPTH: usize = 12;

/// The low bits of a folio's mapping, and what they are if that is an `anon_vma`.
const MAPPING_FLAGS: u64 = 0b11;
const MAPPING_ANON: u64 = 0b01;

const TMPFS_MAGIC: u64 = 0x0102_1994;
const RAMFS_MAGIC: u64 = 0x8584_58F6;

/// One version of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Inode {
    address: u64,
    /// Its `address_space`.
    mapping: u64,
    number: u64,
    /// In bytes.
    pub size: u64,
    modified: (u64, u32),
}

impl Linux {
    /// The array of `struct page`, and the size of each.
    fn vmemmap(&self) -> Option<(u64, u64)> {
        let base =
            self.symbol("vmemmap_base").map_or(Some(0xFFFF_EA00_0000_0000), |it| self.word(it));
        base.zip(self.page_size.filter(|&size| size != 0))
    }

    /// The file that the `physical` page at `address` caches, and its offset there. A process's own copy of such a page
    /// counts too, if it differs only by breakpoints: `bytes` then lose those. An INT3 decodes over any bytes.
    pub fn file_behind(
        &self,
        address: u64,
        physical: u64,
        bytes: &mut [u8],
    ) -> Option<(Inode, u64)> {
        const INT3: u8 = 0xCC;
        let (pages, size) = self.vmemmap()?;
        let page = pages.wrapping_add((physical / PAGE_SIZE).wrapping_mul(size));
        let head = self.pointer(page, "page", "compound_head")?;
        // A tail page has the address of its head, or a mask for its own, with the low bit set.
        let folio = match head {
            _ if head & 1 == 0 => page,
            mask if mask > page => page & mask,
            pointer => pointer - 1,
        };
        let mapping = self.pointer(folio, "folio", "mapping").filter(|&it| it != 0)?;
        let (inode, index) = match mapping & MAPPING_FLAGS {
            0 => {
                let first = self.pointer(folio, "folio", "index")?;
                (self.inode(mapping)?, first.wrapping_add(page.wrapping_sub(folio) / size))
            }
            MAPPING_ANON => {
                let (inode, index) = self.original_of(mapping - MAPPING_ANON, address)?;
                let original = self.cached_page(&inode, index)?;
                bytes
                    .iter()
                    .zip(original)
                    .all(|(&own, it)| own == it || own == INT3)
                    .then_some(())?;
                bytes.copy_from_slice(&original);
                (inode, index)
            }
            _ => return None,
        };
        Some((inode, index.checked_mul(PAGE_SIZE)?))
    }

    /// The file, and the index there, of which an `anon_vma` has a copy at `address`. The copy's own index
    /// counts something else in newer kernels.
    fn original_of(&self, anon_vma: u64, address: u64) -> Option<(Inode, u64)> {
        let node = self.pointer(anon_vma, "anon_vma", "rb_root")?;
        let chain = node.wrapping_sub(self.member(0, "anon_vma_chain", "rb")?);
        let vma = self.pointer(chain, "anon_vma_chain", "vma")?;
        let field = |name| self.pointer(vma, "vm_area_struct", name);
        let file = field("vm_file").filter(|&it| it != 0)?;
        let first = field("vm_pgoff")?.wrapping_sub(field("vm_start")? / PAGE_SIZE);
        let inode = self.inode(self.pointer(file, "file", "f_mapping")?)?;
        Some((inode, first.wrapping_add(address / PAGE_SIZE)))
    }

    fn inode(&self, mapping: u64) -> Option<Inode> {
        let address = self.pointer(mapping, "address_space", "host")?;
        Some(Inode {
            address,
            mapping,
            number: self.pointer(address, "inode", "i_ino")?,
            size: self.pointer(address, "inode", "i_size")?,
            modified: self.modified(address).unwrap_or_default(),
        })
    }

    /// Seconds and nanoseconds, which were one `timespec64` until Linux 6.11.
    fn modified(&self, inode: u64) -> Option<(u64, u32)> {
        let seconds = self.member(inode, "inode", "i_mtime_sec")?;
        let nanoseconds = self.member(inode, "inode", "i_mtime_nsec");
        let nanoseconds = nanoseconds.unwrap_or(seconds.wrapping_add(8));
        Some((self.word(seconds)?, u32::from_le_bytes(self.bytes(nanoseconds)?)))
    }

    /// Whether a process can change the file through a mapping, as a JIT does that maps its code twice.
    pub fn is_mapped_writable(&self, inode: &Inode) -> bool {
        self.pointer(inode.mapping, "address_space", "i_mmap_writable")
            .is_some_and(|it| it as i32 > 0)
    }

    /// Whether the page cache is all there is of the file.
    pub fn is_in_memory(&self, inode: &Inode) -> bool {
        let block = self.pointer(inode.address, "inode", "i_sb");
        matches!(
            block.and_then(|it| self.pointer(it, "super_block", "s_magic")),
            Some(TMPFS_MAGIC | RAMFS_MAGIC)
        )
    }

    /// The file's page with this index, if that is cached.
    pub fn cached_page(&self, inode: &Inode, index: u64) -> Option<[u8; PAGE]> {
        let array = self.member(inode.mapping, "address_space", "i_pages")?;
        let (mut entry, mut slots) = (self.pointer(array, "xarray", "xa_head")?, None::<u64>);
        for _ in 0..MAX_XA_DEPTH {
            let slot = match entry {
                _ if entry & 3 != XA_INTERNAL => break,
                // A large folio is in the first of its slots, and the others name that.
                ..PAGE_SIZE => entry >> 2,
                _ => {
                    let node = entry - XA_INTERNAL;
                    let shift = self.pointer(node, "xa_node", "shift")? as u8;
                    let slot = index.checked_shr(shift.into())?;
                    let is_root = slots.replace(self.member(node, "xa_node", "slots")?).is_none();
                    Some(slot % XA_SLOTS).filter(|_| !is_root || slot < XA_SLOTS)?
                }
            };
            entry = self.word(slots?.wrapping_add(8 * slot))?;
        }
        if entry == 0 || entry & 3 != 0 || slots.is_none() && index > 0 {
            return None;
        }
        let (pages, size) = self.vmemmap()?;
        let within = index.checked_sub(self.pointer(entry, "folio", "index")?)?;
        let frame = (entry.wrapping_sub(pages) / size).checked_add(within)?;
        let mut bytes = [0; PAGE];
        self.ram().read(frame.checked_mul(PAGE_SIZE)?, &mut bytes).map(|()| bytes)
    }

    /// The file's path within its own file system, without the leading slash.
    pub fn path_in_file_system(&self, inode: &Inode) -> Option<PathBuf> {
        let alias = self.pointer(inode.address, "inode", "i_dentry")?;
        let mut dentry = alias.wrapping_sub(self.member(0, "dentry", "d_alias")?);
        let mut names = Vec::new();
        while let Some(parent) =
            self.pointer(dentry, "dentry", "d_parent").filter(|&it| it != dentry)
        {
            names.push(self.name_of(dentry).filter(|_| names.len() < MAX_PATH_DEPTH)?);
            dentry = parent;
        }
        // A memfd's dentry is its own parent.
        if names.is_empty() {
            names.push(self.name_of(dentry)?);
        }
        Some(names.iter().rev().collect())
    }

    /// The path by which a task has mapped the file, from the task's root and without the leading slash.
    pub fn mapped_path(&self, inode: &Inode, task: u64) -> Option<PathBuf> {
        let root = self.member(self.pointer(task, "task_struct", "fs")?, "fs_struct", "root")?;
        let file = self.pointer(self.mapping_of(inode, task)?, "vm_area_struct", "vm_file")?;
        // Since Linux 6.7, a file under an overlay has a second path: the one that was opened.
        let paths =
            [self.member(file, "file", "f_path"), self.member(file, "backing_file", "user_path")];
        let dentry = |path| self.pointer(path, "path", "dentry");
        let name = self.name_of(dentry(paths[0]?)?)?;
        let mut paths = paths.into_iter().flatten().filter_map(|it| self.path_below(root, it));
        paths.find(|path| path.ends_with(&name))
    }

    /// One of the file's VMAs: the task's own, if that is soon found.
    fn mapping_of(&self, inode: &Inode, task: u64) -> Option<u64> {
        let own = self.pointer(task, "task_struct", "mm")?;
        let link = self.member(0, "vm_area_struct", "shared")?;
        let root = self.pointer(inode.mapping, "address_space", "i_mmap").filter(|&it| it != 0)?;
        let mut nodes = vec![root];
        for _ in 0..MAX_MAPPINGS {
            let Some(node) = nodes.pop() else { break };
            if self.pointer(node.wrapping_sub(link), "vm_area_struct", "vm_mm") == Some(own) {
                return Some(node.wrapping_sub(link));
            }
            let children = ["rb_left", "rb_right"].map(|it| self.pointer(node, "rb_node", it));
            nodes.extend(children.into_iter().flatten().filter(|&it| it != 0));
        }
        Some(root.wrapping_sub(link))
    }

    /// The way from one `struct path` down to another, through mounts.
    fn path_below(&self, root: u64, path: u64) -> Option<PathBuf> {
        let read = |it| self.pointer(it, "path", "mnt").zip(self.pointer(it, "path", "dentry"));
        let (root, (mut vfsmount, mut dentry)) = (read(root)?, read(path)?);
        let (inner, mut names) = (self.member(0, "mount", "mnt")?, Vec::new());
        for _ in 0..2 * MAX_PATH_DEPTH {
            if (vfsmount, dentry) == root {
                return Some(names.iter().rev().collect());
            } else if self.pointer(vfsmount, "vfsmount", "mnt_root")? == dentry {
                let mount = vfsmount.wrapping_sub(inner);
                let parent =
                    self.pointer(mount, "mount", "mnt_parent").filter(|&it| it != mount)?;
                vfsmount = parent.wrapping_add(inner);
                dentry = self.pointer(mount, "mount", "mnt_mountpoint")?;
            } else {
                names.push(self.name_of(dentry)?);
                dentry = self.pointer(dentry, "dentry", "d_parent").filter(|&it| it != dentry)?;
            }
        }
        None
    }

    /// Only one that leads down a directory.
    fn name_of(&self, dentry: u64) -> Option<PathBuf> {
        let name = self.member(dentry, "dentry", "d_name")?;
        let name = self.text(self.pointer(name, "qstr", "name")?)?;
        let is_plain = !name.contains(&b'/') && !matches!(&name[..], b"" | b"." | b"..");
        is_plain.then(|| OsStr::from_bytes(&name).into())
    }
}

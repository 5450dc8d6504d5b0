//! Maps guest pages to files, and files to paths, through the guest's page cache and dentries.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use x86::PAGE_SIZE;

use crate::{Linux, Memory};

const PAGE: usize = PAGE_SIZE as usize;

const MAX_PATH_DEPTH: usize = 64;

/// How many of a file's VMAs are searched for one that belongs to a given task.
const MAX_MAPPINGS: usize = 256;

/// The slots in an XArray node, and the tag in the low bits of a pointer to a node.
const XA_SLOTS: u64 = 64;
const XA_INTERNAL: u64 = 0b10;
const MAX_XA_DEPTH: usize = 12;

/// The flag bits of `folio->mapping`, and their value when it points to an `anon_vma`.
const MAPPING_FLAGS: u64 = 0b11;
const MAPPING_ANON: u64 = 0b01;

const TMPFS_MAGIC: u64 = 0x0102_1994;
const RAMFS_MAGIC: u64 = 0x8584_58F6;
const EXT4_MAGIC: u64 = 0xEF53;

const SECTOR: u64 = 512;

/// Where an ext4 file system lies, on one of the guest's disks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ext4Volume {
    /// The offset of its partition, in bytes.
    pub start: u64,
    /// The one in its superblock.
    pub uuid: [u8; 16],
}

/// Identifies one version of a guest file. It changes with the file's size or mtime.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Inode {
    address: u64,
    /// The address of its `address_space`.
    mapping: u64,
    i_ino: u64,
    /// The file's size in bytes.
    pub size: u64,
    mtime: (u64, u32),
}

impl Linux {
    /// The address of the `struct page` array, and the size of an element.
    fn vmemmap(&self) -> Option<(u64, u64)> {
        let base = self.vmemmap_base.map_or(Some(0xFFFF_EA00_0000_0000), |it| self.word(it));
        base.zip(self.struct_page_size.filter(|&size| size != 0))
    }

    /// Finds the file and offset that back the page mapped at `address` and stored at `physical`.
    ///
    /// A private copy of a file's page also counts if it differs only by breakpoints. `bytes` are
    /// then restored to the file's, which is safe because an INT3 trap decodes over any bytes.
    pub fn page_cache_lookup(
        &self,
        address: u64,
        physical: u64,
        bytes: &mut [u8],
    ) -> Option<(Inode, u64)> {
        const INT3: u8 = 0xCC;
        let (pages, size) = self.vmemmap()?;
        let page = pages.wrapping_add((physical / PAGE_SIZE).wrapping_mul(size));
        let head = self.read_member(page, "page", "compound_head")?;
        // A tail page has the address of its head, or a mask for its own, with the low bit set.
        let folio = match head {
            _ if head & 1 == 0 => page,
            mask if mask > page => page & mask,
            pointer => pointer - 1,
        };
        let mapping = self.read_member(folio, "folio", "mapping").filter(|&it| it != 0)?;
        let (inode, index) = match mapping & MAPPING_FLAGS {
            0 => {
                let first = self.read_member(folio, "folio", "index")?;
                (self.inode(mapping)?, first.wrapping_add(page.wrapping_sub(folio) / size))
            }
            MAPPING_ANON => {
                let (inode, index) = self.cow_source(mapping - MAPPING_ANON, address)?;
                let original = self.cached_page(&inode, index)?;
                bytes
                    .iter()
                    .zip(original)
                    .all(|(&current, it)| current == it || current == INT3)
                    .then_some(())?;
                bytes.copy_from_slice(&original);
                (inode, index)
            }
            _ => return None,
        };
        Some((inode, index.checked_mul(PAGE_SIZE)?))
    }

    /// The file and page index from which the anonymous page at `address` was copied on write. It
    /// goes through the VMA, because newer kernels give the copy's own `index` another meaning.
    fn cow_source(&self, anon_vma: u64, address: u64) -> Option<(Inode, u64)> {
        let node = self.read_member(anon_vma, "anon_vma", "rb_root")?;
        let chain = node.wrapping_sub(self.member_address(0, "anon_vma_chain", "rb")?);
        let vma = self.read_member(chain, "anon_vma_chain", "vma")?;
        let field = |name| self.read_member(vma, "vm_area_struct", name);
        let file = field("vm_file").filter(|&it| it != 0)?;
        let first = field("vm_pgoff")?.wrapping_sub(field("vm_start")? / PAGE_SIZE);
        let inode = self.inode(self.read_member(file, "file", "f_mapping")?)?;
        Some((inode, first.wrapping_add(address / PAGE_SIZE)))
    }

    fn inode(&self, mapping: u64) -> Option<Inode> {
        let address = self.read_member(mapping, "address_space", "host")?;
        Some(Inode {
            address,
            mapping,
            i_ino: self.read_member(address, "inode", "i_ino")?,
            size: self.read_member(address, "inode", "i_size")?,
            mtime: self.mtime(address).unwrap_or_default(),
        })
    }

    /// The mtime in seconds and nanoseconds, which were one `timespec64` until Linux 6.11.
    fn mtime(&self, inode: u64) -> Option<(u64, u32)> {
        let seconds = self.member_address(inode, "inode", "i_mtime_sec")?;
        let nanoseconds = self.member_address(inode, "inode", "i_mtime_nsec");
        let nanoseconds = nanoseconds.unwrap_or(seconds.wrapping_add(8));
        Some((self.word(seconds)?, u32::from_le_bytes(self.bytes(nanoseconds)?)))
    }

    /// Whether a process can change the file through a mapping, as a JIT does that maps its code twice.
    pub fn is_mapped_writable(&self, inode: &Inode) -> bool {
        self.read_member(inode.mapping, "address_space", "i_mmap_writable")
            .is_some_and(|it| it as i32 > 0)
    }

    /// Whether the file is on tmpfs or ramfs, and so exists only in the page cache.
    pub fn is_in_memory(&self, inode: &Inode) -> bool {
        let super_block = self.read_member(inode.address, "inode", "i_sb");
        matches!(
            super_block.and_then(|it| self.read_member(it, "super_block", "s_magic")),
            Some(TMPFS_MAGIC | RAMFS_MAGIC)
        )
    }

    /// The file's file system, if that is ext4 or one of its predecessors.
    pub fn ext4_volume(&self, inode: &Inode) -> Option<Ext4Volume> {
        let super_block = self.read_member(inode.address, "inode", "i_sb")?;
        self.read_member(super_block, "super_block", "s_magic").filter(|&it| it == EXT4_MAGIC)?;
        let device = self.read_member(super_block, "super_block", "s_bdev")?;
        Some(Ext4Volume {
            start: self
                .read_member(device, "block_device", "bd_start_sect")?
                .checked_mul(SECTOR)?,
            uuid: self.bytes(self.member_address(super_block, "super_block", "s_uuid")?)?,
        })
    }

    /// Reads page `index` of the file, if it is in the page cache.
    pub fn cached_page(&self, inode: &Inode, index: u64) -> Option<[u8; PAGE]> {
        self.read_folio(self.folio(inode, index)?, index)
    }

    /// Likewise, unless it is locked, as it is while readahead is still filling it.
    pub fn unlocked_page(&self, inode: &Inode, index: u64) -> Option<[u8; PAGE]> {
        /// The first bit of a folio, in every version.
        const PG_LOCKED: u64 = 1;
        let is_unlocked = |&folio: &u64| self.word(folio).is_some_and(|it| it & PG_LOCKED == 0);
        self.read_folio(self.folio(inode, index).filter(is_unlocked)?, index)
    }

    /// The address of the folio with page `index` of the file.
    fn folio(&self, inode: &Inode, index: u64) -> Option<u64> {
        let array = self.member_address(inode.mapping, "address_space", "i_pages")?;
        let (mut entry, mut slots) = (self.read_member(array, "xarray", "xa_head")?, None::<u64>);
        for _ in 0..MAX_XA_DEPTH {
            let slot = match entry {
                _ if entry & 3 != XA_INTERNAL => break,
                // A sibling entry: it names the first slot of a large folio.
                ..PAGE_SIZE => entry >> 2,
                _ => {
                    let node = entry - XA_INTERNAL;
                    let shift = self.read_member(node, "xa_node", "shift")? as u8;
                    let slot = index.checked_shr(shift.into())?;
                    let is_root =
                        slots.replace(self.member_address(node, "xa_node", "slots")?).is_none();
                    Some(slot % XA_SLOTS).filter(|_| !is_root || slot < XA_SLOTS)?
                }
            };
            entry = self.word(slots?.wrapping_add(8 * slot))?;
        }
        (entry != 0 && entry & 3 == 0 && (slots.is_some() || index == 0)).then_some(entry)
    }

    fn read_folio(&self, folio: u64, index: u64) -> Option<[u8; PAGE]> {
        let (pages, size) = self.vmemmap()?;
        let index_in_folio = index.checked_sub(self.read_member(folio, "folio", "index")?)?;
        let frame = (folio.wrapping_sub(pages) / size).checked_add(index_in_folio)?;
        let mut bytes = [0; PAGE];
        self.ram().read(frame.checked_mul(PAGE_SIZE)?, &mut bytes).map(|()| bytes)
    }

    /// The file's path within its own file system, without the leading slash.
    pub fn path_in_file_system(&self, inode: &Inode) -> Option<PathBuf> {
        let alias = self.read_member(inode.address, "inode", "i_dentry")?;
        let mut dentry = alias.wrapping_sub(self.member_address(0, "dentry", "d_alias")?);
        let mut names = Vec::new();
        while let Some(parent) =
            self.read_member(dentry, "dentry", "d_parent").filter(|&it| it != dentry)
        {
            names.push(self.dentry_name(dentry).filter(|_| names.len() < MAX_PATH_DEPTH)?);
            dentry = parent;
        }
        // A memfd's dentry is its own parent.
        if names.is_empty() {
            names.push(self.dentry_name(dentry)?);
        }
        Some(names.iter().rev().collect())
    }

    /// The path by which a task has mapped the file, from the task's root and without the leading slash.
    pub fn mapped_path(&self, inode: &Inode, task: u64) -> Option<PathBuf> {
        let root =
            self.member_address(self.read_member(task, "task_struct", "fs")?, "fs_struct", "root")?;
        let file = self.read_member(self.find_vma(inode, task)?, "vm_area_struct", "vm_file")?;
        // Since Linux 6.7, a file under an overlay has a second path: the one that was opened.
        let paths = [
            self.member_address(file, "file", "f_path"),
            self.member_address(file, "backing_file", "user_path"),
        ];
        let dentry = |path| self.read_member(path, "path", "dentry");
        let name = self.dentry_name(dentry(paths[0]?)?)?;
        let mut paths = paths.into_iter().flatten().filter_map(|it| self.d_path(root, it));
        paths.find(|path| path.ends_with(&name))
    }

    /// Finds a VMA that maps the file, preferring one of `task`.
    fn find_vma(&self, inode: &Inode, task: u64) -> Option<u64> {
        let current = self.read_member(task, "task_struct", "mm")?;
        let link = self.member_address(0, "vm_area_struct", "shared")?;
        let root =
            self.read_member(inode.mapping, "address_space", "i_mmap").filter(|&it| it != 0)?;
        let mut nodes = vec![root];
        for _ in 0..MAX_MAPPINGS {
            let Some(node) = nodes.pop() else { break };
            if self.read_member(node.wrapping_sub(link), "vm_area_struct", "vm_mm") == Some(current)
            {
                return Some(node.wrapping_sub(link));
            }
            let children = ["rb_left", "rb_right"].map(|it| self.read_member(node, "rb_node", it));
            nodes.extend(children.into_iter().flatten().filter(|&it| it != 0));
        }
        Some(root.wrapping_sub(link))
    }

    /// The path from the `struct path` at `root` down to the one at `path`, across mounts.
    fn d_path(&self, root: u64, path: u64) -> Option<PathBuf> {
        let read =
            |it| self.read_member(it, "path", "mnt").zip(self.read_member(it, "path", "dentry"));
        let (root, (mut vfsmount, mut dentry)) = (read(root)?, read(path)?);
        let (inner, mut names) = (self.member_address(0, "mount", "mnt")?, Vec::new());
        for _ in 0..2 * MAX_PATH_DEPTH {
            if (vfsmount, dentry) == root {
                return Some(names.iter().rev().collect());
            } else if self.read_member(vfsmount, "vfsmount", "mnt_root")? == dentry {
                let mount = vfsmount.wrapping_sub(inner);
                let parent =
                    self.read_member(mount, "mount", "mnt_parent").filter(|&it| it != mount)?;
                vfsmount = parent.wrapping_add(inner);
                dentry = self.read_member(mount, "mount", "mnt_mountpoint")?;
            } else {
                names.push(self.dentry_name(dentry)?);
                dentry =
                    self.read_member(dentry, "dentry", "d_parent").filter(|&it| it != dentry)?;
            }
        }
        None
    }

    /// A dentry's name, unless it is empty, `.`, `..` or contains a slash.
    fn dentry_name(&self, dentry: u64) -> Option<PathBuf> {
        let name = self.member_address(dentry, "dentry", "d_name")?;
        let name = self.read_string(self.read_member(name, "qstr", "name")?)?;
        let is_plain = !name.contains(&b'/') && !matches!(&name[..], b"" | b"." | b"..");
        is_plain.then(|| OsStr::from_bytes(&name).into())
    }
}

//! Kernels that the user names by path.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use object::read::elf::ElfFile64;
use object::{Architecture, Endianness, Object, ObjectSegment, ReadCache};

use super::{Kernel, Modules, bad_kernel, installed_modules};
use crate::cache::{Cache, Kind};
use crate::error::{Doing, Result};
use crate::{bzimage, modules, release};

const BZIMAGE_IN_TREE: &str = "arch/x86/boot/bzImage";

pub(super) fn get(cache: &Cache, named: &Path) -> Result<Kernel> {
    let original = if named.is_dir() { kernel_of_tree(named)? } else { named.to_owned() };
    let header = read_header(&original)?;
    let path = if bzimage::is_bzimage(&header) {
        unpacked(cache, &original)?
    } else if header.starts_with(&object::elf::ELFMAG) {
        original.clone()
    } else {
        return Err(bad_kernel(&original, "it is neither a bzImage nor an ELF vmlinux"));
    };
    Ok(Kernel { path, original, modules: Modules::Unknown(cache.clone()) })
}

/// The file of the kernel that the host runs, where distributions install it.
pub(super) fn running() -> Option<PathBuf> {
    let uname = rustix::system::uname();
    let release = uname.release().to_str().ok()?;
    let candidates =
        [format!("/boot/vmlinuz-{release}"), format!("/lib/modules/{release}/vmlinuz")];
    candidates.into_iter().map(PathBuf::from).find(|path| path.exists())
}

/// Looks in the kernel's build tree, then by its release: beside its `boot` directory, on the host,
/// and in the cache.
pub(super) fn module_directory(cache: &Cache, kernel: &Path) -> Result<Option<PathBuf>> {
    let kernel = kernel.canonicalize().doing("locate", kernel)?;
    if let Some(tree) = tree_of(&kernel).filter(|it| modules::is_module_directory(it)) {
        return Ok(Some(tree));
    }
    let Some(release) = read_release(&kernel)? else { return Ok(None) };
    let cached = cache.entries_of(Kind::Kernel)?;
    let roots = kernel.ancestors().nth(2).into_iter().chain([Path::new("/")]);
    let mut roots = roots.chain(cached.iter().map(|entry| entry.path.as_path()));
    Ok(roots.find_map(|root| installed_modules(root, &release)))
}

/// The build tree that a kernel lies in, if it does.
pub(super) fn tree_of(kernel: &Path) -> Option<PathBuf> {
    let kernel = kernel.canonicalize().ok()?;
    let tree = kernel.ancestors().nth(if kernel.ends_with(BZIMAGE_IN_TREE) { 4 } else { 1 })?;
    (tree.join("arch/x86").is_dir() || modules::is_module_directory(tree)).then(|| tree.into())
}

fn kernel_of_tree(tree: &Path) -> Result<PathBuf> {
    let candidates = [BZIMAGE_IN_TREE, "vmlinux"].map(|name| tree.join(name));
    candidates.into_iter().find(|path| path.exists()).ok_or_else(|| {
        bad_kernel(tree, format!("the directory holds neither {BZIMAGE_IN_TREE} nor vmlinux"))
    })
}

fn read_header(path: &Path) -> Result<Vec<u8>> {
    // Opening a FIFO would wait for ever, and the file is read more than once.
    if !path.metadata().doing("open the kernel", path)?.is_file() {
        return Err(bad_kernel(path, "it is not a regular file"));
    }
    let file = File::open(path).doing("open the kernel", path)?;
    let mut header = Vec::new();
    file.take(bzimage::HEADER_SIZE as u64).read_to_end(&mut header).doing("read", path)?;
    Ok(header)
}

/// The cached vmlinux of a bzImage. Each path keeps one, so that a bisection does not fill the disk.
fn unpacked(cache: &Cache, path: &Path) -> Result<PathBuf> {
    let file = path.metadata().doing("open the kernel", path)?;
    let place = digest(path.canonicalize().doing("locate", path)?);
    let state = digest((file.ino(), file.len(), file.ctime(), file.ctime_nsec()));
    let entry =
        cache.get_or_build(Kind::Vmlinux, &format!("{place}-{state}"), |builder, entry| {
            let image = fs::read(path).doing("read", path)?;
            let vmlinux = bzimage::vmlinux(&image).map_err(|problem| bad_kernel(path, problem))?;
            for stale in cache.entries_of(Kind::Vmlinux)? {
                if stale.name.starts_with(&place) {
                    builder.discard(&stale.path)?;
                }
            }
            fs::write(entry.join("vmlinux"), vmlinux.unwrap_or(image)).doing("write in", entry)
        })?;
    Ok(entry.join("vmlinux"))
}

fn digest(value: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

fn read_release(path: &Path) -> Result<Option<String>> {
    if bzimage::is_bzimage(&read_header(path)?) {
        return Ok(bzimage::release(&fs::read(path).doing("read", path)?).map(str::to_owned));
    }
    // Segments only: with debug information the file can be a gigabyte.
    let file = ReadCache::new(File::open(path).doing("open the kernel", path)?);
    let elf = ElfFile64::<Endianness, _>::parse(&file)
        .map_err(|_| bad_kernel(path, "the ELF file is truncated, damaged or not 64-bit"))?;
    if elf.architecture() != Architecture::X86_64 {
        return Err(bad_kernel(path, "it is not built for x86-64"));
    }
    Ok(elf.segments().find_map(|segment| release_in_banner(segment.data().ok()?)))
}

fn release_in_banner(data: &[u8]) -> Option<String> {
    const BANNER: &[u8] = b"Linux version ";
    memchr::memmem::find_iter(data, BANNER).find_map(|start| {
        let word = data[start + BANNER.len()..].split(|&byte| byte == b' ').next()?;
        str::from_utf8(word).ok().filter(|word| release::is_version(word)).map(str::to_owned)
    })
}

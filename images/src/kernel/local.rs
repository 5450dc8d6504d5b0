//! Kernels given by path: a bzImage, a vmlinux, a compressed copy of either, or a build tree.

use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use object::read::elf::ElfFile64;
use object::{Architecture, Endianness, Object, ObjectSegment, ReadCache};

use super::{Kernel, Modules, bad_kernel, bzimage, installed_modules, release};
use crate::cache::{Cache, Kind};
use crate::compression::{Compression, MAX_SIZE, copy_up_to};
use crate::error::{Context, Result};
use crate::modules;

const BZIMAGE_IN_TREE: &str = "arch/x86/boot/bzImage";
/// With debug information, a distribution's is about a gigabyte.
const MAX_VMLINUX: u64 = 4 << 30;
const NOT_A_KERNEL: &str =
    "it is neither a bzImage nor an ELF vmlinux, plain or in gzip, xz, lz4 or zstd";

pub(super) fn get(cache: &Cache, user_path: &Path) -> Result<Kernel> {
    let original =
        if user_path.is_dir() { kernel_in_tree(user_path)? } else { user_path.to_owned() };
    let path = loadable(cache, &original)?;
    Ok(Kernel { path, original, modules: Modules::Local(cache.clone()), is_host_kernel: false })
}

/// The file to load: `path` itself if it is ELF, or else its unpacked copy in the cache.
fn loadable(cache: &Cache, path: &Path) -> Result<PathBuf> {
    let header = read_header(path)?;
    if header.starts_with(&object::elf::ELFMAG) {
        Ok(path.into())
    } else if bzimage::is_bzimage(&header) {
        unpacked(cache, path, |to| unpack_bzimage(path, path, to))
    } else if let Some(compression) = Compression::of(&header) {
        unpacked(cache, path, |to| decompress(compression, path, to))
    } else {
        Err(bad_kernel(path, NOT_A_KERNEL))
    }
}

/// Writes the vmlinux in the bzImage `from` to `to`, or the bzImage itself if its compression is
/// unknown. Errors name the file `user_path`.
pub(super) fn unpack_bzimage(user_path: &Path, from: &Path, to: &Path) -> Result<()> {
    let image = fs::read(from).context("read", from)?;
    let vmlinux = bzimage::vmlinux(&image).map_err(|problem| bad_kernel(user_path, problem))?;
    fs::write(to, vmlinux.unwrap_or(image)).context("write", to)
}

fn decompress(compression: Compression, from: &Path, to: &Path) -> Result<()> {
    let file = BufReader::new(File::open(from).context("open the kernel", from)?);
    let mut decoder = compression.decoder(file).context("unpack", from)?;
    let header = header_of(&mut decoder).context("unpack", from)?;
    let is_bzimage = bzimage::is_bzimage(&header);
    if !is_bzimage && !header.starts_with(&object::elf::ELFMAG) {
        return Err(bad_kernel(from, NOT_A_KERNEL));
    }
    let mut plain = File::create(to).context("create", to)?;
    let limit = if is_bzimage { MAX_SIZE } else { MAX_VMLINUX };
    copy_up_to(limit, header.chain(decoder), &mut plain).context("unpack", from)?;
    if is_bzimage { unpack_bzimage(from, to, to) } else { Ok(()) }
}

/// Finds a kernel's modules: in its build tree, or else in `lib/modules/RELEASE` next to its `boot`
/// directory, on the host or in the cache.
pub(super) fn module_directory(cache: &Cache, kernel: &Path) -> Result<Option<PathBuf>> {
    let kernel = kernel.canonicalize().context("locate", kernel)?;
    if let Some(tree) = build_tree(&kernel).filter(|it| modules::is_module_directory(it)) {
        return Ok(Some(tree));
    }
    let Some(release) = read_release(cache, &kernel)? else { return Ok(None) };
    let cached = cache.entries_of(Kind::Kernel)?;
    let roots = kernel.ancestors().nth(2).into_iter().chain([Path::new("/")]);
    let mut roots = roots.chain(cached.iter().map(|entry| entry.path.as_path()));
    Ok(roots.find_map(|root| installed_modules(root, &release)))
}

/// The build tree that contains `kernel`, if any.
pub(super) fn build_tree(kernel: &Path) -> Option<PathBuf> {
    let kernel = kernel.canonicalize().ok()?;
    let tree = kernel.ancestors().nth(if kernel.ends_with(BZIMAGE_IN_TREE) { 4 } else { 1 })?;
    (tree.join("arch/x86").is_dir() || modules::is_module_directory(tree)).then(|| tree.into())
}

fn kernel_in_tree(tree: &Path) -> Result<PathBuf> {
    let candidates = [BZIMAGE_IN_TREE, "vmlinux"].map(|name| tree.join(name));
    candidates.into_iter().find(|path| path.exists()).ok_or_else(|| {
        bad_kernel(tree, format!("the directory holds neither {BZIMAGE_IN_TREE} nor vmlinux"))
    })
}

fn read_header(path: &Path) -> Result<Vec<u8>> {
    // Opening a FIFO could block forever, and the file has to be read more than once.
    if !path.metadata().context("open the kernel", path)?.is_file() {
        return Err(bad_kernel(path, "it is not a regular file"));
    }
    header_of(File::open(path).context("open the kernel", path)?).context("read", path)
}

fn header_of(file: impl Read) -> io::Result<Vec<u8>> {
    let mut header = Vec::new();
    file.take(bzimage::HEADER_SIZE as u64).read_to_end(&mut header).map(|_| header)
}

/// The cached file that `unpack` writes. Only one is kept for each path, so that a bisection does
/// not fill the disk.
fn unpacked(
    cache: &Cache,
    path: &Path,
    unpack: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let file = path.metadata().context("open the kernel", path)?;
    let source = path.canonicalize().context("locate", path)?;
    let version = (file.ino(), file.len(), file.ctime(), file.ctime_nsec());
    let entry = cache
        .get_or_replace(Kind::Vmlinux, &source, version, |entry| unpack(&entry.join("vmlinux")))?;
    Ok(entry.join("vmlinux"))
}

fn read_release(cache: &Cache, path: &Path) -> Result<Option<String>> {
    let header = read_header(path)?;
    if bzimage::is_bzimage(&header) {
        return Ok(bzimage::release(&fs::read(path).context("read", path)?).map(str::to_owned));
    } else if Compression::of(&header).is_some() {
        return read_release(cache, &loadable(cache, path)?);
    }
    // Read only the segments: with debug information, the file can be a gigabyte.
    let file = ReadCache::new(File::open(path).context("open the kernel", path)?);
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

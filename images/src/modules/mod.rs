//! Finds kernel modules and their dependencies, in an installed module directory or a build tree.
//!
//! Neither an unpacked package nor a build tree has a `modules.dep`, since depmod has not run. So
//! this uses `modules.order` and each module's `depends=` field.

pub(crate) mod kmod;

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use object::read::elf::ElfFile64;
use object::{Endianness, Object, ObjectSection};

use crate::compression::Compression;
use crate::error::{Context, Error, Result};

/// The drivers that the init needs. The console comes first, so that its port appears while
/// virtio-fs loads.
const DRIVERS: [(&str, &str); 3] = [
    ("virtio_pci", "CONFIG_VIRTIO_PCI"),
    ("virtio_console", "CONFIG_VIRTIO_CONSOLE"),
    ("virtiofs", "CONFIG_VIRTIO_FS"),
];
/// Optional: only `--overlay` needs it, and reports it if it is missing.
const OVERLAY: &str = "overlay";
const BUILT_IN_LIST: &str = "modules.builtin";
const MODULE_LIST: &str = "modules.order";

pub(crate) struct Module {
    pub name: String,
    pub elf: Vec<u8>,
}

pub(crate) fn is_module_directory(directory: &Path) -> bool {
    directory.join(BUILT_IN_LIST).is_file()
}

/// The init's drivers that are not built in, with their dependencies, in load order.
pub(crate) fn for_init(directory: &Path) -> Result<Vec<Module>> {
    let mut resolver = resolver(directory)?;
    for (name, option) in DRIVERS {
        if !resolver.seen.contains(name) && !resolver.files.contains_key(name) {
            return Err(Error::MissingDriver { path: directory.into(), option });
        }
        resolver.add(name)?;
    }
    if resolver.files.contains_key(OVERLAY) {
        resolver.add(OVERLAY)?;
    }
    Ok(resolver.modules)
}

/// Those of `names` that the kernel has as modules, with their dependencies, in load order.
pub(crate) fn resolve(directory: &Path, names: &[&str]) -> Result<Vec<Module>> {
    let mut resolver = resolver(directory)?;
    for name in names {
        if resolver.files.contains_key(*name) {
            resolver.add(name)?;
        }
    }
    Ok(resolver.modules)
}

/// The path of every module. In a build tree, some may not be built yet.
pub(crate) fn files(directory: &Path) -> Result<Vec<PathBuf>> {
    Ok(resolver(directory)?.files.values().map(|plain| find_file(plain)).collect())
}

/// The release that the modules are built for, from the build tree or a module's `vermagic`.
pub(crate) fn release(directory: &Path) -> Result<Option<String>> {
    let mut text = fs::read_to_string(directory.join("include/config/kernel.release")).ok();
    if text.is_none()
        && let Some(path) = files(directory)?.into_iter().find(|path| path.exists())
    {
        text = Some(modinfo(&read(&path)?, "vermagic=").map_err(|error| bad_module(&path, error))?);
    }
    let word = text.as_deref().and_then(|text| text.split_whitespace().next());
    Ok(word.filter(|word| !word.contains('/')).map(str::to_owned))
}

fn resolver(directory: &Path) -> Result<Resolver> {
    let built_in = read_list(directory, BUILT_IN_LIST)?;
    // A kernel without CONFIG_MODULES has no such list.
    let files = match directory.join(MODULE_LIST).exists() {
        true => read_list(directory, MODULE_LIST)?,
        false => HashMap::new(),
    };
    Ok(Resolver { files, seen: built_in.into_keys().collect(), modules: Vec::new() })
}

struct Resolver {
    files: HashMap<String, PathBuf>,
    /// The modules that are built in or already resolved.
    seen: HashSet<String>,
    modules: Vec<Module>,
}

impl Resolver {
    fn add(&mut self, name: &str) -> Result<()> {
        if !self.seen.insert(name.into()) {
            return Ok(());
        }
        let path = find_file(&self.files[name]);
        let elf = read(&path)?;
        let names = modinfo(&elf, "depends=").map_err(|error| bad_module(&path, error))?;
        for dependency in names.split(',').filter(|name| !name.is_empty()).map(canonical) {
            if !self.seen.contains(&dependency) && !self.files.contains_key(&dependency) {
                let problem = format!("it needs {dependency}, which {MODULE_LIST} lacks");
                return Err(bad_module(&path, problem));
            }
            self.add(&dependency)?;
        }
        self.modules.push(Module { name: name.into(), elf });
        Ok(())
    }
}

/// Each module's name and path. Build trees list `.o` files since Linux 6.2.
fn read_list(directory: &Path, list: &str) -> Result<HashMap<String, PathBuf>> {
    let path = directory.join(list);
    let text = fs::read_to_string(&path).context("read", &path)?;
    let module = |line: &str| {
        let stem = line.split_once(".ko").map(|(stem, _)| stem).or(line.strip_suffix(".o"))?;
        Some((canonical(stem.rsplit('/').next()?), directory.join(format!("{stem}.ko"))))
    };
    Ok(text.lines().filter_map(module).collect())
}

fn find_file(plain: &Path) -> PathBuf {
    let candidates =
        ["ko", "ko.xz", "ko.zst", "ko.gz", "ko.lz4"].map(|it| plain.with_extension(it));
    candidates.into_iter().find(|path| path.exists()).unwrap_or_else(|| plain.into())
}

/// The module's ELF file, decompressed.
fn read(path: &Path) -> Result<Vec<u8>> {
    let bytes = fs::read(path).context("read the module", path)?;
    match Compression::of(&bytes) {
        Some(compression) => {
            compression.decompress(&bytes).map_err(|error| bad_module(path, error))
        }
        None => Ok(bytes),
    }
}

/// The value of a `.modinfo` field, or an empty string. `prefix` includes the `=`.
fn modinfo(elf: &[u8], prefix: &str) -> object::Result<String> {
    let file = ElfFile64::<Endianness>::parse(elf)?;
    let info = file.section_by_name(".modinfo").map(|section| section.data()).transpose()?;
    let mut fields = info.unwrap_or_default().split(|&byte| byte == 0);
    let value = fields.find_map(|modinfo| modinfo.strip_prefix(prefix.as_bytes()));
    Ok(String::from_utf8_lossy(value.unwrap_or_default()).into())
}

fn bad_module(path: &Path, problem: impl ToString) -> Error {
    Error::BadModule { path: path.into(), problem: problem.to_string() }
}

/// Linux treats `-` and `_` in a module's name as the same.
fn canonical(name: &str) -> String {
    name.replace('-', "_")
}

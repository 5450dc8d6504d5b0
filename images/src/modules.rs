//! The modules that the init needs, from an installed module directory or a build tree.
//!
//! Only depmod writes `modules.dep`, and neither a package nor a build tree has met it. Both have
//! `modules.order`, and each module names its own dependencies.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use object::read::elf::ElfFile64;
use object::{Endianness, Object, ObjectSection};

use crate::compression::Compression;
use crate::error::{Doing, Error, Result};

/// The console comes before the file systems, so that its port opens while they load.
const DRIVERS: [(&str, &str); 3] = [
    ("virtio_pci", "CONFIG_VIRTIO_PCI"),
    ("virtio_console", "CONFIG_VIRTIO_CONSOLE"),
    ("virtiofs", "CONFIG_VIRTIO_FS"),
];
/// Only `--overlay` needs it, and says so if it is missing.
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

/// The drivers that are not built in, decompressed, each after what it depends on.
pub(crate) fn needed(directory: &Path) -> Result<Vec<Module>> {
    let mut loader = loader(directory)?;
    for (name, option) in DRIVERS {
        if !loader.seen.contains(name) && !loader.files.contains_key(name) {
            return Err(Error::MissingDriver { path: directory.into(), option });
        }
        loader.add(name)?;
    }
    if loader.files.contains_key(OVERLAY) {
        loader.add(OVERLAY)?;
    }
    Ok(loader.modules)
}

/// Likewise, for those of `names` that the kernel has as modules.
pub(crate) fn available(directory: &Path, names: &[&str]) -> Result<Vec<Module>> {
    let mut loader = loader(directory)?;
    for name in names {
        if loader.files.contains_key(*name) {
            loader.add(name)?;
        }
    }
    Ok(loader.modules)
}

/// The file of each module, which a build tree may have yet to make.
pub(crate) fn files(directory: &Path) -> Result<Vec<PathBuf>> {
    Ok(loader(directory)?.files.values().map(|plain| find_file(plain)).collect())
}

/// The release of the kernel that the modules are for, if anything tells.
pub(crate) fn release(directory: &Path) -> Result<Option<String>> {
    let mut text = fs::read_to_string(directory.join("include/config/kernel.release")).ok();
    if text.is_none()
        && let Some(path) = files(directory)?.into_iter().find(|path| path.exists())
    {
        text = Some(field(&read(&path)?, "vermagic=").map_err(|error| bad_module(&path, error))?);
    }
    let word = text.as_deref().and_then(|text| text.split_whitespace().next());
    Ok(word.filter(|word| !word.contains('/')).map(str::to_owned))
}

fn loader(directory: &Path) -> Result<Loader> {
    let built_in = read_list(directory, BUILT_IN_LIST)?;
    // A kernel without CONFIG_MODULES has no such list.
    let files = match directory.join(MODULE_LIST).exists() {
        true => read_list(directory, MODULE_LIST)?,
        false => HashMap::new(),
    };
    Ok(Loader { files, seen: built_in.into_keys().collect(), modules: Vec::new() })
}

struct Loader {
    files: HashMap<String, PathBuf>,
    seen: HashSet<String>,
    modules: Vec<Module>,
}

impl Loader {
    fn add(&mut self, name: &str) -> Result<()> {
        if !self.seen.insert(name.into()) {
            return Ok(());
        }
        let path = find_file(&self.files[name]);
        let elf = read(&path)?;
        let names = field(&elf, "depends=").map_err(|error| bad_module(&path, error))?;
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
    let text = fs::read_to_string(&path).doing("read", &path)?;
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
    let bytes = fs::read(path).doing("read the module", path)?;
    match Compression::of(&bytes) {
        Some(compression) => {
            compression.decompress(&bytes).map_err(|error| bad_module(path, error))
        }
        None => Ok(bytes),
    }
}

/// What follows `prefix` in the module's description of itself, if anything.
fn field(elf: &[u8], prefix: &str) -> object::Result<String> {
    let file = ElfFile64::<Endianness>::parse(elf)?;
    let info = file.section_by_name(".modinfo").map(|section| section.data()).transpose()?;
    let mut fields = info.unwrap_or_default().split(|&byte| byte == 0);
    let value = fields.find_map(|field| field.strip_prefix(prefix.as_bytes()));
    Ok(String::from_utf8_lossy(value.unwrap_or_default()).into())
}

fn bad_module(path: &Path, problem: impl ToString) -> Error {
    Error::BadModule { path: path.into(), problem: problem.to_string() }
}

/// Linux does not tell `-` from `_` in a module's name.
fn canonical(name: &str) -> String {
    name.replace('-', "_")
}

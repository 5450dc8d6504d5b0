//! The `Packages` file of one Debian suite. See deb-control(5).

use std::collections::{BTreeMap, HashMap};

/// A suite is consistent in itself, so the versions in its dependencies are not read.
pub(super) struct Index<'a> {
    packages: HashMap<&'a str, Package<'a>>,
    /// The first package that provides each virtual one.
    providers: HashMap<&'a str, &'a str>,
}

struct Package<'a> {
    filename: &'a str,
    /// `Pre-Depends` and `Depends`.
    depends: [&'a str; 2],
}

impl<'a> Index<'a> {
    pub fn parse(text: &'a str) -> Self {
        let (mut packages, mut providers) = (HashMap::new(), HashMap::new());
        for stanza in text.split("\n\n") {
            let field = |name| stanza.lines().find_map(|it| it.strip_prefix(name)).unwrap_or("");
            let name = field("Package: ");
            let depends = [field("Pre-Depends: "), field("Depends: ")];
            // Of several versions, the newest is the last.
            packages.insert(name, Package { filename: field("Filename: "), depends });
            for provided in field("Provides: ").split(',').filter_map(package_name) {
                providers.entry(provided).or_insert(name);
            }
        }
        Self { packages, providers }
    }

    pub fn names(&self) -> impl Iterator<Item = &'a str> {
        self.packages.keys().copied()
    }

    /// The file in the archive of each of `names`, and if asked of all that they depend on. The
    /// error is a name that the suite lacks.
    pub fn resolve(
        &self,
        names: &[&'a str],
        with_dependencies: bool,
    ) -> Result<BTreeMap<&'a str, &'a str>, &'a str> {
        let file = |name| Ok((name, self.packages.get(name).ok_or(name)?.filename));
        let mut files =
            names.iter().copied().map(file).collect::<Result<BTreeMap<_, _>, &str>>()?;
        let mut pending = if with_dependencies { names.to_vec() } else { Vec::new() };
        while let Some(name) = pending.pop() {
            for relation in
                self.packages[name].depends.iter().flat_map(|it| it.split_terminator(','))
            {
                let choices =
                    || relation.split('|').filter_map(package_name).filter_map(|it| self.real(it));
                if !choices().any(|it| files.contains_key(it)) {
                    let choice = choices().next().ok_or(relation.trim())?;
                    files.extend([file(choice)?]);
                    pending.push(choice);
                }
            }
        }
        Ok(files)
    }

    fn real(&self, name: &'a str) -> Option<&'a str> {
        if self.packages.contains_key(name) {
            Some(name)
        } else {
            self.providers.get(name).copied()
        }
    }
}

/// The name in a relation such as `perl:any (>= 5.36)`.
fn package_name(relation: &str) -> Option<&str> {
    relation.split([' ', ':', '(']).find(|it| !it.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    const PACKAGES: &str = "Package: tool\nPre-Depends: perl:any (>= 5)\n\
        Depends: gone | awk, dash | bash\nFilename: tool.deb\n\n\
        Package: perl\nFilename: old.deb\n\nPackage: perl\nDepends: tool\nFilename: perl.deb\n\n\
        Package: mawk\nProvides: pager, awk (= 1)\nFilename: mawk.deb\n\n\
        Package: dash\nFilename: dash.deb\n\nPackage: bash\nFilename: bash.deb\n\n\
        Package: broken\nDepends: gone (<< 2)\nFilename: broken.deb\n";

    #[test]
    fn resolves_alternatives_virtual_packages_and_cycles() {
        let index = Index::parse(PACKAGES);
        let files = |names, all| {
            index.resolve(names, all).map(|it| Vec::from_iter(it.into_values()).join(" "))
        };
        assert_eq!(files(&["tool"], false).unwrap(), "tool.deb");
        assert_eq!(files(&["tool"], true).unwrap(), "dash.deb mawk.deb perl.deb tool.deb");
        assert_eq!(files(&["tool", "bash"], true).unwrap(), "bash.deb mawk.deb perl.deb tool.deb");
        assert_eq!(files(&["broken"], true), Err("gone (<< 2)"));
        assert_eq!(files(&["awk"], true), Err("awk"));
    }
}

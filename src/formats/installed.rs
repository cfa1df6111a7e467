//! The packages that an image's own records list.

use deb822_fast::borrowed::iter_paragraphs_borrowed;
use pep508_rs::PackageName;

pub const DPKG_STATUS: &str = "var/lib/dpkg/status";

#[derive(Default)]
pub struct Installed {
    pub debs: Vec<Package>,
    pub wheels: Vec<Package>,
}

#[derive(Default)]
pub struct Package {
    pub name: String,
    pub version: String,
    pub arch: Option<String>,
    /// `NAME` or `NAME@VERSION`, by which a distro files its advisories.
    pub source: Option<String>,
}

impl Package {
    pub fn is(&self, other: &Self) -> bool {
        (&self.name, &self.version) == (&other.name, &other.version)
    }
}

impl Installed {
    /// How much to read of the file at a path from the root, if it is a record.
    pub fn wants(path: &str) -> Option<u64> {
        let is_pythons =
            [".dist-info/METADATA", ".egg-info/PKG-INFO", ".egg-info"].iter().any(|end| path.ends_with(end));
        (path == DPKG_STATUS).then_some(64 << 20).or(is_pythons.then_some(4 << 10))
    }

    /// The name and version of each deb.
    pub fn debs(&self) -> impl Iterator<Item = (&str, &str)> {
        self.debs.iter().map(|deb| (deb.name.as_str(), deb.version.as_str()))
    }

    pub fn read(&mut self, path: &str, text: &str) {
        if path != DPKG_STATUS {
            let field = |name| text.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
            let name = field("Name:").and_then(|name| name.parse::<PackageName>().ok());
            let package = |(name, version): (PackageName, &str)| Package {
                name: name.to_string(),
                version: version.into(),
                ..Package::default()
            };
            return self.wheels.extend(name.zip(field("Version:")).map(package));
        }
        for stanza in iter_paragraphs_borrowed(text).map_while(Result::ok) {
            let field = |name| stanza.get_single(name).map(String::from);
            if let (Some(name), Some(version), Some(status)) = (field("Package"), field("Version"), field("Status"))
                && status.ends_with(" installed")
            {
                let source = field("Source").map(|source| source.replace(" (", "@").replace(')', ""));
                self.debs.push(Package { name, version, arch: field("Architecture"), source });
            }
        }
    }
}

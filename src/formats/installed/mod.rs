//! Lists the packages in an image, from the records of dpkg, Python and conda.

mod license;

use deb822_fast::borrowed::iter_paragraphs_borrowed;
use pep508_rs::PackageName;

pub use license::DeclaredLicense;

use crate::model::{LogError, file_name};

pub const DPKG_STATUS: &str = "var/lib/dpkg/status";
const MAX_RECORD_BYTES: u64 = 64 << 20;
const PYTHON_METADATA_SUFFIXES: [&str; 3] =
    [".dist-info/METADATA", ".egg-info/PKG-INFO", ".egg-info"];
/// The number of bytes to read of a Python metadata file. Its fields may hold a licence's text.
const PYTHON_HEADER_BYTES: u64 = 256 << 10;

/// The debs, Python packages and conda packages that are installed in an image.
#[derive(Default)]
pub struct InstalledPackages {
    pub debs: Vec<InstalledPackage>,
    pub wheels: Vec<InstalledPackage>,
    pub conda: Vec<InstalledPackage>,
}

/// One installed package.
#[derive(Default)]
pub struct InstalledPackage {
    pub name: String,
    pub version: String,
    pub arch: Option<String>,
    /// A conda package's build string.
    pub build: Option<String>,
    /// A deb's source package, as `NAME` or `NAME@VERSION`. Security advisories use this name.
    pub source: Option<String>,
    pub license: DeclaredLicense,
}

impl InstalledPackage {
    /// Returns true if both packages have the same name, version and build.
    pub fn is_same_release(&self, other: &Self) -> bool {
        (&self.name, &self.version, &self.build) == (&other.name, &other.version, &other.build)
    }
}

/// Returns the package whose record is at `path`, as in `conda-meta/NAME-VERSION-BUILD.json`.
fn conda_package(path: &str) -> Option<InstalledPackage> {
    let (folder, file) = path.strip_suffix(".json")?.rsplit_once('/')?;
    let (rest, build) = file.rsplit_once('-')?;
    let (name, version) = rest.rsplit_once('-')?;
    (file_name(folder) == "conda-meta").then(|| InstalledPackage {
        name: name.into(),
        version: version.into(),
        build: Some(build.into()),
        ..InstalledPackage::default()
    })
}

impl InstalledPackages {
    /// Returns how many bytes to read of the file at `path`, or `None` if it describes no package.
    ///
    /// `path` is relative to the image's root.
    pub fn bytes_to_read(path: &str) -> Option<u64> {
        if path == DPKG_STATUS || conda_package(path).is_some() {
            Some(MAX_RECORD_BYTES)
        } else if PYTHON_METADATA_SUFFIXES
            .iter()
            .any(|suffix| path.ends_with(suffix))
        {
            Some(PYTHON_HEADER_BYTES)
        } else {
            None
        }
    }

    /// Returns the name and version of each deb.
    pub fn debs(&self) -> impl Iterator<Item = (&str, &str)> {
        self.debs
            .iter()
            .map(|deb| (deb.name.as_str(), deb.version.as_str()))
    }

    /// Adds the packages that the file at `path` describes.
    pub fn add_file(&mut self, path: &str, text: &str) {
        if path == DPKG_STATUS {
            self.add_dpkg_status(text);
        } else if let Some(package) = conda_package(path) {
            let license = DeclaredLicense::of_conda_record(text);
            self.conda.push(InstalledPackage { license, ..package });
        } else {
            self.add_python_metadata(path, text);
        }
    }

    fn add_python_metadata(&mut self, path: &str, text: &str) {
        let field = |name| {
            text.lines()
                .find_map(|line| line.strip_prefix(name))
                .map(str::trim)
        };
        let name = field("Name:").and_then(|name| name.parse::<PackageName>().ok());
        if let (Some(name), Some(version)) = (name, field("Version:")) {
            self.wheels.push(InstalledPackage {
                name: name.to_string(),
                version: version.into(),
                license: DeclaredLicense::of_python_metadata(path, text),
                ..InstalledPackage::default()
            });
        }
    }

    fn add_dpkg_status(&mut self, text: &str) {
        for stanza in iter_paragraphs_borrowed(text)
            .map_while(|stanza| stanza.ok_or_log("read dpkg's status file"))
        {
            let field = |name| stanza.get_single(name).map(String::from);
            if let (Some(name), Some(version), Some(status)) =
                (field("Package"), field("Version"), field("Status"))
                && status.ends_with(" installed")
            {
                // dpkg writes `NAME (VERSION)`, which becomes `NAME@VERSION`.
                let source =
                    field("Source").map(|source| source.replace(" (", "@").replace(')', ""));
                self.debs.push(InstalledPackage {
                    name,
                    version,
                    arch: field("Architecture"),
                    source,
                    ..InstalledPackage::default()
                });
            }
        }
    }
}

//! Writes stub wheels, which have metadata but no code. They tell uv, the Python resolver, about
//! packages that it must not download.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::sync::LazyLock;

use pep440_rs::Version;
use pep508_rs::PackageName;
use regex::Regex;
use serde::Deserialize;
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

/// A package that will be in the image without being downloaded as a wheel, because it is in the
/// base image or is built from source.
#[derive(Clone, Debug, Deserialize)]
pub struct ProvidedPackage {
    pub name: PackageName,
    pub version: Version,
    pub requires: Vec<String>,
}

impl ProvidedPackage {
    /// Writes a wheel into `folder` that has this package's metadata and nothing else.
    pub fn write_stub_wheel(&self, folder: &Path) -> io::Result<()> {
        let Self {
            name,
            version,
            requires,
        } = self;
        let stem = format!("{}-{version}", name.as_ref().replace('-', "_"));
        let mut zip = ZipWriter::new(File::create(
            folder.join(format!("{stem}-py3-none-any.whl")),
        )?);
        let options = SimpleFileOptions::default();

        zip.start_file(format!("{stem}.dist-info/RECORD"), options)?;
        zip.start_file(format!("{stem}.dist-info/WHEEL"), options)?;
        writeln!(zip, "Wheel-Version: 1.0\nTag: py3-none-any")?;

        zip.start_file(format!("{stem}.dist-info/METADATA"), options)?;
        writeln!(
            zip,
            "Metadata-Version: 2.1\nName: {name}\nVersion: {version}"
        )?;
        for extra in self.extras() {
            writeln!(zip, "Provides-Extra: {extra}")?;
        }
        for requirement in requires {
            writeln!(zip, "Requires-Dist: {}", requirement.replace('\n', " "))?;
        }
        zip.finish()?;
        Ok(())
    }

    /// Returns the extras that the requirements mention, such as `test` for `pytest; extra ==
    /// 'test'`.
    fn extras(&self) -> BTreeSet<String> {
        // Matches `extra == 'test'`, and captures `test`.
        static EXTRA: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r#"extra *== *['"]([\w.-]+)"#).expect("the regex is a valid literal")
        });
        let matches = self
            .requires
            .iter()
            .flat_map(|line| EXTRA.captures_iter(line));
        matches.map(|captures| captures[1].to_owned()).collect()
    }
}

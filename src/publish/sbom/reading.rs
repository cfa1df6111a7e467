//! Reads the packages back from an SBOM that cudabox wrote.

use percent_encoding::percent_decode_str;
use serde::Deserialize;

use crate::formats::installed::{InstalledPackage, InstalledPackages};

#[derive(Deserialize)]
struct SbomDocument {
    components: Vec<SbomComponent>,
}

#[derive(Deserialize)]
struct SbomComponent {
    name: String,
    #[serde(default)]
    version: String,
    /// The package URL, such as `pkg:deb/debian/libssl3@3.0.15-1?upstream=openssl`.
    #[serde(default)]
    purl: String,
}

pub fn read_packages(sbom: &[u8]) -> serde_json::Result<InstalledPackages> {
    let mut packages = InstalledPackages::default();
    for component in serde_json::from_slice::<SbomDocument>(sbom)?.components {
        let (path, qualifiers) = (component.purl.split_once('?')).unwrap_or((&component.purl, ""));
        let list = match path.split('/').next() {
            Some("pkg:deb") => &mut packages.debs,
            Some("pkg:pypi") => &mut packages.wheels,
            Some("pkg:conda") => &mut packages.conda,
            _ => continue,
        };
        let qualifier = |prefix: &str| {
            let value = qualifiers
                .split('&')
                .find_map(|it| it.strip_prefix(prefix))?;
            Some(percent_decode_str(value).decode_utf8_lossy().into_owned())
        };
        list.push(InstalledPackage {
            arch: qualifier("arch="),
            build: qualifier("build="),
            source: qualifier("upstream="),
            name: component.name,
            version: component.version,
            ..InstalledPackage::default()
        });
    }
    Ok(packages)
}

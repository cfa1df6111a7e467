//! Tests the SBOM of the format 1 lock fixture, with and without a list of installed packages.

use std::path::Path;

use super::*;

/// Returns each package's URL, followed by the start of its hash or by `-`.
fn purls_with_hashes(installed: Option<&InstalledPackages>) -> Vec<String> {
    let path = Path::new("tests/fixtures/formats/lock-1/cudabox.yaml");
    let recipe = Recipe::load(path, &[]).unwrap();
    let lock = Lock::read(&Lock::path_for(path)).unwrap().unwrap();
    let document: Value = serde_json::from_str(&cyclonedx(&recipe, &lock, installed)).unwrap();
    assert_eq!(document["metadata"]["timestamp"], "2026-12-25T12:00:00Z");
    let line = |component: &Value| {
        Some(format!(
            "{} {:.4}",
            component["purl"].as_str()?,
            component["hashes"][0]["content"].as_str().unwrap_or("-")
        ))
    };
    document["components"]
        .as_array()
        .unwrap()
        .iter()
        .filter_map(line)
        .collect()
}

#[test]
fn locked_packages_are_listed_with_their_hashes() {
    let purls = purls_with_hashes(None);
    for line in [
        "pkg:pypi/torch@2.9.1%2Bcu126 37bf",
        "pkg:deb/ubuntu/cuda-nvcc-12-6@12.6.85-1?arch=amd64&distro=ubuntu-24.04 0adf",
    ] {
        assert!(purls.contains(&line.into()), "{purls:#?}");
    }
}

#[test]
fn installed_packages_replace_the_locked_ones() {
    let mut installed = InstalledPackages::default();
    let status = "Package: libstdc++6\nStatus: install ok installed\nArchitecture: amd64\nSource: gcc-14 (14.2-4)\n\
                  Version: 1:14.2-4+b1\n\nPackage: gone\nStatus: deinstall ok config-files\nVersion: 1\n";
    installed.add_file("var/lib/dpkg/status", status);
    installed.add_file(
        "a.dist-info/METADATA",
        "Metadata-Version: 2.1\r\nName: TQDM\r\nVersion: 4.67.1\r\n",
    );
    installed.add_file("b.dist-info/METADATA", "Name: torch\nVersion: 2.10.0\n");
    let deb = "pkg:deb/ubuntu/libstdc%2B%2B6@1:14.2-4%2Bb1?arch=amd64&distro=ubuntu-24.04&upstream=gcc-14%4014.2-4 -";
    assert_eq!(
        purls_with_hashes(Some(&installed)),
        [deb, "pkg:pypi/torch@2.10.0 -", "pkg:pypi/tqdm@4.67.1 4607"]
    );
}

//! Tests the parsing of versions, relations, stanzas and `.deb` files, and the names of driver
//! packages.

use std::cmp::Ordering;
use std::process::Command;

use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use super::*;
use crate::model::facts::Arch;
use crate::model::{Blob, DebVersion, installs_driver, is_driver};
use crate::tests::deb_fixtures::{deb, gzip};
use crate::tests::{seeded, skip};

const VERSION: &str =
    "([0-2]:)?[012]([.+~aZ]|0|1|9|10|99999999999999999999){0,4}(-[01a~+.]{1,3}){0,2}";

fn version(text: &str) -> DebVersion {
    text.parse().unwrap()
}

fn field(text: &str) -> Result<Vec<Vec<Relation>>, String> {
    Relation::parse_field(text, Arch::Amd64)
}

#[test]
fn versions_are_ordered_as_policy_says() {
    let ascending = [
        "1.0~~",
        "1.0~~a",
        "1.0~",
        "1.0",
        "1.0-1",
        "1.0-1+cuda9.0",
        "1.0-1+cuda13.0",
        "1.0a",
        "1.0+",
        "1.10",
        "1:0",
    ];
    assert!(ascending.map(version).is_sorted_by(|a, b| a < b));
    assert_eq!(version("0:1.00-0"), version("1.0"));
}

/// Compares only neighbours, which is enough to check the whole order.
#[test]
fn dpkg_agrees_with_the_order() {
    if skip::lacks_program("dpkg") {
        return;
    }
    let texts = prop::collection::vec(VERSION, 500)
        .new_tree(&mut TestRunner::new(seeded(1)))
        .unwrap()
        .current();
    let mut versions: Vec<_> = texts.iter().map(|text| version(text)).collect();
    versions.sort();
    for pair in versions.windows(2) {
        let arguments = [
            pair[0].as_str(),
            if pair[0] == pair[1] { "eq" } else { "lt" },
            pair[1].as_str(),
        ];
        let status = Command::new("dpkg")
            .arg("--compare-versions")
            .args(arguments)
            .status()
            .unwrap();
        assert!(status.success(), "{arguments:?}");
    }
}

#[test]
fn relations_are_read_in_every_spelling() {
    let groups = field("a(>=1)|b:any ,\n c:amd64 ( << 2:1~ ), d:i386, e (> 1),").unwrap();
    let texts: Vec<Vec<_>> = groups
        .iter()
        .map(|group| group.iter().map(Relation::to_string).collect())
        .collect();
    assert_eq!(
        texts,
        [
            &["a (>= 1)", "b"][..],
            &["c (<< 2:1~)"],
            &["d:i386"],
            &["e (>= 1)"]
        ]
    );
    for text in [
        "a |", "a (1)", "a (>= 1", "a (>= )", "a b", "A", "a (== 1)", "(>= 1)", "a:\nb",
    ] {
        assert!(field(text).is_err(), "{text}");
    }
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn a_relation_prints_as_written_and_admits_what_its_operator_says(
        operator in "<<|<=|=|>=|>>", bound in VERSION, other in VERSION,
    ) {
        let text = format!("g++ ({operator} {bound})");
        let relation = field(&text).unwrap().concat().remove(0);
        prop_assert_eq!(relation.to_string(), text);
        let sign = match version(&other).cmp(&version(&bound)) {
            Ordering::Less => '<',
            Ordering::Equal => '=',
            Ordering::Greater => '>',
        };
        prop_assert_eq!(relation.admits(Some(&version(&other))), operator.contains(sign));
        prop_assert_eq!(relation.admits(Some(&version(&bound))), operator.contains('='));
        prop_assert!(!relation.admits(None));
    }

    #[test]
    fn parsed_relations_round_trip_through_display(
        text in "(a|é|1|:any|:| |\\(|\\)|\\(>=|\\(<|=|,|\\|){0,8}",
    ) {
        for relation in field(&text).unwrap_or_default().concat() {
            prop_assert_eq!(field(&relation.to_string()).unwrap(), [[relation]]);
        }
    }
}

#[test]
fn only_what_is_installed_for_this_architecture_is_in_the_base() {
    let stanza = |(name, status, arch)| {
        format!("Package: {name}\nStatus: {status}\nArchitecture: {arch}\nVersion: 1\n\n")
    };
    let text = [
        ("kept", "install ok installed", "amd64"),
        ("held", "hold ok installed", "all"),
        ("foreign", "install ok installed", "i386"),
        ("removed", "deinstall ok config-files", "amd64"),
        ("broken", "install reinstreq half-installed", "amd64"),
        ("$(odd)", "install ok installed", "amd64"),
    ];
    let packages =
        DebPackage::parse_all(&text.map(stanza).concat(), Origin::Base, Arch::Amd64).unwrap();
    assert_eq!(
        packages
            .iter()
            .map(|package| &package.name)
            .collect::<Vec<_>>(),
        ["kept", "held"]
    );
}

#[test]
fn driver_packages_are_distinguished_from_toolkit_packages() {
    let drivers = "cuda-drivers cuda-drivers-580 libcuda1 libnvidia-compute-535 libnvidia-ml1 nvidia-driver-580-open
        nvidia-open nvidia-dkms-580 nvidia-smi nvidia-utils-535 nvidia-tesla-470-driver nvidia-opencl-icd
        linux-modules-nvidia-535-generic xserver-xorg-video-nvidia-580 nvidia-firmware-580 nvidia-fabricmanager";
    let driver_metapackages = "cuda cuda-12-9 cuda-runtime-13-0";
    let others =
        "cuda-toolkit-12-9 cuda-driver-dev-13-0 cuda-compat-13-0 cuda-cudart-13-0 cuda-nvml-dev-13-0 libcudart12
        libcudnn9-cuda-13 nvidia-cuda-toolkit nvidia-cuda-dev libnvidia-ml-dev nvidia-opencl-dev nvidia-openjdk-8-jre
        libnvidia-container1 nvidia-container-toolkit cudabox-host-driver";
    for (names, expected) in [
        (drivers, (true, true)),
        (driver_metapackages, (false, true)),
        (others, (false, false)),
    ] {
        for name in names.split_whitespace() {
            assert_eq!((is_driver(name), installs_driver(name)), expected, "{name}");
        }
    }
}

fn scan(bytes: &[u8]) -> std::io::Result<Vec<(String, String, Blob)>> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, bytes)?;
    let packages = scan_local_deb(file.path(), Blob::of(bytes), Arch::Amd64)?;
    Ok(packages
        .into_iter()
        .filter_map(|package| {
            package
                .file
                .clone()
                .map(|(path, blob)| (package.to_string(), path, blob))
        })
        .collect())
}

fn control(name: &str, arch: &str) -> String {
    format!(
        "Package: {name}\nVersion: 1.0-1\nArchitecture: {arch}\nDescription: short\n long\n .\n longer\n\n"
    )
}

#[test]
fn a_plain_deb_lists_its_own_package_with_any_compression() {
    for ending in ["", ".gz", ".xz", ".zst"] {
        let bytes = deb(&control("libcudnn8", "amd64"), &[], ending);
        assert_eq!(
            scan(&bytes).unwrap(),
            [("libcudnn8 1.0-1".into(), ".".into(), Blob::of(&bytes))]
        );
    }
}

#[test]
fn an_installer_lists_the_packages_of_its_embedded_repository() {
    let inner = Blob::of(b"inner");
    let index = format!(
        "Package: a\nVersion: 2\nArchitecture: all\nFilename: ./a.deb\nSize: 5\nSHA256: {}\n",
        inner.sha256
    );
    for (name, bytes) in [
        ("Packages", index.clone().into_bytes()),
        ("Packages.gz", gzip(index.as_bytes())),
    ] {
        let path = format!("./var/cudnn-local-repo-9.3.0/{name}");
        let installer = deb(
            &control("cudnn-local-repo-9.3.0", "amd64"),
            &[("./etc/a.list", b""), (&path, &bytes)],
            ".xz",
        );
        assert_eq!(
            scan(&installer).unwrap(),
            [(
                "a 2".into(),
                "var/cudnn-local-repo-9.3.0/a.deb".into(),
                inner
            )]
        );
    }
}

#[test]
fn an_unusable_deb_is_an_error() {
    let error_of = |bytes: &[u8]| scan(bytes).unwrap_err().to_string();
    assert_eq!(
        error_of(&deb(&control("a", "arm64"), &[], ".gz")),
        "it is not for amd64"
    );
    assert_eq!(
        error_of(&deb(&control("cuda-repo-local", "amd64"), &[], ".gz")),
        "it holds no index"
    );
    for bytes in [
        b"<html>Log in to download</html>",
        &b""[..],
        &deb(&control("a", "amd64"), &[], ".gz")[..150],
    ] {
        assert!(scan(bytes).is_err());
    }
}

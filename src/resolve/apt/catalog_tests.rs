//! Tests that a catalog holds the same packages as its index, and that a damaged one is rejected.
//!
//! A catalog is the package list of one apt index, in a form that is quick to search.

use std::fs;
use std::path::{Path, PathBuf};

use proptest::prelude::*;
use tempfile::TempDir;

use super::*;
use crate::formats::deb::{DebPackage, Origin};
use crate::model::Sha256;
use crate::model::facts::Arch::Amd64;
use crate::tests::seeded;

fn parse_catalog(index: &str) -> Catalog {
    Catalog::parse(index.as_bytes(), Origin::Debian, Amd64).unwrap()
}

#[track_caller]
fn assert_matches_index(catalog: &Catalog, index: &str) {
    let mut expected = DebPackage::parse_all(index, Origin::Debian, Amd64).unwrap();
    expected.sort_by(|a, b| a.name.cmp(&b.name));
    let mut names: Vec<_> = catalog.names().collect();
    names.dedup();
    assert_eq!(
        names
            .iter()
            .flat_map(|name| catalog.versions(name))
            .collect::<Vec<_>>(),
        expected
    );
    assert!(
        catalog.essentials().eq(expected
            .iter()
            .filter(|package| package.essential)
            .map(|package| &package.name))
    );
    for package in &expected {
        assert!(package.provides.iter().all(|provided| {
            catalog
                .providers(&provided.name)
                .any(|name| name == package.name)
        }));
    }
}

/// Returns the index in the fixture of format 1, and the path of the catalog that was made from it.
fn fixture() -> (String, PathBuf) {
    let cache = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/formats");
    let index = fs::read_to_string(cache.join("catalogs-v1/Packages")).unwrap();
    let path = Catalog::path(&cache, &Sha256::of(&index), Amd64);
    (index, path)
}

#[test]
fn a_catalog_of_format_1_opens_and_is_written_the_same() {
    let (index, path) = fixture();
    let folder = TempDir::new().unwrap();
    assert_matches_index(
        &Catalog::open(&path, Origin::Debian, Amd64).unwrap(),
        &index,
    );
    let again = folder.path().join(path.file_name().unwrap());
    parse_catalog(&index).save(&again);
    assert_eq!(
        fs::read_to_string(again).unwrap(),
        fs::read_to_string(path).unwrap()
    );
}

#[test]
fn a_catalog_that_is_changed_cut_or_misplaced_does_not_open() {
    let (_, path) = fixture();
    let folder = TempDir::new().unwrap();
    let intact = fs::read(&path).unwrap();
    let copy = folder.path().join(path.file_name().unwrap());
    let opens = |path: &Path, bytes: &[u8]| {
        fs::write(path, bytes).unwrap();
        Catalog::open(path, Origin::Debian, Amd64).is_some()
    };
    assert!(opens(&copy, &intact));
    assert!(!opens(
        &copy.with_file_name(format!("{}-amd64", Sha256::of("another"))),
        &intact
    ));
    for position in 0..intact.len() {
        assert!(!opens(&copy, &intact[..position]), "{position}");
        assert!(
            !opens(
                &copy,
                &[
                    &intact[..position],
                    &[intact[position] ^ 1],
                    &intact[position + 1..]
                ]
                .concat()
            ),
            "{position}"
        );
    }
}

#[test]
fn no_stanza_is_lost_between_batches() {
    let stanza = |position: usize| {
        let filler = "x".repeat(position * 37);
        let hash = Sha256::of("");
        format!(
            "Package: p{position}\nX: {filler}\nVersion: 1\nArchitecture: all\nFilename: f\nSize: 1\nSHA256: {hash}\n"
        )
    };
    let index = (1..400).map(stanza).collect::<Vec<_>>().join("\n");
    assert!(index.len() > 2 << 20);
    assert_matches_index(&parse_catalog(&index), &index);
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn a_catalog_has_the_same_packages_as_its_index(stanzas in prop::collection::vec(
        "Package: a[a+.-]{0,2}\nVersion: [12]\nArchitecture: (all|amd64|i386)\nFilename: f[ \té/]{0,2}g\nSize: 1\n\
         SHA256: [0a]{64}\n(Essential: yes\n)?(Provides: a[b+-]?(:i386)?( \\(= 1\\))?(,[ \t]b)?\n)?\
         (Depends: a,(\t|\n |\n\t)b\n)?(Breaks: b\t\\(<< 2\\)\n)?\n",
        0..8,
    )) {
        let index = stanzas.concat();
        assert_matches_index(&parse_catalog(&index), &index);
    }
}

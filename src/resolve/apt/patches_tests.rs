//! Tests the choice of patches on small hand-written indexes.

use super::patches::{PatchRequest, dependency_names, solve_patches};
use super::{AptSolution, Catalog, PackageIndex};
use crate::formats::deb::{DebPackage, Origin};
use crate::model::facts::Arch;
use crate::model::{Blob, Sha256};
use crate::plan::lock::Deb;

/// Parses lines of the form `NAME VERSION [DEPENDS]`.
fn packages(lines: &[&str], origin: Origin) -> Vec<DebPackage> {
    let stanzas = lines.iter().map(|line| {
        let words = Vec::from_iter(line.splitn(3, ' ').chain([""]));
        format!(
            "Package: {}\nVersion: {}\nDepends: {}\nArchitecture: all\nFilename: f\nSize: 1\nSHA256: {}\n\n",
            words[0],
            words[1],
            words[2],
            Sha256::of(line)
        )
    });
    DebPackage::parse_all(&String::from_iter(stanzas), origin, Arch::Amd64).unwrap()
}

/// Ubuntu's suites all have one origin, so only the catalog tells a security update.
fn index(base: &[&str], updates: &[&str], security: &[&str]) -> PackageIndex {
    let catalog = |lines| {
        Catalog::of(
            &packages(lines, Origin::Ubuntu),
            Origin::Ubuntu,
            Arch::Amd64,
        )
    };
    let mut security = catalog(security);
    security.is_security = true;
    let mut index = PackageIndex::default();
    index.add_packages(packages(base, Origin::Base));
    index.add_catalogs([catalog(updates), security]);
    index
}

fn in_base(index: &PackageIndex) -> AptSolution<'_> {
    let packages = index.packages_from(Origin::Base);
    packages.map(|it| (it.name.as_str(), it)).collect()
}

fn patched(index: &PackageIndex, held: &str, request: PatchRequest) -> (String, Vec<String>) {
    let (solution, refused) = solve_patches(index, &in_base(index), |it| it.name == held, request);
    let packages = Vec::from_iter(solution.values().map(ToString::to_string));
    (packages.join(", "), refused)
}

const SECURITY: PatchRequest = PatchRequest {
    earlier: &[],
    takes_security_updates: true,
    newest: &[],
};

#[test]
fn a_security_update_moves_only_what_it_must() {
    let index = index(
        &["ssl 1", "ssl-dev 1 ssl (= 1)", "tz 1", "new 5"],
        &[
            "ssl 3",
            "ssl-dev 3 ssl (= 3)",
            "ssl-dev 2 ssl (= 2)",
            "tz 2",
            "extra 1",
        ],
        &["ssl 2 extra", "new 4", "absent 1"],
    );
    let (packages, refused) = patched(&index, "", SECURITY);
    assert_eq!(packages, "extra 1, new 5, ssl 2, ssl-dev 2, tz 1");
    assert_eq!(refused, [""; 0]);
    let (packages, _) = patched(&index, "", PatchRequest::default());
    assert_eq!(packages, "new 5, ssl 1, ssl-dev 1, tz 1");
}

#[test]
fn a_held_package_keeps_out_only_the_updates_that_it_conflicts_with() {
    let index = index(
        &["ssl 1", "ssl-dev 1 ssl (= 1)", "zlib 1"],
        &[],
        &["ssl 2", "ssl-dev 2 ssl (= 2)", "zlib 2"],
    );
    let (packages, refused) = patched(&index, "ssl-dev", SECURITY);
    assert_eq!(packages, "ssl 1, ssl-dev 1, zlib 2");
    assert_eq!(refused, ["ssl 2", "ssl-dev 2"]);
}

#[test]
fn a_patch_stays_and_a_lost_one_takes_the_smallest_step() {
    let patch = |name: &str| Deb {
        name: name.parse().unwrap(),
        version: "2".parse().unwrap(),
        layer: String::new(),
        source: Origin::Ubuntu,
        repository: None,
        path: "f".parse().unwrap(),
        blob: Blob::of(&[]),
    };
    let index = index(
        &["kept 1", "lost 1", "named 1"],
        &["kept 2", "lost 4", "named 4"],
        &["kept 3", "lost 3", "named 3"],
    );
    let request = PatchRequest {
        earlier: &["kept", "lost", "unneeded"].map(patch),
        takes_security_updates: false,
        newest: &["named".into()],
    };
    assert_eq!(patched(&index, "", request).0, "kept 2, lost 3, named 4");
}

#[test]
fn a_version_that_the_mirror_has_lost_still_follows_its_sibling() {
    let mut index = index(
        &["ssl 1"],
        &["ssl-dev 2 ssl (= 2), absent (>= 9) | ssl"],
        &["ssl 2"],
    );
    let listed = index.versions("ssl-dev").first();
    let version = "1".parse().unwrap();
    let lost = DebPackage::stand_in("ssl-dev", &version, Origin::Ubuntu, Arch::Amd64, listed);
    index.add_packages([lost]);
    let mut installed = in_base(&index);
    installed.insert("ssl-dev", &index.versions("ssl-dev")[1]);

    let (solution, _) = solve_patches(&index, &installed, |_| false, SECURITY);
    assert_eq!(solution["ssl-dev"].to_string(), "ssl-dev 2");
    assert_eq!(dependency_names(&index, &solution)["ssl-dev"], "ssl");
}

//! Compares the solver with real apt, which must accept each solution and must find none where
//! cudabox finds none.
//!
//! apt only simulates, in a temporary folder, on the same stanzas that cudabox read.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::io::{self, Write};
use std::process::Command;

use jiff::Timestamp;
use proptest::prelude::*;
use proptest::sample::Index as Pick;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use tempfile::TempDir;

use super::*;
use crate::files;
use crate::formats::deb::{DebPackage, Origin, Relation, ReleaseFile, unverified_text};
use crate::formats::decompress;
use crate::model::facts::{Arch, Distro};
use crate::model::{Cause, PLACEHOLDER_CONTROL, is_driver};
use crate::plan::public_sources::{components, suites};
use crate::tests::deb_fixtures::context_with_cache;
use crate::tests::{seeded, skip};

const SET_COUNT: usize = 200;

/// An apt configuration in a temporary folder, with one repository and one dpkg status file.
struct SimulatedApt(TempDir);

impl SimulatedApt {
    fn new(packages: &str, status: &str) -> Self {
        let apt = Self(TempDir::new().unwrap());
        let root = apt.0.path().display();
        let config = format!(
            "Dir \"{root}\"; Dir::State::status \"{root}/status\"; APT::Architecture amd64; APT::Architectures amd64;
             APT::Install-Recommends false; Debug::NoLocking true;\n"
        );
        for (path, text) in [
            ("config", config.as_str()),
            ("status", status),
            (
                "etc/apt/sources.list",
                "deb [trusted=yes] file:/repository ./\n",
            ),
            ("var/lib/apt/lists/_repository_._Packages", packages),
            ("var/cache/apt/archives/partial/.keep", ""),
        ] {
            files::write_atomically(&apt.0.path().join(path), text.as_bytes()).unwrap();
        }
        apt
    }

    /// Returns the packages that apt would install, or its output if it fails. It may not remove
    /// any.
    fn simulate(&self, command: &str, packages: &[String]) -> Result<Vec<String>, String> {
        let mut apt = Command::new("apt-get");
        apt.env("APT_CONFIG", self.0.path().join("config"))
            .env("LC_ALL", "C");
        let output = apt
            .args(["--simulate", "--no-remove", command])
            .args(packages)
            .output()
            .unwrap();
        let output_text =
            String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        let names = output_text
            .lines()
            .filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next());
        if output.status.success() {
            Ok(names.map(str::to_owned).collect())
        } else {
            Err(output_text)
        }
    }
}

/// Returns an index's stanzas by `NAME VERSION`, which is how a [`DebPackage`] is displayed.
fn stanzas(text: &str) -> HashMap<String, &str> {
    let field = |stanza: &str, name| {
        stanza
            .lines()
            .find_map(|line| line.strip_prefix(name))
            .map(str::to_owned)
    };
    let key = |stanza| {
        Some(format!(
            "{} {}",
            field(stanza, "Package: ")?,
            field(stanza, "Version: ")?
        ))
    };
    text.split("\n\n")
        .filter_map(|stanza| Some((key(stanza)?, stanza.trim())))
        .collect()
}

fn as_status<'a>(stanzas: impl Iterator<Item = &'a str>) -> String {
    stanzas
        .map(|stanza| format!("{stanza}\nStatus: install ok installed\n\n"))
        .collect()
}

fn problem_for(names: &[String]) -> AptProblem {
    AptProblem {
        requested: names.iter().map(|name| Relation::any(name)).collect(),
        ..AptProblem::default()
    }
}

fn random_sets(names: &[&str], count: usize) -> Vec<Vec<String>> {
    let sets = prop::collection::vec(prop::collection::vec(any::<Pick>(), 1..=8), count);
    let sets = sets
        .new_tree(&mut TestRunner::new(seeded(1)))
        .unwrap()
        .current();
    sets.iter()
        .map(|set| set.iter().map(|pick| pick.get(names).to_string()).collect())
        .collect()
}

/// Checks each set of packages against apt, and returns how many had a solution. `index` must hold
/// `packages` and the installed packages in `status`.
fn compare_with_apt(
    title: &str,
    index: &PackageIndex,
    packages: &str,
    status: &str,
    sets: &[Vec<String>],
) -> usize {
    let full_apt = SimulatedApt::new(packages, status);
    let available = stanzas(packages);
    let mut counts = BTreeMap::<_, usize>::new();
    let mut chosen = 0;
    for set in sets {
        let outcome = match solve(index, &problem_for(set)) {
            Ok(solution) => {
                let new: Vec<_> = solution
                    .values()
                    .filter(|package| package.origin != Origin::Base)
                    .collect();
                assert!(
                    !new.iter().any(|package| is_driver(&package.name)),
                    "{set:?}"
                );
                assert!(
                    set.iter().all(|name| solution.contains_key(name.as_str())),
                    "{set:?}"
                );
                // apt sees only the chosen packages, so it can neither add to the solution nor
                // repair it.
                let only: String = new
                    .iter()
                    .map(|package| format!("{}\n\n", available[&package.to_string()]))
                    .collect();
                let exact: Vec<_> = new
                    .iter()
                    .map(|package| format!("{}={}", package.name, package.version))
                    .collect();
                let installed = SimulatedApt::new(&only, status).simulate("install", &exact);
                assert_eq!(installed.map(|names| names.len()), Ok(new.len()), "{set:?}");
                chosen += new.len();
                "solved, and accepted by apt"
            }
            Err(why) => match full_apt.simulate("install", set) {
                Ok(names) if names.iter().any(|name| is_driver(name)) => {
                    "refused, where apt installs a driver"
                }
                Ok(_) => panic!("apt installs {set:?}, but:\n{why}"),
                Err(output_text) if output_text.contains("remove is disabled") => {
                    "refused, where apt removes part of the base"
                }
                Err(output_text) => {
                    assert!(
                        output_text.contains("unmet dependencies"),
                        "{set:?}: {output_text}"
                    );
                    "refused by both"
                }
            },
        };
        *counts.entry(outcome).or_default() += 1;
    }
    writeln!(
        io::stderr(),
        "{title}: {} sets, {chosen} packages chosen: {counts:?}",
        sets.len()
    )
    .unwrap();
    counts
        .get("solved, and accepted by apt")
        .copied()
        .unwrap_or(0)
}

fn fixture(name: &str) -> String {
    let file = fs::File::open(format!("tests/fixtures/indexes/{name}.xz")).unwrap();
    io::read_to_string(decompress(".xz", file).unwrap()).unwrap()
}

#[test]
fn apt_refuses_an_incomplete_set() {
    if skip::lacks_program("apt-get") {
        return;
    }
    let nvidia = fixture("nvidia-Packages");
    let status = fixture("base-status");
    let verdict = SimulatedApt::new(&nvidia, &status)
        .simulate("install", &["cuda-nvcc-13-0=13.0.88-1".into()]);
    assert!(verdict.unwrap_err().contains("build-essential"));
}

#[test]
fn apt_agrees_on_nvidias_index() {
    if skip::lacks_program("apt-get") {
        return;
    }
    let [nvidia, ubuntu, status] =
        ["nvidia-Packages", "ubuntu-Packages", "base-status"].map(fixture);
    let mut index = PackageIndex::default();
    for (text, origin) in [
        (&nvidia, Origin::Nvidia),
        (&ubuntu, Origin::Ubuntu),
        (&status, Origin::Base),
    ] {
        let packages = DebPackage::parse_all(text, origin, Arch::Amd64).unwrap();
        assert_eq!(packages.len(), stanzas(text).len());
        index.add_packages(packages);
    }
    let names: Vec<_> = index
        .names()
        .filter(|name| index.nvidia_versions(name).next().is_some())
        .collect();
    let mut sets = random_sets(&names, SET_COUNT);
    sets.push(names.iter().map(ToString::to_string).collect());
    let solved = compare_with_apt(
        "NVIDIA's index",
        &index,
        &format!("{nvidia}\n{ubuntu}"),
        &status,
        &sets,
    );
    assert_eq!(
        solved,
        sets.len(),
        "these packages were all installed on one machine"
    );
}

#[tokio::test]
async fn apt_agrees_on_debians_index() {
    if skip::lacks_program("apt-get") {
        return;
    }
    let cache = TempDir::new().unwrap();
    let context = &context_with_cache(cache.path(), false);
    let os = Distro::find("debian 12").unwrap();
    let arch = Arch::Amd64;
    let mirrors = &Mirrors::new(&context.settings, os, arch, &[], Timestamp::now());
    if mirrors.is_snapshot {
        return skip::unavailable("this machine names no Debian mirror: set CUDABOX_DEBIAN_MIRROR");
    }
    let available = match (Repositories {
        context,
        mirrors,
        os,
        arch,
    })
    .distro()
    .await
    {
        Err(error) if error.has_cause(Cause::Network) => {
            return skip::unavailable(&error.finding.message);
        }
        packages => packages.unwrap(),
    };

    // Read the same indexes as text, from the cache that has just been filled.
    let cached = context_with_cache(cache.path(), true);
    let mut text = String::new();
    for (origin, suite) in suites(os) {
        let signed = cached
            .store
            .fetch_latest(
                &mirrors
                    .root(origin)
                    .join(&format!("dists/{suite}/InRelease")),
            )
            .await;
        let Ok(signed) = signed else { continue };
        let release = ReleaseFile::parse(&unverified_text(&signed).unwrap()).unwrap();
        let indexes = components(os.family)
            .iter()
            .filter_map(|component| release.packages(&format!("{component}/binary-{arch}/")));
        for (name, blob) in indexes {
            let file = fs::File::open(cached.store.path(&blob.sha256)).unwrap();
            text += &(io::read_to_string(decompress(&name, file).unwrap()).unwrap() + "\n");
        }
    }
    assert_eq!(
        available.iter().flat_map(Catalog::names).count(),
        text.lines()
            .filter(|line| line.starts_with("Package: "))
            .count()
    );

    // The base is a bootstrap without the security updates, so that some sets must upgrade it.
    let mut index = PackageIndex::default();
    let (released, fixes): (Vec<_>, Vec<_>) = available
        .into_iter()
        .partition(|catalog| catalog.origin == Origin::Debian);
    index.add_catalogs(released);
    let essential = index.essentials().chain(["apt"]).map(String::from);
    let base = solve(&index, &problem_for(&essential.collect::<Vec<_>>())).unwrap();
    let by_version = stanzas(&text);
    let placeholder = PLACEHOLDER_CONTROL.join("\n");
    let status = as_status(
        base.values()
            .map(|package| by_version[&package.to_string()])
            .chain([placeholder.as_str()]),
    );
    SimulatedApt::new("", &status)
        .simulate("check", &[])
        .unwrap();
    index.add_catalogs(fixes);
    index.add_packages(DebPackage::parse_all(&status, Origin::Base, arch).unwrap());

    let names: Vec<_> = index.names().collect();
    assert!(
        compare_with_apt(
            "Debian 12",
            &index,
            &text,
            &status,
            &random_sets(&names, SET_COUNT)
        ) > SET_COUNT / 2
    );

    // Packages from the whole archive seldom conflict, so these are picked from likely ones.
    let is_likely_to_conflict = |name: &&str| {
        let package = &index.versions(name)[0];
        let excludes = |provided: &Relation| {
            package
                .conflicts()
                .unwrap()
                .contains(&Relation::any(&provided.name))
        };
        name.contains("nvidia")
            || package
                .provides
                .iter()
                .any(|provided| excludes(provided) && index.names_for(provided).count() > 2)
    };
    let sets = random_sets(
        &Vec::from_iter(names.iter().copied().filter(is_likely_to_conflict)),
        40,
    );
    let halved: Vec<_> = sets
        .into_iter()
        .map(|set| set[..set.len().div_ceil(2)].to_vec())
        .collect();
    assert!(
        compare_with_apt(
            "Debian 12, contested names",
            &index,
            &text,
            &status,
            &halved
        ) > 0
    );

    let toolkit = [
        "nvidia-cuda-toolkit",
        "nvidia-cuda-dev",
        "nvidia-cuda-gdb",
        "nsight-systems",
        "nsight-compute",
    ];
    assert_eq!(
        compare_with_apt(
            "Debian 12's own CUDA",
            &index,
            &text,
            &status,
            &[toolkit.map(String::from).into()]
        ),
        1
    );
}

//! Real apt as the judge: it must accept each solution, and must find none where cudabox finds none.
//!
//! apt only simulates, in a folder of its own, on the very stanzas that cudabox read.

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
use crate::formats::deb::{Origin, Package, Relation, Release, unverified_text};
use crate::formats::decompress;
use crate::model::facts::{Arch, Distro};
use crate::model::{Cause, PLACEHOLDER_CONTROL, is_driver};
use crate::plan::public_sources::{components, suites};
use crate::tests::deb_fixtures::{context, installed, skip};
use crate::tests::seeded;

const SETS: usize = 200;

struct Apt(TempDir);

impl Apt {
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
            ("etc/apt/sources.list", "deb [trusted=yes] file:/repository ./\n"),
            ("var/lib/apt/lists/_repository_._Packages", packages),
            ("var/cache/apt/archives/partial/.keep", ""),
        ] {
            crate::files::write_atomically(&apt.0.path().join(path), text.as_bytes()).unwrap();
        }
        apt
    }

    /// What it would install, or why it would not. It may remove nothing.
    fn get(&self, command: &str, packages: &[String]) -> Result<Vec<String>, String> {
        let mut apt = Command::new("apt-get");
        apt.env("APT_CONFIG", self.0.path().join("config")).env("LC_ALL", "C");
        let output = apt.args(["--simulate", "--no-remove", command]).args(packages).output().unwrap();
        let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        let names = said.lines().filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next());
        if output.status.success() { Ok(names.map(str::to_owned).collect()) } else { Err(said) }
    }
}

/// An index's stanzas by `NAME VERSION`, as a [`Package`] prints.
fn stanzas(text: &str) -> HashMap<String, &str> {
    let field = |stanza: &str, name| stanza.lines().find_map(|line| line.strip_prefix(name)).map(str::to_owned);
    let key = |stanza| Some(format!("{} {}", field(stanza, "Package: ")?, field(stanza, "Version: ")?));
    text.split("\n\n").filter_map(|stanza| Some((key(stanza)?, stanza.trim()))).collect()
}

fn as_status<'a>(stanzas: impl Iterator<Item = &'a str>) -> String {
    stanzas.map(|stanza| format!("{stanza}\nStatus: install ok installed\n\n")).collect()
}

fn wanting(names: &[String]) -> Problem {
    Problem { wanted: names.iter().map(|name| Relation::any(name)).collect(), ..Problem::default() }
}

fn random_sets(names: &[&str], count: usize) -> Vec<Vec<String>> {
    let sets = prop::collection::vec(prop::collection::vec(any::<Pick>(), 1..=8), count);
    let sets = sets.new_tree(&mut TestRunner::new(seeded(1))).unwrap().current();
    sets.iter().map(|set| set.iter().map(|pick| pick.get(names).to_string()).collect()).collect()
}

/// Counts how each set went. `index` is `packages` with the base `status`.
fn compare(title: &str, index: &Index, packages: &str, status: &str, sets: &[Vec<String>]) -> usize {
    let (whole, offered) = (Apt::new(packages, status), stanzas(packages));
    let (mut counts, mut chosen) = (BTreeMap::<_, usize>::new(), 0);
    for set in sets {
        let outcome = match solve(index, &wanting(set)) {
            Ok(solution) => {
                let new: Vec<_> = solution.values().filter(|package| package.origin != Origin::Base).collect();
                assert!(!new.iter().any(|package| is_driver(&package.name)), "{set:?}");
                assert!(set.iter().all(|name| solution.contains_key(name.as_str())), "{set:?}");
                // Offered nothing else, apt can neither add to the solution nor mend it.
                let only: String = new.iter().map(|package| format!("{}\n\n", offered[&package.to_string()])).collect();
                let exact: Vec<_> = new.iter().map(|package| format!("{}={}", package.name, package.version)).collect();
                let installed = Apt::new(&only, status).get("install", &exact);
                assert_eq!(installed.map(|names| names.len()), Ok(new.len()), "{set:?}");
                chosen += new.len();
                "solved, and accepted by apt"
            }
            Err(why) => match whole.get("install", set) {
                Ok(names) if names.iter().any(|name| is_driver(name)) => "refused, where apt installs a driver",
                Ok(_) => panic!("apt installs {set:?}, but:\n{why}"),
                Err(said) if said.contains("remove is disabled") => "refused, where apt removes part of the base",
                Err(said) => {
                    assert!(said.contains("unmet dependencies"), "{set:?}: {said}");
                    "refused by both"
                }
            },
        };
        *counts.entry(outcome).or_default() += 1;
    }
    writeln!(io::stderr(), "{title}: {} sets, {chosen} packages chosen: {counts:?}", sets.len()).unwrap();
    counts.get("solved, and accepted by apt").copied().unwrap_or(0)
}

fn fixture(name: &str) -> String {
    let file = fs::File::open(format!("tests/fixtures/indexes/{name}.xz")).unwrap();
    io::read_to_string(decompress(".xz", file).unwrap()).unwrap()
}

#[test]
fn the_judge_refuses_what_is_incomplete() {
    if !installed("apt-get") {
        return;
    }
    let (nvidia, status) = (fixture("nvidia-Packages"), fixture("base-status"));
    let verdict = Apt::new(&nvidia, &status).get("install", &["cuda-nvcc-13-0=13.0.88-1".into()]);
    assert!(verdict.unwrap_err().contains("build-essential"));
}

#[test]
fn apt_agrees_on_nvidias_index() {
    if !installed("apt-get") {
        return;
    }
    let [nvidia, ubuntu, status] = ["nvidia-Packages", "ubuntu-Packages", "base-status"].map(fixture);
    let mut index = Index::default();
    for (text, origin) in [(&nvidia, Origin::Nvidia), (&ubuntu, Origin::Ubuntu), (&status, Origin::Base)] {
        let packages = Package::parse_all(text, origin, Arch::Amd64).unwrap();
        assert_eq!(packages.len(), stanzas(text).len());
        index.add(packages);
    }
    let names: Vec<_> = index.names().filter(|name| index.nvidias(name).next().is_some()).collect();
    let mut sets = random_sets(&names, SETS);
    sets.push(names.iter().map(ToString::to_string).collect());
    let solved = compare("NVIDIA's index", &index, &format!("{nvidia}\n{ubuntu}"), &status, &sets);
    assert_eq!(solved, sets.len(), "these packages were all installed on one machine");
}

#[tokio::test]
async fn apt_agrees_on_debians_index() {
    if !installed("apt-get") {
        return;
    }
    let cache = TempDir::new().unwrap();
    let (context, os, arch) = (&context(cache.path(), false), Distro::find("debian 12").unwrap(), Arch::Amd64);
    let mirrors = &Mirrors::new(&context.settings, os, arch, &[], Timestamp::now());
    if mirrors.is_snapshot {
        return skip("this machine names no Debian mirror: set CUDABOX_DEBIAN_MIRROR");
    }
    let offered = match (Repositories { context, mirrors, os, arch }).distro().await {
        Err(error) if error.is(Cause::Network) => return skip(&error.finding.message),
        packages => packages.unwrap(),
    };

    // The same indexes as text, from the cache that has just been filled.
    let (cached, mut text) = (crate::tests::deb_fixtures::context(cache.path(), true), String::new());
    for (origin, suite) in suites(os) {
        let signed = cached.store.latest(&mirrors.root(origin).join(&format!("dists/{suite}/InRelease"))).await;
        let Ok(signed) = signed else { continue };
        let release = Release::parse(&unverified_text(&signed).unwrap()).unwrap();
        let indexes = components(os.family).iter().filter_map(|it| release.packages(&format!("{it}/binary-{arch}/")));
        for (name, blob) in indexes {
            let file = fs::File::open(cached.store.path(&blob.sha256)).unwrap();
            text += &(io::read_to_string(decompress(&name, file).unwrap()).unwrap() + "\n");
        }
    }
    assert_eq!(
        offered.iter().flat_map(Catalog::names).count(),
        text.lines().filter(|line| line.starts_with("Package: ")).count()
    );

    // The base is what a bootstrap gives, from before the security updates, so that some sets must upgrade it.
    let mut index = Index::default();
    let (released, fixes): (Vec<_>, Vec<_>) = offered.into_iter().partition(|it| it.origin == Origin::Debian);
    index.offer(released);
    let essential = index.essentials().chain(["apt"]).map(String::from);
    let base = solve(&index, &wanting(&essential.collect::<Vec<_>>())).unwrap();
    let (by_version, placeholder) = (stanzas(&text), PLACEHOLDER_CONTROL.join("\n"));
    let status = as_status(base.values().map(|it| by_version[&it.to_string()]).chain([placeholder.as_str()]));
    Apt::new("", &status).get("check", &[]).unwrap();
    index.offer(fixes);
    index.add(Package::parse_all(&status, Origin::Base, arch).unwrap());

    let names: Vec<_> = index.names().collect();
    assert!(compare("Debian 12", &index, &text, &status, &random_sets(&names, SETS)) > SETS / 2);

    // Packages picked from the whole archive seldom clash, so these are picked from those that are apt to.
    let contested = |name: &&str| {
        let package = &index.versions(name)[0];
        let excludes = |it: &Relation| package.conflicts().unwrap().contains(&Relation::any(&it.name));
        name.contains("nvidia") || package.provides.iter().any(|it| excludes(it) && index.names_for(it).count() > 2)
    };
    let sets = random_sets(&Vec::from_iter(names.iter().copied().filter(contested)), 40);
    let halved: Vec<_> = sets.into_iter().map(|set| set[..set.len().div_ceil(2)].to_vec()).collect();
    assert!(compare("Debian 12, contested names", &index, &text, &status, &halved) > 0);

    let toolkit = ["nvidia-cuda-toolkit", "nvidia-cuda-dev", "nvidia-cuda-gdb", "nsight-systems", "nsight-compute"];
    assert_eq!(compare("Debian 12's own CUDA", &index, &text, &status, &[toolkit.map(String::from).into()]), 1);
}

//! Tests the solver on small hand-written indexes, and against a brute-force search.

use std::collections::BTreeMap;

use proptest::prelude::*;

use super::*;
use crate::formats::deb::{DebPackage, Origin, Relation};
use crate::model::facts::Arch;
use crate::model::{DebVersion, PLACEHOLDER_CONTROL, Sha256, is_driver};
use crate::tests::deb_fixtures::read_third_party_file;
use crate::tests::seeded;

/// Builds an index. Each line is `NAME VERSION [base|nvidia]`, followed by fields after semicolons.
fn index(lines: &[impl AsRef<str>]) -> PackageIndex {
    let mut index = PackageIndex::default();
    for line in lines {
        let (head, fields) = line
            .as_ref()
            .split_once("; ")
            .unwrap_or((line.as_ref(), ""));
        let words: Vec<_> = head.split(' ').collect();
        let origin = match words.get(2) {
            Some(&"base") => Origin::Base,
            Some(&"nvidia") => Origin::Nvidia,
            _ => Origin::Debian,
        };
        let name = words[0];
        let version = words[1];
        let hash = Sha256::of(head);
        let fields = fields.replace("; ", "\n");
        let stanza = format!(
            "Package: {name}\nVersion: {version}\nArchitecture: all\nFilename: f\nSize: 1\nSHA256: {hash}\n{fields}\n"
        );
        index.add_packages(DebPackage::parse_all(&stanza, origin, Arch::Amd64).unwrap());
    }
    assert_eq!(
        index
            .names()
            .map(|name| index.versions(name).len())
            .sum::<usize>(),
        lines.len()
    );
    index
}

fn request(relations: &str) -> AptProblem {
    AptProblem {
        requested: Relation::parse_field(relations, Arch::Amd64)
            .unwrap()
            .concat(),
        ..AptProblem::default()
    }
}

fn versions(text: &str) -> BTreeMap<String, DebVersion> {
    let pairs = text.split(", ").map(|pair| pair.split_once(' ').unwrap());
    pairs
        .map(|(name, version)| (name.into(), version.parse().unwrap()))
        .collect()
}

fn solve_to_text(lines: &[&str], problem: AptProblem) -> Result<String, String> {
    Ok(solve(&index(lines), &problem)?
        .values()
        .map(ToString::to_string)
        .collect::<Vec<_>>()
        .join(", "))
}

#[track_caller]
fn assert_solution(lines: &[&str], problem: AptProblem, expected: &str) {
    assert_eq!(solve_to_text(lines, problem).unwrap(), expected);
}

#[test]
fn depends_and_pre_depends_are_followed_through_cycles_but_recommends_are_not() {
    let lines = [
        "a 1; Pre-Depends: b; Depends: c:any; Recommends: d",
        "b 1; Depends: a",
        "c 1",
        "d 1",
    ];
    assert_solution(&lines, request("a"), "a 1, b 1, c 1");
}

#[test]
fn the_first_working_alternative_is_chosen_unless_another_is_already_present() {
    let lines = [
        "a 1; Depends: gone | broken | z | y",
        "broken 1; Depends: gone",
        "y 1",
        "z 1",
    ];
    assert_solution(&lines, request("a"), "a 1, z 1");
    assert_solution(&lines, request("a, y"), "a 1, y 1");
    assert_solution(
        &["a 1; Depends: z | y", "y 1 base", "z 1"],
        request("a"),
        "a 1, y 1",
    );
}

#[test]
fn a_provided_name_meets_a_bound_only_with_a_version() {
    let lines = [
        "a 1; Depends: v (>= 2)",
        "bare 9; Provides: v",
        "old 9; Provides: v (= 1)",
        "right 1; Provides: v (= 2)",
    ];
    assert_solution(&lines, request("a"), "a 1, right 1");
    assert_solution(&lines, request("v (= 1)"), "old 9");
}

#[test]
fn a_real_package_comes_before_its_providers() {
    assert_solution(
        &["a 1; Depends: real", "other 1; Provides: real", "real 1"],
        request("a"),
        "a 1, real 1",
    );
    assert_solution(
        &["other 1 base; Provides: real", "real 1"],
        request("real"),
        "other 1, real 1",
    );
}

#[test]
fn conflicts_and_breaks_rule_versions_out() {
    assert_solution(
        &["a 1; Breaks: b (>= 2)", "b 1", "b 2"],
        request("b, a"),
        "a 1, b 1",
    );
    assert_solution(
        &["a 1; Conflicts: b:i386", "b 1"],
        request("a, b"),
        "a 1, b 1",
    );
    assert_solution(
        &["a 1; Conflicts: v (<< 2)", "b 1; Provides: v"],
        request("a, b"),
        "a 1, b 1",
    );
    let exclusive = [
        "x 1; Provides: cudnn; Conflicts: cudnn",
        "y 1; Provides: cudnn; Conflicts: cudnn",
    ];
    assert_solution(&exclusive, request("x"), "x 1");
    assert!(solve_to_text(&exclusive, request("x, y")).is_err());
}

#[test]
fn the_newest_version_that_fits_is_taken_and_nvidias_before_the_distros() {
    let lines = [
        "dev 9; Depends: lib (= 9)",
        "dev 10; Depends: lib (= 10)",
        "lib 10",
        "lib 9",
        "lib 11",
    ];
    assert_solution(&lines, request("dev"), "dev 10, lib 10");
    assert_solution(&lines, request("dev, lib (<< 10)"), "dev 9, lib 9");
    assert_solution(
        &["nccl 3", "nccl 1 nvidia", "nccl 2 nvidia"],
        request("nccl"),
        "nccl 2",
    );
}

#[test]
fn base_packages_are_upgraded_only_when_needed_and_never_removed_or_downgraded() {
    let lines = [
        "libc 2 base",
        "libc 1",
        "libc 3",
        "bin 2 base; Depends: libc (= 2)",
        "bin 3; Depends: libc (= 3)",
        "easy 1; Depends: libc",
        "new 1; Depends: libc (>= 3)",
        "rival 1; Conflicts: bin",
    ];
    assert_solution(&lines, request("easy, libc"), "bin 2, easy 1, libc 2");
    assert_solution(&lines, request("new"), "bin 3, libc 3, new 1");
    assert!(solve_to_text(&lines, request("rival")).is_err());
    assert!(
        solve_to_text(&lines, request("libc (= 1)"))
            .unwrap_err()
            .contains("the base image has")
    );
    let same = index(&["a 1", "a 1 base"]);
    assert_eq!(
        solve(&same, &request("a (= 1)")).unwrap()["a"].origin,
        Origin::Base
    );
}

#[test]
fn a_pin_fixes_a_version_without_asking_for_the_package() {
    let lines = [
        "meta 1; Depends: part (>= 2)",
        "part 1",
        "part 2",
        "part 3",
        "unused 1",
    ];
    let pinned = |pins| AptProblem {
        pinned: versions(pins),
        ..request("meta")
    };
    assert_solution(&lines, pinned("part 2, unused 1"), "meta 1, part 2");
    assert!(
        solve_to_text(&lines, pinned("part 1"))
            .unwrap_err()
            .contains("the recipe needs version 1")
    );
}

#[test]
fn previous_versions_change_only_when_required() {
    let lines = [
        "a 1; Depends: lib, x | y",
        "a 2",
        "b 1; Depends: lib (>= 2)",
        "lib 1",
        "lib 2",
        "x 1",
        "y 1",
        "y 2",
    ];
    let again = |requested| AptProblem {
        preferred: versions("a 1, dropped 1, lib 1, y 1"),
        ..request(requested)
    };
    assert_solution(&lines, again("a"), "a 1, lib 1, y 1");
    assert_solution(&lines, again("a, b"), "a 1, b 1, lib 2, y 1");
    assert_solution(&lines, again("y"), "y 1");
    let lines = [
        "a 1; Depends: x (>= 2) | y, x | z",
        "x 1",
        "x 2",
        "y 1",
        "z 1",
    ];
    assert_solution(
        &lines,
        AptProblem {
            preferred: versions("a 1, x 1, y 1"),
            ..request("a")
        },
        "a 1, x 1, y 1",
    );
}

#[test]
fn a_driver_is_never_chosen() {
    let lines = [
        "cuda 1; Depends: cuda-drivers",
        "cuda-drivers 1",
        "a 1; Depends: cuda-drivers | stub",
        "stub 1",
    ];
    assert_solution(&lines, request("a"), "a 1, stub 1");
    insta::assert_snapshot!(solve_to_text(&lines, request("cuda")).unwrap_err(), @r"
    The following packages are incompatible
    └─ cuda cannot be installed because there are no viable options:
       └─ cuda 1 would require
          └─ cuda-drivers, which cannot be installed because there are no viable options:
             └─ cuda-drivers 1 is excluded because it is part of the driver
    ");
    assert!(
        solve_to_text(
            &lines,
            AptProblem {
                pinned: versions("cuda-drivers 1"),
                ..request("cuda-drivers")
            }
        )
        .is_err()
    );
    assert_solution(
        &["libcuda1 1 base", "a 1; Depends: libcuda1"],
        request("a"),
        "a 1, libcuda1 1",
    );
}

#[test]
fn the_placeholder_stands_in_for_the_drivers_libraries() {
    let mut index = index(&[
        "dev 1; Depends: libcuda1 (>= 520) | libcuda.so.1 (>= 520), libnvidia-ml1",
        "libcuda1 535",
    ]);
    assert!(solve(&index, &request("dev")).is_err());
    index.add_packages(
        DebPackage::parse_all(&PLACEHOLDER_CONTROL.join("\n"), Origin::Base, Arch::Amd64).unwrap(),
    );
    assert_eq!(
        Vec::from_iter(solve(&index, &request("dev")).unwrap().into_keys()),
        ["cudabox-host-driver", "dev"]
    );
}

#[test]
fn a_failure_explains_the_chain_of_dependencies() {
    let lines = [
        "a 1; Depends: b",
        "b 1; Depends: gone (>= 2)",
        "odd 1; Depends: b (about 1)",
    ];
    insta::assert_snapshot!(solve_to_text(&lines, request("a")).unwrap_err(), @r"
    a cannot be installed because there are no viable options:
    └─ a 1 would require
       └─ b, which cannot be installed because there are no viable options:
          └─ b 1 would require
             └─ gone (>= 2), for which no candidates were found.
    ");
    assert!(
        solve_to_text(&lines, request("odd"))
            .unwrap_err()
            .contains("is not a dependency")
    );
}

#[test]
fn real_base_images_parse_fully_and_need_no_extra_packages() {
    for name in ["ubuntu-22.04-image-amd64", "ubuntu-24.04-debootstrap-amd64"] {
        let Some(bytes) = read_third_party_file(&format!("dpkg/{name}.status")) else {
            return;
        };
        let text = String::from_utf8(bytes).unwrap();
        let mut index = PackageIndex::default();
        index.add_packages(DebPackage::parse_all(&text, Origin::Base, Arch::Amd64).unwrap());
        assert_eq!(
            solve(&index, &AptProblem::default()).unwrap().len(),
            text.matches("ok installed\n").count()
        );
    }
}

const NAMES: [&str; 5] = ["a", "b", "c", "d", "libcuda1"];

/// Returns true if `chosen` solves `problem`, without using the solver.
fn is_valid(index: &PackageIndex, problem: &AptProblem, chosen: &[&DebPackage]) -> bool {
    let is_met = |relation: &Relation| chosen.iter().any(|package| package.satisfies(relation));
    let is_installable = |package: &&DebPackage| {
        let conflicts_with = |relation| {
            chosen
                .iter()
                .any(|other| other.name != package.name && other.satisfies(relation))
        };
        let allowed = match (
            problem.pinned.get(&package.name),
            index.installed(&package.name),
        ) {
            (Some(pin), _) => *pin == package.version,
            (None, base) => base.is_none_or(|base| base.version <= package.version),
        };
        allowed
            && (package.origin == Origin::Base || !is_driver(&package.name))
            && package
                .depends()
                .unwrap()
                .iter()
                .all(|group| group.iter().any(is_met))
            && !package.conflicts().unwrap().iter().any(conflicts_with)
    };
    let has = |name: &str| chosen.iter().find(|package| package.name == name);
    let is_request_met = |requested: &Relation| match index.versions(&requested.name) {
        [] => is_met(requested),
        _ => has(&requested.name).is_some_and(|package| package.satisfies(requested)),
    };
    chosen.iter().all(is_installable)
        && problem.requested.iter().all(is_request_met)
        && NAMES
            .iter()
            .all(|name| index.installed(name).is_none() || has(name).is_some())
}

/// Returns true if `chosen` plus some choice of versions for `names` solves `problem`.
fn any_is_valid<'a>(
    index: &'a PackageIndex,
    problem: &AptProblem,
    chosen: &[&'a DebPackage],
    names: &[&str],
) -> bool {
    let [name, rest @ ..] = names else {
        return is_valid(index, problem, chosen);
    };
    any_is_valid(index, problem, chosen, rest)
        || index
            .versions(name)
            .iter()
            .any(|package| any_is_valid(index, problem, &[chosen, &[package]].concat(), rest))
}

/// Generates lines for [`index`], with up to three versions of each of [`NAMES`].
fn random_index() -> impl Strategy<Value = Vec<String>> {
    let relation = r"(a|b|c|d|v|libcuda1)( \((<<|>=|=) [123]\))?";
    let fields = format!(
        r"; Depends: ({relation}( \| {relation})?,){{0,2}}(; (Conflicts|Breaks): {relation})?(; Provides: [vd]( \(= [12]\))?)?"
    );
    let fields = prop::option::weighted(0.7, prop::string::string_regex(&fields).unwrap());
    (
        prop::collection::vec(fields, 15),
        prop::collection::vec(0..12_usize, 5),
    )
        .prop_map(|(all, in_base)| {
            let line = |(position, fields): (usize, Option<String>)| {
                let origin = if in_base[position / 3] == position % 3 {
                    " base"
                } else {
                    ""
                };
                Some(format!(
                    "{} {}{origin}{}",
                    NAMES[position / 3],
                    position % 3 + 1,
                    fields?
                ))
            };
            all.into_iter().enumerate().filter_map(line).collect()
        })
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn the_solver_agrees_with_brute_force(
        lines in random_index(),
        requested in "([abcv],){1,2}",
        pin in prop::option::weighted(0.2, "[abcd] [123]"),
    ) {
        let index = index(&lines);
        let pinned = pin.as_deref().map(versions).unwrap_or_default();
        let mut problem = AptProblem { pinned, ..request(&requested) };
        let Ok(solution) = solve(&index, &problem) else {
            prop_assert!(!any_is_valid(&index, &problem, &[], &NAMES));
            return Ok(());
        };
        prop_assert!(is_valid(&index, &problem, &Vec::from_iter(solution.values().copied())));
        // Locking again changes no version and adds no package.
        problem.preferred = solution
            .values()
            .map(|package| (package.name.clone(), package.version.clone()))
            .collect();
        for package in solve(&index, &problem).unwrap().values() {
            prop_assert_eq!(
                problem.preferred.get(&package.name),
                Some(&package.version),
                "{} in {:?}", package, problem.preferred
            );
        }
    }
}

//! Fuzzes cudabox's own parsers, and the code that consumes their results, with mutations of real
//! inputs.
//!
//! By default, each test runs a fixed number of inputs from a fixed seed. Set
//! `CUDABOX_FUZZ_SECONDS` to run for that long instead, and `CUDABOX_FUZZ_SEED` to choose another
//! seed.

mod fields;
mod mutate;

use std::fmt::{Debug, Display};
use std::fs;
use std::path::Path;
use std::str::FromStr;
use std::sync::LazyLock;

use regex::Regex;

use crate::check::{self, Stack};
use crate::doctor::capture::Capture;
use crate::doctor::diff::{self, SetupDescription};
use crate::doctor::{self, observe};
use crate::formats::deb::{DebPackage, Origin, Relation};
use crate::host::terminal::render_finding;
use crate::import::{self, ExistingSetup, ImportMode, dockerfile};
use crate::model::facts::{Arch, CodeArch};
use crate::model::version::{CudaKind, CudaVersion, CudnnVersion, DriverVersion, VersionReq};
use crate::model::{DebVersion, Error, Finding, ImageRef};
use crate::plan;
use crate::plan::lock::Lock;
use crate::recipe::{AptPackage, Recipe, Step};
use mutate::fuzz;

/// Returns the contents of the files under `folder` whose names end in `suffix`.
fn read_files(folder: &str, suffix: &str) -> Vec<String> {
    let entries = walkdir::WalkDir::new(folder)
        .sort_by_file_name()
        .into_iter()
        .map(|entry| entry.unwrap().into_path());
    let paths = entries.filter(|path| path.to_string_lossy().ends_with(suffix));
    paths
        .map(|path| fs::read_to_string(path).unwrap())
        .collect()
}

/// Asserts that each finding is printed with no control characters except cudabox's own colours.
/// Returns the findings' causes as the outcome.
fn check_findings<'a>(findings: impl IntoIterator<Item = &'a Finding>) -> String {
    let show = |finding: &Finding| {
        let text = COLOUR
            .replace_all(&render_finding(finding), "")
            .into_owned();
        assert!(
            !text.contains(|c: char| c.is_control() && c != '\n' && c != '\t'),
            "{text:?}"
        );
        finding.cause.to_string()
    };
    findings.into_iter().map(show).collect()
}

static COLOUR: LazyLock<Regex> = LazyLock::new(|| "\x1b\\[[0-9;]*m".parse().unwrap());

/// Asserts that an error has a fix and can be printed. Returns its cause and fix as the outcome.
fn check_error(error: &Error) -> String {
    assert!(!error.finding.fix.is_empty(), "{error:?}");
    check_findings([&*error.finding]) + &error.finding.fix
}

fn dockerfile_of(recipe: &Recipe, stack: &Stack, lock: Option<&Lock>) -> Result<String, Error> {
    Ok(plan::dockerfile::standalone(
        &plan::plan_image(recipe, stack, lock, None)?,
        &plan::plan_stages(recipe, lock, None)?,
    )
    .dockerfile)
}

/// Checks and renders a recipe, and asserts that none of its text became a Dockerfile instruction.
/// Returns the outcome.
fn check_rendering(recipe: &Recipe, lock: Option<&Lock>) -> String {
    let verdict = lock.map_or_else(|| check::check(recipe), |lock| lock.verdict(recipe));
    // Recipes with a `copy` step are not rendered, because that would read this crate's folder.
    if !recipe
        .self_and_stages()
        .flat_map(|image| &image.steps)
        .any(|step| matches!(step, Step::Copy { .. }))
    {
        match dockerfile_of(recipe, &verdict.stack, lock) {
            Ok(text) => {
                assert!(
                    !text
                        .lines()
                        .any(|line| line.trim_start().starts_with("RUN planted")),
                    "{text}"
                );
            }
            Err(error) => return check_error(&error),
        }
    }
    check_findings(&verdict.findings)
}

#[test]
fn recipes() {
    fuzz(
        150,
        [
            read_files("recipes", ".yaml"),
            read_files("tests/fixtures/formats", ".yaml"),
        ]
        .concat(),
        |text| match Recipe::from_text("a.yaml", text) {
            Ok(recipe) => {
                let embedded = recipe.to_yaml();
                assert_eq!(
                    Recipe::from_text("a.yaml", &embedded).unwrap().to_yaml(),
                    embedded
                );
                check_rendering(&recipe, None)
            }
            Err(error) => check_error(&error),
        },
    );
}

#[test]
fn dependency_fields() {
    let field =
        "libc6 (>= 2.34) | musl:any, g++:amd64 (<< 4:13~), a (= 1.0-1+cuda12.9),\n b:i386 (> 1)";
    let stanza = format!(
        "Package: a\nVersion: 1:2-3\nArchitecture: all\nStatus: install ok installed\nEssential: yes\nDepends: {field}\n\
         Provides: b (= 1), c\nBreaks: d (<< 2)\nInstalled-Size: 5\n"
    );
    fuzz(2000, vec![field.into(), stanza], |text| {
        let mut relations = Relation::parse_field(text, Arch::Amd64)
            .unwrap_or_default()
            .concat();
        for package in DebPackage::parse_all(text, Origin::Base, Arch::Amd64).unwrap_or_default() {
            assert!(package.satisfies(&Relation::exactly(&package.name, &package.version)));
            relations.extend(package.depends().unwrap_or_default().concat());
            relations.extend(package.conflicts().unwrap_or_default());
        }
        for relation in &relations {
            let text = relation.to_string();
            assert!(
                text.chars().all(|c| c == ' ' || c.is_ascii_graphic()),
                "{text:?}"
            );
            assert_eq!(
                Relation::parse_field(&text, Arch::Amd64).unwrap(),
                [[relation.clone()]]
            );
        }
        relations.len().to_string()
    });
}

/// Returns the words of `text` that parse as a `T`. Asserts that each value survives a round trip
/// through its printed form, and that this form is safe on a shell command line.
fn parse_words<T: FromStr + Display + PartialEq + Debug>(text: &str) -> Vec<T> {
    let values: Vec<T> = text
        .split(' ')
        .take(30)
        .filter_map(|word| word.parse().ok())
        .collect();
    for value in &values {
        let printed = value.to_string();
        assert!(
            printed
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "+-.:~=/_@".contains(c)),
            "{printed:?}"
        );
        assert_eq!(printed.parse().ok().as_ref(), Some(value));
    }
    values
}

#[test]
fn versions() {
    let seed = "12.9.1 535.183.01 9.14.0.64 v12.x latest 1:2.43.0-1~b+c 1.0~rc1 sm_90a 10.0+PTX \
        git=1:2-3 a.io:5/b/c:1";
    fuzz(2000, vec![seed.into()], |text| {
        let counts = [
            parse_words::<CudaVersion>(text).len(),
            parse_words::<CudnnVersion>(text).len(),
            parse_words::<VersionReq<CudaKind>>(text).len(),
            parse_words::<CodeArch>(text).len(),
            parse_words::<AptPackage>(text).len(),
            parse_words::<ImageRef>(text).len(),
        ];
        let drivers = parse_words::<DriverVersion>(text);
        for (a, b) in drivers.iter().zip(drivers.iter().rev()) {
            assert_eq!(
                a.is_below(b),
                a < b && !a.is_prefix_of(b) && !b.is_prefix_of(a),
                "{a} {b}"
            );
        }
        let mut debs = parse_words::<DebVersion>(text);
        debs.sort();
        for (at, a) in debs.iter().enumerate() {
            assert!(debs[at..].iter().all(|b| a <= b && b.cmp(a).is_ge()));
        }
        format!("{counts:?}")
    });
}

/// Returns a recipe and the text of its lock, which has every kind of section.
fn sample_lock() -> (Recipe, String) {
    let folder = "tests/fixtures/formats/lock-1";
    let overrides = [
        "pip=[tqdm, 'a @ git+https://example.com/a.git', {name: b, wheels: 'https://example.com/a/'}]",
        "steps=[{download: 'https://example.com/a', to: /a}, {copy: /a, from: 'a:1', to: /a}]",
    ];
    let recipe = Recipe::load(
        &Path::new(folder).join("cudabox.yaml"),
        &overrides.map(String::from),
    )
    .unwrap();
    let blob = format!("size = 1\nsha256 = \"{}\"", "a".repeat(64));
    let text = format!(
        "{}\n[[extension]]\nname = \"a\"\nversion = \"1.0\"\ncommit = \"abc\"\nfile = \"a.tar.gz\"\n{blob}\nagainst = [\"torch\"]\n\
         [[extension]]\nname = \"b\"\nversion = \"1.0\"\nfile = \"b.whl\"\nurl = \"https://example.com/a/b.whl\"\n{blob}\n\
         [[download]]\nurl = \"https://example.com/a\"\n{blob}\n[[image]]\nimage = \"a:1\"\nlayers = [\"a\"]\n",
        read_files(folder, ".lock")[0]
    );
    let lock = Lock::from_text("a.lock", &text).unwrap();
    dockerfile_of(&recipe, &lock.verdict(&recipe).stack, Some(&lock)).unwrap();
    (recipe, text)
}

#[test]
fn locks() {
    let (recipe, seed) = sample_lock();
    fuzz(200, vec![seed], |text| {
        match Lock::from_text("a.lock", text) {
            Ok(lock) => {
                assert_eq!(Lock::from_text("a.lock", &lock.to_text()).unwrap(), lock);
                let description = SetupDescription::from_lock(&lock, Some(&recipe));
                assert!(
                    diff::compare(&description, &description)
                        .differences
                        .is_empty()
                );
                check_rendering(&recipe, Some(&lock))
            }
            Err(error) => check_error(&error),
        }
    });
}

#[test]
fn pasted_reports() {
    let seeds = [
        read_files("tests/fixtures/cases", "report.txt"),
        read_files("tests/fixtures/formats", "capture-1.txt"),
    ];
    fuzz(60, seeds.concat(), |text| {
        let diagnosis = match doctor::diagnose(text) {
            Ok(diagnosis) => diagnosis,
            Err(error) => return check_error(&error),
        };
        let capture = Capture::find(text).ok().flatten();
        let observed = capture
            .as_ref()
            .map_or_else(|| observe::read(text), |capture| capture.to_setup(text));
        let description = SetupDescription::from_report(&observed, capture.is_some());
        assert!(
            diff::compare(&description, &description)
                .differences
                .is_empty()
        );
        for mode in [ImportMode::Faithful, ImportMode::Fixed] {
            match import::import(
                &ExistingSetup::new(&diagnosis, capture.as_ref(), None),
                mode,
                &[],
            ) {
                Ok(imported) => drop(check_findings(&imported.notes)),
                // The error must have no source location, since the user never saw the generated
                // recipe.
                Err(error) => assert!(error.finding.span.is_none(), "{}", error.finding.message),
            }
        }
        check_findings(&diagnosis.findings)
    });
}

#[test]
fn dockerfiles() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("requirements.txt"), "numpy\n").unwrap();
    let out = &folder.path().join("cudabox.yaml");
    fuzz(
        150,
        [
            read_files("tests/fixtures/dockerfiles", "Dockerfile"),
            read_files("benches/peers", "Dockerfile"),
        ]
        .concat(),
        |text| {
            let mode = if text.len() % 4 == 0 {
                ImportMode::Fixed
            } else {
                ImportMode::Faithful
            };
            match dockerfile::import(
                &dockerfile::DockerfileImport {
                    text,
                    out,
                    build_args: &[],
                    target: None,
                    ignored: &Default::default(),
                    targets: &[],
                },
                mode,
            ) {
                Ok(imported) => {
                    fs::write(out, &imported.text).unwrap();
                    Recipe::load(out, &[]).unwrap_or_else(|error| {
                        panic!("{}\n{}", error.finding.message, imported.text)
                    });
                    check_findings(&imported.notes)
                }
                Err(error) => {
                    assert!(
                        error.finding.message.contains("Dockerfile"),
                        "{}",
                        error.finding.message
                    );
                    check_error(&error)
                }
            }
        },
    );
}

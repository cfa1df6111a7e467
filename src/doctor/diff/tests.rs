//! Tests when two values agree, and which differences a comparison reports.

use super::{DiffValue, SetupDescription, compare};
use crate::doctor::observe::{ObservedSetup, PythonPackage};
use crate::recipe::Recipe;

#[test]
fn values_are_compared_at_their_common_precision() {
    let release = |text: &str| DiffValue::Release(text.parse().unwrap());
    let range = |text: &str| DiffValue::Range(text.parse().unwrap());
    for (a, b, expected) in [
        (
            DiffValue::partial("12.9"),
            DiffValue::partial("12.9.1"),
            Some(true),
        ),
        (
            DiffValue::partial("12.9.0"),
            DiffValue::partial("12.9.1"),
            Some(false),
        ),
        (
            DiffValue::partial("3.1"),
            DiffValue::partial("3.10"),
            Some(false),
        ),
        (DiffValue::Any, DiffValue::partial("9.1"), None),
        (release("2.0"), release("2.0.1"), Some(false)),
        (release("2.5.1"), release("2.5.1+cu124"), Some(true)),
        (release("2.5.1+cu118"), release("2.5.1+cu124"), Some(false)),
        (release("2.5.1"), release("2.5.1+cpu"), Some(false)),
        (range("==2.9.*"), release("2.9.1+cu126"), Some(true)),
        (range("<2"), release("2.1"), Some(false)),
        (
            DiffValue::Template("/a:${PATH}".into()),
            DiffValue::text("/a:/bin"),
            None,
        ),
    ] {
        assert_eq!(
            (a.agrees_with(&b, false), b.agrees_with(&a, false)),
            (expected, expected),
            "{a} and {b}"
        );
    }
}

fn differences(a: &SetupDescription, b: &SetupDescription) -> Vec<String> {
    compare(a, b)
        .differences
        .iter()
        .map(|row| row.name.to_string())
        .collect()
}

#[test]
fn a_missing_property_is_a_difference_in_a_capture_but_not_in_pasted_text() {
    let plain = ObservedSetup {
        driver: "580.65.06".parse().ok(),
        ..ObservedSetup::default()
    };
    let mut fuller = plain.clone();
    fuller
        .env
        .insert("CUDA_VISIBLE_DEVICES".into(), String::new());
    for name in ["attrs", "nvidia-cudnn-cu12", "torch"] {
        fuller.python_packages.insert(
            name.into(),
            PythonPackage {
                version: "1".into(),
                conda_build: None,
            },
        );
    }
    let fuller = SetupDescription::from_report(&fuller, true);
    assert_eq!(
        differences(&SetupDescription::from_report(&plain, true), &fuller),
        [
            "pip.torch",
            "pip.nvidia-cudnn-cu12",
            "env.CUDA_VISIBLE_DEVICES",
            "pip.attrs"
        ]
    );
    assert_eq!(
        differences(&SetupDescription::from_report(&plain, false), &fuller),
        [""; 0]
    );
}

#[test]
fn every_key_that_changes_an_image_is_compared() {
    let base = Recipe::from_text(
        "a.yaml",
        "os: noble\ncuda: 12.9\nframeworks: [torch]\nenv: {A: $B}",
    )
    .unwrap();
    for change in [
        "os=jammy",
        "arch=arm64",
        "base=bootstrap",
        "cuda.version=[12.9, 12.6]",
        "cuda.from=redist",
        "cuda.profile=runtime",
        "cuda.static=true",
        "cuda.compat=true",
        "cuda.tools=[nsys]",
        "cudnn=latest",
        "nccl=2",
        "gcc=12",
        "python=3.11",
        "frameworks.torch.variant=cu126",
        "frameworks.torch.version=2.9",
        "targets=[L4]",
        "archs=[8.9]",
        "apt=[git]",
        "pip=[numpy]",
        "env.A=b",
        "steps=[{run: make}]",
        "tensorrt=10",
        "pip=[{name: a, from: source}]",
        "python.constraints=[a<2]",
        "python.overrides=[a<2]",
        "image.cmd=serve",
        "stages.build.apt=[cmake]",
        "apt-sources.a={url: 'https://example.com', suite: a, key: 6084F3CF814B57C1CF12EFD515CF4D18AF4F7421}",
    ] {
        let changed =
            SetupDescription::from_recipe(&base.with_overrides(&[change.into()]).unwrap());
        assert!(
            !differences(&SetupDescription::from_recipe(&base), &changed).is_empty(),
            "{change}"
        );
        assert_eq!(differences(&changed, &changed), [""; 0]);
    }
}

//! Tests `matrix` and `--only`.
//!
//! A recipe is the YAML file that describes an image. A matrix makes one recipe describe several
//! images, which are its entries. `--only` selects entries.

use proptest::prelude::*;

use super::*;
use crate::model::SafeName;

const MATRIX: &str = "
name: base
matrix:
  cuda: [12.8, 13.0]
  os: [ubuntu 22.04, noble]
  cuda.profile: [runtime, devel]
  exclude: [{cuda: 13.0, os: jammy}]";

fn load_entries(files: &[(&str, &str)], set: &[&str], only: &[&str]) -> Result<Vec<Recipe>> {
    Recipe::load_all(
        &temp_folder(files).path().join(files[0].0),
        &to_strings(set),
        &to_strings(only),
    )
}

fn expand_matrix(matrix: &str) -> Result<Vec<Recipe>> {
    load_entries(
        &[("r.yaml", &format!("{MINIMAL}matrix: {matrix}"))],
        &[],
        &[],
    )
}

fn names(recipes: Result<Vec<Recipe>>) -> String {
    recipes
        .unwrap()
        .iter()
        .map(|recipe| recipe.entry_name().unwrap())
        .collect::<Vec<_>>()
        .join(" ")
}

fn first(recipes: Result<Vec<Recipe>>) -> Result<Recipe> {
    recipes.map(|mut recipes| recipes.remove(0))
}

#[test]
fn an_entry_is_the_recipe_with_its_keys_set() {
    let recipes = load_entries(&[("r.yaml", MATRIX)], &[], &[]).unwrap();
    assert_eq!(recipes.len(), 6);
    let plain = "name: base:cuda13.0-ubuntu24.04-runtime\nos: noble\ncuda: {version: 13.0, profile: runtime}";
    assert_eq!(
        describe(&recipes[4]),
        describe(&Recipe::from_text("r.yaml", plain).unwrap())
    );
    // The copy that is recorded in the image parses without the matrix.
    assert_eq!(
        Recipe::from_text("r.yaml", &recipes[4].to_yaml())
            .unwrap()
            .cuda
            .profile,
        Profile::Runtime
    );
}

#[test]
fn entry_names_are_made_from_the_varied_values() {
    for (matrix, expected) in [
        ("{python: [3.10, 3.12]}", "python3.10 python3.12"),
        (
            "{cudnn: [9, null], Cuda: {Static: [yes]}}",
            "cudnn9-static no-cudnn-static",
        ),
        ("{frameworks.torch: [2.9, latest]}", "torch2.9 torch-latest"),
        (
            "{frameworks: [[torch, jax], {torch: 2.9}]}",
            "torch-jax torch-2.9",
        ),
        (
            "{cuda: [{version: 13.0, from: wheels}, [12.9, 12.4]]}",
            "cuda13.0-wheels cuda12.9-12.4",
        ),
        (
            "{env.MAX_JOBS: [1, 4], exclude: {env: {MAX_JOBS: 4}}}",
            "max-jobs1",
        ),
        (
            "{cuda: [12.6, 12.8, 13.0], exclude: [{cuda: [12.6, 13]}]}",
            "cuda12.8",
        ),
    ] {
        assert_eq!(names(expand_matrix(matrix)), expected);
    }
    assert_eq!(
        expand_matrix("{env.Max_Jobs: [1]}").unwrap()[0].env[0].0,
        "Max_Jobs"
    );
    assert!(expand_matrix("{exclude: []}").unwrap()[0].entry.is_none());
}

#[test]
fn the_only_flag_selects_by_value_or_name() {
    let picked = |only| load_entries(&[("r.yaml", MATRIX)], &[], only);
    assert_eq!(
        names(picked(&["cuda=13", "Profile=DEVEL"])),
        "cuda13.0-ubuntu24.04-devel"
    );
    assert_eq!(
        names(picked(&["cuda12.8-ubuntu22.04-devel"])),
        "cuda12.8-ubuntu22.04-devel"
    );
    assert_eq!(
        picked(&["os=ubuntu:24.04", "cuda.version=12.8", "cuda=13.0"])
            .unwrap()
            .len(),
        4
    );
    assert_refused(first(picked(&["cuda=12.9"])), "use `12.8` or `13.0`");
    assert_refused(first(picked(&["cudaa=12.8"])), "did you mean `cuda`?");
    assert_refused(
        first(picked(&["cuda=13.0", "os=jammy"])),
        "no entry has all of these",
    );
    assert_refused(
        first(load_entries(&[("r.yaml", MINIMAL)], &[], &["cuda=12.9"])),
        "has no `matrix`",
    );
}

#[test]
fn a_matrix_composes_with_extends_set_and_requirements() {
    let files = [
        ("r.yaml", "extends: team/base.yaml\nmatrix: {apt: [git]}"),
        (
            "team/base.yaml",
            "os: noble\nmatrix: {cuda: [12.8, 12.9], apt: [vim], pip: [-r more.txt]}",
        ),
        ("team/more.txt", "tqdm"),
    ];
    let recipes =
        load_entries(&files, &["matrix.cuda=[13.0]", "cuda.profile=runtime"], &[]).unwrap();
    let [only] = &recipes[..] else {
        panic!("{} entries", recipes.len())
    };
    assert_eq!(
        (
            to_strings(&only.apt),
            to_strings(&only.pip),
            only.cuda.profile
        ),
        (to_strings(["git"]), to_strings(["tqdm"]), Profile::Runtime)
    );
    assert_eq!(
        names(load_entries(&files, &["matrix.apt=", "matrix.pip="], &[])),
        "cuda12.8 cuda12.9"
    );
    assert_refused(
        first(load_entries(&files, &["cuda=12.6"], &[])),
        "`--set` changes `cuda`, which the matrix varies",
    );
}

#[test]
fn invalid_matrices_are_refused() {
    let many = format!("[{}]", to_strings(0..17).join(", "));
    for (matrix, words) in [
        ("[12.8]", "expected keys and values"),
        ("{cuda: []}", "`cuda` has no values"),
        ("{cuda: [12.8, 12.8]}", "given twice"),
        (
            "{cuda: [12.8], cuda.version: [12.9]}",
            "`cuda` is given twice",
        ),
        ("{name: [a, b]}", "cannot vary `name`"),
        ("{cudnnn: [9]}", "did you mean `cudnn`?"),
        ("{os: [noble, windows]}", "unknown OS"),
        (
            "{cuda: [12.8], exclude: [{os: noble}]}",
            "does not vary `os`",
        ),
        (
            "{cuda: [12.8, 13.0], exclude: [{cuda: 12.9}]}",
            "has no `cuda` of `12.9`",
        ),
        ("{cuda: [12.8], exclude: [{cuda: 12.8}]}", "excludes all"),
        (
            &format!("{{env.A: {many}, env.B: {many}}}"),
            "more than 256",
        ),
    ] {
        assert_refused(first(expand_matrix(matrix)), words);
    }
    assert_refused(load(&[("r.yaml", MATRIX)]), "describes 6 images");
}

proptest! {
    #![proptest_config(crate::tests::seeded(64))]

    #[test]
    fn every_entry_has_a_distinct_name_that_selects_it(values in prop::collection::btree_set("[a1<>./é-]{1,3}|x{70,90}", 1..5)) {
        let text = format!("{MINIMAL}matrix: {{env.A: {}}}", serde_json::json!(values));
        let recipes = load_entries(&[("r.yaml", &text)], &[], &[]).unwrap();
        prop_assert_eq!(recipes[0].entry.as_ref().unwrap().all_names.len(), values.len());
        for recipe in &recipes {
            let name = recipe.entry_name().unwrap();
            prop_assert!(name.parse::<SafeName>().is_ok() && recipe.name.reference().tag().len() <= 80);
            prop_assert_eq!(names(load_entries(&[("r.yaml", &text)], &[], &[name])), name);
        }
    }
}

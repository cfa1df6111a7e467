//! Tests `extends`, requirements files and `--set`, and writing the result back as one file.
//!
//! A recipe is the YAML file that describes an image. `extends` inherits from another recipe, and
//! `--set` overrides a key from the command line.

use super::*;

fn parse_with_overrides(lines: &str, overrides: &[&str]) -> Result<Recipe> {
    parse_with(lines)
        .unwrap()
        .with_overrides(&to_strings(overrides))
}

#[track_caller]
fn assert_equivalent(recipe: Result<Recipe>, lines: &str) {
    assert_eq!(
        describe(&recipe.unwrap()),
        describe(&parse_with(lines).unwrap())
    );
}

#[test]
fn extends_overrides_keys_and_appends_to_lists() {
    let base = "name: base\nos: jammy\ncuda: {version: [12.4, 12.2], profile: runtime, tools: ncu}\ncudnn: 9
frameworks: [torch 2.5, jax]\napt: git\nenv: {A: base, B: base, tools: base}\nsteps: [{run: first}]";
    let child = "extends: base.yaml\nOS: noble\ncuda: {version: 12.9, tools: [nsys]}\ncudnn: none
frameworks: {pytorch: 2.9, jax: none}\napt: [cmake]\nenv: {B: own, tools: own}\nsteps: [{run: second}]";
    let expected = "os: noble\ncuda: {version: 12.9, profile: runtime, tools: [ncu, nsys]}\nframeworks: [torch 2.9]
apt: [git, cmake]\nenv: {A: base, B: own, tools: own}\nsteps: [{run: first}, {run: second}]";
    let merged = load(&[("r.yaml", child), ("base.yaml", base)]).unwrap();
    assert_eq!(
        describe(&merged),
        describe(&Recipe::from_text("r.yaml", expected).unwrap())
    );
}

#[test]
fn an_empty_key_keeps_the_values_inherited_through_extends() {
    let lines = "env: {A: b}\napt: [git]\nframeworks: [jax]";
    let child = "extends: base.yaml\nenv:\n  # C: d\napt:\nframeworks:";
    assert_equivalent(
        load(&[
            ("r.yaml", child),
            ("base.yaml", &format!("{MINIMAL}{lines}")),
        ]),
        lines,
    );
}

#[test]
fn paths_are_relative_to_their_own_file_and_stay_out_of_the_embedded_recipe() {
    let base = format!(
        "{MINIMAL}cudnn: {{file: c.deb}}\npip: [-r pip/a.txt]\nsteps: [{{copy: lib, to: /lib}}]"
    );
    let folder = temp_folder(&[
        (
            "app/r.yaml",
            "extends: ../base.yaml\nsteps: [{copy: src, to: /app}]",
        ),
        (".git/HEAD", ""),
        ("base.yaml", &base),
        ("pip/a.txt", "one\n-r b.txt"),
        ("pip/b.txt", "two"),
    ]);
    let app = folder.path().join("app");
    let recipe = Recipe::load(&app.join("r.yaml"), &[]).unwrap();
    assert_eq!(to_strings(&recipe.pip), ["one", "two"]);
    assert_eq!(
        recipe.cudnn.as_ref().unwrap().file,
        Some(FileLocation::Path(app.join("../c.deb")))
    );
    let [
        Step::Copy { from: first, .. },
        Step::Copy { from: second, .. },
    ] = &recipe.steps[..]
    else {
        panic!()
    };
    assert_eq!([&first.folder, &second.folder], [&app.join(".."), &app]);
    insta::assert_snapshot!(recipe.to_yaml(), @r#"
    os: ubuntu 24.04
    cuda:
      version: "12.9"
    cudnn:
      file: c.deb
    pip:
    - one
    - two
    steps:
    - copy: lib
      to: /lib
    - copy: src
      to: /app
    "#);
}

#[test]
fn a_recipe_is_unchanged_by_a_round_trip_through_yaml() {
    let recipe = recipe_with_every_key()
        .with_overrides(&to_strings([
            "python=3.10",
            "env.EMPTY=''",
            "env.NOTHING='null'",
        ]))
        .unwrap();
    let again = Recipe::from_text("other.yaml", &recipe.to_yaml()).unwrap();
    assert_eq!(describe(&again), describe(&recipe));
    assert_eq!(again.to_yaml(), recipe.to_yaml());
}

#[test]
fn a_requirements_file_is_read_as_pip_reads_it() {
    let text = "\u{feff}# pinned\r\n\r\nnumpy==2.1.0 \\\r\n    --hash=sha256:aa \\\r\n    --hash=sha256:bb\r\n    # via pandas\r\n\
                \tPillow >= 10 , < 12\t# images\r\ntorch==2.9.0\r\ncolorama ; sys_platform == \"win32\"";
    for line in [
        "-r req.txt",
        "-rreq.txt",
        "--requirement=req.txt",
        "--requirement \"req.txt\"",
    ] {
        let recipe = load(&[
            ("r.yaml", &format!("{MINIMAL}pip:\n- {line}")),
            ("req.txt", text),
        ]);
        assert_equivalent(
            recipe,
            "pip: [numpy==2.1.0, 'pillow>=10,<12', torch==2.9.0, colorama; sys_platform=='win32']",
        );
    }
}

#[test]
fn a_comment_ends_at_any_kind_of_line_end() {
    assert_equivalent(
        load(&[
            ("r.yaml", &format!("{MINIMAL}pip: -r a.txt")),
            ("a.txt", "# ours\rtqdm\r"),
        ]),
        "pip: [tqdm]",
    );
}

#[test]
fn missing_circular_and_endless_includes_are_refused() {
    let pip = format!("{MINIMAL}pip: [-r a.txt]");
    assert_refused(load(&[("r.yaml", "extends: gone.yaml")]), "cannot read");
    assert_refused(load(&[("r.yaml", &pip)]), "cannot read");
    assert_refused(
        load(&[
            ("r.yaml", "extends: b.yaml"),
            ("b.yaml", "extends: ./r.yaml"),
        ]),
        "includes itself",
    );
    assert_refused(
        load(&[("r.yaml", &pip), ("a.txt", "-r a.txt")]),
        "includes itself",
    );
    let many = "-r b.txt\n".repeat(100);
    assert_refused(
        load(&[("r.yaml", &pip), ("a.txt", &many), ("b.txt", "")]),
        "more than 64 files",
    );
    assert_refused(
        load(&[("r.yaml", &pip), ("a.txt", &"torch>1\n".repeat(100_000))]),
        "too many values",
    );
}

#[test]
fn an_override_changes_only_its_own_key() {
    let text = "os: noble\ncuda: {version: 12.9, profile: runtime}";
    let cuda = Recipe::from_text("r.yaml", text)
        .unwrap()
        .with_overrides(&to_strings(["CUDA=13.0"]))
        .unwrap()
        .cuda;
    assert_eq!(
        (cuda.toolkits[0].version.to_string().as_str(), cuda.profile),
        ("13.0", Profile::Runtime)
    );
    assert_equivalent(
        parse_with_overrides("", &["python=3.9", "python.version=3.10"]),
        "python: 3.10",
    );
    assert_equivalent(
        parse_with_overrides("env: {A: b}", &["env.my_Flag=x=1"]),
        "env: {A: b, my_Flag: x=1}",
    );
    assert_equivalent(
        parse_with_overrides("frameworks: [jax]", &["frameworks.pytorch=2.10"]),
        "frameworks: [jax, torch 2.10]",
    );
}

#[test]
fn an_override_replaces_a_whole_list() {
    assert_equivalent(
        parse_with_overrides("apt: [git]", &["apt=[cmake, curl]"]),
        "apt: [cmake, curl]",
    );
    assert_equivalent(parse_with_overrides("apt: [git]", &["apt=[]"]), "");
    assert_equivalent(
        parse_with_overrides("frameworks: [torch]", &["frameworks=[jax]"]),
        "frameworks: [jax]",
    );
    assert_equivalent(
        parse_with_overrides("targets: [T4]", &["targets=[{gpu: L4, driver: 580}]"]),
        "targets: [{gpu: L4, driver: 580}]",
    );
}

#[test]
fn an_override_without_a_value_removes_the_key() {
    let lines = "cudnn: 9\nnccl: 2\nframeworks: [torch]\nenv: {A: b}\narchs: [8.9]";
    assert_equivalent(
        parse_with_overrides(
            lines,
            &["cudnn=", "nccl=", "frameworks=", "env.A=", "archs="],
        ),
        "",
    );
    assert_equivalent(
        parse_with_overrides("frameworks: [torch, jax]", &["frameworks.PyTorch="]),
        "frameworks: [jax]",
    );
    assert_equivalent(
        parse_with_overrides(
            "frameworks: [torch, jax]",
            &["frameworks.torch.version=none"],
        ),
        "frameworks: [jax]",
    );
    assert_equivalent(
        parse_with_overrides(
            "frameworks: {torch: {variant: cu126}}",
            &["frameworks.torch.variant="],
        ),
        "frameworks: [torch]",
    );
    assert_equivalent(
        parse_with_overrides(
            "",
            &[
                "cudnn.from=",
                "frameworks.torch.variant=",
                "cuda.file=",
                "gcc=",
            ],
        ),
        "",
    );
}

#[test]
fn invalid_overrides_are_refused() {
    for (text, words) in [
        ("cuda", "a key, `=` and a value"),
        ("=1", "a key, `=` and a value"),
        ("#cuda=1", "a key, `=` and a value"),
        ("cudnnn=", "did you mean `cudnn`"),
        ("cuda.form=", "did you mean `from`"),
        ("frameworks.troch=", "did you mean `torch`"),
        ("os.version=", "no keys to remove"),
        ("os=", "has no `os`"),
        ("cuda=13.0\nos: jammy", "more than one value"),
        ("targets.0.gpu=L4", "the whole list"),
        ("extends=a.yaml", "only in a recipe's own file"),
    ] {
        assert_refused(parse_with_overrides("", &[text]), words);
    }
}

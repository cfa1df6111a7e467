//! Tests the keys for application images, which are steps, stages, extensions and `image`.
//!
//! A recipe is the YAML file that describes an image. A stage is a separately built image that the
//! main image copies files from. An extension is a Python package that is compiled from source or
//! downloaded from a URL, such as flash-attn.

use super::*;

const KEY: &str = "6084F3CF814B57C1CF12EFD515CF4D18AF4F7421";

#[test]
fn steps_parse_their_source_destination_and_owner() {
    let steps = "stages: {My_Build: }\nsteps:
- {download: 'https://example.com/a/model%201.bin', to: /opt/, owner: 'app:staff', executable: yes}
- {copy: out/./lib*.so, from: my_build, to: /usr/local/lib/}
- {copy: /uv, from: 'ghcr.io/astral-sh/uv:0.9', to: /bin/}
- {run: make, secrets: HF_TOKEN}";
    insta::assert_snapshot!(to_strings(parse_with(steps).unwrap().steps).join("\n"), @r"
    download https://example.com/a/model%201.bin to /opt/model 1.bin for app:staff, executable
    copy /out/lib*.so from my-build to /usr/local/lib/
    copy /uv from ghcr.io/astral-sh/uv:0.9 to /bin/
    run make
    ");
}

#[test]
fn a_command_goes_through_a_shell_only_if_it_needs_one() {
    let cmd = |text: &str| {
        parse_with(&format!("image:\n  cmd: {text}"))
            .unwrap()
            .image
            .cmd
            .unwrap()
    };
    assert_eq!(cmd("serve --port=80 'a b'"), ["serve", "--port=80", "a b"]);
    assert_eq!(cmd("[serve, 1.10, $A]"), ["serve", "1.10", "$A"]);
    for text in ["serve $PORT", "A=1 serve", "a && b", "exec serve"] {
        assert_eq!(cmd(text), ["/bin/sh", "-c", text]);
    }
    let image = parse_with(
        "image: {expose: [80, 53/UDP], labels: {My_Label: a}, healthcheck: [CMD, 'true']}",
    )
    .unwrap()
    .image;
    assert_eq!(
        (to_strings(image.expose), to_strings(image.labels.keys())),
        (to_strings(["53/udp", "80/tcp"]), to_strings(["My_Label"]))
    );
    assert_eq!(image.healthcheck.unwrap().command, ["true"]);
}

#[test]
fn a_stage_inherits_packages_but_not_steps() {
    let recipe = "os: noble\ncuda: {version: 12.9, profile: runtime}\napt: [curl]\npip: [tqdm]\nsteps: [{run: a}]
stages: {build: {CUDA: {profile: devel}, apt: [cmake], pip: [], steps: [{run: b}]}}";
    let recipe = Recipe::from_text("r.yaml", recipe).unwrap();
    let stage = recipe.stage("build").unwrap();
    assert_eq!(
        (
            stage.cuda.toolkits[0].version.to_string(),
            stage.cuda.profile
        ),
        ("12.9".into(), Profile::Devel)
    );
    assert_eq!(
        [
            to_strings(stage.apt),
            to_strings(stage.pip),
            to_strings(stage.steps)
        ],
        [&["curl", "cmake"][..], &[], &["run b"]]
    );
    let changed = recipe
        .with_overrides(&[
            "stages.build.cuda.profile=full".into(),
            "pip={name: a, from: source}".into(),
        ])
        .unwrap();
    let profiles: Vec<_> = changed
        .stage_recipes()
        .map(|(name, stage)| format!("{name} {}", stage.cuda.profile))
        .collect();
    assert_eq!(profiles, ["extensions devel", "build full"]);
}

#[test]
fn extensions_accept_pip_requirement_syntax() {
    let recipe = parse_with(
        "pip:
- {name: flash-attn>=2.7, build-isolation: false, env: {MAX_JOBS: 4}, index: Company, build-requires: psutil}
- a[b] @ git+https://example.com/a.git@release/1.0#subdirectory=python
- git+https://example.com/c#egg=c
- {name: c, build-isolation: false}
- https://example.com/d_e-1.0%2Bcu12-py3-none-any.whl
- f @ https://example.com/f.tar.gz ; sys_platform == 'darwin'
- {name: g==1, index: company}",
    );
    insta::assert_snapshot!(describe(&recipe.unwrap()).lines().skip(4).collect::<Vec<_>>().join("\n"), @r#"
    archs [], apt [], pip ["g==1"]
    flash-attn from the index company
    g from the index company
    extension flash-attn>=2.7, isolated false, ["MAX_JOBS=4"], ["psutil"]
    extension a @ git+https://example.com/a.git@release/1.0#subdirectory=python, isolated true, [], []
    extension c @ git+https://example.com/c, isolated false, [], []
    extension d-e @ https://example.com/d_e-1.0%2Bcu12-py3-none-any.whl, isolated true, [], []
    "#);
}

#[test]
fn wheels_is_an_address_to_search_for_a_release_that_is_otherwise_compiled() {
    let page = "wheels: 'https://example.com/links/'";
    let recipe = parse_with(&format!(
        "pip: [a==2, {{name: a, {page}}}, 'b @ git+https://example.com/b', {{name: b, {page}}}]"
    ));
    let described = recipe.unwrap().extensions.into_iter().map(|it| {
        format!(
            "{it} {} {}",
            it.uses_build_isolation,
            it.wheels.clone().unwrap()
        )
    });
    assert_eq!(
        Vec::from_iter(described),
        [
            "a==2 false https://example.com/links/",
            "b false https://example.com/links/"
        ]
    );

    for (item, expected) in [
        (format!("name: a, from: source, {page}"), "always compiles"),
        (
            format!("name: 'a @ git+https://example.com/a', {page}"),
            "cannot also have `wheels`",
        ),
        (
            "name: a, wheels: 'https://example.com/a-1-py3-none-any.whl'".into(),
            "not one wheel",
        ),
        (
            "name: a, wheels: 'https://example.com/?token=a'".into(),
            "would end up in the lock",
        ),
        ("name: a, wheels: ./wheels".into(), "is not an address"),
    ] {
        let error = parse_with(&format!("pip: [{{{item}}}]")).unwrap_err();
        assert!(error.finding.message.contains(expected), "{item}: {error}");
    }
}

#[test]
fn the_base_images_tag_provides_os_and_cuda() {
    let summary = |text: &str| {
        let recipe = Recipe::from_text("r.yaml", text).unwrap();
        let RequestedToolkit { version, from, .. } = &recipe.cuda.toolkits[0];
        format!(
            "{} {version} {from} {}",
            recipe.os.id(),
            recipe.cuda.profile
        )
    };
    assert_eq!(
        summary("base: nvidia/cuda:12.4.1-cudnn-runtime-ubuntu22.04"),
        "ubuntu 22.04 12.4.1 base runtime"
    );
    assert_eq!(
        summary("base: pytorch/pytorch:2.5.1-cuda12.4-cudnn9-devel\nos: jammy"),
        "ubuntu 22.04 12.4 base devel"
    );
    assert_eq!(
        summary("base: nvidia/cuda:12.4.1-base-ubuntu22.04\ncuda: 12.9"),
        "ubuntu 22.04 12.9 nvidia devel"
    );
    let runtime = "base: nvidia/cuda:12.4.1-runtime-ubuntu22.04";
    assert_eq!(
        summary(&format!("{runtime}\ncuda: {{static: true}}")),
        "ubuntu 22.04 12.4.1 base runtime"
    );
    let staged = Recipe::from_text(
        "r.yaml",
        &format!("{runtime}\nos: jammy\nstages: {{a: {{cuda: {{profile: devel}}}}}}"),
    );
    assert_eq!(
        staged.unwrap().stage("a").unwrap().cuda.toolkits[0]
            .version
            .to_string(),
        "12.4.1"
    );
    assert_refused(
        Recipe::from_text("r.yaml", "base: team/image:v1\nos: noble"),
        "has no `cuda`",
    );
}

#[test]
fn wrong_values_are_refused() {
    let source = |keys: &str| format!("apt-sources: {{a: {{url: 'https://example.com', {keys}}}}}");
    for (lines, words) in [
        (
            "steps: [{copy: a, to: /a, from: build}]",
            "no stage `build`",
        ),
        (
            "stages: {build: }\nsteps: [{copy: a, to: /a, from: biuld}]",
            "did you mean `build`",
        ),
        (
            "stages: {a: {steps: [{copy: a, to: /a, from: b}]}, b: }",
            "above any that copies",
        ),
        ("stages: {a: {stages: {}}}", "no `stages` of its own"),
        ("stages: {a: {cdua: 12}}", "did you mean `cuda`"),
        (
            "stages: {a: }\nsteps: [{copy: '/*/b', to: /a, from: a}]",
            "only the last name",
        ),
        (
            "steps: [{copy: a, to: /a, owner: 'a;b'}]",
            "not a plain name",
        ),
        (
            "steps: [{copy: a, to: /a, secrets: [b]}]",
            "takes no `secrets`",
        ),
        ("steps: [{run: a, secrets: [../b]}]", "not a plain name"),
        (
            "steps: [{download: 'https://example.com/%2Fetc', to: /a/}]",
            "names no file",
        ),
        (
            "steps: [{download: 'https://example.com/a?token=b', to: /a}]",
            "would end up in the lock",
        ),
        ("image: {workdir: app}", "not an absolute path"),
        ("image: {expose: '80:8080'}", "not a port"),
        ("image: {labels: {cudabox.key: a}}", "are reserved"),
        ("image: {healthcheck: {run: a, interval: 1m}}", "in seconds"),
        ("pip: ['git+https://example.com/a']", "`NAME @ URL`"),
        (
            "pip: ['a @ git+https://example.com/a@--upload-pack']",
            "not a branch",
        ),
        ("pip: ['a @ git+ssh://example.com/a']", "not http or https"),
        (
            "pip: ['a @ https://example.com/a.exe']",
            "neither a wheel nor an sdist",
        ),
        (
            "pip: ['a @ https://example.com/a.tar.gz#sha256=00']",
            "does not support this URL's `sha256`",
        ),
        (
            "pip: [{name: torch, from: source}]",
            "chooses torch's build itself",
        ),
        (
            "pip: [{name: a, index: 'https://example.com'}]",
            "CUDABOX_INDEX_COMPANY",
        ),
        ("python: {extras: [train]}", "add `project: .`"),
        (
            "frameworks: {torch: {from: base}}",
            "name that image as `base`",
        ),
        (
            "channels: [conda-forge]",
            "`conda: {file: environment.yml}`",
        ),
        (
            &source("suite: a, key: 15CF4D18AF4F7421"),
            "not a full fingerprint",
        ),
        (
            &source(&format!("suite: $(lsb_release), key: {KEY}")),
            "not a suite",
        ),
        (
            &source(&format!("suite: /, components: main, key: {KEY}")),
            "has no components",
        ),
    ] {
        assert_refused(parse_with(lines), words);
    }
    assert_refused(
        load(&[("r.yaml", &format!("{MINIMAL}pip: [-r environment.yml]"))]),
        "conda environment",
    );
}

#[test]
fn a_repeated_pip_item_without_a_version_keeps_the_earlier_version() {
    for first in ["a==2", "{name: a==2, from: source}"] {
        assert_eq!(
            to_strings(
                parse_with(&format!(
                    "pip: [{first}, {{name: a, build-isolation: false}}]"
                ))
                .unwrap()
                .extensions
            ),
            ["a==2"]
        );
    }
}

#[test]
fn stages_and_labels_may_have_any_name() {
    let parent = "os: noble\ncuda: {version: 12.9, profile: runtime}\nstages: {tools: {apt: [a], cuda: {static: true}}, extensions: {apt: [c]}}";
    let recipe = load(&[
        ("r.yaml", "extends: p.yaml\nstages: {tools: {apt: [b]}}"),
        ("p.yaml", parent),
    ])
    .unwrap();
    assert_eq!(
        recipe.stage("extensions").unwrap().cuda.profile,
        Profile::Devel
    );
    let recipe = recipe
        .with_overrides(&[
            "image.labels.org.example.image.version=1".into(),
            "stages.tools.cuda.static=".into(),
        ])
        .unwrap();
    let tools = recipe.stage("tools").unwrap();
    assert_eq!(
        (to_strings(tools.apt), tools.cuda.keep_static),
        (to_strings(["a", "b"]), false)
    );
    assert_eq!(
        recipe.image.description_lines(),
        ["label org.example.image.version=1"]
    );
}

proptest::proptest! {
    #![proptest_config(crate::tests::seeded(256))]
    #[test]
    fn a_url_that_is_accepted_is_written_back_as_itself(
        line in r"(a(\[b\])? ?@ ?)?(git\+)?https://[eé@]{1,3}(/[a.@é-]{0,3}){0,2}(\.whl|\.tar\.gz)?(#(egg=a-?|subdirectory=[a./]{0,3}))?;?"
    ) {
        let read = |line: &str| parse_with(&format!("pip: [{line:?}]")).map(|recipe| to_strings(recipe.extensions));
        if let Ok(formatted) = read(&line) {
            assert_eq!(read(&formatted[0]).unwrap(), formatted);
        }
    }
}

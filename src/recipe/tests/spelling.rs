//! Tests the different ways in which people spell, mistype and encode recipes.
//!
//! A recipe is the YAML file that describes an image.

use super::*;

const CANONICAL: &str = "os: ubuntu 22.04
cuda: 12.9
gcc: 12
python: 3.10
frameworks: [torch 2.10]
archs: [8.0, 9.0a]
apt: [git, cmake]
steps:
  - run: |
      make
      make install
";

fn load_bytes(bytes: &[u8]) -> Result<Recipe> {
    let folder = temp_folder(&[]);
    fs::write(folder.path().join("r.yaml"), bytes).unwrap();
    Recipe::load(&folder.path().join("r.yaml"), &[])
}

fn expected_description() -> String {
    describe(&load_bytes(CANONICAL.as_bytes()).unwrap())
}

#[test]
fn encodings_and_line_ends_make_no_difference() {
    let windows = format!("\u{feff}{}", CANONICAL.replace('\n', "\r\n"));
    for bytes in [
        windows.clone().into_bytes(),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        CANONICAL.trim_end().into(),
        CANONICAL.replace('\n', "\r").into(),
        format!("\n# Größe\n---\n{CANONICAL}\n\n").into(),
    ] {
        assert_eq!(
            describe(&load_bytes(&bytes).unwrap()),
            expected_description()
        );
    }
    assert!(expected_description().contains("python 3.10\ntorch==2.10.*"));
}

#[test]
fn an_ambiguous_encoding_is_refused() {
    assert_refused(
        load_bytes(b"# Gr\xf6\xdfe\nos: noble\ncuda: 12.9"),
        "save it as UTF-8",
    );
    assert_refused(
        load_bytes(
            &CANONICAL
                .encode_utf16()
                .flat_map(u16::to_le_bytes)
                .collect::<Vec<_>>(),
        ),
        "save it as UTF-8",
    );
}

#[test]
fn alternative_spellings_parse_to_the_same_recipe() {
    let spellings: [(&str, &[&str]); 9] = [
        (
            "ubuntu 22.04",
            &[
                "jammy",
                "Ubuntu 22.04 LTS",
                "ubuntu:22.04",
                "ubuntu2204",
                "22.04",
                "'Ubuntu 22.04.5'",
            ],
        ),
        (
            "cuda: 12.9",
            &[
                "CUDA: \"12.9\"",
                "cuda:\t12.9",
                "cuda: v12.9",
                "cuda: 12.9.x",
                "Cuda: {Version: 12.9}",
            ],
        ),
        (
            "cuda: 12.9",
            &[
                "cuda : 12.9  ",
                "cuda: [12.9]",
                "cuda: {version: 12.9, from: NVIDIA, static: No}",
            ],
        ),
        ("gcc: 12", &["gcc: gcc-12", "gcc: g++-12"]),
        ("3.10", &["'3.10'", "{version: 3.10}", "3.10 # not 3.1"]),
        (
            "[torch 2.10]",
            &[
                "[PyTorch 2.10]",
                "{pytorch: 2.10}",
                "[torch: 2.10]",
                "torch=2.10",
                "[torch:2.10]",
            ],
        ),
        ("[torch 2.10]", &["[torch==2.10.*]", "\n  - torch: 2.10.x"]),
        ("[8.0, 9.0a]", &["8.0;9.0a", "[sm_90a, 80]", "8.0 9.0A"]),
        (
            "[git, cmake]",
            &[
                "git cmake",
                "git, cmake",
                "[Git, cmake,]",
                "\n- git\n- cmake",
                "|\n  git\n  cmake",
            ],
        ),
    ];
    for (plain, others) in spellings {
        for other in others {
            let recipe = load_bytes(CANONICAL.replace(plain, other).as_bytes());
            assert_eq!(
                describe(&recipe.unwrap_or_else(|error| panic!("{other}: {error:?}"))),
                expected_description(),
                "{other}"
            );
        }
    }
}

#[test]
fn yaml_typos_get_a_specific_fix() {
    for (text, words) in [
        ("os: noble\ncuda:12.9\n", "space after the colon"),
        ("os: noble\ncuda:12.9\ncudnn: 9\n", "space after the colon"),
        ("cuda:12.9\nos: noble\n", "space after the colon"),
        ("os:noble\ncuda:12.9\n", "space after the colon"),
        ("os = noble\ncuda = 12.9\n", "`key: value`"),
        ("os:\u{a0}noble\ncuda: 12.9\n", "no-break space"),
        ("os: ubuntu\u{a0}24.04\ncuda: 12.9\n", "no-break space"),
        ("```yaml\nos: noble\ncuda: 12.9\n```\n", "backticks"),
        (
            "os: noble\npip:\n  - torch==2.9\n cuda: 12.9\n",
            "check the indentation",
        ),
        ("os: noble\ncuda: {version:12.9}\n", "space after the colon"),
        ("os: noble\ncuda:\n\tversion: 12.9\n", "YAML forbids tabs"),
        ("os: noble\ncuda: 12.9\ncuda: 13.0\n", "keep one of the two"),
        (
            "os: noble\ncuda: 12.9\npip: [numpy>=1.26,<2]\n",
            "in quotes",
        ),
        (
            "os: noble\ncuda: 12.9\npip: [jax[cuda12]]\n",
            "start another list",
        ),
        (
            "os: noble\ncuda: 12.9\nframeworks:\n  torch: >=2.9\n",
            "put this value in quotes",
        ),
        (
            "os: noble\ncuda: 12.9\nsteps:\n- run: echo a: b\n",
            "in quotes",
        ),
        ("os: noble\ncuda: 12.9\n---\ncudnn: 9\n", "one recipe"),
    ] {
        assert_refused(load_bytes(text.as_bytes()), words);
    }
}

#[test]
fn variables_that_expand_past_the_limit_are_refused() {
    let doubling = |first: &str, times: usize| {
        format!(
            "{{A0: '{first}'{}}}",
            (0..times)
                .map(|n| format!(", A{}: $A{n}$A{n}", n + 1))
                .collect::<String>()
        )
    };
    let long = "x".repeat(100_000);
    let copies = format!(
        "{{A: {long}{}}}",
        (0..30).map(|n| format!(", B{n}: $A")).collect::<String>()
    );
    for env in [
        doubling("x", 80),
        doubling("", 80),
        doubling("$PATH", 80),
        copies,
    ] {
        for lines in [
            "env: ENV",
            "stages: {a: {env: ENV}}",
            "pip: [{name: a, env: ENV}]",
        ] {
            assert_refused(
                parse_with(&lines.replace("ENV", &env)),
                "expand to more than 2 MiB",
            );
        }
    }
    assert_eq!(
        parse_with(&format!("env: {}", doubling(&long, 3)))
            .unwrap()
            .env
            .len(),
        4
    );
    assert_refused(
        parse_with(&format!("env: {}", doubling(&long, 4))),
        "with `A4`",
    );
}

#[test]
fn input_past_the_limits_is_refused() {
    let level = |n: usize| {
        format!(
            "a{}: &a{} [{}]\n",
            n + 1,
            n + 1,
            format!("*a{n},").repeat(9)
        )
    };
    for text in [
        format!("a0: &a0 [x]\n{}", (0..12).map(level).collect::<String>()),
        format!("a: &a {}\napt: [{}]", "x".repeat(500_000), "*a,".repeat(90)),
        format!("apt: {}", "[".repeat(100_000)),
        format!("apt:\n{}x", "- ".repeat(100_000)),
        format!("apt: [{}]", "a,".repeat(20_000)),
    ] {
        assert_refused(load_bytes(text.as_bytes()), "keep within 16 levels");
    }
    assert_refused(load_bytes(&[b'#'; (1 << 20) + 1]), "larger than 1.00 MiB");
    assert_refused(
        parse_with(&format!("pip: [a; {}]", "(".repeat(100_000))),
        "at most 500 bytes",
    );
    assert_refused(
        parse_with(&format!("pip: [a; {}]", "(".repeat(490))),
        "not a requirement",
    );
}

//! Tests the parsing of Dockerfiles, variables and shell scripts, and the limits on them.

use proptest::prelude::*;

use super::{DEVEL, imported, recipe, scripts};
use crate::import::ImportMode;
use crate::import::dockerfile::parse::{Keyword, parse};
use crate::import::dockerfile::words::{DockerfileVariables, ExpansionMode, expand};
use crate::import::dockerfile::{is_dockerfile, shell};

#[test]
fn variables_expand_as_in_docker() {
    let variables = DockerfileVariables::from([
        ("V".into(), "12.6.3".into()),
        ("EMPTY".into(), String::new()),
    ]);
    for (word, expected) in [
        ("$V-${V}x$NONE", "12.6.3-12.6.3x"),
        (r#"'$V' "$V 'a'" \$V"#, "$V 12.6.3 'a' $V"),
        (
            "${EMPTY:-a}${EMPTY-b}${NONE-c}${V:+d}${EMPTY:+e}${NONE:-${V}}",
            "acd12.6.3",
        ),
        (
            "${V%.*} ${V%%.*} ${V#*.} ${V##*.} ${V/./-} ${V//./}",
            "12.6 12 6.3 3 12-6.3 1263",
        ),
        (r#"$(id) 5$ "a\nb\"""#, r#"$(id) 5$ a\nb""#),
    ] {
        assert_eq!(
            expand(word, &variables, ExpansionMode::Docker('\\')).as_deref(),
            Ok(expected)
        );
    }
    for unknown in ["$(id)", "`id`", "$NONE", "${#V}"] {
        assert!(
            expand(unknown, &variables, ExpansionMode::Shell).is_err(),
            "{unknown}"
        );
    }
}

#[test]
fn a_script_is_split_only_where_that_is_safe() {
    for (script, expected) in [
        ("a && b 'x && y'; c # d && e", &["a", "b 'x && y'", "c"][..]),
        (
            "a $(b && c) 2>&1 && d | e && f",
            &["a $(b && c) 2>&1", "d | e", "f"],
        ),
        ("a && b || c && d", &["a", "b || c && d"]),
        ("a; if b; then c; fi && d", &["a", "if b; then c; fi && d"]),
        ("a && (b && c) && d", &["a", "(b && c) && d"]),
        (
            "a | while read b; do c; done",
            &["a | while read b; do c; done"],
        ),
        (
            r"find -exec a {} \; && b & c",
            &[r"find -exec a {} \;", "b & c"],
        ),
    ] {
        assert_eq!(
            Vec::from_iter(shell::commands(script).iter().map(|command| command.text)),
            expected
        );
    }
}

#[test]
fn syntax_errors_and_exceeded_limits_are_reported() {
    let doubling = format!("ENV A=x\n{}", "ENV A=$A$A\n".repeat(40));
    for (text, message) in [
        ("FROM python:3.12".into(), "based on python:3.12"),
        (
            "ARG V\nFROM nvidia/cuda:${V}-devel-ubuntu24.04".into(),
            "line 2 of the Dockerfile: FROM needs an ARG",
        ),
        ("RUN true".into(), "RUN comes before any FROM"),
        ("# only this".into(), "has no FROM"),
        (
            format!("{DEVEL}RUN a\n  && b"),
            "line 3 of the Dockerfile: this does not start with an instruction",
        ),
        (
            format!("{DEVEL}ENV A=\x1b"),
            "line 2 of the Dockerfile: this holds a control character",
        ),
        (format!("{DEVEL}RUN\u{a0}apt-get install"), "no-break space"),
        (format!("{DEVEL}RUN <<EOF\na"), "never ends"),
        (format!("{DEVEL}ENV A=\"b"), "never closed"),
        (format!("{DEVEL}ENV A={}", "${A:-".repeat(5000)), "16 deep"),
        (format!("{DEVEL}{doubling}"), "longer than 32 KiB"),
        (
            format!("{DEVEL}{}", "USER a\n".repeat(1000)),
            "at most 1000 instructions",
        ),
        (
            format!(
                "{DEVEL}ARG A={}\n{}",
                "x".repeat(30_000),
                "RUN a\n".repeat(40)
            ),
            "larger than 1 MiB",
        ),
        (
            format!("{DEVEL}RUN {}", "a;".repeat(10_000)),
            "at most 10000 words",
        ),
        (
            format!("{DEVEL}COPY --chown=$UID:$GID a /a"),
            "line 2 of the Dockerfile: this names no user",
        ),
        (DEVEL.repeat(33), "at most 32 stages"),
        (
            format!("{DEVEL}{}", "#".repeat(256 << 10)),
            "larger than 256 KiB",
        ),
    ] {
        let error = imported(&text, ImportMode::Faithful, &[])
            .err()
            .unwrap()
            .finding;
        assert!(
            format!("{} {}", error.message, error.fix).contains(message),
            "{}",
            error.message
        );
    }
}

#[test]
fn a_report_that_quotes_a_dockerfile_is_not_a_dockerfile() {
    let detects = |name: &str, text: &str| is_dockerfile(name.as_ref(), text);
    assert!(
        detects("docker/Dockerfile.gpu", "")
            && detects("cuda.dockerfile", "")
            && detects("-", &format!("# a\n\nARG V\n{DEVEL}"))
    );
    assert!(
        !detects("-", &format!("{DEVEL}fails with: no CUDA"))
            && !detects("a.txt", "From what I see it is CUDA 12.4")
    );
}

proptest! {
    #![proptest_config(crate::tests::seeded(300))]

    #[test]
    fn case_comments_and_continuations_do_not_change_instructions(
        instructions in prop::collection::vec((0..4usize, prop::collection::vec("[a-z=/$.]{1,6}", 1..5), any::<[bool; 3]>()), 1..6),
        escape in prop::sample::select(&['\\', '`']),
    ) {
        let keywords = [Keyword::Run, Keyword::Env, Keyword::Copy, Keyword::Cmd];
        let mut text = format!("# Escape = {escape}\n");
        for (keyword, words, [is_lower, is_broken, has_comments]) in &instructions {
            let keyword = keywords[*keyword].to_string();
            let between = if *has_comments { format!("  # no {escape}\n\n") } else { String::new() };
            let gap = if *is_broken { format!(" {escape} \t\n{between}") } else { " ".into() };
            text += &format!("{between} {}{gap}{}\n", if *is_lower { keyword.to_lowercase() } else { keyword }, words.join(&gap));
        }
        let parsed = parse(&text).unwrap().instructions.into_iter();
        let parsed = parsed.map(|instruction| (instruction.keyword, instruction.text));
        prop_assert!(parsed.eq(instructions.iter().map(|(keyword, words, _)| (keywords[*keyword], words.join(" ")))), "{}", text);
    }

    #[test]
    fn a_kept_script_comes_through_yaml_unchanged(script in "echo [a-z:#'\"\\\\{}é\t &-]{0,130}x", is_heredoc: bool) {
        // Nothing is split inside a group.
        let script = if is_heredoc { format!("({script}\n  {script})") } else { format!("({script} && {script})") };
        let text = recipe(&if is_heredoc { format!("RUN <<E\n{script}\nE") } else { format!("RUN {script}") });
        prop_assert_eq!(scripts(&text), [script]);
    }
}

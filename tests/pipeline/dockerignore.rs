//! Compares the files that `copy` takes under a `.dockerignore` with those that the real `docker`
//! client sends to a daemon.

use std::collections::BTreeSet;
use std::process::Command;
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::body::Bytes;
use axum::http::Uri;
use tokio::net::TcpListener;
use tokio::runtime::Runtime;

use crate::project::{Outcome, Project, QUICKSTART, sh, write};
use crate::skip;

const FILES: [&str; 16] = [
    "a.pem",
    "a.txt",
    "b.txt",
    "!.txt",
    "é.txt",
    "{{x}}",
    "#x",
    "a+b",
    "a.cfg",
    "secrets/a.txt",
    "secrets/b",
    "sub/a.pem",
    "sub/b.cfg",
    "sub/deep/a.txt",
    "sub/deep/secrets",
    "subway",
];
const TRICKY_PATTERNS: [&str; 24] = [
    "**.pem",
    "**.cfg",
    "secrets/.",
    "/./secrets",
    "sub//deep",
    "{{x}}",
    "?.txt",
    "*.{pem,txt}",
    "[!a]*.txt",
    "[^a]*.txt",
    "[a-b].txt",
    "sub/../a.txt",
    "../a.txt",
    " #x",
    "#x",
    "a+*",
    "sub**",
    "sub/**/a.*",
    "**a.*",
    "\\!.txt",
    "*\n!sub/deep/",
    "sub\n!sub/deep\nsub",
    "\u{feff}a.txt\r\n\r\n  b.txt  \r\n! a.txt\r\n",
    ".",
];
const PATTERN_PIECES: [&str; 14] = [
    "sub", "deep", "secrets", "a.txt", "*", "**", "**", "*.txt", "a.*", "?", "**.pem", "s*", ".",
    "",
];

/// A mock Docker daemon that records the names of the files in a build's context.
struct MockDaemon {
    host: String,
    context: Arc<Mutex<BTreeSet<String>>>,
    _runtime: Runtime,
}

impl MockDaemon {
    fn start() -> Self {
        let runtime = Runtime::new().unwrap();
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let host = format!("tcp://{}", listener.local_addr().unwrap());
        let context = Arc::<Mutex<BTreeSet<String>>>::default();
        let received = context.clone();
        let handler = async move |uri: Uri, body: Bytes| {
            if uri.path().ends_with("/build") {
                let mut archive = tar::Archive::new(&body[..]);
                let files = archive
                    .entries()
                    .unwrap()
                    .flatten()
                    .filter(|it| it.header().entry_type().is_file());
                *received.lock().unwrap() = files
                    .map(|it| it.path().unwrap().display().to_string())
                    .collect();
            }
            ([("api-version", "1.44")], "{}")
        };
        runtime.spawn(axum::serve(listener, Router::new().fallback(handler)).into_future());
        Self {
            host,
            context,
            _runtime: runtime,
        }
    }
}

/// Renders the project, and returns the files that its `copy` step takes.
fn copied_files(project: &Project) -> BTreeSet<String> {
    let outcome = project.run("render app/cudabox.yaml --out out");
    if outcome.text.contains("nothing to copy") {
        return BTreeSet::new();
    }
    outcome.exits(0);
    sh(
        &project.path("out/Dockerfile.d/step-1"),
        "find . -type f -printf '%P\\n'",
    )
    .lines()
    .map(String::from)
    .collect()
}

fn project() -> Project {
    let project = Project::with_real_mirrors("");
    write(
        &project.path("app/cudabox.yaml"),
        &format!("{QUICKSTART}steps: [{{copy: ., to: /app}}]"),
    );
    write(&project.path("app/Dockerfile"), "FROM scratch\n");
    for name in FILES {
        write(&project.path("app").join(name), "text");
    }
    project
}

#[test]
fn copy_takes_the_files_that_docker_would() {
    let version = Command::new("docker")
        .arg("--version")
        .output()
        .map(|it| Outcome::of(&it).text)
        .unwrap_or_default();
    let major = version
        .split([' ', '.'])
        .find_map(|word| word.parse::<u32>().ok());
    if major.is_none_or(|major| major < 23) {
        return skip::missing("a Docker client of version 23 or later");
    }
    let project = project();
    let daemon = MockDaemon::start();
    let mut random = fastrand::Rng::with_seed(1);
    let mut line = || {
        let names: Vec<_> = (0..random.usize(1..4))
            .map(|_| PATTERN_PIECES[random.usize(..PATTERN_PIECES.len())])
            .collect();
        format!("{}{}/\n", ["", "", "!"][random.usize(..3)], names.join("/"))
    };
    let generated: Vec<String> = (0..80)
        .map(|case| (0..=case % 4).map(|_| line()).collect())
        .collect();
    for patterns in TRICKY_PATTERNS
        .into_iter()
        .chain(generated.iter().map(String::as_str))
    {
        // BuildKit looks for exceptions in every excluded folder. The two added patterns make the
        // classic client do the same.
        write(
            &project.path("app/.dockerignore"),
            &format!("{patterns}\n!secrets/none\n!sub/deep/none\n"),
        );
        let mut docker = Command::new("docker");
        docker
            .args(["--host", &daemon.host, "build", "."])
            .env("DOCKER_BUILDKIT", "0")
            .current_dir(project.path("app"));
        let oracle = Outcome::of(&docker.output().unwrap());

        write(&project.path("app/.dockerignore"), patterns);
        if oracle.exit != 0 {
            oracle.says("pattern");
            project
                .run("render app/cudabox.yaml")
                .exits(2)
                .says("not a valid pattern");
            continue;
        }
        let known = |names: &BTreeSet<String>| {
            Vec::from_iter(FILES.iter().filter(|name| names.contains(**name)))
        };
        assert_eq!(
            known(&copied_files(&project)),
            known(&daemon.context.lock().unwrap()),
            "{patterns:?}"
        );
    }
}

#[test]
fn a_recipes_own_dockerignore_wins_and_a_bad_pattern_is_shown() {
    let project = project();
    write(&project.path("app/.dockerignore"), "*\n!a.txt");
    assert_eq!(copied_files(&project), ["a.txt".to_owned()].into());
    write(&project.path("app/cudabox.yaml.dockerignore"), "*\n!b.txt");
    assert_eq!(copied_files(&project), ["b.txt".to_owned()].into());
    sh(
        &project.path("app"),
        "mv cudabox.yaml base.yaml; echo 'extends: base.yaml' > cudabox.yaml",
    );
    assert_eq!(copied_files(&project), ["b.txt".to_owned()].into());
    write(&project.path("app/cudabox.yaml.dockerignore"), "a.txt\n[a");
    project
        .run("render app/cudabox.yaml")
        .exits(2)
        .says("not a valid pattern");
}

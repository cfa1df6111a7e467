//! Tests `wheels`, with stand-ins for a page of links and for GitHub's API.

use std::sync::{Arc, Mutex};

use axum::Router;
use axum::http::{HeaderMap, Uri};
use axum::response::Response;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::extensions::publish_devel;
use crate::project::{DEBIAN, Outcome, Project, sh, write};
use crate::python::publish;
use crate::shared_cache::{empty_cache, write_source_package};
use crate::skip::lacks_docker;

const FITTING: &str = "2.0+cu12torch2.9cxx11abiTRUE";
const LOCK: &str = "cudabox.yaml.lock";

/// Creates a project whose index has torch 2.8 and 2.9, and the sdist of `fast-attn` 1.5.
fn project() -> Project {
    let project = Project::with_stand_ins("");
    let server = &project.server;
    publish_devel(server);
    for name in [
        "numpy",
        "einops",
        "setuptools",
        "wheel",
        "ninja",
        "packaging",
    ] {
        publish(server, "simple", name, "1.0", &[]);
    }
    publish(server, "simple", "user", "1.0", &["fast-attn>=1.5"]);
    for version in ["2.8.0", "2.9.1"] {
        publish(server, "simple", "torch", version, &[]);
    }
    let sdist = server.root().join("simple/fast-attn/fast_attn-1.5");
    write_source_package(&sdist, "fast_attn");
    write(
        &sdist.join("PKG-INFO"),
        "Metadata-Version: 2.4\nName: fast-attn\nVersion: 1.5\n",
    );
    sh(
        &sdist,
        "cd .. && tar -czf fast_attn-1.5.tar.gz * && echo '<a href=fast_attn-1.5.tar.gz>fast_attn-1.5.tar.gz</a>' > index.html",
    );
    project
}

/// Adds a wheel whose module prints `version`, and returns it as an asset of a release. As in
/// flash-attn's wheels, the metadata lacks the local version.
fn add_wheel(project: &Project, version: &str, torch: &str) -> Value {
    let tree = TempDir::new().unwrap();
    let public = version.split('+').next().unwrap();
    let info = tree.path().join(format!("fast_attn-{public}.dist-info"));
    write(
        &info.join("METADATA"),
        &format!(
            "Metadata-Version: 2.1\nName: fast_attn\nVersion: {public}\nRequires-Dist: {torch}\nRequires-Dist: einops\n"
        ),
    );
    write(
        &info.join("WHEEL"),
        "Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: cp311-cp311-linux_x86_64\n",
    );
    write(&info.join("RECORD"), "");
    write(
        &tree.path().join("fast_attn.py"),
        &format!("import einops\nprint('{version}')\n"),
    );
    let file = format!("fast_attn-{version}-cp311-cp311-linux_x86_64.whl");
    let root = project.server.root();
    let path = root.join(&file);
    sh(
        tree.path(),
        &format!("python3 -m zipfile -c {} *", path.display()),
    );
    let link = file.replace('+', "%2B");
    sh(
        root,
        &format!(
            "mkdir -p links/fast-attn && echo '<a href=\"../../{link}\">a</a>' >> links/fast-attn/index.html"
        ),
    );
    json!({
        "browser_download_url": format!("{}/{link}", project.server.url),
        "state": "uploaded",
        "size": path.metadata().unwrap().len(),
        "digest": format!("sha256:{}", &sh(root, &format!("sha256sum {file}"))[..64]),
    })
}

fn write_recipe(project: &Project, base: &str, frameworks: &str, address: &str) {
    project.write_recipe(&format!(
        "os: debian 12\nbase: {base}\ncuda: {{version: 12.9, profile: runtime}}\n{frameworks}\n\
         pip: [user, {{name: fast-attn, wheels: '{address}'}}]"
    ));
}

fn locked_file(project: &Project) -> String {
    let lock: toml::Table = project.read(LOCK).parse().unwrap();
    lock["extension"][0]["file"]
        .as_str()
        .unwrap()
        .replace("-cp311-cp311-linux_x86_64.whl", "")
}

#[test]
fn a_fitting_wheel_from_a_page_is_pinned_and_installed_without_a_compiler() {
    if lacks_docker() {
        return;
    }
    let project = project();
    let server = &project.server;
    let base = project.build_base_with("python3-venv ca-certificates");
    for (version, torch) in [
        ("2.0+cu12torch2.9cxx11abiFALSE", "torch"),
        (FITTING, "torch"),
        ("2.1+cu13torch2.9cxx11abiTRUE", "torch"),
        ("2.2+cu12torch2.7cxx11abiTRUE", "torch"),
        ("2.3+cu12torch2.9cxx11abiTRUE", "torch==2.9.0"),
    ] {
        add_wheel(&project, version, torch);
    }
    write(
        &server.root().join("links/index.html"),
        "<a href='fast-attn/'>fast-attn</a>",
    );
    let page = format!("{}/links/", server.url);

    write_recipe(
        &project,
        &base,
        "frameworks: {torch: 2.8}",
        &format!("{page}absent.html"),
    );
    project.run("lock").exits(3).says("404");
    write_recipe(&project, &base, "frameworks: {torch: 2.8}", &page);
    project
        .run("lock")
        .exits(0)
        .says("fast-attn is compiled, because no wheel at")
        .says("are for torch 2.7 and 2.9, and the image has torch 2.8.0");
    assert_eq!(locked_file(&project), "fast_attn-1.5.tar.gz");
    assert_eq!(
        server.offsets("/links/fast-attn/").len(),
        1,
        "the stage does not ask again"
    );
    project.run("build --no-verify").exits(0);
    let script = "python -c 'import fast_attn; print(fast_attn.word)'";
    assert_eq!(project.run_in_image("", script), "first\n");
    project.run("render --out out").exits(0);
    assert!(
        project
            .read("out/Dockerfile")
            .contains("COPY --from=extensions")
    );
    project
        .run("render --no-lock --out open")
        .exits(1)
        .says("only a lock chooses");

    write_recipe(&project, &base, "frameworks: {torch: 2.9}", &page);
    project
        .run("lock")
        .exits(0)
        .says(&format!("Prebuilt fast_attn-{FITTING}"));
    // A newer wheel is not taken until the lock is updated.
    add_wheel(&project, "2.4+cu128torch2.9", "torch");
    write_recipe(
        &project,
        &base,
        "frameworks: {torch: 2.9}\ntargets: [L4]",
        &page,
    );
    project.run("lock").exits(0);
    assert_eq!(locked_file(&project), format!("fast_attn-{FITTING}"));

    let newer_sdist = "cp fast_attn-1.5.tar.gz fast_attn-3.0.tar.gz
        echo '<a href=fast_attn-3.0.tar.gz>fast_attn-3.0.tar.gz</a>' >> index.html";
    sh(&server.root().join("simple/fast-attn"), newer_sdist);
    let outdated = project.run("outdated").exits(0);
    outdated
        .says("2.4")
        .says(&format!("the wheels at {page} that fit"));

    let assert_is_installed = |suffix| {
        assert_eq!(
            project.run_in_image(suffix, "python -c 'import fast_attn'"),
            format!("{FITTING}\n")
        );
    };
    for builder in ["dockerfile", "layers"] {
        let built = project
            .run(&format!("build --no-verify --locked --builder {builder}"))
            .exits(0);
        assert!(!built.text.contains("Compiling"), "{}", built.text);
        assert_is_installed("");
    }
    project.docker_build("-rendered", "");
    assert_is_installed("-rendered");
    assert!(!project.read(LOCK).contains("cuda-nvcc"));

    project
        .run("export bundle --no-verify --out bundle")
        .exits(0);
    let with_empty_cache = |arguments: &str| {
        let cache = empty_cache();
        Outcome::of(
            &project
                .command(arguments)
                .env("CUDABOX_CACHE", cache.path())
                .output()
                .unwrap(),
        )
    };
    sh(&project.path(""), &format!("docker rmi {}", project.name));
    with_empty_cache("build --no-verify --offline --bundle bundle").exits(0);
    assert_is_installed("");

    sh(
        server.root(),
        &format!("cp fast_attn-2.4* fast_attn-{FITTING}-*"),
    );
    with_empty_cache("build --no-verify --locked")
        .exits(3)
        .says("is not the expected file");
    project.run("lock --update").exits(0);
    assert_eq!(locked_file(&project), "fast_attn-2.4+cu128torch2.9");
}

/// Answers as GitHub's API does for the repository `team/attn`, which has two pages of releases.
fn github_response(uri: &Uri, headers: &HeaderMap, releases: &[Value; 3]) -> Response<String> {
    let [draft, newest, oldest] = releases;
    let response = Response::builder();
    let host = headers["host"].to_str().unwrap();
    let next = format!(r#"<http://{host}/repositories/7/releases?per_page=50&page=2>; rel="next""#);
    let token = headers
        .get("authorization")
        .map(|value| value.to_str().unwrap());
    let (response, body) = match (
        token,
        uri.to_string()
            .trim_start_matches("/repos/team/attn/releases"),
    ) {
        (None, _) => {
            let limited = response.status(403).header("x-ratelimit-remaining", "0");
            (limited.header("x-ratelimit-reset", "3600"), json!({}))
        }
        (Some(token), _) if token != "Bearer hunter2" => (response.status(401), json!({})),
        (_, "?per_page=50") => (response.header("link", next), json!([draft, newest])),
        (_, "?per_page=50&page=2") => (response, json!([oldest])),
        (_, "/tags/v1") => (response, oldest.clone()),
        _ => (response.status(404), json!({})),
    };
    response.body(body.to_string()).unwrap()
}

#[test]
fn a_fitting_wheel_is_found_among_the_releases_of_a_repository() {
    if lacks_docker() {
        return;
    }
    let project = project();
    let releases = Arc::new(Mutex::new([
        json!({"draft": true, "assets": [add_wheel(&project, "2.2+cu128torch2.9", "torch")]}),
        json!({"assets": [add_wheel(&project, "2.1+cu128torch2.8", "torch")]}),
        json!({"assets": [add_wheel(&project, FITTING, "torch")]}),
    ]));
    let runtime = Runtime::new().unwrap();
    let listener = runtime
        .block_on(tokio::net::TcpListener::bind("127.0.0.1:0"))
        .unwrap();
    let api = format!("http://{}", listener.local_addr().unwrap());
    let served = releases.clone();
    let handler = async move |uri: Uri, headers: HeaderMap| {
        github_response(&uri, &headers, &served.lock().unwrap())
    };
    runtime.spawn(axum::serve(listener, Router::new().fallback(handler)).into_future());

    // The recipe does not name torch, so the wheels bring it.
    let lock = |path: &str, token: &str| {
        write_recipe(
            &project,
            &DEBIAN,
            "",
            &format!("https://github.com/team/attn/{path}"),
        );
        let mut command = project.command("lock --update");
        command.envs([
            ("CUDABOX_GITHUB_API", api.as_str()),
            ("GH_TOKEN", ""),
            ("GITHUB_TOKEN", token),
            ("CUDABOX_LOG", "debug"),
        ]);
        let outcome = Outcome::of(&command.output().unwrap());
        assert!(!outcome.text.contains("hunter"), "{}", outcome.text);
        outcome
    };
    lock("releases", "")
        .exits(3)
        .says("after 01:00:00 UTC, or set GITHUB_TOKEN");
    lock("releases", "hunter3")
        .exits(3)
        .says("refuses the token in GITHUB_TOKEN");
    lock("releases/tag/v9", "hunter2")
        .exits(3)
        .says("no such repository or release");
    lock("releases", "hunter2").exits(0);
    assert_eq!(locked_file(&project), format!("fast_attn-{FITTING}"));
    assert_eq!(project.locked_packages("wheel", "torch"), ["torch 2.9.1"]);
    assert!(!project.read(LOCK).contains("hunter"));

    releases.lock().unwrap()[2]["assets"][0]["digest"] =
        json!(format!("sha256:{}", "0".repeat(64)));
    lock("releases/tag/v1", "hunter2")
        .exits(3)
        .says("is not the expected file");
}

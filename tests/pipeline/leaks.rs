//! Tests that no credential reaches an image, a bundle, a rendered folder or a registry by
//! accident.

use crate::project::{DEBIAN, Outcome, Project, QUICKSTART, sh, write};
use crate::publishing;
use crate::registry::PASSWORD;
use crate::skip::lacks_docker;

const SECRET: &str = "correct-horse-battery";
const GIT: &str = "git -c user.name=someone -c user.email=someone@example.com";

/// Counts the lines of an image's layers and settings that contain `text`.
fn count_in_image(image: &str, text: &str) -> String {
    sh(
        "/".as_ref(),
        &format!("docker save {image} | grep -ac {text} || true"),
    )
}

#[test]
fn a_copied_folder_leaves_out_credentials_and_a_step_may_name_one() {
    if lacks_docker() {
        return;
    }
    let steps = "steps: [{copy: ., to: /app}, {copy: tls/named, to: /etc/app/}, {copy: code, to: /etc/app/, mode: 0750}]";
    let project = Project::small(steps);
    let files = format!(
        "git init -q; git remote add origin https://me:{SECRET}@example.com/a.git; mkdir -p tls deep/.env
        for name in .env deep/.env.local deep/.netrc .pypirc .git-credentials; do echo {SECRET} > $name; done
        printf -- '-----BEGIN PRIVATE KEY-----\\n%s\\n' {SECRET} > tls/key; echo -----BEGIN PRIVATE KEY----- > tls/named
        touch code .env.example deep/.env/python; printf '*.tar\\nout\\n' > .dockerignore"
    );
    sh(&project.path(""), &files);
    let left_out = "leaves out .env, .git, .git-credentials, .pypirc, deep/.env.local, deep/.netrc, tls/key and tls/named";
    project.run("build --no-verify").exits(0).says(left_out);
    project.run("render --out out").exits(0).says(left_out);
    project
        .run("export bundle --no-verify --out bundle.tar")
        .exits(0)
        .says(left_out);
    sh(
        &project.path(""),
        &format!("! grep -ra {SECRET} out bundle.tar"),
    );
    assert_eq!(count_in_image(&project.name, SECRET), "0\n");

    project
        .run(&format!(
            "build --no-verify --bundle bundle.tar --tag {}-bundled",
            project.name
        ))
        .exits(0);
    project
        .run(&format!(
            "build --no-verify --builder dockerfile --tag {}-oracle",
            project.name
        ))
        .exits(0);
    for suffix in ["", "-bundled", "-oracle"] {
        let inspect =
            "cd /app; ls .env.example deep/.env/python; test ! -e .git; stat -c '%a %n' /etc/app/*";
        let expected = ".env.example\ndeep/.env/python\n750 /etc/app/code\n600 /etc/app/named\n";
        assert_eq!(project.run_in_image(suffix, inspect), expected, "{suffix}");
    }
}

#[test]
fn a_project_whose_version_comes_from_git_builds_without_its_history() {
    if lacks_docker() {
        return;
    }
    let git_queries = "git describe --dirty; git describe --tags; git rev-parse HEAD; git log -1 --format=%ct; git archive HEAD | tar xO";
    let steps = format!(
        "steps: [{{copy: app, to: /app}}, {{run: 'cd /app && ({git_queries}) > /version'}}]"
    );
    let project = Project::small(&format!("apt: git\n{steps}"));
    let history = format!(
        "git init -q app; cd app; echo {SECRET} > old; git add old; {GIT} commit -qm {SECRET}; {GIT} tag -am {SECRET} v1.2
        git mv old code; echo new > code; {GIT} commit -qam second; git tag nightly; {GIT} commit -qm {SECRET} --allow-empty"
    );
    sh(&project.path(""), &history);
    let id = |flags: &str| {
        project
            .run(&format!("build --no-verify --json{flags}"))
            .exits(0)
            .json()["images"][0]["id"]
            .clone()
    };
    let first = id("");
    assert_eq!(
        project.run_in_image("", "cat /version; ls -A /app"),
        sh(&project.path("app"), git_queries) + "code\n"
    );
    assert_eq!(count_in_image(&project.name, SECRET), "0\n");

    project
        .run("export bundle --no-verify --out bundle.tar")
        .exits(0);
    sh(&project.path(""), "mv app first; git clone -q first app");
    assert_eq!([id(""), id(" --bundle bundle.tar")], [first.clone(), first]);
    write(&project.path("app/code"), "edited");
    id("");
    assert!(
        project
            .run_in_image("", "head -n 1 /version")
            .ends_with("-dirty\n")
    );
}

#[test]
fn a_secrets_value_is_found_in_any_copy_and_publish_takes_secrets() {
    let Some((mut project, registry)) = publishing::project() else {
        return;
    };
    registry.log_in(PASSWORD);
    let steps = "- {copy: app, to: /app}\n- {run: test -s /run/secrets/token, secrets: token}";
    project.write_bootstrap_recipe(&format!("{}\n{steps}", publishing::KEYS));
    write(
        &project.path("app/settings.py"),
        &format!("login('{SECRET}')\n"),
    );
    project.env.push(("CUDABOX_SECRET_TOKEN", SECRET.into()));
    let publish = publishing::publish(&registry, "--allow-untested --tag v1");
    for command in [
        &publish,
        "export bundle --no-verify --out a.tar",
        "render --out out",
    ] {
        project
            .run(command)
            .exits(2)
            .says("copies app/settings.py, which holds the secret `token`");
    }
    assert_eq!(registry.tag("v1"), None);

    project.env.pop();
    write(&project.path("app/settings.py"), "login()\n");
    write(&project.path("token.txt"), SECRET);
    project
        .run("export sbom --out a.json --secret id=token,src=token.txt")
        .exits(0);
    project
        .run(&format!("{publish} --secret id=token,src=token.txt"))
        .exits(0);
}

#[test]
fn a_credential_in_a_recipe_does_not_leave_the_machine() {
    let project = Project::with_real_mirrors(QUICKSTART);
    let token = format!("hf_{}", "aB3".repeat(12));
    let formats = [
        "bundle",
        "oci",
        "sbom",
        "sbom --from-lock",
        "apptainer",
        "lmod",
        "slurm",
        "devcontainer",
        "compose",
        "github",
    ];
    let commands = formats.map(|kind| format!("export {kind} --out out"));
    for command in commands
        .iter()
        .map(String::as_str)
        .chain(["publish --to 127.0.0.1:9/team/a"])
    {
        for set in [
            format!("env.ANY={token}"),
            format!("env.PIP_INDEX_URL=https://me:{SECRET}@index.invalid"),
        ] {
            let outcome = project.run(&format!("{command} --set {set}"));
            assert!(
                !outcome.text.contains(&token) && !outcome.text.contains(SECRET),
                "{}",
                outcome.text
            );
            outcome.exits(1).says("which would leave this machine");
        }
    }
    project
        .run(&format!(
            "export github --set env.DB_PASSWORD={SECRET} --set env="
        ))
        .exits(1)
        .says("`env.DB_PASSWORD`");
    project
        .run(&format!(
            "export github --install https://me:{SECRET}@example.com/a.whl"
        ))
        .exits(1);
    write(
        &project.path("app/README"),
        "postgres://user:password@localhost",
    );
    let copying = "export compose --set steps=[{copy:\tapp,to:\t/app}]";
    project.run(copying).exits(0);
    write(
        &project.path("app/main.py"),
        &format!("import hub\nhub.login('{token}')"),
    );
    project
        .run(copying)
        .exits(1)
        .says("main.py has a credential in line 2");
    assert!(!project.path("out").exists());

    write(
        &project.path("b.yaml"),
        &format!("{QUICKSTART}env: {{A: {token}}}\nsteps: [{{run: get {token}}}]"),
    );
    assert!(
        !project
            .run("diff cudabox.yaml b.yaml --all")
            .exits(1)
            .says("step.1")
            .text
            .contains(&token)
    );

    project.write_recipe(&format!("{QUICKSTART}env: {{HF_TOKEN: {token}, 'A B': c}}"));
    assert!(
        !project
            .run("check")
            .exits(2)
            .says("not a valid variable name")
            .text
            .contains(&token)
    );
}

#[test]
fn an_image_holds_nothing_of_its_stages_its_proxy_or_its_bases_token() {
    if lacks_docker() {
        return;
    }
    let stage = format!(
        "stages: {{build: {{env: {{DB_PASSWORD: {SECRET}}}, steps: {{run: 'touch /made # {SECRET}'}}}}}}"
    );
    let project = Project::small(&format!(
        "{stage}\nsteps: {{copy: /made, from: build, to: /}}"
    ));
    let name = &project.name;
    project.run("export sbom --out a.json").exits(0);
    assert_eq!(count_in_image(name, SECRET), "0\n");
    assert!(!project.run("verify").text.contains("recipe cannot be read"));
    project
        .run("export bundle --out a.tar")
        .exits(1)
        .says("`stages.build.env.DB_PASSWORD`");
    let copying_the_recipe =
        "export sbom --from-lock --out c.json --set steps=[{copy:\t.,to:\t/app}]";
    project
        .run(copying_the_recipe)
        .exits(1)
        .says("cudabox.yaml has a credential in line");

    for builder in ["layers", "dockerfile"] {
        let mut build = project.command(&format!(
            "build --no-verify --verbose --builder {builder} --set stages= --set"
        ));
        build
            .arg("steps=[{run: 'env | tee /saved'}]")
            .env("https_proxy", "http://me:p%40ss@127.0.0.1:9");
        let outcome = Outcome::of(&build.output().unwrap())
            .exits(1)
            .says("left the password of `https_proxy`");
        assert!(!outcome.text.contains("p%40ss"), "{}", outcome.text);
    }

    let base = format!(
        "docker commit -c 'ENV HF_TOKEN={SECRET}' $(docker create --name {name} {} true) {name}-base",
        *DEBIAN
    );
    sh("/".as_ref(), &format!("{base}; docker rm {name}"));
    let export =
        format!("export sbom --out b.json --set stages= --set steps= --set base={name}-base");
    project
        .run(&export)
        .exits(1)
        .says("variable HF_TOKEN holds a credential");
}

#[test]
fn a_recipe_reaches_outside_its_project_only_with_trust() {
    let project = Project::with_real_mirrors("");
    sh(
        &project.path(""),
        "git init -q team; mkdir team/app; ln -s ../../token team/app/link.txt; touch .git-credentials",
    );
    write(&project.path("token"), SECRET);
    write(
        &project.path("other/pyproject.toml"),
        "[project]\nname = 'other'\ndependencies = ['numpy']",
    );
    write(&project.path("base.yaml"), "env: {A: b}");
    write(&project.path("team/requirements.txt"), "numpy");
    write(&project.path("team/.env"), SECRET);
    let run = |keys: &str, flags: &str| {
        let cuda = if keys.starts_with("cuda") {
            ""
        } else {
            "cuda: 12.9\n"
        };
        write(
            &project.path("team/app/cudabox.yaml"),
            &format!("os: ubuntu 24.04\n{cuda}{keys}"),
        );
        project.run(&format!("render team/app/cudabox.yaml{flags}"))
    };
    run("pip: [-r ../requirements.txt]", "").exits(0);
    for keys in [
        "pip: [-r ../../token]",
        "pip: [-r link.txt]",
        "pip: [-r ../.env]",
        "matrix: {pip: [[-r ../../token]]}",
        "stages: {build: {pip: [-r ../../token]}}",
        "extends: ../../base.yaml",
        "python: {project: ../../other}",
        "cuda: {version: 12.9, from: runfile, file: ../../.git-credentials}",
        "cuda: {version: 12.9, from: runfile, file: ../.git/config}",
    ] {
        let outcome = run(keys, " --out out").exits(2).says("--trust");
        assert!(
            !outcome.text.contains(SECRET) && !project.path("out").exists(),
            "{keys}"
        );
    }
    run("pip: [-r ../../token]", " --trust").exits(0);
    run("pip: [-r ../../token]", "").exits(0).says(SECRET);
    run("extends: ../../base.yaml", "").exits(2);
    run("", " --set pip=-rtoken").exits(0);
}

#[test]
fn a_recipe_takes_another_images_name_only_with_trust() {
    if lacks_docker() {
        return;
    }
    let project = Project::small("");
    let name = &project.name;
    let id = || {
        sh(
            "/".as_ref(),
            &format!("docker inspect -f '{{{{.Id}}}}' {name}"),
        )
    };
    project
        .run(&format!("build --no-verify --tag {name}-own"))
        .exits(0);
    // An image that was committed from one of cudabox's has its label, but it is somebody else's
    // work.
    sh(
        "/".as_ref(),
        &format!(
            "docker commit $(docker create --name {name} {name}-own true) {name}; docker rm {name}"
        ),
    );
    let foreign_id = id();
    project
        .run("build --no-verify")
        .exits(2)
        .says("belongs to another image");
    project
        .run("build --no-verify --set name=cudabox-compiler:bookworm-12.9")
        .exits(2)
        .says("belongs to another image");
    assert_eq!(id(), foreign_id);
    sh("/".as_ref(), &format!("docker tag {name} {name}-theirs"));
    project.run("build --no-verify --trust").exits(0);
    assert_ne!(id(), foreign_id);
}

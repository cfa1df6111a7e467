//! Steps, stages and how an image runs: the same under both builders, a bundle and `docker build`.

use std::io::Write;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::nvidia;
use crate::project::{DEBIAN, Project, Seen, sh, write};
use crate::skip::lacks_docker;

const SECRET: &str = "correct-horse-battery";

const KEYS: &str = r#"
cuda: {version: 12.9, profile: runtime}
stages:
  build:
    apt: [jq]
    steps:
      - {copy: notes.txt, to: /out/deep/}
      - run: pwd > /out/deep/where && ln -s deep/where /out/link && touch /out/a.so /out/b.so.1 && chmod 600 /out/a.so
steps:
  - {copy: /out, from: build, to: /srv/new/out, owner: app}
  - {copy: /out/*.so*, from: build, to: /srv/libraries}
  - {copy: /out/link, from: build, to: /srv/}
  - {copy: /etc/debian_version, from: "BASE:latest", to: "/srv/it's $HOME"}
  - {copy: /out/deep/notes.txt, from: build, to: /srv/own/notes, owner: "1234"}
  - {download: URL/model.bin, to: /srv/models/, owner: "app:mail", executable: true}
  - run: pwd > /srv/started
image:
  workdir: /srv/my app
  user: app
  entrypoint: [env, "A=$B"]
  cmd: id -un
  expose: [8888, 53/udp]
  labels: {Team: 'say "$5"'}
  healthcheck: {run: [test, -d, /srv], start-period: 300}"#;

const LOOK: &str = r"find /srv -mindepth 1 -printf '%P %y %m %u:%g %l\n' | sort; cat /srv/{link,started,models/*}";

/// A project on a local Debian base, with a stand-in for CUDA 12.9.
pub fn project(keys: &str) -> Project {
    let mut project = Project::new("");
    nvidia::toolkit(&nvidia::folder(&project.server), "12.9.0", 37);
    nvidia::sign(&project.server);
    recipe(&project, keys);
    project.env.push(("TOKEN", SECRET.into()));
    project
}

fn recipe(project: &Project, keys: &str) {
    let keys = keys.replace("BASE", *DEBIAN).replace("URL", &project.server.url);
    project.recipe(&format!("os: debian 12\nbase: {}{keys}", *DEBIAN));
}

fn settings(image: &str) -> Value {
    let all: Value = serde_json::from_str(&sh("/".as_ref(), &format!("docker inspect {image}"))).unwrap();
    let config = &all[0]["Config"];
    let keys = ["WorkingDir", "User", "Entrypoint", "Cmd", "ExposedPorts", "Healthcheck"];
    keys.iter().map(|key| config[key].clone()).chain([config["Labels"]["Team"].clone()]).collect()
}

#[test]
fn an_application_is_the_same_however_it_is_built() {
    if lacks_docker() {
        return;
    }
    let project = project(KEYS);
    let name = &project.name;
    write(&project.path("notes.txt"), "notes\n");
    write(&project.server.root().join("model.bin"), "weights\n");
    project.run("build --no-verify").exits(0);
    project.run("build --no-verify --locked").exits(0).says("nothing has changed");
    let files = project.inside("", LOOK);
    insta::assert_snapshot!(files);
    let health = json!({"Test": ["CMD", "test", "-d", "/srv"], "StartPeriod": 300_000_000_000_u64});
    let ports = json!({"53/udp": {}, "8888/tcp": {}});
    let expected = json!(["/srv/my app", "app", ["env", "A=$B"], ["id", "-un"], ports, health, "say \"$5\""]);
    assert_eq!(settings(name), expected);
    assert_eq!(sh("/".as_ref(), &format!("docker run --rm --network=none {name}")), "app\n");

    project.run(&format!("build --no-verify --builder dockerfile --tag {name}-oracle")).exits(0);
    project.run("export bundle --no-verify --out bundle").exits(0);
    write(&project.server.root().join("model.bin"), "changed\n");
    std::fs::remove_file(project.path("notes.txt")).unwrap();
    project.run(&format!("build --no-verify --offline --bundle bundle --tag {name}-bundled")).exits(0);
    for suffix in ["-oracle", "-bundled"] {
        assert_eq!(project.inside(suffix, LOOK), files, "{suffix}");
        assert_eq!(settings(&format!("{name}{suffix}")), expected, "{suffix}");
    }

    write(&project.path("notes.txt"), "notes\n");
    project.run("lock --locked --set stages.build.apt=[jq,make]").exits(1).says("in the stage `build`");
    let copy = |path: &str| format!("--set steps={{\"copy\":\"{path}\",\"from\":\"build\",\"to\":\"/bin/\"}}");
    project.run(&format!("build {}", copy("/usr/bin/jq"))).exits(1).says("jq needs libjq.so.1, which the image lacks");
    project.run(&format!("build {}", copy("/absent"))).exits(1).says("build has no /absent to copy");
}

#[test]
fn a_rendered_dockerfile_gives_the_same_application() {
    if lacks_docker() {
        return;
    }
    let project = project(KEYS);
    write(&project.path("notes.txt"), "notes\n");
    write(&project.server.root().join("model.bin"), "weights\n");
    project.run("build --no-verify").exits(0);
    project.docker_build("-rendered", "");
    assert_eq!(project.inside("-rendered", LOOK), project.inside("", LOOK));
    assert_eq!(settings(&format!("{}-rendered", project.name)), settings(&project.name));
}

#[test]
fn a_secret_reaches_its_step_and_nothing_else() {
    if lacks_docker() {
        return;
    }
    let step = |script: &str| {
        format!("\ncuda: {{version: 12.9, profile: runtime}}\nsteps: [{{run: '{script}', secrets: [token]}}]")
    };
    let project = project(&step("cat /run/secrets/token; wc -c < /run/secrets/token > /length"));
    let build = "build --no-verify --verbose --secret id=token,env=TOKEN";
    project.run("build --no-verify").exits(2).says("needs the secret `token`");
    assert!(!project.run(&format!("build --secret token={SECRET}")).exits(2).text.contains(SECRET));
    assert!(!project.run(build).exits(0).says("***").text.contains(SECRET));
    assert_eq!(project.inside("", "cat /length; ls /run | grep secrets || true"), "21\n");
    let count = format!("docker save {} | grep -ac {SECRET} || true", project.name);
    assert_eq!(sh("/".as_ref(), &count), "0\n");

    write(&project.path("keys/token"), SECRET);
    let copying = "build --secret id=token,src=keys/token --set steps=[{copy:\tkeys,to:\t/app}]";
    project.run(copying).exits(2).says("a step copies keys/token, which holds the secret `token`");

    recipe(&project, &step("cp /run/secrets/token /kept"));
    project.run(build).exits(1).says("left the secret `token` in a file");

    recipe(&project, &step("echo half > /state; exit 7"));
    let mut command = project.command(&format!("{build} --shell-on-failure"));
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(b"echo $(cat /state) in $CUDA_HOME\n").unwrap();
    Seen::of(&child.wait_with_output().unwrap()).exits(1).says("exit status 7").says("half in /usr/local/cuda");
}

#[test]
fn a_program_without_code_for_a_target_is_found() {
    if lacks_docker() {
        return;
    }
    let keys = "os: debian 12\nbase: bootstrap\ncuda: {version: 13.0, from: wheels, profile: compiler}\ntargets: [L4]
stages: {build: {steps: [{copy: a.cu, to: /}, {run: 'nvcc -gencode arch=compute_86,code=sm_86 -o /a /a.cu'}]}}
steps: [{copy: a, from: build, to: /bin/}]";
    let project = Project::plain(keys);
    write(&project.path("a.cu"), "__global__ void k() {}\nint main() { k<<<1, 1>>>(); }\n");
    project.run("build").exits(0).says("code for the L4 (sm_89) is in 1");
    project.run("build --set targets=H100").exits(1).says("a has code for 8.6, and none for the H100");
}

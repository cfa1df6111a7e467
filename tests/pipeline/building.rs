//! Tests that `build` makes a working image, and that the rendered Dockerfile makes the same one.

use crate::project::{DEBIAN, Project, QUICKSTART, sh, write};
use crate::skip::lacks_docker;
use crate::{nvidia, python};

#[test]
fn the_quickstart_builds_once_and_again_offline() {
    if lacks_docker() {
        return;
    }
    let project = Project::with_real_mirrors(QUICKSTART);
    let first = project.run("build --json").exits(0).json();
    let image = &first["images"][0];
    let status = |name: &str| {
        image["checks"]
            .as_array()
            .unwrap()
            .iter()
            .find(|check| check["name"] == name)
            .unwrap()["status"]
            .clone()
    };
    assert_eq!(status("nvcc"), "passed");
    assert_eq!(
        status("hello"),
        if image["verified"] == true {
            "passed"
        } else {
            "not-tested"
        }
    );
    project
        .run("verify --require-gpu")
        .exits(if image["verified"] == true { 0 } else { 1 });
    assert_eq!(
        project.run_in_image(
            "",
            "dpkg --audit; apt-get -qq check; echo $CUDA_HOME $NVIDIA_REQUIRE_CUDA"
        ),
        "/usr/local/cuda cuda>=13.0\n"
    );

    let second = project.run("build --no-verify --json").exits(0).json();
    assert_eq!(
        (&second["built"], &second["images"][0]["id"]),
        (&false.into(), &image["id"])
    );

    project.remove_images();
    assert_eq!(
        project
            .run("build --locked --offline --no-verify --json")
            .exits(0)
            .json()["built"],
        true
    );
    assert!(
        project
            .run_in_image("", "nvcc --version")
            .contains("release 13.0")
    );
}

#[test]
fn plain_docker_installs_the_same_versions() {
    if lacks_docker() {
        return;
    }
    let project = Project::with_stand_ins("");
    let keys = "cuda: {version: 12.8.0, profile: runtime}\ncudnn: 9.10\nnccl: latest\napt: [hello]\npip: [app]";
    project.write_recipe(&format!("os: debian 12\nbase: {}\n{keys}", *DEBIAN));
    nvidia::publish_all(&project.server);
    python::publish(&project.server, "simple", "app", "1.0", &["helper"]);
    python::publish(&project.server, "simple", "helper", "1.0", &[]);
    project.run("build --no-verify").exits(0);
    python::publish(&project.server, "simple", "helper", "2.0", &[]);

    project.docker_build("-plain", "");
    let versions = "dpkg-query -W; pip freeze; apt-mark showhold; env | grep -v ^HOSTNAME | sort; cat /usr/share/cudabox/*";
    let built = project.run_in_image("", versions);
    assert_eq!(project.run_in_image("-plain", versions), built);
    assert!(
        [
            "cuda-cudart-12-8\t12.8.57-1",
            "helper==1.0",
            "libnccl2\t2.25.1-1+cuda12.8"
        ]
        .iter()
        .all(|line| built.contains(line))
    );
    assert!(
        !built.contains("127.0.0.1")
            && !project
                .run_in_image("", "cat /etc/apt/sources.list.d/* || true")
                .contains("127.0.0.1")
    );

    // Without the lock, apt must still keep to the recipe's cuDNN and to this CUDA's NCCL.
    project.docker_build("-open", " --no-lock");
    let open = project.run_in_image("-open", "dpkg-query -W 'libcudnn*' 'libnccl*'; pip freeze");
    assert_eq!(
        open,
        "libcudnn9-cuda-12\t9.10.2.21-1\nlibnccl2\t2.27.3-1+cuda12.9\napp==1.0\nhelper==2.0\n"
    );
}

#[test]
fn special_characters_in_a_recipe_reach_the_image_unchanged() {
    if lacks_docker() {
        return;
    }
    let project = Project::small(
        r#"
env:
  ODD: a "b" 'c' \d $$HOME `id` $(id) {{ x }}#é\
  PATH: /opt/tools:$PATH
  LATER: ${ODD}!
steps:
  - {copy: src, to: /app}
  - {copy: "it's [1].txt", to: '/a "b" $HOME\c/'}
  - {copy: .dockerignore, to: /renamed}
  - run: |
      cat > /heredoc <<'END'
      # kept \
      RUN $(id)
      END
  - run: false; true
  - run: '[ -x /app/tool ] && echo "$LATER" > /later'"#,
    );
    for (name, text) in [
        ("src/tool", ""),
        ("src/a.log", ""),
        ("src/keep.log", ""),
        ("it's [1].txt", "1"),
        (".dockerignore", "**/*.log\r\n!src/keep.log\r\n"),
    ] {
        write(&project.path(name), text);
    }
    sh(
        &project.path("src"),
        "chmod 700 tool && ln -s /etc/passwd link",
    );
    project
        .run("build --no-verify")
        .exits(0)
        .says("what they download is not locked");
    let inspect = r#"cat /later /heredoc; echo ${PATH%%:/usr*}; ls /a\ *; ls -d /a\ * /renamed; ls /app; readlink /app/link"#;
    let output = project.run_in_image("", inspect);
    insta::assert_snapshot!("odd_text", output);

    // Docker's classic builder must read the rendered Dockerfile in the same way.
    project.run("render --out out").exits(0);
    let key = std::fs::read_to_string(project.server.root().join("fingerprint")).unwrap();
    let arguments = format!(
        "--build-arg NVIDIA_MIRROR={}/cuda/repos --build-arg NVIDIA_KEY={}",
        project.server.url,
        key.trim()
    );
    sh(
        &project.path("out"),
        &format!(
            "DOCKER_BUILDKIT=0 docker build --force-rm --network=host {arguments} -t {}-plain .",
            project.name
        ),
    );
    assert_eq!(project.run_in_image("-plain", inspect), output);

    write(&project.path("src/a.log"), "ignored");
    project
        .run("build --no-verify")
        .exits(0)
        .says("nothing has changed");
    write(&project.path("src/keep.log"), "new");
    assert!(
        !project
            .run("build --no-verify")
            .exits(0)
            .says("Building Step 1")
            .text
            .contains("Building CUDA")
    );
    assert_eq!(project.run_in_image("", "cat /app/keep.log"), "new");
    project
        .run(
            "build --set steps=[{copy: ../,to: /x}]"
                .replace(": ", ":\t")
                .as_str(),
        )
        .exits(2)
        .says("outside the recipe's folder");
}

#[test]
fn a_failed_step_shows_its_command_and_last_lines() {
    if lacks_docker() {
        return;
    }
    let project = Project::small("steps:\n  - run: 'true'\n  - run: seq 100 && exit 7");
    let outcome = project
        .run("build --json")
        .exits(1)
        .says("Step 2 of the recipe failed with exit status 7");
    let finding = &outcome.json()["findings"][0];
    let output = finding["output"].as_array().unwrap();
    assert_eq!(
        (&finding["cause"], &output[0], output.last().unwrap()),
        (
            &"step-failed".into(),
            &"$ seq 100 && exit 7".into(),
            &"100".into()
        )
    );
    project
        .run("run --no-build -- true")
        .exits(125)
        .says("no image that was built");
}

#[test]
fn a_step_of_several_lines_stops_at_the_first_that_fails() {
    if lacks_docker() {
        return;
    }
    let project = Project::small("steps:\n  - run: |\n      (exit 5)\n      true");
    project
        .run("build")
        .exits(1)
        .says("failed with exit status 5");
}

#[test]
fn a_base_keeps_its_user_and_must_stay_what_was_locked() {
    if lacks_docker() {
        return;
    }
    let project = Project::small("");
    let base = format!("{}-base", project.name);
    let build_base = |line: &str| {
        sh(
            &project.path(""),
            &format!(
                "printf 'FROM {}\\n{line}\\nUSER nobody\\n' | DOCKER_BUILDKIT=0 docker build -t {base} -",
                *DEBIAN
            ),
        )
    };
    build_base("RUN touch /one");
    project.write_recipe(&format!(
        "os: debian 12\nbase: {base}\ncuda: {{version: 12.9, profile: runtime}}"
    ));
    let build = "build --no-verify";
    project
        .run(&format!(
            "{build} --set os=debian13 --set cuda.version=13.1"
        ))
        .exits(1)
        .says("is Debian 12, not Debian 13");
    project.run(build).exits(0);
    assert_eq!(
        project.run_in_image("", "whoami; cat /usr/local/cuda/lib64/cudart"),
        "nobody\n12.9.37"
    );

    let set_base_variable = |value: &str| {
        sh(
            &project.path(""),
            &format!(
                "printf 'FROM {base}\\nENV A={value}' | DOCKER_BUILDKIT=0 docker build -t {base} -"
            ),
        )
    };
    set_base_variable("1");
    for builder in ["layers", "dockerfile"] {
        project
            .run(&format!("{build} --builder {builder}"))
            .exits(1)
            .says("no longer the image that was locked");
    }
    assert_eq!(
        project.run("lock --update --json").exits(0).json()["changes"][0]["name"],
        "base"
    );
    project.run(build).exits(0);
    assert_eq!(project.run_in_image("", "echo $A"), "1\n");

    // A lock that has no hash of the base's settings accepts them as they are.
    sh(
        &project.path(""),
        "sed -i '/^config = /d' cudabox.yaml.lock",
    );
    project.run(&format!("{build} --locked")).exits(0);
    set_base_variable("2");
    project.run(&format!("{build} --locked")).exits(0);
    assert_eq!(project.run_in_image("", "echo $A"), "2\n");

    build_base("RUN touch /two");
    project
        .run(build)
        .exits(1)
        .says("no longer the image that was locked");
}

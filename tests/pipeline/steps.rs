//! Tests what a step sees of the steps before it, and what its layer keeps.

use crate::layers::layer_ids;
use crate::nvidia;
use crate::project::{DEBIAN, Project, sh, write};
use crate::skip::lacks_docker;

const TIMED_STEPS: &str = r#"
steps:
  - {copy: src, to: /app}
  - run: chmod +x /app/app && cd /app && python3 -c 'import config'
  - run: |
      cd /app
      make -s app based
      sed -i s/1/2/ config.py
      echo old > made && sleep 0.1 && echo new > made.c
  - run: cd /app && make -s made && python3 -c 'import config; print(config.X)' > seen"#;

/// Sets the modification time of files in `folder` to the given days of one month.
fn set_dates(project: &Project, folder: &str, days: [(&str, u32); 2]) {
    for (name, day) in days {
        sh(
            &project.path(folder),
            &format!("touch -d 2024-03-{day:02} {name}"),
        );
    }
}

#[test]
fn steps_see_which_file_is_newer_but_layers_do_not_depend_on_checkout_times() {
    if lacks_docker() {
        return;
    }
    let project = Project::small("");
    let name = &project.name;
    let base =
        project.build_base_with("make python3-minimal && mkdir /app && echo old > /app/based");
    project.write_recipe(&format!(
        "os: debian 12\nbase: {base}\ncuda: {{version: 12.9, profile: runtime}}{TIMED_STEPS}"
    ));
    let files = [
        ("app", "old\n"),
        ("app.c", "new\n"),
        ("based.c", "new\n"),
        ("config.py", "X = 1\n"),
    ];
    for (name, text) in files
        .into_iter()
        .chain([("Makefile", "%: %.c\n\tcp $< $@\n")])
    {
        write(&project.path(&format!("src/{name}")), text);
    }
    let inspect = "cd /app; cat app based made seen";
    let build = || project.run("build --no-verify --json").exits(0).json();

    set_dates(&project, "src", [("app", 1), ("app.c", 2)]);
    let id = build()["images"][0]["id"].clone();
    assert_eq!(project.run_in_image("", inspect), "new\nnew\nnew\n2\n");
    let imports = "cd /app; python3 -B -v -c 'import config' 2>&1 | grep -c 'config.*pyc matches'";
    assert_eq!(
        project.run_in_image("", imports),
        "1\n",
        "the bytecode is still valid"
    );
    assert_eq!(build()["built"], false);

    project
        .run(&format!(
            "build --no-verify --builder dockerfile --tag {name}-oracle"
        ))
        .exits(0);
    project
        .run("export bundle --no-verify --out bundle")
        .exits(0);
    project.run("render --out out").exits(0);
    sh(
        &project.path("out/Dockerfile.d/step-1"),
        "[ app.c -nt app ] && [ Makefile -nt app.c ]",
    );

    // These times are those of another checkout, in which the steps write the same bytes.
    set_dates(&project, "src", [("Makefile", 3), ("config.py", 1)]);
    set_dates(&project, "src", [("app", 20), ("app.c", 21)]);
    assert_eq!(build()["images"][0]["id"], id);

    set_dates(&project, "src", [("app", 22), ("app.c", 21)]);
    assert_eq!(build()["built"], true);
    assert_eq!(project.run_in_image("", inspect), "old\nnew\nnew\n2\n");

    project
        .run(&format!(
            "build --no-verify --offline --bundle bundle --tag {name}-bundled"
        ))
        .exits(0);
    for suffix in ["-oracle", "-bundled"] {
        assert_eq!(
            project.run_in_image(suffix, inspect),
            "new\nnew\nnew\n2\n",
            "{suffix}"
        );
    }
}

#[test]
fn a_change_of_metadata_alone_is_kept() {
    if lacks_docker() {
        return;
    }
    let project = Project::small("");
    let base = project.build_base_with("libcap2-bin attr acl");
    // The second pair of capabilities is stored as the byte that ends a line.
    let keys = r"
cuda: {version: 12.9, profile: runtime}
stages:
  tools: {steps: [{run: 'mkdir /out && cp /bin/true /out/tool && chmod 4755 /out/tool && setcap cap_kill+p /out/tool'}]}
steps:
  - run: mkdir /data && cd /data && touch raised odd lowered noted shared linked && setcap cap_kill+p lowered
  - run: |
      cd /data
      setcap cap_net_raw+p raised cap_dac_override,cap_fowner+p odd -r lowered cap_sys_nice+p /usr/bin/nice
      setfattr -n user.note -v kept noted /srv
      setfacl -m u:man:w shared
      ln linked link
      chmod 775 /usr/share
  - {copy: /out, from: tools, to: /data/all, owner: man}
  - {copy: /out/tool, from: tools, to: /data/one, owner: man}";
    project.write_recipe(&format!("os: debian 12\nbase: {base}{keys}"));
    project.run("build --no-verify").exits(0);
    let inspect = "cd /data; getcap raised odd lowered /usr/bin/nice all/tool one; getfattr --only-values -n user.note noted /srv 2> /dev/null
        echo; getfacl -c shared | grep man; stat -c %h link; stat -c '%a %U' /usr/share all/tool one";
    assert_eq!(
        project.run_in_image("", inspect),
        "raised cap_net_raw=p\nodd cap_dac_override,cap_fowner=p\n/usr/bin/nice cap_sys_nice=p\nall/tool cap_kill=p\n\
         one cap_kill=p\nkeptkept\nuser:man:-w-\n2\n775 root\n4755 man\n4755 man\n"
    );
}

#[test]
fn secrets_that_packages_generate_are_removed_and_sshd_makes_new_host_keys() {
    if lacks_docker() {
        return;
    }
    let project = Project::small(
        "apt: [openssh-server, ssl-cert, dbus, database]
steps:
  - run: apt-get update -o Dir::Etc::SourceParts=/dev/null && apt-get install --yes --no-install-recommends munge=* && rm -rf /var/lib/apt/lists/*
  - run: /usr/sbin/sshd -t && ssh-keygen -q -t ed25519 -N '' -f /etc/mine",
    );
    let script = "#!/bin/sh\numask 077; echo d_key=1 > /etc/rsakeys.ini; printf 'user = a\\npassword = b\\n' > /etc/debian.cnf";
    nvidia::publish_deb(
        &nvidia::repository(&project.server),
        "database",
        "1",
        "",
        &[("DEBIAN/postinst", script)],
    );
    nvidia::sign(&project.server);
    project.run("build --no-verify").exits(0);
    project
        .run(&format!(
            "build --no-verify --builder dockerfile --tag {}-oracle",
            project.name
        ))
        .exits(0);
    project.docker_build("-rendered", "");
    let secrets =
        "grep -rls 'PRIVATE KEY' /etc /var; find /etc /var -name '*.key' -o -name 'ssh_host*' -o -name '*snakeoil*'
        find /etc /var -name machine-id -size +0 -o -name rsakeys.ini; cat /etc/debian.cnf";
    let serve = "cat /etc/mine.pub > /etc/ssh/allowed
        echo 'AuthorizedKeysFile /etc/ssh/allowed' >> /etc/ssh/sshd_config
        START > /dev/null 2>&1
        ssh -i /etc/mine -o StrictHostKeyChecking=no -o ConnectionAttempts=30 -q 127.0.0.1 cat /etc/ssh/ssh_host_ed25519_key.pub";
    let mut host_keys = std::collections::BTreeSet::new();
    for suffix in ["", "-oracle", "-rendered"] {
        assert_eq!(
            project.run_in_image(suffix, secrets),
            "/etc/mine\nuser = a\npassword =\n",
            "{suffix}"
        );
        for start in ["/usr/sbin/sshd", "service ssh start"] {
            let key = project.run_in_image(suffix, &serve.replace("START", start));
            assert!(
                key.starts_with("ssh-ed25519")
                    && host_keys.insert(key.split(' ').nth(1).unwrap().to_owned())
            );
        }
    }
    let services = "service munge start > /dev/null; munge -n | unmunge > /dev/null; ls /etc/ssl/private
        service ssh start > /dev/null; until [ -s /run/sshd.pid ]; do sleep 0.1; done; service ssh stop > /dev/null
        timeout 60 sh -c 'while [ -e /run/sshd.pid ]; do sleep 0.1; done'; dpkg --audit";
    assert_eq!(
        project.run_in_image("", services),
        "ssl-cert-snakeoil.key\n"
    );
}

/// Builds the image `NAME-base:DEPTH`, which is [`DEBIAN`] with small layers added until it has
/// `depth` layers, and returns its name.
fn build_deep_base(project: &Project, depth: usize) -> String {
    let script = r#"
import hashlib, io, json, sys, tarfile
(manifest,) = json.load(open("manifest.json"))
config = json.load(open(manifest["Config"]))
config.pop("history", None)
while len(manifest["Layers"]) < int(sys.argv[2]):
    name = f"layer-{len(manifest['Layers'])}"
    with tarfile.open(name, "w") as tar:
        tar.addfile(tarfile.TarInfo(name), io.BytesIO())
    manifest["Layers"].append(name)
    config["rootfs"]["diff_ids"].append("sha256:" + hashlib.sha256(open(name, "rb").read()).hexdigest())
json.dump(config, open("config.json", "w"))
json.dump([{"Config": "config.json", "RepoTags": [sys.argv[1]], "Layers": manifest["Layers"]}], open("manifest.json", "w"))"#;
    let folder = tempfile::tempdir().unwrap();
    let base = format!("{}-base:{depth}", project.name);
    write(&folder.path().join("deepen.py"), script);
    let save = format!(
        "docker save {} | tar -x && rm -f index.json oci-layout",
        *DEBIAN
    );
    sh(
        folder.path(),
        &format!("{save} && python3 deepen.py {base} {depth} && tar -c * | docker load"),
    );
    base
}

#[test]
fn more_layers_than_docker_takes_are_merged_or_refused_at_the_start() {
    if lacks_docker() {
        return;
    }
    let project = Project::small("");
    let keys = "
cuda: {version: 12.9, profile: runtime}
steps:
  - run: mkdir /d && touch /d/old /gone && echo 1 > /one && ln /one /link
  - run: rm -r /d /gone /layer-7 /etc/apt
  - run: mkdir /d /etc/apt && touch /d/new /etc/apt/only
  - run: rm /one && echo 2 > /one
  - run: echo 3 > /three";
    project.write_recipe(&format!(
        "os: debian 12\nbase: {}{keys}",
        build_deep_base(&project, 119)
    ));
    project.run("build --no-verify").exits(0);
    assert_eq!(layer_ids(&project.name).len(), 120);
    let inspect = "ls /d /etc/apt; cat /link /one /three /usr/local/cuda/lib64/cudart; [ ! -e /gone -a ! -e /layer-7 ]";
    assert_eq!(
        project.run_in_image("", inspect),
        "/d:\nnew\n\n/etc/apt:\nonly\n1\n2\n3\n12.9.37"
    );
    project
        .run(&format!(
            "build --no-verify --builder dockerfile --tag {}-oracle",
            project.name
        ))
        .exits(0);
    project.run("render").exits(2).says("but Docker allows 125");

    project.write_recipe(&format!(
        "os: debian 12\nbase: {}{keys}",
        build_deep_base(&project, 125)
    ));
    assert!(
        !project
            .run("build --no-verify")
            .exits(1)
            .says("the base has 125 layers")
            .text
            .contains("Building")
    );
}

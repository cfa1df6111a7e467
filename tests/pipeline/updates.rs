//! Tests security updates, with a signed stand-in for Debian's two archives.

use std::path::Path;

use serde_json::{Value, json};

use crate::nvidia::publish_deb;
use crate::project::{DEBIAN, Outcome, Project, sh, write};
use crate::publishing::{KEYS, publish};
use crate::registry::Registry;
use crate::skip::lacks_docker;

const MAIN: &str = "debian/pool/bookworm";
const UPDATES: &str = "debian/pool/bookworm-updates";
const SECURITY: &str = "debian-security/pool/bookworm-security";

/// Publishes a package whose file `/usr/lib/NAME/data` has its version and then `padding`.
fn release(project: &Project, pool: &str, package: &str, depends: &str, padding: &str) {
    let (name, version) = package.split_once(' ').unwrap();
    let (path, text) = (
        format!("usr/lib/{name}/data"),
        format!("{version}\n{padding}"),
    );
    let folder = project.server.root().join(pool);
    publish_deb(&folder, name, version, depends, &[(&path, &text)]);
}

/// Indexes the three suites, and signs them with the key of the stand-in for NVIDIA's repository.
fn sign(project: &Project) {
    let script = r#"
        export GNUPGHOME="$PWD/gnupg"
        for pool in $pools; do (
            cd ${pool%%/*}; suite=${pool##*/}; index=main/binary-amd64/Packages
            mkdir -p pool/$suite dists/$suite/main/binary-amd64
            dpkg-scanpackages --multiversion pool/$suite > dists/$suite/$index
            cd dists/$suite
            printf 'Codename: bookworm\nSHA256:\n %s %s %s\n' $(sha256sum < $index | cut -c-64) $(wc -c < $index) $index > Release
            gpg --batch --yes --digest-algo SHA256 --clearsign --output InRelease Release
        ) done
        gpgconf --kill gpg-agent"#;
    let pools = format!("pools='{MAIN} {UPDATES} {SECURITY}'; mkdir -p $pools");
    sh(project.server.root(), &format!("{pools}\n{script}"));
}

/// Creates a project on a real Debian base, whose mirror has only what the test publishes.
fn project() -> Project {
    let mut project = Project::small("");
    let mirror = format!("{}/debian", project.server.url);
    project.env.push(("CUDABOX_DEBIAN_MIRROR", mirror));
    project
}

/// Returns `NAME TO` for each change.
pub fn changes(outcome: Outcome) -> Vec<String> {
    let json = outcome.exits(0).json();
    let changes = json["changes"].as_array().unwrap().iter();
    let text = |value: &Value| value.as_str().unwrap_or("removed").to_owned();
    changes
        .map(|change| format!("{} {}", text(&change["name"]), text(&change["to"])))
        .collect()
}

/// Returns these keys of the package's row in the JSON of `outdated`.
#[track_caller]
pub fn row(json: &Value, name: &str, keys: &str) -> Value {
    let mut packages = json["packages"].as_array().unwrap().iter();
    let package = packages.find(|package| package["name"] == name);
    let package = package.unwrap_or_else(|| panic!("no {name} in {json:#}"));
    keys.split(' ').map(|key| package[key].clone()).collect()
}

#[test]
fn a_security_update_adds_one_small_layer_above_the_published_ones() {
    if lacks_docker() {
        return;
    }
    let Some(registry) = Registry::start() else {
        return;
    };
    let mut project = project();
    project
        .env
        .push(("DOCKER_CONFIG", registry.docker_config()));
    let apt = "apt: [tool, large, calm]";
    project.write_recipe(&format!("os: debian 12\nbase: {}\n{apt}\n{KEYS}", *DEBIAN));
    let noise = sh(Path::new("/"), "head -c 10500000 /dev/urandom | base64");
    release(&project, MAIN, "large 1", "", &noise);
    release(&project, MAIN, "calm 1", "", "");
    release(&project, SECURITY, "library 1", "", "");
    release(&project, MAIN, "tool 1", "library (= 1)", "");
    sign(&project);
    let publish_layers = |tag: &str| {
        let flags = format!("--locked --allow-untested --json --tag {tag}");
        let json = project.run(&publish(&registry, &flags)).exits(0).json();
        let manifest = registry.json(json["images"][0]["digest"].as_str().unwrap());
        manifest["layers"].as_array().unwrap().clone()
    };
    project.run("lock").exits(0);
    let first_lock = project.read("cudabox.yaml.lock");
    assert!(first_lock.contains("\nformat = 1\n"));
    project.run("outdated --fail-on security").exits(0);
    let before = publish_layers("one");

    // `hostname` is in the base. As on real mirrors, a security update removes the one before.
    sh(project.server.root(), &format!("rm {SECURITY}/*"));
    release(&project, SECURITY, "hostname 99", "", "");
    release(&project, SECURITY, "library 2", "", "");
    release(&project, SECURITY, "large 2", "", "");
    release(&project, UPDATES, "tool 2", "library (= 2)", "");
    release(&project, UPDATES, "calm 2", "", "");
    release(&project, UPDATES, "hostname 100", "", "");
    crate::nvidia::publish_toolkit(&crate::nvidia::repository(&project.server), "12.9.1", 79);
    crate::nvidia::sign(&project.server);
    sign(&project);

    let published = format!("{}/team/cuda:one", registry.host);
    for subject in ["cudabox.yaml", &published] {
        let outdated = project.run(&format!("outdated {subject} --fail-on security --json"));
        let json = outdated.exits(1).json();
        let keys = "allowed newest security held_by";
        let expected = json!(["99", "100", true, ["the base image"]]);
        assert_eq!(row(&json, "hostname", keys), expected);
        assert_eq!(row(&json, "calm", "newest security"), json!(["2", false]));
        assert_eq!(row(&json, "cuda", "newest"), json!(["12.9.1"]));
    }
    let why = project.run(&format!("why library {published} --json"));
    assert_eq!(why.exits(0).json()["chains"], json!([["tool", "library"]]));

    let fixes = ["hostname 99", "large 2", "library 2", "tool 2"];
    let security = |flags: &str| project.run(&format!("lock --update --security --json{flags}"));
    assert_eq!(changes(security(" --dry-run")), fixes);
    assert_eq!(project.read("cudabox.yaml.lock"), first_lock);
    assert_eq!(
        changes(security("").says("library 1, which the mirror no longer lists")),
        fixes
    );
    let patched_lock = project.read("cudabox.yaml.lock");
    assert!(patched_lock.contains("\nformat = 7\n") && patched_lock.contains("\ndebs-date = "));
    assert_eq!(changes(security("")), [""; 0]);
    assert_eq!(project.read("cudabox.yaml.lock"), patched_lock);
    project.run("outdated --fail-on security").exits(0);
    project.run("outdated --fail-on any").exits(1);

    // Above the shared layers are the recipe's step, and the image's copy of its lock.
    let after = publish_layers("two");
    let shared = before.len() - 2;
    assert_eq!(after[..shared], before[..shared]);
    let size =
        |layers: &[Value]| -> u64 { layers.iter().filter_map(|it| it["size"].as_u64()).sum() };
    assert!(size(&after[shared..]) < 1_000_000 && size(&after[..shared]) > 30_000_000);
    let versions = "cd /usr/lib && head -qn1 hostname/data large/data library/data calm/data";
    let check = format!("{versions} && dpkg --verify large && apt-get -qq check");
    assert_eq!(project.run_in_image("", &check), "99\n2\n2\n1\n");

    // apt could not download the replaced version for a rendered Dockerfile.
    project.run("render --out out").exits(0);
    let dockerfile = project.read("out/Dockerfile");
    assert!(dockerfile.contains("hostname=99") && !dockerfile.contains("library=1"));
    // An old lock is still built as it was.
    write(&project.path("cudabox.yaml.lock"), &first_lock);
    assert_eq!(publish_layers("one"), before);
}

#[test]
fn new_locks_are_patched_and_later_ones_keep_their_patches() {
    if lacks_docker() {
        return;
    }
    let project = project();
    let lock = |flags: &str| changes(project.run(&format!("lock --json{flags}")));
    release(&project, MAIN, "pinned 1", "", "");
    release(&project, SECURITY, "pinned 2", "", "");
    release(&project, SECURITY, "hostname 99", "", "");
    release(&project, UPDATES, "hostname 100", "", "");
    sign(&project);
    project.write_small_recipe("apt: [pinned=1]\nstages: {tools: {}}");
    project
        .run("lock")
        .exits(0)
        .says("cannot update to pinned 2");
    assert_eq!(project.locked_packages("patch", ""), ["hostname 99"]);
    assert!(
        project
            .read("cudabox.yaml.lock")
            .contains("[[stage.tools.patch]]")
    );
    let json = project.run("outdated --json").exits(0).json();
    let expected = json!(["1", true, ["the pin `pinned=1`"]]);
    assert_eq!(row(&json, "pinned", "allowed security held_by"), expected);

    release(&project, SECURITY, "sed 99", "", "");
    sign(&project);
    assert_eq!(lock(""), [""; 0]);
    assert_eq!(lock(" --upgrade-package hostname"), ["hostname 100"]);
    assert_eq!(lock(" --update"), ["sed 99"]);

    // Without the suite, "no security updates" would be a guess.
    sh(project.server.root(), "rm -r debian-security");
    project.write_small_recipe("");
    project.run("lock").exits(0);
    let outdated = project.run("outdated --fail-on security");
    outdated.exits(1).says("not every package could be checked");
    let security = project.run("lock --update --security");
    security.exits(3).says("no security updates for Debian 12");
    project.run("lock --security").exits(2).says("--update");
}

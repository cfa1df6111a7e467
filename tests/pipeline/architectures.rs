//! Tests that the images of a matrix for amd64 and arm64 are published under one tag.

use serde_json::{Value, json};

use crate::project::{Outcome, Project, sh, write};
use crate::publishing::{self, KEYS, publish};
use crate::registry::{PASSWORD, Registry};
use crate::skip::{self, lacks_program};

const TAG: &str = "12.9.0-runtime-debian12";
const MATRIX: &str = "matrix: {arch: [amd64, arm64]}";

fn project() -> Option<(Project, Registry)> {
    if cfg!(target_arch = "aarch64") {
        skip::unavailable("these tests take arm64 for the foreign architecture");
        return None;
    }
    if lacks_program("skopeo") || lacks_program("jq") {
        return None;
    }
    let (project, registry) = publishing::project()?;
    let repositories = project.server.root().join("cuda/repos/debian12");
    sh(&repositories, "cp -r x86_64 sbsa");
    project.write_bootstrap_recipe(&format!("{KEYS}\n{MATRIX}"));
    Some((project, registry))
}

/// Runs a script in which `$image` is the repository, and `skopeo` and `docker` are logged in.
#[track_caller]
fn with_login(project: &Project, registry: &Registry, script: &str) -> String {
    let host = &registry.host;
    let setup = format!(
        "export DOCKER_CONFIG=$PWD/login REGISTRY_AUTH_FILE=$PWD/login/config.json; image={host}/team/cuda
         echo {PASSWORD} | docker login --username team --password-stdin {host} >/dev/null 2>&1"
    );
    sh(&project.path(""), &format!("{setup}\n{script}"))
}

/// Asserts that skopeo and Docker each find both images under the tag.
#[track_caller]
fn assert_both_are_read(project: &Project, registry: &Registry, tag: &str) {
    let script = format!(
        "for arch in amd64 arm64; do
             skopeo inspect --tls-verify=false --override-arch $arch --format '{{{{.Architecture}}}}' docker://$image:{tag}
             docker pull --quiet --platform linux/$arch $image:{tag} >/dev/null
             docker image inspect --format '{{{{.Architecture}}}}' $image:{tag}
             docker rmi $image:{tag} >/dev/null
         done"
    );
    assert_eq!(
        with_login(project, registry, &script),
        "amd64\namd64\narm64\narm64\n"
    );
}

#[test]
fn a_shared_tag_moves_only_when_every_job_has_published_from_the_same_sources() {
    let Some((project, registry)) = project() else {
        return;
    };
    let job = |flags: &str| {
        let arguments = publish(
            &registry,
            &format!("--allow-untested --only arch=amd64 --json{flags}"),
        );
        project.run(&arguments).exits(0)
    };
    job("").says("run `cudabox lock` for the whole matrix");
    let alone = job(" --tag latest").json()["images"][0].clone();
    let (_, tag) = alone["reference"]
        .as_str()
        .unwrap()
        .rsplit_once(':')
        .unwrap();
    assert_eq!(alone["digest"], registry.tag(tag).unwrap());
    assert_eq!(registry.tag("latest"), None);
    project.run("lock").exits(0);
    let first = job(" --locked")
        .says("stays as it is without `arm64`")
        .json();
    assert_eq!(registry.tag(TAG), None);
    let amd64 = registry.tag(&format!("{TAG}-amd64")).unwrap();

    // The other job's image is a copy that only claims to be for arm64, so no emulator is needed.
    let part = first["indexes"][0]["missing"][0]["tag"].as_str().unwrap();
    let script = format!(
        r#"skopeo copy -q --src-tls-verify=false docker://$image:{TAG}-amd64 dir:other; cd other
           jq -c '.architecture = "arm64"' $(jq -r '.config.digest[7:]' manifest.json) > config
           hash=$(sha256sum < config | cut -c-64); size=$(wc -c < config); mv config $hash
           jq -c ".config.digest = \"sha256:$hash\" | .config.size = $size" manifest.json > new; mv new manifest.json
           skopeo copy -q --dest-tls-verify=false dir:. docker://$image:{part}"#
    );
    with_login(&project, &registry, &script);
    let plan = job(" --dry-run").json();
    assert_eq!(registry.tag(TAG), None);
    job(" --tag latest");
    job("");
    let digest = registry.tag(TAG).unwrap();
    assert_eq!(plan["indexes"][0]["digest"], digest);
    assert_eq!(registry.tag("latest").as_ref(), Some(&digest));
    let index = registry.json(&digest);
    assert_eq!(
        index["mediaType"],
        "application/vnd.oci.image.index.v1+json"
    );
    let manifests = index["manifests"].as_array().unwrap().iter();
    let digests: Vec<_> = manifests.map(|it| it["digest"].clone()).collect();
    assert_eq!(digests, [amd64, registry.tag(part).unwrap()]);
    assert_both_are_read(&project, &registry, TAG);
    job(" --check");

    let listing = project.run(&format!("images {}/team/cuda --json", registry.host));
    let listing = listing.exits(0).json();
    let images = listing["images"].as_array().unwrap();
    let is_latest = |image: &&Value| image["reference"].as_str().unwrap().ends_with(":latest");
    assert_eq!(
        (images.len(), images.iter().filter(is_latest).count()),
        (5, 2)
    );

    // Once the locks have different dates, amd64 alone has the tag of an earlier index.
    let dated = job(" --tag d{date}").json()["indexes"][0].clone();
    let dated_tag = dated["tag"].as_str().unwrap();
    let lock = project.read("cudabox.yaml.lock");
    let year = lock.rfind("\ndate = \"").unwrap() + "\ndate = \"".len();
    let older = format!("{}2020{}", &lock[..year], &lock[year + 4..]);
    write(&project.path("cudabox.yaml.lock"), &older);
    job(" --tag d{date}")
        .says("differ in a version or in their date")
        .says("is not replaced by the amd64 image alone");
    assert_eq!(registry.tag(dated_tag).as_ref(), Some(&digest));

    // An index that has lost an image does not hide the other tags.
    let lost = registry.tag(part).unwrap();
    let link = format!("_manifests/revisions/{}", lost.replace(':', "/"));
    sh(
        registry.storage(),
        &format!("rm -r docker/registry/v2/repositories/team/cuda/{link}"),
    );
    project
        .run(&format!("images {}/team/cuda --has libc6", registry.host))
        .exits(0)
        .says("a part of latest")
        .says("not searched")
        .says("Found in 1 of 1 image");

    // A new amd64 image is never combined with the arm64 image of the old recipe.
    project.write_bootstrap_recipe(&format!("{KEYS}\n{MATRIX}\nenv: {{A: b}}"));
    job("").says("stays as it is");
    assert_eq!(registry.tag(TAG), Some(digest));

    // Entries that differ in more than their architecture cannot share a tag.
    project.write_bootstrap_recipe(&format!(
        "{KEYS}\nmatrix: {{arch: [amd64, arm64], env.A: [b, c]}}"
    ));
    let clash = project.run(&publish(&registry, "--tag latest"));
    clash.exits(2).says("would have the same tag, `latest`");
}

#[test]
fn arm64_is_built_under_emulation_or_else_refused_with_the_shared_tag_unmoved() {
    let Some((project, registry)) = project() else {
        return;
    };
    let outcome = project.run(&publish(&registry, "--allow-untested --json"));
    if !outcome.text.contains("its programs are emulated") {
        outcome
            .exits(1)
            .says("but Docker runs on amd64")
            .says("qemu-user-static");
        assert_eq!(registry.tag(TAG), None);
        return skip::unavailable("Docker cannot emulate arm64, so no arm64 image is built");
    }
    let json = outcome.exits(0).json();
    assert_eq!(
        json["indexes"][0]["architectures"],
        json!(["amd64", "arm64"])
    );
    assert_eq!(json["indexes"][0]["digest"], registry.tag(TAG).unwrap());
    let machine = project.run_in_image(":arm64", "uname -m");
    assert_eq!(machine.lines().last(), Some("aarch64"));

    // Two jobs that run at the same time write the same index between them.
    std::thread::scope(|scope| {
        for arch in ["amd64", "arm64"] {
            let flags = format!("--locked --allow-untested --tag jobs --only arch={arch}");
            let mut job =
                project.command(&format!("publish --to {}/team/jobs {flags}", registry.host));
            scope.spawn(move || Outcome::of(&job.output().unwrap()).exits(0));
        }
    });
    assert_eq!(registry.tag_in("team/jobs", "jobs"), registry.tag(TAG));
    project.remove_images();
    assert_both_are_read(&project, &registry, TAG);
}

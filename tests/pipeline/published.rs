//! Tests `images`, `diff` and `import` on published images, with a real registry and with a proxy
//! that makes it behave as hosted ones do.

mod proxy;

use serde_json::{Value, json};

use crate::project::{Project, sh, write};
use crate::publishing::{self, KEYS, publish};
use crate::registry::PASSWORD;
use crate::skip::lacks_program;
use proxy::Proxy;

/// Returns the tags that `cudabox images ARGUMENTS` lists, sorted.
#[track_caller]
fn tags(project: &Project, arguments: &str) -> Vec<String> {
    let json = project
        .run(&format!("images --json {arguments}"))
        .exits(0)
        .json();
    let tag = |image: &Value| {
        let (_, tag) = image["reference"]
            .as_str()
            .unwrap()
            .rsplit_once(':')
            .unwrap();
        tag.to_owned()
    };
    let mut tags: Vec<_> = json["images"].as_array().unwrap().iter().map(tag).collect();
    tags.sort();
    tags
}

#[test]
fn published_images_are_listed_searched_compared_and_imported_without_their_layers() {
    let Some((mut project, registry)) = publishing::project() else {
        return;
    };
    let proxy = Proxy::start(&registry);
    let login = json!({"username": "team", "password": PASSWORD});
    registry.configure(json!({"auths": {&registry.host: login, &proxy.host: login}}));
    let repository = format!("{}/team/cuda", proxy.host);
    let name = project.name.clone();

    // The first image goes through the proxy, which has the referrers API and limits the rate.
    proxy.state.lock().unwrap().rate_limit = Some(("PUT /v2/team/cuda/manifests/old", 1));
    let flags = "--allow-untested --json --tag old";
    let old = project.run(&format!("publish --to {repository} {flags}"));
    let old = old.exits(0).says("slow down").json()["images"][0].clone();
    let digest = old["digest"].as_str().unwrap();
    assert_eq!(
        proxy.statuses("PUT /v2/team/cuda/manifests/old"),
        [429, 201]
    );
    assert_eq!(registry.tag(&digest.replace(':', "-")), None);
    sh(
        &project.path(""),
        "cp cudabox.yaml old.yaml; cp cudabox.yaml.lock old.yaml.lock",
    );

    // A referrers API that cannot be used counts as a missing one.
    for status in [401, 403, 200] {
        proxy.state.lock().unwrap().broken_referrers = Some(status);
        let other = format!("team/broken{status}");
        project
            .run(&format!("publish --to {}/{other} {flags}", proxy.host))
            .exits(0);
        assert!(registry.tag_in(&other, &digest.replace(':', "-")).is_some());
    }
    proxy.state.lock().unwrap().broken_referrers = None;

    // The second goes straight to the registry, which lists its attachments under a tag.
    write(&project.path("notes"), "new");
    let steps = "- {copy: notes, to: /notes}\n- {copy: /made, from: tools, to: /made}";
    let stages = "stages: {tools: {steps: [{run: touch /made}]}}";
    project.write_bootstrap_recipe(&format!(
        "{KEYS}\n{steps}\n{stages}\napt: [libyaml-0-2]\nenv: {{MODE: new}}"
    ));
    let new = project.run(&publish(
        &registry,
        "--allow-untested --json --tag new --tag stable",
    ));
    let new = new.exits(0).json()["images"][0].clone();

    let local = project
        .run(&format!("images {name} --json"))
        .exits(0)
        .json();
    assert_eq!(local["images"][0]["id"], new["id"]);
    assert_eq!(local["images"][0]["verification"], "not-tested");
    assert_eq!(tags(&project, &format!("{name} --has libyaml")), ["latest"]);
    assert_eq!(
        tags(&project, &format!("{name} --has libyaml>=99")),
        [""; 0]
    );
    project
        .run(&format!("images {name} --has numpy"))
        .exits(0)
        .says("may be missed in");
    project
        .run("images")
        .exits(0)
        .says(&format!("{name}:latest"));

    // From here on there is no Docker, so nothing can be pulled.
    let no_docker = format!("unix://{}", project.path("none").display());
    project.env.push(("DOCKER_HOST", no_docker));
    proxy.reset();
    proxy.state.lock().unwrap().rate_limit = Some(("page=1", 2));
    proxy.state.lock().unwrap().token_expiry = Some("page=2");
    let listing = project
        .run(&format!("images {repository} --json"))
        .exits(0)
        .json();
    assert_eq!(
        proxy.statuses("tags/list?page=1"),
        [429, 200],
        "one wait is enough"
    );
    assert_eq!(proxy.statuses("tags/list?page=2"), [401, 200]);
    let images = listing["images"].as_array().unwrap();
    assert_eq!(images.len(), 3);
    let listed = images.iter().find(|it| it["digest"] == digest).unwrap();
    let layers = old["layers"].as_array().unwrap().iter();
    assert_eq!(
        listed["size"],
        layers.map(|it| it["size"].as_u64().unwrap()).sum::<u64>()
    );
    assert_eq!(listed["stack"]["cuda"], "12.9.0");
    assert!(
        images
            .iter()
            .all(|it| it["verification"] == "not-tested" && it["verified"] == false)
    );
    project
        .run(&format!("images {repository}/"))
        .exits(0)
        .says("not-tested  CUDA 12.9.0, debian 12");

    // Only the SBOM knows that libyaml-0-2 is built from libyaml.
    let has = |spec: &str| tags(&project, &format!("{repository} --has {spec}"));
    assert_eq!(has("libyaml>=0.2,<99"), ["new", "stable"]);
    assert_eq!(has("glibc<99"), ["new", "old", "stable"]);
    assert_eq!(has("cuda<12.9"), [""; 0]);
    // Without the referrers API, the first image has no attachments, so its lock answers.
    project
        .run(&format!(
            "images {}/team/cuda:old --has libc6",
            registry.host
        ))
        .exits(0)
        .says("for lack of an SBOM")
        .says("unknown")
        .says("Found in 1 of 1 image");

    let diff = project.run(&format!("diff {repository}:old {repository}:new --json"));
    let diff = diff.exits(1).json();
    let names = diff["differences"].as_array().unwrap().iter();
    let names: Vec<_> = names.map(|row| row["name"].as_str().unwrap()).collect();
    assert_eq!(names, ["apt.libyaml-0-2", "env.MODE", "step.2", "step.3"]);
    project
        .run(&format!("diff {repository}:new {repository}:stable"))
        .exits(0);
    project
        .run(&format!("diff {repository}@{digest} old.yaml"))
        .exits(0);
    project
        .run(&format!("diff {repository}:new old.yaml"))
        .exits(1)
        .says("apt.libyaml-0-2");

    project
        .run(&format!("import {repository}:new --out new/cudabox.yaml"))
        .exits(0)
        .says("not carried: the stage `tools`")
        .says("which needs local files")
        .says("not carried: the name")
        .says("the image's author chose, in `steps`");
    assert!(!project.read("new/cudabox.yaml").contains("\nname:"));
    project
        .run("lock new/cudabox.yaml --locked --offline")
        .exits(0);
    project
        .run(&format!("import {repository}:old --out again.yaml"))
        .exits(0);
    assert_eq!(
        project.read("again.yaml.lock"),
        project.read("old.yaml.lock")
    );

    for image in [&old, &new] {
        let (records, others) = image["layers"].as_array().unwrap().split_last().unwrap();
        let requests = |layer: &Value| proxy.statuses(layer["digest"].as_str().unwrap()).len();
        assert!(requests(records) > 0 && others.iter().all(|layer| requests(layer) == 0));
    }

    // A limit that lasts for hours ends the command at once, and is not taken for an empty list.
    proxy.state.lock().unwrap().rate_limit = Some(("/referrers/", 7200));
    project
        .run(&format!("images {repository}:old"))
        .exits(3)
        .says("it asks for a pause of 72");
    proxy.reset();
    project
        .run(&format!("images {repository}-absent"))
        .exits(2)
        .says("does not have");
    project
        .run(&format!("images {repository} --has a<"))
        .exits(2);

    // With its name put back, the imported recipe builds the very image that it came from.
    let named = format!("name: {name}\n{}", project.read("again.yaml"));
    write(&project.path("again.yaml"), &named);
    project.env.pop();
    project
        .run(&format!(
            "publish again.yaml --check --to {repository} --tag old"
        ))
        .exits(0);

    if !lacks_program("skopeo") {
        // Docker's own media types are read too, and an image on top of one is not taken for it.
        let script = format!(
            "echo 'FROM {name}\nCOPY notes /more' | {build} -t {name}-more -f - .
             echo 'FROM {name}\nUSER nobody' | {build} -t {name}-user -f - .
             for tag in more user same; do
                 docker save $([ $tag = same ] && echo {name} || echo {name}-$tag) > saved.tar
                 skopeo copy -q --format v2s2 --dest-tls-verify=false --dest-creds team:{PASSWORD} \
                     docker-archive:saved.tar docker://{}/team/copies:$tag
             done",
            registry.host,
            build = *crate::project::DOCKER_BUILD,
        );
        sh(&project.path(""), &script);
        let copies = format!("{}/team/copies", registry.host);
        assert_eq!(tags(&project, &copies), ["same"]);
        project
            .run(&format!("images {copies}"))
            .exits(0)
            .says("not listed")
            .says("copies:more")
            .says("copies:user");
    }
}

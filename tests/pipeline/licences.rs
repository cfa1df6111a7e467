//! Tests the licences and dependencies in the SBOM, and the note about NVIDIA's files, and gives
//! what `publish` writes to syft and cosign.

use serde_json::{Value, json};

use crate::project::{sh, write};
use crate::publishing::{self, publish};
use crate::registry::PASSWORD;
use crate::skip::lacks_program;

/// A step installs a Python package and a conda package as far as their records go. The stand-in
/// packages have no real libraries, so libdl is copied under their names.
const RECIPE: &str = r#"cuda: {version: 12.9, profile: runtime}
apt: [libyaml-0-2]
steps:
- run: |
    cd /usr/lib/*-linux-gnu && cp libdl.so.2 libcudart.so.12 && cp libdl.so.2 libcublas.so.12
    mkdir -p /opt/site/own-1.0.dist-info /opt/env/conda-meta
    printf 'Name: own\nVersion: 1.0\nLicense-Expression: MIT OR Apache-2.0\n' > /opt/site/own-1.0.dist-info/METADATA
    echo '{"files": [], "license": "BSD-3-Clause"}' > /opt/env/conda-meta/tool-2-h0_0.json
    cd /usr/local/cuda && touch bin/cuda-gdb lib64/libcufft.so.11.2 lib64/libcusolverMg.so.11"#;

#[test]
fn a_published_image_says_what_its_packages_are_licensed_under() {
    let Some((project, registry)) = publishing::project() else {
        return;
    };
    project.write_bootstrap_recipe(RECIPE);
    let outcome = project.run(&publish(&registry, "--allow-untested --json"));
    let note = "does not list as distributable: cuda-gdb and libcusolverMg.so";
    let image = outcome.exits(0).says(note).json()["images"][0].clone();
    let home = "/usr/local/cuda-12.9";
    assert_eq!(
        image["unlisted_nvidia_files"],
        json!([
            format!("{home}/bin/cuda-gdb"),
            format!("{home}/lib64/libcusolverMg.so.11")
        ])
    );

    let digest = image["digest"].as_str().unwrap();
    let sbom = registry.attachments(digest).remove(0);
    let components = sbom["components"].as_array().unwrap();
    let named = |name: &str| components.iter().find(|it| it["name"] == name).unwrap();
    let has_id = |name: &str, id: &str| {
        let licenses = named(name)["licenses"].as_array().unwrap();
        licenses.contains(&json!({"license": {"id": id}}))
    };
    assert!(has_id("libyaml-0-2", "MIT") && has_id("tool", "BSD-3-Clause"));
    assert_eq!(
        named("own")["licenses"],
        json!([{"expression": "MIT OR Apache-2.0"}])
    );
    // Its folder in /usr/share/doc is a link to that of gcc-12-base, whose file is free text.
    let licenses = named("libgcc-s1")["licenses"].to_string();
    assert!(
        licenses.contains("See /usr/share/doc/gcc-12-base/copyright"),
        "{licenses}"
    );
    for component in components {
        let is_debians = component["purl"]
            .as_str()
            .is_some_and(|it| it.starts_with("pkg:deb/debian/"));
        let is_stand_in = component["name"].as_str().unwrap().contains("cu");
        assert!(
            !is_debians || is_stand_in || component["licenses"].is_array(),
            "{component}"
        );
    }

    let dependencies = sbom["dependencies"].as_array().unwrap();
    let edges = dependencies
        .iter()
        .find(|it| it["ref"] == named("libyaml-0-2")["bom-ref"]);
    assert_eq!(
        edges.unwrap()["dependsOn"],
        json!([named("libc6")["bom-ref"]])
    );
    let targets = dependencies
        .iter()
        .flat_map(|it| it["dependsOn"].as_array().unwrap());
    for target in targets {
        assert!(
            components.iter().any(|it| it["bom-ref"] == *target),
            "{target}"
        );
    }

    write(&project.path("sbom.json"), &sbom.to_string());
    if !lacks_program("syft") {
        let convert = "SYFT_CHECK_FOR_APP_UPDATE=false syft convert -q sbom.json -o syft-json";
        let read: Value = serde_json::from_str(&sh(&project.path(""), convert)).unwrap();
        let packages = read["artifacts"].as_array().unwrap();
        let package = |name: &str| packages.iter().find(|it| it["name"] == name).unwrap();
        assert_eq!(
            package("own")["licenses"][0]["spdxExpression"],
            "MIT OR Apache-2.0"
        );
        let mut relationships = read["artifactRelationships"].as_array().unwrap().iter();
        assert!(relationships.any(|it| {
            it["parent"] == package("libc6")["id"] && it["child"] == package("libyaml-0-2")["id"]
        }));
    }
    if !lacks_program("cosign") {
        // With these flags, cosign talks to the registry alone.
        let script = format!(
            "export COSIGN_PASSWORD= HOME=$PWD; image={}/team/cuda@{digest}
             flags='--allow-http-registry --registry-username team --registry-password {PASSWORD}'
             cosign generate-key-pair
             cosign signing-config create --out offline.json
             cosign trusted-root create --out root.json
             signing='--yes --key cosign.key --signing-config offline.json --trusted-root root.json'
             checking='--key cosign.pub --trusted-root root.json --insecure-ignore-tlog'
             cosign sign $flags $signing $image
             cosign attest $flags $signing --type cyclonedx --predicate sbom.json $image
             cosign verify $flags $checking $image
             cosign verify-attestation $flags $checking --type cyclonedx $image",
            registry.host
        );
        assert!(sh(&project.path(""), &script).contains(digest));
        // The signatures are listed beside cudabox's own attachments, and do not hide them.
        let search = format!("images {}/team/cuda --has own==1", registry.host);
        project
            .run(&search)
            .exits(0)
            .says("not-tested  own 1.0")
            .says("Found in 1 of 1 image");
    }
}

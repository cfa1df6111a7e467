//! Tests `why`.

use serde_json::json;

use crate::conda_channel::Package;
use crate::outdated::conda_project;
use crate::project::write;
use crate::python::publish;

#[test]
fn a_chain_leads_from_a_line_of_the_recipe_to_a_package_of_any_kind() {
    let (project, mut forge) =
        conda_project("apt:\n- jq\nconda: [player]\npip:\n- web[fast]\n- other");
    forge.publish([
        Package::new("player-1.0-0", &["python", "codec", "pyyaml-base"]),
        Package::new("codec-1.0-0", &[]),
        Package::new("pyyaml-base-6.0-0", &["python"]).providing("PyYAML", &[]),
    ]);
    for (name, requires) in [
        ("web", &["http-core", "shared", "pyyaml"][..]),
        ("http-core", &["speed-ups"]),
        ("speed-ups", &["shared"]),
        ("other", &["shared"]),
        ("shared", &[]),
    ] {
        publish(&project.server, "simple", name, "1.0", requires);
    }
    project.run("lock").exits(0);
    let why = |name: &str| project.run(&format!("why {name} --json")).exits(0).json();

    assert_eq!(
        why("Speed_Ups")["chains"],
        json!([["web", "http-core", "speed-ups"]])
    );
    assert_eq!(
        why("shared")["chains"],
        json!([["web", "shared"], ["other", "shared"]])
    );
    assert_eq!(why("codec")["chains"], json!([["player", "codec"]]));
    assert_eq!(
        why("pyyaml")["chains"],
        json!([["web", "pyyaml-base"], ["player", "pyyaml-base"]])
    );
    assert_eq!(
        why("bash")["packages"][0]["reasons"][0]["asked_by"],
        "base: bootstrap"
    );
    let text = project.run("why libonig5").exits(0);
    text.says("apt: jq (cudabox.yaml:6) -> jq -> libjq1 -> libonig5");

    let size = |name| why(name)["packages"][0]["size"].as_u64().unwrap();
    let web = &why("web")["packages"][0];
    assert_eq!(web["sole_dependencies"], json!(["http-core", "speed-ups"]));
    assert_eq!(
        web["total_size"],
        size("web") + size("http-core") + size("speed-ups")
    );
    assert_eq!(web["reasons"][0]["at"]["line"], 9);
    project
        .run("why speed")
        .exits(1)
        .says("did you mean `speed-ups`?");

    // Locks of earlier releases have no dependencies. The next `lock` adds them and moves nothing.
    let lock = project.read("cudabox.yaml.lock");
    let (earlier, _) = lock.split_once("[depends.deb]").unwrap();
    write(&project.path("cudabox.yaml.lock"), earlier);
    project.run("lock --locked").exits(0);
    let unknown = project.run("why speed-ups --json").exits(0);
    let unknown = unknown.says("does not record which packages need").json();
    assert_eq!(unknown["chains"], json!([["speed-ups"]]));
    assert_eq!(unknown["packages"][0]["total_size"], json!(null));
    assert_eq!(why("codec")["chains"], json!([["player", "codec"]]));
    project.run("lock").exits(0);
    assert_eq!(project.read("cudabox.yaml.lock"), lock);
}

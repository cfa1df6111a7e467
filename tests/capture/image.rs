//! Tests `capture` and `import` of a tiny image that is made of this machine's own programs.

use std::process::Command;

use crate::skip::lacks_docker;
use crate::support::{
    BASIC_PROGRAMS, Folder, assert_contains, assert_lacks, find_on_path, stdout_of,
};

const RECIPE: &str = include_str!("../fixtures/formats/lock-1/cudabox.yaml");
const LOCK: &str = include_str!("../fixtures/formats/lock-1/cudabox.yaml.lock");
const SECRETS: &str = "env: {HF_TOKEN: hunter2, MODE: fast}\nimage: {labels: {from: 'https://me:hunter2@example.com'}}\n";

#[test]
fn an_image_gives_its_recipe_its_lock_and_what_was_changed_since() {
    if lacks_docker() {
        return;
    }
    let folder = Folder::new();
    let name = format!("cudabox-test-capture-{}", std::process::id());
    folder.write("root/etc/os-release", "ID=debian\nVERSION_ID=12\n");
    folder.write(
        "root/usr/share/cudabox/recipe.yaml",
        format!("{RECIPE}\nsteps: [{{run: echo own-step}}]\n{SECRETS}"),
    );
    folder.write("root/usr/share/cudabox/recipe.yaml.lock", LOCK);
    let make = r#"mkdir root/bin; cp "$@" root/bin
        cp -L --parents $(ldd "$@" | grep -o '/[^ :]*\.so[^ :]*' | sort -u) root
        tar -C root -c . | docker import -c 'ENV CUDA_VISIBLE_DEVICES=-1' -c 'ENTRYPOINT ["/absent"]' - "$0""#;
    let programs = BASIC_PROGRAMS
        .iter()
        .chain(&["uname"])
        .map(|program| find_on_path(program).unwrap());
    stdout_of(
        Command::new("sh")
            .args(["-ec", make, &name])
            .args(programs)
            .current_dir(folder.path("")),
    );
    let capture = folder
        .command(&format!("capture --image {name}"))
        .output()
        .unwrap();
    let imported = folder.command(&format!("import {name}")).output().unwrap();
    stdout_of(Command::new("docker").args(["rmi", &name]));

    let capture = String::from_utf8_lossy(&capture.stdout);
    assert_contains(
        &capture,
        &["subject: image\n", "CUDA_VISIBLE_DEVICES=-1\n", "## end"],
    );
    assert_lacks(&capture, &["## kernel", "## nvidia-smi"]);
    assert_contains(
        &String::from_utf8_lossy(&imported.stderr),
        &["not carried: 1 step"],
    );
    let recipe = folder.read("cudabox.yaml");
    assert_contains(&recipe, &["CUDA_VISIBLE_DEVICES: \"-1\""]);
    assert_lacks(&recipe, &["own-step", "hunter2"]);
    assert_contains(
        &recipe,
        &[
            "MODE: fast",
            "not carried: `env.HF_TOKEN`",
            "not carried: `image.labels.from`",
        ],
    );
    assert_eq!(folder.read("cudabox.yaml.lock"), LOCK);
    folder.run("lock --locked --offline", 0);
}

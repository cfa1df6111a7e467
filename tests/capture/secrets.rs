//! Tests that `import` writes no credential into a recipe, and lets no `copy` take what the
//! Dockerfile leaves out.

use std::process::Command;

use serde_json::Value;

use crate::support::{Folder, assert_contains, assert_lacks, stdout_of};

const RUNTIME: &str = "FROM nvidia/cuda:12.6.3-runtime-ubuntu24.04\n";

#[test]
fn a_build_argument_that_is_a_credential_becomes_a_secret() {
    let folder = Folder::new();
    let text = format!(
        "ARG HF_TOKEN\n{RUNTIME}ARG HF_TOKEN P KEY MODE\nRUN echo \"$HF_TOKEN $MODE\" > seen\nRUN make\n\
         ENV PIP_INDEX_URL=https://me:$P@example.com/simple\nLABEL key=$KEY\nRUN pip install ours\n"
    );
    let values = "HF_TOKEN=hunter2 P=hunter2 KEY=hunter2hunter2hunter2 MODE=fast";
    let flags = values
        .split(' ')
        .map(|value| format!("--build-arg {value}"))
        .collect::<Vec<_>>()
        .join(" ");
    folder.write("Dockerfile", text);
    assert_lacks(
        &folder
            .run(&format!("import Dockerfile {flags}"), 0)
            .to_string(),
        &["hunter2"],
    );
    let recipe = folder.read("cudabox.yaml");
    assert_lacks(&recipe, &["hunter2"]);
    assert_contains(&recipe, &["line 3: the value of P,", "line 7: this LABEL"]);

    let keys: Value = serde_saphyr::from_str(&recipe).unwrap();
    let secrets: Vec<_> = keys["steps"]
        .as_array()
        .unwrap()
        .iter()
        .map(|step| step["secrets"].to_string())
        .collect();
    assert_eq!(secrets, [r#"["hf_token"]"#, "null", r#"["pip_index_url"]"#]);
    folder.write("hf_token", "given");
    let script = keys["steps"][0]["run"]
        .as_str()
        .unwrap()
        .replace("/run/secrets/", "");
    stdout_of(
        Command::new("sh")
            .args(["-ec", &script])
            .current_dir(folder.path("")),
    );
    assert_eq!(folder.read("seen"), "given fast\n");
}

#[test]
fn a_reports_variable_brings_no_token() {
    let token = format!("hf_{}", "hunter2".repeat(5));
    let recipe = Folder::new().import(
        format!("Driver Version: 580.65.06\nXLA_FLAGS=--auth={token}\n"),
        "",
    );
    assert_lacks(&recipe, &["hunter2"]);
}

#[test]
fn a_dockerfiles_own_dockerignore_goes_with_the_recipe() {
    let folder = Folder::new();
    folder.write(
        "docker/Dockerfile",
        format!("{RUNTIME}COPY . /app\nCOPY src/* /src/\n"),
    );
    folder.write("docker/Dockerfile.dockerignore", "**/private.txt\n");
    folder.write(".dockerignore", "**/main.py\n");
    for file in ["src/main.py", "src/private.txt", "src/.env"] {
        folder.write(file, "A=1\n");
    }
    folder.write("cudabox.yaml.dockerignore", "mine\n");
    assert_contains(
        folder.run("import docker/Dockerfile", 2)["error"]
            .as_str()
            .unwrap(),
        &["cudabox.yaml.dockerignore"],
    );
    assert_eq!(folder.read("cudabox.yaml.dockerignore"), "mine\n");
    assert!(!folder.path("cudabox.yaml").exists());

    let stderr = folder
        .command("import docker/Dockerfile --force")
        .output()
        .unwrap()
        .stderr;
    assert_contains(
        &String::from_utf8_lossy(&stderr),
        &[
            "Wrote cudabox.yaml.dockerignore",
            "src/.env, which may hold",
        ],
    );
    folder.run("render --no-lock --out out", 0);
    let copied = stdout_of(
        Command::new("find")
            .args(["out", "-type", "f"])
            .current_dir(folder.path("")),
    );
    assert_contains(&copied, &["src/main.py"]);
    assert_lacks(&copied, &["private.txt", ".env"]);
}

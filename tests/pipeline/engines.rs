//! Tests that a rootless Podman does what Docker does. `benches/engines.sh` tries more engines.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::project::{Outcome, Project, sh, write};
use crate::publishing::{KEYS, project, publish};
use crate::skip::{self, lacks_program};

/// The user as whom `serve.sh` runs a rootless engine.
const USER_ID: u32 = 4321;

/// An empty rootless Podman that has its own network, mounts and processes.
struct Podman {
    process: Child,
    folder: TempDir,
}

impl Podman {
    /// Starts the machine's Podman. If it cannot, reports a skip and returns `None`.
    fn start() -> Option<Self> {
        if lacks_program("podman") {
            return None;
        }
        let mut unshare = Command::new("unshare");
        let unshare = unshare.args(["--mount", "--net", "true"]).output();
        if !unshare.unwrap().status.success() {
            skip::unavailable("only root can start a private Podman");
            return None;
        }
        let folder = TempDir::new().unwrap();
        let log = folder.path().join("log");
        let serve = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/engines/serve.sh");
        let process = Command::new(serve)
            .arg("podman4-rootless")
            .arg(folder.path())
            .stdout(Stdio::null())
            .stderr(File::create(&log).unwrap())
            .spawn()
            .unwrap();
        let mut podman = Self { process, folder };
        while podman.api("version").is_none() {
            let has_ended = podman.process.try_wait().unwrap().is_some();
            assert!(!has_ended, "{}", fs::read_to_string(&log).unwrap());
            std::thread::sleep(Duration::from_millis(200));
        }
        Some(podman)
    }

    fn api(&self, path: &str) -> Option<Value> {
        let mut curl = Command::new("curl");
        curl.args(["--silent", "--fail", "--unix-socket"])
            .arg(self.folder.path().join("run/podman/podman.sock"))
            .arg(format!("http://podman/{path}"));
        serde_json::from_slice(&curl.output().unwrap().stdout).ok()
    }

    /// Runs cudabox as Podman's user, with a cache of that user's own. It is not told about Podman,
    /// and that user may not use Docker.
    fn run(&self, project: &Project, arguments: &str) -> Outcome {
        let folder = self.folder.path();
        let original = project.command(arguments);
        // The user may not be able to reach the original.
        let program = folder.join("cudabox");
        if !program.exists() {
            let source = original.get_program().display();
            sh(folder, &format!("cp '{source}' cudabox"));
        }
        let mut command = Command::new("setpriv");
        command
            .args([format!("--reuid={USER_ID}"), format!("--regid={USER_ID}")])
            .arg("--clear-groups")
            .arg(program)
            .args(original.get_args())
            .current_dir(project.path(""))
            .envs(project.env.clone())
            .env_remove("DOCKER_HOST")
            .env("HOME", folder.join("home"))
            .env("XDG_RUNTIME_DIR", folder.join("run"))
            .env("CUDABOX_CACHE", folder.join("cache"));
        Outcome::of(&command.output().unwrap())
    }
}

impl Drop for Podman {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).ok();
    }
}

/// Steps that record what an engine could change: variables, capabilities, owners and `/run`.
const STEPS: &str = "
- {copy: notes, to: /notes}
- {run: test -s /run/secrets/token, secrets: token}
- run: env | grep -v -i -e ssl -e cert -e ca_ -e proxy -e hostname | sort > /variables
- run: grep CapEff /proc/self/status > /capabilities && install -o 1000 -g 50 -m 4750 /notes /run/owned
image: {healthcheck: {run: [test, -f, /notes]}}";

#[test]
fn podman_builds_runs_and_publishes_the_same_image_as_docker() {
    let Some((mut project, registry)) = project() else {
        return;
    };
    let Some(podman) = Podman::start() else {
        return;
    };
    write(&project.path("notes"), "some notes");
    project.write_bootstrap_recipe(&format!("{KEYS}{STEPS}"));
    project
        .env
        .push(("TOKEN", "a secret of some length".into()));
    let secret = "--secret id=token,env=TOKEN";
    let publish = publish(&registry, &format!("--allow-untested --json {secret}"));
    let on_docker = project.run(&publish).exits(0).json()["images"][0].clone();

    // The login moves to where `podman login` puts it.
    let logins = podman.folder.path().join("run/containers/auth.json");
    let config = format!("{}/config.json", registry.docker_config());
    write(&logins, &fs::read_to_string(config).unwrap());
    project.env.retain(|(name, _)| *name != "DOCKER_CONFIG");
    sh(&project.path(""), &format!("chown -R {USER_ID} ."));
    let readable = fs::Permissions::from_mode(0o755);
    fs::set_permissions(project.server.root(), readable).unwrap();

    project
        .env
        .push(("CUDABOX_LOG", "cudabox::build::loader=debug".into()));
    let built = podman.run(&project, &format!("build --locked --json {secret}"));
    let built = built.exits(0);
    project.env.pop();
    assert_eq!(built.json()["images"][0]["id"], on_docker["id"]);
    // That message comes before a load is repeated with all of its layers.
    assert!(built.text.contains("skipped=") && !built.text.contains("cannot load"));

    let on_podman = podman.run(&project, &publish).exits(0).json();
    assert_eq!(on_podman["images"][0]["digest"], on_docker["digest"]);
    podman.run(&project, "export oci --out layout").exits(0);
    let index: Value = serde_json::from_str(&project.read("layout/index.json")).unwrap();
    assert_eq!(index["manifests"][0]["digest"], on_docker["digest"]);

    podman
        .run(&project, "run -- sh -c touch\twritten;exit\t7")
        .exits(7);
    assert_eq!(project.path("written").metadata().unwrap().uid(), USER_ID);
    podman
        .run(&project, "build --builder dockerfile")
        .exits(1)
        .says("needs BuildKit");
    assert_eq!(podman.api("containers/json?all=true"), Some(json!([])));

    // An image inherits its base's health check, which Podman's API does not show.
    let base = format!(
        "base: {}\ncuda: {{version: 12.9, from: base, profile: runtime}}",
        project.name
    );
    write(
        &project.path("child.yaml"),
        &format!("name: child\nos: debian 12\n{base}\n"),
    );
    podman
        .run(&project, "build child.yaml --no-verify")
        .exits(0);
    let child = podman.api("v4.0.0/libpod/images/child/json").unwrap();
    assert_eq!(
        child["Healthcheck"]["Test"],
        json!(["CMD", "test", "-f", "/notes"])
    );

    podman.run(&project, "cache prune --all").exits(0);
    assert_eq!(podman.api("images/json"), Some(json!([])));

    let socket = podman.folder.path().join("stopped/podman.sock");
    project
        .env
        .push(("CONTAINER_HOST", format!("unix://{}", socket.display())));
    podman
        .run(&project, "build --locked")
        .exits(3)
        .says("systemctl --user enable --now podman.socket");
}

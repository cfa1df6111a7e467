//! A temporary project folder in which tests run cudabox as a user would.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::{LazyLock, Once};

use serde_json::Value;
use tempfile::TempDir;

use crate::deadline::Deadline;
use crate::nvidia;
use crate::server::Server;

pub const QUICKSTART: &str = include_str!("../../recipes/quickstart.yaml");

/// Runs a shell script that must succeed, and returns its stdout.
#[track_caller]
pub fn sh(folder: &Path, script: &str) -> String {
    let output = Command::new("sh")
        .args(["-ec", script])
        .current_dir(folder)
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{script}\n{}",
        Outcome::of(&output).text
    );
    String::from_utf8(output.stdout).unwrap()
}

/// Writes a file, and creates the folders above it.
pub fn write(path: &Path, text: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
}

/// The command line of `docker build`. It uses BuildKit if a client on PATH supports that, because
/// the classic builder is several times slower.
pub static DOCKER_BUILD: LazyLock<String> = LazyLock::new(|| {
    let find = r#"
        IFS=:; for folder in $PATH; do
            DOCKER_BUILDKIT=1 $folder/docker build --help 2>&1 | grep -q -e --secret || continue
            exec printf %s "DOCKER_BUILDKIT=1 $folder/docker"
        done
        printf 'DOCKER_BUILDKIT=0 docker'"#;
    sh(Path::new("/"), find) + " build --force-rm --network=host"
});

/// The exit code and output of a finished command, with assertions that can be chained.
#[derive(Debug)]
pub struct Outcome {
    pub exit: i32,
    /// The command's stderr, followed by its stdout.
    pub text: String,
    stdout: Vec<u8>,
}

impl Outcome {
    pub fn of(output: &Output) -> Self {
        let text =
            String::from_utf8_lossy(&[&output.stderr[..], &output.stdout].concat()).into_owned();
        Self {
            exit: output.status.code().unwrap(),
            text,
            stdout: output.stdout.clone(),
        }
    }

    /// Asserts that the command exited with `code`.
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.exit, code, "{}", self.text);
        self
    }

    /// Asserts that the command printed `words` on either stream.
    #[track_caller]
    pub fn says(self, words: &str) -> Self {
        assert!(self.text.contains(words), "no `{words}` in:\n{}", self.text);
        self
    }

    /// Parses the command's stdout as JSON.
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.stdout).unwrap()
    }
}

/// A folder with a recipe, and a loopback server of its own. Dropping it removes its images.
pub struct Project {
    folder: TempDir,
    pub server: Server,
    /// The name of the project's image. Every other image of the project has it as a prefix.
    pub name: String,
    /// The environment variables of every cudabox command that the project runs.
    pub env: Vec<(&'static str, String)>,
    _deadline: Deadline,
}

impl Project {
    /// Creates a project that downloads from the mirrors that this machine is set to use.
    pub fn with_real_mirrors(recipe: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let name = format!(
            "cudabox-test-{}",
            folder.path().file_name().unwrap().to_string_lossy()[4..].to_lowercase()
        );
        let project = Self {
            folder,
            server: Server::start(),
            name,
            env: Vec::new(),
            _deadline: Deadline::start(),
        };
        project.write_recipe(recipe);
        project
    }

    /// Creates a project on a bootstrapped Debian 12. It downloads NVIDIA's, PyTorch's and Python's
    /// files from its loopback server, which starts empty.
    pub fn with_stand_ins(keys: &str) -> Self {
        // Where uv is not on PATH, cudabox installs it from the real index, once.
        static UV: Once = Once::new();
        UV.call_once(|| drop(Self::with_real_mirrors(QUICKSTART).run("lock").exits(0)));
        let mut project = Self::with_real_mirrors("");
        project.write_bootstrap_recipe(keys);
        let url = &project.server.url;
        let root = project.server.root();
        project.env = vec![
            ("CUDABOX_NVIDIA_MIRROR", format!("{url}/cuda/repos")),
            ("CUDABOX_NVIDIA_DOWNLOADS", url.clone()),
            ("CUDABOX_PYTHON_INDEX", format!("{url}/simple")),
            ("CUDABOX_TORCH_INDEX", format!("{url}/whl")),
            ("CUDABOX_INDEX_COMPANY", format!("{url}/company")),
            ("CUDABOX_PYTHON_DOWNLOADS", format!("{url}/python")),
            ("CUDABOX_SAMPLES_DOWNLOADS", format!("{url}/samples")),
            (
                "CUDABOX_KEYRING",
                root.join("key.asc").display().to_string(),
            ),
            ("UV_CACHE_DIR", root.join("uv").display().to_string()),
        ];
        project
    }

    /// Creates a project that builds quickly: the runtime of a stand-in CUDA 12.9.0 on [`DEBIAN`],
    /// with `keys` added to its recipe.
    pub fn small(keys: &str) -> Self {
        let project = Self::with_stand_ins("");
        nvidia::publish_toolkit(&nvidia::repository(&project.server), "12.9.0", 37);
        nvidia::sign(&project.server);
        project.write_small_recipe(keys);
        project
    }

    /// Writes `cudabox.yaml` with the project's name, followed by `text`.
    pub fn write_recipe(&self, text: &str) {
        write(
            &self.path("cudabox.yaml"),
            &format!("name: {}\n{text}\n", self.name),
        );
    }

    /// Writes the recipe of [`Project::small`], with `keys` added.
    pub fn write_small_recipe(&self, keys: &str) {
        let cuda = "cuda: {version: 12.9, profile: runtime}";
        self.write_recipe(&format!("os: debian 12\nbase: {}\n{cuda}\n{keys}", *DEBIAN));
    }

    /// Writes a recipe for a bootstrapped Debian 12, with `keys` added.
    pub fn write_bootstrap_recipe(&self, keys: &str) {
        self.write_recipe(&format!("os: debian 12\nbase: bootstrap\n{keys}"));
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Prepares a cudabox command. `arguments` is split at spaces, so a value must use tabs
    /// instead.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_cudabox"));
        command.args(arguments.split(' ')).current_dir(&self.folder);
        command
            .env(
                "CUDABOX_CACHE",
                concat!(env!("CARGO_TARGET_TMPDIR"), "/cache"),
            )
            .envs(self.env.clone());
        command
    }

    pub fn run(&self, arguments: &str) -> Outcome {
        Outcome::of(&self.command(arguments).output().unwrap())
    }

    /// Returns `name version` for each locked package of this kind whose name contains `part`.
    pub fn locked_packages(&self, kind: &str, part: &str) -> Vec<String> {
        let lock: toml::Table = self.read("cudabox.yaml.lock").parse().unwrap();
        let lines = lock[kind].as_array().unwrap().iter().map(|it| {
            format!(
                "{} {}",
                it["name"].as_str().unwrap(),
                it["version"].as_str().unwrap()
            )
        });
        lines
            .filter(|line| line.split(' ').next().unwrap().contains(part))
            .collect()
    }

    /// Runs a bash script in the image `NAME{suffix}`, and returns its output.
    #[track_caller]
    pub fn run_in_image(&self, suffix: &str, script: &str) -> String {
        let image = format!("{}{suffix}", self.name);
        let output = Command::new("docker")
            .args([
                "run",
                "--rm",
                "--network=none",
                &image,
                "bash",
                "-ec",
                script,
            ])
            .output()
            .unwrap();
        Outcome::of(&output).exits(0).text
    }

    /// Renders the Dockerfile, and builds it with the `docker` client as the image `NAME{suffix}`.
    #[track_caller]
    pub fn docker_build(&self, suffix: &str, render_flags: &str) {
        self.run(&format!("render --out out{render_flags}"))
            .exits(0);
        let url = &self.server.url;
        let key = fs::read_to_string(self.server.root().join("fingerprint")).unwrap_or_default();
        let arguments = [
            format!("NVIDIA_MIRROR={url}/cuda/repos"),
            format!("NVIDIA_KEY={}", key.trim()),
            format!("NVIDIA_DOWNLOADS={url}"),
            format!("PIP_INDEX_URL={url}/simple"),
            format!("TORCH_INDEX={url}/whl"),
            format!("INDEX_COMPANY={url}/company"),
            format!("PYTHON_DOWNLOADS={url}/python"),
            format!("SAMPLES_DOWNLOADS={url}/samples"),
        ];
        let arguments = arguments
            .map(|argument| format!("--build-arg {argument}"))
            .join(" ");
        sh(
            self.folder.path(),
            &format!("{} {arguments} -t {}{suffix} out", *DOCKER_BUILD, self.name),
        );
        crate::examples::lint(&self.path("out/Dockerfile"));
    }

    /// Builds the image `NAME-base`, which is [`DEBIAN`] with more packages, and returns its name.
    pub fn build_base_with(&self, packages: &str) -> String {
        let base = format!("{}-base", self.name);
        let install = format!(
            "RUN apt-get update && apt-get install --yes --no-install-recommends {packages}"
        );
        let build = format!("{} -t {base} -", *DOCKER_BUILD);
        sh(
            self.folder.path(),
            &format!("printf 'FROM {}\\n{install}\\n' | {build}", *DEBIAN),
        );
        base
    }

    pub fn remove_images(&self) {
        let names = format!(
            "docker images --format '{{{{.Repository}}}}:{{{{.Tag}}}}' | grep {} | xargs -r docker rmi",
            self.name
        );
        Command::new("sh").args(["-c", &names]).output().ok();
    }
}

impl Drop for Project {
    fn drop(&mut self) {
        self.remove_images();
    }
}

/// The name of an image that stands in for `debian:12-slim`. It is a bootstrapped Debian whose apt
/// reads the same mirror as cudabox.
pub static DEBIAN: LazyLock<&str> = LazyLock::new(|| {
    let mut project =
        Project::with_stand_ins("cuda: {version: 12.9, from: redist, profile: runtime}");
    project.env.retain(|(name, _)| *name != "CUDABOX_KEYRING");
    crate::install_methods::publish_redist(&project.server, "12.9.1");
    project.run("build --no-verify").exits(0);
    // If this machine does not run Debian, the image keeps using the snapshot archive.
    let sources = r#"
        mirror=$(cat /etc/apt/sources.list /etc/apt/sources.list.d/debian.sources 2>/dev/null | grep -v '^#' | grep -o -m1 'http://[^ ]*/debian\b' || true)
        mirror=${CUDABOX_DEBIAN_MIRROR:-$mirror}
        [ -z "$mirror" ] || printf "%s\n" "RUN sed -i -E 's,http://[^ ]*/debian(-security)?/[0-9TZ]+,$mirror\\1,' /etc/apt/sources.list""#;
    let dockerfile = format!(
        "FROM {} AS full\nRUN update-alternatives --remove-all cuda && rm -r /usr/local/cuda* /etc/ld.so.conf.d/000-cuda.conf /usr/share/cudabox\n{}\nFROM scratch\nCOPY --from=full / /\n",
        project.name,
        sh(Path::new("/"), sources)
    );
    write(&project.path("base/Dockerfile"), &dockerfile);
    // The name depends on the checkout, so that two checkouts can be tested at once on one Docker
    // daemon.
    let mut checkout = DefaultHasher::new();
    env!("CARGO_MANIFEST_DIR").hash(&mut checkout);
    let name = format!("cudabox-test-debian-{:x}", checkout.finish() as u16);
    sh(
        &project.path("base"),
        &format!("{} -t {name} .", *DOCKER_BUILD),
    );
    name.leak()
});

//! Tests that each injected fault ends in the right image or a clear error, that the next run
//! succeeds, and that nothing is damaged or left behind.

mod cache;
mod kills;
mod machine;
mod network;
mod other_daemons;

use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::nvidia;
use crate::project::{DEBIAN, Outcome, Project, sh};
use crate::skip::lacks_docker;

/// The file name of a 10.5 MB package, which is large enough to interrupt its download.
const BULK: &str = "bulk_1_all.deb";

/// A small project with a cache of its own. All its packages come from a mirror that needs a
/// password.
struct Fixture {
    project: Project,
    cache: TempDir,
}

impl Fixture {
    /// Creates the project with `keys` in its recipe. Without Docker, reports a skip and returns
    /// `None`.
    fn new(keys: &str) -> Option<Self> {
        if lacks_docker() {
            return None;
        }
        let mut project = Project::with_stand_ins("");
        let cache = TempDir::new().unwrap();
        project.write_recipe(&format!(
            "os: debian 12\nbase: {}\napt: [bulk, cuda-cudart-12-9]\n{keys}",
            *DEBIAN
        ));
        let server = &project.server;
        let folder = nvidia::repository(&project.server);
        nvidia::publish_toolkit(&folder, "12.9.0", 37);
        let bulk = r"
            mkdir -p DEBIAN usr/lib && head -c 10500000 /dev/urandom > usr/lib/bulk && md5sum usr/lib/bulk > DEBIAN/md5sums
            printf 'Package: bulk\nVersion: 1\nArchitecture: all\nMaintainer: test\nDescription: test\n' > DEBIAN/control
            chmod -R 755 . && dpkg-deb -Znone --root-owner-group --build .";
        sh(
            TempDir::new().unwrap().path(),
            &format!("{bulk} {}", folder.display()),
        );
        nvidia::sign(server);
        // The base already has every Debian package that is needed, so any signed index will do.
        let empty = "for it in debian debian-security; do mkdir -p $it/dists; cp cuda/repos/*/*/InRelease $it/dists/any; done";
        sh(server.root(), empty);
        server.state.lock().unwrap().needs_login = true;
        let debian = format!("{}/debian", server.url);
        project.env.extend([
            ("CUDABOX_DEBIAN_MIRROR", debian),
            ("CUDABOX_CACHE", cache.path().display().to_string()),
        ]);
        for (_, value) in &mut project.env {
            *value = value.replace("http://", "http://me:hunter2@");
        }
        Some(Self { project, cache })
    }

    fn small() -> Option<Self> {
        Self::new("cuda: {version: 12.9, profile: runtime}")
    }

    /// Runs cudabox, and asserts that it neither panics nor prints the mirror's password.
    fn run(&self, arguments: &str) -> Outcome {
        let outcome = self.project.run(arguments);
        assert!(
            !outcome.text.contains("hunter2") && !outcome.text.contains("panicked"),
            "{}",
            outcome.text
        );
        outcome
    }

    /// Runs a shell script in the project, with `$name` set to its image and `$cache` to its cache.
    fn sh(&self, script: &str) -> String {
        sh(
            &self.project.path(""),
            &format!(
                "name={}; cache={}; {script}",
                self.project.name,
                self.cache.path().display()
            ),
        )
    }

    fn docker_socket(&self) -> PathBuf {
        let host = self.sh(
            "echo ${DOCKER_HOST:-$(docker context inspect --format '{{.Endpoints.docker.Host}}')}",
        );
        host.trim().trim_start_matches("unix://").into()
    }

    fn bulk_deb(&self) -> PathBuf {
        nvidia::repository(&self.project.server).join(BULK)
    }

    /// Returns the path at which the cache keeps a copy of `file`.
    fn cached_copy(&self, file: &Path) -> PathBuf {
        self.cache
            .path()
            .join("store-v1/sha256")
            .join(&self.sh(&format!("sha256sum {}", file.display()))[..64])
    }

    /// Builds the image, asserts that it and the cache are whole and that nothing is left behind,
    /// and returns the image's id.
    #[track_caller]
    fn build_and_check(&self) -> String {
        let built = self.run("build --no-verify --json").exits(0).json();
        assert_eq!(
            self.project.run_in_image(
                "",
                "dpkg --audit; dpkg --verify bulk; wc -c < /usr/lib/bulk"
            ),
            "10500000\n"
        );
        self.run("cache check").exits(0);
        let leftovers = "docker images -q --filter label=cudabox.key=cudabox-packages:$name
            find $cache -path '*/partial/*'; grep -rl hunter2 . $cache || true";
        assert_eq!(self.sh(leftovers), "");
        built["images"][0]["id"].as_str().unwrap().into()
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        self.project.command("cache prune --all").output().ok();
    }
}

fn flip_a_byte(path: &Path) {
    let mut bytes = std::fs::read(path).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    std::fs::write(path, bytes).unwrap();
}

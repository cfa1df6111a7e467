//! Each fault ends in the right image or a clear error. The next run succeeds, and nothing is damaged or left behind.

mod cache;
mod kills;
mod machine;
mod network;
mod replays;

use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::nvidia;
use crate::project::{DEBIAN, Project, Seen, sh};
use crate::skip::lacks_docker;

const BULK: &str = "bulk_1_all.deb";

/// A small image whose every package comes from a mirror with a password, and a cache of its own.
struct Scene {
    project: Project,
    cache: TempDir,
}

impl Scene {
    fn new(keys: &str) -> Option<Self> {
        if lacks_docker() {
            return None;
        }
        let (mut project, cache) = (Project::new(""), TempDir::new().unwrap());
        project.recipe(&format!("os: debian 12\nbase: {}\napt: [bulk, cuda-cudart-12-9]\n{keys}", *DEBIAN));
        let (server, folder) = (&project.server, nvidia::folder(&project.server));
        nvidia::toolkit(&folder, "12.9.0", 37);
        let bulk = r"
            mkdir -p DEBIAN usr/lib && head -c 10500000 /dev/urandom > usr/lib/bulk && md5sum usr/lib/bulk > DEBIAN/md5sums
            printf 'Package: bulk\nVersion: 1\nArchitecture: all\nMaintainer: test\nDescription: test\n' > DEBIAN/control
            chmod -R 755 . && dpkg-deb -Znone --root-owner-group --build .";
        sh(TempDir::new().unwrap().path(), &format!("{bulk} {}", folder.display()));
        nvidia::sign(server);
        // The base has all that is needed of Debian, so a signed index of nothing will do.
        let empty =
            "for it in debian debian-security; do mkdir -p $it/dists; cp cuda/repos/*/*/InRelease $it/dists/any; done";
        sh(server.root(), empty);
        server.habits.lock().unwrap().needs_login = true;
        let debian = format!("{}/debian", server.url);
        project.env.extend([("CUDABOX_DEBIAN_MIRROR", debian), ("CUDABOX_CACHE", cache.path().display().to_string())]);
        project.env.iter_mut().for_each(|(_, value)| *value = value.replace("http://", "http://me:hunter2@"));
        Some(Self { project, cache })
    }

    fn small() -> Option<Self> {
        Self::new("cuda: {version: 12.9, profile: runtime}")
    }

    fn run(&self, arguments: &str) -> Seen {
        let seen = self.project.run(arguments);
        assert!(!seen.text.contains("hunter2") && !seen.text.contains("panicked"), "{}", seen.text);
        seen
    }

    fn sh(&self, script: &str) -> String {
        sh(
            &self.project.path(""),
            &format!("name={}; cache={}; {script}", self.project.name, self.cache.path().display()),
        )
    }

    fn engine_socket(&self) -> PathBuf {
        let host = self.sh("echo ${DOCKER_HOST:-$(docker context inspect --format '{{.Endpoints.docker.Host}}')}");
        host.trim().trim_start_matches("unix://").into()
    }

    fn bulk(&self) -> PathBuf {
        nvidia::folder(&self.project.server).join(BULK)
    }

    fn stored(&self, file: &Path) -> PathBuf {
        self.cache.path().join("store-v1/sha256").join(&self.sh(&format!("sha256sum {}", file.display()))[..64])
    }

    /// Builds, and gives the image's id.
    #[track_caller]
    fn recovers(&self) -> String {
        let built = self.run("build --no-verify --json").exits(0).json();
        assert_eq!(self.project.inside("", "dpkg --audit; dpkg --verify bulk; wc -c < /usr/lib/bulk"), "10500000\n");
        self.run("cache check").exits(0);
        let left = "docker images -q --filter label=cudabox.key=cudabox-packages:$name
            find $cache -path '*/partial/*'; grep -rl hunter2 . $cache || true";
        assert_eq!(self.sh(left), "");
        built["images"][0]["id"].as_str().unwrap().into()
    }
}

impl Drop for Scene {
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

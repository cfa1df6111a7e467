//! Runs Debian's `docker-registry` on loopback, behind a password and a relay that can break an
//! upload.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::project::write;
use crate::skip::lacks_program;

pub const PASSWORD: &str = "hunter2";
const HTPASSWD: &str = "team:$2y$04$r4IxVTxfjIpWdXxJZ2by5./53s.TUjcgVWslQ7QC/utD.mJyGFp4q\n";
/// The number of bytes after which a fault happens. Only the upload of a layer sends this much.
const CUT_AFTER: u64 = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum UploadFault {
    /// One upload loses its connection.
    CutConnection,
    /// The registry is killed during an upload.
    KillRegistry,
}

pub struct Registry {
    /// The registry's address, as `127.0.0.1:PORT`.
    pub host: String,
    /// The fault that the next large upload meets.
    pub fault: Arc<Mutex<Option<UploadFault>>>,
    process: Arc<Mutex<Child>>,
    folder: TempDir,
}

impl Registry {
    /// Starts an empty registry. If docker-registry is missing, reports a skip and returns `None`.
    pub fn start() -> Option<Self> {
        if lacks_program("docker-registry") {
            return None;
        }
        let folder = TempDir::new().unwrap();
        let root = folder.path().display();
        let socket = folder.path().join("socket");
        write(&folder.path().join("htpasswd"), HTPASSWD);
        let config = format!(
            "version: 0.1\nstorage: {{filesystem: {{rootdirectory: {root}}}}}\nhttp: {{net: unix, addr: {root}/socket}}\n\
             auth: {{htpasswd: {{realm: test, path: {root}/htpasswd}}}}\nlog: {{level: error}}"
        );
        write(&folder.path().join("config.yml"), &config);
        let log = File::create(folder.path().join("log")).unwrap();
        let mut serve = Command::new("docker-registry");
        serve
            .args(["serve", "config.yml"])
            .current_dir(&folder)
            .stdout(log.try_clone().unwrap())
            .stderr(log);
        let process = serve.spawn().unwrap();
        let has_started = (0..600).any(|_| {
            thread::sleep(Duration::from_millis(50));
            socket.exists()
        });
        assert!(
            has_started,
            "{}",
            fs::read_to_string(folder.path().join("log")).unwrap()
        );

        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let host = listener.local_addr().unwrap().to_string();
        let registry = Self {
            host,
            fault: Arc::default(),
            process: Arc::new(process.into()),
            folder,
        };
        let fault = registry.fault.clone();
        let process = registry.process.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let socket = socket.clone();
                let fault = fault.clone();
                let process = process.clone();
                thread::spawn(move || {
                    relay(&client, &socket, &fault, &process)
                        .or_else(|_| client.shutdown(Shutdown::Both))
                });
            }
        });
        registry.log_in(PASSWORD);
        Some(registry)
    }

    /// Returns the value of `DOCKER_CONFIG` that holds the login to this registry.
    pub fn docker_config(&self) -> String {
        self.folder.path().display().to_string()
    }

    /// Returns the folder that holds the registry's own files.
    pub fn storage(&self) -> &std::path::Path {
        self.folder.path()
    }

    pub fn configure(&self, config: Value) {
        write(&self.folder.path().join("config.json"), &config.to_string());
    }

    pub fn log_in(&self, password: &str) {
        self.configure(json!({"auths": {&self.host: {"username": "team", "password": password}}}));
    }

    /// Returns the digest of a tag of `team/cuda`, read from the registry's own files.
    pub fn tag(&self, tag: &str) -> Option<String> {
        self.tag_in("team/cuda", tag)
    }

    pub fn tag_in(&self, repository: &str, tag: &str) -> Option<String> {
        let link = format!(
            "docker/registry/v2/repositories/{repository}/_manifests/tags/{tag}/current/link"
        );
        fs::read_to_string(self.folder.path().join(link)).ok()
    }

    pub fn json(&self, digest: &str) -> Value {
        let hex = digest.trim_start_matches("sha256:");
        let path = format!("docker/registry/v2/blobs/sha256/{}/{hex}/data", &hex[..2]);
        serde_json::from_slice(&fs::read(self.folder.path().join(path)).unwrap()).unwrap()
    }

    /// Returns the files that are attached to an image, oldest first.
    pub fn attachments(&self, digest: &str) -> Vec<Value> {
        let index = self.json(&self.tag(&digest.replace(':', "-")).unwrap());
        let follow = |descriptor: &Value| self.json(descriptor["digest"].as_str().unwrap());
        index["manifests"]
            .as_array()
            .unwrap()
            .iter()
            .map(|entry| follow(&follow(entry)["layers"][0]))
            .collect()
    }

    /// Counts the requests to store a blob whose digest starts with `digest`.
    pub fn upload_count(&self, digest: &str) -> usize {
        let log = fs::read_to_string(self.folder.path().join("log")).unwrap();
        log.lines()
            .filter(|it| {
                it.contains("\"PUT ")
                    && it.contains(&format!("digest={}", digest.replace(':', "%3A")))
            })
            .count()
    }
}

fn relay(
    mut client: &TcpStream,
    socket: &std::path::Path,
    fault: &Mutex<Option<UploadFault>>,
    process: &Mutex<Child>,
) -> io::Result<()> {
    let mut server = std::os::unix::net::UnixStream::connect(socket)?;
    let mut answers = server.try_clone()?;
    let mut back = client.try_clone()?;
    thread::spawn(move || {
        (
            io::copy(&mut answers, &mut back),
            back.shutdown(Shutdown::Both),
        )
    });
    let mut buffer = vec![0; 1 << 16];
    let mut sent = 0;
    while let count @ 1.. = client.read(&mut buffer)? {
        sent += count as u64;
        match fault.lock().unwrap().take_if(|_| sent > CUT_AFTER) {
            Some(UploadFault::CutConnection) => break,
            Some(UploadFault::KillRegistry) => process.lock().unwrap().kill()?,
            None => {}
        }
        server.write_all(&buffer[..count])?;
    }
    server.shutdown(Shutdown::Both)
}

impl Drop for Registry {
    fn drop(&mut self) {
        let mut process = self.process.lock().unwrap();
        process.kill().and_then(|()| process.wait()).ok();
    }
}

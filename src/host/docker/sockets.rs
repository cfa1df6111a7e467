//! Finds the socket of an engine on this machine, for a user who has not named one.

use std::env;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use tracing::debug;

use super::podman::ROOTFUL_PODMAN_SOCKET;

const DOCKER_SOCKET: &str = "/var/run/docker.sock";
const PODMAN_MACHINE_SOCKET: &str = "podman/podman-machine-default-api.sock";

/// Returns the address to use. `podman_address` is the one that Podman's own client was given. It
/// counts only if Docker does not run, because a user who has both sets it for that client.
pub(super) fn find(podman_address: Option<String>) -> String {
    podman_address
        .filter(|_| first_listening(&[DOCKER_SOCKET.into()]).is_none())
        .unwrap_or_else(|| format!("unix://{}", default_socket().display()))
}

/// Returns a running engine's socket. If there is none, it is the one whose error will help most.
fn default_socket() -> PathBuf {
    let has_podman = || {
        let path = env::var_os("PATH").unwrap_or_default();
        env::split_paths(&path).any(|folder| folder.join("podman").is_file())
    };
    let candidates = candidates();
    if let Some(socket) = first_listening(&candidates) {
        return socket.clone();
    }
    // A user who may not use root's Podman should start their own, and not be sent to that one.
    let is_root = rustix::process::getuid().is_root();
    let is_meant_for_user = |socket: &&PathBuf| {
        let target = socket.canonicalize();
        target.is_ok_and(|target| is_root || target.as_os_str() != ROOTFUL_PODMAN_SOCKET)
    };
    match candidates.iter().find(is_meant_for_user) {
        Some(socket) => socket.clone(),
        None if !has_podman() => DOCKER_SOCKET.into(),
        None if cfg!(target_os = "macos") => env::temp_dir().join(PODMAN_MACHINE_SOCKET),
        None if is_root => ROOTFUL_PODMAN_SOCKET.into(),
        None => runtime_folder().join("podman/podman.sock"),
    }
}

fn runtime_folder() -> PathBuf {
    let default = || format!("/run/user/{}", rustix::process::getuid().as_raw()).into();
    let folder = env::var_os("XDG_RUNTIME_DIR").filter(|folder| !folder.is_empty());
    folder.map_or_else(default, PathBuf::from)
}

/// Returns the places where engines listen by default, in order of preference.
fn candidates() -> Vec<PathBuf> {
    let runtime = runtime_folder();
    let mut sockets = vec![
        DOCKER_SOCKET.into(),
        runtime.join("docker.sock"),
        runtime.join("podman/podman.sock"),
        ROOTFUL_PODMAN_SOCKET.into(),
        runtime.join(PODMAN_MACHINE_SOCKET),
    ];
    // On Linux any user could put a socket in the temporary folder. On macOS each user has one.
    if cfg!(target_os = "macos") {
        sockets.push(env::temp_dir().join(PODMAN_MACHINE_SOCKET));
    }
    let machines = env::home_dir().map(|home| home.join(".local/share/containers/podman/machine"));
    for name in ["podman.sock", "qemu/podman.sock"] {
        sockets.extend(machines.as_ref().map(|folder| folder.join(name)));
    }
    sockets
}

/// Returns the first socket that accepts a connection from this user. That a socket exists is not
/// enough: a stopped engine leaves it behind, and `podman-docker` links Docker's to root's Podman.
fn first_listening(sockets: &[PathBuf]) -> Option<&PathBuf> {
    sockets.iter().find(|socket| {
        UnixStream::connect(socket)
            .inspect_err(|error| debug!("no engine at {}: {error}", socket.display()))
            .is_ok()
    })
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use super::*;

    #[test]
    fn a_socket_that_a_stopped_engine_left_is_passed_over() {
        let folder = tempfile::tempdir().unwrap();
        let sockets = ["absent", "stopped", "first", "second"].map(|it| folder.path().join(it));
        std::fs::write(&sockets[1], "").unwrap();
        assert_eq!(first_listening(&sockets), None);
        let _listeners = [2, 3].map(|index| UnixListener::bind(&sockets[index]).unwrap());
        assert_eq!(first_listening(&sockets), Some(&sockets[2]));
    }
}

//! Recognises Podman, which serves Docker's API with some differences.

use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use bollard::errors::Error as ApiError;
use futures::TryStreamExt;
use serde_json::Value;

use super::{Engine, is_not_found};
use crate::model::{ImageRef, LogError, Result};

pub(super) const ROOTFUL_PODMAN_SOCKET: &str = "/run/podman/podman.sock";

/// Podman's major and minor version.
pub(super) type PodmanVersion = (u32, u32);

/// Repeats a request about images if it fails because another image was removed meanwhile. Podman
/// reads all its images to find the parent of one.
pub(super) async fn despite_removals<T, Request>(
    request: impl FnMut() -> Request,
) -> Result<T, ApiError>
where
    Request: Future<Output = Result<T, ApiError>>,
{
    let backoff = ConstantBuilder::new().with_delay(Duration::from_millis(200));
    let is_race = |error: &ApiError| {
        let text = error.to_string();
        !is_not_found(error)
            && (text.contains("image not known") || text.contains("layer not known"))
    };
    request.retry(backoff).when(is_race).await
}

impl Engine {
    /// Returns whether the engine is Podman.
    pub fn is_podman(&self) -> bool {
        self.podman_version().is_some()
    }

    /// Returns Podman's version, or `None` if the engine is Docker.
    pub(super) fn podman_version(&self) -> Option<PodmanVersion> {
        let mut components = self.version.components.iter().flatten();
        let podman = components.find(|component| component.name.starts_with("Podman"))?;
        let mut numbers = podman.version.split('.').flat_map(str::parse);
        Some((numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)))
    }

    /// Returns whether Podman is rootless. Podman 4.3 says so only in a field of its own.
    pub(super) async fn is_rootless_podman(&self) -> Result<bool> {
        // bollard drops the fields that Docker lacks, and has no method for a plain GET. The one
        // that returns a raw body is therefore pointed at `/info`.
        let docker = self.docker.clone().with_request_modifier(|mut request| {
            let uri = request.uri().to_string();
            let uri = uri.replace("/images/info/get", "/info").parse();
            if let Some(uri) = uri.ok_or_log("address Podman's `/info`") {
                *request.uri_mut() = uri;
            }
            request
        });
        let chunks = docker.export_image("info").try_collect::<Vec<_>>().await;
        let chunks = chunks.map_err(|error| self.api_error("report its configuration", &error))?;
        let info = serde_json::from_slice::<Value>(&chunks.concat());
        Ok(info
            .ok_or_log("parse Podman's `/info`")
            .is_some_and(|info| info["Rootless"] == true))
    }
}

/// Returns whether `reference` is the start of an image's id, or names one of its `tags` as Docker
/// would read the name. Podman also answers `cuda:13` with `quay.io/someone/cuda:13`.
pub(super) fn is_named_by(reference: &ImageRef, id: &str, tags: &[String]) -> bool {
    fn short(name: &str) -> &str {
        name.trim_start_matches("localhost/")
            .trim_start_matches("docker.io/")
            .trim_start_matches("library/")
    }
    let digits = |id| str::trim_start_matches(id, "sha256:");
    let name = format!("{}:{}", reference.repository(), reference.tag());
    reference.digest().is_some()
        || tags.is_empty()
        || digits(id).starts_with(digits(reference.as_str()))
        || tags.iter().any(|tag| short(tag) == short(&name))
}

/// Returns how to start the engine that should listen at `address`, if that is Podman.
pub(super) fn start_hint(address: &str) -> Option<&'static str> {
    if address.ends_with("-api.sock") || address.contains("/podman/machine/") {
        Some("run `podman machine start`")
    } else if address == format!("unix://{ROOTFUL_PODMAN_SOCKET}") {
        Some(
            "as root, run `systemctl enable --now podman.socket`, or without systemd \
             `podman system service --time=0 &`",
        )
    } else if address.ends_with("/podman.sock") {
        Some(
            "run `systemctl --user enable --now podman.socket`, or without systemd \
             `podman system service --time=0 &`",
        )
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_name_does_not_match_another_registrys_image() {
        for (reference, tag, expected) in [
            ("cuda:13", "localhost/cuda:13", true),
            ("cuda", "docker.io/library/cuda:latest", true),
            ("docker.io/nvidia/cuda:13", "docker.io/nvidia/cuda:13", true),
            ("nvidia/cuda:13", "docker.io/nvidia/cuda:13", true),
            ("localhost:5000/cuda:13", "localhost:5000/cuda:13", true),
            ("sha256:12ab34", "quay.io/someone/cuda:13", true),
            ("12ab", "quay.io/someone/cuda:13", true),
            ("cuda:13", "quay.io/someone/cuda:13", false),
            ("cuda:13", "docker.io/nvidia/cuda:13", false),
        ] {
            let name = ImageRef::new_unchecked(reference);
            let is_named = is_named_by(&name, "sha256:12ab34", &[tag.into()]);
            assert_eq!(is_named, expected, "{reference} and {tag}");
        }
    }

    #[test]
    fn each_kind_of_podman_has_its_own_way_to_start() {
        for (socket, words) in [
            ("/run/podman/podman.sock", "as root"),
            ("/run/user/7/podman/podman.sock", "systemctl --user"),
            ("/T/podman/podman-machine-default-api.sock", "machine start"),
            ("/a/containers/podman/machine/podman.sock", "machine start"),
        ] {
            let hint = start_hint(&format!("unix://{socket}"));
            assert!(hint.unwrap().contains(words), "{socket}");
        }
        assert_eq!(start_hint("unix:///var/run/docker.sock"), None);
    }
}

//! Removes the containers and images that a killed cudabox process left in Docker.
//!
//! A container's owner is the cudabox process that created it. An orphan is a container whose owner
//! has died.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use bollard::query_parameters::{ListContainersOptionsBuilder, ListImagesOptionsBuilder};
use tracing::debug;

use super::container::{REMOVAL_TIMEOUT, remove};
use super::{Engine, ImageId};
use crate::model::{LogError, LogIoError};

/// The label that says in which boot and PID namespace a container's owner ran.
const PID_SPACE_LABEL: &str = "cudabox.pid-space";
/// The label with the process id of a container's owner.
const PID_LABEL: &str = "cudabox.pid";

/// Returns the PID space: the boot id and the PID namespace, within which this process's id is
/// valid. Returns `None` outside Linux.
fn pid_space() -> Option<String> {
    let boot =
        fs::read_to_string("/proc/sys/kernel/random/boot_id").ok_if_exists("read the boot id")?;
    let namespace = fs::read_link("/proc/self/ns/pid").ok_if_exists("read the PID namespace")?;
    Some(format!("{} {}", boot.trim(), namespace.display()))
}

/// Returns the labels that mark a container as owned by this process.
pub(super) fn owner_labels() -> HashMap<String, String> {
    let Some(pid_space) = pid_space() else {
        return HashMap::new();
    };
    HashMap::from([
        (PID_SPACE_LABEL.into(), pid_space),
        (PID_LABEL.into(), std::process::id().to_string()),
    ])
}

impl Engine {
    /// Removes the untagged images that have this label.
    pub async fn remove_dangling_images(&self, label: &str) {
        let filters = [("label", vec![label]), ("dangling", vec!["true"])];
        let options = ListImagesOptionsBuilder::new()
            .filters(&filters.into())
            .build();
        let images = self
            .docker
            .list_images(Some(options))
            .await
            .ok_or_log("list dangling images");
        for image in images.unwrap_or_default() {
            self.remove_untagged(&ImageId(image.id)).await;
        }
    }

    /// Removes the orphans that were never started, or that Podman kept after they exited. A
    /// running orphan ends by itself when its stdin closes.
    pub async fn remove_orphans(&self) {
        tokio::join!(
            self.remove_orphans_matching("status", "created"),
            self.remove_orphans_matching("status", "exited")
        );
    }

    /// Removes the orphans whose image has this label. Running orphans are removed too, because a
    /// container keeps its image from being removed.
    pub async fn remove_orphans_with_label(&self, label: &str) {
        self.remove_orphans_matching("label", label).await;
    }

    /// Removes the orphans that match a filter of `docker ps`, such as `status=exited`.
    async fn remove_orphans_matching(&self, filter: &str, value: &str) {
        let Some(pid_space) = pid_space() else { return };
        let mut filters =
            HashMap::from([("label", vec![format!("{PID_SPACE_LABEL}={pid_space}")])]);
        filters.entry(filter).or_default().push(value.into());
        let options = ListContainersOptionsBuilder::new()
            .all(true)
            .filters(&filters)
            .build();
        let containers = self
            .docker
            .list_containers(Some(options))
            .await
            .ok_or_log("list orphaned containers");
        for container in containers.unwrap_or_default() {
            let pid = container
                .labels
                .as_ref()
                .and_then(|labels| labels.get(PID_LABEL));
            let is_owner_dead = pid.is_some_and(|pid| !Path::new("/proc").join(pid).exists());
            if is_owner_dead && let Some(id) = container.id {
                debug!(id, "removing an orphaned container");
                let is_podman = self.is_podman();
                tokio::time::timeout(REMOVAL_TIMEOUT, remove(&self.docker, &id, is_podman))
                    .await
                    .log_error("remove an orphaned container in time");
            }
        }
    }
}

//! What a killed cudabox leaves in an engine.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use bollard::query_parameters::{ListContainersOptionsBuilder, ListImagesOptionsBuilder};

use super::container::{REMOVAL_PATIENCE, remove};
use super::{Engine, ImageId};

const SPACE: &str = "cudabox.pid-space";
const PID: &str = "cudabox.pid";

/// Where this process's id means this process. Only Linux tells.
fn pid_space() -> Option<String> {
    let (boot, namespace) = (fs::read_to_string("/proc/sys/kernel/random/boot_id"), fs::read_link("/proc/self/ns/pid"));
    Some(format!("{} {}", boot.ok()?.trim(), namespace.ok()?.display()))
}

pub(super) fn owner_labels() -> HashMap<String, String> {
    let labels = |space| [(SPACE.into(), space), (PID.into(), std::process::id().to_string())];
    pid_space().into_iter().flat_map(labels).collect()
}

impl Engine {
    /// Removes the images that have this label and no name.
    pub async fn remove_nameless(&self, label: &str) {
        let filters = [("label", vec![label]), ("dangling", vec!["true"])];
        let options = ListImagesOptionsBuilder::new().filters(&filters.into()).build();
        for image in self.docker.list_images(Some(options)).await.unwrap_or_default() {
            self.discard(&ImageId(image.id)).await;
        }
    }

    /// Removes containers that were made but never started, or that Podman has kept. One that runs ends with its stdin.
    pub async fn remove_orphans(&self) {
        tokio::join!(self.remove_ownerless("status", "created"), self.remove_ownerless("status", "exited"));
    }

    /// Removes those of images with this label, started or not: until it has ended, each holds its image.
    pub async fn remove_orphans_of(&self, label: &str) {
        self.remove_ownerless("label", label).await;
    }

    async fn remove_ownerless(&self, filter: &str, value: &str) {
        let Some(space) = pid_space() else { return };
        let mut filters = HashMap::from([("label", vec![format!("{SPACE}={space}")])]);
        filters.entry(filter).or_default().push(value.into());
        let options = ListContainersOptionsBuilder::new().all(true).filters(&filters).build();
        for container in self.docker.list_containers(Some(options)).await.unwrap_or_default() {
            let pid = container.labels.as_ref().and_then(|labels| labels.get(PID));
            if let Some(id) = container.id.filter(|_| pid.is_some_and(|pid| !Path::new("/proc").join(pid).exists())) {
                tokio::time::timeout(REMOVAL_PATIENCE, remove(&self.docker, &id)).await.ok();
            }
        }
    }
}

//! Finds the libraries in NVIDIA's wheels of which the image has an identical copy, so that they
//! can be installed as symlinks to that copy.
//!
//! A wheel group is the wheels that share one layer. A `Blob` is the hash and size of a file.

use std::collections::{BTreeMap, HashSet};
use std::io::{self, Read};

use super::layer_paths::LayerPaths;
use super::runner::TaskRunner;
use super::snapshotter::{container_read_error, nul_terminated};
use super::wheel::WheelGroup;
use crate::formats::tar_entries;
use crate::host::docker::NetworkAccess;
use crate::host::store::run_blocking;
use crate::model::shell::shell;
use crate::model::{Blob, Result};
use crate::plan::layers::DuplicateLibraries;

/// Returns the links for those of a wheel group's `libraries` that have a copy. `is_copy` receives
/// a library, one of the folders that may have its copy, and its file name.
fn links(
    libraries: Vec<(String, Blob)>,
    duplicates: &DuplicateLibraries,
    is_copy: impl Fn(Blob, &str, &str) -> bool,
) -> BTreeMap<String, String> {
    let link = |(path, library): (String, Blob)| {
        let name = DuplicateLibraries::library_name(&path)?;
        let mut folders = duplicates.folders.iter();
        let folder = folders.find(|folder| is_copy(library, folder, name))?;
        let target = format!("{folder}/{name}");
        Some((path, target))
    };
    libraries.into_iter().filter_map(link).collect()
}

/// Returns the links that [`TaskRunner::link_duplicates`] will probably find, judging by the names
/// and sizes of the files in the toolkit's layers. A wrong guess costs only time.
pub fn expected_links(
    libraries: Vec<(String, Blob)>,
    duplicates: &DuplicateLibraries,
    layers: &[LayerPaths],
) -> BTreeMap<String, String> {
    links(libraries, duplicates, |library, folder, name| {
        // In NVIDIA's packages, `lib64` and `libcublas.so.13` are symlinks to longer names.
        let folder = folder.trim_start_matches('/').trim_end_matches("lib64");
        layers
            .iter()
            .flat_map(LayerPaths::files)
            .any(|(path, size)| {
                size == library.size
                    && path.starts_with(folder.as_bytes())
                    && tar_entries::file_name(path).starts_with(name.as_bytes())
            })
    })
}

impl TaskRunner<'_, '_> {
    /// Marks the wheels' libraries that are identical to a file in the image.
    pub(super) async fn link_duplicates(
        &mut self,
        groups: &mut [WheelGroup],
        duplicates: &DuplicateLibraries,
    ) -> Result<()> {
        self.wait_for_downloads().await?;
        let store = self.request.context.store.clone();
        let owned_groups = groups.to_vec();
        let libraries = run_blocking(move || {
            owned_groups
                .iter()
                .map(|group| group.libraries(&store))
                .collect::<Result<Vec<_>>>()
        })
        .await?;

        let mut sizes_and_paths = Vec::new();
        for (path, library) in libraries.iter().flatten() {
            let name = DuplicateLibraries::library_name(path).unwrap_or_default();
            for folder in &duplicates.folders {
                sizes_and_paths.extend([library.size.to_string(), format!("{folder}/{name}")]);
            }
        }
        let checksums = self.hash_image_files(sizes_and_paths).await?;
        let checksums: HashSet<_> = checksums.lines().collect();

        for (group, libraries) in groups.iter_mut().zip(libraries) {
            // `sha256sum` prints the hash, two spaces and the path.
            group.links = links(libraries, duplicates, |library, folder, name| {
                checksums.contains(&*format!("{}  {folder}/{name}", library.sha256))
            });
        }
        Ok(())
    }

    /// Returns the output of `sha256sum` for some of the image's files. `sizes_and_paths`
    /// alternates a size and a path, and a file is hashed only if it has that size.
    async fn hash_image_files(&mut self, sizes_and_paths: Vec<String>) -> Result<String> {
        let engine = self.request.context.engine().await?;
        let image = self.stack.load_unfinished(&[]).await?;
        let container = engine
            .start_build_container(&image, None, NetworkAccess::None)
            .await?;
        let command = shell!("packages.sh", hash_files_of_size).text();
        let read = |output: &mut dyn Read| io::read_to_string(output).map_err(container_read_error);
        let checksums = container
            .pipe(nul_terminated(sizes_and_paths), &command, read)
            .await?;
        self.stack.pending_removals.push(container.begin_removal());
        Ok(checksums)
    }
}

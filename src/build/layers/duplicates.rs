//! Finds the libraries in NVIDIA's wheels of which the image has an identical copy, so that they
//! can be installed as symlinks to that copy.
//!
//! A wheel group is the wheels that share one layer. A `Blob` is the hash and size of a file.

use std::collections::{BTreeMap, HashSet};
use std::io::{self, Read};

use super::library_files::LibraryFiles;
use super::runner::TaskRunner;
use super::snapshotter::{container_read_error, nul_terminated};
use super::wheel::WheelGroup;
use crate::host::store::run_blocking;
use crate::model::shell::shell;
use crate::model::{Blob, Result};
use crate::plan::layers::DuplicateLibraries;

/// Returns the links for those of a wheel group's `libraries` that have a copy. `is_copy` receives
/// a library and a path in the image.
fn links(
    libraries: Vec<(String, Blob)>,
    duplicates: &DuplicateLibraries,
    is_copy: impl Fn(Blob, &str) -> bool,
) -> BTreeMap<String, String> {
    let link = |(path, library): (String, Blob)| {
        let target = candidates(&path, duplicates).find(|target| is_copy(library, target))?;
        Some((path, target))
    };
    libraries.into_iter().filter_map(link).collect()
}

/// Returns the paths in the image that may have a copy of a wheel's library.
fn candidates(path: &str, duplicates: &DuplicateLibraries) -> impl Iterator<Item = String> {
    let name = DuplicateLibraries::library_name(path).unwrap_or_default();
    let folders = duplicates.folders.iter();
    folders.map(move |folder| format!("{folder}/{name}"))
}

/// Returns the links that [`TaskRunner::link_duplicates`] will find, unless the base or an install
/// script adds or changes a library. A wrong guess costs only time.
pub fn expected_links(
    libraries: Vec<(String, Blob)>,
    duplicates: &DuplicateLibraries,
    toolkit: &LibraryFiles,
) -> BTreeMap<String, String> {
    links(libraries, duplicates, |library, path| {
        toolkit.library_at(path.as_ref()) == Some(library)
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
            for candidate in candidates(path, duplicates) {
                sizes_and_paths.extend([library.size.to_string(), candidate]);
            }
        }
        let checksums = self.hash_image_files(sizes_and_paths).await?;
        let checksums: HashSet<_> = checksums.lines().collect();

        for (group, libraries) in groups.iter_mut().zip(libraries) {
            // `sha256sum` prints the hash, two spaces and the path.
            group.links = links(libraries, duplicates, |library, path| {
                checksums.contains(&*format!("{}  {path}", library.sha256))
            });
        }
        Ok(())
    }

    /// Returns the output of `sha256sum` for some of the image's files. `sizes_and_paths`
    /// alternates a size and a path, and a file is hashed only if it has that size.
    async fn hash_image_files(&mut self, sizes_and_paths: Vec<String>) -> Result<String> {
        let container = self.stack.shared_container().await?;
        let command = shell!("packages.sh", hash_files_of_size).text();
        let read = |output: &mut dyn Read| io::read_to_string(output).map_err(container_read_error);
        let input = nul_terminated(sizes_and_paths);
        container.pipe(input, &command, read).await
    }
}

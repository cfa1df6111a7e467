//! Finds a download URL for each file that an image needs and that is not cached. The URLs depend
//! on this machine's mirror settings.
//!
//! A plan lists the layers and steps of one image. The lock is the file that records the version
//! and hash of every package in the image. A `Blob` is a file's hash and size. A recipe is the
//! user's YAML description of an image.

use futures::future::try_join_all;

use crate::formats::deb::Origin;
use crate::formats::wheel::Platform;
use crate::host::Context;
use crate::host::docker::DockerImage;
use crate::host::store::Download;
use crate::model::{Blob, Cause, Error, Result};
use crate::plan::ImagePlan;
use crate::plan::layers::{FileSource, LayerFiles, WheelRequirements};
use crate::plan::lock::{Deb, Lock, Wheel};
use crate::recipe::FileLocation;
use crate::resolve::apt::{DEBIAN_SOURCE_FILES, Mirrors, snapshot_urls};
use crate::resolve::python::{Uv, UvInputs};
use crate::resolve::{conda_download, publisher_url};

/// Returns the downloads for all of a plan's files that are not cached.
pub async fn missing_downloads(
    context: &Context,
    plan: &ImagePlan,
    base: Option<&DockerImage>,
) -> Result<Vec<Download>> {
    filtered_downloads(context, plan, base, &|_| true).await
}

/// Returns the downloads for the plan's files that `include` accepts and that are not cached.
pub(super) async fn filtered_downloads(
    context: &Context,
    plan: &ImagePlan,
    base: Option<&DockerImage>,
    include: &dyn Fn(&Blob) -> bool,
) -> Result<Vec<Download>> {
    let is_missing = |blob: &Blob| include(blob) && !context.store.has(blob);

    // `Installer` debs are packed inside NVIDIA's local installer, so no mirror has them.
    let debs: Vec<_> = plan
        .debs()
        .filter(|deb| deb.source != Origin::Installer && is_missing(&deb.blob))
        .collect();
    let mut downloads = locate_debs(context, plan, base, &debs).await?;

    for (url, blob) in plan.downloads().filter(|(_, blob)| is_missing(blob)) {
        downloads.push(Download::new(blob, url.clone()));
    }

    for package in plan.conda_packages().filter(|it| is_missing(&it.blob)) {
        downloads.push(conda_download(&context.settings, package)?);
    }

    for layer in &plan.layers {
        for file in layer.files.iter().filter(|file| is_missing(&file.blob)) {
            // A file comes either from a path on its publisher's download site, or from a URL in
            // the recipe.
            let publisher_and_path = file.publisher.zip(file.path.as_ref());
            let recipe_location = layer.spec.files.as_ref().and_then(LayerFiles::source);
            let url = match (publisher_and_path, recipe_location) {
                (Some((publisher, path)), _) => {
                    publisher_url(publisher, &context.settings).join(path.as_str())
                }
                (None, Some(FileSource::Recipe(FileLocation::Url(url)))) => url.clone(),
                // The file has no URL, so there is nothing to download.
                _ => continue,
            };
            downloads.push(Download::new(file.blob, url));
        }
    }

    let wheels_by_layer: Vec<_> = plan
        .layers
        .iter()
        .map(|layer| {
            layer
                .wheels
                .iter()
                .filter(|wheel| is_missing(&wheel.blob))
                .collect::<Vec<_>>()
        })
        .filter(|wheels| !wheels.is_empty())
        .collect();
    if !wheels_by_layer.is_empty() {
        let uv = Uv::find(context).await?;
        let lookups = wheels_by_layer
            .iter()
            .map(|wheels| locate_wheels(&uv, &plan.platform, wheels));
        downloads.extend(try_join_all(lookups).await?.concat());
    }

    tracing::debug!(
        count = downloads.len(),
        "found the locked files that are not cached"
    );
    Ok(downloads)
}

/// Returns a download for each deb, from the recipe's own apt source or else from a mirror.
async fn locate_debs(
    context: &Context,
    plan: &ImagePlan,
    base: Option<&DockerImage>,
    debs: &[&Deb],
) -> Result<Vec<Download>> {
    let settings = &context.settings;
    let base_apt_sources = match base {
        Some(base) if !debs.is_empty() => {
            let files = context
                .engine()
                .await?
                .read_files(&base.id, &DEBIAN_SOURCE_FILES)
                .await?;
            files.into_iter().flatten().collect()
        }
        _ => Vec::new(),
    };
    let mirrors = Mirrors::new(
        settings,
        plan.os,
        plan.arch,
        &base_apt_sources,
        plan.created,
    );

    let mut downloads = Vec::new();
    for deb in debs {
        let path = deb.path.as_str();
        // `repository` is set only for a deb from one of the recipe's own apt sources.
        if let Some(name) = &deb.repository {
            let source = plan
                .apt_sources
                .iter()
                .map(|(source, _)| source)
                .find(|source| source.name == *name);
            let source = source
                .ok_or_else(|| Lock::missing_entry_error(&format!("the source of {}", deb.name)))?;
            downloads.push(Download::new(deb.blob, source.url.join(path)));
        } else {
            // `plan.created` is the date of the lock.
            let snapshots = snapshot_urls(settings, deb.source, plan.date_of(deb));
            // Mirrors drop old versions, so the distribution's dated snapshots serve as a fallback.
            let fallback_urls = snapshots
                .into_iter()
                .map(|snapshot| snapshot.join(path))
                .collect();
            downloads.push(Download {
                fallback_urls,
                ..Download::new(deb.blob, mirrors.root(deb.source).join(path))
            });
        }
    }
    Ok(downloads)
}

/// Returns a download for each wheel. The lock records no URLs, so uv is asked where the Python
/// index keeps these exact versions.
pub(super) async fn locate_wheels(
    uv: &Uv<'_>,
    platform: &Platform,
    wheels: &[&Wheel],
) -> Result<Vec<Download>> {
    let requirements = WheelRequirements {
        requirements: wheels.iter().map(|wheel| wheel.requirement()).collect(),
        // The folder of PyTorch's index, such as `cu126`.
        torch_index: wheels
            .iter()
            .find_map(|wheel| Some(wheel.torch_index.as_ref()?.to_string())),
        from_source: wheels
            .iter()
            .filter(|wheel| wheel.is_source())
            .map(|wheel| wheel.name.to_string())
            .collect(),
        indexes: wheels
            .iter()
            .filter_map(|wheel| Some((wheel.name.clone(), wheel.index.clone()?)))
            .collect(),
        without_dependencies: true,
        ..WheelRequirements::default()
    };
    let not_on_index = |what: &str| {
        Error::external(
            Cause::NotOnMirror,
            format!("the Python index lacks {what}"),
            "use an index that has it, or run `cudabox lock`",
        )
    };
    let releases = uv
        .resolve(&requirements, platform, &UvInputs::default())
        .await
        .map_err(|error| {
            if error.has_cause(Cause::PackageConflict) {
                not_on_index("a locked version").with_output(&error.finding.output.join("\n"))
            } else {
                error
            }
        })?;
    let download = |wheel: &&Wheel| {
        let file = releases
            .iter()
            .flat_map(|release| &release.files)
            .find(|file| file.address.file_name() == wheel.file.as_str());
        Ok(Download::new(
            wheel.blob,
            file.ok_or_else(|| not_on_index(wheel.file.as_str()))?
                .address
                .clone(),
        ))
    };
    wheels.iter().map(download).collect()
}

//! Finds this machine's address for each locked file that the store lacks.

use futures::future::try_join_all;

use crate::formats::deb::Origin;
use crate::formats::wheel::Platform;
use crate::host::Context;
use crate::host::docker::Image;
use crate::host::store::Download;
use crate::model::{Blob, Cause, Error, Result};
use crate::plan::ImagePlan;
use crate::plan::layers::{FileSource, Files, Wheels};
use crate::plan::lock::{Lock, Wheel};
use crate::recipe::FileLocation;
use crate::resolve::apt::{DEBIAN_SOURCE_FILES, Mirrors, snapshots};
use crate::resolve::python::{Given, Uv};

pub async fn downloads(context: &Context, plan: &ImagePlan, base: Option<&Image>) -> Result<Vec<Download>> {
    downloads_among(context, plan, base, &|_| true).await
}

pub(super) async fn downloads_among(
    context: &Context,
    plan: &ImagePlan,
    base: Option<&Image>,
    is_wanted: &dyn Fn(&Blob) -> bool,
) -> Result<Vec<Download>> {
    let settings = &context.settings;
    let is_missing = |blob: &Blob| is_wanted(blob) && !context.store.has(blob);
    let mut downloads = Vec::new();

    let debs: Vec<_> = plan.debs().filter(|deb| deb.source != Origin::Installer && is_missing(&deb.blob)).collect();
    let sources = match base.filter(|_| !debs.is_empty()) {
        Some(base) => {
            context.engine().await?.read_files(&base.id, &DEBIAN_SOURCE_FILES).await?.into_iter().flatten().collect()
        }
        None => Vec::new(),
    };
    let mirrors = Mirrors::new(settings, plan.os, plan.arch, &sources, plan.created);
    for deb in debs {
        let root = match &deb.repository {
            Some(name) => {
                let source = plan.apt_sources.iter().map(|(source, _)| source).find(|source| source.name == *name);
                &source.ok_or_else(|| Lock::lacks(&format!("the source of {}", deb.name)))?.url
            }
            None => mirrors.root(deb.source),
        };
        let snapshots = snapshots(settings, deb.source, plan.created).into_iter().filter(|_| deb.repository.is_none());
        let archives = snapshots.map(|snapshot| snapshot.join(deb.path.as_str())).collect();
        downloads.push(Download { archives, ..Download::new(deb.blob, root.join(deb.path.as_str())) });
    }

    let of_steps = plan.downloads().filter(|(_, blob)| is_missing(blob));
    downloads.extend(of_steps.map(|(from, blob)| Download::new(blob, from.clone())));

    for layer in &plan.layers {
        for file in layer.files.iter().filter(|file| is_missing(&file.blob)) {
            let from = match (file.source.zip(file.path.as_ref()), layer.part.files.as_ref().and_then(Files::source)) {
                (Some((publisher, path)), _) => crate::resolve::publisher_url(publisher, settings).join(path.as_str()),
                (None, Some(FileSource::Own(FileLocation::Url(address)))) => address.clone(),
                _ => continue,
            };
            downloads.push(Download::new(file.blob, from));
        }
    }

    let missing =
        plan.layers.iter().map(|layer| layer.wheels.iter().filter(|wheel| is_missing(&wheel.blob)).collect::<Vec<_>>());
    let missing: Vec<_> = missing.filter(|wheels| !wheels.is_empty()).collect();
    if !missing.is_empty() {
        let uv = Uv::find(context).await?;
        downloads
            .extend(try_join_all(missing.iter().map(|wheels| locate(&uv, &plan.platform, wheels))).await?.concat());
    }
    Ok(downloads)
}

/// A lock holds no addresses, so uv is asked where its index has these very versions.
pub(super) async fn locate(uv: &Uv<'_>, platform: &Platform, wheels: &[&Wheel]) -> Result<Vec<Download>> {
    let wanted = Wheels {
        requirements: wheels.iter().map(|wheel| wheel.requirement()).collect(),
        torch_index: wheels.iter().find_map(|wheel| Some(wheel.torch_index.as_ref()?.to_string())),
        from_source: wheels.iter().filter(|wheel| wheel.is_source()).map(|wheel| wheel.name.to_string()).collect(),
        indexes: wheels.iter().filter_map(|wheel| Some((wheel.name.clone(), wheel.index.clone()?))).collect(),
        without_dependencies: true,
        ..Wheels::default()
    };
    let dropped = |what: &str| {
        Error::external(
            Cause::NotOnMirror,
            format!("the Python index lacks {what}"),
            "use an index that has it, or run `cudabox lock`",
        )
    };
    let releases = uv.resolve(&wanted, platform, &Given::default()).await.map_err(|error| {
        match error.is(Cause::PackageConflict) {
            true => dropped("a locked version").with_output(&error.finding.output.join("\n")),
            false => error,
        }
    })?;
    let download = |wheel: &&Wheel| {
        let file = releases
            .iter()
            .flat_map(|release| &release.files)
            .find(|file| file.address.file_name() == wheel.file.as_str());
        Ok(Download::new(wheel.blob, file.ok_or_else(|| dropped(wheel.file.as_str()))?.address.clone()))
    };
    wheels.iter().map(download).collect()
}

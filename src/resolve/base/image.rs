//! Locks an image to its digest and layers, and later finds or pulls exactly that image.
//!
//! To lock an image is to record those values. Its system files are dpkg's status file,
//! `os-release` and the apt sources.

use std::collections::BTreeSet;

use bollard::models::ImageConfig;
use serde_json::json;
use tracing::debug;

use super::packages::SystemFiles;
use super::registry::lock_in_registry;
use crate::host::Context;
use crate::host::docker::DockerImage;
use crate::model::facts::Arch;
use crate::model::{Cause, Error, Finding, ImageRef, LogError, Result, SafeName, Sha256};
use crate::plan::lock::LockedBase;

/// Locks the image `reference`, and reads its system files.
///
/// `previous` is kept if that image is still available. Otherwise `update` asks the registry for
/// the tag's newest image, even if Docker already has one.
pub async fn lock_image(
    context: &Context,
    arch: Arch,
    reference: &ImageRef,
    previous: Option<&LockedBase>,
    update: bool,
) -> Result<(LockedBase, SystemFiles)> {
    let previous = previous.filter(|base| base.is_for(reference));
    if Arch::of_this_machine() == Some(arch) {
        return lock_in_docker(context, arch, reference, previous, update).await;
    }
    // Pulling an image for another architecture would replace the user's image of that name with
    // one that cannot run here.
    let (locked, files) = lock_in_registry(
        context,
        previous.map_or(reference, |base| &base.image),
        arch,
    )
    .await?;
    match previous {
        // An entry without a configuration hash stays unchanged while its layers match.
        Some(previous) if previous.config.is_none() && previous.layers == locked.layers => {
            Ok((previous.clone(), files))
        }
        _ => Ok((locked, files)),
    }
}

/// Creates an image's entry in the lock. `digest` is added to a reference that has none.
pub fn locked_image(
    reference: &ImageRef,
    digest: Option<&str>,
    config: &ImageConfig,
    layers: Vec<String>,
) -> LockedBase {
    let with_digest = match digest {
        Some(digest) if reference.digest().is_none() => format!("{reference}@{digest}")
            .parse::<ImageRef>()
            .ok_or_log("add the digest to the image's name"),
        _ => None,
    };
    // An empty user and user 0 both mean root, which the lock does not record.
    let user = config
        .user
        .as_deref()
        .filter(|user| !["", "root", "0"].contains(user))
        .map(SafeName::sanitize);
    LockedBase {
        image: with_digest.unwrap_or_else(|| reference.clone()),
        user,
        layers,
        config: Some(hash_config(config)),
    }
}

/// Hashes an image's configuration.
///
/// The hash is the same for every Docker daemon and registry, although they order lists differently
/// and represent unset fields differently.
fn hash_config(config: &ImageConfig) -> Sha256 {
    fn sorted<T: Ord>(items: impl IntoIterator<Item = T>) -> Vec<T> {
        Vec::from_iter(BTreeSet::from_iter(items))
    }
    let ImageConfig {
        env,
        cmd,
        entrypoint,
        shell,
        user,
        working_dir,
        stop_signal,
        ..
    } = config;
    let healthcheck = config.healthcheck.clone().unwrap_or_default();
    let lists = [env, cmd, entrypoint, shell, &healthcheck.test]
        .map(|words| words.clone().unwrap_or_default());
    let words = [user, working_dir, stop_signal].map(|word| word.clone().unwrap_or_default());
    let sets = [&config.exposed_ports, &config.volumes].map(|set| sorted(set.iter().flatten()));
    let numbers = [
        healthcheck.interval,
        healthcheck.timeout,
        healthcheck.start_period,
        healthcheck.retries,
    ]
    .map(Option::unwrap_or_default);
    Sha256::of(
        json!([
            lists,
            words,
            sets,
            sorted(config.labels.iter().flatten()),
            numbers
        ])
        .to_string(),
    )
}

async fn lock_in_docker(
    context: &Context,
    arch: Arch,
    reference: &ImageRef,
    previous: Option<&LockedBase>,
    update: bool,
) -> Result<(LockedBase, SystemFiles)> {
    if let Some(previous) = previous {
        // An unreachable Docker daemon is an error, and not a reason to lock another image.
        context.engine().await?;
        if let Some((_, image)) = obtain_base(context, previous, arch)
            .await
            .ok_or_log("keep the locked image")
        {
            return Ok((
                previous.clone(),
                SystemFiles::read(context, &image.id).await?,
            ));
        }
    }
    let image = match find_local(context, reference, arch).await? {
        Some(local) if update && local.digest.is_some() => {
            match pull(context, reference, arch).await {
                Ok(newest) => newest,
                Err(error) => {
                    let message = format!("keeping the local base: {}", error.finding.message);
                    context
                        .terminal
                        .emit(Finding::warning(Cause::Network, message));
                    local
                }
            }
        }
        Some(local) => local,
        None => pull(context, reference, arch).await?,
    };
    let files = SystemFiles::read(context, &image.id).await?;
    Ok((
        locked_image(
            reference,
            image.digest.as_deref(),
            &image.config,
            image.layers,
        ),
        files,
    ))
}

/// Returns Docker's image of this name. Its digest is cleared unless a registry has that digest.
async fn find_local(
    context: &Context,
    reference: &ImageRef,
    arch: Arch,
) -> Result<Option<DockerImage>> {
    let engine = context.engine().await?;
    let Some(mut image) = engine
        .inspect_image(reference)
        .await?
        .filter(|image| image.arch == Some(arch))
    else {
        return Ok(None);
    };
    if let Some(digest) = image.digest.as_ref()
        && reference.digest().is_none()
        && !engine
            .is_published(reference, digest, context.http.is_offline())
            .await?
    {
        let message =
            format!("no registry was found to have {reference}, so it is locked as a local image");
        let fix =
            "if it is in a registry, run `cudabox lock --update` on a machine that can reach it";
        context
            .terminal
            .emit(Finding::note(Cause::NotLocked, message).with_fix(fix));
        image.digest = None;
    }
    Ok(Some(image))
}

async fn pull(context: &Context, reference: &ImageRef, arch: Arch) -> Result<DockerImage> {
    if context.http.is_offline() {
        let message =
            format!("Docker lacks the base {reference}, and --offline forbids pulling it");
        return Err(Error::external(
            Cause::Network,
            message,
            "run once without --offline",
        ));
    }
    context.terminal.status("Pulling", reference.as_str());
    let _spinner = context.terminal.spinner(reference.as_str());
    context
        .engine()
        .await?
        .pull(reference, Some(arch))
        .await
        .map_err(|mut error| {
            error.finding.fix += "; `base: bootstrap` needs no registry";
            error
        })
}

impl LockedBase {
    fn tag_reference(&self) -> ImageRef {
        ImageRef::new_unchecked(format!("{}:{}", self.image.repository(), self.image.tag()))
    }

    fn digest_reference(&self) -> Option<ImageRef> {
        Some(ImageRef::new_unchecked(format!(
            "{}@{}",
            self.image.repository(),
            self.image.digest()?
        )))
    }

    /// Returns true if `image`, which Docker has under `name`, is the locked image.
    ///
    /// The configuration is not compared if `name` has a digest, which already covers it. Podman
    /// reports only part of a configuration, so the comparison would fail there.
    fn matches(&self, name: &ImageRef, image: &DockerImage) -> bool {
        let has_same_config = name.digest().is_some()
            || self
                .config
                .is_none_or(|locked_hash| locked_hash == hash_config(&image.config));
        image.layers == self.layers && has_same_config
    }
}

/// Returns the locked image and its local name, if Docker has it.
async fn find_locked(
    context: &Context,
    base: &LockedBase,
) -> Result<Option<(ImageRef, DockerImage)>> {
    let engine = context.engine().await?;
    // A bundle is an archive for building offline.
    let images_from_bundle = context.bundled_images.iter().cloned();
    for name in images_from_bundle
        .chain(base.digest_reference())
        .chain([base.tag_reference()])
    {
        if let Some(image) = engine
            .inspect_image(&name)
            .await?
            .filter(|image| base.matches(&name, image))
        {
            debug!("Docker has the locked image {} as {name}", base.image);
            return Ok(Some((name, image)));
        }
    }
    debug!("Docker does not have the locked image {}", base.image);
    Ok(None)
}

/// Returns exactly the image that was locked and its local name, after pulling it if necessary.
pub async fn obtain_base(
    context: &Context,
    base: &LockedBase,
    arch: Arch,
) -> Result<(ImageRef, DockerImage)> {
    if let Some(local) = find_locked(context, base).await? {
        return Ok(local);
    }
    let tag_reference = base.tag_reference();
    // Pulling by tag would replace the user's own image.
    if base.digest_reference().is_some()
        || context
            .engine()
            .await?
            .inspect_image(&tag_reference)
            .await?
            .is_none()
    {
        let name = base.digest_reference().unwrap_or(tag_reference.clone());
        let image = pull(context, &name, arch).await?;
        if base.matches(&name, &image) {
            return Ok((name, image));
        }
    }
    let message = format!("{tag_reference} is no longer the image that was locked");
    Err(Error::refused(
        Cause::BaseMismatch,
        message,
        "load the old image, or run `cudabox lock` to use the new one",
    ))
}

/// Returns the hash of the configuration that an image built on `base` would inherit now.
///
/// The hash in the lock is used without a pull if the base is pinned by digest, if its tag still
/// names the locked image, or if Docker has no image with that tag.
pub async fn base_configuration(
    context: &Context,
    base: &LockedBase,
    arch: Arch,
) -> Result<Sha256> {
    let tag = base.tag_reference();
    if let Some(config_hash) = base.config
        && (base.digest_reference().is_some()
            || context
                .engine()
                .await?
                .inspect_image(&tag)
                .await?
                .is_none_or(|image| base.matches(&tag, &image)))
    {
        return Ok(config_hash);
    }
    Ok(hash_config(
        &obtain_base(context, base, arch).await?.1.config,
    ))
}

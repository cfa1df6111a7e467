//! The base image: which one it is, and which packages it already has.

use std::collections::BTreeSet;

use bollard::models::ImageConfig;
use oci_client::client::ClientConfig;
use oci_client::manifest::ImageIndexEntry;
use serde_json::json;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::apt::DEBIAN_SOURCE_FILES;
use crate::formats::deb::{Origin, Package};
use crate::formats::decompress;
use crate::host::Context;
use crate::host::docker::{Image, registry_access};
use crate::host::store::blocking;
use crate::model::facts::{Arch, Distro};
use crate::model::{Cause, Error, Finding, ImageRef, Result, SafeName, Sha256, root_cause};
use crate::plan::lock::LockedBase;
use crate::recipe::Recipe;

const FILES: [&str; 4] =
    ["/var/lib/dpkg/status", "/usr/lib/os-release", DEBIAN_SOURCE_FILES[0], DEBIAN_SOURCE_FILES[1]];

#[derive(Default)]
pub struct Survey {
    pub locked: Option<LockedBase>,
    pub installed: Vec<Package>,
    pub apt_sources: Vec<String>,
}

/// `previous` is kept if it can still be had. `update` asks the registry for the tag's newest image.
pub async fn survey(context: &Context, recipe: &Recipe, previous: Option<&LockedBase>, update: bool) -> Result<Survey> {
    let Some(reference) = recipe.base_image() else { return Ok(Survey::default()) };
    let (locked, texts) = pin(context, recipe.arch, &reference, previous, update).await?;
    let mismatch = |what: String, fix: &str| {
        Error::refused(Cause::BaseMismatch, format!("the base {reference} {what}"), fix).at(recipe.place("base"))
    };
    let Some(status) = &texts[0] else {
        return Err(mismatch("has no dpkg database".into(), "use an image made from Ubuntu or Debian"));
    };
    match texts[1].as_deref().and_then(Distro::of_os_release) {
        Some(os) if os == recipe.os => {}
        Some(os) => return Err(mismatch(format!("is {os}, not {}", recipe.os), &format!("set `os: {}`", os.id()))),
        None => {
            return Err(mismatch(
                format!("is not {}", recipe.os),
                &format!("use an image made from {}", recipe.os.official_image()),
            ));
        }
    }
    let installed = Package::parse_all(status, Origin::Base, recipe.arch)
        .map_err(|why| mismatch(format!("has a damaged dpkg database: {why}"), "use another"))?;
    Ok(Survey { locked: Some(locked), installed, apt_sources: texts[2..].iter().flatten().cloned().collect() })
}

/// The image as it is now or was locked, and the text of its [`FILES`].
pub async fn pin(
    context: &Context,
    arch: Arch,
    reference: &ImageRef,
    previous: Option<&LockedBase>,
    update: bool,
) -> Result<(LockedBase, Vec<Option<String>>)> {
    let previous = previous.filter(|base| base.is_for(reference));
    if Arch::of_this_machine() == Some(arch) {
        return in_engine(context, arch, reference, previous, update).await;
    }
    // Pulling it would replace the user's own image of that name with one that cannot run here.
    let (found, texts) = in_registry(context, previous.map_or(reference, |base| &base.image), arch).await?;
    Ok((previous.filter(|base| base.config.is_none() && base.layers == found.layers).cloned().unwrap_or(found), texts))
}

fn pinned(reference: &ImageRef, digest: Option<&str>, settings: &ImageConfig, layers: Vec<String>) -> LockedBase {
    let with_digest =
        digest.filter(|_| reference.digest().is_none()).and_then(|digest| format!("{reference}@{digest}").parse().ok());
    let user = settings.user.as_deref().filter(|user| !["", "root", "0"].contains(user)).map(SafeName::of);
    LockedBase { image: with_digest.unwrap_or_else(|| reference.clone()), user, layers, config: Some(hash(settings)) }
}

/// The same in every engine and registry, which differ in order and in how they spell what is unset.
fn hash(settings: &ImageConfig) -> Sha256 {
    fn sorted<T: Ord>(items: impl IntoIterator<Item = T>) -> Vec<T> {
        Vec::from_iter(BTreeSet::from_iter(items))
    }
    let ImageConfig { env, cmd, entrypoint, shell, user, working_dir, stop_signal, .. } = settings;
    let check = settings.healthcheck.clone().unwrap_or_default();
    let lists = [env, cmd, entrypoint, shell, &check.test].map(|words| words.clone().unwrap_or_default());
    let words = [user, working_dir, stop_signal].map(|word| word.clone().unwrap_or_default());
    let sets = [&settings.exposed_ports, &settings.volumes].map(|set| sorted(set.iter().flatten()));
    let numbers = [check.interval, check.timeout, check.start_period, check.retries].map(Option::unwrap_or_default);
    Sha256::of(json!([lists, words, sets, sorted(settings.labels.iter().flatten()), numbers]).to_string())
}

async fn in_engine(
    context: &Context,
    arch: Arch,
    reference: &ImageRef,
    previous: Option<&LockedBase>,
    update: bool,
) -> Result<(LockedBase, Vec<Option<String>>)> {
    let engine = context.engine().await?;
    if let Some(previous) = previous
        && let Ok((_, image)) = obtain(context, previous, arch).await
    {
        return Ok((previous.clone(), engine.read_files(&image.id, &FILES).await?));
    }
    let image = match local(context, reference, arch).await? {
        Some(local) if update && local.digest.is_some() => {
            pull(context, reference, arch).await.unwrap_or_else(|error| {
                context.terminal.emit(Finding::warning(
                    Cause::Network,
                    format!("keeping the local base: {}", error.finding.message),
                ));
                local
            })
        }
        Some(local) => local,
        None => pull(context, reference, arch).await?,
    };
    let texts = engine.read_files(&image.id, &FILES).await?;
    Ok((pinned(reference, image.digest.as_deref(), &image.settings, image.layers), texts))
}

/// The engine's image of this name, with no digest but one that a registry has.
async fn local(context: &Context, reference: &ImageRef, arch: Arch) -> Result<Option<Image>> {
    let engine = context.engine().await?;
    let Some(mut image) = engine.image(reference).await?.filter(|image| image.arch == Some(arch)) else {
        return Ok(None);
    };
    if let Some(digest) = image.digest.as_ref().filter(|_| reference.digest().is_none())
        && !engine.is_published(reference, digest, context.http.is_offline()).await?
    {
        let message = format!("no registry was found to have {reference}, so it is locked as a local image");
        let fix = "if it is in one, run `cudabox lock --update` where that can be reached";
        context.terminal.emit(Finding::note(Cause::NotLocked, message).fix(fix));
        image.digest = None;
    }
    Ok(Some(image))
}

async fn pull(context: &Context, reference: &ImageRef, arch: Arch) -> Result<Image> {
    if context.http.is_offline() {
        let message = format!("Docker lacks the base {reference}, and --offline forbids pulling it");
        return Err(Error::external(Cause::Network, message, "run once without --offline"));
    }
    context.terminal.status("Pulling", reference.as_str());
    let _spinner = context.terminal.spinner(reference.as_str());
    context.engine().await?.pull(reference, Some(arch)).await.map_err(|mut error| {
        error.finding.fix += "; `base: bootstrap` needs no registry";
        error
    })
}

impl LockedBase {
    fn by_tag(&self) -> ImageRef {
        ImageRef::known(format!("{}:{}", self.image.repository(), self.image.tag()))
    }

    fn by_digest(&self) -> Option<ImageRef> {
        Some(ImageRef::known(format!("{}@{}", self.image.repository(), self.image.digest()?)))
    }

    /// A digest vouches for the settings, of which Podman reports only some.
    fn is(&self, name: &ImageRef, image: &Image) -> bool {
        let has_settings = name.digest().is_some() || self.config.is_none_or(|config| config == hash(&image.settings));
        image.layers == self.layers && has_settings
    }
}

/// The locked image if the engine has it, and its name there.
async fn find(context: &Context, base: &LockedBase) -> Result<Option<(ImageRef, Image)>> {
    let engine = context.engine().await?;
    let bundled = context.bundled_images.iter().cloned();
    for name in bundled.chain(base.by_digest()).chain([base.by_tag()]) {
        if let Some(image) = engine.image(&name).await?.filter(|image| base.is(&name, image)) {
            return Ok(Some((name, image)));
        }
    }
    Ok(None)
}

/// The very image that was locked, and a name under which the engine has it.
pub async fn obtain(context: &Context, base: &LockedBase, arch: Arch) -> Result<(ImageRef, Image)> {
    if let Some(found) = find(context, base).await? {
        return Ok(found);
    }
    let by_tag = base.by_tag();
    // Pulling by tag would replace the user's own image.
    if base.by_digest().is_some() || context.engine().await?.image(&by_tag).await?.is_none() {
        let name = base.by_digest().unwrap_or(by_tag.clone());
        let image = pull(context, &name, arch).await?;
        if base.is(&name, &image) {
            return Ok((name, image));
        }
    }
    let message = format!("{by_tag} is no longer the image that was locked");
    Err(Error::refused(Cause::BaseMismatch, message, "load the old image, or run `cudabox lock` to take this one"))
}

/// The hash of the settings that an image built on `base` would inherit now.
///
/// A base that has merely been removed is not pulled for this, where the lock tells.
pub async fn configuration(context: &Context, base: &LockedBase, arch: Arch) -> Result<Sha256> {
    if let Some(config) = base.config
        && (base.by_digest().is_some() || context.engine().await?.image(&base.by_tag()).await?.is_none())
    {
        return Ok(config);
    }
    Ok(hash(&obtain(context, base, arch).await?.1.settings))
}

async fn in_registry(context: &Context, reference: &ImageRef, arch: Arch) -> Result<(LockedBase, Vec<Option<String>>)> {
    let failed = |why: String| {
        let fix = "check the name, the network and `docker login`; `base: bootstrap` needs no registry";
        Error::external(Cause::Network, format!("cannot read {reference} for {arch} from its registry: {why}"), fix)
    };
    if context.http.is_offline() {
        return Err(failed("--offline forbids it".into()));
    }
    let platform = move |entries: &[ImageIndexEntry]| {
        let is_ours = |entry: &&ImageIndexEntry| {
            entry
                .platform
                .as_ref()
                .is_some_and(|it| it.os.to_string() == "linux" && it.architecture.to_string() == arch.to_string())
        };
        entries.iter().find(is_ours).map(|entry| entry.digest.clone())
    };
    let (access, auth) = registry_access(reference);
    let client = oci_client::Client::new(ClientConfig { platform_resolver: Some(Box::new(platform)), ..access });
    let name: oci_client::Reference = reference.as_str().parse().map_err(|error| failed(root_cause(&error)))?;
    let (manifest, digest, config, list_digest) = client
        .pull_manifest_and_config_and_list_digest(&name, &auth)
        .await
        .map_err(|error| failed(root_cause(&error)))?;
    let config: serde_json::Value = serde_json::from_str(&config).map_err(|error| failed(error.to_string()))?;
    if config["architecture"] != arch.to_string() {
        return Err(failed(format!("it is for {}", config["architecture"])));
    }
    let mut texts = vec![None; FILES.len()];
    // The top layer that has a file has the one that counts.
    for layer in manifest.layers.iter().rev() {
        let stream = client.pull_blob_stream(&name, layer).await.map_err(|error| failed(root_cause(&error)))?;
        let reader = SyncIoBridge::new(StreamReader::new(stream));
        let ending = [("gzip", "gz"), ("zstd", "zst")]
            .into_iter()
            .find(|(kind, _)| layer.media_type.ends_with(kind))
            .unwrap_or_default()
            .1;
        texts = blocking(move || fill_from_layer(decompress(ending, reader)?, texts))
            .await
            .map_err(|error| failed(error.to_string()))?;
        if texts[..2].iter().all(Option::is_some) {
            break;
        }
    }
    let layers =
        serde_json::from_value(config["rootfs"]["diff_ids"].clone()).map_err(|error| failed(error.to_string()))?;
    let settings: Option<ImageConfig> =
        serde_json::from_value(config["config"].clone()).map_err(|error| failed(error.to_string()))?;
    Ok((pinned(reference, Some(&list_digest.unwrap_or(digest)), &settings.unwrap_or_default(), layers), texts))
}

fn fill_from_layer(layer: impl std::io::Read, mut texts: Vec<Option<String>>) -> std::io::Result<Vec<Option<String>>> {
    for entry in tar::Archive::new(layer).entries()? {
        let entry = entry?;
        let path = std::path::Path::new("/").join(entry.path()?);
        if let Some(text) = FILES
            .iter()
            .position(|file| path == std::path::Path::new(file))
            .map(|at| &mut texts[at])
            .filter(|text| text.is_none())
        {
            *text = Some(std::io::read_to_string(std::io::Read::take(entry, 64 << 20))?);
        }
    }
    Ok(texts)
}

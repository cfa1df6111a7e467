//! Takes compiled wheels from a team's shared cache, and puts them there.
//!
//! The shared cache only saves time, so none of its failures stops a command. A `Blob` is the size
//! and hash of a file, not its content.

use futures::future::LocalBoxFuture;
use serde::{Deserialize, Serialize};

use super::extensions;
use super::local::{self, SourceSnapshot, WheelLayout};
use crate::formats::wheel::PackageMetadata;
use crate::host::Context;
use crate::host::store::run_blocking;
use crate::model::{Blob, CacheKey, Cause, Error, Finding, Result};
use crate::plan::lock::Wheel;
use crate::plan::{BuildPlan, Compilation};

/// The version of [`WheelDescription`].
const FORMAT: u32 = 1;
/// The most characters of a package's name that fit in an OCI tag beside a key.
const MAX_NAME_IN_TAG: usize = 63;

/// Where a team keeps compiled wheels. `workflow` supplies it, so that `build` needs no registry
/// client.
pub trait SharedCache {
    /// Returns the name of the cache, for messages.
    fn name(&self) -> String;

    fn look_up<'a>(&'a self, tag: &'a str) -> LocalBoxFuture<'a, Result<Option<SharedEntry>>>;

    /// Downloads a wheel into the local cache, and fails unless it has this size and hash.
    fn download<'a>(&'a self, wheel: Blob, file: &'a str) -> LocalBoxFuture<'a, Result<()>>;

    /// Stores an entry whose wheel is in the local cache under the name `file`.
    fn upload<'a>(
        &'a self,
        tag: &'a str,
        entry: &'a SharedEntry,
        file: &'a str,
    ) -> LocalBoxFuture<'a, Result<()>>;
}

/// One wheel in a shared cache.
pub struct SharedEntry {
    /// A [`WheelDescription`] as JSON.
    pub description: Vec<u8>,
    pub wheel: Blob,
}

/// What a shared cache holds beside a wheel. This is a stored format.
#[derive(Serialize, Deserialize)]
struct WheelDescription {
    format: u32,
    key: CacheKey,
    file: String,
    /// For a package in a local folder, which of the wheel's files are copies of its sources.
    #[serde(skip_serializing_if = "Option::is_none")]
    layout: Option<WheelLayout>,
}

/// A wheel as the compiler left it.
pub struct CompiledWheel {
    pub key: CacheKey,
    pub wheel: Wheel,
    pub layout: Option<WheelLayout>,
}

fn tag_of(compilation: &Compilation, key: CacheKey) -> String {
    format!(
        "{:.MAX_NAME_IN_TAG$}-{key}",
        compilation.extension.spec.name.as_ref()
    )
}

fn unusable_entry(cache: &dyn SharedCache, tag: &str, problem: &str) -> Error {
    let message = format!("{}:{tag} {problem}", cache.name());
    let fix = "delete that tag, so that the next `publish` replaces it";
    Error::external(Cause::HashMismatch, message, fix)
}

/// Looks up a wheel, and checks that it is the one that was asked for. It is not downloaded.
///
/// The key of a local folder leaves some files out, so its wheel must also suit `sources`.
async fn find(
    cache: &dyn SharedCache,
    compilation: &Compilation,
    key: CacheKey,
    sources: Option<&SourceSnapshot>,
) -> Result<Option<CompiledWheel>> {
    let tag = tag_of(compilation, key);
    let Some(entry) = cache.look_up(&tag).await? else {
        return Ok(None);
    };
    let unusable = |problem: &str| unusable_entry(cache, &tag, problem);
    let description: WheelDescription = serde_json::from_slice(&entry.description)
        .map_err(|_| unusable("does not describe a wheel"))?;
    if (description.format, description.key) != (FORMAT, key) {
        return Err(unusable(
            "was stored under another key or in another format",
        ));
    }
    let name = &compilation.extension.spec.name;
    let wheel = extensions::built_wheel(name, &description.file, entry.wheel)
        .filter(|wheel| compilation.platform.rank(wheel.file.as_str()).is_some())
        .ok_or_else(|| {
            unusable(&format!(
                "is not a wheel of {name} for {}",
                compilation.platform
            ))
        })?;
    let layout = description.layout.filter(|_| sources.is_some());
    let found = CompiledWheel { key, wheel, layout };
    let is_usable = sources.is_none_or(|it| local::can_reuse(&compilation.extension, &found, it));
    Ok(is_usable.then_some(found))
}

/// Downloads a wheel that [`find`] returned, and records it in the local cache.
async fn download(
    context: &Context,
    cache: &dyn SharedCache,
    compilation: &Compilation,
    found: &CompiledWheel,
) -> Result<()> {
    let CompiledWheel { key, wheel, layout } = found;
    let file = wheel.file.to_string();
    cache.download(wheel.blob, &file).await?;
    let path = context.store.path(&wheel.blob.sha256);
    if let Err(error) = run_blocking(move || PackageMetadata::read(&path, &file, None)).await {
        let problem = format!("is not a wheel: {error}");
        return Err(unusable_entry(cache, &tag_of(compilation, *key), &problem));
    }
    match layout {
        Some(layout) => local::record_wheel(&context.store, *key, wheel, layout)?,
        None => context.store.put_record(*key, wheel)?,
    }
    let status = format!("{} from the shared cache {}", wheel.file, cache.name());
    context.terminal.status("Reusing", status);
    Ok(())
}

/// Downloads the wheel with this key if the shared cache has it. Otherwise it says why the package
/// has to be compiled. `sources` are the files of a package in a local folder.
pub(super) async fn take(
    context: &Context,
    cache: Option<&dyn SharedCache>,
    compilation: &Compilation,
    key: CacheKey,
    sources: Option<&SourceSnapshot>,
) -> Option<CompiledWheel> {
    let cache = cache?;
    let terminal = &context.terminal;
    let name = &compilation.extension.spec.name;
    let place = format!("the shared cache {}", cache.name());
    if context.http.is_offline() {
        terminal.status(
            "Skipping",
            format!("{place} for {name}, because of --offline"),
        );
        return None;
    }
    let taken = match find(cache, compilation, key, sources).await {
        Ok(Some(found)) => download(context, cache, compilation, &found)
            .await
            .map(|()| found),
        Ok(None) => {
            terminal.status(
                "Missing",
                format!("{name} in {place}; `publish` puts it there"),
            );
            return None;
        }
        Err(error) => Err(error),
    };
    let consequence = format!("{name} is compiled, not taken from the shared cache");
    taken
        .map_err(|error| warn(context, &consequence, error))
        .ok()
}

fn warn(context: &Context, consequence: &str, error: Error) {
    let Finding {
        cause,
        message,
        fix,
        ..
    } = *error.finding;
    let warning = Finding::warning(cause, format!("{consequence}: {message}"));
    context.terminal.emit(warning.with_fix(fix));
}

/// Returns the compilations whose wheels are shared.
fn shared_compilations(plan: &BuildPlan) -> impl Iterator<Item = &Compilation> {
    let compilations = plan.images().flat_map(|image| &image.compilations);
    compilations.filter(|compilation| compilation.extension.spec.is_shared())
}

/// Returns the wheel that the local cache has, if any, with the one that the shared cache has.
async fn own_and_shared(
    context: &Context,
    cache: &dyn SharedCache,
    compilation: &Compilation,
) -> Result<Option<(CompiledWheel, Option<CompiledWheel>)>> {
    let Compilation { extension, key, .. } = compilation;
    let (own, sources) = match &extension.files {
        Some(files) => {
            let sources = local::read_sources(extension, files).await?;
            (
                local::cached_wheel(context, compilation, &sources),
                Some(sources),
            )
        }
        None => {
            let wheel = extensions::cached_wheel(context, extension, *key);
            (
                wheel.map(|wheel| CompiledWheel {
                    key: *key,
                    wheel,
                    layout: None,
                }),
                None,
            )
        }
    };
    let Some(own) = own else { return Ok(None) };
    let shared = find(cache, compilation, own.key, sources.as_ref()).await?;
    Ok(Some((own, shared)))
}

/// Replaces the wheels that this machine compiled with those that the shared cache has for the same
/// keys. Two compilations rarely give the same bytes, and every machine must publish one digest.
pub async fn prefer_shared_wheels(context: &Context, cache: &dyn SharedCache, plan: &BuildPlan) {
    for compilation in shared_compilations(plan) {
        let replace = async {
            match own_and_shared(context, cache, compilation).await? {
                Some((own, Some(shared))) if own.wheel.blob != shared.wheel.blob => {
                    download(context, cache, compilation, &shared).await
                }
                _ => Ok(()),
            }
        };
        if let Err(error) = replace.await {
            let name = &compilation.extension.spec.name;
            warn(
                context,
                &format!("this machine's own wheel of {name} is used"),
                error,
            );
        }
    }
}

/// Puts the wheels of a plan that has just been built into the shared cache.
pub async fn share_wheels(context: &Context, cache: &dyn SharedCache, plan: &BuildPlan) {
    for compilation in shared_compilations(plan) {
        if let Err(error) = share(context, cache, compilation).await {
            let name = &compilation.extension.spec.name;
            warn(
                context,
                &format!("{name} was not put into the shared cache"),
                error,
            );
        }
    }
}

async fn share(
    context: &Context,
    cache: &dyn SharedCache,
    compilation: &Compilation,
) -> Result<()> {
    let wheels = own_and_shared(context, cache, compilation).await?;
    let (CompiledWheel { key, wheel, layout }, shared) = wheels.ok_or_else(|| {
        Error::refused(
            Cause::ImageDiffers,
            "its sources changed during the build",
            "publish again",
        )
    })?;
    let tag = tag_of(compilation, key);
    let place = cache.name();
    match shared {
        Some(shared) if shared.wheel.blob == wheel.blob => Ok(()),
        // The first wheel for a key stays, because images that have been published contain it.
        Some(_) => Err(Error::refused(
            Cause::ImageDiffers,
            "another wheel is there already, which gives an image with another digest",
            format!("publish again to use that wheel; to replace it, delete {place}:{tag} first"),
        )),
        None => {
            let file = wheel.file.to_string();
            let description = WheelDescription {
                format: FORMAT,
                key,
                file: file.clone(),
                layout,
            };
            let entry = SharedEntry {
                description: serde_json::to_vec(&description)
                    .expect("text, lists and maps are always JSON"),
                wheel: wheel.blob,
            };
            cache.upload(&tag, &entry, &file).await?;
            context
                .terminal
                .status("Shared", format!("{file} in {place}"));
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_description_of_format_1_is_read_and_written_unchanged() {
        let stored = include_str!("../../tests/fixtures/formats/shared-wheel-1.json");
        let description: WheelDescription = serde_json::from_str(stored).unwrap();
        assert_eq!(description.format, FORMAT);
        assert_eq!(serde_json::to_string(&description).unwrap(), stored.trim());
    }
}

//! Compiles an extension into a wheel, once for each set of the things that decide what comes out.

use std::io::{self, BufRead, BufReader, Read};

use super::fetch::locate;
use super::inputs;
use super::job::Job;
use super::secrets::Secrets;
use crate::formats::tar_entries::EPOCH;
use crate::formats::wheel::Platform;
use crate::host::Context;
use crate::host::docker::{BuildContainer, Image, Network, Setting};
use crate::host::store::Download;
use crate::model::{CacheKey, Cause, Error, IoContext, Result, SafeName};
use crate::plan::Extension;
use crate::plan::dockerfile::extensions::{BUILT, TOOLS, pip_wheel};
use crate::plan::dockerfile::stored::MOUNT;
use crate::plan::dockerfile::{Content, Input};
use crate::plan::layers::EXTENSIONS_LAYER;
use crate::plan::lock::{LockedExtension, Wheel};
use crate::recipe::ExtensionSource;
use crate::resolve::python::{Uv, git};

pub(super) const SOURCE: &str = "/tmp/source";

/// The wheel, if nothing needs compiling.
pub fn ready(context: &Context, extension: &Extension, key: CacheKey) -> Option<Wheel> {
    let wheel = if extension.wanted.needs_compiling() {
        context.store.get_record(key)
    } else {
        extension.expect_locked().as_source()
    };
    wheel.filter(|wheel| context.store.has(&wheel.blob))
}

/// Puts the extension's source and tools in the store.
pub async fn fetch(context: &Context, extension: &Extension, platform: &Platform) -> Result<()> {
    let (store, locked) = (&context.store, extension.expect_locked());
    let mut indexed = locked.tools.clone();
    match &extension.wanted.source {
        _ if store.has(&locked.blob) => {}
        ExtensionSource::Url(address) => store.fetch(&Download::new(locked.blob, address.clone())).await?,
        ExtensionSource::Index(_) => {
            indexed.extend(locked.as_source().map(|sdist| Wheel { index: extension.index.clone(), ..sdist }))
        }
        ExtensionSource::Git { address, .. } => {
            if git::archive(context, address, locked.commit.as_ref().map(SafeName::as_str)).await?.1 != locked.blob {
                let message =
                    format!("the files of {} at its locked commit are not those that were locked", locked.name);
                let fix = "look for a filter in this machine's git settings, or run `cudabox lock`";
                return Err(Error::external(Cause::HashMismatch, message, fix));
            }
        }
    }
    fetch_indexed(context, &indexed, platform).await
}

pub(super) async fn fetch_indexed(context: &Context, files: &[Wheel], platform: &Platform) -> Result<()> {
    let missing: Vec<_> = files.iter().filter(|file| !context.store.has(&file.blob)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    context.store.fetch_all(locate(&Uv::find(context).await?, platform, &missing).await?).await
}

/// Sends a source and its tools, and gives the commands that put them in [`SOURCE`] and [`TOOLS`].
pub(super) async fn unpack(
    context: &Context,
    shop: &BuildContainer<'_>,
    source: &LockedExtension,
) -> Result<Vec<String>> {
    let LockedExtension { file, blob, tools, .. } = source;
    let stored = |path, blob| Input { path, content: Content::Stored(blob) };
    let mut files = vec![stored(file.to_string(), *blob)];
    files.extend(tools.iter().map(|tool| stored(format!("tools/{}", tool.file), tool.blob)));
    let store = context.store.clone();
    shop.send(MOUNT, move |tar| inputs::write(tar, &store, &files)).await?;

    let mut commands = vec![if file.as_str().ends_with(".zip") {
        format!("python -m zipfile -e {MOUNT}/{file} /tmp/zip && mv /tmp/zip/* {SOURCE}")
    } else {
        format!("mkdir {SOURCE} && tar -xf {MOUNT}/{file} --no-same-owner --strip-components=1 -C {SOURCE}")
    }];
    if !tools.is_empty() {
        commands.push(format!("pip install --quiet --no-index --no-deps --target {TOOLS} {MOUNT}/tools/*"));
    }
    Ok(commands)
}

/// In a container of `image` with no network and no GPU.
pub async fn compile(
    context: &Context,
    extension: &Extension,
    image: &Image,
    key: CacheKey,
    shell_on_failure: bool,
) -> Result<Wheel> {
    let name = &extension.wanted.name;
    let title = format!("Compiling {name}");
    context.terminal.status("Compiling", name);
    let spinner = context.terminal.spinner(&title);
    let shop = context.engine().await?.workshop(&image.id, Some(MOUNT), Network::None).await?;
    let mut commands = unpack(context, &shop, extension.expect_locked()).await?;
    let folder = extension.wanted.subdirectory().unwrap_or_default();
    commands.push(format!("{} --no-index {SOURCE}/{folder}", pip_wheel(extension, true)));
    let env = vec![format!("SOURCE_DATE_EPOCH={EPOCH}"), "PIP_ROOT_USER_ACTION=ignore".into()];
    let script = &commands.join(" && ").replace('\n', " ");
    let setting = Setting { env, folder: Some("/tmp".into()), is_strict: true };
    let job = Job { title: &title, script, setting, secrets: &Secrets::default(), spinner: &spinner, shell_on_failure };
    job.run(context, &shop).await.map_err(|mut error| {
        if error.is(Cause::StepFailed) {
            error.finding.fix += &format!(
                "; it has no network, so name a Python package that it lacks as in `{{name: {name}, build-requires: […]}}`"
            );
        }
        error.at(extension.wanted.place.clone())
    })?;

    let store = context.store.clone();
    let keep = move |output: &mut dyn Read| {
        let (mut output, mut file, mut writer) = (BufReader::new(output), String::new(), store.writer()?);
        output
            .read_line(&mut file)
            .and_then(|_| io::copy(&mut output, &mut writer))
            .or_cannot("write to", store.root())?;
        Ok((file, writer))
    };
    let (file, writer) =
        shop.pipe(Vec::new(), &format!(r#"cd {BUILT}/{name} && set -- *.whl && echo "$1" && cat "$1""#), keep).await?;
    let mut parts = file.split('-');
    let is_named = parts.next().is_some_and(|own| own.parse().as_ref() == Ok(name));
    let (Some(version), Ok(word)) =
        (parts.next().and_then(|it| it.parse().ok()).filter(|_| is_named), file.trim().parse())
    else {
        let error =
            Error::refused(Cause::StepFailed, format!("the source of {name} gave {}", file.trim()), "use that name");
        return Err(error.at(extension.wanted.place.clone()));
    };
    let (name, layer, blob) = (name.clone(), EXTENSIONS_LAYER.into(), writer.finish()?);
    let wheel = Wheel { name, version, layer, torch_index: None, index: None, file: word, blob };
    context.store.put_record(key, &wheel).map(|()| wheel)
}

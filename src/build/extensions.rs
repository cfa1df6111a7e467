//! Compiles extensions into wheels, and caches each wheel under a hash of its inputs.
//!
//! An extension is a Python package with CUDA code, such as a PyTorch extension. Its "tools" are
//! its build requirements, such as setuptools. The lock is the file that records the version and
//! hash of every package in the image. A `blob` is the hash and size of a file.

use std::io::{self, BufRead, BufReader, Read};

use pep508_rs::PackageName;

use super::fetch::locate_wheels;
use super::script_run::ScriptRun;
use super::secrets::Secrets;
use super::{inputs, log_lookup};
use crate::formats::tar_entries::EPOCH;
use crate::formats::wheel::{Platform, Toolchain};
use crate::host::Context;
use crate::host::docker::{BuildContainer, DockerImage, ExecOptions, NetworkAccess};
use crate::host::store::Download;
use crate::model::shell::shell;
use crate::model::{Blob, CacheKey, Cause, Error, IoContext, Result, SafeName};
use crate::plan::PlannedExtension;
use crate::plan::dockerfile::cached::MOUNT_DIR;
use crate::plan::dockerfile::extensions::{BUILD_TOOLS_DIR, BUILT_WHEELS_DIR, pip_wheel};
use crate::plan::dockerfile::{ContextContent, ContextInput};
use crate::plan::layers::EXTENSIONS_LAYER;
use crate::plan::lock::{LockedExtension, Wheel};
use crate::recipe::ExtensionSource;
use crate::resolve::python::{Uv, git};

/// The folder in the container into which a source archive is extracted.
pub(super) const SOURCE_DIR: &str = "/tmp/source";

/// Returns the extension's wheel if it is cached, whether it was compiled or downloaded.
pub fn cached_wheel(
    context: &Context,
    extension: &PlannedExtension,
    key: CacheKey,
) -> Option<Wheel> {
    let wheel = if extension.spec.needs_compiling() {
        context.store.get_record(key)
    } else {
        // The extension's source is itself a prebuilt wheel.
        extension.expect_locked().as_source()
    };
    let wheel = wheel.filter(|wheel| context.store.has(&wheel.blob));
    log_lookup(
        format_args!("the wheel of {}", extension.spec.name),
        key,
        wheel.is_some(),
    );
    wheel
}

/// Downloads an extension's source and build requirements into the cache.
pub async fn fetch_extension(
    context: &Context,
    extension: &PlannedExtension,
    platform: &Platform,
) -> Result<()> {
    let store = &context.store;
    let locked = extension.expect_locked();
    let mut files_from_index = locked.tools.clone();
    match &extension.spec.source {
        // The source is already cached.
        _ if store.has(&locked.blob) => {}
        ExtensionSource::Folder(_) => {}
        ExtensionSource::Url(url) => {
            store
                .fetch(&Download::new(locked.blob, url.clone()))
                .await?
        }
        ExtensionSource::Index(_) => {
            // `as_source` describes the sdist as a `Wheel`, so that it is fetched like the tools.
            files_from_index.extend(locked.as_source().map(|sdist| Wheel {
                index: extension.index.clone(),
                ..sdist
            }))
        }
        ExtensionSource::Git { address, .. } => {
            let commit = locked.commit.as_ref().map(SafeName::as_str);
            let archive_hash = git::archive(context, address, commit).await?.1;
            if archive_hash != locked.blob {
                let message = format!(
                    "the files of {} at its locked commit are not those that were locked",
                    locked.name
                );
                let fix = "look for a filter in this machine's git settings, or run `cudabox lock`";
                return Err(Error::external(Cause::HashMismatch, message, fix));
            }
        }
    }
    fetch_from_index(context, &files_from_index, platform).await
}

/// Downloads `files` from the Python package index, skipping any that are cached.
pub(super) async fn fetch_from_index(
    context: &Context,
    files: &[Wheel],
    platform: &Platform,
) -> Result<()> {
    let missing: Vec<_> = files
        .iter()
        .filter(|file| !context.store.has(&file.blob))
        .collect();
    if missing.is_empty() {
        return Ok(());
    }
    context
        .store
        .fetch_all(locate_wheels(&Uv::find(context).await?, platform, &missing).await?)
        .await
}

/// Sends a source archive and its build requirements to the container. Returns the commands that
/// unpack them into [`SOURCE_DIR`] and [`BUILD_TOOLS_DIR`].
pub(super) async fn send_source(
    context: &Context,
    container: &BuildContainer<'_>,
    source: &LockedExtension,
) -> Result<Vec<String>> {
    let LockedExtension {
        file, blob, tools, ..
    } = source;
    let cached_input = |path, blob| ContextInput {
        path,
        content: ContextContent::Cached(blob),
    };
    let mut files = vec![cached_input(file.to_string(), *blob)];
    files.extend(
        tools
            .iter()
            .map(|tool| cached_input(format!("tools/{}", tool.file), tool.blob)),
    );
    let store = context.store.clone();
    container
        .upload_tar(MOUNT_DIR, move |tar| inputs::write(tar, &store, &files))
        .await?;

    let archive = format!("{MOUNT_DIR}/{file}");
    let mut commands = if file.as_str().ends_with(".zip") {
        shell!(
            "extensions.sh",
            extract_zip,
            archive = archive,
            source = SOURCE_DIR
        )
        .commands()
    } else {
        shell!(
            "extensions.sh",
            extract_tar,
            archive = archive,
            source = SOURCE_DIR
        )
        .commands()
    };
    if !tools.is_empty() {
        commands.push(
            shell!(
                "extensions.sh",
                install_tools,
                tools = BUILD_TOOLS_DIR,
                mount = MOUNT_DIR
            )
            .text(),
        );
    }
    Ok(commands)
}

/// Compiles an extension in a container of `image` with no network and no GPU.
pub async fn compile(
    context: &Context,
    extension: &PlannedExtension,
    image: &DockerImage,
    shell_on_failure: bool,
) -> Result<Wheel> {
    let name = &extension.spec.name;
    let verb = if extension.spec.toolchain() > Toolchain::Python {
        "Compiling"
    } else {
        "Packaging"
    };
    let title = format!("{verb} {name}");
    context.terminal.status(verb, name);
    let spinner = context.terminal.spinner(&title);

    let container = context
        .engine()
        .await?
        .start_build_container(&image.id, Some(MOUNT_DIR), NetworkAccess::None)
        .await?;
    let mut commands = send_source(context, &container, extension.expect_locked()).await?;
    let subdirectory = extension.spec.subdirectory().unwrap_or_default();
    // The `true` says that the tools are already installed, which turns off pip's build isolation.
    commands.push(format!(
        "{} --no-index {SOURCE_DIR}/{subdirectory}",
        pip_wheel(extension, true)
    ));

    let env = vec![
        format!("SOURCE_DATE_EPOCH={EPOCH}"),
        "PIP_ROOT_USER_ACTION=ignore".into(),
    ];
    let script = &commands.join(" && ").replace('\n', " ");
    let exec_options = ExecOptions {
        env,
        folder: Some("/tmp".into()),
        is_strict: true,
        skips_syncs: false,
    };
    let pip_run = ScriptRun {
        title: &title,
        script,
        exec_options,
        secrets: &Secrets::default(),
        spinner: &spinner,
        shell_on_failure,
    };
    pip_run
        .run(context, &container)
        .await
        .map_err(|mut error| {
            if error.has_cause(Cause::StepFailed) {
                error.finding.fix += &format!(
                    "; compiling has no network, so list any missing Python package as in \
                 `{{name: {name}, build-requires: […]}}`"
                );
            }
            error.with_span(extension.spec.span.clone())
        })?;

    save_wheel(context, &container, extension).await
}

/// Copies the compiled wheel into the cache. Fails if the wheel's project name differs from the
/// extension's name.
async fn save_wheel(
    context: &Context,
    container: &BuildContainer<'_>,
    extension: &PlannedExtension,
) -> Result<Wheel> {
    let name = &extension.spec.name;
    let store = context.store.clone();
    // The command prints the wheel's file name on one line, and then the wheel's bytes.
    let read = move |output: &mut dyn Read| {
        let mut output = BufReader::new(output);
        let mut file_name = String::new();
        let mut writer = store.writer()?;
        output
            .read_line(&mut file_name)
            .and_then(|_| io::copy(&mut output, &mut writer))
            .io_context("write to", store.root())?;
        Ok((file_name, writer))
    };
    let command = shell!(
        "extensions.sh",
        print_wheel,
        folder = format!("{BUILT_WHEELS_DIR}/{name}")
    )
    .text();
    let (file_name, writer) = container.pipe(Vec::new(), &command, read).await?;

    let file_name = file_name.trim();
    let wheel = built_wheel(name, file_name, writer.blob()).ok_or_else(|| {
        let message = format!("building {name} produced {file_name}, which has another name");
        let fix = "use that wheel's project name in the recipe";
        Error::refused(Cause::StepFailed, message, fix).with_span(extension.spec.span.clone())
    })?;
    writer.finish()?;
    Ok(wheel)
}

/// Describes a compiled wheel. Returns `None` if `file_name` is not that of a wheel of `name`.
pub(super) fn built_wheel(name: &PackageName, file_name: &str, blob: Blob) -> Option<Wheel> {
    // A wheel's file name starts with `PROJECT-VERSION-`.
    let mut fields = file_name.strip_suffix(".whl")?.split('-');
    if fields.next()?.parse().as_ref() != Ok(name) {
        return None;
    }
    Some(Wheel {
        name: name.clone(),
        version: fields.next()?.parse().ok()?,
        layer: EXTENSIONS_LAYER.into(),
        torch_index: None,
        index: None,
        file: file_name.parse().ok()?,
        blob,
    })
}

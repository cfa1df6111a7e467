//! Makes the wheel of a Python package in a local folder, and runs its build backend as rarely as
//! possible.
//!
//! Most files of a wheel are plain copies of source files. The backend's wheel is therefore cached
//! under a key that leaves their contents out, and they are replaced with the current files on this
//! machine, without a container. An editable wheel has none of those copies, and makes Python
//! import them from the mounted folder.

mod layout;
mod snapshot;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::shared_cache::{self, CompiledWheel, SharedCache};
use super::{extensions, log_lookup};
use crate::formats::wheel::{FolderMetadata, Toolchain, WheelContents};
use crate::host::Context;
use crate::host::docker::DockerImage;
use crate::host::store::{Store, run_blocking};
use crate::model::{Blob, CacheKey, Cause, IoContext, LogError, Result, SafeName};
use crate::plan::lock::{LockedExtension, Wheel};
use crate::plan::{Compilation, LocalFiles, PlannedExtension, is_native_file};
pub use layout::WheelLayout;
pub use snapshot::SourceSnapshot;

/// A wheel as the backend built it, with the origin of its files. It is stored in the cache.
#[derive(Serialize, Deserialize)]
struct BackendWheel {
    wheel: Wheel,
    layout: WheelLayout,
}

/// Reads the current state of a package's files.
pub async fn read_sources(
    extension: &PlannedExtension,
    files: &LocalFiles,
) -> Result<SourceSnapshot> {
    let is_compiled = extension.spec.toolchain() > Toolchain::Python;
    let files = files.clone();
    run_blocking(move || SourceSnapshot::read(&files, is_compiled, None)).await
}

fn key_of(compilation: &Compilation, sources: &SourceSnapshot) -> CacheKey {
    CacheKey::new("wheel of a folder", (compilation.key, sources.key))
}

/// Returns whether a wheel with the right key gives the right files once its copies are replaced.
pub fn can_reuse(
    extension: &PlannedExtension,
    built: &CompiledWheel,
    sources: &SourceSnapshot,
) -> bool {
    built.layout.as_ref().is_some_and(|layout| {
        // A mount shows new files without the backend's help.
        layout.fits(sources) && (extension.mount.is_some() || layout.explains_new_files(sources))
    })
}

/// Returns the backend's wheel for these sources, if the local cache has one.
pub fn cached_wheel(
    context: &Context,
    compilation: &Compilation,
    sources: &SourceSnapshot,
) -> Option<CompiledWheel> {
    let extension = &compilation.extension;
    let key = key_of(compilation, sources);
    let cached = context.store.get_record(key);
    let cached = cached
        .map(|BackendWheel { wheel, layout }| CompiledWheel {
            key,
            wheel,
            layout: Some(layout),
        })
        .filter(|built| {
            context.store.has(&built.wheel.blob) && can_reuse(extension, built, sources)
        });
    log_lookup(
        format_args!("the wheel of {}", extension.spec.name),
        key,
        cached.is_some(),
    );
    cached
}

/// Records a wheel that another machine's backend built.
pub fn record_wheel(
    store: &Store,
    key: CacheKey,
    wheel: &Wheel,
    layout: &WheelLayout,
) -> Result<()> {
    let (wheel, layout) = (wheel.clone(), layout.clone());
    store.put_record(key, &BackendWheel { wheel, layout })
}

/// Returns the package's wheel. `compiler_image` is called only if the backend has to run.
pub async fn obtain_wheel(
    context: &Context,
    compilation: &Compilation,
    files: &LocalFiles,
    shared_cache: Option<&dyn SharedCache>,
    compiler_image: impl AsyncFnOnce() -> Result<DockerImage>,
    shell_on_failure: bool,
) -> Result<Wheel> {
    let store = &context.store;
    let extension = &compilation.extension;
    let is_compiled = extension.spec.toolchain() > Toolchain::Python;
    let _guard = store.lock_key(compilation.key).await?;
    let snapshot = read_sources(extension, files).await?;
    let key = key_of(compilation, &snapshot);

    let mut found = cached_wheel(context, compilation, &snapshot);
    if found.is_none() && extension.spec.is_shared() {
        found = shared_cache::take(context, shared_cache, compilation, key, Some(&snapshot)).await;
    }
    let built = match found {
        Some(CompiledWheel {
            wheel,
            layout: Some(layout),
            ..
        }) => BackendWheel { wheel, layout },
        _ => {
            let tools = &extension.expect_locked().tools;
            extensions::fetch_from_index(context, tools, &compilation.platform).await?;
            let image = compiler_image().await?;
            let (built, sent) =
                run_backend(context, extension, files, &image, shell_on_failure).await?;
            store.put_record(key_of(compilation, &sent), &built)?;
            built
        }
    };

    let (store, files, mount) = (store.clone(), files.clone(), extension.mount.clone());
    run_blocking(move || {
        let mut contents = read_wheel(&store, &built.wheel)?;
        // The requirements are not in the key of a compiled package, so they may have changed.
        if is_compiled {
            let metadata = FolderMetadata::read(&files.root).io_context("read", &files.root)?;
            if let Some(lines) = &metadata.package.requires {
                contents.set_requirements(lines);
            }
        }
        if mount.is_some() {
            let is_native = !is_compiled && contents.files.keys().any(|path| path.ends_with(".so"));
            record_unmounted_files(&store, &files.root, &built.layout, &snapshot, is_native)?;
        }
        match &mount {
            Some(mount) => built
                .layout
                .make_editable(&mut contents, &built.wheel.name, mount),
            None => built.layout.refresh(&mut contents, &files, &snapshot)?,
        }
        store_wheel(&store, contents, built.wheel)
    })
    .await
}

/// Source files that went into an editable wheel, each with its hash at that time. Their names do
/// not show that the wheel depends on them, and an edit needs a new wheel.
pub type UnmountedFiles = BTreeMap<PathBuf, Blob>;

fn unmounted_files_key(folder: &Path) -> Result<CacheKey> {
    let folder = folder.canonicalize().io_context("read", folder)?;
    Ok(CacheKey::new("unmounted files", folder.to_string_lossy()))
}

/// Returns the [`UnmountedFiles`] of the latest editable wheel of the package in `folder`.
pub fn unmounted_files(store: &Store, folder: &Path) -> Result<UnmountedFiles> {
    Ok(store
        .get_record(unmounted_files_key(folder)?)
        .unwrap_or_default())
}

/// `with_native` is for a package that has compiled something although its build files do not say so.
fn record_unmounted_files(
    store: &Store,
    folder: &Path,
    layout: &WheelLayout,
    snapshot: &SourceSnapshot,
    with_native: bool,
) -> Result<()> {
    let native = snapshot.files.keys();
    let native = native.filter(|path| with_native && is_native_file(path.as_ref()));
    let root = folder.canonicalize().io_context("read", folder)?;
    let files: UnmountedFiles = (layout
        .other_sources()
        .chain(&snapshot.included)
        .chain(native))
    .filter_map(|path| Some((root.join(path), snapshot.files.get(path)?.0)))
    .collect();
    store.put_record(unmounted_files_key(folder)?, &files)
}

/// Builds the wheel in a container, and returns it with the state of the files that were sent.
async fn run_backend(
    context: &Context,
    extension: &PlannedExtension,
    files: &LocalFiles,
    image: &DockerImage,
    shell_on_failure: bool,
) -> Result<(BackendWheel, SourceSnapshot)> {
    let is_compiled = extension.spec.toolchain() > Toolchain::Python;
    let (store, files) = (context.store.clone(), files.clone());
    let (sent, blob) = run_blocking(move || -> Result<_> {
        let mut writer = store.writer()?;
        let snapshot = SourceSnapshot::read(&files, is_compiled, Some(&mut writer))?;
        Ok((snapshot, writer.finish()?))
    })
    .await?;
    let archived = PlannedExtension {
        locked: Some(LockedExtension {
            file: SafeName::sanitize("source.tar"),
            blob,
            ..extension.expect_locked().clone()
        }),
        ..extension.clone()
    };
    let wheel = extensions::compile(context, &archived, image, shell_on_failure).await;
    std::fs::remove_file(context.store.path(&blob.sha256)).log_error("remove a folder's archive");
    let wheel = wheel.map_err(|mut error| {
        if error.has_cause(Cause::StepFailed) {
            error.finding.fix += "; files that git or .dockerignore ignores are left out, and \
                                  `python.install-project: false` skips the project itself";
        }
        error
    })?;
    let mut contents = read_wheel(&context.store, &wheel)?;
    let layout = WheelLayout::of(&contents, &sent);
    // The copies are made again at every build. Old ones must not reach a shared cache, because
    // they may hold a password that has been removed since.
    layout.remove_copies(&mut contents);
    let wheel = store_wheel(&context.store, contents, wheel)?;
    Ok((BackendWheel { wheel, layout }, sent))
}

/// Returns `wheel` with new contents.
fn store_wheel(store: &Store, contents: WheelContents, wheel: Wheel) -> Result<Wheel> {
    let mut writer = store.writer()?;
    let written = contents
        .into_bytes()
        .and_then(|bytes| writer.write_all(&bytes));
    written.io_context("write to", store.root())?;
    Ok(Wheel {
        blob: writer.finish()?,
        ..wheel
    })
}

fn read_wheel(store: &Store, wheel: &Wheel) -> Result<WheelContents> {
    let file = store.open(&wheel.blob, wheel.file.as_str())?;
    let contents: io::Result<_> = WheelContents::read(file);
    contents.io_context("read", wheel.file.as_str().as_ref())
}

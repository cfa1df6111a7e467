//! Gathers all that a build reads, and writes it as a bundle. The same inputs give the same bytes.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read};
use std::path::{Path, PathBuf};

use super::tree::Tree;
use super::{BaseImage, FORMAT, HEAD, Head, MANIFEST, MAX_MANIFEST_BYTES, Manifest, Packed, own_files};
use crate::host::Context;
use crate::host::docker::Image;
use crate::host::store::{Store, blocking};
use crate::model::{Blob, Cause, Error, Finding, Hashing, IoContext, Result, Severity, Sha256};
use crate::plan::lock::Lock;
use crate::plan::{self, LocalFiles, Step};
use crate::publish::export::{refuse_credentials_in, staging_for};
use crate::recipe::Recipe;
use crate::workflow::probe_compiler;
use crate::{build, resolve};

/// The files that are not in the store.
#[derive(Default)]
struct Sources {
    paths: HashMap<Sha256, PathBuf>,
    /// A file that a step generates exists only for as long as its `LocalFiles` does.
    copies: Vec<LocalFiles>,
}

pub async fn write(
    context: &Context,
    recipe: &Recipe,
    lock: &Lock,
    for_verify: bool,
    out: &Path,
    secrets: &build::SecretSources,
) -> Result<()> {
    context.store.mending(async || attempt(context, recipe, lock, for_verify, out, secrets).await).await
}

async fn attempt(
    context: &Context,
    recipe: &Recipe,
    lock: &Lock,
    for_verify: bool,
    out: &Path,
    secrets: &build::SecretSources,
) -> Result<()> {
    let base = match &lock.base {
        Some(base) => Some(resolve::obtain_base(context, base, recipe.arch).await?.1),
        None => None,
    };
    let (mut sources, mut locks, mut compilers) = (Sources::default(), vec![lock.clone()], Vec::new());
    let subject = pack(context, (recipe, lock), base.as_ref(), out, secrets, &mut sources).await?;
    for cuda in lock.stack.cuda.iter().filter(|_| for_verify && !recipe.cuda.profile.has_nvcc()) {
        let (recipe, lock) =
            probe_compiler::compiler_recipe(context, recipe.os, recipe.arch, cuda).await.map_err(|mut error| {
                error.finding.fix += "; `--no-verify` leaves out this nvcc, which only `verify` needs";
                error
            })?;
        compilers.push(pack(context, (&recipe, &lock), None, out, secrets, &mut sources).await?);
        locks.push(lock);
    }
    let mut stage_copies = Vec::new();
    for (name, stage) in lock.stage_recipes(recipe) {
        let lock = lock.stage(&name)?;
        stage_copies.extend(pack(context, (&stage, lock), base.as_ref(), out, secrets, &mut sources).await?.copies);
    }
    let saved = async |image: &Image| {
        refuse_credentials_in(image)?;
        let build::Contents { config, layers } = build::contents(context, image).await?;
        Ok::<_, Error>(BaseImage { config: String::from_utf8_lossy(&config).into_owned(), layers })
    };
    let (mut seen, mut images) = (Vec::from_iter(&lock.base), Vec::new());
    for image in lock.with_stages().flat_map(|lock| lock.base.iter().chain(&lock.images)) {
        if !seen.contains(&image) {
            seen.push(image);
            images.push(saved(&resolve::obtain_base(context, image, recipe.arch).await?.1).await?);
        }
    }
    let base = match &base {
        Some(image) => Some(saved(image).await?),
        None => None,
    };
    let manifest = Manifest { name: recipe.name.reference().clone(), subject, base, compilers, stage_copies, images };

    let (staging, _spinner) = (staging_for(out)?, context.terminal.spinner("writing the bundle"));
    let (store, unfinished) = (context.store.clone(), staging.path().join("bundle"));
    let written = blocking(move || archive(&manifest, &locks, &sources, &store, &unfinished).map(|()| unfinished));
    std::fs::rename(written.await?, out).or_cannot("write", out)
}

/// Fetches the locked files that the store lacks. No `copy` takes the earlier bundle at `out`.
async fn pack(
    context: &Context,
    (recipe, lock): (&Recipe, &Lock),
    base: Option<&Image>,
    out: &Path,
    secrets: &build::SecretSources,
    sources: &mut Sources,
) -> Result<Packed> {
    let crate::check::Verdict { stack, findings } = lock.verdict(recipe);
    context.terminal.emit_or_fail(&findings, Severity::Warning)?;
    let plan = plan::plan(recipe, &stack, Some(lock), Some(out))?;
    plan.notes().for_each(|note| context.terminal.emit(note));
    build::refuse_copying(secrets, [&plan])?;
    let mut packed = Packed { recipe: recipe.to_yaml(), lock: lock.to_text(), files: Vec::new(), copies: Vec::new() };
    for step in &plan.steps {
        if let Step::Copy { from, .. } = step {
            packed.copies.push(Tree::of(from, &mut sources.paths)?);
            sources.copies.push(from.clone());
        }
    }
    for path in own_files(&mut recipe.clone()) {
        let blob = resolve::hash_local(path).await?;
        sources.paths.insert(blob.sha256, path.clone());
        packed.files.push(blob);
    }
    if recipe.runs_commands() {
        let message = "the bundle does not hold what `run` steps download";
        context.terminal.emit(Finding::note(Cause::NotLocked, message).fix("try them with `cudabox build --offline`"));
    }
    context.store.fetch_all(build::downloads(context, &plan, base).await?).await?;
    for extension in &plan.extensions {
        build::fetch_extension(context, extension, &recipe.platform(&plan.python)).await?;
    }
    Ok(packed)
}

fn archive(manifest: &Manifest, locks: &[Lock], sources: &Sources, store: &Store, to: &Path) -> Result<()> {
    let text = serde_json::to_vec_pretty(manifest).expect("text, numbers and lists are always JSON");
    if text.len() as u64 > MAX_MANIFEST_BYTES {
        return Err(Error::input("the recipe copies too many files for a bundle", "list some in .dockerignore"));
    }
    let head = serde_json::json!(Head { format: FORMAT, manifest: Blob::of(&text) }).to_string();
    let mut tar = tar::Builder::new(BufWriter::with_capacity(1 << 18, File::create(to).or_cannot("write", to)?));
    let mut append = |name: &str, size, bytes: &mut dyn Read| {
        let mut header = tar::Header::new_gnu();
        header.set_size(size);
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        tar.append_data(&mut header, name, bytes).or_cannot("write", to)
    };
    append(HEAD, head.len() as u64, &mut head.as_bytes())?;
    append(MANIFEST, text.len() as u64, &mut text.as_slice())?;
    for (entry, (blob, name)) in manifest.blobs(locks) {
        let own = sources.paths.get(&blob.sha256);
        let path = own.cloned().unwrap_or_else(|| store.path(&blob.sha256));
        let mut file = Hashing::new(File::open(&path).or_cannot("read", &path)?.take(blob.size));
        append(&entry, blob.size, &mut BufReader::with_capacity(1 << 18, &mut file))?;
        if file.hasher.blob() != blob {
            let changed = |path: &PathBuf| {
                Error::refused(Cause::LockStale, format!("{} changed during the export", path.display()), "try again")
            };
            return Err(own.map_or_else(|| store.damaged(&blob, &name), changed));
        }
    }
    let finished = tar.into_inner().and_then(|file| file.into_inner().map_err(io::Error::from));
    finished.and_then(|file| file.sync_all()).or_cannot("write", to)
}

//! Creates a recipe from a Dockerfile, a project file, an image or a bug report.
//!
//! A recipe is the YAML file that describes an image, and its lock pins the version of every
//! package. A capture is the text report of a system's CUDA setup that cudabox's capture script
//! prints. An image that cudabox built contains its own recipe and lock, called the embedded
//! recipe. A stack is the set of OS, CUDA, cuDNN, Python and framework versions that a recipe
//! resolves to.

mod stored;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::json;

use super::capture;
use super::file_or_image::parse_image_argument;
use super::flag_recipe::recipe_from_flags;
use super::pull::pull_if_missing;
use super::recipe_file::RecipeFile;
use crate::check::{self, Stack};
use crate::doctor;
use crate::doctor::capture::Capture;
use crate::doctor::observe::ReportText;
use crate::files;
use crate::host::machine::Machine;
use crate::host::{Context, Terminal};
use crate::import::container_files::{apptainer, cog, devcontainer};
use crate::import::{
    self, EmbeddedRecipe, ExistingSetup, ImportFormat, ImportMode, ImportedRecipe,
    MAX_REQUIREMENTS_BYTES, RecipeRequest, conda, dockerfile, requirements,
};
use crate::model::{
    Cause, Error, Finding, ImageRef, LogError, Result, Severity, SourceText, Target,
};
use crate::plan::Dockerignore;
use crate::plan::lock::Lock;
use crate::recipe::{CondaFileKind, Recipe};

/// The size limit of a `.dockerignore`.
const MAX_IGNORE_BYTES: u64 = 1 << 20;
/// The size limit of a conda file. A lock lists every package for several platforms.
const MAX_CONDA_BYTES: u64 = 16 << 20;

/// What to import, and where to write the recipe.
#[derive(Clone, Copy)]
pub struct ImportJob<'a> {
    /// A file, a project's folder, `-` for stdin, or the name of an image.
    pub source: &'a Path,
    pub out: &'a Path,
    /// Whether to write the nearest recipe that works, and not one with the source's problems.
    pub fixed: bool,
    pub force: bool,
    /// The values of a Dockerfile's `ARG`s.
    pub build_args: &'a [(String, String)],
    /// The Dockerfile's stage to import.
    pub target: Option<&'a str>,
    /// The environment of a pixi project to import.
    pub environment: Option<&'a str>,
    /// The GPUs and the driver that the image must run on.
    pub gpus: &'a [String],
    pub driver: Option<&'a str>,
}

/// What the user needs to know about the recipe that was written.
pub struct ImportSummary {
    /// What was imported, which for a folder is one of its files.
    pub source: PathBuf,
    pub stack: Stack,
    /// Whether the recipe should be built with `--as-is`, which ignores compatibility errors.
    pub needs_as_is: bool,
}

impl ImportJob<'_> {
    /// Writes the recipe and the files that belong beside it.
    pub async fn run(&self, terminal: &Terminal) -> Result<ImportSummary> {
        files::refuse_to_overwrite(self.out, self.force)?;
        if !self.source.is_dir() {
            return self.import_source(Vec::new(), terminal).await;
        }
        let (source, notes) = self.choose_file()?;
        terminal.status("Read", source.display().to_string());
        let job = ImportJob {
            source: &source,
            ..*self
        };
        job.import_source(notes, terminal).await
    }

    /// Imports a file or an image. `notes` are shown with those about it.
    async fn import_source(
        &self,
        notes: Vec<Finding>,
        terminal: &Terminal,
    ) -> Result<ImportSummary> {
        if !dockerfile::has_dockerfile_name(self.source)
            && let Some(reference) = parse_image_argument(self.source)
        {
            self.check_flags(ImportFormat::Report)?;
            if let Some(summary) = self.restore(&reference, terminal).await? {
                return Ok(summary);
            }
        }
        let (input, embedded) = self.read_source(terminal).await?;
        let format = ImportFormat::of(self.source, &input.text)?;
        self.check_flags(format)?;
        let targets = self.targets(format, terminal).await?;

        let own_ignore_file = if format == ImportFormat::Dockerfile {
            self.own_dockerignore(terminal)?
        } else {
            None
        };
        let imported = match format {
            ImportFormat::Report => {
                self.import_report(&input, embedded.as_ref(), &targets, terminal)?
            }
            _ => self.import_file(format, input, &targets)?,
        };

        // The ignore file is written before the recipe, so that the recipe can never copy what the
        // Dockerfile ignores.
        if let Some(patterns) = own_ignore_file {
            let path = dockerignore_of(self.out);
            files::write_atomically(&path, patterns.text.as_bytes())?;
            let what = format!(
                "{}, a copy of {} that `copy` steps follow",
                path.display(),
                patterns.name
            );
            terminal.status("Wrote", what);
        }
        files::write_atomically(self.out, imported.text.as_bytes())?;
        let verdict =
            check::check(&RecipeFile::without_overrides(self.out, false).load_without_lock()?);
        let needs_as_is = !self.fixed && (format == ImportFormat::Report || !verdict.is_possible());

        // The importer reports these problems at the Dockerfile's line, so `check` need not repeat
        // them.
        let mut already_reported_causes =
            vec![Cause::DriverInImage, Cause::GpuHidden, Cause::CudaHomeUnset];
        already_reported_causes
            .retain(|cause| imported.notes.iter().any(|note| note.cause == *cause));
        for note in imported.notes.into_iter().chain(notes) {
            terminal.emit(note);
        }
        if let Some(lock) = embedded.and_then(|embedded| embedded.lock) {
            self.write_lock(&lock, terminal)?;
        }
        let is_possible = verdict.is_possible();
        for finding in verdict.findings {
            // Errors sort before warnings, so this selects both. Each is shown as a warning.
            if finding.severity <= Severity::Warning
                && !already_reported_causes.contains(&finding.cause)
            {
                terminal.emit(Finding {
                    severity: Severity::Warning,
                    ..finding
                });
            }
        }
        if !is_possible && !self.fixed && format != ImportFormat::Report {
            let note = Finding::note(Cause::NothingFits, "`check` refuses this stack as it is");
            let fix = "`import --fixed` writes the nearest one that works";
            terminal.emit(note.with_fix(fix));
        }
        Ok(ImportSummary {
            source: self.source.to_owned(),
            stack: verdict.stack,
            needs_as_is,
        })
    }

    /// Fails if a flag has no meaning for a file of this format.
    pub(super) fn check_flags(&self, format: ImportFormat) -> Result<()> {
        use ImportFormat::{Apptainer, Conda, Devcontainer, Dockerfile};
        let source = self.source.display();
        if !matches!(format, Dockerfile | Apptainer | Devcontainer)
            && (self.target.is_some() || !self.build_args.is_empty())
        {
            let message = format!("{source} is not a Dockerfile");
            return Err(Error::input(message, "leave out --build-arg and --target"));
        }
        if self.environment.is_some()
            && !matches!(format, Conda(CondaFileKind::Pixi | CondaFileKind::PixiLock))
        {
            let message = format!("{source} is not a file of pixi");
            return Err(Error::input(message, "leave out --environment"));
        }
        Ok(())
    }

    /// Returns the targets of the flags. Without them, a project's file gets this machine's GPUs,
    /// and a report keeps its own.
    async fn targets(&self, format: ImportFormat, terminal: &Terminal) -> Result<Vec<Target>> {
        let stated = recipe_from_flags(json!({}), self.gpus, self.driver)?.targets;
        if !stated.is_empty() || format == ImportFormat::Report {
            return Ok(stated);
        }
        let detected = Machine::detect().await.targets;
        if !detected.is_empty() {
            let note = Finding::note(Cause::Guessed, "`targets` has the GPUs of this machine");
            terminal.emit(note.with_fix("name others with --gpu and --driver"));
        }
        Ok(detected)
    }

    fn mode(&self) -> ImportMode {
        if self.fixed {
            ImportMode::Fixed
        } else {
            ImportMode::Faithful
        }
    }

    /// Returns the source's text. For an image, that is its capture, with its embedded recipe.
    async fn read_source(
        &self,
        terminal: &Terminal,
    ) -> Result<(ReportText, Option<EmbeddedRecipe>)> {
        if dockerfile::has_dockerfile_name(self.source) {
            dockerfile::check_size(self.source.metadata().map_or(0, |file| file.len()))?;
        } else if let Some(reference) = parse_image_argument(self.source) {
            let (text, embedded) = inspect_image(&reference, terminal).await?;
            return Ok((
                ReportText {
                    name: reference.to_string(),
                    text,
                    overflowed: false,
                },
                embedded,
            ));
        }
        Ok((ReportText::load(self.source)?, None))
    }

    /// Reads the Dockerfile's own `NAME.dockerignore`, which Docker prefers to `.dockerignore`.
    fn own_dockerignore(&self, terminal: &Terminal) -> Result<Option<Arc<SourceText>>> {
        let from = dockerignore_of(self.source);
        let to = dockerignore_of(self.out);
        if !from.exists() {
            if to.exists() {
                let message = format!(
                    "`copy` steps follow {}, where the Dockerfile follows .dockerignore",
                    to.display()
                );
                let fix = "remove it, unless that is what you want";
                terminal.emit(Finding::warning(Cause::NotCarried, message).with_fix(fix));
            }
            return Ok(None);
        }
        let patterns = files::read_source(&from, MAX_IGNORE_BYTES)?;
        if !files::read_source(&to, MAX_IGNORE_BYTES)
            .is_ok_and(|existing| existing.text == patterns.text)
        {
            files::refuse_to_overwrite(&to, self.force)?;
        }
        Ok(Some(patterns))
    }

    /// Converts a project's file, and writes nothing.
    pub(super) fn import_file(
        &self,
        format: ImportFormat,
        input: ReportText,
        targets: &[Target],
    ) -> Result<ImportedRecipe> {
        let request = &RecipeRequest {
            out: self.out,
            mode: self.mode(),
            targets,
        };
        let file = Some(self.source).filter(|path| path.is_file());
        match format {
            ImportFormat::Project => return requirements::import_project(self.source, request),
            ImportFormat::Requirements | ImportFormat::Report => {
                let source = self.whole_text(input, MAX_REQUIREMENTS_BYTES)?;
                return requirements::import(&source, file, request);
            }
            ImportFormat::Conda(_) => {
                let source = self.whole_text(input, MAX_CONDA_BYTES)?;
                return conda::file::import(&source, file, self.environment, request);
            }
            _ => dockerfile::check_size(input.text.len() as u64)?,
        }
        let has_own_ignore =
            format == ImportFormat::Dockerfile && dockerignore_of(self.source).exists();
        let request = &dockerfile::DockerfileImport {
            text: &input.text.replace('\r', "\n"),
            out: self.out,
            build_args: self.build_args,
            target: self.target,
            ignored: &Dockerignore::of_recipe(if has_own_ignore {
                self.source
            } else {
                self.out
            })?,
            targets,
        };
        match format {
            ImportFormat::Cog => cog::import(request, self.mode()),
            ImportFormat::Apptainer => apptainer::import(request, self.mode()),
            ImportFormat::Devcontainer => devcontainer::import(self.source, request, self.mode()),
            _ => dockerfile::import(request, self.mode()),
        }
    }

    /// Returns all of the source's text. `input` has only the start and the end of a long text.
    fn whole_text(&self, input: ReportText, max_bytes: u64) -> Result<Arc<SourceText>> {
        if self.source.is_file() {
            return files::read_source(self.source, max_bytes);
        }
        if !input.is_complete() {
            let fix = "save them in a file, and import that";
            return Err(Error::input(
                "these requirements are too long for a pipe",
                fix,
            ));
        }
        Ok(Arc::new(SourceText {
            name: input.name,
            text: input.text.replace('\r', "\n"),
        }))
    }

    fn import_report(
        &self,
        input: &ReportText,
        embedded: Option<&EmbeddedRecipe>,
        targets: &[Target],
        terminal: &Terminal,
    ) -> Result<ImportedRecipe> {
        let text = &input.text;
        if !input.is_complete() {
            let message = format!(
                "{} is so long that its middle was only searched for CUDA's messages",
                input.name
            );
            terminal.emit(
                Finding::warning(Cause::NotCarried, message)
                    .with_fix("pass only the part about the setup"),
            );
        }
        let capture = Capture::find(text)?;
        if capture
            .as_ref()
            .is_some_and(|capture| !capture.is_complete())
        {
            let message = "the capture is cut short, so the recipe may lack part of it";
            terminal.emit(
                Finding::warning(Cause::NotCarried, message).with_fix("ask for it as a file"),
            );
        }
        let diagnosis = doctor::diagnose(text)?;
        let setup = ExistingSetup::new(&diagnosis, capture.as_ref(), embedded);
        import::import(&setup, self.mode(), targets)
    }

    /// Writes an image's lock beside the recipe, so that every package which the recipe still
    /// allows keeps its version. An existing lock is replaced only under `--force`.
    fn write_lock(&self, lock: &Lock, terminal: &Terminal) -> Result<()> {
        let path = Lock::path_for(self.out);
        if files::refuse_to_overwrite(&path, self.force)
            .ok_or_log("write the image's lock")
            .is_some()
        {
            files::write_atomically(&path, lock.to_text().as_bytes())?;
            terminal.status("Wrote", path.display().to_string());
        }
        Ok(())
    }
}

/// Returns `NAME.dockerignore` for the file `NAME`.
fn dockerignore_of(file: &Path) -> PathBuf {
    file.with_added_extension("dockerignore")
}

/// Returns an image's capture, and the recipe and lock inside the image if cudabox built it.
pub(super) async fn inspect_image(
    reference: &ImageRef,
    terminal: &Terminal,
) -> Result<(String, Option<EmbeddedRecipe>)> {
    let context = Context::new(terminal, false)?;
    let id = pull_if_missing(&context, reference).await?;
    let engine = context.engine().await?;
    let (capture, texts) = tokio::try_join!(
        capture::of_image(&context, &id),
        engine.read_files(&id, &EmbeddedRecipe::PATHS)
    )?;

    let [recipe_path, lock_path] = EmbeddedRecipe::PATHS;
    let Some(recipe_text) = &texts[0] else {
        return Ok((capture, None));
    };
    let mut lock = None;
    if let Some(lock_text) = &texts[1] {
        files::check_toml_size(lock_path, lock_text)?;
        lock = Some(Lock::from_text(lock_path, lock_text)?);
    }
    Ok((
        capture,
        Some(EmbeddedRecipe {
            recipe: Recipe::from_text(recipe_path, recipe_text)?,
            lock,
        }),
    ))
}

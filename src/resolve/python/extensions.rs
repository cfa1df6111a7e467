//! Fetches the source of each extension, and finds out what it needs at run time.
//!
//! An extension is a Python package that the recipe takes from git, from a URL or from an sdist (a
//! source archive). An implicit sdist is a source archive that the resolver chose because a package
//! has no suitable wheel. A build backend is the tool that builds a package, such as setuptools. A
//! blob is the size and SHA-256 of a file, not its content.

use pep440_rs::Version;
use pep508_rs::{PackageName, Requirement};
use tracing::debug;

use super::git;
use crate::check::Stack;
use crate::formats::wheel::{PackageMetadata, Platform, ProvidedPackage};
use crate::host::store::{Download, run_blocking};
use crate::model::{
    Cause, Error, Finding, RedactedUrl, Result, SafeName, pinned_requirement,
    requirement_with_versions,
};
use crate::plan::layers::WheelRequirements;
use crate::plan::lock::LockedExtension;
use crate::recipe::{Extension, ExtensionSource};
use crate::resolve::Locker;
use crate::resolve::cuda::AttemptError;

/// An extension or implicit sdist whose source has been read. Its build tools are not locked yet.
pub struct FetchedSource {
    pub extension: Extension,
    pub locked: LockedExtension,
    pub metadata: PackageMetadata,
}

impl Locker<'_> {
    /// Fetches each extension, and adds its version and requirements to `self.existing`, so that
    /// the other Python packages are chosen to be compatible.
    pub async fn fetch_extensions(
        &mut self,
        stack: &Stack,
        platform: &Platform,
    ) -> Result<Vec<FetchedSource>, AttemptError> {
        let mut sources = Vec::new();
        let mut with_wheels = Vec::new();
        for extension in &self.recipe.extensions {
            match &extension.wheels {
                Some(address) => with_wheels.push((extension, address)),
                None => {
                    let source = self.fetch_extension(extension, platform).await?;
                    self.add_to_existing(&source);
                    sources.push(source);
                }
            }
        }
        // These come last, because the others may limit the torch that they have to fit.
        for source in self.fetch_prebuilt(&with_wheels, stack, platform).await? {
            self.add_to_existing(&source);
            sources.push(source);
        }
        Ok(sources)
    }

    /// Fetches an extension's source, and finds out what it needs at run time.
    pub(super) async fn fetch_extension(
        &self,
        extension: &Extension,
        platform: &Platform,
    ) -> Result<FetchedSource> {
        let mut locked = self
            .fetch_source(extension, platform)
            .await
            .map_err(|error| error.with_span(extension.span.clone()))?;
        let mut metadata = match extension.folder() {
            // The recipe already lists a folder's dependencies and build tools.
            Some(_) => PackageMetadata {
                requires: Some(Vec::new()),
                ..PackageMetadata::default()
            },
            None => self.read_metadata(extension, &locked).await?,
        };
        locked.version = locked.version.or(metadata.version.clone());
        if metadata.requires.is_none() {
            self.ask_backend_or_warn(extension, &locked, &mut metadata, platform)
                .await?;
        }
        Ok(FetchedSource {
            extension: extension.clone(),
            locked,
            metadata,
        })
    }

    fn add_to_existing(&mut self, source: &FetchedSource) {
        let FetchedSource {
            extension,
            locked,
            metadata,
        } = source;
        let name = &extension.name;
        // A source that states no version gets version 0. An override makes other packages accept
        // that version.
        let version = locked.version.clone().unwrap_or_else(|| Version::new([0]));
        let requirement = Requirement {
            extras: extension.extras.clone(),
            ..pinned_requirement(name, &version)
        };
        if locked.version.is_none() {
            self.existing.inputs.overrides.push(requirement.clone());
        }
        self.existing.requirements.push(requirement);
        let requires = metadata.requires.clone().unwrap_or_default();
        // `true` pins the package, so that the resolver allows no other version.
        self.existing.add(
            ProvidedPackage {
                name: name.clone(),
                version,
                requires,
            },
            true,
        );
    }

    /// Reads the metadata of a source that is already in the cache.
    pub(super) async fn read_metadata(
        &self,
        extension: &Extension,
        locked: &LockedExtension,
    ) -> Result<PackageMetadata> {
        let path = self.context.store.path(&locked.blob.sha256);
        let file = locked.file.to_string();
        let subdirectory = extension.subdirectory().map(String::from);
        run_blocking(move || PackageMetadata::read(&path, &file, subdirectory.as_deref()))
            .await
            .map_err(|error| {
                let message = format!("{} is not a Python package: {error}", locked.file);
                Error::input(message, "check its address, or choose another version")
                    .with_span(extension.span.clone())
            })
    }

    /// Gets the requirements from the source's build backend, or warns that they are unknown.
    ///
    /// A backend that needs the image's own packages cannot run before those are chosen. That rules
    /// out builds without isolation, and git sources, whose `setup.py` usually needs them.
    async fn ask_backend_or_warn(
        &self,
        extension: &Extension,
        locked: &LockedExtension,
        metadata: &mut PackageMetadata,
        platform: &Platform,
    ) -> Result<()> {
        let mut backend_output = Vec::new();
        if extension.uses_build_isolation && locked.commit.is_none() {
            match self
                .ask_backend(extension, locked, metadata, platform)
                .await
            {
                Err(error) if error.has_cause(Cause::StepFailed) => {
                    backend_output = error.finding.output
                }
                result => return result,
            }
        }
        let message = format!(
            "only its `setup.py` knows what {} needs, and cudabox runs none on this machine",
            extension.name
        );
        let warning =
            Finding::warning(Cause::NotLocked, message).with_fix("name those packages under `pip`");
        self.context.terminal.emit(Finding {
            output: backend_output,
            ..warning.with_span(extension.span.clone())
        });
        Ok(())
    }

    pub(super) fn previous_extension(&self, name: &PackageName) -> Option<&LockedExtension> {
        self.previous?
            .extensions
            .iter()
            .find(|locked| locked.name == *name)
    }

    /// Returns an extension's previous lock entry if the recipe still specifies the same source.
    fn previous_with_same_source(&self, extension: &Extension) -> Option<&LockedExtension> {
        // Each line in the lock is the extension's source, optionally followed by build options.
        let prefix = format!("{extension} ");
        // `asked` has the recipe's values from the time of locking.
        let lines = self.previous?.asked.get("extensions")?;
        let is_unchanged = lines
            .iter()
            .any(|line| format!("{line} ").starts_with(&prefix));
        if is_unchanged {
            self.previous_extension(&extension.name)
        } else {
            None
        }
    }

    /// Puts an extension's source into the cache, and returns its entry in the lock.
    async fn fetch_source(
        &self,
        extension: &Extension,
        platform: &Platform,
    ) -> Result<LockedExtension> {
        let name = &extension.name;
        match &extension.source {
            ExtensionSource::Folder(_) => Ok(LockedExtension::for_folder(name)),
            ExtensionSource::Git {
                address, reference, ..
            } => {
                self.fetch_git_source(extension, address, reference.as_deref())
                    .await
            }
            ExtensionSource::Url(address) => {
                self.fetch_url_source(extension, address, platform).await
            }
            ExtensionSource::Index(versions) => {
                let same_package_lines = self
                    .recipe
                    .pip
                    .iter()
                    .chain(&self.recipe.constraints)
                    .filter(|line| line.name == *name);
                let requested = WheelRequirements {
                    requirements: vec![requirement_with_versions(name, versions.clone())],
                    constraints: same_package_lines
                        .map(|line| Requirement {
                            extras: Vec::new(),
                            ..line.clone()
                        })
                        .collect(),
                    indexes: self.recipe.indexes.clone(),
                    ..WheelRequirements::default()
                };
                let sdist = self.find_sdist(extension, requested, platform).await?;
                self.fetch_sdist(&sdist).await
            }
        }
    }

    async fn fetch_git_source(
        &self,
        extension: &Extension,
        address: &RedactedUrl,
        reference: Option<&str>,
    ) -> Result<LockedExtension> {
        let previous_entry = self.previous_with_same_source(extension);
        let previous_archive = previous_entry
            .and_then(|locked| Some((locked.commit.as_ref()?.to_string(), locked.blob)));
        let (commit, blob) = match previous_archive {
            Some((commit, blob)) if self.context.store.is_intact(&blob).await => {
                debug!("the cache has commit {commit} of {address}");
                (commit, blob)
            }
            Some((commit, _)) => git::archive(self.context, address, Some(&commit)).await?,
            None => git::archive(self.context, address, reference).await?,
        };
        let name = &extension.name;
        let archive = LockedExtension::new(name, SafeName::sanitize(&format!("{name}.tar")), blob);
        Ok(LockedExtension {
            commit: Some(SafeName::sanitize(&commit)),
            ..archive
        })
    }

    async fn fetch_url_source(
        &self,
        extension: &Extension,
        address: &RedactedUrl,
        platform: &Platform,
    ) -> Result<LockedExtension> {
        let file_name = address.file_name();
        // `rank` is `None` for a wheel that cannot be installed on the platform.
        if platform.rank(&file_name).is_none() {
            let message = format!("{file_name} is not for {platform}");
            return Err(Error::refused(
                Cause::PythonUnsupported,
                message,
                "use the URL of a wheel for that platform",
            ));
        }
        let blob = match self.previous_with_same_source(extension) {
            Some(previous) => {
                self.context
                    .store
                    .fetch(&Download::new(previous.blob, address.clone()))
                    .await?;
                previous.blob
            }
            None => self.download_and_hash(address).await?,
        };
        Ok(LockedExtension::new(
            &extension.name,
            SafeName::sanitize(&file_name),
            blob,
        ))
    }
}

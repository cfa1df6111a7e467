//! Locks the prebuilt wheel of each extension that has a `wheels` address.
//!
//! Which wheel fits depends on torch, and torch is chosen together with what the wheel requires.
//! So the other packages are resolved once without these extensions, and the torch of that trial is
//! then held.

mod github;
mod links;

use pep440_rs::{Version, VersionSpecifiers};
use pep508_rs::{PackageName, Requirement};

use super::Distribution;
use super::extensions::FetchedSource;
use crate::check::{self, ImageTorch, NoFit, PrebuiltWheel, Stack, WheelTarget, fitting_wheels};
use crate::formats::wheel::{Platform, ProvidedPackage};
use crate::host::store::Download;
use crate::model::facts::{Framework, release_of};
use crate::model::version::CudaVersion;
use crate::model::{
    Blob, Cause, Error, Finding, RedactedUrl, Result, SafeName, Severity, pinned_requirement,
    requirement_with_versions, versions_of,
};
use crate::plan::lock::{LockedExtension, Wheel, extension_lines};
use crate::recipe::{
    Extension, ExtensionSource, MarkerContext, PipResolution, parse_package_requirement,
};
use crate::resolve::Locker;
use crate::resolve::cuda::AttemptError;
use links::ListedFile;

/// The most wheels of one package to download, if their metadata keeps ruling them out.
const MAX_DOWNLOADS: usize = 3;

impl Locker<'_> {
    /// Fetches a wheel that fits for each of `extensions`, or else its source.
    pub(super) async fn fetch_prebuilt(
        &mut self,
        extensions: &[(&Extension, &RedactedUrl)],
        stack: &Stack,
        platform: &Platform,
    ) -> Result<Vec<FetchedSource>, AttemptError> {
        if extensions.is_empty() {
            return Ok(Vec::new());
        }
        let torch = PackageName::new("torch".into()).expect("the name is a valid literal");
        if self.needs_unnamed_torch(extensions).await? {
            let any_torch = requirement_with_versions(&torch, VersionSpecifiers::empty());
            self.existing.requirements.push(any_torch);
        }
        let wheels = self.resolve_without(extensions, stack, platform).await?;
        let target = WheelTarget {
            platform: platform.clone(),
            toolkit: Some(stack.toolkit().version.clone()),
            torch: self.image_torch(&wheels),
        };

        let mut sources = Vec::new();
        for (extension, address) in extensions {
            let source = self
                .fetch_wheel_or_source(extension, address, stack, &target)
                .await;
            sources.push(source.map_err(|error| error.with_span(extension.span.clone()))?);
        }
        if let Some(wheel) = wheels.iter().find(|wheel| wheel.name == torch)
            && !wheel.version.any_prerelease()
            && sources.iter().any(|source| source.locked.url.is_some())
        {
            let pin = pinned_requirement(&torch, &release_of(&wheel.version));
            self.existing.pinned.push(pin);
        }
        Ok(sources)
    }

    /// Returns whether the wheels are built for torch, although the recipe does not name it.
    async fn needs_unnamed_torch(&self, extensions: &[(&Extension, &RedactedUrl)]) -> Result<bool> {
        let recipe = self.recipe;
        if recipe.frameworks.contains_key(&Framework::Torch)
            || recipe.resolution == PipResolution::None
        {
            return Ok(false);
        }
        for (extension, address) in extensions {
            let wheels = match self.previous_prebuilt(extension, address) {
                Some((wheel, _)) => vec![wheel],
                None => self.list_wheels(extension, address).await?.0,
            };
            if wheels.iter().any(PrebuiltWheel::names_torch) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Resolves the virtual environment as if `extensions` were installed and needed nothing.
    async fn resolve_without(
        &mut self,
        extensions: &[(&Extension, &RedactedUrl)],
        stack: &Stack,
        platform: &Platform,
    ) -> Result<Vec<Wheel>, AttemptError> {
        let overrides = self.existing.inputs.overrides.clone();
        for (extension, _) in extensions {
            let stub = ProvidedPackage {
                name: extension.name.clone(),
                version: any_version_in(&self.allowed_versions(extension, platform)),
                requires: Vec::new(),
            };
            let pin = pinned_requirement(&stub.name, &stub.version);
            self.existing.inputs.overrides.push(pin);
            // The real package replaces the stub when it is added.
            self.existing.add(stub, true);
        }
        let environment = self.lock_environment(stack, platform).await;
        self.existing.inputs.overrides = overrides;
        Ok(environment?.wheels)
    }

    /// Describes the torch among `wheels`, or else that of the base or the conda environment.
    fn image_torch(&self, wheels: &[Wheel]) -> Option<ImageTorch> {
        let arch = self.recipe.arch;
        if let Some(torch) = wheels.iter().find(|wheel| wheel.name.as_ref() == "torch") {
            // Nothing is known about how the torch of a team's own index was built.
            if torch.index.is_some() {
                return Some(ImageTorch::preinstalled(&torch.version, None, arch));
            }
            let cuda_runtime = wheels
                .iter()
                .find(|wheel| wheel.name.as_ref().starts_with("nvidia-cuda-runtime"))
                .and_then(|wheel| CudaVersion::parse_prefix(&wheel.version.to_string()));
            return Some(ImageTorch::from_index(&torch.version, cuda_runtime, arch));
        }
        let provided = &self.existing.inputs.provided;
        let torch = provided
            .iter()
            .find(|package| package.name.as_ref() == "torch")?;
        let request = self.recipe.frameworks.get(&Framework::Torch);
        let variant = request.and_then(|request| request.variant.as_deref());
        Some(ImageTorch::preinstalled(&torch.version, variant, arch))
    }

    /// Returns the versions that the extension's item, `pip`, the constraints and the overrides allow.
    fn allowed_versions(&self, extension: &Extension, platform: &Platform) -> VersionSpecifiers {
        let recipe = self.recipe;
        let lines = (recipe.pip.iter().chain(&recipe.constraints)).chain(&recipe.overrides);
        let lines = lines.filter(|line| line.name == extension.name && applies(line, platform));
        let mut all = Vec::from_iter(lines.map(versions_of));
        if let ExtensionSource::Index(versions) = &extension.source {
            all.push(versions.clone());
        }
        all.iter()
            .flat_map(|versions| versions.iter().cloned())
            .collect()
    }

    /// Returns the wheel that the previous lock took from the same address.
    fn previous_prebuilt(
        &self,
        extension: &Extension,
        address: &RedactedUrl,
    ) -> Option<(PrebuiltWheel, Blob)> {
        let asked = &self.previous?.asked;
        let ending = format!(" from {address}");
        let is_same_address =
            extension_lines(asked, &extension.name).any(|line| line.ends_with(&ending));
        let locked = self
            .previous_extension(&extension.name)
            .filter(|_| is_same_address)?;
        Some((
            PrebuiltWheel::parse(&locked.url.as_ref()?.parse().ok()?)?,
            locked.blob,
        ))
    }

    /// Returns the extension's wheels at `address`, and all the files that are listed there.
    async fn list_wheels(
        &self,
        extension: &Extension,
        address: &RedactedUrl,
    ) -> Result<(Vec<PrebuiltWheel>, Vec<ListedFile>)> {
        let files = links::list_files(self.context, address, &extension.name).await;
        let files = files.map_err(|error| error.with_span(extension.span.clone()))?;
        let wheels = files
            .iter()
            .filter_map(|file| PrebuiltWheel::parse(&file.url.parse().ok()?))
            .filter(|wheel| wheel.name == extension.name);
        Ok((wheels.collect(), files))
    }

    async fn fetch_wheel_or_source(
        &self,
        extension: &Extension,
        address: &RedactedUrl,
        stack: &Stack,
        target: &WheelTarget,
    ) -> Result<FetchedSource> {
        let NoFit { reason, fix } =
            match self.fetch_fitting_wheel(extension, address, target).await? {
                Ok(source) => return Ok(source),
                Err(no_fit) => no_fit,
            };
        let terminal = &self.context.terminal;
        let name = &extension.name;
        let message = format!("{name} is compiled, because no wheel at {address} fits: {reason}");
        let warning = Finding::warning(Cause::NothingFits, message).with_fix(fix);
        terminal.emit(warning.with_span(extension.span.clone()));
        let findings = check::check_compiling(self.recipe, stack, &[extension]);
        terminal.emit_or_fail(&findings, Severity::Note)?;
        let mut source = self.fetch_extension(extension, &target.platform).await?;
        // As for any package that turns out to lack a wheel, the lock then adds a compiler stage.
        source.locked.needs = Some(extension.toolchain());
        Ok(source)
    }

    /// Keeps the locked wheel if it still fits, and otherwise looks at `address`.
    async fn fetch_fitting_wheel(
        &self,
        extension: &Extension,
        address: &RedactedUrl,
        target: &WheelTarget,
    ) -> Result<Result<FetchedSource, NoFit>> {
        let versions = self.allowed_versions(extension, &target.platform);
        if let Some((wheel, blob)) = self.previous_prebuilt(extension, address)
            && versions.contains(&wheel.version)
            && wheel.fits(target)
            && let Ok(source) = self.fetch_wheel(extension, &wheel, blob, target).await?
        {
            return Ok(Ok(source));
        }

        let (wheels, files) = self.list_wheels(extension, address).await?;
        let previous = self.previous_extension(&extension.name);
        let preferred = previous.and_then(|locked| locked.version.as_ref());
        let fitting = match fitting_wheels(&wheels, &versions, preferred, target) {
            Ok(fitting) => fitting,
            Err(no_fit) => return Ok(Err(no_fit)),
        };
        let mut conflicts = Vec::new();
        for wheel in fitting.into_iter().take(MAX_DOWNLOADS) {
            let url = wheel.address.to_string();
            let listed = files.iter().find(|file| file.url == url);
            let file = Distribution {
                name: wheel.name.clone(),
                version: wheel.version.clone(),
                address: wheel.address.clone(),
                size: listed.and_then(|file| file.size),
                sha256: listed.and_then(|file| file.sha256),
            };
            let blob = self.size_and_hash(&file).await?;
            match self.fetch_wheel(extension, wheel, blob, target).await? {
                Ok(source) => {
                    (self.context.terminal).status("Prebuilt", wheel.address.file_name());
                    return Ok(Ok(source));
                }
                Err(conflict) => conflicts.push(conflict),
            }
        }
        Ok(Err(NoFit {
            reason: conflicts.join("; "),
            fix: "choose another torch; or, if you know that a wheel fits, put its URL under `pip`"
                .into(),
        }))
    }

    /// Downloads a wheel and reads its metadata. The inner error says why that rules the wheel out.
    async fn fetch_wheel(
        &self,
        extension: &Extension,
        wheel: &PrebuiltWheel,
        blob: Blob,
        target: &WheelTarget,
    ) -> Result<Result<FetchedSource, String>> {
        let download = Download::new(blob, wheel.address.clone());
        self.context.store.fetch(&download).await?;
        let file = SafeName::sanitize(&wheel.address.file_name());
        let mut locked = LockedExtension {
            url: Some(wheel.address.to_string()),
            ..LockedExtension::new(&extension.name, file, blob)
        };
        let metadata = self.read_metadata(extension, &locked).await?;
        // flash-attn's metadata lacks the local version of the file's name.
        locked.version = metadata.version.clone().or(Some(wheel.version.clone()));

        let lines = metadata.requires.iter().flatten();
        let conflict = lines
            .filter_map(|line| parse_package_requirement(line, &extension.span).ok())
            .filter(|line| line.name.as_ref() == "torch" && applies(line, &target.platform))
            .find_map(|line| wheel.conflict_with(&line, target));
        Ok(match conflict {
            Some(conflict) => Err(conflict),
            None => Ok(FetchedSource {
                extension: extension.prebuilt_at(wheel.address.clone()),
                locked,
                metadata,
            }),
        })
    }

    /// Fails if the final `environment` has a torch that a chosen wheel does not fit.
    pub(super) fn check_prebuilt_still_fits(
        &self,
        source: &FetchedSource,
        environment: &[Wheel],
        platform: &Platform,
    ) -> Result<()> {
        let url = source.locked.url.as_ref();
        let wheel = url.and_then(|url| PrebuiltWheel::parse(&url.parse().ok()?));
        let (Some(wheel), Some(torch)) = (wheel, self.image_torch(environment)) else {
            return Ok(());
        };
        let message = format!(
            "{} does not fit torch {}, which the Python packages need",
            source.locked.file, torch.version
        );
        let target = WheelTarget {
            platform: platform.clone(),
            toolkit: None,
            torch: Some(torch),
        };
        if wheel.fits(&target) {
            return Ok(());
        }
        let fix = "name torch and its version under `frameworks`";
        Err(Error::refused(Cause::FrameworkConflict, message, fix)
            .with_span(source.extension.span.clone()))
    }
}

/// Returns whether a requirement's marker may hold in the image, when no extra is asked for.
fn applies(line: &Requirement, platform: &Platform) -> bool {
    MarkerContext::new(platform.arch, Some(&platform.python)).may_be_true(&line.marker, &[])
}

/// Returns a version for a stub, which the recipe's constraints must allow.
fn any_version_in(versions: &VersionSpecifiers) -> Version {
    let at_and_above = versions.iter().flat_map(|specifier| {
        let bound = specifier.version();
        let just_above = Version::new(bound.release().iter().chain(&[0, 0, 0, 1]));
        [bound.clone(), just_above]
    });
    let mut allowed = at_and_above.filter(|version| versions.contains(version));
    allowed.next().unwrap_or_else(|| Version::new([0]))
}

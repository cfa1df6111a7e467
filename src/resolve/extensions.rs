//! Locks an extension: its source, what it needs to run, and what it is compiled with.

use std::collections::BTreeSet;

use pep440_rs::Version;
use pep508_rs::{PackageName, Requirement};

use super::Locker;
use super::python::{Given, git};
use super::sdists::declared_tools;
use crate::formats::wheel::{Metadata, Platform, Provided};
use crate::host::store::{Download, blocking};
use crate::model::facts::Framework;
use crate::model::{Cause, Error, Finding, Result, SafeName, exactly, with_versions};
use crate::plan::layers::Wheels;
use crate::plan::lock::{LockedExtension, Wheel};
use crate::recipe::{Extension, ExtensionSource};

const TOOLS_LAYER: &str = "tools";

/// An extension whose source has been read, and whose tools are still to be locked.
pub struct Sourced {
    pub extension: Extension,
    pub locked: LockedExtension,
    pub metadata: Metadata,
}

impl Locker<'_> {
    /// Fetches each source, and makes what it says of itself part of the environment's resolution.
    pub(super) async fn extension_sources(&mut self, platform: &Platform) -> Result<Vec<Sourced>> {
        let mut all = Vec::new();
        for extension in &self.recipe.extensions {
            let name = &extension.name;
            let mut locked =
                self.source(extension, platform).await.map_err(|error| error.at(extension.place.clone()))?;
            let mut metadata = self.metadata(extension, &locked).await?;
            locked.version = locked.version.or(metadata.version.clone());
            if metadata.requires.is_none() {
                self.learn_requirements(extension, &locked, &mut metadata, platform).await?;
            }
            let version = locked.version.clone().unwrap_or_else(|| Version::new([0]));
            let requirement = Requirement { extras: extension.extras.clone(), ..exactly(name, &version) };
            if locked.version.is_none() {
                self.present.given.overrides.push(requirement.clone());
            }
            self.present.requirements.push(requirement);
            let requires = metadata.requires.clone().unwrap_or_default();
            self.present.add(Provided { name: name.clone(), version, requires }, true);
            all.push(Sourced { extension: extension.clone(), locked, metadata });
        }
        Ok(all)
    }

    /// The source is in the store.
    pub(super) async fn metadata(&self, extension: &Extension, locked: &LockedExtension) -> Result<Metadata> {
        let path = self.context.store.path(&locked.blob.sha256);
        let file = locked.file.to_string();
        let subdirectory = extension.subdirectory().map(String::from);
        blocking(move || Metadata::read(&path, &file, subdirectory.as_deref())).await.map_err(|error| {
            let message = format!("{} is no Python package: {error}", locked.file);
            Error::input(message, "check its address, or choose another version").at(extension.place.clone())
        })
    }

    /// Asks the backend of an sdist. One that needs the image's own packages cannot run before those are chosen, and
    /// the `setup.py` of a repository mostly does.
    async fn learn_requirements(
        &self,
        extension: &Extension,
        locked: &LockedExtension,
        metadata: &mut Metadata,
        platform: &Platform,
    ) -> Result<()> {
        let mut output = Vec::new();
        if extension.is_isolated && locked.commit.is_none() {
            match self.ask_backend(extension, locked, metadata, platform).await {
                Err(error) if error.is(Cause::StepFailed) => output = error.finding.output,
                result => return result,
            }
        }
        let message =
            format!("only its `setup.py` knows what {} needs, and cudabox runs none on this machine", extension.name);
        let warning = Finding::warning(Cause::NotLocked, message).fix("name those packages under `pip`");
        self.context.terminal.emit(Finding { output, ..warning.at(extension.place.clone()) });
        Ok(())
    }

    pub(super) fn earlier(&self, name: &PackageName) -> Option<&LockedExtension> {
        self.previous?.extensions.iter().find(|it| it.name == *name)
    }

    async fn source(&self, extension: &Extension, platform: &Platform) -> Result<LockedExtension> {
        let (context, name) = (self.context, &extension.name);
        let line = format!("{extension} ");
        let mut asked = self.previous.and_then(|lock| lock.asked.get("extensions")).into_iter().flatten();
        let same = self.earlier(name).filter(|_| asked.any(|asked| format!("{asked} ").starts_with(&line)));
        match &extension.source {
            ExtensionSource::Git { address, reference, .. } => {
                let kept = same.and_then(|it| Some((it.commit.as_ref()?.to_string(), it.blob)));
                let (commit, blob) = match kept {
                    Some(kept) if context.store.is_sound(&kept.1).await => kept,
                    Some((commit, _)) => git::archive(context, address, Some(&commit)).await?,
                    None => git::archive(context, address, reference.as_deref()).await?,
                };
                let archive = LockedExtension::new(name, SafeName::of(&format!("{name}.tar")), blob);
                Ok(LockedExtension { commit: Some(SafeName::of(&commit)), ..archive })
            }
            ExtensionSource::Url(address) => {
                if platform.rank(&address.file_name()).is_none() {
                    let message = format!("{} is not for {platform}", address.file_name());
                    return Err(Error::refused(Cause::PythonUnsupported, message, "take the wheel that is"));
                }
                let blob = match same.map(|it| Download::new(it.blob, address.clone())) {
                    Some(download) => context.store.fetch(&download).await.map(|()| download.blob)?,
                    None => self.discover(address).await?,
                };
                Ok(LockedExtension::new(name, SafeName::of(&address.file_name()), blob))
            }
            ExtensionSource::Index(versions) => {
                let others = self.recipe.pip.iter().chain(&self.recipe.constraints).filter(|it| it.name == *name);
                let wanted = Wheels {
                    requirements: vec![with_versions(name, versions.clone())],
                    constraints: others.map(|it| Requirement { extras: Vec::new(), ..it.clone() }).collect(),
                    indexes: self.recipe.indexes.clone(),
                    ..Wheels::default()
                };
                self.fetch_sdist(&self.find_sdist(extension, wanted, platform).await?).await
            }
        }
    }

    /// `environment` is the image's wheels, which serve an extension that is not isolated.
    pub(super) async fn extensions(
        &self,
        sourced: Vec<Sourced>,
        environment: &[Wheel],
        platform: &Platform,
    ) -> Result<Vec<LockedExtension>> {
        let is_extension = |name: &_| sourced.iter().any(|it| it.locked.name == *name);
        let of_base = self.present.given.provided.iter().filter(|it| !is_extension(&it.name));
        let of_base = of_base.filter(|it| environment.iter().all(|wheel| wheel.name != it.name));
        let installed = environment.iter().filter(|it| !it.is_source()).map(|it| (&it.name, &it.version));
        let installed = installed.chain(of_base.map(|it| (&it.name, &it.version))).map(|(name, version)| Provided {
            name: name.clone(),
            version: version.clone(),
            requires: Vec::new(),
        });
        let installed: Vec<_> = installed.collect();

        let mut all = Vec::new();
        for mut source in sourced {
            if source.extension.needs_compiling() {
                self.add_tools(&mut source, &installed, platform).await?;
            }
            all.push(source.locked);
        }
        all.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(all)
    }

    async fn add_tools(&self, source: &mut Sourced, installed: &[Provided], platform: &Platform) -> Result<()> {
        let Sourced { extension, locked, metadata } = source;
        let declared = declared_tools(extension, metadata)?;
        let is_framework = |it: &Requirement| Framework::of_project(it.name.as_ref()).is_some();
        if locked.needs.is_some() {
            // No recipe says how to build it, and what it links against has to be the image's.
            let has_torch = installed.iter().any(|it| it.name.as_ref() == "torch");
            extension.is_isolated = !(declared.iter().any(is_framework) || metadata.imports_torch && has_torch);
        }
        let provided = if extension.is_isolated { &[] } else { installed };
        let is_there = |it: &Requirement| provided.iter().any(|own| own.name == it.name);
        let is_linked = |it: &Requirement| is_framework(it) || it.name.as_ref() == "numpy";
        // What it links against is the image's, whatever it pins. A tool is the image's only if that fits.
        let (linked, requirements): (Vec<_>, Vec<_>) =
            declared.into_iter().chain(extension.own_tools()).partition(|it| is_linked(it) && is_there(it));
        if let Some(framework) = requirements.iter().find(|it| is_framework(it)).map(|it| &it.name) {
            let message = format!("{} is compiled against {framework}, which must be the image's own", locked.name);
            let fix = format!("name {framework} under `frameworks`, and give this `build-isolation: false`");
            return Err(Error::refused(Cause::FrameworkConflict, message, fix).at(extension.place.clone()));
        }
        let used: BTreeSet<_> =
            linked.iter().chain(&requirements).filter(|it| is_there(it)).map(|it| it.name.clone()).collect();
        locked.tools = self.tools(&locked.name, requirements, provided.to_vec(), platform).await?;
        locked.against = used.into_iter().filter(|name| locked.tools.iter().all(|tool| tool.name != *name)).collect();
        Ok(())
    }

    /// The wheels that `name` is built with, beyond those that are `provided`.
    pub(super) async fn tools(
        &self,
        name: &PackageName,
        requirements: Vec<Requirement>,
        provided: Vec<Provided>,
        platform: &Platform,
    ) -> Result<Vec<Wheel>> {
        let preferred = provided.iter().map(|it| (it.name.clone(), it.version.clone())).collect();
        let given = Given { preferred, provided, ..Given::default() };
        let wanted = Wheels { requirements, ..Wheels::default() };
        let before: Vec<_> = self.earlier(name).into_iter().flat_map(|it| &it.tools).collect();
        self.resolve(&wanted, given, TOOLS_LAYER, &before, platform).await.map_err(|mut error| {
            if error.is(Cause::PackageConflict) {
                error.finding.message = format!("no set of wheels meets what {name} is built with");
                error.finding.fix = format!("choose a version of {name} that has a wheel for {platform}");
            }
            error
        })
    }
}

//! Locks the wheels with which each extension and implicit sdist is built.
//!
//! An extension is a Python package that the recipe takes from git, from a URL or from an sdist (a
//! source archive). An implicit sdist is a source archive that the resolver chose because a package
//! has no suitable wheel. An isolated build sees only its build tools. A build without isolation
//! also sees the image's packages. A framework is a package such as torch.

use std::collections::BTreeSet;

use pep508_rs::{PackageName, Requirement};

use super::UvInputs;
use super::extensions::FetchedSource;
use crate::formats::wheel::{PackageMetadata, Platform, ProvidedPackage};
use crate::model::facts::Framework;
use crate::model::{Cause, Error, Result};
use crate::plan::layers::WheelRequirements;
use crate::plan::lock::{LockedExtension, Wheel};
use crate::recipe::{Extension, parse_package_requirement};
use crate::resolve::Locker;

/// The layer name that the lock records for the wheels of build tools.
const TOOLS_LAYER: &str = "tools";

impl Locker<'_> {
    /// Completes the lock entry of each source with its build tools.
    ///
    /// `environment` is the image's wheels, which a build without isolation can use.
    pub async fn lock_extensions(
        &self,
        sources: Vec<FetchedSource>,
        environment: &[Wheel],
        platform: &Platform,
    ) -> Result<Vec<LockedExtension>> {
        let installed = self.installed_before_building(&sources, environment);
        let mut extensions = Vec::new();
        for mut source in sources {
            self.check_prebuilt_still_fits(&source, environment, platform)?;
            if source.extension.needs_compiling() {
                self.add_build_tools(&mut source, &installed, platform)
                    .await?;
            }
            extensions.push(source.locked);
        }
        extensions.sort_by(|left, right| left.name.cmp(&right.name));
        Ok(extensions)
    }

    /// Lists the packages that the image has before `sources` are built: the environment's wheels,
    /// and the base image's packages that no wheel or source replaces.
    fn installed_before_building(
        &self,
        sources: &[FetchedSource],
        environment: &[Wheel],
    ) -> Vec<ProvidedPackage> {
        let wheels = environment
            .iter()
            .filter(|wheel| !wheel.is_source())
            .map(|wheel| (&wheel.name, &wheel.version));
        let from_base = self.existing.inputs.provided.iter().filter(|package| {
            sources
                .iter()
                .all(|source| source.locked.name != package.name)
                && environment.iter().all(|wheel| wheel.name != package.name)
        });
        wheels
            .chain(from_base.map(|package| (&package.name, &package.version)))
            .map(|(name, version)| ProvidedPackage {
                name: name.clone(),
                version: version.clone(),
                requires: Vec::new(),
            })
            .collect()
    }

    async fn add_build_tools(
        &self,
        source: &mut FetchedSource,
        installed: &[ProvidedPackage],
        platform: &Platform,
    ) -> Result<()> {
        let FetchedSource {
            extension,
            locked,
            metadata,
        } = source;
        let declared_tools = declared_build_tools(extension, metadata)?;
        // `needs`, the toolchain that builds the source, is set for an sdist that lacks a wheel.
        let is_implicit = locked.needs.is_some() && extension.wheels.is_none();
        if is_implicit {
            // The recipe does not say how to build this sdist. If it links against a framework, it
            // must be built without isolation, so that it uses the image's copy of that framework.
            let has_torch = installed
                .iter()
                .any(|package| package.name.as_ref() == "torch");
            let links_framework =
                declared_tools.iter().any(is_framework) || (metadata.imports_torch && has_torch);
            extension.uses_build_isolation = !links_framework;
        }

        // A library that the package links against comes from the image, whatever version the
        // package pins. Any other tool comes from the image only if its version fits.
        let provided = if extension.uses_build_isolation {
            &[]
        } else {
            installed
        };
        let is_provided =
            |line: &Requirement| provided.iter().any(|package| package.name == line.name);
        let is_linked_library =
            |line: &Requirement| is_framework(line) || line.name.as_ref() == "numpy";
        let (libraries, tools): (Vec<_>, Vec<_>) = declared_tools
            .into_iter()
            .chain(extension.extra_build_requirements())
            .partition(|line| is_linked_library(line) && is_provided(line));
        if let Some(Requirement {
            name: framework, ..
        }) = tools.iter().find(|line| is_framework(line))
        {
            let message = format!(
                "{} is compiled against {framework}, which must be the image's own",
                locked.name
            );
            let fix = format!(
                "name {framework} under `frameworks`, and give this `build-isolation: false`"
            );
            return Err(Error::refused(Cause::FrameworkConflict, message, fix)
                .with_span(extension.span.clone()));
        }

        let requirements_in_image: BTreeSet<_> = libraries
            .iter()
            .chain(&tools)
            .filter(|line| is_provided(line))
            .map(|line| line.name.clone())
            .collect();
        locked.tools = self
            .resolve_build_tools(&locked.name, tools, provided.to_vec(), platform)
            .await?;
        // `against` lists the build requirements that the image's own packages meet, such as torch.
        locked.against = requirements_in_image
            .into_iter()
            .filter(|name| locked.tools.iter().all(|tool| tool.name != *name))
            .collect();
        Ok(())
    }

    /// Locks the wheels that are needed to build `name`, except those that are `provided`.
    pub(super) async fn resolve_build_tools(
        &self,
        name: &PackageName,
        requirements: Vec<Requirement>,
        provided: Vec<ProvidedPackage>,
        platform: &Platform,
    ) -> Result<Vec<Wheel>> {
        let preferred = provided
            .iter()
            .map(|package| (package.name.clone(), package.version.clone()))
            .collect();
        let inputs = UvInputs {
            preferred,
            provided,
            ..UvInputs::default()
        };
        let requested = WheelRequirements {
            requirements,
            ..WheelRequirements::default()
        };
        let previous = self.previous.and_then(|lock| lock.source_package(name));
        let previous: Vec<_> = previous.iter().flat_map(|locked| &locked.tools).collect();
        self.resolve_wheels(&requested, inputs, TOOLS_LAYER, &previous, platform)
            .await
            .map_err(|mut error| {
                if error.has_cause(Cause::PackageConflict) {
                    error.finding.message =
                        format!("no set of wheels meets the build requirements of {name}");
                    error.finding.fix =
                        format!("choose a version of {name} that has a wheel for {platform}");
                }
                error
            })
    }
}

/// Parses the build requirements in a source's metadata.
pub fn declared_build_tools(
    extension: &Extension,
    metadata: &PackageMetadata,
) -> Result<Vec<Requirement>> {
    let parse = |line: &String| {
        parse_package_requirement(line, &extension.span).map_err(|mut error| {
            error
                .finding
                .message
                .insert_str(0, &format!("among the build tools of {}, ", extension.name));
            error
        })
    };
    metadata.build_requires.iter().map(parse).collect()
}

fn is_framework(requirement: &Requirement) -> bool {
    Framework::of_project(requirement.name.as_ref()).is_some()
}

//! Locks the virtual environment. The result is what pip would choose, corrected where a package
//! needs more than it declares.
//!
//! uv is the Python package manager that resolves the requirements. An sdist is a Python source
//! archive. The stack is the chosen versions of CUDA, cuDNN, Python and the frameworks.

use pep440_rs::VersionSpecifiers;
use pep508_rs::Requirement;
use tracing::debug;

use super::PackageRelease;
use super::extensions::FetchedSource;
use super::release::find_release;
use super::sdists::SdistResolver;
use super::undeclared::{self, UndeclaredConflict};
use crate::check::{Stack, is_pin};
use crate::formats::wheel::Platform;
use crate::model::facts::{TORCH_FAMILY, is_one_library_for_two_cudas};
use crate::model::{
    Cause, Error, Finding, Result, pattern, requirement_with_versions, versions_of,
};
use crate::plan::layers::{self, VENV_LAYER, WheelRequirements};
use crate::plan::lock::{DependencyNames, Wheel};
use crate::recipe::{PipResolution, Recipe};
use crate::resolve::Locker;
use crate::resolve::cuda::AttemptError;

/// The packages that were resolved for the virtual environment.
#[derive(Default)]
pub struct LockedEnvironment {
    pub wheels: Vec<Wheel>,
    /// The implicit sdists: packages that have no wheel and that the recipe did not ask to compile.
    pub sdists: Vec<FetchedSource>,
    pub depends: DependencyNames,
}

/// The requirements that were given to uv, and the releases that it chose.
pub struct UvResolution {
    requested: WheelRequirements,
    releases: Vec<PackageRelease>,
}

impl UvResolution {
    pub fn release(&self, name: &str) -> Option<&PackageRelease> {
        find_release(&self.releases, name)
    }
}

impl Locker<'_> {
    pub async fn lock_environment(
        &self,
        stack: &Stack,
        platform: &Platform,
    ) -> Result<LockedEnvironment, AttemptError> {
        let Some(requested) = self.environment_request(self.recipe, stack) else {
            return Ok(LockedEnvironment::default());
        };
        let previous_wheels = self.previous_wheels(VENV_LAYER);
        let previous_sdists = self.previous.iter().flat_map(|lock| lock.implicit_sdists());
        // `existing` has the packages that come from the base image or from the recipe's sources.
        let mut inputs = self.existing.inputs.clone();
        inputs.overrides.extend(requested.overrides.iter().cloned());
        inputs.prefer(
            previous_wheels
                .iter()
                .map(|wheel| (wheel.name.clone(), wheel.version.clone())),
        );
        inputs.prefer(
            previous_sdists.filter_map(|sdist| Some((sdist.name.clone(), sdist.version.clone()?))),
        );

        let mut resolver = SdistResolver::new(self, platform, inputs);
        let UvResolution {
            requested,
            mut releases,
        } = match self.recipe.resolution {
            PipResolution::None => resolve(&mut resolver, requested).await?,
            _ => (self.resolve_dependencies(&mut resolver, requested, stack)).await?,
        };

        let mut depends = DependencyNames::new();
        if !requested.without_dependencies {
            let (inputs, sdists) = resolver.uv_inputs();
            let uv = self.uv().await?;
            depends = (uv.dependencies(&requested, platform, inputs, sdists, &releases)).await?;
        }

        releases.retain(|release| !self.existing.inputs.provides(release));
        let sdists = resolver.take_sdists(&requested, &mut releases);
        let wheels = self
            .lock_releases(
                &requested,
                &releases,
                VENV_LAYER,
                &previous_wheels,
                platform,
            )
            .await?;
        self.check_shared_files(&wheels)?;
        Ok(LockedEnvironment {
            wheels,
            sdists,
            depends,
        })
    }

    /// Resolves `requested` with all that it needs, whether or not that is declared.
    async fn resolve_dependencies(
        &self,
        resolver: &mut SdistResolver<'_, '_>,
        mut requested: WheelRequirements,
        stack: &Stack,
    ) -> Result<UvResolution, AttemptError> {
        let first_attempt = match self.recipe.resolution {
            PipResolution::Loose => self.resolve_keeping_pins(resolver, &mut requested).await,
            _ => resolve(resolver, requested.clone()).await,
        };
        self.check_torch_range(resolver, requested, &first_attempt, stack)
            .await?;
        let resolution = self
            .choose_transitive_torch(resolver, first_attempt?, stack)
            .await?;
        Ok(self
            .fix_undeclared_conflicts(resolver, resolution, stack)
            .await?)
    }

    /// Resolves `requested`, and turns each pin that is part of a conflict into an override. The
    /// other pins stay as they are, because an override drops the extras that packages ask for.
    async fn resolve_keeping_pins(
        &self,
        resolver: &mut SdistResolver<'_, '_>,
        requested: &mut WheelRequirements,
    ) -> Result<UvResolution> {
        let mut conflicts = Vec::new();
        let resolution = loop {
            let error = match resolve(resolver, requested.clone()).await {
                Err(error) if error.has_cause(Cause::PackageConflict) => error,
                result => break result?,
            };
            let explanation = error.finding.output.join("\n");
            let named = Vec::from_iter(pattern!(r"([a-z0-9][a-z0-9-]*)").values(&explanation));
            let mut has_new_override = false;
            for line in &requested.requirements {
                if versions_of(line).iter().any(is_pin) && named.contains(&line.name.as_ref()) {
                    has_new_override |= resolver.add_override(line);
                    (requested.constraints).retain(|constraint| constraint.name != line.name);
                }
            }
            if !has_new_override {
                return Err(error);
            }
            conflicts.push(error.finding.output);
        };
        for output in conflicts {
            let message = "pinned versions conflict, and `python.resolve: loose` keeps them";
            self.context.terminal.emit(Finding {
                output,
                ..Finding::warning(Cause::PackageConflict, message)
            });
        }
        Ok(resolution)
    }

    /// Fails if `wheels`, which are sorted by name, have one NVIDIA library for two CUDA major
    /// versions, and the recipe does not say whose files to keep.
    ///
    /// The `-cu12` and `-cu13` wheels of a library have the same files but different names, so pip
    /// sees no conflict.
    fn check_shared_files(&self, wheels: &[Wheel]) -> Result<()> {
        let terminal = &self.context.terminal;
        let last = &self.recipe.install_last;
        for name in last {
            if !(wheels.iter()).any(|wheel| wheel.name == *name && !wheel.is_source()) {
                let message = format!("{name} is not installed from a wheel, so it cannot be last");
                let warning = Finding::warning(Cause::PackageNotFound, message)
                    .with_fix("add it to `pip`, or remove it from `python.install-last`");
                terminal.emit(warning.with_span(self.recipe.span_of("python.install-last")));
            }
        }
        for [first, second] in wheels.array_windows() {
            let (first, second) = (&first.name, &second.name);
            if !is_one_library_for_two_cudas(first.as_ref(), second.as_ref())
                || last.contains(first)
                || last.contains(second)
            {
                continue;
            }
            let message = format!("{first} and {second} would overwrite each other's files");
            let fix = "keep the Python packages to one CUDA major, and name each framework under \
                       `frameworks`; or name the one to keep in `python.install-last`";
            // `--as-is` turns compatibility errors into warnings.
            if !self.recipe.as_is {
                return Err(Error::refused(Cause::FrameworkConflict, message, fix)
                    .with_span(self.recipe.span_of("pip")));
            }
            terminal.emit(Finding::warning(Cause::FrameworkConflict, message).with_fix(fix));
        }
        Ok(())
    }

    /// Returns what to ask of uv for the virtual environment, or `None` if the recipe has none.
    pub(super) fn environment_request(
        &self,
        recipe: &Recipe,
        stack: &Stack,
    ) -> Option<WheelRequirements> {
        let mut requested = layers::layer_specs(recipe, stack)
            .into_iter()
            .find(|spec| spec.name == VENV_LAYER)?
            .wheels?;
        // uv picks the newest release of each requirement in order, so the recipe's `pip` packages
        // go first. With torch or numpy first, uv would choose a vllm that is years old.
        requested
            .requirements
            .sort_by_key(|line| !recipe.pip.iter().any(|pip| pip.name == line.name));
        requested
            .requirements
            .extend(self.existing.requirements.iter().cloned());
        requested
            .constraints
            .extend(self.existing.pinned.iter().cloned());
        Some(requested)
    }

    /// Resolves again with further constraints until every fixable conflict is gone.
    async fn fix_undeclared_conflicts(
        &self,
        resolver: &mut SdistResolver<'_, '_>,
        mut resolution: UvResolution,
        stack: &Stack,
    ) -> Result<UvResolution> {
        let mut attempted_conflicts = Vec::new();
        loop {
            let mut conflicts = undeclared::find_conflicts(&resolution.releases, stack);
            // A conflict among the base image's own packages is not this recipe's to fix.
            conflicts.retain(|conflict| {
                !conflict
                    .packages
                    .iter()
                    .all(|release| self.existing.inputs.provides(release))
            });
            let Some(conflict) = conflicts
                .into_iter()
                .find(|conflict| !attempted_conflicts.contains(&conflict.message))
            else {
                return Ok(resolution);
            };
            attempted_conflicts.push(conflict.message.clone());

            if let Some(fixed) = self
                .try_constraints(resolver, &resolution, &conflict)
                .await?
            {
                resolution = fixed;
            } else if let Some(cause) = conflict.error_cause {
                // `--as-is` turns compatibility errors into warnings.
                if !self.recipe.as_is {
                    let fix = "loosen the version of one of them, or move it to another image";
                    return Err(Error::refused(cause, conflict.message, fix)
                        .with_span(self.recipe.span_of("pip")));
                }
                self.context
                    .terminal
                    .emit(Finding::warning(cause, conflict.message));
            }
        }
    }

    /// Returns the resolution with the first of the conflict's constraints that can be met.
    async fn try_constraints(
        &self,
        resolver: &mut SdistResolver<'_, '_>,
        resolution: &UvResolution,
        conflict: &UndeclaredConflict,
    ) -> Result<Option<UvResolution>> {
        for constraint in &conflict.constraints {
            let mut requested = resolution.requested.clone();
            requested.constraints.push(constraint.clone());
            let Some(fixed) = try_resolve(resolver, requested).await? else {
                continue;
            };
            if let Some(release) = fixed.release(constraint.name.as_ref()) {
                let message = format!(
                    "{} is held to {}: {}",
                    constraint.name, release.version, conflict.message
                );
                self.context
                    .terminal
                    .emit(Finding::note(Cause::HeldBack, message));
            }
            return Ok(Some(fixed));
        }
        Ok(None)
    }
}

/// Resolves repeatedly, until every package that has its own index has come from that index.
///
/// uv honours an index only for direct requirements. If such a package turns up as a dependency,
/// it is added to the requirements.
pub async fn resolve(
    resolver: &mut SdistResolver<'_, '_>,
    mut requested: WheelRequirements,
) -> Result<UvResolution> {
    loop {
        let releases = resolver.resolve(&requested).await?;
        let has_new_index = undeclared::use_torch_index_for_torchcodec(&releases, &mut requested);
        let new_requirements: Vec<Requirement> = releases
            .iter()
            .filter(|release| {
                has_own_index(&requested, release) && !is_direct_requirement(&requested, release)
            })
            .map(|release| requirement_with_versions(&release.name, VersionSpecifiers::empty()))
            .collect();
        if new_requirements.is_empty() && !has_new_index {
            return Ok(UvResolution {
                requested,
                releases,
            });
        }
        requested.requirements.extend(new_requirements);
    }
}

/// Calls [`resolve`], and returns `None` if the requirements conflict.
pub async fn try_resolve(
    resolver: &mut SdistResolver<'_, '_>,
    requested: WheelRequirements,
) -> Result<Option<UvResolution>> {
    match resolve(resolver, requested).await {
        Err(error) if error.has_cause(Cause::PackageConflict) => {
            debug!("a trial resolution failed: {error}");
            Ok(None)
        }
        result => result.map(Some),
    }
}

fn has_own_index(requested: &WheelRequirements, release: &PackageRelease) -> bool {
    requested.indexes.contains_key(&release.name)
        || (requested.torch_index.is_some() && TORCH_FAMILY.contains(&release.name.as_ref()))
}

/// Returns true if `requested` lists the package without a marker such as `; os_name == "nt"`.
fn is_direct_requirement(requested: &WheelRequirements, release: &PackageRelease) -> bool {
    requested
        .requirements
        .iter()
        .any(|line| line.name == release.name && line.marker.is_true())
}

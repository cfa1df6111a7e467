//! Reconciles the torch that the Python packages need with the CUDA toolkit and the target GPUs.
//!
//! The target GPUs are those that the image must run on. A torch build is one torch version
//! compiled for one CUDA version. Torch's companions are packages that are compiled against it. The
//! stack is the chosen versions of CUDA, cuDNN, Python and the frameworks.

use pep440_rs::{Version, VersionSpecifier, VersionSpecifiers};
use pep508_rs::PackageName;

use super::PackageRelease;
use super::environment::{UvResolution, resolve, try_resolve};
use super::sdists::SdistResolver;
use crate::check::{self, Stack, Verdict};
use crate::model::facts::{Framework, FrameworkBuild, TORCH_FAMILY, TorchCompanion, release_of};
use crate::model::{Cause, Error, Finding, LogError, Result, requirement_with_versions};
use crate::plan::layers::WheelRequirements;
use crate::recipe::{Recipe, RequestedFramework};
use crate::resolve::Locker;
use crate::resolve::cuda::{AttemptError, can_use_older_cuda, request_retry_if_allowed};

impl Locker<'_> {
    /// Checks whether limiting torch to the releases that suit the toolkit holds a package back.
    ///
    /// That limit can exclude the newest release, or every release, of a package that pins torch.
    /// `limited` is the resolution with the limit. If that resolution failed or has an older
    /// package than one without the limit, this requests a retry with an older CUDA. If the recipe
    /// forbids the retry, an older package gets a warning.
    pub(super) async fn check_torch_range(
        &self,
        resolver: &mut SdistResolver<'_, '_>,
        requested: WheelRequirements,
        limited: &Result<UvResolution>,
        stack: &Stack,
    ) -> Result<(), AttemptError> {
        let Some(torch) = self.recipe.frameworks.get(&Framework::Torch) else {
            return Ok(());
        };
        // A `variant` is a CUDA build, such as `cu126`. A pin fixes at least the minor version.
        let is_torch_fixed_by_recipe =
            torch.from_base || torch.variant.is_some() || torch.version.iter().any(check::is_pin);
        let has_unrelated_error = limited
            .as_ref()
            .is_err_and(|error| !error.has_cause(Cause::PackageConflict));
        if is_torch_fixed_by_recipe
            || self.requested_packages().next().is_none()
            || has_unrelated_error
        {
            return Ok(());
        }

        let unlimited = resolve(resolver, self.without_torch_limit(requested, torch)).await;
        let Some(unlimited) = unlimited.ok_or_log("resolve with any torch") else {
            return Ok(());
        };
        let Some(build) = unlimited
            .release("torch")
            .and_then(|release| default_build(&release.version))
        else {
            return Ok(());
        };
        let torch_cuda_major = build.cuda.major();
        let Ok(limited) = limited else {
            return request_retry_if_allowed(
                self.recipe,
                stack,
                torch_cuda_major,
                &format!("the Python packages need {build}"),
            );
        };

        let Some((newest, older)) = self.first_downgrade(&unlimited, limited) else {
            return Ok(());
        };
        let reason = format!("{} {} needs {build}", newest.name, newest.version);
        if !can_use_older_cuda(self.recipe, stack, torch_cuda_major) {
            let message = format!("{} is held back to {}: {reason}", older.name, older.version);
            let fix = format!(
                "`cuda: {torch_cuda_major}` with `torch: {}` allows it",
                build.version
            );
            self.context
                .terminal
                .emit(Finding::warning(Cause::HeldBack, message).with_fix(fix));
        }
        request_retry_if_allowed(self.recipe, stack, torch_cuda_major, &reason)
    }

    /// Removes the limits that cudabox added on torch and its companions. The recipe's own limits
    /// stay.
    fn without_torch_limit(
        &self,
        mut requested: WheelRequirements,
        torch: &RequestedFramework,
    ) -> WheelRequirements {
        for line in requested
            .requirements
            .iter_mut()
            .filter(|line| line.name.as_ref() == "torch")
        {
            *line = requirement_with_versions(&line.name, torch.version.clone());
        }
        requested
            .constraints
            .retain(|line| !is_tied_to_torch(&line.name) || self.recipe.constraints.contains(line));
        requested.torch_index = None;
        requested
    }

    /// Handles a torch that the recipe does not list but other packages depend on. Replaces it, if
    /// possible, with a build that suits the toolkit and the target GPUs.
    pub(super) async fn choose_transitive_torch(
        &self,
        resolver: &mut SdistResolver<'_, '_>,
        resolution: UvResolution,
        stack: &Stack,
    ) -> Result<UvResolution, AttemptError> {
        if self.recipe.frameworks.contains_key(&Framework::Torch) {
            return Ok(resolution);
        }
        let torch = resolution
            .release("torch")
            .filter(|torch| !self.existing.inputs.provides(torch));
        // `release_of` drops suffixes: `2.9.1+cu126` becomes `2.9.1`.
        let Some(version) = torch.map(|torch| release_of(&torch.version)) else {
            return Ok(resolution);
        };
        let Some(build) = default_build(&version) else {
            return Ok(resolution);
        };
        let toolkit_major = stack.toolkit().version.major();
        let torch_cuda_major = build.cuda.major();
        let runs_on_targets =
            build.is_on_default_index(self.recipe.arch) && check::build_runs(self.recipe, build);
        if runs_on_targets && torch_cuda_major == toolkit_major {
            return Ok(resolution);
        }

        // Try the torch that the recipe would get if it named torch without a version.
        let (recipe, verdict) = self.recipe_with_torch(stack, VersionSpecifiers::empty());
        if verdict.is_possible()
            && let Some(requested) = self.environment_request(&recipe, &verdict.stack)
            && let Some(suitable) = try_resolve(resolver, requested).await?
            && !(runs_on_targets && self.first_downgrade(&resolution, &suitable).is_some())
        {
            self.report_transitive_torch(&suitable);
            return Ok(suitable);
        }

        if runs_on_targets {
            request_retry_if_allowed(
                self.recipe,
                stack,
                torch_cuda_major,
                &format!("the Python packages need {build}"),
            )?;
            let message = format!(
                "the Python packages bring {build}, which runs on its own CUDA {torch_cuda_major} and \
                 not on the toolkit's {toolkit_major}"
            );
            let fix = format!("set `cuda: {torch_cuda_major}`, or name torch under `frameworks`");
            self.context
                .terminal
                .emit(Finding::warning(Cause::FrameworkToolkitMismatch, message).with_fix(fix));
            return Ok(resolution);
        }

        // The packages require exactly this torch release, so only another build of it can work.
        let other_build = self
            .resolve_other_torch_build(resolver, version, stack)
            .await?;
        Ok(other_build.unwrap_or(resolution))
    }

    /// Resolves with the build of this torch release that suits the toolkit and the targets.
    async fn resolve_other_torch_build(
        &self,
        resolver: &mut SdistResolver<'_, '_>,
        version: Version,
        stack: &Stack,
    ) -> Result<Option<UvResolution>> {
        let (recipe, verdict) =
            self.recipe_with_torch(stack, VersionSpecifier::equals_version(version).into());
        if let Some(finding) = verdict.findings.iter().find(|finding| finding.is_error()) {
            let message = format!(
                "the Python packages need a torch that cannot work here: {}",
                finding.message
            );
            let fix = "choose other versions of the packages that need torch, or other `targets`";
            return Err(
                Error::refused(finding.cause, message, fix).with_span(self.recipe.span_of("pip"))
            );
        }
        let Some(requested) = self.environment_request(&recipe, &verdict.stack) else {
            return Ok(None);
        };
        let resolution = resolve(resolver, requested).await?;
        self.report_transitive_torch(&resolution);
        Ok(Some(resolution))
    }

    /// Adds torch to a copy of the recipe, and checks the copy with the toolkits and Python of
    /// `stack`.
    fn recipe_with_torch(&self, stack: &Stack, version: VersionSpecifiers) -> (Recipe, Verdict) {
        let mut recipe = self.recipe.clone();
        recipe.frameworks.insert(
            Framework::Torch,
            RequestedFramework {
                version,
                ..RequestedFramework::default()
            },
        );
        recipe.python = stack.python.as_ref().map(|python| python.version.clone());
        recipe.stages.clear();
        let toolkits: Vec<_> = stack
            .toolkits
            .iter()
            .map(|toolkit| Some(vec![toolkit.version.clone()]))
            .collect();
        let verdict = check::check_among(&recipe, &toolkits);
        (recipe, verdict)
    }

    fn report_transitive_torch(&self, resolution: &UvResolution) {
        let Some(torch) = resolution.release("torch") else {
            return;
        };
        let message = format!(
            "the Python packages need torch, and get {} to suit CUDA and the targets",
            torch.version
        );
        let fix = "to choose the version yourself, name torch under `frameworks`";
        self.context
            .terminal
            .emit(Finding::note(Cause::HeldBack, message).with_fix(fix));
    }

    /// Returns the packages under `pip`, except those whose version follows torch's.
    fn requested_packages(&self) -> impl Iterator<Item = &PackageName> {
        self.recipe
            .pip
            .iter()
            .map(|line| &line.name)
            .filter(|name| !is_tied_to_torch(name))
    }

    /// Finds the first requested package that is older in `after`, and returns both of its
    /// releases.
    fn first_downgrade<'a>(
        &self,
        before: &'a UvResolution,
        after: &'a UvResolution,
    ) -> Option<(&'a PackageRelease, &'a PackageRelease)> {
        self.requested_packages()
            .filter_map(|name| {
                before
                    .release(name.as_ref())
                    .zip(after.release(name.as_ref()))
            })
            .find(|(before, after)| after.version < before.version)
    }
}

fn is_tied_to_torch(name: &PackageName) -> bool {
    TORCH_FAMILY.contains(&name.as_ref())
        || TorchCompanion::all()
            .iter()
            .any(|companion| companion.project == *name)
}

/// Returns the build of this torch version that the default index serves.
fn default_build(torch: &Version) -> Option<&'static FrameworkBuild> {
    Framework::Torch
        .builds()
        .iter()
        .find(|build| build.on_default_index && build.version == release_of(torch))
}

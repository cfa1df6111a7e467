//! Locks the rest of an image on top of its conda environment.
//!
//! Wheels go into the same `site-packages` as conda's Python packages, so no wheel may replace one
//! of those. uv, the Python resolver, is told that they are there and cannot move. If that has no
//! solution, conda is asked for the versions that the wheels need.

use std::collections::BTreeMap;

use tracing::debug;

use super::provided_packages;
use crate::check::{RequestItem, Stack};
use crate::formats::wheel::ProvidedPackage;
use crate::model::facts::{Framework, TORCH_FAMILY};
use crate::model::{Cause, Error, Finding, Result, join_words, pattern};
use crate::plan::lock::{CondaPackage, Lock, LockedConda};
use crate::recipe::Recipe;
use crate::resolve::apt::DebSources;
use crate::resolve::cuda::AttemptError;
use crate::resolve::python::ExistingPackages;
use crate::resolve::{Locker, Resolver};

/// How often conda's versions are moved. Each round can only narrow them.
const MAX_ROUNDS: usize = 4;

impl Locker<'_> {
    /// Locks the image with `conda`, or with another solution for `stack` that suits the wheels.
    pub async fn lock_on_top_of(
        &self,
        mut conda: LockedConda,
        stack: &Stack,
        sources: &DebSources,
    ) -> Result<Lock, AttemptError> {
        let mut limits = Vec::new();
        let mut rounds = 0;
        loop {
            let recipe = conda.apply_to(self.recipe);
            let provided = provided_packages(self.context, &conda, &recipe).await?;
            refuse_unusual_python(&recipe, &conda)?;
            refuse_replacing_sources(&recipe, &conda)?;
            let locker = self.with_provided(&recipe, &provided, |_| true);
            let conflict = match locker.lock_packages(stack, sources, Some(&conda)).await {
                Ok(lock) => {
                    self.refuse_replacing_wheels(&lock, &conda)?;
                    self.warn_of_second_cuda(&lock, &conda);
                    return Ok(lock);
                }
                Err(AttemptError::Failed(error)) if error.has_cause(Cause::PackageConflict) => {
                    error
                }
                Err(error) => return Err(error),
            };

            let needed = self.limits_for_wheels(&recipe, &conda, &provided).await;
            rounds += 1;
            if needed.is_empty() || rounds > MAX_ROUNDS {
                return Err(blame_conda(conflict, &provided).into());
            }
            limits.extend(needed);
            conda = self.lock_conda(stack, &limits).await?.unwrap_or_default();
        }
    }

    fn with_provided<'l>(
        &'l self,
        recipe: &'l Recipe,
        provided: &[ProvidedPackage],
        is_pinned: impl Fn(&ProvidedPackage) -> bool,
    ) -> Locker<'l> {
        let mut existing = ExistingPackages::default();
        for package in provided {
            existing.add(package.clone(), is_pinned(package));
        }
        let resolver = Resolver {
            context: self.context,
            sandbox: self.sandbox,
        };
        Locker::new(resolver, recipe, self.previous, self.update, existing)
    }

    /// Lets uv replace any of conda's packages but the frameworks, and returns the constraints that
    /// move conda's packages towards the versions that uv chose.
    async fn limits_for_wheels(
        &self,
        recipe: &Recipe,
        conda: &LockedConda,
        provided: &[ProvidedPackage],
    ) -> Vec<RequestItem> {
        let is_framework =
            |package: &ProvidedPackage| Framework::of_wheel(package.name.as_ref()).is_some();
        let mut locker = self.with_provided(recipe, provided, is_framework);
        let stack = locker.choose_stack(&[]).stack;
        let platform = recipe.platform(recipe.python.as_ref().unwrap_or(&recipe.os.python_default));
        let trial = async {
            locker.fetch_extensions(&stack, &platform).await?;
            locker.lock_environment(&stack, &platform).await
        };
        let environment = match trial.await {
            Ok(environment) => environment,
            Err(error) => {
                debug!(
                    "the wheels conflict without conda's too: {}",
                    Error::from(error)
                );
                return Vec::new();
            }
        };
        let wheels = environment
            .wheels
            .iter()
            .map(|wheel| (&wheel.name, &wheel.version));
        let sdists = environment.sdists.iter().map(|sdist| &sdist.locked);
        let sdists = sdists.filter_map(|sdist| Some((&sdist.name, sdist.version.as_ref()?)));
        let chosen = BTreeMap::from_iter(wheels.chain(sdists));

        let mut limits = Vec::new();
        for package in &conda.packages {
            for (name, version) in &package.provides {
                let range = match chosen.get(name) {
                    Some(wanted) if *wanted < version => {
                        format!("<={}", (*wanted).clone().without_local())
                    }
                    Some(_) => format!(">{}", package.version),
                    None => continue,
                };
                let origin = format!(
                    "the packages under `pip`, which take {name} {}",
                    chosen[name]
                );
                let spec = format!("{}{range}", package.name).parse().ok();
                limits.extend(spec.map(|spec| RequestItem {
                    is_constraint: true,
                    ..RequestItem::added_by(&origin, spec)
                }));
            }
        }
        limits
    }

    /// Fails if a wheel would overwrite a conda package, which `python.overrides` can bring about.
    fn refuse_replacing_wheels(&self, lock: &Lock, conda: &LockedConda) -> Result<()> {
        let wheels = lock
            .wheels
            .iter()
            .filter(|wheel| wheel.layer == crate::plan::layers::VENV_LAYER);
        let mut names = wheels
            .map(|wheel| &wheel.name)
            .chain(lock.implicit_sdists().map(|sdist| &sdist.name));
        let replaced = names.find_map(|name| replacement_error(conda, name));
        replaced.map_or(Ok(()), |error| {
            Err(error.with_span(self.recipe.span_of("pip")))
        })
    }

    /// conda's Python looks in conda's `lib` first, so a wheel may load conda's copy of a library.
    fn warn_of_second_cuda(&self, lock: &Lock, conda: &LockedConda) {
        let pairs = [
            ("libcublas", "nvidia-cublas"),
            ("cudatoolkit", "nvidia-cublas"),
            ("cudnn", "nvidia-cudnn"),
            ("nccl", "nvidia-nccl"),
        ];
        let doubled = pairs.into_iter().find_map(|(of_conda, start_of_wheel)| {
            let mut wheels = lock.wheels.iter();
            let wheel = wheels.find(|wheel| wheel.name.as_ref().starts_with(start_of_wheel))?;
            Some((conda.package(of_conda)?, wheel))
        });
        if let Some((package, wheel)) = doubled {
            let message = format!(
                "the image has CUDA's libraries twice, and Python may load conda's {} {} \
                 in place of the wheel {} {}",
                package.name, package.version, wheel.name, wheel.version
            );
            let fix = "take the frameworks and CUDA either from conda or from elsewhere";
            self.context
                .terminal
                .emit(Finding::warning(Cause::MixedInstall, message).with_fix(fix));
        }
    }
}

/// Fails if wheels are wanted for a Python whose ABI is not that of ordinary CPython.
fn refuse_unusual_python(recipe: &Recipe, conda: &LockedConda) -> Result<()> {
    let is_unusual =
        |python: &&CondaPackage| pattern!(r"cp3\d+t|pypy|graalpy").is_match(python.build.as_str());
    let python = conda.package("python").filter(is_unusual);
    let Some(python) = python.filter(|_| recipe.with_groups().has_python_packages()) else {
        return Ok(());
    };
    let message = format!(
        "cudabox chooses wheels only for ordinary CPython, and conda's Python is the build {}",
        python.build
    );
    let fix = "take every Python package from conda, or ask for another build of `python`";
    Err(Error::refused(Cause::PythonUnsupported, message, fix).with_span(recipe.span_of("conda")))
}

/// Fails if a package that is built from source has the name of one that conda provides.
fn refuse_replacing_sources(recipe: &Recipe, conda: &LockedConda) -> Result<()> {
    let replaced = recipe
        .with_groups()
        .extensions
        .iter()
        .find_map(|extension| {
            Some(replacement_error(conda, &extension.name)?.with_span(extension.span.clone()))
        });
    replaced.map_or(Ok(()), Err)
}

fn replacement_error(conda: &LockedConda, name: &pep508_rs::PackageName) -> Option<Error> {
    let package = conda
        .packages
        .iter()
        .find(|package| package.provides.contains_key(name))?;
    Some(Error::refused(
        Cause::MixedInstall,
        format!(
            "{name} would overwrite the files of conda's {}",
            package.name
        ),
        "take it, and the packages that need it, either from conda or from `pip`",
    ))
}

/// Says which of the versions in uv's explanation are conda's. uv calls them the user's.
fn blame_conda(mut error: Error, provided: &[ProvidedPackage]) -> Error {
    let output = error.finding.output.join(" ");
    let pins = provided
        .iter()
        .map(|package| format!("{}=={}", package.name, package.version));
    let mentioned = Vec::from_iter(pins.filter(|pin| output.contains(&format!(" {pin}"))));
    if !mentioned.is_empty() {
        error.finding.fix = format!(
            "conda gives {}: ask it for another version, or loosen the packages under `pip`",
            join_words(mentioned, "and")
        );
    }
    // The wheels of torchvision and torchaudio require the exact torch that PyTorch built.
    let is_provided = |name: &str| provided.iter().any(|package| package.name.as_ref() == name);
    let mut companions = TORCH_FAMILY.into_iter().filter(|name| !is_provided(name));
    if is_provided("torch")
        && let Some(name) = companions.find(|name| output.contains(name))
    {
        error.finding.fix = format!("torch comes from conda, so list {name} under `conda` too");
    }
    error
}

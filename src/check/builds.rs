//! Lists the published builds of a framework that a recipe allows, and checks each one against the
//! rest of the recipe.
//!
//! A build is one release of a framework for one CUDA version, such as torch 2.9.1 for CUDA 12.8.
//! Its variant is the label of that CUDA version, such as `cu128`. The variant `local` asks for a
//! framework that loads the image's CUDA toolkit. The tables are the compatibility data built into
//! cudabox. A series is a `major.minor` version, such as 12.9. Companion packages, such as
//! torchvision, work with only some builds.
//!
//! The stack is the set of versions chosen for a recipe. A target is a machine (a GPU and a driver)
//! that the image must run on. The profile says how much of the toolkit is installed.

use pep440_rs::{Operator, Version, VersionSpecifier};

use super::{Stack, companions};
use crate::model::facts::{Framework, FrameworkBuild, series_of};
use crate::model::version::{CudnnVersion, PythonVersion};
use crate::model::{Cause, Finding, Severity, Span};
use crate::recipe::{Profile, Recipe, RequestedFramework};

/// A published build of a framework, with what is known about its fit to one recipe.
#[derive(Clone, Copy)]
pub struct BuildCandidate {
    pub build: &'static FrameworkBuild,
    /// Whether the default Python index has this build for the recipe's architecture.
    pub on_default_index: bool,
    /// Whether the build loads the image's CUDA toolkit instead of bringing its own libraries.
    pub uses_toolkit: bool,
    /// Whether the build passes every check that does not depend on the Python version.
    pub fits: bool,
    /// Whether a release newer than the tables could be installed in place of this one.
    allows_newer_release: bool,
}

/// Returns where the recipe asks for `framework`, under `frameworks` or else under `pip`.
pub fn framework_span(recipe: &Recipe, framework: Framework) -> Option<Span> {
    recipe
        .span_of(&format!("frameworks.{framework}"))
        .or_else(|| {
            let name = framework.to_string();
            let line = recipe
                .pip_lines()
                .iter()
                .position(|line| line.to_lowercase().starts_with(&name))?;
            recipe.span_of(&format!("pip.{line}"))
        })
}

/// Returns whether `specifier` fixes at least the minor version. `==2.9.1` and `==2.9.*` do, and
/// `==2.*` does not.
pub fn is_pin(specifier: &VersionSpecifier) -> bool {
    matches!(specifier.operator(), Operator::Equal | Operator::EqualStar)
        && specifier.version().release().len() > 1
}

/// Returns the builds that match the requested version and variant, oldest first.
fn matching_builds(
    framework: Framework,
    requested: &RequestedFramework,
) -> Vec<&'static FrameworkBuild> {
    let variant = requested
        .variant
        .as_deref()
        .filter(|variant| *variant != "local");
    let builds_of_variant = || {
        framework
            .builds()
            .iter()
            .filter(|build| variant.is_none_or(|name| name == build.variant))
    };
    let listed: Vec<_> = builds_of_variant()
        .filter(|build| requested.version.contains(&build.version))
        .collect();
    if !listed.is_empty() {
        return listed;
    }
    // The tables omit some patch releases. Those are built like the rest of their series.
    let pinned_series = requested
        .version
        .iter()
        .find(|specifier| is_pin(specifier))
        .map(|pin| series_of(pin.version()));
    builds_of_variant()
        .filter(|build| Some(build.series()) == pinned_series)
        .collect()
}

fn uses_toolkit(requested: &RequestedFramework, build: &FrameworkBuild) -> bool {
    // A build without a variant has no CUDA wheels of its own.
    build.variant.is_empty() || requested.variant.as_deref() == Some("local")
}

/// Returns the framework that will load the image's cuDNN and works only with cuDNN 8, if any.
pub fn framework_needing_cudnn_8(recipe: &Recipe) -> Option<Framework> {
    let requested = recipe
        .frameworks
        .get(&Framework::Tensorflow)
        .filter(|requested| !requested.version.is_empty())?;
    let newest = *matching_builds(Framework::Tensorflow, requested).last()?;
    uses_toolkit(requested, newest).then_some(newest.framework)
}

/// Returns the builds of `framework` that the recipe allows, oldest first.
pub fn candidates(recipe: &Recipe, stack: &Stack, framework: Framework) -> Vec<BuildCandidate> {
    let requested = &recipe.frameworks[&framework];
    // The version in the base image is unknown until locking.
    if requested.from_base && requested.version.is_empty() {
        return Vec::new();
    }
    let allowed = matching_builds(framework, requested);
    let builds_for_companions = if framework == Framework::Torch {
        companions::compatible_torch_builds(recipe, &allowed)
    } else {
        allowed.clone()
    };
    // If no build suits the companion packages, keep them all, so that each conflict is reported.
    let suits_companions = !builds_for_companions.is_empty();
    let builds = if suits_companions {
        builds_for_companions
    } else {
        allowed.clone()
    };
    let newest = |builds: &[&FrameworkBuild]| builds.last().map(|build| build.version.clone());
    // The recipe states no version, and no companion package rules out the newest release.
    let allows_newer_release = requested.version.is_empty() && newest(&builds) == newest(&allowed);

    let to_candidate = |build| {
        let uses_toolkit = uses_toolkit(requested, build);
        let fits = suits_companions
            && companions::tensorflow_conflict(recipe, build).is_none()
            && super::build_runs(recipe, build)
            && !(uses_toolkit && missing_toolkit_dependency(recipe, stack, build).is_some());
        let on_default_index = build.is_on_default_index(recipe.arch);
        BuildCandidate {
            build,
            on_default_index,
            uses_toolkit,
            fits,
            allows_newer_release,
        }
    };
    builds.into_iter().map(to_candidate).collect()
}

/// Returns the newest minor version of Python 3 in the tables.
pub fn newest_python() -> u32 {
    Framework::Torch
        .builds()
        .last()
        .map_or(0, |build| build.python_max.minor())
}

/// Returns whether the recipe's OS has a glibc that is new enough for `build`.
pub fn suits_os(recipe: &Recipe, build: &FrameworkBuild) -> bool {
    build
        .glibc_min
        .as_ref()
        .is_none_or(|minimum| *minimum <= recipe.os.glibc)
}

/// Returns whether `build` exists for the recipe's architecture. A base image may contain a build
/// that no index publishes, so a framework from the base always passes.
pub fn suits_arch(recipe: &Recipe, build: &FrameworkBuild) -> bool {
    build.exists_for(recipe.arch)
        || recipe
            .frameworks
            .get(&build.framework)
            .is_some_and(|requested| requested.from_base)
}

impl BuildCandidate {
    /// Returns whether neither [`Self::check`] nor the checks of the targets would find an error
    /// with this Python.
    pub fn works(&self, python: &PythonVersion) -> bool {
        self.fits && self.python_mismatch(python) != Some(Severity::Error)
    }

    /// Returns how serious the mismatch with `python` is, or `None` if the build supports it.
    pub fn python_mismatch(&self, python: &PythonVersion) -> Option<Severity> {
        let minor = python.minor();
        let newest_supported = self.build.python_max.minor();
        if minor < self.build.python_min.minor() {
            return Some(Severity::Error);
        }
        if minor <= newest_supported {
            return None;
        }

        // The table follows jax's PyPI classifiers, which lag behind its wheels.
        let jax_may_have_wheel =
            self.build.framework == Framework::Jax && minor == newest_supported + 1;
        let newer_release_may_fit = self.allows_newer_release && minor > newest_python();
        if jax_may_have_wheel || newer_release_may_fit {
            Some(Severity::Warning)
        } else {
            Some(Severity::Error)
        }
    }

    /// Checks the build against Python, glibc, the toolkit, the architecture and its companion
    /// packages.
    pub fn check(&self, recipe: &Recipe, stack: &Stack, python: &PythonVersion) -> Vec<Finding> {
        let build = self.build;
        let os = recipe.os;
        let mut findings = Vec::new();
        if let Some(severity) = self.python_mismatch(python) {
            let message = format!(
                "{build} is for Python {} to {}, not {}",
                build.python_min,
                build.python_max,
                python.series()
            );
            findings.push(Finding::new(severity, Cause::PythonUnsupported, message));
        }
        if let Some(minimum) = &build.glibc_min
            && !suits_os(recipe, build)
        {
            let message = format!("{build} needs glibc {minimum}, but {os} has {}", os.glibc);
            findings.push(Finding::error(Cause::GlibcTooOld, message));
        }
        if self.uses_toolkit
            && let Some((cause, need)) = missing_toolkit_dependency(recipe, stack, build)
        {
            findings.push(Finding::error(
                cause,
                format!("{build}, which brings no CUDA, needs {need}"),
            ));
        }
        if !suits_arch(recipe, build) {
            let message = format!("{build} has no wheel with CUDA for {}", recipe.arch);
            findings.push(Finding::error(Cause::FrameworkCpuBuild, message));
        }
        if !self.fits {
            let conflict = companions::torch_conflict(recipe, build)
                .or(companions::tensorflow_conflict(recipe, build));
            findings
                .extend(conflict.map(|message| Finding::error(Cause::FrameworkConflict, message)));
        }

        for finding in &mut findings {
            finding.span = framework_span(recipe, build.framework);
        }
        findings
    }
}

/// Returns whether a build that loads the image's libraries works with this cuDNN version.
pub fn loads_cudnn(build: &FrameworkBuild, cudnn: &CudnnVersion) -> bool {
    match build.framework {
        Framework::Jax => build.cudnn.contains(&Version::new(
            cudnn.parts().iter().map(|part| u64::from(*part)),
        )),
        // The TensorFlow releases that bring no CUDA were built against cuDNN 8.
        _ => cudnn.major() == 8,
    }
}

/// Returns what the image lacks for a build that loads the image's CUDA and cuDNN.
fn missing_toolkit_dependency(
    recipe: &Recipe,
    stack: &Stack,
    build: &FrameworkBuild,
) -> Option<(Cause, String)> {
    let toolkit = stack.toolkit();
    let profile = recipe.cuda.profile;
    let is_jax = build.framework == Framework::Jax;
    let needed_cudnn = || {
        if is_jax {
            build.cudnn.to_string()
        } else {
            "8".into()
        }
    };
    if build.cuda.major() != toolkit.version.major() {
        let need = format!(
            "CUDA {}, not {}",
            build.cuda.major(),
            toolkit.version.major()
        );
        return Some((Cause::CudaLibraryMissing, need));
    }
    if profile == Profile::Compiler || (is_jax && !profile.has_nvcc()) {
        return Some((
            Cause::CudaLibraryMissing,
            format!("more than `profile: {profile}` holds"),
        ));
    }
    match &stack.cudnn {
        None => Some((
            Cause::CudnnMissing,
            format!("cuDNN {}, and the recipe has none", needed_cudnn()),
        )),
        Some(cudnn) if loads_cudnn(build, &cudnn.version) => None,
        Some(cudnn) => Some((
            Cause::CudnnVersionMismatch,
            format!("cuDNN {}, not {}", needed_cudnn(), cudnn.version),
        )),
    }
}

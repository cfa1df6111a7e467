//! The builds of a framework that a recipe allows, and what stands against each on its own.

use pep440_rs::{Operator, Version, VersionSpecifier};

use super::{Stack, companions};
use crate::model::facts::{Framework, FrameworkBuild, series_of};
use crate::model::version::{CudnnVersion, PythonVersion};
use crate::model::{Cause, Finding, Severity, Span};
use crate::recipe::{Profile, Recipe, RequestedFramework};

/// A published build, as a recipe would use it.
#[derive(Clone, Copy)]
pub struct Offer {
    pub build: &'static FrameworkBuild,
    /// For the recipe's architecture.
    pub on_default_index: bool,
    /// Whether it loads the image's CUDA, and brings none.
    pub uses_toolkit: bool,
    /// Whether nothing stands against it, Python aside.
    pub fits: bool,
    /// Whether a release newer than the tables could stand in for it.
    open_ended: bool,
}

pub fn place(recipe: &Recipe, framework: Framework) -> Option<Span> {
    recipe.place(&format!("frameworks.{framework}")).or_else(|| {
        let name = framework.to_string();
        let line = recipe.pip_lines().iter().position(|line| line.to_lowercase().starts_with(&name))?;
        recipe.place(&format!("pip.{line}"))
    })
}

/// `==2.9.1` or `==2.9.*`, but not `==2.*`.
pub fn is_pin(specifier: &VersionSpecifier) -> bool {
    matches!(specifier.operator(), Operator::Equal | Operator::EqualStar) && specifier.version().release().len() > 1
}

/// Oldest first.
fn allowed(framework: Framework, wanted: &RequestedFramework) -> Vec<&'static FrameworkBuild> {
    let variant = wanted.variant.as_deref().filter(|variant| *variant != "local");
    let of_variant = || framework.builds().iter().filter(|build| variant.is_none_or(|it| it == build.variant));
    let listed: Vec<_> = of_variant().filter(|build| wanted.version.contains(&build.version)).collect();
    if !listed.is_empty() {
        return listed;
    }
    // The tables leave out patch releases, which are built like their neighbours.
    let pinned = wanted.version.iter().find(|it| is_pin(it)).map(|pin| series_of(pin.version()));
    of_variant().filter(|build| Some(build.series()) == pinned).collect()
}

fn uses_toolkit(wanted: &RequestedFramework, build: &FrameworkBuild) -> bool {
    build.variant.is_empty() || wanted.variant.as_deref() == Some("local")
}

/// A framework that will load the image's cuDNN, and only takes an 8.
pub fn needing_cudnn_8(recipe: &Recipe) -> Option<Framework> {
    let wanted = recipe.frameworks.get(&Framework::Tensorflow).filter(|wanted| !wanted.version.is_empty())?;
    allowed(Framework::Tensorflow, wanted).last().filter(|build| uses_toolkit(wanted, build)).map(|it| it.framework)
}

/// Oldest first.
pub fn offers(recipe: &Recipe, stack: &Stack, framework: Framework) -> Vec<Offer> {
    let wanted = &recipe.frameworks[&framework];
    if wanted.from_base && wanted.version.is_empty() {
        return Vec::new();
    }
    let allowed = allowed(framework, wanted);
    let suited = if framework == Framework::Torch { companions::suited(recipe, &allowed) } else { allowed.clone() };
    // If the companions leave no build, every one is offered with its objection.
    let suits_companions = !suited.is_empty();
    let builds = if suits_companions { suited } else { allowed.clone() };
    let newest = |builds: &[&FrameworkBuild]| builds.last().map(|build| build.version.clone());
    let open_ended = wanted.version.is_empty() && newest(&builds) == newest(&allowed);
    let offer = |build| {
        let uses_toolkit = uses_toolkit(wanted, build);
        let fits = suits_companions
            && companions::against_tensorflow(recipe, build).is_none()
            && super::build_runs(recipe, build)
            && !(uses_toolkit && unmet_need(recipe, stack, build).is_some());
        let on_default_index = build.is_on_default_index(recipe.arch);
        Offer { build, on_default_index, uses_toolkit, fits, open_ended }
    };
    builds.into_iter().map(offer).collect()
}

/// The newest minor of Python 3 that the tables know.
pub fn newest_python() -> u32 {
    Framework::Torch.builds().last().map_or(0, |build| build.python_max.minor())
}

pub fn suits_os(recipe: &Recipe, build: &FrameworkBuild) -> bool {
    build.glibc_min.as_ref().is_none_or(|least| *least <= recipe.os.glibc)
}

/// A base may have a build that no index has.
pub fn suits_arch(recipe: &Recipe, build: &FrameworkBuild) -> bool {
    build.exists_for(recipe.arch) || recipe.frameworks.get(&build.framework).is_some_and(|wanted| wanted.from_base)
}

impl Offer {
    /// Whether neither [`Self::objections`] nor the targets give an error.
    pub fn works(&self, python: &PythonVersion) -> bool {
        self.fits && self.against_python(python) != Some(Severity::Error)
    }

    pub fn against_python(&self, python: &PythonVersion) -> Option<Severity> {
        let (minor, last) = (python.minor(), self.build.python_max.minor());
        match () {
            _ if minor < self.build.python_min.minor() => Some(Severity::Error),
            _ if minor <= last => None,
            // jax's row follows its classifiers, which lag behind its wheels.
            _ if self.build.framework == Framework::Jax && minor == last + 1 => Some(Severity::Warning),
            _ if self.open_ended && minor > newest_python() => Some(Severity::Warning),
            _ => Some(Severity::Error),
        }
    }

    pub fn objections(&self, recipe: &Recipe, stack: &Stack, python: &PythonVersion) -> Vec<Finding> {
        let (build, os) = (self.build, recipe.os);
        let mut findings = Vec::from_iter(self.against_python(python).map(|severity| {
            let (first, last, python) = (&build.python_min, &build.python_max, python.series());
            let message = format!("{build} is for Python {first} to {last}, not {python}");
            Finding::new(severity, Cause::PythonUnsupported, message)
        }));
        if let Some(least) = build.glibc_min.as_ref().filter(|_| !suits_os(recipe, build)) {
            let message = format!("{build} needs glibc {least}, but {os} has {}", os.glibc);
            findings.push(Finding::error(Cause::GlibcTooOld, message));
        }
        if let Some((cause, need)) = self.uses_toolkit.then(|| unmet_need(recipe, stack, build)).flatten() {
            findings.push(Finding::error(cause, format!("{build}, which brings no CUDA, needs {need}")));
        }
        if !suits_arch(recipe, build) {
            let message = format!("{build} has no wheel with CUDA for {}", recipe.arch);
            findings.push(Finding::error(Cause::FrameworkCpuBuild, message));
        }
        if !self.fits {
            let clash = companions::against_torch(recipe, build).or(companions::against_tensorflow(recipe, build));
            findings.extend(clash.map(|message| Finding::error(Cause::FrameworkConflict, message)));
        }
        findings.iter_mut().for_each(|finding| finding.place = place(recipe, build.framework));
        findings
    }
}

/// Whether a wheel that brings no CUDA of its own works with this cuDNN.
pub fn loads_cudnn(build: &FrameworkBuild, cudnn: &CudnnVersion) -> bool {
    match build.framework {
        Framework::Jax => build.cudnn.contains(&Version::new(cudnn.parts().iter().map(|part| u64::from(*part)))),
        _ => cudnn.major() == 8,
    }
}

/// For a wheel that brings no CUDA of its own.
fn unmet_need(recipe: &Recipe, stack: &Stack, build: &FrameworkBuild) -> Option<(Cause, String)> {
    let (toolkit, profile, is_jax) = (stack.toolkit(), recipe.cuda.profile, build.framework == Framework::Jax);
    let needed = || if is_jax { build.cudnn.to_string() } else { "8".into() };
    Some(match &stack.cudnn {
        _ if build.cuda.major() != toolkit.version.major() => {
            (Cause::CudaLibraryMissing, format!("CUDA {}, not {}", build.cuda.major(), toolkit.version.major()))
        }
        _ if profile == Profile::Compiler || (is_jax && !profile.has_nvcc()) => {
            (Cause::CudaLibraryMissing, format!("more than `profile: {profile}` holds"))
        }
        None => (Cause::CudnnMissing, format!("cuDNN {}, and the recipe has none", needed())),
        Some(cudnn) if !loads_cudnn(build, &cudnn.version) => {
            (Cause::CudnnVersionMismatch, format!("cuDNN {}, not {}", needed(), cudnn.version))
        }
        Some(_) => return None,
    })
}

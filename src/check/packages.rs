//! Checks the packages under `pip` that need a particular CUDA major version, according to their
//! names (such as `cupy-cuda12x`) or to the tables.
//!
//! The tables are the compatibility data built into cudabox.

use pep440_rs::VersionSpecifiers;
use pep508_rs::{PackageName, Requirement};

use super::Toolkit;
use crate::model::facts::{
    CudaDependent, Framework, bundles_cuda, cuda_in_name, cuda_in_word, specifiers_overlap,
};
use crate::model::{Cause, Finding, Severity, Span, join_words, versions_of};
use crate::recipe::{MarkerContext, Recipe};

/// A requirement that works with only some CUDA major versions.
pub struct CudaNeed {
    pub name: PackageName,
    /// The requirement as messages show it.
    label: String,
    majors: Vec<u32>,
    /// Whether the package loads the toolkit's libraries, and so fails with another major version.
    needs_toolkit: bool,
}

impl CudaNeed {
    fn of(requirement: &Requirement) -> Option<Self> {
        let name = requirement.name.as_ref();
        let need = |label: String, majors, needs_toolkit| {
            Some(Self {
                name: requirement.name.clone(),
                label,
                majors,
                needs_toolkit,
            })
        };
        if let Some(major) = cuda_in_name(name) {
            return need(name.into(), vec![major], !bundles_cuda(name));
        }
        let versions = versions_of(requirement);
        let rows =
            CudaDependent::rows(name).filter(|row| specifiers_overlap(&row.versions, &versions));
        let majors: Vec<_> = rows.map(|row| row.cuda).collect();
        if !majors.is_empty() {
            return need(
                format!("{name}{}", format_specifiers(&versions)),
                majors,
                true,
            );
        }
        // An extra such as `[cu12]` or a local version such as `+cu118` uses CUDA's wheels, not the
        // toolkit.
        for extra in &requirement.extras {
            if let Some(major) = cuda_in_word(extra.as_ref()) {
                return need(format!("{name}[{extra}]"), vec![major], false);
            }
        }
        let local_version = versions
            .iter()
            .find_map(|specifier| specifier.version().local().first())?;
        need(
            format!("{name}{versions}"),
            vec![cuda_in_word(&local_version.to_string())?],
            false,
        )
    }
}

/// Formats version specifiers without spaces.
pub fn format_specifiers(versions: &VersionSpecifiers) -> String {
    versions.to_string().replace(' ', "")
}

/// Returns the `pip` lines that name a framework's project for one CUDA major version, such as
/// `cupy-cuda12x`. The recipe's parser has moved these to `frameworks`.
fn cuda_specific_lines(recipe: &Recipe, framework: Framework) -> Vec<Requirement> {
    let spec = framework.spec();
    // `fixed()` returns the project's name only if it is the same for every CUDA version.
    if spec.project.fixed().is_some() || !recipe.frameworks.contains_key(&framework) {
        return Vec::new();
    }
    // This runs for every stack that is tried, so most lines are ruled out before they are parsed.
    let may_match = |line: &&str| {
        line.get(..spec.name.len())
            .is_some_and(|start| start.eq_ignore_ascii_case(spec.name))
    };
    let lines = recipe
        .pip_lines()
        .into_iter()
        .filter(may_match)
        .filter_map(|line| line.parse::<Requirement>().ok());
    lines
        .filter(|line| spec.project.matches(line.name.as_ref()) && applies(recipe, line))
        .collect()
}

/// Returns the CUDA major version in the framework's project name, if the recipe lists such a
/// project under `pip`.
pub fn named_cuda_major(recipe: &Recipe, framework: Framework) -> Option<u32> {
    cuda_specific_lines(recipe, framework)
        .iter()
        .find_map(|line| cuda_in_name(line.name.as_ref()))
}

/// Returns whether the requirement's environment marker can be true in this image.
pub fn applies(recipe: &Recipe, requirement: &Requirement) -> bool {
    requirement.marker.is_true()
        || MarkerContext::new(recipe.arch, recipe.python.as_ref())
            .may_be_true(&requirement.marker, &[])
}

/// Returns the recipe's requirements that depend on a CUDA major version.
pub fn cuda_needs(recipe: &Recipe) -> Vec<CudaNeed> {
    let framework_lines: Vec<_> = recipe
        .frameworks
        .keys()
        .flat_map(|framework| cuda_specific_lines(recipe, *framework))
        .collect();
    let applicable_need = |line: &Requirement| {
        let need = CudaNeed::of(line)?;
        applies(recipe, line).then_some(need)
    };
    recipe
        .pip
        .iter()
        .chain(&framework_lines)
        .filter_map(applicable_need)
        .collect()
}

/// Reports the packages that need a CUDA major version which the image lacks.
pub fn check_packages(recipe: &Recipe, toolkit: &Toolkit) -> Vec<Finding> {
    let cuda_major = toolkit.version.major();
    // The dynamic loader finds the libraries of every toolkit, not only the default one.
    let others = recipe.cuda.toolkits[1..]
        .iter()
        .filter_map(|other| other.version.version());
    let installed_majors: Vec<_> = others
        .map(|version| version.major())
        .chain([cuda_major])
        .collect();
    let has_cublas_wheel = |major: &u32| {
        recipe
            .pip
            .iter()
            .any(|line| line.name.as_ref() == format!("nvidia-cublas-cu{major}"))
    };

    let mut unmet = cuda_needs(recipe);
    unmet.retain(|need| {
        !need
            .majors
            .iter()
            .any(|major| installed_majors.contains(major))
    });
    let mut findings = Vec::<Finding>::new();
    for need in unmet {
        // A recipe that lists the cuBLAS wheel for that CUDA version is taken to get the libraries
        // from wheels.
        let cannot_load = need.needs_toolkit && !need.majors.iter().any(has_cublas_wheel);
        // `pip freeze` output lists a dozen of NVIDIA's wheels, and one warning covers them all.
        if !cannot_load && findings.iter().any(|finding| !finding.is_error()) {
            continue;
        }
        let message = format!(
            "{} is for CUDA {}, not {cuda_major}",
            need.label,
            join_words(&need.majors, "or")
        );
        let finding = if cannot_load {
            Finding::error(Cause::CudaLibraryMissing, message)
        } else {
            let fix = format!(
                "set `cuda: {}`, unless the package should use only CUDA's wheels",
                need.majors[0]
            );
            Finding::new(Severity::Warning, Cause::FrameworkToolkitMismatch, message).with_fix(fix)
        };
        findings.push(finding.with_span(package_span(recipe, &need.name)));
    }
    findings
}

/// Returns where the recipe lists this package under `pip`.
fn package_span(recipe: &Recipe, name: &PackageName) -> Option<Span> {
    let is_for_package = |line: &&str| {
        let written = line
            .split(|c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c))
            .next();
        written.is_some_and(|written| written.parse().as_ref() == Ok(name))
    };
    let position = recipe.pip_lines().iter().position(is_for_package)?;
    recipe.span_of(&format!("pip.{position}"))
}

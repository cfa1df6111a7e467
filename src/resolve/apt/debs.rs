//! Turns what each layer asks of apt into a problem for the solver, and locks the solution.
//!
//! A layer is a layer of the Docker image. A pin fixes the version of a package, and a relation is
//! a package name with an optional version bound. An installer is a `.deb` file that the recipe
//! specifies, usually one from NVIDIA with a whole repository inside. The stack is the chosen
//! versions of CUDA, cuDNN, Python and the frameworks.

use super::layering::{LayerRequirements, assign_to_layers};
use super::patches::{PatchRequest, dependency_names};
use super::pins::{self, VersionPins};
use super::python_first::debs_for_python;
use super::{AptProblem, DebSources, PackageIndex, solve};
use crate::check::Stack;
use crate::formats::deb::{DebPackage, Relation};
use crate::model::{Cause, DebVersion, Error, Result, SafeName, closest_match, join_words};
use crate::plan::layers::{AptLibrary, BASE_LAYER, LayerSpec};
use crate::plan::lock::{Deb, DependencyNames};
use crate::recipe::{AptPackage, Base, InstallMethod, Recipe};
use crate::resolve::Locker;

/// The debs of one image.
pub struct LockedDebs {
    pub debs: Vec<Deb>,
    pub python_first: Option<Vec<SafeName>>,
    pub patches: Vec<Deb>,
    pub depends: DependencyNames,
}

impl Locker<'_> {
    /// Chooses every deb that the image needs, and the layer that installs it.
    pub fn lock_debs(
        &self,
        stack: &Stack,
        specs: &[LayerSpec],
        sources: &DebSources,
    ) -> Result<LockedDebs> {
        let recipe = self.recipe;
        let index = &sources.index;
        let previous_debs = self.previous.iter().flat_map(|lock| &lock.debs);
        let mut problem = AptProblem {
            requested: Vec::new(),
            pinned: toolkit_pins(index, stack),
            preferred: previous_debs
                .map(|deb| (deb.name.to_string(), deb.version.clone()))
                .collect(),
        };

        let mut layers = Vec::new();
        if recipe.base == Base::Bootstrap {
            layers.push(LayerRequirements {
                layer: BASE_LAYER,
                requested: bootstrap_packages(recipe, index),
            });
        }
        for spec in specs {
            let requested = layer_requirements(recipe, sources, spec, &mut problem)?;
            layers.push(LayerRequirements {
                layer: &spec.name,
                requested,
            });
        }
        problem.requested = layers
            .iter()
            .flat_map(|layer| layer.requested.clone())
            .collect();

        let solution = solve(index, &problem).map_err(|explanation| {
            let message = "the apt packages cannot be installed together";
            let fix = "remove one of the conflicting packages, or loosen its version";
            Error::refused(Cause::PackageConflict, message, fix).with_output(&explanation)
        })?;
        let debs = assign_to_layers(sources, &solution, layers)?;
        let python_first = debs_for_python(specs, &debs, &dependency_names(index, &solution));

        // A package of the base stays updated when what needed the update leaves the recipe.
        let on_same_base = self.previous.filter(|lock| lock.base == sources.base);
        let earlier = on_same_base.iter().flat_map(|lock| {
            let upgrades = (lock.debs.iter()).filter(|deb| {
                deb.source.is_from_distro() && sources.base_debs.contains_key(&deb.name)
            });
            upgrades.chain(&lock.patches).cloned()
        });
        let request = PatchRequest {
            earlier: &Vec::from_iter(earlier),
            takes_security_updates: self.update || on_same_base.is_none(),
            newest: &[],
        };
        let (patches, solution) = self.lock_patches(sources, &solution, request)?;
        Ok(LockedDebs {
            debs,
            python_first,
            patches,
            depends: dependency_names(index, &solution),
        })
    }
}

/// Pins each toolkit's packages to its release. A package that two toolkits share gets the newer
/// toolkit's version.
fn toolkit_pins(index: &PackageIndex, stack: &Stack) -> VersionPins {
    let mut toolkits: Vec<_> = stack
        .toolkits
        .iter()
        .filter(|toolkit| {
            matches!(
                toolkit.from,
                InstallMethod::Nvidia | InstallMethod::LocalDeb
            )
        })
        .collect();
    toolkits.sort_by_key(|toolkit| &toolkit.version);
    toolkits
        .iter()
        .flat_map(|toolkit| pins::pins_for_release(index, &toolkit.version))
        .collect()
}

/// Returns the packages of a minimal system, for a recipe that has no base image (`base:
/// bootstrap`).
fn bootstrap_packages(recipe: &Recipe, index: &PackageIndex) -> Vec<Relation> {
    // Without mawk the solver would choose a larger awk.
    let mut names: Vec<_> = index.essentials().chain(["apt", "mawk"]).collect();
    if recipe.os.codename == "bookworm" {
        // Otherwise the solver would choose usrmerge, which needs all of Perl.
        names.push("usr-is-merged");
    }
    names.into_iter().map(Relation::any).collect()
}

/// Returns the packages that a layer asks for, and updates the pins of `problem` to match.
fn layer_requirements(
    recipe: &Recipe,
    sources: &DebSources,
    spec: &LayerSpec,
    problem: &mut AptProblem,
) -> Result<Vec<Relation>> {
    let index = &sources.index;
    let mut requested = Vec::new();
    for package in &spec.apt {
        let relation = match &package.version {
            Some(version) => {
                // A version that the recipe states wins over that of the toolkit's release.
                problem.pinned.remove(&package.name);
                Relation::exactly(&package.name, version)
            }
            None => Relation::any(&package.name),
        };
        let is_available = index
            .names_for(&relation)
            .flat_map(|name| index.versions(name))
            .any(|candidate| candidate.satisfies(&relation));
        if !is_available {
            return Err(package_not_found_error(recipe, index, spec, package));
        }
        requested.push(relation);
    }

    if let Some(library) = &spec.library {
        // The first of `names` is the package with the runtime library.
        let previous_version = problem.preferred.get(&library.names[0]);
        let (relations, version) =
            choose_library(recipe, sources, spec, library, previous_version)?;
        // Siblings are TensorRT's other packages, which must all have the same version.
        for name in index.names().filter(|name| library.is_sibling(name)) {
            if index
                .nvidia_versions(name)
                .any(|package| package.version == version)
            {
                problem.pinned.insert(name.to_owned(), version.clone());
            }
        }
        requested.extend(relations);
    }
    Ok(requested)
}

fn package_not_found_error(
    recipe: &Recipe,
    index: &PackageIndex,
    spec: &LayerSpec,
    package: &AptPackage,
) -> Error {
    let position = recipe.apt.iter().position(|listed| listed == package);
    let is_in_recipe = position.is_some();
    let fix = match (
        index.versions(&package.name),
        closest_match(&package.name, index.names()),
    ) {
        ([], Some(similar)) if is_in_recipe => format!("did you mean `{similar}`?"),
        ([], _) if is_in_recipe => "check the name".into(),
        ([], _) => "use a complete mirror, or another `profile` or `from`".into(),
        (other_versions, _) => format!(
            "there is {}",
            join_words(
                other_versions.iter().take(5).map(|other| &other.version),
                "and"
            )
        ),
    };
    let purpose = if is_in_recipe {
        String::new()
    } else {
        format!(", which {} needs", spec.title)
    };
    let message = format!("no repository for {} has {package}{purpose}", recipe.os);
    let span = position.and_then(|position| {
        recipe
            .span_of(&format!("apt.{position}"))
            .or(recipe.span_of("apt"))
    });
    Error::refused(Cause::PackageNotFound, message, fix).with_span(span)
}

/// Chooses the version of cuDNN, NCCL or TensorRT, and returns it with the packages to install.
fn choose_library(
    recipe: &Recipe,
    sources: &DebSources,
    spec: &LayerSpec,
    library: &AptLibrary,
    previous: Option<&DebVersion>,
) -> Result<(Vec<Relation>, DebVersion)> {
    // The first of `names` is the package with the runtime library.
    let name = &library.names[0];
    let installer = sources.installers.get(&spec.name).map(Vec::as_slice);
    // If CUDA comes from the base image, a suitable library in that image is kept too.
    if installer.is_none()
        && recipe.has_cuda_from_base()
        && let Some(installed) = sources.index.installed(name)
        && library.admits(&installed.version)
    {
        return Ok((Vec::new(), installed.version.clone()));
    }

    let available: Vec<_> = match installer {
        Some(packages) => packages
            .iter()
            .filter(|package| package.name == *name)
            .collect(),
        None => sources.index.nvidia_versions(name).collect(),
    };
    let Some(chosen) = pins::best_library_version(available.iter().copied(), library, previous)
    else {
        return Err(library_not_found_error(
            recipe, &spec.name, library, installer, &available,
        ));
    };

    let mut relations: Vec<_> = library
        .names
        .iter()
        .map(|name| Relation::exactly(name, &chosen.version))
        .collect();
    if let Some(packages) = installer {
        // The user's file may be a single deb, without the package that has the headers.
        relations.retain(|relation| packages.iter().any(|package| package.satisfies(relation)));
    }
    Ok((relations, chosen.version.clone()))
}

/// Explains that none of the `available` versions fits. `key` is the library's key in the recipe.
fn library_not_found_error(
    recipe: &Recipe,
    key: &str,
    library: &AptLibrary,
    installer: Option<&[DebPackage]>,
    available: &[&DebPackage],
) -> Error {
    let cuda_major = library.cuda.major();
    let source = if installer.is_some() {
        "that file".into()
    } else {
        format!("NVIDIA's repository for {}", recipe.os)
    };
    let message = format!(
        "{source} has no {} that fits the recipe and CUDA {cuda_major}",
        library.names[0]
    );

    // List the versions on offer, or all packages of an installer that lacks the library.
    let contents: Vec<_> = match installer {
        Some(packages) if available.is_empty() => {
            packages.iter().map(ToString::to_string).collect()
        }
        _ => available
            .iter()
            .map(|package| package.version.to_string())
            .collect(),
    };
    let alternative = match key {
        "nccl" => format!("`pip: [nvidia-nccl-cu{cuda_major}]` brings it as a wheel"),
        "tensorrt" => format!("`pip: [tensorrt-cu{cuda_major}-libs]` brings it as a wheel"),
        _ => "`cudnn.from: redist` has every release".into(),
    };
    let fix = if contents.is_empty() {
        alternative
    } else {
        format!(
            "it has {}; {alternative}",
            join_words(contents.iter().take(6), "and")
        )
    };
    Error::refused(Cause::PackageNotFound, message, fix).with_span(recipe.span_of(key))
}

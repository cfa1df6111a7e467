//! Describes the layer of Python packages: the frameworks and the recipe's `pip` list.
//!
//! The stack is the set of versions chosen for a recipe: OS, CUDA, cuDNN, Python and frameworks.
//! torch's companions are packages such as torchvision, which are compiled against one torch
//! release. A series is a major.minor version, such as 12.9. An extension is a Python package that
//! is built from source.

use pep440_rs::VersionSpecifiers;
use pep508_rs::Requirement;

use super::{LayerSpec, VENV_DIR, VENV_LAYER, WheelRequirements, requirement};
use crate::check::{ResolvedFramework, Stack, is_pin};
use crate::model::facts::{
    CudaDependent, CudnnRelease, Framework, TorchCompanion, specifiers_overlap, upper_bound,
};
use crate::model::shell::shell;
use crate::model::{requirement_with_versions, versions_of};
use crate::recipe::{PipResolution, Recipe};

/// The name of the layer that adds NVIDIA's wheels to the loader's cache. Locks do not list it.
pub const WHEEL_LIBRARIES_LAYER: &str = "wheel-libraries";

pub fn packages_layer(recipe: &Recipe, stack: &Stack) -> Option<LayerSpec> {
    let adds_dependencies = recipe.resolution != PipResolution::None;
    let mut wheels = WheelRequirements {
        without_dependencies: !adds_dependencies,
        install_last: recipe.install_last.clone(),
        indexes: recipe.indexes.clone(),
        constraints: recipe.constraints.clone(),
        ..WheelRequirements::default()
    };
    for resolved in &stack.frameworks {
        wheels.torch_index = wheels.torch_index.or(resolved.torch_index.clone());
        if recipe.frameworks[&resolved.framework].from_base {
            continue;
        }
        wheels.requirements.push(framework_requirement(
            resolved,
            &recipe.frameworks[&resolved.framework].extras,
        ));
        if resolved.framework == Framework::Torch && adds_dependencies {
            // torch warns at every import if NumPy is missing.
            wheels
                .requirements
                .push(requirement(numpy_for_torch(resolved)));
        }
        // The framework's `spec` has the facts about its packaging, such as its project name.
        let spec = resolved.framework.spec();
        if spec.from_source {
            wheels
                .from_source
                .push(spec.project.for_cuda(resolved.cuda_major));
        }
        wheels
            .requirements
            .extend(spec.extra_requirements.iter().copied().map(requirement));
    }
    // An override replaces every requirement on its package, including cudabox's own. For a
    // framework, cudabox's requirement is used as the override, because its version range and extra
    // select the CUDA build.
    for line in &recipe.overrides {
        let direct = wheels
            .requirements
            .iter()
            .find(|direct| direct.name == line.name);
        let direct = direct.filter(|direct| Framework::of_wheel(direct.name.as_ref()).is_some());
        wheels.overrides.push(Requirement {
            marker: line.marker.clone(),
            ..direct.unwrap_or(line).clone()
        });
    }
    let is_extension = |line: &Requirement| {
        recipe
            .extensions
            .iter()
            .any(|extension| extension.name == line.name)
    };
    wheels.requirements.extend(
        recipe
            .pip
            .iter()
            .filter(|line| !is_extension(line))
            .cloned(),
    );
    // jax and TensorFlow set no upper bound on cuDNN, whose newest releases drop old GPUs.
    let cudnn_upper_bound = recipe
        .gpus()
        .map(|gpu| gpu.sm)
        .min()
        .and_then(CudnnRelease::first_without_support_for);
    if let Some(cudnn_upper_bound) = cudnn_upper_bound
        && adds_dependencies
        && recipe.frameworks.values().any(|request| !request.from_base)
    {
        wheels.constraints.push(requirement(&format!(
            "nvidia-cudnn-cu12<{cudnn_upper_bound}"
        )));
    }
    if adds_dependencies {
        let constraints = compatibility_constraints(recipe, stack);
        wheels.constraints.extend(constraints);
    }

    if wheels.requirements.is_empty() && recipe.extensions.is_empty() {
        return None;
    }
    Some(LayerSpec {
        wheels: Some(wheels),
        ..LayerSpec::new(VENV_LAYER, "Python packages")
    })
}

/// Returns constraints that packages need but do not declare. They keep pip from choosing a release
/// that was built for another torch or CUDA version.
fn compatibility_constraints(recipe: &Recipe, stack: &Stack) -> Vec<Requirement> {
    let mut constraints = Vec::new();
    for resolved in stack
        .frameworks
        .iter()
        .filter(|resolved| !recipe.frameworks[&resolved.framework].from_base)
    {
        if resolved.framework == Framework::Torch {
            constraints.extend(companion_constraints(&resolved.versions));
        }
        // The first series of triton whose import crashes Python once this TensorFlow is loaded.
        let crashing_triton = resolved
            .build
            .and_then(|build| build.crashing_triton.as_ref());
        if let Some(series) = crashing_triton
            && recipe.pip.iter().any(|line| line.name.as_ref() == "triton")
        {
            constraints.push(requirement(&format!("triton<{series}")));
        }
    }
    for line in &recipe.pip {
        // Some projects load CUDA's libraries without installing them. This finds the range of
        // releases that loads the toolkit's major version.
        let compatible =
            CudaDependent::for_cuda(line.name.as_ref(), stack.toolkit().version.major());
        let compatible = compatible
            .filter(|releases| specifiers_overlap(&releases.versions, &versions_of(line)));
        constraints.extend(compatible.map(|releases| {
            requirement_with_versions(&releases.project, releases.versions.clone())
        }));
    }
    constraints
}

/// Returns constraints on torch's companion packages. They have no lower bounds, because the oldest
/// releases are pure Python and work with any torch.
fn companion_constraints(torch_versions: &VersionSpecifiers) -> Vec<Requirement> {
    let mut constraints = Vec::new();
    for project_ranges in
        TorchCompanion::all().chunk_by(|left, right| left.project == right.project)
    {
        let Some(companion) =
            TorchCompanion::newest_for(&project_ranges[0].project, torch_versions)
        else {
            continue;
        };
        if companion.declares_its_torch() {
            continue;
        }
        let Some(bound) = upper_bound(&companion.versions) else {
            continue;
        };
        let is_pinned = torch_versions.iter().any(is_pin);
        let versions = if is_pinned && companion.is_numbered_as_torch() {
            torch_versions.clone()
        } else {
            bound.clone().into()
        };
        constraints.push(requirement_with_versions(&companion.project, versions));
    }
    constraints
}

/// Returns the layer that lets any package open the libraries in NVIDIA's wheels by name.
///
/// The loader's cache is searched after a file's own `RUNPATH`, so a framework still gets the
/// libraries that it brings. The wheels come last in the cache, so the toolkit's programs still get
/// the toolkit's.
pub fn wheel_libraries_layer() -> LayerSpec {
    LayerSpec {
        after_wheels: shell!("libraries.sh", register_wheel_libraries, venv = VENV_DIR).commands(),
        ..LayerSpec::new(WHEEL_LIBRARIES_LAYER, "CUDA's wheels in the loader's cache")
    }
}

/// Returns the layer that lets TensorFlow 2.21 find cuSOLVER, if the recipe installs TensorFlow.
pub fn cusolver_link_layer(recipe: &Recipe) -> Option<LayerSpec> {
    recipe
        .frameworks
        .get(&Framework::Tensorflow)
        .filter(|request| !request.from_base)?;
    Some(LayerSpec {
        after_wheels: vec![
            shell!(
                "libraries.sh",
                link_cusolver_for_tensorflow,
                venv = VENV_DIR
            )
            .text(),
        ],
        ..LayerSpec::new("tensorflow-cusolver", "A link to cuSOLVER for TensorFlow")
    })
}

/// Returns the NumPy requirement. Up to 2.2, torch was compiled against NumPy 1 but does not
/// declare it.
fn numpy_for_torch(torch: &ResolvedFramework) -> &'static str {
    if torch
        .build
        .is_some_and(|build| build.version.release() < [2, 3].as_slice())
    {
        "numpy<2"
    } else {
        "numpy"
    }
}

fn framework_requirement(resolved: &ResolvedFramework, recipe_extras: &[String]) -> Requirement {
    let spec = resolved.framework.spec();
    let cuda_major = resolved.cuda_major;
    let name = spec.project.for_cuda(cuda_major);
    // One extra makes the framework load the image's toolkit. The other installs CUDA as wheels.
    let extra = if resolved.uses_toolkit {
        spec.image_cuda_extra
    } else {
        spec.cuda_wheels_extra
    };
    let extra = extra.map(|extra| extra.for_cuda(cuda_major));
    let extras: Vec<_> = extra
        .into_iter()
        .chain(recipe_extras.iter().cloned())
        .collect();
    let extras = if extras.is_empty() {
        String::new()
    } else {
        format!("[{}]", extras.join(","))
    };
    requirement(&format!("{name}{extras}{}", resolved.versions))
}

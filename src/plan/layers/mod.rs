//! Describes each layer of an image: the packages that it needs and the commands that it runs.
//!
//! Every install method is reduced to a [`LayerSpec`], so the code that locks, renders and builds
//! does not depend on install methods.
//!
//! An install method is the source of a toolkit, such as NVIDIA's apt repository or a runfile. The
//! stack is the set of versions chosen for a recipe: OS, CUDA, cuDNN, Python and frameworks.

mod conda;
mod dedup;
mod host_secrets;
mod install_methods;
mod libraries;
mod packages;
mod python;
mod spec;
mod system;
mod toolkit;

use std::fmt::Display;

use pep508_rs::Requirement;

pub use conda::{
    ACTIVATION_FILE, Activation, CONDA_SETUP_SCRIPT, activation_wrapper, conda_variables,
    python_dir,
};
pub use dedup::DuplicateLibraries;
pub use host_secrets::BUILD_VARIABLE;
pub use libraries::{CUDNN_LAYER, cudnn_wheel};
pub use packages::{WHEEL_LIBRARIES_LAYER, wheel_libraries_layer};
pub use python::{
    EXTENSIONS_LAYER, GROUPS_LAYER, LOCAL_LAYER, VENV_DIR, VENV_LAYER, create_venv_command,
};
pub use spec::{
    AptLibrary, Asset, Component, FileSource, LayerFiles, LayerSpec, LibraryVersion, Publisher,
    Redist, WheelRequirements,
};
pub use system::{
    APT_LAYER, BASE_LAYER, SECURITY_LAYER, SYSTEM_LAYER, is_static_library, runtime_variables,
    security_layer,
};

use crate::check::Stack;
use crate::model::shell::shell;
use crate::recipe::Recipe;

/// The folder that holds a layer's downloaded files while its commands run.
pub const FILES_DIR: &str = "/mnt/files";
/// The folder where toolkit and library wheels are unpacked, outside the Python environment.
pub const UNPACKED_WHEELS_DIR: &str = "/tmp/wheels";

/// Returns the image's layers, ordered from the least to the most likely to change.
pub fn layer_specs(recipe: &Recipe, stack: &Stack) -> Vec<LayerSpec> {
    let mut cuda_layers: Vec<_> = (0..stack.toolkits.len())
        .map(|position| toolkit::toolkit_layer(recipe, stack, position))
        .collect();
    cuda_layers.extend(toolkit::switch_layer(stack));
    cuda_layers.extend(toolkit::samples_layer(recipe, stack));
    cuda_layers.extend(libraries::cudnn_layer(recipe, stack));
    cuda_layers.extend(libraries::nccl_layer(recipe, stack));
    cuda_layers.extend(libraries::tensorrt_layer(recipe, stack));

    let mut specs = vec![system::system_layer(recipe, stack)];
    let has_cuda_wheels = cuda_layers.iter().any(|spec| spec.wheels.is_some());
    let mut environments = Vec::from_iter(conda::conda_layer(recipe, stack));
    if recipe.has_cuda_from_conda()
        && let Some(conda) = environments.first_mut()
    {
        // The toolkit's commands only make links, which is not worth a container of their own.
        conda.after_wheels.append(&mut cuda_layers[0].after_wheels);
    }
    if (has_cuda_wheels || stack.python.is_some()) && python_dir(recipe, stack) == VENV_DIR {
        environments.push(python::interpreter_layer(recipe, stack));
    }
    // The environments must come first if pip or conda installs any of CUDA.
    if has_cuda_wheels || recipe.has_cuda_from_conda() {
        specs.extend(environments.into_iter().chain(cuda_layers));
    } else {
        specs.extend(cuda_layers.into_iter().chain(environments));
    }
    specs.extend(python::triton_layer(recipe, stack));
    specs.extend(packages::packages_layer(recipe, stack));
    specs.extend(packages::cusolver_link_layer(recipe));
    specs.extend(libraries::shared_cudnn_layer(recipe, stack));
    specs.extend(system::apt_layer(recipe));

    // The base image may already list NVIDIA's repository, which would clash with cudabox's entry.
    if recipe.has_cuda_from_base() && specs.iter().any(|spec| spec.uses_nvidia_repository) {
        specs[0]
            .before_debs
            .push(shell!("system.sh", remove_base_cuda_sources).text());
    }
    specs
}

/// Parses a requirement that cudabox has assembled from a validated name and versions.
fn requirement(text: &str) -> Requirement {
    text.parse()
        .expect("a valid name and version range always give a valid requirement")
}

/// Returns a specifier such as `==9.14.*`, or an empty string if any version will do.
fn prefix_specifier(version: Option<impl Display>) -> String {
    version
        .map(|version| format!("=={version}.*"))
        .unwrap_or_default()
}

/// Returns the command that adds `libx.so` links for the libraries whose paths start with `prefix`.
fn link_libraries(prefix: &str) -> String {
    shell!("libraries.sh", link_libraries, prefix = prefix).text()
}

/// Returns the command that removes the maths libraries' `.a` files, unless the recipe keeps them.
fn remove_static_libraries(recipe: &Recipe, folder: &str) -> Option<String> {
    if recipe.cuda.keep_static {
        return None;
    }
    let exceptions = system::KEPT_STATIC_LIBRARIES
        .map(|name| format!("! -name {name}"))
        .join(" ");
    Some(
        shell!(
            "libraries.sh",
            remove_static_libraries,
            folder = folder,
            exceptions = exceptions
        )
        .text(),
    )
}

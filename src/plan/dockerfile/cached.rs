//! Installs a layer from the cache. Its files are mounted and nothing is downloaded. Both the
//! Dockerfile builder and the layer builder run these commands.
//!
//! The cache is cudabox's local store of downloaded packages. The layer builder assembles layers
//! without a Dockerfile. An extension is a Python package that is built from source, such as a
//! PyTorch CUDA extension. A blob is the size and SHA-256 hash of a file, not its content.

use pep440_rs::Version;

use super::install::{
    InstallCommands, LayerRun, add_nvidia_source, installer_debs, layer_commands, pip_install,
    recipe_file_location,
};
use super::{
    APT_INSTALL, ContextContent, ContextInput, DockerfileWriter, INPUTS_DIR, NVIDIA_KEYRING,
    apt_sources, conda,
};
use crate::formats::deb::Origin;
use crate::model::shell::shell;
use crate::model::upstream::NVIDIA_REPOSITORIES;
use crate::plan::layers::Asset;
use crate::plan::lock::Wheel;
use crate::plan::{ImagePlan, Layer, StageOutputs};
use crate::recipe::FileLocation;

/// The folder where a layer's inputs are mounted while its commands run.
pub const MOUNT_DIR: &str = "/mnt";

/// The input that lists the Python modules to compile, each with a zero byte after it.
pub const MODULES_INPUT: &str = "modules";

/// Returns the command that compiles the modules in [`MODULES_INPUT`] with the Python of an
/// environment. Like pip, it skips any that fail.
pub fn compile_command(python_dir: &str) -> String {
    let modules = format!("{MOUNT_DIR}/{MODULES_INPUT}");
    shell!(
        "cached.sh",
        compile_modules,
        modules = modules,
        python_dir = python_dir
    )
    .text()
}

/// Returns the commands that remove the files that would differ between two builds.
pub fn cleanup_commands() -> Vec<String> {
    shell!("cached.sh", clean_up).commands()
}

/// Returns the plan's layers, followed by the extensions, the recipe's apt sources and the patches.
/// The first layer that uses NVIDIA's repository also adds it to apt.
pub fn layers(plan: &ImagePlan, outputs: &StageOutputs) -> Vec<Layer> {
    let mut layers = plan.layers.clone();
    layers.extend(outputs.extensions_layer());
    // The lock has no key if it came from a mirror with its own signature, because that key would
    // not verify the public repository.
    if let Some(key) = &plan.nvidia_key
        && let Some(layer) = layers
            .iter_mut()
            .find(|layer| layer.spec.uses_nvidia_repository)
    {
        let url = format!("{NVIDIA_REPOSITORIES}/{}", plan.os.nvidia_folder(plan.arch));
        layer.spec.assets.push(Asset {
            path: NVIDIA_KEYRING.into(),
            content: key.clone(),
            executable: false,
        });
        layer
            .spec
            .before_debs
            .extend(add_nvidia_source(&url, &plan.os.key_fingerprint));
    }
    layers.extend(apt_sources::layer(plan));
    layers.extend(plan.patches.clone());
    layers
}

/// Returns a layer's commands and the files that they expect under [`MOUNT_DIR`].
pub fn layer_script(layer: &Layer) -> (Vec<String>, Vec<ContextInput>) {
    let mut inputs = Vec::new();
    let (unpack, mut debs) = installer_debs(layer);
    let mut install = InstallCommands {
        debs: unpack.into_iter().collect(),
        ..InstallCommands::default()
    };
    for file in &layer.files {
        let content = match recipe_file_location(layer) {
            Some(FileLocation::Path(path)) => ContextContent::Local(path.clone(), Some(file.blob)),
            _ => ContextContent::Cached(file.blob),
        };
        inputs.push(ContextInput {
            path: format!("files/{}", file.name),
            content,
        });
    }
    for deb in layer
        .debs
        .iter()
        .filter(|deb| deb.source != Origin::Installer)
    {
        inputs.push(ContextInput {
            path: format!("debs/{}.deb", deb.name),
            content: ContextContent::Cached(deb.blob),
        });
    }
    // So far `debs` lists only the debs inside a local installer. Any others are mounted.
    if debs.len() < layer.debs.len() {
        debs.push(format!("{MOUNT_DIR}/debs/*.deb"));
    }
    if !debs.is_empty() {
        // With no sources, apt cannot prefer a download to the file that it is given.
        let options = "--allow-downgrades --allow-change-held-packages \
                       -o Dir::Etc::SourceList=/dev/null -o Dir::Etc::SourceParts=/dev/null";
        install
            .debs
            .push(format!("{APT_INSTALL} {options}\n{}", debs.join("\n")));
    }
    for wheel in &layer.wheels {
        inputs.push(ContextInput {
            path: format!("wheels/{}", wheel.file),
            content: ContextContent::Cached(wheel.blob),
        });
    }
    if !layer.wheels.is_empty() {
        let names: String = layer
            .wheels
            .iter()
            .map(|wheel| format!("\n{}", pip_argument(wheel)))
            .collect();
        install.wheels.push(format!(
            "{} --no-deps --no-index --find-links {MOUNT_DIR}/wheels{names}",
            pip_install(layer)
        ));
    }
    if let Some(environment) = &layer.conda {
        install.debs = conda::cached_commands(environment, &mut inputs);
    }
    let mut commands = layer_commands(layer, install);
    if !commands.is_empty() {
        commands.extend(cleanup_commands());
    }
    (commands, inputs)
}

/// Names a wheel for pip. That is by its version, because `pip freeze` would otherwise print its path.
fn pip_argument(wheel: &Wheel) -> String {
    let in_file_name = wheel.file.as_str().split('-').nth(1);
    let in_file_name = in_file_name.and_then(|text| text.parse::<Version>().ok());
    // pip skips a file whose name has a local version that its metadata lacks, as flash-attn's has.
    if in_file_name.is_some_and(|version| version.is_local() && !wheel.version.is_local()) {
        return format!("{MOUNT_DIR}/wheels/{}", wheel.file);
    }
    format!("{}=={}", wheel.name, wheel.version)
}

/// Adds a layer's files to the build context and returns the `RUN` that mounts and installs them.
pub(super) fn layer_run(writer: &mut DockerfileWriter, layer: &Layer) -> LayerRun {
    let (mut commands, inputs) = layer_script(layer);
    if layer.conda.is_some() {
        commands.splice(..0, conda::extract_commands());
    }
    let name = &layer.spec.name;
    let mount = format!("--mount=type=bind,source={INPUTS_DIR}/{name}.d,target={MOUNT_DIR}");
    let flags = (!inputs.is_empty()).then_some(mount);
    for ContextInput { path, content } in inputs {
        writer.add_input(&format!("{name}.d/{path}"), content);
    }
    LayerRun { flags, commands }
}

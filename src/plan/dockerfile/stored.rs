//! Installs a layer from the cache. Its files are mounted and nothing is downloaded. Both the
//! Dockerfile builder and cudabox's own builder run these commands.

use super::install::{
    InstallCommands, LayerRun, add_nvidia_source, installer_debs, layer_commands, pip_install, recipe_file_location,
};
use super::{APT_INSTALL, Content, DockerfileWriter, INPUTS, Input, NVIDIA_KEYRING, apt_sources};
use crate::formats::deb::Origin;
use crate::model::shell::shell;
use crate::model::upstream::NVIDIA_REPOSITORIES;
use crate::plan::layers::Asset;
use crate::plan::{ImagePlan, Layer, StageOutputs};
use crate::recipe::FileLocation;

/// The folder where a layer's inputs are mounted while its commands run.
// RENAME: MOUNT_DIR
pub const MOUNT: &str = "/mnt";

/// Returns the commands that remove the files that would differ between two builds.
// RENAME: cleanup_commands
pub fn tidying() -> Vec<String> {
    shell!("stored.sh", clean_up).commands()
}

/// Returns the plan's layers, followed by the extensions and the recipe's apt sources. The first
/// layer that uses NVIDIA's repository also adds it to apt.
pub fn layers(plan: &ImagePlan, outputs: &StageOutputs) -> Vec<Layer> {
    let mut layers = plan.layers.clone();
    layers.extend(outputs.extensions_layer());
    // The lock has no key if it came from a mirror with its own signature, because that key would
    // not verify the public repository.
    if let Some(key) = &plan.nvidia_key
        && let Some(layer) = layers.iter_mut().find(|layer| layer.part.uses_nvidia_repository)
    {
        let address = format!("{NVIDIA_REPOSITORIES}/{}", plan.os.nvidia_folder(plan.arch));
        layer.part.assets.push(Asset { path: NVIDIA_KEYRING.into(), content: key.clone(), executable: false });
        layer.part.before_debs.extend(add_nvidia_source(&address, &plan.os.key_fingerprint));
    }
    layers.extend(apt_sources::layer(plan));
    layers
}

/// Returns a layer's commands and the files that they expect under [`MOUNT_DIR`].
// RENAME: layer_script
pub fn script(layer: &Layer) -> (Vec<String>, Vec<Input>) {
    let mut inputs = Vec::new();
    let (unpack, mut debs) = installer_debs(layer);
    let mut install = InstallCommands { debs: unpack.into_iter().collect(), ..InstallCommands::default() };
    for file in &layer.files {
        let content = match recipe_file_location(layer) {
            Some(FileLocation::Path(path)) => Content::Local(path.clone(), Some(file.blob)),
            _ => Content::Stored(file.blob),
        };
        inputs.push(Input { path: format!("files/{}", file.name), content });
    }
    for deb in layer.debs.iter().filter(|deb| deb.source != Origin::Installer) {
        inputs.push(Input { path: format!("debs/{}.deb", deb.name), content: Content::Stored(deb.blob) });
    }
    if debs.len() < layer.debs.len() {
        debs.push(format!("{MOUNT}/debs/*.deb"));
    }
    if !debs.is_empty() {
        // With no sources, apt cannot prefer a download to the file that it is given.
        let options = "--allow-downgrades --allow-change-held-packages \
                       -o Dir::Etc::SourceList=/dev/null -o Dir::Etc::SourceParts=/dev/null";
        install.debs.push(format!("{APT_INSTALL} {options}\n{}", debs.join("\n")));
    }
    for wheel in &layer.wheels {
        inputs.push(Input { path: format!("wheels/{}", wheel.file), content: Content::Stored(wheel.blob) });
    }
    if !layer.wheels.is_empty() {
        // The wheels are installed by name, because `pip freeze` would otherwise print their paths.
        let names: String = layer.wheels.iter().map(|wheel| format!("\n{}=={}", wheel.name, wheel.version)).collect();
        install.wheels.push(format!("{} --no-deps --no-index --find-links {MOUNT}/wheels{names}", pip_install(layer)));
    }
    let mut commands = layer_commands(layer, install);
    if !commands.is_empty() {
        commands.extend(tidying());
    }
    (commands, inputs)
}

/// Adds a layer's files to the build context and returns the `RUN` that mounts and installs them.
pub(super) fn layer_run(writer: &mut DockerfileWriter, layer: &Layer) -> LayerRun {
    let (commands, inputs) = script(layer);
    let name = &layer.part.layer;
    let mount = format!("--mount=type=bind,source={INPUTS}/{name}.d,target={MOUNT}");
    let flags = (!inputs.is_empty()).then_some(mount);
    for Input { path, content } in inputs {
        writer.add_input(&format!("{name}.d/{path}"), content);
    }
    LayerRun { flags, commands }
}

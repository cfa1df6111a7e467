//! Supplies a layer from the store: its files are mounted, and nothing is downloaded. Both builders run this.

use super::{
    APT_INSTALL, Content, Draft, Input, NVIDIA_KEYRING, Run, Supply, commands, installer_debs, nvidia_source,
    own_location, pip_install,
};
use crate::formats::deb::Origin;
use crate::model::upstream::NVIDIA_REPOSITORIES;
use crate::plan::layers::Asset;
use crate::plan::{ImagePlan, Layer, StageOutputs};
use crate::recipe::FileLocation;

/// Where a layer's inputs are while its commands run.
pub const MOUNT: &str = "/mnt";

/// Logs, caches and identities, which differ from one build to the next and which no program needs.
const TIDYING: [&str; 2] = [
    "truncate --no-create --size=0 /etc/machine-id",
    "rm -rf /var/log/*.log /var/log/apt/* /var/lib/dpkg/*-old /var/cache/debconf/*-old /var/cache/apt/*.bin
/var/cache/ldconfig/aux-cache /var/cache/fontconfig/* /var/cache/man/*
/usr/local/share/fonts/.uuid /usr/share/fonts/.uuid /usr/share/fonts/*/.uuid /usr/share/fonts/*/*/.uuid",
];

pub fn tidying() -> Vec<String> {
    TIDYING.map(String::from).into()
}

/// The plan's layers, with NVIDIA's repository added by the first that comes from it.
pub fn layers(plan: &ImagePlan, outputs: &StageOutputs) -> Vec<Layer> {
    let mut layers = plan.layers.clone();
    layers.extend(outputs.extensions_layer());
    // A mirror that signs for itself has no key that would serve for the public repository.
    if let Some((key, layer)) =
        plan.nvidia_key.as_ref().zip(layers.iter_mut().find(|it| it.part.uses_nvidia_repository))
    {
        let address = format!("{NVIDIA_REPOSITORIES}/{}", plan.os.nvidia_folder(plan.arch));
        layer.part.assets.push(Asset { path: NVIDIA_KEYRING.into(), content: key.clone(), executable: false });
        layer.part.before.extend(nvidia_source(&address, &plan.os.key_fingerprint));
    }
    layers.extend(super::apt_sources::layer(plan));
    layers
}

/// A layer's commands, and the files that they expect under [`MOUNT`].
pub fn script(layer: &Layer) -> (Vec<String>, Vec<Input>) {
    let mut inputs = Vec::new();
    let (unpack, mut debs) = installer_debs(layer);
    let mut supply = Supply { first: unpack.into_iter().collect(), ..Supply::default() };
    for file in &layer.files {
        let content = match own_location(layer) {
            Some(FileLocation::Path(path)) => Content::Local(path.clone(), Some(file.blob)),
            _ => Content::Stored(file.blob),
        };
        inputs.push(Input { path: format!("files/{}", file.name), content });
    }
    for deb in layer.debs.iter().filter(|deb| deb.source != Origin::Installer) {
        inputs.push(Input { path: format!("debs/{}.deb", deb.name), content: Content::Stored(deb.blob) });
    }
    debs.extend((debs.len() < layer.debs.len()).then(|| format!("{MOUNT}/debs/*.deb")));
    if !debs.is_empty() {
        // With no sources, apt cannot prefer a download to the file that it is given.
        let options = "--allow-downgrades --allow-change-held-packages -o Dir::Etc::SourceList=/dev/null -o Dir::Etc::SourceParts=/dev/null";
        supply.first.push(format!("{APT_INSTALL} {options}\n{}", debs.join("\n")));
    }
    for wheel in &layer.wheels {
        inputs.push(Input { path: format!("wheels/{}", wheel.file), content: Content::Stored(wheel.blob) });
    }
    if !layer.wheels.is_empty() {
        // By name, since `pip freeze` would repeat a path.
        let names: String = layer.wheels.iter().map(|wheel| format!("\n{}=={}", wheel.name, wheel.version)).collect();
        supply.wheels.push(format!("{} --no-deps --no-index --find-links {MOUNT}/wheels{names}", pip_install(layer)));
    }
    let mut commands = commands(layer, supply);
    commands.extend(if commands.is_empty() { Vec::new() } else { tidying() });
    (commands, inputs)
}

pub(super) fn run(draft: &mut Draft, layer: &Layer) -> Run {
    let ((commands, inputs), name) = (script(layer), &layer.part.layer);
    let mount = format!("--mount=type=bind,source={}/{name}.d,target={MOUNT}", super::INPUTS);
    let flags = (!inputs.is_empty()).then_some(mount);
    for Input { path, content } in inputs {
        draft.input(&format!("{name}.d/{path}"), content);
    }
    (flags, commands)
}

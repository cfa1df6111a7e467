//! Installs the conda environment: links its packages into layers on this machine, and finishes the
//! environment in one container.
//!
//! To link is conda's word for installing a package's files. The container compiles bytecode, runs
//! the packages' post-link scripts and records what activating the environment does. A task is one
//! unit of a build, whose layers are cached together. A `Blob` is the hash and size of a file.

mod bytecode;
mod clashes;
mod link;
mod record;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read};
use std::sync::Arc;

use futures::future::try_join_all;
use serde::Serialize;

pub use link::{CondaGroup, LinkedPackage};

use super::runner::TaskRunner;
use super::snapshotter::{LayerSplit, TaskOutput, container_read_error};
use super::unpack::{UnpackInput, UnpackOutput, Unpacker};
use super::{config, conflicts};
use crate::host::docker::NetworkAccess;
use crate::host::store::Store;
use crate::model::conda::{CONDA_PREFIX, NOARCH_SUBDIR};
use crate::model::{Blob, Cause, Error, Result, SafeName};
use crate::plan::CondaEnvironment;
use crate::plan::dockerfile::cached::{MODULES_INPUT, MOUNT_DIR};
use crate::plan::dockerfile::conda::{ARCHIVES_INPUT, LAYERS_INPUT};
use crate::plan::dockerfile::{ContextContent, ContextInput};
use crate::plan::layers::{ACTIVATION_FILE, Activation, conda_variables};
use crate::plan::lock::CondaPackage;

/// The packages of an environment, divided into layers.
#[derive(Clone, Debug, Serialize)]
pub struct CondaLayers {
    groups: Vec<CondaGroup>,
    install_order: Vec<SafeName>,
}

/// The linked layers of an environment.
struct LinkedEnvironment {
    outputs: Vec<Arc<UnpackOutput>>,
    /// The input that lists the Python modules to compile.
    modules: ContextInput,
}

impl CondaLayers {
    /// Gives each package of at least `min_large_size` bytes a layer. The others share one, which
    /// comes last because it changes most often.
    pub fn new(environment: &CondaEnvironment, min_large_size: u64) -> Self {
        let packages = &environment.packages;
        let (mut large, small): (Vec<_>, Vec<_>) =
            (packages.iter().cloned()).partition(|package| package.blob.size >= min_large_size);
        large.sort_by_key(|package| package.blob.size);
        let is_noarch =
            |it: &CondaPackage| it.noarch.is_some() || it.subdir.as_str() == NOARCH_SUBDIR;
        let group = |packages: Vec<CondaPackage>| CondaGroup {
            // Other layers do not depend on Python's version, so it stays out of their cache key.
            site_packages: environment
                .site_packages()
                .filter(|_| packages.iter().any(is_noarch)),
            packages,
            overrides: Default::default(),
        };
        let lists = large.into_iter().map(|package| vec![package]);
        let lists = lists.chain((!small.is_empty()).then_some(small));
        Self {
            groups: lists.map(group).collect(),
            install_order: packages.iter().map(|it| it.name.clone()).collect(),
        }
    }

    pub fn unpack_inputs(&self) -> Vec<UnpackInput> {
        let groups = self.groups.iter().cloned();
        groups.map(UnpackInput::Conda).collect()
    }

    /// Links the packages, and links again the layers that clash with others.
    async fn link(&self, unpacker: &Unpacker) -> Result<LinkedEnvironment> {
        let jobs = self.unpack_inputs().into_iter();
        let outputs = try_join_all(jobs.map(|input| unpacker.start(input))).await?;
        let mut by_name = BTreeMap::new();
        for (layer, output) in outputs.iter().enumerate() {
            let packages = output.conda_packages.iter();
            by_name.extend(packages.map(|package| (&package.name, (package, layer))));
        }
        let in_order = self.install_order.iter().map(|name| by_name[name]);
        let mut corrections = clashes::corrections(&Vec::from_iter(in_order))?;

        // A group with no overrides is the same job as before.
        let jobs = self.groups.iter().cloned().map(|mut group| {
            let names = group.packages.iter().map(|package| &package.name);
            let overrides = names.filter_map(|name| corrections.overrides.remove_entry(name));
            group.overrides = overrides.collect();
            unpacker.start(UnpackInput::Conda(group))
        });
        let outputs = try_join_all(jobs).await?;
        let modules = BTreeSet::from_iter(corrections.modules).into_iter();
        let text = modules.map(|path| format!("{CONDA_PREFIX}/{path}\0"));
        let modules = ContextInput {
            path: MODULES_INPUT.into(),
            content: ContextContent::Text {
                text: text.collect(),
                executable: false,
            },
        };
        Ok(LinkedEnvironment { outputs, modules })
    }
}

impl LinkedEnvironment {
    fn layers(&self) -> impl Iterator<Item = Blob> {
        let payloads = self.outputs.iter().flat_map(|output| &output.payload);
        payloads.map(|payload| payload.layer)
    }
}

impl TaskRunner<'_, '_> {
    /// Runs the task's script on top of the layers of the packages.
    pub(super) async fn install_conda(&mut self, conda: &CondaLayers) -> Result<TaskOutput> {
        let below = self.take_file_tree().await?;
        if below.has(CONDA_PREFIX.trim_start_matches('/')) {
            return Err(Error::refused(
                Cause::BaseMismatch,
                format!("the base already has {CONDA_PREFIX}, where the `conda` packages would go"),
                "use a base without conda, and list all the packages under `conda`",
            ));
        }
        self.unpack_and_load(conda.unpack_inputs()).await?;
        let linked = conda.link(self.unpacker).await?;
        let layers = Vec::from_iter(linked.layers());

        let mut script = self.task.script.clone();
        let inputs = &mut script.inputs;
        inputs.retain(|input| !input.path.starts_with(ARCHIVES_INPUT));
        inputs.push(linked.modules);
        conflicts::restore_folder_access(&mut script, &linked.outputs, &below);
        let snapshotter = self
            .start_container(&layers, &script, Some(MOUNT_DIR), NetworkAccess::None)
            .await?;
        self.run_script(&snapshotter, &script, NetworkAccess::None)
            .await?;

        let read = |output: &mut dyn Read| {
            let mut bytes = Vec::new();
            io::copy(output, &mut bytes).map_err(container_read_error)?;
            Ok(Activation::parse(&bytes))
        };
        let command = format!("cat {ACTIVATION_FILE}");
        let activation = snapshotter.container.pipe(Vec::new(), &command, read);
        let activation = activation.await?;
        let mut variables = script.variables;
        variables.extend(conda_variables());
        let mut environment = config::environment(&self.stack.image_config, &variables);
        activation.apply(&mut environment);

        let output = self.commit(snapshotter, LayerSplit::Single).await?;
        Ok(TaskOutput {
            environment: Some(environment),
            ..output.with_layers_below(layers)
        })
    }
}

/// Replaces the archives among a Dockerfile's inputs with the linked layers, which BuildKit
/// extracts. The archives must be in the cache.
pub async fn link_inputs(
    store: &Store,
    environment: &CondaEnvironment,
    inputs: &mut Vec<ContextInput>,
) -> Result<()> {
    let folder_of = |input: &ContextInput| {
        let (folder, _) = input.path.split_once(ARCHIVES_INPUT)?;
        Some(folder.to_owned())
    };
    let Some(folder) = inputs.iter().find_map(folder_of) else {
        return Ok(());
    };
    inputs.retain(|input| folder_of(input).is_none());
    let unpacker = Unpacker::new(store.clone(), Default::default());
    let layers = CondaLayers::new(environment, super::task::LARGE_PACKAGE_BYTES);
    let linked = layers.link(&unpacker).await?;
    for (position, layer) in linked.layers().enumerate() {
        inputs.push(ContextInput {
            path: format!("{folder}{LAYERS_INPUT}/{position:04}.tar"),
            content: ContextContent::Cached(layer),
        });
    }
    inputs.push(ContextInput {
        path: format!("{folder}{MODULES_INPUT}"),
        ..linked.modules
    });
    Ok(())
}

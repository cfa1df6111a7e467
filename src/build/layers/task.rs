//! Divides a plan, which lists the layers and steps of one image, into tasks. A task is one unit of
//! the build. It contains everything that determines its layers, and its cache key is a hash of
//! that.
//!
//! A recipe is the user's YAML description of an image. A step is one of the user's own
//! instructions, such as `run` or `copy`. An asset is a small file that cudabox itself writes into
//! the image. To bootstrap is to create the base image from debs. A `Blob` is the hash and size of
//! a file, not its content.

use std::cmp::Reverse;

use super::conda::CondaLayers;
use super::deb::{DebInput, SplitOptions, likely_extra_parts};
use super::order::LoweringRule;
use super::python_first::move_python_first;
use super::time_window::{FileOrigin, HostFile, TimeWindow};
use super::unpack::UnpackInput;
use super::wheel::WheelGroup;
use super::{LAYER_FORMAT_VERSION, steps};
use crate::build::bootstrap;
use crate::build::inputs::{self, FileHashes};
use crate::build::ownership::LAST_LAYER_TITLE;
use crate::formats::deb::Origin;
use crate::model::{Blob, CacheKey, Ident, Result};
use crate::plan::dockerfile::{ContextContent, ContextInput, cached};
use crate::plan::layers::{Asset, DuplicateLibraries, LOCAL_LAYER};
use crate::plan::lock::Deb;
use crate::plan::{ImagePlan, Layer, StageOutputs};
use crate::recipe::EnvValue;

/// A package of this size gets a layer of its own, which every image with that package shares.
pub const LARGE_PACKAGE_BYTES: u64 = 10_000_000;
/// The same for a deb. It is lower, because a file that is left to dpkg costs several times more.
const LARGE_DEB_BYTES: u64 = 5_000_000;
/// The layer count beyond which large packages no longer get their own layers, because images built
/// on this one need layers too.
const LAYER_BUDGET: usize = 90;
/// The folder where a step's inputs are mounted. It is not `/mnt`, because a step may write there.
pub const STEP_MOUNT: &str = "/.cudabox";

/// Environment variables in the order in which they are set.
pub type EnvAssignments = Vec<(String, EnvValue)>;

/// One unit of the build, whose layers are cached together.
pub struct Task {
    /// The line in the image's history.
    pub title: String,
    pub key: CacheKey,
    pub kind: TaskKind,
    pub script: TaskScript,
    /// Where the task's files come from. It is set only for the recipe's steps.
    pub origin: Option<FileOrigin>,
    /// The mtimes that a step's files may have. It is assigned once the base has been inspected.
    pub window: Option<TimeWindow>,
    /// How many of the task's first packages, or groups of wheels, may have their layers lowered
    /// below those of earlier scripts (see `order.rs`).
    pub lowered_count: usize,
}

/// What a task does.
#[derive(Debug, serde::Serialize)]
pub enum TaskKind {
    /// Creates the base from its packages.
    Bootstrap(Vec<DebInput>),
    /// Runs a layer's install script, which may call dpkg or any other installer, with these debs.
    Packages(Vec<DebInput>),
    /// Unpacks wheels directly. The task's script installs them with pip instead, and is used when
    /// the environment already has some of these projects.
    Wheels(Vec<WheelGroup>, Option<DuplicateLibraries>),
    /// Links conda packages directly, and runs the task's script on top of them.
    Conda(CondaLayers),
    /// Writes cudabox's own files, with no container.
    Files(Vec<Asset>),
    /// Runs a step that needs no network, such as a copy, a download or creating a user.
    Copy,
    /// Copies files from another image.
    CopyFrom,
    /// Runs one of the recipe's `run` steps.
    Run {
        folder: Option<String>,
        secrets: Vec<Ident>,
    },
}

/// The commands that a task runs in its container, and the files that they read.
#[derive(Clone, Default)]
pub struct TaskScript {
    pub commands: Vec<String>,
    pub variables: EnvAssignments,
    pub inputs: Vec<ContextInput>,
    /// The hashes of the copied files, to detect a file that changes before it is sent.
    pub hashes: FileHashes,
}

/// A task whose inputs have not been hashed yet.
pub struct TaskSpec {
    title: String,
    kind: TaskKind,
    script: TaskScript,
    lowered_count: usize,
}

impl Task {
    /// Computes the task's key, which reads every file that it copies.
    pub fn new(
        TaskSpec {
            title,
            kind,
            mut script,
            lowered_count,
        }: TaskSpec,
    ) -> Result<Self> {
        let instructions = (
            LAYER_FORMAT_VERSION,
            &kind,
            &script.commands,
            &script.variables,
        );
        let (key, hashes) = inputs::key_and_file_hashes(instructions, &script.inputs)?;
        let origin = match (&kind, script.inputs.first().map(|input| &input.content)) {
            (TaskKind::Copy, Some(ContextContent::LocalFiles(copied))) => {
                let files = copied.entries.iter().zip(copied.modification_times()?).map(
                    |((entry, _), modified)| {
                        Some(HostFile {
                            modified: modified?,
                            size: hashes.size(&copied.source(entry))?,
                        })
                    },
                );
                Some(FileOrigin::Copy(files.collect()))
            }
            (TaskKind::CopyFrom, _) => Some(FileOrigin::Image),
            (TaskKind::Copy | TaskKind::Run { .. }, _) => Some(FileOrigin::Script),
            _ => None,
        };
        script.hashes = hashes;
        Ok(Self {
            key,
            title,
            kind,
            script,
            origin,
            window: None,
            lowered_count,
        })
    }

    /// Returns the title to show to the user.
    pub fn display_title(&self) -> &str {
        if self.title == LAST_LAYER_TITLE {
            "The recipe and its lock"
        } else {
            &self.title
        }
    }

    /// Returns whether the task installs the packages in local folders.
    pub fn is_local(&self) -> bool {
        matches!(&self.kind, TaskKind::Wheels(groups, _) if groups.iter().any(|group| group.is_local))
    }

    pub fn debs(&self) -> &[DebInput] {
        match &self.kind {
            TaskKind::Bootstrap(debs) | TaskKind::Packages(debs) => debs,
            _ => &[],
        }
    }

    /// Returns whether the task may replace the image's Python. Any step may, and so may a deb
    /// with `python` in its name.
    pub fn may_change_python(&self) -> bool {
        let is_of_python = |deb: &DebInput| deb.name.as_str().contains("python");
        self.origin.is_some() || self.debs().iter().any(is_of_python)
    }

    pub fn is_run(&self) -> bool {
        matches!(self.kind, TaskKind::Run { .. })
    }

    /// Returns the files that the task needs, in the order in which to download them. The largest
    /// comes first, because it may take longer to unpack than all the rest. Those follow from the
    /// smallest up, which is the order in which Docker loads them.
    pub fn downloads(&self) -> Vec<Blob> {
        let cached_blob = |input: &ContextInput| {
            if let ContextContent::Cached(blob) = input.content {
                Some(blob)
            } else {
                None
            }
        };
        let mut blobs: Vec<_> = self.script.inputs.iter().filter_map(cached_blob).collect();
        blobs.sort_by_key(|blob| blob.size);
        let largest = blobs.pop();
        largest.into_iter().chain(blobs).collect()
    }

    pub fn secrets(&self) -> &[Ident] {
        if let TaskKind::Run { secrets, .. } = &self.kind {
            secrets
        } else {
            &[]
        }
    }

    /// Returns the packages that can be unpacked before the layers below exist.
    pub fn packages_to_unpack_early(&self) -> Vec<UnpackInput> {
        match &self.kind {
            TaskKind::Bootstrap(debs) | TaskKind::Packages(debs) => {
                debs.iter().cloned().map(UnpackInput::Deb).collect()
            }
            // With duplicate libraries, the wheels' layers depend on the files of the image below.
            TaskKind::Wheels(groups, None) => {
                groups.iter().cloned().map(UnpackInput::Wheels).collect()
            }
            TaskKind::Conda(conda) => conda.unpack_inputs(),
            _ => Vec::new(),
        }
    }
}

/// Returns the variables that the image adds to its base's environment, in order. Those of the conda
/// layer and the layers below it are left out, because the conda task's output has them.
pub fn variables(plan: &ImagePlan) -> EnvAssignments {
    let conda_position = plan.layers.iter().position(|layer| layer.conda.is_some());
    plan.layers[conda_position.map_or(0, |position| position + 1)..]
        .iter()
        .flat_map(|layer| &layer.spec.env)
        .chain(&plan.runtime_env)
        .chain(&plan.recipe_env)
        .cloned()
        .collect()
}

/// Returns a plan's tasks, in the order of their layers. `outputs` contains the compiled wheels and
/// the files that were read from other images.
pub fn specs(plan: &ImagePlan, outputs: &StageOutputs) -> Vec<TaskSpec> {
    let min_own_layer_size = min_size_within_layer_budget(plan, outputs);
    let mut specs = Vec::new();

    if let Some(base) = &plan.bootstrap {
        specs.push(TaskSpec {
            title: bootstrap::title(plan.os),
            // With a minimum size of `u64::MAX`, none of the base's debs gets its own layer.
            kind: TaskKind::Bootstrap(deb_inputs(plan, &base.debs, u64::MAX)),
            script: TaskScript {
                commands: bootstrap::commands(),
                inputs: bootstrap::inputs(&base.debs),
                ..TaskScript::default()
            },
            lowered_count: 0,
        });
    }

    let mut earlier_variables = EnvAssignments::new();
    let mut lowering = LoweringRule::new(min_own_layer_size.max(LARGE_PACKAGE_BYTES));
    let mut layers = cached::layers(plan, outputs);
    if let Some(shared) = &plan.python_first {
        move_python_first(&mut layers, shared);
    }
    for layer in layers {
        if let Some(mut spec) = layer_spec(plan, &layer, &earlier_variables, min_own_layer_size) {
            spec.lowered_count = lowering.lowered_count(&layer, &spec.kind);
            specs.push(spec);
        }
        earlier_variables.extend(layer.spec.env);
        if layer.conda.is_some() {
            earlier_variables.clear();
        }
    }

    let files = |title: &str, assets| TaskSpec {
        title: title.to_owned(),
        kind: TaskKind::Files(assets),
        script: TaskScript::default(),
        lowered_count: 0,
    };
    if let Some(base) = &plan.bootstrap {
        specs.push(files("apt's sources", vec![base.sources_list.clone()]));
    }
    for (title, _, step) in plan.titled_steps() {
        let (kind, script) = steps::translate(plan, outputs, step);
        specs.push(TaskSpec {
            title,
            kind,
            script,
            lowered_count: 0,
        });
    }
    for layer in outputs.layers_after_steps() {
        specs.extend(layer_spec(
            plan,
            &layer,
            &earlier_variables,
            min_own_layer_size,
        ));
    }
    // The records are the files that describe the image, such as its recipe and its lock file.
    specs.push(files(LAST_LAYER_TITLE, outputs.records(plan)));
    specs
}

/// Returns the task that installs a layer, unless the layer has nothing to do.
fn layer_spec(
    plan: &ImagePlan,
    layer: &Layer,
    variables: &EnvAssignments,
    min_own_layer_size: u64,
) -> Option<TaskSpec> {
    let min_large_size = min_own_layer_size.max(LARGE_PACKAGE_BYTES);
    let mut script = TaskScript {
        variables: variables.clone(),
        ..TaskScript::default()
    };
    for asset in &layer.spec.assets {
        script.add_asset(asset);
    }
    let (commands, inputs) = cached::layer_script(layer);
    script.commands.extend(commands);
    script.inputs.extend(inputs);

    let kind = if let Some(conda) = &layer.conda {
        TaskKind::Conda(CondaLayers::new(conda, min_large_size))
    } else if layer.is_only_wheels() {
        TaskKind::Wheels(
            wheel_groups(plan, layer, min_large_size),
            layer.duplicate_libraries.clone(),
        )
    } else {
        let min_deb_size = min_own_layer_size.max(LARGE_DEB_BYTES);
        TaskKind::Packages(deb_inputs(plan, &layer.debs, min_deb_size))
    };
    (!script.commands.is_empty()).then(|| TaskSpec {
        title: layer.spec.title.clone(),
        kind,
        script,
        lowered_count: 0,
    })
}

/// Returns the size that packages must have to get their own layers, if the image is to stay within
/// the [`LAYER_BUDGET`].
fn min_size_within_layer_budget(plan: &ImagePlan, outputs: &StageOutputs) -> u64 {
    // This layer installs the wheels of extensions, which are Python packages with CUDA code.
    let extensions = outputs.extensions_layer();
    let layers: Vec<_> = plan.layers.iter().chain(&extensions).collect();
    let debs = layers
        .iter()
        .flat_map(|layer| &layer.debs)
        .map(|deb| deb.blob.size);
    let extra_parts = debs
        .clone()
        .map(likely_extra_parts)
        .fold(0, usize::saturating_add);
    let wheels = layers
        .iter()
        .filter(|layer| layer.is_only_wheels())
        .flat_map(|layer| &layer.wheels);
    let mut sizes: Vec<_> = debs.chain(wheels.map(|wheel| wheel.blob.size)).collect();
    sizes.extend(plan.conda_packages().map(|package| package.blob.size));
    sizes.sort_by_key(|size| Reverse(*size));
    // A bootstrapped base has two layers: its packages and apt's sources.
    let base_layer_count = plan.base.as_ref().map_or(2, |base| base.layers.len());
    // Each planned layer may become two, each step adds one, and the recipe's copy adds the last.
    let spare_layers =
        LAYER_BUDGET.saturating_sub(base_layer_count + 2 * layers.len() + plan.steps.len() + 1);
    sizes
        .get(spare_layers.saturating_sub(extra_parts))
        .map_or(0, |size| size.saturating_add(1))
}

/// Returns the debs to unpack. The smallest come first, so that Docker can load their layers while
/// the largest are still unpacking.
fn deb_inputs(plan: &ImagePlan, debs: &[Deb], min_large_size: u64) -> Vec<DebInput> {
    let input = |deb: &Deb| DebInput {
        name: deb.name.clone(),
        blob: deb.blob,
        split: (deb.blob.size >= min_large_size)
            .then(|| SplitOptions::new(deb.blob.size, plan.keeps_static)),
    };
    let mut inputs: Vec<_> = debs
        .iter()
        // An `Installer` deb is inside a `.deb` file that the recipe supplies.
        .filter(|deb| deb.source != Origin::Installer)
        .map(input)
        .collect();
    inputs.sort_by_key(|input| input.blob.size);
    inputs
}

/// Groups wheels into layers. Each large wheel gets its own. The small ones share a layer, which
/// comes last because it changes most often.
fn wheel_groups(plan: &ImagePlan, layer: &Layer, min_large_size: u64) -> Vec<WheelGroup> {
    let (mut large, small): (Vec<_>, Vec<_>) = layer
        .wheels
        .iter()
        .partition(|wheel| wheel.blob.size >= min_large_size);
    large.sort_by_key(|wheel| wheel.blob.size);
    let mut groups: Vec<_> = large
        .into_iter()
        .map(|wheel| WheelGroup::new(&[wheel], &plan.python))
        .collect();
    if !small.is_empty() {
        groups.push(WheelGroup::new(&small, &plan.python));
    }
    for group in &mut groups {
        group.python_dir = plan.python_dir;
        group.is_local = layer.spec.name == LOCAL_LAYER;
    }
    groups
}

impl TaskScript {
    /// Adds an asset as an input, and the command that puts it in place.
    fn add_asset(&mut self, asset: &Asset) {
        let path = format!("assets/{}", self.inputs.len());
        let mode = if asset.executable { 755 } else { 644 };
        self.commands.push(format!(
            "install -D -m {mode} {}/{path} {}",
            cached::MOUNT_DIR,
            asset.path
        ));
        self.inputs.push(ContextInput {
            path,
            content: ContextContent::Text {
                text: asset.content.clone(),
                executable: false,
            },
        });
    }
}

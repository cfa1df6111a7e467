//! A plan as the layer builder's tasks. What is in a task decides its layers, and so is its key.

use std::cmp::Reverse;
use std::path::PathBuf;

use super::deb::{DebInput, Placing};
use super::times::{Original, Slot, Source};
use super::unpack::Unpack;
use super::wheel::WheelGroup;
use super::{LAYOUT, steps};
use crate::build::bootstrap;
use crate::build::inputs::{self, Hashed};
use crate::build::names::LAST_TITLE;
use crate::formats::deb::Origin;
use crate::model::{Blob, CacheKey, Ident, Result};
use crate::plan::dockerfile::{Content, Input, stored};
use crate::plan::layers::{Asset, DuplicateLibraries};
use crate::plan::lock::Deb;
use crate::plan::{ImagePlan, Layer, StageOutputs};
use crate::recipe::EnvValue;

/// A package of this size gets a layer of its own, which every image with that package shares.
const LARGE_PACKAGE: u64 = 10_000_000;
/// Large packages get no layers beyond this many, since whoever builds on the image needs some too.
const MAX_LAYERS: usize = 90;
/// A step may write anywhere, `/mnt` included.
pub const STEP_MOUNT: &str = "/.cudabox";

pub type Variables = Vec<(String, EnvValue)>;

pub struct Task {
    pub title: String,
    pub key: CacheKey,
    pub work: Work,
    pub script: Script,
    /// Only steps have these two. The slot is there once the base has been seen.
    pub source: Option<Source>,
    pub slot: Option<Slot>,
}

#[derive(Debug, serde::Serialize)]
pub enum Work {
    Bootstrap(Vec<DebInput>),
    /// A part of any route.
    Packages(Vec<DebInput>),
    /// The script is pip's way to the same end, for an environment that already has some of these.
    Wheels(Vec<WheelGroup>, Option<DuplicateLibraries>),
    Files(Vec<Asset>),
    Copy,
    /// A copy from another image.
    CopyFrom,
    Run {
        folder: Option<String>,
        secrets: Vec<Ident>,
    },
}

#[derive(Clone, Default)]
pub struct Script {
    pub commands: Vec<String>,
    pub variables: Variables,
    pub inputs: Vec<Input>,
    pub hashed: Hashed,
}

type Draft = (String, Work, Script);

impl Task {
    /// Reads the files that the task copies.
    pub fn keyed((title, work, mut script): Draft) -> Result<Self> {
        let instructions = (LAYOUT, &work, &script.commands, &script.variables);
        let (key, hashed) = inputs::key_and_files(instructions, &script.inputs)?;
        let source = match (&work, script.inputs.first().map(|input| &input.content)) {
            (Work::Copy, Some(Content::LocalFiles(copied))) => {
                let original = |((entry, _), written): (&(PathBuf, _), Option<_>)| {
                    Some(Original { written: written?, size: hashed.size(&copied.source(entry))? })
                };
                Some(Source::Copy(copied.entries.iter().zip(copied.times()?).map(original).collect()))
            }
            (Work::CopyFrom, _) => Some(Source::Image),
            (Work::Copy | Work::Run { .. }, _) => Some(Source::Script),
            _ => None,
        };
        script.hashed = hashed;
        Ok(Self { key, title, work, script, source, slot: None })
    }

    pub fn is_run(&self) -> bool {
        matches!(self.work, Work::Run { .. })
    }

    /// The largest first, since they take longest to unpack.
    pub fn downloads(&self) -> Vec<Blob> {
        let stored = |input: &Input| if let Content::Stored(blob) = input.content { Some(blob) } else { None };
        let mut blobs: Vec<_> = self.script.inputs.iter().filter_map(stored).collect();
        blobs.sort_by_key(|blob| Reverse(blob.size));
        blobs
    }

    pub fn secrets(&self) -> &[Ident] {
        if let Work::Run { secrets, .. } = &self.work { secrets } else { &[] }
    }

    /// What can be unpacked before the layers below exist.
    pub fn known_ahead(&self) -> Vec<Unpack> {
        match &self.work {
            Work::Bootstrap(debs) | Work::Packages(debs) => debs.iter().cloned().map(Unpack::Deb).collect(),
            Work::Wheels(groups, None) => groups.iter().cloned().map(Unpack::Wheels).collect(),
            _ => Vec::new(),
        }
    }
}

/// All that the image adds to its base's environment, in order.
pub fn variables(plan: &ImagePlan) -> Variables {
    plan.layers
        .iter()
        .flat_map(|layer| &layer.part.env)
        .chain(&plan.runtime_env)
        .chain(&plan.own_env)
        .cloned()
        .collect()
}

pub fn drafts(plan: &ImagePlan, outputs: &StageOutputs) -> Vec<Draft> {
    let (mut drafts, least) = (Vec::new(), least_large(plan, outputs));
    if let Some(base) = &plan.bootstrap {
        let script =
            Script { commands: bootstrap::commands(), inputs: bootstrap::inputs(&base.debs), ..Script::default() };
        drafts.push((bootstrap::title(plan.os), Work::Bootstrap(deb_orders(plan, &base.debs, u64::MAX)), script));
    }
    let mut earlier = Variables::new();
    for layer in stored::layers(plan, outputs) {
        let mut script = Script { variables: earlier.clone(), ..Script::default() };
        layer.part.assets.iter().for_each(|asset| script.install(asset));
        let (commands, inputs) = stored::script(&layer);
        script.commands.extend(commands);
        script.inputs.extend(inputs);
        let work = match layer.is_only_wheels() {
            true => Work::Wheels(wheel_orders(plan, &layer, least), layer.twins.clone()),
            false => Work::Packages(deb_orders(plan, &layer.debs, least)),
        };
        drafts.extend((!script.commands.is_empty()).then(|| (layer.part.title.clone(), work, script)));
        earlier.extend(layer.part.env);
    }
    let files = |title: &str, assets| (title.to_owned(), Work::Files(assets), Script::default());
    drafts.extend(plan.bootstrap.as_ref().map(|base| files("apt's sources", vec![base.sources_list.clone()])));
    drafts.extend(plan.titled_steps().map(|(title, _, step)| {
        let (work, script) = steps::draft(plan, outputs, step);
        (title, work, script)
    }));
    drafts.push(files(LAST_TITLE, outputs.records(plan)));
    drafts
}

/// [`LARGE_PACKAGE`], or more if that would make too many layers.
fn least_large(plan: &ImagePlan, outputs: &StageOutputs) -> u64 {
    let extensions = outputs.extensions_layer();
    let layers: Vec<_> = plan.layers.iter().chain(&extensions).collect();
    let debs = layers.iter().flat_map(|layer| &layer.debs).map(|deb| deb.blob.size);
    let wheels = layers.iter().filter(|layer| layer.is_only_wheels()).flat_map(|layer| &layer.wheels);
    let mut sizes: Vec<_> = debs.chain(wheels.map(|wheel| wheel.blob.size)).collect();
    sizes.sort_by_key(|size| Reverse(*size));
    let base = plan.base.as_ref().map_or(2, |base| base.layers.len());
    let spare = MAX_LAYERS.saturating_sub(base + 2 * layers.len() + plan.steps.len() + 1);
    sizes.get(spare).map_or(0, |size| size.saturating_add(1)).max(LARGE_PACKAGE)
}

/// The smallest first, so that the engine can load them while the largest are still unpacking.
fn deb_orders(plan: &ImagePlan, debs: &[Deb], least: u64) -> Vec<DebInput> {
    let order = |deb: &Deb| DebInput {
        name: deb.name.clone(),
        blob: deb.blob,
        placing: (deb.blob.size >= least).then_some(Placing { keeps_static: plan.keeps_static }),
    };
    let mut orders: Vec<_> = debs.iter().filter(|deb| deb.source != Origin::Installer).map(order).collect();
    orders.sort_by_key(|order| order.blob.size);
    orders
}

/// The small ones share a layer, which is the last because it changes most.
fn wheel_orders(plan: &ImagePlan, layer: &Layer, least: u64) -> Vec<WheelGroup> {
    let (mut large, small): (Vec<_>, Vec<_>) = layer.wheels.iter().partition(|wheel| wheel.blob.size >= least);
    large.sort_by_key(|wheel| wheel.blob.size);
    let groups = large.into_iter().map(|wheel| vec![wheel]).chain((!small.is_empty()).then_some(small));
    groups.map(|wheels| WheelGroup::new(&wheels, &plan.python)).collect()
}

impl Script {
    fn install(&mut self, asset: &Asset) {
        let (path, mode) = (format!("assets/{}", self.inputs.len()), if asset.executable { 755 } else { 644 });
        self.commands.push(format!("install -D -m {mode} {}/{path} {}", stored::MOUNT, asset.path));
        self.inputs.push(Input { path, content: Content::Text { text: asset.content.clone(), executable: false } });
    }
}

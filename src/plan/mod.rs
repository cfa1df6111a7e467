//! An image as plain data: its layers in order, and what goes into each. Rendering and building read only this.

mod build_plan;
mod copied;
pub mod dockerfile;
mod dockerignore;
mod extensions;
mod git_version;
pub mod layers;
pub mod lock;
mod locked_recipe;
pub mod public_sources;
mod ranks;
mod stage_outputs;
mod steps;

use std::collections::BTreeMap;
use std::path::Path;

use jiff::Timestamp;

pub use build_plan::{BuildPlan, Compilation, ImageBuild};
pub use copied::{LocalFileKind, LocalFiles};
pub use dockerignore::{Decision, Dockerignore};
pub use extensions::Extension;
pub use locked_recipe::LockedRecipe;
pub use stage_outputs::{ImageCopy, ImageFiles, StageOutputs};
pub use steps::Step;

use crate::check::{self, Stack};
use crate::formats::wheel::Platform;
use crate::model::facts::{Arch, Distro, Framework};
use crate::model::version::PythonVersion;
use crate::model::{Error, Ident, ImageRef, Result};
use crate::plan::layers::{Asset, BASE_LAYER, DuplicateLibraries, EXTENSIONS_LAYER, LayerSpec, VENV_LAYER};
use crate::plan::lock::{Deb, File, Lock, LockedBase, Wheel};
use crate::recipe::{AptSource, Base, EXTENSIONS_STAGE, EnvValue, ImageSettings, Recipe};

#[derive(Clone)]
pub struct ImagePlan {
    pub headline: String,
    pub os: &'static Distro,
    pub arch: Arch,
    /// What a Dockerfile starts from, which for a bootstrapped image is the distro's own.
    pub base_image: ImageRef,
    pub base: Option<LockedBase>,
    pub bootstrap: Option<Bootstrap>,
    pub is_locked: bool,
    /// The lock's, so that it does not depend on the day of the build.
    pub created: Timestamp,
    pub labels: BTreeMap<String, String>,
    pub nvidia_key: Option<String>,
    /// Each with its key, if there is a lock.
    pub apt_sources: Vec<(AptSource, Option<String>)>,
    pub python: PythonVersion,
    /// The platform for which the locked wheels are downloaded.
    pub platform: Platform,
    pub keeps_static: bool,
    pub layers: Vec<Layer>,
    /// They come after every layer.
    pub extensions: Vec<Extension>,
    pub runtime_env: Vec<(String, EnvValue)>,
    pub own_env: Vec<(String, EnvValue)>,
    pub steps: Vec<Step>,
    pub image: ImageSettings,
    /// The recipe and its lock.
    pub records: Vec<Asset>,
}

impl ImagePlan {
    /// The rest of this plan, for a base that already has its packages.
    pub fn after_packages(&self) -> Self {
        Self { layers: Vec::new(), apt_sources: Vec::new(), bootstrap: None, ..self.clone() }
    }

    /// Every deb that the image installs.
    pub fn debs(&self) -> impl Iterator<Item = &Deb> {
        let of_base = self.bootstrap.iter().flat_map(|bootstrap| &bootstrap.debs);
        of_base.chain(self.layers.iter().flat_map(|layer| &layer.debs))
    }

    pub fn runs_commands(&self) -> bool {
        self.steps.iter().any(|step| matches!(step, Step::Run { .. }))
    }
}

#[derive(Clone)]
pub struct Bootstrap {
    pub debs: Vec<Deb>,
    pub sources_list: Asset,
}

/// A part, with its locked files if there is a lock.
#[derive(Clone, Default)]
pub struct Layer {
    pub part: LayerSpec,
    pub debs: Vec<Deb>,
    pub wheels: Vec<Wheel>,
    pub files: Vec<File>,
    pub twins: Option<DuplicateLibraries>,
}

impl Layer {
    /// Whether it is nothing but ready-made wheels for the environment.
    pub fn is_only_wheels(&self) -> bool {
        VENV_SHARES[..3].iter().any(|(share, _)| *share == self.part.layer) || self.part.layer == EXTENSIONS_LAYER
    }
}

/// Where an image lists the programs that came from its stages, for `verify`.
pub const PROGRAMS: &str = "/usr/share/cudabox/programs";

/// The stages that the image needs, however indirectly, each after those that it needs.
pub fn stages(recipe: &Recipe, lock: Option<&Lock>, skip: Option<&Path>) -> Result<Vec<(Ident, ImagePlan)>> {
    let stage = |(name, stage): (&Ident, Recipe)| {
        let lock = lock.map(|lock| lock.stage(name)).transpose()?;
        let verdict = lock.map_or_else(|| check::check(&stage), |lock| lock.verdict(&stage));
        Ok((name.clone(), plan(&stage, &verdict.stack, lock, skip)?))
    };
    let is_used = recipe.with_stages().flat_map(|it| &it.extensions).any(|it| it.in_stage)
        || lock.into_iter().flat_map(Lock::with_stages).flat_map(Lock::unasked).any(|it| it.in_stage);
    let name = Ident::known(EXTENSIONS_STAGE);
    let compiler = lock.map_or_else(|| recipe.stage(EXTENSIONS_STAGE), |lock| lock.compiler_stage(recipe));
    let compiler = compiler.filter(|_| is_used).map(|stage| (&name, stage)).into_iter();
    compiler.chain(recipe.each_stage().filter(|(name, _)| recipe.needs_stage(name))).map(stage).collect()
}

/// What the `copy` steps take, of the recipe and of the stages that it needs.
pub fn copies(recipe: &Recipe) -> Result<Vec<LocalFiles>> {
    let stages = recipe.stages.iter().filter(|stage| recipe.needs_stage(&stage.name)).map(|stage| &stage.recipe);
    let mut copies = Vec::new();
    for recipe in stages.chain([recipe]) {
        for step in steps::steps(recipe, None, None)? {
            if let Step::Copy { from, .. } = step {
                copies.push(from);
            }
        }
    }
    Ok(copies)
}

/// `skip` is a folder that no `copy` step takes: the one being written.
pub fn plan(recipe: &Recipe, stack: &Stack, lock: Option<&Lock>, skip: Option<&Path>) -> Result<ImagePlan> {
    let parts = layers::parts(recipe, stack);
    if let Some(lock) = lock {
        refuse_stray_layers(lock, &parts, recipe)?;
    }
    let layers = parts.into_iter().flat_map(|part| match lock {
        Some(lock) => locked(part, lock, stack),
        None => {
            let twins =
                (part.layer == VENV_LAYER && !stack.frameworks.is_empty()).then(|| DuplicateLibraries::of(stack));
            vec![Layer { part, twins, ..Layer::default() }]
        }
    });
    let record = |path: &str, content| Asset { path: path.into(), content, executable: false };
    let mut records = vec![record("/usr/share/cudabox/recipe.yaml", recipe.record())];
    records.extend(lock.map(|lock| record("/usr/share/cudabox/recipe.yaml.lock", recorded(lock).to_text())));
    let base = lock.and_then(|lock| lock.base.clone());
    let keyed = |source: &AptSource| {
        let key =
            |lock: &Lock| lock.apt_keys.get(&source.name).cloned().ok_or_else(|| Lock::lacks("an apt source's key"));
        Ok((source.clone(), lock.map(key).transpose()?))
    };
    let unlocked = || stack.toolkits.iter().map(|toolkit| toolkit.version.series());
    Ok(ImagePlan {
        headline: lock.map_or_else(|| format!("CUDA {}", crate::model::listed(unlocked(), "and")), Lock::headline),
        created: lock.map(|lock| lock.date).unwrap_or_default(),
        labels: lock.map(|lock| labels(recipe, stack, lock)).unwrap_or_default(),
        python: stack.python.as_ref().map_or(&recipe.os.python_default, |python| &python.version).series(),
        platform: recipe
            .platform(lock.and_then(|lock| lock.stack.python.as_ref()).unwrap_or(&recipe.os.python_default)),
        keeps_static: recipe.cuda.keep_static,
        os: recipe.os,
        arch: recipe.arch,
        base_image: base
            .as_ref()
            .map(|base| base.image.clone())
            .or(recipe.base_image())
            .unwrap_or_else(|| ImageRef::known(recipe.os.official_image())),
        base,
        bootstrap: lock.filter(|_| recipe.base == Base::Bootstrap).map(|lock| Bootstrap {
            debs: lock.debs.iter().filter(|deb| deb.layer == BASE_LAYER).cloned().collect(),
            sources_list: record(
                "/etc/apt/sources.list",
                public_sources::public_sources(recipe.os, recipe.arch, lock.date),
            ),
        }),
        is_locked: lock.is_some(),
        nvidia_key: lock.and_then(|lock| lock.nvidia_key.clone()),
        apt_sources: recipe.apt_sources.iter().map(keyed).collect::<Result<_>>()?,
        layers: layers.collect(),
        extensions: extensions::extensions(recipe, stack, lock)?,
        runtime_env: layers::runtime_variables(recipe, stack),
        own_env: recipe.env.clone(),
        steps: steps::steps(recipe, lock, skip)?,
        image: recipe.image.clone(),
        records,
    })
}

/// The lock as the image holds it. Of the stages, only that of the extensions has a part in the image's packages.
fn recorded(lock: &Lock) -> Lock {
    let mut lock = lock.clone();
    lock.stages.retain(|name, _| name.as_str() == EXTENSIONS_STAGE);
    lock
}

/// The recipe's name is not among them, since it may be only the name of a file.
fn labels(recipe: &Recipe, stack: &Stack, lock: &Lock) -> BTreeMap<String, String> {
    let (cuda, base) = (&stack.toolkit().version, lock.base.as_ref().map(|base| &base.image));
    let labels = [
        ("title", Some(format!("CUDA {cuda} ({}) on {}", recipe.cuda.profile, recipe.os))),
        ("description", Some(lock.headline())),
        ("version", Some(cuda.to_string())),
        ("created", Some(lock.date.to_string())),
        ("base.name", base.map(|image| format!("{}:{}", image.repository(), image.tag()))),
        ("base.digest", base.and_then(ImageRef::digest).map(String::from)),
    ];
    let labels =
        labels.into_iter().filter_map(|(key, value)| Some((format!("org.opencontainers.image.{key}"), value?)));
    labels.chain(recipe.image.labels.clone()).collect()
}

/// A lock that was edited or badly merged would otherwise build an image with pieces missing.
fn refuse_stray_layers(lock: &Lock, parts: &[LayerSpec], recipe: &Recipe) -> Result<()> {
    let mut named = lock
        .debs
        .iter()
        .map(|deb| &deb.layer)
        .chain(lock.wheels.iter().map(|it| &it.layer))
        .chain(lock.files.iter().map(|it| &it.layer));
    let stray = named.find(|layer| *layer != BASE_LAYER && !parts.iter().any(|part| part.layer == **layer));
    let may_be_empty = recipe.python_from_base || !lock.extensions.is_empty() || !recipe.extensions.is_empty();
    let lacks = |part: &&LayerSpec| {
        (part.wheels.is_some()
            && !(part.layer == VENV_LAYER && may_be_empty)
            && !lock.wheels.iter().any(|wheel| wheel.layer == part.layer))
            || (part.files.is_some() && !lock.files.iter().any(|file| file.layer == part.layer))
    };
    let lacks_base = (recipe.base == Base::Bootstrap) == lock.base.is_some();
    match stray
        .map(String::as_str)
        .or(parts.iter().find(lacks).map(|part| part.layer.as_str()))
        .or(lacks_base.then_some(BASE_LAYER))
    {
        Some(layer) => {
            Err(Error::input(format!("the lock's layer `{layer}` does not match its recipe"), "run `cudabox lock`"))
        }
        None => Ok(()),
    }
}

fn locked(part: LayerSpec, lock: &Lock, stack: &Stack) -> Vec<Layer> {
    let whole = Layer {
        debs: lock.debs.iter().filter(|deb| deb.layer == part.layer).cloned().collect(),
        wheels: lock.wheels.iter().filter(|wheel| wheel.layer == part.layer).cloned().collect(),
        files: lock.files.iter().filter(|file| file.layer == part.layer).cloned().collect(),
        twins: None,
        part,
    };
    if whole.part.layer != VENV_LAYER {
        return vec![whole];
    }
    let share = |(layer, title): (&str, &str)| Layer {
        part: LayerSpec { layer: layer.into(), title: title.into(), ..whole.part.clone() },
        wheels: whole.wheels.iter().filter(|wheel| share_of(wheel) == layer).cloned().collect(),
        twins: (layer == VENV_SHARES[0].0).then(|| DuplicateLibraries::of(stack)),
        ..Layer::default()
    };
    VENV_SHARES.map(share).into_iter().filter(|layer| !layer.wheels.is_empty()).collect()
}

/// The environment is several layers, so that a small package can change without the gigabytes below it.
const VENV_SHARES: [(&str, &str); 4] = [
    ("pip-cuda", "CUDA's wheels, for the frameworks"),
    ("frameworks", "The frameworks"),
    ("pip", "Other Python packages"),
    ("pip-source", "Python packages that compile here"),
];

fn share_of(wheel: &Wheel) -> &'static str {
    let name = wheel.name.as_ref();
    VENV_SHARES[match () {
        _ if wheel.is_source() => 3,
        _ if name.starts_with("nvidia-") && name != "nvidia-ml-py" => 0,
        _ if Framework::layer_holds(name) => 1,
        _ => 2,
    }]
    .0
}

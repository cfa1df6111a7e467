//! One end of a bisection, as a list of things that can each be taken from it alone.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use crate::formats::deb::Origin;
use crate::model::Sha256;
use crate::model::facts::Framework;
use crate::plan::layers::VENV_LAYER;
use crate::plan::lock::{Deb, Lock, Wheel, stage_in_short};
use crate::recipe::{Extension, Recipe};

/// A recipe, and a lock that fits it.
pub struct Side {
    pub recipe: Recipe,
    pub lock: Lock,
}

/// In the order of the image's layers, so that neighbouring mixes share the most.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    /// With the architecture and the base image, which are of no use apart.
    Os,
    Targets,
    Archs,
    Gcc,
    Cuda,
    Profile,
    Static,
    Compat,
    Tools,
    Cudnn,
    Nccl,
    Tensorrt,
    AptSources,
    Apt(String),
    Python,
    Pip(String),
    Variable(String),
    Stages,
    Image,
    /// A position among the two sides' steps, once they are lined up.
    Step(usize),
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Apt(name) => write!(f, "apt.{name}"),
            Self::Pip(name) => write!(f, "pip.{name}"),
            Self::Variable(name) => write!(f, "env.{name}"),
            Self::AptSources => f.write_str("apt-sources"),
            Self::Step(_) => f.write_str("step"),
            Self::Os => f.write_str("os"),
            Self::Targets => f.write_str("targets"),
            Self::Archs => f.write_str("archs"),
            Self::Gcc => f.write_str("gcc"),
            Self::Cuda => f.write_str("cuda"),
            Self::Profile => f.write_str("cuda.profile"),
            Self::Static => f.write_str("cuda.static"),
            Self::Compat => f.write_str("cuda.compat"),
            Self::Tools => f.write_str("cuda.tools"),
            Self::Cudnn => f.write_str("cudnn"),
            Self::Nccl => f.write_str("nccl"),
            Self::Tensorrt => f.write_str("tensorrt"),
            Self::Python => f.write_str("python"),
            Self::Stages => f.write_str("stages"),
            Self::Image => f.write_str("image"),
        }
    }
}

impl Key {
    pub fn of_project(name: &str) -> Self {
        Self::Pip(Framework::of_project(name).map_or_else(|| name.to_owned(), |framework| framework.to_string()))
    }

    /// The key that decides the versions in a layer, if one does.
    pub fn of_layer(layer: &str) -> Option<Self> {
        match layer {
            "cudnn" => Some(Self::Cudnn),
            "nccl" => Some(Self::Nccl),
            "tensorrt" => Some(Self::Tensorrt),
            "python" => Some(Self::Python),
            _ => (layer.starts_with("cuda-") || layer == "samples").then_some(Self::Cuda),
        }
    }

    pub fn of_wheel(wheel: &Wheel) -> Self {
        Self::of_layer(&wheel.layer).unwrap_or_else(|| Self::of_project(wheel.name.as_ref()))
    }

    /// The debs of one source package bind each other's versions, and share a folder of the archive.
    pub fn of_deb(deb: &Deb) -> Self {
        let key = match is_distros(deb) {
            true => deb.path.as_str().rsplit('/').nth(1).map(|source| Self::Apt(source.into())),
            false => Self::of_layer(&deb.layer),
        };
        key.unwrap_or_else(|| Self::Apt(deb.name.to_string()))
    }
}

pub fn is_distros(deb: &Deb) -> bool {
    matches!(deb.source, Origin::Ubuntu | Origin::Debian | Origin::DebianSecurity)
}

fn compiled(extension: &Extension) -> String {
    let isolation = (!extension.is_isolated).then(|| " without isolation".to_owned());
    let env = extension.env.iter().map(|(name, value)| format!(" {name}={value}"));
    [format!("{extension} compiled")].into_iter().chain(isolation).chain(env).collect()
}

/// What one side has for a key.
#[derive(Clone, Debug, Default)]
pub struct State {
    pub asked: BTreeSet<String>,
    pub locked: BTreeSet<String>,
}

impl Side {
    /// Of every key but the steps.
    pub fn states(&self) -> BTreeMap<Key, State> {
        let (recipe, lock) = (&self.recipe, &self.lock);
        let spelt = |keys: &[&str]| {
            let words: Vec<_> = keys.iter().filter_map(|key| lock.asked.get(*key)).flatten().cloned().collect();
            (!words.is_empty()).then(|| words.join(", "))
        };
        let settings = [
            (Key::Os, spelt(&["os", "arch", "base"])),
            (Key::Targets, spelt(&["targets"])),
            (Key::Archs, spelt(&["archs"])),
            (Key::Gcc, spelt(&["gcc"])),
            (Key::Cuda, spelt(&["cuda"])),
            (Key::Profile, spelt(&["profile"])),
            (Key::Static, recipe.cuda.keep_static.then(|| "true".into())),
            (Key::Compat, spelt(&["compat"])),
            (Key::Tools, spelt(&["tools"])),
            (Key::Cudnn, spelt(&["cudnn"])),
            (Key::Nccl, spelt(&["nccl"])),
            (Key::Tensorrt, spelt(&["tensorrt"])),
            (Key::AptSources, spelt(&["apt-sources"])),
            (Key::Python, spelt(&["python"])),
        ];
        // The lock spells each framework starting with its name.
        let frameworks = recipe.frameworks.keys().map(Framework::to_string).filter_map(|name| {
            let line = lock.asked.get("frameworks")?.iter().find(|line| line.starts_with(&name))?;
            Some((Key::Pip(name), line.clone()))
        });
        let asked = (settings.into_iter().filter_map(|(key, text)| Some((key, text?))))
            .chain(recipe.apt.iter().map(|package| (Key::Apt(package.name.clone()), package.to_string())))
            .chain(frameworks)
            .chain(recipe.pip.iter().map(|line| (Key::of_project(line.name.as_ref()), line.to_string())))
            .chain(recipe.constraints.iter().map(|line| (Key::of_project(line.name.as_ref()), line.to_string())))
            .chain(
                recipe.overrides.iter().map(|line| (Key::of_project(line.name.as_ref()), format!("override {line}"))),
            )
            .chain(recipe.indexes.iter().map(|(name, role)| (Key::of_project(name.as_ref()), format!("from {role}"))))
            .chain(recipe.extensions.iter().map(|it| (Key::of_project(it.name.as_ref()), compiled(it))))
            .chain(recipe.stages.iter().map(|stage| (Key::Stages, stage_in_short(stage))))
            .chain(recipe.image.lines().into_iter().map(|line| (Key::Image, line)))
            .chain(recipe.env.iter().map(|(name, value)| (Key::Variable(name.clone()), value.to_string())));

        let stack = &lock.stack;
        // A shared cuDNN moves with its wheel, which is a key of its own.
        let cudnn = stack.cudnn.iter().map(|it| if stack.cudnn_shared { "its wheel".into() } else { it.to_string() });
        let debs = lock.debs.iter().map(|deb| (Key::of_deb(deb), deb.version.to_string()));
        let wheels = lock.wheels.iter().filter(|wheel| wheel.layer == VENV_LAYER);
        let own_files = lock.files.iter().filter(|file| file.source.is_none());
        let locked = (lock.base.iter().map(|base| (Key::Os, Sha256::of(base.layers.concat()).short())))
            .chain(stack.cuda.iter().map(|version| (Key::Cuda, version.to_string())))
            .chain(cudnn.map(|text| (Key::Cudnn, text)))
            .chain(stack.nccl.iter().map(|version| (Key::Nccl, version.to_string())))
            .chain(stack.tensorrt.iter().map(|version| (Key::Tensorrt, version.to_string())))
            .chain(lock.extensions.iter().map(|it| (Key::of_project(it.name.as_ref()), it.blob.sha256.short())))
            .chain(stack.python.iter().map(|version| (Key::Python, version.to_string())))
            .chain(debs.filter(|(key, _)| matches!(key, Key::Apt(_))))
            .chain(wheels.map(|wheel| (Key::of_wheel(wheel), wheel.version.to_string())))
            .chain(own_files.filter_map(|file| Some((Key::of_layer(&file.layer)?, file.blob.sha256.short()))));

        let mut states = BTreeMap::<_, State>::new();
        asked.for_each(|(key, text)| _ = states.entry(key).or_default().asked.insert(text));
        locked.for_each(|(key, text)| _ = states.entry(key).or_default().locked.insert(text));
        states
    }
}

//! Turns what was observed, locked or asked for into one list of names and values.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use pep440_rs::VersionSpecifiers;
use pep508_rs::VersionOrUrl;

use super::{Name, Value};
use crate::doctor::observe::Observed;
use crate::formats::installed::Installed;
use crate::model::version::{Kind, VersionReq};
use crate::model::{CacheKey, Sha256, credentials};
use crate::plan::layers::VENV_LAYER;
use crate::plan::lock::{self, Lock, LockInputs};
use crate::recipe::{Piece, Recipe};

/// How a side came to be known, which decides what its silence means.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Basis {
    Pasted,
    Captured,
    /// A capture of an image, with all of its debs and variables.
    Image,
    Recipe,
    Lock,
    LockedRecipe,
}

#[derive(Debug)]
pub struct Description {
    pub(super) values: BTreeMap<Name, Value>,
    basis: Basis,
    /// The names that an image has and a capture of it does not.
    beyond_capture: BTreeSet<Name>,
    /// A hash of an image's layers.
    pub(super) layers: Option<String>,
}

/// A credential is compared by its hash, so that it is never printed.
fn variable(name: &str, value: &str) -> Value {
    Value::Text(if credentials::in_variable(name, value) { credentials::hidden(value) } else { value.into() })
}

impl Description {
    fn new(basis: Basis) -> Self {
        Self { values: BTreeMap::new(), basis, beyond_capture: BTreeSet::new(), layers: None }
    }

    fn set(&mut self, name: Name, value: impl Into<Option<Value>>) {
        self.values.extend(value.into().map(|value| (name, value)));
    }

    pub fn set_copied_files(&mut self, hash: CacheKey) {
        self.set(Name::Key("copied-files"), Value::Text(hash.short()));
    }

    pub fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    pub(super) fn has_recipe(&self) -> bool {
        matches!(self.basis, Basis::Recipe | Basis::LockedRecipe)
    }

    /// Whether this side would name the thing if it had it, so that its absence here is a difference from `other`.
    pub(super) fn would_list(&self, name: &Name, other: &Self) -> bool {
        use Basis::{Captured, Image, Lock, LockedRecipe, Recipe};
        if let Some(answer) = self.would_list_beside_image(name, other) {
            return answer;
        }
        let [own, others] = [self.basis, other.basis].map(|basis| if basis == Image { Captured } else { basis });
        let both = |any: &[Basis]| any.contains(&own) && any.contains(&others);
        match name {
            Name::Driver | Name::Gpu | Name::Kernel | Name::Glibc | Name::Os | Name::Arch | Name::TorchCuda => false,
            // An environment starts with these, and no lock names them.
            Name::Pip(name) if ["pip", "setuptools"].contains(&name.as_str()) => {
                own == others && both(&[Captured, Recipe])
            }
            Name::Pip(_) => both(&[Captured, Lock, LockedRecipe]) || both(&[Recipe]),
            Name::Deb(_) | Name::Gcc | Name::Python => {
                both(&[Captured]) || both(&[Lock, LockedRecipe]) || both(&[Recipe])
            }
            Name::Variable(_) | Name::Step(_) | Name::Key("cuda.static" | "image" | "stages" | "secrets") => {
                both(&[Captured]) || both(&[Recipe, LockedRecipe])
            }
            Name::Key(
                "base-layers" | "copied-files" | "tensorrt.locked" | "extensions.locked" | "downloads.locked",
            ) => false,
            _ => both(&[Captured]) || both(&[Recipe, Lock, LockedRecipe]),
        }
    }

    /// An image lists more than a capture does.
    fn would_list_beside_image(&self, name: &Name, other: &Self) -> Option<bool> {
        match (self.basis, other.basis, name) {
            (Basis::Image, Basis::Image, Name::Deb(_) | Name::Variable(_) | Name::Step(_) | Name::Key(_)) => Some(true),
            (Basis::Image, Basis::Lock | Basis::LockedRecipe, Name::Deb(_)) => Some(true),
            (_, Basis::Image, _) if other.beyond_capture.contains(name) => Some(false),
            _ => None,
        }
    }

    /// `recipe` is the one that the image holds, if cudabox built it.
    pub fn image(seen: &Observed, image: &ImageConfig, installed: &Installed, recipe: Option<&Recipe>) -> Self {
        let mut this = Self { basis: Basis::Image, ..Self::observed(seen, true) };
        this.layers = Some(Sha256::of(image.layers.concat()).short());
        let mut more = Self::new(Basis::Image);
        recipe.inspect(|recipe| more.beyond_packages(recipe));
        for (name, value) in image.env.iter().filter_map(|line| line.split_once('=')) {
            more.set(Name::Variable(name.into()), variable(name, value));
        }
        for (name, words) in [("image.entrypoint", &image.entrypoint), ("image.cmd", &image.cmd)] {
            more.set(Name::Key(name), Value::list(words.iter().map(Value::text)));
        }
        for (name, text) in [("image.user", &image.user), ("image.workdir", &image.workdir)] {
            more.set(Name::Key(name), text.as_ref().filter(|text| !text.is_empty()).map(Value::text));
        }
        for (name, version) in installed.debs() {
            more.set(Name::Deb(name.into()), Value::text(version));
        }
        // An image records only the names of its stages.
        more.values.remove(&Name::Key("stages"));
        for (name, value) in more.values {
            if let Entry::Vacant(entry) = this.values.entry(name.clone()) {
                entry.insert(value);
                this.beyond_capture.insert(name);
            }
        }
        this
    }

    /// A whole capture lists all that it finds, where pasted text has whatever its author chose.
    pub fn observed(seen: &Observed, is_capture: bool) -> Self {
        let mut this = Self::new(if is_capture { Basis::Captured } else { Basis::Pasted });
        this.set(Name::Driver, seen.driver.as_ref().map(Value::partial));
        let mut cards: Vec<_> = seen.gpus.iter().map(|gpu| &gpu.name).collect();
        cards.extend(seen.gpu_names.iter().filter(|_| seen.gpus.is_empty()));
        cards.sort();
        this.set(Name::Gpu, Value::list(cards.into_iter().map(Value::text)));
        this.toolkits(seen.toolkits.iter().map(|toolkit| Value::partial(&toolkit.version)));
        this.set(Name::Gcc, seen.gcc.as_ref().map(Value::partial));
        this.set(Name::Cudnn, seen.cudnn.as_ref().map(Value::partial));
        this.set(Name::Nccl, seen.nccl.as_ref().map(Value::partial));
        this.set(Name::Python, seen.python.as_ref().map(Value::partial));
        this.set(Name::Os, seen.os.as_ref().map(|os| Value::Text(os.id())));
        this.set(Name::Arch, seen.arch.map(Value::text));
        this.set(Name::TorchCuda, seen.torch_cuda.as_ref().map(Value::partial));
        this.set(Name::Kernel, seen.kernel.as_ref().map(Value::text));
        this.set(Name::Glibc, seen.glibc.as_ref().map(Value::partial));
        this.set(Name::LoaderFolders, Value::list(seen.loader_folders.iter().map(Value::text)));
        for (name, package) in &seen.python_packages {
            let version = package.version.parse().map_or_else(|_| Value::text(&package.version), Value::Release);
            this.set(Name::Pip(name.clone()), version);
        }
        seen.debs.iter().for_each(|(name, version)| this.set(Name::Deb(name.clone()), Value::text(version)));
        seen.env.iter().for_each(|(name, value)| this.set(Name::Variable(name.clone()), Value::text(value)));
        this
    }

    /// A lock has no variables and no steps, which its recipe adds.
    pub fn locked(lock: &Lock, recipe: Option<&Recipe>) -> Self {
        let mut this = Self::asked(&lock.asked, if recipe.is_some() { Basis::LockedRecipe } else { Basis::Lock });
        let stack = &lock.stack;
        this.toolkits(stack.cuda.iter().map(Value::partial));
        this.set(Name::Gcc, stack.gcc.first().map(Value::partial));
        this.set(Name::Cudnn, stack.cudnn.as_ref().map(Value::partial));
        this.set(Name::Nccl, stack.nccl.as_ref().map(Value::partial));
        this.set(Name::Python, stack.python.as_ref().map(Value::partial));
        let layers = lock.base.as_ref().map(|base| Sha256::of(base.layers.concat()).short());
        this.set(Name::Key("base-layers"), layers.map(Value::Text));
        this.set(Name::Key("tensorrt.locked"), stack.tensorrt.as_ref().map(Value::partial));
        let sources = lock.extensions.iter().map(|it| Value::Text(format!("{} ({})", it.file, it.blob.sha256.short())));
        this.set(Name::Key("extensions.locked"), Value::list(sources));
        let downloads = lock.downloads.iter().map(|it| Value::Text(format!("{} ({})", it.url, it.blob.sha256.short())));
        this.set(Name::Key("downloads.locked"), Value::list(downloads));
        for wheel in lock.wheels.iter().filter(|wheel| wheel.layer == VENV_LAYER) {
            this.set(Name::Pip(wheel.name.to_string()), Value::Release(wheel.version.clone()));
        }
        lock.debs.iter().for_each(|deb| this.set(Name::Deb(deb.name.to_string()), Value::text(&deb.version)));
        recipe.inspect(|recipe| this.beyond_packages(recipe));
        this
    }

    /// Only what is written: what `latest` would come to is not known without a lock.
    pub fn unlocked(recipe: &Recipe) -> Self {
        fn wanted<K: Kind>(wanted: &VersionReq<K>) -> Value {
            wanted.version().map_or(Value::Any, Value::partial)
        }
        let range = |range: &VersionSpecifiers| if range.is_empty() { Value::Any } else { Value::Range(range.clone()) };
        let mut this = Self::asked(&lock::asked(recipe), Basis::Recipe);
        this.toolkits(recipe.cuda.toolkits.iter().map(|toolkit| wanted(&toolkit.version)));
        this.set(Name::Gcc, recipe.gcc.as_ref().map(Value::partial));
        this.set(Name::Cudnn, recipe.cudnn.as_ref().map(|cudnn| wanted(&cudnn.version)));
        this.set(Name::Nccl, recipe.nccl.as_ref().map(wanted));
        this.set(Name::Python, recipe.python.as_ref().map(Value::partial));
        for (framework, wanted) in &recipe.frameworks {
            this.set(Name::Pip(framework.to_string()), range(&wanted.version));
        }
        for line in &recipe.pip {
            let value = match &line.version_or_url {
                Some(VersionOrUrl::VersionSpecifier(specifiers)) => range(specifiers),
                _ => Value::Any,
            };
            this.set(Name::Pip(line.name.to_string()), value);
        }
        for package in &recipe.apt {
            this.set(Name::Deb(package.name.clone()), package.version.as_ref().map_or(Value::Any, Value::text));
        }
        this.beyond_packages(recipe);
        this
    }

    fn asked(asked: &LockInputs, basis: Basis) -> Self {
        let mut this = Self::new(basis);
        let lines = |key: &str| asked.get(key).into_iter().flatten();
        this.set(Name::Os, lines("os").next().map(Value::text));
        this.set(Name::Arch, lines("arch").next().map(Value::text));
        let of_stack = ["base", "cuda.profile", "cuda.compat", "cuda.tools", "targets", "archs", "tensorrt"];
        for name in of_stack.into_iter().chain(["apt-sources", "constraints", "overrides", "indexes", "extensions"]) {
            this.set(Name::Key(name), Value::list(lines(name.trim_start_matches("cuda.")).map(Value::text)));
        }
        for (name, key) in [("cuda.from", "cuda"), ("cudnn.from", "cudnn")] {
            let routes = lines(key).filter_map(|line| Some(Value::text(line.split_once(" from ")?.1)));
            this.set(Name::Key(name), Value::list(routes));
        }
        let variants = lines("frameworks").filter_map(|line| Some(Value::text(line.split_once(' ')?.1)));
        this.set(Name::Key("cuda-variants"), Value::list(variants));
        this
    }

    fn toolkits(&mut self, versions: impl IntoIterator<Item = Value>) {
        let mut versions = versions.into_iter();
        self.set(Name::Cuda, versions.next());
        let mut others: Vec<_> = versions.collect();
        others.sort_by_key(Value::to_string);
        self.set(Name::OtherCuda, Value::list(others));
    }

    fn beyond_packages(&mut self, recipe: &Recipe) {
        self.set(Name::Key("cuda.static"), recipe.cuda.keep_static.then(|| Value::text(true)));
        self.set(Name::Key("image"), Value::list(recipe.image.lines().into_iter().map(Value::Text)));
        self.set(Name::Key("stages"), Value::list(recipe.stages.iter().map(lock::stage_in_short).map(Value::Text)));
        self.set(Name::Key("secrets"), Value::list(recipe.secrets().map(Value::text)));
        for (name, value) in &recipe.env {
            let text = |piece: &Piece| if let Piece::Text(text) = piece { Some(text.clone()) } else { None };
            let literal: Option<String> = value.0.iter().map(text).collect();
            self.set(
                Name::Variable(name.clone()),
                literal.map_or(Value::Template(value.to_string()), |text| variable(name, &text)),
            );
        }
        for (at, step) in recipe.steps.iter().enumerate() {
            let text = step.to_string();
            let shown = if credentials::in_text(&text).is_some() { credentials::hidden(&text) } else { text };
            self.set(Name::Step(at + 1), Value::Text(shown));
        }
    }
}

/// The parts of a Docker image's configuration that `diff` compares.
pub struct ImageConfig {
    /// The diff id of each layer.
    pub layers: Vec<String>,
    /// Each as `NAME=VALUE`.
    pub env: Vec<String>,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    pub user: Option<String>,
    pub workdir: Option<String>,
}

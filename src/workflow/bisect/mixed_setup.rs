//! Builds the recipe and the preferred versions of a mix of the two setups.
//!
//! The test command passes in the good setup and fails in the bad one. A mix is the good setup with
//! some values taken from the bad one. A recipe is the YAML file that describes an image, and its
//! lock pins the version of every package. A stage is a separate image that steps copy files from.
//! An extension is a Python package that is compiled from source. A key is one part that can change
//! on its own, such as the CUDA version or one package. A stack is the set of OS, CUDA, cuDNN,
//! Python and framework versions.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use super::differences::{SetupPair, align};
use super::search::DifferenceSet;
use super::side::{BisectKey, BisectSide, is_from_distro};
use crate::model::SafeName;
use crate::plan::lock::{CondaPackage, Deb, Lock, LockedConda, extension_lines};
use crate::recipe::{Conda, Cuda, Recipe};

/// The good setup, with some keys taken from the bad one.
pub struct MixedSetup<'a> {
    pair: &'a SetupPair,
    bad_keys: BTreeSet<&'a BisectKey>,
}

impl<'a> MixedSetup<'a> {
    pub fn new(pair: &'a SetupPair, mix: &DifferenceSet) -> Self {
        let bad_keys = mix
            .iter()
            .map(|index| &pair.differences[*index].key)
            .collect();
        Self { pair, bad_keys }
    }

    fn choose<T>(&self, key: &BisectKey, good: T, bad: T) -> T {
        if self.bad_keys.contains(key) {
            bad
        } else {
            good
        }
    }

    /// Returns the side that `key` is taken from.
    fn side(&self, key: &BisectKey) -> &BisectSide {
        self.choose(key, &self.pair.good, &self.pair.bad)
    }

    /// Mixes a list: each item comes from the side that its key is taken from.
    fn mix_items<T: Clone>(
        &self,
        list: impl Fn(&BisectSide) -> &Vec<T>,
        key_of: impl Fn(&T) -> BisectKey,
    ) -> Vec<T> {
        let is_from_bad = |item: &T| self.bad_keys.contains(&key_of(item));
        let good = list(&self.pair.good)
            .iter()
            .filter(|item| !is_from_bad(item));
        let bad = list(&self.pair.bad).iter().filter(|item| is_from_bad(item));
        good.chain(bad).cloned().collect()
    }

    /// Mixes a list like [`Self::mix_items`], but falls back to the other side for a key that the
    /// chosen side lacks, because something else in the mix may need that package.
    fn mix_items_with_fallback<T: Clone>(
        &self,
        list: impl Fn(&BisectSide) -> &Vec<T>,
        key_of: impl Fn(&T) -> BisectKey,
    ) -> Vec<T> {
        let mut items = self.mix_items(&list, &key_of);
        let present: BTreeSet<_> = items.iter().map(&key_of).collect();
        let all = list(&self.pair.good).iter().chain(list(&self.pair.bad));
        items.extend(all.filter(|item| !present.contains(&key_of(item))).cloned());
        items
    }

    /// Returns the mixed recipe. It keeps the good recipe's source text, which is used only in
    /// hints and in the recipe that is recorded in the image.
    pub fn recipe(&self) -> Recipe {
        let mut recipe = self.pair.good.recipe.clone();
        self.mix_system(&mut recipe);
        self.mix_python(&mut recipe);
        recipe.conda = self.mix_conda(&recipe);
        self.mix_application(&mut recipe);
        recipe
    }

    /// Sets the operating system, the CUDA stack and the apt packages.
    fn mix_system(&self, recipe: &mut Recipe) {
        let recipe_for = |key: BisectKey| &self.side(&key).recipe;
        recipe.os = recipe_for(BisectKey::Os).os;
        recipe.arch = recipe_for(BisectKey::Os).arch;
        recipe.base = recipe_for(BisectKey::Os).base.clone();
        recipe.targets = recipe_for(BisectKey::Targets).targets.clone();
        recipe.archs = recipe_for(BisectKey::Archs).archs.clone();
        recipe.gcc = recipe_for(BisectKey::Gcc).gcc.clone();
        recipe.cuda = Cuda {
            toolkits: recipe_for(BisectKey::Cuda).cuda.toolkits.clone(),
            profile: recipe_for(BisectKey::Profile).cuda.profile,
            keep_static: recipe_for(BisectKey::Static).cuda.keep_static,
            compat: recipe_for(BisectKey::Compat).cuda.compat,
            tools: recipe_for(BisectKey::Tools).cuda.tools.clone(),
        };
        recipe.cudnn = recipe_for(BisectKey::Cudnn).cudnn.clone();
        recipe.nccl = recipe_for(BisectKey::Nccl).nccl.clone();
        recipe.tensorrt = recipe_for(BisectKey::Tensorrt).tensorrt.clone();
        recipe.apt_sources = recipe_for(BisectKey::AptSources).apt_sources.clone();
        recipe.apt = self.mix_items(
            |side| &side.recipe.apt,
            |package| BisectKey::Apt(package.name.clone()),
        );
    }

    /// Sets the interpreter and the Python packages.
    fn mix_python(&self, recipe: &mut Recipe) {
        let good = &self.pair.good.recipe;
        let bad = &self.pair.bad.recipe;
        let recipe_for = |key: BisectKey| &self.side(&key).recipe;

        recipe.python = recipe_for(BisectKey::Python).python.clone();
        recipe.python_from_base = recipe_for(BisectKey::Python).python_from_base;
        recipe.pip = self.mix_items(
            |side| &side.recipe.pip,
            |line| BisectKey::for_project(line.name.as_ref()),
        );
        recipe.constraints = self.mix_items(
            |side| &side.recipe.constraints,
            |line| BisectKey::for_project(line.name.as_ref()),
        );
        recipe.overrides = self.mix_items(
            |side| &side.recipe.overrides,
            |line| BisectKey::for_project(line.name.as_ref()),
        );
        recipe.resolution = recipe_for(BisectKey::Resolution).resolution;
        recipe.install_last = self.mix_items(
            |side| &side.recipe.install_last,
            |name| BisectKey::for_project(name.as_ref()),
        );
        recipe.extensions = self.mix_items(
            |side| &side.recipe.extensions,
            |extension| BisectKey::for_project(extension.name.as_ref()),
        );

        recipe.indexes.clear();
        for name in good.indexes.keys().chain(bad.indexes.keys()) {
            if let Some(index) = recipe_for(BisectKey::for_project(name.as_ref()))
                .indexes
                .get(name)
            {
                recipe.indexes.insert(name.clone(), index.clone());
            }
        }
        recipe.frameworks.clear();
        for name in good.frameworks.keys().chain(bad.frameworks.keys()) {
            if let Some(request) = recipe_for(BisectKey::Pip(name.to_string()))
                .frameworks
                .get(name)
            {
                recipe.frameworks.insert(*name, request.clone());
            }
        }
    }

    /// Returns the conda environment for `recipe`, whose other packages have been mixed.
    fn mix_conda(&self, recipe: &Recipe) -> Option<Conda> {
        static NO_CONDA: LazyLock<Conda> = LazyLock::new(Conda::default);
        fn conda_of(side: &BisectSide) -> &Conda {
            side.recipe.conda.as_ref().unwrap_or(&NO_CONDA)
        }
        let settings = self.side(&BisectKey::CondaSettings);
        let conda = Conda {
            packages: self.mix_items(
                |side| &conda_of(side).packages,
                |spec| BisectKey::for_conda(spec.name()),
            ),
            explicit: self.mix_items(
                |side| &conda_of(side).explicit,
                |package| BisectKey::for_conda(package.spec().name()),
            ),
            ..conda_of(settings).clone()
        };
        let is_needed = settings.recipe.conda.is_some()
            || conda.specs().next().is_some()
            || recipe.has_cuda_from_conda();
        is_needed.then_some(conda)
    }

    /// Sets the image's settings, the stages, the variables and the steps.
    fn mix_application(&self, recipe: &mut Recipe) {
        let good = &self.pair.good.recipe;
        let bad = &self.pair.bad.recipe;
        recipe.image = self.side(&BisectKey::Image).recipe.image.clone();

        // A step from the other side may copy from a stage that only that side has.
        let chosen_stages = &self.side(&BisectKey::Stages).recipe.stages;
        let other_stages = good
            .stages
            .iter()
            .chain(&bad.stages)
            .filter(|stage| chosen_stages.iter().all(|kept| kept.name != stage.name));
        recipe.stages = chosen_stages.iter().chain(other_stages).cloned().collect();

        // A variable may refer to an earlier one, so their order must be kept, as for steps.
        recipe.env.clear();
        for (good, bad) in align(&good.env, &bad.env, |(a, _), (b, _)| a == b, false) {
            if let Some((name, _)) = good.or(bad) {
                recipe.env.extend(
                    self.choose(&BisectKey::Variable(name.clone()), good, bad)
                        .cloned(),
                );
            }
        }

        recipe.steps.clear();
        for (position, (good, bad)) in self.pair.aligned_steps().into_iter().enumerate() {
            recipe
                .steps
                .extend(self.choose(&BisectKey::Step(position), good, bad).cloned());
        }
    }

    /// Returns the versions that the resolver should keep where it can. They are not pins, so a
    /// package can still pull in the versions that it needs.
    pub fn preferences(&self) -> Lock {
        let good = &self.pair.good.lock;
        let bad = &self.pair.bad.lock;
        let mut lock = self.side(&BisectKey::Os).lock.clone();

        let stack = |key: BisectKey| &self.side(&key).lock.stack;
        let any_python = good.stack.python.as_ref().or(bad.stack.python.as_ref());
        lock.stack.cuda = stack(BisectKey::Cuda).cuda.clone();
        lock.stack.cudnn = stack(BisectKey::Cudnn).cudnn.clone();
        lock.stack.cudnn_shared = stack(BisectKey::Cudnn).cudnn_shared;
        lock.stack.nccl = stack(BisectKey::Nccl).nccl.clone();
        lock.stack.python = stack(BisectKey::Python)
            .python
            .as_ref()
            .or(any_python)
            .cloned();
        lock.stack.tensorrt = stack(BisectKey::Tensorrt).tensorrt.clone();

        lock.extensions = self.mix_items_with_fallback(
            |side| &side.lock.extensions,
            |extension| BisectKey::for_project(extension.name.as_ref()),
        );
        // `asked` is the lock's record of what its recipe requested. Each extension's lines in it
        // come from the side that the extension is taken from.
        let lock_inputs_for = |name: &str| &self.side(&BisectKey::for_project(name)).lock.asked;
        let lines = lock.extensions.iter().flat_map(|extension| {
            extension_lines(lock_inputs_for(extension.name.as_ref()), &extension.name)
        });
        lock.asked
            .insert("extensions".into(), lines.cloned().collect());

        lock.conda = self.mix_locked_conda();
        lock.stages = self.side(&BisectKey::Stages).lock.stages.clone();
        lock.downloads = [&good.downloads[..], &bad.downloads].concat();
        lock.images = [&good.images[..], &bad.images].concat();
        lock.wheels = self.mix_items_with_fallback(|side| &side.lock.wheels, BisectKey::for_wheel);
        lock.files = self.mix_items_with_fallback(
            |side| &side.lock.files,
            |file| BisectKey::for_layer(&file.layer).unwrap_or(BisectKey::Os),
        );
        if self.pair.has_same_platform() {
            lock.debs = self.mix_items_with_fallback(|side| &side.lock.debs, BisectKey::for_deb);
            lock.patches = self.mix_items(|side| &side.lock.patches, BisectKey::for_deb);
        }
        lock
    }

    fn mix_locked_conda(&self) -> Option<LockedConda> {
        static NO_PACKAGES: Vec<CondaPackage> = Vec::new();
        let packages = self.mix_items_with_fallback(
            |side| {
                side.lock
                    .conda
                    .as_ref()
                    .map_or(&NO_PACKAGES, |it| &it.packages)
            },
            |package| BisectKey::for_conda(package.name.as_str()),
        );
        (!packages.is_empty()).then_some(LockedConda { packages })
    }

    /// Replaces the versions of Ubuntu's or Debian's packages in a newly resolved `lock` with the
    /// versions from the good and bad locks.
    ///
    /// A distribution's index mostly lists only the newest versions, so resolving loses the older
    /// ones. If the restored versions do not work together, dpkg refuses them during the build.
    pub fn restore_distro_debs(&self, recipe: &Recipe, lock: &mut Lock) {
        let resolved = lock.debs.clone();
        self.replace_distro_debs(recipe, lock);
        // `python_first` holds only for the debs that it was worked out for: those just resolved,
        // or those of a side. With any others, Python stays after CUDA.
        let mut sides = [&self.pair.good.lock, &self.pair.bad.lock].into_iter();
        if let Some(side) = sides.find(|side| side.debs == lock.debs) {
            lock.python_first = lock.python_first.take().and(side.python_first.clone());
        } else if lock.debs != resolved {
            lock.python_first = None;
        }
    }

    fn replace_distro_debs(&self, recipe: &Recipe, lock: &mut Lock) {
        if self.pair.has_same_lock_inputs() {
            let mixed = self.mix_items(|side| &side.lock.debs, BisectKey::for_deb);
            lock.debs.retain(|deb| !is_from_distro(deb));
            lock.debs.extend(mixed.into_iter().filter(is_from_distro));
            lock.debs.sort_by(|a, b| a.name.cmp(&b.name));
            lock.patches = self.mix_items(|side| &side.lock.patches, BisectKey::for_deb);
            lock.patches.sort_by(|a, b| a.name.cmp(&b.name));
            lock.format = lock.required_format();
            return;
        }

        let preferred = self.preferences();
        let is_pinned = |name: &str| {
            recipe
                .apt
                .iter()
                .any(|package| package.name == name && package.version.is_some())
        };
        let mut restored = BTreeSet::new();
        for deb in lock
            .debs
            .iter_mut()
            .filter(|deb| is_from_distro(deb) && !is_pinned(deb.name.as_str()))
        {
            if let Some(original) = preferred
                .debs
                .iter()
                .find(|other| other.name == deb.name && is_from_distro(other))
            {
                *deb = Deb {
                    layer: deb.layer.clone(),
                    ..original.clone()
                };
                restored.insert(deb.name.clone());
            }
        }

        // A restored package, or one that the side took from the base, has the side's patch or none.
        let is_in = |debs: &[Deb], name: &SafeName| debs.iter().any(|deb| deb.name == *name);
        let of_base = lock.base_debs.keys();
        restored.extend(
            of_base
                .filter(|name| !is_in(&preferred.debs, name))
                .cloned(),
        );
        let mut patches = preferred.patches;
        let versions = lock.deb_versions();
        patches.retain(|patch| {
            let name = patch.name.as_str();
            is_from_distro(patch) && !is_pinned(name) && versions.contains_key(name)
        });
        lock.patches.retain(|patch| {
            !is_from_distro(patch)
                || !(restored.contains(&patch.name) || is_in(&patches, &patch.name))
        });
        let versions = lock.deb_versions();
        patches.retain(|patch| {
            versions
                .get(patch.name.as_str())
                .is_none_or(|below| **below < patch.version)
        });
        lock.patches.extend(patches);
        lock.patches.sort_by(|a, b| a.name.cmp(&b.name));
        lock.format = lock.required_format();
    }
}

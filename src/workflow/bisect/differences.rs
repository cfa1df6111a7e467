//! How two sides differ, and the recipe and the versions of any mix of them.

use std::collections::BTreeSet;

use serde::Serialize;

use super::search::Mix;
use super::side::{Key, Side, State, is_distros};
use crate::model::credentials;
use crate::plan::lock::{Lock, extension_lines};
use crate::recipe::{CopySource, Cuda, Recipe, Step};

#[derive(Debug, Serialize)]
pub struct Difference {
    #[serde(rename = "name", serialize_with = "as_text")]
    pub key: Key,
    /// Absent on a side that does not have it.
    pub good: Option<String>,
    pub bad: Option<String>,
    /// Otherwise only the locks differ.
    #[serde(skip)]
    pub is_asked: bool,
}

fn as_text<S: serde::Serializer>(key: &Key, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(key)
}

pub struct Pair {
    pub good: Side,
    pub bad: Side,
    pub differences: Vec<Difference>,
}

impl Pair {
    pub fn new(good: Side, bad: Side) -> Self {
        let mut pair = Self { good, bad, differences: Vec::new() };
        let (before, after, nothing) = (pair.good.states(), pair.bad.states(), State::default());
        let keys: BTreeSet<_> = before.keys().chain(after.keys()).collect();
        let of_key = |key: &Key| {
            let (good, bad) = (before.get(key).unwrap_or(&nothing), after.get(key).unwrap_or(&nothing));
            let (is_asked, is_deb) = (good.asked != bad.asked, matches!(key, Key::Apt(_)));
            // A package that only one lock has comes and goes with whatever needs it.
            let counts = match is_deb {
                true if pair.is_one_recipe() => true,
                true if !pair.is_one_system() => false,
                _ => !good.locked.is_empty() && !bad.locked.is_empty(),
            };
            let shown = |state: &State| {
                let [asked, locked] =
                    [&state.asked, &state.locked].map(|all| all.iter().cloned().collect::<Vec<_>>().join(", "));
                match () {
                    _ if !is_asked || state.asked.is_empty() => Some(locked).filter(|text| !text.is_empty()),
                    _ if asked.contains(&locked) || *key == Key::Os => Some(asked),
                    _ => Some(format!("{asked} ({locked})")),
                }
            };
            let differs = is_asked || (counts && good.locked != bad.locked);
            differs.then(|| {
                Difference { key: key.clone(), good: shown(good), bad: shown(bad), is_asked }.without_credentials()
            })
        };
        let of_step = |(at, (good, bad)): (usize, (Option<&Step>, Option<&Step>))| {
            let same = good.zip(bad).is_some_and(|(good, bad)| same_step(good, bad));
            (!same).then(|| {
                Difference { key: Key::Step(at), good: good.map(step), bad: bad.map(step), is_asked: true }
                    .without_credentials()
            })
        };
        let steps = pair.steps().into_iter().enumerate().filter_map(of_step);
        pair.differences = keys.into_iter().filter_map(of_key).chain(steps).collect();
        pair
    }

    fn is_one_recipe(&self) -> bool {
        self.good.lock.asked == self.bad.lock.asked && self.good.lock.base == self.bad.lock.base
    }

    fn is_one_system(&self) -> bool {
        (self.good.recipe.os, self.good.recipe.arch) == (self.bad.recipe.os, self.bad.recipe.arch)
    }

    /// A step that stands where the other side has another is one difference: it was edited.
    fn steps(&self) -> Vec<(Option<&Step>, Option<&Step>)> {
        line_up(&self.good.recipe.steps, &self.bad.recipe.steps, same_step, true)
    }

    pub fn mix(&self, mix: &Mix) -> Mixed<'_> {
        Mixed { pair: self, taken: mix.iter().map(|at| &self.differences[*at].key).collect() }
    }
}

impl Difference {
    fn without_credentials(mut self) -> Self {
        let name = if let Key::Variable(name) = &self.key { name.as_str() } else { "" };
        for text in [&mut self.good, &mut self.bad].into_iter().flatten() {
            if credentials::in_variable(name, text) {
                *text = credentials::hidden(text);
            }
        }
        self
    }
}

fn step(step: &Step) -> String {
    match step {
        Step::Copy { from, to, place } => {
            let from = CopySource { path: from.folder.join(&from.path), ..from.clone() };
            Step::Copy { from, to: to.clone(), place: place.clone() }.to_string()
        }
        other => other.to_string(),
    }
}

fn same_step(a: &Step, b: &Step) -> bool {
    let identity = |step: &Step| match step {
        Step::Copy { from, to, .. } => {
            let path = from.folder.join(&from.path);
            (Some(path.canonicalize().unwrap_or(path)), to.to_string(), from.mode)
        }
        other => (None, other.to_string(), None),
    };
    identity(a) == identity(b)
}

/// Both lists in their own order, with like items side by side. `pair_the_rest` does so for those in between too.
fn line_up<'a, T>(
    mut good: &'a [T],
    mut bad: &'a [T],
    alike: impl Fn(&T, &T) -> bool,
    pair_the_rest: bool,
) -> Vec<(Option<&'a T>, Option<&'a T>)> {
    let mut rows = Vec::new();
    while !good.is_empty() || !bad.is_empty() {
        let next = good.iter().enumerate().find_map(|(at, a)| Some((at, bad.iter().position(|b| alike(a, b))?)));
        let (left, right) = next.unwrap_or((good.len(), bad.len()));
        let paired = if pair_the_rest { left.min(right) } else { 0 };
        rows.extend((0..paired).map(|at| (good.get(at), bad.get(at))));
        rows.extend((paired..left).map(|at| (good.get(at), None)));
        rows.extend((paired..right).map(|at| (None, bad.get(at))));
        rows.extend(next.map(|_| (good.get(left), bad.get(right))));
        (good, bad) = (good.get(left + 1..).unwrap_or_default(), bad.get(right + 1..).unwrap_or_default());
    }
    rows
}

/// The good side, with some keys taken from the bad one.
pub struct Mixed<'a> {
    pair: &'a Pair,
    taken: BTreeSet<&'a Key>,
}

impl Mixed<'_> {
    fn choose<T>(&self, key: &Key, good: T, bad: T) -> T {
        if self.taken.contains(key) { bad } else { good }
    }

    fn side(&self, key: &Key) -> &Side {
        self.choose(key, &self.pair.good, &self.pair.bad)
    }

    /// Each item of a list from the side that its key is taken from.
    fn items<T: Clone>(&self, list: impl Fn(&Side) -> &Vec<T>, key: impl Fn(&T) -> Key) -> Vec<T> {
        let of = |side, is_bad| {
            let key = &key;
            list(side).iter().filter(move |item| self.taken.contains(&key(item)) == is_bad)
        };
        of(&self.pair.good, false).chain(of(&self.pair.bad, true)).cloned().collect()
    }

    /// The same, and for a key that its side lacks, the other side's: something in the mix may need it.
    fn offered<T: Clone>(&self, list: impl Fn(&Side) -> &Vec<T>, key: impl Fn(&T) -> Key) -> Vec<T> {
        let own = self.items(&list, &key);
        let known: BTreeSet<_> = own.iter().map(&key).collect();
        let others = list(&self.pair.good).iter().chain(list(&self.pair.bad));
        own.into_iter().chain(others.filter(|item| !known.contains(&key(item))).cloned()).collect()
    }

    /// Its text stays the good side's, which only hints and the image's own record read.
    pub fn recipe(&self) -> Recipe {
        let (good, bad) = (&self.pair.good.recipe, &self.pair.bad.recipe);
        let of = |key: Key| &self.side(&key).recipe;
        let mut recipe = good.clone();
        (recipe.os, recipe.arch, recipe.base) = (of(Key::Os).os, of(Key::Os).arch, of(Key::Os).base.clone());
        recipe.targets = of(Key::Targets).targets.clone();
        recipe.archs = of(Key::Archs).archs.clone();
        recipe.gcc = of(Key::Gcc).gcc.clone();
        recipe.cuda = Cuda {
            toolkits: of(Key::Cuda).cuda.toolkits.clone(),
            profile: of(Key::Profile).cuda.profile,
            keep_static: of(Key::Static).cuda.keep_static,
            compat: of(Key::Compat).cuda.compat,
            tools: of(Key::Tools).cuda.tools.clone(),
        };
        recipe.cudnn = of(Key::Cudnn).cudnn.clone();
        recipe.nccl = of(Key::Nccl).nccl.clone();
        recipe.tensorrt = of(Key::Tensorrt).tensorrt.clone();
        recipe.apt_sources = of(Key::AptSources).apt_sources.clone();
        recipe.image = of(Key::Image).image.clone();
        (recipe.python, recipe.python_from_base) = (of(Key::Python).python.clone(), of(Key::Python).python_from_base);
        recipe.constraints = self.items(|side| &side.recipe.constraints, |line| Key::of_project(line.name.as_ref()));
        recipe.overrides = self.items(|side| &side.recipe.overrides, |line| Key::of_project(line.name.as_ref()));
        recipe.extensions = self.items(|side| &side.recipe.extensions, |it| Key::of_project(it.name.as_ref()));
        recipe.indexes = (good.indexes.keys().chain(bad.indexes.keys()))
            .filter_map(|name| Some((name.clone(), of(Key::of_project(name.as_ref())).indexes.get(name)?.clone())))
            .collect();
        // A step of the other side may copy from a stage that only that side has.
        let own = &of(Key::Stages).stages;
        let others = good.stages.iter().chain(&bad.stages).filter(|it| own.iter().all(|own| own.name != it.name));
        recipe.stages = own.iter().chain(others).cloned().collect();
        recipe.apt = self.items(|side| &side.recipe.apt, |package| Key::Apt(package.name.clone()));
        recipe.pip = self.items(|side| &side.recipe.pip, |line| Key::of_project(line.name.as_ref()));
        recipe.frameworks = (good.frameworks.keys().chain(bad.frameworks.keys()))
            .filter_map(|name| Some((*name, of(Key::Pip(name.to_string())).frameworks.get(name)?.clone())))
            .collect();
        // A variable may use an earlier one, so their order counts as the steps' does.
        recipe.env = (line_up(&good.env, &bad.env, |a, b| a.0 == b.0, false).into_iter())
            .filter_map(|(good, bad)| self.choose(&Key::Variable(good.or(bad)?.0.clone()), good, bad).cloned())
            .collect();
        recipe.steps = (self.pair.steps().into_iter().enumerate())
            .filter_map(|(at, (good, bad))| self.choose(&Key::Step(at), good, bad).cloned())
            .collect();
        recipe
    }

    /// The versions to keep where they fit. They are no pins, so a package brings along the versions that it needs.
    pub fn preferences(&self) -> Lock {
        let mut lock = self.side(&Key::Os).lock.clone();
        let stack = |key: Key| &self.side(&key).lock.stack;
        let either = || self.pair.good.lock.stack.python.as_ref().or(self.pair.bad.lock.stack.python.as_ref());
        lock.stack.cuda = stack(Key::Cuda).cuda.clone();
        lock.stack.cudnn = stack(Key::Cudnn).cudnn.clone();
        lock.stack.cudnn_shared = stack(Key::Cudnn).cudnn_shared;
        lock.stack.nccl = stack(Key::Nccl).nccl.clone();
        lock.stack.python = stack(Key::Python).python.as_ref().or_else(either).cloned();
        lock.stack.tensorrt = stack(Key::Tensorrt).tensorrt.clone();
        lock.extensions = self.offered(|side| &side.lock.extensions, |it| Key::of_project(it.name.as_ref()));
        lock.stages = self.side(&Key::Stages).lock.stages.clone();
        let (good, bad) = (&self.pair.good.lock, &self.pair.bad.lock);
        lock.downloads = [&good.downloads[..], &bad.downloads].concat();
        lock.images = [&good.images[..], &bad.images].concat();
        let asked = |name: &str| &self.side(&Key::of_project(name)).lock.asked;
        let lines = lock.extensions.iter().flat_map(|it| extension_lines(asked(it.name.as_ref()), &it.name));
        lock.asked.insert("extensions".into(), lines.cloned().collect());
        lock.wheels = self.offered(|side| &side.lock.wheels, Key::of_wheel);
        lock.files = self.offered(|side| &side.lock.files, |file| Key::of_layer(&file.layer).unwrap_or(Key::Os));
        if self.pair.is_one_system() {
            lock.debs = self.offered(|side| &side.lock.debs, Key::of_deb);
        }
        lock
    }

    /// A distro's index lists little but the newest versions, so solving loses the older side's. This puts them back,
    /// and leaves it to dpkg to refuse those that do not go together.
    pub fn restore_debs(&self, recipe: &Recipe, lock: &mut Lock) {
        if self.pair.is_one_recipe() {
            lock.debs.retain(|deb| !is_distros(deb));
            lock.debs.extend(self.items(|side| &side.lock.debs, Key::of_deb).into_iter().filter(is_distros));
            lock.debs.sort_by(|a, b| a.name.cmp(&b.name));
            return;
        }
        let preferred = self.preferences().debs;
        let is_pinned = |name: &str| recipe.apt.iter().any(|it| it.name == name && it.version.is_some());
        for deb in lock.debs.iter_mut().filter(|deb| is_distros(deb) && !is_pinned(deb.name.as_str())) {
            if let Some(before) = preferred.iter().find(|it| it.name == deb.name && is_distros(it)) {
                *deb = crate::plan::lock::Deb { layer: deb.layer.clone(), ..before.clone() };
            }
        }
    }
}

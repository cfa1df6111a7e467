//! What a lock was made for, so that an offline comparison tells whether it still fits its recipe.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use pep508_rs::PackageName;

use crate::check;
use crate::model::CacheKey;
use crate::model::facts::Framework;
use crate::recipe::{Base, Extension, FileLocation, Recipe, Stage};

pub type LockInputs = BTreeMap<String, Vec<String>>;

/// The key for the CUDA in cupy's name. The first release's locks do not have it.
pub const CUPY: &str = "cupy";

fn cupy(recipe: &Recipe) -> String {
    check::named_cuda_major(recipe, Framework::Cupy)
        .map_or("for the toolkit".into(), |major| format!("for CUDA {major}"))
}

/// The keys that decide packages, each in one spelling. This wording is part of the lock's format.
pub fn asked(recipe: &Recipe) -> LockInputs {
    fn sorted(items: impl IntoIterator<Item = impl Display>) -> Vec<String> {
        items.into_iter().map(|item| item.to_string()).collect::<BTreeSet<_>>().into_iter().collect()
    }
    fn spaced(words: impl IntoIterator<Item = Option<String>>) -> String {
        words.into_iter().flatten().filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ")
    }
    // A path is left out because it depends on where the command is run. The file's hash stands for it.
    let file = |file: &Option<FileLocation>| {
        file.as_ref().map(|file| match file {
            FileLocation::Url(address) => address.to_string(),
            FileLocation::Path(_) => file.file_name(),
        })
    };
    let base = match &recipe.base {
        Base::Official => "official".into(),
        Base::Bootstrap => "bootstrap".into(),
        Base::Image(image) => image.to_string(),
    };
    let cuda = &recipe.cuda;
    let toolkits =
        cuda.toolkits.iter().map(|it| spaced([Some(format!("{} from {}", it.version, it.from)), file(&it.file)]));
    let cudnn = recipe
        .cudnn
        .iter()
        .map(|it| spaced([Some(it.version.to_string()), it.from.map(|from| format!("from {from}")), file(&it.file)]));
    let frameworks = recipe.frameworks.iter().map(|(framework, wanted)| {
        let name = format!("{framework}{}", sorted(wanted.version.iter()).join(","));
        spaced([
            Some(name),
            wanted.variant.clone(),
            Some(sorted(&wanted.extras).join(",")),
            wanted.from_base.then(|| "from base".into()),
        ])
    });
    let targets = recipe
        .targets
        .iter()
        .map(|it| spaced([it.gpu.as_ref().map(|gpu| gpu.sm.to_string()), it.driver.as_ref().map(ToString::to_string)]));
    let keys = [
        ("os", vec![recipe.os.id()]),
        ("arch", sorted([recipe.arch])),
        ("base", vec![base]),
        ("cuda", toolkits.collect()),
        ("profile", sorted([cuda.profile])),
        ("compat", sorted(cuda.compat.then_some(true))),
        ("tools", sorted(&cuda.tools)),
        ("cudnn", sorted(cudnn)),
        ("nccl", sorted(&recipe.nccl)),
        ("tensorrt", sorted(&recipe.tensorrt)),
        (
            "apt-sources",
            sorted(recipe.apt_sources.iter().map(|it| format!("{} {} {}", it.name, it.line(), it.fingerprint))),
        ),
        ("gcc", sorted(&recipe.gcc)),
        (
            "python",
            sorted(
                recipe
                    .python
                    .iter()
                    .map(|it| spaced([Some(it.to_string()), recipe.python_from_base.then(|| "from base".into())])),
            ),
        ),
        ("frameworks", sorted(frameworks)),
        (CUPY, sorted(recipe.frameworks.contains_key(&Framework::Cupy).then(|| cupy(recipe)))),
        ("targets", sorted(targets)),
        ("archs", sorted(&recipe.archs)),
        ("apt", sorted(&recipe.apt)),
        ("pip", sorted(&recipe.pip)),
        ("constraints", sorted(&recipe.constraints)),
        ("overrides", sorted(&recipe.overrides)),
        ("indexes", sorted(recipe.indexes.iter().map(|(name, role)| format!("{name} from {role}")))),
        ("extensions", sorted(recipe.extensions.iter().map(extension))),
        ("user", sorted(recipe.needs_useradd().then_some("named"))),
        ("downloads", sorted(recipe.downloads())),
        ("images", sorted(recipe.donor_images())),
        ("stages", sorted(recipe.stages.iter().map(|stage| &stage.name))),
    ];
    keys.into_iter().filter(|(_, values)| !values.is_empty()).map(|(key, values)| (key.to_owned(), values)).collect()
}

/// It starts with where the source is, which [`crate::resolve::extensions`] reads back.
fn extension(it: &Extension) -> String {
    let extras = it.extras.iter().map(|extra| format!(" [{extra}]"));
    let tools = it.build_requires.iter().map(|tool| format!(" with {tool}"));
    let isolation = (!it.is_isolated).then(|| " without isolation".to_owned());
    [it.to_string()].into_iter().chain(extras).chain(isolation).chain(tools).collect()
}

/// The lines that ask for the extension `name`.
pub fn extension_lines<'a>(asked: &'a LockInputs, name: &'a PackageName) -> impl Iterator<Item = &'a String> {
    let is_its = |line: &&String| line.split([' ', '=', '<', '>', '!', '~']).next() == Some(name.as_ref());
    asked.get("extensions").into_iter().flatten().filter(is_its)
}

/// A stage's name, and a hash of all that it asks for and does.
pub fn stage_in_short(Stage { name, recipe }: &Stage) -> String {
    let steps = Vec::from_iter(recipe.steps.iter().map(ToString::to_string));
    let whole = (asked(recipe), recipe.cuda.keep_static, &recipe.env, steps, &recipe.image);
    format!("{name} ({})", CacheKey::new("stage", whole).short())
}

/// The keys whose values differ.
pub fn differences<'a>(then: &'a LockInputs, now: &'a LockInputs) -> BTreeSet<&'a str> {
    then.keys().chain(now.keys()).filter(|key| then.get(*key) != now.get(*key)).map(String::as_str).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_extensions_line_is_found_by_its_whole_name() {
        let lines = ["ops-extra==1", "ops", "ops>=2 without isolation", "ops @ https://example.com/ops.tar.gz"];
        let asked = LockInputs::from([("extensions".into(), lines.map(String::from).into())]);
        assert_eq!(Vec::from_iter(extension_lines(&asked, &"ops".parse().unwrap())), lines[1..]);
    }
}

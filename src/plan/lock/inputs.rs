//! Records the parts of a recipe that a lock was made for, so that an offline comparison can tell
//! whether the lock is stale.
//!
//! A lock records the exact versions and hashes of everything that a recipe installs. Those parts
//! of the recipe are the lock inputs. An extension is a Python package that is built from source,
//! such as a PyTorch CUDA extension. A stage is a helper image that the main image copies files
//! from.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use pep508_rs::PackageName;

use crate::check;
use crate::model::CacheKey;
use crate::model::facts::Framework;
use crate::recipe::{Base, Conda, Extension, FileLocation, PipResolution, Recipe, Stage};

/// The values of each recipe key that affects which packages are installed. A lock stores them
/// under `[asked]`.
pub type LockInputs = BTreeMap<String, Vec<String>>;

/// The key that records which CUDA version cupy's package is for. Locks from release 0.1.0 lack it.
pub const CUPY_KEY: &str = "cupy";

fn cupy_input(recipe: &Recipe) -> String {
    check::named_cuda_major(recipe, Framework::Cupy).map_or("for the toolkit".into(), |major| {
        format!("for CUDA {major}")
    })
}

/// Returns the recipe's lock inputs in canonical spelling. That spelling is part of the lock
/// format.
pub fn lock_inputs(recipe: &Recipe) -> LockInputs {
    fn sorted(items: impl IntoIterator<Item = impl Display>) -> Vec<String> {
        items
            .into_iter()
            .map(|item| item.to_string())
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect()
    }
    fn join_with_spaces(words: impl IntoIterator<Item = Option<String>>) -> String {
        words
            .into_iter()
            .flatten()
            .filter(|word| !word.is_empty())
            .collect::<Vec<_>>()
            .join(" ")
    }
    // A local file is recorded by name, because its path depends on the working folder. Its hash
    // identifies it.
    let file = |file: &Option<FileLocation>| {
        file.as_ref().map(|file| match file {
            FileLocation::Url(url) => url.to_string(),
            FileLocation::Path(_) => file.file_name(),
        })
    };
    let base = match &recipe.base {
        Base::Official => "official".into(),
        Base::Bootstrap => "bootstrap".into(),
        Base::Image(image) => image.to_string(),
    };
    let cuda = &recipe.cuda;
    let toolkits = cuda.toolkits.iter().map(|toolkit| {
        join_with_spaces([
            Some(format!("{} from {}", toolkit.version, toolkit.from)),
            file(&toolkit.file),
        ])
    });
    let cudnn = recipe.cudnn.iter().map(|cudnn| {
        join_with_spaces([
            Some(cudnn.version.to_string()),
            cudnn.from.map(|from| format!("from {from}")),
            file(&cudnn.file),
        ])
    });
    let frameworks = recipe.frameworks.iter().map(|(framework, request)| {
        let name = format!("{framework}{}", sorted(request.version.iter()).join(","));
        join_with_spaces([
            Some(name),
            request.variant.clone(),
            Some(sorted(&request.extras).join(",")),
            request.from_base.then(|| "from base".into()),
        ])
    });
    let targets = recipe.targets.iter().map(|target| {
        join_with_spaces([
            target.gpu.as_ref().map(|gpu| gpu.sm.to_string()),
            target.driver.as_ref().map(ToString::to_string),
        ])
    });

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
            sorted(recipe.apt_sources.iter().map(|source| {
                format!(
                    "{} {} {}",
                    source.name,
                    source.sources_list_fields(),
                    source.fingerprint
                )
            })),
        ),
        ("gcc", sorted(&recipe.gcc)),
        (
            "python",
            sorted(recipe.python.iter().map(|python| {
                join_with_spaces([
                    Some(python.to_string()),
                    recipe.python_from_base.then(|| "from base".into()),
                ])
            })),
        ),
        ("frameworks", sorted(frameworks)),
        (
            CUPY_KEY,
            sorted(
                recipe
                    .frameworks
                    .contains_key(&Framework::Cupy)
                    .then(|| cupy_input(recipe)),
            ),
        ),
        ("jit", sorted((!recipe.jit).then_some(false))),
        ("targets", sorted(targets)),
        ("archs", sorted(&recipe.archs)),
        ("apt", sorted(&recipe.apt)),
        (
            "conda",
            recipe.conda.as_ref().map(conda_input).unwrap_or_default(),
        ),
        ("pip", sorted(&recipe.pip)),
        ("constraints", sorted(&recipe.constraints)),
        ("overrides", sorted(&recipe.overrides)),
        (
            "resolve",
            sorted(Some(recipe.resolution).filter(|it| *it != PipResolution::Strict)),
        ),
        (
            "install-last",
            Vec::from_iter(recipe.install_last.iter().map(ToString::to_string)),
        ),
        (
            "indexes",
            sorted(
                recipe
                    .indexes
                    .iter()
                    .map(|(name, index)| format!("{name} from {index}")),
            ),
        ),
        (
            "extensions",
            sorted(recipe.extensions.iter().map(extension_input)),
        ),
        ("user", sorted(recipe.needs_useradd().then_some("named"))),
        ("downloads", sorted(recipe.downloads())),
        ("images", sorted(recipe.copy_source_images())),
        (
            "stages",
            sorted(recipe.stages.iter().map(|stage| &stage.name)),
        ),
    ];
    keys.into_iter()
        .filter(|(_, values)| !values.is_empty())
        .map(|(key, values)| (key.to_owned(), values))
        .collect()
}

/// Returns the lines for the `conda` key. Only the order of the channels matters.
fn conda_input(conda: &Conda) -> Vec<String> {
    let channels = Vec::from_iter(conda.searched_channels().iter().map(ToString::to_string));
    let mut lines = vec![format!("from {} ({})", channels.join(", "), conda.priority)];
    lines.extend(conda.exclude_newer.map(|time| format!("until {time}")));
    lines.extend(BTreeSet::from_iter(
        conda.packages.iter().map(ToString::to_string),
    ));
    lines.extend(BTreeSet::from_iter(
        conda.explicit.iter().map(ToString::to_string),
    ));
    lines
}

/// Returns an extension's line. It must start with the source, which `resolve::python::extensions`
/// reads back.
fn extension_input(extension: &Extension) -> String {
    let extras = extension.extras.iter().map(|extra| format!(" [{extra}]"));
    let tools = extension
        .build_requires
        .iter()
        .map(|tool| format!(" with {tool}"));
    let isolation = (!extension.uses_build_isolation).then(|| " without isolation".to_owned());
    // `resolve::python::prebuilt` looks for the address at the end of the line.
    let wheels = (extension.wheels.iter()).map(|address| format!(" or a wheel from {address}"));
    [extension.to_string()]
        .into_iter()
        .chain(extras)
        .chain(isolation)
        .chain(tools)
        .chain(wheels)
        .collect()
}

/// Returns the lines of `inputs` that request the extension `name`.
pub fn extension_lines<'a>(
    inputs: &'a LockInputs,
    name: &'a PackageName,
) -> impl Iterator<Item = &'a String> {
    // A line starts with the package's name, as in `flash-attn==2.8.3`.
    let is_for_package =
        |line: &&String| line.split([' ', '=', '<', '>', '!', '~']).next() == Some(name.as_ref());
    inputs
        .get("extensions")
        .into_iter()
        .flatten()
        .filter(is_for_package)
}

/// Returns a stage's name with a hash of its lock inputs, variables, steps and settings.
pub fn stage_fingerprint(Stage { name, recipe }: &Stage) -> String {
    let steps = Vec::from_iter(recipe.steps.iter().map(ToString::to_string));
    let inputs = (
        lock_inputs(recipe),
        recipe.cuda.keep_static,
        &recipe.env,
        steps,
        &recipe.image,
    );
    format!("{name} ({})", CacheKey::new("stage", inputs).short())
}

/// Returns the keys whose values differ.
pub fn changed_keys<'a>(old: &'a LockInputs, new: &'a LockInputs) -> BTreeSet<&'a str> {
    old.keys()
        .chain(new.keys())
        .filter(|key| old.get(*key) != new.get(*key))
        .map(String::as_str)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_order_of_conda_specs_matters_only_if_it_orders_their_channels() {
        let inputs = |specs: &str| {
            let text = format!("os: debian 12\ncuda: 12.9\nconda: [{specs}]");
            lock_inputs(&Recipe::from_text("r.yaml", &text).unwrap())
        };
        assert_eq!(inputs("'one::a', b"), inputs("b, 'one::a'"));
        assert_ne!(inputs("'one::a', 'two::b'"), inputs("'two::b', 'one::a'"));
    }

    #[test]
    fn extension_lines_match_the_whole_package_name() {
        let lines = [
            "ops-extra==1",
            "ops",
            "ops>=2 without isolation",
            "ops @ https://example.com/ops.tar.gz",
        ];
        let inputs = LockInputs::from([("extensions".into(), lines.map(String::from).into())]);
        assert_eq!(
            Vec::from_iter(extension_lines(&inputs, &"ops".parse().unwrap())),
            lines[1..]
        );
    }
}

//! Defines the edits that `check` can suggest. An edit can be applied to a copy of the recipe,
//! described in a hint, or written as `--set` values.

use std::collections::BTreeSet;

use pep440_rs::{Version, VersionSpecifier};
use pep508_rs::{PackageName, Requirement};
use serde_json::json;

use crate::model::facts::{Distro, Framework, TORCH_FAMILY};
use crate::model::version::{CudaKind, CudnnKind, DriverVersion, PythonVersion, VersionReq};
use crate::model::{Target, installs_driver, join_words};
use crate::recipe::{
    Base, Cudnn, FileLocation, InstallMethod, Profile, Recipe, RequestedFramework,
    RequestedToolkit, Tool,
};

/// One edit to a recipe. Each `usize` is an index into the recipe's toolkits or targets.
#[derive(Clone, PartialEq)]
pub enum RecipeEdit {
    AnyGcc,
    AnyNccl,
    Cudnn(VersionReq<CudnnKind>),
    Python(PythonVersion),
    InstallMethod(usize, InstallMethod),
    Cuda(usize, VersionReq<CudaKind>),
    /// Sets a framework to a `major.minor` series, or to the latest version if that is `None`.
    Framework(Framework, Option<[u64; 2]>),
    Devel,
    NoTool(Tool),
    NoAptDrivers,
    NoVariable(String),
    NoArchs,
    Os(&'static Distro),
    Driver(usize, Option<DriverVersion>),
    NoPackage(PackageName),
    NoFramework(Framework),
    NoToolkit(usize),
    NoTarget(usize),
}

/// Returns a copy of `recipe` with `edits` applied.
///
/// Removals must come last, highest index first, so that the other indexes stay valid.
pub fn apply_edits<'a>(recipe: &Recipe, edits: impl IntoIterator<Item = &'a RecipeEdit>) -> Recipe {
    let mut recipe = recipe.clone();
    for edit in edits {
        let toolkits = &mut recipe.cuda.toolkits;
        match edit.clone() {
            RecipeEdit::AnyGcc => recipe.gcc = None,
            RecipeEdit::AnyNccl => recipe.nccl = Some(VersionReq::Newest),
            RecipeEdit::Cudnn(version) => {
                let from = recipe
                    .cudnn
                    .filter(|old| old.file.is_none())
                    .and_then(|old| old.from);
                recipe.cudnn = Some(Cudnn {
                    version,
                    from,
                    file: None,
                });
            }
            RecipeEdit::Python(version) => recipe.python = Some(version),
            RecipeEdit::InstallMethod(index, from) => {
                toolkits[index].from = from;
                toolkits[index].file = None;
            }
            RecipeEdit::Cuda(index, version) => {
                toolkits[index].version = version;
                toolkits[index].file = None;
            }
            RecipeEdit::Framework(framework, series) => {
                let version = series
                    .map(|series| VersionSpecifier::equals_star_version(Version::new(series)));
                let requested = RequestedFramework {
                    version: version.into_iter().collect(),
                    ..Default::default()
                };
                recipe.frameworks.insert(framework, requested);
            }
            RecipeEdit::Devel => recipe.cuda.profile = Profile::Devel,
            RecipeEdit::NoTool(tool) => recipe.cuda.tools.retain(|other| *other != tool),
            RecipeEdit::NoAptDrivers => {
                recipe.apt.retain(|package| !installs_driver(&package.name))
            }
            RecipeEdit::NoVariable(name) => recipe.env.retain(|(other, _)| *other != name),
            RecipeEdit::NoArchs => recipe.archs.clear(),
            RecipeEdit::Os(os) => recipe.os = os,
            RecipeEdit::Driver(index, driver) => recipe.targets[index].driver = driver,
            RecipeEdit::NoPackage(name) => recipe.pip.retain(|line| line.name != name),
            RecipeEdit::NoFramework(framework) => drop(recipe.frameworks.remove(&framework)),
            RecipeEdit::NoToolkit(index) => drop(toolkits.remove(index)),
            RecipeEdit::NoTarget(index) => drop(recipe.targets.remove(index)),
        }
    }
    recipe
}

/// Formats a series as `major.minor`, or as `latest` if there is none.
fn format_series(series: Option<[u64; 2]>) -> String {
    series.map_or("latest".into(), |[major, minor]| format!("{major}.{minor}"))
}

/// Returns the `pip` requirement that selects this series of a framework.
fn requirement(framework: Framework, series: Option<[u64; 2]>) -> String {
    series.map_or(framework.to_string(), |_| {
        format!("{framework}=={}.*", format_series(series))
    })
}

/// Returns whether the recipe names `framework` only under `pip`, and not under `frameworks`.
fn is_only_under_pip(recipe: &Recipe, framework: Framework) -> bool {
    recipe.span_of(&format!("frameworks.{framework}")).is_none()
}

/// Returns whether the recipe has one of these keys under `cuda`.
fn has_cuda_key(recipe: &Recipe, keys: &[&str]) -> bool {
    keys.iter()
        .any(|key| recipe.span_of(&format!("cuda.{key}")).is_some())
}

/// Returns whether `cuda` is a map with more than a version, or becomes one through `edits`.
/// Writing `cuda: VERSION` would then discard its other keys.
fn cuda_is_map(recipe: &Recipe, edits: &[RecipeEdit]) -> bool {
    has_cuda_key(recipe, &["from", "file", "profile", "tools", "compat"])
        || edits
            .iter()
            .any(|edit| matches!(edit, RecipeEdit::InstallMethod(..)))
}

impl RecipeEdit {
    /// Describes this edit for a hint. `edits` holds all the edits that the hint suggests.
    pub fn describe(&self, recipe: &Recipe, edits: &[RecipeEdit]) -> String {
        let toolkits = &recipe.cuda.toolkits;
        let target = |index: &usize| {
            recipe.targets[*index]
                .gpu
                .as_ref()
                .map_or(format!("target {}", index + 1), |gpu| gpu.to_string())
        };
        let without_file = |has_file: bool| if has_file { " without its `file`" } else { "" };
        match self {
            Self::AnyGcc => "set `gcc: auto`".into(),
            Self::AnyNccl => "set `nccl: latest`".into(),
            Self::Cudnn(version) => {
                let has_file = recipe
                    .cudnn
                    .as_ref()
                    .is_some_and(|cudnn| cudnn.file.is_some());
                format!("set `cudnn: {version}`{}", without_file(has_file))
            }
            Self::Python(version) => format!("set `python: {version}`"),
            Self::InstallMethod(index, from) => {
                let RequestedToolkit { version, file, .. } = &toolkits[*index];
                let has_more = has_cuda_key(recipe, &["from", "profile", "tools"]);
                match toolkits.len() {
                    1 if has_more => format!(
                        "set `from: {from}` under `cuda`{}",
                        without_file(file.is_some())
                    ),
                    1 => format!("set `cuda: {{version: {version}, from: {from}}}`"),
                    _ => format!("write CUDA {version} as `{{version: {version}, from: {from}}}`"),
                }
            }
            Self::Cuda(index, version) => match toolkits.len() {
                1 => {
                    let key = if cuda_is_map(recipe, edits) {
                        "cuda.version"
                    } else {
                        "cuda"
                    };
                    format!(
                        "set `{key}: {version}`{}",
                        without_file(toolkits[*index].file.is_some())
                    )
                }
                _ => format!("replace CUDA {} with {version}", toolkits[*index].version),
            },
            Self::Framework(framework, series) if is_only_under_pip(recipe, *framework) => {
                format!("ask for `{}`", requirement(*framework, *series))
            }
            Self::Framework(framework, series) => {
                let variant = recipe.frameworks[framework]
                    .variant
                    .as_ref()
                    .map(|name| format!(" without `{name}`"));
                format!(
                    "set `{framework}: {}`{}",
                    format_series(*series),
                    variant.unwrap_or_default()
                )
            }
            Self::Devel => "set `profile: devel`".into(),
            Self::NoTool(tool) => format!("remove {tool} from `tools`"),
            Self::NoAptDrivers => {
                let drivers = recipe
                    .apt
                    .iter()
                    .filter(|package| installs_driver(&package.name));
                format!(
                    "remove {} from `apt`",
                    join_words(drivers.map(|package| format!("`{}`", package.name)), "and")
                )
            }
            Self::NoVariable(name) => format!("remove {name} from `env`"),
            Self::NoArchs => "remove `archs`".into(),
            Self::Os(os) => format!("set `os: {}`", os.id()),
            Self::Driver(index, Some(driver)) => {
                let verb = if recipe.targets[*index].driver.as_ref() < Some(driver) {
                    "upgrade"
                } else {
                    "downgrade"
                };
                let which_target = if recipe.targets.len() > 1 {
                    format!(" for {}", target(index))
                } else {
                    String::new()
                };
                format!("{verb} the driver to {driver}{which_target}")
            }
            Self::Driver(index, None) => format!("remove the `driver` of {}", target(index)),
            Self::NoPackage(name) => format!("move {name} to another image"),
            Self::NoFramework(framework) => format!("move {framework} to another image"),
            Self::NoToolkit(index) => format!("remove CUDA {}", toolkits[*index].version),
            Self::NoTarget(index) => format!("remove {} from `targets`", target(index)),
        }
    }
}

/// Returns the `--set` values that apply `edits`.
pub fn set_values(recipe: &Recipe, edits: &[RecipeEdit]) -> Vec<String> {
    let after = apply_edits(recipe, edits);
    let is_written = |key: &str| recipe.span_of(key).is_some();
    let clear_if_written = |key: &str| is_written(key).then(|| format!("{key}="));
    let mut set = Vec::new();
    for edit in edits {
        match edit {
            RecipeEdit::AnyGcc => set.push("gcc=auto".into()),
            RecipeEdit::AnyNccl => set.push("nccl=latest".into()),
            RecipeEdit::Cudnn(version) => {
                set.push(format!("cudnn.version={version}"));
                if let Some(clear_file) = clear_if_written("cudnn.file") {
                    set.extend(clear_if_written("cudnn.from"));
                    set.push(clear_file);
                }
            }
            RecipeEdit::Python(version) => set.push(format!("python.version={version}")),
            RecipeEdit::InstallMethod(..) | RecipeEdit::Cuda(..) | RecipeEdit::NoToolkit(_) => {
                let is_plain =
                    recipe.cuda.toolkits.len() == 1 && !is_written("cuda.version.0.version");
                set.push(match edit {
                    RecipeEdit::InstallMethod(_, from) if is_plain => format!("cuda.from={from}"),
                    RecipeEdit::Cuda(_, version) if is_plain => format!("cuda.version={version}"),
                    _ => {
                        let has_shared_method = is_written("cuda.from");
                        let toolkits = after
                            .cuda
                            .toolkits
                            .iter()
                            .map(|toolkit| toolkit_yaml(toolkit, has_shared_method));
                        format!("cuda.version={}", yaml_list(toolkits))
                    }
                });
                set.extend(clear_if_written("cuda.file"));
            }
            RecipeEdit::Framework(framework, _) | RecipeEdit::NoFramework(framework) => {
                if !is_only_under_pip(recipe, *framework) {
                    let version = if let RecipeEdit::Framework(_, series) = edit {
                        format_series(*series)
                    } else {
                        "none".into()
                    };
                    set.push(format!("frameworks.{framework}.version={version}"));
                    set.extend(clear_if_written(&format!("frameworks.{framework}.variant")));
                }
                set.extend(pip_set_value(recipe, edits));
            }
            RecipeEdit::NoPackage(_) => set.extend(pip_set_value(recipe, edits)),
            RecipeEdit::Devel => set.push("cuda.profile=devel".into()),
            RecipeEdit::NoTool(_) => {
                set.push(format!("cuda.tools={}", yaml_list(&after.cuda.tools)))
            }
            RecipeEdit::NoAptDrivers => set.push(format!(
                "apt={}",
                yaml_list(after.apt.iter().map(|package| json!(package.to_string())))
            )),
            RecipeEdit::NoVariable(name) => set.push(format!("env.{name}=")),
            RecipeEdit::NoArchs => set.push("archs=".into()),
            RecipeEdit::Os(os) => {
                set.push(format!("os={}", os.id()));
                if matches!(recipe.base, Base::Image(_)) {
                    set.push("base=official".into());
                }
            }
            RecipeEdit::Driver(..) | RecipeEdit::NoTarget(_) => {
                set.push(format!(
                    "targets={}",
                    yaml_list(after.targets.iter().filter_map(target_yaml))
                ));
            }
        }
    }

    let mut seen = BTreeSet::new();
    set.retain(|text| seen.insert(text.clone()));
    set
}

/// Formats `items` as a one-line YAML list.
fn yaml_list(items: impl IntoIterator<Item = impl ToString>) -> String {
    format!(
        "[{}]",
        items
            .into_iter()
            .map(|item| item.to_string())
            .collect::<Vec<_>>()
            .join(", ")
    )
}

/// Formats a toolkit as an item of `cuda.version`. `has_shared_method` says that the recipe sets
/// `cuda.from`, which an item without its own `from` would inherit.
fn toolkit_yaml(
    RequestedToolkit {
        version,
        from,
        file,
    }: &RequestedToolkit,
    has_shared_method: bool,
) -> String {
    let file = file.as_ref().map(|file| match file {
        FileLocation::Url(address) => json!(address.to_string()),
        FileLocation::Path(path) => json!(path.to_string_lossy()),
    });
    match file {
        Some(file) => format!("{{version: {version}, from: {from}, file: {file}}}"),
        None if *from == InstallMethod::Nvidia && !has_shared_method => version.to_string(),
        None => format!("{{version: {version}, from: {from}}}"),
    }
}

/// Formats a target as a one-line YAML map, or returns `None` if it has no GPU and no driver.
fn target_yaml(target: &Target) -> Option<String> {
    let gpu = target
        .gpu
        .iter()
        .map(|gpu| format!("gpu: {}", json!(gpu.short_name())));
    let fields: Vec<_> = gpu
        .chain(
            target
                .driver
                .iter()
                .map(|driver| format!("driver: {driver}")),
        )
        .collect();
    (!fields.is_empty()).then(|| format!("{{{}}}", fields.join(", ")))
}

/// Returns the `--set` value for `pip`, if one of `edits` affects a package that is listed there.
fn pip_set_value(recipe: &Recipe, edits: &[RecipeEdit]) -> Option<String> {
    let old = recipe.pip_lines();
    let is_kept = |line: &&&str| {
        let name = line
            .parse::<Requirement>()
            .map(|requirement| requirement.name.to_string())
            .unwrap_or_default();
        !edits.iter().any(|edit| match edit {
            // torchvision and the like would install torch again.
            RecipeEdit::NoFramework(Framework::Torch) => TORCH_FAMILY.contains(&name.as_str()),
            RecipeEdit::NoFramework(framework) | RecipeEdit::Framework(framework, _) => {
                Framework::of_project(&name) == Some(*framework)
            }
            RecipeEdit::NoPackage(package) => package.as_ref() == name,
            _ => false,
        })
    };
    let mut lines: Vec<_> = old
        .iter()
        .filter(is_kept)
        .map(ToString::to_string)
        .collect();
    lines.extend(edits.iter().filter_map(|edit| match edit {
        RecipeEdit::Framework(framework, series) if is_only_under_pip(recipe, *framework) => {
            Some(requirement(*framework, *series))
        }
        _ => None,
    }));
    (lines != old).then(|| {
        format!(
            "pip={}",
            json!(Vec::from_iter(
                lines.iter().map(|line| recipe.pip_item(line))
            ))
        )
    })
}

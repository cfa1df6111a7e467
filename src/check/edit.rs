//! Defines the edits that `check` can suggest. An edit can be applied to a copy of the recipe,
//! described in a hint, or written as `--set` values.
//!
//! `--set KEY=VALUE` overrides a recipe key on the command line, and `KEY=` removes the key. A
//! target is a machine (a GPU and a driver) that the image must run on. A series is a `major.minor`
//! version, such as 12.9.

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
    AutoGcc,
    LatestNccl,
    Cudnn(VersionReq<CudnnKind>),
    Python(PythonVersion),
    InstallMethod(usize, InstallMethod),
    Cuda(usize, VersionReq<CudaKind>),
    /// Sets a framework to a `major.minor` series, or to the latest version if that is `None`.
    Framework(Framework, Option<[u64; 2]>),
    /// Sets `profile: devel`, which has both nvcc and CUDA's libraries.
    Devel,
    RemoveTool(Tool),
    RemoveAptDrivers,
    RemoveVariable(String),
    RemoveArchs,
    Os(&'static Distro),
    /// Sets a target's driver, or removes it if the version is `None`.
    Driver(usize, Option<DriverVersion>),
    RemovePackage(PackageName),
    RemoveFramework(Framework),
    RemoveToolkit(usize),
    RemoveTarget(usize),
}

/// Returns a copy of `recipe` with `edits` applied.
///
/// Removals must come last, highest index first, so that the other indexes stay valid.
pub fn apply_edits<'a>(recipe: &Recipe, edits: impl IntoIterator<Item = &'a RecipeEdit>) -> Recipe {
    let mut recipe = recipe.clone();
    for edit in edits {
        let toolkits = &mut recipe.cuda.toolkits;
        match edit.clone() {
            RecipeEdit::AutoGcc => recipe.gcc = None,
            RecipeEdit::LatestNccl => recipe.nccl = Some(VersionReq::Newest),
            RecipeEdit::Cudnn(version) => {
                // `from` is the install method. It is kept, unless it goes with a `file`.
                let from = recipe
                    .cudnn
                    .filter(|cudnn| cudnn.file.is_none())
                    .and_then(|cudnn| cudnn.from);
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
            RecipeEdit::RemoveTool(tool) => recipe.cuda.tools.retain(|other| *other != tool),
            RecipeEdit::RemoveAptDrivers => {
                recipe.apt.retain(|package| !installs_driver(&package.name))
            }
            RecipeEdit::RemoveVariable(name) => recipe.env.retain(|(other, _)| *other != name),
            RecipeEdit::RemoveArchs => recipe.archs.clear(),
            RecipeEdit::Os(os) => recipe.os = os,
            RecipeEdit::Driver(index, driver) => recipe.targets[index].driver = driver,
            RecipeEdit::RemovePackage(name) => recipe.pip.retain(|line| line.name != name),
            RecipeEdit::RemoveFramework(framework) => drop(recipe.frameworks.remove(&framework)),
            RecipeEdit::RemoveToolkit(index) => drop(toolkits.remove(index)),
            RecipeEdit::RemoveTarget(index) => drop(recipe.targets.remove(index)),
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
        let target_label = |index: &usize| {
            recipe.targets[*index]
                .gpu
                .as_ref()
                .map_or(format!("target {}", index + 1), |gpu| gpu.to_string())
        };
        let without_file = |has_file: bool| if has_file { " without its `file`" } else { "" };
        match self {
            Self::AutoGcc => "set `gcc: auto`".into(),
            Self::LatestNccl => "set `nccl: latest`".into(),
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
                let has_other_cuda_keys = has_cuda_key(recipe, &["from", "profile", "tools"]);
                match toolkits.len() {
                    1 if has_other_cuda_keys => format!(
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
            Self::RemoveTool(tool) => format!("remove {tool} from `tools`"),
            Self::RemoveAptDrivers => {
                let drivers = recipe
                    .apt
                    .iter()
                    .filter(|package| installs_driver(&package.name));
                format!(
                    "remove {} from `apt`",
                    join_words(drivers.map(|package| format!("`{}`", package.name)), "and")
                )
            }
            Self::RemoveVariable(name) => format!("remove {name} from `env`"),
            Self::RemoveArchs => "remove `archs`".into(),
            Self::Os(os) => format!("set `os: {}`", os.id()),
            Self::Driver(index, Some(driver)) => {
                let verb = if recipe.targets[*index].driver.as_ref() < Some(driver) {
                    "upgrade"
                } else {
                    "downgrade"
                };
                let which_target = if recipe.targets.len() > 1 {
                    format!(" for {}", target_label(index))
                } else {
                    String::new()
                };
                format!("{verb} the driver to {driver}{which_target}")
            }
            Self::Driver(index, None) => format!("remove the `driver` of {}", target_label(index)),
            Self::RemovePackage(name) => format!("move {name} to another image"),
            Self::RemoveFramework(framework) => format!("move {framework} to another image"),
            Self::RemoveToolkit(index) => format!("remove CUDA {}", toolkits[*index].version),
            Self::RemoveTarget(index) => format!("remove {} from `targets`", target_label(index)),
        }
    }
}

/// Returns the `--set` values that apply `edits`.
pub fn set_arguments(recipe: &Recipe, edits: &[RecipeEdit]) -> Vec<String> {
    let edited = apply_edits(recipe, edits);
    // A key has a span (a source location) only if it is written in the recipe.
    let is_written = |key: &str| recipe.span_of(key).is_some();
    let clear_if_written = |key: &str| is_written(key).then(|| format!("{key}="));
    let mut arguments = Vec::new();
    for edit in edits {
        match edit {
            RecipeEdit::AutoGcc => arguments.push("gcc=auto".into()),
            RecipeEdit::LatestNccl => arguments.push("nccl=latest".into()),
            RecipeEdit::Cudnn(version) => {
                arguments.push(format!("cudnn.version={version}"));
                if let Some(clear_file) = clear_if_written("cudnn.file") {
                    arguments.extend(clear_if_written("cudnn.from"));
                    arguments.push(clear_file);
                }
            }
            RecipeEdit::Python(version) => arguments.push(format!("python.version={version}")),
            RecipeEdit::InstallMethod(..) | RecipeEdit::Cuda(..) | RecipeEdit::RemoveToolkit(_) => {
                // A plain toolkit is written as a version, and not as a `{version: ...}` item.
                let has_one_plain_toolkit =
                    recipe.cuda.toolkits.len() == 1 && !is_written("cuda.version.0.version");
                arguments.push(match edit {
                    RecipeEdit::InstallMethod(_, from) if has_one_plain_toolkit => {
                        format!("cuda.from={from}")
                    }
                    RecipeEdit::Cuda(_, version) if has_one_plain_toolkit => {
                        format!("cuda.version={version}")
                    }
                    _ => {
                        let has_shared_method = is_written("cuda.from");
                        let toolkits = edited
                            .cuda
                            .toolkits
                            .iter()
                            .map(|toolkit| toolkit_yaml(toolkit, has_shared_method));
                        format!("cuda.version={}", yaml_list(toolkits))
                    }
                });
                arguments.extend(clear_if_written("cuda.file"));
            }
            RecipeEdit::Framework(framework, _) | RecipeEdit::RemoveFramework(framework) => {
                if !is_only_under_pip(recipe, *framework) {
                    let version = if let RecipeEdit::Framework(_, series) = edit {
                        format_series(*series)
                    } else {
                        "none".into()
                    };
                    arguments.push(format!("frameworks.{framework}.version={version}"));
                    arguments.extend(clear_if_written(&format!("frameworks.{framework}.variant")));
                }
                arguments.extend(pip_set_argument(recipe, edits));
            }
            RecipeEdit::RemovePackage(_) => arguments.extend(pip_set_argument(recipe, edits)),
            RecipeEdit::Devel => arguments.push("cuda.profile=devel".into()),
            RecipeEdit::RemoveTool(_) => {
                arguments.push(format!("cuda.tools={}", yaml_list(&edited.cuda.tools)))
            }
            RecipeEdit::RemoveAptDrivers => arguments.push(format!(
                "apt={}",
                yaml_list(edited.apt.iter().map(|package| json!(package.to_string())))
            )),
            RecipeEdit::RemoveVariable(name) => arguments.push(format!("env.{name}=")),
            RecipeEdit::RemoveArchs => arguments.push("archs=".into()),
            RecipeEdit::Os(os) => {
                arguments.push(format!("os={}", os.id()));
                if matches!(recipe.base, Base::Image(_)) {
                    arguments.push("base=official".into());
                }
            }
            RecipeEdit::Driver(..) | RecipeEdit::RemoveTarget(_) => {
                arguments.push(format!(
                    "targets={}",
                    yaml_list(edited.targets.iter().filter_map(target_yaml))
                ));
            }
        }
    }

    let mut seen = BTreeSet::new();
    arguments.retain(|text| seen.insert(text.clone()));
    arguments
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
fn pip_set_argument(recipe: &Recipe, edits: &[RecipeEdit]) -> Option<String> {
    let old_lines = recipe.pip_lines();
    let is_kept = |line: &&&str| {
        let name = line
            .parse::<Requirement>()
            .map(|requirement| requirement.name.to_string())
            .unwrap_or_default();
        !edits.iter().any(|edit| match edit {
            // torchvision and the like would install torch again.
            RecipeEdit::RemoveFramework(Framework::Torch) => TORCH_FAMILY.contains(&name.as_str()),
            RecipeEdit::RemoveFramework(framework) | RecipeEdit::Framework(framework, _) => {
                Framework::of_project(&name) == Some(*framework)
            }
            RecipeEdit::RemovePackage(package) => package.as_ref() == name,
            _ => false,
        })
    };
    let mut lines: Vec<_> = old_lines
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
    (lines != old_lines).then(|| {
        format!(
            "pip={}",
            json!(Vec::from_iter(
                // `pip_item` restores the line's options, such as `index`.
                lines.iter().map(|line| recipe.pip_item(line))
            ))
        )
    })
}

//! A change to a recipe: made on a copy, put into words, and written as values for `--set`.

use std::collections::BTreeSet;

use pep440_rs::{Version, VersionSpecifier};
use pep508_rs::{PackageName, Requirement};
use serde_json::json;

use crate::model::facts::{Distro, Framework, TORCH_FAMILY};
use crate::model::version::{DriverVersion, OfCuda, OfCudnn, PythonVersion, VersionReq};
use crate::model::{Target, brings_driver, listed};
use crate::recipe::{
    Base, Cudnn, FileLocation, InstallMethod, Profile, Recipe, RequestedFramework, RequestedToolkit, Tool,
};

/// A number is a position among the recipe's toolkits or targets.
#[derive(Clone, PartialEq)]
pub enum Change {
    AnyGcc,
    AnyNccl,
    Cudnn(VersionReq<OfCudnn>),
    Python(PythonVersion),
    InstallMethod(usize, InstallMethod),
    Cuda(usize, VersionReq<OfCuda>),
    /// To a series, or to the latest.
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

/// Removals come last in `changes`, the later positions first.
pub fn applied<'a>(recipe: &Recipe, changes: impl IntoIterator<Item = &'a Change>) -> Recipe {
    let mut recipe = recipe.clone();
    for change in changes {
        let toolkits = &mut recipe.cuda.toolkits;
        match change.clone() {
            Change::AnyGcc => recipe.gcc = None,
            Change::AnyNccl => recipe.nccl = Some(VersionReq::Newest),
            Change::Cudnn(version) => {
                let from = recipe.cudnn.filter(|old| old.file.is_none()).and_then(|old| old.from);
                recipe.cudnn = Some(Cudnn { version, from, file: None });
            }
            Change::Python(version) => recipe.python = Some(version),
            Change::InstallMethod(at, from) => (toolkits[at].from, toolkits[at].file) = (from, None),
            Change::Cuda(at, version) => (toolkits[at].version, toolkits[at].file) = (version, None),
            Change::Framework(framework, series) => {
                let version = series.map(|it| VersionSpecifier::equals_star_version(Version::new(it)));
                let wanted = RequestedFramework { version: version.into_iter().collect(), ..Default::default() };
                recipe.frameworks.insert(framework, wanted);
            }
            Change::Devel => recipe.cuda.profile = Profile::Devel,
            Change::NoTool(tool) => recipe.cuda.tools.retain(|other| *other != tool),
            Change::NoAptDrivers => recipe.apt.retain(|package| !brings_driver(&package.name)),
            Change::NoVariable(name) => recipe.env.retain(|(other, _)| *other != name),
            Change::NoArchs => recipe.archs.clear(),
            Change::Os(os) => recipe.os = os,
            Change::Driver(at, driver) => recipe.targets[at].driver = driver,
            Change::NoPackage(name) => recipe.pip.retain(|line| line.name != name),
            Change::NoFramework(framework) => drop(recipe.frameworks.remove(&framework)),
            Change::NoToolkit(at) => drop(toolkits.remove(at)),
            Change::NoTarget(at) => drop(recipe.targets.remove(at)),
        }
    }
    recipe
}

fn dotted(series: Option<[u64; 2]>) -> String {
    series.map_or("latest".into(), |[major, minor]| format!("{major}.{minor}"))
}

fn requirement(framework: Framework, series: Option<[u64; 2]>) -> String {
    series.map_or(framework.to_string(), |_| format!("{framework}=={}.*", dotted(series)))
}

fn is_under_pip_alone(recipe: &Recipe, framework: Framework) -> bool {
    recipe.place(&format!("frameworks.{framework}")).is_none()
}

impl Change {
    pub fn in_words(&self, recipe: &Recipe) -> String {
        let toolkits = &recipe.cuda.toolkits;
        let target =
            |at: &usize| recipe.targets[*at].gpu.as_ref().map_or(format!("target {}", at + 1), |it| it.to_string());
        let without_file = |has_file: bool| if has_file { " without its `file`" } else { "" };
        match self {
            Self::AnyGcc => "set `gcc: auto`".into(),
            Self::AnyNccl => "set `nccl: latest`".into(),
            Self::Cudnn(version) => {
                let has_file = recipe.cudnn.as_ref().is_some_and(|cudnn| cudnn.file.is_some());
                format!("set `cudnn: {version}`{}", without_file(has_file))
            }
            Self::Python(version) => format!("set `python: {version}`"),
            Self::InstallMethod(at, from) => {
                let RequestedToolkit { version, file, .. } = &toolkits[*at];
                let has_more =
                    ["from", "profile", "tools"].iter().any(|key| recipe.place(&format!("cuda.{key}")).is_some());
                match toolkits.len() {
                    1 if has_more => format!("set `from: {from}` under `cuda`{}", without_file(file.is_some())),
                    1 => format!("set `cuda: {{version: {version}, from: {from}}}`"),
                    _ => format!("write CUDA {version} as `{{version: {version}, from: {from}}}`"),
                }
            }
            Self::Cuda(at, version) => match toolkits.len() {
                1 => format!("set `cuda: {version}`{}", without_file(toolkits[*at].file.is_some())),
                _ => format!("replace CUDA {} with {version}", toolkits[*at].version),
            },
            Self::Framework(framework, series) if is_under_pip_alone(recipe, *framework) => {
                format!("ask for `{}`", requirement(*framework, *series))
            }
            Self::Framework(framework, series) => {
                let variant = recipe.frameworks[framework].variant.as_ref().map(|it| format!(" without `{it}`"));
                format!("set `{framework}: {}`{}", dotted(*series), variant.unwrap_or_default())
            }
            Self::Devel => "set `profile: devel`".into(),
            Self::NoTool(tool) => format!("remove {tool} from `tools`"),
            Self::NoAptDrivers => {
                let drivers = recipe.apt.iter().filter(|package| brings_driver(&package.name));
                format!("remove {} from `apt`", listed(drivers.map(|it| format!("`{}`", it.name)), "and"))
            }
            Self::NoVariable(name) => format!("remove {name} from `env`"),
            Self::NoArchs => "remove `archs`".into(),
            Self::Os(os) => format!("set `os: {}`", os.id()),
            Self::Driver(at, Some(driver)) => {
                let verb = if recipe.targets[*at].driver.as_ref() < Some(driver) { "upgrade" } else { "downgrade" };
                let whose = if recipe.targets.len() > 1 { format!(" for {}", target(at)) } else { String::new() };
                format!("{verb} the driver to {driver}{whose}")
            }
            Self::Driver(at, None) => format!("remove the `driver` of {}", target(at)),
            Self::NoPackage(name) => format!("move {name} to another image"),
            Self::NoFramework(framework) => format!("move {framework} to another image"),
            Self::NoToolkit(at) => format!("remove CUDA {}", toolkits[*at].version),
            Self::NoTarget(at) => format!("remove {} from `targets`", target(at)),
        }
    }
}

/// The values for `--set` that make `changes`.
pub fn settings(recipe: &Recipe, changes: &[Change]) -> Vec<String> {
    let after = applied(recipe, changes);
    let written = |key: &str| recipe.place(key).is_some();
    let cleared = |key: &str| written(key).then(|| format!("{key}="));
    let mut set = Vec::new();
    for change in changes {
        match change {
            Change::AnyGcc => set.push("gcc=auto".into()),
            Change::AnyNccl => set.push("nccl=latest".into()),
            Change::Cudnn(version) => {
                set.push(format!("cudnn.version={version}"));
                set.extend(
                    cleared("cudnn.file").into_iter().flat_map(|file| cleared("cudnn.from").into_iter().chain([file])),
                );
            }
            Change::Python(version) => set.push(format!("python.version={version}")),
            Change::InstallMethod(..) | Change::Cuda(..) | Change::NoToolkit(_) => {
                let is_plain = recipe.cuda.toolkits.len() == 1 && !written("cuda.version.0.version");
                set.push(match change {
                    Change::InstallMethod(_, from) if is_plain => format!("cuda.from={from}"),
                    Change::Cuda(_, version) if is_plain => format!("cuda.version={version}"),
                    _ => format!(
                        "cuda.version={}",
                        flow(after.cuda.toolkits.iter().map(|it| toolkit(it, written("cuda.from"))))
                    ),
                });
                set.extend(cleared("cuda.file"));
            }
            Change::Framework(framework, _) | Change::NoFramework(framework) => {
                if !is_under_pip_alone(recipe, *framework) {
                    let version =
                        if let Change::Framework(_, series) = change { dotted(*series) } else { "none".into() };
                    set.push(format!("frameworks.{framework}.version={version}"));
                    set.extend(cleared(&format!("frameworks.{framework}.variant")));
                }
                set.extend(pip_setting(recipe, changes));
            }
            Change::NoPackage(_) => set.extend(pip_setting(recipe, changes)),
            Change::Devel => set.push("cuda.profile=devel".into()),
            Change::NoTool(_) => set.push(format!("cuda.tools={}", flow(&after.cuda.tools))),
            Change::NoAptDrivers => set.push(format!("apt={}", flow(after.apt.iter().map(|it| json!(it.to_string()))))),
            Change::NoVariable(name) => set.push(format!("env.{name}=")),
            Change::NoArchs => set.push("archs=".into()),
            Change::Os(os) => {
                set.push(format!("os={}", os.id()));
                set.extend(matches!(recipe.base, Base::Image(_)).then(|| "base=official".into()));
            }
            Change::Driver(..) | Change::NoTarget(_) => {
                set.push(format!("targets={}", flow(after.targets.iter().filter_map(target))));
            }
        }
    }
    let mut seen = BTreeSet::new();
    set.retain(|text| seen.insert(text.clone()));
    set
}

fn flow(items: impl IntoIterator<Item = impl ToString>) -> String {
    format!("[{}]", items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", "))
}

fn toolkit(RequestedToolkit { version, from, file }: &RequestedToolkit, has_shared_route: bool) -> String {
    let file = file.as_ref().map(|file| match file {
        FileLocation::Url(address) => json!(address.to_string()),
        FileLocation::Path(path) => json!(path.to_string_lossy()),
    });
    match file {
        Some(file) => format!("{{version: {version}, from: {from}, file: {file}}}"),
        None if *from == InstallMethod::Nvidia && !has_shared_route => version.to_string(),
        None => format!("{{version: {version}, from: {from}}}"),
    }
}

fn target(target: &Target) -> Option<String> {
    let gpu = target.gpu.iter().map(|gpu| format!("gpu: {}", json!(gpu.short_name())));
    let fields: Vec<_> = gpu.chain(target.driver.iter().map(|driver| format!("driver: {driver}"))).collect();
    (!fields.is_empty()).then(|| format!("{{{}}}", fields.join(", ")))
}

/// The new `pip`, if a change is to a package that it names.
fn pip_setting(recipe: &Recipe, changes: &[Change]) -> Option<String> {
    let old = recipe.pip_lines();
    let is_kept = |line: &&&str| {
        let name = line.parse::<Requirement>().map(|it| it.name.to_string()).unwrap_or_default();
        !changes.iter().any(|change| match change {
            // torchvision would bring torch back.
            Change::NoFramework(Framework::Torch) => TORCH_FAMILY.contains(&name.as_str()),
            Change::NoFramework(it) | Change::Framework(it, _) => Framework::of_project(&name) == Some(*it),
            Change::NoPackage(it) => it.as_ref() == name,
            _ => false,
        })
    };
    let mut lines: Vec<_> = old.iter().filter(is_kept).map(ToString::to_string).collect();
    lines.extend(changes.iter().filter_map(|change| match change {
        Change::Framework(it, series) if is_under_pip_alone(recipe, *it) => Some(requirement(*it, *series)),
        _ => None,
    }));
    (lines != old).then(|| format!("pip={}", json!(Vec::from_iter(lines.iter().map(|line| recipe.pip_item(line))))))
}

//! Python, the frameworks and the other packages.

use std::collections::BTreeMap;

use pep440_rs::Version;
use serde_json::{Map, Value, json};

use super::{Aim, Draft, Found};
use crate::doctor::observe::PythonPackage;
use crate::model::facts::{Distro, Framework, TORCH_FAMILY};
use crate::model::upstream::TORCH_INDEX;
use crate::model::version::PythonVersion;
use crate::model::{listed, pattern};

/// Every environment has them.
pub const INSTALLERS: [&str; 4] = ["pip", "setuptools", "uv", "wheel"];

pub fn framework_of(name: &str) -> Option<Framework> {
    Framework::of_project(name).or_else(|| Framework::all().find(|it| it.spec().replaces.contains(name)))
}

/// Whether the framework's own requirements settle this package.
fn brings(framework: Framework, name: &str) -> bool {
    let is_cuda =
        pattern!(r"^nvidia-(cu[a-z]+|nccl|nvjitlink|nvshmem|nvtx|nvvm)(-|$)", r"^cuda-(bindings|pathfinder|toolkit)$");
    let spec = framework.spec();
    (spec.has_cuda_wheels() && is_cuda.is_in(name)) || spec.dependencies.contains(name)
}

/// conda also installs C libraries and tools, so only what is known to be a wheel too is taken for one.
fn has_wheel(name: &str, build: &str) -> bool {
    let is_python = build.contains("py")
        && !pattern!(r"^(conda|mamba|anaconda|mkl|pytorch-(cuda|mutex)|python$|_)").is_in(name)
        // These are conda's ways to name a library and its bindings. On an index, such a name may be anyone's.
        && (name == "librosa" || !pattern!(r"^(lib|py-)|-python$").is_in(name));
    framework_of(name).is_some() || (is_python && !name.ends_with("-base"))
}

pub fn describe(found: &Found, draft: &mut Draft) {
    let seen = found.seen;
    let marks: BTreeMap<_, _> =
        found.capture.iter().flat_map(|it| it.python_packages()).map(|(name, _, mark)| (name, mark)).collect();
    let present: Vec<_> = seen.python_packages.keys().filter_map(|name| framework_of(name)).collect();
    let (mut frameworks, mut pip) = (Map::new(), Vec::new());
    let mut left_out = BTreeMap::<&str, Vec<&str>>::new();
    let mut from_conda = 0;
    for (name, package) in &seen.python_packages {
        if INSTALLERS.contains(&name.as_str()) || present.iter().any(|framework| brings(*framework, name)) {
            left_out.entry("the versions of packages that Python or a framework brings").or_default().push(name);
            continue;
        }
        let is_name = pattern!(r"\A[a-z0-9]([a-z0-9-]{0,98}[a-z0-9])?\z").is_in(name);
        let Some(version) = package.version.parse::<Version>().ok().filter(|_| is_name) else {
            left_out.entry("packages whose name or version is not one that an index has").or_default().push(name);
            continue;
        };
        let conda = package.conda_build.as_deref().filter(|build| !build.starts_with("pypi"));
        let why = match (framework_of(name), marks.get(name).copied().flatten()) {
            _ if name == "tensorflow-cpu" && draft.aim == Aim::Faithful => {
                pip.push(format!("{name}=={}", version.without_local()));
                continue;
            }
            (Some(framework), mark) => {
                if name == "tensorflow-cpu" {
                    draft.changed("TensorFlow's build for the GPU replaces tensorflow-cpu");
                }
                if matches!(mark, Some("editable" | "local")) {
                    draft.guessed(format!("the published {framework} stands in for a local build"));
                }
                from_conda += usize::from(conda.is_some());
                let wanted = wanted(found, framework, package, &version, draft);
                frameworks.extend(wanted.map(|wanted| (framework.to_string(), wanted)));
                continue;
            }
            (_, Some("editable" | "local")) => "editable and local packages",
            (_, Some("system")) => "the OS's own Python packages",
            _ if conda.is_some_and(|build| !has_wheel(name, build)) => "conda packages that have no wheel",
            _ => {
                from_conda += usize::from(conda.is_some());
                // A nightly is gone from its index, and torch chooses the one of its family that suits it.
                let is_open = version.is_dev() || (TORCH_FAMILY.contains(&name.as_str()) && version.is_pre());
                pip.push(if is_open { name.clone() } else { format!("{name}=={}", version.without_local()) });
                continue;
            }
        };
        left_out.entry(why).or_default().push(name);
    }
    for requirement in &seen.requirements {
        left_out.entry("the ranges, extras, conditions or addresses that are asked of").or_default().push(requirement);
    }
    for (why, names) in left_out {
        draft.not_carried(format!("{why}: {}", some_of(&names)));
    }
    if from_conda > 0 {
        draft.not_carried(format!(
            "conda itself: wheels of the same versions stand in for {from_conda} of its packages"
        ));
    }

    let has_packages = !frameworks.is_empty() || !pip.is_empty() || draft.keys.contains_key("steps");
    if found.embedded.is_none() {
        interpreter(found, has_packages, draft);
    }
    draft.set("frameworks", frameworks);
    draft.set("pip", pip);
}

fn interpreter(found: &Found, has_packages: bool, draft: &mut Draft) {
    let is_active = ["VIRTUAL_ENV", "CONDA_PREFIX"].iter().any(|name| found.seen.env.contains_key(*name));
    // A toolkit that comes as wheels brings an environment of its own.
    let is_for_cuda = draft.keys["cuda"]["from"] == "wheels";
    let own = draft.keys["os"].as_str().and_then(Distro::find).map(|os| &os.python_default);
    match found.seen.python.as_ref().map(PythonVersion::series) {
        Some(python) if python.major() != 3 || python.minor() < 8 => {
            draft.not_carried(format!("Python {python}, which is older than any that cudabox installs"));
        }
        // Never the patch release: that would replace the OS's Python with a standalone build.
        Some(python) if has_packages || (is_active && !(is_for_cuda && own == Some(&python))) => {
            draft.set("python", python.to_string());
        }
        None if has_packages => draft.guessed("the OS's own Python, since none is named"),
        _ => {}
    }
}

/// The framework's entry, unless a step installs it.
fn wanted(
    found: &Found,
    framework: Framework,
    package: &PythonPackage,
    version: &Version,
    draft: &mut Draft,
) -> Option<Value> {
    let numbers: Vec<_> = version.release().iter().take(3).map(u64::to_string).collect();
    let release = numbers.join(".");
    if version.is_dev() || version.is_pre() {
        draft.guessed(format!("{framework} {release} stands in for the unreleased {version}"));
    }
    let packages = &found.seen.python_packages;
    let variant = match framework {
        Framework::Torch => {
            let build = format!("{} {}", package.version, package.conda_build.as_deref().unwrap_or_default());
            match (build.contains("cpu"), draft.aim) {
                (true, Aim::Faithful) => {
                    let index = format!("{TORCH_INDEX}/cpu");
                    draft.push(
                        "steps",
                        json!({"run": format!("pip install torch=={release}+cpu --extra-index-url {index}")}),
                    );
                    draft.guessed("a step installs torch's CPU build, which `frameworks` never does");
                    return None;
                }
                (true, Aim::Fixed) => {
                    draft.changed("torch's CUDA build replaces its CPU build");
                    None
                }
                (false, _) => torch_variant(found, &release, package, draft),
            }
        }
        Framework::Jax => {
            let plugin = ["cuda12", "cuda13"].into_iter().find(|it| packages.contains_key(&format!("jax-{it}-plugin")));
            if plugin.is_none() && !packages.get("jaxlib").is_some_and(|jaxlib| jaxlib.version.contains("cuda")) {
                draft.guessed("jax gets its CUDA plugin, although none was seen");
            }
            let has_wheels = packages.keys().any(|name| name.starts_with("nvidia-cudnn"));
            plugin.map(|plugin| if has_wheels || found.capture.is_none() { plugin } else { "local" }.to_owned())
        }
        _ => None,
    };
    Some(variant.map_or(json!(release), |variant| json!({"version": release, "variant": variant})))
}

/// A variant names the build. Where the default index has that build, it still comes from there.
fn torch_variant(found: &Found, release: &str, package: &PythonPackage, draft: &mut Draft) -> Option<String> {
    let of_cuda = found.seen.torch_cuda.as_ref().map(|cuda| format!("cu{}{}", cuda.major(), cuda.minor()));
    let variant = pattern!(r"\+(cu\d{3})\z").value(&package.version).map(String::from).or(of_cuda);
    let builds = || Framework::Torch.builds().iter().filter(|build| build.version.to_string() == release);
    match variant.filter(|variant| variant.len() == 5) {
        Some(variant) if builds().next().is_some() && builds().all(|build| build.variant != variant) => {
            draft.guessed(format!("no wheel of torch {release} is known for {variant}, so the nearest is taken"));
            None
        }
        Some(variant) => Some(variant),
        None => {
            draft.guessed("torch's CUDA build, which is not named");
            None
        }
    }
}

/// Once a framework or Python has moved, the old versions of the packages around it may not fit.
pub fn unpin(draft: &mut Draft) {
    let Some(Value::Array(lines)) = draft.keys.get_mut("pip").filter(|lines| **lines != json!([])) else { return };
    for line in lines {
        if let Some((name, _)) = line.as_str().and_then(|line| line.split_once("==")).filter(|it| !it.0.contains(';')) {
            *line = name.into();
        }
    }
    draft.changed("the versions under `pip` are left open, to fit that");
}

fn some_of(names: &[&str]) -> String {
    const SHOWN: usize = 200;
    let rest = (names.len() > SHOWN).then(|| format!("{} more", names.len() - SHOWN));
    listed(names.iter().take(SHOWN).map(|name| format!("{name:.60}")).chain(rest), "and")
}

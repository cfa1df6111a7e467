//! The keys below Python: the OS, the toolkits, their libraries and compiler, and the machine.

use serde_json::{Value, json};

use super::{Aim, Draft, Found, python};
use crate::check;
use crate::check::variables::CudaFolder;
use crate::doctor::observe::{Observed, ObservedToolkit, Os};
use crate::model::facts::{Arch, Distro, Framework, ToolkitRelease};
use crate::model::version::{CudaVersion, GccVersion};
use crate::model::{Error, Result};
use crate::recipe::{InstallMethod, Profile};

/// As many as a recipe takes.
const MAX_TOOLKITS: usize = 8;
const TOOLS: [&str; 5] = ["nsys", "ncu", "cuda-gdb", "compute-sanitizer", "nvprof"];

pub fn describe(found: &Found, draft: &mut Draft) -> Result<()> {
    let seen = found.seen;
    let has_framework = seen.python_packages.keys().any(|name| python::framework_of(name).is_some());
    if toolkits(seen).is_empty() && !has_framework && seen.driver.is_none() && seen.gpus.is_empty() {
        return Err(Error::input(
            "this names no CUDA toolkit, framework, driver or card, so there is nothing to make a recipe of",
            "ask for the output of the script that `cudabox capture --script` prints",
        ));
    }
    let os = os(seen, draft);
    draft.set("os", os.id());
    if seen.arch == Some(Arch::Arm64) && seen.os != Some(Os::Macos) {
        draft.set("arch", "arm64");
    }
    let profile = cuda(found, os, draft);
    libraries(seen, draft);
    // Left to `auto`, a compiler that nvcc refuses would be replaced by one that it accepts.
    if let Some(gcc) = seen.gcc.as_deref().and_then(GccVersion::leading).filter(|_| profile.has_nvcc()) {
        match os.gcc_available.contains(&gcc) {
            true => draft.set("gcc", gcc.to_string()),
            false => draft.not_carried(format!("gcc {gcc}, which {os} does not have")),
        }
    }
    targets(seen, draft);
    Ok(())
}

/// One of each series, the one in use first.
pub fn toolkits(seen: &Observed) -> Vec<&ObservedToolkit> {
    let mut kept: Vec<&ObservedToolkit> = Vec::new();
    for toolkit in seen.toolkits.iter().filter(|it| it.version.parts().len() > 1) {
        if kept.len() < MAX_TOOLKITS && kept.iter().all(|other| other.version.series() != toolkit.version.series()) {
            kept.push(toolkit);
        }
    }
    kept
}

fn os(seen: &Observed, draft: &mut Draft) -> &'static Distro {
    if let Some(Os::Known(os)) = seen.os {
        return os;
    }
    let gcc = seen.gcc.as_deref().and_then(GccVersion::leading);
    let likeness = |os: &&Distro| {
        (
            seen.toolkits.first().is_none_or(|toolkit| os.has_packages_of(&toolkit.version)),
            seen.glibc.as_ref() == Some(&os.glibc),
            gcc.as_ref().is_none_or(|gcc| os.gcc_available.contains(gcc)),
            seen.python.as_ref().is_some_and(|python| os.python_default.covers(python)),
            os.family == crate::model::facts::Family::Ubuntu && os.lists_complete,
            os.glibc.clone(),
        )
    };
    let os = Distro::all().iter().max_by_key(likeness).expect("the table has rows");
    draft.guessed(match &seen.os {
        Some(other) => format!("{os} stands in for {}, on which no image is built", other.id()),
        None => format!("{os}, since no OS is named"),
    });
    os
}

fn cuda(found: &Found, os: &Distro, draft: &mut Draft) -> Profile {
    let (seen, mut toolkits) = (found.seen, toolkits(found.seen));
    if draft.aim == Aim::Fixed && toolkits.len() > 1 {
        // The one that extensions of torch can be built with.
        let suits =
            |it: &&ObservedToolkit| seen.torch_cuda.as_ref().is_some_and(|cuda| cuda.major() == it.version.major());
        let best = toolkits.iter().position(suits).unwrap_or(0);
        if best > 0 {
            toolkits[..=best].rotate_right(1);
            draft.changed(format!("CUDA {} is the default toolkit, to match torch", toolkits[0].version.series()));
        }
    }
    let holds = |toolkit: &ObservedToolkit| {
        let listed = found.capture.map(|capture| capture.toolkits()).unwrap_or_default();
        listed.into_iter().find(|it| Some(it.home) == toolkit.home.as_deref()).map(|it| it.holds).unwrap_or_default()
    };
    let Some(first) = toolkits.first() else {
        let version = seen.torch_cuda.as_ref().map(CudaVersion::series);
        let mut cuda =
            json!({"version": version.as_ref().map_or("auto".into(), ToString::to_string), "profile": "runtime"});
        if let Some(version) = version.filter(|version| !os.has_packages_of(version)) {
            cuda["from"] = route_without_packages(&version).to_string().into();
        }
        draft.guessed("no toolkit was seen, but a recipe needs one: it has CUDA's libraries and no nvcc");
        draft.set("cuda", cuda);
        return Profile::Runtime;
    };

    let has = |library: &str| {
        holds(first).contains(&library) || seen.debs.keys().any(|deb| deb.starts_with(&format!("lib{library}")))
    };
    // `compiler` has cuBLAS only beside cuDNN.
    let has_libraries = has("cufft") || (has("cublas") && seen.cudnn.is_none());
    let profile = match (toolkits.iter().any(|it| it.has_nvcc), has_libraries) {
        (false, _) => Profile::Runtime,
        (true, false) => Profile::Compiler,
        (true, true) => Profile::Devel,
    };
    if found.capture.is_none() {
        draft.guessed(format!("`profile: {profile}`, the smallest that holds what the text shows"));
    }

    let mut entries = Vec::new();
    for toolkit in &toolkits {
        let (version, from) = (release(seen, toolkit), route(seen, os, toolkit, holds(toolkit).contains(&"unpacked")));
        if matches!(from, InstallMethod::Redist | InstallMethod::Runfile | InstallMethod::Wheels) {
            draft.guessed(format!("CUDA {} comes `from: {from}`", version.series()));
        }
        entries.push(match from {
            InstallMethod::Nvidia => json!({"version": version}),
            InstallMethod::Distro => json!({"version": version.series(), "from": "distro"}),
            _ => json!({"version": version, "from": from.to_string()}),
        });
    }
    let mut cuda = if entries.len() == 1 { entries.remove(0) } else { json!({"version": entries}) };
    cuda["profile"] = profile.to_string().into();
    let tools: Vec<_> = TOOLS.into_iter().filter(|tool| holds(first).contains(tool)).collect();
    if !tools.is_empty() {
        cuda["tools"] = tools.into();
    }
    let loads_compat = found.capture.is_some_and(|it| it.libraries().iter().any(|it| it.real.contains("/compat/")))
        || seen.env.get("LD_LIBRARY_PATH").is_some_and(|path| CudaFolder::Compat.is_named_in(path));
    if loads_compat && draft.aim == Aim::Faithful {
        cuda["compat"] = true.into();
    }
    draft.set("cuda", cuda);
    profile
}

/// nvcc's V13.0.88 is no release: only the metapackages and `version.json` have the 13.0.2.
fn release(seen: &Observed, toolkit: &ObservedToolkit) -> CudaVersion {
    let of_deb = ["compiler", "libraries", "toolkit"]
        .iter()
        .find_map(|name| CudaVersion::leading(seen.debs.get(&deb(name, toolkit))?));
    let is_release = |version: &CudaVersion| ToolkitRelease::all().iter().any(|row| row.cuda == *version);
    of_deb.or(Some(toolkit.version.clone()).filter(is_release)).unwrap_or(toolkit.version.series())
}

fn deb(name: &str, toolkit: &ObservedToolkit) -> String {
    format!("cuda-{name}-{}-{}", toolkit.version.major(), toolkit.version.minor())
}

fn route(seen: &Observed, os: &Distro, toolkit: &ObservedToolkit, is_unpacked: bool) -> InstallMethod {
    let is_distros = os.own_cuda.as_ref().is_some_and(|own| own.series() == toolkit.version.series());
    match () {
        _ if seen.debs.contains_key(&deb("cudart", toolkit)) && os.has_packages_of(&toolkit.version) => {
            InstallMethod::Nvidia
        }
        _ if is_distros && (toolkit.home.as_deref() == Some("/usr") || !os.has_packages_of(&toolkit.version)) => {
            InstallMethod::Distro
        }
        // Before CUDA 13, wheels have no nvcc.
        _ if is_unpacked && (toolkit.version.major() >= 13 || !toolkit.has_nvcc) => InstallMethod::Wheels,
        _ if !is_unpacked && os.has_packages_of(&toolkit.version) => InstallMethod::Nvidia,
        _ => route_without_packages(&toolkit.version),
    }
}

/// The route for a CUDA of which NVIDIA's repository has no packages.
pub fn route_without_packages(cuda: &CudaVersion) -> InstallMethod {
    if cuda.is_below(&ToolkitRelease::first_with_archives()) { InstallMethod::Runfile } else { InstallMethod::Redist }
}

pub fn libraries(seen: &Observed, draft: &mut Draft) {
    if let Some(cudnn) = &seen.cudnn {
        draft.set("cudnn", cudnn.cut(3).to_string());
    }
    if let Some(nccl) = &seen.nccl {
        draft.set("nccl", nccl.to_string());
    }
}

fn targets(seen: &Observed, draft: &mut Draft) {
    let cards = seen.gpus.iter().map(|gpu| json!({"gpu": gpu.short_name()}));
    let mut targets: Vec<_> = cards.collect();
    if let Some(driver) = &seen.driver {
        targets.resize(targets.len().max(1), json!({}));
        targets.iter_mut().for_each(|target| target["driver"] = json!(driver));
        draft.not_carried(format!("the kernel driver, {driver}: a container uses its host's. It is kept in `targets`"));
    }
    targets.into_iter().for_each(|target| draft.push("targets", target));
}

/// A report seldom lists the maths libraries, but a framework that loads the system's shows that they are there.
pub fn make_room_for_frameworks(found: &Found, draft: &mut Draft) -> Result<()> {
    if found.capture.is_some() {
        return Ok(());
    }
    let recipe = draft.recipe()?;
    let stack = check::check(&recipe).stack;
    let mut users = stack.frameworks.iter().filter(|it| it.uses_toolkit).map(|it| it.framework);
    let too_small = |user: &Framework| recipe.cuda.profile == Profile::Compiler || *user == Framework::Jax;
    if let Some(user) = users.find(too_small).filter(|_| recipe.cuda.profile != Profile::Devel) {
        draft.keys["cuda"]["profile"] = Value::from("devel");
        draft.notes.retain(|note| !note.message.contains("`profile: "));
        draft.guessed(format!("`profile: devel`, since this {user} loads the toolkit's libraries"));
    }
    Ok(())
}

//! The packages of Python's environment: the frameworks and `pip`.

use pep440_rs::VersionSpecifiers;
use pep508_rs::Requirement;

use super::{LayerSpec, VENV_LAYER, Wheels, requirement};
use crate::check::{ResolvedFramework, Stack, is_pin};
use crate::model::facts::{Companion, CudaUser, CudnnRelease, Framework, overlap, upper_bound};
use crate::model::{versions_of, with_versions};
use crate::recipe::Recipe;

pub fn packages(recipe: &Recipe, stack: &Stack) -> Option<LayerSpec> {
    let mut wheels =
        Wheels { indexes: recipe.indexes.clone(), constraints: recipe.constraints.clone(), ..Wheels::default() };
    for chosen in &stack.frameworks {
        wheels.torch_index = wheels.torch_index.or(chosen.torch_index.clone());
        if recipe.frameworks[&chosen.framework].from_base {
            continue;
        }
        wheels.requirements.push(framework(chosen, &recipe.frameworks[&chosen.framework].extras));
        if chosen.framework == Framework::Torch {
            // torch warns at every import without it.
            wheels.requirements.push(requirement(torchs_numpy(chosen)));
        }
        let spec = chosen.framework.spec();
        if spec.from_source {
            wheels.from_source.push(spec.project.for_cuda(chosen.cuda_major));
        }
        wheels.requirements.extend(spec.extra_requirements.iter().copied().map(requirement));
    }
    // An override replaces the direct requirement too, and a framework's has the range and the extra that bring CUDA.
    for line in &recipe.overrides {
        let own = wheels.requirements.iter().find(|it| it.name == line.name);
        let own = own.filter(|it| Framework::of_wheel(it.name.as_ref()).is_some());
        wheels.overrides.push(Requirement { marker: line.marker.clone(), ..own.unwrap_or(line).clone() });
    }
    let is_extension = |line: &Requirement| recipe.extensions.iter().any(|it| it.name == line.name);
    wheels.requirements.extend(recipe.pip.iter().filter(|line| !is_extension(line)).cloned());
    // The open ranges of jax and TensorFlow would take the newest cuDNN, which has dropped old cards.
    let limit = recipe.cards().map(|gpu| gpu.sm).min().and_then(CudnnRelease::first_without);
    if let Some(limit) = limit.filter(|_| recipe.frameworks.values().any(|it| !it.from_base)) {
        wheels.constraints.push(requirement(&format!("nvidia-cudnn-cu12<{limit}")));
    }
    wheels.constraints.extend(undeclared_limits(recipe, stack));
    (!wheels.requirements.is_empty() || !recipe.extensions.is_empty())
        .then(|| LayerSpec { wheels: Some(wheels), ..LayerSpec::new(VENV_LAYER, "Python packages") })
}

/// What keeps pip from the newest release of a package that was built for another torch or another CUDA.
fn undeclared_limits(recipe: &Recipe, stack: &Stack) -> Vec<Requirement> {
    let mut limits = Vec::new();
    for chosen in stack.frameworks.iter().filter(|chosen| !recipe.frameworks[&chosen.framework].from_base) {
        if chosen.framework == Framework::Torch {
            limits.extend(companion_limits(&chosen.versions));
        }
        let crashing = chosen.build.and_then(|build| build.crashing_triton.as_ref());
        if let Some(series) = crashing.filter(|_| recipe.pip.iter().any(|line| line.name.as_ref() == "triton")) {
            limits.push(requirement(&format!("triton<{series}")));
        }
    }
    for line in &recipe.pip {
        let fitting = CudaUser::for_cuda(line.name.as_ref(), stack.toolkit().version.major());
        let fitting = fitting.filter(|row| overlap(&row.versions, &versions_of(line)));
        limits.extend(fitting.map(|row| with_versions(&row.project, row.versions.clone())));
    }
    limits
}

/// Upper bounds alone, since the oldest releases are plain Python and suit any torch.
fn companion_limits(torch: &VersionSpecifiers) -> Vec<Requirement> {
    let mut limits = Vec::new();
    for rows in Companion::all().chunk_by(|a, b| a.project == b.project) {
        let Some(row) = Companion::newest_for(&rows[0].project, torch) else { continue };
        let Some(bound) = upper_bound(&row.versions).filter(|_| !row.declares_its_torch()) else { continue };
        let is_pinned = torch.iter().any(is_pin);
        let versions = if is_pinned && row.is_numbered_as_torch() { torch.clone() } else { bound.clone().into() };
        limits.push(with_versions(&row.project, versions));
    }
    limits
}

/// TensorFlow 2.21 looks for cuSOLVER in the folders of NVIDIA's other wheels and not in its own, and skips every GPU
/// when it finds none.
pub fn cusolver_link(recipe: &Recipe) -> Option<LayerSpec> {
    recipe.frameworks.get(&Framework::Tensorflow).filter(|wanted| !wanted.from_base)?;
    let lines = [
        "for info in /opt/venv/lib/python*/site-packages/tensorflow-2.21.*.dist-info; do",
        r#"  wheels="${info%/*}/nvidia";"#,
        r#"  if [ -e "$info" ] && [ -d "$wheels/cublas/lib" ] && [ -e "$wheels/cusolver/lib/libcusolver.so.11" ]; then"#,
        r#"    ln -sf ../../cusolver/lib/libcusolver.so.11 "$wheels/cublas/lib/";"#,
        "  fi;",
        "done",
    ];
    Some(LayerSpec {
        after: vec![lines.join("\n")],
        ..LayerSpec::new("tensorflow-cusolver", "cuSOLVER, where TensorFlow looks")
    })
}

/// torch was compiled against NumPy 1 up to 2.2, and does not say so.
fn torchs_numpy(torch: &ResolvedFramework) -> &'static str {
    if torch.build.is_some_and(|build| build.version.release() < [2, 3].as_slice()) { "numpy<2" } else { "numpy" }
}

fn framework(chosen: &ResolvedFramework, own_extras: &[String]) -> Requirement {
    let (spec, major) = (chosen.framework.spec(), chosen.cuda_major);
    let name = spec.project.for_cuda(major);
    let extra = if chosen.uses_toolkit { spec.image_cuda_extra } else { spec.cuda_wheels_extra };
    let extra = extra.map(|extra| extra.for_cuda(major));
    let extras: Vec<_> = extra.into_iter().chain(own_extras.iter().cloned()).collect();
    let extras = if extras.is_empty() { String::new() } else { format!("[{}]", extras.join(",")) };
    requirement(&format!("{name}{extras}{}", chosen.versions))
}

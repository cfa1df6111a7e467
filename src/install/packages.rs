//! The packages of Python's environment: the frameworks and `pip`.

use pep508_rs::Requirement;

use super::{Part, VENV_LAYER, Wheels, requirement};
use crate::check::{ChosenFramework, Stack};
use crate::facts::{CudnnRelease, Framework};
use crate::recipe::Recipe;

pub fn packages(recipe: &Recipe, stack: &Stack) -> Option<Part> {
    let mut wheels =
        Wheels { indexes: recipe.indexes.clone(), constraints: recipe.constraints.clone(), ..Wheels::default() };
    for chosen in &stack.frameworks {
        wheels.torch_index = wheels.torch_index.or(chosen.torch_index.clone());
        if recipe.frameworks[&chosen.framework].from_base {
            continue;
        }
        wheels.requirements.push(framework(chosen, &recipe.frameworks[&chosen.framework].extras));
        match chosen.framework {
            // torch warns at every import without it.
            Framework::Torch => wheels.requirements.push(requirement(torchs_numpy(chosen))),
            Framework::Pycuda => {
                wheels.from_source.push("pycuda".into());
                wheels.requirements.extend(["numpy", "setuptools", "wheel"].map(requirement));
            }
            _ => {}
        }
    }
    let is_extension = |line: &Requirement| recipe.extensions.iter().any(|it| it.name == line.name);
    wheels.requirements.extend(recipe.pip.iter().filter(|line| !is_extension(line)).cloned());
    // The open ranges of jax and TensorFlow would take the newest cuDNN, which has dropped old cards.
    let limit = recipe.cards().map(|gpu| gpu.sm).min().and_then(CudnnRelease::first_without);
    if let Some(limit) = limit.filter(|_| recipe.frameworks.values().any(|it| !it.from_base)) {
        wheels.constraints.push(requirement(&format!("nvidia-cudnn-cu12<{limit}")));
    }
    (!wheels.requirements.is_empty() || !recipe.extensions.is_empty())
        .then(|| Part { wheels: Some(wheels), ..Part::new(VENV_LAYER, "Python packages") })
}

/// torch was compiled against NumPy 1 up to 2.2, and does not say so.
fn torchs_numpy(torch: &ChosenFramework) -> &'static str {
    if torch.build.is_some_and(|build| build.version.release() < [2, 3].as_slice()) { "numpy<2" } else { "numpy" }
}

fn framework(chosen: &ChosenFramework, own_extras: &[String]) -> Requirement {
    let major = chosen.cuda_major;
    let (name, extra) = match (chosen.framework, chosen.uses_toolkit) {
        (Framework::Tensorflow, false) => ("tensorflow".into(), Some("and-cuda".to_owned())),
        (Framework::Jax, local) => ("jax".into(), Some(format!("cuda{major}{}", if local { "-local" } else { "" }))),
        (Framework::Cupy, _) => (format!("cupy-cuda{major}x"), None),
        (Framework::Onnxruntime, _) => ("onnxruntime-gpu".into(), None),
        (other, _) => (other.to_string(), None),
    };
    let extras: Vec<_> = extra.into_iter().chain(own_extras.iter().cloned()).collect();
    let extras = if extras.is_empty() { String::new() } else { format!("[{}]", extras.join(",")) };
    requirement(&format!("{name}{extras}{}", chosen.versions))
}

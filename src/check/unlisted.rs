//! Frameworks with no build in the tables: cupy, pycuda and onnxruntime, which use the image's CUDA, and unknown versions.

use super::{ResolvedFramework, Toolkit, builds, inference, packages};
use crate::model::facts::Framework;
use crate::model::{Cause, Finding};
use crate::recipe::{InstallMethod, Profile, Recipe};

pub fn judge(recipe: &Recipe, toolkit: &Toolkit, framework: Framework) -> Option<Finding> {
    let (profile, wanted) = (recipe.cuda.profile, &recipe.frameworks[&framework]);
    let lacks = |what: &str| format!("{framework} needs {what}, which `profile: {profile}` lacks");
    let finding = match (framework, profile) {
        (Framework::Cupy | Framework::Pycuda, Profile::Compiler) => {
            Finding::error(Cause::CudaLibraryMissing, lacks("CUDA's libraries"))
        }
        (Framework::Cupy, Profile::Runtime) => {
            Finding::warning(Cause::CudaLibraryMissing, lacks("CUDA's headers for many kernels"))
                .fix("set `profile: devel`")
        }
        (Framework::Pycuda, Profile::Runtime) => Finding::error(Cause::CudaLibraryMissing, lacks("nvcc")),
        (Framework::Pycuda, _) if toolkit.from == InstallMethod::Wheels => Finding::error(
            Cause::CudaLibraryMissing,
            "pycuda links against the driver's stub, which `from: wheels` lacks",
        ),
        (Framework::Cupy | Framework::Pycuda, _) => return None,
        _ if wanted.from_base => return None,
        (Framework::Onnxruntime, _) => inference::onnxruntime(recipe, toolkit)?,
        _ => {
            let name = format!("{framework}{} {}", wanted.version, wanted.variant.as_deref().unwrap_or_default());
            let message = format!("{} is not in this cudabox's tables, so it is tried unchecked", name.trim_end());
            Finding::warning(Cause::NotInTables, message)
                .fix(format!("`cudabox list {framework}` shows those that are"))
        }
    };
    Some(finding.at(builds::place(recipe, framework)))
}

/// `shared_major` is the CUDA that the other frameworks bring.
pub fn chosen(recipe: &Recipe, toolkit: &Toolkit, framework: Framework, shared_major: u32) -> ResolvedFramework {
    let wanted = &recipe.frameworks[&framework];
    let variant = wanted.variant.as_deref();
    let uses_toolkit = framework.builds().is_empty() || variant == Some("local");
    let of_variant = variant.and_then(|variant| variant.trim_start_matches(char::is_alphabetic).get(..2)?.parse().ok());
    let for_cuda = (framework == Framework::Onnxruntime).then(|| inference::onnxruntime_for(toolkit.version.major()));
    let cuda_major = match framework {
        Framework::Cupy => packages::cupys_major(recipe).unwrap_or(toolkit.version.major()),
        _ if uses_toolkit => toolkit.version.major(),
        _ => of_variant.unwrap_or(shared_major),
    };
    ResolvedFramework {
        framework,
        build: None,
        versions: wanted.version.iter().cloned().chain(for_cuda.into_iter().flatten()).collect(),
        cuda_major,
        torch_index: wanted.variant.clone().filter(|_| framework == Framework::Torch),
        uses_toolkit,
    }
}

//! Checks that the chosen CUDA toolkit and torch can compile the recipe's extensions.
//!
//! An extension is a Python package that is built from source, such as a PyTorch CUDA extension.
//! The stack is the set of versions chosen for a recipe: OS, CUDA, cuDNN, Python and frameworks. A
//! stage is a helper image that the main image copies files from.
//!
//! A profile says how much of the toolkit is installed.

use super::Stack;
use crate::formats::wheel::Toolchain;
use crate::model::facts::Framework;
use crate::model::{Cause, Finding, join_words};
use crate::recipe::{Extension, Recipe};

/// Checks the extensions that are sure to be compiled. One with `wheels` is checked only when
/// locking finds that no prebuilt wheel fits.
pub fn check_extensions(recipe: &Recipe, stack: &Stack) -> Vec<Finding> {
    let compiled = recipe.extensions.iter().filter(|it| it.wheels.is_none());
    check_compiling(recipe, stack, &Vec::from_iter(compiled))
}

/// Checks each of `extensions` against nvcc and torch, and notes when its GPU architectures are
/// guessed.
pub fn check_compiling(recipe: &Recipe, stack: &Stack, extensions: &[&Extension]) -> Vec<Finding> {
    let mut findings = Vec::new();
    let cuda_major = stack.toolkit().version.major();
    let torch_build = stack
        .frameworks
        .iter()
        .find(|resolved| resolved.framework == Framework::Torch)
        .and_then(|resolved| resolved.build);
    for extension in extensions
        .iter()
        .filter(|extension| extension.toolchain() == Toolchain::Nvcc)
    {
        let name = &extension.name;
        // With build isolation, pip compiles in a fresh environment, so the image's torch is not
        // involved.
        let finding = match torch_build.filter(|_| !extension.uses_build_isolation) {
            // If CUDA comes from the base image and the recipe states no version, the real version
            // is unknown until locking. `cuda_major` is then only a guess, so no mismatch is
            // reported.
            Some(build)
                if build.cuda.major() != cuda_major
                    && !recipe
                        .components_with_unknown_base_version()
                        .contains(&"cuda".into()) =>
            {
                let message =
                    format!("{build} refuses to compile {name} with the nvcc of CUDA {cuda_major}");
                let overrides = vec![format!("cuda.version={}", build.cuda.major())];
                Finding {
                    suggested_overrides: overrides,
                    ..Finding::error(Cause::FrameworkToolkitMismatch, message)
                }
                .with_fix(format!("set `cuda: {}`", build.cuda.major()))
            }
            // Locking adds a compiler stage for it, and reports if that stage has no nvcc.
            _ if extension.wheels.is_some() => continue,
            _ if !extension.is_built_in_separate_stage && !recipe.cuda.profile.has_nvcc() => {
                let fix = "add a stage `extensions` with the same Python, frameworks \
                           and targets, and with nvcc";
                Finding::warning(
                    Cause::ToolUnavailable,
                    format!("{name} is compiled in an image that has no nvcc"),
                )
                .with_fix(fix)
            }
            _ => continue,
        };
        findings.push(finding.with_span(extension.span.clone()));
    }

    let sets_arch_list =
        |env: &[(String, _)]| env.iter().any(|(name, _)| name == "TORCH_CUDA_ARCH_LIST");
    let extension_without_archs = extensions.iter().find(|extension| {
        !extension.uses_build_isolation
            && extension.toolchain() == Toolchain::Nvcc
            && !sets_arch_list(&extension.env)
    });
    // `stack.archs` is empty if the recipe has neither `archs` nor a target GPU.
    // `extension_archs()` then falls back to a default list, which this note reports.
    if let Some(extension) = extension_without_archs
        && stack.archs.is_empty()
        && !sets_arch_list(&recipe.env)
    {
        let archs = join_words(stack.extension_archs(), "and");
        let note = Finding::note(
            Cause::Guessed,
            format!("{} is compiled for {archs}", extension.name),
        );
        findings.push(note.with_fix(
            "name your GPUs under `targets`, so that it compiles sooner and for the right ones",
        ));
    }
    findings
}

//! Checks that the stack can compile the recipe's extensions.

use super::Stack;
use crate::model::facts::Framework;
use crate::model::{Cause, Finding, join_words};
use crate::recipe::Recipe;

/// Checks each compiled extension against nvcc and torch, and notes when its GPU architectures are
/// guessed.
pub fn check_extensions(recipe: &Recipe, stack: &Stack) -> Vec<Finding> {
    let mut findings = Vec::new();
    let cuda = stack.toolkit().version.major();
    let torch = stack
        .frameworks
        .iter()
        .find(|resolved| resolved.framework == Framework::Torch)
        .and_then(|resolved| resolved.build);
    for extension in recipe
        .extensions
        .iter()
        .filter(|extension| extension.needs_compiling())
    {
        let name = &extension.name;
        let finding = match torch.filter(|_| !extension.is_isolated) {
            Some(build)
                if build.cuda.major() != cuda
                    && !recipe.versions_left_to_base().contains(&"cuda".into()) =>
            {
                let message =
                    format!("{build} refuses to compile {name} with the nvcc of CUDA {cuda}");
                let set = vec![format!("cuda.version={}", build.cuda.major())];
                Finding {
                    set,
                    ..Finding::error(Cause::FrameworkToolkitMismatch, message)
                }
                .with_fix(format!("set `cuda: {}`", build.cuda.major()))
            }
            _ if !extension.in_stage && !recipe.cuda.profile.has_nvcc() => {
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

    let sets_archs =
        |env: &[(String, _)]| env.iter().any(|(name, _)| name == "TORCH_CUDA_ARCH_LIST");
    let without_archs = recipe.extensions.iter().find(|extension| {
        !extension.is_isolated && extension.needs_compiling() && !sets_archs(&extension.env)
    });
    if let Some(extension) = without_archs
        && stack.archs.is_empty()
        && !sets_archs(&recipe.env)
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

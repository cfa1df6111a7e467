//! Checks the programs that an image copied from its build stages, as in a multi-stage Docker
//! build. Their shared libraries must be present. Their GPU code must run on the target GPUs, which
//! are listed in the image's recipe (its YAML description).

use super::check::{Check, file_name, labelled_values};
use super::fatbin;
use super::runner::ProbeRunner;
use crate::host::docker::Exec;
use crate::model::facts::Sm;
use crate::model::{Cause, Result, join_words, pluralize};
use crate::plan::COPIED_PROGRAMS_FILE;

const CHECK_NAME: &str = "copied";
const MAX_LISTED_LIBRARIES: usize = 4;

/// Runs the `copied` check, or returns `None` if the image has no copied programs.
pub async fn check(runner: &ProbeRunner<'_>) -> Result<Option<Check>> {
    if runner
        .sandbox
        .container
        .read_file(COPIED_PROGRAMS_FILE)
        .await?
        .is_none()
    {
        return Ok(None);
    }
    let execution = runner
        .run(Exec::script(
            include_str!("probes/programs.sh"),
            &[COPIED_PROGRAMS_FILE],
        ))
        .await?;
    if !execution.succeeded() {
        return Ok(Some(runner.failure(CHECK_NAME, &execution)));
    }
    if let Some(failure) = missing_library_failure(&execution.output) {
        return Ok(Some(failure));
    }

    let targets = target_gpus(runner);
    let mut gpu_program_count = 0;
    if !targets.is_empty() {
        // The script prints `kernels: PATH` for each program that contains GPU code.
        for path in labelled_values(&execution.output, "kernels") {
            let file = runner
                .sandbox
                .container
                .read_file(path)
                .await?
                .unwrap_or_default();
            let archs = fatbin::architectures(&file);
            if archs.is_empty() {
                continue;
            }
            gpu_program_count += 1;

            let unsupported = targets
                .iter()
                .find(|(_, sm)| !archs.iter().any(|arch| arch.runs_on(*sm)));
            if let Some((gpu, _)) = unsupported {
                let summary = format!(
                    "{} has code for {}, and none for {gpu}",
                    file_name(path),
                    join_words(&archs, "and")
                );
                let fix = "compile it for $CUDAARCHS, which follows the recipe's `targets`";
                return Ok(Some(Check::failed(
                    CHECK_NAME,
                    Cause::NoKernelImage,
                    &summary,
                    fix,
                )));
            }
        }
    }

    let program_count = labelled_values(&execution.output, "program").count();
    if program_count == 0 {
        // Later steps have moved or deleted all the programs.
        return Ok(None);
    }
    let mut summary = format!(
        "found the libraries of {}",
        pluralize(program_count, "program")
    );
    if gpu_program_count > 0 {
        let gpus = join_words(targets.iter().map(|(name, _)| name), "and");
        summary += &format!("; code for {gpus} is in {gpu_program_count} of them");
    }
    Ok(Some(Check::passed(CHECK_NAME, summary)))
}

/// Returns a failure if the output of `probes/programs.sh` reports a missing library.
fn missing_library_failure(output: &str) -> Option<Check> {
    let missing: Vec<_> = labelled_values(output, "lacks")
        .take(MAX_LISTED_LIBRARIES)
        .collect();
    if missing.is_empty() {
        return None;
    }
    // This matches a line such as `lacks: app needs libcublas.so.12`.
    let cause = if output.contains("needs libcu") {
        Cause::CudaLibraryMissing
    } else {
        Cause::CheckFailed
    };
    let summary = format!("{}, which the image lacks", join_words(missing, "and"));
    let fix = "add its package under `apt`, copy it too, or link it statically; \
               CUDA's libraries come with `profile: runtime`";
    Some(Check::failed(CHECK_NAME, cause, &summary, fix))
}

/// Returns the name and compute capability of the recipe's target GPUs, or else those of the
/// attached GPUs.
fn target_gpus(runner: &ProbeRunner) -> Vec<(String, Sm)> {
    let from_recipe: Vec<_> = runner
        .recipe
        .iter()
        .flat_map(|recipe| recipe.gpus())
        .map(|gpu| (gpu.to_string(), gpu.sm))
        .collect();
    if !from_recipe.is_empty() {
        return from_recipe;
    }
    runner
        .inventory
        .gpus
        .iter()
        .filter_map(|gpu| Some((format!("the {}", gpu.name), gpu.sm?)))
        .collect()
}

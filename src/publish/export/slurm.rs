//! Writes a Slurm batch script that runs a command in an image, or else the image's checks. The
//! compute node needs only Apptainer.
//!
//! A recipe is the user's YAML description of an image. The checks test that the image works on a
//! GPU. They include probes, which are small CUDA programs, and any commands that the recipe adds.
//! A SIF file is an Apptainer image.

use std::path::Path;

use super::{SIGNATURE, shell_join, short_name};
use crate::model::Sha256;
use crate::model::shell::shell;
use crate::recipe::Recipe;
use crate::verify::{PROBE_SOURCES, strict_script};

// The options of `export slurm`. A doc comment here would become part of `--help`.
#[derive(clap::Args)]
pub struct SlurmJobArgs {
    /// How many GPUs the job asks for [default: 1, or as many as a check needs]
    #[arg(long, value_name = "COUNT")]
    gpus: Option<usize>,
    /// Fail the job if it has no GPU for the checks
    #[arg(long, conflicts_with = "command")]
    require_gpu: bool,
    /// Run this command instead of the checks
    #[arg(last = true)]
    command: Vec<String>,
}

/// Returns the batch script. `image` is the absolute path of a SIF file, or any other reference
/// that Apptainer accepts.
pub fn script(recipe: &Recipe, image: &str, job: &SlurmJobArgs) -> String {
    let gpu_request = match gpu_count(recipe, job) {
        0 => String::new(),
        gpus => format!("#SBATCH --gres=gpu:{gpus}\n"),
    };
    let work = if job.command.is_empty() {
        check_commands(recipe, job.require_gpu)
    } else {
        let command = shell_join(job.command.iter().map(String::as_str));
        shell!("slurm.sh", run_command, command = command).text()
    };
    format!(
        r#"#!/bin/bash
# {SIGNATURE}. To run another command, pass it as arguments: `sbatch SCRIPT python train.py`.
#SBATCH --job-name={name}
#SBATCH --nodes=1
#SBATCH --ntasks=1
{gpu_request}set -eu

image={image}
{fallback}{overrides}

{work}
"#,
        name = short_name(recipe.name.reference()),
        fallback = image_fallback(image).unwrap_or_default(),
        image = shell_join([image]),
        overrides = shell!("slurm.sh", apply_overrides).text(),
    )
}

fn gpu_count(recipe: &Recipe, job: &SlurmJobArgs) -> usize {
    match job.gpus {
        Some(gpus) => gpus,
        None if job.command.is_empty() => recipe
            .checks
            .iter()
            .map(|check| check.gpus)
            .fold(1, usize::max),
        None => 1,
    }
}

/// Returns shell lines that look for the SIF file in the job's submit directory, in case it was
/// copied to another machine. Returns `None` if `image` is a URL.
fn image_fallback(image: &str) -> Option<String> {
    if image.contains("://") {
        return None;
    }
    let name = shell_join([&*Path::new(image).file_name()?.to_string_lossy()]);
    let command = shell!("slurm.sh", use_image_in_submit_dir, name = name).text();
    Some(format!(
        "# On another machine, look for the image in the directory where the job was \
         submitted.\n{command}\n"
    ))
}

/// Returns the commands that unpack `checks.sh` and the probes' sources, and run the checks.
fn check_commands(recipe: &Recipe, require_gpu: bool) -> String {
    let checks = format!(
        "{}\n{}",
        include_str!("assets/checks.sh"),
        check_calls(recipe, require_gpu)
    );
    let mut write_files = here_document("checks.sh", &checks);
    for (name, text) in PROBE_SOURCES {
        write_files += &here_document(name, text);
    }
    shell!("slurm.sh", run_checks, write_files = write_files).text()
}

/// Returns a here-document that writes one file.
fn here_document(name: &str, text: &str) -> String {
    // No text contains its own hash, so none can end its here-document early.
    let delimiter = format!("END_{}", Sha256::of(text).short());
    let text = text.strip_suffix('\n').unwrap_or(text);
    shell!(
        "slurm.sh",
        write_file,
        name = name,
        text = text,
        delimiter = delimiter
    )
    .text()
        + "\n\n"
}

/// Returns one shell line for each check that the recipe needs. Each line calls a function that
/// `checks.sh` defines, such as `toolkit`, `framework` or `own`, which runs a recipe's own check.
fn check_calls(recipe: &Recipe, require_gpu: bool) -> String {
    let cuda = &recipe.cuda;
    // The profile says how much of the toolkit is installed. Its libraries are the math libraries,
    // such as cuBLAS.
    let has_nvcc = cuda.profile.has_nvcc();
    let cublas = if cuda.profile.has_libraries() {
        " cublas"
    } else {
        ""
    };
    let cudnn = if recipe.cudnn.is_some() { " cudnn" } else { "" };
    let nccl = if recipe.nccl.is_some() { " nccl" } else { "" };

    // The arguments are `SUFFIX HAS_NVCC PROBE...`. The default toolkit's checks have no suffix in
    // their names.
    let mut lines = vec![format!(
        "toolkit '' {has_nvcc} hello device-query{cublas}{cudnn}{nccl}"
    )];
    if cuda.toolkits.len() > 1 {
        lines.push(format!("further_toolkits {has_nvcc} hello{cublas}"));
    }
    for framework in recipe.frameworks.keys() {
        lines.push(format!("framework {framework}"));
    }
    for tool in &cuda.tools {
        lines.push(format!(
            "report not-tested {tool} 'only cudabox verify tries it'"
        ));
    }
    for check in &recipe.checks {
        let name = shell_join([&*check.name]);
        // `strict_script` rewrites the script so that no later command hides an earlier failure.
        let script = shell_join([&*strict_script(&check.run)]);
        lines.push(format!(
            "own {name} {} {} {script}",
            check.gpus,
            check.timeout.as_secs()
        ));
    }
    lines.push(format!("conclude {require_gpu}\n"));
    lines.join("\n")
}

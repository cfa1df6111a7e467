//! A batch script that runs a command in an image, or else its checks. The node needs only Apptainer.

use std::path::Path;

use super::{SIGNATURE, quoted, short_name};
use crate::model::Sha256;
use crate::recipe::Recipe;
use crate::verify::{PROBE_SOURCES, strict_check};

#[derive(clap::Args)]
pub struct Job {
    /// How many GPUs the job asks for [default: 1, or as many as a check needs]
    #[arg(long, value_name = "COUNT")]
    gpus: Option<usize>,
    /// Fail the job if it has no GPU for the checks
    #[arg(long, conflicts_with = "command")]
    require_gpu: bool,
    /// Run this in place of the checks
    #[arg(last = true)]
    command: Vec<String>,
}

/// `image` is a SIF's absolute path, or whatever else Apptainer takes.
pub fn script(recipe: &Recipe, image: &str, job: &Job) -> String {
    let for_checks = recipe.checks.iter().filter(|_| job.command.is_empty()).map(|check| check.gpus);
    let request = match job.gpus.unwrap_or(for_checks.max().unwrap_or(1).max(1)) {
        0 => String::new(),
        gpus => format!("#SBATCH --gres=gpu:{gpus}\n"),
    };
    let beside = Path::new(image).file_name().filter(|_| !image.contains("://")).map(|name| {
        let name = quoted([&*name.to_string_lossy()]);
        format!("# Copied to another machine, it is in the folder from which the job is submitted.\n[ -e \"$image\" ] || [ ! -e {name} ] || image=$PWD/{name}\n")
    });
    let work = match job.command.is_empty() {
        true => checks(recipe, job.require_gpu),
        false => format!("exec apptainer exec --nv \"$image\" {}\n", quoted(job.command.iter().map(String::as_str))),
    };
    format!(
        r#"#!/bin/bash
# {SIGNATURE}. Words after the script, as in `sbatch SCRIPT python train.py`, are run in place of the rest.
#SBATCH --job-name={name}
#SBATCH --nodes=1
#SBATCH --ntasks=1
{request}set -eu

image={image}
{beside}image=${{CUDABOX_IMAGE:-$image}}
[ $# = 0 ] || exec apptainer exec --nv "$image" "$@"

{work}"#,
        name = short_name(recipe.name.reference()),
        image = quoted([image]),
        beside = beside.unwrap_or_default(),
    )
}

fn checks(recipe: &Recipe, require_gpu: bool) -> String {
    let driver = format!("{}\n{}", include_str!("assets/checks.sh"), calls(recipe, require_gpu));
    let file = |(name, text): (&str, &str)| {
        // No text holds its own hash, so none can end its here-document.
        let end = format!("END_{}", Sha256::of(text).short());
        format!("cat >\"$folder/{name}\" <<'{end}'\n{text}{end}\n\n")
    };
    let files: String = [("checks.sh", driver.as_str())].into_iter().chain(PROBE_SOURCES).map(file).collect();
    format!(
        "folder=$(mktemp -d)\ntrap 'rm -rf \"$folder\"' EXIT\n\n{files}\
         apptainer exec --nv --bind \"$folder\" \"$image\" bash \"$folder/checks.sh\"\n"
    )
}

/// A line of `checks.sh` for each thing that the recipe promises.
fn calls(recipe: &Recipe, require_gpu: bool) -> String {
    let (cuda, has_nvcc) = (&recipe.cuda, recipe.cuda.profile.has_nvcc());
    let probe = |wanted: bool, name| if wanted { name } else { "" };
    let cublas = probe(cuda.profile.has_libraries(), " cublas");
    let (cudnn, nccl) = (probe(recipe.cudnn.is_some(), " cudnn"), probe(recipe.nccl.is_some(), " nccl"));
    let mut lines = vec![format!("toolkit '' {has_nvcc} hello device-query{cublas}{cudnn}{nccl}")];
    lines.extend((cuda.toolkits.len() > 1).then(|| format!("further_toolkits {has_nvcc} hello{cublas}")));
    lines.extend(recipe.frameworks.keys().map(|framework| format!("framework {framework}")));
    lines.extend(cuda.tools.iter().map(|tool| format!("report not-tested {tool} 'only cudabox verify tries it'")));
    lines.extend(recipe.checks.iter().map(|check| {
        format!(
            "own {} {} {} {}",
            quoted([&*check.name]),
            check.gpus,
            check.timeout.as_secs(),
            quoted([&*strict_check(&check.run)])
        )
    }));
    lines.push(format!("conclude {require_gpu}\n"));
    lines.join("\n")
}

//! Proves an image: finds out what it has of CUDA, and makes each part compute something.
//!
//! The checks are those of what is found in the image and of what its recipe promises. All run in one sandbox.
//! A check passes only if it ran to its end; without a GPU it does what it can and is `not-tested`.

mod bench;
mod check;
mod diagnose;
mod frameworks;
mod nvcc;
mod own;
mod programs;
mod survey;
mod tensorrt;
mod toolkits;
mod tools;

use futures::future::try_join_all;

pub use bench::SOURCES as PROBE_SOURCES;
pub use check::{Check, Status};
pub use own::strict as strict_check;
pub use survey::Card;

use crate::host::Context;
use crate::host::docker::{Gpus, ImageId, NoGpu, Via};
use crate::model::facts::Distro;
use crate::model::version::CudaVersion;
use crate::model::{Cause, Finding, ImageRef, Result};
use bench::Bench;

pub struct Report {
    pub checks: Vec<Check>,
    /// Empty when the container has no working nvidia-smi.
    pub cards: Vec<Card>,
    pub no_gpu: Option<NoGpu>,
    /// Why a toolkit was not tried on the GPU although there is one.
    pub no_probes: Option<String>,
}

impl Report {
    pub fn findings(&self) -> Vec<Finding> {
        diagnose::findings(&self.checks)
    }

    pub fn count(&self, status: Status) -> usize {
        self.checks.iter().filter(|check| check.status == status).count()
    }

    pub fn is_verified(&self) -> bool {
        self.count(Status::Passed) == self.checks.len()
    }
}

/// `compiler_image` gives an image with nvcc, and is called only for a toolkit that has none while there is a GPU.
pub async fn verify(
    context: &Context,
    image: &ImageId,
    via: Option<Via>,
    compiler_image: impl AsyncFn(&'static Distro, &CudaVersion) -> Result<ImageRef>,
) -> Result<Report> {
    let engine = context.engine().await?;
    context.store.renew_claims(&image.to_string());
    let (sandbox, gpu) = match engine.attach(image, via, &Gpus::All).await? {
        Ok((sandbox, attachment)) => (sandbox, Ok(attachment.via)),
        Err(none) => (engine.sandbox(image, None).await?, Err(none)),
    };
    let bench = Bench::set_up(sandbox, &context.terminal, gpu.is_ok()).await?;
    if let Ok(via) = gpu {
        context.terminal.status("Attached", format!("{} through {via}", bench.survey.describe_gpus()));
    }

    // Building draws its own progress, so it comes before the spinner.
    let mut borrowed = Vec::new();
    for toolkit in &bench.survey.toolkits {
        borrowed.push(nvcc::borrow(&bench, toolkit, engine, &compiler_image).await?);
    }
    let no_probes = borrowed.iter().flatten().find_map(|probes| probes.as_ref().err().cloned());
    let _spinner = context.terminal.spinner("running the checks");
    let toolkits = bench.survey.toolkits.iter().zip(borrowed);
    let (toolkits, frameworks) = futures::try_join!(
        try_join_all(toolkits.map(|(toolkit, borrowed)| toolkits::check(&bench, toolkit, borrowed))),
        try_join_all(bench.frameworks().into_iter().map(|framework| frameworks::check(&bench, framework))),
    )?;
    let (probes, of_toolkits): (Vec<_>, Vec<_>) = toolkits.into_iter().unzip();
    let mut checks: Vec<_> = toolkits::missing(&bench).chain(of_toolkits.into_iter().flatten()).collect();
    checks.extend(frameworks);
    if checks.is_empty() {
        let detail = "the image has no toolkit, CUDA library or framework";
        checks.push(Check::failed("cuda", Cause::CudaLibraryMissing, detail, "check that it is the right image"));
    }

    checks.extend(tensorrt::check(&bench).await?);
    checks.extend(programs::check(&bench).await?);

    // A debugger or a profiler needs the GPU to itself, and so may the recipe's own checks.
    for tool in bench.tools() {
        checks.push(tools::check(&bench, tool, probes.first()).await?);
    }
    for own in bench.recipe.iter().flat_map(|recipe| &recipe.checks) {
        checks.push(own::check(&bench, own).await?);
    }
    if let Some(why) = &bench.unreadable_recipe {
        checks.push(Check::not_tested("recipe", format!("the image's recipe cannot be read, nor its checks: {why}")));
    }
    Ok(Report { checks, cards: bench.survey.cards, no_gpu: gpu.err(), no_probes })
}

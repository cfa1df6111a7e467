//! The last stage of `build`, `verify` and `publish`: the checks, on this engine or on the one that has the GPU.

use anstyle::AnsiColor;
use clap::Args;
use serde_json::json;
use tokio::sync::Mutex;

use super::Outcome;
use crate::build;
use crate::host::docker::{Host, Image, Via};
use crate::host::{Context, Terminal};
use crate::model::{Cause, Error, Finding, ImageRef, Result, Severity, counted, last_lines, listed};
use crate::verify::{self, Report, Status};
use crate::workflow::probe_compiler::compiler_image;

#[derive(Args)]
pub struct GpuArgs {
    /// Exit 1 if the checks cannot run on a GPU
    #[arg(long)]
    require_gpu: bool,
    /// Attach the GPU in this way only
    #[arg(long, value_name = "WAY", ignore_case = true)]
    gpu_via: Option<Via>,
    /// Send the image to this Docker engine, and run the checks there
    #[arg(long, value_name = "ENGINE")]
    gpu_host: Option<Host>,
}

pub struct Verifier<'a> {
    args: &'a GpuArgs,
    /// That of `--gpu-host`.
    pub remote: Option<Context>,
    /// Several engines may build for it, and some checks need the GPU to themselves.
    turn: Mutex<()>,
}

impl<'a> Verifier<'a> {
    /// Greets the GPU's engine, so that its absence is not found after a build.
    pub async fn new(context: &Context, args: &'a GpuArgs) -> Result<Self> {
        let remote = args.gpu_host.as_ref().map(|host| context.on(host));
        if let Some(remote) = &remote {
            remote.engine().await?;
        }
        Ok(Self { args, remote, turn: Mutex::default() })
    }

    /// Verifies an image that the context's engine has, and prints its checks.
    pub async fn verify(&self, context: &Context, name: &ImageRef, image: &Image) -> Result<(Report, Outcome)> {
        let Some(remote) = &self.remote else { return report(context, name, image, self.args).await };
        let (_turn, mut remote) = (self.turn.lock().await, remote.clone());
        remote.terminal = context.terminal.clone();
        let there = remote.engine().await?;
        let same = there.image(&ImageRef::known(image.id.to_string())).await?;
        let copy = match same {
            Some(copy) => copy,
            None => {
                context.terminal.status("Sending", format!("{name} to {}", there.host()));
                // A name with a digest cannot be given to an image.
                let mut tag = ImageRef::known(format!("{}:{}", name.repository(), name.tag()));
                if build::is_someone_elses(&remote, &tag).await? {
                    tag = crate::host::docker::helper_tag("cudabox-sent", tag.as_str());
                }
                build::load(&remote, &build::contents(context, image).await?, &tag).await?
            }
        };
        if copy.layers != image.layers {
            let message = format!("{name} at {} was replaced while it was being sent", there.host());
            return Err(Error::external(Cause::Docker, message, "try again"));
        }
        report(&remote, name, &copy, self.args).await
    }
}

async fn report(context: &Context, image: &ImageRef, found: &Image, gpu: &GpuArgs) -> Result<(Report, Outcome)> {
    let (terminal, id) = (&context.terminal, &found.id);
    terminal.status("Verifying", image.as_str());
    let report =
        verify::verify(context, id, gpu.gpu_via, async |os, cuda| compiler_image(context, &[], os, cuda).await).await?;

    print(terminal, image, &report);
    let severity = match gpu {
        GpuArgs { require_gpu: true, .. } => Severity::Error,
        GpuArgs { gpu_via: Some(_), .. } => Severity::Warning,
        _ => Severity::Note,
    };
    let shortfall = match (&report.no_gpu, &report.no_probes) {
        (Some(none), _) => {
            let finding = Finding::new(severity, Cause::NoGpu, "no GPU could be attached, so nothing has run on one");
            let fix = format!("run `cudabox verify {image}` on a machine where `nvidia-smi` works");
            Some(Finding { output: last_lines(&none.reasons()), ..finding.fix(fix) })
        }
        (None, Some(why)) => {
            let finding = Finding::new(severity, Cause::NotTested, format!("CUDA was not tried on the GPU: {why}"));
            Some(finding.fix("verify this image's `devel` variant, or remove that obstacle"))
        }
        (None, None) => None,
    };
    let yes = report.count(Status::Failed) == 0 && !shortfall.as_ref().is_some_and(Finding::is_error);
    shortfall.into_iter().for_each(|finding| terminal.emit(finding));
    let entry = json!({"reference": image, "id": id, "verified": report.is_verified(), "checks": report.checks});
    let outcome = Outcome::answer(yes).with("images", [entry]).in_short(verdict(image, &report));
    Ok((report, outcome))
}

fn print(terminal: &Terminal, image: &ImageRef, report: &Report) {
    for listing in report.checks.iter().filter_map(|check| check.listing.as_ref()) {
        terminal.result(listing);
        terminal.result("");
    }
    let width = report.checks.iter().map(|check| check.name.chars().count()).max().unwrap_or_default();
    for check in &report.checks {
        let colour = match check.status {
            Status::Passed => AnsiColor::Green,
            Status::Failed => AnsiColor::Red,
            Status::NotTested => AnsiColor::Yellow,
        };
        let line = format!(" {:width$}  {}", check.name, check.summary);
        terminal.styled_result(colour.on_default().bold(), &format!("{:>11}", check.status), line);
        // Every check loads the driver, which is worth a line only when something is wrong.
        let shown = check.loaded.iter().filter(|file| check.status == Status::Failed || !file.contains("/libcuda."));
        shown.for_each(|file| terminal.result(format!("{:11} {:width$}    {file}", "", "")));
    }
    terminal.result(verdict(image, report));
    report.findings().into_iter().for_each(|finding| terminal.emit(finding));
}

fn verdict(image: &ImageRef, report: &Report) -> String {
    let counts = [(Status::Passed, "passed"), (Status::Failed, "failed"), (Status::NotTested, "not tested")]
        .map(|(status, word)| (report.count(status), word));
    let tally = counts.iter().filter(|(count, _)| *count > 0).map(|(count, word)| format!("{count} {word}"));
    match report.is_verified() {
        true => format!("{image} is verified: {} passed", counted(report.checks.len(), "check")),
        false => format!("{image} is not verified: {}", listed(tally, "and")),
    }
}

//! One build under BuildKit: its steps as they start, and the output of the one that fails.

use std::collections::HashMap;

use bollard::errors::Error as ApiError;
use bollard::moby::buildkit::v1::StatusResponse;
use bollard::models::BuildInfoAux;
use bollard::query_parameters::{BuildImageOptionsBuilder, BuilderVersion};
use futures::StreamExt;
use indicatif::ProgressBar;

use super::upload::upload;
use super::{Engine, Image, TarWriter};
use crate::host::Terminal;
use crate::model::{Cause, Error, ImageRef, Result, Sha256, Tail};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Network {
    None,
    Outside,
}

pub struct BuildRequest<'a> {
    pub tag: &'a ImageRef,
    pub network: Network,
    pub arguments: HashMap<String, String>,
    /// What to call a step, given BuildKit's name for it. A step without a title is not announced.
    pub title: &'a dyn Fn(&str) -> Option<String>,
}

impl Engine {
    /// Builds the `Dockerfile` in the context that `write` writes.
    pub async fn build(
        &self,
        request: BuildRequest<'_>,
        terminal: &Terminal,
        write: impl FnOnce(&mut TarWriter) -> Result<()> + Send + 'static,
    ) -> Result<Image> {
        let network = self.network_mode(request.network).await;
        let session = Sha256::of(format!("{} {} {}", std::process::id(), jiff::Timestamp::now(), request.tag));
        let options = BuildImageOptionsBuilder::new()
            .dockerfile("Dockerfile")
            .t(request.tag.as_str())
            .buildargs(&request.arguments)
            .networkmode(network)
            .version(BuilderVersion::BuilderBuildKit)
            .session(&session.short());
        let spinner = terminal.spinner("sending files to Docker");
        let mut steps = Steps { terminal, title: request.title, spinner, seen: HashMap::new(), failed: None };
        let built = upload(write, async |body| {
            let mut events = self.docker.build_image(options.build(), None, Some(bollard::body_try_stream(body)));
            let mut built = false;
            while let Some(event) = events.next().await {
                match event.map(|event| event.aux) {
                    Ok(Some(BuildInfoAux::BuildKit(status))) => steps.follow(status),
                    Ok(Some(BuildInfoAux::Default(_))) => built = true,
                    Ok(None) => {}
                    Err(error) => return Err(steps.failure().unwrap_or_else(|| self.fault("build", &error))),
                }
            }
            Ok(built)
        });
        if !built.await? {
            return Err(self.fault("build", &ApiError::DockerStreamError { error: "it ended without an image".into() }));
        }
        self.fresh_image(request.tag).await
    }
}

#[derive(Default)]
struct Step {
    name: String,
    announced: bool,
    output: Tail,
}

struct Steps<'a> {
    terminal: &'a Terminal,
    title: &'a dyn Fn(&str) -> Option<String>,
    spinner: ProgressBar,
    /// By BuildKit's digest.
    seen: HashMap<String, Step>,
    /// The digest of the first command that failed, and its exit status.
    failed: Option<(String, String)>,
}

impl Steps<'_> {
    fn follow(&mut self, status: StatusResponse) {
        for vertex in status.vertexes {
            let step = self.seen.entry(vertex.digest.clone()).or_default();
            step.name = vertex.name;
            if vertex.started.is_some() && !vertex.cached && !std::mem::replace(&mut step.announced, true) {
                match (self.title)(&step.name) {
                    Some(title) => {
                        self.terminal.status("Building", &title);
                        self.spinner.set_message(crate::model::plain(&title));
                    }
                    None if step.name.starts_with("exporting") => self.spinner.set_message("saving the image"),
                    None => {}
                }
            }
            if let Some((_, status)) = vertex.error.rsplit_once("exit code: ") {
                self.failed.get_or_insert((vertex.digest, status.to_owned()));
            }
        }
        for log in status.logs {
            self.terminal.detail(&String::from_utf8_lossy(&log.msg));
            self.seen.entry(log.vertex).or_default().output.push(&log.msg);
        }
    }

    fn failure(&self) -> Option<Error> {
        let (digest, status) = self.failed.as_ref()?;
        let step = self.seen.get(digest)?;
        let command = step.name.split_once("RUN ").map_or(step.name.as_str(), |(_, command)| command);
        let words: Vec<_> = command.split_whitespace().skip_while(|word| word.starts_with("--mount=")).collect();
        let title = (self.title)(&step.name).unwrap_or_else(|| "a step".into());
        Some(step_failure(&title, &words.join(" "), status, &step.output.text()))
    }
}

pub fn step_failure(title: &str, command: &str, status: &str, output: &str) -> Error {
    let message = format!("{title} failed with exit status {status}");
    let mut error = match output.contains("No space left on device") {
        true => Error::external(Cause::Disk, message, "free some space: `docker system df` shows what Docker holds"),
        false => Error::refused(Cause::StepFailed, message, "--verbose shows all of its output"),
    };
    error = error.with_output(output);
    error.finding.output.insert(0, format!("$ {command}"));
    error
}

//! Prints the results of an image's checks, and defines the JSON of an image.
//!
//! A check is one test that runs in a built image. An image is verified if every check ran and
//! passed.

use std::rc::Rc;

use anstyle::AnsiColor;
use serde::Serialize;

use crate::audit::Limits;
use crate::cli::outcome::Outcome;
use crate::host::Terminal;
use crate::host::docker::ImageId;
use crate::model::{join_words, pluralize};
use crate::publish::{Digest, ImageDifference, PushedLayer, TagUpdate};
use crate::verify::{Check, CheckStatus};
use crate::workflow::verification::Verification;

/// An element of the JSON key `images`.
#[derive(Serialize)]
pub struct ImageJson {
    pub reference: String,
    pub id: ImageId,
    pub verified: bool,
    pub checks: Vec<Check>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub runs_on: Option<Limits>,
    #[serde(flatten)]
    pub publication: Option<PublicationJson>,
}

/// The keys that `publish` adds to an image.
#[derive(Default, Serialize)]
pub struct PublicationJson {
    pub published: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub digest: Option<Digest>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub layers: Option<Vec<PushedLayer>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tags: Option<Vec<TagUpdate>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub differences: Option<Vec<ImageDifference>>,
    /// The files of the CUDA toolkit that NVIDIA's licence does not list as distributable.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unlisted_nvidia_files: Option<Vec<String>>,
}

/// The images of one recipe. If a `matrix` key expands the recipe to several variants, the JSON
/// lists each image twice: under its variant, and under the top-level `images` key.
pub type SharedImages = Vec<Rc<ImageJson>>;

impl ImageJson {
    pub fn unverified(reference: String, id: ImageId) -> Self {
        Self {
            reference,
            id,
            verified: false,
            checks: Vec::new(),
            runs_on: None,
            publication: None,
        }
    }

    pub fn into_list(self) -> SharedImages {
        vec![Rc::new(self)]
    }
}

/// Prints the checks of an image, and returns their outcome.
pub fn report(terminal: &Terminal, verification: Verification) -> Outcome<SharedImages> {
    print(terminal, &verification);
    let is_success = verification.is_success();
    let summary = summary(&verification);
    let Verification {
        name, id, report, ..
    } = verification;
    let verified = report.is_verified();
    let image = ImageJson {
        verified,
        checks: report.checks,
        runs_on: report.limits,
        ..ImageJson::unverified(name.to_string(), id)
    };
    Outcome::yes_or_no(is_success, image.into_list()).with_summary(summary)
}

pub fn print(terminal: &Terminal, verification: &Verification) {
    let checks = &verification.report.checks;
    // A listing is output that is shown in full, such as that of the device query.
    for listing in checks.iter().filter_map(|check| check.listing.as_ref()) {
        terminal.print_result(listing);
        terminal.print_result("");
    }

    let name_width = checks
        .iter()
        .map(|check| check.name.chars().count())
        .max()
        .unwrap_or_default();
    for check in checks {
        let colour = match check.status {
            CheckStatus::Passed => AnsiColor::Green,
            CheckStatus::Failed => AnsiColor::Red,
            CheckStatus::NotTested => AnsiColor::Yellow,
        };
        let line = format!(" {:name_width$}  {}", check.name, check.summary);
        terminal.print_styled_result(
            colour.on_default().bold(),
            &format!("{:>11}", check.status),
            line,
        );
        for library in &check.loaded_libraries {
            // Every check loads the driver library, which is worth a line only when the check has
            // failed.
            if check.status == CheckStatus::Failed || !library.contains("/libcuda.") {
                terminal.print_result(format!("{:11} {:name_width$}    {library}", "", ""));
            }
        }
    }

    terminal.print_result(summary(verification));
    for line in verification.report.limits.iter().flat_map(describe_limits) {
        terminal.print_result(line);
    }
    for finding in verification.report.findings() {
        terminal.emit(finding);
    }
    if let Some(finding) = &verification.untested_gpu_finding {
        terminal.emit(finding.clone());
    }
}

/// Returns the lines that say where an image runs, and what sets each limit.
fn describe_limits(limits: &Limits) -> Vec<String> {
    /// The most names that a line lists. Many packages may set the same limit.
    const MAX_NAMES: usize = 4;
    let names = |names: &[String]| match names.split_at_checked(MAX_NAMES) {
        Some((first, rest)) if rest.len() > 1 => {
            format!("{} and {} others", first.join(", "), rest.len())
        }
        _ => join_words(names, "and"),
    };
    let mut lines = vec![if limits.architectures.is_empty() {
        "No known GPU runs everything in it".into()
    } else {
        format!(
            "It is built for {}",
            join_words(&limits.architectures, "and")
        )
    }];
    for excluded in &limits.excluded {
        let architectures = join_words(&excluded.architectures, "or");
        lines.push(format!(
            "  not for {architectures}, because of {}",
            names(&excluded.by)
        ));
    }
    if let Some(driver) = &limits.driver {
        lines.push(format!(
            "It needs driver {} or later, because of {}",
            driver.version,
            names(&driver.by)
        ));
    }
    lines
}

fn summary(Verification { name, report, .. }: &Verification) -> String {
    if report.is_verified() {
        return format!(
            "{name} is verified: {} passed",
            pluralize(report.checks.len(), "check")
        );
    }
    let mut counts = Vec::new();
    for (status, label) in [
        (CheckStatus::Passed, "passed"),
        (CheckStatus::Failed, "failed"),
        (CheckStatus::NotTested, "not tested"),
    ] {
        let count = report.count(status);
        if count > 0 {
            counts.push(format!("{count} {label}"));
        }
    }
    format!("{name} is not verified: {}", join_words(counts, "and"))
}

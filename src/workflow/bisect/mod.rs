//! Finds which differences between a good and a bad setup make a command fail.
//!
//! It builds mixes of the two setups and runs the command in each. A mix is the good setup with
//! some of the differences applied.
//!
//! A setup is a recipe, which describes an image, with the lock that pins its packages. A trial is
//! one run of the command in a mix. The culprits are the differences that cause the failure.

mod differences;
mod mixed_setup;
mod search;
mod side;
#[cfg(test)]
mod tests;
mod trial;

pub use differences::{SetupDifference, SetupPair};
pub use search::{DifferenceSet, TrialOutcome};
pub use side::BisectSide;
pub use trial::{BisectTrial, TestCommand};

use crate::host::docker::ExecOutput;
use crate::host::{Context, Terminal};
use crate::model::{Error, ExitClass, Result, pluralize};
use crate::plan::lock;
use trial::TrialRunner;

/// The result of a bisection.
pub struct BisectResult {
    /// A minimal set of differences that makes the command fail.
    pub culprits: DifferenceSet,
    /// The command's exit status and output with only the culprits applied.
    pub failing_run: ExecOutput,
    /// The changes that the culprits make to the good setup's packages.
    pub changes: Vec<String>,
    pub trials: Vec<BisectTrial>,
}

/// Runs the bisection. The builds report to `context`'s terminal, and the outcome of each trial is
/// shown on `terminal`.
pub async fn bisect(
    context: &Context,
    terminal: &Terminal,
    pair: &SetupPair,
    test: &TestCommand<'_>,
) -> Result<BisectResult> {
    let difference_count = pair.differences.len();
    if difference_count == 0 {
        let fix = "`cudabox diff` also compares things outside the image, such as the driver";
        return Err(Error::input(
            "GOOD and BAD give the same image, so there is nothing to bisect",
            fix,
        ));
    }
    terminal.status("Bisecting", pluralize(difference_count, "difference"));
    let mut runner = TrialRunner::new(context, terminal, pair, test).await?;
    check_both_sides(&mut runner, difference_count).await?;

    let try_mix = async |mix: &DifferenceSet| {
        runner
            .run(mix)
            .await
            .map(|result| trial::outcome_of(&result))
    };
    let culprits = search::search(difference_count, try_mix).await?;

    let failing_run = runner.run(&culprits).await??;
    let changes = lock::changes(&pair.good.lock, &runner.lock(&culprits).await?);
    let changes = changes.iter().map(ToString::to_string).collect();
    Ok(BisectResult {
        culprits,
        failing_run,
        changes,
        trials: runner.into_trials(),
    })
}

/// Checks that the command passes in the good setup and fails in the bad one.
async fn check_both_sides(runner: &mut TrialRunner<'_>, difference_count: usize) -> Result<()> {
    let good = runner
        .run(&DifferenceSet::new())
        .await?
        .map_err(|error| unbuildable_side_error("GOOD", error))?;
    if !good.succeeded() {
        let message = format!(
            "the command must pass in GOOD, but {}",
            trial::describe_exit(&good)
        );
        let fix = "give the setup that works first, and try the command with `cudabox run`";
        return Err(Error::input(message, fix).with_output(&good.output));
    }

    let bad = runner
        .run(&(0..difference_count).collect())
        .await?
        .map_err(|error| unbuildable_side_error("BAD", error))?;
    if bad.succeeded() {
        let fix = "make it exit with a status other than 0 when the problem occurs; `cudabox diff` \
                   compares things outside the image, such as the driver";
        return Err(
            Error::input("the command must fail in BAD, but it passed", fix)
                .with_output(&bad.output),
        );
    }
    Ok(())
}

/// Turns a refusal to build the setup `name` (`GOOD` or `BAD`) into an input error, because
/// `bisect` reserves exit code 1 for having found a culprit.
pub fn unbuildable_side_error(name: &str, mut error: Error) -> Error {
    if error.exit_class == ExitClass::Refused {
        error.exit_class = ExitClass::Input;
        error.finding.message = format!("{name} cannot be built: {}", error.finding.message);
    }
    error
}

//! Finds the differences between a good and a bad setup that make a command fail, by building mixes of the two.

mod mixing;
mod search;
mod side;
#[cfg(test)]
mod tests;
mod trial;

pub use mixing::{Difference, Pair};
pub use search::{Answer, Mix};
pub use side::Side;
pub use trial::{Test, Trial};

use crate::host::docker::Ran;
use crate::host::{Context, Terminal};
use crate::model::{Error, ExitClass, Result, counted};
use trial::Trials;

pub struct Found {
    pub culprits: Mix,
    /// What the command did with only the culprits applied.
    pub ran: Ran,
    /// How the packages of that mix differ from the good side's.
    pub changes: Vec<String>,
    pub trials: Vec<Trial>,
}

/// `context` does the building, and `terminal` hears of each mix.
pub async fn bisect(context: &Context, terminal: &Terminal, pair: &Pair, test: &Test<'_>) -> Result<Found> {
    let count = pair.differences.len();
    if count == 0 {
        let fix = "`cudabox diff` also compares what no image holds, such as the driver";
        return Err(Error::input("GOOD and BAD give the same image, so there is nothing to bisect", fix));
    }
    terminal.status("Bisecting", counted(count, "difference"));
    let mut trials = Trials::new(context, terminal, pair, test).await?;
    let ends = [("GOOD", Mix::new(), true), ("BAD", (0..count).collect(), false)];
    for (name, mix, should_pass) in ends {
        match trials.run(&mix).await? {
            Err(error) => return Err(cannot_build(name, error)),
            Ok(ran) if ran.succeeded() == should_pass => {}
            Ok(ran) => {
                let (message, fix) = match should_pass {
                    true => (
                        format!("the command must pass in GOOD, but {}", trial::ending(&ran)),
                        "give the setup that works first, and try the command with `cudabox run`",
                    ),
                    false => (
                        "the command must fail in BAD, but it passed".into(),
                        "make it exit with a status other than 0 on the fault; `cudabox diff` shows what no image \
                         holds, such as the driver",
                    ),
                };
                return Err(Error::input(message, fix).with_output(&ran.output));
            }
        }
    }
    let culprits = search::search(count, async |mix: &Mix| trials.run(mix).await.map(|it| trial::answer(&it))).await?;
    let ran = trials.run(&culprits).await??;
    let changes = crate::plan::lock::changes(&pair.good.lock, &trials.lock(&culprits).await?);
    let changes = changes.iter().map(ToString::to_string).collect();
    Ok(Found { culprits, ran, changes, trials: trials.finish() })
}

/// Exit 1 is kept for a culprit that was found.
pub fn cannot_build(name: &str, mut error: Error) -> Error {
    if error.fault == ExitClass::Refused {
        error.fault = ExitClass::Input;
        error.finding.message = format!("{name} cannot be built: {}", error.finding.message);
    }
    error
}

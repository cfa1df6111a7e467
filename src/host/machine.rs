//! This machine as a value: its OS, its cards and their driver.

use std::io::ErrorKind;
use std::process::Stdio;
use std::time::Duration;

use tokio::process::Command;

use crate::model::facts::{Arch, Distro, card};
use crate::model::{Cause, Finding, Target};

/// nvidia-smi takes seconds to wake idle cards, and hangs on a broken one.
const TIME_LIMIT: Duration = Duration::from_secs(15);

#[derive(Debug, Default)]
pub struct Machine {
    /// Unless it is none that an image can be built on.
    pub os: Option<&'static Distro>,
    pub arch: Arch,
    /// One for each kind of card.
    pub targets: Vec<Target>,
    /// Why there are no targets.
    pub trouble: Option<Finding>,
}

impl Machine {
    pub fn without_cards() -> Self {
        let os = std::fs::read_to_string("/etc/os-release").ok().and_then(|text| Distro::of_os_release(&text));
        Self { os, arch: Arch::of_this_machine().unwrap_or_default(), ..Self::default() }
    }

    pub async fn this() -> Self {
        let ask = async {
            match query("name,driver_version,compute_cap").await {
                // Drivers before 510 have no `compute_cap`.
                Err(_) => query("name,driver_version").await,
                rows => rows,
            }
        };
        let answer = tokio::time::timeout(TIME_LIMIT, ask).await;
        let answer = answer.unwrap_or_else(|_| Err(failure(&format!("no answer in {} s", TIME_LIMIT.as_secs()))));
        match answer {
            Ok(targets) => Self { targets, ..Self::without_cards() },
            Err(trouble) => Self { trouble: Some(*trouble), ..Self::without_cards() },
        }
    }
}

fn failure(why: &str) -> Box<Finding> {
    let cause = if why.contains("version mismatch") { Cause::DriverLibraryMismatch } else { Cause::DriverNotLoaded };
    Finding::warning(cause, format!("nvidia-smi names no card: {why}")).into()
}

async fn query(fields: &str) -> Result<Vec<Target>, Box<Finding>> {
    let mut command = Command::new("nvidia-smi");
    command.args([&format!("--query-gpu={fields}"), "--format=csv,noheader"]).stdin(Stdio::null()).kill_on_drop(true);
    let output = command.output().await.map_err(|error| match error.kind() {
        ErrorKind::NotFound => Finding::note(Cause::DriverNotLoaded, "this machine has no nvidia-smi").into(),
        _ => failure(&error.to_string()),
    })?;
    // One broken card makes it fail, but it still lists the others.
    let targets = targets(&String::from_utf8_lossy(&output.stdout));
    if targets.is_empty() {
        let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        return Err(failure(said.trim().lines().next().unwrap_or("it printed nothing")));
    }
    Ok(targets)
}

fn targets(rows: &str) -> Vec<Target> {
    let mut targets: Vec<Target> = Vec::new();
    for row in rows.lines() {
        let cells: Vec<_> = row.split(',').map(str::trim).collect();
        let Some(Ok(driver)) = cells.get(1).map(|cell| cell.parse()) else { continue };
        let gpu = card(cells[0], cells.get(2).and_then(|cell| cell.parse().ok()));
        if targets.iter().all(|known| known.gpu != gpu) {
            targets.push(Target { gpu, driver: Some(driver) });
        }
    }
    targets
}

//! Writes a scheduled GitHub Actions workflow that updates a recipe's lock, builds and verifies
//! each image from it, and opens a pull request with the changes and the results.
//!
//! The lock is the file that records the version and hash of every package. The jobs that run the
//! new packages' code cannot write to the repository, and the job that can write runs none of it.

use std::ops::RangeInclusive;

use super::github::{
    MAKE_ROOM_STEP, WorkflowSubject, escape_expressions, job_name, matrix_line, secret_env_lines,
};
use super::{SIGNATURE, json_string};
use crate::model::shell::{ShellCode, shell};
use crate::model::{Sha256, pattern};

/// Checks a schedule in cron's syntax, which has five fields.
pub(super) fn parse_schedule(text: &str) -> Result<String, String> {
    const RANGES: [RangeInclusive<u8>; 5] = [0..=59, 0..=23, 1..=31, 1..=12, 0..=6];
    const NAMES: [&str; 5] = [
        "",
        "",
        "",
        "jan feb mar apr may jun jul aug sep oct nov dec",
        "sun mon tue wed thu fri sat",
    ];
    let is_valid = |(position, field): (usize, &&str)| {
        let is_value = |value: &str| {
            value
                .parse()
                .is_ok_and(|number| RANGES[position].contains(&number))
                || (NAMES[position].split_whitespace()).any(|name| name.eq_ignore_ascii_case(value))
        };
        field.split(',').all(|item| {
            let range = pattern!(r"/[1-9]\d?$").replace_all(item, "");
            range == "*" || range.splitn(2, '-').all(is_value)
        })
    };
    let fields: Vec<_> = text.split_whitespace().collect();
    if fields.len() == RANGES.len() && fields.iter().enumerate().all(is_valid) {
        Ok(fields.join(" "))
    } else {
        Err("write a minute, hour, day, month and weekday as cron does, as in '17 4 * * 1'".into())
    }
}

/// Returns a step's `run` entry.
fn run_entry(code: ShellCode) -> String {
    let script = escape_expressions(&code.text()).replace('\n', "\n          ");
    format!("run: |\n          {script}")
}

pub(super) fn workflow(subject: &WorkflowSubject) -> String {
    let WorkflowSubject {
        recipes,
        path,
        overrides,
        options,
    } = subject;
    let update_flags: &[_] = if options.security {
        &["--update", "--security"]
    } else {
        &["--update"]
    };
    let lock = subject.cudabox_command("lock", update_flags);
    let build = subject.command_for_entry("build", &["--json"]);
    let path = path.trim_start_matches("./");
    // Each recipe needs its own branch, and so does each branch that the workflow is run from.
    let id = Sha256::of(format!("{path}\0{}", overrides.join("\0"))).short();
    let entries: Vec<_> = recipes.iter().map(|recipe| job_name(recipe)).collect();
    // The given runners may be the only ones that reach the recipe's mirrors and indexes.
    let lock_runner = options.runner_labels().unwrap_or("ubuntu-24.04".into());

    format!(
        "# {SIGNATURE}. Export it again when the recipe's matrix changes.
name: {title}

on:
  schedule:
    - cron: {schedule}
  workflow_dispatch:

permissions:
  contents: read

concurrency: ${{{{ github.workflow }}}}

jobs:
  update:
    runs-on: {lock_runner}
    outputs:
      changed: ${{{{ steps.lock.outputs.changed }}}}{lock_env}
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - name: Take updates
        id: lock
        {take_updates}
      - uses: actions/upload-artifact@v4
        with:
          name: update
          path: ${{{{ runner.temp }}}}/update
          overwrite: true

  image:
    name: ${{{{ matrix.entry }}}}
    needs: update
    if: needs.update.outputs.changed == 'true'
    runs-on: ${{{{ matrix.runner }}}}
    strategy:
      fail-fast: false
      matrix:
        include:
{jobs}    env:
      ENTRY: ${{{{ matrix.entry }}}}{secret_env}
    steps:
      - uses: actions/checkout@v4
{MAKE_ROOM_STEP}
      - uses: astral-sh/setup-uv@v6
      - uses: actions/download-artifact@v4
        with:
          name: update
          path: ${{{{ runner.temp }}}}/update
      - name: Build and verify
        {build_and_record}
      - if: ${{{{ !cancelled() }}}}
        uses: actions/upload-artifact@v4
        with:
          name: checks-${{{{ strategy.job-index }}}}
          path: ${{{{ runner.temp }}}}/row.md
          overwrite: true

  pull-request:
    needs: [update, image]
    if: ${{{{ !cancelled() && needs.update.outputs.changed == 'true' }}}}
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      pull-requests: write
    env:
      BRANCH: cudabox/update-{id}-${{{{ github.ref_name }}}}
      TITLE: {title}
      ENTRIES: {entries}
      RESULT: ${{{{ needs.image.result }}}}
      GH_TOKEN: ${{{{ github.token }}}}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          path: ${{{{ runner.temp }}}}
      - name: Describe the update
        {describe_update}
      - name: Open or update the pull request
        {open_pull_request}
",
        title = json_string(escape_expressions(&format!("Update the lock of {path}"))),
        schedule = json_string(&options.schedule),
        entries = json_string(entries.join(" ")),
        lock_env = match secret_env_lines(recipes, false).as_str() {
            "" => String::new(),
            lines => format!("\n    env:{lines}"),
        },
        secret_env = secret_env_lines(recipes, true),
        jobs = String::from_iter(recipes.iter().map(|recipe| matrix_line(recipe, options))),
        take_updates = run_entry(shell!("upkeep.sh", take_updates, lock = lock)),
        build_and_record = run_entry(shell!("upkeep.sh", build_and_record, build = build)),
        describe_update = run_entry(shell!("upkeep.sh", describe_update)),
        open_pull_request = run_entry(shell!("upkeep.sh", open_pull_request)),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_schedule_has_five_fields_within_their_ranges() {
        assert_eq!(
            parse_schedule(" 0  */6 1,15 jan-JUN 1-5 ").unwrap(),
            "0 */6 1,15 jan-JUN 1-5"
        );
        for text in [
            "",
            "weekly",
            "0 0 * *",
            "60 0 * * *",
            "0 0 0 * *",
            "0 0 * * 1-",
            "0 */0 * * *",
        ] {
            assert!(parse_schedule(text).is_err(), "{text}");
        }
    }
}

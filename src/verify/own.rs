//! The checks that a recipe brings.

use super::bench::Bench;
use super::check::{self, Check};
use crate::docker::Exec;
use crate::recipe::OwnCheck;
use crate::render::syntax::word;
use crate::report::{Result, counted};

/// These read all of their input and judge none of it, so they would only hide the status of what feeds them.
const LOG_FILTERS: [&str; 5] = ["tee", "tail", "cat", "sort", "wc"];

pub(super) async fn check(bench: &Bench<'_>, own: &OwnCheck) -> Result<Check> {
    let gpus = bench.gpu_count();
    if gpus < own.gpus {
        let there = if gpus == 0 { "none is attached".into() } else { format!("only {gpus} can be attached") };
        return Ok(Check::not_tested(&own.name, format!("it needs {}, and {there}", counted(own.gpus, "GPU"))));
    }
    let ran = bench.run(Exec::new(["sh", "-ec", &with_pipefail(&own.run)]).limit(own.timeout)).await?;
    if !ran.succeeded() {
        return Ok(bench.failure(&own.name, &ran));
    }
    Ok(Check::passed(&own.name, check::last_line(&ran.output).unwrap_or_else(|| "exit status 0".into())))
}

/// A check's script for `sh -e`, in which a command that fails is not hidden by a filter for its output.
pub fn with_pipefail(script: &str) -> String {
    let without_alternatives = script.replace("||", "");
    let mut readers = without_alternatives.split('|').skip(1).map(|rest| rest.split_whitespace().next()).peekable();
    // After `grep -q` or `head`, the writer may die of a closed pipe although all is well.
    if readers.peek().is_none() || !readers.all(|reader| reader.is_some_and(|name| LOG_FILTERS.contains(&name))) {
        return script.into();
    }
    // The dash of Debian and Ubuntu has no pipefail.
    format!("if command -v bash > /dev/null; then exec bash -eo pipefail -c {}; fi\n{script}", word(script))
}

#[cfg(all(test, unix))]
mod tests {
    fn passes(script: &str) -> bool {
        std::process::Command::new("sh").args(["-ec", &super::with_pipefail(script)]).output().unwrap().status.success()
    }

    #[test]
    fn no_later_command_hides_a_failure() {
        for script in ["false\necho done", "false; echo done", "false | tee /dev/null", "false 2>&1 | tail -n 1\ntrue"]
        {
            assert!(!passes(script), "{script}");
        }
        for script in ["false || true", "yes | grep -q y", "yes | head -n 1 | cat", "echo 'it' | tee /dev/null"] {
            assert!(passes(script), "{script}");
        }
    }
}

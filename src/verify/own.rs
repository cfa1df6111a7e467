//! The checks that a recipe brings.

use std::sync::LazyLock;

use regex::Regex;

use super::bench::Bench;
use super::check::{self, Check};
use crate::host::docker::Exec;
use crate::model::{Result, counted};
use crate::plan::dockerfile::syntax::word;
use crate::recipe::OwnCheck;

/// These read all of their input and judge none of it, so they would only hide the status of what feeds them.
const LOG_FILTERS: [&str; 5] = ["tee", "tail", "cat", "sort", "wc"];

pub(super) async fn check(bench: &Bench<'_>, own: &OwnCheck) -> Result<Check> {
    let gpus = bench.gpu_count();
    if gpus < own.gpus {
        let there = if gpus == 0 { "none is attached".into() } else { format!("only {gpus} can be attached") };
        return Ok(Check::not_tested(&own.name, format!("it needs {}, and {there}", counted(own.gpus, "GPU"))));
    }
    let ran = bench.run(Exec::new(["sh", "-ec", &strict(&own.run)]).limit(own.timeout)).await?;
    if !ran.succeeded() {
        return Ok(bench.failure(&own.name, &ran));
    }
    Ok(Check::passed(&own.name, check::last_line(&ran.output).unwrap_or_else(|| "exit status 0".into())))
}

/// A check's script for `sh -e`, in which no later command hides one that has failed.
pub fn strict(script: &str) -> String {
    let commands = commands(script);
    let plain = guarded(&commands, false);
    if !commands.iter().any(Command::pipes_into_log_filters) {
        return plain;
    }
    // The dash of Debian and Ubuntu has no pipefail.
    format!("if command -v bash > /dev/null; then exec bash -ec {}; fi\n{plain}", word(&guarded(&commands, true)))
}

fn guarded(commands: &[Command], has_pipefail: bool) -> String {
    let mut lines = Vec::new();
    for command in commands {
        let needs_pipefail = has_pipefail && command.pipes_into_log_filters();
        if needs_pipefail {
            lines.push("set -o pipefail");
        }
        lines.push(&command.text);
        // `sh -e` goes on after `a && b` and `! a` have failed, but not after this repeats their status.
        if command.is_whole && (command.text.contains("&&") || command.text.trim_start().starts_with("! ")) {
            lines.push("(exit $?)");
        }
        if needs_pipefail {
            lines.push("set +o pipefail");
        }
    }
    lines.join("\n")
}

/// A line of a script, with those that continue it.
struct Command {
    text: String,
    /// Whether another command may stand on the lines before and after it.
    is_whole: bool,
}

impl Command {
    /// After `grep -q` or `head`, the writer may die of a closed pipe although all is well.
    fn pipes_into_log_filters(&self) -> bool {
        let text = self.text.replace("||", "");
        let readers: Vec<_> = text.split('|').skip(1).map(|rest| rest.split_whitespace().next()).collect();
        let is_filter = |reader: &Option<&str>| reader.is_some_and(|name| LOG_FILTERS.contains(&name));
        self.is_whole && !readers.is_empty() && readers.iter().all(is_filter)
    }
}

fn commands(script: &str) -> Vec<Command> {
    static HERE_DOCUMENT: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#"<<-? *['"\\]?([A-Za-z0-9_]+)"#).expect("a literal pattern"));
    let mut commands = Vec::new();
    let mut lines = script.lines();
    while let Some(first) = lines.next() {
        let mut text = first.to_owned();
        let is_open = |text: &str| {
            shlex::split(text).is_none_or(|words| words.last().is_some_and(|last| ["&&", "||", "|"].contains(&&**last)))
        };
        while is_open(&text)
            && let Some(line) = lines.next()
        {
            text = format!("{text}\n{line}");
        }
        let words = shlex::split(&text).unwrap_or_default();
        // No command may stand between the parts of `case` or `for`, and a block may begin with a status other than 0.
        let is_clause =
            words.first().is_none_or(|first| ["case", "for", "until"].contains(&&**first) || first.ends_with(')'))
                || words.last().is_some_and(|last| last.ends_with(";;") || ["{", "(", "else"].contains(&&**last));
        let ends: Vec<_> = HERE_DOCUMENT.captures_iter(&text).map(|found| found[1].to_owned()).collect();
        for end in ends {
            for line in lines.by_ref() {
                text = format!("{text}\n{line}");
                if line.trim() == end {
                    break;
                }
            }
        }
        commands.push(Command { text, is_whole: !is_clause });
    }
    commands
}

#[cfg(all(test, unix))]
mod tests {
    fn passes(script: &str) -> bool {
        std::process::Command::new("sh").args(["-ec", &super::strict(script)]).output().unwrap().status.success()
    }

    #[test]
    fn no_later_command_hides_a_failure() {
        for script in [
            "false\necho done",
            "false; echo done",
            "false && true\necho done",
            "false &&\n  true # why\necho done",
            "! true\necho done",
            "false 2>&1 | tail -n 1\ntrue",
            "false | tee /dev/null\necho x | grep -q x",
            "if true; then\n  false && true\n  echo done\nfi",
            "cat <<END && false\ntext\nEND\necho done",
        ] {
            assert!(!passes(script), "{script}");
        }
        for script in [
            "false || true",
            "true && false || {\n  true\n}",
            "false && true || true",
            "true | tee /dev/null\nyes | grep -q y",
            "if true && false; then\n  false\nfi",
            "while false && true\ndo\n  false\ndone",
            "case a in\n  a) true | cat && true ;;\n  b)\n    true && false ;;\nesac",
            "test \"$(cat <<END\na && b\nEND\n)\" = 'a && b'",
            "test 'a && b\nc' = \\\n  \"$(printf 'a && b\\nc')\"",
            "cat > /dev/null <<'END'\nit's && false\nEND",
        ] {
            assert!(passes(script), "{script}");
        }
    }
}

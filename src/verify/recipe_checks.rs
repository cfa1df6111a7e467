//! Runs the user's test scripts, which are under `checks` in the image's recipe (its YAML
//! description). Each script is rewritten first, so that no failing command goes unnoticed.

use std::sync::LazyLock;

use regex::Regex;

use super::check::{self, Check};
use super::runner::ProbeRunner;
use crate::host::docker::Exec;
use crate::model::shell::shell;
use crate::model::{Result, pluralize};
use crate::plan::dockerfile::syntax::shell_quote;
use crate::recipe::CustomCheck;

/// Programs that read all their input and succeed whatever it says. At the end of a pipeline, they
/// hide the exit status of the command before them.
const LOG_FILTERS: [&str; 5] = ["tee", "tail", "cat", "sort", "wc"];

pub(super) async fn check(runner: &ProbeRunner<'_>, recipe_check: &CustomCheck) -> Result<Check> {
    let attached_gpu_count = runner.gpu_count();
    // `gpus` is the number of GPUs that the check needs.
    if attached_gpu_count < recipe_check.gpus {
        let available = if attached_gpu_count == 0 {
            "none is attached".into()
        } else {
            format!("only {attached_gpu_count} can be attached")
        };
        return Ok(Check::not_tested(
            &recipe_check.name,
            format!(
                "it needs {}, and {available}",
                pluralize(recipe_check.gpus, "GPU")
            ),
        ));
    }
    let execution = runner
        .run(
            Exec::new(["sh", "-ec", &strict_script(&recipe_check.run)])
                .timeout(recipe_check.timeout),
        )
        .await?;
    if !execution.succeeded() {
        return Ok(runner.failure(&recipe_check.name, &execution));
    }
    Ok(Check::passed(
        &recipe_check.name,
        check::last_line(&execution.output).unwrap_or_else(|| "exit status 0".into()),
    ))
}

/// Rewrites a check's script for `sh -e`, so that no later command hides an earlier failure.
pub fn strict_script(script: &str) -> String {
    let commands = split_commands(script);
    let posix_script = join_with_failure_checks(&commands, false);
    if !commands.iter().any(CheckCommand::pipes_into_log_filters) {
        return posix_script;
    }
    // On Debian and Ubuntu, `sh` is dash, which has no `pipefail`.
    let bash_script = shell_quote(&join_with_failure_checks(&commands, true)).to_string();
    shell!(
        "commands.sh",
        prefer_bash,
        bash_script = bash_script,
        sh_script = posix_script
    )
    .text()
}

/// Joins the commands, and adds lines that make the shell stop at each failure.
fn join_with_failure_checks(commands: &[CheckCommand], has_pipefail: bool) -> String {
    let mut lines = Vec::new();
    for command in commands {
        let needs_pipefail = has_pipefail && command.pipes_into_log_filters();
        if needs_pipefail {
            lines.push("set -o pipefail");
        }
        lines.push(&command.text);
        // `sh -e` ignores a failure of `a && b` or `! a`. `(exit $?)` turns that status into the
        // failure of a plain command, which stops the shell.
        if command.allows_inserted_lines
            && (command.text.contains("&&") || command.text.trim_start().starts_with("! "))
        {
            lines.push("(exit $?)");
        }
        if needs_pipefail {
            lines.push("set +o pipefail");
        }
    }
    lines.join("\n")
}

/// A line of a script, together with its continuation lines and here-documents.
struct CheckCommand {
    text: String,
    /// Whether other commands can be inserted before and after this one.
    allows_inserted_lines: bool,
}

impl CheckCommand {
    /// Returns whether the command is a pipeline whose later stages are all [`LOG_FILTERS`].
    ///
    /// Only such a pipeline gets `pipefail`. Before `grep -q` or `head`, a correct program may be
    /// killed by SIGPIPE.
    fn pipes_into_log_filters(&self) -> bool {
        let text = self.text.replace("||", "");
        let later_programs: Vec<_> = text
            .split('|')
            .skip(1)
            .map(|rest| rest.split_whitespace().next())
            .collect();
        let is_filter =
            |program: &Option<&str>| program.is_some_and(|name| LOG_FILTERS.contains(&name));
        self.allows_inserted_lines
            && !later_programs.is_empty()
            && later_programs.iter().all(is_filter)
    }
}

fn split_commands(script: &str) -> Vec<CheckCommand> {
    // Matches the start of a here-document, such as `<<EOF` or `<<-'EOF'`, and captures `EOF`.
    static HERE_DOCUMENT: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"<<-? *['"\\]?([A-Za-z0-9_]+)"#).expect("the regex is a valid literal")
    });
    let mut commands = Vec::new();
    let mut lines = script.lines();
    while let Some(first) = lines.next() {
        let mut text = first.to_owned();
        while is_incomplete(&text)
            && let Some(line) = lines.next()
        {
            text = format!("{text}\n{line}");
        }
        let allows_inserted_lines = !is_compound_fragment(&text);

        let delimiters: Vec<_> = HERE_DOCUMENT
            .captures_iter(&text)
            .map(|captures| captures[1].to_owned())
            .collect();
        for delimiter in delimiters {
            for line in lines.by_ref() {
                text = format!("{text}\n{line}");
                if line.trim() == delimiter {
                    break;
                }
            }
        }
        commands.push(CheckCommand {
            text,
            allows_inserted_lines,
        });
    }
    commands
}

/// Returns whether a command continues on the next line, after an open quote or an operator.
fn is_incomplete(text: &str) -> bool {
    // Splitting fails on an open quote or a trailing backslash.
    let Some(words) = shlex::split(text) else {
        return true;
    };
    words
        .last()
        .is_some_and(|last| matches!(last.as_str(), "&&" | "||" | "|"))
}

/// Returns whether a line is blank or is only a piece of a compound command.
///
/// No command may be inserted between the clauses of `case` or `for`, and `$?` may be non-zero at
/// the start of a block.
fn is_compound_fragment(text: &str) -> bool {
    let words = shlex::split(text).unwrap_or_default();
    let (Some(first), Some(last)) = (words.first(), words.last()) else {
        return true;
    };
    matches!(first.as_str(), "case" | "for" | "until")
        || first.ends_with(')')
        || last.ends_with(";;")
        || matches!(last.as_str(), "{" | "(" | "else")
}

#[cfg(all(test, unix))]
mod tests {
    fn passes(script: &str) -> bool {
        std::process::Command::new("sh")
            .args(["-ec", &super::strict_script(script)])
            .output()
            .unwrap()
            .status
            .success()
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

//! `cudabox check`.

use std::collections::BTreeMap;

use super::matrix::Family;
use super::{Outcome, RecipeArgs};
use crate::check::{self, Stack, Verdict};
use crate::host::Terminal;
use crate::model::{Cause, Finding, Result, listed};
use crate::recipe::Recipe;

pub async fn run(args: &RecipeArgs, terminal: &Terminal) -> Result<Outcome> {
    let family = Family::sift(args.load_to_check(terminal).await?, terminal);
    let results = family.possible().into_iter().map(|recipe| Ok(judge(recipe, &terminal.about(recipe.entry_name()))));
    family.sum_up(results.collect(), "possible", terminal)
}

fn judge(recipe: &Recipe, terminal: &Terminal) -> Outcome {
    let verdict = check::check(recipe);
    let possible = verdict.is_possible();
    let Verdict { stack, findings } = verdict;
    findings.into_iter().for_each(|finding| terminal.emit(finding));
    let (mut rows, unread) = (stack.summary(), recipe.unread_versions());
    rows.iter_mut().filter(|(name, _)| unread.contains(name)).for_each(|(_, value)| *value = "base".into());
    if !unread.is_empty() {
        let message = format!("the base decides {}, which is not judged yet", listed(&unread, "and"));
        terminal
            .emit(Finding::note(Cause::NotTested, message).fix("`cudabox lock` reads the base, and judges all of it"));
    }
    if possible && recipe.entry.is_none() {
        show_rows(&rows, terminal);
    }
    let versions: Vec<_> = rows.iter().map(|(name, value)| format!("{name} {value}")).collect();
    Outcome::answer(possible).with("stack", BTreeMap::from_iter(rows)).in_short(versions.join(", "))
}

pub(super) fn show(stack: &Stack, terminal: &Terminal) {
    show_rows(&stack.summary(), terminal);
}

fn show_rows(rows: &[(String, String)], terminal: &Terminal) {
    rows.iter().for_each(|(name, value)| terminal.result(format!("{name:14}{value}")));
}

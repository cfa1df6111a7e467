//! What `lock --update` moved, as Markdown for a pull request.

use std::collections::BTreeMap;

use super::Lock;
use super::changes::{Change, changes};
use crate::model::counted;

/// GitHub takes 65,536 characters in a description.
const MAX_BYTES: usize = 60_000;
/// A longer table is folded away.
const MAX_OPEN_ROWS: usize = 20;

/// One recipe's lock, before and after.
pub struct Update {
    /// Absent without a matrix.
    pub entry: Option<String>,
    pub old: Option<Lock>,
    pub new: Lock,
}

/// The stacks first, then each package once, however many entries have it.
pub fn summary(file: &str, updates: &[Update]) -> String {
    let mut moved: BTreeMap<Change, Vec<&str>> = BTreeMap::new();
    let mut stacks = String::new();
    for Update { entry, old, new } in updates {
        let lead = entry.as_ref().map_or("- ".into(), |entry| format!("- {}: ", code(entry)));
        let (before, after) = (old.as_ref().map(Lock::headline), new.headline());
        match before {
            None => stacks += &format!("{lead}newly locked: {after}\n"),
            Some(before) if before != after => stacks += &format!("{lead}{before} → **{after}**\n"),
            Some(_) => {}
        }
        for change in old.iter().flat_map(|old| changes(old, new)) {
            moved.entry(change).or_default().push(entry.as_deref().unwrap_or_default());
        }
    }
    let mut text = format!("### Update {}\n\n", code(file));
    if !stacks.is_empty() {
        text += &format!("{stacks}\n");
    }
    if moved.is_empty() {
        return text + if stacks.is_empty() { "Nothing has moved.\n" } else { "" };
    }

    let count = |from, to| moved.keys().filter(|it| (it.from.is_some(), it.to.is_some()) == (from, to)).count();
    let tally = format!("{} changed, {} added, {} removed", count(true, true), count(false, true), count(true, false));
    let is_matrix = updates.iter().any(|update| update.entry.is_some());
    let mut table = match is_matrix {
        true => "| package | kind | from | to | entries |\n| --- | --- | --- | --- | --- |\n".to_owned(),
        false => "| package | kind | from | to |\n| --- | --- | --- | --- |\n".to_owned(),
    };
    for (shown, (change, entries)) in moved.iter().enumerate() {
        if text.len() + table.len() > MAX_BYTES {
            table += &format!("\nThe lock's diff has {} more.\n", counted(moved.len() - shown, "change"));
            break;
        }
        let [from, to] = [&change.from, &change.to].map(|version| version.as_deref().map(code).unwrap_or_default());
        table += &format!("| {} | {} | {from} | {to} |", code(&change.name), change.kind);
        table += &match entries.len() {
            _ if !is_matrix => "\n".into(),
            count if count == updates.len() && count > 1 => " all |\n".into(),
            _ => format!(" {} |\n", entries.join(", ")),
        };
    }
    text + &match moved.len() > MAX_OPEN_ROWS {
        true => format!("<details><summary>Packages: {tally}</summary>\n\n{table}\n</details>\n"),
        false => format!("Packages: {tally}.\n\n{table}"),
    }
}

/// Outside backticks, the `~` of Debian's versions would strike text through.
fn code(text: &str) -> String {
    format!("`{}`", text.replace(['`', '|', '\n'], "_"))
}

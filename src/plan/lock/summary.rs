//! Summarises what `lock --update` changed, as Markdown for a pull request.
//!
//! A lock records the exact versions and hashes of everything that a recipe installs. A matrix is a
//! recipe file that expands into several recipes, called entries.

use std::collections::BTreeMap;

use super::Lock;
use super::changes::{LockChange, changes};
use crate::model::pluralize;

/// The size at which the table is cut short. GitHub allows 65,536 characters in a description,
/// which may also list what is held back.
const MAX_BYTES: usize = 55_000;
/// The number of rows above which the table is collapsed.
const MAX_UNCOLLAPSED_ROWS: usize = 20;

/// One recipe's lock before and after an update.
pub struct LockUpdate {
    /// The name of the matrix entry, if the recipe has a matrix.
    pub entry: Option<String>,
    pub old: Option<Lock>,
    pub new: Lock,
}

/// Returns the summary: each entry's main versions, then a table with one row for each change.
pub fn update_summary(file: &str, updates: &[LockUpdate]) -> String {
    let mut entries_by_change: BTreeMap<LockChange, Vec<&str>> = BTreeMap::new();
    let mut headline_changes = String::new();
    for LockUpdate { entry, old, new } in updates {
        let bullet = entry
            .as_ref()
            .map_or("- ".into(), |entry| format!("- {}: ", inline_code(entry)));
        let before = old.as_ref().map(Lock::headline);
        let after = new.headline();
        match before {
            None => headline_changes += &format!("{bullet}newly locked: {after}\n"),
            Some(before) if before != after => {
                headline_changes += &format!("{bullet}{before} → **{after}**\n")
            }
            Some(_) => {}
        }
        for change in old.iter().flat_map(|old| changes(old, new)) {
            entries_by_change
                .entry(change)
                .or_default()
                .push(entry.as_deref().unwrap_or_default());
        }
    }
    let mut text = format!("### Update {}\n\n", inline_code(file));
    if !headline_changes.is_empty() {
        text += &format!("{headline_changes}\n");
    }
    if entries_by_change.is_empty() {
        return text
            + if headline_changes.is_empty() {
                "Nothing changed.\n"
            } else {
                ""
            };
    }

    let count = |has_old, has_new| {
        entries_by_change
            .keys()
            .filter(|change| (change.from.is_some(), change.to.is_some()) == (has_old, has_new))
            .count()
    };
    let totals = format!(
        "{} changed, {} added, {} removed",
        count(true, true),
        count(false, true),
        count(true, false)
    );
    let is_matrix = updates.iter().any(|update| update.entry.is_some());
    let mut table = if is_matrix {
        "| package | kind | from | to | entries |\n| --- | --- | --- | --- | --- |\n".to_owned()
    } else {
        "| package | kind | from | to |\n| --- | --- | --- | --- |\n".to_owned()
    };
    for (shown, (change, entries)) in entries_by_change.iter().enumerate() {
        if text.len() + table.len() > MAX_BYTES {
            table += &format!(
                "\nThe lock's diff has {} more.\n",
                pluralize(entries_by_change.len() - shown, "change")
            );
            break;
        }
        let [from, to] = [&change.from, &change.to]
            .map(|version| version.as_deref().map(inline_code).unwrap_or_default());
        table += &format!(
            "| {} | {} | {from} | {to} |",
            inline_code(&change.name),
            change.kind
        );
        if !is_matrix {
            table += "\n";
        } else if entries.len() == updates.len() && entries.len() > 1 {
            table += " all |\n";
        } else {
            table += &format!(" {} |\n", entries.join(", "));
        }
    }

    if entries_by_change.len() > MAX_UNCOLLAPSED_ROWS {
        text + &format!("<details><summary>Packages: {totals}</summary>\n\n{table}\n</details>\n")
    } else {
        text + &format!("Packages: {totals}.\n\n{table}")
    }
}

/// Formats text as inline code, so that the `~` in Debian versions is not read as strikethrough.
pub fn inline_code(text: &str) -> String {
    format!("`{}`", text.replace(['`', '|', '\n'], "_"))
}

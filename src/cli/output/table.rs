//! Prints values in aligned columns.

use std::fmt::Display;

use anstyle::Style;

use crate::host::Terminal;
use crate::model::strip_control_codes;

/// Prints one name and its value on each line, as for the versions of a stack.
pub fn print_pairs(terminal: &Terminal, pairs: &[(impl Display, String)]) {
    for (name, value) in pairs {
        terminal.result(format!("{name:14}{value}"));
    }
}

/// Prints a table with a bold heading, in which each column is as wide as its widest cell.
pub fn print_table(terminal: &Terminal, heading: &[String], rows: &[Vec<String>]) {
    let width = |column: usize| {
        rows.iter()
            .map(|row| row[column].len())
            .fold(heading[column].len(), usize::max)
    };
    let widths: Vec<_> = (0..heading.len()).map(width).collect();
    let line = |row: &[String]| {
        let cells: Vec<_> = row
            .iter()
            .zip(&widths)
            .map(|(cell, width)| format!("{cell:width$}"))
            .collect();
        cells.join("  ")
    };
    terminal.styled_result(Style::new().bold(), line(heading).trim_end(), "");
    for row in rows {
        terminal.result(line(row));
    }
}

/// Prints rows that each hold a name and its values in two setups. A row with a long first value
/// takes two lines, so that one long `PATH` does not widen every row.
pub fn print_side_by_side(
    terminal: &Terminal,
    a: impl Display,
    b: impl Display,
    rows: &[[String; 3]],
) {
    const MAX_WIDTH: usize = 40;
    let heading = [String::new(), a.to_string(), b.to_string()];
    let width = |column: usize| {
        let lengths = rows
            .iter()
            .chain([&heading])
            .map(|row| row[column].chars().count());
        lengths
            .filter(|length| *length <= MAX_WIDTH)
            .max()
            .unwrap_or_default()
    };
    let name_width = width(0);
    let a_width = width(1);
    let line = |[name, a, b]: &[String; 3]| {
        if a.chars().count() > MAX_WIDTH {
            format!(
                "{name:name_width$}  {a}\n{:name_width$}  {:a_width$}  {b}",
                "", ""
            )
        } else {
            format!("{name:name_width$}  {a:a_width$}  {b}")
        }
    };
    terminal.styled_result(
        Style::new().bold(),
        &strip_control_codes(&line(&heading)),
        "",
    );
    for row in rows {
        terminal.result(line(row));
    }
}

/// Puts a value on one line with no control codes, for use in a table's cell.
pub fn one_line(text: &str) -> String {
    if text.is_empty() {
        "(empty)".into()
    } else {
        strip_control_codes(text).replace(['\n', '\t'], " ")
    }
}

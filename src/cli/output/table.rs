//! Prints values in aligned columns.
//!
//! A setup is a recipe (the YAML file that describes an image), a lock file, a report about a
//! machine, an image, or this machine.

use std::fmt::Display;

use anstyle::Style;

use crate::host::Terminal;
use crate::model::strip_control_codes;

/// Prints one name and its value on each line, such as `cuda` and `12.9.1`.
pub fn print_pairs(terminal: &Terminal, pairs: &[(impl Display, String)]) {
    for (name, value) in pairs {
        terminal.print_result(format!("{name:14}{value}"));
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
    let format_row = |row: &[String]| {
        let cells: Vec<_> = row
            .iter()
            .zip(&widths)
            .map(|(cell, width)| format!("{cell:width$}"))
            .collect();
        cells.join("  ")
    };
    print_heading(terminal, format_row(heading).trim_end());
    for row in rows {
        terminal.print_result(format_row(row));
    }
}

/// Prints rows of three cells: a name, its value in the `left` setup, and its value in the `right`
/// setup. A row with a long left value is split over two lines, so that one long `PATH` does not
/// widen every row.
pub fn print_side_by_side(
    terminal: &Terminal,
    left: impl Display,
    right: impl Display,
    rows: &[[String; 3]],
) {
    const MAX_ALIGNED_WIDTH: usize = 40;
    let heading = [String::new(), left.to_string(), right.to_string()];
    let width = |column: usize| {
        let lengths = rows
            .iter()
            .chain([&heading])
            .map(|row| row[column].chars().count());
        lengths
            .filter(|length| *length <= MAX_ALIGNED_WIDTH)
            .max()
            .unwrap_or_default()
    };
    let name_width = width(0);
    let left_width = width(1);
    let format_row = |[name, left, right]: &[String; 3]| {
        if left.chars().count() > MAX_ALIGNED_WIDTH {
            format!(
                "{name:name_width$}  {left}\n{:name_width$}  {:left_width$}  {right}",
                "", ""
            )
        } else {
            format!("{name:name_width$}  {left:left_width$}  {right}")
        }
    };
    print_heading(terminal, &strip_control_codes(&format_row(&heading)));
    for row in rows {
        terminal.print_result(format_row(row));
    }
}

/// Prints a table's heading line in bold.
fn print_heading(terminal: &Terminal, heading: &str) {
    let unstyled_suffix = "";
    terminal.print_styled_result(Style::new().bold(), heading, unstyled_suffix);
}

/// Puts a value on one line with no control codes, for use in a table's cell.
pub fn single_line_cell(text: &str) -> String {
    if text.is_empty() {
        "(empty)".into()
    } else {
        strip_control_codes(text).replace(['\n', '\t'], " ")
    }
}

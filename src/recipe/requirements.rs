//! Splits pip's requirements files into lines, and reads the options on those lines.

use std::sync::Arc;

use super::torch_index::INDEX_OPTIONS;
use crate::model::{SourceText, Span};

/// Returns each logical line with its span. Comments are dropped, and so are hashes, because the
/// lock records its own.
pub fn requirement_lines(source: &Arc<SourceText>) -> Vec<(String, Span)> {
    let mut lines = Vec::new();
    let mut offset = 0;
    let mut start = 0;
    let mut joined = String::new();

    // The final empty line flushes a last line that ends with a backslash.
    for raw in source.text.split_inclusive('\n').chain([""]) {
        offset += raw.len();
        let code = format!(" {raw}").replace('\t', " ");
        let code = code.split(" #").next().unwrap_or_default().trim();
        joined += code.trim_end_matches('\\');
        if code.ends_with('\\') {
            continue;
        }
        let text = joined.split("--hash").next().unwrap_or_default().trim();
        if !text.is_empty() && text != "--require-hashes" {
            let range = start..start + source.text[start..offset].trim_end().len();
            lines.push((
                text.to_owned(),
                Span {
                    source: source.clone(),
                    range,
                },
            ));
        }
        start = offset;
        joined.clear();
    }
    lines
}

/// Splits a line such as `torch --index-url URL`, which people copy from a pip command, into the
/// requirement and the option.
pub fn split_index_option(line: &str) -> Option<[&str; 2]> {
    let starts = INDEX_OPTIONS
        .iter()
        .flat_map(|option| [' ', '='].map(|after| line.find(&format!(" {option}{after}"))));
    let (requirement, option) = line.split_at(starts.flatten().min()?);
    Some([requirement.trim(), option.trim()])
}

/// Returns the option that a line starts with, if it is one of `names`, and its value. The forms
/// `-rFILE`, `-r FILE` and `--requirement=FILE` are all accepted.
pub fn leading_option<'a>(
    line: &'a str,
    names: &[&'static str],
) -> Option<(&'static str, &'a str)> {
    names.iter().find_map(|name| {
        let rest = line
            .strip_prefix(name)
            .filter(|rest| name.len() == 2 || rest.starts_with([' ', '=']))?;
        Some((
            *name,
            rest.trim_start_matches([' ', '='])
                .trim_matches(['"', '\'']),
        ))
    })
}

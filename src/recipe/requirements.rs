//! pip's requirements files, as lines.

use std::sync::Arc;

use super::torch_index::INDEX_OPTIONS;
use crate::model::{Source, Span};

/// Each logical line, without comments and hashes: the lock has its own.
pub fn requirement_lines(source: &Arc<Source>) -> Vec<(String, Span)> {
    let mut lines = Vec::new();
    let (mut offset, mut start, mut joined) = (0, 0, String::new());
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
            lines.push((text.to_owned(), Span { source: source.clone(), range }));
        }
        start = offset;
        joined.clear();
    }
    lines
}

/// Parts a line such as `torch --index-url URL`, which people copy from a command, into its requirement and its option.
pub fn split_index_option(line: &str) -> Option<[&str; 2]> {
    let starts =
        INDEX_OPTIONS.iter().flat_map(|option| [' ', '='].map(|after| line.find(&format!(" {option}{after}"))));
    let (requirement, option) = line.split_at(starts.flatten().min()?);
    Some([requirement.trim(), option.trim()])
}

/// The option that a line starts with and its value, however the two are joined.
pub fn option<'a>(line: &'a str, names: &[&'static str]) -> Option<(&'static str, &'a str)> {
    names.iter().find_map(|name| {
        let rest = line.strip_prefix(name).filter(|rest| name.len() == 2 || rest.starts_with([' ', '=']))?;
        Some((*name, rest.trim_start_matches([' ', '=']).trim_matches(['"', '\''])))
    })
}

//! Finds out which Python package needs which. uv leaves that out of `pylock.toml`, and writes it
//! only as comments in a requirements file.

use std::collections::{BTreeMap, BTreeSet};

use crate::plan::lock::DependencyNames;

/// Reads the lines that uv writes with `--annotation-style line`, such as
/// `idna==3.7  # via anyio, requests, -c (workspace)`.
pub fn parse_annotations(text: &str) -> DependencyNames {
    let lines = text
        .lines()
        .filter(|line| line.starts_with(char::is_alphanumeric));
    let lines = Vec::from_iter(lines.map(|line| {
        let name = line.split([' ', '=', '[']).next().unwrap_or_default();
        (name, line.rsplit_once("# via ").unwrap_or_default().1)
    }));
    let mut needed = BTreeMap::from_iter(lines.iter().map(|(name, _)| (*name, BTreeSet::new())));
    for (name, dependents) in lines {
        for dependent in dependents.split(',') {
            if let Some(names) = needed.get_mut(dependent.trim()) {
                names.insert(name);
            }
        }
    }
    let entries = needed.into_iter();
    entries
        .map(|(name, needed)| (name.to_owned(), Vec::from_iter(needed).join(" ")))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_packages_count_as_dependents() {
        let text = "# a header\n--index-url https://index.test\n\
            idna==3.7  # via torch, requests, -c (workspace)\n\
            requests[socks]==2.0  # via recipe (pyproject.toml), torch\n\
            torch @ https://index.test/torch.whl#sha256=0  # via --override (workspace)\n\
            alone==1\n";
        let expected = [
            ("alone", ""),
            ("idna", ""),
            ("requests", "idna"),
            ("torch", "idna requests"),
        ];
        assert_eq!(
            parse_annotations(text),
            expected
                .map(|(name, needed)| (name.into(), needed.into()))
                .into()
        );
    }
}

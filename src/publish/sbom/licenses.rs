//! Writes a package's licences in CycloneDX's form.
//!
//! A name becomes an SPDX id only where it can mean no other licence. `BSD License` stays a name.

use serde_json::{Value, json};

use crate::formats::installed::DeclaredLicense;

/// Each line has an SPDX id, followed by the names that Debian and PyPI use for the same licence.
const SPDX_NAMES: &str = include_str!("spdx_names.csv");

fn spdx_id(name: &str) -> Option<&'static str> {
    let line = SPDX_NAMES
        .lines()
        .find(|line| line.split(',').any(|it| it.eq_ignore_ascii_case(name)))?;
    line.split(',').next()
}

/// Returns whether the text combines SPDX ids, as in `(MIT OR Apache-2.0) AND LicenseRef-Own`.
fn is_expression(text: &str) -> bool {
    let is_license = |word: &str| word.starts_with("LicenseRef-") || spdx_id(word) == Some(word);
    let words: Vec<_> = text
        .split([' ', '(', ')'])
        .filter(|it| !it.is_empty())
        .collect();
    let is_in_place = |(position, word): (usize, &&str)| {
        if position % 2 == 1 {
            ["AND", "OR", "WITH"].contains(word)
        } else {
            is_license(word) || (position > 0 && words[position - 1] == "WITH")
        }
    };
    words.len() % 2 == 1
        && text.matches('(').count() == text.matches(')').count()
        && words.iter().enumerate().all(is_in_place)
}

/// Returns the value of a component's `licenses`, which is empty if the package declares none.
pub fn cyclonedx_licenses(declared: &DeclaredLicense) -> Vec<Value> {
    let named = |name: &String| json!({"license": {"name": name}});
    if let Some(path) = &declared.free_text {
        // A mention of `GPL-2` does not say whether later versions are allowed, so it gets no id.
        let pointer = format!("See {path}");
        return declared.names.iter().chain([&pointer]).map(named).collect();
    }
    // CycloneDX 1.5 allows an expression only as the sole item.
    if let [name] = &declared.names[..]
        && spdx_id(name).is_none()
        && is_expression(name)
    {
        return vec![json!({"expression": name})];
    }
    let mut licenses = Vec::new();
    for name in &declared.names {
        let license =
            spdx_id(name).map_or_else(|| named(name), |id| json!({"license": {"id": id}}));
        if !licenses.contains(&license) {
            licenses.push(license);
        }
    }
    licenses
}

#[cfg(test)]
mod tests {
    use super::*;

    fn licenses(names: &[&str]) -> Value {
        cyclonedx_licenses(&DeclaredLicense::named(names.iter().copied())).into()
    }

    #[test]
    fn only_an_unambiguous_name_becomes_an_id() {
        assert_eq!(
            licenses(&[
                "GPL-2+",
                "Expat",
                "MIT License",
                "BSD License",
                "MIT OR ISC"
            ]),
            json!([
                {"license": {"id": "GPL-2.0-or-later"}},
                {"license": {"id": "MIT"}},
                {"license": {"name": "BSD License"}},
                {"license": {"name": "MIT OR ISC"}},
            ])
        );
        for text in [
            "(MIT OR Apache-2.0) AND Zlib",
            "GPL-3.0-only WITH GCC-exception-3.1",
            "LicenseRef-NVIDIA-Proprietary",
        ] {
            assert_eq!(licenses(&[text]), json!([{"expression": text}]));
        }
        for text in ["MIT AND", "GPL-1+ or Artistic", "Expat OR ISC", "(MIT"] {
            assert_eq!(licenses(&[text]), json!([{"license": {"name": text}}]));
        }
    }
}

//! Reads the licences that a deb, a Python package or a conda package declares.

use serde::Deserialize;

use crate::model::{LogError, pattern};

/// A longer `License` field is the licence's text, and not its name.
const MAX_NAME_LENGTH: usize = 200;

/// What a package says about its licences.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DeclaredLicense {
    /// The licences, as the package spells them.
    pub names: Vec<String>,
    /// The file that has to be read, if the package states its terms only as free text. `names`
    /// then has those licences that the text mentions.
    pub free_text: Option<String>,
}

impl DeclaredLicense {
    pub fn named<'a>(names: impl IntoIterator<Item = &'a str>) -> Self {
        let mut distinct = Vec::new();
        for name in names.into_iter().map(str::trim) {
            if (1..=MAX_NAME_LENGTH).contains(&name.len())
                && name != "UNKNOWN"
                && !distinct.iter().any(|known| known == name)
            {
                distinct.push(name.to_owned());
            }
        }
        Self {
            names: distinct,
            free_text: None,
        }
    }

    /// Reads a deb's `copyright` file, which is in Debian's machine-readable format or free text.
    pub fn of_copyright(path: &str, text: &str) -> Self {
        if pattern!(r"(?i)\A\s*(#.*\n\s*)*Format(-Specification)?:").is_match(text) {
            let fields = text.lines().filter_map(|line| line.split_once(':'));
            let names = fields.filter(|(name, _)| name.eq_ignore_ascii_case("License"));
            let license = Self::named(names.map(|(_, value)| value));
            if !license.names.is_empty() {
                return license;
            }
        }
        let mentions = pattern!(r"/usr/share/common-licenses/([\w.+-]*\w)").groups(text);
        Self {
            free_text: Some(format!("/{path}")),
            ..Self::named(mentions.flatten())
        }
    }

    /// Reads a Python package's `METADATA` or `PKG-INFO`.
    pub fn of_python_metadata(path: &str, text: &str) -> Self {
        // The description follows the first empty line. An indented line continues a field.
        let lines: Vec<_> = text.lines().take_while(|line| !line.is_empty()).collect();
        let single_line_values = |field: &'static str| {
            let lines = &lines;
            lines.iter().enumerate().filter_map(move |(index, line)| {
                let next_line = lines.get(index + 1).unwrap_or(&"");
                (line.strip_prefix(field)).filter(|_| !next_line.starts_with([' ', '\t']))
            })
        };
        let expression = Self::named(single_line_values("License-Expression:"));
        if !expression.names.is_empty() {
            return expression;
        }
        let classifiers = single_line_values("Classifier: License ::")
            .filter_map(|classifier| classifier.rsplit("::").next())
            .filter(|name| name.trim() != "OSI Approved");
        let mut license = Self::named(single_line_values("License:").chain(classifiers));
        if license.names.is_empty() && lines.iter().any(|line| line.starts_with("License")) {
            let has_text = !lines.iter().any(|line| line.trim() == "License: UNKNOWN");
            let folder = path.strip_suffix("/METADATA").unwrap_or(path);
            license.free_text = has_text.then(|| format!("/{folder}"));
        }
        license
    }

    /// Reads a record in a conda environment's `conda-meta` folder.
    pub fn of_conda_record(text: &str) -> Self {
        #[derive(Deserialize)]
        struct LicenseField {
            license: Option<String>,
        }
        let record = serde_json::from_str::<LicenseField>(text).ok_or_log("read a conda record");
        Self::named(record.and_then(|record| record.license).as_deref())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_copyright_file_gives_its_fields_or_else_its_mentions() {
        let text = "Format: https://www.debian.org/doc/packaging-manuals/copyright-format/1.0/\n\n\
                    Files: *\nLicense: GPL-1+ or Artistic\n License: quoted\n\nFiles: a\n\
                    License: Expat\n\nLicense: Expat\n text\n";
        assert_eq!(
            DeclaredLicense::of_copyright("c", text),
            DeclaredLicense::named(["GPL-1+ or Artistic", "Expat"])
        );
        let text = "License: as below\nSee `/usr/share/common-licenses/LGPL-2.1'.\n\
                    and /usr/share/common-licenses/GPL-3.";
        let license = DeclaredLicense::of_copyright("c", text);
        assert_eq!(license.names, ["LGPL-2.1", "GPL-3"]);
        assert_eq!(license.free_text.as_deref(), Some("/c"));
    }

    #[test]
    fn python_metadata_gives_its_most_exact_statement() {
        let read = |text| DeclaredLicense::of_python_metadata("a.dist-info/METADATA", text);
        let classifier = "Classifier: License :: OSI Approved :: BSD License\r\n";
        let expression = format!("{classifier}License-Expression: MIT OR 0BSD\r\n");
        assert_eq!(read(&expression).names, ["MIT OR 0BSD"]);
        let whole_text =
            format!("License: Copyright 2005\n        \n        All rights\n{classifier}");
        assert_eq!(read(&whole_text).names, ["BSD License"]);
        assert_eq!(
            read("License-File: LICENSE\n").free_text.as_deref(),
            Some("/a.dist-info")
        );
        assert_eq!(
            read("License: UNKNOWN\n\nLicense: in the description\n"),
            DeclaredLicense::default()
        );
    }

    proptest! {
        #![proptest_config(crate::tests::seeded(128))]

        #[test]
        fn every_name_is_one_line_of_the_text(
            text in r"(Format: a\n|License:|Classifier: License ::|/usr/share/common-licenses/|[aé \n]){0,12}"
        ) {
            let readers = [DeclaredLicense::of_copyright, DeclaredLicense::of_python_metadata];
            for name in readers.iter().flat_map(|read| read("a", &text).names) {
                prop_assert!(!name.is_empty() && !name.contains('\n') && text.contains(&name));
            }
        }
    }
}

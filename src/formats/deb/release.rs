//! Parses an apt repository's `Release` file, which lists the hashes of its indexes (`Packages`
//! files).

use std::collections::HashMap;

use jiff::Timestamp;

use crate::model::Blob;

/// The fields of a `Release` file that cudabox uses.
pub struct ReleaseFile {
    pub codename: Option<String>,
    pub valid_until: Option<Timestamp>,
    /// Whether the repository also serves each index under its hash.
    pub serves_by_hash: bool,
    files: HashMap<String, Blob>,
}

impl ReleaseFile {
    pub fn parse(text: &str) -> Result<Self, String> {
        let stanza = deb822_fast::borrowed::iter_paragraphs_borrowed(text)
            .next()
            .ok_or("it is empty")?;
        let stanza = stanza.map_err(|error| error.to_string())?;
        let parse_file_line = |line: &&str| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [sha256, size, name] => Some((
                name.to_owned(),
                Blob {
                    size: size.parse().ok()?,
                    sha256: sha256.parse().ok()?,
                },
            )),
            _ => None,
        };
        let parse_date =
            |text| jiff::fmt::rfc2822::parse(text).map_err(|_| format!("`{text}` is not a date"));
        Ok(Self {
            codename: stanza.get_single("Codename").map(str::to_owned),
            valid_until: stanza
                .get_single("Valid-Until")
                .map(parse_date)
                .transpose()?
                .map(|date| date.timestamp()),
            serves_by_hash: stanza.get_single("Acquire-By-Hash") == Some("yes"),
            files: stanza
                .get("SHA256")
                .ok_or("it lists no SHA-256 hashes")?
                .iter()
                .filter_map(parse_file_line)
                .collect(),
        })
    }

    /// Returns the path, size and hash of the most compressed `Packages` file in `folder`, which
    /// must be empty or end with `/`.
    pub fn packages(&self, folder: &str) -> Option<(String, Blob)> {
        [".xz", ".gz", ""].iter().find_map(|extension| {
            let name = format!("{folder}Packages{extension}");
            self.files.get(&name).map(|blob| (name, *blob))
        })
    }
}

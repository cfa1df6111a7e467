//! A repository's `Release` text: the hashes of its indexes, and how long they hold.

use std::collections::HashMap;

use jiff::Timestamp;

use crate::model::Blob;

pub struct Release {
    pub codename: Option<String>,
    pub valid_until: Option<Timestamp>,
    pub by_hash: bool,
    files: HashMap<String, Blob>,
}

impl Release {
    pub fn parse(text: &str) -> Result<Self, String> {
        let stanza = deb822_fast::borrowed::iter_paragraphs_borrowed(text).next().ok_or("it is empty")?;
        let stanza = stanza.map_err(|error| error.to_string())?;
        let row = |line: &&str| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [sha256, size, name] => {
                Some((name.to_owned(), Blob { size: size.parse().ok()?, sha256: sha256.parse().ok()? }))
            }
            _ => None,
        };
        let date = |text| jiff::fmt::rfc2822::parse(text).map_err(|_| format!("`{text}` is not a date"));
        Ok(Self {
            codename: stanza.get_single("Codename").map(str::to_owned),
            valid_until: stanza.get_single("Valid-Until").map(date).transpose()?.map(|date| date.timestamp()),
            by_hash: stanza.get_single("Acquire-By-Hash") == Some("yes"),
            files: stanza.get("SHA256").ok_or("it lists no SHA-256 hashes")?.iter().filter_map(row).collect(),
        })
    }

    /// The smallest form of the index in `folder`, which is empty or ends with `/`.
    pub fn packages(&self, folder: &str) -> Option<(String, Blob)> {
        [".xz", ".gz", ""].iter().find_map(|ending| {
            let name = format!("{folder}Packages{ending}");
            self.files.get(&name).map(|blob| (name, *blob))
        })
    }
}

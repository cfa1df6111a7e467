//! Reads and writes lock files, for a single recipe or for a matrix.
//!
//! A lock records the exact versions and hashes of everything that a recipe installs. A matrix is a
//! recipe file that expands into several recipes, called entries. The lock file of a matrix has
//! format 2, and contains a complete lock of format 1 for each entry. An implicit sdist is a source
//! distribution that is built only because its index has no wheel.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::format::{self, HEADER};
use super::{Lock, lock_inputs};
use crate::files;
use crate::model::{Error, Result, SourceText};
use crate::recipe::Recipe;

/// The format version of a matrix's lock file.
const FORMAT: u32 = 2;
/// The format version of a matrix's lock file in which an entry has implicit sdists.
const FORMAT_WITH_SDISTS: u32 = 4;
/// The format version of a matrix's lock file in which an entry has conda packages.
const FORMAT_WITH_CONDA: u32 = 6;
/// The format version of a matrix's lock file in which an entry has patches.
pub const FORMAT_WITH_PATCHES: u32 = 8;
pub const FORMATS: [u32; 4] = [
    FORMAT,
    FORMAT_WITH_SDISTS,
    FORMAT_WITH_CONDA,
    FORMAT_WITH_PATCHES,
];
/// The size limit, which allows 1 MiB (about 3,000 packages) for each entry of the largest matrix.
const MAX_BYTES: u64 = 256 << 20;

#[derive(Serialize)]
struct MatrixFile<'a> {
    format: u32,
    entry: &'a BTreeMap<String, Lock>,
}

#[derive(Deserialize)]
struct MatrixSection {
    #[serde(default)]
    entry: BTreeMap<String, Lock>,
}

/// The locks in a lock file, by the name of their matrix entry. A recipe without a matrix has a
/// single lock, whose name is the empty string.
#[derive(Default)]
pub struct Lockfile(pub BTreeMap<String, Lock>);

/// Returns the name under which a [`Lockfile`] holds a recipe's lock.
pub fn lock_entry_name(recipe: &Recipe) -> &str {
    recipe.entry_name().unwrap_or_default()
}

impl Lockfile {
    pub fn read(path: &Path) -> Result<Self> {
        if !path.exists() {
            return Ok(Self::default());
        }
        let file = files::read_text(path, MAX_BYTES)?;
        // The TOML parser needs many times the memory of its input, so it parses one entry at a
        // time.
        let boundaries = section_boundaries(&file.text);

        let mut locks = BTreeMap::new();
        for range in boundaries.windows(2).map(|pair| pair[0]..pair[1]) {
            let section = Arc::new(SourceText {
                name: file.name.clone(),
                text: file.text[range.clone()].into(),
            });
            // Converts an error's position in this section to its position in the whole file.
            let relocate_error = |mut error: Error| {
                if let Some(span) = &mut error.finding.span {
                    span.range = span.range.start + range.start..span.range.end + range.start;
                    span.source = file.clone();
                }
                error
            };
            files::check_toml_size(&section.name, &section.text)?;
            // The first section has the format version. Any other format than a matrix's is read as
            // a single lock.
            if range.start == 0
                && !FORMATS.contains(&format::format_of(&section).map_err(relocate_error)?)
            {
                files::check_toml_size(&file.name, &file.text)?;
                return Ok(Self(BTreeMap::from([(
                    String::new(),
                    Lock::from_text(&file.name, &file.text)?,
                )])));
            }
            for (name, lock) in format::parse::<MatrixSection>(&section)
                .map_err(relocate_error)?
                .entry
            {
                if locks.insert(name.clone(), lock).is_some() {
                    let message =
                        format!("cannot read {}: it has the entry `{name}` twice", file.name);
                    return Err(Error::input(
                        message,
                        "restore it, or remove it and run `cudabox lock`",
                    ));
                }
            }
        }
        Ok(Self(locks))
    }

    /// Returns the recipe's lock, or else a lock with the same inputs under another name. The
    /// result may be stale.
    pub fn of(&self, recipe: &Recipe) -> Option<&Lock> {
        self.0.get(lock_entry_name(recipe)).or_else(|| {
            let inputs = lock_inputs(recipe);
            // `asked` has the recipe values that a lock was made for.
            self.0.values().find(|lock| lock.asked == inputs)
        })
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        let text = self.to_text();
        if text.len() as u64 > MAX_BYTES {
            let message = format!(
                "{} would be larger than 256 MiB, which cudabox does not read",
                path.display()
            );
            return Err(Error::input(
                message,
                "split the matrix over several recipes that extend one",
            ));
        }
        files::write_atomically(path, text.as_bytes())
    }

    fn to_text(&self) -> String {
        if let Some(lock) = self.0.get("")
            && self.0.len() == 1
        {
            return lock.to_text();
        }
        let file = MatrixFile {
            format: match self.0.values().map(|lock| lock.format).max() {
                Some(format::FORMAT_WITH_PATCHES) => FORMAT_WITH_PATCHES,
                Some(format::FORMAT_WITH_CONDA) => FORMAT_WITH_CONDA,
                Some(format::FORMAT_WITH_SDISTS) => FORMAT_WITH_SDISTS,
                _ => FORMAT,
            },
            entry: &self.0,
        };
        HEADER.to_owned()
            + &toml::to_string_pretty(&file).expect("text, numbers, lists and maps are always TOML")
    }
}

/// Returns the offsets of the start of the text, of each `[entry.NAME]` line, and of the end.
fn section_boundaries(text: &str) -> Vec<usize> {
    let mut starts = vec![0];
    let mut offset = 0;
    for line in text.split_inclusive('\n') {
        if offset > 0 && begins_entry(line) {
            starts.push(offset);
        }
        offset += line.len();
    }
    starts.push(offset);
    starts
}

/// Returns whether the line is `[entry.NAME]`, rather than the header of a table within an entry.
fn begins_entry(line: &str) -> bool {
    let Some(name) = line
        .trim()
        .strip_prefix("[entry.")
        .and_then(|rest| rest.strip_suffix(']'))
    else {
        return false;
    };
    let quoted = name
        .strip_prefix('"')
        .and_then(|rest| rest.strip_suffix('"'));
    quoted.map_or(!name.contains('.'), |name| !name.contains('"'))
}

#[cfg(test)]
mod tests {
    use super::*;

    const RECIPE: &str = "tests/fixtures/formats/lock-2/cudabox.yaml";

    #[tokio::test]
    async fn a_lock_of_format_2_fits_its_recipes_and_is_written_back_unchanged() {
        let recipe = Path::new(RECIPE);
        let locks = Lockfile::read(&Lock::path_for(recipe)).unwrap();
        for (recipe, headline) in Recipe::load_all(recipe, &[], &[])
            .unwrap()
            .iter()
            .zip(["CUDA 12.8.1", "CUDA 12.9.0"])
        {
            let lock = locks.of(recipe).unwrap();
            crate::resolve::check_up_to_date(lock, recipe)
                .await
                .unwrap();
            assert_eq!(lock.headline(), headline);
        }
        assert_eq!(
            locks.to_text(),
            std::fs::read_to_string(Lock::path_for(recipe)).unwrap()
        );
    }

    #[test]
    fn a_mistake_in_a_later_entry_is_shown_at_its_own_line() {
        let text = std::fs::read_to_string(Lock::path_for(Path::new(RECIPE))).unwrap();
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, format!("{text}oops\n")).unwrap();
        let error = Lockfile::read(file.path()).err().unwrap();
        assert_eq!(error.finding.span.unwrap().line(), text.lines().count() + 1);

        let entries = &text[text.find("[entry.").unwrap()..];
        std::fs::write(&file, format!("{text}{entries}")).unwrap();
        assert!(
            Lockfile::read(file.path())
                .err()
                .unwrap()
                .finding
                .message
                .contains("twice")
        );
    }
}

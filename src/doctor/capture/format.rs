//! Finds a capture in a text and splits it into its sections.
//!
//! A capture is the output of cudabox's script that describes a machine or an image.

use std::collections::BTreeMap;

use crate::model::version::CudaVersion;
use crate::model::{Error, Result};

const HEADER: &str = "# cudabox capture ";
const FORMAT: &str = "1";

/// A parsed capture: the lines of each `## name` section. Lines before the first section are stored
/// under the empty name.
pub struct Capture<'a> {
    sections: BTreeMap<&'a str, Vec<&'a str>>,
}

/// One line of the `toolkits` section.
pub struct CapturedToolkit<'a> {
    pub home: &'a str,
    pub version: CudaVersion,
    /// The components that the toolkit has, such as `nvcc`.
    pub components: Vec<&'a str>,
}

/// One line of the `libraries` section.
pub struct CapturedLibrary<'a> {
    pub folder: &'a str,
    pub name: &'a str,
    /// The library's path after symbolic links are resolved.
    pub real_path: &'a str,
    pub is_stub: bool,
}

impl<'a> Capture<'a> {
    /// Parses the first capture in `text`. It may be fenced, quoted or indented inside a message.
    pub fn find(text: &'a str) -> Result<Option<Self>> {
        // The capture script itself may have been pasted too. The script also contains the header,
        // but there the format number is not followed by white space.
        let start = text.match_indices(HEADER).find_map(|(at, _)| {
            let rest = &text[at + HEADER.len()..];
            let (format, rest) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit())?);
            (!format.is_empty() && rest.starts_with(char::is_whitespace)).then_some((format, rest))
        });
        let Some((format, rest)) = start else {
            return Ok(None);
        };
        if format != FORMAT {
            let message = format!(
                "this capture is of format {format:.9}, and this cudabox reads format {FORMAT}"
            );
            return Err(Error::input(message, "upgrade cudabox"));
        }

        let mut sections = BTreeMap::<_, Vec<_>>::new();
        let mut name = "";
        for line in rest.split(['\n', '\r']) {
            let line = line
                .trim_start_matches(|c: char| c == '>' || c.is_whitespace())
                .trim_end();
            match line.trim_end_matches('`').strip_prefix("## ") {
                Some(next) => {
                    name = next;
                    sections.entry(name).or_default();
                }
                None if line.is_empty() || line.starts_with("```") => {}
                None => sections.entry(name).or_default().push(line),
            }
            if name == "end" {
                break;
            }
        }
        Ok(Some(Self { sections }))
    }

    /// Returns whether the capture includes its last section. Chat programs truncate long messages.
    pub fn is_complete(&self) -> bool {
        self.has("os") && self.has("end")
    }

    /// Returns whether the capture describes an image and not a machine.
    pub fn is_of_image(&self) -> bool {
        // The empty section name selects the lines before the first section.
        self.field("", "subject:") == Some("image")
    }

    pub fn has(&self, section: &str) -> bool {
        self.sections.contains_key(section)
    }

    pub fn lines(&self, section: &str) -> impl Iterator<Item = &'a str> {
        self.sections.get(section).into_iter().flatten().copied()
    }

    /// Returns the rest of the first line in `section` that starts with `key`.
    pub fn field(&self, section: &str, key: &str) -> Option<&'a str> {
        self.lines(section)
            .find_map(|line| line.strip_prefix(key))
            .map(|value| value.trim().trim_matches('"'))
    }

    /// Returns the CUDA toolkits, starting with the one whose nvcc is on `PATH`.
    pub fn toolkits(&self) -> Vec<CapturedToolkit<'a>> {
        // A line looks like `/usr/local/cuda-12.9 version=12.9.1 holds=nvcc,cublas`.
        let toolkit = |line: &'a str| {
            let (home, rest) = line.rsplit_once(" version=")?;
            let (version, components) = rest.split_once(" holds=")?;
            Some(CapturedToolkit {
                home,
                version: CudaVersion::parse_prefix(version)?,
                components: components.split(',').collect(),
            })
        };
        self.lines("toolkits").filter_map(toolkit).collect()
    }

    /// Returns the CUDA libraries in the order in which the loader finds them.
    pub fn libraries(&self) -> Vec<CapturedLibrary<'a>> {
        // A line is `PATH -> REAL_PATH`, followed by ` (stub)` for a link-time stub.
        let library = |line: &'a str| {
            let (path, target) = line.split_once(" -> ")?;
            let (folder, name) = path.rsplit_once(['/', '\\'])?;
            Some(CapturedLibrary {
                folder,
                name,
                real_path: target.trim_end_matches(" (stub)"),
                is_stub: target.ends_with(" (stub)"),
            })
        };
        self.lines("libraries").filter_map(library).collect()
    }

    /// Returns each Python package's name and version, and its origin (such as `conda` or
    /// `editable`) if it did not come from an index.
    pub fn python_packages(&self) -> impl Iterator<Item = (String, &'a str, Option<&'a str>)> {
        self.lines("python-packages").filter_map(|line| {
            let (pin, origin) = line
                .split_once('#')
                .map_or((line, None), |(pin, origin)| (pin, Some(origin.trim())));
            let (name, version) = pin.trim().split_once("==")?;
            Some((
                name.to_lowercase().replace(['_', '.'], "-"),
                version,
                origin,
            ))
        })
    }
}

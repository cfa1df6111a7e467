//! Finds a capture in a text, and takes it apart into its sections.

use std::collections::BTreeMap;

use crate::model::version::CudaVersion;
use crate::model::{Error, Result};

const HEADER: &str = "# cudabox capture ";
const FORMAT: &str = "1";

pub struct Capture<'a> {
    sections: BTreeMap<&'a str, Vec<&'a str>>,
}

/// A line of `## toolkits`.
pub struct Toolkit<'a> {
    pub home: &'a str,
    pub version: CudaVersion,
    pub holds: Vec<&'a str>,
}

/// A line of `## libraries`.
pub struct Library<'a> {
    pub folder: &'a str,
    pub name: &'a str,
    /// Where its links end.
    pub real: &'a str,
    pub is_stub: bool,
}

impl<'a> Capture<'a> {
    /// The first capture in `text`, which may be fenced, quoted or indented in a message.
    pub fn find(text: &'a str) -> Result<Option<Self>> {
        // The script, if it is pasted too, has the header with more after it.
        let start = text.match_indices(HEADER).find_map(|(at, _)| {
            let rest = &text[at + HEADER.len()..];
            let (format, rest) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit())?);
            (!format.is_empty() && rest.starts_with(char::is_whitespace)).then_some((format, rest))
        });
        let Some((format, rest)) = start else { return Ok(None) };
        if format != FORMAT {
            let message = format!("this capture is of format {format:.9}, and this cudabox reads format {FORMAT}");
            return Err(Error::input(message, "upgrade cudabox"));
        }
        let (mut sections, mut name) = (BTreeMap::<_, Vec<_>>::new(), "");
        for line in rest.split(['\n', '\r']) {
            let line = line.trim_start_matches(|c: char| c == '>' || c.is_whitespace()).trim_end();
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

    /// Whether it reaches its last line. Chat programs cut long messages.
    pub fn is_whole(&self) -> bool {
        self.has("os") && self.has("end")
    }

    pub fn is_of_image(&self) -> bool {
        self.field("", "subject:") == Some("image")
    }

    pub fn has(&self, section: &str) -> bool {
        self.sections.contains_key(section)
    }

    pub fn lines(&self, section: &str) -> impl Iterator<Item = &'a str> {
        self.sections.get(section).into_iter().flatten().copied()
    }

    /// The rest of the line that starts with `key`.
    pub fn field(&self, section: &str, key: &str) -> Option<&'a str> {
        self.lines(section).find_map(|line| line.strip_prefix(key)).map(|value| value.trim().trim_matches('"'))
    }

    /// The one whose nvcc is on `PATH` comes first.
    pub fn toolkits(&self) -> Vec<Toolkit<'a>> {
        let toolkit = |line: &'a str| {
            let (home, rest) = line.rsplit_once(" version=")?;
            let (version, holds) = rest.split_once(" holds=")?;
            Some(Toolkit { home, version: CudaVersion::leading(version)?, holds: holds.split(',').collect() })
        };
        self.lines("toolkits").filter_map(toolkit).collect()
    }

    /// In the order in which the loader tries them.
    pub fn libraries(&self) -> Vec<Library<'a>> {
        let library = |line: &'a str| {
            let (path, real) = line.split_once(" -> ")?;
            let (folder, name) = path.rsplit_once(['/', '\\'])?;
            Some(Library { folder, name, real: real.trim_end_matches(" (stub)"), is_stub: real.ends_with(" (stub)") })
        };
        self.lines("libraries").filter_map(library).collect()
    }

    /// Each Python package's name and version, and how it came if not from an index.
    pub fn python_packages(&self) -> impl Iterator<Item = (String, &'a str, Option<&'a str>)> {
        self.lines("python-packages").filter_map(|line| {
            let (pin, mark) = line.split_once('#').map_or((line, None), |(pin, mark)| (pin, Some(mark.trim())));
            let (name, version) = pin.trim().split_once("==")?;
            Some((name.to_lowercase().replace(['_', '.'], "-"), version, mark))
        })
    }
}

//! One version of one package, from an index or from dpkg's status file.

use std::fmt;

use deb822_fast::borrowed::{BorrowedParagraph, iter_paragraphs_borrowed};
use serde::{Deserialize, Serialize};

use super::Relation;
use crate::model::facts::Arch;
use crate::model::{Blob, DebVersion};

const ESSENTIAL: &str = "essential";

/// Where a package comes from, by role and not by address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Origin {
    /// Already in the base image.
    #[serde(skip)]
    Base,
    /// Inside a `.deb` that the recipe names.
    Installer,
    Nvidia,
    Ubuntu,
    Debian,
    DebianSecurity,
    /// One of the recipe's `apt-sources`.
    Recipe,
}

impl Origin {
    pub fn is_nvidias(self) -> bool {
        matches!(self, Self::Nvidia | Self::Installer)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Package {
    pub name: String,
    pub version: DebVersion,
    pub origin: Origin,
    pub essential: bool,
    pub provides: Vec<Relation>,
    /// Its path in the repository, and its content.
    pub file: Option<(String, Blob)>,
    pub arch: Arch,
    // Few of an index's packages are ever looked at, so these are parsed on demand.
    depends: String,
    conflicts: String,
}

pub fn is_package_name(name: &str) -> bool {
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "+-.".contains(c);
    name.starts_with(|c: char| c.is_ascii_alphanumeric()) && name.chars().all(allowed)
}

impl Package {
    /// The packages for `arch` in an index, a status file or a control file.
    pub fn parse_all(text: &str, origin: Origin, arch: Arch) -> Result<Vec<Self>, String> {
        let arch_name = arch.to_string();
        let mut packages = Vec::new();
        for stanza in iter_paragraphs_borrowed(text) {
            let stanza = stanza.map_err(|error| error.to_string())?;
            let installed = stanza.get_single("Status").is_none_or(|status| status.ends_with(" installed"));
            if installed && stanza.get_single("Architecture").is_some_and(|own| own == "all" || own == arch_name) {
                // One odd stanza must not make a whole repository unusable.
                packages.extend(Self::from_stanza(&stanza, origin, arch));
            }
        }
        Ok(packages)
    }

    fn from_stanza(stanza: &BorrowedParagraph, origin: Origin, arch: Arch) -> Option<Self> {
        let joined = |fields: &[&str]| {
            fields
                .iter()
                .filter_map(|field| stanza.get(field))
                .map(|lines| lines.join(" "))
                .collect::<Vec<_>>()
                .join(",")
                .replace('\t', " ")
        };
        let file = || {
            let blob = Blob {
                size: stanza.get_single("Size")?.parse().ok()?,
                sha256: stanza.get_single("SHA256")?.parse().ok()?,
            };
            Some((stanza.get_single("Filename")?.trim_start_matches("./").to_owned(), blob))
        };
        Some(Self {
            name: stanza.get_single("Package").filter(|name| is_package_name(name))?.to_owned(),
            version: stanza.get_single("Version")?.parse().ok()?,
            origin,
            essential: stanza.get_single("Essential") == Some("yes"),
            provides: Relation::parse_field(&joined(&["Provides"]), arch).ok()?.concat(),
            file: if origin == Origin::Base { None } else { Some(file()?) },
            arch,
            depends: joined(&["Pre-Depends", "Depends"]),
            conflicts: joined(&["Conflicts", "Breaks"]),
        })
    }

    /// Its line in a catalog. The path comes last, since it alone may hold a tab.
    pub fn to_line(&self) -> String {
        let Self { name, version, depends, conflicts, .. } = self;
        let essential = if self.essential { ESSENTIAL } else { "" };
        let provides = self.provides.iter().map(Relation::to_string).collect::<Vec<_>>().join(",");
        let file = self.file.as_ref().map(|(path, blob)| format!("\t{}\t{}\t{path}", blob.size, blob.sha256));
        format!("{name}\t{essential}\t{version}\t{provides}\t{depends}\t{conflicts}{}", file.unwrap_or_default())
    }

    pub fn line_is_essential(line: &str) -> bool {
        line.split('\t').nth(1) == Some(ESSENTIAL)
    }

    pub fn from_line(line: &str, origin: Origin, arch: Arch) -> Option<Self> {
        let mut cells = line.splitn(9, '\t');
        let mut cell = || cells.next();
        Some(Self {
            name: cell()?.into(),
            essential: cell()? == ESSENTIAL,
            version: cell()?.parse().ok()?,
            provides: Relation::parse_field(cell()?, arch).ok()?.concat(),
            depends: cell()?.into(),
            conflicts: cell()?.into(),
            file: match [cell(), cell(), cell()] {
                [Some(size), Some(sha256), Some(path)] => {
                    Some((path.into(), Blob { size: size.parse().ok()?, sha256: sha256.parse().ok()? }))
                }
                _ => None,
            },
            origin,
            arch,
        })
    }

    /// Pre-Depends and Depends. apt tells them apart when it orders the installation.
    pub fn depends(&self) -> Result<Vec<Vec<Relation>>, String> {
        Relation::parse_field(&self.depends, self.arch)
    }

    /// Conflicts and Breaks.
    pub fn conflicts(&self) -> Result<Vec<Relation>, String> {
        Ok(Relation::parse_field(&self.conflicts, self.arch)?.concat())
    }

    pub fn satisfies(&self, relation: &Relation) -> bool {
        (self.name == relation.name && relation.admits(Some(&self.version)))
            || self
                .provides
                .iter()
                .any(|provided| provided.name == relation.name && relation.admits(provided.version()))
    }
}

impl fmt::Display for Package {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}", self.name, self.version)
    }
}

//! Parses package stanzas from an apt index or from dpkg's status file.
//!
//! A stanza is the block of `Field: value` lines that describes one package.

use std::fmt;

use deb822_fast::borrowed::{BorrowedParagraph, iter_paragraphs_borrowed};
use serde::{Deserialize, Serialize};
use tracing::debug;

use super::Relation;
use crate::model::facts::Arch;
use crate::model::{Blob, DebVersion};

const ESSENTIAL: &str = "essential";

/// The kind of source that a package comes from, whichever mirror serves it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Origin {
    /// The package is already installed in the base image.
    #[serde(skip)]
    Base,
    /// The package is in a `.deb` file that the recipe specifies.
    Installer,
    Nvidia,
    Ubuntu,
    Debian,
    DebianSecurity,
    /// The package is in one of the recipe's `apt-sources`.
    Recipe,
}

impl Origin {
    pub fn is_from_distro(self) -> bool {
        matches!(self, Self::Ubuntu | Self::Debian | Self::DebianSecurity)
    }

    pub fn is_from_nvidia(self) -> bool {
        matches!(self, Self::Nvidia | Self::Installer)
    }
}

/// One version of a Debian package.
#[derive(Clone, Debug, PartialEq)]
pub struct DebPackage {
    pub name: String,
    pub version: DebVersion,
    pub origin: Origin,
    pub essential: bool,
    pub provides: Vec<Relation>,
    /// The path of the package's file in its repository, and that file's size and hash.
    pub file: Option<(String, Blob)>,
    pub arch: Arch,
    // The solver looks at few of an index's packages, so these fields are parsed on demand.
    depends: String,
    conflicts: String,
}

/// Returns true if `name` is a valid name for a Debian package.
pub fn is_package_name(name: &str) -> bool {
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "+-.".contains(c);
    name.starts_with(|c: char| c.is_ascii_alphanumeric()) && name.chars().all(allowed)
}

impl DebPackage {
    /// Parses the packages for `arch` in an index, a status file or a control file.
    pub fn parse_all(text: &str, origin: Origin, arch: Arch) -> Result<Vec<Self>, String> {
        let arch_name = arch.to_string();
        let mut packages = Vec::new();
        for stanza in iter_paragraphs_borrowed(text) {
            let stanza = stanza.map_err(|error| error.to_string())?;
            // Only dpkg's status file has `Status`, and that file also lists removed packages.
            let is_present = stanza
                .get_single("Status")
                .is_none_or(|status| status.ends_with(" installed"));
            if is_present
                && stanza
                    .get_single("Architecture")
                    .is_some_and(|stanza_arch| stanza_arch == "all" || stanza_arch == arch_name)
            {
                // A malformed stanza is skipped, so that it does not make the whole repository
                // unusable.
                match Self::from_stanza(&stanza, origin, arch) {
                    Some(package) => packages.push(package),
                    None => debug!(
                        package = stanza.get_single("Package"),
                        "skipping a malformed stanza"
                    ),
                }
            }
        }
        Ok(packages)
    }

    fn from_stanza(stanza: &BorrowedParagraph, origin: Origin, arch: Arch) -> Option<Self> {
        let join_fields = |fields: &[&str]| {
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
            Some((
                stanza
                    .get_single("Filename")?
                    .trim_start_matches("./")
                    .to_owned(),
                blob,
            ))
        };
        Some(Self {
            name: stanza
                .get_single("Package")
                .filter(|name| is_package_name(name))?
                .to_owned(),
            version: stanza.get_single("Version")?.parse().ok()?,
            origin,
            essential: stanza.get_single("Essential") == Some("yes"),
            provides: Relation::parse_field(&join_fields(&["Provides"]), arch)
                .ok()?
                .concat(),
            file: if origin == Origin::Base {
                None
            } else {
                Some(file()?)
            },
            arch,
            depends: join_fields(&["Pre-Depends", "Depends"]),
            conflicts: join_fields(&["Conflicts", "Breaks"]),
        })
    }

    /// Describes a version that no index lists any more, by what is `listed` of another version.
    ///
    /// It keeps the names that the package provides, and the dependencies on packages that always
    /// have its own version. The lock already meets the other dependencies.
    pub fn stand_in(
        name: &str,
        version: &DebVersion,
        origin: Origin,
        arch: Arch,
        listed: Option<&Self>,
    ) -> Self {
        let mut provides = Vec::new();
        let mut siblings = Vec::new();
        if let Some(listed) = listed {
            let for_this_version = |relation: &Relation| {
                (*relation == Relation::exactly(&relation.name, &listed.version))
                    .then(|| Relation::exactly(&relation.name, version))
            };
            provides.extend(
                (listed.provides.iter()).map(|it| for_this_version(it).unwrap_or(it.clone())),
            );
            for group in listed.depends().unwrap_or_default() {
                if let [only] = &group[..] {
                    siblings.extend(for_this_version(only).map(|it| it.to_string()));
                }
            }
        }
        Self {
            name: name.into(),
            version: version.clone(),
            origin,
            essential: false,
            provides,
            file: None,
            arch,
            depends: siblings.join(","),
            conflicts: String::new(),
        }
    }

    /// Formats the package as a tab-separated line of a catalog, the cached form of an apt index.
    /// The path comes last, because it is the only field that may contain a tab.
    pub fn to_line(&self) -> String {
        let Self {
            name,
            version,
            depends,
            conflicts,
            ..
        } = self;
        let essential = if self.essential { ESSENTIAL } else { "" };
        let provides = self
            .provides
            .iter()
            .map(Relation::to_string)
            .collect::<Vec<_>>()
            .join(",");
        let file = self
            .file
            .as_ref()
            .map(|(path, blob)| format!("\t{}\t{}\t{path}", blob.size, blob.sha256));
        format!(
            "{name}\t{essential}\t{version}\t{provides}\t{depends}\t{conflicts}{}",
            file.unwrap_or_default()
        )
    }

    /// Returns true if a line from [`Self::to_line`] is for a package marked `Essential: yes`.
    pub fn line_is_essential(line: &str) -> bool {
        line.split('\t').nth(1) == Some(ESSENTIAL)
    }

    /// Parses a line that [`Self::to_line`] wrote.
    pub fn from_line(line: &str, origin: Origin, arch: Arch) -> Option<Self> {
        // A line has six fields, and three more if the package has a file.
        let mut fields = line.splitn(9, '\t');
        let mut next_field = || fields.next();
        Some(Self {
            name: next_field()?.into(),
            essential: next_field()? == ESSENTIAL,
            version: next_field()?.parse().ok()?,
            provides: Relation::parse_field(next_field()?, arch).ok()?.concat(),
            depends: next_field()?.into(),
            conflicts: next_field()?.into(),
            file: match [next_field(), next_field(), next_field()] {
                [Some(size), Some(sha256), Some(path)] => Some((
                    path.into(),
                    Blob {
                        size: size.parse().ok()?,
                        sha256: sha256.parse().ok()?,
                    },
                )),
                _ => None,
            },
            origin,
            arch,
        })
    }

    /// Returns the `Pre-Depends` and `Depends` fields as groups of alternatives. The difference
    /// between them matters only to apt, when it orders the installation.
    pub fn depends(&self) -> Result<Vec<Vec<Relation>>, String> {
        Relation::parse_field(&self.depends, self.arch)
    }

    /// Returns the `Conflicts` and `Breaks` fields.
    pub fn conflicts(&self) -> Result<Vec<Relation>, String> {
        Ok(Relation::parse_field(&self.conflicts, self.arch)?.concat())
    }

    /// Returns true if this package, or a name that it provides, meets `relation`.
    pub fn satisfies(&self, relation: &Relation) -> bool {
        (self.name == relation.name && relation.admits(Some(&self.version)))
            || self.provides.iter().any(|provided| {
                provided.name == relation.name && relation.admits(provided.version())
            })
    }
}

impl fmt::Display for DebPackage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}", self.name, self.version)
    }
}

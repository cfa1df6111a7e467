//! A package as a project's own lock has it, whichever tool wrote that.

use std::collections::BTreeSet;

use pep440_rs::Version;
use pep508_rs::{ExtraName, MarkerTree, PackageName};

use crate::model::facts::{Framework, TORCH_FAMILY};

#[derive(Clone, Debug, PartialEq)]
pub enum Origin {
    DefaultIndex,
    /// The index with this address.
    Index(String),
    /// A file or a commit, as pip names it.
    Url(String),
    LocalFile,
    /// Source code beside the project's own. Only its dependencies are installed.
    Folder,
}

impl Origin {
    pub fn git(address: &str, commit: &str, subdirectory: Option<&str>) -> Self {
        let below = subdirectory.map(|folder| format!("#subdirectory={folder}")).unwrap_or_default();
        Self::Url(format!("git+{address}@{commit}{below}"))
    }
}

pub struct Pin {
    pub name: PackageName,
    pub version: Version,
    pub extras: BTreeSet<ExtraName>,
    /// The Pythons under which it is installed.
    pub marker: MarkerTree,
    pub origin: Origin,
    pub lacks_wheels: bool,
    /// Whether the project itself, or a folder that it depends on, names it.
    pub is_direct: bool,
}

impl Pin {
    /// Absent where an address already settles the version.
    pub fn constraint(&self) -> Option<String> {
        let is_from_index = matches!(self.origin, Origin::DefaultIndex | Origin::Index(_));
        is_from_index.then(|| format!("{}=={}{}", self.name, self.public_version(), self.condition()))
    }

    pub fn requirement(&self) -> String {
        let extras = Vec::from_iter(self.extras.iter().map(ExtraName::as_ref)).join(",");
        let name = if extras.is_empty() { self.name.to_string() } else { format!("{}[{extras}]", self.name) };
        let condition = self.condition();
        if let Origin::Url(url) = &self.origin {
            return format!("{name} @ {url}{condition}");
        }
        if self.name.as_ref() != "torch" {
            return format!("{name}=={}{condition}", self.public_version());
        }
        // torch from the default index is one build among several, which must not be swapped for another.
        let build = Framework::Torch.builds().iter().find(|it| it.on_default_index && it.version == self.version);
        let label = build.map(|build| format!("+{}", build.variant)).unwrap_or_default();
        format!("{name}=={}{label}{condition}", self.version)
    }

    /// The build of torch's family is the framework's to choose.
    fn public_version(&self) -> Version {
        let version = self.version.clone();
        if TORCH_FAMILY.contains(&self.name.as_ref()) { version.without_local() } else { version }
    }

    fn condition(&self) -> String {
        self.marker.try_to_string().map(|marker| format!(" ; {marker}")).unwrap_or_default()
    }
}

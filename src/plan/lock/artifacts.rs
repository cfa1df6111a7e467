//! Presents the different kinds of locked files as one list.
//!
//! A lock records the exact versions and hashes of everything that a recipe installs. An extension
//! is a Python package that is built from source, such as a PyTorch CUDA extension. A stage is a
//! helper image that the main image copies files from. A blob is the size and SHA-256 hash of a
//! file, not its content.

use super::{
    CONDA_LAYER, CondaPackage, Deb, Lock, LockedDownload, LockedExtension, LockedFile, Wheel,
};
use crate::formats::deb::Origin;
use crate::model::Blob;

/// A view of one file that a lock pins by its hash.
pub struct Artifact<'a> {
    pub kind: ArtifactKind,
    /// The name of a package or file, or the URL of a download.
    pub name: &'a str,
    /// The package's version, or the commit of an extension that comes from git.
    pub version: Option<String>,
    /// The layer that installs it. Extensions, build tools and downloads belong to no layer.
    pub layer: Option<&'a str>,
    /// The name of a conda package's file, or of a Python package's wheel or source archive.
    pub file_name: Option<&'a str>,
    pub blob: Blob,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ArtifactKind {
    Deb(Origin),
    Conda,
    Wheel,
    /// An installer or archive that a layer needs.
    File,
    Extension,
    /// A wheel that is needed only to compile an extension.
    BuildTool,
    /// A URL that a step copies into the image.
    Download,
}

impl Lock {
    /// Returns the debs, patches, conda packages, wheels, files, extensions, build tools and
    /// downloads, in that order. Those of stages are not included; use [`Self::with_stages`] for
    /// them.
    pub fn artifacts(&self) -> impl Iterator<Item = Artifact<'_>> {
        let tools = self
            .extensions
            .iter()
            .flat_map(|extension| &extension.tools)
            .chain(self.folders.iter().flat_map(|folder| &folder.tools));
        let conda = self.conda.iter().flat_map(|conda| &conda.packages);
        self.debs
            .iter()
            .chain(&self.patches)
            .map(Artifact::deb)
            .chain(conda.map(Artifact::conda))
            .chain(self.wheels.iter().map(Artifact::wheel))
            .chain(self.files.iter().map(Artifact::file))
            .chain(self.extensions.iter().map(Artifact::extension))
            .chain(tools.map(Artifact::build_tool))
            .chain(self.downloads.iter().map(Artifact::download))
    }
}

impl<'a> Artifact<'a> {
    fn new(kind: ArtifactKind, name: &'a str, blob: Blob) -> Self {
        Self {
            kind,
            name,
            version: None,
            layer: None,
            file_name: None,
            blob,
        }
    }

    fn deb(deb: &'a Deb) -> Self {
        Self {
            version: Some(deb.version.to_string()),
            layer: Some(&deb.layer),
            ..Self::new(ArtifactKind::Deb(deb.source), deb.name.as_str(), deb.blob)
        }
    }

    fn conda(package: &'a CondaPackage) -> Self {
        Self {
            version: Some(format!("{}={}", package.version, package.build)),
            layer: Some(CONDA_LAYER),
            file_name: Some(package.file.as_str()),
            ..Self::new(ArtifactKind::Conda, package.name.as_str(), package.blob)
        }
    }

    fn wheel(wheel: &'a Wheel) -> Self {
        Self {
            version: Some(wheel.version.to_string()),
            layer: Some(&wheel.layer),
            file_name: Some(wheel.file.as_str()),
            ..Self::new(ArtifactKind::Wheel, wheel.name.as_ref(), wheel.blob)
        }
    }

    fn file(file: &'a LockedFile) -> Self {
        Self {
            layer: Some(&file.layer),
            ..Self::new(ArtifactKind::File, file.name.as_str(), file.blob)
        }
    }

    fn extension(extension: &'a LockedExtension) -> Self {
        let commit = extension.commit.as_ref().map(ToString::to_string);
        Self {
            version: commit.or_else(|| extension.version.as_ref().map(ToString::to_string)),
            file_name: Some(extension.file.as_str()),
            ..Self::new(
                ArtifactKind::Extension,
                extension.name.as_ref(),
                extension.blob,
            )
        }
    }

    fn build_tool(tool: &'a Wheel) -> Self {
        Self {
            kind: ArtifactKind::BuildTool,
            layer: None,
            ..Self::wheel(tool)
        }
    }

    fn download(download: &'a LockedDownload) -> Self {
        Self::new(ArtifactKind::Download, &download.url, download.blob)
    }
}

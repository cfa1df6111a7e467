//! Reads which OS release, debs and apt sources the base image has.

use std::io::{self, Read};
use std::path::Path;

use super::lock_image;
use crate::formats::deb::{DebPackage, Origin};
use crate::host::Context;
use crate::host::docker::ImageId;
use crate::model::facts::Distro;
use crate::model::{Cause, Error, Result};
use crate::plan::lock::LockedBase;
use crate::recipe::Recipe;
use crate::resolve::apt::DEBIAN_SOURCE_FILES;

/// The paths of the [`SystemFiles`], in the order of [`SystemFiles::fields_mut`].
const SYSTEM_FILE_PATHS: [&str; 4] = [
    "/var/lib/dpkg/status",
    "/usr/lib/os-release",
    DEBIAN_SOURCE_FILES[0],
    DEBIAN_SOURCE_FILES[1],
];
const MAX_FILE_BYTES: u64 = 64 << 20;

/// The text of the files that describe an image's OS. A file that the image lacks is `None`.
#[derive(Default)]
pub struct SystemFiles {
    pub dpkg_status: Option<String>,
    pub os_release: Option<String>,
    apt_sources: [Option<String>; 2],
}

impl SystemFiles {
    /// Reads the files from an image that Docker has.
    pub async fn read(context: &Context, image: &ImageId) -> Result<Self> {
        let texts = context
            .engine()
            .await?
            .read_files(image, &SYSTEM_FILE_PATHS)
            .await?;
        let mut files = Self::default();
        for (field, text) in files.fields_mut().into_iter().zip(texts) {
            *field = text;
        }
        Ok(files)
    }

    /// Reads an uncompressed image layer, and takes from it each file that is still `None`.
    pub fn fill_from_layer(mut self, layer: impl Read) -> io::Result<Self> {
        for entry in tar::Archive::new(layer).entries()? {
            let entry = entry?;
            let path = Path::new("/").join(entry.path()?);
            let mut fields = SYSTEM_FILE_PATHS.into_iter().zip(self.fields_mut());
            if let Some((_, field)) = fields.find(|(field_path, _)| path == Path::new(field_path))
                && field.is_none()
            {
                *field = Some(io::read_to_string(entry.take(MAX_FILE_BYTES))?);
            }
        }
        Ok(self)
    }

    fn fields_mut(&mut self) -> [&mut Option<String>; 4] {
        let [deb822_sources, sources_list] = &mut self.apt_sources;
        [
            &mut self.dpkg_status,
            &mut self.os_release,
            deb822_sources,
            sources_list,
        ]
    }
}

/// A locked base image and its debs. Every field is empty for `base: bootstrap`, which builds the
/// OS from debs instead of starting from an image.
#[derive(Default)]
pub struct BasePackages {
    pub locked: Option<LockedBase>,
    pub installed: Vec<DebPackage>,
    /// The text of the image's apt source files.
    pub apt_sources: Vec<String>,
}

/// Locks the recipe's base image, checks that it has the recipe's OS, and lists its debs.
pub async fn read_base_packages(
    context: &Context,
    recipe: &Recipe,
    previous: Option<&LockedBase>,
    update: bool,
) -> Result<BasePackages> {
    let Some(reference) = recipe.base_image() else {
        return Ok(BasePackages::default());
    };
    let (locked, files) = lock_image(context, recipe.arch, &reference, previous, update).await?;
    let mismatch_error = |what: String, fix: &str| {
        Error::refused(
            Cause::BaseMismatch,
            format!("the base {reference} {what}"),
            fix,
        )
        .with_span(recipe.span_of("base"))
    };

    let Some(status) = &files.dpkg_status else {
        return Err(mismatch_error(
            "has no dpkg database".into(),
            "use an image made from Ubuntu or Debian",
        ));
    };
    match files.os_release.as_deref().and_then(Distro::of_os_release) {
        Some(os) if os == recipe.os => {}
        Some(os) => {
            return Err(mismatch_error(
                format!("is {os}, not {}", recipe.os),
                &format!("set `os: {}`", os.id()),
            ));
        }
        None => {
            let fix = format!("use an image made from {}", recipe.os.official_image());
            return Err(mismatch_error(format!("is not {}", recipe.os), &fix));
        }
    }

    let installed = DebPackage::parse_all(status, Origin::Base, recipe.arch).map_err(|why| {
        mismatch_error(
            format!("has a damaged dpkg database: {why}"),
            "use another base image",
        )
    })?;
    let apt_sources = files.apt_sources.into_iter().flatten().collect();
    Ok(BasePackages {
        locked: Some(locked),
        installed,
        apt_sources,
    })
}

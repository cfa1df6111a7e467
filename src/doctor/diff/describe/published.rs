//! Describes an image in a registry from its recipe, its lock, its configuration and its software
//! bill of materials (SBOM). No program has run in it, so it is compared like a locked recipe, with
//! what the configuration and the SBOM add.

use super::{DescriptionSource, ImageConfig, SetupDescription};
use crate::doctor::diff::{DiffProperty, DiffValue};
use crate::formats::installed::InstalledPackages;
use crate::plan::lock::Lock;
use crate::recipe::Recipe;

impl SetupDescription {
    /// `sbom` is `None` if the image has none.
    pub fn from_published(
        recipe: &Recipe,
        lock: &Lock,
        config: &ImageConfig,
        sbom: Option<&InstalledPackages>,
    ) -> Self {
        let mut description = Self::from_lock(lock, Some(recipe));
        description.source = DescriptionSource::Published {
            has_sbom: sbom.is_some(),
        };
        description.layers = Some(config.layers_hash());
        // An image records only the names of its stages.
        description.values.remove(&DiffProperty::Key("stages"));

        let mut actual = Self::new(DescriptionSource::Image);
        actual.set_image_settings(config, sbom.unwrap_or(&InstalledPackages::default()));
        for package in sbom.iter().flat_map(|sbom| &sbom.wheels) {
            let name = DiffProperty::Pip(package.name.clone());
            let version = (package.version.parse())
                .map_or_else(|_| DiffValue::text(&package.version), DiffValue::Release);
            // Packages bundle copies of others, so the locked version is preferred among several.
            let locked = description.values.get(&name);
            if locked.is_none() || actual.values.get(&name) != locked {
                actual.set(name, version);
            }
        }
        if sbom.is_some() {
            // A step may have removed a locked package.
            (description.values)
                .retain(|name, _| !is_package(name) || actual.values.contains_key(name));
        }
        for (name, value) in actual.values {
            if description.values.insert(name.clone(), value).is_none() {
                description.absent_from_lock.insert(name);
            }
        }
        description
    }

    /// Answers [`Self::would_list`] where a published image differs from a locked recipe. Returns
    /// `None` in all other cases.
    pub(super) fn would_list_for_published(
        &self,
        property: &DiffProperty,
        other: &Self,
    ) -> Option<bool> {
        use DescriptionSource::{Capture, Image, Published};
        let is_setting = match property {
            DiffProperty::Variable(_) | DiffProperty::Step(_) => true,
            DiffProperty::Key(key) => key.starts_with("image"),
            _ => false,
        };
        let is_python_package = matches!(property, DiffProperty::Pip(_));
        match (self.source, other.source) {
            (Published { .. }, _) if *property == DiffProperty::Key("stages") => Some(false),
            (Published { .. }, Published { .. } | Image) | (Image, Published { .. })
                if is_setting =>
            {
                Some(true)
            }
            (Published { has_sbom: true }, Published { .. } | Image | Capture)
                if is_package(property) =>
            {
                Some(true)
            }
            // A capture lists the packages of only one Python.
            (Image, Published { .. }) if is_package(property) && !is_python_package => Some(true),
            (_, Published { .. }) if other.absent_from_lock.contains(property) => Some(false),
            _ => None,
        }
    }
}

fn is_package(property: &DiffProperty) -> bool {
    matches!(
        property,
        DiffProperty::Pip(_) | DiffProperty::Conda(_) | DiffProperty::Deb(_)
    )
}

//! Converts a report, an image, a lock or a recipe into a common map of properties and values.
//!
//! A side is one of the two setups that `cudabox diff` compares. A capture is the output of
//! cudabox's script that describes a machine or an image. A recipe is the YAML file from which
//! cudabox builds an image. A lock is the file that pins the exact versions for a recipe.

mod observed;
mod published;
mod recipe;

use std::collections::{BTreeMap, BTreeSet};

pub use observed::ImageConfig;

use super::{DiffProperty, DiffValue};
use crate::model::{CacheKey, credentials};

/// Where a description comes from. This decides whether a missing property is absent or merely not
/// stated.
#[derive(Clone, Copy, Debug, PartialEq)]
enum DescriptionSource {
    PastedText,
    Capture,
    /// A capture of an image, together with all of the image's debs and variables.
    Image,
    Recipe,
    Lock,
    /// A recipe together with its up-to-date lock.
    LockedRecipe,
    /// An image in a registry, which is known from its recipe, lock and configuration, and perhaps
    /// from a list of its packages.
    Published {
        has_sbom: bool,
    },
}

/// One side of a comparison.
#[derive(Debug)]
pub struct SetupDescription {
    pub(super) values: BTreeMap<DiffProperty, DiffValue>,
    source: DescriptionSource,
    /// The properties that are known from the image itself and do not appear in its capture.
    absent_from_capture: BTreeSet<DiffProperty>,
    /// The properties of a published image that its recipe and its lock do not have.
    absent_from_lock: BTreeSet<DiffProperty>,
    /// A hash of the image's layers, if this describes an image.
    pub(super) layers: Option<String>,
}

/// Returns the value of a variable. A credential is replaced by its hash, so that it is never
/// printed.
fn variable_value(name: &str, value: &str) -> DiffValue {
    DiffValue::Text(if credentials::is_secret_variable(name, value) {
        credentials::redacted(value)
    } else {
        value.into()
    })
}

impl SetupDescription {
    fn new(source: DescriptionSource) -> Self {
        Self {
            values: BTreeMap::new(),
            source,
            absent_from_capture: BTreeSet::new(),
            absent_from_lock: BTreeSet::new(),
            layers: None,
        }
    }

    fn set(&mut self, property: DiffProperty, value: impl Into<Option<DiffValue>>) {
        if let Some(value) = value.into() {
            self.values.insert(property, value);
        }
    }

    /// Records the hash of the files that the recipe copies into the image.
    pub fn set_copied_files(&mut self, hash: CacheKey) {
        self.set(
            DiffProperty::Key("copied-files"),
            DiffValue::Text(hash.short()),
        );
    }

    pub fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    pub(super) fn has_recipe(&self) -> bool {
        matches!(
            self.source,
            DescriptionSource::Recipe | DescriptionSource::LockedRecipe
        )
    }

    /// Returns whether this side's source would list `property` if the setup had that property. If
    /// so, a property that only `other` has is a real difference, and not just unstated.
    pub(super) fn would_list(&self, property: &DiffProperty, other: &Self) -> bool {
        use DescriptionSource::{Capture, Image, Lock, LockedRecipe, Published, Recipe};
        if let Some(answer) = (self.would_list_for_published(property, other))
            .or_else(|| self.would_list_for_image(property, other))
        {
            return answer;
        }
        let [own_source, other_source] = [self.source, other.source].map(|source| match source {
            Image => Capture,
            Published { .. } => LockedRecipe,
            source => source,
        });
        let both_are_among = |sources: &[DescriptionSource]| {
            sources.contains(&own_source) && sources.contains(&other_source)
        };
        match property {
            DiffProperty::Driver
            | DiffProperty::Gpu
            | DiffProperty::Kernel
            | DiffProperty::Glibc
            | DiffProperty::Os
            | DiffProperty::Arch
            | DiffProperty::TorchCuda => false,
            // Every virtual environment starts with these, and no lock lists them.
            DiffProperty::Pip(name) if ["pip", "setuptools"].contains(&name.as_str()) => {
                own_source == other_source && both_are_among(&[Capture, Recipe])
            }
            DiffProperty::Pip(_) => {
                both_are_among(&[Capture, Lock, LockedRecipe]) || both_are_among(&[Recipe])
            }
            DiffProperty::Conda(_)
            | DiffProperty::Deb(_)
            | DiffProperty::Gcc
            | DiffProperty::Python => {
                both_are_among(&[Capture])
                    || both_are_among(&[Lock, LockedRecipe])
                    || both_are_among(&[Recipe])
            }
            DiffProperty::Variable(_)
            | DiffProperty::Step(_)
            | DiffProperty::Key("cuda.static" | "image" | "stages" | "secrets") => {
                both_are_among(&[Capture]) || both_are_among(&[Recipe, LockedRecipe])
            }
            DiffProperty::Key(
                "base-layers" | "copied-files" | "tensorrt.locked" | "extensions.locked"
                | "downloads.locked",
            ) => false,
            _ => both_are_among(&[Capture]) || both_are_among(&[Recipe, Lock, LockedRecipe]),
        }
    }

    /// Answers [`Self::would_list`] for the cases that are special because an image lists more than
    /// a capture does. Returns `None` in all other cases.
    fn would_list_for_image(&self, property: &DiffProperty, other: &Self) -> Option<bool> {
        match (self.source, other.source, property) {
            (
                DescriptionSource::Image,
                DescriptionSource::Image,
                DiffProperty::Conda(_)
                | DiffProperty::Deb(_)
                | DiffProperty::Variable(_)
                | DiffProperty::Step(_)
                | DiffProperty::Key(_),
            ) => Some(true),
            (
                DescriptionSource::Image,
                DescriptionSource::Lock | DescriptionSource::LockedRecipe,
                DiffProperty::Conda(_) | DiffProperty::Deb(_),
            ) => Some(true),
            (_, DescriptionSource::Image, _) if other.absent_from_capture.contains(property) => {
                Some(false)
            }
            _ => None,
        }
    }

    /// Records the first version as the default CUDA toolkit, and the rest as other toolkits.
    fn set_toolkits(&mut self, versions: impl IntoIterator<Item = DiffValue>) {
        let mut versions = versions.into_iter();
        self.set(DiffProperty::Cuda, versions.next());
        let mut other_values: Vec<_> = versions.collect();
        other_values.sort_by_key(DiffValue::to_string);
        self.set(DiffProperty::OtherCuda, DiffValue::list(other_values));
    }
}

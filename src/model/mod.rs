//! Defines the value types and the compatibility data that all other modules share.

mod as_text;
mod cache_key;
pub mod certificates;
pub mod conda;
mod container;
mod cores;
pub mod credentials;
mod deb_version;
mod driver_packages;
mod error;
pub mod facts;
mod finding;
mod hash;
mod ignored_errors;
mod image_ref;
mod names;
mod pattern;
mod requirement;
pub mod shell;
mod target;
mod text;
pub mod upstream;
mod url;
pub mod version;

pub use as_text::TextVisitor;
pub(crate) use as_text::{serde_as_text, serialize_as_text};
pub use cache_key::CacheKey;
pub use container::{
    ContainerSettings, ContainerVariable, Ports, PublishedPort, Volume, VolumeSource,
};
pub use cores::core_count;
pub use deb_version::DebVersion;
pub use driver_packages::{PLACEHOLDER_CONTROL, installs_driver, is_driver};
pub use error::{Error, ExitClass, FREE_SPACE_HINT, IoContext, Result};
pub use finding::{Cause, Finding, Severity, SourceText, Span};
pub use hash::{Blob, Hasher, HashingReader, Sha256};
pub use ignored_errors::{LogError, LogIoError};
pub use image_ref::{ImageRef, MAX_LAYERS};
pub use names::{Account, Ident, RelativePath, SafeName};
pub(crate) use pattern::pattern;
pub use pattern::{Pattern, compile_pattern};
pub use requirement::{pinned_requirement, requirement_with_versions, versions_of};
pub use target::Target;
pub use text::{
    OutputTail, closest_match, escaped_json, file_name, join_words, last_lines, pluralize,
    root_cause, strip_control_codes,
};
pub use upstream::torch_variant_of;
pub use url::RedactedUrl;

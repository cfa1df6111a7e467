//! Defines the value types and the compatibility data that all other modules share.

mod cache_key;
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

pub use cache_key::CacheKey;
pub use deb_version::DebVersion;
pub use driver_packages::{PLACEHOLDER_CONTROL, brings_driver, is_driver};
pub use error::{Error, ExitClass, FREE_SPACE, IoContext, Result};
pub use finding::{Cause, Finding, Severity, Source, Span};
pub use hash::{Blob, Hasher, Hashing, Sha256};
pub use ignored_errors::{LogError, LogIoError};
pub use image_ref::{ImageRef, MAX_LAYERS};
pub use names::{Account, Ident, RelativePath, SafeName};
pub(crate) use pattern::pattern;
pub use pattern::{Pattern, compile};
pub use requirement::{exactly, versions_of, with_versions};
pub use target::Target;
pub use text::{Tail, counted, escaped_json, last_lines, listed, nearest, plain, root_cause};
pub use upstream::torch_variant_of;
pub use url::RedactedUrl;

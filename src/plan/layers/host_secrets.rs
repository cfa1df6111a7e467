//! Keeps the keys and ids that packages' scripts generate out of the image.
//!
//! It is a hook of dpkg's, and so also sees the packages that a `run` step installs, under every builder.

use super::{Asset, LayerSpec};

/// Set while an image is built, and not in its containers, where a package may keep what it generates.
pub const BUILD_VARIABLE: &str = "CUDABOX_BUILD";
const SCRIPT: &str = "/usr/lib/cudabox/generated-secrets";

/// `part` must be the first that installs packages.
pub fn keep_out(part: &mut LayerSpec) {
    let content = include_str!("assets/generated-secrets").into();
    part.assets.push(Asset { path: SCRIPT.into(), content, executable: true });
    let hooks =
        format!("printf '%s-invoke={SCRIPT} %s\\n'\npre before post after > /etc/dpkg/dpkg.cfg.d/cudabox-secrets");
    part.before.push(hooks);
}

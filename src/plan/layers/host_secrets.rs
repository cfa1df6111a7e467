//! Keeps generated secrets, such as SSH host keys, out of the image. Debian packages create them
//! while they are installed.
//!
//! A dpkg hook does the work, so it also covers packages that a recipe's `run` step installs.

use super::{Asset, LayerSpec};
use crate::model::shell::shell;

/// The variable that is set only while an image is built. In a container it is unset, so packages
/// installed there keep what they generate.
pub const BUILD_VARIABLE: &str = "CUDABOX_BUILD";
const SCRIPT: &str = "/usr/lib/cudabox/generated-secrets";

/// Adds the hook to `spec`, which must be the first layer that installs packages.
pub fn install_dpkg_hook(spec: &mut LayerSpec) {
    let content = include_str!("assets/generated-secrets").into();
    spec.assets.push(Asset {
        path: SCRIPT.into(),
        content,
        executable: true,
    });
    spec.before_debs
        .push(shell!("system.sh", register_dpkg_hook, script = SCRIPT).text());
}

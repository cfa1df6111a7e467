//! Adds the recipe's own repositories to the image's apt.
//!
//! A locked recipe has each repository's signing key in its lock file. Otherwise the key is
//! downloaded during the build.

use super::network;
use super::syntax::shell_quote;
use crate::model::shell::shell;
use crate::plan::layers::Asset;
use crate::plan::{ImagePlan, Layer};

/// Returns the layer that configures the recipe's `apt-sources`, if it has any.
pub fn layer(plan: &ImagePlan) -> Option<Layer> {
    if plan.apt_sources.is_empty() {
        return None;
    }
    let mut layer = Layer::default();
    let spec = &mut layer.spec;
    spec.name = "apt-sources".into();
    spec.title = "The recipe's apt sources".into();

    for (source, locked_key) in &plan.apt_sources {
        let name = format!("cudabox-{}", source.name);
        let keyring = format!("/usr/share/keyrings/{name}");
        let key_path = format!("{keyring}.asc");
        if let Some(key) = locked_key {
            spec.assets.push(Asset {
                path: key_path,
                content: key.clone(),
                executable: false,
            });
        } else {
            let url = shell_quote(source.key_url.expose_secret().as_str());
            spec.before_debs
                .push(network::download(&url, &key_path, None));
            spec.before_debs
                .push(shell!("apt.sh", rename_binary_key, keyring = keyring).text());
        }
        let add_source = shell!(
            "apt.sh",
            add_recipe_source,
            fingerprint = source.fingerprint,
            keyring = keyring,
            source = shell_quote(&source.sources_list_fields()),
            name = name
        );
        spec.before_debs.push(add_source.text());
    }
    Some(layer)
}

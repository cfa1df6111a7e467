//! Gives the image's apt the recipe's own repositories.

use super::network;
use super::syntax::word;
use crate::plan::layers::Asset;
use crate::plan::{ImagePlan, Layer};

pub fn layer(plan: &ImagePlan) -> Option<Layer> {
    let mut layer = Layer::default();
    let part = &mut layer.part;
    (part.layer, part.title) = ("apt-sources".into(), "The recipe's apt sources".into());
    for (source, key) in &plan.apt_sources {
        let (name, fingerprint) = (format!("cudabox-{}", source.name), &source.fingerprint);
        let keyring = format!("/usr/share/keyrings/{name}");
        match key {
            Some(key) => {
                part.assets.push(Asset { path: format!("{keyring}.asc"), content: key.clone(), executable: false })
            }
            // apt tells the two forms of a key by the file's ending.
            None => part.before.extend([
                network::download(&word(source.key_url.exposed().as_str()), &format!("{keyring}.asc"), None),
                format!("{{ grep -q 'BEGIN PGP' {keyring}.asc || mv {keyring}.asc {keyring}.gpg; }}"),
            ]),
        }
        let line = format!("printf 'deb [signed-by=%s,{fingerprint}] %s\\n'\n{keyring}.* {}", word(&source.line()));
        part.before.push(format!("{line}\n> /etc/apt/sources.list.d/{name}.list"));
    }
    (!plan.apt_sources.is_empty()).then_some(layer)
}

//! `apt-sources`: further repositories, each trusted by the fingerprint of its key.

use super::parse::cuda::public_address;
use super::parse::keys;
use super::yaml::node::{Entry, Node};
use crate::model::{Ident, RedactedUrl, Result};

const KEYSERVER: &str = "https://keyserver.ubuntu.com/pks/lookup?op=get&search=0x";

#[derive(Clone, Debug)]
pub struct AptSource {
    pub name: Ident,
    pub url: RedactedUrl,
    /// One that ends with `/` is the folder of a flat repository.
    pub suite: String,
    pub components: Vec<String>,
    pub fingerprint: String,
    /// Where the key's bytes are.
    pub key_url: RedactedUrl,
}

impl AptSource {
    /// What follows the options on its line of `sources.list`.
    pub fn line(&self) -> String {
        format!("{} {} {}", self.url, self.suite, self.components.join(" ")).trim_end().to_owned()
    }
}

pub fn apt_source(entry: &Entry) -> Result<AptSource> {
    let node = &entry.node;
    node.allow(&keys::APT_SOURCE)?;
    let key = node.required("key", "6084F3CF814B57C1CF12EFD515CF4D18AF4F7421")?;
    let fingerprint = key.text()?.trim_start_matches("0x").replace(' ', "").to_uppercase();
    if fingerprint.len() != 40 || !fingerprint.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        let fix = "give the 40 digits that `gpg --show-keys FILE` prints, and the file's address as `key-url`";
        return Err(key.error("`key` is not a whole fingerprint", fix));
    }
    let written = node.required("suite", "stable")?;
    // A line of `sources.list` has the components after the suite.
    let mut components = names(written)?;
    if components.is_empty() {
        return Err(written.error("`suite` is empty", "write `/` for a flat repository"));
    }
    let suite = components.remove(0);
    for item in node.items_of("components") {
        components.extend(names(item)?);
    }
    match (suite.ends_with('/'), components.is_empty()) {
        (true, false) => return Err(written.error("a flat repository has no components", "remove them")),
        (false, true) => components.push("main".into()),
        _ => {}
    }
    let on_keyserver = || Ok(RedactedUrl::known(&format!("{KEYSERVER}{fingerprint}")));
    Ok(AptSource {
        name: entry.key_node().read(Ident::FIX)?,
        url: public_address(node.required("url", "https://apt.llvm.org/noble")?)?,
        key_url: node.get("key-url").map_or_else(on_keyserver, public_address)?,
        suite,
        components,
        fingerprint,
    })
}

fn names(node: &Node) -> Result<Vec<String>> {
    let name = |word: &str| match word.chars().all(|c| c.is_ascii_alphanumeric() || "._-+/".contains(c)) {
        true => Ok(word.to_owned()),
        false => Err(node.error(format!("`{word}` is not a suite or a component"), "write it out, as in `noble`")),
    };
    node.text()?.split_whitespace().map(name).collect()
}

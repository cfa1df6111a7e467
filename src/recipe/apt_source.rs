//! Parses `apt-sources`, the additional apt repositories of a recipe (an image's YAML description).
//! Each repository is trusted by the fingerprint of its signing key.

use super::parse::cuda::parse_public_url;
use super::parse::keys;
use super::yaml::node::{MapEntry, Node};
use crate::model::{Ident, RedactedUrl, Result};

const KEYSERVER_URL_PREFIX: &str = "https://keyserver.ubuntu.com/pks/lookup?op=get&search=0x";

/// One entry of `apt-sources`.
#[derive(Clone, Debug)]
pub struct AptSource {
    pub name: Ident,
    pub url: RedactedUrl,
    /// The suite, such as `noble`. A value that ends with `/` is the folder of a flat repository,
    /// which has no `dists` folder and no components.
    pub suite: String,
    pub components: Vec<String>,
    /// The signing key's fingerprint, as 40 uppercase hex digits.
    pub fingerprint: String,
    /// The URL that the signing key is downloaded from.
    pub key_url: RedactedUrl,
}

impl AptSource {
    /// Returns the end of the `sources.list` line, such as `https://example.com/apt noble main`.
    pub fn sources_list_fields(&self) -> String {
        format!("{} {} {}", self.url, self.suite, self.components.join(" "))
            .trim_end()
            .to_owned()
    }
}

pub fn parse_apt_source(entry: &MapEntry) -> Result<AptSource> {
    let node = &entry.node;
    node.check_keys(&keys::APT_SOURCE)?;
    let key_node = node.required("key", "6084F3CF814B57C1CF12EFD515CF4D18AF4F7421")?;
    let fingerprint = key_node
        .text()?
        .trim_start_matches("0x")
        .replace(' ', "")
        .to_uppercase();
    if fingerprint.len() != 40 || !fingerprint.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        let fix = "give the 40 digits that `gpg --show-keys FILE` prints, \
                   and the file's address as `key-url`";
        return Err(key_node.error("`key` is not a full fingerprint", fix));
    }

    let suite_node = node.required("suite", "stable")?;
    // As in `sources.list`, components may follow the suite on the same line.
    let mut components = parse_suite_or_components(suite_node)?;
    if components.is_empty() {
        return Err(suite_node.error("`suite` is empty", "write `/` for a flat repository"));
    }

    let suite = components.remove(0);
    for item in node.items_of("components") {
        components.extend(parse_suite_or_components(item)?);
    }
    let is_flat = suite.ends_with('/');
    if is_flat && !components.is_empty() {
        return Err(suite_node.error("a flat repository has no components", "remove them"));
    }
    if !is_flat && components.is_empty() {
        components.push("main".into());
    }

    let keyserver_url = || {
        Ok(RedactedUrl::from_trusted(&format!(
            "{KEYSERVER_URL_PREFIX}{fingerprint}"
        )))
    };
    Ok(AptSource {
        name: entry.key_node().parse_value(Ident::SYNTAX_HINT)?,
        url: parse_public_url(node.required("url", "https://apt.llvm.org/noble")?)?,
        key_url: node
            .get("key-url")
            .map_or_else(keyserver_url, parse_public_url)?,
        suite,
        components,
        fingerprint,
    })
}

/// Parses a list of suite or component names that are separated by spaces.
fn parse_suite_or_components(node: &Node) -> Result<Vec<String>> {
    let mut parsed = Vec::new();
    for word in node.text()?.split_whitespace() {
        if !word
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "._-+/".contains(c))
        {
            return Err(node.error(
                format!("`{word}` is not a suite or a component"),
                "write it out, as in `noble`",
            ));
        }
        parsed.push(word.to_owned());
    }
    Ok(parsed)
}

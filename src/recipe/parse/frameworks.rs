//! Parses the `frameworks` key of a recipe (an image's YAML description), and adds the frameworks
//! that are listed under `pip`.
//!
//! A framework is a GPU library for Python whose build cudabox chooses, such as torch or jax. A
//! variant is one of its CUDA builds, such as `cu128`.

use std::collections::BTreeMap;

use pep440_rs::VersionSpecifiers;
use pep508_rs::{Requirement, VersionOrUrl};

use super::keys;
use crate::model::Result;
use crate::model::facts::Framework;
use crate::model::upstream::is_cuda_variant;
use crate::recipe::yaml::node::Node;
use crate::recipe::{RequestedFramework, base};

pub type Frameworks = BTreeMap<Framework, RequestedFramework>;

pub fn parse_frameworks(tree: &Node) -> Result<Frameworks> {
    let mut frameworks = Frameworks::new();
    for entry in tree.entries_of("frameworks")? {
        let framework = entry.key_node().parse_enum("framework")?;
        entry.node.check_keys(&keys::FRAMEWORK)?;
        let mut request = RequestedFramework {
            from_base: base::is_from_base(&entry.node)?,
            ..Default::default()
        };
        if let Some(version) = entry.node.get("version") {
            match version.as_bool() {
                Some(false) => continue,
                Some(true) => {}
                None => add_specifiers(&mut request, &parse_framework_version(version)?),
            }
        }
        if let Some(variant) = entry.node.get("variant") {
            request.variant = Some(variant.text()?.to_lowercase());
        }
        check_variant(
            framework,
            &request,
            entry.node.get("variant").unwrap_or(&entry.node),
        )?;
        frameworks.insert(framework, request);
    }
    Ok(frameworks)
}

/// Parses a framework's version, where a bare `2.9` means `==2.9.*`.
fn parse_framework_version(node: &Node) -> Result<VersionSpecifiers> {
    let text = node.text()?.to_lowercase();
    let prefix = text.trim_end_matches(".x");
    let specifiers = match text.as_str() {
        "latest" | "auto" => String::new(),
        _ if !text.starts_with(|c: char| c.is_ascii_digit()) => text.clone(),
        _ if prefix.chars().all(|c| c == '.' || c.is_ascii_digit()) => format!("=={prefix}.*"),
        _ => format!("=={text}"),
    };
    specifiers.parse().map_err(|_| {
        node.error(
            format!("`{text}` is not a version"),
            "write `2.9`, `>=2.9` or `latest`",
        )
    })
}

/// Adds version specifiers to a request. A label such as `+cu126`, which PEP 440 calls a local
/// version, sets the variant.
pub fn add_specifiers(request: &mut RequestedFramework, specifiers: &VersionSpecifiers) {
    let mut combined: Vec<_> = request.version.iter().cloned().collect();
    for specifier in specifiers.iter() {
        match specifier.to_string().split_once('+') {
            Some((public_version, local_label)) => {
                request.variant = Some(local_label.to_owned());
                combined.extend(public_version.parse().ok());
            }
            None => combined.push(specifier.clone()),
        }
    }
    request.version = combined.into_iter().collect();
}

/// Adds the version and extras of a `pip` requirement to a framework's request.
pub fn add_requirement(request: &mut RequestedFramework, requirement: &Requirement) {
    if let Some(VersionOrUrl::VersionSpecifier(specifiers)) = &requirement.version_or_url {
        add_specifiers(request, specifiers);
    }
    for extra in requirement.extras.iter().map(ToString::to_string) {
        match extra.as_str() {
            // jax's `cuda12-local` uses the image's CUDA instead of CUDA wheels.
            name if name.ends_with("-local") => request.variant = Some("local".into()),
            "cuda12" | "cuda13" => request.variant = Some(extra),
            // These extras request GPU support without choosing a variant.
            "cuda" | "and-cuda" => {}
            _ => request.extras.push(extra),
        }
    }
}

/// Fails if the request names a CUDA variant that the framework does not have.
pub fn check_variant(
    framework: Framework,
    request: &RequestedFramework,
    node: &Node,
) -> Result<()> {
    let Some(variant) = &request.variant else {
        return Ok(());
    };
    let (is_known, fix) = match framework {
        Framework::Torch => (
            is_cuda_variant(variant),
            "name a CUDA build such as `cu128`",
        ),
        Framework::Jax => (
            ["cuda12", "cuda13", "local"].contains(&variant.as_str()),
            "use `cuda12`, `cuda13` or `local`",
        ),
        _ => (false, "remove it: only torch and jax have variants"),
    };
    if is_known {
        Ok(())
    } else {
        Err(node.error(format!("{framework} has no CUDA variant `{variant}`"), fix))
    }
}

//! Writes the files that tell uv what to resolve.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde_json::json;

use super::UvInputs;
use super::resolution::{CompileRequest, ExplicitIndex};
use crate::formats::wheel::ProvidedPackage;
use crate::model::{IoContext, Result};

pub(super) fn write_toml(path: &Path, value: &serde_json::Value) -> Result<()> {
    fs::write(
        path,
        toml::to_string(value).expect("text, lists and maps are always TOML"),
    )
    .io_context("write", path)
}

/// Returns the `pyproject.toml` to compile. Only a project file lets uv use an index for some
/// packages and not for others.
pub(super) fn pyproject(
    request: &CompileRequest,
    indexes: &[ExplicitIndex],
    overrides: &[String],
) -> serde_json::Value {
    let CompileRequest { wheels, sdists, .. } = request;
    let mut index_tables = Vec::new();
    let mut sources = BTreeMap::new();
    for (position, index) in indexes.iter().enumerate() {
        let name = format!("index-{position}");
        sources.extend(
            index
                .projects
                .iter()
                .map(|project| (project, json!({"index": name}))),
        );
        index_tables.push(
            json!({"name": name, "url": index.address.expose_secret().as_str(), "explicit": true}),
        );
    }
    // uv builds an sdist to learn its requirements, unless it is given them.
    let metadata: Vec<_> = match sdists {
        Some(sdists) => {
            let entry = |sdist: &ProvidedPackage| {
                json!({
                    "name": sdist.name,
                    "version": sdist.version,
                    "requires-dist": sdist.requires,
                })
            };
            sdists.metadata.iter().map(entry).collect()
        }
        None => wheels
            .from_source
            .iter()
            .map(|name| json!({"name": name}))
            .collect(),
    };
    let uv = json!({
        "constraint-dependencies": wheels.constraints,
        "override-dependencies": overrides,
        "dependency-metadata": metadata,
        "index": index_tables,
        "sources": sources,
    });
    json!({
        "project": {"name": "recipe", "version": "0", "dependencies": wheels.requirements},
        "tool": {"uv": uv},
    })
}

/// Returns a `pylock.toml` that lists the preferred versions.
pub(super) fn preferences_pylock(inputs: &UvInputs) -> serde_json::Value {
    let packages: Vec<_> = inputs
        .preferred
        .iter()
        .map(|(name, version)| json!({"name": name, "version": version}))
        .collect();
    json!({"lock-version": "1.0", "created-by": "cudabox", "packages": packages})
}

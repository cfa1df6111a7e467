//! What an image is made of, as CycloneDX JSON. The same recipe, lock and image give the same bytes.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use crate::formats::deb::Origin;
use crate::formats::installed::{Installed, Package};
use crate::model::{Blob, Sha256};
use crate::plan::layers::VENV_LAYER;
use crate::plan::lock::{Deb, File, Lock, LockedBase, LockedExtension, Wheel};
use crate::recipe::Recipe;

pub const MEDIA_TYPE: &str = "application/vnd.cyclonedx+json";

/// Without `installed` it lists what the lock has, which leaves out the base's packages and what steps install.
pub fn cyclonedx(recipe: &Recipe, lock: &Lock, installed: Option<&Installed>) -> String {
    let mut all = vec![system(recipe)];
    all.extend(lock.base.iter().map(|base| image("base", base)));
    all.extend(lock.images.iter().map(|donor| image(&format!("image:{}", donor.image), donor)));
    let download = |url: &str| json!({"type": "file", "bom-ref": format!("download:{url}"), "name": url});
    all.extend(lock.downloads.iter().map(|it| locked(download(&it.url), &it.blob, "steps")));
    all.extend(lock.files.iter().map(file));
    match installed {
        None => {
            all.extend(lock.debs.iter().map(|it| deb(recipe, &package_of_deb(it), Some(it))));
            all.extend(lock.wheels.iter().map(|it| wheel(&package_of_wheel(it), Some(it))));
            let extensions = lock.extensions.iter().filter_map(LockedExtension::as_source);
            all.extend(extensions.map(|it| wheel(&package_of_wheel(&it), Some(&it))));
        }
        Some(Installed { debs, wheels }) => {
            let of_deb = |found: &Package| lock.debs.iter().find(|it| package_of_deb(it).is(found));
            let of_wheel = |found: &Package| lock.wheels.iter().find(|it| package_of_wheel(it).is(found));
            all.extend(debs.iter().map(|found| deb(recipe, found, of_deb(found))));
            all.extend(wheels.iter().map(|found| wheel(found, of_wheel(found))));
            // A toolkit's wheels are unpacked, and leave no record.
            let unpacked = lock.wheels.iter().filter(|it| it.layer != VENV_LAYER && it.name.as_ref() != "pip");
            all.extend(unpacked.map(|it| wheel(&package_of_wheel(it), Some(it))));
        }
    }
    let components: BTreeMap<_, _> = all.into_iter().map(|it| (it["bom-ref"].to_string(), it)).collect();
    let name = recipe.name.reference();
    let mut document = json!({
        "bomFormat": "CycloneDX",
        "specVersion": "1.5",
        "version": 1,
        "metadata": {
            "timestamp": lock.date,
            "tools": {"components": [{"type": "application", "name": "cudabox", "version": env!("CARGO_PKG_VERSION")}]},
            "component": {
                "type": "container",
                "bom-ref": "image",
                "name": name.repository(),
                "version": name.tag(),
                "description": lock.headline(),
            },
        },
        "components": Vec::from_iter(components.values()),
    });
    // A UUID of version 8, whose bits are ours to choose.
    let hex = Sha256::of(document.to_string()).to_string();
    document["serialNumber"] =
        format!("urn:uuid:{}-{}-8{}-8{}-{}", &hex[..8], &hex[8..12], &hex[12..15], &hex[15..18], &hex[18..30]).into();
    format!("{document:#}\n")
}

/// Scanners choose a distro's advisories by this.
fn system(recipe: &Recipe) -> Value {
    let (name, version) = (family(recipe), &recipe.os.release);
    json!({
        "type": "operating-system",
        "bom-ref": format!("os:{name}@{version}"),
        "name": name,
        "version": version,
        "properties": [
            {"name": "syft:distro:id", "value": name},
            {"name": "syft:distro:versionID", "value": version},
        ],
    })
}

fn family(recipe: &Recipe) -> String {
    recipe.os.family.to_string().to_lowercase()
}

fn image(reference: &str, base: &LockedBase) -> Value {
    let version = base.image.digest().unwrap_or(base.image.tag());
    json!({"type": "container", "bom-ref": reference, "name": base.image.repository(), "version": version})
}

fn file(file: &File) -> Value {
    let component = json!({"type": "file", "bom-ref": format!("file:{}", file.name), "name": file.name});
    locked(component, &file.blob, &file.layer)
}

fn deb(recipe: &Recipe, package: &Package, lock: Option<&Deb>) -> Value {
    let distro = format!("{}-{}", family(recipe), recipe.os.release);
    let qualifiers =
        [("arch", package.arch.as_ref()), ("distro", Some(&distro)), ("upstream", package.source.as_ref())];
    let qualifiers = qualifiers.iter().filter_map(|(key, value)| Some(format!("{key}={}", escaped((*value)?))));
    let vendor = match lock.map(|it| (&it.repository, it.source)) {
        Some((Some(name), _)) => name.to_string(),
        Some((_, Origin::Nvidia)) => "nvidia".into(),
        _ => family(recipe),
    };
    let component = library(&format!("deb/{vendor}"), package, &format!("?{}", Vec::from_iter(qualifiers).join("&")));
    lock.into_iter().fold(component, |component, deb| locked(component, &deb.blob, &deb.layer))
}

fn wheel(package: &Package, lock: Option<&Wheel>) -> Value {
    lock.into_iter().fold(library("pypi", package, ""), |component, wheel| locked(component, &wheel.blob, &wheel.layer))
}

fn library(kind: &str, Package { name, version, .. }: &Package, qualifiers: &str) -> Value {
    let purl = format!("pkg:{kind}/{}@{}{qualifiers}", escaped(name), escaped(version));
    json!({"type": "library", "bom-ref": purl, "name": name, "version": version, "purl": purl})
}

fn locked(mut component: Value, blob: &Blob, layer: &str) -> Value {
    component["hashes"] = json!([{"alg": "SHA-256", "content": blob.sha256}]);
    component["properties"] = json!([{"name": "cudabox:layer", "value": layer}]);
    component
}

/// As a package URL has it.
fn escaped(text: &str) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_').remove(b'~').remove(b':');
    utf8_percent_encode(text, RESERVED).to_string()
}

fn package_of_deb(deb: &Deb) -> Package {
    let arch = deb.path.as_str().strip_suffix(".deb").and_then(|stem| Some(stem.rsplit_once('_')?.1.to_owned()));
    Package { name: deb.name.to_string(), version: deb.version.to_string(), arch, source: None }
}

fn package_of_wheel(wheel: &Wheel) -> Package {
    Package { name: wheel.name.to_string(), version: wheel.version.to_string(), ..Package::default() }
}

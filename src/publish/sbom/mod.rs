//! Writes an image's software bill of materials as CycloneDX JSON.
//!
//! The same recipe, lock and image always give the same bytes.
//!
//! A recipe is the user's YAML description of an image. The lock is the file that records the
//! version and hash of every package in the image. A component is one item of the SBOM, and a purl
//! is a package URL such as `pkg:pypi/torch@2.9.1`.
//!
//! An extension is a Python package that does not come from an index as a wheel, such as one that
//! is built from source. A `Blob` is the size and hash of a file, not its content.

mod licenses;
mod reading;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use pep440_rs::Version;
use pep508_rs::PackageName;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

pub use reading::read_packages;

use crate::formats::deb::Origin;
use crate::formats::installed::{DeclaredLicense, InstalledPackage, InstalledPackages};
use crate::model::{Blob, Sha256};
use crate::plan::layers::VENV_LAYER;
use crate::plan::lock::{
    CONDA_LAYER, CondaPackage, Deb, Ecosystem, Lock, LockedBase, LockedExtension, LockedFile, Wheel,
};
use crate::recipe::Recipe;
use licenses::cyclonedx_licenses;

pub const MEDIA_TYPE: &str = "application/vnd.cyclonedx+json";

/// Returns the SBOM as JSON text.
///
/// `installed` holds the packages that were found in the built image. Without it, the SBOM lists
/// the lock's packages, which leaves out those that steps install, and has few licences.
pub fn cyclonedx(recipe: &Recipe, lock: &Lock, installed: Option<&InstalledPackages>) -> String {
    let mut components = vec![os_component(recipe)];
    components.extend(image_and_file_components(lock));
    // Of two components with one reference, the later is kept. An installed one has its licences.
    components.extend(unpacked_wheels(lock).map(locked_wheel_component));
    match installed {
        Some(installed) => components.extend(package_components(recipe, lock, installed)),
        None => {
            components.extend(package_components(recipe, lock, &locked_packages(lock)));
            // `as_source` describes an extension's source archive as if it were a wheel.
            let sources = lock
                .extensions
                .iter()
                .filter_map(LockedExtension::as_source);
            components.extend(sources.map(|source| locked_wheel_component(&source)));
        }
    }
    // The map sorts the components and removes duplicates.
    let components_by_bom_ref: BTreeMap<_, _> = components
        .into_iter()
        .map(|component| (component["bom-ref"].to_string(), component))
        .collect();

    let name = recipe.name.reference();
    let cudabox_version = env!("CARGO_PKG_VERSION");
    let mut document = json!({
        "bomFormat": "CycloneDX",
        "specVersion": "1.5",
        "version": 1,
        "metadata": {
            "timestamp": lock.date,
            "tools": {
                "components": [
                    {"type": "application", "name": "cudabox", "version": cudabox_version},
                ],
            },
            "component": {
                "type": "container",
                "bom-ref": "image",
                "name": name.repository(),
                "version": name.tag(),
                "description": lock.headline(),
            },
        },
        "components": Vec::from_iter(components_by_bom_ref.values()),
    });
    let dependencies = dependencies(lock, components_by_bom_ref.values());
    if !dependencies.is_empty() {
        document["dependencies"] = dependencies.into();
    }
    document["serialNumber"] = serial_number(&document).into();
    format!("{document:#}\n")
}

/// Derives a UUID from the document's hash. Version 8 is the UUID version for custom contents.
fn serial_number(document: &Value) -> String {
    // The first literal `8` is the UUID's version, and the second is its variant.
    let hex = Sha256::of(document.to_string()).to_string();
    format!(
        "urn:uuid:{}-{}-8{}-8{}-{}",
        &hex[..8],
        &hex[8..12],
        &hex[12..15],
        &hex[15..18],
        &hex[18..30]
    )
}

/// Lists what the lock pins besides packages: the base image, the images that files are copied
/// from, downloads and other files.
fn image_and_file_components(lock: &Lock) -> Vec<Value> {
    let mut components = Vec::new();
    if let Some(base) = &lock.base {
        components.push(image_component("base", base));
    }
    for source in &lock.images {
        components.push(image_component(&format!("image:{}", source.image), source));
    }
    for download in &lock.downloads {
        let url: &str = &download.url;
        let mut component =
            json!({"type": "file", "bom-ref": format!("download:{url}"), "name": url});
        add_hash_and_layer(&mut component, &download.blob, "steps");
        components.push(component);
    }
    components.extend(lock.files.iter().map(file_component));
    components
}

/// Lists the packages that a lock knows of.
pub fn locked_packages(lock: &Lock) -> InstalledPackages {
    let python_package = |name: &PackageName, version: &Version| InstalledPackage {
        name: name.to_string(),
        version: version.to_string(),
        ..InstalledPackage::default()
    };
    let mut debs: Vec<_> = lock.installed_debs().map(package_of_deb).collect();
    for (name, version) in lock.deb_versions() {
        if !debs.iter().any(|deb| deb.name == name) {
            debs.push(InstalledPackage {
                name: name.into(),
                version: version.to_string(),
                ..InstalledPackage::default()
            });
        }
    }
    let mut wheels: Vec<_> = lock.wheels.iter().map(package_of_wheel).collect();
    // Security advisories name the Python project, so that of a conda package is listed too.
    let provided = conda_packages(lock).flat_map(|package| &package.provides);
    wheels.extend(provided.map(|(name, version)| python_package(name, version)));
    // The version of some extensions is known only after building.
    let extensions = (lock.extensions.iter())
        .filter_map(|it| Some(python_package(&it.name, it.version.as_ref()?)));
    wheels.extend(extensions);
    InstalledPackages {
        debs,
        wheels,
        conda: conda_packages(lock).map(package_of_conda).collect(),
    }
}

/// Returns the wheels that provide the CUDA toolkit, which are only unpacked, and so leave no
/// metadata in the image.
pub(super) fn unpacked_wheels(lock: &Lock) -> impl Iterator<Item = &Wheel> {
    // They are outside `VENV_LAYER`, the layer of the recipe's Python packages. pip's own wheel is
    // also outside that layer, but it is installed normally.
    (lock.wheels.iter()).filter(|wheel| wheel.layer != VENV_LAYER && wheel.name.as_ref() != "pip")
}

/// Returns the lock's dependencies between the components. In CycloneDX, a component that has no
/// entry has unknown dependencies.
fn dependencies<'a>(lock: &Lock, components: impl Iterator<Item = &'a Value>) -> Vec<Value> {
    let mut references = BTreeMap::new();
    for component in components {
        let purl = component["purl"].as_str().unwrap_or_default();
        let ecosystem = match purl.split('/').next() {
            Some("pkg:deb") => Ecosystem::Deb,
            Some("pkg:conda") => Ecosystem::Conda,
            Some("pkg:pypi") => Ecosystem::Wheel,
            _ => continue,
        };
        let id = ecosystem.id(component["name"].as_str().unwrap_or_default());
        // A package may bundle a copy of another. The locked one is that with a hash.
        if !references.contains_key(&id) || component.get("hashes").is_some() {
            references.insert(id, purl);
        }
    }
    let mut dependencies = Vec::new();
    for (package, needed) in lock.dependency_edges() {
        if let Some(reference) = references.get(&package) {
            let needed: BTreeSet<_> = needed.iter().filter_map(|it| references.get(it)).collect();
            dependencies.push(json!({"ref": reference, "dependsOn": needed}));
        }
    }
    dependencies
}

/// Describes packages. Those that match the lock also get their hash and layer.
fn package_components(recipe: &Recipe, lock: &Lock, installed: &InstalledPackages) -> Vec<Value> {
    let mut components = Vec::new();
    for package in &installed.debs {
        let locked = lock
            .installed_debs()
            .find(|deb| package_of_deb(deb).is_same_release(package));
        components.push(deb_component(recipe, package, locked));
    }
    for package in &installed.conda {
        let locked =
            conda_packages(lock).find(|locked| package_of_conda(locked).is_same_release(package));
        components.push(conda_component(package, locked));
    }
    for package in &installed.wheels {
        let locked = lock
            .wheels
            .iter()
            .find(|wheel| package_of_wheel(wheel).is_same_release(package));
        components.push(wheel_component(package, locked));
    }
    components
}

/// Describes the distribution. Scanners use this component to choose its security advisories.
fn os_component(recipe: &Recipe) -> Value {
    let name = distro_name(recipe);
    let version = &recipe.os.release;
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

fn distro_name(recipe: &Recipe) -> String {
    recipe.os.family.to_string().to_lowercase()
}

fn image_component(bom_ref: &str, base: &LockedBase) -> Value {
    let version = base.image.digest().unwrap_or(base.image.tag());
    let name = base.image.repository();
    json!({"type": "container", "bom-ref": bom_ref, "name": name, "version": version})
}

fn file_component(file: &LockedFile) -> Value {
    let mut component =
        json!({"type": "file", "bom-ref": format!("file:{}", file.name), "name": file.name});
    add_hash_and_layer(&mut component, &file.blob, &file.layer);
    component
}

fn deb_component(recipe: &Recipe, package: &InstalledPackage, locked: Option<&Deb>) -> Value {
    let distro = format!("{}-{}", distro_name(recipe), recipe.os.release);
    // `package.source` is the deb's source package, which security advisories refer to.
    let qualifiers: Vec<_> = [
        ("arch", package.arch.as_ref()),
        ("distro", Some(&distro)),
        ("upstream", package.source.as_ref()),
    ]
    .into_iter()
    .filter_map(|(key, value)| Some(format!("{key}={}", purl_escape(value?))))
    .collect();
    // `deb.repository` is set for a package from an apt source that the recipe adds. `deb.source`
    // is the package's origin, such as NVIDIA.
    let vendor = match locked.map(|deb| (&deb.repository, deb.source)) {
        Some((Some(repository), _)) => repository.to_string(),
        Some((_, Origin::Nvidia)) => "nvidia".into(),
        _ => distro_name(recipe),
    };

    let mut component = library_component(
        &format!("deb/{vendor}"),
        package,
        &format!("?{}", qualifiers.join("&")),
    );
    if let Some(deb) = locked {
        add_hash_and_layer(&mut component, &deb.blob, &deb.layer);
    }
    component
}

fn conda_component(package: &InstalledPackage, locked: Option<&CondaPackage>) -> Value {
    let build = package.build.as_deref().unwrap_or_default();
    let mut qualifiers = format!("?build={}", purl_escape(build));
    let Some(locked) = locked else {
        return library_component("conda", package, &qualifiers);
    };
    let channel = purl_escape(&locked.channel.to_string());
    qualifiers += &format!("&channel={channel}&subdir={}", locked.subdir);
    let mut component = library_component("conda", package, &qualifiers);
    add_hash_and_layer(&mut component, &locked.blob, CONDA_LAYER);
    component
}

fn wheel_component(package: &InstalledPackage, locked: Option<&Wheel>) -> Value {
    let mut component = library_component("pypi", package, "");
    if let Some(wheel) = locked {
        add_hash_and_layer(&mut component, &wheel.blob, &wheel.layer);
    }
    component
}

fn locked_wheel_component(wheel: &Wheel) -> Value {
    wheel_component(&package_of_wheel(wheel), Some(wheel))
}

fn library_component(purl_type: &str, package: &InstalledPackage, qualifiers: &str) -> Value {
    let InstalledPackage { name, version, .. } = package;
    let purl = format!(
        "pkg:{purl_type}/{}@{}{qualifiers}",
        purl_escape(name),
        purl_escape(version)
    );
    let mut component =
        json!({"type": "library", "bom-ref": purl, "name": name, "version": version, "purl": purl});
    let licenses = cyclonedx_licenses(&package.license);
    if !licenses.is_empty() {
        component["licenses"] = licenses.into();
    }
    component
}

fn add_hash_and_layer(component: &mut Value, blob: &Blob, layer: &str) {
    component["hashes"] = json!([{"alg": "SHA-256", "content": blob.sha256}]);
    component["properties"] = json!([{"name": "cudabox:layer", "value": layer}]);
}

/// Percent-encodes text for a package URL.
fn purl_escape(text: &str) -> String {
    const ESCAPED_CHARACTERS: &AsciiSet = &NON_ALPHANUMERIC
        .remove(b'.')
        .remove(b'-')
        .remove(b'_')
        .remove(b'~')
        .remove(b':');
    utf8_percent_encode(text, ESCAPED_CHARACTERS).to_string()
}

fn package_of_deb(deb: &Deb) -> InstalledPackage {
    // A deb's file is named NAME_VERSION_ARCH.deb.
    let stem = deb.path.as_str().strip_suffix(".deb");
    let arch = stem
        .and_then(|stem| stem.rsplit_once('_'))
        .map(|(_, arch)| arch.to_owned());
    InstalledPackage {
        name: deb.name.to_string(),
        version: deb.version.to_string(),
        arch,
        ..InstalledPackage::default()
    }
}

fn conda_packages(lock: &Lock) -> impl Iterator<Item = &CondaPackage> {
    lock.conda.iter().flat_map(|conda| &conda.packages)
}

fn package_of_conda(package: &CondaPackage) -> InstalledPackage {
    InstalledPackage {
        name: package.name.to_string(),
        version: package.version.to_string(),
        build: Some(package.build.to_string()),
        license: DeclaredLicense::named(package.license.as_deref()),
        ..InstalledPackage::default()
    }
}

fn package_of_wheel(wheel: &Wheel) -> InstalledPackage {
    InstalledPackage {
        name: wheel.name.to_string(),
        version: wheel.version.to_string(),
        ..InstalledPackage::default()
    }
}

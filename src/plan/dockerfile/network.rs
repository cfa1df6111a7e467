//! Supplies a layer by downloading: the locked versions by their hashes, or without a lock what the recipe asks for.

use std::collections::BTreeSet;

use pep440_rs::{Version, VersionSpecifier};
use pep508_rs::Requirement;

use super::syntax::{self, word};
use super::{
    APT_INSTALL, Content, Draft, INSTALLER, NVIDIA_KEYRING, Run, Supply, commands, installer_debs, nvidia_source,
    own_location, pip_install,
};
use crate::formats::deb::Origin;
use crate::model::facts::{TORCH_FAMILY, overlap};
use crate::model::upstream::{NVIDIA_DOWNLOADS, NVIDIA_REPOSITORIES, PYTHON_DOWNLOADS, SAMPLES_DOWNLOADS, TORCH_INDEX};
use crate::model::{Blob, Ident, SafeName, torch_variant_of, versions_of};
use crate::plan::Layer;
use crate::plan::layers::{FILES, FileSource, Files, Publisher, Wheels};
use crate::plan::lock::Wheel;
use crate::recipe::FileLocation;

const CONSTRAINTS: &str = "/tmp/constraints.txt";
const OVERRIDES: &str = "/tmp/overrides.txt";
const UV: &str = "/tmp/uv";
/// Every base has it, and it checks hashes.
const DOWNLOAD: &str = "/usr/lib/apt/apt-helper download-file";

pub(super) fn nvidia_repository(draft: &mut Draft) {
    let (os, arch) = (draft.plan.os, draft.plan.arch);
    draft.block("NVIDIA's repository");
    draft.argument(format!("NVIDIA_MIRROR={NVIDIA_REPOSITORIES}"));
    draft.argument(format!("NVIDIA_KEY={}", os.key_fingerprint));
    let address = format!("${{NVIDIA_MIRROR}}/{}", os.nvidia_folder(arch));
    let mut commands = vec![format!("{DOWNLOAD}\n\"{address}/{}\" {NVIDIA_KEYRING}", os.key_file)];
    commands.extend(nvidia_source(&address, "${NVIDIA_KEY}"));
    draft.step("", syntax::run(None, &commands));
}

pub(super) fn run(draft: &mut Draft, layer: &Layer) -> Run {
    let mut supply = Supply::default();
    if layer.part.files.is_some() {
        supply.first.push(format!("mkdir -p {FILES}"));
        supply.last.push(FILES.into());
    }
    if draft.plan.is_locked {
        locked(draft, layer, &mut supply);
    } else {
        unlocked(draft, layer, &mut supply);
    }
    (None, commands(layer, supply))
}

fn apt(supply: &mut Supply, options: &str, packages: &[String]) {
    if !packages.is_empty() {
        supply.first.extend(["apt-get update".into(), format!("{APT_INSTALL}{options}\n{}", packages.join("\n"))]);
        supply.last.push("/var/lib/apt/lists/*".into());
    }
}

/// The shell word for a file among a publisher's downloads.
fn published(draft: &mut Draft, publisher: Publisher, path: &str) -> String {
    let (name, default) = match publisher {
        Publisher::Nvidia => ("NVIDIA_DOWNLOADS", NVIDIA_DOWNLOADS),
        Publisher::Python => ("PYTHON_DOWNLOADS", PYTHON_DOWNLOADS),
        Publisher::Samples => ("SAMPLES_DOWNLOADS", SAMPLES_DOWNLOADS),
    };
    draft.argument(format!("{name}={default}"));
    format!("\"${{{name}}}/{path}\"")
}

/// Brings one file to [`FILES`].
fn file(draft: &mut Draft, layer: &Layer, source: &FileSource, name: &SafeName, blob: Option<Blob>) -> Option<String> {
    let address = match source {
        FileSource::Published(publisher, path) => published(draft, *publisher, path),
        FileSource::Own(FileLocation::Url(address)) => word(&address.to_string()),
        FileSource::Own(FileLocation::Path(path)) => {
            let from = draft.input(&format!("{}.d/{name}", layer.part.layer), Content::Local(path.clone(), blob));
            draft.step("", syntax::copy(&from, &format!("{FILES}/")));
            return None;
        }
    };
    Some(download(&address, &format!("{FILES}/{name}"), blob))
}

/// `address` and `to` are words of a shell line.
pub(super) fn download(address: &str, to: &str, blob: Option<Blob>) -> String {
    format!("{DOWNLOAD}\n{address}\n{to}{}", blob.map(|blob| format!("\nSHA256:{}", blob.sha256)).unwrap_or_default())
}

fn torch_index(draft: &mut Draft, variant: &str) -> String {
    draft.argument(format!("TORCH_INDEX={TORCH_INDEX}"));
    format!("\"${{TORCH_INDEX}}/{variant}\"")
}

pub(super) fn role_index(draft: &mut Draft, role: &Ident) -> String {
    if let Some(variant) = torch_variant_of(role) {
        return torch_index(draft, variant);
    }
    let name = format!("INDEX_{}", role.shouted());
    draft.argument(name.clone());
    format!("\"${{{name}:?}}\"")
}

/// The lines of a requirements file.
pub(super) fn hashed(wheels: &[Wheel]) -> String {
    wheels
        .iter()
        .map(|wheel| format!("{}=={} --hash=sha256:{}\n", wheel.name, wheel.version, wheel.blob.sha256))
        .collect()
}

fn locked(draft: &mut Draft, layer: &Layer, supply: &mut Supply) {
    for locked in &layer.files {
        let published = locked
            .source
            .zip(locked.path.as_ref())
            .map(|(publisher, path)| FileSource::Published(publisher, path.to_string()));
        let source = published.or(own_location(layer).cloned().map(FileSource::Own));
        supply.first.extend(source.and_then(|source| file(draft, layer, &source, &locked.name, Some(locked.blob))));
    }
    let (unpack, mut packages) = installer_debs(layer);
    supply.first.extend(unpack);
    packages.extend(
        layer
            .debs
            .iter()
            .filter(|deb| deb.source != Origin::Installer)
            .map(|deb| format!("{}={}", deb.name, deb.version)),
    );
    if packages.iter().any(|package| package.starts_with('/')) {
        draft.line("# hadolint ignore=DL3008");
    }
    apt(supply, " --allow-downgrades", &packages);

    if !layer.wheels.is_empty() {
        draft.argument("PIP_INDEX_URL".into());
        let list = format!("{}.txt", layer.part.layer);
        let from = draft.input(&list, Content::Text { text: hashed(&layer.wheels), executable: false });
        draft.step("", syntax::copy(&from, "/tmp/"));
        let index = layer.wheels.iter().find_map(|wheel| wheel.torch_index.as_ref());
        let mut index = index
            .map(|variant| format!("\n--extra-index-url {}", torch_index(draft, variant.as_str())))
            .unwrap_or_default();
        for role in BTreeSet::from_iter(layer.wheels.iter().flat_map(|wheel| &wheel.index)) {
            index += &format!("\n--extra-index-url {}", role_index(draft, role));
        }
        supply.wheels.push(format!("{} --no-deps --require-hashes -r /tmp/{list}{index}", pip_install(layer)));
        supply.last.push(format!("/tmp/{list}"));
    }
}

fn unlocked(draft: &mut Draft, layer: &Layer, supply: &mut Supply) {
    let part = &layer.part;
    let mut packages: Vec<_> = part.apt.iter().map(ToString::to_string).collect();
    if let Some(library) = &part.library {
        let (names, versions) = &library.pin;
        let pin = format!(r"printf 'Package: {names}\nPin: version {versions}\nPin-Priority: 990\n'");
        supply.first.push(format!("{pin} > /etc/apt/preferences.d/{}", part.layer));
        packages.extend(library.names.iter().cloned());
    }
    // Commands that need tools which apt installs first.
    let mut finding = Vec::new();
    match &part.files {
        None => {}
        Some(Files::One(source) | Files::Installer(source)) => {
            let name = SafeName::of(&source.file_name());
            supply.first.extend(file(draft, layer, source, &name, None));
            match part.files {
                Some(Files::Installer(_)) if name.as_str().contains("-repo-") => {
                    let list = "/etc/apt/sources.list.d/installer.list";
                    supply.first.push(format!("dpkg-deb --extract {FILES}/{name} {INSTALLER}"));
                    supply
                        .first
                        .push(format!("printf 'deb [trusted=yes] file:%s /\\n' {INSTALLER}/var/*-repo-* > {list}"));
                    supply.last.push(list.into());
                }
                Some(Files::Installer(_)) => packages = vec![format!("{FILES}/{name}")],
                _ => {}
            }
        }
        Some(Files::Redist(redist)) => {
            packages.push("jq".into());
            let manifest = published(draft, Publisher::Nvidia, &redist.manifest(&redist.releases[0]));
            let archive = published(draft, Publisher::Nvidia, &format!("{}/$path", redist.folder()));
            let components: Vec<_> =
                redist.required.iter().chain(&redist.optional).map(|name| format!(".{name}")).collect();
            let query = format!(
                r#"({})["{}"] | (.cuda{} // .).relative_path // empty"#,
                components.join(", "),
                redist.platform,
                redist.cuda_major
            );
            finding.push(format!("{DOWNLOAD} {manifest} /tmp/manifest.json"));
            finding.push(format!("for path in $(jq -r '{query}' /tmp/manifest.json); do\n{DOWNLOAD} {archive} \"{FILES}/${{path##*/}}\" || exit;\ndone"));
            supply.last.push("/tmp/manifest.json".into());
        }
        Some(Files::Python(version)) => {
            packages.push("python3-pip".into());
            draft.argument("PIP_INDEX_URL".into());
            let mirror = published(draft, Publisher::Python, "");
            finding.extend([
                "python3 -m pip install --no-cache-dir --target /tmp/uv uv".into(),
                format!("/tmp/uv/bin/uv python install --no-bin --no-cache --install-dir /tmp/uv/python --mirror {mirror} {version}"),
                format!("tar -cf {FILES}/python.tar -C /tmp/uv/python/cpython-{}.* .", version.series()),
            ]);
            supply.last.push("/tmp/uv".into());
        }
    }
    apt(supply, "", &packages);
    supply.first.extend(finding);
    if let Some(wheels) = part.wheels.as_ref().filter(|wheels| !wheels.requirements.is_empty()) {
        supply.wheels = unlocked_wheels(draft, layer, wheels);
        if !wheels.constraints.is_empty() {
            supply.last.push(CONSTRAINTS.into());
        }
        if !wheels.overrides.is_empty() {
            supply.last.extend([OVERRIDES.into(), UV.into()]);
        }
    }
    let unpinned = [
        ("DL3008", !packages.is_empty()),
        ("DL3013", part.wheels.is_some() || matches!(part.files, Some(Files::Python(_)))),
    ];
    let rules: Vec<_> = unpinned.iter().filter(|(_, applies)| *applies).map(|(rule, _)| *rule).collect();
    if !rules.is_empty() {
        draft.line(format!("# hadolint ignore={}", rules.join(",")));
    }
}

/// Copies a requirements file to `path`.
fn requirements_file(draft: &mut Draft, path: &str, lines: &[Requirement]) {
    let text = lines.iter().map(|line| format!("{line}\n")).collect();
    let from = draft.input(path.trim_start_matches("/tmp/"), Content::Text { text, executable: false });
    draft.step("", syntax::copy(&from, path));
}

/// The projects that follow torch to PyTorch's index. From torch 2.11 on, the default index has torchcodec for CUDA 13 alone.
fn from_torchs_index(wheels: &Wheels) -> Vec<&'static str> {
    let recent = VersionSpecifier::greater_than_equal_version(Version::new([2, 11])).into();
    let is_recent =
        wheels.requirements.iter().any(|it| it.name.as_ref() == "torch" && overlap(&versions_of(it), &recent));
    let mut projects = TORCH_FAMILY.to_vec();
    if is_recent && wheels.indexes.keys().all(|name| name.as_ref() != "torchcodec") {
        projects.push("torchcodec");
    }
    projects
}

fn unlocked_wheels(draft: &mut Draft, layer: &Layer, wheels: &Wheels) -> Vec<String> {
    draft.argument("PIP_INDEX_URL".into());
    let mut limits = String::new();
    if !wheels.constraints.is_empty() {
        requirements_file(draft, CONSTRAINTS, &wheels.constraints);
        limits = format!(" --constraint {CONSTRAINTS}");
    }
    let pip = pip_install(layer);
    let install = |installer: &str, options: &str, wanted: Vec<&Requirement>| {
        let words: Vec<_> = wanted.iter().map(|requirement| word(&requirement.to_string())).collect();
        format!("{installer}{limits}{options}\n{}", words.join("\n"))
    };
    let mut commands = Vec::new();
    let mut options = if wheels.without_dependencies { " --no-deps".to_owned() } else { String::new() };
    if let Some(variant) = &wheels.torch_index {
        let projects = from_torchs_index(wheels);
        let family: Vec<_> = wheels.requirements.iter().filter(|it| projects.contains(&it.name.as_ref())).collect();
        // Another package may ask for one that the recipe does not name. Of one release, pip prefers the `+cu…` build.
        for name in projects.into_iter().filter(|name| family.iter().all(|it| it.name.as_ref() != *name)) {
            options += &format!("\n--find-links {}", torch_index(draft, &format!("{variant}/{name}/")));
        }
        if !family.is_empty() {
            commands.push(install(&pip, &format!(" --index-url {}", torch_index(draft, variant)), family));
        }
    }
    // On their own, so that the default index cannot answer for them.
    for (requirement, role) in wheels.requirements.iter().filter_map(|it| Some((it, wheels.indexes.get(&it.name)?))) {
        let options = format!(" --no-deps --index-url {}", role_index(draft, role));
        let overriding = wheels.overrides.iter().find(|it| it.name == requirement.name);
        commands.push(install(&pip, &options, vec![overriding.unwrap_or(requirement)]));
    }
    let mut installer = pip.clone();
    if !wheels.overrides.is_empty() {
        // pip has no overrides.
        requirements_file(draft, OVERRIDES, &wheels.overrides);
        commands.push(format!("{pip} --target {UV} uv"));
        let index = r#"${PIP_INDEX_URL:+--index-url "$PIP_INDEX_URL"}"#;
        installer = format!("{UV}/bin/uv pip install --no-cache --system-certs {index} --overrides {OVERRIDES}");
    }
    commands.push(install(&installer, &options, wheels.requirements.iter().collect()));
    commands
}

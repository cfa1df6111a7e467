//! Installs a layer by downloading its packages. With a lock, the commands ask for the locked
//! versions and check the hashes of files and wheels.
//!
//! A lock records the exact versions and hashes of everything that a recipe installs. A publisher
//! is a download site, such as NVIDIA's. A local installer is a `.deb` that contains other debs. A
//! blob is the size and SHA-256 hash of a file, not its content.

use std::collections::BTreeSet;

use super::install::{
    InstallCommands, LayerRun, add_nvidia_source, installer_debs, layer_commands, pip_install,
    recipe_file_location,
};
use super::syntax::{self, shell_quote};
use super::unlocked::install_unlocked;
use super::{APT_INSTALL, ContextContent, DockerfileWriter, NVIDIA_KEYRING};
use crate::formats::deb::Origin;
use crate::model::upstream::{
    NVIDIA_DOWNLOADS, NVIDIA_REPOSITORIES, PYTHON_DOWNLOADS, SAMPLES_DOWNLOADS, TORCH_INDEX,
};
use crate::model::{Blob, Ident, SafeName, torch_variant_of};
use crate::plan::Layer;
use crate::plan::layers::{FILES_DIR, FileSource, Publisher};
use crate::plan::lock::Wheel;
use crate::recipe::FileLocation;

/// The download command. Every base image has it, and it can check hashes.
pub(super) const DOWNLOAD_COMMAND: &str = "/usr/lib/apt/apt-helper download-file";

/// Writes the step that downloads NVIDIA's key and adds its repository to apt.
pub(super) fn write_nvidia_repository(writer: &mut DockerfileWriter) {
    let os = writer.plan.os;
    writer.start_block("NVIDIA's repository");
    writer.declare_argument(format!("NVIDIA_MIRROR={NVIDIA_REPOSITORIES}"));
    writer.declare_argument(format!("NVIDIA_KEY={}", os.key_fingerprint));
    let url = format!("${{NVIDIA_MIRROR}}/{}", os.nvidia_folder(writer.plan.arch));
    let mut commands = vec![format!(
        "{DOWNLOAD_COMMAND}\n\"{url}/{}\" {NVIDIA_KEYRING}",
        os.key_file
    )];
    commands.extend(add_nvidia_source(&url, "${NVIDIA_KEY}"));
    writer.add_step("", syntax::run(None, &commands));
}

/// Adds the instructions that a layer's `RUN` depends on, and returns that `RUN`.
pub(super) fn layer_run(writer: &mut DockerfileWriter, layer: &Layer) -> LayerRun {
    let mut install = InstallCommands::default();
    if layer.spec.files.is_some() {
        install.debs.push(format!("mkdir -p {FILES_DIR}"));
        install.temporary_paths.push(FILES_DIR.into());
    }
    if let Some(environment) = &layer.conda {
        writer.install_with_micromamba(environment, &mut install);
    } else if writer.plan.is_locked {
        install_locked(writer, layer, &mut install);
    } else {
        install_unlocked(writer, layer, &mut install);
    }
    LayerRun {
        flags: None,
        commands: layer_commands(layer, install),
    }
}

/// Adds the commands that install `packages` with apt. `options` must be empty or start with a
/// space.
pub(super) fn install_debs(install: &mut InstallCommands, options: &str, packages: &[String]) {
    if !packages.is_empty() {
        install.debs.extend([
            "apt-get update".into(),
            format!("{APT_INSTALL}{options}\n{}", packages.join("\n")),
        ]);
        install.temporary_paths.push("/var/lib/apt/lists/*".into());
    }
}

/// Returns the quoted URL of a publisher's file, and declares the build argument that selects a
/// mirror.
pub(super) fn publisher_url(
    writer: &mut DockerfileWriter,
    publisher: Publisher,
    path: &str,
) -> String {
    let (name, default) = match publisher {
        Publisher::Nvidia => ("NVIDIA_DOWNLOADS", NVIDIA_DOWNLOADS),
        Publisher::Python => ("PYTHON_DOWNLOADS", PYTHON_DOWNLOADS),
        Publisher::Samples => ("SAMPLES_DOWNLOADS", SAMPLES_DOWNLOADS),
    };
    writer.declare_argument(format!("{name}={default}"));
    format!("\"${{{name}}}/{path}\"")
}

/// Puts one file into [`FILES_DIR`]. Returns the download command, or adds a `COPY` for a local
/// file.
pub(super) fn fetch_file(
    writer: &mut DockerfileWriter,
    layer: &Layer,
    source: &FileSource,
    name: &SafeName,
    blob: Option<Blob>,
) -> Option<String> {
    let url = match source {
        FileSource::Published(publisher, path) => publisher_url(writer, *publisher, path),
        FileSource::Recipe(FileLocation::Url(url)) => shell_quote(&url.to_string()),
        FileSource::Recipe(FileLocation::Path(path)) => {
            let from = writer.add_input(
                &format!("{}.d/{name}", layer.spec.name),
                ContextContent::Local(path.clone(), blob),
            );
            writer.add_step("", syntax::copy(&from, &format!("{FILES_DIR}/")));
            return None;
        }
    };
    Some(download(&url, &format!("{FILES_DIR}/{name}"), blob))
}

/// Returns a download command. `url` and `to` must already be quoted for the shell.
pub(super) fn download(url: &str, to: &str, blob: Option<Blob>) -> String {
    format!(
        "{DOWNLOAD_COMMAND}\n{url}\n{to}{}",
        blob.map(|blob| format!("\nSHA256:{}", blob.sha256))
            .unwrap_or_default()
    )
}

/// Returns the quoted URL of the folder `variant`, such as `cu128`, of PyTorch's index. Also
/// declares the index's build argument.
pub(super) fn torch_index(writer: &mut DockerfileWriter, variant: &str) -> String {
    writer.declare_argument(format!("TORCH_INDEX={TORCH_INDEX}"));
    format!("\"${{TORCH_INDEX}}/{variant}\"")
}

/// Returns the quoted URL of a Python index that the recipe refers to by name, and declares the
/// build argument for that URL.
pub(super) fn named_index(writer: &mut DockerfileWriter, index_name: &Ident) -> String {
    if let Some(variant) = torch_variant_of(index_name) {
        return torch_index(writer, variant);
    }
    let name = format!("INDEX_{}", index_name.to_env_name());
    writer.declare_argument(name.clone());
    // `${NAME:?}` makes the shell fail if the build argument is not set.
    format!("\"${{{name}:?}}\"")
}

/// Returns a requirements file that pins each wheel by version and hash.
pub(super) fn hashed_requirements(wheels: &[Wheel]) -> String {
    wheels
        .iter()
        .map(|wheel| {
            format!(
                "{}=={} --hash=sha256:{}\n",
                wheel.name, wheel.version, wheel.blob.sha256
            )
        })
        .collect()
}

/// Adds the commands that install a layer's locked files, debs and wheels to `install`.
fn install_locked(writer: &mut DockerfileWriter, layer: &Layer, install: &mut InstallCommands) {
    for file in &layer.files {
        let source = match (file.publisher, &file.path, recipe_file_location(layer)) {
            (Some(publisher), Some(path), _) => FileSource::Published(publisher, path.to_string()),
            (_, _, Some(location)) => FileSource::Recipe(location.clone()),
            _ => continue,
        };
        install.debs.extend(fetch_file(
            writer,
            layer,
            &source,
            &file.name,
            Some(file.blob),
        ));
    }

    let (unpack, mut packages) = installer_debs(layer);
    install.debs.extend(unpack);
    for deb in layer
        .debs
        .iter()
        .filter(|deb| deb.source != Origin::Installer)
    {
        // apt can only download what the mirror lists, and mirrors drop a version that is patched.
        let mut patches = writer.plan.patches.iter().flat_map(|layer| &layer.debs);
        let deb = patches.find(|patch| patch.name == deb.name).unwrap_or(deb);
        packages.push(format!("{}={}", deb.name, deb.version));
    }
    // The hadolint linter mistakes the path of a deb for an unpinned package.
    if packages.iter().any(|package| package.starts_with('/')) {
        writer.add_line("# hadolint ignore=DL3008");
    }
    install_debs(install, " --allow-downgrades", &packages);

    if !layer.wheels.is_empty() {
        install_locked_wheels(writer, layer, install);
    }
}

fn install_locked_wheels(
    writer: &mut DockerfileWriter,
    layer: &Layer,
    install: &mut InstallCommands,
) {
    writer.declare_argument("PIP_INDEX_URL".into());
    let requirements_file = format!("{}.txt", layer.spec.name);
    let from = writer.add_input(
        &requirements_file,
        ContextContent::Text {
            text: hashed_requirements(&layer.wheels),
            executable: false,
        },
    );
    writer.add_step("", syntax::copy(&from, "/tmp/"));

    let mut command = format!(
        "{} --no-deps --require-hashes -r /tmp/{requirements_file}",
        pip_install(layer)
    );
    if let Some(variant) = layer
        .wheels
        .iter()
        .find_map(|wheel| wheel.torch_index.as_ref())
    {
        command += &format!(
            "\n--extra-index-url {}",
            torch_index(writer, variant.as_str())
        );
    }
    for index_name in BTreeSet::from_iter(layer.wheels.iter().flat_map(|wheel| &wheel.index)) {
        command += &format!("\n--extra-index-url {}", named_index(writer, index_name));
    }
    install.wheels.push(command);
    install
        .temporary_paths
        .push(format!("/tmp/{requirements_file}"));
}

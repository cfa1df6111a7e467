//! Converts an image to a SIF file, the format of the Apptainer container runtime. The image is
//! written as an OCI layout, which is a directory of blobs, and `apptainer build` reads that.
//!
//! `Store` is cudabox's cache on disk. A `Blob` is the size and hash of a file, not its content.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Stdio;
use std::{fs, io};

use serde_json::{Value, json};
use tokio::process::Command;

use super::staging_dir_for;
use crate::build::{self, ImageContents};
use crate::files;
use crate::host::Context;
use crate::host::docker::DockerImage;
use crate::host::store::Store;
use crate::model::{Blob, Cause, Error, IoContext, Result, Sha256};

const SQUASHFS_OPTION: &str = "--mksquashfs-args";
/// The default, gzip at level 9, takes five times as long and saves a tenth of the size. zstd would
/// be faster still, but not every cluster's kernel can mount it.
const SQUASHFS_COMPRESSION: &str = "-comp gzip -Xcompression-level 1";

/// A handle to the `apptainer` program. It is obtained before the image is built, so that a missing
/// program is reported early.
pub struct Apptainer {
    /// Whether it has [`SQUASHFS_OPTION`], as it does from release 1.4.
    has_squashfs_option: bool,
}

impl Apptainer {
    /// Checks that `apptainer` can be run.
    pub async fn find() -> Result<Self> {
        let fix = "install Apptainer; or run `cudabox export oci --out DIR`, and on the cluster \
                   `apptainer build image.sif oci:DIR`";
        tracing::debug!("running `apptainer build --help`");
        match apptainer_command().args(["build", "--help"]).output().await {
            Ok(help) => Ok(Self {
                has_squashfs_option: String::from_utf8_lossy(&help.stdout)
                    .contains(SQUASHFS_OPTION),
            }),
            Err(error) => Err(Error::external(
                Cause::ToolUnavailable,
                format!("cannot run apptainer: {error}"),
                fix,
            )),
        }
    }

    /// Writes `image` as a SIF file at `out`.
    pub async fn convert(&self, context: &Context, image: &DockerImage, out: &Path) -> Result<()> {
        let staging_dir = staging_dir_for(out)?;
        let contents = build::image_contents(context, image).await?;
        let layout_dir = staging_dir.path().join("layout");
        write_uncompressed_layout(&contents, &context.store, &layout_dir)
            .io_context("write", &layout_dir)?;

        context
            .terminal
            .status("Converting", "the image with Apptainer");
        let _spinner = context.terminal.spinner("apptainer build");
        let mut build_command = apptainer_command();
        build_command.args(["build", "--disable-cache"]);
        if self.has_squashfs_option {
            build_command.args([SQUASHFS_OPTION, SQUASHFS_COMPRESSION]);
        }
        // The paths are relative, because Apptainer reads a colon in a path as the start of a tag.
        build_command
            .current_dir(&staging_dir)
            .args(["image.sif", "oci:layout"]);
        tracing::debug!("running `apptainer build`");
        let output = build_command
            .output()
            .await
            .io_context("run", "apptainer".as_ref())?;
        let stderr = String::from_utf8_lossy(&output.stderr);
        context.terminal.print_if_verbose(&stderr);
        if !output.status.success() {
            let fix = "Apptainer unpacks the whole image first: if space ran out, point \
                       APPTAINER_TMPDIR at a larger disk";
            return Err(
                Error::external(Cause::Apptainer, "Apptainer cannot make the SIF", fix)
                    .with_output(&stderr),
            );
        }
        fs::rename(staging_dir.path().join("image.sif"), out).io_context("write", out)
    }
}

/// Writes an OCI layout whose layers are links into the cache. Compressing them, only for Apptainer
/// to unpack them again, would take minutes.
fn write_uncompressed_layout(
    contents: &ImageContents,
    store: &Store,
    folder: &Path,
) -> io::Result<()> {
    let blobs_dir = folder.join("blobs/sha256");
    fs::create_dir_all(&blobs_dir)?;
    let write_blob = |kind, bytes: &[u8]| -> io::Result<Value> {
        fs::write(blobs_dir.join(Sha256::of(bytes).to_string()), bytes)?;
        Ok(descriptor(kind, Blob::of(bytes)))
    };

    let distinct_layers: BTreeSet<_> = contents.layers.iter().map(|layer| layer.sha256).collect();
    for id in distinct_layers {
        files::symlink(&store.path(&id), &blobs_dir.join(id.to_string()))?;
    }

    let layers: Vec<_> = contents
        .layers
        .iter()
        .map(|layer| descriptor("layer.v1.tar", *layer))
        .collect();
    let config = write_blob("config.v1+json", &contents.config)?;
    let manifest = json!({"schemaVersion": 2, "config": config, "layers": layers});
    let manifest = write_blob("manifest.v1+json", manifest.to_string().as_bytes())?;
    let index = json!({"schemaVersion": 2, "manifests": [manifest]});
    fs::write(folder.join("index.json"), index.to_string())?;
    fs::write(
        folder.join("oci-layout"),
        r#"{"imageLayoutVersion": "1.0.0"}"#,
    )
}

/// Returns an OCI descriptor. `kind` is the end of its media type, such as `config.v1+json`.
fn descriptor(kind: &str, blob: Blob) -> Value {
    json!({
        "mediaType": format!("application/vnd.oci.image.{kind}"),
        "digest": format!("sha256:{}", blob.sha256),
        "size": blob.size,
    })
}

fn apptainer_command() -> Command {
    let mut command = Command::new("apptainer");
    command.stdin(Stdio::null()).kill_on_drop(true);
    command
}

//! A SIF image, which Apptainer makes from an OCI layout.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Stdio;
use std::{fs, io};

use serde_json::json;
use tokio::process::Command;

use super::staging_for;
use crate::build::{self, Contents};
use crate::files;
use crate::host::Context;
use crate::host::docker::Image;
use crate::host::store::Store;
use crate::model::{Blob, Cause, Error, IoContext, Result, Sha256};

/// Proof that the program is there, taken before an image is built for it.
pub struct Apptainer(());

impl Apptainer {
    pub async fn find() -> Result<Self> {
        let fix = "install Apptainer; or run `cudabox export oci --out DIR`, and on the cluster \
                   `apptainer build image.sif oci:DIR`";
        match command().arg("--version").output().await {
            Ok(_) => Ok(Self(())),
            Err(error) => Err(Error::external(Cause::ToolUnavailable, format!("cannot run apptainer: {error}"), fix)),
        }
    }

    pub async fn convert(&self, context: &Context, image: &Image, out: &Path) -> Result<()> {
        let staging = staging_for(out)?;
        let contents = build::contents(context, image).await?;
        let layout = staging.path().join("layout");
        lay_out(&contents, &context.store, &layout).or_cannot("write", &layout)?;

        context.terminal.status("Converting", "the image with Apptainer");
        let _spinner = context.terminal.spinner("apptainer build");
        let mut build = command();
        // Relative names, since Apptainer reads a colon in a path as the start of a tag.
        build.current_dir(&staging).args(["build", "--disable-cache", "image.sif", "oci:layout"]);
        let output = build.output().await.or_cannot("run", "apptainer".as_ref())?;
        let said = String::from_utf8_lossy(&output.stderr);
        context.terminal.detail(&said);
        if !output.status.success() {
            let fix = "it unpacks the whole image first: if space ran out, point APPTAINER_TMPDIR at a larger disk";
            return Err(Error::external(Cause::Apptainer, "Apptainer cannot make the SIF", fix).with_output(&said));
        }
        fs::rename(staging.path().join("image.sif"), out).or_cannot("write", out)
    }
}

/// The layers are links into the store: compressing them for Apptainer to unpack would take minutes.
fn lay_out(contents: &Contents, store: &Store, folder: &Path) -> io::Result<()> {
    let blobs = folder.join("blobs/sha256");
    fs::create_dir_all(&blobs)?;
    let describe = |kind: &str, Blob { size, sha256 }: Blob| json!({"mediaType": format!("application/vnd.oci.image.{kind}"), "digest": format!("sha256:{sha256}"), "size": size});
    let put = |kind, bytes: &[u8]| {
        fs::write(blobs.join(Sha256::of(bytes).to_string()), bytes).map(|()| describe(kind, Blob::of(bytes)))
    };
    for id in contents.layers.iter().map(|layer| layer.sha256).collect::<BTreeSet<_>>() {
        files::link(&store.path(&id), &blobs.join(id.to_string()))?;
    }
    let layers: Vec<_> = contents.layers.iter().map(|layer| describe("layer.v1.tar", *layer)).collect();
    let manifest = json!({"schemaVersion": 2, "config": put("config.v1+json", &contents.config)?, "layers": layers});
    let index = json!({"schemaVersion": 2, "manifests": [put("manifest.v1+json", manifest.to_string().as_bytes())?]});
    fs::write(folder.join("index.json"), index.to_string())?;
    fs::write(folder.join("oci-layout"), r#"{"imageLayoutVersion": "1.0.0"}"#)
}

fn command() -> Command {
    let mut command = Command::new("apptainer");
    command.stdin(Stdio::null()).kill_on_drop(true);
    command
}

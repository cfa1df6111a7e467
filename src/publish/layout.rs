//! An image as an OCI layout: a folder with the very bytes that `publish` pushes.

use std::fs::{self, File};
use std::io::{self, BufReader};
use std::path::Path;

use super::manifest::{Digest, Index, Manifest};
use crate::build::Contents;
use crate::files::{self, write_atomically};
use crate::host::Context;
use crate::host::store::{Store, blocking};
use crate::model::{Blob, Error, Hashing, ImageRef, IoContext, Result};

const NAME: &str = "org.opencontainers.image.ref.name";
/// `docker load` names the image by this one.
const WHOLE_NAME: &str = "io.containerd.image.name";

/// Makes the layout, or adds to the one that is there. Its index is written last.
///
/// It gives the image's name in the layout: the tag of `name`, or all of `name` if another image has that tag.
pub async fn write_layout(
    context: &Context,
    contents: &Contents,
    name: &ImageRef,
    folder: &Path,
) -> Result<(Digest, String)> {
    let (marker, index_path, blobs) =
        (folder.join("oci-layout"), folder.join("index.json"), folder.join("blobs/sha256"));
    let not_a_layout =
        || Error::input(format!("{} exists, and is not an OCI layout", folder.display()), "name a new folder");
    if folder.exists() && !marker.exists() && !fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_none()) {
        return Err(not_a_layout());
    }
    let layers = super::each_compressed(context, contents, async |_, blob| Ok(blob)).await?;
    let manifest = Manifest::of_image(&contents.config, &layers);

    write_atomically(&marker, br#"{"imageLayoutVersion":"1.0.0"}"#)?;
    for bytes in [&contents.config, &manifest.bytes()] {
        write_atomically(&blobs.join(Blob::of(bytes).sha256.to_string()), bytes)?;
    }
    let store = context.store.clone();
    blocking(move || layers.iter().try_for_each(|layer| copy(&store, layer, &blobs.join(layer.sha256.to_string()))))
        .await?;

    let index: Index = match fs::read(&index_path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Index::default(),
        bytes => serde_json::from_slice(&bytes.or_cannot("read", &index_path)?).map_err(|_| not_a_layout())?,
    };
    let whole = name.as_str().parse().map_or(name.to_string(), |name: oci_client::Reference| name.whole());
    let annotations = || index.manifests.iter().map(|other| &other["annotations"]);
    let earlier = annotations().find(|other| other[WHOLE_NAME] == whole).and_then(|other| other[NAME].as_str());
    let is_taken = annotations().any(|other| other[NAME] == name.tag());
    let short = earlier.unwrap_or(if is_taken { name.as_str() } else { name.tag() }).to_owned();
    let mut entry = manifest.descriptor();
    entry.annotations.extend([(NAME.into(), short.clone()), (WHOLE_NAME.into(), whole)]);
    write_atomically(&index_path, &index.with(&entry, NAME))?;
    Ok((entry.digest, short))
}

fn copy(store: &Store, blob: &Blob, to: &Path) -> Result<()> {
    if Blob::of_file(to).is_ok_and(|there| there == *blob) {
        return Ok(());
    }
    let from = store.path(&blob.sha256);
    let mut reader = Hashing::new(File::open(&from).or_cannot("read", &from)?);
    let mut file = files::unfinished(to).or_cannot("write", to)?;
    io::copy(&mut BufReader::with_capacity(1 << 18, &mut reader), &mut file).or_cannot("write", to)?;
    if reader.hasher.blob() != *blob {
        return Err(store.damaged(blob, "a layer"));
    }
    file.persist(to).map(drop).map_err(io::Error::from).or_cannot("write", to)
}

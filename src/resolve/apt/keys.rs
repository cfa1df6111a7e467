//! Obtains the keys that sign apt repositories: the distro's, NVIDIA's and the user's own.

use std::fs;
use std::io::{self, Read};

use jiff::Timestamp;
use tracing::debug;

use super::repository::untrusted_index_error;
use super::{Mirrors, Repositories};
use crate::files;
use crate::formats::deb::{
    Keyring, Origin, ReleaseFile, distro_fingerprints, read_member, unverified_text,
};
use crate::host::Context;
use crate::host::store::Download;
use crate::model::facts::{Distro, DistroFamily};
use crate::model::{Cause, Error, LogError, RedactedUrl, Result};

const MAX_KEYRING_BYTES: u64 = 16 << 20;

impl Repositories<'_> {
    /// Returns the distro's signing keys, from its keyring package.
    ///
    /// That package is found through an unverified index, so only the keys with known fingerprints
    /// are trusted.
    ///
    /// `in_release` is the content of the `InRelease` file in `folder`.
    pub(super) async fn distro_keys(
        &self,
        folder: &RedactedUrl,
        in_release: &[u8],
    ) -> Result<Keyring> {
        let (origin, name) = match self.os.family {
            DistroFamily::Debian => (Origin::Debian, "debian-archive-keyring"),
            DistroFamily::Ubuntu => (Origin::Ubuntu, "ubuntu-keyring"),
        };
        // The keys are cached because finding their package means reading the whole index again.
        let cache_path = self
            .context
            .settings
            .cache
            .join(format!("keys-v1/{name}-{}", self.os.codename));
        let read_trusted_keys = |bytes: &[u8]| {
            Keyring::read(bytes).retain_fingerprints(distro_fingerprints(self.os.family))
        };
        let cached = if cache_path.exists() {
            fs::read(&cache_path).ok_or_log("read the cached keys")
        } else {
            None
        };
        let keys = read_trusted_keys(&cached.unwrap_or_default());
        let is_usable = keys.verify(in_release, Timestamp::now()).is_ok();
        debug!(hit = is_usable, "looked for {name} in the cache");
        if is_usable {
            return Ok(keys);
        }

        let release = unverified_text(in_release)
            .and_then(|text| ReleaseFile::parse(&text))
            .map_err(|why| untrusted_index_error(folder, why))?;
        let catalog = self
            .read_index(
                origin,
                folder,
                &release,
                &format!("main/binary-{}/", self.arch),
            )
            .await?;
        // Look up the keyring package in the index. `path` is relative to the mirror's root.
        let Some((path, size_and_hash)) = catalog
            .versions(name)
            .next()
            .and_then(|package| package.file)
        else {
            return Ok(Keyring::default());
        };
        let deb = self
            .context
            .store
            .read(&Download::new(
                size_and_hash,
                self.mirrors.root(origin).join(&path),
            ))
            .await?;
        let bytes = extract_archive_keyrings(&deb).map_err(|error| {
            untrusted_index_error(folder, format!("its {name} is unreadable: {error}"))
        })?;
        files::write_atomically(&cache_path, &bytes)?;
        Ok(read_trusted_keys(&bytes))
    }

    /// Returns the keys in the file that `CUDABOX_KEYRING` points to.
    pub(super) fn user_keys(&self) -> Result<Keyring> {
        let Some(path) = &self.context.settings.keyring else {
            return Ok(Keyring::default());
        };
        let invalid = |why: String| {
            Error::input(
                format!("CUDABOX_KEYRING ({}) {why}", path.display()),
                "point it at the output of `gpg --export`",
            )
        };
        let keys = Keyring::read(
            &fs::read(path).map_err(|error| invalid(format!("cannot be read: {error}")))?,
        );
        if keys.is_empty() {
            Err(invalid("holds no OpenPGP key".into()))
        } else {
            Ok(keys)
        }
    }
}

/// Downloads NVIDIA's signing key for `os`, and returns it in ASCII armour.
///
/// Returns `None` if the mirror lacks that key, which can happen if the mirror signs with its own
/// key.
pub async fn nvidia_key(
    context: &Context,
    mirrors: &Mirrors,
    os: &Distro,
) -> Result<Option<String>> {
    match context
        .store
        .fetch_latest(&mirrors.root(Origin::Nvidia).join(&os.key_file))
        .await
    {
        Err(error) if error.has_cause(Cause::NotOnMirror) => Ok(None),
        bytes => Ok(Keyring::read(&bytes?)
            .retain_fingerprints(&[&os.key_fingerprint])
            .armoured()),
    }
}

/// Extracts the `*-archive-keyring` files from a keyring package.
fn extract_archive_keyrings(deb: &[u8]) -> io::Result<Vec<u8>> {
    read_member(deb, "data.tar", |archive| {
        let mut bytes = Vec::new();
        for entry in tar::Archive::new(archive).entries()? {
            let entry = entry?;
            if entry
                .path()?
                .file_stem()
                .is_some_and(|stem| stem.to_string_lossy().ends_with("-archive-keyring"))
            {
                entry.take(MAX_KEYRING_BYTES).read_to_end(&mut bytes)?;
            }
        }
        Ok(bytes)
    })
}

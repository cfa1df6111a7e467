//! Downloads and verifies apt repositories.
//!
//! A trusted key signs the `Release` file, whose signed form is `InRelease`. That file lists the
//! hash of each index (a `Packages` file), and an index lists the hash of each deb. A catalog is
//! the package list of one apt index, in a form that is quick to search.

use futures::future::try_join_all;
use jiff::Timestamp;
use tracing::debug;

use super::{Catalog, Mirrors};
use crate::formats::deb::{Keyring, Origin, ReleaseFile};
use crate::formats::decompress;
use crate::host::Context;
use crate::host::store::{Download, run_blocking};
use crate::model::facts::{Arch, Distro};
use crate::model::{Cause, Error, Finding, RedactedUrl, Result};
use crate::plan::public_sources::{components, suites};
use crate::recipe::AptSource;

/// Reads the apt repositories for one OS release and architecture.
pub struct Repositories<'a> {
    pub context: &'a Context,
    pub mirrors: &'a Mirrors,
    pub os: &'static Distro,
    pub arch: Arch,
}

impl Repositories<'_> {
    /// Reads the distro's main, updates and security suites.
    pub async fn distro(&self) -> Result<Vec<Catalog>> {
        let [(origin, main_suite), updates, security] = suites(self.os);
        let folder = self.suite_folder(origin, &main_suite);
        let in_release = self
            .context
            .store
            .fetch_latest(&folder.join("InRelease"))
            .await?;
        let mut keys = self.user_keys()?;
        if keys.verify(&in_release, Timestamp::now()).is_err() {
            debug!("no key in CUDABOX_KEYRING signed {folder}, so the distro's keys are needed");
            keys.extend(self.distro_keys(&folder, &in_release).await?);
        }

        let read_updates = |(origin, suite)| self.read_update_suite(origin, suite, &keys);
        let (main, updates, mut security) = tokio::try_join!(
            self.read_suite(origin, &folder, &in_release, &keys),
            read_updates(updates),
            read_updates(security)
        )?;
        for catalog in &mut security {
            catalog.is_security = true;
        }
        Ok([main, updates, security].into_iter().flatten().collect())
    }

    fn suite_folder(&self, origin: Origin, suite: &str) -> RedactedUrl {
        self.mirrors.root(origin).join(&format!("dists/{suite}"))
    }

    /// Reads a suite of updates, or warns if the mirror does not have it.
    async fn read_update_suite(
        &self,
        origin: Origin,
        suite: String,
        keys: &Keyring,
    ) -> Result<Vec<Catalog>> {
        let folder = self.suite_folder(origin, &suite);
        match self
            .context
            .store
            .fetch_latest(&folder.join("InRelease"))
            .await
        {
            Err(error) if error.has_cause(Cause::NotOnMirror) => {
                let message = format!("the mirror has no {suite}, so its fixes are left out");
                self.context.terminal.emit(
                    Finding::warning(Cause::NotOnMirror, message).with_fix("use a complete mirror"),
                );
                Ok(Vec::new())
            }
            in_release => self.read_suite(origin, &folder, &in_release?, keys).await,
        }
    }

    /// Reads NVIDIA's repository. `key` is the one that [`super::nvidia_key`] returned.
    pub async fn nvidia(&self, key: Option<&str>) -> Result<Catalog> {
        let folder = self.mirrors.root(Origin::Nvidia);
        let mut keys = self.user_keys()?;
        keys.extend(Keyring::read(key.unwrap_or_default().as_bytes()));
        let release = self.verify_release(
            folder,
            &self
                .context
                .store
                .fetch_latest(&folder.join("InRelease"))
                .await?,
            &keys,
        )?;
        // The subfolder is empty because NVIDIA's only index is next to its `InRelease` file.
        self.read_index(Origin::Nvidia, folder, &release, "").await
    }

    /// Reads one of the recipe's `apt-sources`. Returns its key in ASCII armour, and its packages.
    pub async fn recipe_source(&self, source: &AptSource) -> Result<(String, Vec<Catalog>)> {
        let fix = format!(
            "check the `url`, `suite`, `key` and `key-url` of the apt source `{}`",
            source.name
        );
        let with_fix = |mut error: Error| {
            error.finding.fix = fix.clone();
            error
        };
        let refuse = |message: String| Error::refused(Cause::UntrustedIndex, message, &fix);

        let fingerprint = source.fingerprint.as_str();
        let mut keys = self.user_keys()?.retain_fingerprints(&[fingerprint]);
        if keys.is_empty() {
            let downloaded = self
                .context
                .store
                .fetch_latest(&source.key_url)
                .await
                .map_err(with_fix)?;
            keys = Keyring::read(&downloaded).retain_fingerprints(&[fingerprint]);
        }
        let key = keys
            .armoured()
            .ok_or_else(|| refuse(format!("{} has no key {fingerprint}", source.key_url)))?;

        // A suite that ends with a slash is a flat repository, which has one index and no
        // components.
        let (folder, subfolders) = match source.suite.strip_suffix('/') {
            Some(flat) => (
                source.url.join(flat.trim_start_matches('/')),
                vec![String::new()],
            ),
            None => {
                let subfolders = source
                    .components
                    .iter()
                    .map(|component| format!("{component}/binary-{}/", self.arch));
                (
                    source.url.join(&format!("dists/{}", source.suite)),
                    subfolders.collect(),
                )
            }
        };
        let in_release = self
            .context
            .store
            .fetch_latest(&folder.join("InRelease"))
            .await
            .map_err(with_fix)?;
        let release = self
            .verify_release(&folder, &in_release, &keys)
            .map_err(with_fix)?;
        if let Some(subfolder) = subfolders
            .iter()
            .find(|subfolder| release.packages(subfolder).is_none())
        {
            return Err(refuse(format!("{folder} has no {subfolder}Packages")));
        }
        let catalogs = subfolders
            .iter()
            .map(|subfolder| self.read_index(Origin::Recipe, &folder, &release, subfolder));
        Ok((key, try_join_all(catalogs).await?))
    }

    /// Reads every component of a suite. `in_release` is the suite's `InRelease` file.
    async fn read_suite(
        &self,
        origin: Origin,
        folder: &RedactedUrl,
        in_release: &[u8],
        keys: &Keyring,
    ) -> Result<Vec<Catalog>> {
        let release = self.verify_release(folder, in_release, keys)?;
        if let Some(codename) = release
            .codename
            .as_ref()
            .filter(|codename| !codename.starts_with(&self.os.codename))
        {
            return Err(untrusted_index_error(
                folder,
                format!("it is for {codename}, not {}", self.os.codename),
            ));
        }
        let subfolders: Vec<_> = components(self.os.family)
            .iter()
            .map(|component| format!("{component}/binary-{}/", self.arch))
            .collect();
        try_join_all(
            subfolders
                .iter()
                .map(|subfolder| self.read_index(origin, folder, &release, subfolder)),
        )
        .await
    }

    /// Checks the signature and the expiry date of an `InRelease` file, and parses it.
    fn verify_release(
        &self,
        folder: &RedactedUrl,
        in_release: &[u8],
        keys: &Keyring,
    ) -> Result<ReleaseFile> {
        let now = Timestamp::now();
        let release = keys
            .verify(in_release, now)
            .and_then(|text| ReleaseFile::parse(&text))
            .map_err(|why| untrusted_index_error(folder, why))?;
        // A snapshot is old by design, and an offline run cannot fetch a newer file.
        let allows_expired = self.mirrors.is_snapshot || self.context.http.is_offline();
        match release.valid_until {
            Some(expiry) if expiry < now && !allows_expired => {
                let message = format!("the index at {folder} expired on {}", expiry.strftime("%F"));
                Err(Error::external(
                    Cause::UntrustedIndex,
                    message,
                    "check this machine's clock, or use a mirror that is up to date",
                ))
            }
            _ => Ok(release),
        }
    }

    /// Reads the `Packages` file in `subfolder`, from the cache if possible. `subfolder` is empty
    /// for a flat repository such as NVIDIA's, and otherwise ends with `/`. The result is empty if
    /// `release` does not list that file.
    pub(super) async fn read_index(
        &self,
        origin: Origin,
        folder: &RedactedUrl,
        release: &ReleaseFile,
        subfolder: &str,
    ) -> Result<Catalog> {
        let arch = self.arch;
        let Some((name, size_and_hash)) = release.packages(subfolder) else {
            return Ok(Catalog::of(&[], origin, arch));
        };
        let cache_path = Catalog::path(&self.context.settings.cache, &size_and_hash.sha256, arch);
        let path = cache_path.clone();
        let cached = run_blocking(move || Catalog::open(&path, origin, arch)).await;
        debug!(
            key = %size_and_hash.sha256,
            hit = cached.is_some(),
            "looked for the catalog of {name} in the cache"
        );
        if let Some(catalog) = cached {
            return Ok(catalog);
        }

        let read = async |path: &str| {
            self.context
                .store
                .read(&Download::new(size_and_hash, folder.join(path)))
                .await
        };
        let path_by_hash = format!("{subfolder}by-hash/SHA256/{}", size_and_hash.sha256);
        let bytes = match read(if release.serves_by_hash {
            &path_by_hash
        } else {
            &name
        })
        .await
        {
            Err(error) if release.serves_by_hash && error.has_cause(Cause::NotOnMirror) => {
                debug!("the mirror does not serve {name} by hash");
                read(&name).await?
            }
            bytes => bytes?,
        };
        let address = folder.join(&name);
        let parse = move || {
            let text = decompress(&name, bytes.as_slice()).map_err(|error| error.to_string())?;
            Catalog::parse(text, origin, arch).inspect(|catalog| catalog.save(&cache_path))
        };
        run_blocking(parse).await.map_err(|why| {
            Error::external(
                Cause::UntrustedIndex,
                format!("cannot read {address}: {why}"),
                "use another mirror",
            )
        })
    }
}

pub(super) fn untrusted_index_error(folder: &RedactedUrl, why: String) -> Error {
    let fix = "check the mirror's address; if it signs with its own key, put that key in a file \
        and set CUDABOX_KEYRING";
    Error::external(
        Cause::UntrustedIndex,
        format!("the index at {folder} cannot be trusted: {why}"),
        fix,
    )
}

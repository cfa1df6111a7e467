//! Reads repositories: the signature vouches for `Release`, that for the indexes, and they for each deb.

use std::fs;
use std::io::{self, Read};

use futures::future::try_join_all;
use jiff::Timestamp;

use super::{Catalog, Mirrors};
use crate::formats::deb::{Keyring, Origin, Release, distro_fingerprints, read_member, unverified_text};
use crate::formats::decompress;
use crate::host::Context;
use crate::host::store::{Download, blocking};
use crate::model::facts::{Arch, Distro, Family};
use crate::model::{Cause, Error, Finding, RedactedUrl, Result};
use crate::plan::public_sources::{components, suites};
use crate::recipe::AptSource;

pub struct Repositories<'a> {
    pub context: &'a Context,
    pub mirrors: &'a Mirrors,
    pub os: &'static Distro,
    pub arch: Arch,
}

impl Repositories<'_> {
    pub async fn distro(&self) -> Result<Vec<Catalog>> {
        let [main, updates, security] = suites(self.os)
            .map(|(origin, suite)| (origin, self.mirrors.root(origin).join(&format!("dists/{suite}")), suite));
        let signed = self.context.store.latest(&main.1.join("InRelease")).await?;
        let mut keys = self.own_keys()?;
        if keys.verify(&signed, Timestamp::now()).is_err() {
            keys.extend(self.distro_keys(&main.1, &signed).await?);
        }
        let keys = &keys;
        let updates = [updates, security].map(|(origin, folder, suite)| async move {
            match self.context.store.latest(&folder.join("InRelease")).await {
                Err(error) if error.is(Cause::NotOnMirror) => {
                    let warning = Finding::warning(
                        Cause::NotOnMirror,
                        format!("the mirror has no {suite}, so its fixes are left out"),
                    );
                    self.context.terminal.emit(warning.fix("use a complete mirror"));
                    Ok(Vec::new())
                }
                signed => self.suite(origin, &folder, &signed?, keys).await,
            }
        });
        let (main, updates) = tokio::try_join!(self.suite(main.0, &main.1, &signed, keys), try_join_all(updates))?;
        Ok(main.into_iter().chain(updates.into_iter().flatten()).collect())
    }

    /// `key` is NVIDIA's own, from [`nvidia_key`].
    pub async fn nvidia(&self, key: Option<&str>) -> Result<Catalog> {
        let folder = self.mirrors.root(Origin::Nvidia);
        let mut keys = self.own_keys()?;
        keys.extend(Keyring::read(key.unwrap_or_default().as_bytes()));
        let release = self.verified(folder, &self.context.store.latest(&folder.join("InRelease")).await?, &keys)?;
        self.index(Origin::Nvidia, folder, &release, "").await
    }

    /// One of the recipe's own, and its key, armoured.
    pub async fn of_recipe(&self, source: &AptSource) -> Result<(String, Vec<Catalog>)> {
        let (name, fingerprint) = (&source.name, [source.fingerprint.as_str()]);
        let mut keys = self.own_keys()?.only(&fingerprint);
        let blame = |mut error: Error| {
            error.finding.fix = format!("check the `url`, `suite`, `key` and `key-url` of the apt source `{name}`");
            error
        };
        if keys.is_empty() {
            keys = Keyring::read(&self.context.store.latest(&source.key_url).await.map_err(blame)?).only(&fingerprint);
        }
        let wrong = |message: String| blame(Error::refused(Cause::UntrustedIndex, message, ""));
        let key = keys.armoured().ok_or_else(|| wrong(format!("{} has no key {}", source.key_url, fingerprint[0])))?;
        let (folder, indexes) = match source.suite.strip_suffix('/') {
            Some(flat) => (source.url.join(flat.trim_start_matches('/')), vec![String::new()]),
            None => {
                let indexes = source.components.iter().map(|component| format!("{component}/binary-{}/", self.arch));
                (source.url.join(&format!("dists/{}", source.suite)), indexes.collect())
            }
        };
        let signed = self.context.store.latest(&folder.join("InRelease")).await.map_err(blame)?;
        let release = self.verified(&folder, &signed, &keys).map_err(blame)?;
        if let Some(index) = indexes.iter().find(|index| release.packages(index).is_none()) {
            return Err(wrong(format!("{folder} has no {index}Packages")));
        }
        Ok((key, try_join_all(indexes.iter().map(|index| self.index(Origin::Recipe, &folder, &release, index))).await?))
    }

    async fn suite(&self, origin: Origin, folder: &RedactedUrl, signed: &[u8], keys: &Keyring) -> Result<Vec<Catalog>> {
        let release = self.verified(folder, signed, keys)?;
        if let Some(codename) = release.codename.as_ref().filter(|codename| !codename.starts_with(&self.os.codename)) {
            return Err(untrusted(folder, format!("it is for {codename}, not {}", self.os.codename)));
        }
        let indexes: Vec<_> =
            components(self.os.family).iter().map(|component| format!("{component}/binary-{}/", self.arch)).collect();
        try_join_all(indexes.iter().map(|index| self.index(origin, folder, &release, index))).await
    }

    fn verified(&self, folder: &RedactedUrl, signed: &[u8], keys: &Keyring) -> Result<Release> {
        let now = Timestamp::now();
        let release =
            keys.verify(signed, now).and_then(|text| Release::parse(&text)).map_err(|why| untrusted(folder, why))?;
        let may_be_old = self.mirrors.is_snapshot || self.context.http.is_offline();
        match release.valid_until {
            Some(end) if end < now && !may_be_old => {
                let message = format!("the index at {folder} expired on {}", end.strftime("%F"));
                Err(Error::external(
                    Cause::UntrustedIndex,
                    message,
                    "check this machine's clock, or use a mirror that is up to date",
                ))
            }
            _ => Ok(release),
        }
    }

    async fn index(&self, origin: Origin, folder: &RedactedUrl, release: &Release, index: &str) -> Result<Catalog> {
        let arch = self.arch;
        let Some((name, blob)) = release.packages(index) else { return Ok(Catalog::of(&[], origin, arch)) };
        let kept = Catalog::path(&self.context.settings.cache, &blob.sha256, arch);
        let path = kept.clone();
        if let Some(catalog) = blocking(move || Catalog::open(&path, origin, arch)).await {
            return Ok(catalog);
        }
        let read = async |path: &str| self.context.store.read(&Download::new(blob, folder.join(path))).await;
        let by_hash = format!("{index}by-hash/SHA256/{}", blob.sha256);
        let bytes = match read(if release.by_hash { &by_hash } else { &name }).await {
            Err(error) if release.by_hash && error.is(Cause::NotOnMirror) => read(&name).await?,
            bytes => bytes?,
        };
        let address = folder.join(&name);
        let parse = move || {
            let text = decompress(&name, bytes.as_slice()).map_err(|error| error.to_string())?;
            Catalog::parse(text, origin, arch).inspect(|catalog| catalog.keep(&kept))
        };
        blocking(parse).await.map_err(|why| {
            Error::external(Cause::UntrustedIndex, format!("cannot read {address}: {why}"), "use another mirror")
        })
    }

    /// The distro's keys, from its keyring package. Nothing on the way there is trusted but the fingerprints.
    async fn distro_keys(&self, folder: &RedactedUrl, signed: &[u8]) -> Result<Keyring> {
        let (origin, name) = match self.os.family {
            Family::Debian => (Origin::Debian, "debian-archive-keyring"),
            Family::Ubuntu => (Origin::Ubuntu, "ubuntu-keyring"),
        };
        // Kept because finding the package means reading the whole index once more.
        let kept = self.context.settings.cache.join(format!("keys-v1/{name}-{}", self.os.codename));
        let pinned = |bytes: &[u8]| Keyring::read(bytes).only(distro_fingerprints(self.os.family));
        let keys = pinned(&fs::read(&kept).unwrap_or_default());
        if keys.verify(signed, Timestamp::now()).is_ok() {
            return Ok(keys);
        }
        let release =
            unverified_text(signed).and_then(|text| Release::parse(&text)).map_err(|why| untrusted(folder, why))?;
        let catalog = self.index(origin, folder, &release, &format!("main/binary-{}/", self.arch)).await?;
        let Some((path, blob)) = catalog.versions(name).next().and_then(|package| package.file) else {
            return Ok(Keyring::default());
        };
        let deb = self.context.store.read(&Download::new(blob, self.mirrors.root(origin).join(&path))).await?;
        let bytes =
            archive_keyring(&deb).map_err(|error| untrusted(folder, format!("its {name} is unreadable: {error}")))?;
        crate::files::write_atomically(&kept, &bytes)?;
        Ok(pinned(&bytes))
    }

    fn own_keys(&self) -> Result<Keyring> {
        let Some(path) = &self.context.settings.keyring else { return Ok(Keyring::default()) };
        let wrong = |why: String| {
            Error::input(
                format!("CUDABOX_KEYRING ({}) {why}", path.display()),
                "point it at the output of `gpg --export`",
            )
        };
        let keys = Keyring::read(&fs::read(path).map_err(|error| wrong(format!("cannot be read: {error}")))?);
        if keys.is_empty() { Err(wrong("holds no OpenPGP key".into())) } else { Ok(keys) }
    }
}

/// NVIDIA's key for this release, armoured, unless the mirror signs for itself and lacks it.
pub async fn nvidia_key(context: &Context, mirrors: &Mirrors, os: &Distro) -> Result<Option<String>> {
    match context.store.latest(&mirrors.root(Origin::Nvidia).join(&os.key_file)).await {
        Err(error) if error.is(Cause::NotOnMirror) => Ok(None),
        bytes => Ok(Keyring::read(&bytes?).only(&[&os.key_fingerprint]).armoured()),
    }
}

fn archive_keyring(deb: &[u8]) -> io::Result<Vec<u8>> {
    read_member(deb, "data.tar", |archive| {
        let mut bytes = Vec::new();
        for entry in tar::Archive::new(archive).entries()? {
            let entry = entry?;
            if entry.path()?.file_stem().is_some_and(|stem| stem.to_string_lossy().ends_with("-archive-keyring")) {
                entry.take(16 << 20).read_to_end(&mut bytes)?;
            }
        }
        Ok(bytes)
    })
}

fn untrusted(folder: &RedactedUrl, why: String) -> Error {
    let fix = "check the mirror's address; if it signs for itself, put its key in a file and set CUDABOX_KEYRING";
    Error::external(Cause::UntrustedIndex, format!("the index at {folder} cannot be trusted: {why}"), fix)
}

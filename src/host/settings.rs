//! Where packages come from. This belongs to the machine, never to a recipe or a lock.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use etcetera::BaseStrategy;

use crate::files;
use crate::model::upstream::{
    DEBIAN_SNAPSHOTS, NVIDIA_DOWNLOADS, NVIDIA_REPOSITORIES, PYTHON_DOWNLOADS, SAMPLES_DOWNLOADS, TORCH_INDEX,
    UBUNTU_SNAPSHOTS,
};
use crate::model::{Error, Ident, RedactedUrl, Result, Span, listed, torch_variant_of};

/// How the key of a further Python index starts.
const INDEX: &str = "index-";

const KEYS: [&str; 12] = [
    "cache",
    "nvidia-mirror",
    "nvidia-downloads",
    "ubuntu-mirror",
    "debian-mirror",
    "ubuntu-snapshots",
    "debian-snapshots",
    "python-index",
    "python-downloads",
    "samples-downloads",
    "torch-index",
    "keyring",
];

#[derive(Clone, Debug)]
pub struct Settings {
    pub cache: PathBuf,
    pub nvidia_mirror: RedactedUrl,
    pub nvidia_downloads: RedactedUrl,
    pub ubuntu_mirror: Option<RedactedUrl>,
    pub debian_mirror: Option<RedactedUrl>,
    pub ubuntu_snapshots: RedactedUrl,
    pub debian_snapshots: RedactedUrl,
    pub python_index: Option<RedactedUrl>,
    pub python_downloads: RedactedUrl,
    pub samples_downloads: RedactedUrl,
    pub torch_index: RedactedUrl,
    pub keyring: Option<PathBuf>,
    /// Further Python indexes of the file, by role.
    indexes: BTreeMap<String, RedactedUrl>,
}

impl Settings {
    pub fn load() -> Result<Self> {
        let folders = etcetera::choose_base_strategy().ok();
        let default_file = folders.as_ref().map(|folders| folders.config_dir().join("cudabox/config.toml"));
        let path = variable("config").map(|text| expanded("config", &text)).transpose()?;
        let path = path.or(default_file.filter(|path| path.exists()));
        let file = path.as_deref().map(read_file).transpose()?.unwrap_or_default();

        let path_of = |key: &str| match (variable(key), file.get(key).zip(path.as_deref())) {
            (Some(text), _) => expanded(key, &text).map(Some),
            (None, Some((text, path))) => Ok(Some(files::folder_of(path).join(expanded(key, text)?))),
            (None, None) => Ok(None),
        };
        let address = |key: &str| -> Result<Option<RedactedUrl>> {
            let wrong = |why| {
                let message = format!("the setting `{key}` ({}) {why}", variable_name(key));
                Error::input(message, "give a full http:// or https:// address")
            };
            variable(key).or(file.get(key).cloned()).map(|text| text.parse().map_err(wrong)).transpose()
        };
        let address_or = |key, default| Ok::<_, Error>(address(key)?.unwrap_or_else(|| RedactedUrl::known(default)));
        let cache = path_of("cache")?.or(folders.map(|folders| folders.cache_dir().join("cudabox")));
        let roles = file.keys().filter(|key| key.starts_with(INDEX));
        let indexes = roles.filter_map(|key| address(key).transpose().map(|it| Ok((variable_name(key), it?))));
        Ok(Self {
            indexes: indexes.collect::<Result<_>>()?,
            cache: cache
                .and_then(|path| std::path::absolute(path).ok())
                .ok_or_else(|| Error::input("this user has no home folder", "set CUDABOX_CACHE"))?,
            nvidia_mirror: address_or("nvidia-mirror", NVIDIA_REPOSITORIES)?,
            nvidia_downloads: address_or("nvidia-downloads", NVIDIA_DOWNLOADS)?,
            ubuntu_mirror: address("ubuntu-mirror")?,
            debian_mirror: address("debian-mirror")?,
            ubuntu_snapshots: address_or("ubuntu-snapshots", UBUNTU_SNAPSHOTS)?,
            debian_snapshots: address_or("debian-snapshots", DEBIAN_SNAPSHOTS)?,
            python_index: address("python-index")?,
            python_downloads: address_or("python-downloads", PYTHON_DOWNLOADS)?,
            samples_downloads: address_or("samples-downloads", SAMPLES_DOWNLOADS)?,
            torch_index: address_or("torch-index", TORCH_INDEX)?,
            keyring: path_of("keyring")?,
        })
    }

    /// The folder that records what the user has allowed recipes to use outside their projects.
    pub fn grants_folder(&self) -> PathBuf {
        self.cache.join("trusted")
    }

    /// The address of the Python index that a recipe calls `role`.
    pub fn index(&self, role: &Ident) -> Result<RedactedUrl> {
        let key = format!("{INDEX}{role}");
        let wrong = |why: String| {
            let fix = format!("set {} to its address, or `{key}` in the settings file", variable_name(&key));
            Error::input(format!("the index `{role}` {why}"), fix)
        };
        if let Some(text) = variable(&key) {
            return text.parse().map_err(wrong);
        }
        let of_torch = || torch_variant_of(role).map(|variant| self.torch_index.join(variant));
        let address = self.indexes.get(&variable_name(&key)).cloned().or_else(of_torch);
        address.ok_or_else(|| wrong("has no address here".into()))
    }
}

/// A setting's path, with `~` and variables put in, since no shell has read a file or a quoted value.
fn expanded(key: &str, text: &str) -> Result<PathBuf> {
    let wrong = |why: String| {
        Error::input(format!("the setting `{key}` ({}) {why}", variable_name(key)), "write the path in full")
    };
    let text = shellexpand::env(text).map_err(|error| wrong(format!("names ${}, which is not set", error.var_name)))?;
    files::typed_path(&text).map_err(wrong)
}

pub fn index_variable(role: &Ident) -> String {
    variable_name(&format!("{INDEX}{role}"))
}

pub fn secret_variable(name: &Ident) -> String {
    variable_name(&format!("secret-{name}"))
}

/// The names of the secrets that this process's variables give.
pub fn secrets_in_environment() -> impl Iterator<Item = Ident> {
    let start = variable_name("secret-");
    std::env::vars_os().filter_map(move |(name, _)| name.to_str()?.strip_prefix(&start)?.to_lowercase().parse().ok())
}

fn variable_name(key: &str) -> String {
    format!("CUDABOX_{}", key.to_uppercase().replace(['-', '.'], "_"))
}

fn variable(key: &str) -> Option<String> {
    std::env::var(variable_name(key)).ok().filter(|value| !value.is_empty())
}

/// Errors give the line but do not show it: it may hold a password.
fn read_file(path: &Path) -> Result<BTreeMap<String, String>> {
    let source = files::read_source(path, 1 << 20)?;
    let written: BTreeMap<String, String> = toml::from_str(&source.text).map_err(|error| {
        let line = Span { source: source.clone(), range: error.span().unwrap_or_default() }.line();
        Error::input(
            format!("{}, line {line}: {}", source.name, error.message()),
            "write each setting as key = \"value\"",
        )
    })?;
    let mut settings = BTreeMap::new();
    for (key, value) in written {
        let name = key.to_lowercase().replace('_', "-").trim_start_matches("cudabox-").to_owned();
        if !KEYS.contains(&name.as_str()) && !name.starts_with(INDEX) {
            let fix = format!("the settings are {}", listed(KEYS.into_iter().chain(["index-ROLE"]), "and"));
            return Err(Error::input(format!("{} has an unknown setting `{key}`", source.name), fix));
        }
        if settings.insert(name.clone(), value).is_some() {
            return Err(Error::input(format!("{} gives `{name}` twice", source.name), "keep one of the two"));
        }
    }
    Ok(settings)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: impl AsRef<[u8]>) -> Result<BTreeMap<String, String>> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        read_file(file.path())
    }

    #[test]
    fn the_file_is_read_as_people_save_it() {
        let expected = BTreeMap::from([("debian-mirror".to_owned(), "http://m.test".to_owned())]);
        let windows = "\u{feff}# ours\r\n\r\nDebian_Mirror='http://m.test'\r\n";
        assert_eq!(read(windows).unwrap(), expected);
        assert_eq!(read(windows.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()).unwrap(), expected);
        assert_eq!(read("CUDABOX_DEBIAN_MIRROR = \"http://m.test\"").unwrap(), expected);
    }

    #[test]
    fn mistakes_are_named_without_showing_a_password() {
        for (text, words) in [
            ("\npython-index = https://me:hunter2@m.test", "line 2"),
            ("python-indx = 'https://me:hunter2@m.test'", "unknown setting `python-indx`"),
            ("[mirrors]\ndebian = 'https://me:hunter2@m.test'", "line 1"),
            ("torch-index = 'https://me:hunter2@m.test'\ntorch_index = 'b'", "`torch-index` twice"),
        ] {
            let said = format!("{:?}", read(text).unwrap_err());
            assert!(said.contains(words) && !said.contains("hunter2"), "{said}");
        }
    }
}

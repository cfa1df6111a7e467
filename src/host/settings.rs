//! Reads the user's settings from `CUDABOX_*` variables and the settings file.
//!
//! Settings choose the package mirrors and the cache folder. They belong to the machine, so they
//! are never written to a recipe (the user's YAML description of an image) or to its lock file.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use etcetera::BaseStrategy;
use tracing::debug;

use super::condarc;
use crate::files;
use crate::model::conda::ChannelName;
use crate::model::upstream::{
    DEBIAN_SNAPSHOTS, GITHUB_API, NVIDIA_DOWNLOADS, NVIDIA_REPOSITORIES, PYTHON_DOWNLOADS,
    SAMPLES_DOWNLOADS, TORCH_INDEX, UBUNTU_SNAPSHOTS,
};
use crate::model::{
    Error, Ident, LogError, RedactedUrl, Result, Span, join_words, torch_variant_of,
};

/// The prefix of the settings that name additional Python indexes.
const INDEX_PREFIX: &str = "index-";

/// The prefix of the settings that give the address of one conda channel.
const CHANNEL_PREFIX: &str = "channel-";

const KEYS: [&str; 15] = [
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
    "conda-mirror",
    "github-api",
    "keyring",
    "shared-cache",
];

/// The settings in effect. `docs/reference/settings.md` describes each one.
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
    conda_mirror: Option<RedactedUrl>,
    pub github_api: RedactedUrl,
    pub keyring: Option<PathBuf>,
    /// The registry repository that holds a team's compiled wheels, as the user wrote it.
    pub shared_cache: Option<String>,
    /// The Python indexes and conda channels in the settings file, by the name of their variable.
    indexes: BTreeMap<String, RedactedUrl>,
}

impl Settings {
    /// Loads the settings. A variable overrides the same key in the file.
    pub fn load() -> Result<Self> {
        let folders = etcetera::choose_base_strategy().ok_or_log("find the home folder");
        let default_file = folders
            .as_ref()
            .map(|folders| folders.config_dir().join("cudabox/config.toml"));
        let settings_file = setting_from_env("config")
            .map(|text| expand_path("config", &text))
            .transpose()?;
        let settings_file = settings_file.or(default_file.filter(|path| path.exists()));
        debug!(file = ?settings_file, "loading the settings");
        let file_settings = settings_file
            .as_deref()
            .map(read_file)
            .transpose()?
            .unwrap_or_default();

        // A relative path in the settings file is relative to that file's folder.
        let path_setting = |key: &str| match (
            setting_from_env(key),
            file_settings.get(key).zip(settings_file.as_deref()),
        ) {
            (Some(text), _) => expand_path(key, &text).map(Some),
            (None, Some((text, settings_file))) => Ok(Some(
                files::folder_of(settings_file).join(expand_path(key, text)?),
            )),
            (None, None) => Ok(None),
        };
        let url_setting = |key: &str| -> Result<Option<RedactedUrl>> {
            let invalid = |problem| {
                let message = format!("the setting `{key}` ({}) {problem}", variable_name(key));
                Error::input(message, "give a full http:// or https:// address")
            };
            setting_from_env(key)
                .or(file_settings.get(key).cloned())
                .map(|text| text.parse().map_err(invalid))
                .transpose()
        };
        let url_setting_or = |key, default| {
            Ok::<_, Error>(url_setting(key)?.unwrap_or_else(|| RedactedUrl::from_trusted(default)))
        };
        let cache =
            path_setting("cache")?.or(folders.map(|folders| folders.cache_dir().join("cudabox")));
        let mut indexes = BTreeMap::new();
        for key in file_settings.keys().filter(|key| names_a_source(key)) {
            if let Some(url) = url_setting(key)? {
                indexes.insert(variable_name(key), url);
            }
        }
        let cache = cache
            .and_then(|path| std::path::absolute(path).ok_or_log("resolve the cache folder"))
            .ok_or_else(|| Error::input("this user has no home folder", "set CUDABOX_CACHE"))?;
        debug!(folder = %cache.display(), "using the cache");

        Ok(Self {
            indexes,
            cache,
            nvidia_mirror: url_setting_or("nvidia-mirror", NVIDIA_REPOSITORIES)?,
            nvidia_downloads: url_setting_or("nvidia-downloads", NVIDIA_DOWNLOADS)?,
            ubuntu_mirror: url_setting("ubuntu-mirror")?,
            debian_mirror: url_setting("debian-mirror")?,
            ubuntu_snapshots: url_setting_or("ubuntu-snapshots", UBUNTU_SNAPSHOTS)?,
            debian_snapshots: url_setting_or("debian-snapshots", DEBIAN_SNAPSHOTS)?,
            python_index: url_setting("python-index")?,
            python_downloads: url_setting_or("python-downloads", PYTHON_DOWNLOADS)?,
            samples_downloads: url_setting_or("samples-downloads", SAMPLES_DOWNLOADS)?,
            torch_index: url_setting_or("torch-index", TORCH_INDEX)?,
            conda_mirror: url_setting("conda-mirror")?,
            github_api: url_setting_or("github-api", GITHUB_API)?,
            keyring: path_setting("keyring")?,
            shared_cache: setting_from_env("shared-cache")
                .or(file_settings.get("shared-cache").cloned())
                .filter(|text| !text.trim().is_empty()),
        })
    }

    /// Returns the folder that records grants. A grant is the user's permission for a recipe to use
    /// something outside its project folder.
    pub fn grants_folder(&self) -> PathBuf {
        self.cache.join("trusted")
    }

    /// Returns the folder that holds the home folder of each project's containers.
    pub fn homes_folder(&self) -> PathBuf {
        self.cache.join("homes-v1")
    }

    /// Returns the folder of the models that containers have downloaded, by library.
    pub fn models_folder(&self) -> PathBuf {
        self.cache.join("models-v1")
    }

    /// Returns the folder of the small files that are mounted in containers.
    pub fn container_files_folder(&self) -> PathBuf {
        self.cache.join("container-files")
    }

    /// Returns the URL of a Python index. `role` is the name that a recipe uses for the index: the
    /// role `corp` is looked up in the setting `index-corp`.
    pub fn index(&self, role: &Ident) -> Result<RedactedUrl> {
        let key = format!("{INDEX_PREFIX}{role}");
        let invalid = |problem: String| {
            let fix = format!(
                "set {} to its address, or `{key}` in the settings file",
                variable_name(&key)
            );
            Error::input(format!("the index `{role}` {problem}"), fix)
        };
        if let Some(text) = setting_from_env(&key) {
            return text.parse().map_err(invalid);
        }
        // A role such as `pytorch-cu128` needs no setting. It defaults to the folder `cu128` of
        // PyTorch's index.
        let torch_index = || torch_variant_of(role).map(|variant| self.torch_index.join(variant));
        let address = self
            .indexes
            .get(&variable_name(&key))
            .cloned()
            .or_else(torch_index);
        address.ok_or_else(|| invalid("has no address in the settings".into()))
    }

    /// Returns the URL of a conda channel. It prints without its password or token.
    pub fn channel(&self, channel: &ChannelName) -> Result<RedactedUrl> {
        let variable = channel.setting_name();
        let own_setting = match std::env::var(&variable) {
            Ok(text) if !text.is_empty() => Some(text.parse().map_err(|problem| {
                let fix = "give a full http:// or https:// address";
                Error::input(format!("the setting {variable} {problem}"), fix)
            })?),
            _ => self.indexes.get(&variable).cloned(),
        };
        let mirror = self
            .conda_mirror
            .as_ref()
            .filter(|_| !channel.is_anacondas());
        let on_mirror = mirror.map(|mirror| mirror.join(channel.as_str()));
        let address = match own_setting.or(channel.own_url()).or(on_mirror) {
            Some(address) => Some(address),
            None => condarc::address_of(channel)?.or(channel.public_url()),
        };
        let address = address.ok_or_else(|| {
            Error::input(
                format!("the channel `{channel}` is subject to Anaconda's terms of service"),
                format!(
                    "list the other channels as `conda.channels`, \
                     or accept the terms by setting {variable} to the channel's address"
                ),
            )
        })?;
        Ok(address.hiding_conda_token())
    }
}

/// Returns whether a key gives the address of a Python index or of a conda channel.
fn names_a_source(key: &str) -> bool {
    key.starts_with(INDEX_PREFIX) || key.starts_with(CHANNEL_PREFIX)
}

/// Expands `~` and variables in a setting's path, because no shell does so for a value that is
/// quoted or comes from the file.
fn expand_path(key: &str, text: &str) -> Result<PathBuf> {
    let invalid = |problem: String| {
        Error::input(
            format!("the setting `{key}` ({}) {problem}", variable_name(key)),
            "write the path in full",
        )
    };
    let text = shellexpand::env(text)
        .map_err(|error| invalid(format!("names ${}, which is not set", error.var_name)))?;
    files::expand_home(&text).map_err(invalid)
}

/// Returns the name of the variable that sets the URL of a Python index. `role` is the recipe's
/// name for the index, so `corp` gives `CUDABOX_INDEX_CORP`.
pub fn index_variable(role: &Ident) -> String {
    variable_name(&format!("{INDEX_PREFIX}{role}"))
}

/// Returns the name of the variable that supplies a secret.
pub fn secret_variable(name: &Ident) -> String {
    variable_name(&format!("secret-{name}"))
}

/// Returns the names of the secrets that `CUDABOX_SECRET_*` variables supply.
pub fn secrets_in_environment() -> impl Iterator<Item = Ident> {
    let prefix = variable_name("secret-");
    std::env::vars_os().filter_map(move |(name, _)| {
        name.to_str()?
            .strip_prefix(&prefix)?
            .to_lowercase()
            .parse()
            .ok()
    })
}

fn variable_name(key: &str) -> String {
    format!("CUDABOX_{}", key.to_uppercase().replace(['-', '.'], "_"))
}

fn setting_from_env(key: &str) -> Option<String> {
    std::env::var(variable_name(key))
        .ok()
        .filter(|value| !value.is_empty())
}

/// Parses the settings file. An error gives the line's number but not its text, which may hold a
/// password.
fn read_file(path: &Path) -> Result<BTreeMap<String, String>> {
    let source = files::read_source(path, 1 << 20)?;
    let entries: BTreeMap<String, String> = toml::from_str(&source.text).map_err(|error| {
        let line = Span {
            source: source.clone(),
            range: error.span().unwrap_or_default(),
        }
        .line();
        Error::input(
            format!("{}, line {line}: {}", source.name, error.message()),
            "write each setting as key = \"value\"",
        )
    })?;
    let mut settings = BTreeMap::new();
    for (key, value) in entries {
        let name = key
            .to_lowercase()
            .replace('_', "-")
            .trim_start_matches("cudabox-")
            .to_owned();
        if !KEYS.contains(&name.as_str()) && !names_a_source(&name) {
            let fix = format!(
                "the settings are {}",
                join_words(
                    KEYS.into_iter().chain(["index-ROLE", "channel-NAME"]),
                    "and"
                )
            );
            return Err(Error::input(
                format!("{} has an unknown setting `{key}`", source.name),
                fix,
            ));
        }
        if settings.insert(name.clone(), value).is_some() {
            return Err(Error::input(
                format!("{} gives `{name}` twice", source.name),
                "keep one of the two",
            ));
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
    fn windows_encodings_and_other_key_spellings_are_accepted() {
        let expected = BTreeMap::from([("debian-mirror".to_owned(), "http://m.test".to_owned())]);
        let windows = "\u{feff}# ours\r\n\r\nDebian_Mirror='http://m.test'\r\n";
        assert_eq!(read(windows).unwrap(), expected);
        assert_eq!(
            read(
                windows
                    .encode_utf16()
                    .flat_map(u16::to_le_bytes)
                    .collect::<Vec<_>>()
            )
            .unwrap(),
            expected
        );
        assert_eq!(
            read("CUDABOX_DEBIAN_MIRROR = \"http://m.test\"").unwrap(),
            expected
        );
    }

    #[test]
    fn mistakes_are_named_without_showing_a_password() {
        for (text, expected) in [
            ("\npython-index = https://me:hunter2@m.test", "line 2"),
            (
                "python-indx = 'https://me:hunter2@m.test'",
                "unknown setting `python-indx`",
            ),
            ("[mirrors]\ndebian = 'https://me:hunter2@m.test'", "line 1"),
            (
                "torch-index = 'https://me:hunter2@m.test'\ntorch_index = 'b'",
                "`torch-index` twice",
            ),
        ] {
            let printed = format!("{:?}", read(text).unwrap_err());
            assert!(
                printed.contains(expected) && !printed.contains("hunter2"),
                "{printed}"
            );
        }
    }
}

//! Mounts build secrets, such as tokens, while a step runs, and keeps them out of layers and
//! messages.
//!
//! A recipe is the user's YAML description of an image. A step is one of the user's own
//! instructions, such as `run` or `copy`. A plan lists the layers and steps of one image.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use percent_encoding::percent_decode_str;
use regex::bytes::{Regex, RegexBuilder};

use super::proxy_variables;
use crate::files::expand_home;
use crate::host::docker::{BuildContainer, NetworkAccess};
use crate::host::settings::{secret_variable, secrets_in_environment};
use crate::host::store::Store;
use crate::model::shell::shell;
use crate::model::{Blob, Cause, Error, Ident, IoContext, LogError, Result};
use crate::plan::ImagePlan;

const MAX_SECRET_BYTES: u64 = 64 << 10;
/// The shortest secret that is searched for inside other text. Shorter ones would match by chance.
const MIN_SEARCH_BYTES: usize = 8;
/// The shortest proxy password that is searched for on its own. A shorter one may be an ordinary
/// word, and the user did not choose it for the build.
const MIN_PASSWORD_BYTES: usize = 12;

/// Parses `--secret` as `docker build` does. An error never quotes the text, in case the user
/// passed the secret's value by mistake.
pub fn parse_secret(text: &str) -> Result<(Ident, SecretSource)> {
    let syntax_error = || {
        Error::input(
            "`--secret` takes a name and where its value is",
            "write `id=NAME,src=FILE` or `id=NAME,env=VARIABLE`",
        )
    };
    let mut name = None;
    let mut source = None;
    for field in text.split(',') {
        match field.trim().split_once('=').ok_or_else(syntax_error)? {
            ("id", id) => name = id.parse::<Ident>().ok(),
            ("src" | "source", file) => {
                source = Some(SecretSource::File(
                    expand_home(file).map_err(|_| syntax_error())?,
                ))
            }
            ("env", variable) => source = Some(SecretSource::Variable(variable.into())),
            // Docker accepts `type`, but `src` or `env` already implies it.
            ("type", "file" | "env") => {}
            _ => return Err(syntax_error()),
        }
    }
    let name = name.ok_or_else(syntax_error)?;
    Ok((
        name.clone(),
        source.unwrap_or_else(|| SecretSource::Variable(name.to_string())),
    ))
}

/// Fails if a plan would put a secret's value into an image, in a copied file or in the recipe's
/// own text.
///
/// Every secret that cudabox has been given is checked, whether or not a step asks for it.
pub fn check_secrets_not_copied<'a>(
    sources: &SecretSources,
    plans: impl IntoIterator<Item = &'a ImagePlan>,
) -> Result<()> {
    let names = sources.keys().cloned().chain(secrets_in_environment());
    // A secret that cannot be read is reported later, if a step needs it.
    let secrets = Secrets(
        names
            .filter_map(|name| SecretValue::read(sources, &name).ok_or_log("read a secret"))
            .collect(),
    );
    if secrets.is_empty() {
        return Ok(());
    }
    for plan in plans {
        for copied in plan.copies() {
            for file in copied.files() {
                let Some(secret) = secrets.find_in(&file)? else {
                    continue;
                };
                let current_folder = Path::new(".")
                    .canonicalize()
                    .ok_or_log("resolve the current folder")
                    .unwrap_or_default();
                let path = file.strip_prefix(current_folder).unwrap_or(&file).display();
                let message = format!("a step copies {path}, which holds {}", secret.label);
                return Err(Error::input(
                    message,
                    "name it in .dockerignore, or move it out of the recipe's folder",
                ));
            }
        }
        // The records are the copies of the recipe and its lock file that are stored in the image.
        for record in &plan.records {
            if let Some(secret) = secrets
                .0
                .iter()
                .find(|secret| secret.is_in(record.content.as_bytes()))
            {
                let message = format!(
                    "the recipe contains {}, and is stored in the image",
                    secret.label
                );
                return Err(Error::input(
                    message,
                    "let the step read it from /run/secrets",
                ));
            }
        }
    }
    Ok(())
}

/// Returns the passwords in this process's proxy variables, which every step with a network
/// receives.
pub fn proxy_passwords() -> Secrets {
    let mut values = Vec::new();
    for (name, url) in proxy_variables(NetworkAccess::Allowed) {
        // In `http://user:password@proxy:3128`, the login is `user:password`.
        let authority = url.rsplit("://").next().unwrap_or_default();
        let Some((login, _)) = authority
            .rsplit_once('@')
            .filter(|(login, _)| login.contains(':'))
        else {
            continue;
        };
        let decoded = percent_decode_str(login).decode_utf8_lossy();
        // A short password would match by chance. It is therefore searched for only together with
        // its user name, as in a URL or an HTTP `Authorization` header.
        let mut spellings = vec![
            format!("{login}@"),
            format!("{decoded}@"),
            format!("Basic {}", BASE64.encode(&*decoded)),
        ];
        for login in [login, &decoded] {
            let password = login.split_once(':').unwrap_or_default().1;
            if password.len() >= MIN_PASSWORD_BYTES {
                spellings.push(password.to_owned());
            }
        }
        for text in spellings {
            let label = format!("the password of `{name}`");
            values.push(SecretValue {
                name: None,
                label,
                pattern: Some(literal_pattern(text.as_bytes())),
                bytes: text.into(),
            });
        }
    }
    Secrets(values)
}

/// A set of values that must not reach an image or a message.
#[derive(Clone, Default)]
pub struct Secrets(Vec<SecretValue>);

#[derive(Clone)]
struct SecretValue {
    /// The file name in `/run/secrets`. A proxy password has none, because it is not mounted.
    name: Option<Ident>,
    /// The description of the secret in messages.
    label: String,
    bytes: Vec<u8>,
    /// A pattern for the value without surrounding whitespace, such as a file's final newline. It
    /// is `None` if the value is too short to search for.
    pattern: Option<Regex>,
}

impl SecretValue {
    fn read(sources: &SecretSources, name: &Ident) -> Result<Self> {
        // The environment variable that is read if no `--secret` has this name.
        let fallback = secret_variable(name);
        let fix = format!(
            "pass `--secret id={name},src=FILE` or `--secret id={name},env=VARIABLE`, \
             or set {fallback}"
        );
        let unusable_secret_error = |why: String| {
            Error::input(format!("a step needs the secret `{name}`, and {why}"), &fix)
        };
        let bytes = match sources
            .get(name)
            .unwrap_or(&SecretSource::Variable(fallback))
        {
            SecretSource::Variable(variable) => std::env::var_os(variable)
                .unwrap_or_default()
                .into_encoded_bytes(),
            SecretSource::File(path) => {
                let mut bytes = Vec::new();
                let read = File::open(path)
                    .and_then(|file| file.take(MAX_SECRET_BYTES + 1).read_to_end(&mut bytes));
                read.map_err(|error| {
                    unusable_secret_error(format!("its file cannot be read: {error}"))
                })?;
                bytes
            }
        };
        if bytes.is_empty() {
            return Err(unusable_secret_error("it has no value".into()));
        }
        if bytes.len() as u64 > MAX_SECRET_BYTES {
            return Err(unusable_secret_error("it is over 64 KiB".into()));
        }
        let pattern = (bytes.trim_ascii().len() >= MIN_SEARCH_BYTES)
            .then(|| literal_pattern(bytes.trim_ascii()));
        Ok(Self {
            name: Some(name.clone()),
            label: format!("the secret `{name}`"),
            bytes,
            pattern,
        })
    }

    /// Returns whether `text` contains the value. A value that is too short to search for matches
    /// only if it is the whole text.
    fn is_in(&self, text: &[u8]) -> bool {
        match &self.pattern {
            Some(pattern) => pattern.is_match(text),
            None => text.trim_ascii() == self.bytes.trim_ascii(),
        }
    }
}

/// Returns a regex that matches exactly these bytes, such as `\x61\x62` for `ab`.
fn literal_pattern(bytes: &[u8]) -> Regex {
    let pattern: String = bytes.iter().map(|byte| format!(r"\x{byte:02x}")).collect();
    RegexBuilder::new(&pattern)
        .unicode(false)
        .build()
        .expect("the bytes are escaped and within the size limit")
}

impl Secrets {
    /// Reads the named secrets from their files or environment variables.
    pub fn read<'a>(
        sources: &SecretSources,
        names: impl IntoIterator<Item = &'a Ident>,
    ) -> Result<Self> {
        names
            .into_iter()
            .map(|name| SecretValue::read(sources, name))
            .collect::<Result<_>>()
            .map(Self)
    }

    pub fn with(mut self, others: Self) -> Self {
        self.0.extend(others.0);
        self
    }

    /// Makes the secrets readable under `/run/secrets` in the container.
    pub async fn mount(&self, container: &BuildContainer<'_>) -> Result<()> {
        for SecretValue { name, bytes, .. } in &self.0 {
            let Some(name) = name else { continue };
            let script = shell!("secrets.sh", mount_secret, name = name).text();
            container.pipe(bytes.clone(), &script, |_| Ok(())).await?;
        }
        Ok(())
    }

    /// Removes what [`Self::mount`] added to the container's file system.
    pub async fn unmount(&self, container: &BuildContainer<'_>) -> Result<()> {
        if self.0.iter().all(|value| value.name.is_none()) {
            return Ok(());
        }
        let script = shell!("secrets.sh", unmount_secrets).text();
        container.pipe(Vec::new(), &script, |_| Ok(())).await
    }

    /// Replaces secrets in a step's output with `***`. Output arrives line by line, so each line of
    /// a secret is replaced separately.
    pub fn redact(&self, output: &[u8]) -> String {
        let mut output = String::from_utf8_lossy(output).into_owned();
        for value in &self.0 {
            for line in String::from_utf8_lossy(&value.bytes).lines().map(str::trim) {
                // A chance match only hides some output, so shorter text counts here than in
                // layers.
                if line.len() >= MIN_SEARCH_BYTES / 2 {
                    output = output.replace(line, "***");
                }
            }
        }
        output
    }

    /// Fails, and deletes the layer from the cache, if the step wrote a secret into it.
    pub fn check_layer(&self, store: &Store, layer: &Blob, title: &str) -> Result<()> {
        let path = store.path(&layer.sha256);
        let Some(secret) = self.find_in(&path)? else {
            return Ok(());
        };
        std::fs::remove_file(&path).io_context("remove", &path)?;
        let message = format!("{title} left {} in a file of the image", secret.label);
        Err(Error::refused(
            Cause::StepFailed,
            message,
            "remove that file before the step ends",
        ))
    }

    /// Returns a secret that the file contains. The file is read in overlapping windows, so that a
    /// value that spans two reads is found.
    fn find_in(&self, path: &Path) -> Result<Option<&SecretValue>> {
        let mut file = File::open(path).io_context("read", path)?;
        let mut window = Vec::new();
        while (&mut file)
            .take(4 << 20)
            .read_to_end(&mut window)
            .io_context("read", path)?
            > 0
        {
            if let Some(secret) = self.0.iter().find(|value| value.is_in(&window)) {
                return Ok(Some(secret));
            }
            window.drain(..window.len().saturating_sub(MAX_SECRET_BYTES as usize));
        }
        Ok(None)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// The secrets given with `--secret`, by name.
pub type SecretSources = BTreeMap<Ident, SecretSource>;

/// The place from which a secret's value is read.
#[derive(Clone, Debug)]
pub enum SecretSource {
    File(PathBuf),
    Variable(String),
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_of_any_allowed_size_is_found_and_hidden() {
        let folder = tempfile::tempdir().unwrap();
        let read = |text: &str| {
            let path = folder.path().join("secret");
            std::fs::write(&path, text).unwrap();
            let sources = SecretSources::from([parse_secret(&format!(
                "type=file, id=key,src={}",
                path.display()
            ))
            .unwrap()]);
            Secrets::read(&sources, sources.keys())
        };
        assert_eq!(
            read("first line\r\nsecond.*\r\n")
                .unwrap()
                .redact(b"a second.* b first line"),
            "a *** b ***"
        );
        let largest: String = (0..8192).map(|number| format!("{number:08}")).collect();
        assert!(
            read(&largest).unwrap().0[0]
                .pattern
                .as_ref()
                .unwrap()
                .is_match(format!("({largest})").as_bytes())
        );
        assert!(
            read(&format!("{largest}0"))
                .is_err_and(|error| error.finding.message.contains("over 64 KiB"))
        );
    }
}

//! A step's secrets: in its container's memory while it runs, and in no layer and no message.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use percent_encoding::percent_decode_str;
use regex::bytes::{Regex, RegexBuilder};

use super::proxies;
use crate::host::docker::{BuildContainer, Network};
use crate::host::settings::{secret_variable, secrets_in_environment};
use crate::host::store::Store;
use crate::model::{Blob, Cause, Error, Ident, IoContext, Result};
use crate::plan::ImagePlan;

const MAX_BYTES: u64 = 64 << 10;
/// Shorter text turns up by chance.
const LEAST_TELLING_BYTES: usize = 8;
/// A proxy's password is not chosen for the build, and a shorter one may be an ordinary word.
const LEAST_PASSWORD_BYTES: usize = 12;

/// Reads `--secret` as `docker build` does. It never repeats the text, in case that is the value itself.
pub fn parse_secret(text: &str) -> Result<(Ident, Secret)> {
    let wrong = || {
        Error::input(
            "`--secret` takes a name and where its value is",
            "write `id=NAME,src=FILE` or `id=NAME,env=VARIABLE`",
        )
    };
    let (mut name, mut secret) = (None, None);
    for field in text.split(',') {
        match field.trim().split_once('=').ok_or_else(wrong)? {
            ("id", id) => name = id.parse::<Ident>().ok(),
            ("src" | "source", file) => {
                secret = Some(Secret::File(crate::files::typed_path(file).map_err(|_| wrong())?))
            }
            ("env", variable) => secret = Some(Secret::Variable(variable.into())),
            ("type", "file" | "env") => {}
            _ => return Err(wrong()),
        }
    }
    let name = name.ok_or_else(wrong)?;
    Ok((name.clone(), secret.unwrap_or_else(|| Secret::Variable(name.to_string()))))
}

/// Refuses plans that would put a secret's value into an image, in a copied file or in the recipe's own text.
///
/// Every secret that cudabox has been given counts, whether or not a step asks for it.
pub fn refuse_copying<'a>(sources: &SecretSources, plans: impl IntoIterator<Item = &'a ImagePlan>) -> Result<()> {
    let given = sources.keys().cloned().chain(secrets_in_environment());
    // One that cannot be read is reported if a step needs it.
    let secrets = Secrets(given.filter_map(|name| Value::read(sources, &name).ok()).collect());
    if secrets.is_empty() {
        return Ok(());
    }
    for plan in plans {
        for copied in plan.copies() {
            for file in copied.files() {
                let Some(secret) = secrets.find_in(&file)? else { continue };
                let here = Path::new(".").canonicalize().unwrap_or_default();
                let shown = file.strip_prefix(here).unwrap_or(&file).display();
                let message = format!("a step copies {shown}, which holds {}", secret.label);
                return Err(Error::input(message, "name it in .dockerignore, or move it out of the recipe's folder"));
            }
        }
        for record in &plan.records {
            if let Some(secret) = secrets.0.iter().find(|secret| secret.is_in(record.content.as_bytes())) {
                let message = format!("the recipe spells out {}, and the image holds its recipe", secret.label);
                return Err(Error::input(message, "let the step read it from /run/secrets"));
            }
        }
    }
    Ok(())
}

/// The passwords of this process's proxies, which every step that has a network is given.
pub fn proxy_passwords() -> Secrets {
    let mut values = Vec::new();
    for (name, address) in proxies(Network::Outside) {
        let authority = address.rsplit("://").next().unwrap_or_default();
        let Some((login, _)) = authority.rsplit_once('@').filter(|(login, _)| login.contains(':')) else { continue };
        let decoded = percent_decode_str(login).decode_utf8_lossy();
        // A short password alone turns up by chance, but not with its user, nor as an HTTP header has it.
        let mut spellings =
            vec![format!("{login}@"), format!("{decoded}@"), format!("Basic {}", BASE64.encode(&*decoded))];
        for login in [login, &decoded] {
            let password = login.split_once(':').unwrap_or_default().1;
            if password.len() >= LEAST_PASSWORD_BYTES {
                spellings.push(password.to_owned());
            }
        }
        for text in spellings {
            let label = format!("the password of `{name}`");
            values.push(Value { name: None, label, finder: Some(finder(text.as_bytes())), bytes: text.into() });
        }
    }
    Secrets(values)
}

#[derive(Clone, Default)]
pub struct Secrets(Vec<Value>);

#[derive(Clone)]
struct Value {
    /// Its name in `/run/secrets`, if it goes there.
    name: Option<Ident>,
    /// What messages call it.
    label: String,
    bytes: Vec<u8>,
    /// Finds it, without the line end that a file gives it.
    finder: Option<Regex>,
}

impl Value {
    fn read(sources: &SecretSources, name: &Ident) -> Result<Self> {
        let fallback = secret_variable(name);
        let fix = format!("pass `--secret id={name},src=FILE` or `--secret id={name},env=VARIABLE`, or set {fallback}");
        let missing = |why: String| Error::input(format!("a step needs the secret `{name}`, and {why}"), &fix);
        let bytes = match sources.get(name).unwrap_or(&Secret::Variable(fallback)) {
            Secret::Variable(variable) => std::env::var_os(variable).unwrap_or_default().into_encoded_bytes(),
            Secret::File(path) => {
                let mut bytes = Vec::new();
                let read = File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
                read.map_err(|error| missing(format!("its file cannot be read: {error}")))?;
                bytes
            }
        };
        if bytes.is_empty() || bytes.len() as u64 > MAX_BYTES {
            return Err(missing(if bytes.is_empty() { "it has no value" } else { "it is over 64 KiB" }.into()));
        }
        let finder = (bytes.trim_ascii().len() >= LEAST_TELLING_BYTES).then(|| finder(bytes.trim_ascii()));
        Ok(Self { name: Some(name.clone()), label: format!("the secret `{name}`"), bytes, finder })
    }

    /// A value that is too short to search for is still recognised where it is the whole text.
    fn is_in(&self, text: &[u8]) -> bool {
        match &self.finder {
            Some(finder) => finder.is_match(text),
            None => text.trim_ascii() == self.bytes.trim_ascii(),
        }
    }
}

fn finder(bytes: &[u8]) -> Regex {
    let pattern: String = bytes.iter().map(|byte| format!(r"\x{byte:02x}")).collect();
    RegexBuilder::new(&pattern).unicode(false).build().expect("escaped bytes, and few enough")
}

impl Secrets {
    pub fn read<'a>(sources: &SecretSources, names: impl IntoIterator<Item = &'a Ident>) -> Result<Self> {
        names.into_iter().map(|name| Value::read(sources, name)).collect::<Result<_>>().map(Self)
    }

    pub fn with(mut self, others: Self) -> Self {
        self.0.extend(others.0);
        self
    }

    pub async fn lend(&self, shop: &BuildContainer<'_>) -> Result<()> {
        for Value { name, bytes, .. } in &self.0 {
            let Some(name) = name else { continue };
            let script = format!(
                "mkdir -p dev/shm/secrets run/secrets && cat > dev/shm/secrets/{name} && ln -sf /dev/shm/secrets/{name} run/secrets"
            );
            shop.pipe(bytes.clone(), &script, |_| Ok(())).await?;
        }
        Ok(())
    }

    pub async fn take_back(&self, shop: &BuildContainer<'_>) -> Result<()> {
        if self.0.iter().all(|value| value.name.is_none()) {
            return Ok(());
        }
        let script =
            r"[ ! -d run/secrets ] || find run/secrets \( -lname '/dev/shm/secrets/*' -o -type d -empty \) -delete";
        shop.pipe(Vec::new(), script, |_| Ok(())).await
    }

    /// Output comes line by line, so each line of a secret is hidden on its own.
    pub fn hide(&self, output: &[u8]) -> String {
        let values = self.0.iter().map(|value| String::from_utf8_lossy(&value.bytes));
        values.fold(String::from_utf8_lossy(output).into_owned(), |output, value| {
            let lines = value.lines().map(str::trim).filter(|line| line.len() >= LEAST_TELLING_BYTES / 2);
            lines.fold(output, |output, line| output.replace(line, "***"))
        })
    }

    /// Removes a layer into which the step has written one.
    pub fn refuse_in(&self, store: &Store, layer: &Blob, title: &str) -> Result<()> {
        let path = store.path(&layer.sha256);
        let Some(secret) = self.find_in(&path)? else { return Ok(()) };
        std::fs::remove_file(&path).or_cannot("remove", &path)?;
        let message = format!("{title} left {} in a file of the image", secret.label);
        Err(Error::refused(Cause::StepFailed, message, "remove that file before the step ends"))
    }

    fn find_in(&self, path: &Path) -> Result<Option<&Value>> {
        let mut file = File::open(path).or_cannot("read", path)?;
        let mut window = Vec::new();
        while (&mut file).take(4 << 20).read_to_end(&mut window).or_cannot("read", path)? > 0 {
            if let Some(found) = self.0.iter().find(|value| value.is_in(&window)) {
                return Ok(Some(found));
            }
            window.drain(..window.len().saturating_sub(MAX_BYTES as usize));
        }
        Ok(None)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// The secrets that `--secret` has named.
pub type SecretSources = std::collections::BTreeMap<Ident, Secret>;

/// Where a secret's value is.
#[derive(Clone, Debug)]
pub enum Secret {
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
            let sources =
                SecretSources::from([parse_secret(&format!("type=file, id=key,src={}", path.display())).unwrap()]);
            Secrets::read(&sources, sources.keys())
        };
        assert_eq!(read("first line\r\nsecond.*\r\n").unwrap().hide(b"a second.* b first line"), "a *** b ***");
        let largest: String = (0..8192).map(|number| format!("{number:08}")).collect();
        assert!(read(&largest).unwrap().0[0].finder.as_ref().unwrap().is_match(format!("({largest})").as_bytes()));
        assert!(read(&format!("{largest}0")).is_err_and(|error| error.finding.message.contains("over 64 KiB")));
    }
}

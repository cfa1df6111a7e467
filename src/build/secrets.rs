//! A step's secrets: in its container's memory while it runs, and in no layer and no message.

use std::io::Read;

use regex::bytes::{Regex, RegexBuilder};

use crate::docker::Workshop;
use crate::plan::{Plan, Step};
use crate::recipe::Ident;
use crate::report::{Cause, Error, IoContext, Result};
use crate::settings::{Secret, Settings, secret_variable};
use crate::store::{Blob, Store};

const MOST_BYTES: u64 = 64 << 10;
/// Shorter text turns up by chance.
const LEAST_TELLING_BYTES: usize = 8;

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

/// `copy: .` would take a secret's file along.
pub fn refuse_copying(settings: &Settings, plan: &Plan) -> Result<()> {
    for (name, secret) in &settings.secrets {
        let Secret::File(path) = secret else { continue };
        let Ok(file) = path.canonicalize() else { continue };
        let takes_it = |step: &Step| {
            let Step::Copy { from, .. } = step else { return false };
            let below = from.root.canonicalize().ok().and_then(|root| file.strip_prefix(root).ok());
            from.entries.iter().any(|(entry, _)| Some(entry.as_path()) == below)
        };
        if plan.steps.iter().any(takes_it) {
            let message = format!("a step copies {}, which holds the secret `{name}`", path.display());
            return Err(Error::input(message, "name it in .dockerignore, or move it out of the recipe's folder"));
        }
    }
    Ok(())
}

#[derive(Clone, Default)]
pub struct Secrets(Vec<Value>);

#[derive(Clone)]
struct Value {
    name: Ident,
    bytes: Vec<u8>,
    /// Finds it, without the line end that a file gives it.
    finder: Option<Regex>,
}

impl Secrets {
    pub fn read<'a>(settings: &Settings, names: impl IntoIterator<Item = &'a Ident>) -> Result<Self> {
        let value = |name: &Ident| {
            let fallback = secret_variable(name);
            let fix =
                format!("pass `--secret id={name},src=FILE` or `--secret id={name},env=VARIABLE`, or set {fallback}");
            let missing = |why: String| Error::input(format!("a step needs the secret `{name}`, and {why}"), &fix);
            let bytes = match settings.secrets.get(name).unwrap_or(&Secret::Variable(fallback)) {
                Secret::Variable(variable) => std::env::var_os(variable).unwrap_or_default().into_encoded_bytes(),
                Secret::File(path) => {
                    let mut bytes = Vec::new();
                    let read =
                        std::fs::File::open(path).and_then(|file| file.take(MOST_BYTES + 1).read_to_end(&mut bytes));
                    read.map_err(|error| missing(format!("its file cannot be read: {error}")))?;
                    bytes
                }
            };
            if bytes.is_empty() || bytes.len() as u64 > MOST_BYTES {
                return Err(missing(if bytes.is_empty() { "it has no value" } else { "it is over 64 KiB" }.into()));
            }
            let pattern: String = bytes.trim_ascii().iter().map(|byte| format!(r"\x{byte:02x}")).collect();
            let finder = (bytes.trim_ascii().len() >= LEAST_TELLING_BYTES)
                .then(|| RegexBuilder::new(&pattern).unicode(false).build().expect("escaped bytes, and few enough"));
            Ok(Value { name: name.clone(), bytes, finder })
        };
        names.into_iter().map(value).collect::<Result<_>>().map(Self)
    }

    pub async fn lend(&self, shop: &Workshop<'_>) -> Result<()> {
        for Value { name, bytes, .. } in &self.0 {
            let script = format!(
                "mkdir -p dev/shm/secrets run/secrets && cat > dev/shm/secrets/{name} && ln -sf /dev/shm/secrets/{name} run/secrets"
            );
            shop.pipe(bytes.clone(), &script, |_| Ok(())).await?;
        }
        Ok(())
    }

    pub async fn take_back(&self, shop: &Workshop<'_>) -> Result<()> {
        if self.0.is_empty() {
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
        let (mut file, mut window) = (std::fs::File::open(&path).or_cannot("read", &path)?, Vec::new());
        while (&mut file).take(4 << 20).read_to_end(&mut window).or_cannot("read", &path)? > 0 {
            if let Some(found) = self.0.iter().find(|it| it.finder.as_ref().is_some_and(|it| it.is_match(&window))) {
                std::fs::remove_file(&path).or_cannot("remove", &path)?;
                let message = format!("{title} left the secret `{}` in a file of the image", found.name);
                return Err(Error::refused(Cause::StepFailed, message, "remove that file before the step ends"));
            }
            window.drain(..window.len().saturating_sub(MOST_BYTES as usize));
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_of_any_allowed_size_is_found_and_hidden() {
        let folder = tempfile::tempdir().unwrap();
        let read = |text: &str| {
            let (mut settings, path) = (Settings::load().unwrap(), folder.path().join("secret"));
            std::fs::write(&path, text).unwrap();
            settings.secrets.extend([parse_secret(&format!("type=file, id=key,src={}", path.display())).unwrap()]);
            Secrets::read(&settings, settings.secrets.keys())
        };
        assert_eq!(read("first line\r\nsecond.*\r\n").unwrap().hide(b"a second.* b first line"), "a *** b ***");
        let largest: String = (0..8192).map(|number| format!("{number:08}")).collect();
        assert!(read(&largest).unwrap().0[0].finder.as_ref().unwrap().is_match(format!("({largest})").as_bytes()));
        assert!(read(&format!("{largest}0")).is_err_and(|error| error.finding.message.contains("over 64 KiB")));
    }
}

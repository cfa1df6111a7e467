//! An argument that names a setup: a recipe, a lock, a capture or pasted text, an image, or this machine.

use std::convert::Infallible;
use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use super::TrustArgs;
use super::argument::{LOCK_ENDINGS, RECIPE_ENDINGS, has_ending, image_named};
use super::subject::obtain;
use crate::doctor::observe::Pasted;
use crate::host::Context;
use crate::host::store::blocking;
use crate::model::{Cause, Error, Finding, ImageRef, Result};
use crate::plan::lock::{Lock, Lockfile};
use crate::recipe::Recipe;
use crate::resolve;
use crate::workflow::capture;

#[derive(Clone, Debug, PartialEq)]
pub enum Setup {
    Recipe(PathBuf),
    Lock(PathBuf),
    /// `-` is stdin.
    Text(PathBuf),
    Image(ImageRef),
    Here,
}

#[expect(clippy::large_enum_variant, reason = "a command has two of them")]
pub enum Contents {
    /// With the lock beside it, which may be out of date.
    Recipe(Recipe, Option<Lock>),
    Lock(Lock),
    /// What was pasted, or a capture.
    Text(String),
}

impl FromStr for Setup {
    type Err = Infallible;

    fn from_str(word: &str) -> Result<Self, Infallible> {
        let path = Path::new(word);
        Ok(match image_named(path) {
            _ if word == "here" => Self::Here,
            Some(image) => Self::Image(image),
            None if has_ending(path, LOCK_ENDINGS) => Self::Lock(path.into()),
            None if has_ending(path, RECIPE_ENDINGS) => Self::Recipe(path.into()),
            None => Self::Text(path.into()),
        })
    }
}

impl fmt::Display for Setup {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            _ if self.is_stdin() => f.write_str("stdin"),
            Self::Recipe(path) | Self::Lock(path) | Self::Text(path) => path.display().fmt(f),
            Self::Image(image) => image.fmt(f),
            Self::Here => f.write_str("this machine"),
        }
    }
}

impl Setup {
    fn is_stdin(&self) -> bool {
        matches!(self, Self::Text(path) if path == Path::new("-"))
    }

    pub fn refuse_stdin_twice(a: &Self, b: &Self) -> Result<()> {
        match a.is_stdin() && b.is_stdin() {
            true => Err(Error::input("only one side can come from stdin", "save the other in a file")),
            false => Ok(()),
        }
    }

    pub(super) fn grant(&self, trust: TrustArgs) {
        match self {
            Self::Recipe(path) => trust.grant(path, &[], &[]),
            // `bisect` reads the recipe beside a lock.
            Self::Lock(path) => trust.grant(&path.with_extension(""), &[], &[]),
            _ => {}
        }
    }

    pub async fn read(&self, context: &Context) -> Result<Contents> {
        Ok(match self {
            Self::Recipe(path) => {
                let recipe = resolve::recipe_at(path)?;
                let lock = Lockfile::read(&Lock::path_for(path))?.of(&recipe).cloned();
                Contents::Recipe(recipe, lock)
            }
            Self::Lock(path) => Contents::Lock(Lock::read(path)?.ok_or_else(|| {
                Error::input(format!("there is no lock at {self}"), "check the path, or run `cudabox lock`")
            })?),
            Self::Text(path) => {
                let path = path.clone();
                let pasted = blocking(move || Pasted::load(&path)).await?;
                if pasted.overflowed {
                    let warning =
                        Finding::warning(Cause::BadInput, format!("{self} is so long that only part was read"));
                    context.terminal.emit(warning.fix("pass only the part about the setup"));
                }
                Contents::Text(pasted.text)
            }
            Self::Image(image) => Contents::Text(capture::image(context, &obtain(context, image).await?).await?),
            Self::Here => Contents::Text(capture::machine().await?),
        })
    }
}

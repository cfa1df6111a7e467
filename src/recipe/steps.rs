//! `steps`: what is done to an image once its packages are in.

use std::fmt;
use std::path::PathBuf;

use super::parse::cuda::public_address;
use super::parse::{command, keys};
use super::yaml::node::Node;
use crate::model::{Account, Ident, ImageRef, RedactedUrl, Result, Span};

#[derive(Clone, Debug)]
pub enum Step {
    Copy {
        from: CopySource,
        to: Destination,
        place: Span,
    },
    /// A `copy` with `from`. Its path is absolute, and the last name in it may be a pattern.
    CopyFrom {
        from: CopyOrigin,
        path: String,
        to: Destination,
        place: Span,
    },
    Download {
        from: RedactedUrl,
        to: Destination,
        executable: bool,
    },
    Run {
        script: String,
        secrets: Vec<Ident>,
    },
}

/// What a `copy` step takes from this machine.
#[derive(Clone, Debug)]
pub struct CopySource {
    pub folder: PathBuf,
    /// A file or folder in `folder`.
    pub path: PathBuf,
    /// The mode that every file gets.
    pub mode: Option<u32>,
    /// The recipe's file and the one in which the step is written, which decide the `.dockerignore`. A bundle has none.
    pub recipes: Vec<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CopyOrigin {
    Stage(Ident),
    Image(ImageRef),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Destination {
    pub path: String,
    pub owner: Option<Account>,
}

/// `stages` are those that it may copy from.
pub fn step(node: &Node, recipe: &Node, stages: &[Ident]) -> Result<Step> {
    node.allow(&keys::STEP)?;
    let only = |keys: &[&str]| match node.entries()?.iter().find(|entry| !keys.contains(&entry.key.as_str())) {
        Some(entry) => {
            let message = format!("a `{}` step takes no `{}`", keys[0], entry.key);
            Err(entry.key_node().error(message, "start each step with its own `-`"))
        }
        None => Ok(()),
    };
    if let Some(run) = node.get("run") {
        only(&["run", "secrets"])?;
        let secrets = node.items_of("secrets").iter().map(|name| name.read(Ident::FIX));
        return Ok(Step::Run { script: command(run)?, secrets: secrets.collect::<Result<_>>()? });
    }
    if let Some(download) = node.get("download") {
        only(&["download", "to", "owner", "executable"])?;
        let (from, mut to) = (public_address(download)?, destination(node)?);
        if to.path.ends_with('/') {
            let name = from.file_name();
            if ["", ".", ".."].contains(&name.as_str()) || name.contains(|c: char| c == '/' || c.is_control()) {
                return Err(download.error("this URL names no file", "give the file's own path as `to`"));
            }
            to.path += &name;
        }
        return Ok(Step::Download { from, to, executable: node.flag("executable")? });
    }
    let Some(copy) = node.get("copy") else {
        return Err(node.error("a step is one `run`, `copy` or `download`", "start each step with its own `-`"));
    };
    only(&["copy", "to", "from", "owner", "mode"])?;
    let (to, path, place) = (destination(node)?, copy.text()?, copy.place.clone());
    if path.is_empty() {
        return Err(copy.error("`copy` names no file", "write `.` for the recipe's whole folder"));
    }
    let Some(from) = node.get("from") else {
        let from = CopySource {
            folder: copy.folder().to_owned(),
            path: path.into(),
            mode: node.get("mode").map(mode).transpose()?,
            recipes: [&recipe.place, &place].map(|place| place.source.name.clone().into()).into(),
        };
        return Ok(Step::Copy { from, to, place });
    };
    if let Some(mode) = node.get("mode") {
        return Err(mode.error("a `copy` with `from` keeps the files' own modes", "change them in a `run` step"));
    }
    let names: Vec<_> = path.split('/').filter(|name| !["", "."].contains(name)).collect();
    if names.iter().rev().skip(1).any(|name| name.contains(['*', '?', '['])) {
        return Err(copy.error("only the last name of a path may be a pattern", "write one step for each folder"));
    }
    Ok(Step::CopyFrom { from: donor(from, stages)?, path: format!("/{}", names.join("/")), to, place })
}

fn mode(node: &Node) -> Result<u32> {
    let digits = node.text()?.trim_start_matches("0o");
    let mode = u32::from_str_radix(digits, 8).ok().filter(|mode| digits.len() >= 3 && *mode <= 0o777);
    mode.ok_or_else(|| node.error("`mode` is not three octal digits", "write it as in `mode: \"600\"`"))
}

fn destination(step: &Node) -> Result<Destination> {
    let path = absolute(step.required("to", "/app")?, "to")?;
    Ok(Destination { path, owner: step.get("owner").map(|owner| owner.read(Account::FIX)).transpose()? })
}

pub fn absolute(node: &Node, key: &str) -> Result<String> {
    match node.text()? {
        path if path.starts_with('/') => Ok(path.into()),
        _ => Err(node.error(format!("`{key}` is not an absolute path"), "start it with `/`")),
    }
}

fn donor(node: &Node, stages: &[Ident]) -> Result<CopyOrigin> {
    let text = node.text()?;
    if text.contains(['/', ':']) {
        return node.read("name a stage, or an image such as `alpine:3`").map(CopyOrigin::Image);
    }
    let name = text.to_lowercase().replace('_', "-");
    match stages.iter().find(|stage| stage.as_str() == name) {
        Some(stage) => Ok(CopyOrigin::Stage(stage.clone())),
        None if stages.is_empty() => {
            let fix = format!("add it under `stages`, above any that copies from it; an image is `{text}:latest`");
            Err(node.error(format!("there is no stage `{text}` to copy from"), fix))
        }
        None => Err(node.unknown("stage", &Vec::from_iter(stages.iter().map(Ident::as_str)))),
    }
}

impl fmt::Display for CopyOrigin {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Stage(name) => name.fmt(f),
            Self::Image(image) => image.fmt(f),
        }
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.path)?;
        self.owner.iter().try_for_each(|owner| write!(f, " for {owner}"))
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Copy { from, to, .. } => {
                write!(f, "copy {} to {to}", from.path.display())?;
                from.mode.iter().try_for_each(|mode| write!(f, ", mode {mode:03o}"))
            }
            Self::CopyFrom { from, path, to, .. } => write!(f, "copy {path} from {from} to {to}"),
            Self::Download { from, to, executable } => {
                write!(f, "download {from} to {to}{}", if *executable { ", executable" } else { "" })
            }
            Self::Run { script, .. } => write!(f, "run {script}"),
        }
    }
}

impl super::Recipe {
    pub fn downloads(&self) -> impl Iterator<Item = &RedactedUrl> {
        self.steps.iter().filter_map(|step| if let Step::Download { from, .. } = step { Some(from) } else { None })
    }

    /// The images that its steps copy from.
    pub fn donor_images(&self) -> impl Iterator<Item = &ImageRef> {
        self.steps.iter().filter_map(|step| match step {
            Step::CopyFrom { from: CopyOrigin::Image(image), .. } => Some(image),
            _ => None,
        })
    }
}

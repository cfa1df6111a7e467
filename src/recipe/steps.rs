//! Parses the `steps` key of a recipe (an image's YAML description). Steps are the copies,
//! downloads and commands that run after the packages are installed.
//!
//! A stage is a separately built image that the main image copies files from.

use std::fmt;
use std::path::PathBuf;

use super::Recipe;
use super::parse::cuda::parse_public_url;
use super::parse::{keys, parse_command};
use super::yaml::node::Node;
use crate::model::{Account, Ident, ImageRef, RedactedUrl, Result, Span};

/// One item of `steps`.
#[derive(Clone, Debug)]
pub enum Step {
    /// A `copy` from this machine.
    Copy {
        from: CopySource,
        to: Destination,
        span: Span,
    },
    /// A `copy` from a stage or an image. `path` is absolute, and its last component may be a glob.
    CopyFrom {
        from: CopyOrigin,
        path: String,
        to: Destination,
        span: Span,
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

/// The files that a `copy` step takes from this machine.
#[derive(Clone, Debug)]
pub struct CopySource {
    /// The folder of the file in which the step is written.
    pub folder: PathBuf,
    /// The file or folder to copy, relative to `folder`.
    pub path: PathBuf,
    /// The Unix permissions of every copied file, such as `0o600`.
    pub mode: Option<u32>,
    /// The recipe's file and the file in which the step is written. These paths decide which
    /// `.dockerignore` applies. The list is empty if the files come from a bundle (an offline
    /// archive).
    pub recipe_files: Vec<PathBuf>,
}

/// The value of `from` in a `copy` step.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CopyOrigin {
    Stage(Ident),
    Image(ImageRef),
}

/// The absolute path that a step writes to, and the owner of the new files.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Destination {
    pub path: String,
    pub owner: Option<Account>,
}

/// Parses one item of `steps`. `recipe` is the YAML of the whole recipe. `stages` lists the stages
/// that the step may copy from.
pub fn parse_step(node: &Node, recipe: &Node, stages: &[Ident]) -> Result<Step> {
    node.check_keys(&keys::STEP)?;
    if let Some(run) = node.get("run") {
        return parse_run(node, run);
    }
    if let Some(download) = node.get("download") {
        return parse_download(node, download);
    }
    if let Some(copy) = node.get("copy") {
        return parse_copy(node, copy, recipe, stages);
    }
    Err(node.error(
        "a step needs one of `run`, `copy` or `download`",
        "start each step with its own `-`",
    ))
}

/// Fails if a step has a key other than `kind` and its `options`.
fn refuse_other_keys(step: &Node, kind: &str, options: &[&str]) -> Result<()> {
    for entry in step.entries()? {
        if entry.key != kind && !options.contains(&entry.key.as_str()) {
            let message = format!("a `{kind}` step takes no `{}`", entry.key);
            return Err(entry
                .key_node()
                .error(message, "start each step with its own `-`"));
        }
    }
    Ok(())
}

fn parse_run(step: &Node, run: &Node) -> Result<Step> {
    refuse_other_keys(step, "run", &["secrets"])?;
    let script = parse_command(run)?;
    let secrets = step
        .items_of("secrets")
        .iter()
        .map(|name| name.parse_value(Ident::SYNTAX_HINT))
        .collect::<Result<_>>()?;
    Ok(Step::Run { script, secrets })
}

fn parse_download(step: &Node, download: &Node) -> Result<Step> {
    refuse_other_keys(step, "download", &["to", "owner", "executable"])?;
    let from = parse_public_url(download)?;
    let mut to = parse_destination(step)?;
    if to.path.ends_with('/') {
        let name = from.file_name();
        if ["", ".", ".."].contains(&name.as_str())
            || name.contains(|c: char| c == '/' || c.is_control())
        {
            return Err(
                download.error("this URL names no file", "give the file's own path as `to`")
            );
        }
        to.path += &name;
    }
    Ok(Step::Download {
        from,
        to,
        executable: step.flag("executable")?,
    })
}

fn parse_copy(step: &Node, copy: &Node, recipe: &Node, stages: &[Ident]) -> Result<Step> {
    refuse_other_keys(step, "copy", &["to", "from", "owner", "mode"])?;
    let to = parse_destination(step)?;
    let path = copy.text()?;
    if path.is_empty() {
        return Err(copy.error(
            "`copy` names no file",
            "write `.` for the recipe's whole folder",
        ));
    }

    let Some(from) = step.get("from") else {
        let from = CopySource {
            folder: copy.folder().to_owned(),
            path: path.into(),
            mode: step.get("mode").map(parse_mode).transpose()?,
            recipe_files: [recipe, copy]
                .map(|node| node.span.source.name.clone().into())
                .into(),
        };
        return Ok(Step::Copy {
            from,
            to,
            span: copy.span.clone(),
        });
    };

    if let Some(mode) = step.get("mode") {
        return Err(mode.error(
            "a `copy` with `from` keeps the files' own modes",
            "change them in a `run` step",
        ));
    }
    let components: Vec<_> = path
        .split('/')
        .filter(|name| !["", "."].contains(name))
        .collect();
    if components
        .iter()
        .rev()
        .skip(1)
        .any(|name| name.contains(['*', '?', '[']))
    {
        return Err(copy.error(
            "only the last name of a path may be a pattern",
            "write one step for each folder",
        ));
    }
    let path = format!("/{}", components.join("/"));
    Ok(Step::CopyFrom {
        from: parse_copy_origin(from, stages)?,
        path,
        to,
        span: copy.span.clone(),
    })
}

fn parse_mode(node: &Node) -> Result<u32> {
    let digits = node.text()?.trim_start_matches("0o");
    let mode = u32::from_str_radix(digits, 8)
        .ok()
        .filter(|mode| digits.len() >= 3 && *mode <= 0o777);
    mode.ok_or_else(|| {
        node.error(
            "`mode` is not three octal digits",
            "write it as in `mode: \"600\"`",
        )
    })
}

fn parse_destination(step: &Node) -> Result<Destination> {
    let path = parse_absolute_path(step.required("to", "/app")?, "to")?;
    Ok(Destination {
        path,
        owner: step
            .get("owner")
            .map(|owner| owner.parse_value(Account::SYNTAX_HINT))
            .transpose()?,
    })
}

pub fn parse_absolute_path(node: &Node, key: &str) -> Result<String> {
    match node.text()? {
        path if path.starts_with('/') => Ok(path.into()),
        _ => Err(node.error(
            format!("`{key}` is not an absolute path"),
            "start it with `/`",
        )),
    }
}

fn parse_copy_origin(node: &Node, stages: &[Ident]) -> Result<CopyOrigin> {
    let text = node.text()?;
    // Only an image reference can contain these characters. A bare word is always a stage.
    if text.contains(['/', ':']) {
        return node
            .parse_value("name a stage, or an image such as `alpine:3`")
            .map(CopyOrigin::Image);
    }
    let name = text.to_lowercase().replace('_', "-");
    match stages.iter().find(|stage| stage.as_str() == name) {
        Some(stage) => Ok(CopyOrigin::Stage(stage.clone())),
        None if stages.is_empty() => {
            let fix = format!(
                "add it under `stages`, above any that copies from it; \
                 for an image, write `{text}:latest`"
            );
            Err(node.error(format!("there is no stage `{text}` to copy from"), fix))
        }
        None => {
            Err(node
                .unknown_value_error("stage", &Vec::from_iter(stages.iter().map(Ident::as_str))))
        }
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
        if let Some(owner) = &self.owner {
            write!(f, " for {owner}")?;
        }
        Ok(())
    }
}

/// Lock files store a hash of this text for the steps of each stage, so the text must not change.
impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Copy { from, to, .. } => {
                write!(f, "copy {} to {to}", from.path.display())?;
                if let Some(mode) = from.mode {
                    write!(f, ", mode {mode:03o}")?;
                }
                Ok(())
            }
            Self::CopyFrom { from, path, to, .. } => write!(f, "copy {path} from {from} to {to}"),
            Self::Download {
                from,
                to,
                executable,
            } => {
                write!(
                    f,
                    "download {from} to {to}{}",
                    if *executable { ", executable" } else { "" }
                )
            }
            Self::Run { script, .. } => write!(f, "run {script}"),
        }
    }
}

impl Recipe {
    /// Returns the URLs of the `download` steps.
    pub fn downloads(&self) -> impl Iterator<Item = &RedactedUrl> {
        self.steps.iter().filter_map(|step| match step {
            Step::Download { from, .. } => Some(from),
            _ => None,
        })
    }

    /// Returns the images that the steps copy from.
    pub fn copy_source_images(&self) -> impl Iterator<Item = &ImageRef> {
        self.steps.iter().filter_map(|step| match step {
            Step::CopyFrom {
                from: CopyOrigin::Image(image),
                ..
            } => Some(image),
            _ => None,
        })
    }
}

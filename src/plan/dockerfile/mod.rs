//! A plan as a Dockerfile, and the files that it reads.
//!
//! One that stands alone downloads its packages. Those that cudabox builds take them from the store,
//! and differ only in those lines.

mod apt_sources;
pub mod extensions;
mod folder;
mod network;
pub mod steps;
pub mod stored;
pub mod syntax;

use std::path::PathBuf;

use minijinja::{Environment, UndefinedBehavior, context};
use serde::Serialize;

pub use folder::{INPUTS, write_folder};

use super::layers::{Asset, BUILD_VARIABLE, DuplicateLibraries, FileSource, Files, UNPACKED};
use super::lock::File;
use super::{ImagePlan, Layer, LocalFiles, StageOutputs};
use crate::model::{Blob, Error, Ident, MAX_LAYERS, Result};
use crate::recipe::{EXTENSIONS_STAGE, FileLocation};
use steps::Supplied;

const SIGNATURE: &str = "# Written by cudabox:";
/// Where a `.deb` that holds a repository is unpacked.
const INSTALLER: &str = "/tmp/installer";
const NVIDIA_KEYRING: &str = "/usr/share/keyrings/cuda-archive-keyring.asc";
const APT_INSTALL: &str = "apt-get install --yes --no-install-recommends";

pub struct Rendered {
    pub dockerfile: String,
    /// A name for each instruction that Docker counts as a step, after `FROM`.
    pub titles: Vec<String>,
    pub inputs: Vec<Input>,
    /// The most layers that one of its stages has.
    depth: usize,
}

impl Rendered {
    /// Refuses a Dockerfile that Docker would give up on near its end.
    pub fn buildable(self) -> Result<Self> {
        if self.depth > MAX_LAYERS {
            let message = format!("the Dockerfile would make {} layers, and Docker takes {MAX_LAYERS}", self.depth);
            return Err(Error::input(message, "join some steps, or use `cudabox build`, which merges layers"));
        }
        Ok(self)
    }
}

/// A file or folder of the build context.
#[derive(Clone, Debug)]
pub struct Input {
    pub path: String,
    pub content: Content,
}

#[derive(Clone, Debug)]
pub enum Content {
    Text {
        text: String,
        executable: bool,
    },
    Stored(Blob),
    /// A file that the recipe names, and its locked hash.
    Local(PathBuf, Option<Blob>),
    LocalFiles(LocalFiles),
}

/// Builds alone, under any `docker build`. `stages` are those that it copies from.
pub fn standalone(plan: &ImagePlan, stages: &[(Ident, ImagePlan)]) -> Rendered {
    let mut draft = Draft::begin(plan);
    let mut deepest = 0;
    for (name, stage) in stages {
        let mut own = Draft { folder: format!("{INPUTS}/stage-{name}"), ..Draft::begin(stage) };
        own.downloading();
        own.extensions(name.as_str() != EXTENSIONS_STAGE);
        if !stage.steps.is_empty() && name.as_str() != EXTENSIONS_STAGE {
            own.steps(Supplied::Downloading);
        }
        deepest = deepest.max(own.depth());
        let mut base = "BASE".to_owned();
        if stage.base_image != plan.base_image {
            base += &format!("_{}", name.shouted());
            draft.other_bases.push(format!("{base}={}", stage.base_image));
        }
        draft.stages.push(Stage { from: format!("${{{base}}} AS {name}"), blocks: own.blocks });
        draft.inputs.extend(own.inputs);
    }
    draft.downloading();
    draft.extensions(true);
    draft.steps(Supplied::Downloading);
    draft.ending(&plan.records);
    Rendered { depth: deepest.max(draft.depth()), ..draft.finish() }
}

/// All of the image that needs no network.
pub fn packages(plan: &ImagePlan, outputs: &StageOutputs) -> Rendered {
    let mut draft = Draft::begin(plan);
    stored::layers(plan, outputs).iter().for_each(|layer| draft.layer(layer, stored::run));
    if let Some(bootstrap) = &plan.bootstrap {
        draft.block("apt's sources");
        draft.asset(&bootstrap.sources_list);
    }
    draft.finish()
}

/// The rest of the image, on top of [`packages`].
pub fn steps(plan: &ImagePlan, outputs: &StageOutputs) -> Rendered {
    let mut draft = Draft::begin(plan);
    draft.steps(Supplied::Stored(outputs));
    draft.ending(&outputs.records(plan));
    draft.finish()
}

/// The commands that bring one layer's packages, by when they run.
#[derive(Default)]
struct Supply {
    /// The files, then the debs.
    first: Vec<String>,
    wheels: Vec<String>,
    last: Vec<String>,
}

/// The options of a layer's `RUN`, and its commands.
type Run = (Option<String>, Vec<String>);

fn commands(layer: &Layer, Supply { first, wheels, last: mut litter }: Supply) -> Vec<String> {
    let part = &layer.part;
    let mut commands = [&part.before[..], &first, &part.between, &wheels, &part.after].concat();
    commands.extend(layer.twins.as_ref().map(DuplicateLibraries::command));
    litter.extend(part.wheels.as_ref().is_some_and(|wheels| wheels.unpack).then(|| UNPACKED.into()));
    litter.extend(matches!(part.files, Some(Files::Installer(_))).then(|| INSTALLER.into()));
    commands.extend((!litter.is_empty()).then(|| format!("rm -rf {}", litter.join(" "))));
    commands
}

#[derive(Default, Serialize)]
struct Block {
    comment: String,
    instructions: Vec<String>,
}

#[derive(Serialize)]
struct Stage {
    from: String,
    blocks: Vec<Block>,
}

struct Draft<'a> {
    plan: &'a ImagePlan,
    /// Where its inputs are in the context.
    folder: String,
    /// Those that come before its own, and the arguments that they start from.
    stages: Vec<Stage>,
    other_bases: Vec<String>,
    blocks: Vec<Block>,
    titles: Vec<String>,
    inputs: Vec<Input>,
}

impl<'a> Draft<'a> {
    fn begin(plan: &'a ImagePlan) -> Self {
        let mut draft = Self {
            plan,
            folder: INPUTS.into(),
            stages: Vec::new(),
            other_bases: Vec::new(),
            blocks: Vec::new(),
            titles: Vec::new(),
            inputs: Vec::new(),
        };
        draft.block("Only while building");
        draft.line("ARG DEBIAN_FRONTEND=noninteractive");
        draft.line(format!("ARG {BUILD_VARIABLE}=1"));
        if draft.base_user().is_some() {
            draft.line("USER root");
        }
        draft
    }

    fn base_user(&self) -> Option<&'a crate::model::SafeName> {
        self.plan.base.as_ref()?.user.as_ref()
    }

    fn depth(&self) -> usize {
        self.plan.base.as_ref().map_or(1, |base| base.layers.len()) + self.titles.len()
    }

    fn block(&mut self, comment: &str) {
        self.blocks.push(Block { comment: comment.into(), instructions: Vec::new() });
    }

    fn line(&mut self, instruction: impl Into<String>) {
        self.blocks
            .last_mut()
            .into_iter()
            .zip([instruction.into()])
            .for_each(|(block, line)| block.instructions.push(line));
    }

    /// Declares a build argument where it is first used, so that changing it rebuilds no more than it must.
    fn argument(&mut self, declaration: String) {
        let line = format!("ARG {declaration}");
        if !self.blocks.iter().any(|block| block.instructions.contains(&line)) {
            self.line(line);
        }
    }

    /// An instruction that makes a layer. One with no title is too quick to announce.
    fn step(&mut self, title: &str, instruction: String) {
        self.titles.push(title.into());
        self.line(instruction);
    }

    /// Puts a file in the context, and gives its path there.
    fn input(&mut self, path: &str, content: Content) -> String {
        let path = format!("{}/{path}", self.folder);
        self.inputs.push(Input { path: path.clone(), content });
        path
    }

    fn asset(&mut self, asset: &Asset) {
        let name = asset.path.rsplit('/').next().unwrap_or_default();
        let from = self.input(name, Content::Text { text: asset.content.clone(), executable: asset.executable });
        self.step("", syntax::copy(&from, &asset.path));
    }

    fn layer(&mut self, layer: &Layer, run: fn(&mut Self, &Layer) -> Run) {
        let part = &layer.part;
        self.block(&part.title);
        part.assets.iter().for_each(|asset| self.asset(asset));
        let (flags, commands) = run(self, layer);
        if !commands.is_empty() {
            self.step(&part.title, syntax::run(flags.as_deref(), &commands));
        }
        if !part.env.is_empty() {
            self.line(syntax::env(&part.env));
        }
    }

    fn downloading(&mut self) {
        let plan = self.plan;
        if let Some(bootstrap) = &plan.bootstrap {
            let mut layer = Layer { debs: bootstrap.debs.clone(), ..Layer::default() };
            layer.part.title = "The base's own packages".into();
            self.layer(&layer, network::run);
        }
        if let Some(mut sources) = apt_sources::layer(plan) {
            // Any layer may need them, and most are served over TLS.
            let certificates = [
                "apt-get update".into(),
                format!("{APT_INSTALL} ca-certificates"),
                "rm -rf /var/lib/apt/lists/*".into(),
            ];
            sources.part.before.splice(..0, certificates);
            self.layer(&sources, |draft, layer| {
                draft.line("# hadolint ignore=DL3008");
                (None, layer.part.before.clone())
            });
        }
        let first_user = plan.layers.iter().position(|layer| layer.part.uses_nvidia_repository);
        for (position, layer) in plan.layers.iter().enumerate() {
            if Some(position) == first_user {
                network::nvidia_repository(self);
            }
            self.layer(layer, network::run);
        }
    }

    fn finish(mut self) -> Rendered {
        let depth = self.depth();
        self.stages.push(Stage { from: "${BASE}".into(), blocks: self.blocks });
        let mut templates = Environment::new();
        templates.set_undefined_behavior(UndefinedBehavior::Strict);
        let syntax = minijinja::syntax::SyntaxConfig::builder().trim_blocks(true).build();
        templates.set_syntax(syntax.expect("the delimiters are the default ones"));
        let values = context! {
            signature => SIGNATURE,
            headline => format!("{} on {}", self.plan.headline, self.plan.os),
            is_locked => self.plan.is_locked,
            base => self.plan.base_image.as_str(),
            other_bases => minijinja::value::Serde(&self.other_bases),
            stages => minijinja::value::Serde(&self.stages),
        };
        let dockerfile =
            templates.render_str(include_str!("Dockerfile.j2"), values).expect("a test renders the template");
        Rendered { dockerfile, titles: self.titles, inputs: self.inputs, depth }
    }
}

/// The start of a `pip install` of the layer's wheels.
fn pip_install(layer: &Layer) -> String {
    let mut command = "pip install --no-cache-dir".to_owned();
    if layer.part.wheels.as_ref().is_some_and(|wheels| wheels.unpack) {
        command += &format!(" --no-compile --target {UNPACKED}");
    }
    if layer.wheels.iter().any(|wheel| wheel.is_source()) {
        command += " --no-build-isolation";
    }
    command
}

/// Where the recipe says that a layer's file is, if it is the user's own.
fn own_location(layer: &Layer) -> Option<&FileLocation> {
    match layer.part.files.as_ref()?.source()? {
        FileSource::Own(location) => Some(location),
        FileSource::Published(..) => None,
    }
}

/// The command that unpacks a locked installer, if its debs are inside it, and the paths of those debs.
fn installer_debs(layer: &Layer) -> (Option<String>, Vec<String>) {
    let file = layer
        .files
        .first()
        .map(|File { name, .. }| format!("{}/{name}", crate::plan::layers::FILES))
        .unwrap_or_default();
    let inside = layer.debs.iter().filter(|deb| deb.source == crate::formats::deb::Origin::Installer);
    let paths: Vec<_> = inside
        .map(|deb| if deb.path.as_str() == "." { file.clone() } else { format!("{INSTALLER}/{}", deb.path) })
        .collect();
    (paths.iter().any(|path| *path != file).then(|| format!("dpkg-deb --extract {file} {INSTALLER}")), paths)
}

/// The commands that give the image's apt NVIDIA's repository at `address`, trusting only the key `fingerprint`.
fn nvidia_source(address: &str, fingerprint: &str) -> [String; 2] {
    [
        format!(
            "echo \"deb [signed-by={NVIDIA_KEYRING},{fingerprint}] {address}/ /\"\n> /etc/apt/sources.list.d/cuda.list"
        ),
        r"printf 'Package: *\nPin: release l=NVIDIA CUDA\nPin-Priority: 600\n' > /etc/apt/preferences.d/cuda".into(),
    ]
}

//! Collects Dockerfile instructions and fills in the template.
//!
//! A plan describes an image as data: its layers, steps and settings. A stage is a helper image
//! that the main image copies files from. An asset is a small text file that cudabox writes into
//! the image.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, UndefinedBehavior, context};
use serde::Serialize;

use super::install::LayerRun;
use super::{
    APT_INSTALL, ContextContent, ContextInput, INPUTS_DIR, RenderedDockerfile, SIGNATURE,
    apt_sources, network, syntax,
};
use crate::model::shell::shell;
use crate::model::{Ident, SafeName};
use crate::plan::layers::{Asset, BUILD_VARIABLE};
use crate::plan::{ImagePlan, Layer};

/// A group of instructions that share one comment in the Dockerfile.
#[derive(Default, Serialize)]
struct InstructionBlock {
    comment: String,
    instructions: Vec<String>,
}

#[derive(Serialize)]
struct RenderedStage {
    from: String,
    blocks: Vec<InstructionBlock>,
}

/// Collects the instructions of a Dockerfile and the files that they read.
pub(super) struct DockerfileWriter<'a> {
    pub plan: &'a ImagePlan,
    /// The folder of the build context that receives this writer's inputs.
    folder: String,
    /// The stages that come before the image's own instructions.
    stages: Vec<RenderedStage>,
    /// The `ARG` declarations for stages whose base image differs from the image's.
    other_bases: Vec<String>,
    blocks: Vec<InstructionBlock>,
    /// The progress title of each instruction that creates a layer.
    titles: Vec<String>,
    /// The program through which commands must run, once a conda environment needs activating.
    pub wrapper: Option<String>,
    inputs: Vec<ContextInput>,
}

impl<'a> DockerfileWriter<'a> {
    pub fn new(plan: &'a ImagePlan) -> Self {
        let mut writer = Self {
            plan,
            folder: INPUTS_DIR.into(),
            stages: Vec::new(),
            other_bases: Vec::new(),
            blocks: Vec::new(),
            titles: Vec::new(),
            wrapper: None,
            inputs: Vec::new(),
        };
        writer.start_block("These apply only during the build");
        writer.add_line("ARG DEBIAN_FRONTEND=noninteractive");
        writer.add_line(format!("ARG {BUILD_VARIABLE}=1"));
        if writer.base_user().is_some() {
            writer.add_line("USER root");
        }
        writer
    }

    /// Starts a stage, whose inputs get their own folder in the build context.
    pub fn for_stage(name: &Ident, plan: &'a ImagePlan) -> Self {
        Self {
            folder: format!("{INPUTS_DIR}/stage-{name}"),
            ..Self::new(plan)
        }
    }

    /// Adds a finished stage, which comes before the image's own instructions.
    pub fn add_stage(&mut self, name: &Ident, stage: DockerfileWriter) {
        let mut base_argument = "BASE".to_owned();
        if stage.plan.base_image != self.plan.base_image {
            base_argument += &format!("_{}", name.to_env_name());
            self.other_bases
                .push(format!("{base_argument}={}", stage.plan.base_image));
        }
        self.stages.push(RenderedStage {
            from: format!("${{{base_argument}}} AS {name}"),
            blocks: stage.blocks,
        });
        self.inputs.extend(stage.inputs);
    }

    /// Returns the base image's `USER`, if it sets one.
    pub fn base_user(&self) -> Option<&'a SafeName> {
        self.plan.base.as_ref()?.user.as_ref()
    }

    /// Returns the number of layers so far, including those of the base image. An unknown base
    /// counts as one layer.
    pub fn depth(&self) -> usize {
        self.plan.base.as_ref().map_or(1, |base| base.layers.len()) + self.titles.len()
    }

    pub fn start_block(&mut self, comment: &str) {
        self.blocks.push(InstructionBlock {
            comment: comment.into(),
            instructions: Vec::new(),
        });
    }

    pub fn add_line(&mut self, instruction: impl Into<String>) {
        if let Some(block) = self.blocks.last_mut() {
            block.instructions.push(instruction.into());
        }
    }

    /// Declares a build argument just before its first use, so that changing it does not rebuild
    /// earlier layers.
    pub fn declare_argument(&mut self, declaration: String) {
        let line = format!("ARG {declaration}");
        if !self
            .blocks
            .iter()
            .any(|block| block.instructions.contains(&line))
        {
            self.add_line(line);
        }
    }

    /// Adds an instruction that creates a layer. An instruction with an empty title is not shown in
    /// progress output.
    pub fn add_step(&mut self, title: &str, instruction: String) {
        self.titles.push(title.into());
        self.add_line(instruction);
    }

    /// Adds a file to the build context and returns its path there.
    pub fn add_input(&mut self, path: &str, content: ContextContent) -> String {
        let path = format!("{}/{path}", self.folder);
        self.inputs.push(ContextInput {
            path: path.clone(),
            content,
        });
        path
    }

    pub fn copy_asset(&mut self, asset: &Asset) {
        let name = asset.path.rsplit('/').next().unwrap_or_default();
        let from = self.add_input(
            name,
            ContextContent::Text {
                text: asset.content.clone(),
                executable: asset.executable,
            },
        );
        self.add_step("", syntax::copy(&from, &asset.path));
    }

    /// Writes one layer. `run` provides its `RUN` instruction, and may first add other
    /// instructions.
    pub fn write_layer(&mut self, layer: &Layer, run: fn(&mut Self, &Layer) -> LayerRun) {
        let spec = &layer.spec;
        self.start_block(&spec.title);
        for asset in &spec.assets {
            self.copy_asset(asset);
        }
        let LayerRun { flags, commands } = run(self, layer);
        if !commands.is_empty() {
            self.add_step(&spec.title, syntax::run(flags.as_deref(), &commands));
        }
        if !spec.env.is_empty() {
            self.add_line(syntax::env(&spec.env));
        }
    }

    /// Writes all package layers, with commands that download their packages.
    pub fn write_downloaded_layers(&mut self) {
        let plan = self.plan;
        // A bootstrapped base is one that cudabox assembles from debs instead of pulling an image.
        if let Some(bootstrap) = &plan.bootstrap {
            let mut layer = Layer {
                debs: bootstrap.debs.clone(),
                ..Layer::default()
            };
            layer.spec.title = "The packages of the base system".into();
            self.write_layer(&layer, network::layer_run);
        }
        if let Some(mut sources) = apt_sources::layer(plan) {
            // Any layer may need these sources, and most of them are served over TLS.
            let certificates =
                shell!("apt.sh", install_certificates, apt_install = APT_INSTALL).commands();
            sources.spec.before_debs.splice(..0, certificates);
            self.write_layer(&sources, |writer, layer| {
                // The hadolint linter would warn that the certificates are not pinned.
                writer.add_line("# hadolint ignore=DL3008");
                LayerRun {
                    flags: None,
                    commands: layer.spec.before_debs.clone(),
                }
            });
        }
        let first_nvidia_layer = plan
            .layers
            .iter()
            .position(|layer| layer.spec.uses_nvidia_repository);
        for (position, layer) in plan.layers.iter().enumerate() {
            if Some(position) == first_nvidia_layer {
                network::write_nvidia_repository(self);
            }
            self.write_layer(layer, network::layer_run);
            if layer.conda.is_some() {
                self.write_activation();
            }
        }
        if let Some(patches) = &plan.patches {
            self.write_layer(patches, network::layer_run);
        }
    }

    pub fn finish(mut self) -> RenderedDockerfile {
        let depth = self.depth();
        self.stages.push(RenderedStage {
            from: "${BASE}".into(),
            blocks: self.blocks,
        });
        let mut templates = Environment::new();
        templates.set_undefined_behavior(UndefinedBehavior::Strict);
        let syntax = SyntaxConfig::builder().trim_blocks(true).build();
        templates.set_syntax(syntax.expect("the delimiters are the default ones"));
        let values = context! {
            signature => SIGNATURE,
            headline => format!("{} on {}", self.plan.headline, self.plan.os),
            is_locked => self.plan.is_locked,
            base => self.plan.base_image.as_str(),
            other_bases => Serde(&self.other_bases),
            stages => Serde(&self.stages),
        };
        let dockerfile = templates
            .render_str(include_str!("Dockerfile.j2"), values)
            .expect("a test checks that the built-in template renders");
        RenderedDockerfile {
            dockerfile,
            titles: self.titles,
            inputs: self.inputs,
            depth,
        }
    }
}

//! `cudabox export` writes a recipe or its image in another tool's format.
//!
//! A recipe is the YAML file that describes an image. A recipe with a `matrix` key expands to
//! several variants, called entries. A bundle is one archive with everything that an offline build
//! needs. Lmod is the environment module system of many HPC clusters, and SIF is the image format
//! of Apptainer.

use std::path::{Path, PathBuf};

use clap::builder::NonEmptyStringValueParser;
use indicatif::DecimalBytes;
use serde::Serialize;

use crate::cli::args::{AsIsFlag, BuildFlags, ForceFlag, RecipeFlags};
use crate::cli::outcome::Outcome;
use crate::cli::output::matrix::{MatrixJson, RecipeJson, summarize};
use crate::files::expand_home;
use crate::host::Terminal;
use crate::model::{Cause, Finding, ImageRef, Result};
use crate::publish::Digest;
use crate::publish::export::{github, lmod, shell_join, slurm};
use crate::workflow::export::{self, ExportedModules, Exporter};

#[derive(clap::Subcommand)]
pub enum ExportCommand {
    /// Write one file from which `cudabox build --bundle` builds with no network
    Bundle {
        #[command(flatten)]
        flags: ImageExportFlags,
        /// Leave out the nvcc that is needed to verify a `runtime` image
        #[arg(long)]
        no_verify: bool,
    },
    /// Write the image as an OCI layout, with the same digest as `cudabox publish` gives it
    Oci(ImageExportFlags),
    /// Write the image's software bill of materials in CycloneDX format
    Sbom {
        #[command(flatten)]
        flags: ImageExportFlags,
        /// Use only the lock file and build nothing. This leaves out the base image's packages and
        /// whatever the steps install
        #[arg(long)]
        from_lock: bool,
    },
    /// Write the image as a SIF file for Apptainer
    Apptainer(ImageExportFlags),
    /// Write a tree of Lmod modules, for use as in `module load cuda/12.9`
    Lmod {
        #[command(flatten)]
        flags: ImageExportFlags,
        /// Append this to the module's version, as in cuda/12.9-torch
        #[arg(long)]
        suffix: Option<lmod::ModuleSuffix>,
    },
    /// Write a SIF file and a Slurm script that runs the checks or a command on a GPU node
    Slurm {
        #[command(flatten)]
        flags: ImageExportFlags,
        /// Use this SIF file or `docker://` image, and build nothing
        #[arg(long, value_name = "SIF|URL", value_parser = NonEmptyStringValueParser::new())]
        image: Option<String>,
        #[command(flatten)]
        job: slurm::SlurmJobArgs,
    },
    /// Write a devcontainer.json with GPU access
    Devcontainer(ContainerConfigFlags),
    /// Write a compose.yaml with GPU access
    Compose(ContainerConfigFlags),
    /// Write GitHub Actions workflows that build each matrix entry, and that take updates
    Github {
        #[command(flatten)]
        flags: TextExportFlags,
        #[command(flatten)]
        workflow: github::GithubWorkflowArgs,
    },
}

/// The flags of the formats that are made from a lock or an image.
#[derive(clap::Args)]
pub struct ImageExportFlags {
    #[command(flatten)]
    recipe: RecipeFlags,
    /// The file or folder to write to
    #[arg(long, value_name = "PATH", value_parser = expand_home)]
    out: PathBuf,
    #[command(flatten)]
    as_is: AsIsFlag,
    #[command(flatten)]
    build: BuildFlags,
    #[command(flatten)]
    force: ForceFlag,
}

/// The flags of the formats that need only the recipe.
#[derive(clap::Args)]
pub struct TextExportFlags {
    #[command(flatten)]
    recipe: RecipeFlags,
    /// The file or folder to write to [default: print the text]
    #[arg(long, value_name = "PATH", value_parser = expand_home)]
    out: Option<PathBuf>,
    #[command(flatten)]
    force: ForceFlag,
}

#[derive(clap::Args)]
pub struct ContainerConfigFlags {
    #[command(flatten)]
    flags: TextExportFlags,
    /// Use this published image instead of the one that `cudabox build` makes
    #[arg(long, value_name = "IMAGE")]
    image: Option<ImageRef>,
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum ExportJson {
    Printed {
        text: String,
    },
    File {
        path: String,
    },
    PrintedWorkflows {
        text: String,
        upkeep_text: Option<String>,
    },
    Workflows {
        path: String,
        upkeep_path: Option<String>,
    },
    Oci {
        path: String,
        digest: Digest,
        name: String,
    },
    Slurm {
        path: String,
        image: String,
    },
    Lmod {
        path: String,
        modulepath: String,
        #[serde(flatten)]
        recipes: MatrixJson<ModulesJson>,
    },
}

#[derive(Serialize)]
pub struct ModulesJson {
    modules: Vec<String>,
}

impl RecipeJson for ModulesJson {}

pub async fn run(command: &ExportCommand, terminal: &Terminal) -> Result<Outcome<ExportJson>> {
    let file_json = |path: PathBuf| ExportJson::File {
        path: report_written_path(terminal, &path),
    };
    let json = match command {
        ExportCommand::Bundle { flags, no_verify } => {
            file_json(flags.exporter(terminal)?.bundle(!no_verify).await?)
        }
        ExportCommand::Oci(flags) => {
            let (digest, name) = flags.exporter(terminal)?.oci_layout().await?;
            ExportJson::Oci {
                path: report_written_path(terminal, &flags.out),
                digest,
                name,
            }
        }
        ExportCommand::Sbom { flags, from_lock } => {
            file_json(flags.exporter(terminal)?.sbom(*from_lock).await?)
        }
        ExportCommand::Apptainer(flags) => file_json(flags.exporter(terminal)?.apptainer().await?),
        ExportCommand::Lmod { flags, suffix } => {
            let exported = flags.exporter(terminal)?.lmod(suffix.as_ref()).await?;
            return report_modules(terminal, &flags.out, exported);
        }
        ExportCommand::Slurm { flags, image, job } => {
            let (path, image) = flags
                .exporter(terminal)?
                .slurm(image.as_deref(), job)
                .await?;
            ExportJson::Slurm {
                path: report_written_path(terminal, &path),
                image,
            }
        }
        ExportCommand::Devcontainer(ContainerConfigFlags { flags, image }) => {
            let text = export::devcontainer(&flags.recipe.file(), image.as_ref(), terminal)?;
            // Editors find the file only by its name, so any other path is treated as a folder.
            // Joining `""` adds the trailing slash that marks a folder.
            let has_json_extension = |out: &Path| {
                out.extension()
                    .is_some_and(|extension| extension.eq_ignore_ascii_case("json"))
            };
            let out = flags.out.as_ref().map(|out| {
                if has_json_extension(out) {
                    out.clone()
                } else {
                    out.join("")
                }
            });
            flags.print_or_write(terminal, out.as_deref(), "devcontainer.json", text)?
        }
        ExportCommand::Compose(ContainerConfigFlags { flags, image }) => {
            let text = export::compose(&flags.recipe.file(), image.as_ref(), terminal)?;
            flags.print_or_write(terminal, flags.out.as_deref(), "compose.yaml", text)?
        }
        ExportCommand::Github { flags, workflow } => {
            let workflows =
                export::github_workflow(&flags.recipe.file(), workflow, terminal).await?;
            flags.print_or_write_workflows(terminal, workflows)?
        }
    };
    Ok(Outcome::success(json))
}

impl ImageExportFlags {
    fn exporter(&self, terminal: &Terminal) -> Result<Exporter<'_>> {
        let session = self
            .build
            .session(self.recipe.file(), self.as_is.is_set, terminal)?;
        Ok(Exporter {
            session,
            out: &self.out,
            force: self.force.is_set,
        })
    }
}

impl TextExportFlags {
    fn print_or_write_workflows(
        &self,
        terminal: &Terminal,
        workflows: github::GithubWorkflows,
    ) -> Result<ExportJson> {
        let Some(out) = &self.out else {
            terminal.print_result(&workflows.build);
            if workflows.upkeep.is_some() {
                let note = Finding::note(
                    Cause::NotCarried,
                    "the upkeep workflow needs a file of its own",
                );
                terminal
                    .emit(note.with_fix("pass `--out .github/workflows/` to write both workflows"));
            }
            return Ok(ExportJson::PrintedWorkflows {
                text: workflows.build,
                upkeep_text: workflows.upkeep,
            });
        };
        let (path, upkeep_path) =
            export::write_github_workflows(out, &workflows, self.force.is_set, terminal)?;
        Ok(ExportJson::Workflows {
            path: report_written_path(terminal, &path),
            upkeep_path: upkeep_path.map(|path| report_written_path(terminal, &path)),
        })
    }

    /// Prints a text, or writes it to `out`. If `out` is a folder, the file is called `name`.
    fn print_or_write(
        &self,
        terminal: &Terminal,
        out: Option<&Path>,
        name: &str,
        text: String,
    ) -> Result<ExportJson> {
        let Some(out) = out else {
            terminal.print_result(&text);
            return Ok(ExportJson::Printed { text });
        };
        let path = export::write_text(out, name, &text, self.force.is_set, terminal)?;
        Ok(ExportJson::File {
            path: report_written_path(terminal, &path),
        })
    }
}

/// Prints the result of `export lmod`, with the `module use` command for the new tree.
fn report_modules(
    terminal: &Terminal,
    out: &Path,
    exported: ExportedModules,
) -> Result<Outcome<ExportJson>> {
    let entry_outcome = |modules: Vec<String>| {
        let summary = modules.join(", ");
        Outcome::success(ModulesJson { modules }).with_summary(summary)
    };
    let results = exported
        .modules
        .into_iter()
        .map(|result| result.map(entry_outcome))
        .collect();
    let outcome = summarize(&exported.matrix, results, "exported", terminal)?;
    let modulepath = exported.modulefiles.display().to_string();
    if exported.modulefiles.exists() {
        terminal.print_result(format!("module use {}", shell_join([modulepath.as_str()])));
    }
    Ok(outcome.map(|recipes| ExportJson::Lmod {
        path: out.display().to_string(),
        modulepath,
        recipes,
    }))
}

/// Reports that `path` was written, and returns it as text.
fn report_written_path(terminal: &Terminal, path: &Path) -> String {
    let size = match path.metadata() {
        Ok(metadata) if metadata.is_file() => format!(" ({})", DecimalBytes(metadata.len())),
        _ => String::new(),
    };
    let path = path.display().to_string();
    terminal.status("Exported", format!("{path}{size}"));
    terminal.print_result(&path);
    path
}

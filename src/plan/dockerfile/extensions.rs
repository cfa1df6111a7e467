//! Writes the instructions that compile extensions into wheels and install them.
//!
//! An extension is a Python package that is built from source, such as a PyTorch CUDA extension. A
//! lock records the exact versions and hashes of everything that a recipe installs. An extension is
//! compiled either in the image itself or in a separate build stage.

use super::syntax::{self, shell_quote};
use super::{APT_INSTALL, ContextContent, DockerfileWriter, network};
use crate::formats::wheel::Toolchain;
use crate::model::shell::shell;
use crate::plan::PlannedExtension;
use crate::recipe::{EXTENSIONS_STAGE, ExtensionSource};

/// The temporary folder for an extension's build tools, which take precedence over the image's
/// packages.
pub const BUILD_TOOLS_DIR: &str = "/tmp/tools";
/// The folder that receives the compiled wheels, with a subfolder for each extension.
pub const BUILT_WHEELS_DIR: &str = "/tmp/built";

/// The temporary folder for the files of a package in a local folder.
const LOCAL_SOURCE_DIR: &str = "/tmp/source";

/// Returns a `pip wheel` command with the extension's variables. The caller appends what to build.
/// `has_tools` means that the build requirements are already installed, so pip's build isolation is
/// turned off.
pub fn pip_wheel(extension: &PlannedExtension, has_tools: bool) -> String {
    let mut lines: Vec<_> = extension
        .spec
        .env
        .iter()
        .map(|(name, value)| format!("{name}={}", syntax::value(value)))
        .collect();
    if has_tools {
        lines.push(shell!("steps.sh", prefer_build_tools, tools = BUILD_TOOLS_DIR).text());
    }
    let name = &extension.spec.name;
    let isolation = if has_tools {
        " --no-build-isolation"
    } else {
        ""
    };
    lines.push(format!(
        "pip wheel --verbose --no-cache-dir --no-deps{isolation} \
         --wheel-dir {BUILT_WHEELS_DIR}/{name}"
    ));
    lines.join("\n")
}

impl DockerfileWriter<'_> {
    /// Writes one step for each extension. Unless `should_install` is set, the wheels stay in
    /// [`BUILT_WHEELS_DIR`] for another stage to copy.
    pub(super) fn write_extensions(
        &mut self,
        extensions: &[PlannedExtension],
        should_install: bool,
    ) {
        for extension in extensions {
            let spec = &extension.spec;
            let name = &spec.name;
            let mut commands = Vec::new();
            if spec.is_built_in_separate_stage {
                self.start_block(&format!("{name}, from the stage that compiled it"));
                let folder = format!("{BUILT_WHEELS_DIR}/{name}");
                self.add_line(syntax::copy_with(
                    &format!("--from={EXTENSIONS_STAGE} "),
                    &folder,
                    &folder,
                ));
            } else if should_install || spec.toolchain() > Toolchain::Python {
                let suffix = if spec.wheels.is_some() && extension.locked.is_none() {
                    ", from its source, because only a lock chooses a prebuilt wheel"
                } else if spec.needs_compiling() {
                    ", from its source"
                } else {
                    ""
                };
                self.start_block(&format!("{name}{suffix}"));
                commands = self.compile_commands(extension);
            } else {
                continue;
            }
            if should_install {
                commands.push(install_wheel(extension));
            }

            let mut temporary_paths = Vec::new();
            if should_install {
                temporary_paths.push(BUILT_WHEELS_DIR);
            }
            if !spec.is_built_in_separate_stage {
                temporary_paths.push(BUILD_TOOLS_DIR);
                if extension.files.is_some() {
                    temporary_paths.push(LOCAL_SOURCE_DIR);
                }
                if self.plan.is_locked {
                    // `compile_commands` copies its requirements files there.
                    temporary_paths.push("/tmp/lists");
                }
            }
            commands.push(format!("rm -rf {}", temporary_paths.join(" ")));
            // The hadolint linter would warn about unpinned apt (DL3008) and pip (DL3013) packages.
            self.add_line("# hadolint ignore=DL3008,DL3013");
            self.add_step(name.as_ref(), syntax::run(None, &commands));
        }
    }

    /// Returns the commands that install an extension's build tools and compile its wheel.
    fn compile_commands(&mut self, extension: &PlannedExtension) -> Vec<String> {
        let spec = &extension.spec;
        let name = &spec.name;
        let mut commands = Vec::new();
        self.declare_argument("PIP_INDEX_URL".into());
        let is_from_git = matches!(spec.source, ExtensionSource::Git { .. });
        if is_from_git {
            commands.extend(
                shell!("apt.sh", install_git_if_missing, apt_install = APT_INSTALL).commands(),
            );
        }

        if let Some(files) = &extension.files {
            let from = self.add_input(
                &format!("{name}.source"),
                ContextContent::LocalFiles(files.clone()),
            );
            self.add_step("", syntax::copy(&format!("{from}/"), LOCAL_SOURCE_DIR));
        }

        let mut copy_requirements = |file: &str, text: String| {
            let from = self.add_input(
                &format!("{name}.{file}"),
                ContextContent::Text {
                    text,
                    executable: false,
                },
            );
            self.add_step("", syntax::copy(&from, &format!("/tmp/lists/{file}")));
            format!("-r /tmp/lists/{file}")
        };
        // These are pip's arguments for the extension's source and for its build tools.
        let (source, tools) = match &extension.locked {
            Some(locked) => {
                let requirement = match (&spec.source, locked.as_source()) {
                    (ExtensionSource::Index(_), Some(sdist)) => sdist.requirement().to_string(),
                    _ => spec.requirement(locked.commit.as_ref().map(|commit| commit.as_str())),
                };
                // pip cannot check the hash of a git checkout. The commit pins it instead.
                let hash = if is_from_git {
                    String::new()
                } else {
                    format!(" --hash=sha256:{}", locked.blob.sha256)
                };
                let tools = (!locked.tools.is_empty()).then(|| {
                    copy_requirements("tools.txt", network::hashed_requirements(&locked.tools))
                });
                let source = match extension.files {
                    Some(_) => LOCAL_SOURCE_DIR.into(),
                    None => copy_requirements("source.txt", format!("{requirement}{hash}\n")),
                };
                (source, tools.map(|list| format!("--no-deps {list}")))
            }
            None => {
                let tools = Vec::from_iter(
                    spec.extra_build_requirements()
                        .iter()
                        .map(|tool| shell_quote(&tool.to_string())),
                )
                .join(" ");
                let source = match extension.files {
                    Some(_) => LOCAL_SOURCE_DIR.into(),
                    None => shell_quote(&spec.to_string()),
                };
                (source, (!spec.uses_build_isolation).then_some(tools))
            }
        };

        let has_tools =
            spec.needs_compiling() && (extension.locked.is_some() || !spec.uses_build_isolation);
        if let Some(tools) = tools {
            commands.push(format!(
                "pip install --no-cache-dir --target {BUILD_TOOLS_DIR} {tools}"
            ));
        }
        let mut options = if spec.needs_compiling() {
            format!("--no-binary {name} ")
        } else {
            String::new()
        };
        if let Some(index_name) = &extension.index {
            options += &format!("--index-url {} ", network::named_index(self, index_name));
        }
        commands.push(format!(
            "{}\n{options}{source}",
            pip_wheel(extension, has_tools)
        ));
        commands
    }
}

/// Returns the command that installs a compiled wheel. A lock already lists its dependencies.
fn install_wheel(extension: &PlannedExtension) -> String {
    let wheel = format!("{BUILT_WHEELS_DIR}/{}/*.whl", extension.spec.name);
    let extras = Vec::from_iter(extension.spec.extras.iter().map(ToString::to_string)).join(",");
    if extension.files.is_some() {
        // The recipe lists a folder's dependencies.
        format!("pip install --no-cache-dir --no-deps --force-reinstall {wheel}")
    } else if extension.locked.is_some() {
        format!("pip install --no-cache-dir --no-deps {wheel}")
    } else if extras.is_empty() {
        format!("pip install --no-cache-dir {wheel}")
    } else {
        shell!(
            "steps.sh",
            install_wheel_with_extras,
            wheel = wheel,
            extras = extras
        )
        .text()
    }
}

//! Writes the instructions that compile extensions into wheels and install them.

use super::syntax::{self, shell_quote};
use super::{APT_INSTALL, ContextContent, DockerfileWriter, network};
use crate::model::shell::shell;
use crate::plan::PlannedExtension;
use crate::recipe::{EXTENSIONS_STAGE, ExtensionSource};

/// The temporary folder for an extension's build tools, which take precedence over the image's
/// packages.
pub const BUILD_TOOLS_DIR: &str = "/tmp/tools";
/// The folder that receives the compiled wheels, with a subfolder for each extension.
pub const BUILT_WHEELS_DIR: &str = "/tmp/built";

/// Returns a `pip wheel` command with the extension's variables. The caller appends what to build.
pub fn pip_wheel(extension: &PlannedExtension, has_tools: bool) -> String {
    let mut lines: Vec<_> = extension
        .wanted
        .env
        .iter()
        .map(|(name, value)| format!("{name}={}", syntax::value(value)))
        .collect();
    if has_tools {
        lines.push(shell!("steps.sh", prefer_build_tools, tools = BUILD_TOOLS_DIR).text());
    }
    let name = &extension.wanted.name;
    let isolation = if has_tools {
        " --no-build-isolation"
    } else {
        ""
    };
    lines
        .push(format!("pip wheel --verbose --no-cache-dir --no-deps{isolation} --wheel-dir {BUILT_WHEELS_DIR}/{name}"));
    lines.join("\n")
}

impl DockerfileWriter<'_> {
    /// Writes one step for each extension. Unless `installs` is set, the wheels stay in
    /// [`BUILT_WHEELS_DIR`] for another stage to copy.
    pub(super) fn write_extensions(&mut self, installs: bool) {
        for extension in &self.plan.extensions {
            let wanted = &extension.wanted;
            let name = &wanted.name;
            let mut commands = Vec::new();
            if wanted.in_stage {
                self.start_block(&format!("{name}, from the stage that compiled it"));
                let folder = format!("{BUILT_WHEELS_DIR}/{name}");
                self.add_line(syntax::copy_with(
                    &format!("--from={EXTENSIONS_STAGE} "),
                    &folder,
                    &folder,
                ));
            } else if installs || wanted.needs_compiling() {
                self.start_block(&format!(
                    "{name}{}",
                    if wanted.needs_compiling() {
                        ", from its source"
                    } else {
                        ""
                    }
                ));
                commands = self.compile_commands(extension);
            } else {
                continue;
            }
            if installs {
                commands.push(install_wheel(extension));
            }

            let mut temporary_paths = Vec::new();
            if installs {
                temporary_paths.push(BUILT_WHEELS_DIR);
            }
            if !wanted.in_stage {
                temporary_paths.push(BUILD_TOOLS_DIR);
                if self.plan.is_locked {
                    temporary_paths.push("/tmp/lists");
                }
            }
            commands.push(format!("rm -rf {}", temporary_paths.join(" ")));
            self.add_line("# hadolint ignore=DL3008,DL3013");
            self.add_step(name.as_ref(), syntax::run(None, &commands));
        }
    }

    /// Returns the commands that install an extension's build tools and compile its wheel.
    fn compile_commands(&mut self, extension: &PlannedExtension) -> Vec<String> {
        let wanted = &extension.wanted;
        let name = &wanted.name;
        let mut commands = Vec::new();
        self.declare_argument("PIP_INDEX_URL".into());
        let is_git = matches!(wanted.source, ExtensionSource::Git { .. });
        if is_git {
            commands.extend(
                shell!("apt.sh", install_git_if_missing, apt_install = APT_INSTALL).commands(),
            );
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
        let (source, tools) = match &extension.locked {
            Some(locked) => {
                let source = match (&wanted.source, locked.as_source()) {
                    (ExtensionSource::Index(_), Some(sdist)) => sdist.requirement().to_string(),
                    _ => wanted.requirement(locked.commit.as_ref().map(|commit| commit.as_str())),
                };
                let hash = if is_git {
                    String::new()
                } else {
                    format!(" --hash=sha256:{}", locked.blob.sha256)
                };
                let tools = (!locked.tools.is_empty()).then(|| {
                    copy_requirements("tools.txt", network::hashed_requirements(&locked.tools))
                });
                (
                    copy_requirements("source.txt", format!("{source}{hash}\n")),
                    tools.map(|list| format!("--no-deps {list}")),
                )
            }
            None => {
                let tools = Vec::from_iter(
                    wanted
                        .extra_build_requirements()
                        .iter()
                        .map(|tool| shell_quote(&tool.to_string())),
                )
                .join(" ");
                (
                    shell_quote(&wanted.to_string()),
                    (!wanted.is_isolated).then_some(tools),
                )
            }
        };

        let has_tools =
            wanted.needs_compiling() && (extension.locked.is_some() || !wanted.is_isolated);
        commands.extend(
            tools.map(|tools| {
                format!("pip install --no-cache-dir --target {BUILD_TOOLS_DIR} {tools}")
            }),
        );
        let mut options = if wanted.needs_compiling() {
            format!("--no-binary {name} ")
        } else {
            String::new()
        };
        if let Some(role) = &extension.index {
            options += &format!("--index-url {} ", network::named_index(self, role));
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
    let wheel = format!("{BUILT_WHEELS_DIR}/{}/*.whl", extension.wanted.name);
    let extras = Vec::from_iter(extension.wanted.extras.iter().map(ToString::to_string)).join(",");
    if extension.locked.is_some() {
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

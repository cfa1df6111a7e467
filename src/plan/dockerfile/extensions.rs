//! Compiles extensions into wheels, and installs those.

use super::syntax::{self, word};
use super::{APT_INSTALL, Content, Draft, network};
use crate::plan::Extension;
use crate::recipe::{EXTENSIONS_STAGE, ExtensionSource};

/// What an extension is compiled with goes here, ahead of the image's own packages, and does not stay.
pub const TOOLS: &str = "/tmp/tools";
pub const BUILT: &str = "/tmp/built";

/// `pip wheel`, with the extension's variables. What to build is still to be added.
pub fn pip_wheel(extension: &Extension, has_tools: bool) -> String {
    let mut lines: Vec<_> =
        extension.wanted.env.iter().map(|(name, it)| format!("{name}={}", syntax::value(it))).collect();
    if has_tools {
        lines.push(format!(r#"PYTHONPATH="{TOOLS}${{PYTHONPATH:+:$PYTHONPATH}}" PATH="{TOOLS}/bin:$PATH""#));
    }
    let (name, isolation) = (&extension.wanted.name, if has_tools { " --no-build-isolation" } else { "" });
    lines.push(format!("pip wheel --verbose --no-cache-dir --no-deps{isolation} --wheel-dir {BUILT}/{name}"));
    lines.join("\n")
}

impl Draft<'_> {
    /// A stage that only compiles leaves the wheels in [`BUILT`].
    pub(super) fn extensions(&mut self, installs: bool) {
        for extension in &self.plan.extensions {
            let (wanted, name) = (&extension.wanted, &extension.wanted.name);
            let mut commands = Vec::new();
            if wanted.in_stage {
                self.block(&format!("{name}, as it was compiled"));
                let folder = format!("{BUILT}/{name}");
                self.line(syntax::copy_with(&format!("--from={EXTENSIONS_STAGE} "), &folder, &folder));
            } else if installs || wanted.needs_compiling() {
                self.block(&format!("{name}{}", if wanted.needs_compiling() { ", from its source" } else { "" }));
                commands = self.compiling(extension);
            } else {
                continue;
            }
            if installs {
                let extras = Vec::from_iter(wanted.extras.iter().map(ToString::to_string)).join(",");
                let wheel = format!("{BUILT}/{name}/*.whl");
                commands.push(match () {
                    _ if extension.locked.is_some() => format!("pip install --no-cache-dir --no-deps {wheel}"),
                    _ if extras.is_empty() => format!("pip install --no-cache-dir {wheel}"),
                    _ => format!(r#"pip install --no-cache-dir "$(echo {wheel})[{extras}]""#),
                });
            }
            let litter =
                [(BUILT, installs), (TOOLS, !wanted.in_stage), ("/tmp/lists", !wanted.in_stage && self.plan.is_locked)];
            let litter: Vec<_> = litter.into_iter().filter(|(_, is_there)| *is_there).map(|(path, _)| path).collect();
            commands.push(format!("rm -rf {}", litter.join(" ")));
            self.line("# hadolint ignore=DL3008,DL3013");
            self.step(name.as_ref(), syntax::run(None, &commands));
        }
    }

    fn compiling(&mut self, extension: &Extension) -> Vec<String> {
        let (wanted, name, mut commands) = (&extension.wanted, &extension.wanted.name, Vec::new());
        self.argument("PIP_INDEX_URL".into());
        let is_git = matches!(wanted.source, ExtensionSource::Git { .. });
        if is_git {
            commands.push(format!("{{ command -v git || {{ apt-get update && {APT_INSTALL} git; }}; }}"));
            commands.push("rm -rf /var/lib/apt/lists/*".into());
        }
        let mut list = |file: &str, text: String| {
            let from = self.input(&format!("{name}.{file}"), Content::Text { text, executable: false });
            self.step("", syntax::copy(&from, &format!("/tmp/lists/{file}")));
            format!("-r /tmp/lists/{file}")
        };
        let (source, tools) = match &extension.locked {
            Some(locked) => {
                let source = match (&wanted.source, locked.as_source()) {
                    (ExtensionSource::Index(_), Some(sdist)) => sdist.requirement().to_string(),
                    _ => wanted.requirement(locked.commit.as_ref().map(|commit| commit.as_str())),
                };
                let hash = if is_git { String::new() } else { format!(" --hash=sha256:{}", locked.blob.sha256) };
                let tools = (!locked.tools.is_empty()).then(|| list("tools.txt", network::hashed(&locked.tools)));
                (list("source.txt", format!("{source}{hash}\n")), tools.map(|list| format!("--no-deps {list}")))
            }
            None => {
                let tools = Vec::from_iter(wanted.own_tools().iter().map(|tool| word(&tool.to_string()))).join(" ");
                (word(&wanted.to_string()), (!wanted.is_isolated).then_some(tools))
            }
        };
        let has_tools = wanted.needs_compiling() && (extension.locked.is_some() || !wanted.is_isolated);
        commands.extend(tools.map(|tools| format!("pip install --no-cache-dir --target {TOOLS} {tools}")));
        let mut options = if wanted.needs_compiling() { format!("--no-binary {name} ") } else { String::new() };
        if let Some(role) = &extension.index {
            options += &format!("--index-url {} ", network::role_index(self, role));
        }
        commands.push(format!("{}\n{options}{source}", pip_wheel(extension, has_tools)));
        commands
    }
}

//! Many of CUDA's libraries come twice, in the toolkit and in a framework's wheels. One copy is enough.
//!
//! The wheel's becomes a link. It leads to the toolkit's file of the same name, not to the versioned one behind that,
//! so that it outlives an upgrade of the toolkit's package.

use super::toolkit::home;
use crate::check::Stack;

/// Where a wheel's library may have a twin, best first.
#[derive(Clone, Debug, serde::Serialize)]
pub struct DuplicateLibraries {
    pub folders: Vec<String>,
}

impl DuplicateLibraries {
    pub fn of(stack: &Stack) -> Self {
        let toolkits = stack.toolkits.iter().map(|toolkit| format!("{}/lib64", home(toolkit)));
        let system = [format!("/usr/lib/{}-linux-gnu", stack.arch.machine()), "/usr/local/lib".into()];
        Self { folders: toolkits.chain(system).collect() }
    }

    /// The name of a file in a wheel, if it is one that [`Self::command`] looks at.
    pub fn library(path: &str) -> Option<&str> {
        match path.split('/').collect::<Vec<_>>()[..] {
            ["nvidia", _, "lib", name] if name.contains(".so") => Some(name),
            _ => None,
        }
    }

    pub fn command(&self) -> String {
        let lines = [
            "for file in /opt/venv/lib/python*/site-packages/nvidia/*/lib/*.so*; do",
            &format!("  for folder in {}; do", self.folders.join(" ")),
            r#"    twin="$folder/${file##*/}";"#,
            r#"    if [ ! -h "$file" ] && [ "$(readlink -f "$twin")" != "$file" ] && cmp -s "$twin" "$file"; then"#,
            r#"      ln -sf "$twin" "$file";"#,
            "    fi;",
            "  done;",
            "done",
        ];
        lines.join("\n")
    }
}

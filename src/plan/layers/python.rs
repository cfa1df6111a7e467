//! Python's one environment.

use super::{Asset, FILES, Files, LayerSpec, Wheels, requirement};
use crate::check::Stack;
use crate::model::version::PythonVersion;
use crate::recipe::{EnvValue, Recipe};

/// The frameworks and `pip`.
pub const VENV_LAYER: &str = "pip";
/// The wheels that a build compiles. No lock names it.
pub const EXTENSIONS_LAYER: &str = "extensions";
const ADOPT: &str = "/tmp/adopt.py";
const RELOCATE: &str = "/tmp/relocate.py";

pub fn interpreter(recipe: &Recipe, stack: &Stack) -> LayerSpec {
    let standalone = stack.python.as_ref().filter(|python| python.standalone).map(|python| &python.version);
    let mut part = LayerSpec::new("python", format!("Python {}", standalone.unwrap_or(&stack.os.python_default)));
    if recipe.python_from_base {
        part.title = "The base's Python".into();
        part.assets.push(Asset { path: ADOPT.into(), content: include_str!("adopt.py").into(), executable: false });
        let adopt =
            format!(r#"{{ [ -e /opt/venv/pyvenv.cfg ] || "$(command -v python3 || command -v python)" -B {ADOPT}; }}"#);
        part.between.extend([adopt, format!("rm {ADOPT}")]);
    } else if let Some(version) = standalone {
        part.files = Some(Files::Python(version.clone()));
        let content = include_str!("relocate.py").into();
        part.assets.push(Asset { path: RELOCATE.into(), content, executable: false });
        part.between.extend([
            "mkdir -p /opt/python".into(),
            format!("tar -xf {FILES}/* --no-same-owner --strip-components=1 -C /opt/python"),
            format!("/opt/python/bin/python3 -I -S -B {RELOCATE} /opt/python"),
            format!("rm {RELOCATE}"),
            "/opt/python/bin/python3 -m venv /opt/venv".into(),
        ]);
    } else {
        part.needs(["python3-venv"]);
        part.needs((stack.python.is_some() && recipe.cuda.profile.has_nvcc()).then_some("python3-dev"));
        part.between.push("/usr/bin/python3 -m venv /opt/venv".into());
        // The pip that comes with it does not know the tags of today's wheels.
        if stack.os.python_default < PythonVersion::new(&[3, 9]) {
            part.wheels = Some(Wheels { requirements: vec![requirement("pip>=24")], ..Wheels::default() });
        }
    }
    part.env.extend([
        ("VIRTUAL_ENV".into(), EnvValue::text("/opt/venv")),
        ("PATH".into(), EnvValue::ahead_of_path("/opt/venv/bin")),
    ]);
    part
}

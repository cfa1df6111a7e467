//! The recipe and lock in an image that cudabox built. The image may have been changed since.

use serde_json::Value;

use super::{Draft, Found, python, stack};
use crate::model::{Result, counted};
use crate::plan::lock::Lock;
use crate::recipe::{EXTENSIONS_STAGE, Recipe};

pub struct Embedded {
    pub recipe: Recipe,
    pub lock: Option<Lock>,
}

impl Embedded {
    pub const PATHS: [&str; 2] = ["/usr/share/cudabox/recipe.yaml", "/usr/share/cudabox/recipe.yaml.lock"];

    pub(super) fn sets_archs(&self) -> bool {
        let is_own = |(name, _): &(String, _)| name.contains("ARCH");
        (!self.recipe.archs.is_empty() || self.recipe.cards().next().is_some()) && !self.recipe.env.iter().any(is_own)
    }

    pub(super) fn describe(&self, found: &Found, draft: &mut Draft) -> Result<()> {
        draft.take_keys_of(&self.recipe)?;
        // Building it must not replace the image that it came from.
        draft.keys.remove("name");
        for (key, noun) in [("steps", "step"), ("checks", "check")] {
            if let Some(items) = draft.keys.remove(key) {
                let count = counted(items.as_array().map_or(1, Vec::len), noun);
                draft.not_carried(format!(
                    "{count} of the image's recipe, since import copies no commands: see {}",
                    Self::PATHS[0]
                ));
            }
        }
        let image = draft.keys.get_mut("image").and_then(Value::as_object_mut);
        let commands =
            image.map(|image| ["entrypoint", "cmd", "healthcheck"].map(|key| image.remove(key).map(|_| key)));
        for key in commands.into_iter().flatten().flatten() {
            draft.not_carried(format!("the image's {key}, since import copies no commands"));
        }
        // The others are only there for the steps to copy from.
        if let Some(Value::Object(stages)) = draft.keys.get_mut("stages") {
            stages.retain(|name, _| name == EXTENSIONS_STAGE);
        }
        draft.keys.retain(|_, value| value.as_object().is_none_or(|map| !map.is_empty()));
        draft.keys.retain(|_, value| *value != Value::Null);

        let Some(lock) = &self.lock else {
            python::describe(found, draft);
            return Ok(());
        };
        let seen = found.seen;
        if seen.cudnn.as_ref().is_some_and(|now| lock.stack.cudnn.as_ref().is_none_or(|then| !now.cut(3).covers(then)))
        {
            stack::libraries(seen, draft);
        }
        let public = |version: &str| version.split('+').next().map(String::from);
        let is_locked = |name: &str, version: &str| {
            lock.extensions.iter().any(|it| it.name.as_ref() == name)
                || lock
                    .wheels
                    .iter()
                    .any(|it| it.name.as_ref() == name && public(&it.version.to_string()) == public(version))
        };
        let mut packages = seen.python_packages.iter().filter(|(name, _)| !python::INSTALLERS.contains(&name.as_str()));
        if self.recipe.python_from_base || self.recipe.frameworks.values().any(|it| it.from_base) {
            draft.not_carried("any change to the Python packages, since no lock lists those of the base");
        } else if self.recipe.wants_python() || !lock.wheels.is_empty() {
            if packages.any(|(name, package)| !is_locked(name, &package.version)) {
                python::describe(found, draft);
            }
        } else if packages.next().is_some() {
            draft.not_carried("Python packages outside /opt/venv");
        }
        Ok(())
    }
}

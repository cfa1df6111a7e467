//! The sdists that the lock has added and the recipe's extensions, each with all that its compiler is told.

use super::lock::{Lock, LockedExtension};
use crate::check::Stack;
use crate::model::{Ident, Result};
use crate::recipe::{self, EnvValue, Piece, Recipe};

#[derive(Clone)]
pub struct Extension {
    /// Its `env` starts with the cards to compile for.
    pub wanted: recipe::Extension,
    pub index: Option<Ident>,
    pub locked: Option<LockedExtension>,
}

pub fn extensions(recipe: &Recipe, stack: &Stack, lock: Option<&Lock>) -> Result<Vec<Extension>> {
    let archs = stack.extension_archs();
    let variables = [
        // Many projects leave their kernels out when they see no GPU.
        ("FORCE_CUDA", vec!["1".to_owned()]),
        ("TORCH_CUDA_ARCH_LIST", archs.iter().map(ToString::to_string).collect()),
        ("CUDAARCHS", archs.iter().map(|arch| arch.for_cmake()).collect()),
    ];
    let variables = variables.map(|(name, words)| {
        (name.to_owned(), spelt_out(&recipe.env, name).unwrap_or_else(|| EnvValue::text(words.join(";"))))
    });
    let extension = |wanted: &recipe::Extension| {
        let locked = |lock: &Lock| {
            let locked = lock.extensions.iter().find(|it| it.name == wanted.name);
            locked.cloned().ok_or_else(|| Lock::lacks(wanted.name.as_ref()))
        };
        let unsaid = variables.iter().filter(|(name, _)| wanted.env.iter().all(|(own, _)| own != name));
        Ok(Extension {
            wanted: recipe::Extension { env: unsaid.chain(&wanted.env).cloned().collect(), ..wanted.clone() },
            index: recipe.indexes.get(&wanted.name).cloned(),
            locked: lock.map(locked).transpose()?,
        })
    };
    let unasked = lock.iter().flat_map(|lock| lock.unasked()).map(|sdist| {
        let version = sdist.version.as_ref().ok_or_else(|| Lock::lacks(&format!("the version of {}", sdist.name)))?;
        let wanted = recipe::Extension::unasked(recipe, &sdist.name, version);
        extension(&recipe::Extension { in_stage: sdist.in_stage, ..wanted })
    });
    unasked.chain(recipe.extensions.iter().map(extension)).collect()
}

/// A variable of the recipe, with those before it put in: the compiler is not given them.
fn spelt_out(env: &[(String, EnvValue)], name: &str) -> Option<EnvValue> {
    /// Each variable could double the one before.
    const MAX_PIECES: usize = 256;
    let mut known = std::collections::HashMap::<&str, Vec<Piece>>::new();
    for (name, value) in env {
        let pieces = value.0.iter().flat_map(|piece| match piece {
            Piece::Variable(other) if known.contains_key(other.as_str()) => known[other.as_str()].clone(),
            _ => vec![piece.clone()],
        });
        let pieces = pieces.take(MAX_PIECES).collect();
        known.insert(name, pieces);
    }
    known.remove(name).map(EnvValue)
}

impl Extension {
    /// The extension's entry in the lock. Only a Dockerfile can be planned without a lock.
    pub fn expect_locked(&self) -> &LockedExtension {
        self.locked.as_ref().expect("a build has a lock")
    }
}

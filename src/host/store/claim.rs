//! Records of which images cudabox made, and when it last had a use for each.

use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Store;
use crate::model::{Result, Sha256};

#[derive(Serialize, Deserialize)]
pub struct Claim {
    pub engine: String,
    pub id: String,
    pub tag: String,
    /// Whether the user gave the name with `--tag`. A claim that does not say may be such a one.
    pub is_named_by_user: Option<bool>,
}

impl Claim {
    pub fn read(path: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(path).ok()?).ok()
    }
}

impl Store {
    pub fn claims(&self) -> PathBuf {
        self.root().join("images")
    }

    pub fn claim(&self, claim: &Claim) -> Result<()> {
        let name = Sha256::of(format!("{} {} {}", claim.engine, claim.id, claim.tag));
        self.write_json(self.claims().join(name.to_string()), claim)
    }

    /// Notes a use of an image, if it is one that cudabox made.
    pub fn renew_claims(&self, id: &str) {
        for path in fs::read_dir(self.claims()).into_iter().flatten().flatten().map(|entry| entry.path()) {
            if Claim::read(&path).is_some_and(|claim| claim.id == id) {
                super::used(&path);
            }
        }
    }
}

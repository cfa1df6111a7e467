//! `stages`: variants of a recipe, from whose images its steps copy.

use super::parse::{self, keys};
use super::yaml::load::{Lists, merge, take};
use super::yaml::node::{Node, Value};
use super::{AptPackage, CopyOrigin, Cuda, ImageName, InstallMethod, Profile, Recipe, RequestedToolkit, Step};
use crate::model::version::{PythonVersion, VersionReq};
use crate::model::{Ident, Result};

const MAX_STAGES: usize = 16;
/// The stage in which extensions are compiled, if there is one.
pub const EXTENSIONS_STAGE: &str = "extensions";

#[derive(Clone, Debug)]
pub struct Stage {
    pub name: Ident,
    pub recipe: Recipe,
}

/// A stage may copy from those above it, so there is no circle.
pub fn stages(tree: &Node, name: &ImageName) -> Result<Vec<Stage>> {
    let mut stages = Vec::new();
    for entry in tree.get("stages").map(Node::entries).transpose()?.unwrap_or_default() {
        if stages.len() == MAX_STAGES {
            return Err(entry.key_node().error(format!("a recipe has at most {MAX_STAGES} stages"), "join some"));
        }
        if !entry.key.starts_with(|c: char| c.is_ascii_alphabetic()) {
            return Err(entry.key_node().error("a stage's name starts with a letter", "rename it"));
        }
        let own = stage(tree, entry.key_node().read(Ident::FIX)?, &entry.node, &stages, name)?;
        stages.push(own);
    }
    Ok(stages)
}

fn stage(tree: &Node, name: Ident, own: &Node, above: &[Stage], image: &ImageName) -> Result<Stage> {
    own.allow(&keys::TOP)?;
    let mut tree = tree.clone();
    for key in ["steps", "stages", "checks"] {
        take(&mut tree, key);
    }
    for entry in own.entries()? {
        if ["stages", "name", "arch", "checks"].contains(&entry.key.as_str()) {
            return Err(entry.key_node().error(format!("a stage has no `{}` of its own", entry.key), "remove it"));
        }
        // Lists are appended, so an empty one would otherwise say nothing. No stage is without CUDA.
        let is_empty = entry.node.items().is_empty() || entry.node.entries().is_ok_and(<[_]>::is_empty);
        if is_empty && entry.key != "cuda" {
            take(&mut tree, &entry.key);
        }
    }
    let cuda = |key, text| Node::text_at(text, &own.place).under(key).under("cuda");
    // The recipe has left CUDA to its base, which a stage that names only a profile must not undo.
    if tree.get("cuda").is_none() && own.get("cuda").is_some() && own.get("cuda.version").is_none() {
        merge(&mut tree, cuda("from", "base"), Lists::Replace);
    }
    let is_runtime = |profile: &Node| profile.text().is_ok_and(|it| it.eq_ignore_ascii_case("runtime"));
    if name.as_str() == EXTENSIONS_STAGE && tree.get("cuda.profile").is_some_and(is_runtime) {
        merge(&mut tree, cuda("profile", "devel"), Lists::Replace);
    }
    if !matches!(own.value, Value::Empty) {
        merge(&mut tree, own.clone(), Lists::Append);
    }
    Ok(Stage { name, recipe: parse::one(tree, image.clone(), above)? })
}

/// Settles where each extension is compiled, and gives a recipe that has no nvcc a stage for that.
pub fn add_compiler(recipe: &mut Recipe) -> Result<()> {
    let lacks = |it: &&Recipe| !it.cuda.profile.has_nvcc() && it.compiles() && !it.has_cuda_from_base();
    let lacking = recipe.with_stages().find(lacks).filter(|_| recipe.stage(EXTENSIONS_STAGE).is_none());
    if let Some(lacking) = lacking {
        let devel = Node::text_at("devel", &lacking.extensions[0].place).under("profile").under("cuda");
        let stage = stage(&lacking.tree, Ident::known(EXTENSIONS_STAGE), &devel, &[], &recipe.name)?;
        recipe.stages.insert(0, stage);
    }
    let Some(compiler) = recipe.stage(EXTENSIONS_STAGE) else { return Ok(()) };
    if !compiler.steps.is_empty() || recipe.needs_stage(&Ident::known(EXTENSIONS_STAGE)) {
        let message = format!(
            "the stage `{EXTENSIONS_STAGE}` only compiles those of `pip`: it has no steps, and nothing to copy"
        );
        return Err(recipe.tree.get("stages").unwrap_or(&recipe.tree).error(message, "give this stage another name"));
    }
    // What is compiled for another Python or another torch would not load.
    let settle = |user: &mut Recipe| {
        let fits = user.os.id() == compiler.os.id()
            && user.python == compiler.python
            && user.frameworks == compiler.frameworks
            && user.cuda.toolkits[0].version == compiler.cuda.toolkits[0].version
            && user.archs == compiler.archs
            && user.targets == compiler.targets;
        for own in user.extensions.iter_mut().filter(|it| it.needs_compiling()) {
            own.in_stage = fits && compiler.extensions.iter().any(|it| it.to_string() == own.to_string());
        }
    };
    let others = recipe.stages.iter_mut().filter(|stage| stage.name.as_str() != EXTENSIONS_STAGE);
    others.for_each(|stage| settle(&mut stage.recipe));
    settle(recipe);
    Ok(())
}

impl Recipe {
    /// It shares this recipe's leniency.
    pub fn stage(&self, name: &str) -> Option<Self> {
        let stage = self.stages.iter().find(|stage| stage.name.as_str() == name)?;
        Some(Self { as_is: self.as_is, ..stage.recipe.clone() })
    }

    pub fn each_stage(&self) -> impl Iterator<Item = (&Ident, Self)> {
        self.stages.iter().filter_map(|stage| Some((&stage.name, self.stage(stage.name.as_str())?)))
    }

    /// Its packages alone, as a stage that only compiles needs them.
    pub fn without_steps(&self) -> Self {
        Self { steps: Vec::new(), stages: Vec::new(), checks: Vec::new(), image: Default::default(), ..self.clone() }
    }

    /// Its base and Python, without CUDA or any Python package.
    pub fn python_alone(&self, python: &PythonVersion) -> Self {
        // This route installs nothing.
        let toolkits = vec![RequestedToolkit { version: VersionReq::Newest, from: InstallMethod::Base, file: None }];
        Self {
            cuda: Cuda { toolkits, profile: Profile::Runtime, keep_static: false, compat: false, tools: Vec::new() },
            cudnn: None,
            nccl: None,
            tensorrt: None,
            gcc: None,
            python: Some(python.clone()),
            frameworks: Default::default(),
            targets: Vec::new(),
            archs: Vec::new(),
            apt: Vec::new(),
            apt_sources: Vec::new(),
            pip: Vec::new(),
            extensions: Vec::new(),
            env: Vec::new(),
            ..self.without_steps()
        }
    }

    /// Adds what compiles a Python module in C or C++.
    pub fn add_gcc(&mut self) {
        self.apt.extend(["g++", "make", "python3-dev"].map(|name| AptPackage { name: name.into(), version: None }));
    }

    pub fn with_stages(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(self.stages.iter().map(|stage| &stage.recipe))
    }

    /// Whether the image copies from it, or a stage that the image needs does.
    pub fn needs_stage(&self, name: &Ident) -> bool {
        let mut needed: Vec<_> = self.donor_stages().collect();
        for stage in self.stages.iter().rev() {
            if needed.contains(&&stage.name) {
                needed.extend(stage.recipe.donor_stages());
            }
        }
        needed.contains(&name)
    }

    fn donor_stages(&self) -> impl Iterator<Item = &Ident> {
        self.steps.iter().filter_map(|step| match step {
            Step::CopyFrom { from: CopyOrigin::Stage(name), .. } => Some(name),
            _ => None,
        })
    }

    pub fn runs_commands(&self) -> bool {
        self.with_stages().flat_map(|it| &it.steps).any(|step| matches!(step, Step::Run { .. }))
    }
}

//! Takes in a bundle. It comes from someone else, so every hash is checked and every path in its recipe replaced.

use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::{BaseImage, FORMAT, HEAD, Head, MANIFEST, MAX_MANIFEST_BYTES, Manifest, Packed, Tree, own_files};
use crate::build::{self, Contents};
use crate::host::Context;
use crate::host::store::{Store, blocking};
use crate::model::{Blob, Error, ImageRef, IoContext, Result, Sha256};
use crate::plan::lock::Lock;
use crate::recipe::{CopySource, Recipe, Step};

const LACKS_FILES: &str = "its recipe names files that it does not hold";

pub struct Opened {
    pub recipe: Recipe,
    pub lock: Lock,
    /// The images with nvcc that `verify` needs for a `runtime` image.
    pub compilers: Vec<(Recipe, Lock)>,
    /// What the recipe names and copies, for as long as this lives.
    _folder: TempDir,
}

/// Puts the bundle's files in the store and its images in the engine, and tells `context` of them.
pub async fn open(context: &mut Context, path: &Path) -> Result<Opened> {
    context.terminal.status("Opening", path.display().to_string());
    let _spinner = context.terminal.spinner("checking the bundle's files");
    let folder = context.store.scratch()?;
    let (reader, to) = (Reader { path: path.to_owned(), store: context.store.clone() }, folder.path().to_owned());
    let (mut recipes, Manifest { base, images, .. }) = blocking(move || reader.read(&to)).await?;
    for (recipe, lock) in &recipes {
        crate::resolve::check_up_to_date(lock, recipe).await.map_err(|error| unfit(path, &error.finding.message))?;
    }
    let (recipe, lock) = recipes.remove(0);
    let base = match base {
        Some(base) => Some(load(context, base).await?),
        None => None,
    };
    // A build takes one of these only if its layers are the locked ones.
    let mut others = Vec::new();
    for image in images {
        others.push(load(context, image).await?);
    }
    context.bundled_images = base.into_iter().chain(others).collect();
    Ok(Opened { recipe, lock, compilers: recipes, _folder: folder })
}

/// The base gets a name of its own, so that it replaces none of the user's images.
async fn load(context: &Context, BaseImage { config, layers }: BaseImage) -> Result<ImageRef> {
    let tag = ImageRef::known(format!("cudabox-base:bundle-{}", Sha256::of(&config).short()));
    if context.engine().await?.image(&tag).await?.is_none() {
        build::load(context, &Contents { config: config.into(), layers }, &tag).await?;
    }
    Ok(tag)
}

fn unfit(bundle: &Path, why: &str) -> Error {
    Error::input(format!("cannot use the bundle {}: {why}", bundle.display()), "copy it or export it again")
}

pub(super) struct Reader {
    pub path: PathBuf,
    pub store: Store,
}

pub(super) type Recipes = Vec<(Recipe, Lock)>;

impl Reader {
    fn unfit(&self, why: impl ToString) -> Error {
        unfit(&self.path, &why.to_string())
    }

    /// The first recipe is the one to build.
    pub fn read(&self, folder: &Path) -> Result<(Recipes, Manifest)> {
        let name = self.path.display();
        let file = File::open(&self.path)
            .map_err(|error| Error::input(format!("cannot read {name}: {error}"), "check the path"))?;
        let mut archive = tar::Archive::new(BufReader::with_capacity(1 << 18, file));
        // Raw, since tar's extensions are read into memory whatever size they claim.
        let mut entries = archive.entries().map_err(|error| self.unfit(error))?.raw(true);
        let manifest = self.manifest(&mut entries)?;
        let packed: Vec<_> = [&manifest.subject].into_iter().chain(&manifest.compilers).collect();
        let mut trees = packed.iter().flat_map(|packed| &packed.copies).chain(&manifest.stage_copies);
        trees.try_for_each(Tree::check).map_err(|why| self.unfit(why))?;
        let mut recipes = packed.iter().map(|packed| self.parse(packed)).collect::<Result<Recipes>>()?;
        recipes[0].0.name = manifest.name.as_str().parse().map_err(|why| self.unfit(why))?;
        if !is_locked_base(manifest.base.as_ref(), &recipes[0].1) || recipes[1..].iter().any(|it| it.1.base.is_some()) {
            return Err(self.unfit("its base is not the image that is locked"));
        }

        let mut awaited = manifest.blobs(recipes.iter().map(|(_, lock)| lock));
        for entry in entries {
            let mut entry = entry.map_err(|_| self.unfit("it is cut short or damaged"))?;
            let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
            let (blob, name) = awaited.remove(&path).ok_or_else(|| self.unfit(format!("it has a stray `{path}`")))?;
            let mut writer = self.store.writer()?;
            io::copy(&mut (&mut entry).take(blob.size), &mut writer).or_cannot("unpack", &self.path)?;
            match writer.blob() {
                found if found == blob && entry.size() == blob.size => writer.finish()?,
                found if found.size < entry.size().min(blob.size) => {
                    return Err(self.unfit(format!("it is cut short in {name}")));
                }
                _ => return Err(self.unfit(format!("{name} does not have its hash"))),
            };
        }
        if let Some((_, name)) = awaited.values().next() {
            return Err(self.unfit(format!("it lacks {name}")));
        }
        for (position, (packed, (recipe, _))) in packed.iter().zip(&mut recipes).enumerate() {
            self.lay_out(packed, recipe, &folder.join(position.to_string()))?;
        }
        let of_stages = recipes[0].0.stages.iter_mut().flat_map(|stage| &mut stage.recipe.steps);
        self.lay_out_copies(of_stages, &manifest.stage_copies, &folder.join("stages"))?;
        Ok((recipes, manifest))
    }

    fn manifest(&self, entries: &mut tar::Entries<impl Read>) -> Result<Manifest> {
        let mut next = |name: &str| {
            let entry = entries.next()?.ok()?;
            let is_it = *entry.path_bytes() == *name.as_bytes() && entry.size() <= MAX_MANIFEST_BYTES;
            is_it.then(|| io::read_to_string(entry).ok())?
        };
        let head = next(HEAD).and_then(|text| serde_json::from_str::<serde_json::Value>(&text).ok());
        let (name, fix) = (self.path.display(), "give a file that `cudabox export bundle` wrote, uncompressed");
        let head = head.ok_or_else(|| Error::input(format!("{name} is not a bundle"), fix))?;
        if head["format"] != FORMAT {
            let message = format!("{name} has format {}, and this cudabox reads {FORMAT}", head["format"]);
            return Err(Error::input(message, "upgrade cudabox"));
        }
        let head: Head = serde_json::from_value(head).map_err(|error| self.unfit(error))?;
        let text = next(MANIFEST).filter(|text| Blob::of(text.as_bytes()) == head.manifest);
        let text = text.ok_or_else(|| self.unfit("its manifest does not have its hash"))?;
        serde_json::from_str(&text).map_err(|error| self.unfit(error))
    }

    /// This opens no file: a recipe from text cannot extend or include one.
    fn parse(&self, packed: &Packed) -> Result<(Recipe, Lock)> {
        let mut recipe = Recipe::from_text("the bundle's recipe", &packed.recipe)?;
        let lock = Lock::from_text("the bundle's lock", &packed.lock)?;
        if own_files(&mut recipe).len() != packed.files.len() {
            return Err(self.unfit(LACKS_FILES));
        }
        Ok((recipe, lock))
    }

    fn lay_out(&self, packed: &Packed, recipe: &mut Recipe, root: &Path) -> Result<()> {
        for (position, (path, blob)) in own_files(recipe).into_iter().zip(&packed.files).enumerate() {
            let name = path.file_name().ok_or_else(|| self.unfit("a `file` of its recipe has no name"))?;
            let folder = root.join(format!("file-{position}"));
            *path = folder.join(name);
            let copied = fs::create_dir_all(folder).and_then(|()| fs::copy(self.store.path(&blob.sha256), &path));
            copied.or_cannot("write", path)?;
        }
        self.lay_out_copies(&mut recipe.steps, &packed.copies, root)
    }

    fn lay_out_copies<'a>(
        &self,
        steps: impl IntoIterator<Item = &'a mut Step>,
        trees: &[Tree],
        root: &Path,
    ) -> Result<()> {
        let mut trees = trees.iter().enumerate();
        for step in steps {
            let Step::Copy { from, .. } = step else { continue };
            let (position, tree) = trees.next().ok_or_else(|| self.unfit(LACKS_FILES))?;
            let folder = root.join(format!("copy-{position}"));
            let path = match tree.lay_out(&self.store, &folder) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                    return Err(self.unfit("two of the files that it copies have one path"));
                }
                laid_out => laid_out.or_cannot("write", &folder)?,
            };
            *from = CopySource { folder, path, mode: tree.mode.map(|mode| mode & 0o777), recipes: Vec::new() };
        }
        Ok(())
    }
}

/// A layer's diff id is the hash of its tar, so the lock vouches for these as for every other file.
fn is_locked_base(base: Option<&BaseImage>, lock: &Lock) -> bool {
    let layers = base.map(|base| base.layers.iter().map(|blob| format!("sha256:{}", blob.sha256)).collect::<Vec<_>>());
    layers.as_ref() == lock.base.as_ref().map(|base| &base.layers)
}

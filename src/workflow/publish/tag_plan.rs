//! Decides the tags of every entry of a matrix, before any of them is moved.
//!
//! A recipe with a `matrix` key expands to several variants, called entries. Entries that differ
//! only in `arch` are a family, and may share a tag. A part tag names one member's image, so that
//! the job which publishes another member finds it.

use std::collections::{BTreeMap, BTreeSet};

use crate::host::Terminal;
use crate::model::facts::Arch;
use crate::model::{CacheKey, Cause, Error, Finding, LogError, Result, join_words};
use crate::plan::LockedRecipe;
use crate::plan::lock::Lock;
use crate::publish::{self, RegistryClient, TagTemplate, shared_tag};
use crate::recipe::Recipe;
use crate::resolve::{self, RecipeLocks};
use crate::workflow::matrix::Matrix;
use crate::workflow::recipe_file::RecipeFile;
use crate::{build, check, plan};

/// A tag that points to the images of several architectures.
pub struct SharedTag {
    pub tag: String,
    pub members: Vec<TagMember>,
}

pub struct TagMember {
    pub entry: String,
    pub arch: Arch,
    /// This is `None` if the entry has no lock.
    pub part_tag: Option<String>,
    /// Whether this command publishes the entry.
    pub is_selected: bool,
}

/// The tags of one image.
#[derive(Default)]
pub struct ImageTags {
    /// The tags that point to this image alone.
    pub own: Vec<String>,
    pub shared: Vec<String>,
    /// The tags that would be its own, but that point to an index and so are not moved.
    pub held: Vec<String>,
    /// The image has a part tag if it has a shared or a held one.
    pub part: Option<String>,
}

pub struct TagPlan<'a> {
    templates: &'a [TagTemplate],
    /// The shared tags that a selected entry has.
    pub shared: Vec<SharedTag>,
    /// The names of the entries whose family has other members.
    entries_with_family: BTreeSet<String>,
}

/// Returns the values of the matrix that all members of the recipe's family have.
fn family_of(recipe: &Recipe) -> Vec<(&String, &String)> {
    let values = recipe.entry.iter().flat_map(|entry| &entry.values);
    values.filter(|(key, _)| *key != "arch").collect()
}

impl<'a> TagPlan<'a> {
    /// Finds the shared tags, and refuses a tag that selected entries of two families would have.
    /// A clash with an entry that `--only` leaves out is only a warning, because it may be intended.
    pub fn new(
        file: &RecipeFile,
        locks: &RecipeLocks,
        templates: &'a [TagTemplate],
        matrix: &Matrix,
        terminal: &Terminal,
    ) -> Result<Self> {
        let mut recipes = Vec::new();
        for unevaluated in file.unevaluated_without_only()? {
            let evaluated = resolve::read_recipes_as_locked(&[unevaluated], Some(locks))
                .ok_or_log("read an entry of the matrix");
            recipes.extend(evaluated.unwrap_or_default());
        }
        let selected = matrix.possible_recipes();
        let is_selected =
            |recipe: &Recipe| (selected.iter()).any(|it| it.entry_name() == recipe.entry_name());
        let mut families = BTreeMap::<_, Vec<_>>::new();
        for recipe in &recipes {
            if is_selected(recipe) || recipe.is_locked || check::check(recipe).is_possible() {
                families.entry(family_of(recipe)).or_default().push(recipe);
            }
        }

        let mut plan = Self {
            templates,
            shared: Vec::new(),
            entries_with_family: BTreeSet::new(),
        };
        let mut groups_by_tag = BTreeMap::<_, Vec<Vec<&Recipe>>>::new();
        for family in families.values() {
            // A member that is not locked yet will probably get the versions of another. A tag that
            // it would share must not be taken by one architecture.
            let any_lock = family.iter().find_map(|member| locks.previous(member));
            let members_by_tag =
                plan.tags_in_family(family, |member| locks.previous(member).or(any_lock));
            if family.len() > 1 {
                let names = || family.iter().filter_map(|it| it.entry_name());
                plan.entries_with_family.extend(names().map(String::from));
                let with_equal_locks = plan.tags_in_family(family, |_| any_lock);
                if count_shared(&members_by_tag) < count_shared(&with_equal_locks)
                    && family.iter().any(|it| is_selected(it))
                {
                    let message = format!(
                        "the locks of {} differ in a version or in their date, so a tag that has \
                         it is not shared",
                        join_words(names(), "and")
                    );
                    let fix =
                        "lock the same versions, or give a --tag such as `{cuda.minor}-{profile}`";
                    terminal.emit(Finding::warning(Cause::NotPublished, message).with_fix(fix));
                }
            }
            for (tag, members) in members_by_tag {
                groups_by_tag.entry(tag).or_default().push(members);
            }
        }
        for (tag, groups) in groups_by_tag {
            let has_selected = |members: &&Vec<&Recipe>| members.iter().any(|it| is_selected(it));
            let selected_groups: Vec<_> = groups.iter().filter(has_selected).collect();
            let Some(members) = selected_groups.first() else {
                continue;
            };
            if groups.len() > 1 {
                let names = groups.iter().flatten().filter_map(|it| it.entry_name());
                let names = join_words(names, "and");
                let message = format!("{names} would have the same tag, `{tag}`");
                let fix = "give a --tag that tells them apart, such as `{entry}`";
                if selected_groups.len() > 1 {
                    return Err(Error::input(message, fix));
                }
                terminal.emit(Finding::warning(Cause::BadInput, message).with_fix(fix));
            }
            if members.len() > 1 {
                let member = |recipe: &&Recipe| {
                    let lock = locks.previous(recipe);
                    Ok(TagMember {
                        entry: recipe.entry_name().unwrap_or_default().into(),
                        arch: recipe.arch,
                        part_tag: lock.map(|lock| part_tag(recipe, lock)).transpose()?,
                        is_selected: is_selected(recipe),
                    })
                };
                let members = members.iter().map(member).collect::<Result<_>>()?;
                plan.shared.push(SharedTag { tag, members });
            }
        }
        Ok(plan)
    }

    /// Returns each tag that a member of the family has, with the members that have it.
    fn tags_in_family<'r, 'l>(
        &self,
        family: &[&'r Recipe],
        lock_of: impl Fn(&'r Recipe) -> Option<&'l Lock>,
    ) -> BTreeMap<String, Vec<&'r Recipe>> {
        let mut members_by_tag = BTreeMap::<_, Vec<_>>::new();
        for &recipe in family {
            let Some(lock) = lock_of(recipe) else {
                continue;
            };
            let tags = if self.templates.is_empty() && family.len() > 1 {
                publish::default_tag(recipe, lock, None).map(|tag| vec![tag])
            } else {
                publish::expand_tags(self.templates, recipe, lock)
            };
            for tag in tags
                .ok_or_log("compute an entry's tags")
                .unwrap_or_default()
            {
                members_by_tag.entry(tag).or_default().push(recipe);
            }
        }
        members_by_tag
    }

    /// Returns an image's tags. One architecture never takes a tag that points to an index.
    pub async fn tags_of(
        &self,
        LockedRecipe { recipe, lock, .. }: &LockedRecipe,
        registry: &RegistryClient,
    ) -> Result<ImageTags> {
        let mut tags = ImageTags::default();
        for SharedTag { tag, members } in &self.shared {
            let is_own = |member: &&TagMember| Some(member.entry.as_str()) == recipe.entry_name();
            if let Some(member) = members.iter().find(is_own) {
                tags.shared.push(tag.clone());
                tags.part.clone_from(&member.part_tag);
            }
        }
        let has_family =
            (recipe.entry_name()).is_some_and(|name| self.entries_with_family.contains(name));
        let mut candidates = publish::expand_tags(self.templates, recipe, lock)?;
        if self.templates.is_empty() && has_family {
            candidates.push(publish::default_tag(recipe, lock, Some(recipe.arch))?);
            candidates.dedup();
        }
        candidates.retain(|tag| !tags.shared.contains(tag));
        for tag in candidates {
            if has_family && shared_tag::is_index(registry, &tag).await? {
                tags.held.push(tag);
            } else {
                tags.own.push(tag);
            }
        }
        if tags.part.is_none() && !(tags.shared.is_empty() && tags.held.is_empty()) {
            tags.part = Some(part_tag(recipe, lock)?);
        }
        Ok(tags)
    }
}

fn count_shared(members_by_tag: &BTreeMap<String, Vec<&Recipe>>) -> usize {
    let groups = members_by_tag.values();
    groups.filter(|members| members.len() > 1).count()
}

/// Every job that has the same checkout and the same cudabox computes the same tag.
fn part_tag(recipe: &Recipe, lock: &Lock) -> Result<String> {
    let copies = build::hash_of_copies(plan::copied_files(recipe)?)?;
    let sources = (
        env!("CARGO_PKG_VERSION"),
        recipe.image_yaml(),
        lock.without_work().to_text(),
        copies,
    );
    let key = CacheKey::new("part of an index", sources);
    Ok(shared_tag::part_tag(recipe.arch, key))
}

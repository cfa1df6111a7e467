//! Expands `matrix`, with which one recipe (an image's YAML description) describes several images.
//!
//! An axis is a key with several values, such as `cuda: [12.9, 13.0]`. An entry is the recipe with
//! one value chosen for each axis. `--only` selects entries.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use super::axis::{Axis, SelectorError, label, suggestion_for};
use super::merge::take_key;
use super::node::{MapEntry, Node, NodeValue};
use super::{load, overrides};
use crate::model::{Error, Result, Sha256, pluralize};
use crate::recipe::{Grants, ImageName, Recipe, Trust, UnevaluatedRecipe};

/// The limit on combinations before exclusions. It is also the most jobs that GitHub Actions runs
/// for one matrix.
const MAX_ENTRIES: usize = 256;
/// The limit on an entry's name, which leaves room for the recipe's own tag within Docker's 128
/// characters.
const MAX_NAME_LENGTH: usize = 80;

/// Identifies one entry of a matrix.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MatrixEntry {
    /// The entry's name, such as `cuda12.9-ubuntu24.04`. It is valid as a tag, as a folder name and
    /// in `--only`.
    pub name: String,
    /// The parts of the name, one for each axis, such as `cuda12.9` and `ubuntu24.04`. A name that
    /// is too long or not unique has two parts instead: the shortened name and a hash.
    pub name_parts: Vec<String>,
    /// Each key that the matrix varies, with its value in this entry.
    pub values: BTreeMap<String, String>,
    /// The names of all entries of the matrix, including those that `--only` did not select.
    pub all_names: Arc<BTreeSet<String>>,
}

/// The index of one value for each axis.
type Combination = Vec<usize>;

/// A filter on combinations. Each key is an axis's index, and each value lists the indexes of the
/// accepted values. An axis without a key accepts every value.
type MatrixPattern = BTreeMap<usize, Vec<usize>>;

fn matches_pattern(pattern: &MatrixPattern, combination: &Combination) -> bool {
    pattern
        .iter()
        .all(|(axis, values)| values.contains(&combination[*axis]))
}

impl UnevaluatedRecipe {
    /// Loads the matrix entries that `only` selects, or the file's single recipe if it has no
    /// matrix. The list is never empty.
    pub fn load_all(
        path: &Path,
        overrides: &[String],
        only: &[String],
        grants: Option<Grants>,
    ) -> Result<Vec<Self>> {
        if !path.exists() {
            let fix = "name a recipe, or write one with `cudabox init`";
            return Err(Error::input(
                format!("there is no recipe at {}", path.display()),
                fix,
            ));
        }
        let trust = Trust::new(path, grants)?;
        let from_tree = |tree: Node, entry: Option<MatrixEntry>| -> Result<Self> {
            load::allow_installers(&tree, &trust)?;
            Ok(Self {
                tree,
                default_name: ImageName::from_recipe_path(path),
                entry,
                trust: trust.clone(),
            })
        };

        let mut tree = load::load_recipe(path, overrides, &trust)?;
        let matrix = take_key(&mut tree, "matrix").unwrap_or(Node {
            value: NodeValue::Empty,
            span: tree.span.clone(),
        });
        let axes = parse_axes(&matrix)?;
        if axes.is_empty() && !only.is_empty() {
            return Err(Error::input(
                format!("{} has no `matrix` to pick from", path.display()),
                "drop `--only`",
            ));
        }
        let combinations = list_combinations(&matrix, &axes)?;
        if axes.is_empty() {
            return Ok(vec![from_tree(tree, None)?]);
        }

        let parts = name_parts(&axes, &combinations);
        let names: Vec<_> = parts.iter().map(|parts| parts.join("-")).collect();
        let all_names = Arc::new(BTreeSet::from_iter(names.clone()));

        let mut recipes = Vec::new();
        for index in select_entries(&axes, &combinations, &names, only)? {
            let mut tree = tree.clone();
            let values = apply_combination(&mut tree, &axes, &combinations[index])?;
            let entry = MatrixEntry {
                name: names[index].clone(),
                name_parts: parts[index].clone(),
                values,
                all_names: all_names.clone(),
            };
            recipes.push(from_tree(
                load::with_requirements(tree, &trust)?,
                Some(entry),
            )?);
        }
        Ok(recipes)
    }
}

impl Recipe {
    /// Loads and evaluates the selected entries from their files alone, without a lock or the base
    /// image.
    pub fn load_all(path: &Path, overrides: &[String], only: &[String]) -> Result<Vec<Self>> {
        // The defaults are the current rules for reading `python.project`, and no values from a
        // base image.
        let evaluate =
            |recipe: &UnevaluatedRecipe| recipe.evaluate(Default::default(), &Default::default());
        UnevaluatedRecipe::load_all(path, overrides, only, None)?
            .iter()
            .map(evaluate)
            .collect()
    }

    /// Returns the only recipe, for a command that cannot work on several. `fix` tells the user how
    /// to select one.
    pub fn require_single(
        mut recipes: Vec<Self>,
        path: &Path,
        fix: impl FnOnce(&Self) -> String,
    ) -> Result<Self> {
        if recipes.len() == 1 {
            return Ok(recipes.remove(0));
        }
        let images = pluralize(recipes.len(), "image");
        let message = format!(
            "{} describes {images}, but this command works on one",
            path.display()
        );
        Err(Error::input(message, fix(&recipes[0])))
    }
}

impl ImageName {
    /// Returns the image name of a matrix entry. `app` becomes `app:ENTRY`, and `app:v2` becomes
    /// `app:v2-ENTRY`.
    pub fn for_matrix_entry(&self, entry: &str) -> Result<Self> {
        let name = match self.reference().tag() {
            "latest" => format!("{}:{entry}", self.reference().repository()),
            _ => format!("{}-{entry}", self.reference()),
        };
        name.parse()
            .map_err(|reason: String| Error::input(reason, "choose a shorter name"))
    }
}

/// Rewrites the nested keys of a matrix as dotted ones, so that `cuda: {profile: […]}` becomes
/// `cuda.profile: […]`.
pub(super) fn flatten(map: &mut Node) {
    let NodeValue::Map(entries) = &mut map.value else {
        return;
    };
    for mut entry in std::mem::take(entries) {
        if entry.key == "exclude" {
            let mut items = entry.node.items().to_vec();
            for item in &mut items {
                flatten(item);
            }
            entry.node.value = NodeValue::List(items);
        }
        flatten(&mut entry.node);
        match entry.node.value {
            NodeValue::Map(children) => {
                for child in children {
                    entries.push(MapEntry {
                        key: format!("{}.{}", entry.key, child.key),
                        ..child
                    });
                }
            }
            _ => entries.push(entry),
        }
    }
}

fn parse_axes(matrix: &Node) -> Result<Vec<Axis>> {
    let mut axes: Vec<Axis> = Vec::new();
    for entry in matrix
        .entries()?
        .iter()
        .filter(|entry| entry.key != "exclude" && !matches!(entry.node.value, NodeValue::Empty))
    {
        let axis = Axis::parse(entry)?;
        if axes
            .iter()
            .any(|other| other.short_key() == axis.short_key())
        {
            return Err(entry.key_node().error(
                format!("`{}` is given twice", axis.short_key()),
                "keep one of the two",
            ));
        }
        axes.push(axis);
        if axes
            .iter()
            .map(|axis| axis.values().len())
            .product::<usize>()
            > MAX_ENTRIES
        {
            let message = format!("the matrix has more than {MAX_ENTRIES} combinations");
            return Err(entry
                .key_node()
                .error(message, "split it over several recipes that extend one"));
        }
    }
    Ok(axes)
}

/// Returns every combination that is not excluded. The last axis changes fastest.
fn list_combinations(matrix: &Node, axes: &[Axis]) -> Result<Vec<Combination>> {
    let mut combinations = vec![Combination::new()];
    for axis in axes {
        let extend = |prefix: Combination| {
            (0..axis.values().len()).map(move |value| [&prefix[..], &[value]].concat())
        };
        combinations = combinations.into_iter().flat_map(extend).collect();
    }

    for exclusion in matrix.items_of("exclude") {
        let pattern = parse_exclusion(exclusion, axes)?;
        combinations.retain(|combination| !matches_pattern(&pattern, combination));
        if combinations.is_empty() {
            return Err(exclusion.error(
                "this excludes all that is left of the matrix",
                "name more keys, or remove it",
            ));
        }
    }
    Ok(combinations)
}

fn parse_exclusion(exclusion: &Node, axes: &[Axis]) -> Result<MatrixPattern> {
    let mut pattern = MatrixPattern::new();
    for entry in exclusion.entries()? {
        let axis_index = Axis::find(axes, &entry.key)
            .map_err(|error| entry.key_node().error(error.message, error.fix))?;
        let matching_values = |node: &Node| {
            axes[axis_index]
                .matching(&label(node))
                .map_err(|error| node.error(error.message, error.fix))
        };

        // `[a, b]` first tries to match an axis value that is itself that list. Otherwise it means
        // `a` or `b`.
        let items = entry.node.items();
        let values = match matching_values(&entry.node) {
            Err(_) if items.len() > 1 => items
                .iter()
                .map(matching_values)
                .collect::<Result<Vec<_>>>()?
                .concat(),
            result => result?,
        };
        pattern.insert(axis_index, values);
    }
    Ok(pattern)
}

/// Sets the key of each axis in `tree`, and returns the keys with their values.
fn apply_combination(
    tree: &mut Node,
    axes: &[Axis],
    combination: &Combination,
) -> Result<BTreeMap<String, String>> {
    let mut values = BTreeMap::new();
    for (axis, value_index) in axes.iter().zip(combination) {
        // `axis.0` is the axis as it is written: its key, with the list of all its values.
        let assignment = MapEntry {
            node: axis.values()[*value_index].clone(),
            ..axis.0.clone()
        };
        overrides::refuse_undoing_override(tree, &assignment)?;
        overrides::set_key(tree, &assignment)?;
        values.insert(assignment.key, label(&assignment.node));
    }
    Ok(values)
}

/// Returns the parts of each combination's name.
fn name_parts(axes: &[Axis], combinations: &[Combination]) -> Vec<Vec<String>> {
    let format_each_axis =
        |combination: &Combination, format_value: fn(&Axis, usize) -> String| -> Vec<String> {
            axes.iter()
                .zip(combination)
                .map(|(axis, value)| format_value(axis, *value))
                .collect()
        };
    let names: Vec<_> = combinations
        .iter()
        .map(|combination| format_each_axis(combination, Axis::name_part).join("-"))
        .collect();

    let mut parts = Vec::new();
    for (name, combination) in names.iter().zip(combinations) {
        let is_unique = names.iter().filter(|other| *other == name).count() == 1;
        if name.len() <= MAX_NAME_LENGTH && is_unique {
            parts.push(format_each_axis(combination, Axis::name_part));
            continue;
        }
        // A hash tells apart values such as `numpy<2` and `numpy>=2`, which give the same name.
        let labels = format_each_axis(combination, |axis, value| label(&axis.values()[value]));
        let hash = Sha256::of(labels.join("\n")).short();
        // 9 characters are reserved for a `-` and 8 digits of the hash.
        parts.push(vec![
            name.chars().take(MAX_NAME_LENGTH - 9).collect(),
            hash[..8].into(),
        ]);
    }
    parts
}

/// Returns the indexes of the entries that `--only` selects. Several names, or several values of
/// one key, are alternatives. Conditions on different keys must all hold.
fn select_entries(
    axes: &[Axis],
    combinations: &[Combination],
    names: &[String],
    only: &[String],
) -> Result<Vec<usize>> {
    let to_error =
        |error: SelectorError| Error::input(format!("`--only`: {}", error.message), error.fix);
    let mut pattern = MatrixPattern::new();
    let mut selected_by_name = Vec::new();
    for selector in only {
        if let Some((key, value)) = selector.split_once('=') {
            let axis = Axis::find(axes, key).map_err(to_error)?;
            let values = axes[axis]
                .matching(value.trim().trim_matches(['"', '\'']))
                .map_err(to_error)?;
            pattern.entry(axis).or_default().extend(values);
        } else if let Some(index) = names
            .iter()
            .position(|name| name.eq_ignore_ascii_case(selector.trim()))
        {
            selected_by_name.push(index);
        } else {
            let message = format!("`--only`: the matrix has no entry `{selector}`");
            return Err(Error::input(
                message,
                suggestion_for(selector, names.iter().cloned()),
            ));
        }
    }

    let is_selected = |index: &usize| {
        matches_pattern(&pattern, &combinations[*index])
            && (selected_by_name.is_empty() || selected_by_name.contains(index))
    };
    let selected: Vec<_> = (0..combinations.len()).filter(is_selected).collect();
    if selected.is_empty() {
        return Err(Error::input(
            "`--only`: no entry has all of these",
            "`cudabox check` lists the entries",
        ));
    }
    Ok(selected)
}

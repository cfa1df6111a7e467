//! `matrix`: one file that stands for a family of recipes. Each entry is the file with some keys set, as by `--set`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use super::axis::{Axis, Objection, choose, label};
use super::node::{self, Node, Value};
use super::{load, overrides};
use crate::model::{Error, Result, Sha256, counted};
use crate::recipe::{Draft, Grants, ImageName, Recipe, Trust};

/// Before exclusions. It is also the most jobs that GitHub runs for one matrix.
const MAX_ENTRIES: usize = 256;
/// This leaves room in a tag of 128 characters for the recipe's own.
const LONGEST_NAME: usize = 80;

/// Which member of its matrix a recipe is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// Such as `cuda12.9-ubuntu24.04`: fit for a tag, a folder and `--only`.
    pub name: String,
    /// The parts of the name: one for each key, and a hash where those are not enough.
    pub words: Vec<String>,
    /// Each key that varies, with its value here.
    pub values: BTreeMap<String, String>,
    /// The names of all the entries, picked or not.
    pub family: Arc<BTreeSet<String>>,
}

/// One value of each axis, by position.
type Choice = Vec<usize>;

/// For some axes, the values that are meant.
type Pattern = BTreeMap<usize, Vec<usize>>;

fn fits(pattern: &Pattern, choice: &Choice) -> bool {
    pattern.iter().all(|(axis, values)| values.contains(&choice[*axis]))
}

impl Draft {
    /// Reads the entries of a file's matrix that `only` selects, or its one recipe. The list is never empty.
    pub fn all(path: &Path, overrides: &[String], only: &[String], grants: Option<Grants>) -> Result<Vec<Self>> {
        if !path.exists() {
            let fix = "name a recipe, or write one with `cudabox init`";
            return Err(Error::input(format!("there is no recipe at {}", path.display()), fix));
        }
        let trust = Trust::new(path, grants)?;
        let draft = |tree: Node, entry: Option<Entry>| {
            load::allow_installers(&tree, &trust)?;
            Ok(Self { tree, default_name: ImageName::of_file(path), entry, trust: trust.clone() })
        };
        let mut tree = load::file(path, overrides, &trust)?;
        let matrix = load::take(&mut tree, "matrix").unwrap_or(Node { value: Value::Empty, place: tree.place.clone() });
        let axes = axes(&matrix)?;
        if axes.is_empty() && !only.is_empty() {
            return Err(Error::input(format!("{} has no `matrix` to pick from", path.display()), "drop `--only`"));
        }
        let choices = choices(&matrix, &axes)?;
        if axes.is_empty() {
            return Ok(vec![draft(tree, None)?]);
        }
        let words = words(&axes, &choices);
        let names: Vec<_> = words.iter().map(|words| words.join("-")).collect();
        let family = Arc::new(BTreeSet::from_iter(names.clone()));
        let entry = |position: usize| {
            let (mut tree, mut values) = (tree.clone(), BTreeMap::new());
            for (axis, value) in axes.iter().zip(&choices[position]) {
                let written = node::Entry { node: axis.values()[*value].clone(), ..axis.0.clone() };
                overrides::refuse_hiding(&tree, &written)?;
                overrides::put(&mut tree, &written)?;
                values.insert(written.key, label(&written.node));
            }
            let entry =
                Entry { name: names[position].clone(), words: words[position].clone(), values, family: family.clone() };
            draft(load::with_requirements(tree, &trust)?, Some(entry))
        };
        pick(&axes, &choices, &names, only)?.into_iter().map(entry).collect()
    }
}

impl Recipe {
    /// Reads each of [`Draft::all`] from its files alone.
    pub fn load_all(path: &Path, overrides: &[String], only: &[String]) -> Result<Vec<Self>> {
        let read = |draft: &Draft| draft.read(Default::default(), &Default::default());
        Draft::all(path, overrides, only, None)?.iter().map(read).collect()
    }

    /// For a command that works on one recipe. `fix` says how to name one.
    pub fn the_one(mut recipes: Vec<Self>, path: &Path, fix: impl FnOnce(&Self) -> String) -> Result<Self> {
        match recipes.len() {
            1 => Ok(recipes.remove(0)),
            count => {
                let message = format!("{} stands for {}, and this needs one", path.display(), counted(count, "image"));
                Err(Error::input(message, fix(&recipes[0])))
            }
        }
    }
}

impl ImageName {
    /// `base` gives `base:ENTRY`, and `base:v2` gives `base:v2-ENTRY`.
    pub fn of_entry(&self, entry: &str) -> Result<Self> {
        let name = match self.reference().tag() {
            "latest" => format!("{}:{entry}", self.reference().repository()),
            _ => format!("{}-{entry}", self.reference()),
        };
        name.parse().map_err(|why: String| Error::input(why, "choose a shorter name"))
    }
}

/// Gives `cuda: {profile: […]}` the shape of `cuda.profile: […]`.
pub(super) fn flatten(map: &mut Node) {
    let Value::Map(entries) = &mut map.value else { return };
    for mut entry in std::mem::take(entries) {
        if entry.key == "exclude" {
            let mut items = entry.node.items().to_vec();
            items.iter_mut().for_each(flatten);
            entry.node.value = Value::List(items);
        }
        flatten(&mut entry.node);
        match entry.node.value {
            Value::Map(below) => entries
                .extend(below.into_iter().map(|it| node::Entry { key: format!("{}.{}", entry.key, it.key), ..it })),
            _ => entries.push(entry),
        }
    }
}

fn axes(matrix: &Node) -> Result<Vec<Axis>> {
    let mut axes: Vec<Axis> = Vec::new();
    for entry in matrix.entries()?.iter().filter(|it| it.key != "exclude" && !matches!(it.node.value, Value::Empty)) {
        let axis = Axis::read(entry)?;
        if axes.iter().any(|other| other.short_key() == axis.short_key()) {
            return Err(entry
                .key_node()
                .error(format!("`{}` is given twice", axis.short_key()), "keep one of the two"));
        }
        axes.push(axis);
        if axes.iter().map(|axis| axis.values().len()).product::<usize>() > MAX_ENTRIES {
            let message = format!("the matrix has more than {MAX_ENTRIES} combinations");
            return Err(entry.key_node().error(message, "split it over several recipes that extend one"));
        }
    }
    Ok(axes)
}

/// Every combination that is not excluded. The last axis changes fastest.
fn choices(matrix: &Node, axes: &[Axis]) -> Result<Vec<Choice>> {
    let mut choices = vec![Choice::new()];
    for axis in axes {
        let longer = |start: Choice| (0..axis.values().len()).map(move |value| [&start[..], &[value]].concat());
        choices = choices.into_iter().flat_map(longer).collect();
    }
    for exclusion in matrix.items_of("exclude") {
        let mut pattern = Pattern::new();
        for entry in exclusion.entries()? {
            let blame = |node: &Node, (message, fix): Objection| node.error(message, fix);
            let at = Axis::find(axes, &entry.key).map_err(|why| blame(&entry.key_node(), why))?;
            let named = |node: &Node| axes[at].matching(&label(node)).map_err(|why| blame(node, why));
            // A list is one value if the axis has it, and otherwise any of its items.
            let any = || entry.node.items().iter().map(named).collect::<Result<Vec<_>>>().map(|found| found.concat());
            let values =
                named(&entry.node).or_else(|error| if entry.node.items().len() > 1 { any() } else { Err(error) });
            pattern.insert(at, values?);
        }
        choices.retain(|choice| !fits(&pattern, choice));
        if choices.is_empty() {
            return Err(exclusion.error("this excludes all that is left of the matrix", "name more keys, or remove it"));
        }
    }
    Ok(choices)
}

fn words(axes: &[Axis], choices: &[Choice]) -> Vec<Vec<String>> {
    let each = |choice: &Choice, part: fn(&Axis, usize) -> String| {
        Vec::from_iter(axes.iter().zip(choice).map(|(axis, value)| part(axis, *value)))
    };
    let plain: Vec<_> = choices.iter().map(|choice| each(choice, Axis::word).join("-")).collect();
    let words = |(name, choice): (&String, &Choice)| {
        if name.len() <= LONGEST_NAME && plain.iter().filter(|other| *other == name).count() == 1 {
            return each(choice, Axis::word);
        }
        // `numpy<2` and `numpy>=2` have the same letters.
        let hash = Sha256::of(each(choice, |axis, value| label(&axis.values()[value])).join("\n")).short();
        vec![name.chars().take(LONGEST_NAME - 9).collect(), hash[..8].into()]
    };
    plain.iter().zip(choices).map(words).collect()
}

/// Names, and values of one key, are alternatives. Different keys must all hold.
fn pick(axes: &[Axis], choices: &[Choice], names: &[String], only: &[String]) -> Result<Vec<usize>> {
    let wrong = |(message, fix): Objection| Error::input(format!("`--only`: {message}"), fix);
    let (mut pattern, mut named) = (Pattern::new(), Vec::new());
    for text in only {
        let Some((key, value)) = text.split_once('=') else {
            let unknown = || (format!("the matrix has no entry `{text}`"), choose(text, names.iter().cloned()));
            let position = names.iter().position(|name| name.eq_ignore_ascii_case(text.trim()));
            named.push(position.ok_or_else(|| wrong(unknown()))?);
            continue;
        };
        let at = Axis::find(axes, key).map_err(wrong)?;
        pattern
            .entry(at)
            .or_default()
            .extend(axes[at].matching(value.trim().trim_matches(['"', '\''])).map_err(wrong)?);
    }
    let is_picked = |at: &usize| fits(&pattern, &choices[*at]) && (named.is_empty() || named.contains(at));
    let picked: Vec<_> = (0..choices.len()).filter(is_picked).collect();
    match picked.is_empty() {
        true => Err(wrong(("no entry has all of these".into(), "`cudabox check` lists the entries".into()))),
        false => Ok(picked),
    }
}

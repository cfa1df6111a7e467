//! Where an image goes: a repository, and tags that say what is inside.

use std::fmt;
use std::str::FromStr;
use std::sync::LazyLock;

use oci_client::Reference;
use regex::{Captures, Regex};
use strum::VariantArray;

use crate::model::facts::{Arch, Framework};
use crate::model::{Error, ImageRef, Result, listed};
use crate::plan::lock::Lock;
use crate::recipe::Recipe;

const USUAL: &str = "{cuda}-cudnn{cudnn.major}-{frameworks}-{profile}-{os}";
const VERSIONS: [&str; 5] = ["cuda", "cudnn", "nccl", "python", "gcc"];
const WORDS: [&str; 6] = ["os", "arch", "profile", "frameworks", "entry", "date"];
const LONGEST_TAG: usize = 128;

static FIELD: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\{([a-zA-Z]+)(\.major|\.minor)?\}").expect("a literal pattern"));

/// `[registry/]name`.
#[derive(Clone, Debug)]
pub struct Repository(ImageRef, Reference);

impl Repository {
    pub fn reference(&self) -> &ImageRef {
        &self.0
    }

    pub(super) fn name(&self) -> &Reference {
        &self.1
    }
}

impl FromStr for Repository {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wrong = || "write a repository in lower case and with no scheme, as in registry.example/team/cuda";
        let reference: ImageRef = text.trim().trim_end_matches('/').parse().map_err(|_| wrong())?;
        if reference.repository() != reference.as_str() {
            return Err("name a repository, as in registry.example/team/cuda, and give tags with --tag".into());
        }
        Ok(Self(reference.clone(), reference.as_str().parse().map_err(|_| wrong())?))
    }
}

impl fmt::Display for Repository {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A tag with fields such as `{cuda.minor}`. A part between dashes is left out if the image lacks one of its fields.
#[derive(Clone, Debug)]
pub struct Template(String);

impl FromStr for Template {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let versions: Vec<_> =
            VERSIONS.map(String::from).into_iter().chain(Framework::VARIANTS.iter().map(ToString::to_string)).collect();
        for field in FIELD.captures_iter(text) {
            let name = field[1].to_lowercase();
            if !versions.contains(&name) && (field.get(2).is_some() || !WORDS.contains(&name.as_str())) {
                let (versions, words) = (listed(&versions, "and"), listed(WORDS, "and"));
                return Err(format!(
                    "{} is no field; there are {versions}, each also with .major or .minor, and {words}",
                    &field[0]
                ));
            }
        }
        match is_tag(&FIELD.replace_all(text, "x")) {
            true => Ok(Self(text.into())),
            false => Err("a tag has letters, digits, `.`, `-`, `_` and fields such as {cuda}, and at most 128".into()),
        }
    }
}

fn is_tag(text: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    (1..=LONGEST_TAG).contains(&text.len()) && text.chars().all(is_allowed) && !text.starts_with(['.', '-'])
}

/// One for each template, and without any the usual one.
pub fn tags(templates: &[Template], recipe: &Recipe, lock: &Lock) -> Result<Vec<String>> {
    let mut tags: Vec<_> =
        templates.iter().map(|template| (template.0.as_str(), fill(&template.0, recipe, lock))).collect();
    tags.extend(templates.is_empty().then(|| (USUAL, usual(recipe, lock))));
    let mut distinct = Vec::new();
    for (template, tag) in tags {
        if !is_tag(&tag) {
            return Err(Error::input(
                format!("`{template}` gives `{tag}` for this image, which is no tag"),
                "give another with --tag",
            ));
        }
        distinct.extend((!distinct.contains(&tag)).then_some(tag));
    }
    Ok(distinct)
}

/// It ends with whatever else tells an entry from the rest of its matrix.
fn usual(recipe: &Recipe, lock: &Lock) -> String {
    let mut tag = fill(USUAL, recipe, lock);
    if recipe.arch != Arch::default() {
        tag += &format!("-{}", recipe.arch);
    }
    let said = format!("cuda{tag}-{}-auto-latest", recipe.arch);
    let is_said = |word: &&str| {
        let goes_on = if word.ends_with(char::is_numeric) { |c| c == '.' } else { char::is_numeric };
        said.split('-')
            .filter_map(|part| part.strip_prefix(*word))
            .any(|rest| rest.is_empty() || rest.starts_with(goes_on))
    };
    let words = recipe.entry.iter().flat_map(|entry| &entry.words).filter(|word| !word.starts_with("no-"));
    words.flat_map(|word| word.split('-')).filter(|word| !is_said(word)).fold(tag, |tag, word| tag + "-" + word)
}

fn fill(template: &str, recipe: &Recipe, lock: &Lock) -> String {
    let mut values = lock.versions();
    values.extend(lock.stack.gcc.first().map(|gcc| ("gcc".into(), gcc.to_string())));
    // The `+cu126` of a wheel's version has no place in a tag.
    values.values_mut().for_each(|version| version.truncate(version.find('+').unwrap_or(version.len())));
    let frameworks = recipe.frameworks.keys().filter_map(|it| Some(format!("{it}{}", values.get(&it.to_string())?)));
    let words = [
        ("frameworks", Vec::from_iter(frameworks).join("-")),
        ("os", recipe.os.id().replace(' ', "")),
        ("arch", recipe.arch.to_string()),
        ("profile", recipe.cuda.profile.to_string()),
        ("entry", recipe.entry_name().unwrap_or_default().into()),
        ("date", lock.date.strftime("%Y%m%d").to_string()),
    ];
    values.extend(words.map(|(name, word)| (name.to_owned(), word)));
    let value = |field: &Captures| {
        let whole = values.get(&field[1].to_lowercase()).map_or("", String::as_str);
        let numbers = field.get(2).map_or(usize::MAX, |cut| if cut.as_str() == ".major" { 1 } else { 2 });
        Vec::from_iter(whole.split('.').take(numbers)).join(".")
    };
    let parts = template.split('-').filter(|part| FIELD.captures_iter(part).all(|field| !value(&field).is_empty()));
    Vec::from_iter(parts.map(|part| FIELD.replace_all(part, &value))).join("-")
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use proptest::prelude::*;

    use super::*;

    fn tagged(templates: &[&str], set: &[&str]) -> Result<Vec<String>> {
        let path = Path::new("tests/fixtures/formats/lock-1/cudabox.yaml");
        let recipe = Recipe::load(path, &Vec::from_iter(set.iter().map(ToString::to_string))).unwrap();
        let templates: Vec<_> = templates.iter().map(|text| text.parse().unwrap()).collect();
        tags(&templates, &recipe, &Lock::read(&Lock::path_for(path)).unwrap().unwrap())
    }

    #[test]
    fn tags_say_what_is_inside() {
        assert_eq!(tagged(&[], &["frameworks=", "cuda.profile=devel"]).unwrap(), ["12.9.1-cudnn9-devel-ubuntu24.04"]);
        assert_eq!(tagged(&[], &["arch=arm64"]).unwrap(), ["12.9.1-cudnn9-torch2.9.1-compiler-ubuntu24.04-arm64"]);
        let matrix = "matrix={os: [noble], cuda: [12], nccl: [null], python: [3.11], cudnn: [9.10]}";
        let entry = tagged(&[], &["frameworks=", matrix]).unwrap();
        assert_eq!(entry, ["12.9.1-cudnn9-compiler-ubuntu24.04-python3.11-cudnn9.10"]);
        let own = tagged(&["cu{CUDA.minor}-jax{jax}-py{python.minor}-{date}", "latest", "latest-{entry}"], &[]);
        assert_eq!(own.unwrap(), ["cu12.9-py3.11-20261225", "latest"]);
        assert!(tagged(&["{jax}"], &[]).unwrap_err().finding.message.contains("which is no tag"));
    }

    #[test]
    fn mistakes_are_refused() {
        for text in ["", "{cudaa}", "{os.major}", "{cuda", "a/b", "../a", "-a", "a:b", &"a".repeat(129)] {
            assert!(text.parse::<Template>().is_err(), "{text}");
        }
        for text in
            ["", "https://r.example/a", "r.example/A", "r.example/a:1", "localhost:5000", "me:hunter2@r.example/a"]
        {
            assert!(text.parse::<Repository>().is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::tests::seeded(64))]

        #[test]
        fn a_template_gives_a_tag_or_an_error(text in r"(\{(cuda|jax|os)(\.major)?\}|[a.é/{}-]){0,6}") {
            if text.parse::<Template>().is_ok() && let Ok(tags) = tagged(&[&text], &[]) {
                let reference = format!("a:{}", tags[0]);
                prop_assert!(reference.parse::<ImageRef>().is_ok());
            }
        }
    }
}

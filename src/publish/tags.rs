//! Parses the repository that an image is published to, and expands tag templates such as
//! `{cuda}-{os}`.
//!
//! A recipe is the user's YAML description of an image. Its lock records the exact versions. A
//! matrix entry is one of the images that a recipe describes when it lists several versions. A
//! framework is a library such as PyTorch, and the profile is how much of the CUDA toolkit is
//! installed.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::sync::LazyLock;

use oci_client::Reference;
use regex::{Captures, Regex};
use strum::VariantArray;

use crate::model::facts::{Arch, Framework};
use crate::model::{Error, ImageRef, Result, join_words};
use crate::plan::lock::Lock;
use crate::recipe::Recipe;

const DEFAULT_TEMPLATE: &str = "{cuda}-cudnn{cudnn.major}-{frameworks}-{profile}-{os}";
/// The fields that accept `.major` and `.minor`. Each framework's name is such a field too.
const VERSION_FIELDS: [&str; 5] = ["cuda", "cudnn", "nccl", "python", "gcc"];
const TEXT_FIELDS: [&str; 6] = ["os", "arch", "profile", "frameworks", "entry", "date"];
const MAX_TAG_LENGTH: usize = 128;

/// Matches a field such as `{os}` or `{cuda.minor}`. In the second, `name` is `cuda` and
/// `precision` is `.minor`.
static FIELD_PATTERN: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\{(?<name>[a-zA-Z]+)(?<precision>\.major|\.minor)?\}")
        .expect("the regex is a valid literal")
});

/// A repository in a registry, written `[registry/]name`, with no tag.
#[derive(Clone, Debug)]
pub struct ImageRepository {
    reference: ImageRef,
    oci_reference: Reference,
}

impl ImageRepository {
    /// Returns the repository that an image's reference points into.
    pub fn of(image: &ImageRef) -> Result<Self> {
        image.repository().parse().map_err(|why: String| {
            Error::input(format!("{image} is not the name of an image"), why)
        })
    }

    pub fn reference(&self) -> &ImageRef {
        &self.reference
    }

    /// Returns the name in the form that the registry client takes.
    pub(super) fn oci_reference(&self) -> &Reference {
        &self.oci_reference
    }
}

impl FromStr for ImageRepository {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const INVALID: &str =
            "write a repository in lower case and with no scheme, as in registry.example/team/cuda";
        let reference: ImageRef = text
            .trim()
            .trim_end_matches('/')
            .parse()
            .map_err(|_| INVALID)?;
        if reference.repository() != reference.as_str() {
            return Err(
                "name a repository, as in registry.example/team/cuda, and give tags with --tag"
                    .into(),
            );
        }
        let oci_reference = reference.as_str().parse().map_err(|_| INVALID)?;
        Ok(Self {
            reference,
            oci_reference,
        })
    }
}

impl fmt::Display for ImageRepository {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.reference.fmt(f)
    }
}

/// A tag with fields such as `{cuda.minor}`.
///
/// A segment between dashes is left out if the image has no value for one of its fields.
#[derive(Clone, Debug)]
pub struct TagTemplate(String);

impl FromStr for TagTemplate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut version_fields = VERSION_FIELDS.map(String::from).to_vec();
        version_fields.extend(Framework::VARIANTS.iter().map(ToString::to_string));

        for field in FIELD_PATTERN.captures_iter(text) {
            let name = field["name"].to_lowercase();
            let is_text_field =
                TEXT_FIELDS.contains(&name.as_str()) && field.name("precision").is_none();
            if !version_fields.contains(&name) && !is_text_field {
                return Err(format!(
                    "{} is not a field; the fields are {}, each also with .major or .minor, and {}",
                    &field[0],
                    join_words(&version_fields, "and"),
                    join_words(TEXT_FIELDS, "and"),
                ));
            }
        }
        // Each field is replaced by a valid character, so that only the literal text is checked.
        if !is_valid_tag(&FIELD_PATTERN.replace_all(text, "x")) {
            return Err(
                "a tag has at most 128 characters: letters, digits, `.`, `-`, `_` and fields \
                 such as {cuda}"
                    .into(),
            );
        }
        Ok(Self(text.into()))
    }
}

fn is_valid_tag(text: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    (1..=MAX_TAG_LENGTH).contains(&text.len())
        && text.chars().all(is_allowed)
        && !text.starts_with(['.', '-'])
}

/// Returns the distinct tags that the templates give, or the default tag if there is no template.
pub fn expand_tags(templates: &[TagTemplate], recipe: &Recipe, lock: &Lock) -> Result<Vec<String>> {
    if templates.is_empty() {
        let arch = Some(recipe.arch).filter(|arch| *arch != Arch::default());
        return Ok(vec![default_tag(recipe, lock, arch)?]);
    }
    let mut distinct_tags = Vec::new();
    for template in templates {
        let tag = validate(&template.0, expand(&template.0, recipe, lock))?;
        if !distinct_tags.contains(&tag) {
            distinct_tags.push(tag);
        }
    }
    Ok(distinct_tags)
}

fn validate(template: &str, tag: String) -> Result<String> {
    if !is_valid_tag(&tag) {
        let message =
            format!("`{template}` gives `{tag}` for this image, which is not a valid tag");
        return Err(Error::input(message, "give another template with --tag"));
    }
    Ok(tag)
}

/// Expands the default template, and appends `arch` and whatever else distinguishes a matrix entry.
pub fn default_tag(recipe: &Recipe, lock: &Lock, arch: Option<Arch>) -> Result<String> {
    let mut tag = expand(DEFAULT_TEMPLATE, recipe, lock);
    if let Some(arch) = arch {
        tag += &format!("-{arch}");
    }

    // The entry's name has words such as `cuda12.9`. A word is not appended if one of these
    // segments implies it. The tag starts with a bare version such as `12.9`, so `cuda` is
    // prepended. `auto` and `latest` are listed because they add nothing to the tag's exact
    // versions.
    let implied_segments = format!("cuda{tag}-{}-auto-latest", recipe.arch);
    // A word such as `no-nccl` is skipped, because a tag lists only what the image has.
    let entry_words = recipe
        .entry
        .iter()
        .flat_map(|entry| &entry.name_parts)
        .filter(|word| !word.starts_with("no-"));
    for word in entry_words.flat_map(|word| word.split('-')) {
        if !implied_segments
            .split('-')
            .any(|segment| implies(segment, word))
        {
            tag += &format!("-{word}");
        }
    }
    validate(DEFAULT_TEMPLATE, tag)
}

/// Returns whether `segment` equals `word` or is a more exact form of it. For example, `cuda12.9`
/// implies `cuda12`, and `torch2.9` implies `torch`.
fn implies(segment: &str, word: &str) -> bool {
    match segment.strip_prefix(word) {
        None => false,
        Some("") => true,
        Some(rest) if word.ends_with(char::is_numeric) => rest.starts_with('.'),
        Some(rest) => rest.starts_with(char::is_numeric),
    }
}

fn expand(template: &str, recipe: &Recipe, lock: &Lock) -> String {
    let values = field_values(recipe, lock);
    let value_of = |field: &Captures| {
        let value = values
            .get(&field["name"].to_lowercase())
            .map_or("", String::as_str);
        let component_count = match field.name("precision").map(|precision| precision.as_str()) {
            None => usize::MAX,
            Some(".major") => 1,
            Some(_) => 2,
        };
        value
            .split('.')
            .take(component_count)
            .collect::<Vec<_>>()
            .join(".")
    };

    let mut segments = Vec::new();
    for segment in template.split('-') {
        if FIELD_PATTERN
            .captures_iter(segment)
            .all(|field| !value_of(&field).is_empty())
        {
            segments.push(FIELD_PATTERN.replace_all(segment, &value_of));
        }
    }
    segments.join("-")
}

fn field_values(recipe: &Recipe, lock: &Lock) -> BTreeMap<String, String> {
    let mut values = lock.versions();
    // `lock.stack.gcc` lists the host compiler of each toolkit, the default toolkit's first.
    if let Some(gcc) = lock.stack.gcc.first() {
        values.insert("gcc".into(), gcc.to_string());
    }
    // A tag cannot hold the `+cu126` of a wheel's version.
    for version in values.values_mut() {
        if let Some(plus) = version.find('+') {
            version.truncate(plus);
        }
    }

    let with_version = |framework: &Framework| {
        Some(format!(
            "{framework}{}",
            values.get(&framework.to_string())?
        ))
    };
    let frameworks: Vec<_> = recipe.frameworks.keys().filter_map(with_version).collect();
    let texts = [
        ("frameworks", frameworks.join("-")),
        ("os", recipe.os.id().replace(' ', "")),
        ("arch", recipe.arch.to_string()),
        ("profile", recipe.cuda.profile.to_string()),
        ("entry", recipe.entry_name().unwrap_or_default().into()),
        ("date", lock.date.strftime("%Y%m%d").to_string()),
    ];
    values.extend(texts.map(|(name, text)| (name.to_owned(), text)));
    values
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use proptest::prelude::*;

    use super::*;

    fn expand_for_fixture(templates: &[&str], overrides: &[&str]) -> Result<Vec<String>> {
        let path = Path::new("tests/fixtures/formats/lock-1/cudabox.yaml");
        let recipe = Recipe::load(
            path,
            &Vec::from_iter(overrides.iter().map(ToString::to_string)),
        )
        .unwrap();
        let templates: Vec<_> = templates.iter().map(|text| text.parse().unwrap()).collect();
        expand_tags(
            &templates,
            &recipe,
            &Lock::read(&Lock::path_for(path)).unwrap().unwrap(),
        )
    }

    #[test]
    fn tags_expand_to_the_locked_versions() {
        assert_eq!(
            expand_for_fixture(&[], &["frameworks=", "cuda.profile=devel"]).unwrap(),
            ["12.9.1-cudnn9-devel-ubuntu24.04"]
        );
        assert_eq!(
            expand_for_fixture(&[], &["arch=arm64"]).unwrap(),
            ["12.9.1-cudnn9-torch2.9.1-compiler-ubuntu24.04-arm64"]
        );
        let matrix =
            "matrix={os: [noble], cuda: [12], nccl: [null], python: [3.11], cudnn: [9.10]}";
        let entry = expand_for_fixture(&[], &["frameworks=", matrix]).unwrap();
        assert_eq!(
            entry,
            ["12.9.1-cudnn9-compiler-ubuntu24.04-python3.11-cudnn9.10"]
        );
        let custom = expand_for_fixture(
            &[
                "cu{CUDA.minor}-jax{jax}-py{python.minor}-{date}",
                "latest",
                "latest-{entry}",
            ],
            &[],
        );
        assert_eq!(custom.unwrap(), ["cu12.9-py3.11-20261225", "latest"]);
        assert!(
            expand_for_fixture(&["{jax}"], &[])
                .unwrap_err()
                .finding
                .message
                .contains("which is not a valid tag")
        );
    }

    #[test]
    fn invalid_templates_and_repositories_are_refused() {
        for text in [
            "",
            "{cudaa}",
            "{os.major}",
            "{cuda",
            "a/b",
            "../a",
            "-a",
            "a:b",
            &"a".repeat(129),
        ] {
            assert!(text.parse::<TagTemplate>().is_err(), "{text}");
        }
        for text in [
            "",
            "https://r.example/a",
            "r.example/A",
            "r.example/a:1",
            "localhost:5000",
            "me:hunter2@r.example/a",
        ] {
            assert!(text.parse::<ImageRepository>().is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::tests::seeded(64))]

        #[test]
        fn a_template_gives_a_tag_or_an_error(text in r"(\{(cuda|jax|os)(\.major)?\}|[a.é/{}-]){0,6}") {
            if text.parse::<TagTemplate>().is_ok()
                && let Ok(tags) = expand_for_fixture(&[&text], &[])
            {
                let reference = format!("a:{}", tags[0]);
                prop_assert!(reference.parse::<ImageRef>().is_ok());
            }
        }
    }
}

//! Checks that any input gives either a recipe that round-trips through YAML or an error with a
//! fix.
//!
//! A recipe is the YAML file that describes an image.

use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::*;

fn assert_round_trips_or_has_fix(result: Result<Recipe>) {
    match result {
        Ok(recipe) => assert_eq!(
            describe(&Recipe::from_text("r.yaml", &recipe.to_yaml()).unwrap()),
            describe(&recipe)
        ),
        Err(error) => {
            assert!(!error.finding.fix.is_empty());
            assert!(
                error
                    .finding
                    .span
                    .is_none_or(|span| span.source.text.get(span.range).is_some())
            );
        }
    }
}

proptest! {
    #![proptest_config(crate::tests::seeded(500))]

    #[test]
    fn damaged_recipes(edits in prop::collection::vec((any::<Index>(), 0..6_usize, "[-:,#&*!|>'\"\\[\\]{}$ \t\r\n.0a~é]{0,3}"), 1..3)) {
        let text = include_str!("../../../tests/fixtures/formats/recipe-1.yaml");
        let without_includes = text.lines().filter(|line| !line.contains("recipe-1-"));
        let mut characters: Vec<_> = without_includes.flat_map(|line| line.chars().chain(['\n'])).collect();
        for (position, length, inserted) in edits {
            let start = position.index(characters.len() - length);
            characters.splice(start..start + length, inserted.chars());
        }
        assert_round_trips_or_has_fix(Recipe::from_text("r.yaml", &String::from_iter(characters)));
    }

    #[test]
    fn any_text_under_any_key(
        key in select(&["name", "os", "base", "cuda", "cudnn.file", "gcc", "frameworks", "frameworks.torch", "targets", "archs", "apt", "env.A", "steps.run"][..]),
        value in "[ -~é\t\n\u{85}\u{2028}\u{feff}]{0,8}|[0-9.x*+a]{1,6}|[a #:\n\t-]{1,90}",
    ) {
        assert_round_trips_or_has_fix(parse_with("").unwrap().with_overrides(&[format!("{key}={}", serde_json::json!(value))]));
        assert_round_trips_or_has_fix(parse_with("").unwrap().with_overrides(&[format!("{key}={value}")]));
    }

    #[test]
    fn any_requirement(words in prop::collection::vec(select(&[
        "torch", "a", "-", "_", ".", "[", "]", ",", "==", "~=", ">", "===", "1", "2.9", ".*", "+cu126", "(", ")", " ", "é",
        ";", "; os_name ", "; python_version ", "; extra ", " in ", " and ", "'3'", "'a b'",
    ][..]), 1..7)) {
        for start in ["", "a", "torch"] {
            assert_round_trips_or_has_fix(parse_with(&format!("pip: [\"{start}{}\"]", words.concat())));
        }
    }
}

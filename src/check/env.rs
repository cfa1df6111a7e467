//! Checks the environment variables under a recipe's `env`, where lines copied from install guides
//! often break an image.

use super::variables;
use crate::model::Finding;
use crate::recipe::Recipe;

/// Returns a finding for each harmful variable, located at its key.
pub fn check_env(recipe: &Recipe) -> Vec<Finding> {
    variable_findings(recipe)
        .map(|(name, finding)| finding.with_span(recipe.span_of(&format!("env.{name}"))))
        .collect()
}

/// Returns the names of the variables whose values are errors.
pub fn refused_variables(recipe: &Recipe) -> impl Iterator<Item = &str> {
    variable_findings(recipe)
        .filter(|(_, finding)| finding.is_error())
        .map(|(name, _)| name)
}

fn variable_findings(recipe: &Recipe) -> impl Iterator<Item = (&str, Finding)> {
    recipe.env.iter().filter_map(|(name, value)| {
        let value = value.to_string();
        let finding = match name.as_str() {
            "LD_LIBRARY_PATH" => {
                variables::check_library_path(&value, !recipe.frameworks.is_empty())
            }
            _ => variables::check_variable(name, &value)
                .map(|finding| finding.with_fix(format!("remove {name} from `env`"))),
        };
        Some((name.as_str(), finding?))
    })
}

//! Lines that people bring from install guides, and that break an image.

use super::variables;
use crate::model::{Cause, Finding, Span, brings_driver};
use crate::recipe::Recipe;

pub fn judge(recipe: &Recipe) -> Vec<Finding> {
    let drivers = recipe.apt.iter().filter(|package| brings_driver(&package.name)).map(|package| {
        let message = format!("`{}` would put a driver in the image, where it clashes with the host's", package.name);
        let names_it = |item: &Span| {
            item.source
                .text
                .get(item.range.clone())
                .is_some_and(|text| text.split([' ', ',', '=', '"', '\'', '\n']).any(|word| word == package.name))
        };
        let item = (0..).map_while(|at| recipe.place(&format!("apt.{at}"))).find(names_it);
        Finding::error(Cause::DriverInImage, message).at(item.or_else(|| recipe.place("apt")))
    });
    let of_variables = variable_faults(recipe).map(|(name, fault)| fault.at(recipe.place(&format!("env.{name}"))));
    drivers.chain(of_variables).collect()
}

/// The variables that the image cannot work with.
pub fn refused_variables(recipe: &Recipe) -> impl Iterator<Item = &str> {
    variable_faults(recipe).filter(|(_, fault)| fault.is_error()).map(|(name, _)| name)
}

fn variable_faults(recipe: &Recipe) -> impl Iterator<Item = (&str, Finding)> {
    recipe.env.iter().filter_map(|(name, value)| {
        let value = value.to_string();
        let fault = match name.as_str() {
            "LD_LIBRARY_PATH" => variables::judge_library_path(&value, !recipe.frameworks.is_empty()),
            _ => variables::judge(name, &value).map(|fault| fault.fix(format!("remove {name} from `env`"))),
        };
        Some((name.as_str(), fault?))
    })
}

//! Handles credentials in a Dockerfile. A recipe is stored in its image, so the recipe must not
//! contain a credential. A variable with a credential becomes a build secret of the steps. Any
//! other instruction with a credential is left out.
//!
//! A recipe is the YAML file from which cudabox builds an image. A step is a command, copy or
//! download in the recipe's `steps` list.

use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;

use super::parse::{Instruction, Keyword};
use super::stage::DockerfileStage;
use super::steps::variables_in;
use crate::model::{Ident, credentials, pattern};

/// The placeholder for a secret's value during expansion. No accepted Dockerfile contains this
/// character.
pub const SECRET_PLACEHOLDER: &str = "\u{1}";

/// The variables that hold credentials, each with the instruction that sets it.
pub type SecretVariables = BTreeMap<String, Keyword>;

/// Returns the variables that the Dockerfile uses as passwords, whatever their names.
pub fn passwords_in(dockerfile: &str) -> HashSet<&str> {
    // Captures `PW` in `https://me:$PW@host`, `Authorization: Bearer $PW` and `--password $PW`.
    let password_uses = pattern!(
        r"://(?:[^/\s@]*:)?\$\{?(\w+)\}?@",
        r#"(?i)(?:authorization: *(?:bearer|basic|token) +|--(?:password|token|api-key)[ =]"?)\$\{?(\w+)"#
    );
    // In `ssh://$USER@host`, the variable is a user name.
    let user_name = pattern!(r"(?i)(USER|USERNAME|LOGIN)\z");
    password_uses
        .values(dockerfile)
        .filter(|name| !user_name.is_match(name))
        .collect()
}

/// Returns the id of the secret that replaces a variable.
pub fn secret_id(variable: &str) -> Option<Ident> {
    variable.to_lowercase().parse().ok()
}

impl DockerfileStage {
    /// Turns the variable into a secret if it holds a credential. Returns whether it did.
    pub fn convert_to_secret(
        &mut self,
        keyword: Keyword,
        name: &str,
        value: &str,
        is_password: bool,
        line: usize,
    ) -> bool {
        let is_secret = value.contains(SECRET_PLACEHOLDER)
            || is_password
            || credentials::is_secret_variable(name, value);
        if !is_secret || value.is_empty() {
            Rc::make_mut(&mut self.secrets).remove(name);
            return false;
        }
        Rc::make_mut(&mut self.args).remove(name);
        Rc::make_mut(&mut self.env).remove(name);
        Rc::make_mut(&mut self.secrets).insert(name.into(), keyword);
        let mut fix = match secret_id(name) {
            Some(id) => format!(
                "if a step lists it under `secrets`, build with `--secret id={id},env={name}`"
            ),
            None => "give it through a step's `secrets`".into(),
        };
        if keyword == Keyword::Env {
            fix += &format!("; give it to a container with `-e {name}`");
        }
        let what = format!(
            "line {line}: the value of {name}, which looks like a secret, \
             and would stay in the image"
        );
        self.draft.warn_omission(what, &fix);
        true
    }

    /// Warns if the instruction holds a credential, and returns whether it must be left out. `RUN`,
    /// `ARG` and `ENV` are checked later, one command or variable at a time.
    pub fn reject_if_credential(&mut self, instruction: &Instruction) -> bool {
        use Keyword::{Arg, Cmd, Entrypoint, Env, Healthcheck, Onbuild, Run};
        if matches!(instruction.keyword, Arg | Env | Onbuild | Run) {
            return false;
        }
        let mut texts = vec![instruction.text.as_str()];
        texts.extend(instruction.flags.iter().map(|(_, value)| value.as_str()));
        texts.extend(
            instruction
                .heredocs
                .iter()
                .filter(|heredoc| heredoc.expands)
                .map(|heredoc| heredoc.body.as_str()),
        );
        // The container's shell expands the variables in a command, so their values do not reach
        // the recipe.
        let is_expanded_at_build_time =
            !matches!(instruction.keyword, Cmd | Entrypoint | Healthcheck);
        let refers_to_secret = |text: &&str| {
            variables_in(text)
                .iter()
                .any(|name| self.secrets.contains_key(*name))
        };
        let mut credential_kind =
            (is_expanded_at_build_time && texts.iter().any(refers_to_secret)).then_some("a secret");
        texts.extend(
            instruction
                .heredocs
                .iter()
                .map(|heredoc| heredoc.body.as_str()),
        );
        credential_kind =
            credential_kind.or_else(|| texts.into_iter().find_map(credentials::find_in_text));
        if let Some(credential_kind) = credential_kind {
            self.warn_of_credential(
                &format!("this {}", instruction.keyword),
                credential_kind,
                instruction.line,
            );
        }
        credential_kind.is_some()
    }

    /// Warns that `what` is left out because it holds a credential of the given `credential_kind`.
    pub fn warn_of_credential(&mut self, what: &str, credential_kind: &str, line: usize) {
        let what = format!(
            "line {line}: {what}, since it holds {credential_kind}, which would stay in the image"
        );
        self.draft.warn_omission(
            what,
            "do it in a `run` step that reads the value from its `secrets`",
        );
    }
}

//! Converts a Dockerfile's `CMD`, `ENTRYPOINT`, `EXPOSE`, `HEALTHCHECK` and `LABEL` to the keys
//! under the recipe's `image`.
//!
//! A recipe is the YAML file from which cudabox builds an image. /opt/venv is the one Python
//! environment of an image that cudabox builds.

use jiff::SignedDuration;
use serde_json::{Value, json};

use super::packages::recipe_accepts;
use super::parse::{Instruction, first_word};
use super::stage::{DockerfileStage, PATH_PLACEHOLDER};
use super::venv::VENV;
use crate::model::{Result, pattern};

impl DockerfileStage {
    pub fn import_cmd(&mut self, text: &str) {
        self.has_own_cmd = true;
        self.config.insert("cmd".into(), self.exec_form(text));
    }

    pub fn import_entrypoint(&mut self, text: &str) {
        // In Docker, setting ENTRYPOINT clears an inherited CMD.
        if !self.has_own_cmd {
            self.config.remove("cmd");
        }
        self.config
            .insert("entrypoint".into(), self.exec_form(text));
    }

    pub fn import_expose(&mut self, instruction: &Instruction) -> Result<()> {
        let words = self.words(instruction)?.join(" ").to_lowercase();
        for port in words.split_whitespace() {
            if self.check_image_key("expose", json!(port), instruction.line) {
                let ports = self.config.entry("expose").or_insert(json!([]));
                ports
                    .as_array_mut()
                    .expect("the value was just set to a list")
                    .push(port.into());
            }
        }
        Ok(())
    }

    pub fn import_healthcheck(&mut self, instruction: &Instruction) {
        let (kind, command) = first_word(&instruction.text);
        // The other form is `HEALTHCHECK NONE`, which disables an inherited check.
        if !kind.eq_ignore_ascii_case("cmd") {
            self.config.remove("healthcheck");
            return;
        }

        let mut healthcheck = json!({"run": self.exec_form(command)});
        for (name, value) in &instruction.flags {
            let mut with_flag = healthcheck.clone();
            with_flag[name] = parse_seconds(value).map_or(json!(value), Value::from);
            if self.check_image_key("healthcheck", with_flag.clone(), instruction.line) {
                healthcheck = with_flag;
            }
        }
        self.config.insert("healthcheck".into(), healthcheck);
    }

    pub fn add_label(&mut self, name: String, value: String, line: usize) {
        let value = value.replace(PATH_PLACEHOLDER, "$PATH");
        if self.check_image_key("labels", json!({&name: value}), line) {
            self.config.entry("labels").or_insert(json!({}))[name] = value.into();
        }
    }

    /// Returns whether a recipe accepts `value` under `image.KEY`, and adds a note if it does not.
    fn check_image_key(&mut self, key: &str, value: Value, line: usize) -> bool {
        let is_accepted = recipe_accepts("image", &json!({key: value}));
        if !is_accepted {
            self.draft.note_omission(format!(
                "line {line}: a value that `image.{key}` does not take"
            ));
        }
        is_accepted
    }

    /// Returns a command as a list of arguments. Shell form is wrapped in the shell, as in Docker.
    fn exec_form(&self, text: &str) -> Value {
        let shell = || {
            self.shell
                .clone()
                .unwrap_or(vec!["/bin/sh".into(), "-c".into()])
        };
        let mut words: Vec<String> =
            serde_json::from_str(text).unwrap_or_else(|_| [shell(), vec![text.into()]].concat());
        // The distribution's Python would not see the packages in /opt/venv.
        if self.packages.wants_python && !self.history.has_own_python {
            for word in &mut words {
                // Captures `python3 app.py` in `/usr/bin/python3 app.py`.
                if let Some(rest) =
                    pattern!(r"(?s)\A/usr/(?:local/)?bin/(python[\d.]*(?: .*)?)\z").value(word)
                {
                    *word = format!("{VENV}/bin/{rest}");
                }
            }
        }
        words.into()
    }
}

/// Parses a duration such as `1m30s` into seconds.
fn parse_seconds(duration: &str) -> Option<i64> {
    duration
        .parse::<SignedDuration>()
        .ok()
        .map(|duration| duration.as_secs())
}

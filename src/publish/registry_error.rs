//! Classifies the errors of an OCI image registry, and explains them to the user.
//!
//! No message includes a URL, because an upload's URL may contain a token.

use std::io;

use oci_client::errors::{OciDistributionError, OciEnvelope, OciErrorCode};

use super::tags::ImageRepository;
use crate::host::docker::missing_login_reason;
use crate::model::{Cause, Error, root_cause};

/// Returns an error's HTTP status. Where `oci_client` has dropped the status, it is inferred from
/// the kind of error.
pub fn http_status(error: &OciDistributionError) -> Option<u16> {
    match error {
        // The server that gives out tokens may limit the rate too.
        OciDistributionError::AuthenticationFailure(body) if body.contains("TOOMANYREQUESTS") => {
            Some(429)
        }
        OciDistributionError::AuthenticationFailure(_)
        | OciDistributionError::UnauthorizedError { .. } => Some(401),
        OciDistributionError::ServerError { code, .. } => Some(*code),
        OciDistributionError::RequestError(error) => error.status().map(|status| status.as_u16()),
        OciDistributionError::ImageManifestNotFoundError(_) => Some(404),
        OciDistributionError::RegistryError { envelope, .. } => Some(envelope_status(envelope)),
        _ => None,
    }
}

/// Infers an HTTP status from an envelope, which is the JSON list of errors in a response.
fn envelope_status(envelope: &OciEnvelope) -> u16 {
    match envelope.errors.first().map(|error| &error.code) {
        Some(
            OciErrorCode::ManifestUnknown | OciErrorCode::NameUnknown | OciErrorCode::NotFound,
        ) => 404,
        Some(OciErrorCode::Unauthorized) => 401,
        Some(OciErrorCode::Denied) => 403,
        Some(OciErrorCode::Toomanyrequests) => 429,
        _ => 400,
    }
}

/// Returns whether the same request may succeed if it is sent again.
pub fn is_transient(error: &OciDistributionError) -> bool {
    match http_status(error) {
        // An error that mentions "blob upload" is retried too, because a registry that has
        // restarted forgets the uploads that were in progress.
        Some(status) => {
            matches!(status, 408 | 429 | 500..) || reason(error).contains("blob upload")
        }
        None => match error {
            // A blob that arrived whole, but with the wrong content, would do so again.
            OciDistributionError::IoError(error) => error.kind() != io::ErrorKind::InvalidData,
            _ => matches!(error, OciDistributionError::RequestError(_)),
        },
    }
}

/// Returns the registry's own status and message, or else the network error.
fn reason(error: &OciDistributionError) -> String {
    let first_message =
        |envelope: &OciEnvelope| envelope.errors.first().map(|error| error.message.clone());
    let message = match error {
        OciDistributionError::RegistryError { envelope, .. } => first_message(envelope),
        OciDistributionError::ServerError { message, .. }
        | OciDistributionError::AuthenticationFailure(message) => serde_json::from_str(message)
            .ok()
            .as_ref()
            .and_then(first_message),
        _ => None,
    };
    match (http_status(error), message) {
        (Some(status), Some(message)) => format!("it answered {status}, {message:.300}"),
        (Some(status), None) => format!("it answered {status}"),
        // reqwest appends " for url (...)" to its messages, and that part is cut off.
        (None, _) => root_cause(error)
            .split(" for url")
            .next()
            .unwrap_or_default()
            .into(),
    }
}

/// Turns a registry's error into one that tells the user what to do. `action` is the verb for the
/// message, such as "push to" in "cannot push to REPOSITORY".
pub fn explain(repository: &ImageRepository, action: &str, error: &OciDistributionError) -> Error {
    let reason = reason(error);
    let host = repository.oci_reference().registry();
    let message = format!("cannot {action} {repository}: {reason}");
    let fix = match http_status(error) {
        Some(401 | 403) => return access_denied(repository, &message),
        Some(429) => format!(
            "the registry limits the rate of requests: try again later, or run `docker login \
             {host}`, which often raises the limit"
        ),
        Some(413) => "raise the request size limit of the proxy in front of the registry".into(),
        Some(_) if !is_transient(error) => {
            "check the repository's name, and that it accepts OCI images".into()
        }
        _ if reason.contains("certificate") => {
            format!("put the registry's CA certificate in /etc/docker/certs.d/{host}/ca.crt")
        }
        // This is how rustls reports a plain HTTP response.
        _ if reason.contains("corrupt message") => {
            "if this registry has no TLS, pass --plain-http".into()
        }
        _ => "check the network and the registry, and try again: what has been pushed is not sent \
              twice"
            .into(),
    };
    Error::external(Cause::Network, message, fix)
}

fn access_denied(repository: &ImageRepository, message: &str) -> Error {
    let host = repository.oci_reference().registry();
    let (problem, fix) = match missing_login_reason(repository.reference()) {
        Some(problem) => (problem, format!("run `docker login {host}`")),
        None => (
            "it refuses Docker's login".into(),
            format!("run `docker login {host}` as a user who has access to the repository"),
        ),
    };
    Error::external(Cause::RegistryDenied, format!("{message}; {problem}"), fix)
}

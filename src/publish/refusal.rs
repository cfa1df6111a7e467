//! Why a registry did not do as it was asked. No address is shown, since one for an upload may hold a token.

use oci_client::errors::{OciDistributionError as Failure, OciEnvelope, OciErrorCode};

use super::tags::Repository;
use crate::host::docker::lack_of_login;
use crate::model::{Cause, Error, root_cause};

/// The HTTP status, which the client does not always keep.
pub fn status(failure: &Failure) -> Option<u16> {
    match failure {
        Failure::AuthenticationFailure(_) | Failure::UnauthorizedError { .. } => Some(401),
        Failure::ServerError { code, .. } => Some(*code),
        Failure::RequestError(error) => error.status().map(|status| status.as_u16()),
        Failure::ImageManifestNotFoundError(_) => Some(404),
        Failure::RegistryError { envelope, .. } => Some(match envelope.errors.first().map(|error| &error.code) {
            Some(OciErrorCode::ManifestUnknown | OciErrorCode::NameUnknown | OciErrorCode::NotFound) => 404,
            Some(OciErrorCode::Unauthorized) => 401,
            Some(OciErrorCode::Denied) => 403,
            Some(OciErrorCode::Toomanyrequests) => 429,
            _ => 400,
        }),
        _ => None,
    }
}

pub fn is_passing(failure: &Failure) -> bool {
    match status(failure) {
        // A registry that has restarted forgets the uploads that it had begun.
        Some(status) => matches!(status, 408 | 429 | 500..) || reason(failure).contains("blob upload"),
        None => matches!(failure, Failure::RequestError(_) | Failure::IoError(_)),
    }
}

/// The registry's own words, else the system's.
fn reason(failure: &Failure) -> String {
    let said = |envelope: &OciEnvelope| envelope.errors.first().map(|error| error.message.clone());
    let words = match failure {
        Failure::RegistryError { envelope, .. } => said(envelope),
        Failure::ServerError { message, .. } | Failure::AuthenticationFailure(message) => {
            serde_json::from_str(message).ok().as_ref().and_then(said)
        }
        _ => None,
    };
    match (status(failure), words) {
        (Some(status), Some(words)) => format!("it answered {status}, {words:.300}"),
        (Some(status), None) => format!("it answered {status}"),
        (None, _) => root_cause(failure).split(" for url").next().unwrap_or_default().into(),
    }
}

pub fn explain(repository: &Repository, doing: &str, failure: &Failure) -> Error {
    let (why, host) = (reason(failure), repository.name().registry());
    let message = format!("cannot {doing} {repository}: {why}");
    let fix = match status(failure) {
        Some(401 | 403) => {
            let (trouble, fix) = match lack_of_login(repository.reference()) {
                Some(lack) => (lack, format!("run `docker login {host}`")),
                None => {
                    ("it refuses Docker's login".into(), format!("run `docker login {host}` as a user who may do this"))
                }
            };
            return Error::external(Cause::RegistryDenied, format!("{message}; {trouble}"), fix);
        }
        Some(413) => "raise the limit on a request's size in the proxy before the registry".into(),
        Some(_) if !is_passing(failure) => "check the repository's name, and that it takes OCI images".into(),
        _ if why.contains("certificate") => {
            format!("put its authority's certificate in /etc/docker/certs.d/{host}/ca.crt")
        }
        _ if why.contains("corrupt message") => "if this registry has no TLS, pass --plain-http".into(),
        _ => "check the network and the registry, and try again: what has been pushed is not sent twice".into(),
    };
    Error::external(Cause::Network, message, fix)
}

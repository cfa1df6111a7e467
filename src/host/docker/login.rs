//! Finds the credentials and TLS settings for a registry, in the same way as the `docker` client.

use std::fs;
use std::net::Ipv4Addr;
use std::path::Path;

use bollard::auth::DockerCredentials;
use docker_credential::{CredentialRetrievalError, DockerCredential};
use oci_client::client::{Certificate, CertificateEncoding, ClientConfig, ClientProtocol};
use oci_client::secrets::RegistryAuth;
use tracing::debug;

use crate::files::folder_entries;
use crate::model::{ImageRef, LogError};

/// The user name with which Azure's registries accept an identity token as a password.
const AZURE_TOKEN_USER: &str = "00000000-0000-0000-0000-000000000000";

/// Returns the key under which Docker's config stores the login for an image's registry.
fn server(image: &ImageRef) -> &str {
    image.registry().unwrap_or("https://index.docker.io/v1/")
}

/// Returns what `docker login` stored for an image's registry, or else what `podman login` did. The
/// error is about Docker's.
fn stored_login(image: &ImageRef) -> Result<DockerCredential, CredentialRetrievalError> {
    docker_credential::get_credential(server(image)).or_else(|error| {
        docker_credential::get_podman_credential(image.registry().unwrap_or("docker.io"))
            .map_err(|_| error)
    })
}

/// Returns the user's login for an image's registry, from a config file or a credential helper.
pub fn credentials(image: &ImageRef) -> Option<DockerCredentials> {
    let server = server(image);
    let credential = match stored_login(image) {
        Ok(credential) => credential,
        Err(error) => {
            debug!(
                server,
                "using no registry login: {}",
                describe_failure(error)
            );
            return None;
        }
    };
    debug!(server, "using Docker's registry login");

    let base = DockerCredentials {
        serveraddress: Some(server.into()),
        ..Default::default()
    };
    Some(match credential {
        DockerCredential::IdentityToken(token) => DockerCredentials {
            identitytoken: Some(token),
            ..base
        },
        DockerCredential::UsernamePassword(user, password) => DockerCredentials {
            username: Some(user),
            password: Some(password),
            ..base
        },
    })
}

/// Returns why there is no login for an image's registry, or `None` if there is one.
pub fn missing_login_reason(image: &ImageRef) -> Option<String> {
    stored_login(image).err().map(describe_failure)
}

/// Describes a failure without the credential helper's output, which may be a secret.
fn describe_failure(error: CredentialRetrievalError) -> String {
    match error {
        CredentialRetrievalError::HelperCommunicationError => {
            "the credential helper that Docker's config names cannot be run".into()
        }
        CredentialRetrievalError::MalformedHelperResponse => {
            "Docker's credential helper gave no valid answer".into()
        }
        CredentialRetrievalError::HelperFailure { helper, .. } => {
            format!("{helper} gave no login for it")
        }
        CredentialRetrievalError::CredentialDecodingError
        | CredentialRetrievalError::CredentialMismatchError => {
            "its login in Docker's config is damaged".into()
        }
        CredentialRetrievalError::ConfigReadError => {
            "Docker's config.json is missing, or is not plain JSON".into()
        }
        CredentialRetrievalError::NoCredentialConfigured
        | CredentialRetrievalError::ConfigNotFound => "Docker has no login for it".into(),
    }
}

/// Returns the configuration and the login for talking to an image's registry without Docker.
pub fn registry_access(image: &ImageRef) -> (ClientConfig, RegistryAuth) {
    let login = credentials(image).and_then(|login| {
        login.username.zip(login.password).or(login
            .identitytoken
            .map(|token| (AZURE_TOKEN_USER.into(), token)))
    });
    let host = image.registry().unwrap_or("docker.io");
    let host_without_port = host.split(':').next().unwrap_or_default();
    let ca_certificates: Vec<_> = ["/etc/docker/certs.d", "/etc/containers/certs.d"]
        .into_iter()
        .flat_map(|folder| Vec::from_iter(folder_entries(&Path::new(folder).join(host))))
        .map(|entry| entry.path())
        .filter(|path| path.extension().is_some_and(|extension| extension == "crt"))
        .filter_map(|path| fs::read(path).ok_or_log("read a registry's certificate"))
        .collect();
    // Like Docker, use plain HTTP for a registry on this machine.
    let is_local = host_without_port == "localhost"
        || host_without_port
            .parse::<Ipv4Addr>()
            .is_ok_and(|address| address.is_loopback());
    let config = ClientConfig {
        protocol: if is_local && ca_certificates.is_empty() {
            ClientProtocol::Http
        } else {
            ClientProtocol::Https
        },
        extra_root_certificates: ca_certificates
            .into_iter()
            .map(|data| Certificate {
                encoding: CertificateEncoding::Pem,
                data,
            })
            .collect(),
        ..ClientConfig::default()
    };
    (
        config,
        login.map_or(RegistryAuth::Anonymous, |(user, password)| {
            RegistryAuth::Basic(user, password)
        }),
    )
}

//! As whom to talk to a registry, and how: what the `docker` client would decide.

use std::fs;
use std::net::Ipv4Addr;
use std::path::Path;

use bollard::auth::DockerCredentials;
use docker_credential::{CredentialRetrievalError as Lack, DockerCredential};
use oci_client::client::{Certificate, CertificateEncoding, ClientConfig, ClientProtocol};
use oci_client::secrets::RegistryAuth;

use crate::model::ImageRef;

/// The user under which Azure's registries take an identity token as a password.
const TOKEN_USER: &str = "00000000-0000-0000-0000-000000000000";

fn server(image: &ImageRef) -> &str {
    image.registry().unwrap_or("https://index.docker.io/v1/")
}

/// The user's login for an image's registry, from Docker's config or its helpers.
pub fn credentials(image: &ImageRef) -> Option<DockerCredentials> {
    let known = DockerCredentials { serveraddress: Some(server(image).into()), ..Default::default() };
    Some(match docker_credential::get_credential(server(image)).ok()? {
        DockerCredential::IdentityToken(token) => DockerCredentials { identitytoken: Some(token), ..known },
        DockerCredential::UsernamePassword(user, password) => {
            DockerCredentials { username: Some(user), password: Some(password), ..known }
        }
    })
}

/// Why there is no login, if there is none. What a helper printed is left out, as it may be a secret.
pub fn lack_of_login(image: &ImageRef) -> Option<String> {
    Some(match docker_credential::get_credential(server(image)).err()? {
        Lack::HelperCommunicationError => "the credential helper that Docker's config names cannot be run".into(),
        Lack::MalformedHelperResponse => "Docker's credential helper gave no valid answer".into(),
        Lack::HelperFailure { helper, .. } => format!("{helper} gave no login for it"),
        Lack::CredentialDecodingError | Lack::CredentialMismatchError => {
            "its login in Docker's config is damaged".into()
        }
        Lack::ConfigReadError => "Docker's config.json is missing, or is not plain JSON".into(),
        Lack::NoCredentialConfigured | Lack::ConfigNotFound => "Docker has no login for it".into(),
    })
}

/// For talking to an image's registry without an engine.
pub fn registry_access(image: &ImageRef) -> (ClientConfig, RegistryAuth) {
    let login = credentials(image).and_then(|login| {
        login.username.zip(login.password).or(login.identitytoken.map(|token| (TOKEN_USER.into(), token)))
    });
    let host = image.registry().unwrap_or("docker.io");
    let name = host.split(':').next().unwrap_or_default();
    let files = fs::read_dir(Path::new("/etc/docker/certs.d").join(host)).into_iter().flatten().flatten();
    let authorities = files.map(|file| file.path()).filter(|path| path.extension().is_some_and(|end| end == "crt"));
    let authorities: Vec<_> = authorities.filter_map(|path| fs::read(path).ok()).collect();
    // Docker too speaks plain HTTP to a registry on this machine.
    let is_local = name == "localhost" || name.parse::<Ipv4Addr>().is_ok_and(|address| address.is_loopback());
    let config = ClientConfig {
        protocol: if is_local && authorities.is_empty() { ClientProtocol::Http } else { ClientProtocol::Https },
        extra_root_certificates: authorities
            .into_iter()
            .map(|data| Certificate { encoding: CertificateEncoding::Pem, data })
            .collect(),
        ..ClientConfig::default()
    };
    (config, login.map_or(RegistryAuth::Anonymous, |(user, password)| RegistryAuth::Basic(user, password)))
}

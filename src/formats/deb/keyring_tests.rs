//! Tests which signatures a keyring accepts, with keys that gpg generates and with the real keys of
//! NVIDIA, Ubuntu and Debian.

use jiff::{Timestamp, ToSpan};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::TestRunner;

use super::keyring::is_certificate_valid;
use super::{Keyring, ReleaseFile, distro_fingerprints};
use crate::model::facts::{Distro, DistroFamily};
use crate::tests::deb_fixtures::{GpgSigner, read_third_party_file};
use crate::tests::{seeded, skip};

const TEXT: &str = "Origin: NVIDIA\n- a line that is escaped\nSHA256:";

/// Returns the reason why `signed` is rejected that many hours from now, or `None` if it is
/// accepted.
fn rejection(key: &[u8], signed: &[u8], hours_from_now: i32) -> Option<String> {
    Keyring::read(key)
        .verify(signed, Timestamp::now() + hours_from_now.hours())
        .err()
}

#[test]
fn only_text_signed_by_a_trusted_key_is_returned() {
    if skip::lacks_program("gpg") {
        return;
    }
    let signer = GpgSigner::new("sign", "never");
    let untrusted = GpgSigner::new("sign", "never");
    let keys = Keyring::read(&signer.key());
    let signed = String::from_utf8(signer.sign(TEXT)).unwrap();
    let verify = |signed: &str| keys.verify(signed.as_bytes(), Timestamp::now());
    assert_eq!(verify(&signed).unwrap(), TEXT);
    assert_eq!(verify(&signed.replace('\n', "\r\n")).unwrap(), TEXT);
    for padded in [
        format!("Origin: Other\n\n{signed}"),
        format!("{signed}Origin: Other\n"),
    ] {
        assert!(verify(&padded).ok().is_none_or(|text| text == TEXT));
    }
    assert_eq!(
        verify(&signed.replace("NVIDIA", "Other")).unwrap_err(),
        "no trusted key has signed it"
    );
    assert_eq!(verify(TEXT).unwrap_err(), "it is not a signed file");
    for key in [untrusted.key(), Vec::new()] {
        assert_eq!(
            rejection(&key, signed.as_bytes(), 0).unwrap(),
            "no trusted key has signed it"
        );
    }
    assert!(
        keys.clone()
            .retain_fingerprints(&[&untrusted.fingerprint()])
            .is_empty()
    );

    let armoured =
        |signer: &GpgSigner| String::from_utf8(signer.gpg(&["--armor", "--export"], b"")).unwrap();
    for file in [
        [untrusted.key(), signer.key()].concat(),
        // This export includes trust packets, as Ubuntu's keyring does.
        signer.gpg(&["--export-options", "backup", "--export"], b""),
        (armoured(&untrusted) + &armoured(&signer)).into(),
        format!("\u{feff}{}", armoured(&signer).replace('\n', "\r\n")).into(),
        format!("Our mirror's key:\n\n{}", armoured(&signer)).into(),
        keys.armoured().unwrap().into(),
    ] {
        assert_eq!(
            rejection(&file, signed.as_bytes(), 0),
            None,
            "{}",
            String::from_utf8_lossy(&file)
        );
    }

    let key = signer.key();
    let damage = |(in_key, at, byte): (bool, Index, u8)| {
        let mut key = key.clone();
        let mut signed = signed.clone().into_bytes();
        *at.get_mut(if in_key { &mut key } else { &mut signed }) = byte;
        prop_assert!(
            Keyring::read(&key)
                .verify(&signed, Timestamp::now())
                .ok()
                .is_none_or(|text| text == TEXT)
        );
        Ok(())
    };
    TestRunner::new(seeded(200))
        .run(&any::<(bool, Index, u8)>(), damage)
        .unwrap();
}

#[test]
fn weak_expired_and_revoked_signatures_are_rejected() {
    if skip::lacks_program("gpg") {
        return;
    }
    let signer = GpgSigner::new("sign", "10d");
    let key = signer.key();
    let signed = signer.sign(TEXT);
    let sign_with = |option, value| signer.gpg(&[option, value, "--clearsign"], TEXT.as_bytes());
    assert_eq!(
        rejection(&key, &sign_with("--digest-algo", "SHA1"), 0).unwrap(),
        "its signature uses a broken hash"
    );

    let short_lived = sign_with("--default-sig-expire", "1d");
    assert_eq!(rejection(&key, &short_lived, 1), None);
    assert_eq!(
        rejection(&key, &short_lived, 25).unwrap(),
        "its signature has expired"
    );

    let invalid_key_error = Some("the key that signed it has expired or been revoked".to_owned());
    assert_eq!(rejection(&key, &signed, 239), None);
    assert_eq!(rejection(&key, &signed, 241), invalid_key_error);
    // Damaging the self-signature, which holds the expiry, must not remove the expiry.
    let mut unbound = key.clone();
    *unbound.last_mut().unwrap() ^= 1;
    assert_eq!(rejection(&unbound, &signed, 0), invalid_key_error);

    signer.revoke();
    assert_eq!(rejection(&signer.key(), &signed, 0), invalid_key_error);
}

#[test]
fn a_subkey_is_accepted_until_it_expires() {
    if skip::lacks_program("gpg") {
        return;
    }
    let signer = GpgSigner::new("cert", "never");
    signer.gpg(
        &[
            "--quick-add-key",
            &signer.fingerprint(),
            "ed25519",
            "sign",
            "1d",
        ],
        b"",
    );
    assert_eq!(rejection(&signer.key(), &signer.sign(TEXT), 0), None);
    assert!(
        rejection(&signer.key(), &signer.sign(TEXT), 25)
            .unwrap()
            .contains("expired")
    );
}

/// NVIDIA's key 3bf863cc has a SHA-1 self-signature.
#[test]
fn a_key_bound_with_sha_1_is_accepted() {
    if skip::lacks_program("gpg") {
        return;
    }
    let signer = GpgSigner::with_options(&["--cert-digest-algo", "SHA1"], "sign", "never");
    assert_eq!(rejection(&signer.key(), &signer.sign(TEXT), 0), None);
}

#[test]
fn nvidias_real_keys_have_the_listed_fingerprints_and_are_valid() {
    for os in Distro::all() {
        let name = os.key_file.to_lowercase().replace(".pub", ".asc");
        let Some(bytes) = read_third_party_file(&format!("keys/nvidia-{name}")) else {
            return;
        };
        let armoured = Keyring::read(&bytes)
            .retain_fingerprints(&[&os.key_fingerprint])
            .armoured()
            .unwrap();
        let keys = Keyring::read(armoured.as_bytes());
        assert!(is_certificate_valid(&keys.0[0], Timestamp::now()), "{os}");
    }
    let Some(retired) = read_third_party_file("keys/nvidia-7fa2af80.asc") else {
        return;
    };
    let trusted: Vec<_> = Distro::all()
        .iter()
        .map(|os| os.key_fingerprint.as_str())
        .collect();
    assert!(
        !Keyring::read(&retired).is_empty()
            && Keyring::read(&retired)
                .retain_fingerprints(&trusted)
                .is_empty()
    );
}

#[test]
fn ubuntus_real_indexes_verify() {
    let Some(bytes) = read_third_party_file("keys/ubuntu-archive-keyring.gpg") else {
        return;
    };
    let keys = Keyring::read(&bytes).retain_fingerprints(distro_fingerprints(DistroFamily::Ubuntu));
    assert_eq!(
        keys.0
            .iter()
            .filter(|key| is_certificate_valid(key, Timestamp::now()))
            .count(),
        2
    );
    for (file, codename) in [("noble", "noble"), ("jammy-updates", "jammy")] {
        let Some(signed) = read_third_party_file(&format!("apt/ubuntu-{file}.InRelease")) else {
            return;
        };
        let release = ReleaseFile::parse(&keys.verify(&signed, Timestamp::now()).unwrap()).unwrap();
        assert_eq!(
            (release.codename.as_deref(), release.serves_by_hash),
            (Some(codename), true)
        );
        assert_eq!(
            release.packages("main/binary-amd64/").unwrap().0,
            "main/binary-amd64/Packages.xz"
        );
    }
}

#[test]
fn debians_real_keys_have_the_listed_fingerprints() {
    let bytes = std::fs::read("/usr/share/keyrings/debian-archive-trixie-stable.gpg")
        .and_then(|_| std::fs::read("/usr/share/keyrings/debian-archive-keyring.gpg"));
    let Ok(bytes) = bytes else {
        return skip::unavailable("no debian-archive-keyring with Debian 13's keys is installed");
    };
    let keys = Keyring::read(&bytes).retain_fingerprints(distro_fingerprints(DistroFamily::Debian));
    let then = "2026-01-01T00:00:00Z".parse().unwrap();
    // Later keyrings no longer have Debian 11's three keys.
    assert!(keys.0.len() >= 6 && keys.0.iter().all(|key| is_certificate_valid(key, then)));
}

use jiff::{Timestamp, ToSpan};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::TestRunner;

use super::keyring::is_sound;
use super::{Keyring, Release, distro_fingerprints};
use crate::model::facts::{Distro, Family};
use crate::tests::deb_fixtures::{Signer, installed, outside, skip};
use crate::tests::seeded;

const TEXT: &str = "Origin: NVIDIA\n- a line that is escaped\nSHA256:";

fn objection(key: &[u8], signed: &[u8], hours_on: i32) -> Option<String> {
    Keyring::read(key).verify(signed, Timestamp::now() + hours_on.hours()).err()
}

#[test]
fn only_text_that_a_trusted_key_signed_comes_back() {
    if !installed("gpg") {
        return;
    }
    let (signer, stranger) = (Signer::new("sign", "never"), Signer::new("sign", "never"));
    let (keys, signed) = (Keyring::read(&signer.key()), String::from_utf8(signer.sign(TEXT)).unwrap());
    let verify = |signed: &str| keys.verify(signed.as_bytes(), Timestamp::now());
    assert_eq!(verify(&signed).unwrap(), TEXT);
    assert_eq!(verify(&signed.replace('\n', "\r\n")).unwrap(), TEXT);
    for padded in [format!("Origin: Other\n\n{signed}"), format!("{signed}Origin: Other\n")] {
        assert!(verify(&padded).ok().is_none_or(|text| text == TEXT));
    }
    assert_eq!(verify(&signed.replace("NVIDIA", "Other")).unwrap_err(), "no trusted key has signed it");
    assert_eq!(verify(TEXT).unwrap_err(), "it is not a signed file");
    for key in [stranger.key(), Vec::new()] {
        assert_eq!(objection(&key, signed.as_bytes(), 0).unwrap(), "no trusted key has signed it");
    }
    assert!(keys.clone().only(&[&stranger.fingerprint()]).is_empty());

    let armoured = |signer: &Signer| String::from_utf8(signer.gpg(&["--armor", "--export"], b"")).unwrap();
    for file in [
        [stranger.key(), signer.key()].concat(),
        // With trust packets, as Ubuntu's keyring has.
        signer.gpg(&["--export-options", "backup", "--export"], b""),
        (armoured(&stranger) + &armoured(&signer)).into(),
        format!("\u{feff}{}", armoured(&signer).replace('\n', "\r\n")).into(),
        format!("Our mirror's key:\n\n{}", armoured(&signer)).into(),
        keys.armoured().unwrap().into(),
    ] {
        assert_eq!(objection(&file, signed.as_bytes(), 0), None, "{}", String::from_utf8_lossy(&file));
    }

    let key = signer.key();
    let damage = |(in_key, at, byte): (bool, Index, u8)| {
        let (mut key, mut signed) = (key.clone(), signed.clone().into_bytes());
        *at.get_mut(if in_key { &mut key } else { &mut signed }) = byte;
        prop_assert!(Keyring::read(&key).verify(&signed, Timestamp::now()).ok().is_none_or(|text| text == TEXT));
        Ok(())
    };
    TestRunner::new(seeded(200)).run(&any::<(bool, Index, u8)>(), damage).unwrap();
}

#[test]
fn weak_expired_and_revoked_signatures_do_not_count() {
    if !installed("gpg") {
        return;
    }
    let signer = Signer::new("sign", "10d");
    let (key, signed) = (signer.key(), signer.sign(TEXT));
    let sign_with = |option, value| signer.gpg(&[option, value, "--clearsign"], TEXT.as_bytes());
    assert_eq!(objection(&key, &sign_with("--digest-algo", "SHA1"), 0).unwrap(), "its signature uses a broken hash");

    let brief = sign_with("--default-sig-expire", "1d");
    assert_eq!(objection(&key, &brief, 1), None);
    assert_eq!(objection(&key, &brief, 25).unwrap(), "its signature has expired");

    let dead = Some("the key that signed it has expired or been revoked".to_owned());
    assert_eq!(objection(&key, &signed, 239), None);
    assert_eq!(objection(&key, &signed, 241), dead);
    // Damaging the self-signature, which holds the expiry, must not make the key eternal.
    let mut unbound = key.clone();
    *unbound.last_mut().unwrap() ^= 1;
    assert_eq!(objection(&unbound, &signed, 0), dead);

    signer.revoke();
    assert_eq!(objection(&signer.key(), &signed, 0), dead);
}

#[test]
fn a_subkey_signs_for_its_key_while_it_lasts() {
    if !installed("gpg") {
        return;
    }
    let signer = Signer::new("cert", "never");
    signer.gpg(&["--quick-add-key", &signer.fingerprint(), "ed25519", "sign", "1d"], b"");
    assert_eq!(objection(&signer.key(), &signer.sign(TEXT), 0), None);
    assert!(objection(&signer.key(), &signer.sign(TEXT), 25).unwrap().contains("expired"));
}

/// As NVIDIA's key 3bf863cc is.
#[test]
fn a_key_bound_with_sha_1_is_accepted() {
    if !installed("gpg") {
        return;
    }
    let signer = Signer::with_options(&["--cert-digest-algo", "SHA1"], "sign", "never");
    assert_eq!(objection(&signer.key(), &signer.sign(TEXT), 0), None);
}

#[test]
fn nvidias_real_keys_have_the_fingerprints_in_the_table_and_are_live() {
    for os in Distro::all() {
        let name = os.key_file.to_lowercase().replace(".pub", ".asc");
        let Some(bytes) = outside(&format!("keys/nvidia-{name}")) else { return };
        let armoured = Keyring::read(&bytes).only(&[&os.key_fingerprint]).armoured().unwrap();
        let keys = Keyring::read(armoured.as_bytes());
        assert!(is_sound(&keys.0[0], Timestamp::now()), "{os}");
    }
    let Some(retired) = outside("keys/nvidia-7fa2af80.asc") else { return };
    let trusted: Vec<_> = Distro::all().iter().map(|os| os.key_fingerprint.as_str()).collect();
    assert!(!Keyring::read(&retired).is_empty() && Keyring::read(&retired).only(&trusted).is_empty());
}

#[test]
fn ubuntus_real_indexes_verify() {
    let Some(bytes) = outside("keys/ubuntu-archive-keyring.gpg") else { return };
    let keys = Keyring::read(&bytes).only(distro_fingerprints(Family::Ubuntu));
    assert_eq!(keys.0.iter().filter(|key| is_sound(key, Timestamp::now())).count(), 2);
    for (file, codename) in [("noble", "noble"), ("jammy-updates", "jammy")] {
        let Some(signed) = outside(&format!("apt/ubuntu-{file}.InRelease")) else { return };
        let release = Release::parse(&keys.verify(&signed, Timestamp::now()).unwrap()).unwrap();
        assert_eq!((release.codename.as_deref(), release.by_hash), (Some(codename), true));
        assert_eq!(release.packages("main/binary-amd64/").unwrap().0, "main/binary-amd64/Packages.xz");
    }
}

#[test]
fn debians_real_keys_have_the_listed_fingerprints() {
    let bytes = std::fs::read("/usr/share/keyrings/debian-archive-trixie-stable.gpg")
        .and_then(|_| std::fs::read("/usr/share/keyrings/debian-archive-keyring.gpg"));
    let Ok(bytes) = bytes else { return skip("no debian-archive-keyring with Debian 13's keys is installed") };
    let keys = Keyring::read(&bytes).only(distro_fingerprints(Family::Debian));
    let then = "2026-01-01T00:00:00Z".parse().unwrap();
    // Later keyrings drop Debian 11's three.
    assert!(keys.0.len() >= 6 && keys.0.iter().all(|key| is_sound(key, then)));
}

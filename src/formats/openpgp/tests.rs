//! Tests OpenPGP parsing and verification against gpg, the RFC's samples and damaged input.

use std::fs;
use std::process::Command;

use aws_lc_rs::digest::{SHA256, digest};
use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use jiff::Timestamp;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::TestRunner;

use super::packet::{Packet, PacketReader};
use super::signature::{BINARY, DIRECT_KEY, TEXT};
use super::{Certificate, Cleartext, PgpPublicKey, SignatureFailure, algorithm, armour};
use crate::formats::deb::Keyring;
use crate::tests::deb_fixtures::GpgSigner;
use crate::tests::{seeded, skip};

/// This key and the message below are the samples in RFC 9580, appendices A.3 and A.6.
const V6_KEY: &str = include_str!("rfc9580-key.asc");
const V6_MESSAGE: &str = include_str!("rfc9580-message.asc");

const RELEASE: &str = "Origin: NVIDIA\n- a line that is escaped\n\nSHA256:";

fn verify(key: &[u8], signed: &[u8]) -> Result<String, String> {
    Keyring::read(key).verify(signed, Timestamp::now())
}

fn clear_signed(text: &str, packets: &[u8]) -> String {
    format!(
        "{}\nHash: SHA256\n\n{text}\n{}",
        armour::begin_line("SIGNED MESSAGE"),
        armour::encode(packets, "SIGNATURE")
    )
}

/// Generates a key in gpg's keyring. Returns the exported key, and `RELEASE` signed with it and
/// `hash`.
fn signed_by_new_key(gpg: &GpgSigner, algorithm: &str, hash: &str) -> (Vec<u8>, Vec<u8>) {
    let name = format!("={algorithm} {hash}");
    gpg.gpg(
        &[
            "--quick-generate-key",
            &name[1..],
            algorithm,
            "sign",
            "never",
        ],
        b"",
    );
    let signed = gpg.gpg(
        &["--local-user", &name, "--digest-algo", hash, "--clearsign"],
        RELEASE.as_bytes(),
    );
    (gpg.gpg(&["--export", &name], b""), signed)
}

fn gpgv_accepts(key: &[u8], signed: &[u8]) -> bool {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("key.gpg"), key).unwrap();
    fs::write(folder.path().join("signed"), signed).unwrap();
    let arguments = ["--homedir", ".", "--keyring", "./key.gpg", "signed"];
    Command::new("gpgv")
        .current_dir(&folder)
        .args(arguments)
        .output()
        .unwrap()
        .status
        .success()
}

#[test]
fn each_supported_algorithm_agrees_with_gpg() {
    if skip::lacks_program("gpg") || skip::lacks_program("gpgv") {
        return;
    }
    let gpg = GpgSigner::new("sign", "never");
    for (algorithm, hash) in [
        ("rsa1024", "SHA256"),
        ("rsa2048", "SHA384"),
        ("rsa2048", "SHA512"),
        ("ed25519", "SHA256"),
        ("ed25519", "SHA384"),
        ("ed25519", "SHA512"),
        ("nistp256", "SHA256"),
        ("nistp256", "SHA384"),
        ("nistp256", "SHA512"),
        ("nistp384", "SHA384"),
        ("nistp384", "SHA512"),
        ("nistp521", "SHA512"),
    ] {
        let (key, signed) = signed_by_new_key(&gpg, algorithm, hash);
        assert!(gpgv_accepts(&key, &signed));
        assert_eq!(
            verify(&key, &signed).as_deref(),
            Ok(RELEASE),
            "{algorithm} {hash}"
        );
        let forged = String::from_utf8(signed)
            .unwrap()
            .replace("NVIDIA", "Other");
        assert!(!gpgv_accepts(&key, forged.as_bytes()));
        assert_eq!(
            verify(&key, forged.as_bytes()).unwrap_err(),
            "no trusted key has signed it"
        );
        let exported = gpg.gpg(
            &["--armor", "--export", &format!("={algorithm} {hash}")],
            b"",
        );
        assert_eq!(Keyring::read(&key).armoured().unwrap().as_bytes(), exported);
    }
}

#[test]
fn the_error_identifies_an_unsupported_algorithm() {
    if skip::lacks_program("gpg") {
        return;
    }
    let gpg = GpgSigner::new("sign", "never");
    for (algorithm, hash, name) in [
        ("dsa1024", "SHA256", "DSA with SHA256"),
        ("rsa1024", "SHA224", "RSA-1024 with SHA224"),
    ] {
        let (key, signed) = signed_by_new_key(&gpg, algorithm, hash);
        let error = verify(&key, &signed).unwrap_err();
        assert!(error.contains(name), "{error}");
    }
    let gpg = GpgSigner::with_options(&["--cert-digest-algo", "SHA224"], "sign", "never");
    assert!(
        verify(&gpg.key(), &gpg.sign(RELEASE))
            .unwrap_err()
            .contains("RSA-2048 with SHA224")
    );
}

#[test]
fn a_signing_subkey_needs_its_binding_and_its_back_signature() {
    if skip::lacks_program("gpg") {
        return;
    }
    let gpg = GpgSigner::new("cert", "never");
    gpg.gpg(
        &[
            "--quick-add-key",
            &gpg.fingerprint(),
            "ed25519",
            "sign",
            "never",
        ],
        b"",
    );
    let key = gpg.key();
    let signed = gpg.sign(RELEASE);
    assert_eq!(verify(&key, &signed).as_deref(), Ok(RELEASE));

    let certificate = Certificate::read_all(&key).remove(0);
    let back_signature = certificate.subkeys[0]
        .bindings(&certificate.primary)
        .unwrap()[0]
        .embedded
        .clone()
        .unwrap();
    let start = key
        .windows(back_signature.len())
        .position(|window| window == back_signature)
        .unwrap();
    // Damage the back signature's subpacket type, its last byte, and the binding's last byte.
    for at in [start - 1, start + back_signature.len() - 1, key.len() - 1] {
        let mut damaged = key.clone();
        damaged[at] ^= 0x44;
        assert_eq!(
            verify(&damaged, &signed).unwrap_err(),
            "no trusted key has signed it"
        );
    }

    gpg.gpg(
        &["--command-fd", "0", "--edit-key", &gpg.fingerprint()],
        b"key 1\nrevkey\ny\n0\n\ny\nsave\n",
    );
    assert!(verify(&gpg.key(), &signed).unwrap_err().contains("revoked"));
}

#[test]
fn the_rfcs_version_6_sample_verifies() {
    let text = verify(V6_KEY.as_bytes(), V6_MESSAGE.as_bytes()).unwrap();
    assert_eq!(
        text,
        "What we need from the grocery store:\n\n- tofu\n- vegetables\n- noodles\n"
    );
    let fingerprint = "CB186C4F0609A697E4D52DFA6C722B0C1F1E27C18A56708F6525EC27BAD9ACC9";
    assert!(
        !Keyring::read(V6_KEY.as_bytes())
            .retain_fingerprints(&[fingerprint])
            .is_empty()
    );
}

#[test]
fn only_the_signed_text_is_returned() {
    let verify = |signed: String| verify(V6_KEY.as_bytes(), signed.as_bytes());
    let text = verify(V6_MESSAGE.into()).unwrap();
    assert_eq!(verify(V6_MESSAGE.replace("tofu", "tofu \t")).unwrap(), text);
    assert_eq!(verify(V6_MESSAGE.replace("What", "- What")).unwrap(), text);
    for forged in [
        format!("Origin: Other\n{V6_MESSAGE}"),
        format!("{V6_MESSAGE}\nOrigin: Other\n"),
        V6_MESSAGE.repeat(2),
        V6_MESSAGE.replacen('\n', "\nOrigin: Other\n", 1),
        V6_MESSAGE.replacen('\n', "\nHash: Other\n", 1),
    ] {
        assert_eq!(verify(forged).unwrap_err(), "it is not a signed file");
    }
}

/// Builds and verifies a signature of any type and with any hashed subpackets, which gpg would
/// refuse to create.
fn verify_crafted_signature(kind: u8, subpackets: &[u8]) -> Result<(), SignatureFailure> {
    let pair = Ed25519KeyPair::from_seed_unchecked(&[7; 32]).unwrap();
    let key =
        PgpPublicKey::parse(&[&[4, 0, 0, 0, 1, 27], pair.public_key().as_ref()].concat()).unwrap();
    let hashed = [&[4, kind, 27, 8, 0, subpackets.len() as u8], subpackets].concat();
    let digest = digest(
        &SHA256,
        &[
            b"text",
            &hashed[..],
            &[4, 0xff, 0, 0, 0, hashed.len() as u8],
        ]
        .concat(),
    );
    let body = [
        &hashed[..],
        &[0, 0],
        &digest.as_ref()[..2],
        pair.sign(digest.as_ref()).as_ref(),
    ]
    .concat();
    let file = clear_signed("text", &[&[0xc2, body.len() as u8], &body[..]].concat());
    let message = Cleartext::parse(file.as_bytes()).unwrap();
    message.verify(&message.signatures()[0], &key)
}

#[test]
fn other_types_of_signature_and_unknown_critical_subpackets_are_refused() {
    assert_eq!(
        (
            verify_crafted_signature(TEXT, &[]),
            verify_crafted_signature(BINARY, &[])
        ),
        (Ok(()), Ok(()))
    );
    for kind in [0x02, 0x13, DIRECT_KEY, 0x40] {
        assert_eq!(
            verify_crafted_signature(kind, &[]),
            Err(SignatureFailure::Invalid)
        );
    }
    assert_eq!(verify_crafted_signature(TEXT, &[2, 90, 0]), Ok(()));
    assert_eq!(
        verify_crafted_signature(TEXT, &[2, 0x80 | 90, 0]),
        Err(SignatureFailure::Invalid)
    );
    assert_eq!(
        verify_crafted_signature(TEXT, &[5, 0x80 | 2, 0, 0, 0, 1]),
        Ok(())
    );
}

#[test]
fn a_packet_is_written_as_it_was_read() {
    for (header, length) in [
        (&[0xb4, 255][..], 255),
        (&[0xb5, 1, 0], 256),
        (&[0xb6, 0, 1, 0, 0], 65_536),
        (&[0xcd, 191], 191),
        (&[0xcd, 192, 0], 192),
        (&[0xcd, 223, 255], 8383),
        (&[0xcd, 255, 0, 0, 0x20, 0xc0], 8384),
    ] {
        let bytes = [header, &vec![1; length]].concat();
        let mut written = Vec::new();
        Packet::read(&mut PacketReader(&bytes))
            .unwrap()
            .write(&mut written);
        assert_eq!(written, bytes);
    }
}

#[test]
fn an_overstated_integer_is_written_with_its_exact_length() {
    assert_eq!(
        algorithm::normalise_signature_value(1, &[0, 24, 0, 0x01, 0xff]).unwrap(),
        [0, 9, 0x01, 0xff]
    );
}

#[test]
fn damaged_input_never_panics_or_verifies_altered_text() {
    let mut samples = vec![(
        armour::decode(V6_KEY, armour::PUBLIC_KEY).unwrap(),
        V6_MESSAGE.as_bytes().to_vec(),
    )];
    if !skip::lacks_program("gpg") {
        let gpg = GpgSigner::new("sign", "never");
        samples.extend(
            ["rsa2048", "ed25519", "nistp256"].map(|name| signed_by_new_key(&gpg, name, "SHA256")),
        );
    }
    for (key, signed) in samples {
        let text = verify(&key, &signed).unwrap();
        let (message, block) = str::from_utf8(&signed)
            .unwrap()
            .split_once("\n-----")
            .unwrap();
        let packets = armour::decode(&format!("-----{block}"), armour::SIGNATURE).unwrap();
        // Replaces a few bytes of the key, of the whole file, or of the packets under its armour.
        let damage = |(target, at, removed, inserted): (usize, Index, usize, Vec<u8>)| {
            let mut inputs = [key.clone(), signed.clone(), packets.clone()];
            let bytes = &mut inputs[target];
            let start = at.index(bytes.len());
            bytes.splice(start..bytes.len().min(start + removed), inserted);
            let [key, file, packets] = inputs;
            let rearmoured = format!("{message}\n{}", armour::encode(&packets, armour::SIGNATURE));
            let file = if target == 2 {
                rearmoured.as_bytes()
            } else {
                &file
            };
            prop_assert!(
                verify(&key, file)
                    .ok()
                    .is_none_or(|verified| verified == text)
            );
            if let Some(armoured) = Keyring::read(&key).armoured() {
                prop_assert_eq!(
                    Keyring::read(armoured.as_bytes()).armoured(),
                    Some(armoured)
                );
            }
            Ok(())
        };
        let edits = (0..3usize, any::<Index>(), 0..3usize, vec(any::<u8>(), 0..3));
        TestRunner::new(seeded(500)).run(&edits, damage).unwrap();
    }
}

#[test]
fn a_subkey_that_may_only_authenticate_cannot_sign() {
    if skip::lacks_program("gpg") {
        return;
    }
    let gpg = GpgSigner::new("cert", "never");
    let fingerprint = gpg.fingerprint();
    gpg.gpg(
        &["--quick-add-key", &fingerprint, "ed25519", "sign", "never"],
        b"",
    );
    let signed = gpg.sign(RELEASE);
    assert_eq!(verify(&gpg.key(), &signed).as_deref(), Ok(RELEASE));

    let edit = ["--command-fd", "0", "--edit-key", &fingerprint];
    gpg.gpg(&edit, b"key 1\nchange-usage\n=a\nsave\n");
    assert_eq!(
        verify(&gpg.key(), &signed).unwrap_err(),
        "no trusted key has signed it"
    );
}

//! Parses OpenPGP certificates. A certificate is a primary key with its user IDs, its subkeys and
//! their signatures (RFC 9580, section 10.1).
//!
//! Armour is OpenPGP's Base64 text form. A back signature is one that a subkey makes over its
//! primary key.

use std::iter::{self, Peekable};

use super::packet::{self, Packet, PacketReader};
use super::signature::{
    CERTIFICATIONS, DIRECT_KEY, KEY_REVOCATION, PRIMARY_KEY_BINDING, SUBKEY_BINDING,
    SUBKEY_REVOCATION,
};
use super::{PgpPublicKey, Signature, SignatureFailure, armour};

/// A parsed certificate. Parsing does not verify any of its signatures.
#[derive(Clone)]
pub struct Certificate {
    pub primary: PgpPublicKey,
    pub subkeys: Vec<Subkey>,
    /// The primary key's packet and the signatures that apply directly to it.
    primary_packet: SignedPacket,
    /// The user IDs, followed by the user attributes.
    users: Vec<SignedPacket>,
}

/// A subkey, with the signatures that bind it to its primary key or revoke it.
#[derive(Clone)]
pub struct Subkey {
    pub key: PgpPublicKey,
    signed_packet: SignedPacket,
}

/// A packet and the signatures that follow it.
#[derive(Clone)]
struct SignedPacket {
    packet: Packet,
    signatures: Vec<(Packet, Signature)>,
}

impl Certificate {
    /// Returns every certificate that can be parsed from a binary or armoured file. An armoured
    /// file may have several blocks.
    pub fn read_all(file: &[u8]) -> Vec<Self> {
        let Ok(text) = str::from_utf8(file) else {
            return Self::read_packets(file);
        };
        let begin = armour::begin_line(armour::PUBLIC_KEY);
        let end = armour::end_line(armour::PUBLIC_KEY);
        let blocks = text
            .split_inclusive(&end)
            .filter_map(|block| block.get(block.rfind(&begin)?..));
        let decoded = blocks.filter_map(|block| armour::decode(block, armour::PUBLIC_KEY));
        decoded
            .flat_map(|bytes| Self::read_packets(&bytes))
            .collect()
    }

    fn read_packets(bytes: &[u8]) -> Vec<Self> {
        let mut reader = PacketReader(bytes);
        // Ubuntu's keyring has gpg's own trust packets between each key and its self-signature.
        let mut packets = iter::from_fn(|| Packet::read(&mut reader))
            .filter(|packet| {
                !matches!(
                    packet.tag,
                    packet::TRUST | packet::MARKER | packet::PADDING | packet::FIRST_OPTIONAL..
                )
            })
            .peekable();
        let mut certificates = Vec::new();
        while packets.peek().is_some() {
            match SignedPacket::read(&mut packets, &[packet::PUBLIC_KEY]) {
                Some(primary_packet) => {
                    certificates.extend(Self::read(primary_packet, &mut packets))
                }
                None => _ = packets.next(),
            }
        }
        certificates
    }

    /// Reads the user IDs and subkeys that follow the primary key in `primary_packet`.
    ///
    /// The filtering and ordering here determine the text of [`Self::armoured`], which is stored in
    /// lock files and so must not change.
    fn read(
        mut primary_packet: SignedPacket,
        packets: &mut Peekable<impl Iterator<Item = Packet>>,
    ) -> Option<Self> {
        let primary = PgpPublicKey::parse(&primary_packet.packet.body)?;
        primary_packet
            .signatures
            .sort_by_key(|(_, signature)| signature.kind != KEY_REVOCATION);
        let mut users = Vec::new();
        while let Some(mut user) =
            SignedPacket::read(packets, &[packet::USER_ID, packet::USER_ATTRIBUTE])
        {
            user.signatures
                .retain(|(_, signature)| CERTIFICATIONS.contains(&signature.kind));
            if !user.signatures.is_empty() {
                users.push(user);
            }
        }
        users.sort_by_key(|user| user.packet.tag);
        let mut subkeys = Vec::new();
        while let Some(mut signed_packet) = SignedPacket::read(packets, &[packet::PUBLIC_SUBKEY]) {
            signed_packet.signatures.retain(|(_, signature)| {
                matches!(signature.kind, SUBKEY_BINDING | SUBKEY_REVOCATION)
            });
            let key = PgpPublicKey::parse(&signed_packet.packet.body)
                .filter(|key| key.version >= primary.version);
            subkeys.extend(key.map(|key| Subkey { key, signed_packet }));
        }
        Some(Self {
            primary,
            subkeys,
            primary_packet,
            users,
        })
    }

    /// Returns the certificate as an armoured public key block.
    pub fn armoured(&self) -> String {
        let mut bytes = Vec::new();
        let subkeys = self.subkeys.iter().map(|subkey| &subkey.signed_packet);
        for signed_packet in iter::once(&self.primary_packet)
            .chain(&self.users)
            .chain(subkeys)
        {
            signed_packet.packet.write(&mut bytes);
            for (packet, signature) in &signed_packet.signatures {
                Packet {
                    body: signature.normalise_body(&packet.body),
                    ..*packet
                }
                .write(&mut bytes);
            }
        }
        armour::encode(&bytes, armour::PUBLIC_KEY)
    }

    /// Returns whether the certificate has a key revocation. The revocation is not verified,
    /// because the owner may have authorised another key to make it.
    pub fn is_revoked(&self) -> bool {
        self.primary_packet
            .signatures()
            .any(|signature| signature.kind == KEY_REVOCATION)
    }

    /// Verifies each signature on a user ID or on the primary key against the primary key, and
    /// returns the results.
    pub fn self_signatures(&self) -> impl Iterator<Item = Result<&Signature, SignatureFailure>> {
        let key = &self.primary;
        let user_id_signatures = self
            .users
            .iter()
            .filter(|user| user.packet.tag == packet::USER_ID)
            .flat_map(move |user| {
                let name = &user.packet.body;
                // The RFC prescribes the byte 0xb4 before a user ID (section 5.2.4).
                let data = [
                    &key.hashed_form[..],
                    &[0xb4],
                    &(name.len() as u32).to_be_bytes(),
                    name,
                ]
                .concat();
                user.signatures().map(move |signature| {
                    signature
                        .verify(&CERTIFICATIONS, key, &data)
                        .map(|()| signature)
                })
            });
        user_id_signatures.chain(self.primary_packet.signatures().map(|signature| {
            signature
                .verify(&[DIRECT_KEY], key, &key.hashed_form)
                .map(|()| signature)
        }))
    }
}

impl Subkey {
    /// Returns the subkey's binding and revocation signatures. Fails unless `primary` made them
    /// all and one of them allows the subkey to sign.
    ///
    /// A binding that allows signing must also embed the subkey's back signature. Otherwise anyone
    /// could claim the subkey as their own.
    pub fn bindings(&self, primary: &PgpPublicKey) -> Result<Vec<&Signature>, SignatureFailure> {
        let data = [&primary.hashed_form[..], &self.key.hashed_form].concat();
        let signatures: Vec<_> = self.signed_packet.signatures().collect();
        for signature in &signatures {
            signature.verify(&[SUBKEY_BINDING, SUBKEY_REVOCATION], primary, &data)?;
            if signature.kind == SUBKEY_BINDING && signature.allows_signing {
                let back_signature = signature
                    .embedded
                    .as_deref()
                    .and_then(Signature::parse)
                    .ok_or(SignatureFailure::Invalid)?;
                back_signature.verify(&[PRIMARY_KEY_BINDING], &self.key, &data)?;
            }
        }
        let may_sign = signatures
            .iter()
            .any(|signature| signature.kind == SUBKEY_BINDING && signature.allows_signing);
        if may_sign {
            Ok(signatures)
        } else {
            Err(SignatureFailure::Invalid)
        }
    }
}

impl SignedPacket {
    /// Reads the next packet and its signatures. Consumes nothing unless that packet has one of
    /// `tags`.
    fn read(packets: &mut Peekable<impl Iterator<Item = Packet>>, tags: &[u8]) -> Option<Self> {
        let packet = packets.next_if(|packet| tags.contains(&packet.tag))?;
        let signatures =
            iter::from_fn(|| packets.next_if(|packet| packet.tag == packet::SIGNATURE))
                .filter_map(|packet| {
                    Signature::parse(&packet.body).map(|signature| (packet, signature))
                })
                .collect();
        Some(Self { packet, signatures })
    }

    fn signatures(&self) -> impl Iterator<Item = &Signature> {
        self.signatures.iter().map(|(_, signature)| signature)
    }
}

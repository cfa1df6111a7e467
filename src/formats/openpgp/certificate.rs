//! A primary key with its user IDs, its subkeys and their signatures (RFC 9580, section 10.1).

use std::iter::{self, Peekable};

use super::packet::{self, Packet, Reader};
use super::signature::{
    CERTIFICATIONS, DIRECT_KEY, KEY_REVOCATION, PRIMARY_KEY_BINDING, SUBKEY_BINDING, SUBKEY_REVOCATION,
};
use super::{Failure, Key, Signature, armour};

/// Reading one checks no signature.
#[derive(Clone)]
pub struct Certificate {
    pub primary: Key,
    pub subkeys: Vec<Subkey>,
    /// The primary key's own packet and the signatures directly on it.
    head: Component,
    /// User IDs, then user attributes.
    users: Vec<Component>,
}

#[derive(Clone)]
pub struct Subkey {
    pub key: Key,
    component: Component,
}

/// A packet and the signatures that follow it.
#[derive(Clone)]
struct Component {
    packet: Packet,
    signatures: Vec<(Packet, Signature)>,
}

impl Certificate {
    /// Every readable key in a binary or armoured file, which may have several armoured blocks.
    pub fn read_all(file: &[u8]) -> Vec<Self> {
        let Ok(text) = str::from_utf8(file) else { return Self::read_packets(file) };
        let (begin, end) = (armour::begin(armour::PUBLIC_KEY), armour::end(armour::PUBLIC_KEY));
        let blocks = text.split_inclusive(&end).filter_map(|block| block.get(block.rfind(&begin)?..));
        let decoded = blocks.filter_map(|block| armour::decode(block, armour::PUBLIC_KEY));
        decoded.flat_map(|bytes| Self::read_packets(&bytes)).collect()
    }

    fn read_packets(bytes: &[u8]) -> Vec<Self> {
        let mut reader = Reader(bytes);
        // Ubuntu's keyring has gpg's own trust packets between each key and its self-signature.
        let mut packets = iter::from_fn(|| Packet::read(&mut reader))
            .filter(|packet| {
                !matches!(packet.tag, packet::TRUST | packet::MARKER | packet::PADDING | packet::FIRST_OPTIONAL..)
            })
            .peekable();
        let mut certificates = Vec::new();
        while packets.peek().is_some() {
            match Component::read(&mut packets, &[packet::PUBLIC_KEY]) {
                Some(head) => certificates.extend(Self::read(head, &mut packets)),
                None => _ = packets.next(),
            }
        }
        certificates
    }

    /// What is dropped and how the rest is ordered decide the text of [`Self::armoured`].
    fn read(mut head: Component, packets: &mut Peekable<impl Iterator<Item = Packet>>) -> Option<Self> {
        let primary = Key::parse(&head.packet.body)?;
        head.signatures.sort_by_key(|(_, signature)| signature.kind != KEY_REVOCATION);
        let mut users = Vec::new();
        while let Some(mut user) = Component::read(packets, &[packet::USER_ID, packet::USER_ATTRIBUTE]) {
            user.signatures.retain(|(_, signature)| CERTIFICATIONS.contains(&signature.kind));
            if !user.signatures.is_empty() {
                users.push(user);
            }
        }
        users.sort_by_key(|user| user.packet.tag);
        let mut subkeys = Vec::new();
        while let Some(mut component) = Component::read(packets, &[packet::PUBLIC_SUBKEY]) {
            component.signatures.retain(|(_, signature)| matches!(signature.kind, SUBKEY_BINDING | SUBKEY_REVOCATION));
            let key = Key::parse(&component.packet.body).filter(|key| key.version >= primary.version);
            subkeys.extend(key.map(|key| Subkey { key, component }));
        }
        Some(Self { primary, subkeys, head, users })
    }

    pub fn armoured(&self) -> String {
        let mut bytes = Vec::new();
        let subkeys = self.subkeys.iter().map(|subkey| &subkey.component);
        for component in iter::once(&self.head).chain(&self.users).chain(subkeys) {
            component.packet.write(&mut bytes);
            for (packet, signature) in &component.signatures {
                Packet { body: signature.normalised(&packet.body), ..*packet }.write(&mut bytes);
            }
        }
        armour::encode(&bytes, armour::PUBLIC_KEY)
    }

    /// Any revocation counts unchecked, since another key may have been appointed to make it.
    pub fn is_revoked(&self) -> bool {
        self.head.signatures().any(|signature| signature.kind == KEY_REVOCATION)
    }

    /// Each signature on a user ID or on the key itself, if the primary key made it.
    pub fn self_signatures(&self) -> impl Iterator<Item = Result<&Signature, Failure>> {
        let key = &self.primary;
        let on_users = self.users.iter().filter(|user| user.packet.tag == packet::USER_ID).flat_map(move |user| {
            let name = &user.packet.body;
            let data = [&key.hashed_form[..], &[0xb4], &(name.len() as u32).to_be_bytes(), name].concat();
            user.signatures().map(move |it| it.verify(&CERTIFICATIONS, key, &data).map(|()| it))
        });
        on_users.chain(self.head.signatures().map(|it| it.verify(&[DIRECT_KEY], key, &key.hashed_form).map(|()| it)))
    }
}

impl Subkey {
    /// Its bindings and revocations, if it has some and `primary` made them all.
    ///
    /// A binding that lets it sign must hold the subkey's own signature, or anyone could adopt it.
    pub fn bindings(&self, primary: &Key) -> Result<Vec<&Signature>, Failure> {
        let data = [&primary.hashed_form[..], &self.key.hashed_form].concat();
        let signatures: Vec<_> = self.component.signatures().collect();
        for signature in &signatures {
            signature.verify(&[SUBKEY_BINDING, SUBKEY_REVOCATION], primary, &data)?;
            if signature.kind == SUBKEY_BINDING && signature.lets_key_sign {
                let back = signature.embedded.as_deref().and_then(Signature::parse).ok_or(Failure::Invalid)?;
                back.verify(&[PRIMARY_KEY_BINDING], &self.key, &data)?;
            }
        }
        if signatures.is_empty() { Err(Failure::Invalid) } else { Ok(signatures) }
    }
}

impl Component {
    /// Reads nothing unless the next packet has one of these tags.
    fn read(packets: &mut Peekable<impl Iterator<Item = Packet>>, tags: &[u8]) -> Option<Self> {
        let packet = packets.next_if(|packet| tags.contains(&packet.tag))?;
        let signatures = iter::from_fn(|| packets.next_if(|packet| packet.tag == packet::SIGNATURE))
            .filter_map(|packet| Signature::parse(&packet.body).map(|signature| (packet, signature)))
            .collect();
        Some(Self { packet, signatures })
    }

    fn signatures(&self) -> impl Iterator<Item = &Signature> {
        self.signatures.iter().map(|(_, signature)| signature)
    }
}

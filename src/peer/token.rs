//! A shared secret that both sides prove and neither sends.

use std::{fs::File, io::Read, path::Path, sync::Arc};

use hmac::{Hmac, Mac};
use sha2::Sha256;

use super::{
    control::Control,
    wire::{Message, Nonce, VERSION},
};
use crate::{
    engine::{keys::random_bytes, plan::Side},
    failure::{Failure, Result},
};

const LENGTHS: std::ops::RangeInclusive<usize> = 8..=4096;

#[derive(Clone, PartialEq)]
pub struct Token(Arc<str>);

impl std::fmt::Debug for Token {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Token(hidden)")
    }
}

impl Token {
    pub fn fresh() -> Self {
        Self(format!("{:032x}", u128::from_ne_bytes(random_bytes())).into())
    }

    pub fn read(path: &Path) -> Result<Self> {
        let unusable = |why: String| {
            Failure::usage(
                format!("cannot use the token in {}: {why}", path.display()),
                "Make one with `openssl rand -hex 32 > FILE`.",
            )
        };
        let mut text = String::new();
        let read = File::open(path).and_then(|file| file.take(2 * *LENGTHS.end() as u64).read_to_string(&mut text));
        read.map_err(|error| unusable(error.to_string()))?;
        Self::parse(&text).map_err(unusable)
    }

    pub fn parse(text: &str) -> Result<Self, String> {
        let secret = text.trim_start_matches('\u{feff}').trim();
        match LENGTHS.contains(&secret.len()) {
            true => Ok(Self(secret.into())),
            false => Err(format!("it must have {} to {} characters", LENGTHS.start(), LENGTHS.end())),
        }
    }

    /// For the standard input of a launched agent, and for nothing else.
    pub fn line(&self) -> String {
        format!("{}\n", self.0)
    }

    /// The prover's side is part of the message, so that a proof cannot be played back to its maker.
    fn mac(&self, prover: Side, its_challenge: &Nonce, other_challenge: &Nonce) -> Hmac<Sha256> {
        let mac = Hmac::<Sha256>::new_from_slice(self.0.as_bytes()).expect("HMAC takes a key of any length");
        mac.chain_update(if prover == Side::Client { "client" } else { "server" })
            .chain_update(its_challenge)
            .chain_update(other_challenge)
    }
}

/// Exchanges versions and, with a token, proofs. The server proves nothing to a client that has not.
pub async fn introduce(control: &mut Control, side: Side, token: Option<&Token>) -> Result<()> {
    let ours: Option<Nonce> = token.map(|_| random_bytes());
    control.send(Message::Hello { version: VERSION, challenge: ours });
    let Message::Hello { challenge: theirs, .. } = control.receive().await? else { return Err(Control::out_of_turn()) };
    let hint = "Give both ends the same --token-file.";
    let (token, ours, theirs) = match (token.zip(ours), theirs) {
        (None, None) => return Ok(()),
        (Some((token, ours)), Some(theirs)) => (token, ours, theirs),
        _ if token.is_some() == (side == Side::Server) => {
            return Err(Failure::setup("the server requires a token, and the client has none", hint));
        }
        _ => return Err(Failure::setup("the client has a token, and the server has none", hint)),
    };
    let proof = Message::Proof { mac: token.mac(side, &ours, &theirs).finalize().into_bytes().to_vec() };
    if side == Side::Client {
        control.send(proof.clone());
    }
    let Message::Proof { mac } = control.receive().await? else { return Err(Control::out_of_turn()) };
    token
        .mac(side.other(), &theirs, &ours)
        .verify_slice(&mac)
        .map_err(|_| Failure::setup("the two ends' tokens differ", hint))?;
    if side == Side::Server {
        control.send(proof);
    }
    Ok(())
}

//! The token with which a host joins: where the server is, how to know it, and a secret.

use std::str::FromStr;

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use bulkhead_protocol::Key;
use secrecy::SecretString;

use super::{Address, Pin};

const PREFIX: &str = "bhn1_";

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("this is not a whole token from `bulkhead node token`")]
pub struct InvalidToken;

#[derive(Debug, Clone)]
pub struct Token {
    pub server: Address,
    pub pin: Pin,
    pub secret: Key,
}

impl Token {
    /// One word, which no shell takes apart.
    pub fn encode(&self) -> SecretString {
        let server = self.server.to_string();
        let bytes = [server.as_bytes(), &self.pin.0, self.secret.expose()].concat();
        format!("{PREFIX}{}", BASE64_URL_SAFE_NO_PAD.encode(bytes)).into()
    }

    fn decode(text: &str) -> Option<Self> {
        let bytes = BASE64_URL_SAFE_NO_PAD.decode(text.strip_prefix(PREFIX)?);
        let bytes = bytes.ok()?;
        let (rest, secret) = bytes.split_last_chunk()?;
        let (server, pin) = rest.split_last_chunk()?;
        Some(Self {
            server: str::from_utf8(server).ok()?.parse().ok()?,
            pin: Pin(*pin),
            secret: Key::from_bytes(*secret),
        })
    }
}

impl FromStr for Token {
    type Err = InvalidToken;

    fn from_str(text: &str) -> Result<Self, InvalidToken> {
        Self::decode(text.trim()).ok_or(InvalidToken)
    }
}

#[cfg(test)]
mod tests {
    use secrecy::ExposeSecret;

    use super::*;

    #[test]
    fn a_token_reads_back_and_half_of_one_does_not() {
        let token = Token {
            server: "a.example:8443".parse().unwrap(),
            pin: Pin([7; 32]),
            secret: Key::random(),
        };
        let text = token.encode();
        let text = text.expose_secret();
        let read: Token = format!("{text}\r\n").parse().unwrap();
        assert_eq!((&read.server, read.pin), (&token.server, token.pin));
        assert_eq!(read.secret.expose(), token.secret.expose());
        for broken in ["", PREFIX, &text[1..], &text[..text.len() / 2]] {
            assert!(broken.parse::<Token>().is_err(), "{broken}");
        }
    }
}

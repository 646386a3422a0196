//! Turning a stream of bytes into strings, wherever it is cut.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::Deserialize;
use utoipa::ToSchema;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Encoding {
    /// Bytes that are not UTF-8 are replaced.
    #[default]
    Text,
    Base64,
}

impl Encoding {
    /// How many bytes at the end of `bytes` begin a character that is not complete yet.
    pub fn unfinished(self, bytes: &[u8]) -> usize {
        let is_beginning = |&length: &usize| {
            str::from_utf8(&bytes[bytes.len() - length..])
                .is_err_and(|error| error.valid_up_to() == 0 && error.error_len().is_none())
        };
        match self {
            Self::Text => (1..=bytes.len().min(3)).find(is_beginning).unwrap_or(0),
            Self::Base64 => 0,
        }
    }

    pub fn encode(self, bytes: &[u8]) -> String {
        match self {
            Self::Text => String::from_utf8_lossy(bytes).into_owned(),
            Self::Base64 => BASE64_STANDARD.encode(bytes),
        }
    }
}

/// Holds back the start of a character until its end has come.
#[derive(Debug)]
pub struct Decoder {
    encoding: Encoding,
    held: Vec<u8>,
}

impl Decoder {
    pub fn new(encoding: Encoding) -> Self {
        let held = Vec::new();
        Self { encoding, held }
    }

    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.held.extend_from_slice(bytes);
        let whole = self.held.len() - self.encoding.unfinished(&self.held);
        let text = self.encoding.encode(&self.held[..whole]);
        self.held.drain(..whole);
        text
    }

    pub fn held(&self) -> usize {
        self.held.len()
    }

    /// Gives up on the rest of a character.
    pub fn flush(&mut self) -> String {
        self.encoding.encode(&std::mem::take(&mut self.held))
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn where_the_bytes_are_cut_changes_nothing(
            pieces in vec(vec(select("a€é😀".bytes().chain([0xff, 0xed]).collect::<Vec<_>>()), 0..5), 0..20),
        ) {
            let mut decoder = Decoder::new(Encoding::Text);
            let mut text: String = pieces.iter().map(|piece| decoder.push(piece)).collect();
            text += &decoder.flush();
            prop_assert_eq!(text, Encoding::Text.encode(&pieces.concat()));
        }
    }
}

//! Overwriting secrets in a stream with as many asterisks, which keeps lengths and framing intact.
//!
//! The end of an unfinished line is held back, however little it looks like a secret. Holding
//! back only what begins like one would tell a guest, byte by byte, whether its guess was right.
//! Events and lines of JSON end in a line break, so they are never delayed.

use std::sync::Arc;

use base64::{Engine, prelude::BASE64_STANDARD_NO_PAD};
use bulkhead_protocol::gateway::Secret;
use zeroize::Zeroizing;

const MASK: u8 = b'*';
/// Shorter Base64 would turn up by chance.
const MIN_BASE64_BYTES: usize = 8;
/// `\u002f`
const LONGEST_ESCAPE: usize = 6;

#[derive(Clone)]
pub struct Redactor {
    /// Each is folded, not empty, and without a line break.
    needles: Arc<[Zeroizing<Vec<u8>>]>,
    sieve: Arc<Sieve>,
    /// No spelling of a needle is longer.
    window: usize,
    held: Vec<u8>,
    /// How much of `held` belongs to a secret that began before it.
    masked: usize,
}

impl Redactor {
    pub fn new(secrets: &[Secret]) -> Self {
        let mut needles = Vec::new();
        for secret in secrets.iter().map(|secret| secret.expose().as_bytes()) {
            let lines = secret.split(is_break).filter(|line| !line.is_empty());
            needles.extend(lines.map(folded));
            needles.extend((0..3).filter_map(|skipped| in_base64(secret, skipped)));
        }
        let longest = needles.iter().map(|needle| needle.len()).max();
        Self {
            window: longest.map_or(0, |longest| longest * LONGEST_ESCAPE),
            sieve: Sieve::new(&needles).into(),
            needles: needles.into(),
            held: Vec::new(),
            masked: 0,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.needles.is_empty()
    }

    pub fn finds_secret_in(&self, text: &[u8]) -> bool {
        (self.sieve.places(text)).any(|place| self.secret_at(&text[place..]) > 0)
    }

    /// For a text apart from the stream.
    pub fn whole(&self, text: &[u8]) -> Vec<u8> {
        self.mask(text, text.len(), 0).0
    }

    /// Returns what can be sent on.
    pub fn push(&mut self, data: &[u8]) -> Vec<u8> {
        self.held.extend_from_slice(data);
        let far = self.held.len().saturating_sub(self.window);
        let line_end = self.held[far..].iter().rposition(is_break);
        self.release(line_end.map_or(far, |place| far + place + 1))
    }

    pub fn finish(&mut self, data: &[u8]) -> Vec<u8> {
        self.held.extend_from_slice(data);
        self.release(self.held.len())
    }

    fn release(&mut self, end: usize) -> Vec<u8> {
        let (released, masked) = self.mask(&self.held, end, self.masked);
        self.masked = masked.saturating_sub(end);
        self.held.drain(..end);
        released
    }

    /// `text[..end]` redacted, and where the last secret that begins in it ends.
    fn mask(&self, text: &[u8], end: usize, mut masked: usize) -> (Vec<u8>, usize) {
        let mut output = text[..end].to_vec();
        output[..masked.min(end)].fill(MASK);
        for place in self.sieve.places(text).take_while(|&place| place < end) {
            let secret_end = place + self.secret_at(&text[place..]);
            output[place..secret_end.min(end)].fill(MASK);
            masked = masked.max(secret_end);
        }
        (output, masked)
    }

    /// The length of the longest secret that `text` begins with, or 0.
    fn secret_at(&self, text: &[u8]) -> usize {
        let mut longest = 0;
        for needle in self.needles.iter() {
            for escaping in [Escaping::None, Escaping::Percent, Escaping::Json] {
                longest = longest.max(escaping.length_of(needle, text).unwrap_or(0));
            }
        }
        longest
    }
}

/// Rules out nearly every place by two bytes: a secret may begin only where they share a bit.
struct Sieve {
    first: [u8; 256],
    second: [u8; 256],
}

impl Sieve {
    fn new(needles: &[Zeroizing<Vec<u8>>]) -> Self {
        let (mut first, mut second) = ([0; 256], [0; 256]);
        for byte in 0..=u8::MAX {
            let index = usize::from(byte);
            let mut allow = |bit: usize, as_first: bool, as_second: bool| {
                first[index] |= u8::from(as_first) << bit;
                second[index] |= u8::from(as_second) << bit;
            };
            allow(0, byte == b'%', byte.is_ascii_hexdigit());
            allow(1, byte == b'\\', b"u\\\"/".contains(&byte));
            for (needle, bit) in needles.iter().zip((2..8).cycle()) {
                let follows = needle.get(1).is_none_or(|&next| next == fold(byte));
                let is_escape = matches!(byte, b'%' | b'\\');
                allow(bit, needle[0] == fold(byte), follows || is_escape);
            }
        }
        Self { first, second }
    }

    fn places(&self, text: &[u8]) -> impl Iterator<Item = usize> {
        let may_begin = |&[first, second]: &[u8; 2]| {
            self.first[usize::from(first)] & self.second[usize::from(second)] != 0
        };
        let pairs = text.array_windows().enumerate();
        let places = pairs.filter_map(move |(place, pair)| may_begin(pair).then_some(place));
        let last = text
            .last()
            .filter(|&&byte| self.first[usize::from(byte)] != 0);
        places.chain(last.map(|_| text.len() - 1))
    }
}

#[derive(Clone, Copy)]
enum Escaping {
    None,
    Percent,
    Json,
}

impl Escaping {
    /// Encoders differ in which bytes they escape, so any may be.
    fn length_of(self, needle: &[u8], text: &[u8]) -> Option<usize> {
        needle.iter().try_fold(0, |read, &expected| {
            let (byte, length) = self.next(&text[read..])?;
            (fold(byte) == expected).then_some(read + length)
        })
    }

    fn next(self, text: &[u8]) -> Option<(u8, usize)> {
        let digit = |byte: u8| char::from(byte).to_digit(16);
        let hex = |high, low| u8::try_from(digit(high)? << 4 | digit(low)?).ok();
        match (self, text) {
            (Self::Percent, &[b'%', high, low, ..]) => Some((hex(high, low)?, 3)),
            (Self::Json, &[b'\\', b'u', b'0', b'0', high, low, ..]) => Some((hex(high, low)?, 6)),
            (Self::Json, &[b'\\', byte @ (b'\\' | b'"' | b'/'), ..]) => Some((byte, 2)),
            (Self::Percent, [b'%', ..]) | (Self::Json, [b'\\', ..]) | (_, []) => None,
            (_, &[byte, ..]) => Some((byte, 1)),
        }
    }
}

fn is_break(byte: &u8) -> bool {
    matches!(byte, b'\n' | b'\r')
}

/// Makes one of both cases, both Base64 alphabets, and a form's two spellings of a space.
fn fold(byte: u8) -> u8 {
    match byte {
        b'-' | b' ' => b'+',
        b'_' => b'/',
        _ => byte.to_ascii_lowercase(),
    }
}

fn folded(text: &[u8]) -> Zeroizing<Vec<u8>> {
    Zeroizing::new(text.iter().copied().map(fold).collect())
}

/// The characters that `secret` alone decides, in the Base64 of a text where it follows
/// `skipped` bytes more than a multiple of three.
fn in_base64(secret: &[u8], skipped: usize) -> Option<Zeroizing<Vec<u8>>> {
    let text = Zeroizing::new([&[0; 2][..skipped], secret].concat());
    let encoded = Zeroizing::new(BASE64_STANDARD_NO_PAD.encode(&*text));
    let own = encoded.get((skipped * 8).div_ceil(6)..text.len() * 8 / 6)?;
    (own.len() >= MIN_BASE64_BYTES).then(|| folded(own.as_bytes()))
}

#[cfg(test)]
mod tests {
    use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE};
    use proptest::{collection::vec, prelude::*};

    use super::*;
    use crate::tests::{chunks, seeded};

    const SECRET: &str = "[ -)+-~]{12,40}";

    fn redactor(secrets: &[&str]) -> Redactor {
        let secrets: Vec<_> = secrets.iter().map(|&text| text.to_owned().into()).collect();
        Redactor::new(&secrets)
    }

    /// Escapes what it must, and every byte that `choices` picks.
    fn escape(text: &str, must: &str, choices: &[bool], escaped: fn(u8) -> String) -> String {
        let spell = |(byte, &chosen): (u8, _)| match chosen || must.contains(char::from(byte)) {
            true => escaped(byte),
            false => char::from(byte).into(),
        };
        text.bytes()
            .zip(choices.iter().cycle())
            .map(spell)
            .collect()
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn every_spelling_is_masked_however_the_stream_is_cut(
            secret in SECRET,
            around in "[\n\r\t\u{80}-\u{ff}]{0,200}",
            choices in vec(any::<bool>(), 1..8),
            sizes in vec(1..300_usize, 1..8),
        ) {
            for spelling in [
                secret.clone(),
                secret.to_ascii_uppercase(),
                escape(&secret, "%", &choices, |byte| format!("%{byte:02X}")).replace(' ', "+"),
                escape(&secret, "%", &choices, |byte| format!("%{byte:02x}")),
                escape(&secret, "\\\"", &choices, |byte| format!("\\u{byte:04x}")),
                escape(&secret, "\\\"/", &[false], |byte| format!("\\{}", char::from(byte))),
            ] {
                let text = format!("{around}{spelling}{spelling}{around}{spelling}");
                let expected = text.replace(&spelling, &"*".repeat(spelling.len()));
                let mut redactor = redactor(&["another-secret", &secret]);
                let mut output: Vec<_> =
                    chunks(text.as_bytes(), &sizes).flat_map(|chunk| redactor.push(chunk)).collect();
                output.extend(redactor.finish(b""));
                prop_assert_eq!(String::from_utf8(output).unwrap(), expected);
            }
        }

        #[test]
        fn base64_is_masked_wherever_the_secret_stands(
            secret in SECRET,
            before in "[a-z:]{0,9}",
            after in "[a-z:]{0,9}",
        ) {
            let text = format!("{before}{secret}{after}");
            let standard = BASE64_STANDARD.encode(&text);
            let in_url = escape(&standard, "+/=", &[false], |byte| format!("%{byte:02X}"));
            for encoded in [standard, in_url, BASE64_URL_SAFE.encode(&text)] {
                let output = redactor(&[&secret]).whole(encoded.as_bytes());
                let masked = output.iter().filter(|&&byte| byte == MASK).count();
                prop_assert!(masked >= secret.len() * 8 / 6 - 1);
            }
        }

        #[test]
        fn other_bytes_pass_unchanged(text in vec(any::<u8>(), 0..2000), sizes in vec(1..300_usize, 1..8)) {
            let mut redactor = redactor(&["ghp_0123456789", ""]);
            let mut output: Vec<_> = chunks(&text, &sizes).flat_map(|chunk| redactor.push(chunk)).collect();
            output.extend(redactor.finish(b""));
            prop_assert_eq!(output, text);
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn the_sieve_passes_every_place_where_a_secret_begins(
            secrets in vec(r"[aB%\\u/]{1,3}", 1..9),
            text in r#"(a|A|b|%|\\|u|/|"|%61|%2f|%25|\\u0062|\\/){0,40}"#,
        ) {
            let redactor = redactor(&Vec::from_iter(secrets.iter().map(String::as_str)));
            let (text, begins) = (text.as_bytes(), |rest| redactor.secret_at(rest) > 0);
            let passed = Vec::from_iter(redactor.sieve.places(text));
            for place in (0..text.len()).filter(|&place| begins(&text[place..])) {
                prop_assert!(passed.contains(&place), "{place}");
            }
        }
    }

    #[test]
    fn secrets_that_overlap_are_both_masked() {
        let output = redactor(&["abcd1234", "1234wxyz"]).whole(b"<abcd1234wxyz>");
        assert_eq!(output, b"<************>");
    }

    #[test]
    fn an_event_is_not_delayed_and_a_good_guess_is_held_like_a_bad_one() {
        let released = |text: &str| redactor(&["ghp_0123456789"]).push(text.as_bytes());
        assert_eq!(released("data: ghp_01\n\n"), b"data: ghp_01\n\n");
        let padding = ".".repeat(1000);
        let [good, bad] = ["ghp_01", "ghp_0x"].map(|guess| released(&(padding.clone() + guess)));
        assert!(good == bad && !good.is_empty());
    }
}

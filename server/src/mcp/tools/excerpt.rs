//! Output of any length, cut to what fits a model's context. Its end usually has the error.

use crate::commands::Encoding;

/// Of each end.
const END_BYTES: usize = 16 * 1024;

#[derive(Default)]
pub(super) struct Excerpt {
    head: Vec<u8>,
    tail: Vec<u8>,
    left_out: u64,
}

impl Excerpt {
    pub fn push(&mut self, bytes: &[u8]) {
        let (head, tail) = bytes.split_at(bytes.len().min(END_BYTES - self.head.len()));
        self.head.extend_from_slice(head);
        self.tail.extend_from_slice(tail);
        let excess = self.tail.len().saturating_sub(END_BYTES);
        self.tail.drain(..excess);
        self.left_out += excess as u64;
    }

    pub fn is_cut(&self) -> bool {
        self.left_out > 0
    }

    pub fn text(&self) -> String {
        if !self.is_cut() {
            return String::from_utf8_lossy(&[&self.head[..], &self.tail].concat()).into();
        }
        let head = whole_characters(&self.head);
        let is_inside_character = |byte: &&u8| **byte & 0xc0 == 0x80;
        let broken = self
            .tail
            .iter()
            .take(3)
            .take_while(is_inside_character)
            .count();
        let left_out = self.left_out + (self.head.len() - head.len() + broken) as u64;
        let [head, tail] = [head, &self.tail[broken..]].map(String::from_utf8_lossy);
        format!("{head}\n[{left_out} bytes left out]\n{tail}")
    }
}

/// Without a last character that is unfinished.
pub(super) fn whole_characters(bytes: &[u8]) -> &[u8] {
    &bytes[..bytes.len() - Encoding::Text.unfinished(bytes)]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn excerpt(text: &str) -> String {
        let mut excerpt = Excerpt::default();
        text.as_bytes()
            .chunks(1000)
            .for_each(|piece| excerpt.push(piece));
        excerpt.text()
    }

    #[test]
    fn long_output_loses_its_middle_and_no_part_of_a_character() {
        let fits = "€".repeat(2 * END_BYTES / 3);
        assert_eq!(excerpt(&fits), fits);
        let end = "€".repeat(END_BYTES / 3);
        let left_out = 300_000 - 2 * end.len();
        let expected = format!("{end}\n[{left_out} bytes left out]\n{end}");
        assert_eq!(excerpt(&"€".repeat(100_000)), expected);
    }
}

//! `name` or `name:tag`. Both become part of a file's name on a node.

use std::fmt;

use crate::{Error, Result};

pub const DEFAULT_TAG: &str = "default";
const MAX_BYTES: usize = 100;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Reference {
    pub name: String,
    pub tag: Option<String>,
}

impl Reference {
    pub fn parse(text: &str) -> Result<Self> {
        let (name, tag) = match text.split_once(':') {
            Some((name, tag)) => (name, Some(self::tag(tag)?)),
            None => (text, None),
        };
        let name = word("a template's name", name).map_err(|it| it.in_field("name"))?;
        Ok(Self { name, tag })
    }

    pub fn tag(&self) -> &str {
        self.tag.as_deref().unwrap_or(DEFAULT_TAG)
    }
}

/// As sandboxes and nodes have it: without the default tag.
impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.tag() {
            DEFAULT_TAG => f.write_str(&self.name),
            tag => write!(f, "{}:{tag}", self.name),
        }
    }
}

pub fn tag(text: &str) -> Result<String> {
    word("a tag", text).map_err(|error| error.in_field("tags"))
}

fn word(what: &str, text: &str) -> Result<String> {
    let is_allowed = |it: char| it.is_ascii_alphanumeric() || "-_.".contains(it);
    let is_valid = text.len() <= MAX_BYTES
        && text.starts_with(|it: char| it.is_ascii_alphanumeric())
        && text.chars().all(is_allowed);
    is_valid.then(|| text.to_ascii_lowercase()).ok_or_else(|| {
        Error::invalid(format!(
            "{what} has up to {MAX_BYTES} of a-z, 0-9, `-`, `_` and `.`, and starts with a letter or digit"
        ))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn case_and_the_default_tag_make_no_difference() {
        let canonical = |text| Reference::parse(text).unwrap().to_string();
        assert_eq!(canonical("My-App:Default"), "my-app");
        assert_eq!(canonical("app:V1.2"), "app:v1.2");
        let long = "x".repeat(101);
        for bad in [
            "", ":a", "a:", "a:b:c", "../a", "a/b", ".a", "a b", "é", &long,
        ] {
            assert!(Reference::parse(bad).is_err(), "{bad}");
        }
    }
}

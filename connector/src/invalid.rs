//! Why a file is refused, and where.

use std::fmt;

const MAX_CAUSE_CHARS: usize = 400;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub struct Invalid {
    /// The line and the column, from 1. `None` if the cause has no one place.
    pub place: Option<(usize, usize)>,
    pub cause: String,
}

impl Invalid {
    pub(super) fn new(cause: impl fmt::Display) -> Self {
        // A parser's message may quote any amount of its input.
        let cause = cause.to_string().chars().take(MAX_CAUSE_CHARS).collect();
        Self { place: None, cause }
    }

    pub(super) fn at(text: &str, offset: usize, cause: impl fmt::Display) -> Self {
        let before = &text[..text.floor_char_boundary(offset)];
        let line = before.matches('\n').count() + 1;
        let column = before.chars().rev().take_while(|&c| c != '\n').count() + 1;
        Self::new(cause).placed(line, column)
    }

    pub(super) fn placed(self, line: usize, column: usize) -> Self {
        let place = Some((line, column));
        Self { place, ..self }
    }
}

impl fmt::Display for Invalid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some((line, column)) = self.place {
            write!(f, "line {line}, column {column}: ")?;
        }
        f.write_str(&self.cause)
    }
}

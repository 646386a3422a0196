//! Variables in an `env` step's values, as a Dockerfile has them.

const MAX_DEPTH: usize = 16;

/// Replaces `$NAME`, `${NAME}`, `${NAME:-or}` and `${NAME:+then}`. `\$` is a dollar sign. It stops
/// once the result is longer than `max_bytes`.
pub fn expand<'a>(
    text: &str,
    lookup: &dyn Fn(&str) -> Option<&'a str>,
    max_bytes: usize,
) -> String {
    expand_within(text, lookup, max_bytes, MAX_DEPTH)
}

fn expand_within<'a>(
    mut text: &str,
    lookup: &dyn Fn(&str) -> Option<&'a str>,
    max_bytes: usize,
    depth: usize,
) -> String {
    let mut out = String::new();
    while let Some((before, after)) = text.split_once('$')
        && out.len() <= max_bytes
    {
        let escaped = before.strip_suffix('\\');
        out.push_str(escaped.unwrap_or(before));
        let Some((name, choice, rest)) = variable(after).filter(|_| escaped.is_none()) else {
            out.push('$');
            text = after;
            continue;
        };
        let value = lookup(name).unwrap_or_default();
        match (choice.split_at_checked(2), value.is_empty()) {
            (Some((":-", word)), true) | (Some((":+", word)), false) if depth > 0 => {
                out.push_str(&expand_within(word, lookup, max_bytes, depth - 1));
            }
            _ => out.push_str(value),
        }
        text = rest;
    }
    out + text
}

/// The name, what follows it within braces, and the text after the variable.
fn variable(text: &str) -> Option<(&str, &str, &str)> {
    let Some(inner) = text.strip_prefix('{') else {
        let (name, rest) = split_name(text)?;
        return Some((name, "", rest));
    };
    let (name, after) = split_name(inner)?;
    if !["}", ":-", ":+"].iter().any(|it| after.starts_with(it)) {
        return None;
    }
    let mut open = 1;
    let end = after.find(|it| {
        open += i32::from(it == '{') - i32::from(it == '}');
        open == 0
    })?;
    Some((name, &after[..end], &after[end + 1..]))
}

fn split_name(text: &str) -> Option<(&str, &str)> {
    let end = text.find(|it: char| !it.is_ascii_alphanumeric() && it != '_');
    let (name, rest) = text.split_at(end.unwrap_or(text.len()));
    name.starts_with(|it: char| !it.is_ascii_digit())
        .then_some((name, rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn variables_are_replaced_and_all_else_stays() {
        let expanded = |text| expand(text, &|name| (name == "A").then_some("$B"), 100);
        assert_eq!(expanded("/opt:$A:${A}x:$NONE."), "/opt:$B:$Bx:.");
        assert_eq!(expanded("${NONE:-${A}} ${A:-no}"), "$B $B");
        assert_eq!(expanded("x${A:+:$A}${NONE:+no}"), "x:$B");
        assert_eq!(expanded(r"\$A"), "$A");
        for plain in ["$", "5$ é", "$1", "$(id)", "${A", "${A%x}", "${}", r"a\b"] {
            assert_eq!(expanded(plain), plain);
        }
    }
}

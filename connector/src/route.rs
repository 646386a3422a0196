//! `GET /repos/{owner}/{repo}/contents/{path...}?ref=main`: the requests that belong to a tool.

use std::{collections::BTreeMap, str::FromStr};

use super::{
    Refusal,
    request::{self, Request, Segment, fold, key},
};

const METHODS: [&str; 7] = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"];
const MAX_ROUTE_BYTES: usize = 500;

#[derive(Debug, Clone)]
pub struct Route {
    text: String,
    methods: Vec<&'static str>,
    parts: Vec<Part>,
    /// `parts`, with their text folded.
    folded: Vec<Part>,
    query: BTreeMap<String, String>,
}

/// The pattern of one segment, or with `Many` of one or more.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum Part {
    Text(String),
    /// The text before, between and after its parameters.
    One {
        texts: Vec<String>,
        encoded: bool,
    },
    Many {
        encoded: bool,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reading {
    Exact,
    /// As the most forgiving server would read the request.
    Lenient,
}

/// How closely a route describes one request.
#[derive(Debug, PartialEq, Eq)]
pub struct Fit<'a> {
    /// One for each segment of the request.
    ranks: Vec<usize>,
    query: &'a BTreeMap<String, String>,
}

impl Fit<'_> {
    /// Routers disagree about `/a/{x}` and `/{x}/b`, so neither is narrower.
    pub fn is_narrower_than(&self, other: &Self) -> bool {
        self != other
            && self
                .ranks
                .iter()
                .zip(&other.ranks)
                .all(|(own, other)| own >= other)
            && other.query.keys().all(|name| self.query.contains_key(name))
    }
}

impl Route {
    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// Two routes that share one of these could never be told apart.
    pub fn identities(&self) -> impl Iterator<Item = impl std::hash::Hash + Eq + use<>> {
        let identity = |method: &&'static str| (*method, self.folded.clone(), self.query.clone());
        self.methods.iter().map(identity)
    }

    /// Fails if it depends on a parameter whose value is unclear.
    pub fn fit(
        &self,
        request: &Request,
        path: &[Segment],
        reading: Reading,
    ) -> Result<Option<Fit<'_>>, Refusal> {
        let Some(ranks) = self.ranks(request, path, reading) else {
            return Ok(None);
        };
        for (name, value) in &self.query {
            let holds = match (request.query.get(&key(name)), reading) {
                (None, _) => false,
                (Some(None), _) => return Err(Refusal::Ambiguous),
                (Some(Some(sent)), Reading::Exact) => (&sent.0, &sent.1) == (name, value),
                (Some(Some(sent)), Reading::Lenient) => fold(sent.1.trim()) == fold(value),
            };
            if !holds {
                return Ok(None);
            }
        }
        let query = &self.query;
        Ok(Some(Fit { ranks, query }))
    }

    fn ranks(&self, request: &Request, path: &[Segment], reading: Reading) -> Option<Vec<usize>> {
        if !self.methods.contains(&as_routed(request.method)) {
            return None;
        }
        let parts = match reading {
            Reading::Exact => &self.parts,
            Reading::Lenient => &self.folded,
        };
        let spare = path.len().checked_sub(parts.len())?;
        let times = |part: &Part| if part.is_many() { spare + 1 } else { 1 };
        let spread = parts
            .iter()
            .flat_map(|part| std::iter::repeat_n(part, times(part)));
        let ranks = spread
            .zip(path)
            .map(|(part, segment)| part.rank(segment, reading));
        let ranks: Vec<usize> = ranks.collect::<Option<_>>()?;
        (ranks.len() == path.len()).then_some(ranks)
    }
}

/// Servers answer `HEAD` with the handler of `GET`.
fn as_routed(method: &str) -> &str {
    if method == "HEAD" { "GET" } else { method }
}

impl Part {
    fn is_many(&self) -> bool {
        matches!(self, Self::Many { .. })
    }

    fn rank(&self, segment: &Segment, reading: Reading) -> Option<usize> {
        let (rank, encoded) = match self {
            Self::Many { encoded } => (0, *encoded),
            Self::One { texts, encoded } => {
                (1 + texts.iter().map(String::len).sum::<usize>(), *encoded)
            }
            Self::Text(_) => (usize::MAX, false),
        };
        let fits = match reading {
            Reading::Exact => (encoded || !segment.is_encoded) && self.matches(&segment.decoded),
            Reading::Lenient => segment.lenient.iter().any(|text| self.matches(text)),
        };
        fits.then_some(rank)
    }

    fn matches(&self, segment: &str) -> bool {
        match self {
            Self::Many { .. } => true,
            Self::Text(text) => text == segment,
            Self::One { texts, .. } => fills(texts, segment).is_some(),
        }
    }

    fn folded(&self) -> Self {
        match self {
            Self::Text(text) => Self::Text(fold(text)),
            Self::One { texts, .. } => Self::One {
                texts: texts.iter().map(|text| fold(text)).collect(),
                encoded: true,
            },
            Self::Many { .. } => Self::Many { encoded: true },
        }
    }
}

/// Whether `segment` is `texts` with at least one character in each gap.
fn fills(texts: &[String], segment: &str) -> Option<()> {
    let [first, between @ .., last] = texts else {
        return None;
    };
    let mut rest = segment.strip_prefix(first)?.strip_suffix(last)?;
    for text in between {
        let mut after_one = rest.chars();
        after_one.next()?;
        rest = after_one.as_str().split_once(text)?.1;
    }
    (!rest.is_empty()).then_some(())
}

impl FromStr for Part {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut pieces = text.split('{');
        let mut texts = vec![pieces.next().unwrap_or_default().to_owned()];
        let (mut encoded, mut many) = (false, false);
        for piece in pieces {
            let (inside, after) = piece.split_once('}').ok_or("a `{` has no `}`")?;
            let name = inside.strip_suffix(":%2F").inspect(|_| encoded = true);
            let name = name.unwrap_or(inside);
            let name = name
                .strip_suffix("...")
                .inspect(|_| many = true)
                .unwrap_or(name);
            let is_allowed = |c: char| c.is_alphanumeric() || "_-".contains(c);
            if name.is_empty() || !name.chars().all(is_allowed) {
                return Err(format!(
                    "`{{{inside}}}` is none of `{{name}}`, `{{name...}}`, `{{name:%2F}}` and \
                     `{{name...:%2F}}`"
                ));
            }
            texts.push(after.to_owned());
        }
        if texts.iter().any(|text| text.contains(['}', '*', '%', '#'])) {
            return Err(
                "a path has no `*`, `%`, `#` or lone `}`: `{name}` stands for one \
                        segment, and `{name...}` for several"
                    .into(),
            );
        }
        request::segments(&format!("/{}/", texts.join("x"))).map_err(|why| why.to_string())?;
        match texts.as_slice() {
            [text] => Ok(Self::Text(text.clone())),
            _ if !many => Ok(Self::One { texts, encoded }),
            [before, after] if before.is_empty() && after.is_empty() => Ok(Self::Many { encoded }),
            _ => Err("`{name...}` stands alone between slashes".into()),
        }
    }
}

impl FromStr for Route {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.len() > MAX_ROUTE_BYTES {
            return Err(format!("a route has at most {MAX_ROUTE_BYTES} bytes"));
        }
        let expected = "a route is a method and a path, as in `GET /issues/{number}`";
        let [verbs, target] = text.split_whitespace().collect::<Vec<_>>()[..] else {
            return Err(expected.into());
        };
        let method = |verb: &str| {
            let known = METHODS
                .into_iter()
                .find(|known| known.eq_ignore_ascii_case(verb));
            let unknown = || format!("`{verb}` is none of {}", METHODS.join(", "));
            known.map(as_routed).ok_or_else(unknown)
        };
        let mut methods: Vec<_> = verbs.split('|').map(method).collect::<Result<_, _>>()?;
        methods.sort_unstable();
        methods.dedup();

        let (path, conditions) = target.split_once('?').unwrap_or((target, ""));
        let parts = path
            .strip_prefix('/')
            .ok_or(expected)?
            .split_terminator('/');
        let parts: Vec<Part> = parts.map(str::parse).collect::<Result<_, _>>()?;
        if parts.iter().filter(|part| part.is_many()).count() > 1 {
            return Err("a path has at most one `{name...}`".into());
        }
        let mut query = BTreeMap::new();
        for (name, value) in form_urlencoded::parse(conditions.as_bytes()).into_owned() {
            let is_exact = !name.is_empty() && !value.is_empty() && !value.contains(['{', ';']);
            if !is_exact || query.insert(name, value).is_some() {
                return Err("a query gives each name one exact value, as in `?alt=media`".into());
            }
        }
        Ok(Self {
            text: format!("{} {target}", verbs.to_ascii_uppercase()),
            methods,
            folded: parts.iter().map(Part::folded).collect(),
            parts,
            query,
        })
    }
}

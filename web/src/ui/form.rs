//! A page that asks for something, or asks whether to go on.
//!
//! One handler describes the form and says what to do with it. A `GET` shows it. A `POST` that is
//! refused shows it again, filled in, with the message beside the field at fault.

use askama::Template;
use axum::response::Response;
use bulkhead_server::{Code, Error, Result};

use super::{Input, page, show::sentence};

const TYPED_NAME: &str = "confirm";
/// A longer text would stall the browser, and is not sent back to it.
const MAX_REFILLED_BYTES: usize = 1024 * 1024;

#[derive(Default, Template)]
#[template(path = "ui/form.html")]
pub struct Form {
    title: String,
    submit: &'static str,
    cancel: String,
    intro: Vec<String>,
    consequences: Vec<String>,
    is_destructive: bool,
    name_to_type: Option<String>,
    fields: Vec<Field>,
    error: Option<String>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Kind {
    #[default]
    Text,
    Number,
    Password,
    Lines,
    File,
    Upload,
    Select,
    Radios,
    Checkboxes,
    Checkbox,
    Heading,
    Copy,
}

#[derive(Default)]
pub struct Field {
    kind: Kind,
    name: &'static str,
    label: String,
    hint: String,
    placeholder: &'static str,
    unit: &'static str,
    rows: u8,
    is_optional: bool,
    /// It is never sent back to the browser.
    is_secret: bool,
    options: Vec<Choice>,
    values: Vec<String>,
    error: Option<String>,
}

struct Choice {
    value: String,
    label: String,
    hint: String,
}

impl Form {
    /// `cancel` is the path of the page that led here.
    pub fn new(title: impl Into<String>, submit: &'static str, cancel: &str) -> Self {
        Self {
            title: title.into(),
            submit,
            cancel: cancel.into(),
            ..Self::default()
        }
    }

    /// Adds a paragraph above the fields.
    pub fn intro(mut self, text: impl Into<String>) -> Self {
        self.intro.push(text.into());
        self
    }

    /// Marks the act as destructive, and adds something that will be lost.
    pub fn loses(mut self, text: impl Into<String>) -> Self {
        self.is_destructive = true;
        self.consequences.push(text.into());
        self
    }

    /// Goes on only if they type the name.
    pub fn confirmed_by(mut self, name: &str) -> Self {
        self.name_to_type = Some(name.into());
        self.field(Field::text(TYPED_NAME, format!("Type “{name}” to confirm")))
    }

    pub fn field(mut self, field: Field) -> Self {
        self.fields.push(field);
        self
    }

    pub fn fields(self, fields: impl IntoIterator<Item = Field>) -> Self {
        fields.into_iter().fold(self, Self::field)
    }

    /// Shows the form, or if it was posted, does `act`.
    pub async fn handle(
        self,
        input: &Input,
        act: impl Future<Output = Result<Response>>,
    ) -> Result<Response> {
        if !input.posted {
            return page(&self.title, &self);
        }
        let typed = input.text(TYPED_NAME);
        if self
            .name_to_type
            .as_ref()
            .is_some_and(|name| *name != typed)
        {
            let error = Error::invalid("this is not the name").in_field(TYPED_NAME);
            return self.refused(input, error);
        }
        match act.await {
            Err(error) if !matches!(error.code, Code::Forbidden | Code::NotFound) => {
                self.refused(input, error)
            }
            outcome => outcome,
        }
    }

    fn refused(mut self, input: &Input, error: Error) -> Result<Response> {
        self.error = Some(sentence(&error.detail));
        for field in &mut self.fields {
            field.values = match field.kind {
                Kind::Copy => continue,
                _ if field.is_secret => Vec::new(),
                Kind::Checkboxes => input.all(field.name),
                _ => Vec::from_iter(input.optional(field.name).filter(|text| may_return(text))),
            };
            if error.field == Some(field.name) {
                field.error = Some(beside_field(&error));
                self.error = None;
            }
        }
        let mut response = page(format!("Error: {}", self.title), &self)?;
        *response.status_mut() = error.code.status();
        response.extensions_mut().insert(error);
        Ok(response)
    }

    fn has_files(&self) -> bool {
        let is_file = |field: &Field| matches!(field.kind, Kind::File | Kind::Upload);
        self.fields.iter().any(is_file)
    }
}

/// A secret must not come back, even from the wrong field, nor a binary file, which may hold one.
fn may_return(text: &str) -> bool {
    let has_password = |url: &str| {
        let authority = url.split(|c: char| c == '/' || c.is_whitespace()).next();
        let login = authority.and_then(|authority| authority.rsplit_once('@'));
        login.is_some_and(|(login, _)| login.contains(':'))
    };
    text.len() <= MAX_REFILLED_BYTES
        && !text.split("://").skip(1).any(has_password)
        && !text.contains("PRIVATE KEY-----")
        && !text.contains(char::REPLACEMENT_CHARACTER)
}

/// The message without the name that the API has for its field.
pub fn beside_field(error: &Error) -> String {
    let named = format!("`{}`", error.field.unwrap_or_default());
    match error.detail.strip_prefix(&format!("{named}: ")) {
        Some(cause) => sentence(cause),
        None => sentence(&error.detail.replacen(&named, "this", 1)),
    }
}

impl Field {
    fn new(kind: Kind, name: &'static str, label: impl Into<String>) -> Self {
        Self {
            kind,
            name,
            label: label.into(),
            rows: 3,
            ..Self::default()
        }
    }

    pub fn text(name: &'static str, label: impl Into<String>) -> Self {
        Self::new(Kind::Text, name, label)
    }

    pub fn number(name: &'static str, label: &str, unit: &'static str) -> Self {
        let field = Self::new(Kind::Number, name, label);
        Self { unit, ..field }
    }

    pub fn password(name: &'static str, label: &str) -> Self {
        Self::new(Kind::Password, name, label).secret()
    }

    pub fn lines(name: &'static str, label: &str) -> Self {
        Self::new(Kind::Lines, name, label)
    }

    /// Can be pasted, or chosen as a file.
    pub fn file(name: &'static str, label: &str) -> Self {
        Self::new(Kind::File, name, label)
    }

    /// A file of any size, for [`Input::before_upload`]. It must be the last field.
    pub fn upload(name: &'static str, label: &str) -> Self {
        Self::new(Kind::Upload, name, label)
    }

    pub fn pem(name: &'static str, label: &str) -> Self {
        Self::file(name, label).placeholder("-----BEGIN CERTIFICATE-----")
    }

    pub fn private_key(name: &'static str, label: &str) -> Self {
        Self::file(name, label).secret()
    }

    pub fn select(name: &'static str, label: &str) -> Self {
        Self::new(Kind::Select, name, label)
    }

    pub fn radios(name: &'static str, label: &str) -> Self {
        Self::new(Kind::Radios, name, label)
    }

    pub fn checkboxes(name: &'static str, label: &str) -> Self {
        Self::new(Kind::Checkboxes, name, label)
    }

    pub fn checkbox(name: &'static str, label: &str, ticked: bool) -> Self {
        Self::new(Kind::Checkbox, name, label).value(if ticked { "on" } else { "" })
    }

    /// Starts a group of fields.
    pub fn heading(label: &str) -> Self {
        Self::new(Kind::Heading, "", label)
    }

    /// Not an input: something to enter elsewhere.
    pub fn to_copy(label: &str, text: &str) -> Self {
        Self::new(Kind::Copy, "", label).value(text)
    }

    pub fn option(mut self, value: impl ToString, label: &str, hint: &str) -> Self {
        let (value, label, hint) = (value.to_string(), label.into(), hint.into());
        self.options.push(Choice { value, label, hint });
        self
    }

    /// What it starts with. Checkboxes can have several.
    pub fn value(mut self, value: impl ToString) -> Self {
        self.values.push(value.to_string());
        self
    }

    pub fn hint(mut self, hint: impl Into<String>) -> Self {
        self.hint = hint.into();
        self
    }

    pub fn placeholder(mut self, placeholder: &'static str) -> Self {
        self.placeholder = placeholder;
        self
    }

    pub fn rows(mut self, rows: u8) -> Self {
        self.rows = rows;
        self
    }

    pub fn optional(mut self) -> Self {
        self.is_optional = true;
        self
    }

    fn secret(mut self) -> Self {
        self.is_secret = true;
        self
    }

    fn current(&self) -> &str {
        self.values.first().map_or("", String::as_str)
    }

    fn is_chosen(&self, choice: &Choice) -> bool {
        // A refused form has no value for a choice that is empty.
        self.values.contains(&choice.value) || choice.value == self.current()
    }
}

#[cfg(test)]
mod tests {
    use super::may_return;

    #[test]
    fn a_password_in_a_url_is_not_shown_again() {
        assert!(!may_return(
            "pypi.org\nhttp://ann:s3cret@proxy.example:3128/"
        ));
        assert!(may_return(
            "https://npm.example:8443/@scope/a:b ssh://git@git.example"
        ));
    }
}

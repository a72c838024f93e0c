//! Gives one value the type that the schema wants for it.

use std::borrow::Cow;

use super::numbers;
use super::times::{AMBIGUOUS, Moment, NO_CENTURY, TimeOfDay};
use crate::json::{self, Format, Types, text};
use crate::run::flags::{DateOrder, DecimalMark};
use crate::schema::Shape;

/// Why a value does not fit, as the end of a sentence that starts with it.
pub type Misfit = Cow<'static, str>;

const TWO_READINGS: &str =
    "may have a fraction or a separator of thousands; give --decimal-mark point or comma";

/// How a file writes its dates and its numbers, as far as that is known.
#[derive(Clone, Copy)]
pub struct Spelling {
    pub(super) date_order: Option<DateOrder>,
    pub(super) decimal_mark: Option<DecimalMark>,
    /// True if nothing in the file suggests that `1.234` could be over a thousand.
    pub(super) is_point_usual: bool,
    pub(super) guesses: bool,
}

impl Spelling {
    /// The spelling that programs use.
    pub const PLAIN: Spelling = Spelling {
        date_order: None,
        decimal_mark: Some(DecimalMark::Point),
        is_point_usual: true,
        guesses: false,
    };

    /// `None` if `text` is no number.
    #[inline]
    fn number<'t>(&self, text: &'t str) -> Result<Option<Cow<'t, str>>, Misfit> {
        let point = || numbers::with_mark(text, DecimalMark::Point);
        match self.decimal_mark {
            Some(mark) => Ok(numbers::with_mark(text, mark)),
            None if !text.contains(',') && (self.is_point_usual || !text.contains('.')) => {
                Ok(point())
            }
            None => match (point(), numbers::with_mark(text, DecimalMark::Comma)) {
                (Some(one), Some(other)) if one != other => Err(TWO_READINGS.into()),
                (one, other) => Ok(one.or(other)),
            },
        }
    }
}

/// What the schema wants at one location.
#[derive(Clone, Copy)]
pub struct Target {
    pub types: Types,
    pub format: Option<Format>,
    pub is_base64: bool,
    pub is_required: bool,
    pub is_key: bool,
    /// The types and the format of an array's items.
    pub items: (Types, Option<Format>),
}

#[inline]
fn write_string(out: &mut Vec<u8>, string: &str) {
    if text::is_plain(string.as_bytes()) {
        out.push(b'"');
        out.extend_from_slice(string.as_bytes());
        out.push(b'"');
    } else {
        json::write(out, string);
    }
}

/// Drops the zeros that end a fraction, as canonical text does.
#[inline]
fn write_number(out: &mut Vec<u8>, number: &str) {
    let mut number = number.as_bytes();
    if number.ends_with(b"0")
        && number.contains(&b'.')
        && !number.iter().any(u8::is_ascii_alphabetic)
    {
        while let [.., b'0'..=b'9', b'0'] = number {
            number = &number[..number.len() - 1];
        }
    }
    out.extend_from_slice(number);
}

/// Appends `text` if it is an array or an object, and one that is allowed.
fn write_container(out: &mut Vec<u8>, text: &str, allowed: Types) -> bool {
    let start = out.len();
    let is_allowed = match text.as_bytes() {
        [b'[', ..] => allowed.overlaps(Types::ARRAY),
        [b'{', ..] => allowed.overlaps(Types::OBJECT),
        _ => false,
    };
    if is_allowed && json::canonicalize(text.as_bytes(), out).is_some_and(<[u8]>::is_empty) {
        return true;
    }
    out.truncate(start);
    is_allowed && json::parse(text.as_bytes()).map(|value| json::write(out, &value)).is_ok()
}

fn boolean(text: &str, is_only_choice: bool) -> Option<bool> {
    let is_among = |words: &[&str]| words.iter().any(|word| word.eq_ignore_ascii_case(text));
    let count = if is_only_choice { 6 } else { 1 };
    let [yes, no] = [["true", "t", "yes", "y", "on", "1"], ["false", "f", "no", "n", "off", "0"]];
    [(yes, true), (no, false)]
        .into_iter()
        .find(|(words, _)| is_among(&words[..count]))
        .map(|(_, truth)| truth)
}

impl Target {
    pub fn of(shape: Option<&Shape>) -> Target {
        let of_items = shape.and_then(|shape| shape.items.as_deref());
        Target {
            types: shape.map_or(Types::ANY, |shape| shape.types),
            format: shape.and_then(|shape| shape.format),
            is_base64: shape.is_some_and(|shape| shape.base64),
            is_required: false,
            is_key: false,
            items: of_items.map_or((Types::ANY, None), |items| (items.types, items.format)),
        }
    }

    /// The shape that `parent` gives to its member `name`.
    pub fn member_shape<'s>(parent: Option<&'s Shape>, name: &str) -> Option<&'s Shape> {
        parent?.properties.get(name).map(|member| &member.shape).or(parent?.additional.as_deref())
    }

    pub fn of_member(parent: Option<&Shape>, name: &str) -> Target {
        let declared = parent.and_then(|parent| parent.properties.get(name));
        let is_required = declared.is_some_and(|member| member.required);
        Target { is_required, ..Target::of(Target::member_shape(parent, name)) }
    }

    pub fn is_typed(&self) -> bool {
        self.types != Types::ANY
    }

    /// Whether it takes a number, as such or as a string.
    pub(super) fn is_numeric(&self) -> bool {
        self.is_typed() && self.types.overlaps(Types::NUMBER)
            || self.format.is_some_and(Format::is_numeric)
    }

    pub(super) fn is_dated(&self) -> bool {
        matches!(self.format, Some(Format::Date | Format::DateTime))
    }

    /// Whether any string at all is a value, so that even an empty one is.
    pub(super) fn is_free_text(&self) -> bool {
        self.types.overlaps(Types::STRING) && self.format.is_none()
    }

    /// Whether a missing value is written as null, and not left out. If it is needed, validation says so.
    pub fn keeps_null(&self) -> bool {
        self.types.overlaps(Types::NULL) || self.is_required
    }

    /// Appends the value that a cell of `text` stands for.
    #[inline]
    pub(super) fn write_text(
        &self,
        out: &mut Vec<u8>,
        text: &str,
        spelling: &Spelling,
    ) -> Result<(), Misfit> {
        let is_only_string = self.types - Types::NULL == Types::STRING;
        if is_only_string && self.format.is_none()
            || !self.is_typed() && self.format.is_none() && !spelling.guesses
        {
            write_string(out, text);
            return Ok(());
        }
        let (whole, text, types) = (text, text.trim(), self.types);
        if spelling.guesses {
            return guess(out, whole, spelling);
        } else if is_only_string || !self.is_typed() {
            return self.write_formatted(out, text, spelling);
        }
        let takes_string = types.overlaps(Types::STRING);
        if types.overlaps(Types::NUMBER)
            && (!takes_string
                || numbers::is_plain(text)
                || self.format.is_some_and(Format::is_numeric))
            && let Some(number) = spelling.number(text)?
        {
            match number.split_once('.') {
                _ if types.overlaps(Types::FRACTION) => write_number(out, &number),
                _ if number.contains(['e', 'E']) => {
                    return Err("is an integer that has been rounded, as a spreadsheet does; save the column as text".into());
                }
                None => out.extend_from_slice(number.as_bytes()),
                Some((whole, zeros)) if zeros.bytes().all(|digit| digit == b'0') => {
                    out.extend_from_slice(whole.as_bytes())
                }
                Some(_) if takes_string => write_string(out, whole),
                Some(_) => return Err("is not an integer".into()),
            }
        } else if let Some(truth) =
            boolean(text, !takes_string).filter(|_| types.overlaps(Types::BOOLEAN))
        {
            json::write(out, &truth);
        } else if write_container(out, text, types) {
        } else if takes_string {
            return self.write_formatted(out, whole, spelling);
        } else if types.overlaps(Types::ARRAY) && text.starts_with('{') && text.ends_with('}') {
            return self.write_postgres_array(out, text);
        } else {
            return Err(format!("is not {}", described(types - Types::NULL)).into());
        }
        Ok(())
    }

    /// Appends a string, in the form that its format asks for.
    #[inline]
    fn write_formatted(
        &self,
        out: &mut Vec<u8>,
        text: &str,
        spelling: &Spelling,
    ) -> Result<(), Misfit> {
        let written = match self.format {
            Some(format) if format.is_numeric() => match spelling.number(text)? {
                Some(number) => number,
                None if ["NaN", "Infinity", "-Infinity"].contains(&text) => text.into(),
                None => return Err("is not a number".into()),
            },
            Some(format @ (Format::Date | Format::DateTime | Format::Time))
                if !format.accepts(text.as_bytes()) =>
            {
                Cow::Owned(match format {
                    Format::Time => TimeOfDay::read(text)?.to_rfc3339(),
                    Format::Date => Moment::read(text, spelling.date_order)?.to_date()?,
                    _ => Moment::read(text, spelling.date_order)?.to_date_time(),
                })
            }
            _ => text.into(),
        };
        write_string(out, &written);
        Ok(())
    }

    fn write_postgres_array(&self, out: &mut Vec<u8>, text: &str) -> Result<(), Misfit> {
        if text.starts_with("{{") || text.contains("\":") && json::parse(text.as_bytes()).is_ok() {
            return Err("is not a JSON array, nor one of PostgreSQL's with one dimension".into());
        }
        let target = Target { types: self.items.0, format: self.items.1, ..Target::of(None) };
        out.push(b'[');
        for item in array_items(text, ',') {
            match item {
                Some(item) => target
                    .write_text(out, &item, &Spelling::PLAIN)
                    .map_err(|why| format!("has an item that {why}"))?,
                None => out.extend_from_slice(b"null"),
            }
            out.push(b',');
        }
        out.pop_if(|last| *last == b',');
        out.push(b']');
        Ok(())
    }

    /// Appends a value that a typed file has, as JSON that is not null. It is converted if the schema
    /// wants another type.
    #[inline]
    pub fn write_json(&self, out: &mut Vec<u8>, value: &[u8]) -> Result<(), Misfit> {
        let (own, is_string) = match value[0] {
            b'"' => (Types::STRING, true),
            b't' | b'f' => (Types::BOOLEAN, false),
            b'[' => (Types::ARRAY, false),
            b'{' => (Types::OBJECT, false),
            _ if !self.types.overlaps(Types::FRACTION) && value.contains(&b'.') => {
                (Types::FRACTION, false)
            }
            _ => (Types::NUMBER, false),
        };
        let may_be_respelt = is_string && (self.is_dated() || self.is_numeric());
        if self.types.overlaps(own) && !may_be_respelt {
            match std::str::from_utf8(value).ok().filter(|_| own == Types::NUMBER) {
                Some(number) => write_number(out, number),
                None => out.extend_from_slice(value),
            }
            return Ok(());
        }
        let text = if is_string { text::unescape(value).unwrap_or_default() } else { value.into() };
        // A string stays one, where it may.
        let types = if self.types.overlaps(own) { own } else { self.types };
        Target { types, ..*self }.write_text(out, &String::from_utf8_lossy(&text), &Spelling::PLAIN)
    }
}

fn described(types: Types) -> String {
    let with_article = |name: &&str| match *name {
        "array" | "object" => format!("a JSON {name}"),
        "integer" => "an integer".into(),
        other => format!("a {other}"),
    };
    match types {
        Types::NONE => "allowed by the schema".into(),
        _ => Vec::from_iter(types.names().iter().map(with_article)).join(" or "),
    }
}

/// Appends the value that `text` looks like. Digits stay a string if a number would lose some.
fn guess(out: &mut Vec<u8>, whole: &str, spelling: &Spelling) -> Result<(), Misfit> {
    let text = whole.trim();
    let digits = text.trim_start_matches('-').as_bytes();
    let is_code = matches!(digits, [b'+', ..] | [b'0', b'0'..=b'9', ..])
        || !text.contains(['.', ',']) && text.parse::<i64>().is_err();
    if let Some(truth) = boolean(text, ["t", "f"].contains(&text)) {
        json::write(out, &truth);
    } else if !is_code && let Some(number) = spelling.number(text)? {
        write_number(out, &number);
    } else if !write_container(out, text, Types::ANY) {
        let written = match Moment::read(text, spelling.date_order) {
            Ok(moment) if moment.time.is_some() => moment.to_date_time(),
            Ok(moment) if !text.bytes().all(|byte| byte.is_ascii_digit()) => moment.to_date()?,
            // A version such as 1.2.10 is no date, but 1/2/10 is.
            Err(doubt) if doubt == AMBIGUOUS || doubt == NO_CENTURY && text.contains('/') => {
                return Err(doubt.into());
            }
            _ if text.matches(':').count() >= 2
                && let Ok(time) = TimeOfDay::read(text) =>
            {
                time.to_rfc3339()
            }
            _ => whole.into(),
        };
        write_string(out, &written);
    }
    Ok(())
}

/// The items of an array as PostgreSQL writes it, of whatever dimensions.
pub fn array_items(text: &str, delimiter: char) -> Vec<Option<String>> {
    let mut characters = text[text.find('{').unwrap_or(0)..].chars().peekable();
    let mut items = Vec::new();
    while let Some(first) = characters.next() {
        let mut item = String::new();
        if first == '"' {
            while let Some(next) = characters.next().filter(|next| *next != '"') {
                item.extend(if next == '\\' { characters.next() } else { Some(next) });
            }
            items.push(Some(item));
        } else if !['{', '}', delimiter].contains(&first) {
            item.push(first);
            item.extend(std::iter::from_fn(|| {
                characters.next_if(|next| !['}', delimiter].contains(next))
            }));
            items.push(Some(item).filter(|item| item != "NULL"));
        }
    }
    items
}

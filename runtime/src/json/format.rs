//! The string formats that Estuary knows.

use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::str::FromStr;
use std::sync::LazyLock;

use bigdecimal::BigDecimal;
use regex::Regex;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Format {
    Date,
    #[serde(alias = "datetime")]
    DateTime,
    Duration,
    Email,
    Hostname,
    IdnEmail,
    IdnHostname,
    #[serde(alias = "uint32", alias = "uint64")]
    Integer,
    Ipv4,
    Ipv6,
    Iri,
    IriReference,
    JsonPointer,
    Macaddr,
    Macaddr8,
    Number,
    Regex,
    RelativeJsonPointer,
    Sha256,
    Time,
    Uri,
    UriReference,
    UriTemplate,
    Uuid,
}

/// Whether `$text` matches `$pattern`, which is compiled once.
macro_rules! matches_regex {
    ($text:expr, $pattern:expr) => {{
        static REGEX: LazyLock<Regex> = LazyLock::new(|| Regex::new($pattern).expect("a literal"));
        REGEX.is_match($text)
    }};
}

impl Format {
    #[inline]
    pub fn accepts(self, text: &[u8]) -> bool {
        match self {
            Format::Uuid => crate::semantics::clock::is_uuid(text),
            Format::DateTime => crate::semantics::clock::parse_rfc3339(text).is_some(),
            Format::Date => {
                text.len() == 10 && {
                    let mut midnight = *b"YYYY-MM-DDT00:00:00Z";
                    midnight[..10].copy_from_slice(text);
                    crate::semantics::clock::parse_rfc3339(&midnight).is_some()
                }
            }
            Format::Number if is_plain_decimal(text) => true,
            _ => std::str::from_utf8(text).is_ok_and(|text| self.accepts_uncommon(text)),
        }
    }

    fn accepts_uncommon(self, text: &str) -> bool {
        match self {
            Format::Uuid | Format::DateTime | Format::Date => self.accepts(text.as_bytes()),
            Format::Time => Format::DateTime.accepts(format!("2016-12-31T{text}").as_bytes()),
            Format::Integer => decimal(text).is_some_and(|number| number.is_integer()),
            Format::Number => {
                matches!(text, "NaN" | "Infinity" | "-Infinity") || decimal(text).is_some()
            }
            Format::Duration => {
                !text.ends_with(['P', 'T'])
                    && matches_regex!(
                        text,
                        r"(?-u)^P(\d+W|(\d+Y)?(\d+M)?(\d+D)?(T(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
                    )
            }
            Format::Email => text.rsplit_once('@').is_some_and(|(local, domain)| {
                Format::Hostname.accepts_uncommon(domain)
                    && local.len() <= 64
                    && matches_regex!(
                        local,
                        r#"^([\w!#$%&'*+/=?^`{|}~-]+(\.[\w!#$%&'*+/=?^`{|}~-]+)*|"[^"]*")$"#
                    )
            }),
            Format::Hostname => {
                let is_label = |label| matches_regex!(label, r"^\w([\w-]{0,61}\w)?$");
                text.len() <= 253 && text.strip_suffix('.').unwrap_or(text).split('.').all(is_label)
            }
            Format::IdnEmail | Format::IdnHostname => false,
            Format::Ipv4 => is_address::<Ipv4Addr>(text, 32),
            Format::Ipv6 => is_address::<Ipv6Addr>(text, 128),
            Format::Macaddr => is_hardware_address(text, 12),
            Format::Macaddr8 => is_hardware_address(text, 16),
            Format::Uri => fluent_uri::Uri::parse(text).is_ok(),
            Format::UriReference => fluent_uri::UriRef::parse(text).is_ok(),
            Format::Iri => fluent_uri::Iri::parse(text).is_ok(),
            Format::IriReference => fluent_uri::IriRef::parse(text).is_ok(),
            Format::UriTemplate => {
                matches_regex!(text, r#"^([^\x00-\x20"<>\\^`{|}]|\{[+#./;?&]?[\w%.,:*]+\})*$"#)
            }
            Format::JsonPointer => matches_regex!(text, "^(/([^~/]|~[01])*)*$"),
            Format::RelativeJsonPointer => {
                matches_regex!(text, "^(0|[1-9][0-9]*)(#|(/([^~/]|~[01])*)*)$")
            }
            Format::Regex => Regex::new(text).is_ok(),
            Format::Sha256 => matches_regex!(text, "^sha256:[0-9a-fA-F]{64}$"),
        }
    }

    pub fn is_numeric(self) -> bool {
        matches!(self, Format::Integer | Format::Number)
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// The value of a decimal string. The exponent is bounded, as its digits may have to be written out.
pub(crate) fn decimal(text: &str) -> Option<BigDecimal> {
    matches_regex!(text, r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?0*[0-9]{1,5})?$")
        .then(|| text.parse().ok())
        .flatten()
}

#[inline]
fn is_plain_decimal(text: &[u8]) -> bool {
    let unsigned = text.strip_prefix(b"-").unwrap_or(text);
    let whole = unsigned.iter().take_while(|byte| byte.is_ascii_digit()).count();
    whole > 0
        && match &unsigned[whole..] {
            [] => true,
            [b'.', fraction @ ..] => fraction.iter().all(u8::is_ascii_digit),
            _ => false,
        }
}

/// An address, or a network such as PostgreSQL's `cidr` holds.
fn is_address<A: FromStr>(text: &str, bits: u8) -> bool {
    let (address, prefix) = text.split_once('/').unwrap_or((text, "0"));
    address.parse::<A>().is_ok() && prefix.parse().is_ok_and(|prefix: u8| prefix <= bits)
}

fn is_hardware_address(text: &str, digits: usize) -> bool {
    text.bytes().filter(u8::is_ascii_hexdigit).count() == digits
        && matches_regex!(text, "^[0-9a-fA-F]{2}([:.-]?[0-9a-fA-F]{2})*$")
}

//! SQLite's tokens, and Estuary's way of splitting text into statements.

use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TokenKind {
    Word,
    /// In double quotes, back quotes or square brackets.
    QuotedName,
    String,
    Blob,
    Number,
    Parameter,
    Symbol,
}

#[derive(Clone, Debug)]
pub struct Token {
    pub kind: TokenKind,
    pub range: Range<usize>,
}

impl Token {
    pub fn is(&self, sql: &str, word: &str) -> bool {
        sql[self.range.clone()].eq_ignore_ascii_case(word)
    }

    pub fn unquoted(&self, sql: &str) -> String {
        let text = &sql[self.range.clone()];
        match (self.kind, text.get(..1), text.get(1..text.len() - 1)) {
            (TokenKind::QuotedName | TokenKind::String, Some(quote), Some(within)) => {
                within.replace(&quote.repeat(2), quote)
            }
            _ => text.to_owned(),
        }
    }

    /// Whether it is `name`, with or without quotes.
    pub fn names(&self, sql: &str, name: &str) -> bool {
        if self.kind == TokenKind::QuotedName {
            self.unquoted(sql).eq_ignore_ascii_case(name)
        } else {
            self.is(sql, name)
        }
    }
}

fn is_name_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | 0x80..)
}

/// The tokens of `sql`, without white space and comments.
pub fn tokenize(sql: &str) -> impl Iterator<Item = Token> {
    let mut at = 0;
    std::iter::from_fn(move || {
        while at < sql.len() {
            let (kind, length) = next_token(&sql.as_bytes()[at..]);
            let range = at..at + length;
            at = range.end;
            if let Some(kind) = kind {
                return Some(Token { kind, range });
            }
        }
        None
    })
}

fn next_token(text: &[u8]) -> (Option<TokenKind>, usize) {
    let run = |from: usize, test: fn(u8) -> bool| {
        from + text[from..].iter().take_while(|byte| test(**byte)).count()
    };
    let through = |from: usize, end: &[u8]| {
        text[from..]
            .windows(end.len())
            .position(|w| w == end)
            .map_or(text.len(), |at| from + at + end.len())
    };
    let quoted = |quote: u8| {
        let mut end = through(1, &[quote]);
        while text.get(end) == Some(&quote) {
            end = through(end + 1, &[quote]);
        }
        end
    };
    let (kind, length) = match text {
        [b' ' | b'\t'..=b'\r', ..] => return (None, 1),
        [0xef, 0xbb, 0xbf, ..] => return (None, 3),
        [b'-', b'-', ..] => return (None, through(2, b"\n")),
        [b'/', b'*', ..] => return (None, through(2, b"*/")),
        [b'\'', ..] => (TokenKind::String, quoted(b'\'')),
        [quote @ (b'"' | b'`'), ..] => (TokenKind::QuotedName, quoted(*quote)),
        [b'[', ..] => (TokenKind::QuotedName, through(1, b"]")),
        [b'x' | b'X', b'\'', ..] => (TokenKind::Blob, through(2, b"'")),
        [b'0', b'x' | b'X', ..] => (TokenKind::Number, run(2, is_name_byte)),
        [b'0'..=b'9', ..] | [b'.', b'0'..=b'9', ..] => (TokenKind::Number, number_len(text)),
        [b'?', ..] => (TokenKind::Parameter, run(1, |byte| byte.is_ascii_digit())),
        [b'$' | b'@' | b':' | b'#', ..] => {
            let mut end = run(1, is_name_byte);
            while text[end..].starts_with(b"::") {
                end = run(end + 2, is_name_byte);
            }
            (
                TokenKind::Parameter,
                if text.get(end) == Some(&b'(') { through(end, b")") } else { end },
            )
        }
        [first, ..] if is_name_byte(*first) => (TokenKind::Word, run(1, is_name_byte)),
        [b'-', b'>', b'>', ..] => (TokenKind::Symbol, 3),
        [b'-' | b'<' | b'>', b'>', ..]
        | [b'<' | b'>' | b'=' | b'!', b'=', ..]
        | [b'<', b'<', ..]
        | [b'|', b'|', ..] => (TokenKind::Symbol, 2),
        _ => (TokenKind::Symbol, 1),
    };
    (Some(kind), length)
}

fn number_len(text: &[u8]) -> usize {
    let digits = |from: usize| {
        from + text[from..].iter().take_while(|byte| matches!(byte, b'0'..=b'9' | b'_')).count()
    };
    let mut end = digits(0);
    if text.get(end) == Some(&b'.') {
        end = digits(end + 1);
    }
    match text[end..] {
        [b'e' | b'E', b'0'..=b'9', ..] => digits(end + 1),
        [b'e' | b'E', b'+' | b'-', b'0'..=b'9', ..] => digits(end + 2),
        _ => end,
    }
}

/// The statements of `sql`, each through its `;`. Fails with whatever follows the last one.
pub fn split(sql: &str) -> Result<Vec<Range<usize>>, Range<usize>> {
    let (mut statements, mut current, mut end) = (Vec::new(), Vec::<Token>::new(), 0);
    for token in tokenize(sql) {
        let is_trigger = current.iter().take(2).any(|t| t.is(sql, "CREATE"))
            && current.iter().take(3).any(|t| t.is(sql, "TRIGGER"));
        let after_body = matches!(&current[..], [.., semicolon, last] if semicolon.is(sql, ";") && last.is(sql, "END"));
        if token.is(sql, ";") && (!is_trigger || after_body) {
            end = token.range.end;
            statements.extend(current.first().map(|first| first.range.start..end));
            current.clear();
        } else {
            current.push(token);
        }
    }
    if sql[end..].trim().is_empty() {
        Ok(statements)
    } else {
        Err(current.last().map_or(end..sql.len(), |last| last.range.clone()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn statements(sql: &str) -> Result<Vec<&str>, &str> {
        split(sql)
            .map(|ranges| ranges.into_iter().map(|range| &sql[range]).collect())
            .map_err(|rest| sql[rest].trim())
    }

    #[test]
    fn a_semicolon_ends_a_statement_only_where_sqlite_says() {
        assert_eq!(
            statements("SELECT ';' -- ;\n; ; /* ; */ SELECT [;];\n"),
            Ok(vec!["SELECT ';' -- ;\n;", "SELECT [;];"])
        );
        let trigger =
            "CREATE TRIGGER t AFTER INSERT ON a BEGIN SELECT CASE WHEN 1 THEN 2 END; END;";
        assert_eq!(statements(trigger), Ok(vec![trigger]));
    }

    #[test]
    fn nothing_may_follow_the_last_semicolon() {
        assert_eq!(statements("SELECT 1; SELECT 2"), Err("2"));
        assert_eq!(statements("SELECT 1; -- done"), Err("-- done"));
    }
}

//! A `sqlparser` dialect with SQLite's own expression grammar.
//!
//! `sqlparser` parses the clauses of a statement. Its operator precedence and its many reserved
//! words belong to other databases, so tokens and expressions are read here instead.

use std::any::TypeId;

use sqlparser::ast::{
    self, BinaryOperator as Op, DataType, Expr, Ident, InTarget, ObjectName, Statement,
    UnaryOperator, Value,
};
use sqlparser::dialect::{Dialect, SQLiteDialect};
use sqlparser::keywords::Keyword;
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::{Token, Word};

use super::tokens::{self, TokenKind};

/// The keywords that shape a statement. Any other word is a name, whatever `sqlparser` thinks.
const KEYWORDS: &str = "ALL AND AS ASC BETWEEN BY CASE CAST COLLATE CROSS DEFAULT DELETE DESC \
    DISTINCT ELSE END ESCAPE EXCEPT EXISTS FILTER FROM FULL GLOB GROUP HAVING IN INDEXED INNER \
    INSERT INTERSECT INTO IS JOIN LEFT LIKE LIMIT MATCH NATURAL NOT NOTHING NOTNULL \
    NULL NULLS OFFSET ON OR ORDER OUTER OVER RECURSIVE REGEXP RETURNING RIGHT SELECT SET THEN \
    UNION UPDATE USING VALUES WHEN WHERE WITH";

/// Words that are keywords only after certain others.
const AFTER: &[(&str, &str)] = &[
    ("ON", "CONFLICT"),
    ("CONFLICT )", "DO"),
    ("OR ;", "REPLACE"),
    ("OR", "ABORT FAIL IGNORE ROLLBACK"),
    ("NULLS", "FIRST LAST"),
];

/// Words that are keywords only within the parentheses that define a window.
const OF_WINDOWS: &str = "CURRENT FOLLOWING GROUPS PARTITION PRECEDING RANGE ROW ROWS UNBOUNDED";

pub fn parse(sql: &str) -> Result<Statement, String> {
    let mut raw: Vec<_> = tokens::tokenize(sql).collect();
    // These words only guide SQLite's plan.
    for at in (1..raw.len().saturating_sub(1)).rev() {
        if raw.get(at + 1).is_some_and(|next| raw[at].is(sql, "MATERIALIZED") && next.is(sql, "("))
        {
            raw.drain(at - usize::from(raw[at - 1].is(sql, "NOT"))..=at);
        }
    }
    let text = |index: usize| raw.get(index).map_or(";", |token| &sql[token.range.clone()]);
    let listed = |list: &str, word: &str| {
        list.split_whitespace().any(|known| known.eq_ignore_ascii_case(word))
    };
    // Whether each open parenthesis is a window's.
    let mut parentheses = Vec::new();
    let convert = |(index, token): (usize, &tokens::Token)| {
        let word = text(index);
        match word {
            "(" => parentheses.push(
                listed("AS OVER", text(index.wrapping_sub(1)))
                    && !listed("SELECT VALUES WITH", text(index + 1)),
            ),
            ")" => drop(parentheses.pop()),
            _ => {}
        }
        let within = |start: usize, end: &str| {
            word[start..].strip_suffix(end).ok_or("a quote is not closed")
        };
        let unquote =
            |quote: &str| within(1, quote).map(|text| text.replace(&quote.repeat(2), quote));
        Ok(match token.kind {
            TokenKind::Word => {
                let follows = |(before, words): &(&str, &str)| {
                    listed(words, word) && listed(before, text(index.wrapping_sub(1)))
                };
                let starts_action =
                    word.eq_ignore_ascii_case("DO") && listed("UPDATE NOTHING", text(index + 1));
                let is_of_window = parentheses.last() == Some(&true) && listed(OF_WINDOWS, word)
                    || listed("WINDOW", word)
                        && listed("AS", text(index + 2))
                        && text(index + 3) == "(";
                match listed(KEYWORDS, word)
                    || AFTER.iter().any(follows)
                    || starts_action
                    || is_of_window
                {
                    true => Token::make_keyword(word),
                    false => Token::Word(Word {
                        value: word.into(),
                        quote_style: None,
                        keyword: Keyword::NoKeyword,
                    }),
                }
            }
            TokenKind::QuotedName if word.starts_with('[') => {
                Token::make_word(within(1, "]")?, Some('['))
            }
            TokenKind::QuotedName => Token::make_word(&unquote(&word[..1])?, word.chars().next()),
            TokenKind::String => Token::SingleQuotedString(unquote("'")?),
            TokenKind::Blob => Token::HexStringLiteral(within(2, "'")?.into()),
            TokenKind::Number => Token::Number(word.replace('_', ""), false),
            TokenKind::Parameter => Token::Placeholder(word.into()),
            TokenKind::Symbol => symbol(word).ok_or_else(|| format!("unexpected `{word}`"))?,
        })
    };
    let tokens = raw.iter().enumerate().map(convert).collect::<Result<_, String>>()?;
    let statements = Parser::new(&Sqlite)
        .with_recursion_limit(200)
        .with_tokens(tokens)
        .parse_statements()
        .map_err(|error| error.to_string())?;
    statements.into_iter().next().ok_or_else(|| "the statement is empty".to_owned())
}

fn symbol(text: &str) -> Option<Token> {
    Some(match text {
        "(" => Token::LParen,
        ")" => Token::RParen,
        "," => Token::Comma,
        "." => Token::Period,
        ";" => Token::SemiColon,
        "+" => Token::Plus,
        "-" => Token::Minus,
        "*" => Token::Mul,
        "/" => Token::Div,
        "%" => Token::Mod,
        "&" => Token::Ampersand,
        "|" => Token::Pipe,
        "~" => Token::Tilde,
        "<<" => Token::ShiftLeft,
        ">>" => Token::ShiftRight,
        "=" | "==" => Token::Eq,
        "!=" | "<>" => Token::Neq,
        "<" => Token::Lt,
        "<=" => Token::LtEq,
        ">" => Token::Gt,
        ">=" => Token::GtEq,
        "||" => Token::StringConcat,
        "->" => Token::Arrow,
        "->>" => Token::LongArrow,
        _ => return None,
    })
}

// SQLite's precedence, loosest first.
const OR: u8 = 1;
const AND: u8 = 2;
const NOT: u8 = 3;
const EQUALITY: u8 = 4;
const ORDERING: u8 = 5;
const BITS: u8 = 7;
const SUM: u8 = 8;
const PRODUCT: u8 = 9;
const CONCATENATION: u8 = 10;
const COLLATE: u8 = 11;
const UNARY: u8 = 12;

fn binary_operator(token: &Token) -> Option<(Op, u8)> {
    Some(match token {
        Token::Word(word) if word.keyword == Keyword::OR => (Op::Or, OR),
        Token::Word(word) if word.keyword == Keyword::AND => (Op::And, AND),
        Token::Eq => (Op::Eq, EQUALITY),
        Token::Neq => (Op::NotEq, EQUALITY),
        Token::Lt => (Op::Lt, ORDERING),
        Token::LtEq => (Op::LtEq, ORDERING),
        Token::Gt => (Op::Gt, ORDERING),
        Token::GtEq => (Op::GtEq, ORDERING),
        Token::Ampersand => (Op::BitwiseAnd, BITS),
        Token::Pipe => (Op::BitwiseOr, BITS),
        Token::ShiftLeft => (Op::PGBitwiseShiftLeft, BITS),
        Token::ShiftRight => (Op::PGBitwiseShiftRight, BITS),
        Token::Plus => (Op::Plus, SUM),
        Token::Minus => (Op::Minus, SUM),
        Token::Mul => (Op::Multiply, PRODUCT),
        Token::Div => (Op::Divide, PRODUCT),
        Token::Mod => (Op::Modulo, PRODUCT),
        Token::StringConcat => (Op::StringConcat, CONCATENATION),
        Token::Arrow => (Op::Arrow, CONCATENATION),
        Token::LongArrow => (Op::LongArrow, CONCATENATION),
        _ => return None,
    })
}

#[derive(Debug)]
struct Sqlite;

impl Dialect for Sqlite {
    fn dialect(&self) -> TypeId {
        TypeId::of::<SQLiteDialect>()
    }

    fn is_identifier_start(&self, ch: char) -> bool {
        SQLiteDialect {}.is_identifier_start(ch)
    }

    fn is_identifier_part(&self, ch: char) -> bool {
        SQLiteDialect {}.is_identifier_part(ch)
    }

    fn parse_statement(&self, parser: &mut Parser) -> Option<Result<Statement, ParserError>> {
        SQLiteDialect {}.parse_statement(parser)
    }

    fn supports_filter_during_aggregation(&self) -> bool {
        true
    }

    fn is_column_alias(&self, keyword: &Keyword, parser: &mut Parser) -> bool {
        // An upsert's ON CONFLICT may follow a SELECT that has no FROM.
        *keyword != Keyword::ON && SQLiteDialect {}.is_column_alias(keyword, parser)
    }

    fn supports_limit_comma(&self) -> bool {
        true
    }

    fn supports_comma_join_constraint(&self) -> bool {
        true
    }

    fn parse_prefix(&self, parser: &mut Parser) -> Option<Result<Expr, ParserError>> {
        Some(prefix(parser))
    }

    fn get_next_precedence(&self, parser: &Parser) -> Option<Result<u8, ParserError>> {
        use Keyword::{BETWEEN, GLOB, IN, IS, LIKE, MATCH, NOTNULL, REGEXP};
        let token = &parser.peek_token_ref().token;
        Some(Ok(match (binary_operator(token), token) {
            (Some((_, precedence)), _) => precedence,
            (_, Token::Word(word)) => match word.keyword {
                Keyword::COLLATE => COLLATE,
                BETWEEN | GLOB | IN | IS | LIKE | MATCH | Keyword::NOT | NOTNULL | REGEXP => {
                    EQUALITY
                }
                _ if is_isnull(token) => EQUALITY,
                _ => 0,
            },
            _ => 0,
        }))
    }

    fn parse_infix(
        &self,
        parser: &mut Parser,
        left: &Expr,
        _: u8,
    ) -> Option<Result<Expr, ParserError>> {
        Some(infix(parser, Box::new(left.clone())))
    }
}

fn is_isnull(token: &Token) -> bool {
    matches!(token, Token::Word(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case("ISNULL"))
}

fn operand(parser: &mut Parser, precedence: u8) -> Result<Box<Expr>, ParserError> {
    parser.parse_subexpr(precedence).map(Box::new)
}

fn starts_query(parser: &Parser) -> bool {
    [Keyword::SELECT, Keyword::WITH, Keyword::VALUES]
        .into_iter()
        .any(|keyword| parser.peek_keyword(keyword))
}

fn closed<T>(parser: &mut Parser, inner: T) -> Result<T, ParserError> {
    parser.expect_token(&Token::RParen).map(|_| inner)
}

fn prefix(parser: &mut Parser) -> Result<Expr, ParserError> {
    let value = |value: Value| Ok(Expr::Value(value.into()));
    let unary = |parser: &mut Parser, op, precedence| {
        Ok(Expr::UnaryOp { op, expr: operand(parser, precedence)? })
    };
    let token = parser.next_token();
    match token.token.clone() {
        Token::Number(text, _) => value(Value::Number(text, false)),
        Token::SingleQuotedString(text) => value(Value::SingleQuotedString(text)),
        Token::HexStringLiteral(hex) => value(Value::HexStringLiteral(hex)),
        Token::Placeholder(spelling) => value(Value::Placeholder(spelling)),
        Token::Minus => unary(parser, UnaryOperator::Minus, UNARY),
        Token::Plus => unary(parser, UnaryOperator::Plus, UNARY),
        Token::Tilde => unary(parser, UnaryOperator::BitwiseNot, UNARY),
        Token::LParen if starts_query(parser) => {
            parser.parse_query().and_then(|query| closed(parser, Expr::Subquery(query)))
        }
        Token::LParen => {
            let mut items = parser.parse_comma_separated(Parser::parse_expr)?;
            closed(
                parser,
                if items.len() == 1 {
                    Expr::Nested(Box::new(items.remove(0)))
                } else {
                    Expr::Tuple(items)
                },
            )
        }
        Token::Word(word) => match word.keyword {
            Keyword::NULL => value(Value::Null),
            Keyword::NOT => unary(parser, UnaryOperator::Not, NOT),
            Keyword::CASE => parser.parse_case_expr(),
            Keyword::EXISTS => parser.parse_exists_expr(false),
            Keyword::CAST => cast(parser),
            _ if parser.peek_token_ref().token == Token::LParen => {
                parser.parse_function(ObjectName::from(word.into_ident(token.span)))
            }
            Keyword::NoKeyword
            | Keyword::END
            | Keyword::DESC
            | Keyword::ASC
            | Keyword::OFFSET
            | Keyword::FILTER
            | Keyword::MATCH => {
                let mut parts = vec![word.into_ident(token.span)];
                while parser.consume_token(&Token::Period) {
                    parts.push(parser.parse_identifier()?);
                }
                Ok(Expr::CompoundIdentifier(parts))
            }
            _ => parser.expected("an expression", token),
        },
        _ => parser.expected("an expression", token),
    }
}

/// SQLite takes any words as a type, and looks only at how they are spelled.
fn cast(parser: &mut Parser) -> Result<Expr, ParserError> {
    parser.expect_token(&Token::LParen)?;
    let expr = operand(parser, 0)?;
    parser.expect_keyword(Keyword::AS)?;
    let (mut name, mut depth) = (String::new(), 1);
    while depth > 0 {
        match parser.next_token().token {
            Token::LParen => depth += 1,
            Token::RParen | Token::EOF => depth -= 1,
            part => name += &format!("{part} "),
        }
    }
    let data_type = DataType::Custom(ObjectName::from(Ident::new(name)), Vec::new());
    Ok(Expr::Cast { kind: ast::CastKind::Cast, expr, data_type, format: None })
}

fn infix(parser: &mut Parser, left: Box<Expr>) -> Result<Expr, ParserError> {
    let negated = parser.parse_keyword(Keyword::NOT);
    let token = parser.next_token();
    if let Some((op, precedence)) = binary_operator(&token.token) {
        return Ok(Expr::BinaryOp { left, op, right: operand(parser, precedence)? });
    }
    let keyword =
        if let Token::Word(word) = &token.token { word.keyword } else { Keyword::NoKeyword };
    Ok(match keyword {
        _ if is_isnull(&token.token) => Expr::IsNull(left),
        Keyword::NULL | Keyword::NOTNULL => Expr::IsNotNull(left),
        Keyword::COLLATE => {
            Expr::Collate { expr: left, collation: parser.parse_object_name(false)? }
        }
        Keyword::IS => {
            let distinct = parser.parse_keyword(Keyword::NOT)
                != parser.parse_keywords(&[Keyword::DISTINCT, Keyword::FROM]);
            let right = operand(parser, EQUALITY)?;
            if distinct {
                Expr::IsDistinctFrom(left, right)
            } else {
                Expr::IsNotDistinctFrom(left, right)
            }
        }
        Keyword::BETWEEN => {
            let low = operand(parser, AND)?;
            parser.expect_keyword(Keyword::AND)?;
            Expr::Between { expr: left, negated, low, high: operand(parser, EQUALITY)? }
        }
        Keyword::IN => {
            if !parser.consume_token(&Token::LParen) {
                // `x IN name` is short for this.
                let all = format!("SELECT * FROM {}", parser.parse_identifier()?);
                let Ok(Statement::Query(query)) = parse(&all) else {
                    return parser.expected("a table", token);
                };
                return Ok(Expr::In {
                    expr: left,
                    target: InTarget::Subquery(query),
                    negated,
                    global: false,
                });
            }
            let target = match starts_query(parser) {
                true => InTarget::Subquery(parser.parse_query()?),
                false => InTarget::List(
                    parser.parse_comma_separated0(Parser::parse_expr, Token::RParen)?,
                ),
            };
            closed(parser, Expr::In { expr: left, target, negated, global: false })?
        }
        Keyword::LIKE => {
            let pattern = operand(parser, EQUALITY)?;
            let escape_char = parser
                .parse_keyword(Keyword::ESCAPE)
                .then(|| operand(parser, EQUALITY))
                .transpose()?;
            Expr::Like { negated, any: false, expr: left, pattern, escape_char }
        }
        Keyword::GLOB => {
            let glob = Expr::BinaryOp { left, op: Op::Glob, right: operand(parser, EQUALITY)? };
            if negated {
                Expr::UnaryOp { op: UnaryOperator::Not, expr: Box::new(glob) }
            } else {
                glob
            }
        }
        _ => return parser.expected("an operator", token),
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_open_quote_is_an_error() {
        for sql in ["SELECT 'é", "SELECT [é", "SELECT \"", "SELECT x'"] {
            assert_eq!(super::parse(sql), Err("a quote is not closed".into()));
        }
    }
}

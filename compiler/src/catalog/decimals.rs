//! Finds the values that are given to decimal functions, and so have to keep their digits.

use flowc_runtime::sql::decimal;

use crate::sql::Token;

pub fn is_decimal_function(sql: &str, token: &Token) -> bool {
    decimal::SCALARS
        .iter()
        .map(|(name, _)| *name)
        .chain([decimal::SUM])
        .any(|name| token.is(sql, name))
}

/// For each token, whether it is the last of a name that is a whole argument of a decimal function.
pub fn decimal_arguments(sql: &str, tokens: &[Token]) -> Vec<bool> {
    let is_at = |at: usize, words: &[&str]| {
        tokens.get(at).is_some_and(|token| words.iter().any(|word| token.is(sql, word)))
    };
    // Whether each open parenthesis is a decimal function's.
    let mut calls = Vec::new();
    let is_argument = |at: usize| {
        if is_at(at, &["("]) {
            calls.push(at > 0 && is_decimal_function(sql, &tokens[at - 1]));
        } else if is_at(at, &[")"]) {
            calls.pop();
        }
        let before = at.wrapping_sub(if is_at(at.wrapping_sub(1), &["."]) { 3 } else { 1 });
        calls.last() == Some(&true) && is_at(before, &["(", ","]) && is_at(at + 1, &[",", ")"])
    };
    (0..tokens.len()).map(is_argument).collect()
}

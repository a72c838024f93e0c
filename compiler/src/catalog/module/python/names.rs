//! Converts a catalog's names to Python identifiers.

const KEYWORDS: &str = "False None True and as assert async await break class continue def del \
    elif else except finally for from global if import in is lambda nonlocal not or pass raise \
    return try while with yield";

/// Python allows fewer characters in identifiers than Rust's `is_alphanumeric` accepts.
fn is_allowed(c: char) -> bool {
    unicode_ident::is_xid_continue(c)
}

pub fn identifier(name: &str) -> String {
    let plain = name.replace(|c| !is_allowed(c), "_");
    match plain.starts_with(|c| c == '_' || unicode_ident::is_xid_start(c)) {
        true if KEYWORDS.split_whitespace().any(|keyword| keyword == plain) => plain + "_",
        true => plain,
        false => format!("_{plain}"),
    }
}

fn words(name: &str) -> impl Iterator<Item = &str> {
    name.split(|c| c == '_' || !is_allowed(c)).filter(|word| !word.is_empty())
}

pub fn pascal_case(name: &str) -> String {
    let capital = |word: &str| {
        let mut letters = word.chars();
        letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).collect::<String>()
    };
    words(name).map(capital).collect()
}

pub fn method_name(transform: &str) -> String {
    let mut broken = String::new();
    for c in transform.chars() {
        if c.is_ascii_uppercase()
            && broken.ends_with(|last: char| last.is_ascii_lowercase() || last.is_ascii_digit())
        {
            broken.push('_');
        }
        broken.push(c);
    }
    identifier(&words(&broken).collect::<Vec<_>>().join("_").to_ascii_lowercase())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_follow_estuarys_rules() {
        assert_eq!(
            ["big-orders", "2nd", "class", "Café", ""].map(identifier),
            ["big_orders", "_2nd", "class_", "Café", "_"]
        );
        assert_eq!(
            ["fromOrders", "from-orders", "fromHTTP2Log"].map(pascal_case),
            ["FromOrders", "FromOrders", "FromHTTP2Log"]
        );
        assert_eq!(
            ["fromOrders", "from--orders", "fromHTTP2Log"].map(method_name),
            ["from_orders", "from_orders", "from_http2_log"]
        );
    }
}

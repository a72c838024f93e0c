//! The forms in which Estuary's capture gives values that PostgreSQL writes in another way.

/// An address always has the length of its prefix.
pub fn address(text: &str) -> String {
    match (text.contains('/'), text.contains(':')) {
        (true, _) => text.into(),
        (false, true) => format!("{text}/128"),
        (false, false) => format!("{text}/32"),
    }
}

/// `1 year 2 mons 04:05:06.5` is `14 mon 04:05:06.500000`. `None` for an infinite one.
pub fn interval(text: &str) -> Option<String> {
    let (mut months, mut days, mut time, mut words) = (0i64, 0i64, "00:00:00", text.split(' '));
    while let Some(word) = words.next() {
        if word.contains(':') {
            time = word.trim_start_matches('+');
            continue;
        }
        let count: i64 = word.parse().ok()?;
        match words.next()?.trim_end_matches('s') {
            "year" => months += 12 * count,
            "mon" => months += count,
            _ => days += count,
        }
    }
    let counts = [(months, "mon"), (days, "day")].into_iter().filter(|(count, _)| *count != 0);
    let time = time
        .split_once('.')
        .map_or(time.into(), |(whole, fraction)| format!("{whole}.{fraction:0<6}"));
    Some(counts.map(|(count, unit)| format!("{count} {unit} ")).chain([time]).collect())
}

/// A range of dates or times, with each bound as `rewrite` gives it.
pub fn range(text: &str, rewrite: impl Fn(&str) -> String) -> String {
    let Some((lower, upper)) = text.split_once(',') else { return text.into() };
    let ((opening, lower), (upper, closing)) = (lower.split_at(1), upper.split_at(upper.len() - 1));
    let [lower, upper] = [lower, upper].map(|bound| {
        if bound.is_empty() { String::new() } else { rewrite(bound.trim_matches('"')) }
    });
    format!("{opening}{lower},{upper}{closing}")
}

/// A time of day, as microseconds since midnight.
pub fn microseconds(text: &str) -> i64 {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let seconds = whole.split(':').fold(0, |sum, part| 60 * sum + part.parse::<i64>().unwrap_or(0));
    seconds * 1_000_000 + format!("{fraction:0<6}").parse::<i64>().unwrap_or(0)
}

/// The length of each dimension of an array, whose text has this `delimiter` between its items.
pub fn dimensions(text: &str, delimiter: char) -> Vec<usize> {
    let text = &text[text.find('{').unwrap_or(0)..];
    let mut lengths =
        vec![1; if text == "{}" { 0 } else { text.chars().take_while(|c| *c == '{').count() }];
    let (mut depth, mut measured, mut is_quoted, mut characters) =
        (0, lengths.len(), false, text.chars());
    // Only the first array at each depth is counted, since the others are as long.
    while let Some(character) = characters.next() {
        match character {
            '\\' => drop(characters.next()),
            '"' => is_quoted = !is_quoted,
            _ if is_quoted => {}
            '{' => depth += 1,
            '}' => (depth, measured) = (depth - 1, measured.min(depth - 1)),
            _ if character == delimiter && depth == measured => lengths[depth - 1] += 1,
            _ => {}
        }
    }
    lengths
}

/// JSON in which each half of a surrogate pair that stands alone is U+FFFD.
pub fn without_lone_surrogates(text: &str) -> String {
    let unit = |escape: &str| u16::from_str_radix(escape.strip_prefix("\\u")?.get(..4)?, 16).ok();
    let (mut mended, mut rest) = (String::new(), text);
    while let Some((before, escape)) = rest.find('\\').map(|at| rest.split_at(at)) {
        let (length, is_alone) = match (unit(escape), escape.get(6..).and_then(unit)) {
            (Some(0xd800..0xdc00), Some(0xdc00..0xe000)) => (12, false),
            (Some(0xd800..0xe000), _) => (6, true),
            _ => (escape.ceil_char_boundary(2), false),
        };
        mended.extend([before, if is_alone { "\\ufffd" } else { &escape[..length] }]);
        rest = &escape[length..];
    }
    mended + rest
}

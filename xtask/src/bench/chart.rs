//! The results as a bar chart. Each group of bars is drawn to the scale of its slowest.

use super::report::rounded;
use super::{Heat, Results};

const CONTENDERS: [(&str, &str); 3] =
    [("flowc", "#0969da"), ("DuckDB", "#d4a72c"), ("The same lambdas on SQLite", "#8c959f")];
const LEFT: usize = 96;
const TOP: usize = 68;
const LONGEST_BAR: f64 = 540.0;
const BAR_HEIGHT: usize = 14;
const GROUP_HEIGHT: usize = 3 * BAR_HEIGHT + 14;

pub fn draw(results: &Results) -> String {
    let heats: Vec<_> = results.each.iter().chain([&results.all]).collect();
    let title = format!("Seconds to replay {} change events on one core", results.events);
    let mut shapes = vec![
        r#"<rect width="100%" height="100%" rx="6" fill="white"/>"#.to_owned(),
        format!(
            r#"<title>{title}</title><text x="16" y="26" font-size="15" font-weight="600">{title}</text>"#
        ),
    ];
    for (index, (name, colour)) in CONTENDERS.iter().enumerate() {
        let x = LEFT + 90 * index;
        shapes.push(format!(r#"<rect x="{x}" y="41" width="12" height="12" fill="{colour}"/>"#));
        shapes.push(format!(r#"<text x="{}" y="51">{name}</text>"#, x + 17));
    }
    for (index, heat) in heats.iter().enumerate() {
        shapes.extend(group(heat, TOP + index * GROUP_HEIGHT));
    }
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"700\" height=\"{}\" font-family=\"sans-serif\" \
         font-size=\"12\" fill=\"#1f2328\">\n{}\n</svg>\n",
        TOP + heats.len() * GROUP_HEIGHT,
        shapes.join("\n")
    )
}

fn group(heat: &Heat, top: usize) -> Vec<String> {
    let times = [heat.flowc[0], heat.duckdb[0], heat.interpreter].map(|cost| cost.seconds);
    let slowest = times.into_iter().fold(0.0, f64::max);
    let mut shapes = vec![format!(r#"<text x="16" y="{}">{}</text>"#, top + 25, heat.label)];
    for (index, (seconds, (_, colour))) in times.into_iter().zip(CONTENDERS).enumerate() {
        let (y, width) = (top + index * BAR_HEIGHT, (LONGEST_BAR * seconds / slowest) as usize);
        shapes.push(format!(
            r#"<rect x="{LEFT}" y="{y}" width="{width}" height="12" fill="{colour}"/>"#
        ));
        shapes.push(format!(
            r#"<text x="{}" y="{}">{}</text>"#,
            LEFT + width + 5,
            y + 10,
            rounded(seconds)
        ));
    }
    shapes
}

//! The results as a bar chart. Each group of bars is drawn to the scale of its slowest.

use super::Results;
use super::report::rounded;

const CONTENDERS: [(&str, &str); 4] = [
    ("flowc", "#0969da"),
    ("DuckDB", "#d4a72c"),
    ("Pathway", "#8250df"),
    ("The same lambdas on SQLite", "#8c959f"),
];
const LEFT: usize = 96;
const LONGEST_BAR: f64 = 540.0;
const BAR_HEIGHT: usize = 12;
const GAP: usize = 12;

struct Chart {
    shapes: Vec<String>,
    /// Where the next heading or group goes.
    top: usize,
}

pub fn draw(results: &Results) -> String {
    let title = format!("Seconds for {} change events on one core", results.events);
    let mut chart = Chart { shapes: Vec::new(), top: 66 };
    chart.shapes.push(format!(
        r#"<title>{title}</title><rect width="100%" height="100%" rx="6" fill="white"/>
<text x="16" y="26" font-size="15" font-weight="600">{title}</text>"#
    ));
    for (index, (name, colour)) in CONTENDERS.iter().enumerate() {
        chart.add_bar([LEFT + 90 * index, 42], 10, colour, name);
    }

    chart.add_heading("The final state");
    // Pathway has no window, and so only the first derivations have all four contenders.
    for (heat, pathway) in results.each.iter().zip(&results.pathway) {
        let costs = [heat.flowc[0], heat.duckdb[0], *pathway, heat.interpreter];
        chart.add_group(heat.label, costs.map(|cost| cost.seconds));
    }
    chart.add_heading("The result after every commit of 10,000 events");
    chart.add_group("Aggregate", results.every_commit.map(|cost| cost.seconds));
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"700\" height=\"{}\" font-family=\"sans-serif\" \
         font-size=\"12\" fill=\"#1f2328\">\n{}\n</svg>\n",
        chart.top,
        chart.shapes.join("\n")
    )
}

impl Chart {
    fn add_heading(&mut self, heading: &str) {
        let y = self.top + GAP;
        self.shapes.push(format!(r#"<text x="16" y="{y}" font-weight="600">{heading}</text>"#));
        self.top += 2 * GAP;
    }

    fn add_group(&mut self, label: &str, times: [f64; 4]) {
        let (slowest, y) = (times.into_iter().fold(0.0, f64::max), self.top + 2 * BAR_HEIGHT + 3);
        self.shapes.push(format!(r#"<text x="16" y="{y}">{label}</text>"#));
        for (seconds, (_, colour)) in times.into_iter().zip(CONTENDERS) {
            let width = (LONGEST_BAR * seconds / slowest) as usize;
            self.add_bar([LEFT, self.top], width, colour, &rounded(seconds));
            self.top += BAR_HEIGHT;
        }
        self.top += GAP;
    }

    fn add_bar(&mut self, [x, y]: [usize; 2], width: usize, colour: &str, label: &str) {
        self.shapes.push(format!(
            r#"<rect x="{x}" y="{y}" width="{width}" height="10" fill="{colour}"/><text x="{}" y="{}">{label}</text>"#,
            x + width + 5,
            y + 9
        ));
    }
}

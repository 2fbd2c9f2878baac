//! Line charts with a logarithmic vertical axis, as inline SVG.

const WIDTH: f64 = 560.0;
const HEIGHT: f64 = 320.0;
const LEFT: f64 = 72.0;
const RIGHT: f64 = WIDTH - 30.0;
const TOP: f64 = 12.0;
const BOTTOM: f64 = HEIGHT - 46.0;
/// The number of colours in the page's style sheet. Further series are dashed.
const COLOURS: usize = 6;

pub struct Series {
    pub name: String,
    pub points: Vec<(f64, f64)>,
}

pub struct Chart {
    pub title: &'static str,
    pub x_title: &'static str,
    /// Positions on the horizontal axis, in rising order, with their labels.
    pub x_ticks: Vec<(f64, String)>,
    pub y_label: fn(f64) -> String,
    pub series: Vec<Series>,
}

pub fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;")
}

/// The round values (1, 2, 5, 10 and so on) that enclose `low..=high`, thinned to fit.
fn y_ticks(low: f64, high: f64) -> Vec<f64> {
    let steps: &[f64] = if high / low > 200.0 { &[1.0] } else { &[1.0, 2.0, 5.0] };
    let all: Vec<f64> =
        (0..16).flat_map(|power| steps.iter().map(move |step| step * 10f64.powi(power))).collect();
    let first = all.iter().rposition(|&tick| tick <= low).unwrap_or(0);
    let last = all.iter().position(|&tick| tick > high);
    all[first..=last.unwrap_or(all.len() - 1)].to_vec()
}

impl Chart {
    /// The chart as HTML, or nothing if there is no line to draw.
    pub fn figure(&self) -> String {
        let [(x_low, _), .., (x_high, _)] = self.x_ticks[..] else {
            return String::new();
        };
        if self.series.is_empty() {
            return String::new();
        }
        let values = self.series.iter().flat_map(|series| &series.points);
        let (low, high) =
            values.fold((f64::MAX, 1.0f64), |(low, high), &(_, y)| (low.min(y.max(1.0)), high.max(y)));
        let ticks = y_ticks(low, high);
        let (y_low, y_high) = (ticks[0], ticks[ticks.len() - 1]);
        let x_at = |x: f64| LEFT + (RIGHT - LEFT) * (x - x_low) / (x_high - x_low);
        let y_at = |y: f64| BOTTOM - (BOTTOM - TOP) * (y.max(1.0) / y_low).log(y_high / y_low);

        let mut svg = String::new();
        for tick in ticks {
            let (y, label, x) = (y_at(tick), (self.y_label)(tick), LEFT - 8.0);
            svg += &format!(
                "<path class='grid' d='M{LEFT} {y:.1}H{RIGHT}'/>\
                 <text x='{x}' y='{y:.1}' dy='4' text-anchor='end'>{label}</text>"
            );
        }
        let below = |x: f64, dy: u32, label: &str| {
            format!("<text x='{x:.1}' y='{BOTTOM}' dy='{dy}' text-anchor='middle'>{label}</text>")
        };
        for (x, label) in &self.x_ticks {
            svg += &below(x_at(*x), 18, label);
        }
        svg += &below((LEFT + RIGHT) / 2.0, 40, self.x_title);

        let mut legend = String::new();
        for (index, series) in self.series.iter().enumerate() {
            let name = escape(&series.name);
            let dashed = if index < COLOURS { "" } else { " dashed" };
            let class = format!("s{}{dashed}", index % COLOURS);
            let (mut line, mut dots) = (String::new(), String::new());
            for &(x, value) in &series.points {
                let (cx, cy, label) = (x_at(x), y_at(value), (self.y_label)(value));
                line += &format!("{cx:.1},{cy:.1} ");
                if self.x_ticks.iter().any(|tick| tick.0 == x) {
                    dots += &format!(
                        "<circle cx='{cx:.1}' cy='{cy:.1}' r='4'><title>{name}: {label}</title></circle>"
                    );
                }
            }
            svg += &format!("<g class='{class}'><polyline points='{line}'/>{dots}</g>");
            legend += &format!("<li><i class='{class}'></i>{name}</li>");
        }
        let title = self.title;
        format!(
            "<figure><figcaption>{title}</figcaption>\
             <svg viewBox='0 0 {WIDTH} {HEIGHT}' role='img' aria-label='{title}'>{svg}</svg>\
             <ul>{legend}</ul></figure>\n"
        )
    }
}

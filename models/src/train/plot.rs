//! A run's history as an SVG picture: the loss, and under it each metric.

use super::Metric;
use super::history::{FIRST_METRIC, History, LOSS};

const WIDTH: f64 = 760.0;
const PANEL: f64 = 270.0;
/// The edges of a panel's plotting area.
const LEFT: f64 = 70.0;
const RIGHT: f64 = WIDTH - 30.0;
const TOP: f64 = 40.0;
const BOTTOM: f64 = PANEL - 42.0;
const BLUE: &str = "#1f6fb2";
const ORANGE: &str = "#c8551b";

pub fn svg<'a>(history: &History, steps: usize, metrics: impl Iterator<Item = &'a Metric>) -> String {
    let losses: Vec<_> = history.of(LOSS).filter(|(_, loss)| loss.is_finite()).collect();
    let mut panels = vec![loss_panel(&losses, steps)];
    panels.extend(
        metrics.zip(FIRST_METRIC..).filter_map(|(metric, series)| metric_panel(history, series, metric, steps)),
    );
    let height = PANEL * panels.len() as f64;
    let place = |(row, panel)| format!("<g transform=\"translate(0 {})\">\n{panel}</g>\n", PANEL * row as f64);
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{WIDTH}\" height=\"{height}\" viewBox=\"0 0 {WIDTH} {height}\" \
         font-family=\"sans-serif\" font-size=\"12\" fill=\"#333\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{}</svg>\n",
        panels.iter().enumerate().map(place).collect::<String>()
    )
}

/// Each logged loss faintly, under the mean of those around it.
fn loss_panel(losses: &[(usize, f64)], steps: usize) -> String {
    let mean_around = |at: usize| {
        let reach = (losses.len() / 80).min(at);
        let near = &losses[at - reach..losses.len().min(at + reach + 1)];
        (losses[at].0, near.iter().map(|(_, loss)| loss).sum::<f64>() / near.len() as f64)
    };
    let means: Vec<_> = (0..losses.len()).map(mean_around).collect();
    let axes = Axes::around(losses, steps);
    axes.frame("training loss") + &axes.line(losses, BLUE, 0.25) + &axes.line(&means, BLUE, 1.0)
}

fn metric_panel(history: &History, series: usize, metric: &Metric, steps: usize) -> Option<String> {
    let (best_step, best) = history.best(series, metric)?;
    let values: Vec<_> = history.of(series).collect();
    let axes = Axes::around(&values, steps);
    let dot = |&(step, value): &(usize, f64)| {
        let (x, y, radius) = (axes.x(step as f64), axes.y(value), if step == best_step { 5 } else { 2 });
        format!("<circle cx=\"{x:.1}\" cy=\"{y:.1}\" r=\"{radius}\" fill=\"{ORANGE}\"/>\n")
    };
    let title = format!("{}: best {best:.4}, at step {best_step}", metric.name());
    Some(axes.frame(&title) + &axes.line(&values, ORANGE, 1.0) + &values.iter().map(dot).collect::<String>())
}

struct Axes {
    steps: f64,
    low: f64,
    high: f64,
}

impl Axes {
    fn around(points: &[(usize, f64)], steps: usize) -> Self {
        let values = points.iter().map(|&(_, value)| value);
        let (low, high) = (values.clone().reduce(f64::min).unwrap_or(0.0), values.reduce(f64::max).unwrap_or(1.0));
        // A flat line still needs a range to lie in.
        let margin = 0.05 * (high - low).max(0.01 * high.abs()).max(1e-6);
        Self { steps: steps as f64, low: low - margin, high: high + margin }
    }

    fn x(&self, step: f64) -> f64 {
        LEFT + (RIGHT - LEFT) * step / self.steps
    }

    fn y(&self, value: f64) -> f64 {
        BOTTOM - (BOTTOM - TOP) * (value - self.low) / (self.high - self.low)
    }

    fn frame(&self, title: &str) -> String {
        let label = |x: f64, y: f64, anchor: &str, text: &str| {
            format!("<text x=\"{x:.1}\" y=\"{y:.1}\" text-anchor=\"{anchor}\">{text}</text>\n")
        };
        let mut frame = format!("<text x=\"{LEFT}\" y=\"{}\" font-size=\"15\">{}</text>\n", TOP - 14.0, escaped(title));
        for (value, text) in ticks(self.low, self.high, 0.0) {
            let y = self.y(value);
            frame += &format!("<path d=\"M{LEFT} {y:.1}H{RIGHT}\" stroke=\"#e4e4e4\"/>\n");
            frame += &label(LEFT - 8.0, y + 4.0, "end", &text);
        }
        for (step, text) in ticks(0.0, self.steps, 1.0) {
            frame += &format!("<path d=\"M{:.1} {BOTTOM}v4\" stroke=\"#888\"/>\n", self.x(step));
            frame += &label(self.x(step), BOTTOM + 18.0, "middle", &text);
        }
        frame += &label((LEFT + RIGHT) / 2.0, BOTTOM + 34.0, "middle", "step");
        frame + &format!("<path d=\"M{LEFT} {BOTTOM}H{RIGHT}\" stroke=\"#888\"/>\n")
    }

    fn line(&self, points: &[(usize, f64)], colour: &str, opacity: f64) -> String {
        let place = |&(step, value): &(usize, f64)| format!("{:.1},{:.1} ", self.x(step as f64), self.y(value));
        format!(
            "<polyline points=\"{}\" fill=\"none\" stroke=\"{colour}\" stroke-opacity=\"{opacity}\" stroke-width=\"1.5\" \
             stroke-linejoin=\"round\"/>\n",
            points.iter().map(place).collect::<String>()
        )
    }
}

/// Up to eight round numbers in a range, at least `finest` apart, each with its text.
fn ticks(low: f64, high: f64, finest: f64) -> impl Iterator<Item = (f64, String)> {
    let least = ((high - low) / 7.0).max(finest);
    let power = 10_f64.powf(least.log10().floor());
    let gap = power * [1.0, 2.0, 5.0].into_iter().find(|factor| factor * power >= least).unwrap_or(10.0);
    let decimals = (-gap.log10().floor()).max(0.0) as usize;
    ((low / gap).ceil() as i64..=(high / gap).floor() as i64).map(move |multiple| {
        let value = multiple as f64 * gap;
        (value, if value.abs() < 1e8 { format!("{value:.decimals$}") } else { format!("{value:.2e}") })
    })
}

fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace(char::is_control, " ")
}

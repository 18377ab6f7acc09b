//! Markdown tables, and the statistics in them.

/// Prints a table's head. The rows follow as they are measured.
pub fn table(title: &str, method: &str, columns: &str) {
    println!("\n### {title}\n\n{method}\n\n| {columns} |\n|{}", "---|".repeat(columns.split('|').count()));
}

macro_rules! row {
    ($($format:tt)*) => { println!("| {} |", format_args!($($format)*)) };
}
pub(crate) use row;

pub fn verdict(target: &str, met: bool) -> String {
    format!("{target}: {}", if met { "met" } else { "**missed**" })
}

/// The cells for a ratio and its target. A cost that noise made negative gives no ratio.
pub fn ratio(ours: f64, theirs: f64, most: f64) -> String {
    match theirs > 0.0 && ours >= 0.0 {
        true => format!("{:.2} | {}", ours / theirs, verdict(&format!("≤ {most}"), ours / theirs <= most)),
        false => format!("none | ≤ {most}"),
    }
}

/// By nearest rank; not a number if there are no values.
pub fn quantile(values: &[f64], share: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let rank = (share * sorted.len() as f64).ceil() as usize;
    sorted.get(rank.saturating_sub(1)).copied().unwrap_or(f64::NAN)
}

pub fn median(values: &[f64]) -> f64 {
    quantile(values, 0.5)
}

/// The median, and half the distance between the quartiles.
pub fn spread(values: &[f64]) -> String {
    format!("{:.2} ± {:.2}", median(values), (quantile(values, 0.75) - quantile(values, 0.25)) / 2.0)
}

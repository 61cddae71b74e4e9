//! A module as a table.

use rustc_hash::FxHashMap;

use super::Module;
use super::cell::TensorSpec;
use super::visitor::{Leaf, walk};

pub fn table(module: &(impl Module + ?Sized)) -> String {
    let mut rows = vec![["name", "tensor", "elements", ""].map(String::from)];
    let mut first_paths = FxHashMap::default();
    let (mut total, mut trainable, mut bytes) = (0, 0, 0);
    walk(module, |path, leaf| {
        let Some(cell) = leaf.cell() else { return };
        let TensorSpec { shape, dtype, .. } = cell.spec();
        let count: usize = shape.iter().product();
        let note = if let Some(first) = first_paths.get(&cell.id) {
            format!("tied to {first}")
        } else {
            first_paths.insert(cell.id, path.to_string());
            bytes += count * dtype.size();
            let is_parameter = matches!(leaf, Leaf::Param(_));
            total += if is_parameter { count } else { 0 };
            trainable += if cell.is_trainable() { count } else { 0 };
            match (is_parameter, cell.is_trainable()) {
                (false, _) => "buffer".into(),
                (true, false) => "frozen".into(),
                (true, true) => String::new(),
            }
        };
        rows.push([path.to_string(), format!("{dtype}{shape:?}"), grouped(count), note]);
    });

    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let [names, tensors, counts] = [0, 1, 2].map(width);
    let mut text = String::new();
    for [name, tensor, count, note] in &rows {
        text += format!("{name:names$}  {tensor:tensors$}  {count:>counts$}  {note}").trim_end();
        text.push('\n');
    }
    let (total, trainable, bytes) = (grouped(total), grouped(trainable), grouped(bytes));
    text + &format!("{total} parameters, {trainable} trainable; {bytes} bytes in all")
}

/// A number with commas between its thousands.
fn grouped(number: usize) -> String {
    if number < 1000 { number.to_string() } else { format!("{},{:03}", grouped(number / 1000), number % 1000) }
}

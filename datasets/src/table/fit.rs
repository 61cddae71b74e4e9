//! Working out what each column holds, and measuring it on the training rows.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::Path;

use tefra::Result;

use super::date::{is_date, order_of};
use super::encoding::{Column, ColumnKind, Exact, places_among, remove_unlabelled};
use super::held_out::{HeldOutBy, SheetColumn};
use super::number::{Notation, Numbers, decimal_of, is_missing, is_missing_word, is_number};
use super::sheet::Sheet;
use super::uninformative::{is_constant, numbers_the_rows};
use crate::messages::{listed, quoted};
use crate::split::Parts;
use crate::{Decimal, Table, TableEncoding, TableOptions, Task};

/// A target of more different whole numbers than this is a quantity, and a column of no more different texts is always
/// one of categories.
const FEW_VALUES: usize = 20;
/// Text with more different values is names or prose, unless the user says otherwise.
const MANY_CATEGORIES: usize = 1000;
const MAX_CATEGORIES: usize = 1 << 16;
const MAX_FEATURES: usize = 1 << 20;
const NOTHING_TO_LEARN_FROM: &str = "there is no column to learn from, beside the target";

/// Every row of a file, in an encoding that is measured on the first of its two parts.
pub fn fit(path: &Path, options: &TableOptions) -> Result<(Table, Parts)> {
    let mut sheet = Sheet::read(path, &options.target, options.reading.encoding, options.memory)?;
    let target = sheet.column(&options.target)?;
    let target_is_numeric = options.task == Some(Task::Numbers) || CellCounts::of(&sheet, &[target])[0].holds_numbers();
    let is_format_1 = options.split.is_format_1;
    remove_unlabelled(&mut sheet, target, |cell| match (target_is_numeric, is_format_1) {
        (true, _) => is_missing(cell),
        (false, true) => cell.is_empty(),
        (false, false) => is_missing_word(cell),
    })?;
    let target_is_numeric = match options.task {
        Some(Task::Classes) => sheet.cells(target).all(is_number),
        _ => target_is_numeric,
    };

    let mut inputs = choose_inputs(&mut sheet, target, options)?;
    let numeric = inputs.iter().filter(|input| input.is_numeric).map(|input| input.place);
    let with_target = Vec::from_iter(numeric.chain(target_is_numeric.then_some(target)));
    let found = decimal_of(&mut sheet, &with_target, options.reading.decimal, None)?;
    let decimal = found.unwrap_or(Decimal::Point);

    let advice = "mend the cell, or say that the target is classes with --task classes";
    let mut reader = Numbers::new(&sheet, target, decimal, None, advice);
    let target_numbers: Option<Vec<f64>> =
        target_is_numeric.then(|| sheet.rows().map(|row| reader.read(row)).collect()).transpose()?;
    let classes = classes_of(&sheet, target, target_numbers.as_deref(), options.task)?;
    drop(target_numbers);
    let (held_out_by, parts) = if is_format_1 {
        let place_of = classes.as_deref().map(|classes| places_among(classes, decimal));
        let label = |cell| place_of.as_ref().and_then(|place_of| place_of(cell)).unwrap_or(0);
        (None, options.split.by_position(&Vec::from_iter(sheet.cells(target).map(label)))?)
    } else {
        leave_out_uninformative(&mut sheet, &mut inputs, options, decimal, classes.is_some())?;
        let source = |place: usize, notation| SheetColumn { name: &sheet.names[place], place, notation };
        let sources = Vec::from_iter(inputs.iter().map(|input| source(input.place, input.dates)));
        let rule = HeldOutBy::suiting(&sheet, &sources, decimal);
        (Some(rule), rule.split(&sheet, &sources, &source(target, None), decimal, options.split)?)
    };
    let train = &parts[0];
    if train.is_empty() {
        return Err(sheet.invalid("every row is held out, so there is none to learn from; hold out a smaller part"));
    }
    let name = sheet.names[target].clone();
    let kind = match classes {
        Some(categories) => ColumnKind::Category { categories },
        None => {
            let input = Input { place: target, is_numeric: true, dates: None };
            measured(&sheet, &[input], decimal, train, is_format_1, 1.0)?.remove(0)
        }
    };
    sheet.notes.push(match &kind {
        ColumnKind::Category { categories } => {
            format!("the target {} is read as the classes {}", quoted(&name), listed(categories))
        }
        ColumnKind::Number { .. } => format!("the target {} is read as a number", quoted(&name)),
    });

    let (numeric, text): (Vec<Input>, Vec<Input>) = inputs.iter().partition(|input| input.is_numeric);
    let if_constant = if is_format_1 { 1.0 } else { 0.0 };
    let mut numbers = measured(&sheet, &numeric, decimal, train, is_format_1, if_constant)?.into_iter();
    let text = Vec::from_iter(text.iter().map(|input| input.place));
    let mut texts = different_texts(&sheet, &text, train.iter().copied()).into_iter();
    let mut columns = Vec::new();
    for Input { place, is_numeric, .. } in inputs {
        let kind = match is_numeric {
            true => numbers.next().expect("each column of numbers is measured"),
            false => categories(&mut sheet, place, texts.next().expect("each column of text is read"))?,
        };
        columns.push(Column { name: sheet.names[place].clone(), kind });
    }
    let encoding = TableEncoding { inputs: columns, target: Column { name, kind }, decimal: found, held_out_by };
    if encoding.features() > MAX_FEATURES {
        return Err(sheet
            .invalid(format_args!("the columns give more than {MAX_FEATURES} inputs; leave some out with --ignore")));
    }
    Ok((encoding.encode(sheet, true, Some(decimal), None)?.0, parts))
}

/// A column to learn from.
#[derive(Clone, Copy)]
struct Input {
    place: usize,
    /// Whether it holds numbers or dates.
    is_numeric: bool,
    dates: Option<Notation>,
}

/// Leaves out row numbers, and what never varies. A column stays if the model would otherwise have none, unless it could
/// give away classes that the file is sorted by.
fn leave_out_uninformative(
    sheet: &mut Sheet,
    inputs: &mut Vec<Input>,
    options: &TableOptions,
    decimal: Decimal,
    has_classes: bool,
) -> Result<()> {
    let kept = options.numeric.iter().map(|name| sheet.column(name)).collect::<Result<HashSet<_>>>()?;
    for at in (0..inputs.len()).rev() {
        let (Input { place, is_numeric, .. }, is_last) = (inputs[at], inputs.len() == 1);
        let may_count = is_numeric && !kept.contains(&place) && (has_classes || !is_last);
        let why = if may_count && numbers_the_rows(sheet, place, decimal, has_classes) {
            "it numbers the rows; --numeric keeps it"
        } else if !is_last && is_constant(sheet, place, decimal) {
            "it is the same in every row"
        } else {
            continue;
        };
        let note = format!("column {} is left out, since {why}", quoted(&sheet.names[place]));
        if is_last {
            return Err(sheet.invalid(format_args!("{NOTHING_TO_LEARN_FROM}; {note}")));
        }
        sheet.notes.push(note);
        inputs.remove(at);
    }
    Ok(())
}

/// What the cells of a column are.
#[derive(Clone, Default)]
struct CellCounts {
    filled: usize,
    /// Those that do not stand for a missing number.
    known: usize,
    numbers: usize,
    dates: usize,
}

impl CellCounts {
    fn of(sheet: &Sheet, columns: &[usize]) -> Vec<Self> {
        let mut all_counts = vec![Self::default(); columns.len()];
        for row in sheet.rows() {
            for (counts, cell) in all_counts.iter_mut().zip(columns.iter().map(|&column| row.cell(column))) {
                let is_known = !is_missing(cell);
                counts.filled += usize::from(!cell.is_empty());
                counts.known += usize::from(is_known);
                let is_numeric = is_known && is_number(cell);
                counts.numbers += usize::from(is_numeric);
                counts.dates += usize::from(!is_numeric && is_date(cell));
            }
        }
        all_counts
    }

    /// Whether most of the column is numbers. The rest are then mistakes, and no reason to make categories of them all.
    fn holds_numbers(&self) -> bool {
        self.numbers * 2 > self.known
    }
}

/// The different cells of each of these columns in these rows, in order; of more than `most`, only one more.
fn different_cells<'a>(
    sheet: &'a Sheet,
    columns: &[usize],
    rows: impl Iterator<Item = usize>,
    most: usize,
) -> Vec<BTreeSet<&'a str>> {
    let mut found = vec![BTreeSet::new(); columns.len()];
    for row in rows.take_while(|_| !columns.is_empty()).map(|row| sheet.row(row)) {
        for (different, &column) in found.iter_mut().zip(columns).filter(|(different, _)| different.len() <= most) {
            different.insert(row.cell(column));
        }
    }
    found
}

/// As [`different_cells`], up to the most categories that a column may have.
fn different_texts(sheet: &Sheet, columns: &[usize], rows: impl Iterator<Item = usize>) -> Vec<Vec<String>> {
    let found = different_cells(sheet, columns, rows, MAX_CATEGORIES);
    found.into_iter().map(|different| different.into_iter().map(String::from).collect()).collect()
}

/// The columns to learn from.
fn choose_inputs(sheet: &mut Sheet, target: usize, options: &TableOptions) -> Result<Vec<Input>> {
    let places = |names: &[String]| names.iter().map(|name| sheet.column(name)).collect::<Result<HashSet<_>>>();
    let (ignored, categorical) = (places(&options.ignored)?, places(&options.categorical)?);
    let (mut inputs, mut text, mut notes) = (Vec::new(), Vec::new(), Vec::new());
    let columns =
        Vec::from_iter((0..sheet.names.len()).filter(|column| *column != target && !ignored.contains(column)));
    let all_counts = CellCounts::of(sheet, &columns);
    let wordy = Vec::from_iter((0..columns.len()).filter(|&at| !all_counts[at].holds_numbers()).map(|at| columns[at]));
    // The empty cell may be among them, and is not counted.
    let different = different_cells(sheet, &wordy, 0..sheet.len(), MANY_CATEGORIES + 1);
    let different = different.into_iter().map(|cells| cells.len() - usize::from(cells.contains("")));
    let different: HashMap<usize, usize> = wordy.into_iter().zip(different).collect();
    for (column, counts) in columns.into_iter().zip(all_counts) {
        let name = &sheet.names[column];
        if name.is_empty() {
            notes.extend(
                (counts.filled > 0).then(|| format!("column {} is left out, since it has no name", column + 1)),
            );
        } else if counts.known == 0 {
            notes.push(format!("column {} is left out, since it is empty", quoted(name)));
        } else if !categorical.contains(&column) && counts.holds_numbers() {
            inputs.push(Input { place: column, is_numeric: true, dates: None });
        } else if !categorical.contains(&column) && counts.dates * 2 > counts.known && !options.split.is_format_1 {
            let dates = Some(Notation::Date(order_of(sheet, column, None)?));
            inputs.push(Input { place: column, is_numeric: true, dates });
            notes.push(format!("column {} is read as dates", quoted(name)));
        } else {
            let different = if categorical.contains(&column) { 0 } else { different[&column] };
            if different > MANY_CATEGORIES || different > FEW_VALUES && different * 2 > counts.filled {
                let count =
                    if different > MANY_CATEGORIES { format!("over {MANY_CATEGORIES}") } else { different.to_string() };
                let why = format!("it is text with {count} different values; --categorical keeps it");
                notes.push(format!("column {} is left out, since {why}", quoted(name)));
            } else {
                inputs.push(Input { place: column, is_numeric: false, dates: None });
                text.push(name);
            }
        }
    }
    notes.extend((!text.is_empty()).then(|| format!("these columns are read as categories: {}", listed(text))));
    if inputs.is_empty() {
        notes.insert(0, NOTHING_TO_LEARN_FROM.into());
        return Err(sheet.invalid(notes.join("; ")));
    }
    sheet.notes.extend(notes);
    Ok(inputs)
}

/// The target's classes, unless it is a quantity. Numbers are in their own order, and `1.0` is `1`.
pub fn classes_of(
    sheet: &Sheet,
    target: usize,
    numbers: Option<&[f64]>,
    task: Option<Task>,
) -> Result<Option<Vec<String>>> {
    let (rows, name) = (sheet.len(), quoted(&sheet.names[target]));
    let classes = match numbers {
        Some(numbers) => {
            let mut different = numbers.to_vec();
            different.sort_by(f64::total_cmp);
            different.dedup();
            let are_few =
                different.len() <= FEW_VALUES.min(rows / 2) && different.iter().all(|number| number.fract() == 0.0);
            if !task.map_or(are_few, |task| task == Task::Classes) {
                return Ok(None);
            }
            Vec::from_iter(different.iter().take(MAX_CATEGORIES + 1).map(f64::to_string))
        }
        None => different_texts(sheet, &[target], 0..rows).remove(0),
    };
    let count = classes.len();
    let cause = match count {
        1 => format!("every row has {} in column {name}; expected two or more classes", quoted(&classes[0])),
        _ if count > MAX_CATEGORIES => format!("column {name} has more than {MAX_CATEGORIES} classes"),
        _ if task.is_none() && count > FEW_VALUES.max(rows / 2) => {
            let first = quoted(sheet.row(0).cell(target));
            format!(
                "column {name} has {count} different texts in {rows} rows, such as {first}; \
                 write plain numbers, or confirm with --task classes"
            )
        }
        _ => return Ok(Some(classes)),
    };
    Err(sheet.invalid(cause))
}

/// The sums of a column's known numbers.
#[derive(Clone, Default)]
struct ColumnSums {
    count: usize,
    sum: f64,
    squares: f64,
    first: Option<f64>,
    varies: bool,
}

impl ColumnSums {
    fn mean(&self) -> f64 {
        self.sum / self.count.max(1) as f64
    }
}

/// Measures columns of numbers on the training rows, and checks the cells of all rows. One that never varies there
/// gets the deviation `if_constant`.
fn measured(
    sheet: &Sheet,
    columns: &[Input],
    decimal: Decimal,
    train: &[usize],
    is_format_1: bool,
    if_constant: f64,
) -> Result<Vec<ColumnKind>> {
    let advice = "mend the cell, or name the column in --ignore or --categorical";
    let mut readers =
        Vec::from_iter(columns.iter().map(|column| Numbers::new(sheet, column.place, decimal, column.dates, advice)));
    let (mut moments, mut trained) = (vec![ColumnSums::default(); columns.len()], train.iter().peekable());
    for (place, row) in sheet.rows().enumerate() {
        let is_trained = trained.next_if_eq(&&place).is_some();
        for (reader, moments) in readers.iter_mut().zip(&mut moments) {
            let number = reader.read(row)?;
            if is_trained && !number.is_nan() {
                moments.count += 1;
                moments.sum += number;
                moments.varies |= *moments.first.get_or_insert(number) != number;
            }
        }
    }
    for row in train.iter().map(|&row| sheet.row(row)) {
        for (reader, moments) in readers.iter_mut().zip(&mut moments) {
            let number = reader.read(row)?;
            moments.squares += if number.is_nan() { 0.0 } else { (number - moments.mean()).powi(2) };
        }
    }
    let kind = |(moments, reader): (ColumnSums, Numbers)| {
        let deviation = (moments.squares / moments.count.max(1) as f64).sqrt();
        ColumnKind::Number {
            mean: Exact(moments.mean()),
            deviation: Exact(if moments.varies && deviation > 0.0 { deviation } else { if_constant }),
            flags_missing: moments.count < train.len(),
            notation: (!is_format_1).then(|| reader.notation()),
        }
    };
    Ok(moments.into_iter().zip(readers).map(kind).collect())
}

fn categories(sheet: &mut Sheet, column: usize, categories: Vec<String>) -> Result<ColumnKind> {
    let name = quoted(&sheet.names[column]);
    if categories.len() > MAX_CATEGORIES {
        return Err(sheet.invalid(format_args!("column {name} has more than {MAX_CATEGORIES} categories")));
    }
    let mut seen = HashMap::new();
    if let Some((one, other)) =
        categories.iter().find_map(|category| Some((seen.insert(category.to_lowercase(), category)?, category)))
    {
        sheet.notes.push(format!("in column {name}, {} and {} are different categories", quoted(one), quoted(other)));
    }
    Ok(ColumnKind::Category { categories })
}

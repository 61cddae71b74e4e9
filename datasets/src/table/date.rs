//! Dates and times as spreadsheets write them.

use chrono::{Datelike, FixedOffset, NaiveDate, NaiveTime, Timelike};
use serde::{Deserialize, Serialize};
use tefra::Result;

use super::sheet::Sheet;
use crate::messages::quoted;

const SECONDS_IN_A_DAY: f64 = 86_400.0;
/// The forms that can be read in only one way.
const PLAIN: [&str; 8] =
    ["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d %B %Y", "%B %d, %Y", "%B %d %Y", "%d-%B-%Y", "%d-%B-%y"];
const DAY_FIRST: [&str; 4] = ["%d/%m/%Y", "%d.%m.%Y", "%d-%m-%Y", "%d/%m/%y"];
const MONTH_FIRST: [&str; 4] = ["%m/%d/%Y", "%m.%d.%Y", "%m-%d-%Y", "%m/%d/%y"];
const TIMES: [&str; 4] = ["%I:%M:%S %p", "%I:%M %p", "%H:%M:%S%.f", "%H:%M"];

/// Which comes first in `01/02/2024`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DateOrder {
    DayFirst,
    MonthFirst,
}

/// The days from the start of the common era to a date, which may have a time and a zone. `2024-03` is that month's first.
pub fn days(cell: &str, order: DateOrder) -> Option<f64> {
    if !(6..=48).contains(&cell.len()) || !cell.contains(|character: char| character.is_ascii_digit()) {
        return None;
    }
    let in_form = |cell: &str, form: &str| {
        let (date, time) = NaiveDate::parse_and_remainder(cell, form).ok().filter(|(date, _)| date.year() >= 1000)?;
        Some(f64::from(date.num_days_from_ce()) + seconds(time)? / SECONDS_IN_A_DAY)
    };
    let ordered = if order == DateOrder::DayFirst { &DAY_FIRST } else { &MONTH_FIRST };
    let whole = PLAIN.iter().chain(ordered).find_map(|form| in_form(cell, form));
    whole.or_else(|| (cell.len() == 7).then(|| in_form(&format!("{cell}-01"), PLAIN[0]))?)
}

/// The seconds from midnight, in UTC if there is a zone, of what follows a date.
fn seconds(text: &str) -> Option<f64> {
    if text.is_empty() {
        return Some(0.0);
    }
    let text = text.strip_prefix(['T', ' ', ','])?.trim_start();
    let (time, zone) = TIMES.iter().find_map(|form| NaiveTime::parse_and_remainder(text, form).ok())?;
    let offset = match zone.trim_start() {
        "" | "Z" | "UTC" => 0,
        zone => zone.parse::<FixedOffset>().ok()?.local_minus_utc(),
    };
    Some(f64::from(time.num_seconds_from_midnight()) + f64::from(time.nanosecond()) / 1e9 - f64::from(offset))
}

pub fn is_date(cell: &str) -> bool {
    days(cell, DateOrder::DayFirst).or_else(|| days(cell, DateOrder::MonthFirst)).is_some()
}

/// The order that all of a column's dates agree with. There is none if no date depends on it. `usual` settles a column in
/// which every date can be read both ways.
pub fn order_of(sheet: &Sheet, column: usize, usual: Option<DateOrder>) -> Result<Option<DateOrder>> {
    let (mut telling, mut doubtful) = (None, None);
    for row in sheet.rows() {
        let order = match [DateOrder::DayFirst, DateOrder::MonthFirst].map(|order| days(row.cell(column), order)) {
            [Some(_), None] => DateOrder::DayFirst,
            [None, Some(_)] => DateOrder::MonthFirst,
            [one, other] => {
                doubtful = doubtful.or((one != other).then_some(row));
                continue;
            }
        };
        let (earlier, first) = *telling.get_or_insert((order, row));
        if earlier != order {
            let (cell, line) = (quoted(first.cell(column)), first.line);
            let cause =
                format!("has day and month in another order than {cell} on line {line}; write all dates in one way");
            return Err(sheet.invalid_cell(row, column, cause));
        }
    }
    match (telling.map(|(order, _)| order).or(usual), doubtful) {
        (None, Some(row)) => {
            let cause =
                "could have the day or the month first; write dates as 2024-01-31, or name the column in --ignore";
            Err(sheet.invalid_cell(row, column, cause))
        }
        (order, _) => Ok(order),
    }
}

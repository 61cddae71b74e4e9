//! Enables a kernel's timer marks. `glsl/lib/timers.glsl` describes the records that it then writes.

use tefra_plan::{BackendError, GpuLimits, SizeMode, Step};

use crate::template::{fill, glsl};
use crate::{Parameter, Shader};

/// The shader clocks that a timed kernel reads: at least one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Clocks {
    /// Whether regions are timed by the subgroup's clock, and not by the device's.
    pub subgroup: bool,
    /// Whether there is a clock for the whole device, which also tells when each workgroup ran.
    pub device: bool,
}

/// What a timed kernel writes at [`Parameter::Timers`]: a record for each workgroup.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Records {
    /// The names in its marks. With none, the kernel is as it always is, and writes nothing.
    pub regions: Vec<String>,
    /// The number of workgroups.
    pub workgroups: usize,
    /// Their size.
    pub invocations: usize,
}

impl Records {
    /// The words of a record before its first region.
    pub const HEADER_WORDS: usize = 4;
    /// The words of each region.
    pub const REGION_WORDS: usize = 9;

    /// The words of one record.
    pub fn words(&self) -> usize {
        Self::HEADER_WORDS + Self::REGION_WORDS * self.regions.len()
    }

    /// The size of all records.
    pub fn bytes(&self) -> usize {
        if self.regions.is_empty() { 0 } else { 4 * self.words() * self.workgroups }
    }
}

/// The names in a text's marks, each once. One in a comment or a dead branch is never entered, which does no harm.
fn regions(text: &str) -> Vec<String> {
    let mut names = Vec::<String>::new();
    for after in text.split("TIMER_ST").skip(1) {
        let argument = after.strip_prefix("ART").or(after.strip_prefix("OP")).and_then(|rest| {
            let (name, _) = rest.trim_start().strip_prefix('(')?.split_once(')')?;
            Some(name.trim())
        });
        let is_new = |name: &&str| !name.is_empty() && !names.iter().any(|other| other == name);
        let is_word = |name: &&str| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        names.extend(argument.filter(is_word).filter(is_new).map(String::from));
    }
    names
}

/// As [`crate::shader`], with its marks on.
pub fn timed_shader(
    step: &Step,
    limits: &GpuLimits,
    sizes: SizeMode,
    clocks: Clocks,
) -> Result<(Shader, Records), BackendError> {
    const MAIN: &str = "void main()";
    let (mut source, dispatch) = crate::glsl::print(step, limits, sizes)?;
    let records =
        Records { regions: regions(&source.text), workgroups: dispatch.workgroups, invocations: dispatch.threads };
    if !records.regions.is_empty() {
        let address = source.parameter(Parameter::Timers);
        source.define("TIMER_RECORDS", address);
        source.define("TIMER_SUBGROUP_CLOCK", u8::from(clocks.subgroup));
        source.define("TIMER_DEVICE_CLOCK", u8::from(clocks.device));

        let (before, after) = source.text.rsplit_once(MAIN).expect("every kernel has a `main`");
        let each = |line: fn(usize, &str) -> String| {
            let lines = records.regions.iter().enumerate().map(|(number, name)| line(number, name));
            lines.collect::<Vec<_>>().join("\n")
        };
        let timers = each(|_, name| format!("TimerSums timer_of_{name} = TIMER_IDLE;"));
        let publish = each(|number, name| {
            let word = Records::HEADER_WORDS + number * Records::REGION_WORDS;
            format!("timer_publish(timer_record + {word}u, timer_of_{name});")
        });
        let words = format!("{}u", records.words());
        let library = fill(glsl!("lib/timers.glsl"), &[("timers", &timers)]);
        let main = fill(glsl!("include/timed_main.glsl"), &[("words", &words), ("publish", &publish)]);
        source.text = format!("{library}{before}void timed_main(){after}\n{main}");
    }
    Ok((source.finish(dispatch)?, records))
}

/// The source of the kernel that calibrates the device's clock, or the subgroup's. Its one parameter is an address.
pub fn clock_shader(device_wide: bool) -> String {
    let [extension, clock] = match device_wide {
        true => ["GL_EXT_shader_realtime_clock", "clockRealtime2x32EXT"],
        false => ["GL_ARB_shader_clock", "clock2x32ARB"],
    };
    format!("#version 460\n{}", fill(glsl!("clock.comp"), &[("extension", extension), ("clock", clock)]))
}

#[cfg(test)]
mod tests {
    #[test]
    fn regions_are_found_in_the_order_of_their_first_marks() {
        let text = "TIMER_START (b); TIMER_START( a_1 ); TIMER_STOP(b); TIMER_STOP(c) TIMER_START(d e) TIMER_STATE(f)";
        assert_eq!(super::regions(text), ["b", "a_1", "c"]);
    }
}

//! `--profile` and the flags that go with it.

use std::path::{Path, PathBuf};

use clap::Args;
use serde_json::json;
use tefra::profile::{self, Format, Options, Session};
use tefra::{Device, Result};
use tefra_files::OutputKind;
use tefra_models::flags::at_least_one;

use crate::options::check_output;
use crate::output::{Report, labelled};

/// The flags of every command that can be profiled. Each implies `--profile`.
#[derive(Args)]
#[command(next_help_heading = "Profiling")]
pub struct ProfileOptions {
    /// Say where the time went, and why. Each flag below implies it
    #[arg(long)]
    profile: bool,

    /// Run dispatches one at a time: on a GPU, exact figures for each kernel and a slower whole
    #[arg(long)]
    profile_isolated: bool,

    /// Keep the last N submissions, uploads and reads among them [default: 4096]
    #[arg(long, value_name = "N", value_parser = at_least_one)]
    profile_window: Option<usize>,

    /// Write the profile as one HTML page, with a timeline, tables and a roofline plot
    #[arg(long, value_name = "FILE")]
    profile_html: Option<PathBuf>,

    /// Write the profile as a timeline that Perfetto opens
    #[arg(long, value_name = "FILE")]
    profile_perfetto: Option<PathBuf>,
}

fn kind_of(format: Format) -> OutputKind {
    if format == Format::Html { OutputKind::Page } else { OutputKind::Timeline }
}

impl ProfileOptions {
    fn files(&self) -> impl Iterator<Item = (Format, &Path)> {
        let files = [(Format::Html, &self.profile_html), (Format::Perfetto, &self.profile_perfetto)];
        files.into_iter().filter_map(|(format, path)| Some((format, path.as_deref()?)))
    }

    /// Starts profiling, if a flag asks for it.
    #[track_caller]
    pub fn start(&self, device: &Device) -> Result<Option<Session>> {
        if !(self.profile || self.profile_isolated || self.profile_window.is_some() || self.files().next().is_some()) {
            return Ok(None);
        }
        self.files().try_for_each(|(format, path)| check_output(path, kind_of(format)))?;
        let window = self.profile_window.unwrap_or(Options::DEFAULT_WINDOW);
        Options::new().window(window).isolated(self.profile_isolated).start(device).map(Some)
    }

    /// Adds a profile to a command's result, and writes its files. One that cannot be written fails the command, which
    /// still prints its result.
    pub fn attach(&self, profile: Option<profile::Report>, report: &mut Report) {
        let Some(profile) = profile else { return };
        report.text = format!("{profile}\n{}", report.text);
        report.json["profile"] = json!(profile);
        for (format, path) in self.files() {
            // The run itself may have written there since.
            match check_output(path, kind_of(format)).and_then(|()| Ok(profile.save(format, path)?)) {
                Ok(()) => report.text += &format!("\n{}", labelled("profile", path.display())),
                Err(error) => report.fail(error),
            }
        }
    }
}

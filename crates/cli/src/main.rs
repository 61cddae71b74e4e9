//! The `tefra` command. Each subcommand has a file, which parses its flags, calls the libraries and returns a
//! [`Report`](output::Report); it knows nothing that a script could not.

mod baseline;
mod bench;
mod completions;
mod devices;
mod doctor;
mod embed;
mod eval;
mod export;
mod generate;
mod machine;
mod machine_options;
mod metrics;
mod options;
mod output;
mod predict;
mod profile;
mod quantize;
mod ranks;
mod record;
mod results;
mod run;
mod trace;
mod train;
mod transcribe;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::output::Failure;

/// Deep learning on any Vulkan GPU or a plain CPU.
#[derive(Parser)]
#[command(name = "tefra", version, after_help = "Example:\n  tefra train cnn")]
struct Cli {
    #[command(subcommand)]
    command: Command,

    /// Print one JSON object on standard output, in place of text
    #[arg(long, global = true, display_order = 100)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    Train(Box<train::Arguments>),
    Eval(eval::Arguments),
    Predict(predict::Arguments),
    Embed(embed::Arguments),
    Transcribe(transcribe::Arguments),
    Generate(generate::Arguments),
    Quantize(quantize::Arguments),
    Export(export::Arguments),
    Run(run::Arguments),
    Bench(bench::Arguments),
    Devices(devices::Arguments),
    Doctor(doctor::Arguments),
    Trace(trace::Arguments),
    Machine(machine::Arguments),
    Metrics(metrics::Arguments),
    Completions(completions::Arguments),
}

fn main() -> ExitCode {
    let Cli { command, json: as_json } = Cli::parse();
    if let Err(error) = show_warnings() {
        return output::finish(Err(Failure::Usage(error.to_string())), as_json);
    }
    let outcome = match command {
        Command::Train(arguments) => return ranks::run(as_json, |world| train::run(*arguments, world)),
        Command::Eval(arguments) => eval::run(arguments),
        Command::Predict(arguments) => predict::run(arguments, as_json),
        Command::Embed(arguments) => embed::run(arguments, as_json),
        Command::Transcribe(arguments) => transcribe::run(arguments),
        Command::Generate(arguments) => generate::run(arguments, as_json),
        Command::Quantize(arguments) => quantize::run(arguments),
        Command::Export(arguments) => export::run(arguments),
        Command::Run(arguments) => run::run(arguments),
        Command::Bench(arguments) => bench::run(arguments),
        Command::Devices(arguments) => devices::run(arguments),
        Command::Doctor(arguments) => doctor::run(arguments),
        Command::Machine(arguments) => machine::run(arguments),
        Command::Trace(arguments) => trace::run(arguments),
        Command::Metrics(arguments) => metrics::run(arguments),
        Command::Completions(arguments) => completions::run(arguments, Cli::command()),
    };
    output::finish(outcome, as_json)
}

/// The libraries are silent unless asked, but the command shows warnings unless `TEFRA_LOG` says otherwise.
fn show_warnings() -> tefra::Result<()> {
    let is_chosen = std::env::var_os("TEFRA_LOG").is_some_and(|level| !level.is_empty());
    tefra::log::set_level(if is_chosen { tefra::log::level()? } else { tefra::log::Level::Warn })
}

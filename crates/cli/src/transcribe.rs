//! `tefra transcribe`.

use std::path::PathBuf;

use clap::Args;
use serde_json::json;
use tefra_datasets::Audio;
use tefra_models::{Segment, Transcript};

use crate::options::ModelOptions;
use crate::output::{Outcome, Report};
use crate::results::Progress;

/// Write down what is said in recordings
#[derive(Args)]
#[command(after_help = "Examples:\n  tefra transcribe hf:openai/whisper-tiny talk.flac\n  \
                        tefra transcribe hf:openai/whisper-small interview.mp3 --language de --timestamps")]
pub struct Arguments {
    #[command(flatten)]
    model: ModelOptions,

    /// WAV, FLAC, MP3 or Ogg Vorbis files, of up to 24 hours
    #[arg(value_name = "AUDIO", required = true)]
    recordings: Vec<PathBuf>,

    /// Their language, such as de or german [default: found for each]
    #[arg(long, value_name = "L")]
    language: Option<String>,

    /// Print a line for each segment, with its times in seconds
    #[arg(long)]
    timestamps: bool,
}

/// A file that cannot be read fails the command, but the others are still transcribed: they may have taken hours.
pub fn run(arguments: Arguments) -> Outcome {
    let model = arguments.model.open()?;
    let (rate, has_several) = (model.log_mel()?.rate, arguments.recordings.len() > 1);
    let (mut progress, mut texts, mut results, mut errors) = (Progress::new(), Vec::new(), Vec::new(), Vec::new());
    for path in &arguments.recordings {
        let name = path.to_string_lossy();
        let audio = match Audio::open(path, rate) {
            Err(error) if has_several => {
                results.push(json!({ "input": name, "error": error.to_string() }));
                errors.push(error);
                continue;
            }
            audio => audio?,
        };
        let show = |done: f64| progress.show(|| format!("{done:.0} of {:.0} s of {name}", audio.seconds()));
        let Transcript { text, language, segments, notes, .. } =
            model.transcribe_with(&audio, arguments.language.as_deref(), show)?;
        progress.notes(&Vec::from_iter(notes.iter().map(|note| format!("{name}: {note}"))));

        let line = |Segment { start, end, text, .. }: &Segment| format!("{start:8.2} {end:8.2}  {text}");
        texts.extend(has_several.then(|| format!("{}{name}:", if texts.is_empty() { "" } else { "\n" })));
        texts.extend(if arguments.timestamps { segments.iter().map(line).collect() } else { vec![text.clone()] });
        let object = |Segment { start, end, text, .. }: &Segment| json!({ "start": start, "end": end, "text": text });
        let segments = Vec::from_iter(segments.iter().map(object));
        results.push(json!({ "input": name, "text": text, "language": language, "seconds": audio.seconds(), "segments": segments }));
    }
    drop(progress);
    let mut report = Report::new(texts.join("\n"), json!({ "device": model.device().to_string(), "results": results }));
    errors.into_iter().for_each(|error| report.fail(error));
    Ok(report)
}

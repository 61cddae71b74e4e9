//! Recordings and Whisper, against what `peers/tiny_encoders.py` had `transformers` compute.

use serde_json::json;
use tefra_datasets::Audio;
use tefra_models::{Inputs, Part, QuantizeOptions};

use super::encoders::reference;
use super::*;

const RATE: usize = 16_000;

fn chirp(samples: usize) -> Audio {
    let sample = |time: f64| ((900.0 * time * time + 700.0 * time).sin() * (3.0 * time).sin() / 2.0) as f32;
    Audio::new((0..samples).map(|at| sample(at as f64 / RATE as f64)).collect(), RATE)
}

/// One channel of 16 bits.
fn wav(samples: &[f32], rate: u32) -> Vec<u8> {
    let bytes = 2 * samples.len() as u32;
    let numbers = |numbers: &[u32]| Vec::from_iter(numbers.iter().flat_map(|number| number.to_le_bytes()));
    let format = numbers(&[16, 0x1_0001, rate, 2 * rate, 0x10_0002]);
    let data = Vec::from_iter(samples.iter().flat_map(|sample| ((sample * 32767.0) as i16).to_le_bytes()));
    [b"RIFF", &numbers(&[36 + bytes])[..], b"WAVEfmt ", &format, b"data", &numbers(&[bytes]), &data].concat()
}

fn tone(hertz: f64, samples: usize, rate: usize) -> Vec<f32> {
    (0..samples).map(|at| (0.3 * (std::f64::consts::TAU * hertz * at as f64 / rate as f64).sin()) as f32).collect()
}

#[test]
fn every_format_rate_and_number_of_channels_gives_the_same_samples() {
    let want = Vec::from_iter(tone(440.0, RATE / 2, RATE).into_iter().map(f64::from));
    for name in ["tone.wav", "tone.flac", "tone.mp3", "tone.ogg"] {
        let audio = Audio::open(tiny_folder("recordings").join(name), RATE).unwrap();
        assert_eq!(audio.samples().len(), want.len(), "{name}");
        // The filter's delay is taken out to the nearest sample, in which this tone changes by 0.05.
        assert_within(0.06, &audio.samples()[400..7600], &want[400..7600]);
    }
}

#[test]
fn what_the_lower_rate_cannot_hold_is_filtered_out() {
    let folder = tempfile::tempdir().unwrap();
    let audio = Audio::open(written(&folder, "high.wav", wav(&tone(11_000.0, 48_000, 48_000), 48_000)), RATE).unwrap();
    assert!(audio.samples()[400..15_600].iter().all(|sample| sample.abs() < 1e-3));
}

#[test]
fn a_damaged_recording_is_an_error_that_names_it() {
    let folder = tempfile::tempdir().unwrap();
    let original = |name: &str| fs::read(tiny_folder("recordings").join(name)).unwrap();
    let flipped = |name: &str| {
        let mut contents = original(name);
        let late = contents.len() * 3 / 4;
        contents[late] ^= 1;
        contents
    };
    for (name, contents, words) in [
        ("empty.wav", Vec::new(), "expected WAV, FLAC, MP3 or Ogg"),
        ("text.mp3", b"not audio".to_vec(), "expected WAV, FLAC, MP3 or Ogg"),
        ("none.wav", wav(&[], 16_000), "no samples"),
        ("slow.wav", wav(&[0.0; 9], 5), "5 Hz"),
        ("cut.wav", original("tone.wav")[..6000].to_vec(), "cut short"),
        ("cut.flac", original("tone.flac")[..6000].to_vec(), "cut short"),
        ("cut.mp3", original("tone.mp3")[..2500].to_vec(), "cut short"),
        ("cut.ogg", original("pages.ogg")[..original("pages.ogg").len() - 9].to_vec(), "cut short"),
        ("flipped.flac", flipped("tone.flac"), "damaged"),
        ("flipped.ogg", flipped("pages.ogg"), "damaged"),
        ("opus.ogg", original("opus.ogg"), "Opus"),
    ] {
        assert_says(Audio::open(written(&folder, name, contents), RATE), &[name, words]);
    }
}

#[test]
fn joined_files_a_missing_header_and_a_tag_lose_no_samples() {
    let (folder, original) =
        (tempfile::tempdir().unwrap(), |name: &str| fs::read(tiny_folder("recordings").join(name)).unwrap());
    let mp3 = original("tone.mp3");
    let second_frame = 1 + mp3[1..].windows(2).position(|bytes| bytes == &mp3[..2]).unwrap();
    for (name, contents, seconds) in [
        ("two.mp3", mp3.repeat(2), 1.0),
        ("bare.mp3", mp3[second_frame..].repeat(3), 1.5),
        ("two.ogg", original("tone.ogg").repeat(2), 1.0),
        ("tag.flac", [&original("tone.flac"), &b"TAG"[..], &[0; 125]].concat(), 0.5),
    ] {
        // Where no header counts an encoder's padding, it stays.
        let found = Audio::open(written(&folder, name, contents), RATE).unwrap().seconds();
        assert!((seconds..1.15 * seconds).contains(&found), "{name}: {found}");
    }
}

#[test]
fn a_wav_file_that_was_written_to_a_pipe_is_read_whole() {
    let mut file = wav(&tone(440.0, 9000, RATE), 16_000);
    [4, 40].into_iter().for_each(|at| file[at..at + 4].fill(0xff));
    assert_eq!(Audio::open(written(&tempfile::tempdir().unwrap(), "a.wav", file), RATE).unwrap().samples().len(), 9000);
}

#[test]
fn whisper_gives_the_spectrograms_logits_and_gradients_of_transformers() {
    let (model, want) = (tiny_on_the_device_under_test("whisper"), reference("whisper"));
    let (log_mel, device, long) = (model.log_mel().unwrap(), model.device(), chirp(70_000));
    let peak = log_mel.peak(&long, &device).unwrap();
    let windows = [0..1, 1..300, 300..437].map(|frames| log_mel.window(&long, frames, peak, &device));
    assert_sketch(&Tensor::cat(windows, 2), &want["long_spectrogram"]);

    let spectrogram = log_mel.apply(&Tensor::from_slice(chirp(12_000).samples(), [1, 12_000], &device).pad([0, 4000]));
    assert_sketch(&spectrogram, &want["short_spectrogram"]);
    let ids = Tensor::from_slice(&[28_i64, 30, 5, 27, 9], [1, 5], &device);
    assert_logits_and_gradients(
        &model,
        &model.forward_with(Inputs::new(&spectrogram).with("decoder_ids", &ids)),
        &want,
    );
}

#[test]
fn whisper_gives_the_text_and_segments_of_transformers_in_a_found_or_given_language() {
    let (model, want) = (tiny_on_the_device_under_test("whisper"), reference("whisper"));
    for (key, language) in [("found", None), ("en", Some("en")), ("de", Some("German"))] {
        let [short, long] =
            [12_000, 70_000].map(|samples| model.transcribe_with(&chirp(samples), language, |_| {}).unwrap());
        assert_eq!((&json!(short.text), &json!(long.text)), (&want[key]["short"], &want[key]["long"]), "{key}");
        assert_eq!(long.language.as_deref(), Some(if key == "de" { "de" } else { "en" }));
        // There, a segment may start after the recording's end.
        let segments = list::<(f64, String)>(&want[key]["segments"]).into_iter().filter(|(_, text)| !text.is_empty());
        let (starts, texts): (Vec<_>, Vec<_>) = segments.map(|(start, text)| (start.min(4.37), text)).unzip();
        assert!(long.segments.iter().map(|segment| &segment.text).eq(&texts));
        assert_within(1e-4, &Vec::from_iter(long.segments.iter().map(|segment| segment.start as f32)), &starts);
    }
    assert_says(model.transcribe_with(&chirp(9), Some("french"), |_| {}), &["\"french\"", "\"de\", \"en\""]);
    assert_says(model.transcribe_with(&Audio::new(vec![0.0], 8000), None, |_| {}), &["8000 Hz"]);
}

#[test]
fn silence_of_any_length_has_no_text() {
    let model = tiny("whisper");
    for (samples, offset) in [(1, 0.0), (9000, 0.0), (50_000, 0.1)] {
        let dithered = (0..samples).map(|at| offset + (at % 3) as f32 / 32768.0).collect();
        let transcript = model.transcribe_with(&Audio::new(dithered, RATE), None, |_| {}).unwrap();
        assert_eq!((&transcript.text[..], transcript.notes.concat()), ("", "no speech was found".into()));
    }
}

#[test]
fn whisper_learns_its_transcripts_whole_or_with_adapters_and_keeps_them_when_saved_or_quantized() {
    let folder = tempfile::tempdir().unwrap();
    written(&folder, "low.wav", wav(&tone(200.0, 9000, RATE), 16_000));
    written(&folder, "high.wav", wav(&tone(3000.0, 7000, RATE), 16_000));
    let data = written(&folder, "table.csv", "file,speaker,sentence\nlow.wav,a,low hum\nhigh.wav,b,beep\n");
    let recipe = Recipe::new("fine-tune").fine_tune(tiny_folder("whisper")).data(&data).test_data(&data).language("de");
    let recipe = recipe.steps(150).learning_rate(0.03);
    assert!(tiny("whisper").evaluate(&data, Part::All).unwrap().score.value >= 1.0);
    for recipe in [recipe.clone(), recipe.clone().lora(8)] {
        let mut model = reopened(&trained(recipe).2);
        assert_eq!(model.transcribe(folder.path().join("low.wav")).unwrap().text, "low hum");
        model.quantize(&QuantizeOptions::new()).unwrap();
        assert_eq!(reopened(&model).evaluate(&data, Part::All).unwrap().score.value, 0.0);
    }

    written(&folder, "long.wav", wav(&tone(200.0, 20_000, RATE), 16_000));
    for (row, words) in
        [("long.wav,a", "lasts 1.2 s"), ("gone.wav,a", "gone.wav"), ("low.wav,a b c d e f g h i j k", "21 tokens")]
    {
        written(&folder, "table.csv", format!("file,text\nlow.wav,low\n{row}\n"));
        assert_says(recipe.start(&device()), &["table.csv", "line 3", words]);
    }
}

#[test]
fn a_run_on_recordings_is_rehearsed_and_shared_with_a_rank_that_has_none() {
    let folder = tempfile::tempdir().unwrap();
    written(&folder, "low.wav", wav(&tone(200.0, 9000, RATE), 16_000));
    let data = written(&folder, "table.csv", "file,text\nlow.wav,a\nlow.wav,b c\nlow.wav,d\n");
    let recipe =
        Recipe::new("fine-tune").fine_tune(tiny_folder("whisper")).data(&data).test_data(&data).batch_size(2).steps(2);
    assert!(recipe.fit(&tefra::machine::Machine::load("h200").unwrap()).unwrap().fit.fits);
    assert_two_ranks_train_as_one(&recipe);
}

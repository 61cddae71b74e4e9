//! Every reader of users' files, as a function of bytes, with files that it accepts. The suite gives them seeded
//! mutations, and `tests/fuzz` those of libFuzzer. A reader may refuse anything, but must not panic, hang or fill memory.

use std::fs;
use std::io::Cursor;
use std::path::{Path, PathBuf};

use image::ImageFormat;
use tefra::nn::StateDict;
use tefra::prelude::*;
use tefra::trace::Trace;
use tefra::{RandomState, Result};
use tefra_datasets::{
    Audio, ChatReader, ChatTemplate, Dataset, Images, Preprocessing, ReadOptions, ResizeMode, Table, TableOptions,
    Text, TextTable, Tokenizer,
};
use tefra_models::{Gpt, GptConfig, Mlp, Pretrained, QuantizeOptions, Sampling, SavedRun};
use tefra_onnx::{Dimension, OnnxModel, ValueInfo};

/// A reader, with the first use of what it has read.
pub struct Reader {
    /// What `tests/fuzz` calls it.
    pub name: &'static str,
    /// Files that it accepts.
    pub samples: fn() -> Vec<Vec<u8>>,
    read: fn(&[u8], &Path) -> Result<()>,
}

impl Reader {
    /// Reads these bytes as its file, on the CPU and with at most 64 MiB of tensors.
    pub fn read(&self, bytes: &[u8]) -> Result<()> {
        cpu().set_memory_limit(Some(64 << 20));
        (self.read)(bytes, tempfile::tempdir()?.path())
    }
}

macro_rules! checkpoint {
    ($($path:literal),*) => { [$(($path, include_bytes!(concat!("../peers/checkpoints/", $path)).as_slice())),*] };
}

macro_rules! peer_files {
    ($($path:literal),*) => { vec![$(include_bytes!(concat!("../peers/", $path)).to_vec()),*] };
}

/// The reader of one file of a small checkpoint.
macro_rules! part_of_a_model {
    ($name:literal, $path:literal) => {
        Reader { name: $name, samples: || files($path), read: |bytes, folder| model($path, bytes, folder) }
    };
}

static CHECKPOINTS: [(&str, &[u8]); 45] = checkpoint![
    "bert/config.json",
    "bert/model.safetensors",
    "bert/tokenizer_config.json",
    "bert/vocab.txt",
    "roberta/config.json",
    "roberta/model.safetensors",
    "roberta/merges.txt",
    "roberta/vocab.json",
    "dinov2/config.json",
    "dinov2/model.safetensors",
    "dinov2/preprocessor_config.json",
    "sentence-bert/config.json",
    "sentence-bert/model.safetensors",
    "sentence-bert/vocab.txt",
    "sentence-bert/modules.json",
    "sentence-bert/1_Pooling/config.json",
    "whisper/config.json",
    "whisper/generation_config.json",
    "whisper/model.safetensors",
    "whisper/preprocessor_config.json",
    "whisper/tokenizer.json",
    "recordings/tone.wav",
    "recordings/tone.flac",
    "recordings/tone.mp3",
    "recordings/tone.ogg",
    "chats.parquet",
    "gemma3/config.json",
    "gemma3/model.safetensors",
    "gemma3/tokenizer.json",
    "qwen2/config.json",
    "qwen2/model.safetensors",
    "qwen2/tokenizer.json",
    "llama-adapter/adapter_config.json",
    "llama-adapter/adapter_model.safetensors",
    "gpt2/config.json",
    "gpt2/model.safetensors",
    "gpt2/tokenizer.json",
    "llama/config.json",
    "llama/model-00001-of-00002.safetensors",
    "llama/model-00002-of-00002.safetensors",
    "llama/model.safetensors.index.json",
    "llama/tokenizer.json",
    "resnet/config.json",
    "resnet/model.safetensors",
    "resnet/preprocessor_config.json"
];

const TABLE: &str = "Sales;;\nsize;town;kind\n1.000,5;\"Ulm\";b\n;Bonn;a\n12 $;Ulm;b\n(3);Bonn;a\nTotal;;4\n";
const RECORDS: &str = r#"{"messages":[{"role":"user","content":"a"},{"role":"assistant","content":"b","weight":1}]}
{"instruction":"a","input":"b","output":"\u00e9"}"#;
const TEXTS: &str = r#"[{"town":"Ulm","kind":1.5},
{"kind":2,"town":null,"more":[true]}]"#;
const TEMPLATE: &str = "{% for m in messages[:9] %}{{ m.role[0] ~ m.content.strip() * 2 }};{% endfor %}{% if add_generation_prompt %}a{% endif %}";
const RUN: &str = r#"{"version":1,"recipe":{"name":"mlp","length":{"steps":3},"learning_rate":"1e-3","seed":0},
    "device":"cpu","save_every":2,"facts":{"steps":3}}"#;

/// All of them.
pub static READERS: &[Reader] = &[
    Reader { name: "npy", samples: || vec![npy("<f4", "False"), npy(">i4", "True")], read: read_npy },
    Reader { name: "safetensors", samples: || vec![safetensors()], read: read_state_dict },
    Reader {
        name: "torch",
        samples: || peer_files!["archives/state.pt", "archives/legacy.pth"],
        read: read_state_dict,
    },
    Reader {
        name: "npz",
        samples: || peer_files!["archives/arrays.npz", "archives/compressed.npz"],
        read: read_state_dict,
    },
    Reader {
        name: "onnx",
        samples: || {
            peer_files![
                "onnx/control/model.onnx",
                "onnx/bert-script/model.onnx",
                "onnx/convolutions/model.onnx",
                "onnx/sequences/model.onnx",
                "onnx/spectra/model.onnx",
                "onnx/detection/model.onnx",
                "onnx/patches/model.onnx"
            ]
        },
        read: read_onnx,
    },
    Reader {
        name: "idx",
        samples: || vec![idx(8, &[2, 3, 4]), idx(8, &[2, 6, 5, 2]), idx(11, &[2, 5])],
        read: read_idx,
    },
    Reader { name: "cifar", samples: || vec![vec![7; 3074]], read: read_cifar },
    Reader { name: "csv", samples: || vec![TABLE.into()], read: read_csv },
    Reader {
        name: "text",
        samples: || vec!["\u{feff}K\u{f6}ln,\r\n1 2\n".into(), b"\xff\xfea\0b\0".into()],
        read: read_text,
    },
    Reader { name: "image", samples: images, read: read_image },
    Reader { name: "tokenizer", samples: || files("gpt2/tokenizer.json"), read: read_tokenizer },
    part_of_a_model!("gpt2-config", "gpt2/config.json"),
    part_of_a_model!("llama-config", "llama/config.json"),
    part_of_a_model!("gemma3-config", "gemma3/config.json"),
    part_of_a_model!("qwen2-config", "qwen2/config.json"),
    Reader { name: "adapter-config", samples: || files("llama-adapter/adapter_config.json"), read: read_adapter },
    Reader { name: "chat-template", samples: || vec![TEMPLATE.into()], read: read_template },
    Reader {
        name: "jsonl",
        samples: || vec![RECORDS.into()],
        read: |b, at| read_records(&write(at, "a.jsonl", b), TEMPLATE),
    },
    Reader {
        name: "parquet",
        samples: || files("chats.parquet"),
        read: |b, at| read_records(&write(at, "a.parquet", b), TEMPLATE),
    },
    part_of_a_model!("resnet-config", "resnet/config.json"),
    part_of_a_model!("preprocessor-config", "resnet/preprocessor_config.json"),
    part_of_a_model!("index", "llama/model.safetensors.index.json"),
    part_of_a_model!("bert-config", "bert/config.json"),
    part_of_a_model!("vocabulary", "bert/vocab.txt"),
    part_of_a_model!("roberta-config", "roberta/config.json"),
    part_of_a_model!("merges", "roberta/merges.txt"),
    part_of_a_model!("dinov2-config", "dinov2/config.json"),
    part_of_a_model!("crop-config", "dinov2/preprocessor_config.json"),
    part_of_a_model!("modules", "sentence-bert/modules.json"),
    part_of_a_model!("pooling-config", "sentence-bert/1_Pooling/config.json"),
    part_of_a_model!("whisper-config", "whisper/config.json"),
    part_of_a_model!("whisper-tokens", "whisper/generation_config.json"),
    part_of_a_model!("log-mel-config", "whisper/preprocessor_config.json"),
    Reader { name: "audio", samples: recordings, read: |b, at| Audio::open(write(at, "a", b), 16_000).map(drop) },
    Reader { name: "text-csv", samples: || vec![TABLE.into()], read: |b, at| read_texts(&write(at, "a.csv", b)) },
    Reader { name: "text-json", samples: || vec![TEXTS.into()], read: |b, at| read_texts(&write(at, "a.json", b)) },
    Reader { name: "table-config", samples: || vec![TABLE_MODEL[0].clone()], read: read_table_model },
    Reader { name: "quantized", samples: || vec![QUANTIZED[2].clone()], read: read_quantized },
    Reader {
        name: "machine",
        samples: || tefra_fleet::MACHINES.iter().map(|&(_, text)| text.into()).collect(),
        read: read_machine,
    },
    Reader { name: "run", samples: || vec![RUN.into()], read: read_run },
    Reader { name: "trace", samples: || vec![include_bytes!("../data/version-1.trace").into()], read: read_trace },
];

fn cpu() -> Device {
    Device::cpu().expect("the CPU opens")
}

fn write(folder: &Path, name: &str, bytes: &[u8]) -> PathBuf {
    let path = folder.join(name);
    fs::create_dir_all(path.parent().unwrap_or(folder))
        .and_then(|()| fs::write(&path, bytes))
        .map(|()| path)
        .expect("the scratch folder can be written")
}

fn files(path: &str) -> Vec<Vec<u8>> {
    CHECKPOINTS.iter().filter(|(other, _)| *other == path).map(|(_, bytes)| bytes.to_vec()).collect()
}

fn npy(element: &str, fortran: &str) -> Vec<u8> {
    let header =
        format!("{:<69}\n", format!("{{'descr': '{element}', 'fortran_order': {fortran}, 'shape': (2, 3), }}"));
    [b"\x93NUMPY\x01\x00\x46\x00", header.as_bytes(), &[1; 24]].concat()
}

fn read_machine(bytes: &[u8], folder: &Path) -> Result<()> {
    let machine = tefra::machine::Machine::load(write(folder, "a.vx", bytes))?;
    let step = |device: &Device| {
        let x = Tensor::from_slice(&[1.0_f32; 64], [8, 8], device);
        x.matmul(&x).sum(..).is_ready().map(drop)
    };
    tefra::machine::rehearse(&machine, step).map(drop)
}

fn read_npy(bytes: &[u8], folder: &Path) -> Result<()> {
    Tensor::load_npy_with(write(folder, "a.npy", bytes), DType::F32, &cpu())?.to_bytes().map(drop)
}

fn safetensors() -> Vec<u8> {
    let header = r#"{"__metadata__":{"tefra.version":"1"},"a":{"dtype":"F32","shape":[2,1],"data_offsets":[0,8]},
        "b":{"dtype":"BOOL","shape":[3],"data_offsets":[8,11]},"c":{"dtype":"I64","shape":[0,5],"data_offsets":[11,11]}}"#;
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[1; 11]].concat()
}

fn read_state_dict(bytes: &[u8], folder: &Path) -> Result<()> {
    let state = StateDict::load(write(folder, "a.safetensors", bytes), &cpu())?;
    state.iter().try_for_each(|(_, tensor)| tensor.to_bytes().map(drop))
}

fn read_onnx(bytes: &[u8], folder: &Path) -> Result<()> {
    let model = OnnxModel::open(write(folder, "a.onnx", bytes), &cpu())?.with_loop_limit(1000);
    let size = |dimension: &Dimension| if let &Dimension::Fixed(size) = dimension { size.min(8) } else { 3 };
    let example = |info: &ValueInfo| {
        Tensor::ones(Vec::from_iter(info.shape.iter().flatten().take(5).map(size)), &cpu()).to_dtype(info.dtype)
    };
    let (infos, inputs) = (&model.signature().inputs, Vec::from_iter(model.signature().inputs.iter().map(example)));
    let outputs = model.run(infos.iter().map(|info| &info.name[..]).zip(&inputs))?;
    outputs.values().filter(|output| output.numel() < 1 << 20).try_for_each(|output| output.to_bytes().map(drop))
}

fn idx(code: u8, shape: &[u32]) -> Vec<u8> {
    let bytes = shape.iter().product::<u32>() * if code == 8 { 1 } else { 2 };
    let sizes = shape.iter().flat_map(|size| size.to_be_bytes());
    [0, 0, code, shape.len() as u8].into_iter().chain(sizes).chain((0..bytes).map(|at| at as u8)).collect()
}

fn read_idx(bytes: &[u8], folder: &Path) -> Result<()> {
    for part in ["train", "test"] {
        write(folder, &format!("{part}-images"), bytes);
        write(folder, &format!("{part}-labels"), &idx(8, &[2]));
    }
    Images::open(folder)?.train.all(&cpu()).map(drop)
}

fn read_cifar(bytes: &[u8], folder: &Path) -> Result<()> {
    write(folder, "train.bin", bytes);
    write(folder, "test.bin", bytes);
    Images::open(folder)?.train.all(&cpu()).map(drop)
}

fn read_csv(bytes: &[u8], folder: &Path) -> Result<()> {
    let path = write(folder, "a.csv", bytes);
    let table = Table::open(&path, &TableOptions::new("kind"))?.train;
    assert!(table.all(&cpu())?.0.to_vec::<f32>()?.iter().all(|input| input.is_finite()));
    table.encoding().read_inputs(path).map(drop)
}

fn read_texts(path: &Path) -> Result<()> {
    drop(TextTable::open(path, &ReadOptions::new()).map(|table| table.inputs().count()));
    let mut table = TextTable::open(path, &ReadOptions::new().text_columns(["town"]).target("kind"))?;
    table.targets(None).and_then(|_| table.split()).map(drop)
}

fn recordings() -> Vec<Vec<u8>> {
    ["wav", "flac", "mp3", "ogg"].iter().flat_map(|ending| files(&format!("recordings/tone.{ending}"))).collect()
}

fn read_text(bytes: &[u8], folder: &Path) -> Result<()> {
    let text = Text::open(write(folder, "a.txt", bytes))?.train;
    text.tokenizer().decode(text.ids()).map(drop)
}

fn images() -> Vec<Vec<u8>> {
    let picture = image::RgbImage::from_fn(9, 7, |x, y| image::Rgb([(x * 28) as u8, (y * 36) as u8, 99]));
    let encoded = |format| {
        let mut file = Cursor::new(Vec::new());
        picture.write_to(&mut file, format).map(|()| file.into_inner()).expect("each format takes RGB")
    };
    [ImageFormat::Png, ImageFormat::Jpeg, ImageFormat::WebP, ImageFormat::Bmp, ImageFormat::Gif].map(encoded).into()
}

fn read_image(bytes: &[u8], folder: &Path) -> Result<()> {
    let preprocessing = Preprocessing::new([3, 4, 4]).with_resize(ResizeMode::ShorterSide(5));
    preprocessing.load(&[write(folder, "a.png", bytes)], &cpu()).map(drop)
}

fn read_tokenizer(bytes: &[u8], folder: &Path) -> Result<()> {
    let tokenizer = Tokenizer::load(write(folder, "tokenizer.json", bytes))?;
    tokenizer.decode(&tokenizer.encode_prompt("ab \u{e9}")?).map(drop)
}

fn read_records(path: &Path, template: &str) -> Result<()> {
    let tokenizer = Tokenizer::from_json(&String::from_utf8_lossy(&files("gpt2/tokenizer.json")[0]))?;
    let template = ChatTemplate::new(template, [("eos_token", ";")])?;
    ChatReader::new(&tokenizer, 64).template(&template).whole(path)?.0.batch(&[0], &cpu()).map(drop)
}

fn read_template(bytes: &[u8], folder: &Path) -> Result<()> {
    read_records(&write(folder, "a.jsonl", RECORDS.as_bytes()), &String::from_utf8_lossy(bytes))
}

fn read_adapter(bytes: &[u8], folder: &Path) -> Result<()> {
    model("llama/", &[], folder)?;
    write(folder, "adapter_config.json", bytes);
    write(folder, "adapter_model.safetensors", &files("llama-adapter/adapter_model.safetensors")[0]);
    Pretrained::open(folder, &cpu())?.load_adapter(folder)
}

/// Opens and uses one of the small checkpoints, with other bytes for one of its files.
fn model(replaced: &str, bytes: &[u8], folder: &Path) -> Result<()> {
    let family = replaced.split_inclusive('/').next().expect("the path has a folder");
    for (path, own) in &CHECKPOINTS {
        if let Some(name) = path.strip_prefix(family) {
            write(folder, name, if *path == replaced { bytes } else { own });
        }
    }
    let model = Pretrained::open(folder, &cpu())?;
    match model.task().subject() {
        "text" => model.generate("ab", 2, &Sampling::new(0.0))?.try_for_each(|token| token.map(drop)),
        "classes of texts" => model.predict_texts([("ab", "c")], 1).map(drop),
        "embeddings of texts" => model.embed_texts(["ab"]).map(drop),
        "speech" => model.transcribe_with(&Audio::new([0.1, -0.1].repeat(9000), 16_000), None, |_| {}).map(drop),
        _ => model.predict(&[write(folder, "a.png", &images()[0])], 1).map(drop),
    }
}

/// The `config.json` and the weights of a model of [`TABLE`].
static TABLE_MODEL: std::sync::LazyLock<[Vec<u8>; 2]> = std::sync::LazyLock::new(|| {
    let made = || -> Result<_> {
        let folder = tempfile::tempdir()?;
        let table = Table::open(write(folder.path(), "a.csv", TABLE.as_bytes()), &TableOptions::new("kind"))?.train;
        let encoding = table.encoding().clone();
        Pretrained::for_table(Mlp::new([encoding.features(), 1, 1], 2, &cpu()), encoding).save(&folder)?;
        Ok([fs::read(folder.path().join("config.json"))?, fs::read(folder.path().join("model.safetensors"))?])
    };
    made().expect("the sample is a valid table")
});

fn read_table_model(bytes: &[u8], folder: &Path) -> Result<()> {
    write(folder, "config.json", bytes);
    write(folder, "model.safetensors", &TABLE_MODEL[1]);
    Pretrained::open(folder, &cpu())?.predict(&[write(folder, "a.csv", TABLE.as_bytes())], 1).map(drop)
}

const QUANTIZED_FILES: [&str; 3] = ["config.json", "tokenizer.json", "model.safetensors"];

/// The files of a quantized model. The settings of its layers are in the header of the last.
static QUANTIZED: std::sync::LazyLock<[Vec<u8>; 3]> = std::sync::LazyLock::new(|| {
    let made = || -> Result<_> {
        let network = RandomState::new(0, 0).apply(|| Gpt::new(&GptConfig::new(4, 8, 1, 1, 4), &cpu()));
        let (folder, mut model) = (tempfile::tempdir()?, Pretrained::for_text(network, Tokenizer::characters("abcd")));
        model.quantize(&QuantizeOptions::new())?;
        model.save(&folder)?;
        Ok(QUANTIZED_FILES.map(|name| fs::read(folder.path().join(name)).expect("it has been saved")))
    };
    made().expect("the model can be quantized")
});

fn read_quantized(bytes: &[u8], folder: &Path) -> Result<()> {
    for (name, bytes) in QUANTIZED_FILES.iter().zip([&QUANTIZED[0], &QUANTIZED[1], bytes]) {
        write(folder, name, bytes);
    }
    Pretrained::open(folder, &cpu())?.generate("ab", 2, &Sampling::new(0.0))?.try_for_each(|token| token.map(drop))
}

fn read_run(bytes: &[u8], folder: &Path) -> Result<()> {
    write(folder, "run.json", bytes);
    SavedRun::open(folder).map(drop)
}

/// The checksums are made right first, or no change would reach the decoder.
fn read_trace(bytes: &[u8], folder: &Path) -> Result<()> {
    let (mut file, mut at) = (bytes.to_vec(), 16);
    while let Some((header, rest)) = file.get_mut(at..).and_then(<[u8]>::split_first_chunk_mut::<20>) {
        let length = u64::from_le_bytes(*header[4..].first_chunk().expect("a header has a length"));
        let Some(payload) = usize::try_from(length).ok().and_then(|length| rest.get(..length)) else { break };
        header[12..16].copy_from_slice(&crc32fast::hash(payload).to_le_bytes());
        let seal = crc32fast::hash(&header[..16]);
        header[16..].copy_from_slice(&seal.to_le_bytes());
        at += 20 + payload.len();
    }
    let trace = Trace::open(write(folder, "a.trace", &file))?;
    trace.report(..).and(trace.to_dot(None)).map(drop)
}

//! The family and the task work with the trainer, folders, prediction, LoRA and quantization.

use std::fs;

use own_model::LineClasses;
use tefra::Result;
use tefra::prelude::*;
use tefra_models::{Gpt, GptConfig, Inputs, Lora, Pretrained, QuantizeOptions, Recipe, SavedRun, Trainer};

#[test]
fn a_model_from_another_crate_trains_saves_reopens_and_predicts() -> Result<()> {
    let (folder, device) = (tempfile::tempdir().unwrap(), Device::cpu()?);
    let [data, new_lines, out] = ["lines.txt", "new.txt", "run"].map(|name| folder.path().join(name));
    let words = ["ash", "basalt", "crater", "lava", "magma", "pumice", "tephra"];
    let lines = (0..50).map(|at| format!("number\t{}\nword\t{}\n", at * at * 37, words[at % words.len()]));
    fs::write(&data, String::from_iter(lines)).unwrap();
    fs::write(&new_lines, "caldera\n1883\n").unwrap();

    own_model::register();
    // ANCHOR: use
    let recipe = "bag-of-bytes".parse::<Recipe>()?.data(&data).steps(40);
    let summary = Trainer::new(recipe.start(&device)?).out(&out)?.run()?;

    let mut model = Pretrained::open(&out, &device)?;
    let predictions = model.predict(&[&new_lines], 1)?;
    // ANCHOR_END: use
    assert_eq!(summary.metric, Some(1.0));
    let labels = Vec::from_iter(predictions.iter().map(|prediction| &prediction.top[0].label));
    assert_eq!(labels, ["word", "number"]);

    let saved = SavedRun::open(&out)?.recipe().expect("a recipe started the run").start(&device)?;
    assert_eq!(Trainer::new(saved).resume(&out)?.training().steps_done(), 40);
    let refusal = recipe.context(8).start(&device).unwrap_err();
    assert!(refusal.to_string().contains("--context applies only"), "{refusal}");

    model.quantize(&QuantizeOptions::new())?;
    model.add_lora(&Lora::new(2))?;
    assert!(model.network().head().and_then(nn::Linear::bias).is_some_and(nn::Param::is_trainable));
    model.save(folder.path().join("int8"))?;
    let reopened = Pretrained::open(folder.path().join("int8"), &device)?;
    assert!(reopened.is_quantized() && reopened.state_dict().get("hidden.lora.a.weight").is_some());
    assert_eq!(reopened.predict(&[&new_lines], 2)?, model.predict(&[&new_lines], 2)?);
    Ok(())
}

#[test]
fn a_built_in_family_reopens_with_a_task_from_another_crate() -> Result<()> {
    let (folder, device) = (tempfile::tempdir().unwrap(), Device::cpu()?);
    let labels = vec!["no".to_owned(), "yes".to_owned()];
    let model = Pretrained::new(Gpt::new(&GptConfig::new(2, 4, 1, 1, 8), &device), LineClasses { labels });
    model.save(&folder)?;
    own_model::register();
    let reopened = Pretrained::open(&folder, &device)?;
    assert!(reopened.task_as::<LineClasses>().is_some_and(|task| task.labels == ["no", "yes"]));
    let ids = Tensor::new([[0, 1]], &device);
    assert_eq!(reopened.forward_with(Inputs::new(&ids)).to_vec::<f32>()?, model.forward(&ids).to_vec::<f32>()?);
    Ok(())
}

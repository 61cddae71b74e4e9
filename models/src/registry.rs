//! Every family, task and recipe that is known by name. A built-in one is a row here; a program registers its own.

use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use tefra::Result;

use crate::checkpoint::{Checkpoint, Config};
use crate::families::{
    Bert, Cnn, Dinov2, DistilBert, Family, Gemma3, Gpt, Llama, Mistral, Mlp, Network, Qwen2, Qwen3, ResNet, Roberta,
    Vit, Whisper, XlmRoberta,
};
use crate::tasks::causal_lm::{self, CausalLm};
use crate::tasks::image_classes::{self, ImageClasses};
use crate::tasks::{ImageEmbeddings, ModelTask, Speech, TextClasses, TextEmbeddings, table};
use crate::train::{FINE_TUNE, Preset, RecipeOptions};

struct Registry {
    families: Vec<FamilyRow>,
    tasks: Vec<TaskRow>,
    recipes: Vec<Preset>,
}

static REGISTRY: LazyLock<Mutex<Registry>> = LazyLock::new(|| {
    let fine_tuning = [image_classes::FINE_TUNING, Preset { name: FINE_TUNE, ..table::RECIPE }];
    Mutex::new(Registry {
        families: vec![
            FamilyRow::of::<Gpt>(),
            FamilyRow::of::<Llama>(),
            FamilyRow::of::<Mistral>(),
            FamilyRow::of::<Qwen2>(),
            FamilyRow::of::<Qwen3>(),
            FamilyRow::of::<Gemma3>(),
            FamilyRow::of::<Bert>(),
            FamilyRow::of::<DistilBert>(),
            FamilyRow::of::<Roberta>(),
            FamilyRow::of::<XlmRoberta>(),
            FamilyRow::of::<Vit>(),
            FamilyRow::of::<Dinov2>(),
            FamilyRow::of::<Whisper>(),
            FamilyRow::of::<ResNet>(),
            FamilyRow::of::<Mlp>(),
            FamilyRow::of::<Cnn>(),
        ],
        tasks: vec![
            TaskRow::of::<CausalLm>(),
            TaskRow::of::<ImageClasses>(),
            TaskRow::of::<table::TableColumn>(),
            TaskRow::of::<TextClasses>(),
            TaskRow::of::<TextEmbeddings>(),
            TaskRow::of::<ImageEmbeddings>(),
            TaskRow::of::<Speech>(),
        ],
        recipes: [&image_classes::RECIPES[..], &[table::RECIPE], &causal_lm::RECIPES, &fine_tuning].concat(),
    })
});

fn registry() -> MutexGuard<'static, Registry> {
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Lets [`Pretrained::open`](crate::Pretrained::open) open the folders of a family, in this process. Of two with one
/// `model_type`, the later is used.
pub fn register_family<F: Family>() {
    registry().families.push(FamilyRow::of::<F>());
}

/// As [`register_family`], for the folders of a task.
pub fn register_task<T: ModelTask>() {
    registry().tasks.push(TaskRow::of::<T>());
}

/// Lets a [`Recipe`](crate::Recipe) be parsed from this name, and its runs be resumed, in this process. Of two with one
/// name and kind of data, the later is used.
pub fn register_recipe(preset: Preset) {
    registry().recipes.push(preset);
}

#[derive(Clone, Copy)]
pub(crate) struct FamilyRow {
    model_types: &'static [&'static str],
    pub tokenizer_class: &'static str,
    pub default_task: fn(&Config) -> &'static str,
    pub open: fn(&mut Checkpoint<'_>) -> Result<Network>,
}

impl FamilyRow {
    fn of<F: Family>() -> Self {
        let open = |checkpoint: &mut Checkpoint<'_>| F::open(checkpoint).map(Network::from);
        Self { model_types: F::MODEL_TYPES, tokenizer_class: F::TOKENIZER_CLASS, default_task: F::default_task, open }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct TaskRow {
    pub name: &'static str,
    pub open: fn(&Checkpoint<'_>) -> Result<Arc<dyn ModelTask>>,
    pub fine_tuning: fn(&RecipeOptions) -> Option<Preset>,
}

impl TaskRow {
    fn of<T: ModelTask>() -> Self {
        Self { name: T::name(), open: |checkpoint| Ok(Arc::new(T::open(checkpoint)?)), fine_tuning: T::fine_tuning }
    }
}

/// The family of a folder's `model_type`.
pub(crate) fn family(config: &Config) -> Result<FamilyRow> {
    let (name, families) = (config.model_type()?, &registry().families);
    families.iter().rfind(|row| row.model_types.contains(&name)).copied().ok_or_else(|| {
        let known = families.iter().flat_map(|row| row.model_types).map(|name| format!("{name:?}"));
        config.unsupported("model_type", format_args!("it has {}", Vec::from_iter(known).join(", ")))
    })
}

/// The task that a key names, or else the default.
pub(crate) fn task(config: &Config, key: &str, default: &str) -> Result<TaskRow> {
    let name: String = config.or(key, default.into())?;
    let unknown = || config.wrong(key, format_args!("gives {name:?}, which is no known task; call `register_task`"));
    registry().tasks.iter().rfind(|row| row.name == name).copied().ok_or_else(unknown)
}

pub(crate) fn recipes() -> Vec<Preset> {
    registry().recipes.clone()
}

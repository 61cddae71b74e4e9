//! A model family, a task and a recipe, added to Tefra through its public API. They classify short texts.

mod family;
mod recipe;
mod task;

pub use family::BagOfBytes;
use recipe::PRESET;
pub use task::LineClasses;

// ANCHOR: register
/// Lets this process open the folders of these models, and parse the recipe's name.
pub fn register() {
    tefra_models::register_family::<BagOfBytes>();
    tefra_models::register_task::<LineClasses>();
    tefra_models::register_recipe(PRESET);
}
// ANCHOR_END: register

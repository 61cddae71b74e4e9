//! The types of a recipe's options, and the macro that derives everything else from an option's declaration.

use std::num::ParseFloatError;

use serde::{Deserialize, Serialize};
use tefra::DType;

/// Declares each option of a recipe once, as `FIELD: TYPE = BUILDER(ARGUMENT) => VALUE;`. That makes its field in
/// `RecipeOptions`, its key in `run.json`, its flag, and the method of `Recipe` that sets it, all with one doc comment.
///
/// `#[arg(..)]` goes to clap. `#[only(STAGE, SUBJECT)]` makes it an error but in the presets that list it.
macro_rules! options {
    ($(
        $(#[doc = $doc:literal])+
        #[arg($($arg:tt)*)]
        $(#[only($stage:ident, $subject:literal)])?
        $field:ident: $container:ident $(<$type:ty>)? = $builder:ident($($argument:tt)*) => $value:expr;
    )*) => {
        /// What has been set on a [`Recipe`]. With the Cargo feature `clap`, these are the flags of `tefra train`.
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
        #[cfg_attr(feature = "clap", derive(clap::Args), command(about = None, long_about = None))]
        #[serde(default)]
        #[non_exhaustive]
        pub struct RecipeOptions {
            /// How long to train.
            #[cfg_attr(feature = "clap", command(flatten))]
            pub length: Option<Length>,
            $(
                $(#[doc = $doc])+
                #[cfg_attr(feature = "clap", arg(long, $($arg)*))]
                pub $field: $container $(<$type>)?,
            )*
        }

        impl RecipeOptions {
            /// Refuses a count of 0, and an option that only some presets take, unless it is accepted and suits the run.
            pub(super) fn check(&self, accepted: &[&str]) -> Result<()> {
                let stages = [Stage::Any, if self.from.is_some() { Stage::FineTuning } else { Stage::FromScratch }];
                $(
                    let name = stringify!($field);
                    let refuse = |why| Err(invalid(format!("--{} {why}", name.replace('_', "-"))));
                    $(
                        let applies = accepted.contains(&name) && stages.contains(&Stage::$stage);
                        if !applies && self.$field != Self::default().$field {
                            return refuse(concat!("applies only to ", $subject));
                        }
                    )?
                    if (&self.$field as &dyn std::any::Any).downcast_ref() == Some(&Some(0_usize)) {
                        return refuse("is 0; expected at least 1");
                    }
                )*
                Ok(())
            }
        }

        impl Recipe {
            $(
                $(#[doc = $doc])+
                pub fn $builder(mut self, $($argument)*) -> Self {
                    self.options.$field.update($value);
                    self
                }
            )*

            /// Sets each option that is set in these, and leaves the rest.
            pub fn with_options(mut self, options: RecipeOptions) -> Self {
                self.options.length.update(options.length);
                $(self.options.$field.update(options.$field);)*
                self
            }
        }
    };
}
pub(super) use options;

/// The type of an option's field.
pub trait OptionField {
    /// Takes a later value, if that is set. Lists add up.
    fn update(&mut self, later: Self);
}

impl<T> OptionField for Option<T> {
    fn update(&mut self, later: Self) {
        *self = later.or(self.take());
    }
}

impl<T> OptionField for Vec<T> {
    fn update(&mut self, later: Self) {
        self.extend(later);
    }
}

impl OptionField for bool {
    fn update(&mut self, later: Self) {
        *self |= later;
    }
}

/// The runs that an option applies to.
#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    Any,
    FromScratch,
    FineTuning,
}

/// The length of a run.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::Args), command(about = None, long_about = None))]
#[serde(deny_unknown_fields)]
pub struct Length {
    /// Passes over the training data (default: the recipe's)
    #[cfg_attr(feature = "clap", arg(long, value_name = "N", value_parser = super::flags::at_least_one))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub epochs: Option<usize>,
    /// Run exactly this many steps, whatever --epochs says
    #[cfg_attr(feature = "clap", arg(long, value_name = "N", value_parser = super::flags::at_least_one))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub steps: Option<usize>,
}

/// A learning rate, or another factor. It is saved as text, since readers of JSON may round the last bit of a number.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rate(pub f64);

impl From<Rate> for String {
    fn from(rate: Rate) -> Self {
        format!("{:e}", rate.0)
    }
}

impl TryFrom<String> for Rate {
    type Error = ParseFloatError;

    fn try_from(text: String) -> Result<Self, ParseFloatError> {
        text.parse().map(Self)
    }
}

/// A dtype, saved by its name.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "&'static str")]
pub struct NamedDType(pub DType);

impl From<NamedDType> for &'static str {
    fn from(dtype: NamedDType) -> Self {
        dtype.0.name()
    }
}

impl TryFrom<String> for NamedDType {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let known = DType::ALL.iter().find(|dtype| dtype.name() == name);
        known.map(|&dtype| Self(dtype)).ok_or_else(|| format!("there is no precision {name:?}"))
    }
}

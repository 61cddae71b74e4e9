//! Tefra's derive and attribute macros. What they expand to names the `tefra` crate, and nothing else.

mod fields;
mod module;

use proc_macro::TokenStream;
use quote::ToTokens;
use syn::{DeriveInput, Error, ImplItemFn, parse_macro_input, parse_quote};

/// Implements `Module` for a struct or an enum, and `Duplicate` too if every skipped field is `Clone`.
///
/// A field's name, or its position in a tuple struct, starts the paths of the parameters in it. A variant adds nothing
/// to a path, and neither does the only field of a tuple struct or a tuple variant.
///
/// | Attribute on a field | Meaning |
/// |---|---|
/// | `#[module(skip)]` | It is a setting, and holds no parameters |
/// | `#[module(rename = "name")]` | Paths use this name, which may contain dots |
/// | `#[module(flatten)]` | It adds nothing to paths |
#[proc_macro_derive(Module, attributes(module, tefra_layer))]
pub fn derive_module(input: TokenStream) -> TokenStream {
    module::expand(&parse_macro_input!(input as DeriveInput)).unwrap_or_else(Error::into_compile_error).into()
}

/// A string literal as `tefra::kernel::Glsl`, whose compile errors name this file and the line within it.
///
/// Use a raw string, in which each line of GLSL is a line of the file.
#[proc_macro]
pub fn glsl(input: TokenStream) -> TokenStream {
    let text = parse_macro_input!(input as syn::LitStr);
    let line = text.span().unwrap().line() as u32;
    quote::quote!(::tefra::kernel::Glsl::at(::core::file!(), #line, #text)).into()
}

/// Files a method's operations, and their gradients, under the path of its module in reports.
///
/// The method must take `self`, which must be a `Module`. Built-in layers do this already.
#[proc_macro_attribute]
pub fn scoped(arguments: TokenStream, item: TokenStream) -> TokenStream {
    let mut method = parse_macro_input!(item as ImplItemFn);
    let refuse = |message| Error::new_spanned(&method.sig, message).into_compile_error().into();
    if !arguments.is_empty() {
        return refuse("`scoped` takes no arguments; for a name of your own, call `tefra::scope`");
    }
    let Some(receiver) = method.sig.receiver().map(|receiver| receiver.self_token) else {
        return refuse("`scoped` needs a method that takes `self`; elsewhere, call `tefra::scope`");
    };
    method.block.stmts.insert(0, parse_quote!(let _module_scope = ::tefra::internal::enter::<Self>(&#receiver);));
    method.into_token_stream().into()
}

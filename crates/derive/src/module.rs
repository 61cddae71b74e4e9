//! `#[derive(Module)]`.

use proc_macro2::{TokenStream, TokenTree};
use quote::{ToTokens, quote};
use syn::{Data, DeriveInput, Error, Generics, Result, parse_quote};

use crate::fields::{self, Field, Role};

/// A struct, or one variant of an enum.
struct Case<'a> {
    path: TokenStream,
    fields: Vec<Field<'a>>,
}

impl Case<'_> {
    fn pattern(&self, mode: TokenStream) -> TokenStream {
        let path = &self.path;
        let bindings = self.fields.iter().map(|Field { member, binding, .. }| quote!(#member: #mode #binding));
        quote!(#path { #(#bindings),* })
    }

    fn visit(&self) -> TokenStream {
        let pattern = self.pattern(quote!(ref));
        let visits = self.fields.iter().map(|Field { binding, ty, role, .. }| {
            let visit = method_of(ty, quote!(visit));
            match role {
                Role::Named(name) => quote!(visitor.child_with(#name, |visitor| #visit(#binding, visitor));),
                Role::Flattened => quote!(#visit(#binding, visitor);),
                Role::Skipped => quote!(let _ = #binding;),
            }
        });
        quote!(#pattern => { #(#visits)* })
    }

    fn layers(&self) -> TokenStream {
        let pattern = self.pattern(quote!(ref mut));
        let fields = self.fields.iter().filter_map(|Field { binding, ty, role, .. }| {
            let layers = method_of(ty, quote!(named_layers_mut));
            match role {
                Role::Named(name) => Some(quote!(::tefra::nn::LayerMut::prefixed(#name, #layers(#binding)))),
                Role::Flattened => Some(quote!(#layers(#binding))),
                Role::Skipped => None,
            }
        });
        quote!(#pattern => ::core::iter::empty()#(.chain(#fields))*.collect(),)
    }

    fn duplicate(&self) -> TokenStream {
        let (pattern, path) = (self.pattern(quote!(ref)), &self.path);
        let copies = self.fields.iter().map(|Field { member, binding, role, .. }| match role {
            Role::Skipped => quote!(#member: ::core::clone::Clone::clone(#binding)),
            _ => quote!(#member: ::tefra::nn::Duplicate::duplicate_with(#binding, copies)),
        });
        quote!(#pattern => #path { #(#copies),* },)
    }
}

/// A method of `Module` for a field's type. If that is no module, every use fails with the same error at the type, and the
/// compiler shows it once.
fn method_of(ty: &syn::Type, method: TokenStream) -> TokenStream {
    quote!(<#ty as ::tefra::nn::Module>::#method)
}

fn cases(input: &DeriveInput) -> Result<Vec<Case<'_>>> {
    let refuse_attributes = |attributes: &[syn::Attribute]| {
        let misplaced = attributes.iter().find(|attribute| attribute.path().is_ident("module"));
        misplaced.map_or(Ok(()), |attribute| Err(Error::new_spanned(attribute, "`module` belongs on a field")))
    };
    refuse_attributes(&input.attrs)?;
    match &input.data {
        Data::Struct(data) => Ok(vec![Case { path: quote!(Self), fields: fields::read(&data.fields)? }]),
        Data::Enum(data) => data
            .variants
            .iter()
            .map(|variant| {
                refuse_attributes(&variant.attrs)?;
                let name = &variant.ident;
                Ok(Case { path: quote!(Self::#name), fields: fields::read(&variant.fields)? })
            })
            .collect(),
        Data::Union(_) => Err(Error::new_spanned(&input.ident, "a module is a struct or an enum, not a union")),
    }
}

fn mentions(tokens: TokenStream, is_sought: &dyn Fn(&syn::Ident) -> bool) -> bool {
    tokens.into_iter().any(|token| match token {
        TokenTree::Ident(name) => is_sought(&name),
        TokenTree::Group(group) => mentions(group.stream(), is_sought),
        _ => false,
    })
}

/// The generics of the two implementations.
fn bounds(input: &DeriveInput, cases: &[Case<'_>]) -> (Generics, Generics) {
    let (mut module, mut duplicate) = (input.generics.clone(), input.generics.clone());
    for Field { ty, role, .. } in cases.iter().flat_map(|case| &case.fields) {
        // A bound on a type that contains this one would never resolve.
        if mentions(ty.to_token_stream(), &|name| *name == input.ident || name == "Self") {
            continue;
        }
        // The unused lifetime puts the check off until `duplicate` is called, so a module need not be copyable.
        duplicate.make_where_clause().predicates.push(match role {
            Role::Skipped => parse_quote!(for<'deferred> #ty: ::core::clone::Clone),
            _ => parse_quote!(for<'deferred> #ty: ::tefra::nn::Duplicate),
        });
        let is_parameter = |name: &syn::Ident| input.generics.type_params().any(|parameter| parameter.ident == *name);
        if *role != Role::Skipped && mentions(ty.to_token_stream(), &is_parameter) {
            module.make_where_clause().predicates.push(parse_quote!(#ty: ::tefra::nn::Module));
        }
    }
    (module, duplicate)
}

pub fn expand(input: &DeriveInput) -> Result<TokenStream> {
    let (name, cases) = (&input.ident, cases(input)?);
    let (module, duplicate) = bounds(input, &cases);
    let (parameters, arguments, module_bounds) = module.split_for_impl();
    let duplicate_bounds = &duplicate.where_clause;
    let (visits, copies) = (cases.iter().map(Case::visit), cases.iter().map(Case::duplicate));
    // `#[tefra_layer]` marks the built-in layers that `LayerMut` has a variant for.
    let layers = if input.attrs.iter().any(|attribute| attribute.path().is_ident("tefra_layer")) {
        quote!(vec![(String::new(), ::tefra::nn::LayerMut::#name(self))])
    } else {
        let arms = cases.iter().map(Case::layers);
        quote!(match *self { #(#arms)* })
    };
    Ok(quote! {
        #[automatically_derived]
        impl #parameters ::tefra::nn::Module for #name #arguments #module_bounds {
            #[allow(unused_variables)]
            fn visit(&self, visitor: &mut ::tefra::nn::Visitor<'_>) {
                match *self { #(#visits)* }
            }

            #[allow(unused_variables)]
            fn named_layers_mut(&mut self) -> ::std::vec::Vec<(::std::string::String, ::tefra::nn::LayerMut<'_>)> {
                #layers
            }
        }

        #[automatically_derived]
        impl #parameters ::tefra::nn::Duplicate for #name #arguments #duplicate_bounds {
            #[allow(unused_variables)]
            fn duplicate_with(&self, copies: &mut ::tefra::nn::Copies) -> Self {
                match *self { #(#copies)* }
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_misused_attribute_is_refused_with_its_cause() {
        let refusals: [(DeriveInput, &str); 6] = [
            (parse_quote! { struct M { #[module(skp)] a: A } }, "expected `skip`"),
            (parse_quote! { struct M { #[module(skip, flatten)] a: A } }, "only one of"),
            (parse_quote! { struct M { #[module(rename = "a.")] a: A } }, "may be empty"),
            (parse_quote! { struct M { a: A, #[module(rename = "a")] b: A } }, "two fields have the name `a`"),
            (parse_quote! { enum M { #[module(skip)] V(A) } }, "belongs on a field"),
            (parse_quote! { union M { a: A } }, "not a union"),
        ];
        for (input, cause) in refusals {
            let message = expand(&input).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }
}

//! The standard containers as modules: lists and tuples name their elements by index, and maps by key.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::sync::Arc;

use super::{Copies, Duplicate, LayerMut, Module, Visitor};

macro_rules! pointers {
    ($($pointer:ty: |$this:ident| $unique:expr),*) => {$(
        impl<T: Module + ?Sized> Module for $pointer {
            fn visit(&self, visitor: &mut Visitor<'_>) {
                (**self).visit(visitor);
            }

            fn named_layers_mut(&mut self) -> Vec<(String, LayerMut<'_>)> {
                let $this = self;
                $unique.map(T::named_layers_mut).unwrap_or_default()
            }
        }
    )*};
}
pointers! {
    &T: |_shared| None,
    &mut T: |this| Some(&mut **this),
    Box<T>: |this| Some(&mut **this),
    Arc<T>: |this| Arc::get_mut(this)
}

impl<T: Duplicate> Duplicate for Box<T> {
    fn duplicate_with(&self, copies: &mut Copies) -> Self {
        Self::new(T::duplicate_with(self, copies))
    }
}

impl<T: Duplicate> Duplicate for Arc<T> {
    fn duplicate_with(&self, copies: &mut Copies) -> Self {
        Self::new(T::duplicate_with(self, copies))
    }
}

impl<T: Module> Module for Option<T> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        if let Some(module) = self {
            module.visit(visitor);
        }
    }

    fn named_layers_mut(&mut self) -> Vec<(String, LayerMut<'_>)> {
        self.as_mut().map(T::named_layers_mut).unwrap_or_default()
    }
}

impl<T: Duplicate> Duplicate for Option<T> {
    fn duplicate_with(&self, copies: &mut Copies) -> Self {
        self.as_ref().map(|module| module.duplicate_with(copies))
    }
}

macro_rules! lists {
    ($($list:ty $(where $length:ident)?),*) => {$(
        impl<T: Module $(, const $length: usize)?> Module for $list {
            fn visit(&self, visitor: &mut Visitor<'_>) {
                for (index, module) in self.iter().enumerate() {
                    visitor.element(index, module);
                }
            }

            fn named_layers_mut(&mut self) -> Vec<(String, LayerMut<'_>)> {
                self.iter_mut().enumerate().flat_map(|(index, module)| LayerMut::under(index, module)).collect()
            }
        }
    )*};
}
lists!([T], Vec<T>, [T; N] where N);

impl<T: Duplicate> Duplicate for Vec<T> {
    fn duplicate_with(&self, copies: &mut Copies) -> Self {
        self.iter().map(|module| module.duplicate_with(copies)).collect()
    }
}

impl<T: Duplicate, const N: usize> Duplicate for [T; N] {
    fn duplicate_with(&self, copies: &mut Copies) -> Self {
        self.each_ref().map(|module| module.duplicate_with(copies))
    }
}

impl<K: AsRef<str>, T: Module> Module for BTreeMap<K, T> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        for (name, module) in self {
            visitor.child(name.as_ref(), module);
        }
    }

    fn named_layers_mut(&mut self) -> Vec<(String, LayerMut<'_>)> {
        self.iter_mut().flat_map(|(name, module)| LayerMut::under(name.as_ref(), module)).collect()
    }
}

impl<K: Clone + Ord, T: Duplicate> Duplicate for BTreeMap<K, T> {
    fn duplicate_with(&self, copies: &mut Copies) -> Self {
        self.iter().map(|(name, module)| (name.clone(), module.duplicate_with(copies))).collect()
    }
}

impl<T: ?Sized> Module for PhantomData<T> {
    fn visit(&self, _: &mut Visitor<'_>) {}
}

impl<T: ?Sized> Duplicate for PhantomData<T> {
    fn duplicate_with(&self, _: &mut Copies) -> Self {
        Self
    }
}

macro_rules! tuples {
    ($(($($name:ident $index:tt),*))*) => {$(
        impl<$($name: Module),*> Module for ($($name,)*) {
            fn visit(&self, visitor: &mut Visitor<'_>) {
                $(visitor.element($index, &self.$index);)*
            }

            fn named_layers_mut(&mut self) -> Vec<(String, LayerMut<'_>)> {
                [$(LayerMut::under($index, &mut self.$index)),*].into_iter().flatten().collect()
            }
        }

        impl<$($name: Duplicate),*> Duplicate for ($($name,)*) {
            fn duplicate_with(&self, copies: &mut Copies) -> Self {
                ($(self.$index.duplicate_with(copies),)*)
            }
        }
    )*};
}
tuples!((A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3));

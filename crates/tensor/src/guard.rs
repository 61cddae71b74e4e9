//! Guards for thread-local modes. Unlike a closure, a guard keeps the caller's line under `#[track_caller]`.

/// Declares a guard whose `set` replaces the value in a thread-local `Cell`, and which restores it when dropped.
macro_rules! thread_local_guard {
    ($(#[$doc:meta])* $visibility:vis struct $name:ident($key:ident: $type:ty)) => {
        $(#[$doc])*
        $visibility struct $name($type, std::marker::PhantomData<*const ()>);

        impl $name {
            #[inline]
            pub(crate) fn set(value: $type) -> Self {
                Self($key.replace(value), std::marker::PhantomData)
            }
        }

        impl Drop for $name {
            #[inline]
            fn drop(&mut self) {
                $key.set(self.0);
            }
        }
    };
}

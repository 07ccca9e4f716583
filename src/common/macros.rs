//! Macros that the whole crate uses.

/// Implements `Debug` with the type's name alone, for types that hold closures or users' data.
macro_rules! opaque_debug {
    ($name:ident $(<$($parameter:tt),*>)? $(where $($bounds:tt)*)?) => {
        impl $(<$($parameter),*>)? std::fmt::Debug for $name $(<$($parameter),*>)?
        $(where $($bounds)*)?
        {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    };
}

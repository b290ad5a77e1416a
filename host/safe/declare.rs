//! One declaration for both interfaces.

/// [`rowfuse_ops::operation!`], and a method of the safe `Call` for each optional field.
macro_rules! declare {
    (
        $(#[$attribute:meta])*
        pub struct $name:ident as $this:ident {
            required { $($required:tt)* }
            optional {$(
                $(#[$doc:meta])*
                $field:ident: $type:ty
                $(= $access:ident($extent:ident, $types:ident) $(.$method:ident($($argument:expr),*))*)?;
            )*}
        }
    ) => {
        rowfuse_ops::operation! {
            $(#[$attribute])*
            pub struct $name as $this {
                required { $($required)* }
                optional {$(
                    $(#[$doc])*
                    $field: $type $(= $access($extent, $types) $(.$method($($argument),*))*)?;
                )*}
            }
        }

        impl<'a> crate::safe::Call<'a, $name> {
            $(declare!(@method [$(#[$doc])*] $field: $type $(, $access $types)?);)*
            declare!(@method [#[doc = "Sets how the GPU is used."]] options: crate::LaunchOptions);
        }
    };

    (@method [$($doc:tt)*] $field:ident: $type:ty) => {
        $($doc)*
        pub fn $field(mut self, $field: $type) -> Self {
            self.raw.$field = $field;
            self
        }
    };
    // Where only one type is possible, the compiler checks it.
    (@method $doc:tt $field:ident: $type:ty, $access:ident F32) => { declare!(@operand $doc $field $access [] f32); };
    (@method $doc:tt $field:ident: $type:ty, $access:ident F32OrElement) => { declare!(@operand $doc $field $access [] f32); };
    (@method $doc:tt $field:ident: $type:ty, $access:ident I32) => { declare!(@operand $doc $field $access [] i32); };
    (@method $doc:tt $field:ident: $type:ty, $access:ident Bytes) => { declare!(@operand $doc $field $access [] u8); };
    (@method $doc:tt $field:ident: $type:ty, $access:ident $types:ident) => { declare!(@operand $doc $field $access [T] T); };

    (@operand [$($doc:tt)*] $field:ident $access:ident [$($generic:ident)?] $element:ident) => {
        $($doc)*
        pub fn $field<$($generic: crate::Element)?>(
            mut self,
            $field: impl Into<declare!(@view $access 'a $element)>,
        ) -> Self {
            let view: declare!(@view $access 'a $element) = $field.into();
            self.raw.$field = Some(self.borrows.add::<$element, _>(stringify!($field), view));
            self
        }
    };
    (@view Read $lifetime:lifetime $element:ident) => { crate::View<$lifetime, $element> };
    (@view $output:ident $lifetime:lifetime $element:ident) => { crate::ViewMut<$lifetime, $element> };
}

pub(crate) use declare;

//! Implements serde for types that are stored as the text of their `Display` and `FromStr`.

/// Implements `Serialize` through `Display`.
macro_rules! serialize_as_text {
    ($name:ident $(<$parameter:ident: $bound:path>)?) => {
        impl$(<$parameter: $bound>)? serde::Serialize for $name$(<$parameter>)? {
            fn serialize<S: serde::Serializer>(
                &self,
                serializer: S,
            ) -> std::result::Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }
    };
}

/// Implements `Serialize` through `Display`, and `Deserialize` through `FromStr`.
macro_rules! serde_as_text {
    ($name:ident $(<$parameter:ident: $bound:path>)?) => {
        $crate::model::serialize_as_text!($name$(<$parameter: $bound>)?);

        impl<'de $(, $parameter: $bound)?> serde::Deserialize<'de> for $name$(<$parameter>)? {
            fn deserialize<D: serde::Deserializer<'de>>(
                deserializer: D,
            ) -> std::result::Result<Self, D::Error> {
                deserializer.deserialize_str($crate::model::TextVisitor(std::marker::PhantomData))
            }
        }
    };
}

pub(crate) use {serde_as_text, serialize_as_text};

/// A serde visitor that parses a string with `FromStr`. Parsing inside the deserializer lets an
/// error report where the value is in the file.
pub struct TextVisitor<T>(pub std::marker::PhantomData<T>);

impl<T: std::str::FromStr<Err: std::fmt::Display>> serde::de::Visitor<'_> for TextVisitor<T> {
    type Value = T;

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("a string")
    }

    fn visit_str<E: serde::de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }
}

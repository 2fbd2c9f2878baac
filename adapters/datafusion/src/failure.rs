//! A `DataFusionError` as a message, so that a worker's error reaches the query as that error.

use std::io;

use datafusion::arrow::error::ArrowError;
use datafusion::error::DataFusionError;
use prost::Message;

/// A longer text is cut, so that the notice stays within gRPC's limit on messages.
const MAX_TEXT_BYTES: usize = 64 * 1024;

#[derive(Message)]
pub(crate) struct Failure {
    /// The name of the variant. One that is not known here arrives as `External`, with its text.
    #[prost(string, tag = "1")]
    variant: String,
    #[prost(string, tag = "2")]
    text: String,
    /// The `Context` layers around the error, innermost first.
    #[prost(string, repeated, tag = "3")]
    contexts: Vec<String>,
}

/// Writes both directions for the variants of an error that hold only a text.
macro_rules! text_variants {
    ($error:ident, $split:ident, $join:ident: $($variant:ident),+) => {
        fn $split(error: &$error) -> Option<Failure> {
            match error {
                $($error::$variant(text) => {
                    Some(Failure::new(stringify!($error::$variant), text))
                })+
                _ => None,
            }
        }

        fn $join(failure: &Failure) -> Option<$error> {
            $(if failure.variant == stringify!($error::$variant) {
                return Some($error::$variant(failure.text.clone()));
            })+
            None
        }
    };
}

text_variants!(DataFusionError, split_datafusion, join_datafusion:
    NotImplemented, Internal, Plan, Configuration, Execution, ResourcesExhausted, Substrait, Ffi);
text_variants!(ArrowError, split_arrow, join_arrow:
    NotYetImplemented, CastError, MemoryError, ParseError, SchemaError, ComputeError,
    ArithmeticOverflow, CsvError, JsonError, AvroError, IpcError, InvalidArgumentError,
    ParquetError, CDataInterface);

impl Failure {
    fn new(variant: &str, text: &str) -> Self {
        Self { variant: variant.to_owned(), text: bounded(text), contexts: Vec::new() }
    }
}

fn bounded(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_TEXT_BYTES)].to_owned()
}

impl From<&DataFusionError> for Failure {
    fn from(error: &DataFusionError) -> Self {
        let known = match error {
            DataFusionError::Shared(inner) => Some(Self::from(&**inner)),
            DataFusionError::Diagnostic(_, inner) => Some(Self::from(&**inner)),
            DataFusionError::Context(context, inner) => {
                let mut failure = Self::from(&**inner);
                failure.contexts.push(bounded(context));
                Some(failure)
            }
            DataFusionError::ArrowError(inner, _) => match **inner {
                ArrowError::DivideByZero => Some(Self::new("DivideByZero", "")),
                _ => split_arrow(inner),
            },
            DataFusionError::IoError(inner) => Some(Self::new("IoError", &inner.to_string())),
            DataFusionError::External(inner) => Some(Self::new("External", &inner.to_string())),
            _ => split_datafusion(error),
        };
        known.unwrap_or_else(|| Self::new("External", &error.to_string()))
    }
}

impl From<Failure> for DataFusionError {
    fn from(failure: Failure) -> Self {
        let root =
            join_datafusion(&failure).or_else(|| join_arrow(&failure).map(Self::from)).unwrap_or_else(|| {
                match failure.variant.as_str() {
                    "DivideByZero" => ArrowError::DivideByZero.into(),
                    "IoError" => io::Error::other(failure.text).into(),
                    _ => Self::External(failure.text.into()),
                }
            });
        failure.contexts.into_iter().fold(root, Self::context)
    }
}

/// An error of the exchange itself. Callers can downcast to its type.
pub(crate) fn external(error: impl std::error::Error + Send + Sync + 'static) -> DataFusionError {
    DataFusionError::External(Box::new(error))
}

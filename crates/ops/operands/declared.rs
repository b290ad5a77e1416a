//! What an operation says of one operand. There are M rows of N columns.

use rowfuse_runtime::DType;

/// The checks, the tuner's buffers and the tests' operands all follow from this.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Operand {
    /// The name of its field, which errors give.
    pub name: &'static str,
    pub is_required: bool,
    pub access: Access,
    pub extent: Extent,
    pub types: Types,
    pub is_leader: bool,
    pub may_be_in_place: bool,
    pub may_skip_columns: bool,
    pub may_be_nested: bool,
    pub indexing: Option<Indexing>,
}

/// What the kernels do with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
    /// An output whose earlier values matter.
    Update,
}

/// How its size follows from M and N.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Extent {
    Rows,
    /// Any number of rows, of which the operand that is [`indexing`](Operand::indexing) picks M.
    Source,
    /// N rows of M.
    Transposed,
    PerRow,
    PerColumn,
    One,
    /// A matrix that spans go over, and whose size the operation checks. It is given no stash.
    Table,
    /// An array whose length the operation checks.
    List,
    /// As many bytes as the operation asks for.
    Workspace,
}

/// The types that it may have. The element type is the leader's: f32, f16 or bf16.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Types {
    Element,
    ElementOrF32,
    /// The same two, of which f32 is the usual.
    F32OrElement,
    ElementOrFp8,
    Fp8,
    F32,
    I32,
    /// i64 or i32.
    Index,
    /// f32, i64 or i32.
    Count,
    Bytes,
}

/// The values with which a row does its full work: those below `limit`, other than `ignored`.
#[derive(Clone, Copy, Debug)]
pub struct Indexing {
    pub limit: usize,
    pub ignored: Option<i64>,
}

macro_rules! constructors {
    ($($access:ident),*) => {$(
        /// How a declaration starts an operand.
        #[allow(non_snake_case)]
        #[inline(always)]
        pub fn $access(extent: Extent, types: Types) -> Operand {
            Operand {
                name: "",
                is_required: true,
                access: Access::$access,
                extent,
                types,
                is_leader: false,
                may_be_in_place: false,
                may_skip_columns: false,
                may_be_nested: false,
                indexing: None,
            }
        }
    )*};
}

constructors!(Read, Write, Update);

impl Operand {
    #[doc(hidden)]
    #[inline(always)]
    pub fn named(self, name: &'static str, is_required: bool) -> Self {
        Self {
            name,
            is_required,
            ..self
        }
    }

    /// The one matrix that gives the shape and the element type, and that spans are cut to suit.
    #[inline(always)]
    pub fn leader(self) -> Self {
        Self {
            is_leader: true,
            ..self
        }
    }

    /// An output like this may be the very memory of an input like this. The thread that writes an
    /// element must then be the one that has read it.
    #[inline(always)]
    pub fn in_place(self) -> Self {
        self.in_place_if(true)
    }

    #[inline(always)]
    pub fn in_place_if(self, may_be_in_place: bool) -> Self {
        Self {
            may_be_in_place,
            ..self
        }
    }

    /// It may have any column stride.
    #[inline(always)]
    pub fn skipping_columns(self) -> Self {
        Self {
            may_skip_columns: true,
            ..self
        }
    }

    /// It may have batches, and slabs of its own size, as a [`Nested`](rowfuse_rows::Nested) view does.
    #[inline(always)]
    pub fn nested(self) -> Self {
        Self {
            may_be_nested: true,
            ..self
        }
    }

    /// Its values are indices.
    #[inline(always)]
    pub fn indexing(self, limit: usize, ignored: Option<i64>) -> Self {
        Self {
            indexing: Some(Indexing { limit, ignored }),
            ..self
        }
    }

    #[inline(always)]
    pub fn extent_if(self, condition: bool, extent: Extent) -> Self {
        if condition {
            Self { extent, ..self }
        } else {
            self
        }
    }

    #[inline(always)]
    pub fn update_if(self, condition: bool) -> Self {
        if condition {
            Self {
                access: Access::Update,
                ..self
            }
        } else {
            self
        }
    }

    #[inline(always)]
    pub fn is_output(&self) -> bool {
        self.access != Access::Read
    }
}

impl Types {
    /// Those that go with an element type, the usual one first. Some may be there twice.
    #[inline(always)]
    pub fn allowed(self, element: DType) -> [DType; 3] {
        use DType::*;
        match self {
            Self::Element => [element; 3],
            Self::ElementOrF32 => [element, F32, F32],
            Self::ElementOrFp8 => [element, E4M3, E5M2],
            Self::F32OrElement => [F32, element, element],
            Self::Count => [F32, I64, I32],
            Self::Fp8 => [E4M3, E5M2, E5M2],
            Self::F32 => [F32; 3],
            Self::I32 => [I32; 3],
            Self::Index => [I64, I32, I32],
            Self::Bytes => [U8; 3],
        }
    }
}

//! The structs and constants that the host shares with the kernels.
//!
//! `build.rs` includes this file too, and compiles the kernels with [`assertions`] appended. So a
//! size, an offset or a value that differs from the one in `cuda/` fails the build.

use std::mem::offset_of;

use super::Scalar;

/// Defines each constant, and compares it with an expression of the kernels.
macro_rules! constants {
    ($($(#[$doc:meta])* $name:ident: $type:ty = $value:expr => $theirs:literal;)*) => {
        $($(#[$doc])* pub const $name: $type = $value;)*

        fn constant_checks() -> Vec<String> {
            vec![$(format!("{} == {}", $theirs, $name)),*]
        }
    };
}

/// Defines each struct, and compares its size and its fields' places with a type of the kernels.
macro_rules! structs {
    ($($(#[$attribute:meta])* struct $name:ident = $theirs:literal { $($field:ident: $type:ty,)* })*) => {
        $(
            #[derive(Clone, Copy)]
            #[repr(C)]
            $(#[$attribute])*
            pub struct $name { $(pub $field: $type,)* }
        )*

        fn struct_checks() -> Vec<String> {
            vec![$(
                format!("sizeof({}) == {}", $theirs, size_of::<$name>()),
                $(format!(
                    "offsetof({0}, {1}) == {2} && sizeof({0}::{1}) == {3}",
                    $theirs, stringify!($field), offset_of!($name, $field), size_of::<$type>()
                ),)*
            )*]
        }
    };
}

constants! {
    /// How many blocks of the kernel that adds to buckets a multiprocessor runs at once.
    ACCUMULATE_BLOCKS: usize = 2 => "ACCUMULATE_BLOCKS";
    CARRIES_PER_THREAD: usize = 4 => "CARRIES_PER_THREAD";
    /// How many blocks of the kernel that adds in chains a multiprocessor runs at once.
    CHAIN_BLOCKS: usize = 2 => "CHAIN_BLOCKS";
    /// The bytes of one entry of a sorted list: a point's index and its bucket.
    ENTRY_BYTES: usize = 8 => "sizeof(Entry)";
    /// How many bits of each scalar a tile sort cuts digits from in one reading.
    KEPT_BITS: u32 = 80 => "KEPT_BITS";
    /// For how many sweeps a chain's next points are listed at a time.
    LINKED_SWEEPS: usize = 16 => "LINKED_SWEEPS";
    LOG_LOW_TWIDDLES: u32 = 18 => "LOG_LOW_TWIDDLES";
    /// The instances of a template in which one thread evaluates a narrow row.
    INSTANCES_PER_THREAD: usize = 6 => "INSTANCES_PER_THREAD";
    LOG_TILE: u32 = 9 => "LOG_TILE";
    /// The levels that the middle of a derivative takes when it twists its nodes.
    LOG_TWISTED: u32 = 8 => "LOG_TWISTED";
    MATRIX_BYTES: usize = 1536 => "sizeof(FactorMatrix)";
    MAX_BATCH: usize = 16 => "MAX_BATCH";
    /// The most runs of equal scalars whose points one thread adds.
    MOST_EQUAL_RUNS: usize = 30 => "MOST_EQUAL_RUNS";
    MULTIPLES_PER_THREAD: usize = 8 => "MULTIPLES_PER_THREAD";
    /// The threads of a block in the NTT's passes on the tensor cores.
    NTT_THREADS: usize = 256 => "32 * NTT_WARPS";
    /// How many blocks of a kernel that adds points a multiprocessor runs at once.
    POINT_BLOCKS: usize = 3 => "POINT_BLOCKS";
    /// The threads of a block in the kernels that work on points.
    POINT_THREADS: usize = 128 => "POINT_THREADS";
    PORT: u32 = 1 << 31 => "PORT";
    /// The threads that share a long row of a matrix.
    ROW_THREADS: usize = 16 => "ROW_THREADS";
    SORT_THREADS: usize = 256 => "SORT_THREADS";
    /// The entries that one block sorts.
    SORT_TILE: usize = 16 * SORT_THREADS => "SORT_TILE";
    TRIAL_BUCKET_ENTRIES: usize = 64 => "TRIAL_BUCKET_ENTRIES";
    /// What a thread keeps of an addition that waits for its inverse.
    WAITING_BYTES_G1: usize = 4 * 48 => "sizeof(Waiting<Fp>) / POINT_THREADS";
    WAITING_BYTES_G2: usize = 5 * 48 => "sizeof(Waiting<Fp2>) / POINT_THREADS";
    /// The nodes that a block of the twisted middle takes.
    TWISTED_NODES: u32 = 4 => "TWISTED_NODES";
}

#[derive(Clone, Copy)]
#[repr(u32)]
pub enum Action {
    Set,
    SetBitReversed,
    Add,
    Multiply,
    AddProduct,
    List,
}

structs! {
    struct Term = "Term" {
        column: u32,
        coefficient: u32,
    }

    struct Instance = "Instance" {
        first_row: u32,
        first_variable: u32,
        first_port: u32,
    }

    #[derive(Default)]
    struct Mask = "Mask" {
        words: u64,
        ranks: u64,
    }

    #[derive(Default)]
    struct Witness = "Witness" {
        ones: u64,
        wide: Mask,
        values: u64,
    }

    struct SBox = "SBox" {
        input: u64,
        key: [u32; 8],
    }

    struct Expansion = "Expansion" {
        values: u64,
        stored: u64,
        sboxes: u64,
        sbox_count: u32,
        stored_each: u32,
        first: u32,
        end: u32,
    }

    #[repr(align(16))]
    struct RowValues = "RowValues" {
        weight: Scalar,
        values: u64,
        factors: u64,
        shift: Mask,
        wide: Mask,
        bytes: u64,
        first: u32,
        end: u32,
        log_length: u32,
        log_factors: u32,
        action: Action,
        weighted: u32,
    }

    struct SparseProduct = "SparseProduct" {
        out: RowValues,
        starts: u64,
        terms: u64,
        instances: u64,
        ports: u64,
        coefficients: u64,
        head: Witness,
        rest: Witness,
        base: Witness,
        head_end: u32,
        instance_count: u32,
    }

    #[derive(Default)]
    struct NttPass = "NttPass" {
        from: u64,
        to: u64,
        factors: u64,
        addends: u64,
        twiddles: u64,
        matrices: u64,
        table: u64,
        log_n: u32,
        first_stage: u32,
        stages: u32,
        root_node: u32,
        log_parts: u32,
    }

    struct NarrowVector = "NarrowVector" {
        bytes: u64,
        wide: Mask,
        values: u64,
        integers: u64,
    }

    #[derive(Debug)]
    struct Windows = "Windows" {
        first_bit: u32,
        width: u32,
        count: u32,
        per_pass: u32,
    }

    struct ScalarSet = "ScalarSet" {
        scalars: u64,
        points: u64,
        count: u32,
        stride: u32,
        index: u32,
        sets: u32,
    }

    struct Selection = "Selection" {
        used: Mask,
        first: u32,
        end: u32,
    }

    struct Batch = "Batch" {
        ones: [u64; MAX_BATCH],
        count: u32,
    }

    #[derive(Default)]
    struct Level = "Level" {
        digits: u64,
        points: u64,
        entries: u64,
        count: u64,
        cursors: u64,
        out: u64,
        n: u32,
        shift: u32,
        bits: u32,
    }

    struct Lists = "Lists" {
        entries: u64,
        ends: u64,
        n: u32,
        count: u32,
        range_bits: u32,
        prefix_bits: u32,
    }

    struct Outcome = "Outcome" {
        entry_count: u64,
        crowded: u64,
    }

    struct EqualRuns = "EqualRuns" {
        count: u32,
        len: u32,
        firsts: [u32; MOST_EQUAL_RUNS],
    }

    struct Points = "Points<Fp2>" {
        key: u64,
        sums: u64,
        key_count: u32,
    }

    struct Carries = "Carries<Fp2>" {
        points: u64,
        buckets: u64,
        count: u32,
    }

    struct Chains = "Chains<Fp2>" {
        entries: u64,
        entry_count: u64,
        points: Points,
        sums: u64,
        digits: u64,
        waiting: u64,
        links: u64,
        buckets: u32,
        row_bits: u32,
        most_each: u32,
    }
}

impl Points {
    /// Points that are all in one list.
    pub fn at(address: u64) -> Self {
        Self { key: address, sums: address, key_count: 0 }
    }
}

/// C++ that compiles only if the kernels agree with this file.
pub fn assertions() -> String {
    let actions = [
        ("SET", Action::Set),
        ("SET_BIT_REVERSED", Action::SetBitReversed),
        ("ADD", Action::Add),
        ("MULTIPLY", Action::Multiply),
        ("ADD_PRODUCT", Action::AddProduct),
        ("LIST", Action::List),
    ];
    let actions = actions.map(|(name, action)| format!("{name} == {}", action as u32));
    let checks = constant_checks().into_iter().chain(struct_checks()).chain(actions);
    checks.map(|check| format!("static_assert({check}, \"abi.rs expects {check}\");\n")).collect()
}

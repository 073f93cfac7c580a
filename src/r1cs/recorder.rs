//! Records a circuit's matrices from its synthesis.
//!
//! The rows are cut into pieces at the two outermost levels of namespaces, and pieces that are
//! equal up to a renaming of variables become instances of one template.

use std::mem;

use anyhow::Context;
use bellperson::{Circuit, ConstraintSystem, Index, LinearCombination, SynthesisError, Variable};
use blstrs::Scalar;
use rustc_hash::FxHashMap;

use super::matrices::{Instance, Matrices, PORT, Sparse, Template, Term};

const CUT_DEPTH: usize = 2;

/// The matrices of `circuit` with its last outermost namespace standing `blocks` times, each copy
/// with variables of its own. Only that one block is synthesised.
pub fn record(circuit: impl Circuit<Scalar>, blocks: usize) -> Result<Matrices, SynthesisError> {
    let prefix = Prefix::record(circuit, None)?;
    let last = prefix.0.last_outermost;
    Ok(prefix.0.repeated(last, blocks, |_, shared| shared))
}

/// The start of a circuit whose blocks each read other variables of what comes before them.
pub struct Prefix(Recorder);

impl Prefix {
    /// Synthesises a circuit up to the namespace `end`, or else whole.
    pub fn record(
        circuit: impl Circuit<Scalar>,
        end: Option<&str>,
    ) -> Result<Self, SynthesisError> {
        let mut recorder = Recorder { end: end.map(Into::into), ..Recorder::default() };
        recorder.now.inputs = 1;
        match circuit.synthesize(&mut recorder) {
            Err(error) if !recorder.has_ended => return Err(error),
            _ => recorder.cut(),
        }
        Ok(Self(recorder))
    }

    fn start(&self, namespace: &str) -> anyhow::Result<Start> {
        let found = self.0.namespaces.get(namespace).copied();
        found.with_context(|| format!("the circuit has no namespace {namespace:?}"))
    }

    /// The number of private variables before a namespace of the two outermost levels.
    pub fn first_private(&self, namespace: &str) -> anyhow::Result<usize> {
        Ok(self.start(namespace)?.position.private)
    }

    /// The matrices with everything from `namespace` on standing `blocks` times. Where the first
    /// block reads an earlier private variable, a later one reads `shared(block, variable)`.
    pub fn repeated(
        self,
        namespace: &str,
        blocks: usize,
        shared: impl Fn(usize, usize) -> usize,
    ) -> anyhow::Result<Matrices> {
        let start = self.start(namespace)?;
        Ok(self.0.repeated(start, blocks, shared))
    }
}

/// How much has been synthesised.
#[derive(Clone, Copy, Default)]
struct Position {
    inputs: usize,
    private: usize,
    rows: usize,
}

/// Where a namespace began, and how many pieces came before it.
#[derive(Clone, Copy, Default)]
struct Start {
    position: Position,
    pieces: usize,
}

#[derive(Default, PartialEq, Eq, Hash)]
struct Shape {
    sides: [Sparse; 3],
    variables: usize,
}

struct Piece {
    shape: usize,
    first_row: usize,
    first_private: usize,
    ports: Vec<Index>,
}

#[derive(Default)]
struct Recorder {
    now: Position,
    depth: usize,
    /// The first of each name, of the two outermost levels.
    namespaces: FxHashMap<String, Start>,
    last_outermost: Start,
    /// Once this namespace has begun, nothing is recorded and allocating fails.
    end: Option<String>,
    has_ended: bool,
    /// Where the open piece began, its rows, and its ports' numbers.
    start: Position,
    open: Shape,
    open_ports: FxHashMap<Index, u32>,
    shapes: FxHashMap<Shape, usize>,
    pieces: Vec<Piece>,
    coefficients: FxHashMap<[u64; 4], u32>,
}

/// The keys of a map whose values number them from zero, in that order.
fn numbered<K, V: Ord + Copy>(map: FxHashMap<K, V>) -> impl Iterator<Item = K> {
    let mut entries: Vec<_> = map.into_iter().collect();
    entries.sort_unstable_by_key(|&(_, number)| number);
    entries.into_iter().map(|(key, _)| key)
}

impl Recorder {
    fn cut(&mut self) {
        let start = mem::replace(&mut self.start, self.now);
        if self.now.rows == start.rows {
            return;
        }
        let mut shape = mem::take(&mut self.open);
        shape.variables = self.now.private - start.private;
        let next = self.shapes.len();
        self.pieces.push(Piece {
            shape: *self.shapes.entry(shape).or_insert(next),
            first_row: start.rows,
            first_private: start.private,
            ports: numbered(mem::take(&mut self.open_ports)).collect(),
        });
    }

    fn repeated(
        mut self,
        start: Start,
        blocks: usize,
        shared: impl Fn(usize, usize) -> usize,
    ) -> Matrices {
        let (from, to, originals) = (start.position, self.now, start.pieces..self.pieces.len());
        for block in 1..blocks {
            let at = self.now;
            let moved = |&port: &Index| match port {
                Index::Input(i) if i >= from.inputs => Index::Input(i - from.inputs + at.inputs),
                Index::Aux(i) if i >= from.private => Index::Aux(i - from.private + at.private),
                Index::Aux(i) => Index::Aux(shared(block, i)),
                input => input,
            };
            for original in originals.clone() {
                let piece = &self.pieces[original];
                self.pieces.push(Piece {
                    shape: piece.shape,
                    first_row: piece.first_row - from.rows + at.rows,
                    first_private: piece.first_private - from.private + at.private,
                    ports: piece.ports.iter().map(moved).collect(),
                });
            }
            self.now.inputs += to.inputs - from.inputs;
            self.now.private += to.private - from.private;
            self.now.rows += to.rows - from.rows;
        }
        (self.start, self.has_ended) = (self.now, false);
        // Groth16 needs the inputs' polynomials to be independent: each gets a row `input * 0 = 0`.
        for input in 0..self.now.inputs {
            self.enforce(|| "", |lc| lc + Variable(Index::Input(input)), |lc| lc, |lc| lc);
        }
        self.cut();
        self.finish()
    }

    fn go_on(&self) -> Result<(), SynthesisError> {
        if self.has_ended { Err(SynthesisError::Unsatisfiable) } else { Ok(()) }
    }

    fn add_row(&mut self, side: usize, row: &LinearCombination<Scalar>) {
        let sparse = &mut self.open.sides[side];
        for (Variable(index), &coefficient) in row.iter() {
            let limbs = blst::blst_fr::from(coefficient).l;
            if limbs == [0; 4] {
                continue;
            }
            let column = match index {
                Index::Aux(i) if i >= self.start.private => (i - self.start.private) as u32,
                outside => {
                    let next = self.open_ports.len() as u32;
                    PORT | *self.open_ports.entry(outside).or_insert(next)
                }
            };
            let next = self.coefficients.len() as u32;
            let coefficient = *self.coefficients.entry(limbs).or_insert(next);
            sparse.terms.push(Term { column, coefficient });
        }
        sparse.starts.push(sparse.terms.len() as u32);
    }

    fn finish(self) -> Matrices {
        let Position { inputs, private, rows } = self.now;
        let mut templates: Vec<_> = numbered(self.shapes)
            .map(|Shape { sides, variables }| Template { sides, variables, instances: Vec::new() })
            .collect();
        let mut ports = Vec::new();
        for piece in self.pieces {
            templates[piece.shape].instances.push(Instance {
                first_row: piece.first_row as u32,
                first_variable: (inputs + piece.first_private) as u32,
                first_port: ports.len() as u32,
            });
            ports.extend(piece.ports.iter().map(|port| match port {
                Index::Input(i) => *i as u32,
                Index::Aux(i) => (inputs + i) as u32,
            }));
        }
        let coefficients =
            numbered(self.coefficients).map(|l| blst::blst_fr { l }.into()).collect();
        Matrices { templates, ports, coefficients, inputs, variables: inputs + private, rows }
    }
}

// `is_extensible` keeps its default of false: otherwise upstream splits a PoSt among threads, and
// the layout depends on how many there are.
impl ConstraintSystem<Scalar> for Recorder {
    type Root = Self;

    fn alloc<F, A, AR>(&mut self, _: A, _: F) -> Result<Variable, SynthesisError> {
        self.go_on()?;
        self.now.private += 1;
        Ok(Variable(Index::Aux(self.now.private - 1)))
    }

    fn alloc_input<F, A, AR>(&mut self, _: A, _: F) -> Result<Variable, SynthesisError> {
        self.go_on()?;
        self.now.inputs += 1;
        Ok(Variable(Index::Input(self.now.inputs - 1)))
    }

    fn enforce<A, AR, LA, LB, LC>(&mut self, _: A, a: LA, b: LB, c: LC)
    where
        LA: FnOnce(LinearCombination<Scalar>) -> LinearCombination<Scalar>,
        LB: FnOnce(LinearCombination<Scalar>) -> LinearCombination<Scalar>,
        LC: FnOnce(LinearCombination<Scalar>) -> LinearCombination<Scalar>,
    {
        if self.has_ended {
            return;
        }
        self.add_row(0, &a(LinearCombination::zero()));
        self.add_row(1, &b(LinearCombination::zero()));
        self.add_row(2, &c(LinearCombination::zero()));
        self.now.rows += 1;
    }

    fn push_namespace<NR: Into<String>, N: FnOnce() -> NR>(&mut self, name: N) {
        if self.depth < CUT_DEPTH {
            self.cut();
            let (name, start) =
                (name().into(), Start { position: self.now, pieces: self.pieces.len() });
            self.has_ended |= self.end.as_ref() == Some(&name);
            self.namespaces.entry(name).or_insert(start);
            if self.depth == 0 {
                self.last_outermost = start;
            }
        }
        self.depth += 1;
    }

    fn pop_namespace(&mut self) {
        self.depth -= 1;
        if self.depth < CUT_DEPTH {
            self.cut();
        }
    }

    fn get_root(&mut self) -> &mut Self {
        self
    }
}

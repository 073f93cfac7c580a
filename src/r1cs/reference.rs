//! The plain synthesis that tests hold packed witnesses and recorded matrices against, and small
//! circuits for them to prove.

use bellperson::{
    Circuit, ConstraintSystem, Index, LinearCombination, SynthesisError, Variable,
    gadgets::{
        boolean::AllocatedBit, multieq::MultiEq, multipack::pack_bits, num::AllocatedNum,
        uint32::UInt32,
    },
};
use blstrs::Scalar;
use ff::Field;

use super::{Assignment, Baseline, Draft, EqualVariables, Hints, Witness};

/// Every variable's value, and every row's a, b and c.
pub struct Synthesis {
    inputs: Vec<Scalar>,
    private: Vec<Scalar>,
    pub rows: [Vec<Scalar>; 3],
}

impl Synthesis {
    pub fn of(circuit: impl Circuit<Scalar>) -> Self {
        let mut synthesis =
            Self { inputs: vec![Scalar::ONE], private: Vec::new(), rows: Default::default() };
        circuit.synthesize(&mut synthesis).unwrap();
        for input in 0..synthesis.inputs.len() {
            synthesis.enforce(|| "", |lc| lc + Variable(Index::Input(input)), |lc| lc, |lc| lc);
        }
        synthesis
    }

    pub fn variables(&self) -> Vec<Scalar> {
        [&self.inputs[..], &self.private[..]].concat()
    }

    pub fn private(&self) -> &[Scalar] {
        &self.private
    }

    pub fn witness(&self) -> Witness {
        pack(&self.variables())
    }
}

/// Packs zeros and ones as bits.
pub fn pack(values: &[Scalar]) -> Witness {
    assigned(values).into()
}

/// The same for a head, and then a block that comes `times` times.
pub fn pack_repeated(head: &[Scalar], block: &[Scalar], times: usize) -> Witness {
    let draft = Draft::new(assigned(head), 1).unwrap();
    #[allow(unsafe_code)]
    // SAFETY: no other thread has the draft.
    let placed = unsafe { draft.place(0, &assigned(block)) }.unwrap();
    draft.finish(vec![placed], times - 1).unwrap()
}

/// Three bits and then a stand-in for a hash, for each of `nodes`. A node's number is its digest, and
/// how many wide values it has.
pub fn pack_hashes(nodes: &[u64]) -> Witness {
    let mut z = Assignment::with_inputs([]);
    for &node in nodes {
        z.bits(node, 3);
        z.node_hash(0, |z| {
            (1..node).for_each(|i| _ = z.field(Scalar::from(node + i).pow_vartime([77])));
            z.field(node.into())
        });
    }
    z.into()
}

fn assigned(values: &[Scalar]) -> Assignment {
    let mut all = Assignment::default();
    for &value in values {
        if value == Scalar::ZERO || value == Scalar::ONE {
            all.bits(u64::from(value == Scalar::ONE), 1);
        } else {
            all.field(value);
        }
    }
    all
}

impl ConstraintSystem<Scalar> for Synthesis {
    type Root = Self;

    fn alloc<F, A, AR>(&mut self, _: A, value: F) -> Result<Variable, SynthesisError>
    where
        F: FnOnce() -> Result<Scalar, SynthesisError>,
    {
        self.private.push(value()?);
        Ok(Variable(Index::Aux(self.private.len() - 1)))
    }

    fn alloc_input<F, A, AR>(&mut self, _: A, value: F) -> Result<Variable, SynthesisError>
    where
        F: FnOnce() -> Result<Scalar, SynthesisError>,
    {
        self.inputs.push(value()?);
        Ok(Variable(Index::Input(self.inputs.len() - 1)))
    }

    fn enforce<A, AR, LA, LB, LC>(&mut self, _: A, a: LA, b: LB, c: LC)
    where
        LA: FnOnce(LinearCombination<Scalar>) -> LinearCombination<Scalar>,
        LB: FnOnce(LinearCombination<Scalar>) -> LinearCombination<Scalar>,
        LC: FnOnce(LinearCombination<Scalar>) -> LinearCombination<Scalar>,
    {
        let zero = LinearCombination::zero;
        for (side, row) in self.rows.iter_mut().zip([a(zero()), b(zero()), c(zero())]) {
            side.push(row.eval(&self.inputs, &self.private));
        }
    }

    fn push_namespace<NR, N>(&mut self, _: N) {}

    fn pop_namespace(&mut self) {}

    fn get_root(&mut self) -> &mut Self {
        self
    }
}

/// A public seed, then blocks that each split a value into bits, AND some of them, square the
/// value and publish the square: short and long rows, bits and wide variables, shared and own.
#[derive(Clone, Copy)]
pub struct Toy {
    pub seed: u64,
    pub blocks: usize,
}

impl Circuit<Scalar> for Toy {
    fn synthesize<CS: ConstraintSystem<Scalar>>(self, cs: &mut CS) -> Result<(), SynthesisError> {
        let seed = AllocatedNum::alloc(cs.namespace(|| "seed"), || Ok(Scalar::from(self.seed)))?;
        seed.inputize(cs.namespace(|| "public seed"))?;
        for block in 0..self.blocks as u64 {
            let mut cs = cs.namespace(|| "block");
            let own = Scalar::from(self.seed + block).pow_vartime([77]);
            let own = AllocatedNum::alloc(cs.namespace(|| "own"), || Ok(own))?;
            let value = own.mul(cs.namespace(|| "value"), &seed)?;
            let bits = value.to_bits_le(cs.namespace(|| "bits"))?;
            let flag = AllocatedBit::alloc(cs.namespace(|| "flag"), Some(block % 2 == 0))?.into();
            for bit in &bits[..40] {
                bellperson::gadgets::boolean::Boolean::and(cs.namespace(|| "and"), bit, &flag)?;
            }
            let packed = pack_bits(cs.namespace(|| "pack"), &bits)?;
            packed.square(cs.namespace(|| "square"))?.inputize(cs.namespace(|| "result"))?;
        }
        Ok(())
    }
}

/// A public seed, then blocks with what a derived key takes out of a hash: sums of bits that are in no
/// other row, bits that are computed twice, and field elements that are linear in others.
#[derive(Clone, Copy)]
pub struct Mixer {
    pub seed: u64,
    pub blocks: usize,
}

impl Mixer {
    /// With a baseline that has some of this witness's values, and some that no witness has.
    pub fn hints(self) -> Hints {
        let variables = |blocks: usize| Synthesis::of(Self { blocks, ..self }).variables().len();
        let (all, mut values) = (Synthesis::of(self), Vec::new());
        // Each block has one public input, and the XORs follow its two words.
        let (each, first) = (variables(1) - variables(0) - 1, all.inputs.len() + 1 + 64);
        let equal = (0..self.blocks).map(|block| first + block * each);
        let equal =
            equal.map(|original| EqualVariables { original, first: original + 32, len: 32 });

        let wide = all.witness().wide_set().unwrap();
        for (variable, value) in all.variables().into_iter().enumerate() {
            values.push(match variable % 5 {
                3 => Scalar::from(if wide.get(variable) { 9 } else { 1 }),
                4 => Scalar::ZERO,
                _ => value,
            });
        }
        let values = pack(&values).unpack(0..values.len()).unwrap();
        Hints { equal: equal.collect(), baseline: Some(Baseline { wide, values }) }
    }
}

impl Circuit<Scalar> for Mixer {
    fn synthesize<CS: ConstraintSystem<Scalar>>(self, cs: &mut CS) -> Result<(), SynthesisError> {
        let seed = AllocatedNum::alloc(cs.namespace(|| "seed"), || Ok(Scalar::from(self.seed)))?;
        seed.inputize(cs.namespace(|| "public seed"))?;
        for block in 0..self.blocks as u64 {
            let mut cs = cs.namespace(|| "block");
            let mut cs = cs.namespace(|| "mix");
            let words = (self.seed + block).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            let x = UInt32::alloc(&mut cs, Some(words as u32))?;
            let y = UInt32::alloc(&mut cs, Some((words >> 32) as u32))?;
            let operands = [x.xor(&mut cs, &y)?, x.xor(&mut cs, &y)?, UInt32::constant(77), y];
            let sum = UInt32::addmany(MultiEq::new(&mut cs), &operands)?;

            let mut value = pack_bits(&mut cs, &sum.into_bits())?.mul(&mut cs, &seed)?;
            for weight in [3, 5].map(Scalar::from) {
                let square = value.square(&mut cs)?;
                let mixed = square.get_value().zip(value.get_value()).map(|(s, v)| s * weight + v);
                let next = AllocatedNum::alloc(&mut cs, || Ok(mixed.unwrap_or_default()))?;
                cs.enforce(
                    || "",
                    |lc| lc + (weight, square.get_variable()) + value.get_variable(),
                    |lc| lc + CS::one(),
                    |lc| lc + next.get_variable(),
                );
                value = next.square(&mut cs)?;
            }
            value.inputize(&mut cs)?;
        }
        Ok(())
    }
}
